// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One end of a TCP connection: bytes in order, FIN and RST, all after any delay.

use crate::random::{delay, up_to};
use crate::scheduler::{sleep, trace, Bell};
use sdp_protocol::upgrade::{Overlap, SkState};
use sdp_protocol::Span;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::hash::{Hash, Hasher};
use std::rc::Rc;

/// Every initial sequence number. The others wrap soon after it.
pub const ISN: u32 = u32::MAX - 100;

const WINDOW_PROBE: Span = Span::millis(50);

#[derive(Hash)]
enum Segment {
    Data(Vec<u8>),
    Ack,
    Fin,
    Rst,
}

#[derive(Default)]
pub struct Tcp {
    outbox: RefCell<VecDeque<Segment>>,
    posted: Bell,
    inbox: RefCell<VecDeque<u8>>,
    pub written: Cell<usize>,
    /// The bytes that have arrived, and the segments.
    arrived: Cell<usize>,
    pub segments: Cell<u32>,
    /// The most unread bytes that it takes, if there is a limit.
    pub window: Cell<Option<usize>>,
    pub sent_fin: Cell<bool>,
    pub heard_fin: Cell<bool>,
    pub is_reset: Cell<bool>,
    is_orphan: Cell<bool>,
}

impl Hash for Tcp {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&*self.outbox.borrow(), &*self.inbox.borrow(), self.written.get(), self.arrived.get())
            .hash(state);
        [&self.sent_fin, &self.heard_fin, &self.is_reset, &self.is_orphan]
            .map(Cell::get)
            .hash(state);
    }
}

impl Tcp {
    pub fn state(&self) -> SkState {
        match (self.sent_fin.get(), self.heard_fin.get()) {
            _ if self.is_closed() => SkState::Close,
            (false, false) => SkState::Established,
            (false, true) => SkState::CloseWait,
            (true, _) => SkState::Other,
        }
    }

    pub fn copied_seq(&self) -> u32 {
        self.data_end().wrapping_sub(self.unread() as u32)
    }

    pub fn data_end(&self) -> u32 {
        ISN.wrapping_add(1 + self.arrived.get() as u32)
    }

    pub fn rcv_nxt(&self) -> u32 {
        self.data_end().wrapping_add(self.heard_fin.get().into())
    }

    /// How far into the unread bytes a sequence number is, within their bounds.
    fn index(&self, sequence: u32) -> usize {
        (sequence.wrapping_sub(self.copied_seq()) as i32).clamp(0, self.unread() as i32) as usize
    }

    pub fn peek(&self, from: u32, most: usize) -> Vec<u8> {
        self.inbox.borrow().iter().skip(self.index(from)).take(most).copied().collect()
    }

    /// Discards the unread bytes that come before a sequence number.
    pub fn discard_until(&self, sequence: u32) {
        self.take(self.index(sequence));
    }

    /// Puts other bytes in the place of what is unread of an overlap.
    pub fn replace(&self, overlap: Overlap, bytes: impl Iterator<Item = u8>) {
        let range = self.index(overlap.start)..self.index(overlap.end);
        let mut unread = Vec::from(self.inbox.take());
        unread.splice(range, bytes);
        self.inbox.replace(unread.into());
    }

    pub fn acknowledge(&self) {
        if !self.is_sending() && !self.is_closed() {
            self.post(Segment::Ack);
        }
    }

    pub fn is_sending(&self) -> bool {
        !self.outbox.borrow().is_empty()
    }

    pub fn holds_bytes(&self) -> bool {
        self.outbox.borrow().iter().any(|segment| matches!(segment, Segment::Data(_)))
    }

    pub fn is_established(&self) -> bool {
        !(self.is_reset.get() || self.sent_fin.get() || self.heard_fin.get())
    }

    pub fn is_closed(&self) -> bool {
        let has_ended = self.sent_fin.get() && self.heard_fin.get();
        self.is_reset.get() || has_ended && self.outbox.borrow().is_empty()
    }

    pub fn unread(&self) -> usize {
        self.inbox.borrow().len()
    }

    fn post(&self, segment: Segment) {
        self.outbox.borrow_mut().push_back(segment);
        self.posted.ring(Span(0));
    }

    pub fn write(&self, bytes: Vec<u8>) {
        assert!(!self.sent_fin.get(), "a write after FIN");
        self.written.set(self.written.get() + bytes.len());
        self.post(Segment::Data(bytes));
    }

    pub fn take(&self, most: usize) -> Vec<u8> {
        let count = most.min(self.unread());
        self.inbox.borrow_mut().drain(..count).collect()
    }

    pub fn shut_write(&self) {
        if !self.is_reset.get() && !self.sent_fin.replace(true) {
            self.post(Segment::Fin);
        }
    }

    /// Sends RST, in place of whatever has not left yet.
    pub fn abort(&self) {
        if !self.is_closed() {
            self.is_reset.set(true);
            let sent = fastrand::usize(..=self.outbox.borrow().len());
            self.outbox.borrow_mut().truncate(sent);
            self.post(Segment::Rst);
        }
    }

    pub fn close(&self, resets: bool) {
        self.is_orphan.set(true);
        if resets || self.unread() > 0 {
            self.abort();
        }
        self.shut_write();
    }

    fn receive(&self, segment: Segment) {
        self.segments.set(self.segments.get() + 1);
        match segment {
            _ if self.is_reset.get() => {}
            Segment::Ack => {}
            Segment::Data(_) if self.is_orphan.get() => self.abort(),
            Segment::Data(bytes) => {
                self.arrived.set(self.arrived.get() + bytes.len());
                self.inbox.borrow_mut().extend(bytes)
            }
            Segment::Fin => self.heard_fin.set(true),
            Segment::Rst => {
                self.is_reset.set(true);
                self.outbox.borrow_mut().clear();
            }
        }
    }

    /// Has its oldest segment, if there is one, arrive at the other end.
    pub fn deliver(&self, to: &Self) {
        let Some(segment) = self.outbox.borrow_mut().pop_front() else { return };
        match &segment {
            Segment::Data(bytes) => trace!("that is {} bytes", bytes.len()),
            Segment::Ack => {}
            Segment::Fin => trace!("that is FIN"),
            Segment::Rst => trace!("that is RST"),
        }
        to.receive(segment);
    }

    /// Cuts the oldest bytes anew, into a segment of at most `most`. Returns whether one can leave.
    fn cut(&self, most: usize) -> bool {
        let (outbox, mut bytes) = (&mut *self.outbox.borrow_mut(), Vec::new());
        while let Some(Segment::Data(more)) = outbox.front_mut() {
            bytes.append(more);
            outbox.pop_front();
        }
        if bytes.is_empty() {
            return true;
        }
        let rest = bytes.split_off(if most == 0 {
            0
        } else {
            up_to(bytes.len() * 2).min(most).min(bytes.len())
        });
        let is_ready = !bytes.is_empty();
        [rest, bytes]
            .into_iter()
            .filter(|it| !it.is_empty())
            .for_each(|it| outbox.push_front(Segment::Data(it)));
        is_ready
    }

    /// Carries this end's segments to the other, and wakes the calls of both.
    pub async fn carry(self: Rc<Self>, to: Rc<Self>, calls: [Rc<Bell>; 2], latency: Span) {
        loop {
            while !self.is_sending() {
                self.posted.wait(None).await;
            }
            sleep(delay(latency)).await;
            let window = to.window.get().filter(|_| !to.is_orphan.get() && !to.is_reset.get());
            if self.cut(window.map_or(usize::MAX, |window| window.saturating_sub(to.unread()))) {
                self.deliver(&to);
                calls.iter().for_each(|calls| calls.ring(Span(0)));
            } else {
                // A probe of the window, and its answer.
                sleep(WINDOW_PROBE).await;
                [&self, &to].iter().for_each(|end| end.segments.set(end.segments.get() + 1));
            }
        }
    }
}
