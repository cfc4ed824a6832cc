//! Debian's own programs under a datagram rule, and what the `sdp` command shows of them.

use std::process::{Command, Stdio};

use serde_json::Value;

use super::await_no_queue_pairs;
use crate::fixture::launch::{await_listener, command, run, sockets, write, Traffic};
use crate::fixture::{eventually, module, output, Background, Side};
use crate::Registry;

pub fn register(tests: &mut Registry) {
    let mut add = |name: &str, body: fn()| {
        tests.add(format!("datagram::programs::{name}"), body).stock_only().exclusive();
    };
    add("iperf3", iperf3);
    add("rules", rules);
    tests.add("datagram::programs::sockperf", sockperf).stock_only().exclusive().soak();
}

/// A command line under `sdp run`, with these rules.
fn under(rules: &str, side: Side, line: &str) -> Command {
    command(side, &format!("sdp run --config {} {line}", write(side.name(), rules)))
}

/// The port's row in `sdp sockets --json`, once there is one.
fn await_socket(side: Side, port: u16) -> Value {
    let mut found = None;
    eventually("the server's socket", || {
        let is_it = |row: &Value| row["local"].as_str().unwrap().ends_with(&format!(":{port}"));
        found = sockets(side).into_iter().find(|row| row["type"] == "dgram" && is_it(row));
        found.is_some()
    });
    found.unwrap()
}

/// Waits until UD has carried 99% of all that the sides have sent since `traffic` began, and of
/// what they have received. The first few go over UDP, and how many depends on the host's load.
fn await_share(traffic: &Traffic, sides: &[Side]) {
    let share = |side, direction| {
        let stats = traffic.of(side);
        (stats[&format!("dgram_{direction}_ud")], stats[&format!("dgram_{direction}_udp")])
    };
    let shares = || sides.iter().flat_map(|&side| [share(side, "tx"), share(side.peer(), "rx")]);
    eventually("99% of the datagrams to have gone by UD send", || {
        shares().all(|(ud, udp)| ud >= 1000 && ud >= 99 * udp)
    });
    println!("(by UD, over UDP): {:?}", shares().collect::<Vec<_>>());
}

fn sockperf() {
    await_no_queue_pairs();
    let (rule, traffic) = ("use sdp datagram sockperf", Traffic::start());
    let start = |side, line| Background::spawn(under(rule, side, line).stdout(Stdio::null()));
    let server = start(Side::B, "sockperf server --port 11111");
    assert_eq!(await_socket(Side::B, 11111)["processes"][0]["pid"], server.id());
    let _client =
        start(Side::A, "sockperf ping-pong --ip 192.0.2.2 --port 11111 --time 60 --mps 2000");
    await_share(&traffic, &Side::BOTH);

    let table = run(Side::B, "sdp sockets");
    let row = table.lines().find(|row| row.contains("0.0.0.0:11111")).expect(&table);
    assert!(row.starts_with("sockperf[") && row.contains(" UNCONN "), "{table}");
    assert!(run(Side::B, "sdp stats").contains("dgram_rx_ud"));
}

/// By default its datagrams are as long as TCP's segments, which is more than a UD send holds.
fn iperf3() {
    let rule = "use sdp datagram iperf3";
    let serve = || {
        let server = Background::spawn(
            under(rule, Side::B, "iperf3 --server --one-off").stdout(Stdio::null()),
        );
        await_listener(Side::B, 5201);
        server
    };
    let client =
        |options| under(rule, Side::A, &format!("iperf3 --udp --length 4000 --json {options}"));

    let (traffic, mut server) = (Traffic::start(), serve());
    let report =
        output(&mut client("--client 2001:db8::2 --bitrate 10M --blockcount 100 --reverse"));
    let report: Value = serde_json::from_str(&report).unwrap();
    assert!(report["end"]["sum_received"]["bytes"].as_u64() > Some(0), "{report}");
    assert!(server.wait().unwrap().success() && traffic.of(Side::A)["dgram_bad_headers"] == 0);

    let (traffic, _server) = (Traffic::start(), serve());
    let _client = Background::spawn(
        client("--client 192.0.2.2 --bitrate 40M --time 0").stdout(Stdio::null()),
    );
    await_share(&traffic, &[Side::A]);
}

/// Only a datagram rule that names the program moves its sockets.
fn rules() {
    let plain = crate::fixture::datagram::Protocol::Udp.on(Side::B, false);
    let (file, to) = (write("datagram", "hello"), plain.address());
    let send = |rules, mode| {
        under(rules, Side::A, &format!("--mode {mode} socat -u OPEN:{file} UDP:{to}"))
    };
    let is_moved = |rules, mode| {
        output(&mut send(rules, mode));
        plain.next().0 != b"hello"
    };
    assert!(is_moved("use sdp datagram soc?t", "auto"));
    assert!(!is_moved("use sdp client * *:*\nuse both server * *:*", "native"));
    assert!(!is_moved("use udp datagram socat\nuse sdp datagram *", "auto"));

    module::unload();
    assert!(!is_moved("use sdp datagram *", "auto"));
    assert!(!send("use sdp datagram *", "strict").output().unwrap().status.success());
    module::load();
}
