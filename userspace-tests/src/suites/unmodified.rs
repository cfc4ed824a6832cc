//! Debian's programs, as they are, between the two sides under `sdp run`.

mod cpython;
mod nginx;
mod postgres;
mod redis;

use std::fs::{self, File};
use std::io::Write;
use std::process::Stdio;

use serde_json::Value;

use crate::fixture::launch::{await_listener, scratch, Mode, Traffic};
use crate::fixture::{eventually, output, pattern, Background, Side};
use crate::harness::Test;
use crate::Registry;

const MIB: u64 = 1 << 20;

pub fn register(tests: &mut Registry) {
    for mode in Mode::BOTH {
        let name = |program: &str| format!("{program}_{}", mode.name());
        add(tests, &name("iperf3"), move || iperf3(mode));
        add(tests, &name("socat"), move || socat(mode));
        add(tests, &name("go"), move || go(mode));
        add(tests, &name("redis_replica"), move || redis::replica(mode));
        add(tests, &name("nginx"), move || nginx::reload_under_load(mode));
    }
    add(tests, "postgres", postgres::pgbench).soak().timeout(600);
    redis::register(tests);
    cpython::register(tests);
}

/// Every test here proves its point from the counters, and so runs alone.
fn add<'a>(tests: &'a mut Registry, name: &str, test: impl Fn() + 'static) -> &'a mut Test {
    tests.add(format!("unmodified::{name}"), test).stock_only().exclusive().timeout(180)
}

/// Starts a server in B.
fn serve(mode: Mode, line: &str, port: u16) -> Background {
    let server = Background::spawn(&mut mode.run(Side::B, line));
    await_listener(Side::B, port);
    server
}

/// How much of `bytes` RDMA must have carried. Auto mode starts on TCP, and does not wait.
fn share(mode: Mode, bytes: u64) -> u64 {
    match mode {
        Mode::Strict => bytes,
        Mode::Auto => bytes / 4,
    }
}

fn iperf3(mode: Mode) {
    let (forward, back) = ((Side::B, "sum_received"), (Side::A, "sum_received"));
    for (options, streams, flows) in [
        ("-P 8", 8, &[forward][..]),
        ("-R -6", 1, &[back]),
        ("--bidir", 2, &[forward, (Side::A, "sum_received_bidir_reverse")]),
        ("-Z", 1, &[forward]),
    ] {
        let traffic = Traffic::afresh();
        let mut server = serve(mode, "iperf3 --server --one-off --interval 0", 5201);
        let host = Side::B.address(options.contains("-6"), 0).ip();
        // Unpaced, TCP would carry nearly everything in the moment before the switch.
        let pace = if mode == Mode::Auto { "--bitrate 10M" } else { "" };
        let line = format!("iperf3 --client {host} --json --time 2 {pace} {options}");
        let report: Value = serde_json::from_str(&output(&mut mode.run(Side::A, &line))).unwrap();
        assert!(server.wait().unwrap().success());
        for (receiver, sum) in flows {
            let bytes = report["end"][sum]["bytes"].as_u64().filter(|&bytes| bytes > 0);
            let bytes = bytes.unwrap_or_else(|| panic!("{options}: {report}"));
            traffic.assert_rdma(mode, streams, *receiver, share(mode, bytes));
        }
    }
}

/// Each connection is forked off, and becomes the standard input and output of another program.
fn socat(mode: Mode) {
    const CLIENTS: u64 = 3;
    const SIZE: u64 = 4 * MIB;
    let data = pattern::bytes(3, SIZE as usize);

    let traffic = Traffic::afresh();
    let _server = serve(mode, "socat TCP-LISTEN:7007,fork,reuseaddr EXEC:cat,nofork", 7007);
    let clients: Vec<_> = (0..CLIENTS)
        .map(|number| {
            let echo = format!("{}/{number}", scratch());
            let mut client = mode.run(Side::A, "socat -t 120 STDIO TCP:b:7007");
            client.stdin(Stdio::piped()).stdout(File::create(&echo).unwrap());
            (Background::spawn(&mut client), echo)
        })
        .collect();
    // The second half is held back until it can only go by RDMA.
    for half in data.chunks(data.len() / 2) {
        for (client, _) in &clients {
            client.stdin.as_ref().unwrap().write_all(half).unwrap();
        }
        eventually("the upgrades", || {
            Side::BOTH.iter().all(|&side| traffic.of(side)["upgrades"] == CLIENTS)
        });
    }
    for (mut client, echo) in clients {
        assert!(client.wait().unwrap().success());
        assert!(fs::read(echo).unwrap() == data);
    }
    for side in Side::BOTH {
        traffic.assert_rdma(mode, CLIENTS, side, share(mode, CLIENTS * SIZE));
    }
}

/// Go's listeners are MPTCP unless that is refused, and neither end would load a library.
fn go(mode: Mode) {
    let traffic = Traffic::afresh();
    let _server = serve(mode, "/out/go-http serve :8080", 8080);
    let mut client = mode.run(Side::A, "/out/go-http post http://192.0.2.2:8080/ 3");
    let mut client = Background::spawn(client.stdin(Stdio::piped()));
    eventually("every connection to carry posts by RDMA", || {
        let counters = traffic.of(Side::A);
        counters["upgrades"] >= 3 && counters["rx_bcopy_bytes"] >= 6 * MIB
    });
    assert!(client.wait().unwrap().success());
    for side in Side::BOTH {
        traffic.assert_rdma(mode, 3, side, 3 * MIB);
    }
}
