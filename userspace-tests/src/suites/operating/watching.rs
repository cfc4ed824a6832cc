//! What an operator sees: counters, traces, the kernel's log, metrics and lists.

use std::fs::{self, File};
use std::io::Read;
use std::process::{self, Command};
use std::time::Duration;

use serde_json::Value;

use super::{add, earn_rdma, enable_both_sides};
use crate::fixture::launch::{run, write, Traffic};
use crate::fixture::network::drop_roce;
use crate::fixture::{
    eventually, local_address, output, parameter, provider, rebuild_network, Side, Status,
    Transport::*,
};
use crate::suites::tools::check::assert_stops_at;
use crate::suites::tools::probe::{Probe, AUTO};
use crate::suites::upgrade::{await_return, exchange, join, move_to_tcp, moved_pair, pass};
use crate::Registry;

const TRACING: &str = "/sys/kernel/tracing";

pub fn register(tests: &mut Registry) {
    add(tests, "watch::tcp_bytes_rise_at_once", tcp_bytes_rise_at_once);
    add(tests, "watch::failure_leaves_one_line", failure_leaves_one_line).stock_only();
    add(tests, "watch::reset_is_no_failure", reset_is_no_failure);
    add(tests, "watch::link_down_is_a_failure", link_down_is_a_failure).stock_only();
    add(tests, "watch::metrics", metrics).stock_only();
    add(tests, "watch::sockets", sockets);
    add(tests, "watch::list_is_read_in_parts", list_is_read_in_parts);
    add(tests, "watch::check_of_servers_that_speak_first", servers_that_speak_first).stock_only();
}

/// The moves and failures that were traced during `work`.
fn traced(work: impl FnOnce()) -> String {
    let switch = |on| {
        let write = |event| fs::write(format!("{TRACING}/events/sdp/{event}/enable"), on).unwrap();
        ["sdp_move", "sdp_failure"].into_iter().for_each(write);
    };
    fs::write(format!("{TRACING}/trace"), "").unwrap();
    switch("1");
    work();
    switch("0");
    fs::read_to_string(format!("{TRACING}/trace")).inspect(|trace| print!("{trace}")).unwrap()
}

fn device(side: Side) -> Value {
    let status = output(Command::new("sdp").args(["status", "--json"]));
    let status: Value = serde_json::from_str(&status).unwrap();
    status["devices"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["name"] == side.device())
        .unwrap()
        .clone()
}

/// Bytes that came by RDMA count as its own, even if they are read after the stream has gone back.
fn tcp_bytes_rise_at_once() {
    let traffic = Traffic::afresh();
    let counts = || (traffic.of(Side::A)["tx_tcp_bytes"], traffic.of(Side::B)["rx_tcp_bytes"]);
    let (client, mut server) = Auto.pair();
    pass(&client, &server);
    assert_eq!(counts(), (100, 100));
    crate::suites::upgrade::move_to_rdma(&client, &server);
    client.send(&[0; 70]).unwrap();
    pass(&server, &client);
    eventually("the bytes", || Status::of(&server).rdma_received == 70);
    move_to_tcp(&client, &server);
    server.read_exact(&mut [0; 70]).unwrap();
    pass(&client, &server);
    assert_eq!(counts(), (200 + traffic.of(Side::A)["tx_replayed_bytes"], 200));
}

fn failure_leaves_one_line() {
    // A new device has written no line yet.
    rebuild_network(provider());
    let lines = || {
        output(&mut Command::new("dmesg"))
            .matches("sdp: rxe_a: a connection with 192.0.2.2 has failed: timeout")
            .count()
    };
    let (before, _quick) = (lines(), parameter("failover_ms", 500));
    let trace = traced(|| {
        let pairs = [(); 3].map(|()| moved_pair());
        let _loss = drop_roce(Side::B, 0);
        for (client, server) in &pairs {
            pass(client, server);
            await_return([client, server]);
        }
    });
    assert_eq!(lines() - before, 1);
    for event in [
        "to=rdma cause=requested",
        "to=rdma cause=peer_asked",
        "to=tcp cause=link_stalled",
        " timeout=0",
    ] {
        assert!(trace.matches(event).count() >= 3, "{event}");
    }
    let device = device(Side::A);
    assert_eq!(
        (&device["faults"], &device["last_fault"]["peer"]),
        (&3.into(), &"192.0.2.2".into())
    );
}

fn reset_is_no_failure() {
    let (traffic, faults) = (Traffic::afresh(), device(Side::B)["faults"].clone());
    let trace = traced(|| {
        for (client, mut server) in [Sdp.pair(), moved_pair()] {
            exchange(&client, &server);
            client.set_linger(Some(Duration::ZERO)).unwrap();
            drop(client);
            assert_eq!(server.read(&mut [0]).unwrap_err().raw_os_error(), Some(libc::ECONNRESET));
        }
        Traffic::afresh();
    });
    let counts = traffic.of(Side::B);
    assert!(counts["resets_by_disconnect"] >= 1 && trace.contains(" disconnect=0"));
    assert_eq!(counts["resets_by_device_error"] + counts["left_rdma link_failed"], 0);
    assert_eq!(device(Side::B)["faults"], faults);
}

/// Soft-RoCE then flushes its queue pairs, and makes no connection until it is replaced.
fn link_down_is_a_failure() {
    let (traffic, (client, server)) = (Traffic::afresh(), Sdp.pair());
    let listener = Auto.listener(Side::B);
    let trace = traced(|| {
        run(Side::A, "ip link set veth_a down");
        run(Side::A, "ip link set veth_a up");
        eventually("the reset", || client.send(b"!").is_err());
    });
    let counts = traffic.of(Side::A);
    assert_eq!((counts["resets_by_device_error"], counts["resets_by_disconnect"]), (1, 0));
    assert!(trace.contains(" device_error=0"));
    eventually("the port", || run(Side::A, "rdma link show rxe_a/1").contains("ACTIVE"));
    assert_stops_at(&local_address(&listener).to_string(), "device", "can make no connection");
    assert_eq!(device(Side::A)["state"], "broken");
    // The cure that it names.
    let said = super::refusal(Side::A, "sdp check");
    output(Side::A.command("sh").args(["-ec", said.split('`').nth(1).unwrap()]));
    run(Side::A, &format!("sdp check {}", local_address(&listener)));
    drop((client, server, listener));
    rebuild_network(provider());
}

fn metrics() {
    Side::A.clear_stats();
    let (client, server) = moved_pair();
    move_to_tcp(&client, &server);
    eventually("the count", || Side::A.stats()["returns"] == 1);
    let text = run(Side::A, "sdp stats --openmetrics --all-namespaces");
    let file = File::open(write("metrics", &text)).unwrap();
    output(Command::new("promtool").args(["check", "metrics"]).stdin(file));
    for sample in [
        "sdp_left_rdma_total{namespace=\"a\",reason=\"requested\"} 1\n",
        "sdp_connections{namespace=\"host\"} 0\n",
        "sdp_device_drained{device=\"rxe_b\"} 0\n",
    ] {
        assert!(text.contains(sample), "{sample}");
    }
    let rules = fs::read_to_string("/src/packaging/prometheus/alerts.yml").unwrap();
    let words = rules.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let names: Vec<_> = words.filter(|word| word.starts_with("sdp_")).collect();
    assert!(!names.is_empty());
    names.iter().for_each(|name| assert!(text.contains(&format!("\n{name}{{")), "{name}"));
}

fn sockets() {
    enable_both_sides();
    let listener = Tcp.listener_at(Side::B, Side::B.address(true, 0));
    let ((busy, server), _idle) = (join(Tcp.socket(Side::A, true), &listener), Tcp.pair());
    earn_rdma(&busy, &server);
    let rows = |options: &str| {
        let table = run(Side::A, &format!("sdp sockets {options}"));
        print!("{table}");
        assert!(options.contains("--wide") || table.lines().all(|line| line.len() <= 100));
        table.lines().skip(1).map(String::from).collect::<Vec<_>>()
    };
    let port = local_address(&listener).port();
    for (options, count) in [
        ("", 2),
        ("--all-namespaces", 5),
        ("--transport tcp", 1),
        (&*format!("--all-namespaces --port {port}"), 3),
        (&format!("--process {}", process::id()), 2),
        ("--process sdp-test --transport upgraded", 1),
        ("--process sdp", 0),
    ] {
        assert_eq!(rows(options).len(), count, "{options}");
    }
    let wide = || {
        rows(&format!("--wide --port {port}"))
            .remove(0)
            .split_whitespace()
            .map(String::from)
            .collect::<Vec<_>>()
    };
    let words = wide();
    assert_eq!((&*words[7], &*words[9]), ("rxe_a", "earned"));
    assert!(
        run(Side::A, "rdma resource show qp link rxe_a/1").contains(&format!("lqpn {} ", words[8]))
    );
    move_to_tcp(&busy, &server);
    assert_eq!(wide()[7..10], ["-", "-", "requested"]);
}

/// A reader that stops half way holds nothing, and sees each socket that has stayed open once.
fn list_is_read_in_parts() {
    const COUNT: usize = 200;
    let listener = Auto.listener(Side::B);
    let open = || [(); COUNT].map(|()| join(Auto.socket(Side::A, false), &listener));
    let (staying, going) = (open(), open());
    let mut file = Side::A.run(|| File::open("/proc/thread-self/net/sdp_sockets")).unwrap();
    let mut text = vec![0; 1000];
    file.read_exact(&mut text).unwrap();
    let addresses = going.each_ref().map(|(client, _)| local_address(client));
    drop(going);
    let _coming = open();
    file.read_to_end(&mut text).unwrap();
    let text = String::from_utf8(text).unwrap();
    let count = |address| text.matches(&format!(" {address} ")).count();
    assert!(staying.iter().all(|(client, _)| count(local_address(client)) == 1));
    assert!(
        addresses.into_iter().filter(|&address| count(address) > 0).count() < COUNT / 2,
        "it was rendered whole"
    );
}

fn servers_that_speak_first() {
    let (_server, address) = Probe::greeter(AUTO, "hello");
    assert!(run(Side::A, &format!("sdp check {address}")).contains("moved onto RDMA"));
    let listener = Auto.listener(Side::B);
    let address = local_address(&listener);
    let brief = std::thread::spawn(move || listener.accept().unwrap().0.send(b"goodbye").unwrap());
    run(Side::A, &format!("sdp check {address}"));
    brief.join().unwrap();
}
