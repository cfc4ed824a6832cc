//! `SO_RCVLOWAT` across a move. TCP gives no notice of bytes that are under the mark.

use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use io_uring::{opcode, types::Fd, IoUring};
use libc::{MSG_DONTWAIT, MSG_WAITALL, POLLIN, SOL_SOCKET, SO_RCVLOWAT, TIOCOUTQ};
use socket2::Socket;

use super::rejoining::{await_no_link, await_plain_tcp, queue};
use super::{add_tests, ask_to_move, move_to_rdma, move_to_tcp, moved_pair};
use crate::abi::SDP_TRANSPORT_TCP;
use crate::fixture::module::defaults;
use crate::fixture::network::filter;
use crate::fixture::{
    eventually, local_address, parameter, set_int_option, Side, Status, Transport,
};
use crate::suites::differential::sys;
use crate::Registry;

pub fn register(tests: &mut Registry) {
    add_tests!(tests, "low_water"; blocked_call, poll, ring, late_prefix, late_prefix_and_the_end);
}

/// Runs a check for a move either way, with a mark of 6 at the server. It is given the move to make.
fn across_a_move(check: impl Fn(&Socket, &Socket, &dyn Fn())) {
    let _defaults = defaults();
    for to_tcp in [true, false] {
        let (client, server) = if to_tcp { moved_pair() } else { Transport::Auto.pair() };
        set_int_option(&server, SOL_SOCKET, SO_RCVLOWAT, 6).unwrap();
        check(&client, &server, &|| {
            if to_tcp {
                move_to_tcp(&client, &server);
                await_plain_tcp([&client, &server]);
            } else {
                move_to_rdma(&client, &server);
            }
        });
        assert_eq!(Status::of(&server).tcp_received, if to_tcp { 1 } else { 5 });
    }
}

fn start_poll(socket: &Socket) -> JoinHandle<()> {
    let socket = socket.try_clone().unwrap();
    thread::spawn(move || assert_ne!(sys::poll(&socket, POLLIN, Duration::from_secs(60)), 0))
}

#[track_caller]
fn finish<T>(call: JoinHandle<T>) -> T {
    eventually("the call to return", || call.is_finished());
    call.join().unwrap()
}

/// It has taken most of what it wants before the move, so the rest is under the mark.
fn blocked_call() {
    for flags in [0, MSG_WAITALL] {
        across_a_move(|client, server, make_move| {
            queue(client, b"abcde", server, 5);
            let reading = server.try_clone().unwrap();
            let reader = thread::spawn(move || sys::recv(&reading, 6, flags).unwrap());
            eventually("the call to take them", || sys::ioctl(server, sys::SIOCINQ).unwrap() == 0);
            make_move();
            client.send(b"f").unwrap();
            assert_eq!(finish(reader), b"abcdef");
        });
    }
}

fn poll() {
    across_a_move(|client, server, make_move| {
        queue(client, b"abcde", server, 5);
        let poller = start_poll(server);
        make_move();
        assert!(!poller.is_finished(), "five bytes are readable");
        client.send(b"f").unwrap();
        finish(poller);
        assert_eq!(sys::recv(server, 9, MSG_DONTWAIT).unwrap(), b"abcdef");
    });
}

/// io_uring tries again at any wake-up, and would take five bytes and miss the sixth.
fn ring() {
    across_a_move(|client, server, make_move| {
        let mut ring = IoUring::new(8).unwrap();
        let received = sys::submit(&mut ring, &[0; 6], |buffer, length| {
            opcode::Recv::new(Fd(server.as_raw_fd()), buffer, length).flags(MSG_WAITALL).build()
        });
        queue(client, b"abcde", server, 5);
        make_move();
        thread::sleep(Duration::from_millis(100));
        client.send(b"f").unwrap();
        eventually("a completion", || !ring.completion().is_empty());
        assert_eq!(received(), b"abcdef");
    });
}

/// A stream on RDMA with a mark of 2,000, whose first 1,000 bytes are held up on TCP.
fn held_up() -> (Socket, Socket, impl Drop) {
    let (client, server) = Transport::Auto.pair();
    set_int_option(&server, SOL_SOCKET, SO_RCVLOWAT, 2000).unwrap();
    let rule = format!("tcp dport {} meta length > 500 drop", local_address(&server).port());
    let held = filter(Side::B, "input", &rule);
    client.send(&[1; 1000]).unwrap();
    move_to_rdma(&client, &server);
    (client, server, held)
}

/// The bytes that complete the mark are the first of the stream, and come after the link has ended.
fn late_prefix() {
    let _defaults = defaults();
    let (client, server, held) = held_up();
    client.send(&[2; 1000]).unwrap();
    eventually("the link's bytes", || sys::ioctl(&client, TIOCOUTQ).unwrap() == 1000);
    let poller = start_poll(&server);
    ask_to_move(&client, SDP_TRANSPORT_TCP);
    await_no_link();
    assert!(!poller.is_finished(), "the first bytes were not held up");
    drop(held);
    finish(poller);
    assert!(sys::recv(&server, 9000, MSG_DONTWAIT).unwrap() == [[1; 1000], [2; 1000]].concat());
}

/// They never reach the mark, but the end of file has overtaken them.
fn late_prefix_and_the_end() {
    let (_defaults, _never_idle) = (defaults(), parameter("upgrade_idle_s", 0));
    let (client, server, held) = held_up();
    let poller = start_poll(&server);
    client.shutdown(Shutdown::Write).unwrap();
    thread::sleep(Duration::from_millis(100));
    assert!(!poller.is_finished(), "the first bytes were not held up");
    drop(held);
    finish(poller);
    assert!(sys::recv(&server, 9000, MSG_WAITALL).unwrap() == [1; 1000]);
}
