//! Network namespaces that are made after `sdp enable --all-namespaces`.

use std::fs;
use std::process::Command;

use serde_json::Value;

use super::add;
use crate::fixture::launch::run;
use crate::fixture::{eventually, output, provider, rebuild_network, Side};
use crate::suites::tools::probe::{Probe, BUSY, PLAIN};
use crate::Registry;

pub fn register(tests: &mut Registry) {
    add(tests, "containers::on_macvlans", on_macvlans).stock_only();
    add(tests, "containers::behind_nat", behind_nat).stock_only();
    add(tests, "containers::choice_ends_with_its_namespace", choice_ends_with_its_namespace);
}

fn shell(lines: &str) -> String {
    output(Command::new("sh").args(["-ec", lines]))
}

fn inside(name: &str) -> String {
    format!("nsenter --net=/run/netns/{name}")
}

/// Keeps a client in a container busy until its socket has a value, and returns the socket.
fn settle(client: &mut Probe, column: &str, values: &[&str]) -> Value {
    let line = format!("sdp sockets --json --all-namespaces --process {}", client.process.id());
    let mut socket = Value::Null;
    eventually("the socket to settle", || {
        client.echo(BUSY);
        socket = serde_json::from_str::<Value>(&run(Side::A, &line)).unwrap()[0].take();
        println!("{}", socket["reason"]);
        values.iter().any(|value| socket[column] == *value)
    });
    socket
}

/// Soft-RoCE carries nothing for a macvlan of its link, so each container has a device of its own.
fn on_macvlans() {
    shell("sdp enable --all-namespaces; rdma link delete rxe_a; rdma link delete rxe_b");
    for (name, side, host) in [("one", "a", 11), ("two", "b", 12)] {
        shell(&format!(
            "ip netns add {name}
            ip -n {side} link add eth0 link veth_{side} netns {name} type macvlan mode bridge
            ip -n {name} address add 192.0.2.{host}/24 dev eth0; ip -n {name} link set eth0 up
            {} rdma link add rxe_{name} type rxe netdev eth0",
            inside(name)
        ));
    }
    let (server, mut address) = Probe::server(&inside("two"));
    address.set_ip([192, 0, 2, 12].into());
    let mut client = Probe::client(&inside("one"), address).unwrap();
    let socket = settle(&mut client, "transport", &["upgraded"]);
    assert_eq!((&socket["namespace"], &socket["device"]), (&"one".into(), &"rxe_one".into()));
    client.echo(BUSY);
    let counts: Value = serde_json::from_str(&shell("sdp stats --json --all-namespaces")).unwrap();
    assert!(["one", "two"]
        .iter()
        .all(|name| counts[name]["rx_bytes"].as_u64() >= Some(BUSY as u64)));
    drop((client, server));
    rebuild_network(provider());
}

fn behind_nat() {
    shell("sdp enable --all-namespaces");
    shell(&format!(
        "ip netns add one; ip -n a link add gate up type veth peer eth0 netns one
        ip -n a address add 10.9.0.1/24 dev gate; ip -n one address add 10.9.0.2/24 dev eth0
        ip -n one link set eth0 up; ip -n one route add default via 10.9.0.1
        {0} sysctl -qw net.ipv4.ip_forward=1
        {0} nft 'table ip nat {{ chain out {{ type nat hook postrouting priority 100; masquerade; }}; }}'",
        inside("a")
    ));
    let (server, address) = Probe::server(PLAIN);
    let mut client = Probe::client(&inside("one"), address).unwrap();
    assert_eq!(settle(&mut client, "reason", &["no_device"])["transport"], "tcp");

    // With a device of its own it can ask, but not under the addresses that its server knows.
    shell(&format!("{} rdma link add rxe_one type rxe netdev eth0", inside("one")));
    let mut second = Probe::client(&inside("one"), address).unwrap();
    let socket = settle(&mut second, "reason", &["peer_refused", "peer_silent", "diverted"]);
    assert_eq!((&socket["transport"], &socket["bcopy_tx"]), (&"tcp".into(), &0.into()));
    drop((client, second, server));
    rebuild_network(provider());
}

/// The next namespace may get the same number.
fn choice_ends_with_its_namespace() {
    assert!(shell("unshare --net sdp enable").contains("namespace "));
    eventually("the choice to go", || fs::read("/proc/net/sdp_choices").unwrap().is_empty());
}
