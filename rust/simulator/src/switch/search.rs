// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Every interleaving of two short programs with the switch, from the moment that the link opens.
//!
//! The moves are the programs' calls, the work items, each packet on either path, each step of the
//! link's teardown, and the mishaps that a case allows. A wrong byte, an early end of file or an
//! error without a cause is a panic. So is a state in which a program waits for ever.

use super::calls::End;
use super::socket::{Handshake, Socket};
use crate::explore::{self, Space};
use crate::host::Host;
use crate::nic::{SimLink, Work};
use crate::random::Chance;
use crate::scenario;
use crate::scheduler::{self, earlier, now};
use crate::script::Setup;
use crate::stream::Stream;
use sdp_protocol::upgrade::{Action, Machine};
use sdp_protocol::{Completion, Config, Endpoint, Failure, Instant, Settings, Span};
use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;

/// Longer than all the timers that may run one after another.
const TIME_LIMIT: Instant = Instant(0).after(Span::seconds(300));

/// One call of a program.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub enum Call {
    Write,
    /// Reads until the end of file, or an error.
    ReadAll,
    ReadOne,
    Shutdown,
    Close,
    /// Closes with a linger time of zero.
    Reset,
    /// Waits until it sends on a link, unless none is coming.
    AwaitLink,
    /// Has the stream move to TCP.
    Leave,
    /// Has a client ask for a link, once it has none.
    Ask,
}

/// What may go wrong on either side, at any moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mishap {
    /// The side finds that it cannot switch.
    GiveUp,
    RemoveDevice,
    /// The same, and nothing passes on the link from then on, not even its disconnect.
    RemoveUnheard,
    /// Nothing passes, and neither side is told.
    CutLink,
    /// The same, and every Send completes as if it had arrived.
    Swallow,
    /// The same, but those Sends may yet arrive, however late.
    Delay,
}

/// What is searched.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// The client's calls, and the server's.
    pub programs: [&'static [Call]; 2],
    /// It happens at most once.
    pub mishap: Option<Mishap>,
    /// Whether both peers resume.
    pub resumes: bool,
}

/// The most times that one side has carried out each action.
pub type Seen = BTreeMap<Action, usize>;

/// Searches a case. Returns the number of its states, and what it has seen.
pub fn search(case: Case) -> (usize, Seen) {
    let seen = Rc::default();
    (explore::search(|| World::new(case, &seen)), seen.take())
}

#[derive(Clone, Copy, Debug)]
enum Move {
    Call(usize),
    /// A side's work item runs the machine.
    Work(usize),
    /// Its oldest segment arrives.
    Segment(usize),
    /// Its oldest operation on the link arrives and completes, or fails.
    Packet(usize),
    /// It destroys a link that has finished, and sends a disconnect.
    Teardown(usize),
    /// That arrives.
    Disconnect(usize),
    Mishap(usize),
    /// Its oldest Send that was delayed arrives.
    Straggler(usize),
    /// The client's request arrives, and a link opens.
    Request,
    /// The next timer runs out, because nothing else can happen.
    Wait,
}

struct World {
    sockets: [Rc<Socket>; 2],
    /// What is left of the case.
    case: Case,
    is_cut: bool,
    swallows: bool,
    /// Each side's Sends that have completed and not arrived, if they are to.
    delayed: Option<[VecDeque<Vec<u8>>; 2]>,
    is_disconnecting: [bool; 2],
    /// Whether a mishap has happened, and whether a program has reset the stream.
    is_broken: bool,
    was_reset: bool,
    seen: Rc<RefCell<Seen>>,
}

fn blueprint(active: bool, resumes: bool) -> scenario::Machine {
    let Setup { config, settings, device, .. } = Setup::default();
    scenario::Machine {
        config: Config { active, small_buffer: 64, large_buffer: 128, copy_limit: 64, ..config },
        settings: Settings { failover: resumes.then_some(Span::millis(500)), ..settings },
        device,
        latency: Span(0),
        signals: Chance::NEVER,
        page_faults: Chance::NEVER,
        slow_pages: Chance::NEVER,
        failed_pins: Chance::NEVER,
        spurious_wakes: Chance::NEVER,
    }
}

/// An endpoint that has finished for good is known by what it still shows. To tell apart the ways
/// by which it got there would multiply the states.
fn hash_ended(endpoint: &Endpoint<SimLink>, hasher: &mut DefaultHasher) {
    let (readiness, progress) = (endpoint.readiness(), endpoint.switch_progress());
    (endpoint.state() as u8, endpoint.failure(), endpoint.peer_ended()).hash(hasher);
    (readiness.read_shut, readiness.write_shut).hash(hasher);
    (progress.may_switch, progress.peer_count, progress.is_used).hash(hasher);
    (endpoint.queued(), endpoint.unacknowledged(), endpoint.link()).hash(hasher);
}

impl World {
    fn new(case: Case, seen: &Rc<RefCell<Seen>>) -> Self {
        scheduler::reset();
        let streams: [Rc<Stream>; 2] = Default::default();
        let sockets = [0, 1].map(|side| {
            let ends = [side, 1 - side].map(|side| streams[side].clone());
            Socket::new(["a", "b"][side], blueprint(side == 0, case.resumes), ends)
        });
        sockets[0].tries.set(1);
        sockets[0].act(Machine::refresh);
        let mut world = Self {
            sockets,
            case,
            is_cut: false,
            swallows: false,
            delayed: None,
            is_disconnecting: [false; 2],
            is_broken: false,
            was_reset: false,
            seen: seen.clone(),
        };
        world.open_link();
        world
    }

    fn open_link(&mut self) {
        let [client, server] = &self.sockets;
        if server.answer(client) {
            (self.is_cut, self.swallows, self.is_disconnecting) = (false, false, [false; 2]);
            self.delayed = None;
            let hellos = [server.hello(), client.hello()];
            for (socket, hello) in self.sockets.iter().zip(&hellos) {
                socket.open(&socket.host(), hello, Span(0));
            }
        }
    }

    fn call(&mut self, side: usize) {
        let (socket, calls) = (&self.sockets[side], self.case.programs[side]);
        let (written, incoming) = (socket.outgoing.written.get(), &socket.incoming);
        let result = match calls[0] {
            Call::Write => socket.try_write(1),
            Call::ReadAll | Call::ReadOne => socket.try_read(10),
            // A socket that was reset keeps its last link for the bytes that are unread there.
            Call::AwaitLink if socket.tcp.is_reset.get() => Ok(()),
            Call::AwaitLink if !socket.view().has_switched() && socket.view().has_link() => return,
            Call::AwaitLink => Ok(()),
            Call::Leave => {
                socket.leave();
                Ok(())
            }
            Call::Ask if socket.view().is_returning() && !socket.tcp.is_closed() => return,
            Call::Ask => {
                socket.act(|machine| {
                    machine.want_link();
                });
                Ok(())
            }
            Call::Shutdown => {
                socket.shut_write();
                Ok(())
            }
            Call::Close | Call::Reset => {
                // Bytes that are unread, or that come later, draw a reset too.
                let has_more = incoming.read != incoming.written
                    || self.case.programs[1 - side].contains(&Call::Write);
                self.was_reset |= calls[0] == Call::Reset || has_more;
                socket.close(calls[0] == Call::Reset);
                Ok(())
            }
        };
        self.sockets.iter().for_each(|socket| socket.note_use());
        let is_used = |it: &Rc<Socket>| it.has_used_link.get() && !self.case.resumes;
        match result {
            Err(End::OfFile) => {
                let is_whole = incoming.ended.get() && incoming.read == incoming.written;
                assert!(is_whole, "a truncated stream reads as ended: {incoming:?}");
            }
            Err(End::Error) => assert!(
                self.was_reset || self.is_broken && self.sockets.iter().any(is_used),
                "an error without a cause"
            ),
            Ok(()) if calls[0] == Call::ReadAll => return,
            Ok(()) if calls[0] == Call::ReadOne && incoming.read.get() == 0 => return,
            Ok(()) if calls[0] == Call::Write && socket.outgoing.written.get() == written => return,
            Ok(()) => {}
        }
        self.case.programs[side] = &calls[1..];
    }

    fn carry_packet(&mut self, side: usize) {
        let [from, to] = [side, 1 - side].map(|side| self.sockets[side].host().nic.clone());
        if self.swallows {
            if let (Some(delayed), Some(Work::Send { message, .. })) =
                (&mut self.delayed, from.sends.borrow().front())
            {
                delayed[side].push_back(message.clone());
            }
            return from.finish_work(0);
        }
        if self.is_cut || to.down.get() {
            from.down.set(true);
            return from.complete(Completion::Failed(Failure::Reset), true);
        }
        if let Some(Work::Send { message, .. }) = from.sends.borrow().front() {
            to.deliver(message, true, None);
        }
        from.finish_work(0);
    }

    fn inflict(&mut self, side: usize) {
        let (mishap, socket) = (self.case.mishap.take().expect("a mishap"), &self.sockets[side]);
        self.is_broken = true;
        self.is_cut = !matches!(mishap, Mishap::GiveUp | Mishap::RemoveDevice);
        self.swallows = matches!(mishap, Mishap::Swallow | Mishap::Delay);
        self.delayed = (mishap == Mishap::Delay).then(Default::default);
        match mishap {
            Mishap::GiveUp => socket.balk(),
            Mishap::CutLink | Mishap::Swallow | Mishap::Delay => {}
            _ => socket.host().locked(|endpoint| endpoint.fail(Failure::DeviceRemoved)),
        }
    }

    fn wait(&self) {
        let expire = |socket: &Rc<Socket>| {
            socket.host().nic.interrupted.set(true);
            socket.host().locked(Endpoint::expire);
        };
        // A timer that is due already may change nothing that the fingerprint shows.
        self.sockets.iter().for_each(expire);
        let timers =
            |it: &Rc<Socket>| earlier(it.due.get(), it.host().endpoint.borrow().deadline());
        let next = self.sockets.iter().filter_map(timers).min().filter(|&due| due < TIME_LIMIT);
        scheduler::advance_to(next.unwrap_or(now()));
        self.sockets.iter().for_each(expire);
    }
}

impl Space for World {
    type Move = Move;

    const LAST_RESORTS: &'static [Move] = &[Move::Wait];

    fn is_mishap(step: Move) -> bool {
        matches!(step, Move::Mishap(_) | Move::Straggler(_))
    }

    fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        for socket in &self.sockets {
            let Socket { tcp, machine, outgoing, due, closed, handshake, .. } = &**socket;
            let host = socket.host();
            match &*host.endpoint.borrow() {
                ended if ended.is_finished() && !self.case.resumes => {
                    hash_ended(ended, &mut hasher)
                }
                endpoint => endpoint.hash(&mut hasher),
            }
            (host.destroyed.get(), tcp, &*machine.borrow()).hash(&mut hasher);
            (due.get(), closed.get(), handshake.get(), outgoing.written.get(), outgoing.read.get())
                .hash(&mut hasher);
        }
        // A disconnect that will change nothing is as good as delivered.
        let will_be_heard = |side: usize| {
            let is_deaf = self.sockets[1 - side].host().destroyed.get() || self.is_cut;
            self.is_disconnecting[side] && !is_deaf
        };
        (
            self.case.programs,
            self.is_broken,
            self.was_reset,
            self.is_cut,
            &self.delayed,
            [0, 1].map(will_be_heard),
            now(),
        )
            .hash(&mut hasher);
        hasher.finish()
    }

    /// The programs have ended, and a socket that they have closed has let go of everything.
    fn is_over(&self) -> bool {
        let is_freed = |it: &Rc<Socket>| {
            let has_pair = it.handshake.get() == Handshake::Open && !it.host().destroyed.get();
            it.has_done(Action::Conclude) && !has_pair
        };
        self.case.programs.iter().all(|calls| calls.is_empty())
            && self.sockets.iter().all(|socket| socket.closed.get().is_none() || is_freed(socket))
    }

    fn moves(&self) -> Vec<Move> {
        let mut moves = Vec::new();
        for (side, socket) in self.sockets.iter().enumerate() {
            let host = socket.host();
            let Host { nic, endpoint, destroyed, .. } = &*host;
            let is_open = self.sockets.iter().all(|it| it.handshake.get() == Handshake::Open);
            let is_asking = socket.handshake.get() == Handshake::Asking;
            let possible = [
                (true, Move::Work(side)),
                (!self.case.programs[side].is_empty(), Move::Call(side)),
                (socket.tcp.is_sending(), Move::Segment(side)),
                (is_open && !nic.down.get() && !nic.sends.borrow().is_empty(), Move::Packet(side)),
                (endpoint.borrow().is_finished() && !destroyed.get(), Move::Teardown(side)),
                (is_open && self.is_disconnecting[side], Move::Disconnect(side)),
                (is_asking, Move::Request),
                (
                    self.delayed.as_ref().is_some_and(|it| !it[side].is_empty()),
                    Move::Straggler(side),
                ),
                (self.case.mishap.is_some() && socket.view().has_link(), Move::Mishap(side)),
            ];
            moves.extend(possible.into_iter().filter_map(|(is_so, step)| is_so.then_some(step)));
        }
        moves
    }

    fn make(&mut self, step: Move) {
        // The model of TCP draws lots when it aborts, and a replay must draw the same.
        fastrand::seed(0);
        match step {
            Move::Call(side) => self.call(side),
            Move::Work(side) => self.sockets[side].act(Machine::refresh),
            Move::Segment(side) => self.sockets[side].tcp.deliver(&self.sockets[1 - side].tcp),
            Move::Packet(side) => self.carry_packet(side),
            Move::Teardown(side) => {
                self.sockets[side].host().destroy_link();
                self.is_disconnecting[side] = true;
            }
            Move::Disconnect(side) => {
                self.is_disconnecting[side] = false;
                if !self.is_cut {
                    self.sockets[1 - side].host().locked(Endpoint::peer_disconnected);
                }
            }
            Move::Mishap(side) => self.inflict(side),
            Move::Straggler(side) => {
                let message = self.delayed.as_mut().and_then(|it| it[side].pop_front());
                let to = self.sockets[1 - side].host().nic.clone();
                message.filter(|_| !to.down.get()).inspect(|it| to.deliver(it, true, None));
            }
            Move::Request => self.open_link(),
            Move::Wait => self.wait(),
        }
        for socket in &self.sockets {
            let cause = socket.host().locked(|it| it.failure().or_else(|| it.remains()?.cause));
            assert!(!matches!(cause, Some(Failure::Protocol(_))), "{cause:?}");
            let may_reset = self.was_reset || !self.case.resumes;
            assert!(may_reset || !socket.tcp.is_reset.get(), "TCP is reset without a cause");
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        for socket in &self.sockets {
            for (&action, &times) in socket.done.borrow().iter() {
                let mut seen = self.seen.borrow_mut();
                let most = seen.entry(action).or_default();
                *most = times.max(*most);
            }
        }
    }
}
