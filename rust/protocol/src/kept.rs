// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Payload that has left, and that the peer has not acknowledged.
//!
//! A completion proves nothing, since a device may acknowledge bytes and then lose them. So an
//! upgraded stream keeps each byte until the peer's MSeqAck covers it, for the replay on TCP.
//! Nothing is copied for that: a message keeps its buffer, and a zero-copy send its pages.

use super::error::Failure;
use super::invariant::invariant;
use super::link::Link;
use super::ring::Ring;
use super::wire::{Sequence, HEADER_LEN};

/// More than the credits that a peer of ours grants.
const SLOTS: usize = 64;

/// Where some kept bytes are.
#[derive(Hash)]
pub(super) enum Place<B> {
    Buffer(B),
    /// In a buffer that the link has, and was given after so many others.
    Lent(u32),
    /// In the oldest pinned range that has any such bytes.
    Pages,
}

#[derive(Hash)]
pub(super) struct Part<B> {
    pub(super) place: Place<B>,
    /// Their offset in that place.
    pub(super) start: u32,
    pub(super) len: u32,
    /// Whether the last of them is urgent.
    pub(super) urgent: bool,
    /// The message whose acknowledgement covers them. Writes have none until they are reported.
    pub(super) message: Option<Sequence>,
}

impl<B> Part<B> {
    /// The payload of a Data message, or of one that was made for that.
    pub(super) fn of_segment(place: Place<B>, len: usize, urgent: bool) -> Self {
        Self { place, start: HEADER_LEN as u32, len: len as u32, urgent, message: None }
    }

    pub(super) fn of_pages(start: usize, len: usize) -> Self {
        let (start, len) = (start as u32, len as u32);
        Self { place: Place::Pages, start, len, urgent: false, message: None }
    }
}

#[derive(Hash)]
pub(super) struct Kept<L: Link> {
    parts: Ring<L, Part<L::Buffer>>,
    /// The buffers that the link has been given to send from, and has given back. It keeps their
    /// order. Both wrap.
    lent: u32,
    returned: u32,
}

impl<L: Link> Kept<L> {
    /// One without room unless it `is_needed`.
    pub(super) fn new(link: &mut L, is_needed: bool) -> Option<Self> {
        Some(Self {
            parts: Ring::new(link, if is_needed { SLOTS } else { 0 })?,
            lent: 0,
            returned: 0,
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    pub(super) fn has_room(&self) -> bool {
        self.parts.room() > 0
    }

    /// Notes that the link is given a buffer to send from, whether or not its bytes are kept.
    pub(super) fn lend(&mut self) -> Place<L::Buffer> {
        let number = self.lent;
        self.lent = number.wrapping_add(1);
        Place::Lent(number)
    }

    /// Takes the oldest of those buffers back, and returns it unless its bytes are kept.
    #[inline(always)]
    pub(super) fn take_back(&mut self, buffer: L::Buffer) -> Option<L::Buffer> {
        let number = self.returned;
        self.returned = number.wrapping_add(1);
        let is_its = |part: &Part<_>| matches!(part.place, Place::Lent(own) if own == number);
        let Some(part) = self.parts.find_mut(is_its) else { return Some(buffer) };
        part.place = Place::Buffer(buffer);
        None
    }

    /// There must be [`Self::has_room`].
    #[inline(always)]
    pub(super) fn push(&mut self, part: Part<L::Buffer>) -> Result<(), Failure> {
        let pushed = self.parts.push(part);
        invariant!(pushed.is_ok())
    }

    /// Notes the message that reports the latest Writes.
    pub(super) fn reported(&mut self, message: Sequence) {
        while let Some(part) = self.parts.find_mut(|part| part.message.is_none()) {
            part.message = Some(message);
        }
    }

    /// Takes out the oldest part, if an MSeqAck covers it.
    #[inline(always)]
    pub(super) fn pop_acknowledged(&mut self, acknowledged: Sequence) -> Option<Part<L::Buffer>> {
        let message = self.parts.front_mut()?.message?;
        acknowledged.covers(message).then(|| self.parts.pop_front())?
    }

    pub(super) fn oldest(&mut self) -> Option<&mut Part<L::Buffer>> {
        self.parts.front_mut()
    }

    pub(super) fn pop(&mut self) -> Option<Part<L::Buffer>> {
        self.parts.pop_front()
    }

    pub(super) fn clear(&mut self) {
        self.parts.clear();
    }
}
