//! Sending and receiving: flags, vectors and odd lengths.

use std::io::{self, IoSlice, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsRawFd;

use libc::*;
use nix::sys::socket::{self as nix_socket, ControlMessage, MsgFlags, MultiHeaders};
use socket2::Socket;

use crate::fixture::Side;
use crate::suites::differential::sys::{self, opt};
use crate::suites::differential::transcript::{Bytes, Flags};
use crate::suites::differential::{add_cases, counting, Group, Run, Sock};

pub fn register(group: &mut Group) {
    add_cases!(group;
        both_ways, no_boundaries, zero_lengths, peek, peek_offset, truncate, wait_all, ignored_flags,
        error_queue, zero_copy_notification, vectors, long_vectors, several_messages, addresses_are_ignored, control_messages,
        bytes_left_in_control_message, unmapped_buffers, unconnected, on_a_listener, file_calls,
        across_many_buffers,
    );
}

#[track_caller]
pub fn recvmsg(socket: &Sock, lengths: &[usize], flags: i32) {
    socket.call(&format!("recvmsg({lengths:?}, {:?})", Flags::message(flags)), |socket| {
        let got = sys::recvmsg(socket, lengths, flags | MSG_DONTWAIT)?;
        let parts: Vec<_> = got.parts.into_iter().map(Bytes).collect();
        Ok((got.length, parts, Flags::message(got.flags), got.name_length, Bytes(got.control)))
    });
}

fn both_ways(run: &Run) {
    let (client, server) = run.pair();
    server.recv(10);
    server.send(b"the server speaks first");
    client.send(b"so does the client");
    client.recv_with(100, 0);
    server.recv_with(100, 0);
    client.recv(10);
}

fn no_boundaries(run: &Run) {
    let (client, server) = run.pair();
    for part in ["one ", "two ", "three"] {
        client.send(part.as_bytes());
    }
    for length in [1, 5, 100, 100] {
        server.recv(length);
    }
}

fn zero_lengths(run: &Run) {
    let (client, server) = run.pair();
    let nothing = || {
        client.send(b"");
        client.call("write(0)", |mut socket| socket.write(b""));
        client.call("writev()", |socket| socket.send_vectored(&[]));
        server.recv(0);
        server.recv_with(0, MSG_PEEK | MSG_DONTWAIT);
        server.call("read(0)", |socket| Ok(nix::unistd::read(socket, &mut [])?));
        recvmsg(&server, &[], 0);
    };
    nothing();
    client.send(b"data");
    nothing();
    server.recv_with(0, 0);
    server.recv(10);
    client.shutdown(Shutdown::Write);
    nothing();
}

fn peek(run: &Run) {
    let (client, server) = run.pair();
    server.recv_with(4, MSG_PEEK | MSG_DONTWAIT);
    client.send(b"first ");
    client.send(b"second");
    server.recv_with(3, MSG_PEEK);
    server.recv_with(100, MSG_PEEK);
    server.recv(2);
    server.recv_with(10, MSG_PEEK | MSG_WAITALL);
    client.close();
    server.recv_with(100, MSG_PEEK | MSG_WAITALL);
    server.recv(100);
    server.recv_with(100, MSG_PEEK);
}

fn peek_offset(run: &Run) {
    let offset = opt!(SOL_SOCKET, SO_PEEK_OFF);
    let (client, server) = run.pair();
    server.set(offset, 0);
    client.send(b"0123456789");
    for (length, flags) in [(3, MSG_PEEK), (3, MSG_PEEK), (4, 0), (9, MSG_PEEK), (1, MSG_PEEK)] {
        server.recv_with(length, flags | MSG_DONTWAIT);
        server.get(offset);
    }
    server.set(offset, -1);
    server.recv_with(3, MSG_PEEK);
    server.get(offset);
}

fn truncate(run: &Run) {
    let (client, server) = run.pair();
    client.send(b"0123456789");
    server.recv_with(3, MSG_TRUNC | MSG_PEEK);
    server.recv_with(3, MSG_TRUNC);
    server.recv(2);
    recvmsg(&server, &[100], MSG_TRUNC);
    server.recv_with(3, MSG_TRUNC | MSG_DONTWAIT);
}

fn wait_all(run: &Run) {
    let (client, server) = run.pair();
    client.send(b"abc");
    server.recv_with(10, MSG_WAITALL | MSG_DONTWAIT);
    server.spawn_recv(6, MSG_WAITALL);
    client.send(b"def");
    client.send(b"ghijk");
    server.spawn_recv(4, MSG_WAITALL | MSG_PEEK);
    client.send(b"l");
    client.send(b"m");
    server.spawn_recv(100, MSG_WAITALL);
    client.shutdown(Shutdown::Write);
}

fn ignored_flags(run: &Run) {
    let (client, server) = run.pair();
    for flag in
        [MSG_EOR, MSG_DONTROUTE, MSG_CONFIRM, MSG_WAITALL, MSG_PEEK, MSG_TRUNC, MSG_ZEROCOPY]
    {
        client.send_with(b"ab", flag);
    }
    for flag in [MSG_EOR, MSG_DONTROUTE, MSG_NOSIGNAL, MSG_MORE, MSG_CTRUNC, MSG_CMSG_CLOEXEC] {
        recvmsg(&server, &[2], flag);
    }
}

fn error_queue(run: &Run) {
    let (client, server) = run.pair();
    client.send(b"data");
    recvmsg(&server, &[10], MSG_ERRQUEUE);
    server.recv_with(10, MSG_ERRQUEUE);
    server.recv(10);
    run.socket("fresh", Side::A).recv_with(10, MSG_ERRQUEUE);
}

fn zero_copy_notification(run: &Run) {
    let (client, server) = run.pair();
    client.set(opt!(SOL_SOCKET, SO_ZEROCOPY), 1);
    for _ in 0..2 {
        client.send_with(b"data", MSG_ZEROCOPY);
        server.recv(10);
        client.call("the error queue", |socket| {
            let control = sys::recvmsg(socket, &[], MSG_ERRQUEUE)?.control;
            // The level, the type and a sock_extended_err, after the length.
            Ok(Bytes(control[size_of::<usize>()..][..24].into()))
        });
    }
}

fn vectors(run: &Run) {
    let (client, server) = run.pair();
    let parts = ["", "one", "", "", "two and ", "three", ""].map(|p| IoSlice::new(p.as_bytes()));
    client.call("sendmsg", |socket| socket.send_vectored(&parts));
    client.call("writev", |mut socket| socket.write_vectored(&parts));
    recvmsg(&server, &[0, 2, 0, 5], MSG_PEEK);
    recvmsg(&server, &[0, 2, 0, 5, 1], 0);
    recvmsg(&server, &[20, 20, 20], 0);
}

fn long_vectors(run: &Run) {
    let (client, server) = run.pair();
    let data = counting(3 * 1025);
    let parts: Vec<_> = data.chunks(3).map(IoSlice::new).collect();
    client.call("sendmsg of 1025", |socket| socket.send_vectored(&parts));
    client.call("sendmsg of 1024", |socket| socket.send_vectored(&parts[1..]));
    server.call("recvmsg of 1024", |socket| {
        sys::recvmsg(socket, &[2; 1024], 0).map(|got| Bytes(got.parts.concat()))
    });
    server.recv(4096);
}

fn several_messages(run: &Run) {
    let (client, server) = run.pair();
    client.call("sendmmsg", |socket| {
        let parts = [[IoSlice::new(b"one")], [IoSlice::new(b"")], [IoSlice::new(b"three")]];
        let mut headers = MultiHeaders::<()>::preallocate(3, None);
        let (fd, flags) = (socket.as_raw_fd(), MsgFlags::empty());
        let sent = nix_socket::sendmmsg(fd, &mut headers, &parts, [None; 3], [], flags)?;
        Ok(sent.map(|message| message.bytes).collect::<Vec<_>>())
    });
    server.call("recvmmsg", |socket| {
        let mut buffers = [[0; 5]; 3];
        let mut parts = buffers.each_mut().map(|buffer| [io::IoSliceMut::new(buffer)]);
        let mut headers = MultiHeaders::<()>::preallocate(3, None);
        let (fd, flags) = (socket.as_raw_fd(), MsgFlags::MSG_DONTWAIT);
        let got = nix_socket::recvmmsg(fd, &mut headers, &mut parts, flags, None)?;
        let lengths: Vec<_> = got.map(|message| message.bytes).collect();
        Ok((lengths, Bytes(buffers.concat())))
    });
}

fn addresses_are_ignored(run: &Run) {
    let (client, server) = run.pair();
    let elsewhere = SocketAddr::from((Side::B.ipv4(), 9)).into();
    client.call("sendto", |socket| socket.send_to(b"data", &elsewhere));
    recvmsg(&server, &[10], 0);
    let fresh = run.socket("fresh", Side::A);
    fresh.call("sendto", |socket| socket.send_to_with_flags(b"data", &elsewhere, MSG_NOSIGNAL));
}

fn control_messages(run: &Run) {
    let (client, server) = run.pair();
    let send = |socket: &Socket, control: &[ControlMessage]| {
        let (fd, data) = (socket.as_raw_fd(), [IoSlice::new(b"x")]);
        Ok(nix_socket::sendmsg::<()>(fd, &data, control, MsgFlags::empty(), None)?)
    };
    client.call("sendmsg(SCM_RIGHTS)", |socket| send(socket, &[ControlMessage::ScmRights(&[2])]));
    client.call("sendmsg(IP_TTL)", |socket| send(socket, &[ControlMessage::Ipv4Ttl(&5)]));
    client.call("sendmsg(SO_RXQ_OVFL)", |socket| send(socket, &[ControlMessage::RxqOvfl(&1)]));
    recvmsg(&server, &[10], 0);
}

fn bytes_left_in_control_message(run: &Run) {
    let (client, server) = run.pair();
    server.set(opt!(SOL_TCP, TCP_INQ), 1);
    client.send(b"0123456789");
    recvmsg(&server, &[4], MSG_PEEK);
    recvmsg(&server, &[4], 0);
    recvmsg(&server, &[10], 0);
    client.close();
    recvmsg(&server, &[10], 0);
}

fn unmapped_buffers(run: &Run) {
    let (client, server) = run.pair();
    client.call("write(NULL)", |socket| sys::transfer_unmapped(socket, true));
    client.send(b"still in order");
    server.call("read(NULL)", |socket| sys::transfer_unmapped(socket, false));
    server.recv(100);
}

fn try_everything(socket: &Sock) {
    for flags in [0, MSG_PEEK, MSG_OOB, MSG_WAITALL, MSG_DONTWAIT] {
        socket.recv_with(10, flags);
    }
    socket.recv(0);
    socket.send(b"data");
    socket.send(b"");
    socket.send_with(b"data", MSG_OOB | MSG_NOSIGNAL);
    socket.error();
}

fn unconnected(run: &Run) {
    try_everything(&run.socket("fresh", Side::A));
    try_everything(&run.bound("bound"));
}

fn on_a_listener(run: &Run) {
    let listener = run.listener();
    let _client = run.client("client", &listener);
    try_everything(&listener);
}

fn file_calls(run: &Run) {
    use nix::{sys::stat, sys::uio, unistd};
    let (client, server) = run.pair();
    client.call("write", |mut socket| socket.write(b"data"));
    server.ask("fstat", |socket| Ok(stat::fstat(socket).map(|s| (s.st_mode, s.st_size))?));
    server.ask("lseek", |socket| Ok(unistd::lseek(socket, 0, unistd::Whence::SeekSet)?));
    server.ask("pread", |socket| Ok(uio::pread(socket, &mut [0; 4], 0)?));
    server.ask("pwrite", |socket| Ok(uio::pwrite(socket, b"data", 0)?));
    server.ask("fsync", |socket| Ok(unistd::fsync(socket)?));
    server.call("read", |mut socket| socket.read(&mut [0; 10]));
}

fn across_many_buffers(run: &Run) {
    let (client, server) = run.pair();
    client.send(&counting(40_000));
    server.recv_with(39_000, MSG_PEEK);
    server.recv(4_079);
    server.recv_with(9_000, MSG_TRUNC);
    recvmsg(&server, &[1, 4_096, 8_191], 0);
    server.recv(40_000);
}
