//! Peers that die, and links that do.

use std::time::Duration;

use libc::{ECONNRESET, ETIMEDOUT};
use nix::sys::signal::{kill, Signal};
use nix::sys::wait::waitpid;

use super::{errno, expect, EXCLUSIVE};
use crate::fixture::Stopwatch;
use crate::suites::differential::{
    add_cases, cut_link, keep_alive, small_buffers, sys, Group, Run, PATIENCE,
};

pub fn register(group: &mut Group) {
    add_cases!(group; peer_is_killed);
    group.add_with("close_on_a_cut_link", EXCLUSIVE, close_on_a_cut_link);
    group.add_with("keepalive_on_a_cut_link", EXCLUSIVE, keepalive_on_a_cut_link);
}

fn peer_is_killed(run: &Run) {
    for (unread, right) in [(&b""[..], Ok(Vec::new())), (b"unread", Err(Some(ECONNRESET)))] {
        let (client, server) = run.pair();
        client.send(unread);
        let child = sys::fork(|| std::thread::sleep(PATIENCE * 3));
        server.close();
        client.raw().set_read_timeout(Some(PATIENCE)).unwrap();
        kill(child, Signal::SIGKILL).unwrap();
        let result = sys::recv(client.raw(), 10, 0).map_err(|error| error.raw_os_error());
        expect(run, "recv", result, right);
        waitpid(child, None).unwrap();
    }
}

fn close_on_a_cut_link(run: &Run) {
    const LINGER: Duration = Duration::from_secs(1);
    /// Far less than either transport takes to give up on its own.
    const SLACK: Duration = Duration::from_secs(5);
    let pairs = [None, Some(LINGER)].map(|linger| {
        let (client, server) = run.pair_with(small_buffers);
        client.hide();
        server.hide();
        client.raw().set_linger(linger).unwrap();
        client.fill();
        (linger.unwrap_or_default(), client, server)
    });
    let cut = cut_link();
    let _servers = pairs.map(|(linger, client, server)| {
        let start = Stopwatch::start();
        drop(client);
        let time = start.elapsed();
        expect(
            run,
            "close takes its time",
            (linger * 9 / 10..linger + SLACK).contains(&time),
            true,
        );
        server
    });
    // Closing the servers over the mended link ends the orphans.
    drop(cut);
}

fn keepalive_on_a_cut_link(run: &Run) {
    let (client, server) = run.pair();
    // An upgraded stream that RDMA had never carried would go back to TCP.
    for word in [b"one", b"two"] {
        client.send(word);
        server.recv(10);
    }
    server.hide();
    keep_alive(&client, 3);
    let _cut = cut_link();
    client.raw().set_read_timeout(Some(Duration::from_secs(15))).unwrap();
    expect(run, "recv's errno", errno(sys::recv(client.raw(), 10, 0)), Some(ETIMEDOUT));
    run.settle();
}
