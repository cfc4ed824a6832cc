//! The guest that sees its peer die, and its tests.

use std::io::{self, Read, Write};
use std::process::ExitCode;
use std::time::Duration;

use sdp_tests::fixture::{eventually, pattern, Side, Transport};
use sdp_tests::harness::{self, audit, Tally};
use sdp_tests::Registry;
use socket2::{Socket, TcpKeepalive};

use crate::{await_cue, cue, Service, BLOCK, SEED};

/// Long enough that a live peer under emulation always answers in time.
const PATIENCE: Duration = Duration::from_secs(10);
const TEST_LIMIT: u64 = 150;

fn a_peer_without_the_module() {
    let address = Side::B.address(false, Service::Idle as u16);
    Transport::Tcp.connect(Side::A, address).expect("the cable works");
    let error = Transport::Sdp.connect(Side::A, address).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::ECONNREFUSED), "{error}");
}

fn connect(service: Service) -> Socket {
    let address = Side::B.address(false, service as u16);
    let mut socket = Transport::Sdp.connect(Side::A, address).unwrap();
    socket.read_exact(&mut [0]).unwrap();
    socket
}

fn keep_alive(socket: &Socket) {
    let second = Duration::from_secs(1);
    let keepalive = TcpKeepalive::new().with_time(second).with_interval(second);
    socket.set_tcp_keepalive(&keepalive.with_retries(PATIENCE.as_secs() as u32)).unwrap();
}

/// The error must be a timeout, and must not have come while the peer lived.
#[track_caller]
fn assert_timed_out(error: io::Error) {
    assert_eq!(error.raw_os_error(), Some(libc::ETIMEDOUT), "{error}");
    assert!(std::path::Path::new("/mnt/dying").exists(), "the peer is still alive");
}

fn keepalive_finds_a_dead_peer() {
    let mut socket = connect(Service::Idle);
    keep_alive(&socket);
    eventually("probes to be answered", || Side::A.stats()["keepalive_probes"] >= 2);
    cue(&Service::Idle.ready());
    assert_timed_out(socket.read(&mut [0]).unwrap_err());
}

fn user_timeout_finds_a_dead_peer() {
    let mut socket = connect(Service::Deaf);
    socket.set_tcp_user_timeout(Some(PATIENCE)).unwrap();
    cue(&Service::Deaf.ready());
    await_cue("dying");
    let mut result = Ok(0);
    eventually("a write to fail", || {
        result = socket.write(b"anybody there?");
        result.is_err()
    });
    assert_timed_out(result.unwrap_err());
}

/// Repeats `step` until it fails, and lets the peer die once `counter` shows zero copy.
fn until_death(service: Service, counter: &str, mut step: impl FnMut() -> io::Result<()>) {
    while Side::A.stats()[counter] < 2 * BLOCK as u64 {
        step().unwrap();
    }
    cue(&service.ready());
    assert_timed_out(std::iter::repeat_with(step).find_map(Result::err).unwrap());
}

fn death_during_a_zero_copy_send() {
    let (mut socket, block) = (connect(Service::Sink), pattern::bytes(SEED, BLOCK));
    socket.set_tcp_user_timeout(Some(PATIENCE)).unwrap();
    keep_alive(&socket);
    until_death(Service::Sink, "tx_zcopy_bytes", || socket.write_all(&block));
}

fn death_during_a_zero_copy_receive() {
    let (mut socket, mut block) = (connect(Service::Source), vec![1; BLOCK]);
    let mut offset = 0;
    keep_alive(&socket);
    until_death(Service::Source, "rx_zcopy_bytes", || {
        let count = socket.read(&mut block[offset..])?;
        assert_ne!(count, 0, "a death must not look like the end of the stream");
        pattern::check(SEED, offset, &block[offset..offset + count]);
        offset = (offset + count) % BLOCK;
        Ok(())
    });
}

fn run_together(tests: &[(&str, fn())], tally: &mut Tally) {
    let mut registry = Registry::default();
    for (name, test) in tests {
        registry.add(format!("two_guests::{name}"), *test).timeout(TEST_LIMIT);
    }
    harness::run(&registry.all(), tests.len(), false, tally);
}

pub fn run() -> ExitCode {
    let mut tally = Tally::default();
    await_cue("without-module");
    run_together(&[("a_peer_without_the_module_refuses", a_peer_without_the_module)], &mut tally);
    cue("refusal-tested");

    await_cue("listening");
    let deaths: [(&str, fn()); 4] = [
        ("keepalive_finds_a_dead_peer", keepalive_finds_a_dead_peer),
        ("user_timeout_finds_a_dead_peer", user_timeout_finds_a_dead_peer),
        ("death_during_a_zero_copy_send", death_during_a_zero_copy_send),
        ("death_during_a_zero_copy_receive", death_during_a_zero_copy_receive),
    ];
    run_together(&deaths, &mut tally);
    harness::run(&audit::checks().all(), 1, false, &mut tally);
    tally.finish()
}
