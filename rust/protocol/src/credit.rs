// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Sequence numbers and credits: who may send how many more messages.
//!
//! A Send that finds no receive buffer is fatal, so each costs one credit. Payload needs three in
//! hand, which leaves two for control messages while the reader is stalled. The last credit is
//! kept for a message that grants new ones, or both sides could spend theirs and be stuck.
//!
//! An update itself costs a credit. If both readers are stalled, two sides that always restored
//! each other's second credit would trade updates for ever, and two that never did could leave a
//! control message stranded. So between our own peers the roles differ. The side that connected
//! is *eager*: it always restores the other's second credit, and in return may spend its own last
//! one on any control message. The other side answers a mere update only to restore the last
//! credit. Towards OFED, which always answers, we take that second role, except while it needs its
//! second credit to answer a cancel.

use super::error::{Failure, Violation};
use super::invariant::invariant;
use super::wire::{Header, Message, Sequence};

/// The credits that must be in hand to send payload.
pub(super) const PAYLOAD_CREDITS: u16 = 3;

#[derive(Hash)]
pub(super) struct Credits {
    eager: bool,
    /// Whether the peer is known never to take a credit back.
    strict: bool,
    /// Our latest message.
    sent: Sequence,
    /// The latest of ours that the peer has seen.
    acknowledged: Sequence,
    /// Messages that we may still send.
    available: u16,
    /// The peer's latest message.
    received: Sequence,
    /// Messages that the peer may still send, once it has seen all of ours.
    granted: u16,
    /// Whether anything but updates has arrived since we last sent.
    heard_news: bool,
}

impl Credits {
    pub(super) fn new(base: Sequence, granted: u16) -> Self {
        Self {
            eager: false,
            strict: false,
            sent: base,
            acknowledged: base,
            available: 0,
            received: base,
            granted,
            heard_news: false,
        }
    }

    pub(super) fn open(&mut self, available: u16, marked: bool, active: bool) {
        self.available = available;
        (self.strict, self.eager) = (marked, marked && active);
    }

    pub(super) fn available(&self) -> u16 {
        self.available
    }

    pub(super) fn sent(&self) -> Sequence {
        self.sent
    }

    pub(super) fn granted(&self) -> u16 {
        self.granted
    }

    pub(super) fn has_heard_news(&self) -> bool {
        self.heard_news
    }

    /// Whether the peer has seen one of our messages.
    pub(super) fn is_acknowledged(&self, message: Sequence) -> bool {
        self.acknowledged.covers(message)
    }

    /// Accounts for a message from the peer.
    #[inline(always)]
    pub(super) fn receive(&mut self, header: &Header, message: &Message) -> Result<(), Violation> {
        if header.sequence != self.received.next() {
            return Err(Violation::Sequence);
        }
        let unseen = self.sent.since(header.acknowledged);
        if unseen > self.sent.since(self.acknowledged) {
            return Err(Violation::Acknowledgement);
        }
        if self.granted < if message.payload() > 0 { PAYLOAD_CREDITS } else { 1 } {
            return Err(Violation::Credit);
        }
        // Each of our messages had a buffer. A peer that aborts has stopped counting them.
        if unseen > header.credits.into() && self.strict && !matches!(message, Message::AbortConn) {
            return Err(Violation::Credit);
        }
        self.received = header.sequence;
        self.acknowledged = header.acknowledged;
        self.available = header.credits.saturating_sub(unseen.try_into().unwrap_or(u16::MAX));
        self.granted = self.granted.wrapping_sub(1);
        self.heard_news |= !matches!(*message, Message::UPDATE);
        Ok(())
    }

    pub(super) fn allows_payload(&self) -> bool {
        self.available >= PAYLOAD_CREDITS
    }

    /// Whether a message without payload may go, given how many buffers we have posted. The last
    /// credit must leave the peer one to answer with.
    pub(super) fn allows_control(&self, posted: u16) -> bool {
        self.available > 1
            || self.available == 1 && posted > if self.eager { 0 } else { self.granted }
    }

    /// Whether the peer needs credits badly enough to send a message just for that. With
    /// `awaited`, it owes us a message on which it would not spend its last one.
    pub(super) fn owes_update(&self, posted: u16, awaited: bool) -> bool {
        if posted <= self.granted {
            false
        } else if posted >= PAYLOAD_CREDITS {
            self.granted < PAYLOAD_CREDITS || self.granted <= posted / 2
        } else {
            self.granted == 0 || self.eager || self.heard_news || awaited
        }
    }

    /// Spends a credit on the next message, and grants every posted buffer with it.
    ///
    /// `withheld` names a message that must not be acknowledged yet. The buffers used since then
    /// are added to Bufs, because the peer will subtract them.
    #[inline(always)]
    pub(super) fn spend(
        &mut self,
        posted: u16,
        withheld: Option<Sequence>,
    ) -> Result<Header, Failure> {
        invariant!(self.available > 0)?;
        let acknowledged = withheld.map_or(self.received, Sequence::previous);
        let hidden = self.received.since(acknowledged).try_into().unwrap_or(u16::MAX);
        self.sent = self.sent.next();
        self.available = self.available.wrapping_sub(1);
        self.granted = posted;
        self.heard_news = false;
        Ok(Header {
            credits: posted.saturating_add(hidden),
            sequence: self.sent,
            acknowledged,
            urgent_pending: false,
            requests_pipeline: false,
        })
    }
}
