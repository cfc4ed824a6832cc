// SPDX-License-Identifier: GPL-2.0 OR MIT

//! How many receive buffers are posted and how large they are, and ChRcvBuf, which changes that.
//!
//! The sender decides. It asks for large buffers when it fills a small one, and for small ones
//! when it has been idle. A posted buffer cannot be taken back, so it then sends empty messages
//! until the large ones are used up.

use super::config::{Config, Peer};
use super::error::{Failure, Violation};
use super::invariant::invariant;
use super::pool::Size;
use super::wire::{Message, HEADER_LEN};

/// The buffers that stay posted for control messages while the reader is stalled.
pub(super) const CONTROL_BUFFERS: u16 = 2;
/// The fewest that are posted otherwise. With three, each update would call for another.
const WORKING_BUFFERS: u16 = 4;
/// The least receive memory, in buffers, whatever `SO_RCVBUF` says.
const MIN_BUFFERS_OF_MEMORY: usize = 6;
/// Buffers grow only if `SO_RCVBUF` holds this many large ones.
pub(super) const BUFFERS_TO_GROW: usize = 8;
/// The most empty messages that one change of size may cost.
const MAX_FILLERS: u16 = 64;

/// Our own posted buffers.
#[derive(Hash)]
pub(super) struct Posted {
    /// The size that is being posted.
    size: Size,
    small: u16,
    large: u16,
    /// How many to keep posted while memory allows.
    target: u16,
    owes_answer: bool,
}

impl Posted {
    pub(super) fn new(config: &Config, receive_buffer: usize) -> Self {
        let large = config.start_large && may_grow(config, receive_buffer);
        let size = if large { Size::Large } else { Size::Small };
        Self { size, small: 0, large: 0, target: config.initial_posted, owes_answer: false }
    }

    pub(super) fn size(&self) -> Size {
        self.size
    }

    pub(super) fn count(&self) -> u16 {
        self.small.saturating_add(self.large)
    }

    pub(super) fn is_full(&self) -> bool {
        self.count() >= self.target
    }

    pub(super) fn owes_answer(&self) -> bool {
        self.owes_answer
    }

    fn tally(&mut self, size: Size) -> &mut u16 {
        match size {
            Size::Small => &mut self.small,
            Size::Large => &mut self.large,
        }
    }

    pub(super) fn add(&mut self, size: Size) {
        *self.tally(size) = self.tally(size).saturating_add(1);
    }

    pub(super) fn remove(&mut self, size: Size) -> Result<(), Failure> {
        let count = self.tally(size);
        invariant!(*count > 0)?;
        *count = count.wrapping_sub(1);
        Ok(())
    }

    /// Notes that the peer has used all the credits that it may for payload. Until our answer it
    /// sends small messages, which say nothing of its need. A window that grows in smaller steps
    /// stays split in two batches, which costs bulk 2% on one CPU.
    pub(super) fn ran_out(&mut self, config: &Config) {
        if self.size == Size::Large && !self.owes_answer {
            self.target = self.target.saturating_mul(4).min(config.max_posted);
        }
    }

    /// How many should be posted, given the memory that unread data holds and the free slots of
    /// its queue. Room is offered in large steps, or each buffer would cost an update.
    pub(super) fn wanted(&self, config: &Config, limit: usize, held: usize, slots: usize) -> u16 {
        let size = self.size.bytes(config);
        let limit = self.memory_limit(config, limit);
        // With room to spare, this saves two divisions.
        let whole = usize::from(self.target);
        if whole <= slots && held.saturating_add(size.saturating_mul(whole)) <= limit {
            return self.target;
        }
        let fitting = |memory: usize| memory.checked_div(size).unwrap_or(0);
        let most = fitting(limit).min(self.target.into());
        let room = fitting(limit.saturating_sub(held)).min(most).min(slots) as u16;
        if room < WORKING_BUFFERS.max(most as u16 / 2) {
            CONTROL_BUFFERS
        } else {
            room
        }
    }

    /// How many should be posted while an unmarked peer's SrcAvail is open. OFED needs as many
    /// credits for a cancel as for payload, and resets the connection if it cannot send one. A peer
    /// could spend them on payload instead, so this ends at twice the limit.
    pub(super) fn wanted_for_cancel(
        &self,
        config: &Config,
        limit: usize,
        held: usize,
        slots: usize,
    ) -> u16 {
        let has_slots = slots >= (WORKING_BUFFERS - CONTROL_BUFFERS).into();
        if has_slots && held / 2 <= self.memory_limit(config, limit) {
            WORKING_BUFFERS
        } else {
            CONTROL_BUFFERS
        }
    }

    fn memory_limit(&self, config: &Config, receive_buffer: usize) -> usize {
        receive_buffer.max(self.size.bytes(config).saturating_mul(MIN_BUFFERS_OF_MEMORY))
    }

    /// Takes the peer's ChRcvBuf.
    pub(super) fn resize(
        &mut self,
        wanted: Size,
        config: &Config,
        receive_buffer: usize,
    ) -> Result<(), Violation> {
        if core::mem::replace(&mut self.owes_answer, true) {
            return Err(Violation::OutOfTurn);
        }
        match wanted {
            Size::Small => (self.size, self.target) = (Size::Small, config.initial_posted),
            Size::Large if may_grow(config, receive_buffer) => self.size = Size::Large,
            Size::Large => {}
        }
        Ok(())
    }

    /// The ChRcvBufAck, once no posted buffer is smaller than it says.
    pub(super) fn take_answer(&mut self, config: &Config, peer: &Peer) -> Option<Message> {
        if !self.owes_answer || self.size == Size::Large && self.small > 0 {
            return None;
        }
        self.owes_answer = false;
        // OFED and FreeBSD read the answer as a limit on payload alone.
        let margin = if peer.marked { 0 } else { HEADER_LEN };
        Some(Message::ChRcvBufAck(self.size.bytes(config).saturating_sub(margin) as u32))
    }
}

fn may_grow(config: &Config, receive_buffer: usize) -> bool {
    receive_buffer >= config.large_buffer.saturating_mul(BUFFERS_TO_GROW)
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Request {
    None,
    Due(Size),
    Sent(Size),
}

/// The peer's posted buffers.
#[derive(Hash)]
pub(super) struct PeerBuffers {
    /// The longest message that we send.
    size: usize,
    /// The size that the peer started with, to which it returns.
    resting_size: usize,
    request: Request,
    refused: bool,
    /// Empty messages still to send.
    fillers: u16,
    /// Whether the peer may hold more memory for us than an idle connection should.
    inflated: bool,
}

impl PeerBuffers {
    pub(super) fn new(size: usize, config: &Config) -> Self {
        let size = size.min(config.large_buffer);
        let request = Request::None;
        Self { size, resting_size: size, request, refused: false, fillers: 0, inflated: false }
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }

    pub(super) fn is_inflated(&self) -> bool {
        self.inflated
    }

    /// Whether no message is due.
    pub(super) fn is_at_rest(&self) -> bool {
        !matches!(self.request, Request::Due(_)) && self.fillers == 0
    }

    /// Notes that payload did not fit in one message. Only our own peers are asked: OFED would
    /// answer with its small buffers still posted.
    pub(super) fn grow(&mut self, config: &Config, peer: &Peer) {
        let small = self.size == self.resting_size && self.size < config.large_buffer;
        if small && self.request == Request::None && !self.refused && peer.marked {
            (self.request, self.inflated) = (Request::Due(Size::Large), true);
        }
    }

    /// Notes that nothing has been sent for a while, and that nothing waits to be.
    pub(super) fn shrink(&mut self) {
        self.inflated = false;
        match self.request {
            Request::Due(Size::Large) => self.request = Request::None,
            // The answer waits for the small buffers to be used up, and large ones stand behind.
            Request::Sent(Size::Large) => self.fillers = MAX_FILLERS,
            Request::None if self.size > self.resting_size => {
                self.size = self.resting_size;
                self.request = Request::Due(Size::Small);
            }
            _ => {}
        }
    }

    pub(super) fn take_request(&mut self, config: &Config) -> Option<Message> {
        let Request::Due(size) = self.request else { return None };
        self.request = Request::Sent(size);
        // The peer's idea of small need not be ours.
        let bytes = if size == Size::Small { self.resting_size } else { config.large_buffer };
        Some(Message::ChRcvBuf(bytes as u32))
    }

    /// Takes the peer's ChRcvBufAck, which came with `posted` buffers.
    pub(super) fn answered(
        &mut self,
        size: u32,
        posted: u16,
        config: &Config,
    ) -> Result<(), Violation> {
        let Request::Sent(asked) = self.request else { return Err(Violation::OutOfTurn) };
        let size = (size as usize).min(config.large_buffer);
        self.request = Request::None;
        self.fillers = 0;
        match asked {
            Size::Small if size < self.size => return Err(Violation::Field),
            Size::Small => self.fillers = posted.min(MAX_FILLERS),
            Size::Large if size <= self.size => self.refused = true,
            Size::Large => (self.size, self.inflated) = (size, true),
        }
        Ok(())
    }

    /// Whether to send an empty message now.
    pub(super) fn take_filler(&mut self) -> bool {
        self.fillers.checked_sub(1).map(|left| self.fillers = left).is_some()
    }
}
