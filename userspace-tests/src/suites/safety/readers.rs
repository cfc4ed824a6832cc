//! Readers that go straight to TCP's queue keep a stream on TCP, or fail. They never wait in vain.

use std::fs;
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::thread;

use libc::{ECONNABORTED, EINPROGRESS, EINVAL, EOPNOTSUPP, EPROTONOSUPPORT, MSG_WAITALL, SOL_TCP};
use socket2::{Domain, Socket, Type};

use super::sys::ZeroCopyReceiver;
use super::upgraded_pair;
use crate::abi::{
    SDP_MODE, SDP_MODE_AUTO, SDP_MODE_STRICT, SDP_REASON_DIRECT_READER, SDP_TRANSPORT_UPGRADED,
};
use crate::fixture::launch::run;
use crate::fixture::network::{drop_roce, spare_address};
use crate::fixture::sys::option;
use crate::fixture::{eventually, local_address, set_int_option, switch_after_bytes};
use crate::fixture::{while_asleep, Side, Status, Transport};
use crate::suites::differential::sys;
use crate::suites::upgrade::{ask_to_move, join, move_to_tcp, moved_pair};
use crate::suites::upgrade::{assert_on_rdma, assert_stays, await_upgrade, exchange, pass};
use crate::testbed::{add, errno};
use crate::Registry;

pub fn register(tests: &mut Registry) {
    add(tests, "safety::readers::mapping_receive", mapping_receive);
    add(tests, "safety::readers::ring_receive", ring_receive).stock_only();
    add(tests, "safety::readers::strict_ring_of_a_plain_server", strict_ring_of_a_plain_server)
        .stock_only();
    add(tests, "safety::readers::strict_ring_of_an_ended_stream", strict_ring_of_an_ended_stream)
        .stock_only();
    add(tests, "safety::readers::strict_ring_of_a_plain_client", strict_ring_of_a_plain_client)
        .stock_only();
    add(tests, "safety::readers::iscsi", iscsi).stock_only();
    add(tests, "safety::readers::first_read_outlasts_the_link", first_read_outlasts_the_link);
}

/// Such a call takes its bytes from TCP, and yet is no direct reader.
fn first_read_outlasts_the_link() {
    for reads_at_server in [false, true] {
        let (client, server) = moved_pair();
        let (from, to) = if reads_at_server { (&client, &server) } else { (&server, &client) };
        from.send(b"by RDMA, ").unwrap();
        let unread = || sys::ioctl(to, sys::SIOCINQ).unwrap();
        eventually("the first part", || unread() == 9);
        thread::scope(|scope| {
            let reader = scope.spawn(|| sys::recv(to, 15, MSG_WAITALL).unwrap());
            eventually("the call to take it", || unread() == 0);
            move_to_tcp(&client, &server);
            from.send(b"by TCP").unwrap();
            assert_eq!(reader.join().unwrap(), b"by RDMA, by TCP");
        });
        assert_eq!(Status::of(to).tcp_received, 6);
        eventually("RDMA again", || {
            assert_ne!(Status::of(to).reason, SDP_REASON_DIRECT_READER);
            ask_to_move(&client, SDP_TRANSPORT_UPGRADED);
            [&client, &server].iter().all(|end| Status::of(end).is_upgraded())
        });
        assert_on_rdma(&client, &server);
    }
}

/// `TCP_ZEROCOPY_RECEIVE`, with no room to map anything.
fn mapping_receive() {
    let receive =
        |socket: &Socket| option(socket, SOL_TCP, libc::TCP_ZEROCOPY_RECEIVE, &mut [0; 16]);
    let _trigger = switch_after_bytes(1);
    let (client, server) = Transport::Auto.pair();
    receive(&client).unwrap();
    exchange(&client, &server);
    assert_stays(&client, SDP_REASON_DIRECT_READER);

    let (client, server) = upgraded_pair();
    assert_on_rdma(&client, &server);
    receive(&server).unwrap();
    assert_stays(&server, SDP_REASON_DIRECT_READER);
    exchange(&client, &server);

    let (client, server) = Transport::Strict.pair();
    assert_eq!([&client, &server].map(|end| errno(receive(end))), [EOPNOTSUPP; 2]);
    assert_on_rdma(&client, &server);
}

/// io_uring's `IORING_OP_RECV_ZC`.
fn ring_receive() {
    let _trigger = switch_after_bytes(1);
    let mut receiver = ZeroCopyReceiver::new();
    let (client, server) = Transport::Auto.pair();
    server.send(b"first").unwrap();
    assert_eq!(receiver.receive(&client, 5).unwrap(), 5);
    client.send(b"enough to upgrade").unwrap();
    assert_stays(&client, SDP_REASON_DIRECT_READER);
    server.send(b"second").unwrap();
    assert_eq!(receiver.receive(&client, 6).unwrap(), 6);

    let (client, server) = upgraded_pair();
    assert_eq!([&client, &server].map(|end| errno(receiver.receive(end, 1))), [EPROTONOSUPPORT; 2]);
    assert_on_rdma(&client, &server);
}

/// Leaves five bytes in the TCP queue of the socket's peer.
fn greet(socket: Socket) -> Socket {
    socket.send(b"hello").unwrap();
    eventually("TCP to take the bytes", || sys::ioctl(&socket, sys::SIOCOUTQ).unwrap() == 0);
    socket
}

/// A strict socket delivers nothing that came by TCP, before its refusal or after it.
fn strict_ring_of_a_plain_server() {
    let (mut receiver, (address, _undo)) = (ZeroCopyReceiver::new(), spare_address(17));
    let listener = Transport::Tcp.listener_at(Side::B, address);
    let client = Transport::Strict.socket(Side::A, false);
    let connect = || Side::A.run(|| client.connect(&local_address(&listener).into()));
    let silence = drop_roce(Side::B, 0);
    client.set_nonblocking(true).unwrap();
    assert_eq!(errno(connect()), EINPROGRESS);
    let _server = greet(listener.accept().unwrap().0);
    assert_eq!(errno(receiver.receive(&client, 5)), EPROTONOSUPPORT);
    drop(silence);
    eventually("the refusal", || client.take_error().unwrap().is_some());
    assert_eq!(errno(receiver.receive(&client, 5)), EPROTONOSUPPORT);
    assert_eq!(errno(client.listen(1)), EINVAL);
    assert_eq!(errno(receiver.receive(&client, 5)), EPROTONOSUPPORT);

    // In another mode it is an ordinary socket again.
    assert_eq!(errno(connect()), ECONNABORTED);
    set_int_option(&client, SOL_TCP, SDP_MODE, SDP_MODE_AUTO).unwrap();
    client.set_nonblocking(false).unwrap();
    connect().unwrap();
    let _server = greet(listener.accept().unwrap().0);
    assert_eq!(receiver.receive(&client, 5).unwrap(), 5);
}

/// The socket turns strict with TCP's bytes in its queue.
fn strict_ring_of_an_ended_stream() {
    let listener = Transport::Auto.listener(Side::B);
    let (client, server) = join(Transport::Tcp.socket(Side::A, false), &listener);
    let client = greet(client);
    [&client, &server].iter().for_each(|end| end.shutdown(Shutdown::Write).unwrap());
    eventually("TCP's end", || set_int_option(&server, SOL_TCP, SDP_MODE, SDP_MODE_STRICT).is_ok());
    assert_eq!(errno(ZeroCopyReceiver::new().receive(&server, 5)), EPROTONOSUPPORT);
}

/// The listener turns strict while `accept` waits in TCP, which then returns any child.
fn strict_ring_of_a_plain_client() {
    let (listener, mut client) = (Transport::Auto.listener(Side::B), None);
    let accept = || listener.accept().unwrap().0;
    let server = while_asleep(accept, |_| {
        set_int_option(&listener, SOL_TCP, SDP_MODE, SDP_MODE_STRICT).unwrap();
        client = Some(greet(Transport::Tcp.connect(Side::A, local_address(&listener)).unwrap()));
    });
    assert_eq!(errno(ZeroCopyReceiver::new().receive(&server, 5)), EPROTONOSUPPORT);
}

/// A connection of iscsi_tcp's, made as iscsid makes it.
struct Initiator {
    netlink: Socket,
    transport: u64,
    session: u32,
}

impl Initiator {
    const CREATE_SESSION: u32 = 11;
    const DESTROY_SESSION: u32 = 12;
    const CREATE_CONN: u32 = 13;
    const DESTROY_CONN: u32 = 14;
    const BIND_CONN: u32 = 15;

    fn on(socket: &Socket) -> Self {
        let handle = fs::read_to_string("/sys/class/iscsi_transport/tcp/handle").unwrap();
        let (domain, protocol) = (Domain::from(libc::AF_NETLINK), libc::NETLINK_ISCSI.into());
        let netlink = Socket::new(domain, Type::RAW, Some(protocol)).unwrap();
        let mut this = Self { netlink, transport: handle.trim().parse().unwrap(), session: 0 };
        // The first command's number, and room for 16 commands with a depth of 1.
        this.session = this.ask(Self::CREATE_SESSION, &[0, 16 | (1 << 16)]);
        this.ask(Self::CREATE_CONN, &[this.session, 0]);
        assert_eq!(
            this.ask(Self::BIND_CONN, &[this.session, 0, socket.as_raw_fd() as u32, 0, 1]),
            0
        );
        this
    }

    /// Sends a `struct iscsi_uevent`, and returns the first word of the result.
    fn ask(&self, kind: u32, arguments: &[u32]) -> u32 {
        let mut words = [0; 18];
        words[..2].copy_from_slice(&[72, kind]);
        words[4..8].copy_from_slice(&[
            kind,
            0,
            self.transport as u32,
            (self.transport >> 32) as u32,
        ]);
        words[8..][..arguments.len()].copy_from_slice(arguments);
        self.netlink.send(words.map(u32::to_ne_bytes).as_flattened()).unwrap();
        let answer = crate::suites::differential::sys::recv(&self.netlink, 72, 0).unwrap();
        let word = |index: usize| u32::from_ne_bytes(answer[4 * index..][..4].try_into().unwrap());
        assert_eq!((word(4), word(5)), (kind, 0), "the request failed");
        word(14)
    }
}

impl Drop for Initiator {
    fn drop(&mut self) {
        self.ask(Self::DESTROY_CONN, &[self.session, 0]);
        self.ask(Self::DESTROY_SESSION, &[self.session]);
    }
}

fn iscsi() {
    run(Side::A, "modprobe iscsi_tcp");
    let _trigger = switch_after_bytes(1);
    let (client, server) = Transport::Auto.pair();
    let initiator = Initiator::on(&client);
    client.send(b"a login").unwrap();
    assert_stays(&client, SDP_REASON_DIRECT_READER);
    assert_eq!(Status::of(&server).rdma_received, 0);
    drop(initiator);

    // One that has switched, and has carried nothing since, goes back.
    let (client, server) = Transport::Auto.pair();
    pass(&client, &server);
    await_upgrade([&client, &server]);
    let initiator = Initiator::on(&client);
    pass(&client, &server);
    assert_stays(&client, SDP_REASON_DIRECT_READER);
    assert_eq!(Status::of(&server).rdma_received, 0);
    drop(initiator);

    let (client, server) = upgraded_pair();
    assert_on_rdma(&client, &server);
    let _initiator = Initiator::on(&client);
    // iscsi_tcp hears of the reset too, and may replace its error.
    let error = errno(client.send_with_flags(b"a login", libc::MSG_NOSIGNAL));
    assert!([libc::ECONNRESET, libc::EIO].contains(&error), "{error}");
}
