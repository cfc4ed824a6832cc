// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One state of the search, and the moves from it.

use super::thread::Thread;
use super::{Case, Space};
use crate::nic::{Nic, SimLink, Tally, Work};
use crate::script::Setup;
use crate::stream::Stream;
use sdp_protocol::wire::Purpose;
use sdp_protocol::{Config, Endpoint, Instant, Peer, Span};
use std::cell::RefCell;
use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;

/// A timer that runs out early is an advertisement's timeout, and not one that gives the connection
/// up.
const EARLY: Span = Span::millis(500);

#[derive(Clone, Copy, Debug)]
pub enum Move {
    /// A side's oldest operation that has not reached the peer does so.
    Arrive(usize),
    /// Its oldest operation completes.
    Complete(usize),
    /// A thread takes one step.
    Step(usize),
    Signal(usize),
    /// A side's next timer runs out early.
    Expire(usize),
    /// It runs out because nothing else can happen.
    Wait(usize),
}

#[derive(Hash)]
enum Packet {
    Send(Vec<u8>, Option<u32>),
    Write(Vec<u8>, sdp_protocol::Remote),
    Read(sdp_protocol::Remote),
    Nothing,
}

pub struct Side {
    pub endpoint: Endpoint<SimLink>,
    pub outgoing: Rc<Stream>,
    nic: Rc<Nic>,
    now: Instant,
    /// What is on its way, and whether its operation waits for that.
    packets: VecDeque<(Packet, bool)>,
    /// For each entry of the send queue, the position that a Read found, once it can complete.
    outcomes: VecDeque<Option<usize>>,
}

pub struct World {
    case: Case,
    sides: [Side; 2],
    threads: Vec<Thread>,
}

impl World {
    pub fn new(case: Case, tally: &Rc<RefCell<Tally>>) -> Self {
        let Setup { config, settings, device, .. } = Setup::default();
        let mut sides = [("a", true), ("b", false)].map(|(name, active)| {
            let config = Config {
                active,
                small_buffer: 64,
                large_buffer: 128,
                start_large: true,
                initial_posted: 16,
                copy_limit: 64,
                crossing_reads_stall: case.iwarp,
                can_stage: !case.iwarp,
                sends_are_acknowledged: !case.iwarp,
                max_unsignalled: (device.send_depth > 1).into(),
                ..config
            };
            let (nic, now) = (Nic::new(name, device, tally.clone()), Instant(0));
            let endpoint = Endpoint::make(SimLink(nic.clone()), config, settings, now, |it| it)
                .expect("an endpoint");
            Side {
                endpoint,
                outgoing: Rc::default(),
                nic,
                now,
                packets: VecDeque::new(),
                outcomes: VecDeque::new(),
            }
        });
        let hello_params =
            sides.each_ref().map(|side| side.endpoint.hello_params(Purpose::Native, [0; 16]));
        for (side, params) in sides.iter_mut().zip(hello_params.iter().rev()) {
            side.endpoint.establish(Peer::new(params, false, Span(0)), side.now);
        }
        Self {
            case,
            sides,
            threads: case.threads.iter().map(|&(side, ops)| Thread::new(side, ops)).collect(),
        }
    }

    fn arrive(&mut self, index: usize) {
        let (packet, is_awaited) = self.sides[index].packets.pop_front().expect("a packet");
        let (peer, mut position) = (&self.sides[1 - index].nic, 0);
        match packet {
            Packet::Send(message, invalidates) => peer.deliver(&message, true, invalidates),
            Packet::Write(bytes, to) => peer.land(&bytes, to),
            Packet::Read(range) => {
                position = peer.resolve(range).expect("a Read of registered memory")
            }
            Packet::Nothing => {}
        }
        if is_awaited {
            *self.sides[index]
                .outcomes
                .iter_mut()
                .find(|outcome| outcome.is_none())
                .expect("its work") = Some(position);
        }
    }
}

impl Space for World {
    type Move = Move;

    const LAST_RESORTS: &'static [Move] = &[Move::Wait(0), Move::Wait(1)];

    fn is_mishap(step: Move) -> bool {
        matches!(step, Move::Signal(_) | Move::Expire(_))
    }

    fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        for side in &self.sides {
            let Stream { written, read, .. } = &*side.outgoing;
            (&side.endpoint, &side.packets, &side.outcomes, written.get(), read.get())
                .hash(&mut hasher);
        }
        (&self.threads, self.case.early_timers, self.case.signals).hash(&mut hasher);
        hasher.finish()
    }

    fn is_over(&self) -> bool {
        self.threads.iter().all(Thread::is_finished)
            && self.sides.iter().all(|Side { outgoing, .. }| {
                outgoing.read == outgoing.written && Rc::strong_count(&outgoing.detached) == 1
            })
    }

    fn moves(&self) -> Vec<Move> {
        let mut moves = Vec::new();
        for (index, thread) in
            self.threads.iter().enumerate().filter(|(_, thread)| !thread.is_finished())
        {
            moves.push(Move::Step(index));
            moves.extend(
                (self.case.signals > 0 && thread.is_in_zcopy()).then_some(Move::Signal(index)),
            );
        }
        for (index, side) in self.sides.iter().enumerate() {
            let is_near = side.endpoint.deadline().is_some_and(|due| due <= side.now.after(EARLY));
            moves.extend((!side.packets.is_empty()).then_some(Move::Arrive(index)));
            moves.extend(
                matches!(side.outcomes.front(), Some(Some(_))).then_some(Move::Complete(index)),
            );
            moves.extend((self.case.early_timers > 0 && is_near).then_some(Move::Expire(index)));
        }
        moves
    }

    fn make(&mut self, step: Move) {
        match step {
            Move::Arrive(index) => self.arrive(index),
            Move::Complete(index) => {
                let side = &mut self.sides[index];
                side.nic.finish_work(side.outcomes.pop_front().flatten().expect("an outcome"));
            }
            Move::Step(index) => self.threads[index].step(&mut self.sides),
            Move::Signal(index) => {
                self.case.signals -= 1;
                self.threads[index].interrupt();
            }
            Move::Expire(index) | Move::Wait(index) => {
                self.case.early_timers -= u8::from(Self::is_mishap(step));
                let side = &mut self.sides[index];
                side.now = side.now.max(side.endpoint.deadline().unwrap_or(side.now));
                side.endpoint.advance(side.now);
                side.endpoint.expire();
            }
        }
        for side in &mut self.sides {
            side.endpoint.advance(side.now);
            assert_eq!(side.endpoint.failure(), None);
            side.launch(self.case.iwarp);
        }
    }
}

impl Side {
    fn launch(&mut self, iwarp: bool) {
        for work in self.nic.sends.borrow().iter().skip(self.outcomes.len()) {
            let packet = match work {
                Work::Send { message, invalidates, .. } => {
                    Some((Packet::Send(message.clone(), *invalidates), !iwarp))
                }
                Work::Write { bytes, to, .. } => Some((Packet::Write(bytes.clone(), *to), !iwarp)),
                Work::ReadToPages(_, from) | Work::ReadToBuffer(_, from) => {
                    Some((Packet::Read(*from), true))
                }
                Work::Probe => Some((Packet::Nothing, true)),
                Work::Register | Work::LocalInvalidate(_) => None,
            };
            self.outcomes
                .push_back(packet.as_ref().is_none_or(|(_, awaited)| !awaited).then_some(0));
            self.packets.extend(packet);
        }
    }
}
