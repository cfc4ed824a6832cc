//! Urgent data: MSG_OOB, SO_OOBINLINE, the mark and SIGURG.

use std::net::Shutdown;

use libc::*;
use nix::sys::signal::{SaFlags, Signal};

use super::data::recvmsg;
use crate::suites::differential::sys::{self, opt, Opt};
use crate::suites::differential::{add_cases, counting, Group, Run, PATIENCE};

const INLINE: Opt = opt!(SOL_SOCKET, SO_OOBINLINE);
const PEEK_OFFSET: Opt = opt!(SOL_SOCKET, SO_PEEK_OFF);

pub fn register(group: &mut Group) {
    add_cases!(group;
        out_of_band, inline, alone, peeked, skipped_when_unread, without_room, superseded,
        superseded_at_the_mark, inline_superseded, made_inline_later, stops_wait_all,
        wakes_only_priority_waiters, signal, before_accept, before_the_end, before_a_reset,
        ends_a_long_send, empty, stops_a_peek_at_an_offset, skipped_by_a_peek_that_waits,
        before_the_offset_of_a_peek, at_the_offset_of_a_peek, superseded_under_a_peek,
    );
}

fn out_of_band(run: &Run) {
    let (client, server) = run.pair();
    server.recv_with(1, MSG_OOB);
    client.send_with(b"before!", MSG_OOB);
    client.send(b"after");
    recvmsg(&server, &[10], MSG_OOB);
    server.recv_with(1, MSG_OOB);
    server.recv(3);
    server.recv(100);
    server.recv(100);
    server.recv_with(1, MSG_OOB);
}

fn inline(run: &Run) {
    let (client, server) = run.pair();
    server.set(INLINE, 1);
    client.send_with(b"before!", MSG_OOB);
    client.send(b"after");
    server.recv_with(1, MSG_OOB);
    server.recv(100);
    server.recv_with(100, MSG_PEEK);
    server.recv(100);
}

fn alone(run: &Run) {
    let (client, server) = run.pair();
    client.send_with(b"!", MSG_OOB);
    server.recv_with(1, MSG_OOB);
    server.recv(10);
    client.send(b"after");
    server.recv(10);
}

fn peeked(run: &Run) {
    let (client, server) = run.pair();
    client.send_with(b"ab!", MSG_OOB);
    client.send(b"cd");
    server.recv_with(1, MSG_OOB | MSG_PEEK);
    server.recv_with(10, MSG_PEEK);
    server.recv(10);
    server.recv_with(10, MSG_PEEK);
    server.recv_with(1, MSG_OOB);
    server.recv(10);
}

fn stops_a_peek_at_an_offset(run: &Run) {
    let (client, server) = run.pair();
    server.set(PEEK_OFFSET, 1);
    client.send_with(b"abc!", MSG_OOB);
    client.send(b"def");
    server.recv_with(5, MSG_PEEK | MSG_WAITALL);
    server.recv_with(5, MSG_PEEK);
    server.recv(10);
}

fn skipped_by_a_peek_that_waits(run: &Run) {
    let (client, server) = run.pair();
    server.set(PEEK_OFFSET, 2);
    client.send_with(b"ab!", MSG_OOB);
    client.send(b"cd");
    server.spawn_recv(6, MSG_PEEK | MSG_WAITALL);
    client.send(b"ef");
    client.send(b"gh");
    server.recv_with(5, MSG_PEEK);
}

fn before_the_offset_of_a_peek(run: &Run) {
    let (client, server) = run.pair();
    server.set(PEEK_OFFSET, 1);
    client.send_with(b"!", MSG_OOB);
    client.send(b"ab");
    client.send(b"cd");
    server.recv_with(10, MSG_PEEK);
    server.recv(10);
}

fn at_the_offset_of_a_peek(run: &Run) {
    let (client, server) = run.pair();
    server.set(PEEK_OFFSET, 0);
    client.send_with(b"!", MSG_OOB);
    server.recv_with(10, MSG_PEEK | MSG_DONTWAIT);
    client.send(b"ab");
    client.send(b"cd");
    server.recv_with(10, MSG_PEEK);
    server.recv_with(10, MSG_PEEK);
    server.recv(10);
}

fn superseded_under_a_peek(run: &Run) {
    let (client, server) = run.pair();
    server.set(PEEK_OFFSET, 0);
    client.send_with(b"!", MSG_OOB);
    server.spawn_recv(10, MSG_PEEK);
    client.send_with(b"ab?", MSG_OOB);
    server.recv(10);
}

fn skipped_when_unread(run: &Run) {
    let (client, server) = run.pair();
    client.send_with(b"ab!", MSG_OOB);
    server.recv(10);
    server.recv(10);
    server.recv_with(1, MSG_OOB);
    client.send(b"cd");
    server.recv(10);
}

fn without_room(run: &Run) {
    let (client, server) = run.pair();
    client.send_with(b"1", MSG_OOB);
    recvmsg(&server, &[0], MSG_OOB);
    server.recv_with(1, MSG_OOB);
    client.send_with(b"2", MSG_OOB);
    recvmsg(&server, &[4], MSG_OOB | MSG_TRUNC);
}

fn superseded(run: &Run) {
    let (client, server) = run.pair();
    client.send_with(b"ab1", MSG_OOB);
    client.send_with(b"cd2", MSG_OOB);
    client.send(b"ef");
    server.recv_with(1, MSG_OOB);
    server.recv(10);
    server.recv(10);
}

fn superseded_at_the_mark(run: &Run) {
    let (client, server) = run.pair();
    client.send_with(b"1", MSG_OOB);
    client.send_with(b"2", MSG_OOB);
    client.send_with(b"ab3", MSG_OOB);
    server.recv(10);
    server.recv_with(1, MSG_OOB);
    client.send_with(b"cd4", MSG_OOB);
    server.recv(10);
}

fn inline_superseded(run: &Run) {
    let (client, server) = run.pair();
    server.set(INLINE, 1);
    client.send_with(b"1", MSG_OOB);
    client.send_with(b"ab2", MSG_OOB);
    server.recv(10);
    server.recv(10);
}

fn made_inline_later(run: &Run) {
    let (client, server) = run.pair();
    client.send_with(b"ab!", MSG_OOB);
    server.recv_with(1, MSG_OOB);
    server.set(INLINE, 1);
    server.recv(10);
    server.recv(10);
}

fn stops_wait_all(run: &Run) {
    let (client, server) = run.pair();
    client.send(b"ab");
    server.spawn_recv(10, MSG_WAITALL);
    client.send_with(b"cd!", MSG_OOB);
    client.send(b"ef");
    server.recv(10);
}

fn wakes_only_priority_waiters(run: &Run) {
    let (client, server) = run.pair();
    let patience = PATIENCE * 2;
    server.spawn("poll(POLLPRI)", move |socket| Ok(sys::poll(socket, POLLPRI, patience)));
    server.spawn("poll(POLLIN)", move |socket| Ok(sys::poll(socket, POLLIN, patience)));
    client.send_with(b"!", MSG_OOB);
    client.send(b"data");
}

fn signal(run: &Run) {
    let (client, server) = run.pair();
    sys::own(server.raw(), false);
    for _ in 0..2 {
        sys::catch(Signal::SIGURG, SaFlags::SA_RESTART);
        client.send(b"plain");
        run.watch("SIGURG", || sys::caught(Signal::SIGURG));
        client.send_with(b"!", MSG_OOB);
        run.watch("SIGURG", || sys::caught(Signal::SIGURG));
    }
}

fn before_accept(run: &Run) {
    let listener = run.listener();
    let client = run.client("client", &listener);
    client.send_with(b"ab!", MSG_OOB);
    let server = listener.accept("server");
    server.recv_with(1, MSG_OOB);
    server.recv(10);
}

fn before_the_end(run: &Run) {
    let (client, server) = run.pair();
    client.send_with(b"ab!", MSG_OOB);
    client.shutdown(Shutdown::Write);
    server.recv(10);
    server.recv_with(1, MSG_OOB | MSG_PEEK);
    server.recv(10);
    server.recv_with(1, MSG_OOB);
}

fn before_a_reset(run: &Run) {
    let (client, server) = run.pair();
    client.send_with(b"ab!", MSG_OOB);
    client.reset();
    server.recv_with(1, MSG_OOB);
    server.recv(10);
    server.recv(10);
}

fn ends_a_long_send(run: &Run) {
    let (client, server) = run.pair();
    client.send_with(&counting(20_000), MSG_OOB);
    server.recv_with(1, MSG_OOB);
    server.recv(30_000);
}

fn empty(run: &Run) {
    let (client, server) = run.pair();
    client.send(b"ab");
    client.send_with(b"", MSG_OOB);
    client.send(b"cd");
    server.recv_with(1, MSG_OOB);
    server.recv(10);
}
