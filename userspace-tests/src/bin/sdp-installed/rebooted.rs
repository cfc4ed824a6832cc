//! The boot after `sdp enable --permanent`. No unit was edited, and nothing is under `sdp run`.

use std::fs;
use std::process::Stdio;

use sdp_tests::fixture::launch::{await_listener, command, run, Mode, Traffic};
use sdp_tests::fixture::{eventually, Background, Side, Transport};
use sdp_tests::suites::operating::{earn_rdma_by_echo, ring};
use sdp_tests::Registry;

use crate::{make_network, shell, LENGTH, TEST_LIMIT};

const GO: &str = "/run/lab/bin/go-http";

pub fn tests() -> Registry {
    let mut tests = Registry::default();
    for (name, body) in [
        ("is_enabled", is_enabled as fn()),
        ("redis", redis),
        ("nginx", nginx),
        ("postgresql", postgresql),
        ("socket_activation", socket_activation),
        ("go", go),
        ("io_uring", io_uring),
    ] {
        tests.add(format!("install::rebooted::{name}"), body).timeout(TEST_LIMIT);
    }
    tests
}

fn is_enabled() {
    assert_eq!(fs::read_to_string("/proc/net/sdp_choices").unwrap(), "enable host\n");
    assert_eq!(shell("find /etc/systemd /run/systemd -name '*sdp*' -not -path '*/units/*'"), "");
    make_network();
    run(Side::A, "sdp enable");
    print!("{}", shell("sdp status; sdp sockets"));
}

/// Runs a client on side A, whose answers must come to be brought by RDMA.
#[track_caller]
fn fetch(port: u16, client: &[&str]) {
    await_listener(Side::B, port);
    let traffic = Traffic::start();
    let answer = sdp_tests::fixture::output(Side::A.command(client[0]).args(&client[1..]));
    assert_eq!(answer.matches('x').count(), ROUNDS * LENGTH, "{answer:.200}");
    traffic.assert_rdma(Mode::Auto, 1, Side::A, LENGTH as u64);
}

/// The answers on one connection, of which the first make it busy.
const ROUNDS: usize = 16;

fn redis() {
    let (script, rounds) = (format!("return string.rep('x', {LENGTH})"), ROUNDS.to_string());
    fetch(6379, &["redis-cli", "-h", "192.0.2.2", "-r", &rounds, "eval", &script, "0"]);
}

fn nginx() {
    fs::write("/var/www/html/page", "x".repeat(LENGTH)).unwrap();
    fetch(80, &["curl", "-fsS", &format!("http://192.0.2.2/page?[1-{ROUNDS}]")]);
}

fn postgresql() {
    let query = format!("--command=select repeat('x', {LENGTH})");
    let client = ["psql", "-h", "192.0.2.2", "-U", "postgres", "-Atw"];
    fetch(5432, &[&client[..], &[&*query; ROUNDS]].concat());
}

fn socket_activation() {
    shell("systemd-run --socket-property=ListenStream=7011 socat ACCEPT-FD:3,fork PIPE");
    earn_rdma_by_echo(&Transport::Tcp.connect(Side::A, Side::B.address(false, 7011)).unwrap());
}

fn go() {
    shell(&format!("systemd-run {GO} serve :8090"));
    await_listener(Side::B, 8090);
    let traffic = Traffic::start();
    let mut client = command(Side::A, &format!("{GO} post http://192.0.2.2:8090/ 1"));
    let mut client = Background::spawn(client.stdin(Stdio::piped()));
    eventually("posts to go by RDMA", || traffic.of(Side::B)["rx_bytes"] >= 2 * LENGTH as u64);
    assert!(client.wait().unwrap().success());
}

fn io_uring() {
    let server = ring::serve(7012);
    earn_rdma_by_echo(&Transport::Tcp.connect(Side::A, Side::B.address(false, 7012)).unwrap());
    server.join().unwrap();
}
