//! The ends of a connection: half close, close, linger and reset.

use std::net::Shutdown;
use std::time::Duration;

use libc::*;
use nix::sys::signal::{SaFlags, Signal};

use crate::fixture::Side;
use crate::fixture::Stopwatch;
use crate::suites::differential::sys;
use crate::suites::differential::{add_cases, clogged, Group, Run, Sock, PATIENCE};

pub fn register(group: &mut Group) {
    add_cases!(group;
        reason_for_the_last_sigio,
        half_close, shut_for_reading, shut_both_ways, data_after_shutting_both_ways,
        shutdown_repeated, shutdown_unconnected, shutdown_with_bad_argument, close_after_sending,
        send_to_a_closed_peer, close_with_unread_data, reset_keeps_queued_data, error_is_taken_once,
        reset_after_half_close, reset_after_own_half_close, reset_after_both_have_closed,
        unread_data_after_both_have_closed, delivery_after_close, delivery_after_shutdown,
        data_for_a_flushing_orphan, linger_with_nothing_queued, linger_expires, linger_until_delivered,
        reset_discards_unsent_data, data_for_an_orphan_that_has_switched,
    );
}

/// What a program may try on a socket whose connection has ended.
fn aftermath(socket: &Sock) {
    socket.names();
    socket.recv(100);
    socket.recv(100);
    socket.send(b"late");
    socket.send(b"later");
    socket.error();
    socket.shutdown(Shutdown::Both);
    socket.recv(100);
}

fn half_close(run: &Run) {
    let (client, server) = run.pair();
    client.send(b"request");
    client.shutdown(Shutdown::Write);
    client.send(b"more");
    server.recv(100);
    server.recv_with(100, 0);
    server.names();
    server.send(b"reply");
    server.shutdown(Shutdown::Write);
    aftermath(&client);
    aftermath(&server);
}

fn shut_for_reading(run: &Run) {
    let (client, server) = run.pair();
    client.send(b"before");
    server.shutdown(Shutdown::Read);
    server.recv_with(100, 0);
    server.recv_with(100, 0);
    client.send(b"after");
    server.recv_with(100, 0);
    server.send(b"reply");
    client.recv(100);
}

fn shut_both_ways(run: &Run) {
    let (client, server) = run.pair();
    client.send(b"unread");
    server.shutdown(Shutdown::Both);
    server.recv(100);
    client.recv(100);
    client.close();
    aftermath(&server);
}

fn data_after_shutting_both_ways(run: &Run) {
    let (client, server) = run.pair();
    server.shutdown(Shutdown::Both);
    client.send(b"unwanted");
    aftermath(&server);
    aftermath(&client);
}

fn shutdown_repeated(run: &Run) {
    let (client, server) = run.pair();
    for socket in [&client, &server, &client] {
        for how in [Shutdown::Write, Shutdown::Write, Shutdown::Read, Shutdown::Both] {
            socket.shutdown(how);
        }
    }
}

fn shutdown_unconnected(run: &Run) {
    for how in [Shutdown::Read, Shutdown::Write, Shutdown::Both] {
        let client = run.socket("client", Side::A);
        client.shutdown(how);
        client.recv(10);
        client.send(b"data");
    }
}

fn shutdown_with_bad_argument(run: &Run) {
    let (client, _server) = run.pair();
    for how in [-1, 3, i32::MAX] {
        client.call(&format!("shutdown({how})"), |socket| sys::shutdown(socket, how));
    }
}

fn close_after_sending(run: &Run) {
    let (client, server) = run.pair();
    client.raw().send(b"last words").unwrap();
    client.close();
    server.recv(4);
    aftermath(&server);
}

fn send_to_a_closed_peer(run: &Run) {
    let (client, server) = run.pair();
    client.close();
    server.send(b"");
    server.send(b"first");
    server.send(b"second");
    aftermath(&server);
}

fn close_with_unread_data(run: &Run) {
    let (client, server) = run.pair();
    client.send(b"unread");
    server.recv(3);
    server.close();
    aftermath(&client);
}

fn reset_keeps_queued_data(run: &Run) {
    let (client, server) = run.pair();
    client.send(b"sent before the reset");
    client.reset();
    server.recv_with(4, MSG_PEEK);
    server.recv(4);
    aftermath(&server);
}

fn error_is_taken_once(run: &Run) {
    let takers: [fn(&Sock); 5] = [
        |socket| socket.error(),
        |socket| socket.send(b"data"),
        |socket| socket.send(b""),
        |socket| socket.recv_with(10, MSG_PEEK),
        |socket| socket.recv(0),
    ];
    for take in takers {
        let (client, server) = run.pair();
        server.reset();
        take(&client);
        take(&client);
    }
}

fn reset_after_half_close(run: &Run) {
    let (client, server) = run.pair();
    client.send(b"data");
    client.shutdown(Shutdown::Write);
    client.reset();
    aftermath(&server);
}

fn reset_after_own_half_close(run: &Run) {
    let (client, server) = run.pair();
    server.shutdown(Shutdown::Write);
    client.reset();
    aftermath(&server);
}

fn reset_after_both_have_closed(run: &Run) {
    let (client, server) = run.pair();
    client.send(b"data");
    client.shutdown(Shutdown::Write);
    server.shutdown(Shutdown::Write);
    client.reset();
    aftermath(&server);
}

fn unread_data_after_both_have_closed(run: &Run) {
    let (client, server) = run.pair();
    client.send(b"unread");
    client.shutdown(Shutdown::Write);
    server.shutdown(Shutdown::Write);
    server.close();
    aftermath(&client);
}

fn delivery_after_close(run: &Run) {
    let (client, server) = clogged(run);
    client.close();
    server.recv_to_end();
}

fn delivery_after_shutdown(run: &Run) {
    let (client, server) = clogged(run);
    client.shutdown(Shutdown::Write);
    client.ask("state", |socket| Ok(sys::tcp_info(socket)?.state()));
    server.recv_to_end();
    client.show();
    server.show();
    server.send(b"received");
    client.recv(100);
}

fn data_for_a_flushing_orphan(run: &Run) {
    let (client, server) = clogged(run);
    client.close();
    server.send(b"unwanted");
    server.wait_for(POLLERR);
    server.error();
}

/// In mid-stream the end of the stream overtakes the clog, and must not count as having arrived.
fn data_for_an_orphan_that_has_switched(run: &Run) {
    let (client, server) = clogged(run);
    run.settle();
    client.close();
    run.settle();
    server.send(b"unwanted");
    server.wait_for(POLLERR);
    server.error();
}

/// Closes with a linger time, and returns how long that took.
fn linger(socket: Sock, time: Duration) -> Duration {
    socket.raw().set_linger(Some(time)).unwrap();
    let start = Stopwatch::start();
    drop(socket);
    start.elapsed()
}

fn linger_with_nothing_queued(run: &Run) {
    let (client, server) = run.pair();
    client.send(b"data");
    run.note("returns before its time", linger(client, PATIENCE) < PATIENCE / 2);
    run.settle();
    server.recv_to_end();
}

fn linger_expires(run: &Run) {
    let (client, server) = clogged(run);
    let time = linger(client.nonblocking(), Duration::from_secs(1));
    run.note("waits for its time", (Duration::from_millis(980)..PATIENCE).contains(&time));
    server.recv_to_end();
}

fn linger_until_delivered(run: &Run) {
    let (client, server) = clogged(run);
    let last = client.raw().try_clone().unwrap();
    last.set_linger(Some(PATIENCE * 2)).unwrap();
    client.close();
    run.spawn("close", move || {
        drop(last);
        Ok(())
    });
    std::io::copy(&mut server.raw(), &mut std::io::sink()).unwrap();
    server.shutdown(Shutdown::Write);
}

fn reset_discards_unsent_data(run: &Run) {
    let (client, server) = clogged(run);
    client.reset();
    server.wait_for(POLLERR);
    server.ask("read to the end", |mut socket| std::io::copy(&mut socket, &mut std::io::sink()));
}

/// TCP raises `POLL_IN` as well, which shows only if the first signal is no longer pending.
fn reason_for_the_last_sigio(run: &Run) {
    const POLL_HUP: u32 = 6;
    let (client, server) = run.pair();
    client.shutdown(Shutdown::Write);
    sys::catch(Signal::SIGIO, SaFlags::SA_RESTART);
    sys::own(client.raw(), true);
    server.close();
    run.watch("a hang-up", || sys::caught_with(Signal::SIGIO, POLL_HUP));
}
