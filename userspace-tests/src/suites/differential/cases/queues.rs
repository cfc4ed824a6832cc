//! What waits in a socket, and how a program sees and steers that: cork, ioctls and TCP_INFO.

use std::net::Shutdown;
use std::time::Duration;

use libc::*;

use crate::fixture::Side;
use crate::fixture::Stopwatch;
use crate::suites::differential::sys::{self, opt, Opt};
use crate::suites::differential::transcript::Bytes;
use crate::suites::differential::{add_cases, clogged, counting, Group, Run, Sock, CLOG, PATIENCE};

const CORK: Opt = opt!(SOL_TCP, TCP_CORK);
const NO_DELAY: Opt = opt!(SOL_TCP, TCP_NODELAY);

pub fn register(group: &mut Group) {
    add_cases!(group;
        cork_holds_for_a_while, more_holds_for_a_while, corked_data_is_released,
        cork_passes_full_segments, no_delay, ioctls_in_each_state, interface_ioctls,
        queues_add_up, unsent_low_water_mark, low_water_mark_above_the_buffer, info_counts_bytes, info_lengths,
    );
}

/// Records that what `send` sent arrives by itself, but no sooner than tcp(7)'s 200 ms, less a margin.
#[track_caller]
fn held(run: &Run, server: &Sock, send: impl FnOnce()) {
    let start = Stopwatch::start();
    send();
    run.note("arrives", sys::poll(server.raw(), POLLIN, PATIENCE) == POLLIN);
    run.note("was held", start.elapsed() >= Duration::from_millis(150));
    run.settle();
    server.recv(100);
}

fn cork_holds_for_a_while(run: &Run) {
    let (client, server) = run.pair();
    client.set(CORK, 1);
    held(run, &server, || assert_eq!(client.raw().send(b"corked").unwrap(), 6));
}

fn more_holds_for_a_while(run: &Run) {
    let (client, server) = run.pair();
    held(run, &server, || assert_eq!(client.raw().send_with_flags(b"more", MSG_MORE).unwrap(), 4));
}

fn corked_data_is_released(run: &Run) {
    type Release = fn(&socket2::Socket) -> std::io::Result<()>;
    let releases: [(&str, i32, i32, Release); 5] = [
        ("uncork", 1, 0, |socket| CORK.set(socket, 0)),
        ("TCP_NODELAY", 1, 0, |socket| NO_DELAY.set(socket, 1)),
        ("urgent data", 1, 0, |socket| socket.send_out_of_band(b"!").map(drop)),
        ("a last send", 0, MSG_MORE, |socket| socket.send(b"end").map(drop)),
        ("shutdown", 1, MSG_MORE, |socket| socket.shutdown(Shutdown::Write)),
    ];
    for (what, cork, flags, release) in releases {
        let (client, server) = run.pair();
        client.set(CORK, cork);
        client.call(&format!("unsent after {what}"), |socket| {
            socket.send_with_flags(b"held", flags)?;
            release(socket)?;
            sys::ioctl(socket, sys::SIOCOUTQNSD)
        });
        server.recv(100);
    }
}

fn cork_passes_full_segments(run: &Run) {
    let (client, server) = run.pair();
    client.set(CORK, 1);
    client.ask("send", |socket| socket.send(&counting(50_000)));
    client.ask("most has left", |socket| Ok(sys::ioctl(socket, sys::SIOCOUTQNSD)? < 50_000));
    client.close();
    server.recv_to_end();
}

fn no_delay(run: &Run) {
    let (client, server) = run.pair();
    client.set(NO_DELAY, 1);
    client.call("three sends", |socket| (0..3).try_for_each(|_| socket.send(b"ab").map(drop)));
    server.recv(100);
}

fn ioctls_in_each_state(run: &Run) {
    const SIOCGPGRP: u64 = 0x8904;
    const SIOCGSTAMP: u64 = 0x8906;
    let (client, server) = run.pair();
    client.send(b"data");
    for socket in [run.socket("fresh", Side::A), run.listener(), client, server] {
        let queues = [sys::SIOCINQ, sys::SIOCOUTQ, sys::SIOCOUTQNSD, sys::SIOCATMARK];
        for request in queues.into_iter().chain([SIOCGPGRP, SIOCGSTAMP, TCGETS, FIONBIO, 0x89ef]) {
            socket.ask(&format!("ioctl({request:#x})"), |socket| sys::ioctl(socket, request));
        }
    }
}

fn interface_ioctls(run: &Run) {
    for socket in [run.socket("four", Side::B), run.socket6("six", Side::B)] {
        for request in [SIOCGIFINDEX, SIOCGIFMTU, SIOCGIFFLAGS, SIOCGIFADDR, SIOCGIFNETMASK] {
            socket.ask(&format!("ioctl({request:#x})"), |socket| {
                sys::interface_ioctl(socket, request, Side::B.link()).map(Bytes)
            });
        }
    }
}

fn queues_add_up(run: &Run) {
    let (client, server) = clogged(run);
    let size = |socket: &Sock, request| sys::ioctl(socket.raw(), request).unwrap() as usize;
    let total = || size(&client, sys::SIOCOUTQ) + size(&server, sys::SIOCINQ);
    sys::poll(server.raw(), POLLIN, PATIENCE);
    crate::fixture::eventually("every byte is in one queue", || total() == CLOG);
    run.note("some is unsent", size(&client, sys::SIOCOUTQNSD) > 0);
    client.ask("TCP_INFO agrees", |socket| Ok(sys::tcp_info(socket)?.notsent_bytes() > 0));
}

fn unsent_low_water_mark(run: &Run) {
    let (client, server) = clogged(run);
    // A third of SDP's send queue must be free too: see `differences::send_queue_limit`.
    server.recv_with(CLOG / 2, MSG_WAITALL);
    client.wait_for(POLLOUT);
    client.set(opt!(SOL_TCP, TCP_NOTSENT_LOWAT), 1000);
    run.note("writable", sys::poll(client.raw(), POLLOUT, Duration::ZERO));
    client.spawn("poll", |socket| Ok(sys::poll(socket, POLLOUT, PATIENCE * 2)));
    server.recv_with(CLOG / 2, MSG_WAITALL);
}

fn low_water_mark_above_the_buffer(run: &Run) {
    let (client, server) = run.pair_with(|socket| socket.set_recv_buffer_size(20_000).unwrap());
    server.set(opt!(SOL_SOCKET, SO_RCVLOWAT), 1 << 20);
    server.get(opt!(SOL_SOCKET, SO_RCVLOWAT));
    client.hide();
    server.hide();
    opt!(SOL_SOCKET, SO_SNDBUFFORCE).set(client.raw(), 1 << 20).unwrap();
    client.raw().send_with_flags(&counting(200_000), MSG_DONTWAIT).unwrap();
    server.wait_for(POLLIN);
}

fn info_counts_bytes(run: &Run) {
    let (client, server) = run.pair();
    let counts = |socket: &Sock| {
        let info = sys::tcp_info(socket.raw()).unwrap();
        let sent = info.bytes_sent() - info.bytes_retrans();
        [sent, info.bytes_acked(), info.bytes_received(), info.notsent_bytes().into()]
    };
    // TCP counts the client's SYN as a byte.
    let before = [counts(&client), counts(&server)];
    client.send(&counting(10_000));
    server.send(b"reply");
    server.recv(100);
    for (socket, before) in [&client, &server].into_iter().zip(before) {
        run.watch("sent, acked, received, unsent", || {
            counts(socket).iter().zip(before).map(|(now, then)| now - then).collect::<Vec<_>>()
        });
        socket.ask("has a segment size", |socket| Ok(sys::tcp_info(socket)?.snd_mss() >= 536));
    }
}

fn info_lengths(run: &Run) {
    let (socket, info) = (run.listener(), opt!(SOL_TCP, TCP_INFO));
    for length in [-1, 0, 1, 104, 512] {
        socket.ask(&format!("TCP_INFO of {length}"), |s| Ok(info.get_bytes(s, length)?.len()));
    }
    socket.ask("set(TCP_INFO)", |socket| info.set(socket, 1));
}
