//! CPython's own tests give, one by one, the same results in strict mode as over TCP.
//!
//! They talk to themselves over loopback: in A under `sdp run`, and meanwhile in B without it.

use std::collections::BTreeMap;
use std::fs::{self, File};

use super::add;
use crate::fixture::launch::{command, scratch, Traffic};
use crate::fixture::{Background, Side};
use crate::Registry;

/// Tests whose result differs in strict mode, each with the reason.
const EXCEPTIONS: &[(&str, &str)] = &[(
    "test.test_epoll.TestEPoll.test_control_and_wait",
    "accept can return before the client has heard the server's Switch, and so is writable",
)];

pub fn register(tests: &mut Registry) {
    // test_socketserver asks for the resource `network`, though it stays on loopback.
    add(tests, "cpython_epoll_socketserver", || compare("-u network test_epoll test_socketserver"));
    for (name, modules) in [
        ("socket", "test_socket"),
        ("selectors", "test_selectors"),
        ("httpservers", "test_httpservers"),
        ("ftplib", "test_ftplib"),
        ("ssl", "test_ssl"),
        ("asyncio_streams", "test_asyncio.test_streams test_asyncio.test_server"),
        ("asyncio_sockets", "test_asyncio.test_sock_lowlevel test_asyncio.test_sendfile"),
    ] {
        add(tests, &format!("cpython_{name}"), move || compare(modules)).soak().timeout(1800);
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

fn compare(modules: &str) {
    let traffic = Traffic::afresh();
    let runs = [(Side::A, "sdp run --mode strict"), (Side::B, "")].map(|(side, under)| {
        let stem = format!("{}/{}", scratch(), side.name());
        let line = format!("{under} python3 -m test -v --timeout 1500 --junit-xml {stem}.xml");
        let (mut python, log) =
            (command(side, &line), File::create(format!("{stem}.log")).unwrap());
        python.args(modules.split(' ')).current_dir(scratch());
        (Background::spawn(python.stdout(log.try_clone().unwrap()).stderr(log)), stem)
    });
    let [(strict, log), (plain, _)] = runs.map(|(mut python, stem)| {
        python.wait().unwrap();
        let read = |suffix| fs::read(format!("{stem}.{suffix}")).unwrap_or_default();
        ["xml", "log"].map(|suffix| String::from_utf8_lossy(&read(suffix)).into_owned()).into()
    });
    let (strict, plain) = (results(&strict), results(&plain));

    let passed = plain.values().filter(|&&result| result == "passed").count();
    println!("{} tests, of which {passed} pass over TCP", plain.len());
    assert!(passed > 0 && strict.keys().eq(plain.keys()), "the runs differ in their tests\n{log}");
    let mut differences = 0;
    for (name, result) in strict.iter().filter(|&(name, result)| plain[name] != *result) {
        let excuse = EXCEPTIONS.iter().find(|(known, _)| known == name).map(|(_, reason)| reason);
        println!("{name}: {result}, but over TCP {}: {excuse:?}", plain[name]);
        differences += usize::from(excuse.is_none());
    }
    let details = log.find("\n======").map_or("", |start| &log[start..]);
    assert_eq!(differences, 0, "{}", details.chars().take(24_000).collect::<String>());

    let counters = traffic.of(Side::A);
    println!("{} upgrades, {} bytes by RDMA", counters["upgrades"], counters["tx_bytes"]);
    assert_eq!((counters["tx_tcp_bytes"], counters["protocol_errors"]), (0, 0));
    // test_selectors is content with Unix sockets.
    assert!(counters["tx_bytes"] > 0 || modules == "test_selectors");
}
