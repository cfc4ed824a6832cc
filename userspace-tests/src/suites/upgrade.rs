//! TCP sockets that move to RDMA: what crosses the switch, what stays on TCP and why, and what
//! a failure does. The differential suite compares single calls on such sockets with TCP.

mod boundary;
mod crowd;
mod earning;
mod ending;
mod failover;
mod failures;
pub mod flow;
mod giving_way;
mod load;
mod low_water;
mod modes;
mod onlookers;
mod reasons;
mod rejoining;
mod truth;
mod unseen;

use std::ffi::c_int;
use std::io::{Read, Write};
use std::net::SocketAddr;

use socket2::Socket;

use crate::abi::{SDP_MOVE, SDP_TRANSPORT_TCP, SDP_TRANSPORT_UPGRADED};
use crate::fixture::{eventually, local_address, pattern, set_int_option, Side, Status, Transport};
use crate::harness::Test;
use crate::Registry;

pub fn register(tests: &mut Registry) {
    boundary::register(tests);
    load::register(tests);
    unseen::register(tests);
    onlookers::register(tests);
    modes::register(tests);
    reasons::register(tests);
    failures::register(tests);
    failover::register(tests);
    rejoining::register(tests);
    ending::register(tests);
    low_water::register(tests);
    earning::register(tests);
    crowd::register(tests);
    giving_way::register(tests);
    truth::register(tests);
}

/// Adds an exclusive test.
fn add<'a>(tests: &'a mut Registry, name: &str, body: impl Fn() + 'static) -> &'a mut Test {
    tests.add(format!("upgrade::{name}"), body).exclusive()
}

/// Adds tests under a subject, each by its function's name.
macro_rules! add_tests {
    ($tests:expr, $subject:literal $(, $limit:ident)*; $first:ident $(, $rest:ident)* $(,)?) => {
        super::add($tests, concat!($subject, "::", stringify!($first)), $first)$(.$limit())*;
        add_tests!($tests, $subject $(, $limit)*; $($rest),*);
    };
    ($tests:expr, $subject:literal $(, $limit:ident)*;) => {};
}
use add_tests;

/// Connects a client in A to a listener, and accepts it.
pub fn join(client: Socket, listener: &Socket) -> (Socket, Socket) {
    Side::A.run(|| client.connect(&local_address(listener).into())).expect("connect");
    (client, listener.accept().expect("accept").0)
}

/// A connection from a client of one kind to a server of another, at an address of B's.
fn mixed_pair(client: Transport, server: Transport, address: SocketAddr) -> (Socket, Socket) {
    join(client.socket(Side::A, address.is_ipv6()), &server.listener_at(Side::B, address))
}

/// Sends a few bytes one way, and checks them.
#[track_caller]
pub fn pass(mut from: &Socket, mut to: &Socket) {
    let (sent, mut received) = (pattern::bytes(1, 100), [0; 100]);
    from.write_all(&sent).expect("write");
    to.read_exact(&mut received).expect("read");
    pattern::check(1, 0, &received);
}

#[track_caller]
pub fn exchange(client: &Socket, server: &Socket) {
    pass(client, server);
    pass(server, client);
}

#[track_caller]
pub fn await_upgrade(sockets: [&Socket; 2]) {
    let mut last = None;
    eventually("the switch", || {
        let ends = sockets.map(Status::of);
        let reasons = ends.map(|end| end.reason);
        if last.replace(reasons) != Some(reasons) {
            println!("the reasons are {reasons:?}");
        }
        ends.iter().all(Status::is_upgraded)
    });
}

#[track_caller]
pub fn ask_to_move(socket: &Socket, transport: c_int) {
    set_int_option(socket, libc::IPPROTO_TCP, SDP_MOVE, transport).expect("SDP_MOVE");
}

/// A connection in auto mode, whose client has asked for RDMA and got it.
#[track_caller]
pub fn moved_pair() -> (Socket, Socket) {
    let (client, server) = Transport::Auto.pair();
    move_to_rdma(&client, &server);
    (client, server)
}

#[track_caller]
pub fn move_to_rdma(client: &Socket, server: &Socket) {
    ask_to_move(client, SDP_TRANSPORT_UPGRADED);
    await_upgrade([client, server]);
}

/// The same for a stream that may not be ready to move: it asks until both ends are on RDMA.
#[track_caller]
pub fn move_when_ready(client: &Socket, server: &Socket) {
    eventually("RDMA again", || {
        ask_to_move(client, SDP_TRANSPORT_UPGRADED);
        [client, server].iter().all(|end| Status::of(end).is_upgraded())
    });
}

/// Has one end leave RDMA, and waits until both have.
#[track_caller]
pub fn move_to_tcp(leader: &Socket, follower: &Socket) {
    ask_to_move(leader, SDP_TRANSPORT_TCP);
    await_return([leader, follower]);
}

#[track_caller]
pub fn await_return(sockets: [&Socket; 2]) {
    eventually("the return", || sockets.iter().all(|socket| !Status::of(socket).is_upgraded()));
}

/// Checks that RDMA carries an exchange.
#[track_caller]
pub fn assert_on_rdma(client: &Socket, server: &Socket) {
    let before = Status::of(client);
    exchange(client, server);
    let after = Status::of(client);
    assert_eq!((after.tcp_sent, after.tcp_received), (before.tcp_sent, before.tcp_received));
    assert!(after.rdma_sent > before.rdma_sent && after.rdma_received > before.rdma_received);
}

/// Waits until a socket has settled on TCP, which must be for this reason.
#[track_caller]
pub fn assert_stays(socket: &Socket, reason: c_int) {
    use crate::abi::{SDP_REASON_PENDING, SDP_REASON_YOUNG};
    eventually("a decision", || {
        // One that is on its way back shows as upgraded until it has arrived.
        let status = Status::of(socket);
        !status.is_upgraded() && ![SDP_REASON_YOUNG, SDP_REASON_PENDING].contains(&status.reason)
    });
    let status = Status::of(socket);
    assert_eq!((status.transport, status.reason), (SDP_TRANSPORT_TCP, reason), "{status:?}");
}

fn errno<T>(result: std::io::Result<T>) -> Option<i32> {
    result.err()?.raw_os_error()
}
