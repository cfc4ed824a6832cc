// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The switch from TCP: two sockets, each with the real machine, a real endpoint and a model of
//! TCP, whose programs write, read, shut down, close and reset while the switch goes on and the link fails.
//!
//! Every byte is checked as it is read. An end of file must come at the stream's true end, and
//! nobody may see an error without a cause.

mod calls;
pub mod search;
mod socket;
mod tcp;

use crate::fabric::Fabric;
use crate::host::Host;
use crate::nic::{Device, Nic};
use crate::random::{delay, one_in, pick, up_to, Chance};
use crate::scenario::Scenario;
use crate::scheduler::{self, now, sleep, spawn, trace};
use crate::stream::Stream;
use calls::End;
use sdp_protocol::upgrade::Action;
use sdp_protocol::wire::Purpose;
use sdp_protocol::{Endpoint, Failure, Instant, Peer, Span};
use socket::Socket;
use std::cell::Cell;
use std::rc::Rc;

/// Longer than all the timers that may run one after another.
const TIME_LIMIT: Span = Span::seconds(2000);
const STEP_LIMIT: usize = 1_000_000;

/// What became of one side of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    /// It never switched.
    Stayed,
    /// It switched, and returned to TCP without an error.
    WentBack,
    /// It read a whole stream, some of it from each transport.
    Crossed,
    /// It switched, and saw an error.
    Reset,
    /// It switched, and none of the above.
    Switched,
}

#[derive(Clone, Copy, Debug)]
enum Mishap {
    Shutdown,
    Close,
    Reset,
    GiveUp,
    AbortLink,
    RemoveDevice,
    BreakPosts,
    CutLink,
}

struct Plot {
    mishap: Mishap,
    side: usize,
    /// Which count of steps it goes by, and at what count it happens.
    when: (usize, usize),
}

impl Plot {
    fn random() -> Self {
        use Mishap::*;
        let all = [Shutdown, Close, Reset, GiveUp, AbortLink, RemoveDevice, BreakPosts, CutLink];
        let clock = fastrand::usize(..3);
        let count =
            if clock == 0 { fastrand::usize(..pick(&[60, 150, 600])) } else { up_to(60) - 1 };
        Self { mishap: pick(&all), side: fastrand::usize(..2), when: (clock, count) }
    }
}

/// A program with one thread for each direction.
struct Program {
    socket: Rc<Socket>,
    /// What it means to write.
    goal: usize,
    /// The longest pause between its calls.
    pace: Span,
    /// Whether it keeps its last bytes until the switch, or until the upgrade has failed.
    holds_back: bool,
    stops_writing: Cell<bool>,
    /// Whether it is to close at once, and if so whether with a reset.
    quits: Cell<Option<bool>>,
    saw_error: Cell<bool>,
    threads: Cell<usize>,
}

impl Program {
    async fn write(self: Rc<Self>, shuts_down: bool) {
        let socket = &self.socket;
        let left = || self.goal - socket.outgoing.written.get();
        while left() > 0 && !self.stops_writing.get() && self.quits.get().is_none() {
            let len = up_to(left()).max(left().min(self.goal / 16));
            while self.holds_back && len == left() && socket.may_yet_switch() {
                socket.host.calls.wait(None).await;
            }
            if socket.write(len).await.is_err() {
                self.saw_error.set(true);
                break;
            }
            sleep(delay(self.pace)).await;
        }
        if self.quits.get().is_none() && (shuts_down || self.stops_writing.get()) {
            socket.shut_write();
        }
        self.leave();
    }

    /// Reads until the end of file, or until it has `enough`.
    async fn read(self: Rc<Self>, enough: usize, largest: usize) {
        let stream = &self.socket.incoming;
        while stream.read.get() < enough && self.quits.get().is_none() {
            let before = stream.read.get();
            match self.socket.read(up_to(largest).max(largest / 16)).await {
                Ok(()) if stream.read.get() == before => {}
                Ok(()) => sleep(delay(self.pace)).await,
                Err(End::Error) => {
                    self.saw_error.set(true);
                    break;
                }
                Err(End::OfFile) => {
                    let whole = stream.ended.get() && stream.read == stream.written;
                    assert!(whole, "a truncated stream reads as ended: {stream:?}");
                    break;
                }
            }
        }
        self.leave();
    }

    fn leave(&self) {
        if self.threads.replace(self.threads.get() - 1) == 1 {
            self.socket.close(self.quits.get() == Some(true));
        }
    }
}

struct World {
    fabric: Rc<Fabric>,
    programs: [Rc<Program>; 2],
}

/// Plays one seed. With `traced`, prints every step.
pub fn run(seed: u64, traced: bool) -> [Outcome; 2] {
    scheduler::reset();
    scheduler::TRACING.set(traced);
    fastrand::seed(seed);
    let world = Rc::new(World::new(Scenario::random(true)));
    spawn(world.clone().upgrade());
    let mishaps: Vec<_> = (0..pick(&[0, 1, 1, 1, 2, 3])).map(|_| Plot::random()).collect();
    // The steps since the start, and since each side switched.
    let mut steps = [0; 3];
    while scheduler::step() {
        let begun = [true, world.has_switched(0), world.has_switched(1)];
        for clock in (0..3).filter(|&clock| begun[clock]) {
            for plot in mishaps.iter().filter(|plot| plot.when == (clock, steps[clock])) {
                world.inflict(plot.mishap, plot.side);
            }
            steps[clock] += 1;
        }
        assert!(steps[0] < STEP_LIMIT && now() < Instant(0).after(TIME_LIMIT), "it never ends");
    }
    let quit = world.programs.iter().any(|program| program.quits.get().is_some());
    let broken = mishaps.iter().any(|plot| !matches!(plot.mishap, Mishap::Shutdown));
    let outcomes = [0, 1].map(|side| world.judge(side, quit, broken));
    scheduler::reset();
    outcomes
}

impl World {
    fn new(Scenario { fabric, machines, .. }: Scenario) -> Self {
        trace!("{fabric:?}\n{machines:#?}");
        let fabric = Rc::new(fabric);
        let streams: [Rc<Stream>; 2] = Default::default();
        let unit = Span(fabric.latency.0 + machines[0].latency.0 + machines[1].latency.0 + 1);
        let volume = machines[0].config.small_buffer.min(machines[1].config.small_buffer) * 30;
        let programs = [0, 1].map(|side| {
            let nic = Nic::new(["a", "b"][side], machines[side].device, Rc::default());
            let host = Host::new(machines[side], nic);
            let (outgoing, incoming) = (streams[side].clone(), streams[1 - side].clone());
            Rc::new(Program {
                socket: Socket::new(host, outgoing, incoming),
                goal: if one_in(3) { 0 } else { up_to(volume) },
                pace: unit.times(pick(&[1, 4, 30])),
                holds_back: one_in(3),
                stops_writing: Cell::new(false),
                quits: Cell::new(None),
                saw_error: Cell::new(false),
                threads: Cell::new(2),
            })
        });
        let tcp_latency = unit.times(pick(&[0, 1, 1, 20]));
        // At most one side waits for the other's end of file before it ends its own stream.
        let follower = fastrand::usize(..4);
        for side in [0, 1] {
            let (program, peer) = (&programs[side], &programs[1 - side]);
            let (ours, theirs) = (&program.socket, &peer.socket);
            let hosts = [ours.host.clone(), theirs.host.clone()];
            fabric.carry(&ours.host.nic, &theirs.host.nic, true);
            spawn(ours.tcp.clone().carry(theirs.tcp.clone(), hosts, tcp_latency));
            spawn(ours.clone().work());
            let counts = side != follower && one_in(3);
            spawn(program.clone().write(side != follower && (!counts || one_in(2))));
            spawn(program.clone().read(if counts { peer.goal } else { usize::MAX }, volume));
        }
        Self { fabric, programs }
    }

    /// Builds the connection, whose two ends open at different times.
    async fn upgrade(self: Rc<Self>) {
        let sockets = self.programs.each_ref().map(|program| program.socket.clone());
        sleep(delay(self.programs[0].pace)).await;
        let greetings = sockets
            .each_ref()
            .map(|socket| socket.host.endpoint.borrow().hello_params(Purpose::Native, [0; 16]));
        for side in [0, 1] {
            let (socket, fabric) = (sockets[side].clone(), self.fabric.clone());
            let (greeting, peer) = (greetings[1 - side], sockets[1 - side].host.nic.clone());
            spawn(async move {
                sleep(delay(fabric.latency)).await;
                let (host, is_willing) = (&socket.host, socket.open_link());
                host.nic.interrupted.set(true);
                host.change("is established", |endpoint| {
                    if !is_willing {
                        endpoint.abort();
                    }
                    endpoint.establish(Peer::new(&greeting, false, fabric.latency), now());
                });
                host.clone().work(fabric, peer).await;
            });
        }
    }

    fn has_switched(&self, side: usize) -> bool {
        self.programs[side].socket.has_done(Action::SendSwitch)
    }

    fn inflict(&self, mishap: Mishap, side: usize) {
        trace!("side {side} suffers {mishap:?}");
        let program = &self.programs[side];
        let host = &program.socket.host;
        match mishap {
            Mishap::Shutdown => program.stops_writing.set(true),
            Mishap::Close | Mishap::Reset => {
                program.quits.set(Some(matches!(mishap, Mishap::Reset)));
                host.kill();
            }
            Mishap::GiveUp => program.socket.balk(),
            Mishap::AbortLink => host.change("aborts its link", Endpoint::abort),
            Mishap::RemoveDevice => {
                host.change("loses its device", |endpoint| endpoint.fail(Failure::DeviceRemoved));
            }
            Mishap::BreakPosts => {
                host.nic.device.set(Device { failed_posts: Chance(30), ..host.nic.device.get() });
            }
            Mishap::CutLink => self.fabric.cut.set(true),
        }
    }

    fn judge(&self, side: usize, quit: bool, broken: bool) -> Outcome {
        let program = &self.programs[side];
        let socket @ Socket { host, tcp, closed, incoming, .. } = &*program.socket;
        let name = host.nic.name;
        assert!(closed.get().is_some(), "deadlock: the program of {name} never ends");
        assert!(
            socket.has_done(Action::Conclude) && host.destroyed.get(),
            "deadlock: {name} is never freed"
        );
        assert!(!matches!(host.failure(), Some(Failure::Protocol(_))), "{:?}", host.failure());

        // A link that nothing depended on may fail unseen.
        let is_used = (self.programs.iter())
            .any(|program| program.socket.host.endpoint.borrow().switch_progress().is_used);
        let is_whole = incoming.read == incoming.written;
        let excused = quit || broken && is_used;
        assert!(excused || !program.saw_error.get(), "{name} sees an error without a cause");
        assert!(excused || is_whole, "bytes are lost: {incoming:?}");

        match (self.has_switched(side), program.saw_error.get()) {
            (false, _) => Outcome::Stayed,
            (true, true) => Outcome::Reset,
            _ if socket.has_done(Action::FallBack) => Outcome::WentBack,
            _ if is_whole && (1..incoming.read.get()).contains(&tcp.read.get()) => Outcome::Crossed,
            _ => Outcome::Switched,
        }
    }
}
