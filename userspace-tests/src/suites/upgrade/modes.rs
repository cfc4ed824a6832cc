//! The values of `SDP_MODE`.

use std::net::{Ipv4Addr, Shutdown};
use std::time::{Duration, Instant};

use libc::{ECONNREFUSED, EINPROGRESS, POLLIN, POLLOUT};
use socket2::Socket;

use super::{add_tests, assert_on_rdma, assert_stays, await_upgrade, errno, exchange, join};
use crate::abi::*;
use crate::fixture::network::{drop_roce, spare_address};
use crate::fixture::{eventually, int_option, set_int_option};
use crate::fixture::{local_address, socket_in_mode, switch_after_bytes, Side, Status, Transport};
use crate::suites::differential::{sys, PATIENCE};
use crate::Registry;

pub fn register(tests: &mut Registry) {
    add_tests!(tests, "modes"; auto_by_age, strict, strict_refuses_a_plain_server,
        strict_hides_a_plain_client, strict_ignores_early_data, tcp,
        strict_readies_both_local_ends_at_once, strict_is_kept_while_bytes_are_unread);
    add_tests!(tests, "modes", rxe_only; strict_is_refused_by_a_reset);
    // Soft-iWARP's listeners take the TCP port.
    add_tests!(tests, "modes", rxe_only; native, both_as_a_server, both_as_a_client);
}

fn client(mode: i32) -> Socket {
    socket_in_mode(Side::A, false, mode)
}

fn listener(mode: i32) -> Socket {
    let socket = socket_in_mode(Side::B, false, mode);
    socket.bind(&Side::B.address(false, 0).into()).unwrap();
    Side::B.run(|| socket.listen(8)).unwrap();
    socket
}

#[track_caller]
fn assert_native((client, server): (Socket, Socket)) {
    assert_on_rdma(&client, &server);
    assert_eq!([&client, &server].map(|end| Status::of(end).transport), [SDP_TRANSPORT_NATIVE; 2]);
}

fn auto_by_age() {
    let _forgetful = crate::fixture::parameter("upgrade_memory_s", 0);
    let (client, server) = Transport::Auto.pair();
    await_upgrade([&client, &server]);
    assert_on_rdma(&client, &server);
}

fn strict() {
    let (client, server) = Transport::Strict.pair();
    assert_on_rdma(&client, &server);
    assert_eq!([&client, &server].map(|end| Status::of(end).tcp_sent), [0, 0]);
}

fn strict_refuses_a_plain_server() {
    let (address, _undo) = spare_address(12);
    let (listener, client) =
        (Transport::Tcp.listener_at(Side::B, address), client(SDP_MODE_STRICT));
    let result = Side::A.run(|| client.connect(&local_address(&listener).into()));
    assert_eq!(errno(result), Some(ECONNREFUSED));
    assert_eq!(Status::of(&client).reason, SDP_REASON_PEER_WITHOUT_SDP);
}

/// The request for the upgrade is lost, so TCP's reset is the first that the client hears.
fn strict_is_refused_by_a_reset() {
    let _silence = drop_roce(Side::B, 0);
    let listener = Transport::Tcp.listener_at(Side::B, Side::B.address(false, 0));
    let address = local_address(&listener).into();
    let reset = |client: &Socket| {
        let (server, _) = listener.accept().unwrap();
        eventually("the request", || Status::of(client).reason == SDP_REASON_PENDING);
        server.set_linger(Some(Duration::ZERO)).unwrap();
    };

    let blocking = client(SDP_MODE_STRICT);
    std::thread::scope(|scope| {
        scope.spawn(|| reset(&blocking));
        assert_eq!(errno(Side::A.run(|| blocking.connect(&address))), Some(ECONNREFUSED));
    });

    let polled = client(SDP_MODE_STRICT);
    polled.set_nonblocking(true).unwrap();
    assert_eq!(errno(Side::A.run(|| polled.connect(&address))), Some(EINPROGRESS));
    reset(&polled);
    assert_ne!(sys::poll(&polled, POLLOUT, PATIENCE) & libc::POLLERR, 0);
    assert_eq!(int_option(&polled, libc::SOL_SOCKET, libc::SO_ERROR).unwrap(), ECONNREFUSED);

    let repeated = client(SDP_MODE_STRICT);
    repeated.set_nonblocking(true).unwrap();
    let connect = || errno(Side::A.run(|| repeated.connect(&address)));
    assert_eq!(connect(), Some(EINPROGRESS));
    reset(&repeated);
    let outcome = std::iter::repeat_with(connect).find(|&error| error != Some(libc::EALREADY));
    assert_eq!(outcome, Some(Some(ECONNREFUSED)));
}

fn strict_hides_a_plain_client() {
    let listener = listener(SDP_MODE_STRICT);
    let plain = Transport::Tcp.connect(Side::A, local_address(&listener)).unwrap();
    plain.send(b"payload").unwrap();
    let (client, server) = join(client(SDP_MODE_STRICT), &listener);
    assert_on_rdma(&client, &server);
    assert_eq!(errno(sys::recv(&plain, 1, 0)), Some(libc::ECONNRESET));
}

/// TCP on loopback does so within `connect`, and event loops that hold both ends rely on it.
fn strict_readies_both_local_ends_at_once() {
    let listener = Transport::Strict.listener_at(Side::A, (Ipv4Addr::LOCALHOST, 0).into());
    let address = local_address(&listener).into();
    for round in 0..40 {
        let client = client(SDP_MODE_STRICT);
        client.set_nonblocking(true).unwrap();
        assert_eq!(errno(Side::A.run(|| client.connect(&address))), Some(EINPROGRESS));
        let mut ends = [(&client, POLLOUT), (&listener, POLLIN)];
        ends.rotate_left(round % 2);
        let is_ready =
            |(end, event): (&Socket, i16)| sys::poll(end, event, Duration::ZERO) == event;
        // A poller that slept would wake too late to see a gap.
        let start = Instant::now();
        while !is_ready(ends[0]) {
            assert!(start.elapsed() < PATIENCE, "round {round} has no connection");
        }
        assert!(is_ready(ends[1]), "in round {round} one end is ready and the other is not");
        client.set_nonblocking(false).unwrap();
        assert_on_rdma(&client, &listener.accept().unwrap().0);
    }
}

fn strict_ignores_early_data() {
    for option in [libc::TCP_DEFER_ACCEPT, libc::TCP_FASTOPEN] {
        for (mode, kept) in [(SDP_MODE_AUTO, 1), (SDP_MODE_STRICT, 0)] {
            let socket = client(mode);
            set_int_option(&socket, libc::SOL_TCP, option, 1).unwrap();
            assert_eq!(int_option(&socket, libc::SOL_TCP, option).unwrap(), kept);
        }
    }
}

fn tcp() {
    let _trigger = switch_after_bytes(1);
    let (client, server) = join(client(SDP_MODE_TCP), &listener(SDP_MODE_AUTO));
    exchange(&client, &server);
    assert_stays(&client, SDP_REASON_DISABLED);
}

fn native() {
    let hosted = listener(SDP_MODE_NATIVE);
    assert_native(join(client(SDP_MODE_NATIVE), &hosted));
    assert_native(join(Transport::Sdp.socket(Side::A, false), &hosted));
    assert_native(join(client(SDP_MODE_NATIVE), &Transport::Sdp.listener(Side::B)));
    assert_eq!(errno(Transport::Tcp.connect(Side::A, local_address(&hosted))), Some(ECONNREFUSED));
}

fn both_as_a_server() {
    let (_trigger, listener) = (switch_after_bytes(1), listener(SDP_MODE_BOTH));
    assert_native(join(Transport::Sdp.socket(Side::A, false), &listener));
    let (plain, server) = join(Transport::Tcp.socket(Side::A, false), &listener);
    exchange(&plain, &server);
    let (client, server) = join(client(SDP_MODE_BOTH), &listener);
    exchange(&client, &server);
    await_upgrade([&client, &server]);
    assert_on_rdma(&client, &server);
}

fn both_as_a_client() {
    let listener = Transport::Sdp.listener(Side::B);
    let address = local_address(&listener).into();
    assert_native(join(client(SDP_MODE_BOTH), &listener));

    let hasty = client(SDP_MODE_BOTH);
    hasty.set_nonblocking(true).unwrap();
    assert_eq!(errno(Side::A.run(|| hasty.connect(&address))), Some(EINPROGRESS));
    assert_eq!(sys::poll(&hasty, POLLOUT, PATIENCE), POLLOUT);
    hasty.set_nonblocking(false).unwrap();
    assert_native((hasty, listener.accept().unwrap().0));

    drop(listener);
    assert_eq!(errno(Side::A.run(|| client(SDP_MODE_BOTH).connect(&address))), Some(ECONNREFUSED));
}

/// TCP has closed by then, which otherwise allows another mode.
fn strict_is_kept_while_bytes_are_unread() {
    let (client, server) = Transport::Strict.pair();
    client.send(b"unread").unwrap();
    [&client, &server].iter().for_each(|end| end.shutdown(Shutdown::Write).unwrap());
    super::rejoining::await_tcps_end(&server);
    let result = set_int_option(&server, libc::IPPROTO_TCP, SDP_MODE, SDP_MODE_NATIVE);
    assert_eq!(errno(result), Some(libc::EISCONN));
    assert_eq!(sys::recv(&server, 9, 0).unwrap(), b"unread");
}
