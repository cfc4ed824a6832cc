//! Each rule and variable gives a socket the transport that it promises.

use super::probe::{assert_fails, Probe, AUTO, BUSY, NATIVE, PLAIN, PRELOADED, STRICT};
use crate::fixture::launch::{command, write};
use crate::fixture::{parameter, Side};
use crate::Registry;

pub fn register(tests: &mut Registry) {
    for (name, test) in [
        ("tools::rules_pick_by_program_and_address", first_match as fn()),
        ("tools::rule_both_meets_native_peers", both),
    ] {
        // Auto mode would not try B if an upgrade in any other test had lately failed.
        let forgetful = move || {
            let _memory = parameter("upgrade_memory_s", 0);
            test();
        };
        tests.add(name, forgetful).stock_only().exclusive();
    }
    tests.add("tools::no_rule_never_means_native", no_rule).stock_only();
    tests.add("tools::variables_force_native", forced).stock_only();
    tests.add("tools::loopback_moves_only_in_strict_mode", loopback).stock_only();
}

fn ruled(name: &str, rules: &str) -> String {
    format!("sdp run --config {}", write(name, rules))
}

fn first_match() {
    let (_upgrading, upgrading) = Probe::server(AUTO);
    let (_spared, spared) = Probe::server(AUTO);
    let (_native, native) = Probe::server(&ruled("server", "use sdp listen sdp-probe *:*"));
    let rules = format!(
        "\u{feff}USE tcp client other *:*\r\nuse\ttcp\tclient\t*\t{spared} # no\r\n\
         use tcp server * *:*\r\nuse sdp connect sdp-pr?be 192.0.2.0/24:{0}-{0}\r\n\
         use tcp client * *:{0}",
        native.port()
    );
    let under = ruled("client", &rules);
    for under in [format!("{under} --supervise"), under] {
        Probe::client(&under, upgrading).unwrap().assert_rdma("upgraded");
        Probe::client(&under, native).unwrap().assert_rdma("native");
        let mut client = Probe::client(&under, spared).unwrap();
        client.echo(BUSY);
        assert!(client.sockets().is_empty());
    }
    assert_fails(Probe::client(PLAIN, native), libc::ECONNREFUSED);
}

fn both() {
    let under = ruled("both", "use both server * *:*\nuse both client * *:*");
    let (_server, address) = Probe::server(&under);
    Probe::client(NATIVE, address).unwrap().assert_rdma("native");
    Probe::client(&under, address).unwrap().assert_rdma("upgraded");
    Probe::client(PLAIN, address).unwrap().echo(BUSY);
    let (_server, address) = Probe::server(NATIVE);
    Probe::client(&under, address).unwrap().assert_rdma("native");
}

fn no_rule() {
    let (_native, native) = Probe::server(NATIVE);
    let unmatched = ruled("unmatched", "use both server * *:1\nuse both client * *:1");
    for under in [PRELOADED, &ruled("empty", ""), &unmatched] {
        assert_fails(Probe::client(under, native), libc::ECONNREFUSED);
        let (_server, address) = Probe::server(under);
        assert_fails(Probe::client(NATIVE, address), libc::ECONNREFUSED);
    }
}

fn forced() {
    let rules = write("rules", "use tcp server * *:*\nuse tcp client * *:*");
    let with = |variable| format!("{PRELOADED} LIBSDP_CONFIG_FILE={rules} {variable}");
    let (_server, address) = Probe::server(&with("SIMPLE_LIBSDP="));
    Probe::client(&with("ALWAYS_USE_SDP=0"), address).unwrap().assert_rdma("native");
}

fn loopback() {
    let (_server, address) = Probe::server(AUTO);
    let client = |under| {
        let line = format!("{under} sdp-probe connect 127.0.0.1:{}", address.port());
        Probe::start(Side::B, command(Side::B, &line).stdin(std::process::Stdio::piped())).unwrap()
    };
    assert_eq!(client(AUTO).settle("reason", "loopback")["transport"], "tcp");
    assert_eq!(client(STRICT).assert_rdma("upgraded")["tcp_tx"], 0);
}
