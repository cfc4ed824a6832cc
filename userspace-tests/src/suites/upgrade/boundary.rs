//! Reading a stream whose first bytes came by TCP and whose others come by RDMA.

use std::fs::File;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::thread;
use std::time::Duration;

use libc::{MSG_DONTWAIT, MSG_PEEK, MSG_TRUNC, MSG_WAITALL, POLLIN, POLLRDHUP};
use libc::{SOL_SOCKET, SO_PEEK_OFF, SO_RCVLOWAT};
use nix::fcntl::{splice, SpliceFFlags};
use socket2::Socket;

use super::{add_tests, await_upgrade, errno};
use crate::fixture::{eventually, pattern, set_int_option, switch_after_bytes, Status, Transport};
use crate::suites::differential::{sys, PATIENCE};
use crate::Registry;

const SEED: u64 = 4;
/// The bytes that TCP carries, and those of the whole stream.
const PREFIX: usize = 1000;
const WHOLE: usize = 3000;

pub fn register(tests: &mut Registry) {
    add_tests!(tests, "boundary"; one_read, peek, peek_offset, discard, wait_all, peek_and_wait_all,
        low_water_mark, splice_to_a_pipe, end_of_file, prefix_still_unsent);
}

/// Runs a check for each direction, on a writer and a reader that has the prefix unread.
fn straddle(check: impl Fn(&Socket, &Socket)) {
    let _trigger = switch_after_bytes(1);
    let (client, server) = Transport::Auto.pair();
    for mut socket in [&server, &client] {
        socket.write_all(&pattern::bytes(SEED, PREFIX)).unwrap();
    }
    await_upgrade([&client, &server]);
    for (writer, reader) in [(&client, &server), (&server, &client)] {
        await_unread(reader, PREFIX);
        check(writer, reader);
        let status = Status::of(reader);
        assert_eq!((status.tcp_received, status.rdma_received), (PREFIX, WHOLE - PREFIX));
    }
}

fn write(mut writer: &Socket, from: usize, to: usize) {
    writer.write_all(&pattern::bytes(SEED, to)[from..]).unwrap();
}

#[track_caller]
fn await_unread(reader: &Socket, count: usize) {
    eventually("FIONREAD", || sys::ioctl(reader, sys::SIOCINQ).unwrap() as usize == count);
}

fn write_rest(writer: &Socket, reader: &Socket) {
    write(writer, PREFIX, WHOLE);
    await_unread(reader, WHOLE);
}

/// One call for `room` bytes must return those from `from` to `to`.
#[track_caller]
fn expect(reader: &Socket, room: usize, flags: i32, from: usize, to: usize) {
    let data = sys::recv(reader, room, flags).unwrap();
    assert_eq!(data.len(), to - from);
    pattern::check(SEED, from, &data);
}

fn one_read() {
    straddle(|writer, reader| {
        write_rest(writer, reader);
        expect(reader, PREFIX - 1, 0, 0, PREFIX - 1);
        await_unread(reader, WHOLE - PREFIX + 1);
        expect(reader, 2 * WHOLE, MSG_DONTWAIT, PREFIX - 1, WHOLE);
        assert_eq!(errno(sys::recv(reader, 1, MSG_DONTWAIT)), Some(libc::EAGAIN));
    });
}

fn peek() {
    straddle(|writer, reader| {
        expect(reader, WHOLE, MSG_PEEK, 0, PREFIX);
        write_rest(writer, reader);
        for room in [PREFIX - 1, PREFIX, PREFIX + 1, WHOLE + 1] {
            expect(reader, room, MSG_PEEK, 0, room.min(WHOLE));
        }
        expect(reader, 10, 0, 0, 10);
        expect(reader, WHOLE, MSG_PEEK, 10, WHOLE);
        expect(reader, WHOLE, 0, 10, WHOLE);
    });
}

fn peek_offset() {
    straddle(|writer, reader| {
        write_rest(writer, reader);
        set_int_option(reader, SOL_SOCKET, SO_PEEK_OFF, 0).unwrap();
        for from in (0..WHOLE).step_by(600) {
            expect(reader, 600, MSG_PEEK | MSG_DONTWAIT, from, from + 600);
        }
        expect(reader, WHOLE, 0, 0, WHOLE);
    });
}

fn discard() {
    straddle(|writer, reader| {
        write_rest(writer, reader);
        assert_eq!(sys::recv(reader, PREFIX + 7, MSG_TRUNC).unwrap().len(), PREFIX + 7);
        expect(reader, WHOLE, 0, PREFIX + 7, WHOLE);
    });
}

/// Has a call wait for the whole stream, whose rest comes in two parts.
fn waits_for_the_rest(writer: &Socket, reader: &Socket, room: usize, flags: i32) {
    thread::scope(|scope| {
        let call = scope.spawn(|| expect(reader, room, flags, 0, WHOLE));
        for (from, to) in [(PREFIX, WHOLE - 1), (WHOLE - 1, WHOLE)] {
            thread::sleep(Duration::from_millis(30));
            assert!(!call.is_finished(), "it returned with {from} bytes");
            write(writer, from, to);
        }
    });
}

fn wait_all() {
    straddle(|writer, reader| waits_for_the_rest(writer, reader, WHOLE, MSG_WAITALL));
}

fn peek_and_wait_all() {
    straddle(|writer, reader| {
        waits_for_the_rest(writer, reader, WHOLE, MSG_PEEK | MSG_WAITALL);
        expect(reader, WHOLE, 0, 0, WHOLE);
    });
}

/// Neither part reaches the mark alone.
fn low_water_mark() {
    straddle(|writer, reader| {
        set_int_option(reader, SOL_SOCKET, SO_RCVLOWAT, WHOLE as i32).unwrap();
        write(writer, PREFIX, WHOLE - 1);
        await_unread(reader, WHOLE - 1);
        assert_eq!(sys::poll(reader, POLLIN, Duration::ZERO), 0);
        let epoll = super::unseen::Edges::of(reader);
        epoll.take(Duration::ZERO);
        write(writer, WHOLE - 1, WHOLE);
        epoll.expect(POLLIN);
        expect(reader, 2 * WHOLE, 0, 0, WHOLE);
    });
}

fn splice_to_a_pipe() {
    straddle(|writer, reader| {
        write_rest(writer, reader);
        let (out, into) = nix::unistd::pipe().unwrap();
        let mut moved = 0;
        while moved < WHOLE {
            let count = splice(reader, None, &into, None, WHOLE, SpliceFFlags::empty()).unwrap();
            assert_ne!(count, 0, "an end of file after {moved} bytes");
            moved += count;
        }
        let mut data = [0; WHOLE];
        File::from(out).read_exact(&mut data).unwrap();
        pattern::check(SEED, 0, &data);
    });
}

fn end_of_file() {
    straddle(|writer, reader| {
        write(writer, PREFIX, WHOLE);
        writer.shutdown(Shutdown::Write).unwrap();
        assert_ne!(sys::poll(reader, POLLRDHUP, PATIENCE) & POLLRDHUP, 0);
        expect(reader, 2 * WHOLE, MSG_WAITALL, 0, WHOLE);
        expect(reader, 1, 0, WHOLE, WHOLE);
    });
}

/// The end of the stream arrives by RDMA while TCP's window still holds its beginning back.
fn prefix_still_unsent() {
    let _trigger = switch_after_bytes(1);
    let (client, mut server) = Transport::Auto.pair();
    server.set_recv_buffer_size(16 << 10).unwrap();
    set_int_option(&client, SOL_SOCKET, libc::SO_SNDBUFFORCE, 2 << 20).unwrap();
    let prefix = client.send_with_flags(&pattern::bytes(SEED, 1 << 19), MSG_DONTWAIT).unwrap();
    await_upgrade([&client, &server]);
    write(&client, prefix, prefix + WHOLE);
    drop(client);
    eventually("the rest", || Status::of(&server).rdma_received == WHOLE);
    assert!(Status::of(&server).tcp_received < prefix);
    let mut data = Vec::new();
    server.read_to_end(&mut data).unwrap();
    assert_eq!(data.len(), prefix + WHOLE);
    pattern::check(SEED, 0, &data);
}
