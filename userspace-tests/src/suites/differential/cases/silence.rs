//! A peer that has fallen silent, and one that only seems so: keepalive and TCP_USER_TIMEOUT.

use std::time::Duration;

use libc::*;

use crate::fixture::Stopwatch;
use crate::suites::differential::sys::{self, opt};
use crate::suites::differential::{add_cases, clogged, cut_link, keep_alive, Group, Needs, Run};

pub fn register(group: &mut Group) {
    add_cases!(group; keepalive_spares_a_live_peer, user_timeout_on_a_full_peer);
    let needs = Needs { exclusive: true, ..Needs::NOTHING };
    group.add_with("user_timeout", needs, user_timeout);
}

fn keepalive_spares_a_live_peer(run: &Run) {
    let (client, server) = run.pair();
    keep_alive(&client, 1);
    // One probe that went unanswered would end the connection after two seconds.
    client.call("poll", |socket| Ok(sys::poll(socket, POLLIN, Duration::from_millis(2500))));
    client.send(b"still here");
    server.recv(100);
}

fn user_timeout_on_a_full_peer(run: &Run) {
    let (client, _server) = clogged(run);
    client.set(opt!(SOL_TCP, TCP_USER_TIMEOUT), 500);
    client.wait_for(POLLERR);
    client.show();
    client.error();
}

fn user_timeout(run: &Run) {
    const TIMEOUT: Duration = Duration::from_millis(700);
    let (client, server) = run.pair();
    client.set(opt!(SOL_TCP, TCP_USER_TIMEOUT), TIMEOUT.as_millis() as i32);
    server.send(b"received in time");
    server.hide();
    let _cut = cut_link();
    let start = Stopwatch::start();
    client.ask("send", |socket| socket.send(b"lost"));
    client.wait_for(POLLERR);
    run.note("not early", start.elapsed() >= TIMEOUT - Duration::from_millis(20));
    for _ in 0..3 {
        client.recv(100);
    }
    client.send(b"more");
}
