//! io_uring, which makes the socket calls without blocking and retries them when poll says so.

use std::io;
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{cqueue, opcode, squeue, IoUring};
use libc::{MSG_WAITALL, POLLIN, POLLRDHUP};
use nix::sys::socket::{SockaddrIn, SockaddrLike};

use crate::fixture::Side;
use crate::suites::differential::transcript::{Bytes, Flags};
use crate::suites::differential::{
    add_cases, counting, small_buffers, sys, Group, Run, Sock, PATIENCE,
};

pub fn register(group: &mut Group) {
    add_cases!(group;
        send_and_receive, wait_all, read_and_write, send_waits_for_room, connect_and_accept, refused,
        accept_many, poll_many, cancel, shutdown_and_reset,
    );
}

struct Ring<'a>(&'a Run, IoUring);

fn fd(socket: &Sock) -> Fd {
    Fd(socket.raw().as_raw_fd())
}

impl<'a> Ring<'a> {
    fn new(run: &'a Run) -> Self {
        Self(run, IoUring::new(8).unwrap())
    }

    fn submit(&mut self, entry: squeue::Entry) {
        let _ = sys::submit(&mut self.1, &[], |_, _| entry);
    }

    fn recv(&mut self, socket: &Sock, length: usize, flags: i32) -> impl Fn() -> Vec<u8> {
        let socket = fd(socket);
        sys::submit(&mut self.1, &vec![b'?'; length], move |buffer, length| {
            opcode::Recv::new(socket, buffer, length).flags(flags).build()
        })
    }

    fn send(&mut self, socket: &Sock, data: &[u8], flags: i32) {
        let _ = sys::submit(&mut self.1, data, |buffer, length| {
            opcode::Send::new(fd(socket), buffer, length).flags(flags).build()
        });
    }

    fn connect(&mut self, socket: &Sock, to: &Sock) {
        let std::net::SocketAddr::V4(to) = to.address() else { panic!("not IPv4") };
        let family = (libc::AF_INET as u16).to_ne_bytes();
        let mut name = [&family[..], &to.port().to_be_bytes(), &to.ip().octets()].concat();
        name.resize(SockaddrIn::size() as usize, 0);
        let _ = sys::submit(&mut self.1, &name, |name, length| {
            opcode::Connect::new(fd(socket), name.cast(), length).build()
        });
    }

    fn next(&mut self) -> cqueue::Entry {
        let patience = Timespec::from(PATIENCE);
        self.1.submitter().submit_with_args(1, &SubmitArgs::new().timespec(&patience)).unwrap();
        self.1.completion().next().expect("a completion")
    }

    /// Waits for a completion, and records what `show` makes of its result and whether more will come.
    #[track_caller]
    fn complete_as<T: std::fmt::Debug>(&mut self, show: impl FnOnce(i32) -> T) {
        let entry = self.next();
        let result = match entry.result() {
            error @ ..0 => Err(io::Error::from_raw_os_error(-error)),
            value => Ok((show(value), cqueue::more(entry.flags()))),
        };
        self.0.result("completion", result);
        self.0.settle();
    }

    #[track_caller]
    fn complete(&mut self) {
        self.complete_as(|result| result);
    }

    #[track_caller]
    fn pending(&mut self) {
        self.0.note("completions", self.1.completion().len());
    }
}

fn send_and_receive(run: &Run) {
    let ((client, server), mut ring) = (run.pair(), Ring::new(run));
    ring.send(&client, b"already there", 0);
    ring.complete();
    let data = ring.recv(&server, 16, 0);
    ring.complete_as(|length| (length, Bytes(data())));
    let data = ring.recv(&server, 16, 0);
    ring.pending();
    client.raw().send(b"comes later").unwrap();
    ring.complete_as(|length| (length, Bytes(data())));
}

fn wait_all(run: &Run) {
    let ((client, server), mut ring) = (run.pair(), Ring::new(run));
    client.send(b"one ");
    let data = ring.recv(&server, 8, MSG_WAITALL);
    ring.pending();
    client.raw().send(b"two three").unwrap();
    ring.complete_as(|length| (length, Bytes(data())));
}

fn read_and_write(run: &Run) {
    let ((client, server), mut ring) = (run.pair(), Ring::new(run));
    let (from, to) = (fd(&client), fd(&server));
    let data = sys::submit(&mut ring.1, &[0; 8], |at, n| opcode::Read::new(to, at, n).build());
    let _ = sys::submit(&mut ring.1, b"data", |at, n| opcode::Write::new(from, at, n).build());
    run.note("lengths", [ring.next().result(), ring.next().result()]);
    run.note("data", Bytes(data()));
}

fn send_waits_for_room(run: &Run) {
    const SIZE: usize = 1 << 20;
    let ((client, server), mut ring) = (run.pair_with(small_buffers), Ring::new(run));
    ring.send(&client, &counting(SIZE), MSG_WAITALL);
    ring.pending();
    let data = ring.recv(&server, SIZE, MSG_WAITALL);
    run.note("lengths", [ring.next().result(), ring.next().result()]);
    run.note("data", Bytes(data()));
    run.count_received(SIZE);
}

fn connect_and_accept(run: &Run) {
    let (listener, client) = (run.listener(), run.socket("client", Side::A));
    let (mut accepting, mut connecting) = (Ring::new(run), Ring::new(run));
    accepting.submit(opcode::Accept::new(fd(&listener), null_mut(), null_mut()).build());
    accepting.pending();
    connecting.connect(&client, &listener);
    run.note("accepted", accepting.next().result() > 0);
    connecting.complete();
}

fn refused(run: &Run) {
    let (deaf, client) = (run.bound("deaf"), run.socket("client", Side::A));
    let mut ring = Ring::new(run);
    ring.connect(&client, &deaf);
    run.note("completion", ring.next().result());
}

fn accept_many(run: &Run) {
    let (listener, mut ring) = (run.listener(), Ring::new(run));
    ring.submit(opcode::AcceptMulti::new(fd(&listener)).build());
    let _clients = ["first", "second", "third"].map(|name| {
        let client = run.socket(name, Side::A);
        client.raw().connect(&listener.address().into()).unwrap();
        ring.complete_as(|descriptor| descriptor > 0);
        client
    });
}

fn poll_many(run: &Run) {
    let ((client, server), mut ring) = (run.pair(), Ring::new(run));
    let events = (POLLIN | POLLRDHUP) as u32;
    ring.submit(opcode::PollAdd::new(fd(&server), events).multi(true).build());
    for _ in 0..2 {
        ring.pending();
        client.send(b"data");
        ring.complete_as(|events| Flags::events(events & i32::from(POLLIN | POLLRDHUP)));
        server.recv(10);
    }
}

fn cancel(run: &Run) {
    let ((client, server), mut ring) = (run.pair(), Ring::new(run));
    let _ = ring.recv(&server, 10, 0);
    ring.submit(opcode::AsyncCancel::new(0).build().user_data(1));
    let mut results = [ring.next(), ring.next()].map(|entry| (entry.user_data(), entry.result()));
    results.sort();
    run.note("completions", results);
    client.send(b"not lost");
    server.recv(10);
}

fn shutdown_and_reset(run: &Run) {
    let ((client, server), mut ring) = (run.pair(), Ring::new(run));
    ring.submit(opcode::Shutdown::new(fd(&client), libc::SHUT_WR).build());
    ring.complete();
    let _ = ring.recv(&server, 10, 0);
    ring.complete();
    let _ = ring.recv(&client, 10, 0);
    server.raw().set_linger(Some(std::time::Duration::ZERO)).unwrap();
    drop(server);
    ring.complete();
    client.shutdown(Shutdown::Both);
}
