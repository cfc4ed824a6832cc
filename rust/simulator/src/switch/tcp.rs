// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One end of a TCP connection: bytes in order, FIN and RST, all after any delay.

use crate::host::Host;
use crate::random::delay;
use crate::scheduler::{sleep, trace, Bell};
use sdp_protocol::upgrade::SkState;
use sdp_protocol::Span;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::hash::{Hash, Hasher};
use std::rc::Rc;

/// Every initial sequence number. The others wrap soon after it.
pub const ISN: u32 = u32::MAX - 100;

#[derive(Hash)]
enum Segment {
    Data(Vec<u8>),
    Fin,
    Rst,
}

#[derive(Default)]
pub struct Tcp {
    outbox: RefCell<VecDeque<Segment>>,
    posted: Bell,
    inbox: RefCell<VecDeque<u8>>,
    pub written: Cell<usize>,
    pub read: Cell<usize>,
    pub sent_fin: Cell<bool>,
    pub heard_fin: Cell<bool>,
    pub is_reset: Cell<bool>,
    is_orphan: Cell<bool>,
}

impl Hash for Tcp {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&*self.outbox.borrow(), self.unread(), self.written.get(), self.read.get()).hash(state);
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
        ISN.wrapping_add(1 + self.read.get() as u32)
    }

    pub fn rcv_nxt(&self) -> u32 {
        self.copied_seq().wrapping_add(self.unread() as u32 + u32::from(self.heard_fin.get()))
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
        self.read.set(self.read.get() + count);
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
        match segment {
            _ if self.is_reset.get() => {}
            Segment::Data(_) if self.is_orphan.get() => self.abort(),
            Segment::Data(bytes) => self.inbox.borrow_mut().extend(bytes),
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
            Segment::Fin => trace!("that is FIN"),
            Segment::Rst => trace!("that is RST"),
        }
        to.receive(segment);
    }

    /// Carries this end's segments to the other, and wakes both hosts.
    pub async fn carry(self: Rc<Self>, to: Rc<Self>, hosts: [Rc<Host>; 2], latency: Span) {
        loop {
            while !self.is_sending() {
                self.posted.wait(None).await;
            }
            sleep(delay(latency)).await;
            trace!("TCP brings a segment of {}", hosts[0].nic.name);
            self.deliver(&to);
            hosts.iter().for_each(|host| host.wake_calls());
        }
    }
}
