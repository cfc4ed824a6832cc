// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Moves from TCP and back: two sockets, each with the real machine, real endpoints and a model of
//! TCP, whose programs write, read, shut down, close and reset while links come and fail.
//!
//! Every byte is checked as it is read. An end of file must come at the stream's true end, and
//! nobody may see an error without a cause. Between peers that resume, a link's failure is none.

mod calls;
pub mod search;
mod socket;
mod tcp;

use crate::fabric::Fabric;
use crate::host::Host;
use crate::nic::Device;
use crate::random::{delay, one_in, pick, up_to, Chance};
use crate::scenario::Scenario;
use crate::scheduler::{self, now, sleep, spawn, trace};
use crate::stream::Stream;
use calls::End;
use sdp_protocol::upgrade::{Action, Upkeep};
use sdp_protocol::{Endpoint, Failure, Instant, Span};
use socket::{Handshake, Socket};
use std::cell::{Cell, RefCell};
use std::rc::Rc;

/// Longer than all the timers that may run one after another.
const TIME_LIMIT: Span = Span::seconds(2000);
const STEP_LIMIT: usize = 1_000_000;

/// What became of one side of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    /// It never switched.
    Stayed,
    /// It switched to a link that was never used, and returned to TCP without an error.
    WentBack,
    /// It left a link that had a part in its stream, before the end, and saw no error.
    Resumed,
    /// It did that, and switched again.
    MovedTwice,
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
    /// The link goes on completing Sends and Writes, and delivers none.
    Swallow,
    Leave,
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
        let all = [
            Shutdown,
            Close,
            Reset,
            GiveUp,
            AbortLink,
            RemoveDevice,
            BreakPosts,
            CutLink,
            Swallow,
            Leave,
        ];
        let clock = fastrand::usize(..5);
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
            let patience = now().after(Span::seconds(40));
            while self.holds_back && len == left() && socket.may_yet_switch() && now() < patience {
                socket.calls.wait(Some(patience)).await;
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
    /// That of the latest link.
    fabric: RefCell<Rc<Fabric>>,
    programs: [Rc<Program>; 2],
    /// Those of every link that was opened.
    hosts: RefCell<Vec<Rc<Host>>>,
    resumes: bool,
}

/// Plays one seed. With `traced`, prints every step.
pub fn run(seed: u64, traced: bool) -> [Outcome; 2] {
    scheduler::reset();
    scheduler::TRACING.set(traced);
    fastrand::seed(seed);
    let world = Rc::new(World::new(Scenario::random(true)));
    spawn(world.clone().connect());
    let mut mishaps: Vec<_> = (0..pick(&[0, 1, 1, 2, 3, 5])).map(|_| Plot::random()).collect();
    // Without the replay, nothing but a failure that shows can make up for lost bytes.
    mishaps.retain(|plot| world.resumes || !matches!(plot.mishap, Mishap::Swallow));
    // The steps since the start, and since each side's first and second switch.
    let mut steps = [0; 5];
    while scheduler::step() {
        let [a, b] = [0, 1].map(|side| world.switches(side));
        let begun = [true, a > 0, b > 0, a > 1, b > 1];
        for clock in (0..5).filter(|&clock| begun[clock]) {
            for plot in mishaps.iter().filter(|plot| plot.when == (clock, steps[clock])) {
                world.inflict(plot.mishap, plot.side);
            }
            steps[clock] += 1;
        }
        assert!(steps[0] < STEP_LIMIT && now() < Instant(0).after(TIME_LIMIT), "it never ends");
    }
    let quit = world.programs.iter().any(|program| program.quits.get().is_some());
    let broken = mishaps.iter().any(|plot| match plot.mishap {
        Mishap::Shutdown | Mishap::Leave => false,
        Mishap::AbortLink => true,
        _ => !world.resumes,
    });
    let outcomes = [0, 1].map(|side| world.judge(side, quit, broken));
    scheduler::reset();
    outcomes
}

impl World {
    fn new(Scenario { fabric, mut machines, .. }: Scenario) -> Self {
        let streams: [Rc<Stream>; 2] = Default::default();
        let unit = Span(fabric.latency.0 + machines[0].latency.0 + machines[1].latency.0 + 1);
        // A short limit has streams leave links that are sound.
        let failover = pick(&[Span::millis(500), Span::millis(500), unit]);
        for machine in &mut machines {
            machine.settings.failover = (!one_in(6)).then_some(failover);
        }
        trace!("{fabric:?}\n{machines:#?}");
        let volume = machines[0].config.small_buffer.min(machines[1].config.small_buffer) * 30;
        let programs = [0, 1].map(|side| {
            let ends = [side, 1 - side].map(|side| streams[side].clone());
            let socket = Socket::new(["a", "b"][side], machines[side], ends);
            let period = one_in(4).then_some(Span::seconds(2));
            socket.upkeep.set(Upkeep { period, bytes: 1, weight: 0 });
            socket.shortages.set(Chance::sometimes(30));
            socket.tcp.window.set(one_in(3).then(|| volume / pick(&[2, 10])));
            Rc::new(Program {
                socket,
                goal: if one_in(4) { 0 } else { up_to(volume) },
                pace: pick(&[unit, unit.times(4), unit.times(30), Span::seconds(1)]),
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
            let calls = [ours.calls.clone(), theirs.calls.clone()];
            spawn(ours.tcp.clone().carry(theirs.tcp.clone(), calls, tcp_latency));
            spawn(ours.clone().work());
            let counts = side != follower && one_in(3);
            spawn(program.clone().write(side != follower && (!counts || one_in(2))));
            spawn(program.clone().read(if counts { peer.goal } else { usize::MAX }, volume));
        }
        let resumes = machines.iter().all(|machine| machine.settings.failover.is_some());
        Self { fabric: RefCell::new(Rc::new(fabric)), programs, hosts: RefCell::default(), resumes }
    }

    /// Builds a link whenever the client asks. Its two ends open at different times.
    async fn connect(self: Rc<Self>) {
        let mut sockets = self.programs.each_ref().map(|program| program.socket.clone());
        sockets.sort_by_key(|socket| !socket.host().machine.config.active);
        let [client, server] = &sockets;
        sleep(delay(self.programs[0].pace)).await;
        client.tries.set(pick(&[1, 3, 5]));
        client.act(sdp_protocol::upgrade::Machine::refresh);
        while !client.has_done(Action::Conclude) {
            if client.handshake.get() != Handshake::Asking || !server.answer(client) {
                client.calls.wait(None).await;
                continue;
            }
            let fabric = Rc::new(Fabric::clone(&self.fabric.borrow()));
            fabric.cut.set(false);
            fabric.swallows.set(false);
            self.fabric.replace(fabric.clone());
            for (socket, peer) in [(client, server), (server, client)] {
                let (socket, host, fabric) = (socket.clone(), socket.host(), fabric.clone());
                let (hello, peer) = (peer.hello(), peer.host().nic.clone());
                fabric.carry(&host.nic, &peer, true);
                self.hosts.borrow_mut().push(host.clone());
                spawn(async move {
                    sleep(delay(fabric.latency)).await;
                    socket.open(&host, &hello, fabric.latency);
                    host.work(fabric, peer).await;
                });
            }
        }
    }

    fn switches(&self, side: usize) -> usize {
        self.programs[side].socket.times(Action::SendSwitch)
    }

    fn inflict(&self, mishap: Mishap, side: usize) {
        trace!("side {side} suffers {mishap:?}");
        let (program, fabric) = (&self.programs[side], self.fabric.borrow());
        let host = program.socket.host();
        match mishap {
            Mishap::Shutdown => program.stops_writing.set(true),
            Mishap::Close | Mishap::Reset => {
                program.quits.set(Some(matches!(mishap, Mishap::Reset)));
                program.socket.is_killed.set(true);
                program.socket.calls.ring(Span(0));
                host.kill();
            }
            Mishap::GiveUp => program.socket.balk(),
            Mishap::Leave => program.socket.leave(),
            _ if !program.socket.view().has_link() => {}
            Mishap::AbortLink if program.socket.view().is_returning() => {}
            Mishap::AbortLink => host.change("aborts its link", Endpoint::abort),
            Mishap::RemoveDevice => {
                host.change("loses its device", |endpoint| endpoint.fail(Failure::DeviceRemoved));
            }
            Mishap::BreakPosts => {
                host.nic.device.set(Device { failed_posts: Chance(30), ..host.nic.device.get() });
            }
            Mishap::CutLink | Mishap::Swallow => {
                fabric.cut.set(true);
                fabric.swallows.set(fabric.swallows.get() || matches!(mishap, Mishap::Swallow));
            }
        }
    }

    fn judge(&self, side: usize, quit: bool, broken: bool) -> Outcome {
        let program = &self.programs[side];
        let socket @ Socket { name, closed, incoming, .. } = &*program.socket;
        assert!(closed.get().is_some(), "deadlock: the program of {name} never ends");
        assert!(socket.has_done(Action::Conclude), "deadlock: {name} is never freed");
        for host in self.hosts.borrow().iter() {
            assert!(host.destroyed.get(), "deadlock: a link of {} is never freed", host.nic.name);
            let cause = host.failure().or(host.endpoint.borrow().remains().and_then(|it| it.cause));
            assert!(!matches!(cause, Some(Failure::Protocol(_))), "{cause:?}");
        }

        // A link that nothing depended on may fail unseen.
        self.programs.iter().for_each(|program| program.socket.note_use());
        let is_used = self.programs.iter().any(|program| program.socket.has_used_link.get());
        let is_whole = incoming.read == incoming.written;
        let excused = quit || broken && is_used;
        assert!(excused || !program.saw_error.get(), "{name} sees an error without a cause");
        assert!(excused || is_whole, "bytes are lost: {incoming:?}");
        assert!(excused || !socket.tcp.is_reset.get(), "TCP is reset without a cause at {name}");

        let has_resumed = socket.has_done(Action::CountReturn) && socket.has_used_link.get();
        match (self.switches(side), program.saw_error.get()) {
            (0, _) => Outcome::Stayed,
            (_, true) => Outcome::Reset,
            (2.., _) if has_resumed => Outcome::MovedTwice,
            _ if has_resumed => Outcome::Resumed,
            _ if socket.has_done(Action::FallBack) => Outcome::WentBack,
            _ => Outcome::Switched,
        }
    }
}
