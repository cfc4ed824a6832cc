//! The library and the supervisor change nothing that they are not asked to.

use std::fs;
use std::path::Path;

use super::probe::{assert_fails, free_address, Probe, AUTO, BUSY, PLAIN, PRELOADED};
use crate::fixture::launch::{command, run, scratch, write};
use crate::fixture::{module, Side};
use crate::Registry;

const CONSTRUCTOR: &str = "/run/lab/libsdp_test_constructor.so";

pub fn register(tests: &mut Registry) {
    tests.add("tools::preload_leaves_a_pipeline_alone", pipeline).stock_only();
    tests.add("tools::preload_serves_another_constructor", constructor).stock_only();
    tests.add("tools::preload_exports_three_calls", exports).stock_only();
    tests.add("tools::awkward_calls_end_as_ever", awkward_calls).stock_only();
    tests.add("tools::harmless_without_the_module", without_the_module).stock_only().exclusive();
}

/// Even with a faulty rule file that asks for every message.
fn pipeline() {
    const SCRIPT: &str = "seq 2000 | sort -r | sha256sum; ls /proc/self/fd; yes | head -1; \
                          ls /nowhere; (exec 2>&-; ls /proc/self/fd); exit 7";
    let rules = write("rules", "log min-level 1 destination file pipeline.log\noops\n");
    let outcome = |under: &str| {
        let mut shell = command(Side::A, &format!("{under} sh -c"));
        shell.arg(SCRIPT).env("LIBSDP_CONFIG_FILE", &rules).current_dir(scratch());
        shell.output().unwrap()
    };
    let plain = outcome("env");
    assert_eq!(plain.status.code(), Some(7));
    for under in [PRELOADED, AUTO, "sdp run --supervise"] {
        assert_eq!(outcome(under), plain, "{under}");
    }
    assert!(!Path::new("/var/log/pipeline.log").exists());
    assert_eq!(fs::read_dir(scratch()).unwrap().count(), 1);
}

fn constructor() {
    let rules = write("rules", "log min-level 7\nuse tcp server true *:*\nuse tcp client true *:*");
    for order in [format!("libsdp.so:{CONSTRUCTOR}"), format!("{CONSTRUCTOR}:libsdp.so")] {
        let mut program = Side::A.command("true");
        let outcome = program.env("LD_PRELOAD", order).env("LIBSDP_CONFIG_FILE", &rules).output();
        let outcome = outcome.unwrap();
        let log = String::from_utf8_lossy(&outcome.stderr);
        assert!(outcome.status.success() && outcome.stdout == b"constructed\n", "{outcome:?}");
        assert_eq!(log.lines().filter(|line| line.ends_with(": TCP")).count(), 2, "{log}");
    }
}

fn exports() {
    let names = run(Side::A, "nm -D --defined-only --format=just-symbols /usr/lib/libsdp.so");
    assert_eq!(names, "connect\nlisten\nsocket\n");
}

fn awkward_calls() {
    let plain = run(Side::A, "sdp-probe awkward");
    assert!(
        plain.contains("half mapped: -1 EFAULT") && plain.contains("cancelled: true"),
        "{plain}"
    );
    let rules = write("rules", "log min-level 1 destination file awkward.log");
    for options in ["", "--mode strict", "--supervise", "--supervise --mode strict"] {
        let line = format!("sdp run --config {rules} {options} sdp-probe awkward");
        assert_eq!(run(Side::A, &line), plain, "{options}");
    }
}

fn without_the_module() {
    module::unload();
    let rules = write("rules", "use sdp server * *:*\nuse both client * *:*");
    let plain = run(Side::A, "sdp-probe awkward");
    for under in [PRELOADED, &format!("sdp run --config {rules}"), "sdp run --supervise"] {
        let outcome = command(Side::A, &format!("{under} sdp-probe awkward")).output().unwrap();
        assert_eq!((&*outcome.stdout, &*outcome.stderr), (plain.as_bytes(), &[][..]), "{under}");
        let (_server, address) = Probe::server(under);
        Probe::client(under, address).unwrap().echo(BUSY);
    }

    // The modes that forbid TCP must not quietly use it.
    let (_server, address) = Probe::server(PLAIN);
    let insisting = format!("{PRELOADED} LIBSDP_MODE=strict");
    assert_fails(Probe::client(&insisting, address), libc::EPROTONOSUPPORT);
    assert_fails(Probe::client_with(&insisting, address, "fastopen"), libc::EPROTONOSUPPORT);
    let check = format!("check {}", free_address());
    for (line, status) in [("run -m strict true", 125), ("sockets", 1), ("stats", 1), (&check, 1)] {
        let outcome = command(Side::A, &format!("sdp {line}")).output().unwrap();
        let said = String::from_utf8([outcome.stdout, outcome.stderr].concat()).unwrap();
        assert!(said.contains("module is not loaded") && said.contains("modprobe sdp"), "{said}");
        assert_eq!(outcome.status.code(), Some(status));
    }
    module::load();
}
