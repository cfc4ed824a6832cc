//! sendfile and splice.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;

use libc::{MSG_OOB, MSG_WAITALL};
use nix::fcntl::{splice, SpliceFFlags};
use nix::sys::sendfile::sendfile;
use nix::sys::signal::{SaFlags, Signal};

use crate::fixture::Side;
use crate::suites::differential::transcript::Bytes;
use crate::suites::differential::{add_cases, counting, file_with, sys, Group, Run, Sock};

pub fn register(group: &mut Group) {
    add_cases!(group;
        send_a_file, send_a_large_file, send_a_file_when_it_cannot, from_a_pipe, to_a_pipe,
        to_a_pipe_blocks, to_a_pipe_when_it_cannot, to_a_pipe_stops_at_the_mark, socket_to_socket,
    );
}

fn pipe() -> (File, File) {
    let (reader, writer) = nix::unistd::pipe().unwrap();
    (reader.into(), writer.into())
}

fn shift(from: impl AsFd, to: impl AsFd, length: usize) -> io::Result<usize> {
    Ok(splice(from, None, to, None, length, SpliceFFlags::empty())?)
}

/// Splices from a socket into a new pipe, and returns what that then holds.
fn through_a_pipe(socket: &socket2::Socket, length: usize) -> io::Result<Bytes> {
    let (mut reader, writer) = pipe();
    let mut data = vec![0; shift(socket, &writer, length)?];
    reader.read_exact(&mut data)?;
    Ok(Bytes(data))
}

#[track_caller]
fn splice_out(socket: &Sock, length: usize) {
    socket.call(&format!("splice({length})"), |socket| through_a_pipe(socket, length));
}

fn send_a_file(run: &Run) {
    let ((client, server), file) = (run.pair(), file_with(&counting(10_000)));
    for (mut offset, length) in [(0, 10), (4090, 12), (5, 0), (3, 20_000), (10_000, 1)] {
        client.call(&format!("sendfile({offset}, {length})"), |socket| {
            Ok((sendfile(socket, &file, Some(&mut offset), length)?, offset))
        });
        server.recv(20_000);
    }
}

fn send_a_large_file(run: &Run) {
    const SIZE: usize = 1_000_003;
    let ((client, server), file) = (run.pair(), file_with(&counting(SIZE)));
    server.spawn_recv(SIZE, MSG_WAITALL);
    client.call("sendfile", |socket| Ok(sendfile(socket, &file, Some(&mut 0), SIZE)?));
}

fn send_a_file_when_it_cannot(run: &Run) {
    let ((client, _server), file) = (run.pair(), file_with(b"data"));
    client.shutdown(Shutdown::Write);
    for socket in [client, run.socket("fresh", Side::A), run.listener()] {
        sys::catch(Signal::SIGPIPE, SaFlags::empty());
        socket.call("sendfile", |socket| Ok(sendfile(socket, &file, Some(&mut 0), 4)?));
        run.note("SIGPIPE", sys::caught(Signal::SIGPIPE));
    }
}

fn from_a_pipe(run: &Run) {
    let ((client, server), (reader, mut writer)) = (run.pair(), pipe());
    writer.write_all(&counting(9_000)).unwrap();
    client.call("splice(5)", |socket| shift(&reader, socket, 5));
    client.call("splice(20000)", |socket| shift(&reader, socket, 20_000));
    server.recv(20_000);
}

fn to_a_pipe(run: &Run) {
    let (client, server) = run.pair();
    client.send(b"one ");
    client.send(&counting(9_000));
    splice_out(&server, 6);
    server.recv(2);
    splice_out(&server, 0);
    splice_out(&server, 20_000);
    client.close();
    splice_out(&server, 10);
}

fn to_a_pipe_blocks(run: &Run) {
    let (client, server) = run.pair();
    server.spawn("splice", |socket| through_a_pipe(socket, 100));
    client.send(b"data");
    server.spawn("splice", |socket| through_a_pipe(socket, 100));
    client.reset();
}

fn to_a_pipe_when_it_cannot(run: &Run) {
    let (_client, server) = run.pair();
    for socket in [server.nonblocking(), run.socket("fresh", Side::A), run.listener()] {
        splice_out(&socket, 10);
    }
}

fn to_a_pipe_stops_at_the_mark(run: &Run) {
    let (client, server) = run.pair();
    client.send_with(b"ab!", MSG_OOB);
    client.send(b"cd");
    splice_out(&server, 10);
    server.recv_with(1, MSG_OOB);
    server.recv(10);
}

fn socket_to_socket(run: &Run) {
    let ((source, inward), (outward, sink), (reader, writer)) = (run.pair(), run.pair(), pipe());
    source.send(&counting(20_000));
    inward.call("splice", |socket| shift(socket, &writer, 30_000));
    outward.call("splice", |socket| shift(&reader, socket, 30_000));
    sink.recv(30_000);
}
