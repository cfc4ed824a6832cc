//! Being told of events: select, poll, epoll in each mode, and SIGIO. Every step of every case compares
//! poll's mask; these are about the wake-ups.

use std::net::Shutdown;
use std::os::fd::AsFd;
use std::time::Duration;

use libc::{MSG_OOB, MSG_WAITALL, POLLIN, POLLOUT, POLLRDHUP, SOL_SOCKET};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::select::{select, FdSet};
use nix::sys::signal::{SaFlags, Signal};
use nix::sys::time::TimeVal;

use crate::fixture::Side;
use crate::suites::differential::sys::{self, opt};
use crate::suites::differential::transcript::Flags;
use crate::suites::differential::{add_cases, small_buffers, Group, Run, Sock, PATIENCE};

const IN: EpollFlags = EpollFlags::EPOLLIN;
const OUT: EpollFlags = EpollFlags::EPOLLOUT;
const EDGE: EpollFlags = EpollFlags::EPOLLET;
const INPUT: EpollFlags = IN.union(EpollFlags::EPOLLPRI).union(EpollFlags::EPOLLRDHUP);

/// SIGIO's reasons.
const POLL_IN: u32 = 1;
const POLL_OUT: u32 = 2;
const POLL_ERR: u32 = 4;
const POLL_PRI: u32 = 5;

pub fn register(group: &mut Group) {
    add_cases!(group;
        select_sets, poll_wakes, level_triggered, edge_triggered, one_shot, exclusive,
        edge_on_connect, edge_on_refusal, edge_on_each_client, edge_when_room_returns,
        edge_is_not_repeated, edge_at_the_low_water_mark, signal_for_input, signal_for_a_reset,
        signal_for_connections, signal_when_room_returns,
    );
}

/// An epoll instance that holds one socket.
struct Poller<'a>(&'a Run, Epoll);

impl<'a> Poller<'a> {
    fn new(run: &'a Run, socket: &Sock, flags: EpollFlags) -> Self {
        let epoll = Epoll::new(EpollCreateFlags::empty()).unwrap();
        epoll.add(socket.raw(), EpollEvent::new(flags, 0)).unwrap();
        Self(run, epoll)
    }

    fn take(&self, timeout: Duration) -> Flags {
        let mut events = [EpollEvent::empty()];
        self.1.wait(&mut events, timeout.as_millis() as u16).unwrap();
        Flags::events(events[0].events().bits())
    }

    /// Records the pending event, or that there is none.
    #[track_caller]
    fn check(&self) {
        self.0.watch("epoll is ready", || sys::poll(&self.1 .0, POLLIN, Duration::ZERO) != 0);
        self.0.note("epoll_wait", self.take(Duration::ZERO));
    }
}

fn select_sets(run: &Run) {
    let look = |socket: &Sock| {
        socket.ask("select", |socket| {
            let mut sets = [FdSet::new(); 3];
            sets.iter_mut().for_each(|set| set.insert(socket.as_fd()));
            let [read, write, except] = &mut sets;
            select(None, read, write, except, &mut TimeVal::new(0, 0))?;
            Ok(sets.map(|set| set.contains(socket.as_fd())))
        });
    };
    look(&run.socket("fresh", Side::A));
    let listener = run.listener();
    look(&listener);
    let client = run.client("client", &listener);
    look(&listener);
    let server = listener.accept("server");
    look(&server);
    client.send_with(b"data!", MSG_OOB);
    look(&server);
    client.reset();
    look(&server);
}

fn poll_wakes(run: &Run) {
    let wait = |socket: &Sock, events: i16| {
        socket.spawn(&format!("poll({:?})", Flags::events(events)), move |socket| {
            Ok(sys::poll(socket, events, PATIENCE * 2) != 0)
        });
    };
    let listener = run.listener();
    wait(&listener, POLLIN);
    let client = run.client("client", &listener);
    let server = listener.accept("server");
    [POLLIN, POLLRDHUP, 0].into_iter().for_each(|events| wait(&server, events));
    client.send(b"data");
    client.shutdown(Shutdown::Write);
    server.shutdown(Shutdown::Write);
}

fn stream_events(run: &Run, mode: EpollFlags) {
    let (client, server) = run.pair();
    let poller = Poller::new(run, &server, INPUT | mode);
    let steps: [&dyn Fn(); 7] = [
        &|| client.send(b"one"),
        &|| client.send(b"two"),
        &|| server.recv(2),
        &|| server.recv(10),
        &|| client.send_with(b"!", MSG_OOB),
        &|| client.shutdown(Shutdown::Write),
        &|| client.disconnect(),
    ];
    poller.check();
    for step in steps {
        step();
        poller.check();
        if mode == EpollFlags::EPOLLONESHOT {
            poller.check();
            poller.1.modify(server.raw(), &mut EpollEvent::new(INPUT | mode, 0)).unwrap();
        }
    }
}

fn level_triggered(run: &Run) {
    stream_events(run, EpollFlags::empty());
}

fn edge_triggered(run: &Run) {
    stream_events(run, EDGE);
}

fn one_shot(run: &Run) {
    stream_events(run, EpollFlags::EPOLLONESHOT);
}

fn exclusive(run: &Run) {
    let listener = run.listener();
    for _ in 0..2 {
        let Poller(_, epoll) = Poller::new(run, &listener, IN | EpollFlags::EPOLLEXCLUSIVE);
        run.spawn("epoll_wait", move || {
            // In strict mode, one that slept through the upgrade would have another woken too.
            sys::run_when_woken();
            Ok(epoll.wait(&mut [EpollEvent::empty()], 40_000u16)?)
        });
    }
    let _clients = ["first", "second"].map(|name| run.client(name, &listener));
}

fn edge_on_connect(run: &Run) {
    let (listener, client) = (run.listener(), run.socket("client", Side::A).nonblocking());
    let poller = Poller::new(run, &client, INPUT | OUT | EDGE);
    poller.check();
    client.connect(listener.address());
    poller.check();
    let server = listener.accept("server");
    server.send(b"greeting");
    poller.check();
    server.close();
    poller.check();
}

fn edge_on_refusal(run: &Run) {
    let (deaf, client) = (run.bound("deaf"), run.socket("client", Side::A).nonblocking());
    let poller = Poller::new(run, &client, OUT | EDGE);
    poller.check();
    client.connect(deaf.address());
    poller.check();
}

fn edge_on_each_client(run: &Run) {
    let listener = run.listener();
    let poller = Poller::new(run, &listener, IN | OUT | EDGE);
    let _clients = ["first", "second"].map(|name| {
        poller.check();
        let client = run.client(name, &listener);
        poller.check();
        client.send(b"not the listener's business");
        client
    });
    poller.check();
}

fn edge_when_room_returns(run: &Run) {
    let (client, server) = run.pair_with(small_buffers);
    let poller = Poller::new(run, &client, OUT | EDGE);
    client.hide();
    server.hide();
    for _ in 0..3 {
        poller.take(Duration::ZERO);
        let sent = client.fill();
        run.count_received(sys::recv(server.raw(), sent, MSG_WAITALL).unwrap().len());
        run.note("epoll_wait", poller.take(PATIENCE));
    }
}

/// A program that leaves data unread, or has nothing to write, must not be woken by its own sends.
fn edge_is_not_repeated(run: &Run) {
    let (client, server) = run.pair();
    client.send(b"unread");
    let poller = Poller::new(run, &server, IN | OUT | EDGE);
    poller.check();
    for _ in 0..3 {
        server.send(b"data");
        client.recv(10);
        poller.check();
    }
}

fn edge_at_the_low_water_mark(run: &Run) {
    let (client, server) = run.pair();
    server.set(opt!(SOL_SOCKET, SO_RCVLOWAT), 6);
    let poller = Poller::new(run, &server, IN | EDGE);
    for _ in 0..3 {
        client.send(b"abc");
        poller.check();
    }
}

/// Records whether `step` raises SIGIO for a reason.
#[track_caller]
fn raises(run: &Run, reason: u32, step: impl FnOnce()) {
    sys::catch(Signal::SIGIO, SaFlags::SA_RESTART);
    // Two signals that are pending at once become one, so only the first reason is sure to be seen.
    step();
    run.watch(&format!("SIGIO for {reason}"), || sys::caught_with(Signal::SIGIO, reason));
}

fn asynchronous(socket: &Sock) {
    sys::catch(Signal::SIGIO, SaFlags::SA_RESTART);
    sys::own(socket.raw(), true);
}

fn signal_for_input(run: &Run) {
    let (client, server) = run.pair();
    asynchronous(&server);
    raises(run, POLL_IN, || client.send(b"data"));
    raises(run, POLL_IN, || client.send(b"more"));
    raises(run, POLL_PRI, || client.send_with(b"!", MSG_OOB));
    raises(run, POLL_IN, || client.shutdown(Shutdown::Write));

    let (client, server) = run.pair();
    client.shutdown(Shutdown::Write);
    asynchronous(&client);
    server.close();
    run.watch("SIGIO", || sys::caught(Signal::SIGIO));
}

fn signal_for_a_reset(run: &Run) {
    let (client, server) = run.pair();
    asynchronous(&server);
    raises(run, POLL_ERR, || client.reset());
}

fn signal_for_connections(run: &Run) {
    let listener = run.listener();
    let client = run.socket("client", Side::A).nonblocking();
    asynchronous(&client);
    raises(run, POLL_OUT, || client.connect(listener.address()));
    asynchronous(&listener);
    raises(run, POLL_IN, || drop(run.client("second", &listener)));
}

fn signal_when_room_returns(run: &Run) {
    let (client, server) = run.pair_with(small_buffers);
    client.hide();
    server.hide();
    asynchronous(&client);
    raises(run, POLL_OUT, || {
        let sent = client.fill();
        run.count_received(sys::recv(server.raw(), sent, MSG_WAITALL).unwrap().len());
        client.wait_for(POLLOUT);
    });
}
