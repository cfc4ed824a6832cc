//! Listeners: their ports, their queues and their children.

use std::io::{Read, Write};
use std::time::{Duration, Instant};

use libc::{EAGAIN, POLLOUT};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::signal::{SaFlags, Signal};
use nix::sys::wait::{waitpid, WaitStatus};
use socket2::Socket;

use super::{add_sized, errno, expect, EXCLUSIVE};
use crate::fixture::{eventually, provider, Provider, Side, Status, Transport};
use crate::suites::differential::{add_cases, sys, Group, Run, Sock, Switch};

pub fn register(group: &mut Group) {
    add_cases!(group; port_zero, signal_in_epoll_wait, fork_per_connection);
    add_sized(group, "restarts", [200, 10], restarts);
    add_sized(group, "resets_before_accept", [1000, 20], resets_before_accept);
    group.add_with("never_accepts", EXCLUSIVE, never_accepts);
}

fn port_zero(run: &Run) {
    let listener = run.socket("listener", Side::B);
    listener.bind(([0, 0, 0, 0], 0));
    listener.listen(1);
    drop(run.unrecorded_client(Side::B.address(false, listener.address().port())));
    listener.accept("server");
}

fn restarts(run: &Run, times: usize) {
    let address = Side::B.address(false, run.private_port());
    // The connections of the last few lives stay open.
    let mut open = std::collections::VecDeque::new();
    for _ in 0..times {
        let listener = run.transport.socket(Side::B, false);
        listener.set_reuse_address(true).unwrap();
        listener.bind(&address.into()).expect("bind");
        sys::listen(&listener, 1).expect("listen");
        let client = run.unrecorded_client(address);
        open.push_front((listener.accept().unwrap().0, client));
        open.truncate(4);
    }
    let (server, client) = open.pop_back().unwrap();
    server.send(b"from an earlier life").unwrap();
    run.adopt("client", client).recv_with(100, 0);
}

fn never_accepts(run: &Run) {
    let listener = run.bound("listener");
    listener.listen(4);
    let before = (run.transport != Transport::Tcp).then(|| Side::B.stats());
    let start = |_| {
        let client = run.transport.socket(Side::A, false);
        client.set_nonblocking(true).unwrap();
        assert_eq!(errno(client.connect(&listener.address().into())), Some(libc::EINPROGRESS));
        client
    };
    // On iWARP a connect waits only ten seconds, and the debug kernel needs that long to start 200.
    let count = if provider() == Provider::Siw { 40 } else { 200 };
    let clients: Vec<_> = (0..count).map(start).collect();
    let events = |client: &Socket| sys::poll(client, POLLOUT, Duration::ZERO);
    let complete = || clients.iter().filter(|&client| events(client) == POLLOUT).count();
    eventually("five connections", || complete() >= 5);
    if run.switch == Switch::AtOnce {
        let moved = || clients.iter().filter(|client| Status::of(client).is_upgraded()).count();
        eventually("five upgrades", || moved() >= 5);
    }
    // A request that is refused has come after all the others, and so they have been seen.
    let deaf = run.bound("deaf");
    run.socket("last", Side::A).connect(deaf.address());
    expect(run, "about five complete", complete() <= 8, true);
    let ended = clients.iter().filter(|client| events(client) & !POLLOUT != 0);
    let errors = ended.map(|client| client.take_error().unwrap()?.raw_os_error());
    expect(run, "errors of the others, which wait", errors.collect(), Vec::new());
    if let Some(rise) = before.map(|before| Side::B.stats().since(&before)) {
        // Only a connection in the backlog has a queue pair and buffers, of which it starts with eight.
        assert!(rise["accepts"] <= 5 && rise["post_recv"] <= 5 * 16, "{rise:?}");
    }
}

fn epoll_of(socket: &Sock) -> Epoll {
    let epoll = Epoll::new(EpollCreateFlags::empty()).unwrap();
    epoll.add(socket.raw(), EpollEvent::new(EpollFlags::EPOLLIN, 0)).unwrap();
    epoll
}

fn signal_in_epoll_wait(run: &Run) {
    let (_client, server) = run.pair();
    let epoll = epoll_of(&server);
    sys::catch(Signal::SIGUSR1, SaFlags::SA_RESTART);
    let call =
        run.spawn("epoll_wait", move || Ok(epoll.wait(&mut [EpollEvent::empty()], 60_000u16)?));
    run.interrupt(&call, Signal::SIGUSR1);
}

fn resets_before_accept(run: &Run, times: usize) {
    const TIMEOUT_MS: u16 = 200;
    let listener = run.listener().nonblocking();
    listener.raw().listen(times as i32).unwrap();
    let epoll = epoll_of(&listener);
    for _ in 0..times {
        let client = run.unrecorded_client(listener.address());
        client.set_linger(Some(Duration::ZERO)).unwrap();
    }
    run.settle();
    let accepted = std::iter::from_fn(|| listener.raw().accept().ok()).count();
    expect(run, "accepted", accepted, times);
    expect(run, "accept's errno", errno(listener.raw().accept()), Some(EAGAIN));
    let start = Instant::now();
    expect(run, "events", epoll.wait(&mut [EpollEvent::empty()], TIMEOUT_MS), Ok(0));
    assert!(start.elapsed() >= Duration::from_millis(TIMEOUT_MS.into()));
}

fn fork_per_connection(run: &Run) {
    const ROUNDS: u8 = 5;
    let listener = run.listener();
    let serve = |_| {
        let client = run.unrecorded_client(listener.address());
        let (server, _) = listener.raw().accept().unwrap();
        let child = sys::fork(|| {
            for _ in 0..ROUNDS {
                server.send(&sys::recv(&server, 1, 0).unwrap()).unwrap();
            }
        });
        (client, child)
    };
    let mut served: Vec<_> = (0..8).map(serve).collect();
    for round in 0..ROUNDS {
        served.iter_mut().for_each(|(client, _)| client.write_all(&[round]).unwrap());
    }
    for (mut client, child) in served {
        let mut echo = Vec::new();
        client.read_to_end(&mut echo).unwrap();
        run.count_received(echo.len());
        expect(run, "echo", echo, (0..ROUNDS).collect());
        assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
    }
}
