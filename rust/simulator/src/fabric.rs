// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What lies between two queue pairs: it keeps each one's order, and promises nothing about time.

use crate::nic::{Nic, Work};
use crate::random::{delay, one_in};
use crate::scheduler::{earlier, now, sleep, spawn, trace};
use sdp_protocol::{Completion, Failure, Instant, Remote, Span};
use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;

/// The longest that a device retries before it gives an operation up.
const RETRY_LIMIT: Span = Span::seconds(2);

#[derive(Clone, Debug)]
pub struct Fabric {
    /// The longest that anything takes, one way.
    pub latency: Span,
    /// Whether Sends and Writes complete before they arrive, and a disconnect flushes the peer's queues.
    pub iwarp: bool,
    /// Whether devices retry for ever.
    pub retries_forever: bool,
    /// Whether it has stopped carrying anything.
    pub cut: Cell<bool>,
    /// Whether Sends and Writes still complete then, as on a card that acknowledges what it loses.
    pub swallows: Cell<bool>,
}

enum Request {
    Send(Vec<u8>, Option<u32>),
    Write(Vec<u8>, Remote),
    Read(Remote),
    Probe,
}

struct Packet {
    arrives: Instant,
    request: Request,
    /// The number of the work that waits for its answer.
    work: Option<usize>,
}

/// What becomes of an entry of the send queue.
#[derive(Clone, Copy)]
enum Outcome {
    Done,
    /// A Read found the bytes of this position.
    Read(Remote, usize),
    Lost,
}

/// Carries the operations of one queue pair to another.
struct Carrier {
    fabric: Rc<Fabric>,
    from: Rc<Nic>,
    to: Rc<Nic>,
    solicits: bool,
    packets: VecDeque<Packet>,
    /// For each entry of the send queue, its outcome and the time of it, once those are known.
    outcomes: VecDeque<Option<(Instant, Outcome)>>,
    finished: usize,
}

impl Fabric {
    /// Starts carrying in one direction. Only our own peers mark their Sends as solicited.
    pub fn carry(self: &Rc<Self>, from: &Rc<Nic>, to: &Rc<Nic>, solicits: bool) {
        let mut carrier = Carrier {
            fabric: self.clone(),
            from: from.clone(),
            to: to.clone(),
            solicits,
            packets: VecDeque::new(),
            outcomes: VecDeque::new(),
            finished: 0,
        };
        spawn(async move {
            // What is still on its way when a queue pair goes down is lost.
            while !carrier.from.down.get() {
                carrier.launch();
                carrier.arrive();
                carrier.complete();
                carrier.from.doorbell.wait(carrier.next_event()).await;
            }
        });
    }

    /// Takes a queue pair out of service and tells the peer, by a way with its own delays.
    pub fn disconnect(self: &Rc<Self>, from: &Nic, to: &Rc<Nic>) {
        trace!("{} disconnects", from.name);
        from.down.set(true);
        let (fabric, to) = (self.clone(), to.clone());
        spawn(async move {
            sleep(delay(fabric.latency)).await;
            if fabric.iwarp && !fabric.cut.get() && !to.down.replace(true) && one_in(2) {
                to.complete(Completion::Flushed, false);
            }
            sleep(delay(if one_in(4) { RETRY_LIMIT } else { fabric.latency })).await;
            if !fabric.cut.get() {
                to.disconnected.set(true);
                to.attention.ring(Span(0));
            }
        });
    }
}

impl Carrier {
    fn soon(&self) -> Instant {
        now().after(delay(self.fabric.latency))
    }

    fn launch(&mut self) {
        for work in self.from.sends.borrow().iter().skip(self.outcomes.len()) {
            let (request, answered) = match work {
                Work::Send { message, invalidates, .. } => {
                    (Some(Request::Send(message.clone(), *invalidates)), !self.fabric.iwarp)
                }
                Work::Write { bytes, to, .. } => {
                    (Some(Request::Write(bytes.clone(), *to)), !self.fabric.iwarp)
                }
                Work::Probe => (Some(Request::Probe), true),
                Work::ReadToPages(_, from) | Work::ReadToBuffer(_, from) => {
                    (Some(Request::Read(*from)), true)
                }
                Work::Register | Work::LocalInvalidate(_) => (None, false),
            };
            if let Some(request) = request {
                let work = answered.then_some(self.finished + self.outcomes.len());
                self.packets.push_back(Packet { arrives: self.soon(), request, work });
            }
            self.outcomes.push_back((!answered).then(|| (self.soon(), Outcome::Done)));
        }
    }

    fn arrive(&mut self) {
        while self.packets.front().is_some_and(|packet| packet.arrives <= now()) {
            let packet = self.packets.pop_front().expect("a packet");
            let is_swallowed =
                self.fabric.swallows.get() && !matches!(packet.request, Request::Read(_));
            let outcome = if is_swallowed {
                Some((self.soon(), Outcome::Done))
            } else if self.fabric.cut.get() || self.to.down.get() {
                let reported =
                    !self.fabric.retries_forever && (self.fabric.cut.get() || !self.fabric.iwarp);
                reported.then(|| (self.soon().after(delay(RETRY_LIMIT)), Outcome::Lost))
            } else {
                Some((self.soon(), self.execute(packet.request)))
            };
            if let Some(work) = packet.work {
                self.outcomes[work - self.finished] = outcome;
            }
        }
    }

    fn execute(&self, request: Request) -> Outcome {
        match request {
            Request::Send(message, invalidates) => {
                self.to.deliver(&message, self.solicits, invalidates)
            }
            Request::Write(bytes, to) => self.to.land(&bytes, to),
            Request::Read(range) => {
                let position = self.to.resolve(range).expect("a Read of registered memory");
                return Outcome::Read(range, position);
            }
            Request::Probe => {}
        }
        Outcome::Done
    }

    fn complete(&mut self) {
        while let Some(&Some((time, outcome))) = self.outcomes.front() {
            match outcome {
                _ if time > now() => return,
                Outcome::Done => self.from.finish_work(0),
                Outcome::Read(range, position) => {
                    let live = self.to.resolve(range).is_some() || self.to.down.get();
                    assert!(live, "a key was invalidated under a Read");
                    self.from.finish_work(position);
                }
                Outcome::Lost => {
                    trace!("{} exceeds its retries", self.from.name);
                    self.from.down.set(true);
                    return self.from.complete(Completion::Failed(Failure::Reset), false);
                }
            }
            self.outcomes.pop_front();
            self.finished += 1;
        }
    }

    fn next_event(&self) -> Option<Instant> {
        let outcome = self.outcomes.front().copied().flatten().map(|(time, _)| time);
        earlier(self.packets.front().map(|packet| packet.arrives), outcome)
    }
}
