//! Writes that are large enough for zero copy, which must change nothing that a program can see.

use std::io::IoSlice;
use std::net::Shutdown;

use libc::*;

use super::data::recvmsg;
use crate::suites::differential::sys::{self, opt};
use crate::suites::differential::transcript::Bytes;
use crate::suites::differential::{add_cases, counting, large_buffers, Group, Run, Sock, PATIENCE};

const SIZE: usize = 150_001;

pub fn register(group: &mut Group) {
    add_cases!(group;
        nobody_reads, reader_waits, reader_wants_more, reader_wants_less, reader_peeks,
        reader_discards, reader_polls_and_sips, low_water_mark, between_other_data, vectors,
        buffer_is_free_on_return, then_closed, closed_unread,
    );
}

fn roomy_pair(run: &Run) -> (Sock, Sock) {
    run.pair_with(large_buffers)
}

#[track_caller]
fn send(socket: &Sock) {
    socket.send(&counting(SIZE));
}

fn nobody_reads(run: &Run) {
    let (client, server) = roomy_pair(run);
    send(&client);
    send(&server);
    server.recv_with(SIZE, MSG_PEEK);
    server.recv(SIZE);
    client.recv_with(2 * SIZE, 0);
}

fn reader_waits(run: &Run) {
    let (client, server) = roomy_pair(run);
    server.spawn_recv(SIZE, MSG_WAITALL);
    send(&client);
}

fn reader_wants_more(run: &Run) {
    let (client, server) = roomy_pair(run);
    server.spawn_recv(3 * SIZE, MSG_WAITALL);
    send(&client);
    client.send(b"a little");
    send(&client);
    client.shutdown(Shutdown::Write);
}

fn reader_wants_less(run: &Run) {
    let (client, server) = roomy_pair(run);
    server.spawn_recv(40_000, MSG_WAITALL);
    send(&client);
    server.recv(SIZE);
}

fn reader_peeks(run: &Run) {
    let (client, server) = roomy_pair(run);
    server.spawn_recv(SIZE, MSG_WAITALL | MSG_PEEK);
    send(&client);
    server.recv(SIZE);
}

fn reader_discards(run: &Run) {
    let (client, server) = roomy_pair(run);
    server.spawn_recv(SIZE - 10, MSG_WAITALL | MSG_TRUNC);
    send(&client);
    server.recv(SIZE);
}

fn reader_polls_and_sips(run: &Run) {
    for (length, flags) in [(5_000, MSG_DONTWAIT), (40_000, 0)] {
        let (client, server) = roomy_pair(run);
        server.spawn("poll and recv", move |socket| {
            let mut data = Vec::new();
            while data.len() < SIZE && sys::poll(socket, POLLIN, PATIENCE * 2) == POLLIN {
                data.extend(sys::recv(socket, length, flags)?);
            }
            Ok(Bytes(data))
        });
        send(&client);
    }
}

fn low_water_mark(run: &Run) {
    let (client, server) = roomy_pair(run);
    server.set(opt!(SOL_SOCKET, SO_RCVLOWAT), SIZE as i32 + 5);
    send(&client);
    client.send(b"enough");
    server.recv_with(2 * SIZE, 0);
}

fn between_other_data(run: &Run) {
    let (client, server) = roomy_pair(run);
    server.spawn_recv(2 * SIZE, MSG_WAITALL);
    client.call("three sends", |socket| {
        Ok([
            socket.send_with_flags(b"header", MSG_MORE)?,
            socket.send(&counting(SIZE))?,
            socket.send_out_of_band(b"trailer!")?,
        ])
    });
    server.recv_with(1, MSG_OOB);
}

fn vectors(run: &Run) {
    let ((client, server), data) = (roomy_pair(run), counting(SIZE));
    let parts = [&data[..3], &data[1..70_000], &[], &data[..100], &data[7..]].map(IoSlice::new);
    server.spawn("recvmsg", |socket| {
        let message = sys::recvmsg(socket, &[5, 60_000, 0, 1, 100_000], MSG_WAITALL)?;
        Ok(Bytes(message.parts.concat()))
    });
    client.call("sendmsg", |socket| socket.send_vectored(&parts));
    recvmsg(&server, &[40_000, 40_000], 0);
}

fn buffer_is_free_on_return(run: &Run) {
    let ((client, server), mut data) = (roomy_pair(run), counting(SIZE));
    client.call("send and overwrite", |socket| {
        socket.send(&data).inspect(|_| {
            data.fill(0);
        })
    });
    server.recv(SIZE);
}

fn then_closed(run: &Run) {
    let (client, server) = roomy_pair(run);
    client.ask("send", |socket| socket.send(&counting(SIZE)));
    drop(client);
    server.recv_to_end();
}

fn closed_unread(run: &Run) {
    let (client, server) = roomy_pair(run);
    send(&client);
    server.close();
    send(&client);
}
