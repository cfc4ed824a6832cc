//! Bytes that are unread when a stream goes back to TCP, and the calls that look at them.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::time::Duration;

use libc::{FIONREAD, MSG_DONTWAIT, MSG_OOB, MSG_PEEK, MSG_WAITALL};
use libc::{POLLIN, POLLOUT, POLLPRI, POLLRDHUP};
use nix::sys::signal::{SaFlags, Signal};
use socket2::Socket;

use super::{add_tests, assert_on_rdma, errno, move_to_rdma, move_to_tcp, moved_pair};
use crate::fixture::module::defaults;
use crate::fixture::network::drop_roce;
use crate::fixture::{eventually, pattern, Side, Status, Transport};
use crate::suites::differential::sys;
use crate::Registry;

const SIOCATMARK: u64 = 0x8905;

pub fn register(tests: &mut Registry) {
    add_tests!(tests, "rejoining"; five_parts_in_order, more_than_tcps_buffer, urgent_mark,
        later_urgent_byte, peek_goes_on, nothing_shows, writers_signal);
    add_tests!(tests, "rejoining", rxe_only; no_link_while_overfull);
}

/// Writes bytes, and waits until the reader has `unread` in all.
#[track_caller]
pub(super) fn queue(mut writer: &Socket, bytes: &[u8], reader: &Socket, unread: usize) {
    writer.write_all(bytes).unwrap();
    eventually("the bytes to arrive", || sys::ioctl(reader, FIONREAD).unwrap() as usize == unread);
}

pub(super) fn await_no_link() {
    eventually("the link to go", || Side::BOTH.iter().all(|side| side.stats()["connections"] == 0));
}

/// Waits until neither side has a connection left, so that TCP alone has the unread bytes.
pub(super) fn await_plain_tcp(ends: [&Socket; 2]) {
    await_no_link();
    eventually("a reason", || ends.iter().all(|end| Status::of(end).reason != 0));
}

/// Waits until nothing but `TIME_WAIT` is left of a server's connection, on either side.
pub(super) fn await_tcps_end(server: &Socket) {
    let port = format!(":{:04X} ", crate::fixture::local_address(server).port());
    eventually("TCP to end", || {
        Side::BOTH.iter().all(|side| {
            let is_open = |row: &&str| row.split_whitespace().nth(3) != Some("06");
            side.proc_net("tcp").lines().filter(is_open).all(|row| !row.contains(&port))
        })
    });
}

fn five_parts_in_order() {
    let _defaults = defaults();
    let (client, server) = Transport::Auto.pair();
    let bytes = pattern::bytes(2, 5000);
    for (index, part) in bytes.chunks(1000).enumerate() {
        match index {
            0 => {}
            1 | 3 => move_to_rdma(&client, &server),
            _ => move_to_tcp(&client, &server),
        }
        queue(&client, part, &server, (index + 1) * 1000);
    }
    client.shutdown(Shutdown::Write).unwrap();
    assert!(sys::recv(&server, 9000, MSG_PEEK).unwrap() == bytes);
    assert!(sys::recv(&server, 9000, MSG_WAITALL).unwrap() == bytes);
    let status = Status::of(&server);
    assert_eq!((status.tcp_received, status.rdma_received), (3000, 2000));
    assert_eq!(sys::tcp_info(&server).unwrap().bytes_received(), 5001);
}

fn more_than_tcps_buffer() {
    let _defaults = defaults();
    let (mut client, server) = moved_pair();
    let bytes = pattern::bytes(2, 1_400_000);
    bytes.chunks(50_000).for_each(|part| client.write_all(part).unwrap());
    let tcps_buffer = server.recv_buffer_size().unwrap();
    eventually("the link to fill", || Status::of(&server).rdma_received > 2 * tcps_buffer);
    move_to_tcp(&server, &client);
    drop(client);
    assert!(sys::recv(&server, 2 << 20, MSG_WAITALL).unwrap() == bytes);
}

fn urgent_mark() {
    let _defaults = defaults();
    let (client, server) = Transport::Auto.pair();
    queue(&client, b"ab", &server, 2);
    move_to_rdma(&client, &server);
    client.send_out_of_band(b"cd!").unwrap();
    client.send(b"ef").unwrap();
    eventually("the bytes to arrive", || Status::of(&server).rdma_received == 5);
    move_to_tcp(&server, &client);
    await_plain_tcp([&client, &server]);
    assert_eq!(sys::poll(&server, POLLPRI, Duration::ZERO), POLLPRI);
    assert_eq!(sys::recv(&server, 9, 0).unwrap(), b"abcd");
    assert_eq!(sys::ioctl(&server, SIOCATMARK).unwrap(), 1);
    assert_eq!(sys::recv(&server, 1, MSG_OOB).unwrap(), b"!");
    assert_eq!(sys::recv(&server, 9, 0).unwrap(), b"ef");
}

/// As on TCP, it turns the earlier one into ordinary data.
fn later_urgent_byte() {
    let _defaults = defaults();
    let (client, server) = moved_pair();
    client.send_out_of_band(b"a!").unwrap();
    eventually("the bytes to arrive", || Status::of(&server).rdma_received == 2);
    move_to_tcp(&client, &server);
    client.send_out_of_band(b"b?").unwrap();
    eventually("the next", || sys::recv(&server, 1, MSG_OOB | MSG_PEEK).is_ok_and(|it| it == b"?"));
    assert_eq!(sys::recv(&server, 9, 0).unwrap(), b"a!b");
}

fn peek_goes_on() {
    let _defaults = defaults();
    let (mut client, server) = moved_pair();
    queue(&client, b"first", &server, 5);
    std::thread::scope(|scope| {
        let before = Side::B.stats();
        let reader = scope.spawn(|| sys::recv(&server, 9, MSG_PEEK | MSG_WAITALL).unwrap());
        eventually("the call", || Side::B.stats().since(&before)["sdp_recvmsg() calls"] > 0);
        move_to_tcp(&client, &server);
        client.write_all(b"next").unwrap();
        assert_eq!(reader.join().unwrap(), b"firstnext");
    });
}

/// The record is neither data nor an event.
fn nothing_shows() {
    let _defaults = defaults();
    let (client, server) = moved_pair();
    assert_on_rdma(&client, &server);
    // Only an acknowledged byte makes its sender write a record.
    eventually("the acknowledgements", || {
        [&client, &server].iter().all(|end| sys::ioctl(end, libc::TIOCOUTQ).unwrap() == 0)
    });
    std::thread::scope(|scope| {
        let events = POLLIN | POLLPRI | POLLRDHUP;
        let pollers = [&client, &server]
            .map(|end| scope.spawn(move || sys::poll(end, events, Duration::from_secs(2))));
        move_to_tcp(&client, &server);
        await_plain_tcp([&client, &server]);
        assert_eq!(pollers.map(|poller| poller.join().unwrap()), [0, 0]);
    });
    for end in [&client, &server] {
        assert_eq!(errno(sys::recv(end, 1, MSG_DONTWAIT)), Some(libc::EAGAIN));
        let status = Status::of(end);
        assert_eq!((status.tcp_sent, status.tcp_received), (0, 0));
    }
}

/// Writes until the socket has stayed full for a while, and returns how many bytes it took.
fn fill(mut writer: &Socket) -> usize {
    writer.set_nonblocking(true).unwrap();
    let mut total = 0;
    loop {
        match writer.write(&[7; 16 << 10]) {
            Ok(count) => total += count,
            Err(_) if sys::poll(writer, POLLOUT, Duration::from_millis(500)) != 0 => {}
            Err(error) => {
                assert_eq!(error.raw_os_error(), Some(libc::EAGAIN));
                return total;
            }
        }
    }
}

/// A writer that was refused by the link is told when TCP has room.
fn writers_signal() {
    const FOR_OUTPUT: u32 = 2;
    let (client, server) = moved_pair();
    sys::catch(Signal::SIGIO, SaFlags::SA_RESTART);
    sys::own(&client, true);
    sys::queue_io_signals(&client);
    let total = fill(&client);
    sys::catch(Signal::SIGIO, SaFlags::SA_RESTART);
    move_to_tcp(&client, &server);
    // As on TCP, the signal may cut a read short.
    (&server).read_exact(&mut vec![0; total]).unwrap();
    eventually("SIGIO", || sys::caught_with(Signal::SIGIO, FOR_OUTPUT));
}

/// Otherwise every round would add a link's send buffer to what TCP holds.
fn no_link_while_overfull() {
    let (client, server) = Transport::Auto.pair();
    client.set_recv_buffer_size(4096).unwrap();
    server.set_send_buffer_size(200 << 10).unwrap();
    let (limit, mut total) = (server.send_buffer_size().unwrap(), fill(&server));
    move_to_rdma(&client, &server);
    // A client that has had nothing by the link is free to ask again at once.
    let loss = drop_roce(Side::A, 1000);
    server.set_nonblocking(false).unwrap();
    server.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
    total += std::iter::from_fn(|| (&server).write(&[7; 4096]).ok()).sum::<usize>();
    move_to_tcp(&client, &server);
    drop(loss);
    let queued = || sys::ioctl(&server, libc::TIOCOUTQ).unwrap() as usize;
    assert!(queued() > limit + (64 << 10), "TCP holds only {} of {limit}", queued());
    let before = Side::B.stats();
    eventually("a refusal", || {
        super::ask_to_move(&client, crate::abi::SDP_TRANSPORT_UPGRADED);
        Side::B.stats().since(&before)["stayed_tcp no_resources"] > 0
    });
    assert_eq!(Side::B.stats().since(&before)["upgrades"], 0);
    client.set_recv_buffer_size(1 << 20).unwrap();
    assert_eq!(sys::recv(&client, total, MSG_WAITALL).unwrap().len(), total);
}
