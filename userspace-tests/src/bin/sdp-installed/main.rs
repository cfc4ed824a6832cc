//! The guest's half of the install tests: an administrator's day on a clean Debian host.
//!
//! `make soak` boots the host with systemd, and with the packages or a built clone in `/root`. The
//! host itself is side B. The tests run in order, and each goes on from where the last left off.

mod inventory;
mod rebooted;
mod services;

use std::io::{Read, Write};
use std::path::Path;
use std::process::{Command, ExitCode};
use std::{env, thread};

use sdp_tests::fixture::launch::{await_listener, command, run, Mode, Traffic};
use sdp_tests::fixture::{eventually, module, output, pattern, Background, Side, Transport};
use sdp_tests::harness::{self, Tally};
use sdp_tests::Registry;

/// Seconds for one test. Under emulation dpkg, depmod and PostgreSQL are slow.
const TEST_LIMIT: u64 = 900;
const LENGTH: usize = 1 << 20;
const SEED: u64 = 8;

/// One way of installing.
struct Way {
    install: &'static str,
    remove: &'static str,
    prefix: &'static str,
    manual: &'static str,
}

const PACKAGES: Way = Way {
    install: "dpkg --install libsdp1_*.deb sdp-tools_*.deb sdp-dev_*.deb",
    remove: "dpkg --purge sdp-dkms sdp-tools sdp-dev libsdp1",
    prefix: "/usr",
    manual: "/usr/share/doc/sdp-tools",
};
const CLONE: Way = Way {
    install: "make -C sdp install",
    remove: "make -C sdp uninstall",
    prefix: "/usr/local",
    manual: "/usr/local/share/doc/sdp",
};

/// Runs command lines on the host, in `/root`. They must succeed.
#[track_caller]
fn shell(lines: &str) -> String {
    output(Command::new("sh").args(["-ec", lines]).current_dir("/root"))
}

/// What a command line that must fail has printed.
#[track_caller]
fn refusal(line: &str) -> String {
    shell(&format!("if {line} 2>&1; then exit 1; fi"))
}

/// The command that `cargo install` made has neither module nor library beside it.
fn says_what_is_missing() {
    let said = refusal("alone/bin/sdp check");
    for part in ["module is not loaded", "sdp-dkms", "libsdp.so is not installed", "sdp-tools"] {
        assert!(said.contains(part), "{said}");
    }
    assert!(refusal("alone/bin/sdp run true").contains("make install"));
}

fn installs(way: &Way) {
    shell(way.install);
    for page in [
        "1/sdp.1",
        "3/sdp_iomap.3",
        "3/sdp_iowrite.3",
        "5/libsdp.conf.5",
        "5/sdp.conf.5",
        "7/sdp.7",
    ] {
        shell(&format!("cat {}/share/man/man{page}*", way.prefix));
    }
    let completions = format!("{}/share/bash-completion/completions/sdp", way.prefix);
    shell(&format!("bash -ec '. {completions}; complete -p sdp'"));
    shell(&format!("sdp config check {}/examples/libsdp.conf", way.manual));
    assert_eq!(
        shell("LD_PRELOAD=libsdp.so sh -c 'grep -c libsdp /proc/$$/maps >/dev/null' 2>&1"),
        ""
    );
}

fn loads_and_checks() {
    assert!(!module::is_loaded());
    shell("modprobe sdp");
    assert!(refusal("sdp check").contains("rdma link add"));
    make_network();
    shell("sdp check");
}

/// Gives the host an RDMA device, and a peer.
fn make_network() {
    shell(
        "ip netns add a; ip netns attach b 1
        ip link add veth_b type veth peer veth_a netns a
        ip address add 192.0.2.2/24 dev veth_b; ip link set veth_b up
        ip -n a address add 192.0.2.1/24 dev veth_a; ip -n a link set veth_a up
        rdma link add rxe_b type rxe netdev veth_b",
    );
    run(Side::A, "rdma link add rxe_a type rxe netdev veth_a");
}

fn moves_data_natively() {
    let traffic = Traffic::start();
    let (mut client, mut server) = Transport::Sdp.pair();
    let sender = thread::spawn(move || client.write_all(&pattern::bytes(SEED, LENGTH)).unwrap());
    let mut received = vec![0; LENGTH];
    server.read_exact(&mut received).unwrap();
    sender.join().unwrap();
    pattern::check(SEED, 0, &received);
    traffic.assert_rdma(Mode::Strict, 0, Side::B, LENGTH as u64);
}

fn compiles_the_example(way: &Way) {
    let source = format!("{}/examples/placement.c", way.manual);
    shell(&format!("flags=$(pkg-config --cflags --libs sdp); cc $flags -o placement {source}"));
    let traffic = Traffic::start();
    let server = thread::spawn(|| run(Side::B, "/root/placement 192.0.2.2 7001"));
    eventually("the server to listen", || Side::B.listens("sdp", 7001));
    run(Side::A, "/root/placement 192.0.2.2 7001 installed");
    assert_eq!(server.join().unwrap(), "installed\n");
    assert_eq!(traffic.of(Side::A)["tx_iowrite_bytes"], 9);
}

fn moves_data_under_sdp_run() {
    std::fs::write("/root/data", pattern::bytes(SEED, LENGTH)).unwrap();
    // This server speaks first, which in auto mode it could do over TCP.
    let serve = "sdp run --mode strict socat -U TCP-LISTEN:7002,fork OPEN:/root/data";
    let _server = Background::spawn(&mut command(Side::B, serve));
    await_listener(Side::B, 7002);
    let traffic = Traffic::start();
    run(Side::A, "sdp run --mode strict socat -u TCP:192.0.2.2:7002 CREATE:/root/copy");
    traffic.assert_rdma(Mode::Strict, 1, Side::A, LENGTH as u64);
    shell("cmp data copy");
    run(Side::A, "sdp check 192.0.2.2:7002");
}

fn leaves_nothing(way: &Way) {
    module::unload();
    shell(way.remove);
    assert!(refusal("modprobe sdp").contains("not found"));
    assert!(!shell("ldconfig -p; dpkg --list; cat /lib/modules/*/modules.dep").contains("sdp"));
    services::survive_without_sdp();
    inventory::assert_nothing_new();
}

fn day(way: &'static Way) -> Registry {
    let mut tests = Registry::default();
    let mut add = |name, body: fn(&Way)| {
        tests.add(format!("install::{name}"), move || body(way)).timeout(TEST_LIMIT);
    };
    if Path::new("/root/alone").exists() {
        add("cargo_install_says_what_is_missing", |_| says_what_is_missing());
    }
    add("installs", installs);
    add("loads_and_checks", |_| loads_and_checks());
    add("moves_data_natively", |_| moves_data_natively());
    add("compiles_the_example", compiles_the_example);
    add("moves_data_under_sdp_run", |_| moves_data_under_sdp_run());
    add("redis_unit", services::redis);
    add("nginx_unit", services::nginx);
    add("postgresql_unit", services::postgresql);
    add("socket_activation", services::socket_activation);
    add("leaves_nothing", leaves_nothing);
    tests
}

fn test(tests: &Registry) -> ExitCode {
    env::set_var("PATH", "/usr/local/bin:/usr/sbin:/usr/bin");
    let mut tally = Tally::default();
    harness::run(&tests.all(), 1, false, &mut tally);
    tally.finish()
}

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let in_a_guest = env::var_os("SDP_MODULE").is_some();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["packages"] if in_a_guest => test(&day(&PACKAGES)),
        ["clone"] if in_a_guest => test(&day(&CLONE)),
        ["rebooted"] if in_a_guest => test(&rebooted::tests()),
        ["inventory", root] => {
            inventory::take(root).iter().for_each(|path| println!("{path}"));
            ExitCode::SUCCESS
        }
        _ => {
            eprintln!(
                "usage: sdp-installed inventory ROOT, or in a guest: sdp-installed packages|clone|rebooted"
            );
            ExitCode::from(2)
        }
    }
}
