//! `sdp run` hands the program its own process, and supervises only those that need it.

use std::fs::{self, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{chown, PermissionsExt};
use std::process::Stdio;

use nix::sys::signal::{kill, Signal};
use nix::unistd::Pid;

use super::probe::{assert_fails, free_address, Probe, AUTO, PLAIN, PRELOADED, STRICT};
use crate::fixture::launch::{await_listener, command, run, scratch, write, Mode, Traffic};
use crate::fixture::{eventually, local_address, output, pattern, Side, Transport};
use crate::Registry;

const NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";
const SUPERVISED: &str = "sdp run --supervise --mode strict";

pub fn register(tests: &mut Registry) {
    tests.add("tools::run_keeps_pid_and_signals", keeps_pid_and_signals).stock_only();
    tests.add("tools::run_supervises_only_who_needs_it", chooses_its_means).stock_only();
    tests.add("tools::run_says_what_it_cannot_move", cannot_move).stock_only();
    tests.add("tools::run_supervises_without_privileges", unprivileged).stock_only();
    tests.add("tools::run_adopts_an_inherited_listener", inherited_listener).stock_only();
    tests.add("tools::strict_has_no_way_round", no_way_round).stock_only();
    tests.add("tools::supervisor_outlives_a_daemon", daemon).stock_only().exclusive();
}

fn keeps_pid_and_signals() {
    let state = |under: &str, grep: &str| {
        let mut program = command(Side::A, &format!("env {under} {grep} -hE"));
        program.args(["^(Pid|Sig(Blk|Ign)|ShdPnd):|^[0-9]", "/proc/self/status"]);
        let child = program.arg("/proc/thread-self/children").stdout(Stdio::piped()).spawn();
        let child = child.unwrap();
        let ours = format!("Pid:\t{}\n", child.id());
        let said = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
        said.strip_prefix(&ours).unwrap_or_else(|| panic!("not {ours}: {said}")).to_owned()
    };
    for signals in ["--default-signal", "--ignore-signal=PIPE,HUP,CHLD --block-signal=USR1"] {
        for grep in ["grep", "busybox grep"] {
            assert_eq!(state(&format!("{signals} sdp run"), grep), state(signals, grep));
        }
    }
}

fn executable(name: &str, contents: &[u8], mode: u32) -> String {
    let path = write(name, contents);
    fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
    path
}

fn chooses_its_means() {
    let script = |name, shell| {
        let text = format!("#!{shell}\necho \"$LD_PRELOAD\"; grep Seccomp: /proc/$$/status");
        executable(name, text.as_bytes(), 0o755)
    };
    let dynamic = script("dynamic", "/bin/sh");
    let preloaded = "/run/lab/lib/libsdp.so\nSeccomp:\t0\n";
    assert_eq!(run(Side::A, &format!("sdp run {dynamic}")), preloaded);
    assert_eq!(run(Side::A, &format!("sdp run sdp run {dynamic}")), preloaded);
    let beside = run(Side::A, &format!("env LD_PRELOAD=libm.so.6 sdp run {dynamic}"));
    assert_eq!(beside, format!("libm.so.6:{preloaded}"));
    for program in [script("static", " /usr/bin/busybox sh"), format!("--supervise {dynamic}")] {
        assert_eq!(run(Side::A, &format!("sdp run {program}")), "\nSeccomp:\t2\n");
    }
}

/// Auto mode warns and runs the program. Strict mode does not run it.
fn cannot_move() {
    let setuid = executable("setuid", &fs::read("/usr/bin/true").unwrap(), 0o755);
    chown(&setuid, Some(65534), None).unwrap();
    fs::set_permissions(&setuid, Permissions::from_mode(0o4755)).unwrap();
    for (before, program, cause) in [
        ("", &*setuid, "gains privileges"),
        ("sdp run --supervise", "busybox true", "has a seccomp supervisor already"),
    ] {
        for (mode, status) in [("auto", 0), ("strict", 125)] {
            let line = format!("{before} sdp run --mode {mode} {program}");
            let outcome = command(Side::A, &line).output().unwrap();
            assert!(String::from_utf8_lossy(&outcome.stderr).contains(cause), "{outcome:?}");
            assert_eq!(outcome.status.code(), Some(status));
        }
    }
}

fn unprivileged() {
    for under in [format!("{NOBODY} {SUPERVISED}"), format!("{SUPERVISED} {NOBODY}")] {
        let (_server, address) = Probe::server(&under);
        Probe::client(&under, address).unwrap().assert_rdma("upgraded");
    }
}

fn inherited_listener() {
    const ACTIVATE: &str = "exec 3<&0; LISTEN_PID=$$ LISTEN_FDS=1 exec $0 sdp-probe serve -";
    for under in [AUTO, STRICT, PRELOADED] {
        let listener = Transport::Tcp.listener(Side::B);
        let address = local_address(&listener);
        let mut server = Side::B.command("sh");
        server.args(["-c", ACTIVATE, under]).stdin(OwnedFd::from(listener));
        let _server = Probe::start(Side::B, &mut server).unwrap();
        Probe::client(STRICT, address).unwrap().assert_rdma("upgraded");
    }
}

/// Neither MPTCP, nor Fast Open, nor a rule takes a strict program's payload to a plain server.
fn no_way_round() {
    // Without this one B would be remembered as having no SDP, to the cost of other tests.
    let _upgrading = Probe::server(AUTO);
    let (_server, address) = Probe::server(PLAIN);
    let rules = write("rules", "use tcp client * *:*");
    Probe::client_with(AUTO, address, "fastopen").unwrap().echo(1);
    for under in [STRICT, SUPERVISED] {
        assert_fails(Probe::client_with(under, address, "mptcp"), libc::EPROTONOSUPPORT);
        let refusal = Probe::client_with(under, address, "fastopen").err();
        assert!(refusal.as_ref().is_some_and(|said| said.contains("os error")), "{refusal:?}");
        let ruled = format!("{under} --config {rules}");
        assert_fails(Probe::client(&ruled, address), libc::ECONNREFUSED);
    }
}

fn supervisors() -> Vec<Pid> {
    let found = command(Side::A, "pgrep --exact --runstates RSD sdp-supervisor").output().unwrap();
    let pids = String::from_utf8(found.stdout).unwrap();
    pids.lines().map(|pid| Pid::from_raw(pid.parse().unwrap())).collect()
}

/// A static program forks into the background, leaves its session and becomes `nobody`. Only
/// later, when its launcher is long gone, does it start the server that calls `listen()`.
fn daemon() {
    const SIZE: usize = 1 << 20;
    let (directory, address, others) = (scratch(), free_address(), supervisors());
    let page = write("page", pattern::bytes(5, SIZE));
    run(Side::B, &format!("mkfifo -m 666 {directory}/go"));
    let serve =
        format!("read x <{directory}/go; exec busybox httpd -f -p {address} -h {directory}");
    let start = format!("busybox start-stop-daemon -Sbm -p {directory}/pid -c nobody");
    let mut launch = Mode::Strict.run(Side::B, &start);
    // This returns only when nothing holds the pipes, the supervisor included.
    output(launch.args(["-x", "/bin/sh", "--", "-c", &serve]));

    let mut ours = supervisors();
    ours.retain(|pid| !others.contains(pid));
    let [supervisor] = ours[..] else { panic!("the supervisors are {ours:?}") };
    for signal in [Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM] {
        kill(supervisor, signal).unwrap();
    }
    let traffic = Traffic::afresh();
    fs::write(format!("{directory}/go"), "\n").unwrap();
    await_listener(Side::B, address.port());
    let fetch = format!("busybox wget -q -O {page}.copy http://{address}/page");
    output(&mut Mode::Strict.run(Side::A, &fetch));

    let daemon = fs::read_to_string(format!("{directory}/pid")).unwrap().trim().parse().unwrap();
    let status = fs::read_to_string(format!("/proc/{daemon}/status")).unwrap();
    kill(Pid::from_raw(daemon), Signal::SIGTERM).unwrap();
    assert!(status.contains("Uid:\t65534\t65534") && status.contains("NoNewPrivs:\t0"), "{status}");
    assert!(fs::read(format!("{page}.copy")).unwrap() == pattern::bytes(5, SIZE));
    traffic.assert_rdma(Mode::Strict, 1, Side::A, SIZE as u64);
    eventually("the supervisor to end", || !supervisors().contains(&supervisor));
}
