//! `sdp check --self-test` proves each path, and says so if one is broken.

use std::io::{BufRead, BufReader, Read};
use std::process::Stdio;

use super::check::set_firewall;
use crate::fixture::launch::{command, Traffic};
use crate::fixture::module::defaults;
use crate::fixture::{card, has_zero_copy, Background, Side};
use crate::{testbed, Registry};

const STEPS: [&str; 6] = ["buffered", "read", "write", "placement", "datagrams", "moves"];

pub fn register(tests: &mut Registry) {
    let tests_by_name =
        [("with_a_peer", with_a_peer as fn()), ("alone", alone), ("failures", failures)];
    for (name, test) in tests_by_name {
        testbed::add(tests, format!("tools::self_test::{name}"), test).rxe_only();
    }
}

/// The verdict of each step in a report, which must not say where it comes from.
fn verdicts(report: &str) -> [&str; 6] {
    print!("{report}");
    for private in ["192.0.2", "2001:", "guest", "rxe_a", "rxe_b", "veth"] {
        assert!(!report.contains(private), "{private}");
    }
    STEPS.map(|step| {
        let mut lines = report.lines().map(str::split_whitespace);
        lines
            .find(|words| words.clone().nth(1) == Some(step))
            .and_then(|mut it| it.next())
            .expect(step)
    })
}

/// Whether the command in A has passed, and its report.
fn self_test(host: &str) -> (bool, String) {
    let outcome = command(Side::A, &format!("sdp check --self-test {host}")).output().unwrap();
    let said = [outcome.stdout, outcome.stderr].concat();
    (outcome.status.success(), String::from_utf8(said).unwrap())
}

/// The same against B, which must come to the same verdicts.
fn against_b() -> (bool, String) {
    let mut server = command(Side::B, "sdp check --serve");
    let mut server = Background::spawn(server.stdout(Stdio::piped()).stderr(Stdio::piped()));
    let mut complaints = BufReader::new(server.stderr.take().unwrap());
    complaints.read_line(&mut String::new()).unwrap();
    let ((passed, report), mut theirs) = (self_test("b"), String::new());
    server.stdout.take().unwrap().read_to_string(&mut theirs).unwrap();
    assert_eq!(verdicts(&report), verdicts(&theirs));
    assert_eq!(server.wait().unwrap().success(), passed);
    (passed, report)
}

fn with_a_peer() {
    let (traffic, (passed, report)) = (Traffic::afresh(), against_b());
    let lacking: &[&str] = match card().as_deref() {
        _ if !has_zero_copy() => &["read", "write", "placement"],
        Some("strict") => &["placement"],
        _ => &[],
    };
    assert_eq!(
        verdicts(&report),
        STEPS.map(|it| if lacking.contains(&it) { "skip" } else { "ok" })
    );
    assert!(passed);
    let counters = [
        "rx_bcopy_bytes",
        "rx_zcopy_bytes",
        "rx_sinkavail_bytes",
        "tx_iowrite_bytes",
        "dgram_rx_ud",
        "returns",
    ];
    for (step, counter) in STEPS.into_iter().zip(counters) {
        let counts = Side::BOTH.map(|side| traffic.of(side)[counter]);
        assert!(counts.iter().all(|&count| (count == 0) == lacking.contains(&step)), "{counter}");
    }
}

/// With the module's defaults, under which soft-RoCE posts no Read.
fn alone() {
    let _defaults = defaults();
    let (traffic, (passed, report)) = (Traffic::afresh(), self_test(""));
    let read = if card().is_some() { "ok" } else { "skip" };
    assert_eq!(verdicts(&report), ["ok", read, "ok", "ok", "skip", "ok"]);
    assert!(passed && traffic.of(Side::A)["rx_sinkavail_bytes"] > 0);
}

fn failures() {
    let (passed, said) = self_test("b");
    assert!(!passed && said.contains("sdp check --serve"), "{said}");
    // Opcode 100 is a UD Send, and queue pair 1 is the connection manager's.
    set_firewall("udp dport 4791 @th,64,8 100 @th,104,24 != 1 drop");
    let (passed, report) = against_b();
    set_firewall("");
    assert_eq!(verdicts(&report), ["ok", "ok", "ok", "ok", "FAIL", "ok"]);
    assert!(!passed);
}
