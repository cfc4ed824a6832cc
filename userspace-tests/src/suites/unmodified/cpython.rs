//! CPython's own tests give, one by one, the same results as over TCP: in strict mode, and in auto
//! mode with streams that keep moving.
//!
//! They talk to themselves over loopback: in A under `sdp run`, and meanwhile in B without it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};

use super::add;
use crate::fixture::launch::{command, scratch, Mode, Traffic};
use crate::fixture::module::defaults;
use crate::fixture::{Background, Side};
use crate::Registry;

/// Tests whose result may differ, each with the only mode in which it may, and the reason.
const EXCEPTIONS: &[(&str, Option<Mode>, &str)] = &[
    (
        "test.test_socket.PurePythonSocketPairTest.test_injected_authentication_failure",
        Some(Mode::Strict),
        "it expects accept() to keep the order of two connects, but the first to switch comes first",
    ),
    (
        "test.test_socket.SendfileUsingSendTest.testWithTimeoutTriggeredSend",
        Some(Mode::Auto),
        "it has a second to fill the buffers, and the pauses between our moves take two",
    ),
    ("test.test_asyncio.test_sock_lowlevel.EPollEventLoopTests.test_sock_client_racing", None, FILLING),
    ("test.test_asyncio.test_sock_lowlevel.PollEventLoopTests.test_sock_client_racing", None, FILLING),
    ("test.test_asyncio.test_sock_lowlevel.SelectEventLoopTests.test_sock_client_racing", None, FILLING),
];
const FILLING: &str =
    "it halves its writes at each EAGAIN, which a tiny SO_SNDBUF gives while the \
                       peer has room, and filling that room 4 bytes at a time can outlast its 10 s";

/// The harness keeps only the end of what a test prints.
const TAIL_LINES: usize = 30;

pub fn register(tests: &mut Registry) {
    // test_socketserver asks for the resource `network`, though it stays on loopback.
    let short = "-u network test_epoll test_socketserver";
    add(tests, "cpython_epoll_socketserver", move || compare(Mode::Strict, short));
    add(tests, "cpython_moving_epoll_socketserver", move || compare(Mode::Auto, short)).soak();
    for (name, modules) in [
        // The kernel has no UDP-Lite, and each test of it would wait for modprobe before it failed.
        // SCTP is not ours, and CPython skips a test of it at random.
        ("socket", "--ignore *UDPLITE* --ignore *SCTP* test_socket"),
        ("selectors", "test_selectors"),
        ("httpservers", "test_httpservers"),
        ("ftplib", "test_ftplib"),
        ("ssl", "test_ssl"),
        ("asyncio_streams", "test_asyncio.test_streams test_asyncio.test_server"),
        ("asyncio_sockets", "test_asyncio.test_sock_lowlevel test_asyncio.test_sendfile"),
    ] {
        for (mode, kind) in [(Mode::Strict, "cpython"), (Mode::Auto, "cpython_moving")] {
            let test = move || compare(mode, modules);
            add(tests, &format!("{kind}_{name}"), test).soak().timeout(1800);
        }
    }
}

/// Each test's result, from a JUnit report.
fn results(report: &str) -> BTreeMap<&str, &str> {
    let cases = report.split("<testcase name=\"").skip(1);
    let verdict = |case: &str| {
        let marks = ["<failure", "<error", "<skipped"];
        marks.into_iter().find(|mark| case.contains(mark)).map_or("passed", |mark| &mark[1..])
    };
    cases.map(|case| (case.split('"').next().unwrap(), verdict(case))).collect()
}

/// The end of a log, or of what it says about one test.
fn tail(text: &str) -> String {
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n")
}

/// How a test failed, if this log says that it did.
fn traceback(log: &str, name: &str) -> String {
    let is_its = |part: &&str| {
        part.lines().nth(1).is_some_and(|heading| heading.contains(&format!("({name})")))
    };
    log.split("\n======")
        .skip(1)
        .filter(is_its)
        .map(|part| tail(part.split("\nRan ").next().unwrap()))
        .collect()
}

fn compare(mode: Mode, modules: &str) {
    let (_defaults, traffic) = ((mode == Mode::Auto).then(defaults), Traffic::afresh());
    let launcher = match mode {
        Mode::Strict => "sdp run --mode strict",
        Mode::Auto => "env LD_PRELOAD=/run/lab/libsdp_test_restless.so sdp run --mode auto",
    };
    let runs = [(Side::A, launcher), (Side::B, "")].map(|(side, under)| {
        let stem = format!("{}/{}", scratch(), side.name());
        let line = format!("{under} python3 -m test -v --timeout 1500 --junit-xml {stem}.xml");
        let (mut python, log) =
            (command(side, &line), File::create(format!("{stem}.log")).unwrap());
        python.args(modules.split(' ')).current_dir(scratch());
        (Background::spawn(python.stdout(log.try_clone().unwrap()).stderr(log)), stem)
    });
    let [(ours, our_log), (plain, plain_log)] = runs.map(|(mut python, stem)| {
        let status = python.wait().unwrap();
        let read = |suffix| fs::read(format!("{stem}.{suffix}")).unwrap_or_default();
        let [report, log] =
            ["xml", "log"].map(|suffix| String::from_utf8_lossy(&read(suffix)).into_owned());
        assert!(report.contains("<testcase"), "{stem} has no results: {status}\n{}", tail(&log));
        (report, log)
    });
    let (ours, plain) = (results(&ours), results(&plain));

    let names: BTreeSet<_> = ours.keys().chain(plain.keys()).collect();
    let mut differences: Vec<&str> = Vec::new();
    for &name in names.into_iter().filter(|&name| ours.get(name) != plain.get(name)) {
        let [result, tcps] = [&ours, &plain].map(|run| run.get(name).unwrap_or(&"absent"));
        let mut known = EXCEPTIONS.iter().filter(|it| it.1.is_none_or(|only| only == mode));
        let excuse = known.find(|it| it.0 == name).map(|it| it.2);
        println!("{name}: {result}, but over TCP {tcps}: {excuse:?}");
        println!("{}{}", traceback(&our_log, name), traceback(&plain_log, name));
        differences.extend(excuse.is_none().then_some(name));
    }
    let passed = plain.values().filter(|&&result| result == "passed").count();
    println!("{} tests, of which {passed} pass over TCP", plain.len());
    assert!(passed > 0 && differences.is_empty(), "these differ: {differences:?}");

    let counters = traffic.of(Side::A);
    println!("{} upgrades, {} bytes by RDMA", counters["upgrades"], counters["tx_bytes"]);
    assert_eq!(counters["protocol_errors"], 0);
    match mode {
        Mode::Strict => assert_eq!(counters["tx_tcp_bytes"], 0),
        Mode::Auto => println!("{} returns to TCP", counters["returns"]),
    }
    // test_selectors is content with Unix sockets.
    assert!(counters["tx_bytes"] > 0 || modules == "test_selectors");
}
