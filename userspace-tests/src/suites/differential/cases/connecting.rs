//! connect, listen and accept: their states, their failures and the backlog.

use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::Duration;

use libc::*;
use nix::fcntl::{fcntl, FcntlArg};
use nix::sys::signal::{SaFlags, Signal};

use crate::fixture::Side;
use crate::suites::differential::sys::{self, opt};
use crate::suites::differential::{add_cases, counting, Group, Run, Sock, PATIENCE};

pub fn register(group: &mut Group) {
    add_cases!(group;
        blocking, nonblocking, refused, refused_without_blocking, refusal_is_reported_by_any_call,
        again_after_a_reset, again_after_the_end, disconnect, disconnect_other_states, no_route,
        listen_in_each_state, accept_in_each_state, accept_flags, accepted_in_order,
        data_before_accept, close_before_accept, reset_before_accept, listener_closes_on_its_queue,
        listener_shut_down, children_outlive_the_listener, full_backlog, backlog_raised,
        calls_while_connecting, connect_timeout, connect_interrupted, connect_abandoned,
        send_waits_for_the_connection,
    );
}

fn exchange(client: &Sock, server: &Sock) {
    client.send(b"ping");
    server.recv(10);
    server.send(b"pong");
    client.recv(10);
}

fn blocking(run: &Run) {
    let listener = run.listener();
    let client = run.client("client", &listener);
    client.connect(listener.address());
    let server = listener.accept("server");
    server.connect(listener.address());
    listener.connect(listener.address());
    exchange(&client, &server);
}

fn nonblocking(run: &Run) {
    let (listener, client) = (run.listener(), run.socket("client", Side::A).nonblocking());
    client.connect(listener.address());
    client.error();
    client.names();
    client.connect(listener.address());
    client.connect(listener.address());
    exchange(&client, &listener.accept("server"));
}

fn refused(run: &Run) {
    let (deaf, client) = (run.bound("deaf"), run.socket("client", Side::A));
    client.connect(deaf.address());
    client.error();
    client.ask("getpeername", |socket| socket.peer_addr().map(drop));
    client.recv(10);
    client.send(b"data");
    client.connect(deaf.address());
    deaf.listen(1);
    client.connect(deaf.address());
    exchange(&client, &deaf.accept("server"));
}

fn refused_without_blocking(run: &Run) {
    let (deaf, client) = (run.bound("deaf"), run.socket("client", Side::A).nonblocking());
    client.connect(deaf.address());
    client.connect(deaf.address());
    client.connect(deaf.address());
    client.error();
    deaf.listen(1);
    client.connect(deaf.address());
    client.connect(deaf.address());
    exchange(&client, &deaf.accept("server"));
}

fn refusal_is_reported_by_any_call(run: &Run) {
    let deaf = run.bound("deaf");
    let calls: [fn(&Sock); 4] = [
        |socket| socket.recv(10),
        |socket| socket.send(b"data"),
        |socket| socket.shutdown(Shutdown::Both),
        |socket| socket.listen(1),
    ];
    for call in calls {
        let client = run.socket("client", Side::A).nonblocking();
        client.connect(deaf.address());
        call(&client);
        call(&client);
    }
}

fn again_after_a_reset(run: &Run) {
    let listener = run.listener();
    let client = run.client("client", &listener);
    listener.accept("server").reset();
    client.connect(listener.address());
    client.disconnect();
    client.connect(listener.address());
    exchange(&client, &listener.accept("server"));
}

fn again_after_the_end(run: &Run) {
    let listener = run.listener();
    let client = run.client("client", &listener);
    listener.accept("server").close();
    client.shutdown(Shutdown::Write);
    client.connect(listener.address());
    client.listen(1);
    client.disconnect();
    client.connect(listener.address());
    exchange(&client, &listener.accept("server"));
}

fn disconnect(run: &Run) {
    let listener = run.listener();
    let client = run.client("client", &listener);
    let server = listener.accept("server");
    server.send(b"discarded");
    client.disconnect();
    client.recv(10);
    client.recv(10);
    server.recv(10);
    client.connect(listener.address());
    exchange(&client, &listener.accept("second"));
}

fn disconnect_other_states(run: &Run) {
    run.socket("fresh", Side::A).disconnect();
    let listener = run.listener();
    let client = run.client("client", &listener);
    listener.disconnect();
    client.recv(10);
    listener.listen(1);
}

fn no_route(run: &Run) {
    // The guest has no route beyond its own links.
    let client = run.socket("client", Side::B);
    client.connect(([198, 51, 100, 1], 9));
    client.connect(([224, 0, 0, 1], 9));
    client.connect(([255, 255, 255, 255], 9));
    client.error();
    let client = run.socket6("client6", Side::B).nonblocking();
    client.connect("[2001:db8:ffff::1]:9".parse::<SocketAddr>().unwrap());
    client.connect("[ff0e::1]:9".parse::<SocketAddr>().unwrap());
}

fn listen_in_each_state(run: &Run) {
    let accepting = opt!(SOL_SOCKET, SO_ACCEPTCONN);
    let fresh = run.socket("fresh", Side::B);
    for backlog in [0, 7, -1, i32::MAX] {
        fresh.get(accepting);
        fresh.listen(backlog);
        fresh.ask("backlog", |socket| Ok(sys::tcp_info(socket)?.sacked()));
    }
    fresh.names();
    let (client, server) = run.pair();
    client.listen(1);
    server.listen(1);
    server.get(accepting);
}

fn accept_in_each_state(run: &Run) {
    let (client, server) = run.pair();
    let idle = run.listener().nonblocking();
    for socket in [&run.socket("fresh", Side::B), &run.bound("bound"), &client, &server, &idle] {
        socket.try_accept("child");
    }
}

fn accept_flags(run: &Run) {
    let listener = run.listener().nonblocking();
    for flags in [0, SOCK_NONBLOCK, SOCK_CLOEXEC, 1] {
        let _client = run.client("client", &listener);
        listener.call(&format!("accept4({flags:#x})"), |socket| {
            let (child, _) = socket.accept4(flags)?;
            assert_ne!(child.as_raw_fd(), socket.as_raw_fd());
            Ok((fcntl(&child, FcntlArg::F_GETFL)?, fcntl(&child, FcntlArg::F_GETFD)?))
        });
    }
}

fn accepted_in_order(run: &Run) {
    let listener = run.listener();
    let clients = ["first", "second", "third"].map(|name| run.client(name, &listener));
    for client in &clients {
        let peer = listener.accept("server").raw().peer_addr().unwrap();
        run.note("the next in line", peer.as_socket() == Some(client.address()));
    }
}

fn data_before_accept(run: &Run) {
    let listener = run.listener();
    let client = run.client("client", &listener);
    client.send(&counting(40_000));
    client.shutdown(Shutdown::Write);
    listener.accept("server").recv_to_end();
}

fn close_before_accept(run: &Run) {
    let listener = run.listener();
    let client = run.client("client", &listener);
    client.send(b"and gone");
    client.close();
    let server = listener.accept("server");
    server.names();
    server.recv_to_end();
}

fn reset_before_accept(run: &Run) {
    let listener = run.listener();
    let client = run.client("client", &listener);
    client.send(b"and gone");
    client.reset();
    let server = listener.accept("server");
    server.names();
    server.recv_to_end();
}

fn listener_closes_on_its_queue(run: &Run) {
    let listener = run.listener();
    let [silent, talker] = ["silent", "talker"].map(|name| run.client(name, &listener));
    talker.send(b"data");
    listener.close();
    silent.recv(10);
    talker.send(b"data");
}

fn listener_shut_down(run: &Run) {
    let (listener, port) = (run.socket("listener", Side::B), run.private_port());
    listener.bind((Side::B.ipv4(), port));
    listener.listen(4);
    let queued = run.client("queued", &listener);
    listener.shutdown(Shutdown::Both);
    listener.try_accept("child");
    queued.recv(10);
    run.client("refused", &listener);
    listener.listen(4);
    exchange(&run.client("client", &listener), &listener.accept("server"));
}

fn children_outlive_the_listener(run: &Run) {
    let listener = run.listener();
    let (client, address) = (run.client("client", &listener), listener.address());
    let server = listener.accept("server");
    listener.close();
    run.socket("late", Side::A).connect(address);
    exchange(&client, &server);
}

/// A listener with no room for another connection, and the client that has taken the last.
fn full_listener(run: &Run) -> (Sock, Sock) {
    let listener = run.bound("listener");
    listener.listen(0);
    let first = run.client("first", &listener);
    (listener, first)
}

/// Makes room in a listener, and waits for a client to get in. TCP's does so when it next tries.
#[track_caller]
fn admit(run: &Run, client: &Sock, make_room: impl FnOnce()) {
    make_room();
    sys::poll(client.raw(), POLLOUT, PATIENCE);
    run.settle();
}

fn full_backlog(run: &Run) {
    let (listener, _first) = full_listener(run);
    let client = run.socket("client", Side::A).nonblocking();
    client.connect(listener.address());
    admit(run, &client, || drop(listener.raw().accept().unwrap()));
    exchange(&client, &listener.accept("server"));
}

fn backlog_raised(run: &Run) {
    let (listener, _first) = full_listener(run);
    let client = run.socket("client", Side::A).nonblocking();
    client.connect(listener.address());
    admit(run, &client, || listener.raw().listen(1).unwrap());
}

fn calls_while_connecting(run: &Run) {
    let (listener, _first) = full_listener(run);
    let client = run.socket("client", Side::A).nonblocking();
    client.connect(listener.address());
    client.connect(listener.address());
    client.names();
    client.send(b"data");
    client.recv(10);
    client.recv_with(1, MSG_OOB);
    client.error();
    client.listen(1);
    client.bind((Side::A.ipv4(), 0));
}

fn connect_timeout(run: &Run) {
    let (listener, _first) = full_listener(run);
    let client = run.socket("client", Side::A);
    client.raw().set_write_timeout(Some(Duration::from_millis(50))).unwrap();
    client.connect(listener.address());
    client.connect(listener.address());
    client.send(b"data");
}

fn connect_interrupted(run: &Run) {
    let (listener, _first) = full_listener(run);
    let (client, address) = (run.socket("client", Side::A), listener.address());
    sys::catch(Signal::SIGUSR1, SaFlags::empty());
    sys::catch(Signal::SIGUSR2, SaFlags::SA_RESTART);
    for signal in [Signal::SIGUSR1, Signal::SIGUSR2] {
        run.interrupt(&client.spawn("connect", move |s| s.connect(&address.into())), signal);
    }
    admit(run, &client, || listener.raw().listen(1).unwrap());
}

fn connect_abandoned(run: &Run) {
    let (listener, _first) = full_listener(run);
    let ways: [fn(&Sock); 2] = [|s| s.shutdown(Shutdown::Write), |s| s.disconnect()];
    for abandon in ways {
        let client = run.socket("client", Side::A).nonblocking();
        client.connect(listener.address());
        abandon(&client);
        client.error();
        client.connect(listener.address());
    }
    let (client, address) = (run.socket("blocked", Side::A), listener.address());
    client.spawn("connect", move |socket| socket.connect(&address.into()));
    client.shutdown(Shutdown::Both);
}

fn send_waits_for_the_connection(run: &Run) {
    let (listener, _first) = full_listener(run);
    let client = run.socket("client", Side::A).nonblocking();
    client.connect(listener.address());
    client.raw().set_nonblocking(false).unwrap();
    client.spawn("send", |socket| socket.send(b"early"));
    client.spawn_recv(10, 0);
    admit(run, &client, || drop(listener.raw().accept().unwrap()));
    let server = listener.accept("server");
    server.recv(10);
    server.send(b"reply");
}
