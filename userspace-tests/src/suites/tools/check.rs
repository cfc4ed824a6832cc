//! Each step of setting up is made to fail in turn, and `sdp check` names it. The step `module`
//! fails in `harmless` too.

use super::probe::{free_address, Probe, AUTO, NATIVE, PLAIN};
use crate::fixture::launch::{command, run, write};
use crate::fixture::{eventually, parameter, provider, rebuild_network, Side};
use crate::Registry;

pub fn register(tests: &mut Registry) {
    tests.add("tools::check_passes_a_sound_path", sound).stock_only();
    for (name, test) in [("local", local_faults as fn()), ("remote", remote_faults)] {
        let name = format!("tools::check_names_each_{name}_fault");
        tests.add(name, test).stock_only().rxe_only().exclusive().timeout(120);
    }
}

/// Panics unless `sdp check` in A passes every step before this one, which fails for this cause.
#[track_caller]
pub fn assert_stops_at(peer: &str, step: &str, cause: &str) {
    let outcome = command(Side::A, &format!("sdp check {peer}")).output().unwrap();
    let said = String::from_utf8(outcome.stdout).unwrap();
    print!("{said}");
    let [passed @ .., failed, cure] = &said.lines().collect::<Vec<_>>()[..] else { panic!() };
    assert!(passed.iter().all(|line| line.starts_with("ok ")));
    assert!(failed.starts_with(&format!("FAIL  {step}")) && failed.contains(cause), "not {cause}");
    assert!(cure.trim_start().starts_with("cure "));
    assert_eq!(outcome.status.code(), Some(1));
}

/// Gives B one rule for what comes in, or none.
pub fn set_firewall(rule: &str) {
    let chain = format!("chain input {{\ntype filter hook input priority 0\n{rule}\n}}");
    let file = write("firewall", format!("flush ruleset\ntable inet test {{\n{chain}\n}}\n"));
    run(Side::B, &format!("nft -f {file}"));
}

fn sound() {
    let steps = |peer: &str| {
        let said = run(Side::A, &format!("sdp check {peer}"));
        print!("{said}");
        let step = |line: &str| {
            line.strip_prefix("ok ").unwrap().split_whitespace().next().map(Into::into)
        };
        said.lines().filter_map(step).collect::<Vec<String>>().join(" ")
    };
    assert_eq!(steps(""), "module device address");
    for under in [AUTO, NATIVE] {
        let (_server, address) = Probe::server(under);
        assert_eq!(steps(&format!("b:{}", address.port())), "module device address route peer");
    }
}

fn local_faults() {
    let peer = free_address().to_string();
    let off = parameter("upgrade", 0);
    assert_stops_at(&peer, "module", "turned off");
    drop(off);
    assert_stops_at("nobody.invalid:1", "route", "cannot resolve");
    run(Side::A, "ip route flush dev veth_a");
    assert_stops_at(&peer, "route", "no route");
    run(Side::A, "ip address flush dev veth_a");
    assert_stops_at(&peer, "address", "no IP address");
    run(Side::A, "ip link set veth_a down");
    eventually("the port to go down", || run(Side::A, "rdma link show rxe_a/1").contains("DOWN"));
    assert_stops_at(&peer, "device", "is down");
    run(Side::A, "rdma link delete rxe_a");
    assert_stops_at(&peer, "device", "no interface");
    rebuild_network(provider());
}

fn remote_faults() {
    let (_plain, plain) = Probe::server(PLAIN);
    assert_stops_at(&free_address().to_string(), "peer", "refuses connections");
    assert_stops_at(&plain.to_string(), "peer", "(peer_without_sdp)");
    let (_server, address) = Probe::server(AUTO);
    assert_stops_at(&plain.to_string(), "peer", "(peer_refused)");
    for (rule, cause) in [
        ("meta l4proto tcp reject with icmpx admin-prohibited", "no TCP connection"),
        ("udp dport 4791 meta length > 1000 drop", "(probe_failed)"),
        ("udp dport 4791 drop", "(peer_silent)"),
    ] {
        set_firewall(rule);
        assert_stops_at(&address.to_string(), "peer", cause);
    }
    rebuild_network(provider());
}
