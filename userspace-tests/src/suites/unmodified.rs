//! Debian's programs, as they are, between the two sides under `sdp run`.

mod cpython;
mod iperf3;
mod nginx;
mod outages;
mod postgres;
mod redis;

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::process::Stdio;

use serde_json::Value;

use crate::fixture::launch::{await_listener, scratch, sockets, Mode, Traffic};
use crate::fixture::{eventually, parameter, pattern, Background, Side};
use crate::harness::Test;
use crate::Registry;

const MIB: u64 = 1 << 20;

pub fn register(tests: &mut Registry) {
    for mode in Mode::BOTH {
        let name = |program: &str| format!("{program}_{}", mode.name());
        add(tests, &name("socat"), move || socat(mode));
        add(tests, &name("go"), move || go(mode));
        add(tests, &name("redis_replica"), move || redis::replica(mode));
        add(tests, &name("nginx"), move || nginx::reload_under_load(mode));
    }
    add(tests, "postgres", postgres::pgbench).soak().timeout(600);
    iperf3::register(tests);
    redis::register(tests);
    outages::register(tests);
    cpython::register(tests);
}

fn add<'a>(tests: &'a mut Registry, name: &str, test: impl Fn() + 'static) -> &'a mut Test {
    add_for_any_kernel(tests, name, test).stock_only()
}

/// Every test here proves its point from the counters, and so runs alone.
fn add_for_any_kernel<'a>(
    tests: &'a mut Registry,
    name: &str,
    test: impl Fn() + 'static,
) -> &'a mut Test {
    let body = move || {
        // A server that ended just as it was asked for an upgrade looks like a peer without SDP.
        let _forgetful = parameter("upgrade_memory_s", 0);
        test();
    };
    tests.add(format!("unmodified::{name}"), body).exclusive().timeout(180)
}

/// Starts a server in B.
fn serve(mode: Mode, line: &str, port: u16) -> Background {
    let server = Background::spawn(&mut mode.run(Side::B, line));
    await_listener(Side::B, port);
    server
}

/// How much of `bytes` RDMA must have carried. Auto mode starts on TCP and does not wait, so its
/// tests hold at least half back until the connections have moved.
fn share(mode: Mode, bytes: u64) -> u64 {
    match mode {
        Mode::Strict => bytes,
        Mode::Auto => bytes / 2,
    }
}

/// Waits until a client in A has so many connections, and both ends of each are on RDMA.
fn await_upgrades(client: &Background, connections: u64) {
    eventually("the client's connections to move", || {
        let [near, far] = Side::BOTH.map(sockets);
        let is_upgraded = |socket: &&Value| socket["transport"] == "upgraded";
        let moved = near.iter().filter(is_upgraded).filter(|socket| {
            socket["processes"][0]["pid"] == client.id()
                && far
                    .iter()
                    .filter(is_upgraded)
                    .any(|end| port(&end["remote"]) == port(&socket["local"]))
        });
        moved.count() as u64 == connections
    });
}

/// The port of an address in `sdp sockets`. A server may show the rest as IPv4-mapped.
fn port(address: &Value) -> u16 {
    address.as_str().unwrap().parse::<SocketAddr>().unwrap().port()
}

/// Collects what a program prints until it ends, which must be in success.
#[track_caller]
fn finish(mut program: Background) -> String {
    let said = io::read_to_string(program.stdout.take().unwrap()).unwrap();
    assert!(program.wait().unwrap().success(), "{said}");
    said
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
    await_upgrades(&client, 3);
    eventually("posts to go by RDMA", || {
        Side::BOTH.iter().all(|&side| traffic.of(side)["rx_bytes"] >= 6 * MIB)
    });
    assert!(client.wait().unwrap().success());
    for side in Side::BOTH {
        traffic.assert_rdma(mode, 3, side, 6 * MIB);
    }
}
