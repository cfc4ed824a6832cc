// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Payload that waits to be sent, already cut into messages.

use super::super::config::{Config, Settings, QUEUE_SLOTS};
use super::super::error::Failure;
use super::super::invariant::invariant;
use super::super::link::Link;
use super::super::ring::Ring;
use super::super::wire::HEADER_LEN;
use super::user::Source;

/// One Data message in the making. Its header is written when it is sent.
#[derive(Hash)]
pub(in super::super) struct Segment<B> {
    pub(in super::super) buffer: B,
    /// The message's length so far.
    pub(in super::super) len: u16,
    /// The length at which it is full.
    limit: u16,
    /// Whether it takes no more, because a pinned range follows or it ends with an `urgent` byte.
    sealed: bool,
    pub(in super::super) urgent: bool,
}

impl<B> Segment<B> {
    pub(in super::super) fn payload(&self) -> usize {
        usize::from(self.len).saturating_sub(HEADER_LEN)
    }

    fn room(&self) -> usize {
        if self.sealed {
            0
        } else {
            self.limit.saturating_sub(self.len).into()
        }
    }
}

#[derive(Hash)]
pub(in super::super) struct SendQueue<L: Link> {
    segments: Ring<L, Segment<L::Buffer>>,
    /// Payload in the segments.
    unsent: usize,
    /// The room that sealed segments leave unused, which counts against the socket's buffer.
    wasted: usize,
    /// Payload that is posted and not completed.
    in_flight: usize,
    /// Payload that has left, and is kept until the peer acknowledges it.
    kept: usize,
    /// The segments that have left. It wraps.
    position: u32,
}

impl<L: Link> SendQueue<L> {
    pub(in super::super) fn new(link: &mut L) -> Option<Self> {
        Some(Self {
            segments: Ring::new(link, QUEUE_SLOTS)?,
            unsent: 0,
            wasted: 0,
            in_flight: 0,
            kept: 0,
            position: 0,
        })
    }

    pub(in super::super) fn is_empty(&self) -> bool {
        self.segments.is_empty()
    }

    pub(in super::super) fn unsent(&self) -> usize {
        self.unsent
    }

    pub(in super::super) fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub(in super::super) fn position(&self) -> u32 {
        self.position
    }

    pub(in super::super) fn kept(&self) -> usize {
        self.kept
    }

    /// The position once all the segments have left.
    pub(in super::super) fn end(&self) -> u32 {
        self.position.wrapping_add(self.segments.len() as u32)
    }

    fn used(&self, pinned: usize) -> usize {
        let held = self.in_flight.max(self.kept);
        self.unsent.wrapping_add(self.wasted).wrapping_add(held).wrapping_add(pinned)
    }

    /// How many more bytes the socket's buffer takes, beside so many that are `pinned`.
    pub(in super::super) fn room(&self, settings: &Settings, pinned: usize) -> usize {
        let at_limit = self.unsent.saturating_add(pinned) >= settings.unsent_limit.max(1);
        if !self.has_open_segment() && (self.segments.room() == 0 || at_limit) {
            return 0;
        }
        settings.send_buffer.saturating_sub(self.used(pinned))
    }

    /// As in TCP, a socket is writable while a third of its buffer is free. So many `more` bytes
    /// count as unsent. No sum can wrap, since each term is bounded by a socket's buffer.
    #[inline(always)]
    pub(in super::super) fn is_writable(&self, settings: &Settings, more: usize) -> bool {
        self.used(more).wrapping_mul(3) <= settings.send_buffer.wrapping_mul(2)
            && self.segments.len() <= QUEUE_SLOTS - QUEUE_SLOTS / 3
            && self.unsent.wrapping_add(more).wrapping_mul(2) < settings.unsent_limit.max(1)
    }

    /// Whether it is not writable, and would be if the peer acknowledged what is kept.
    #[inline(always)]
    pub(in super::super) fn is_clogged(&self, settings: &Settings, pinned: usize) -> bool {
        let rest = self.unsent.wrapping_add(self.wasted).wrapping_add(pinned);
        let limit = settings.send_buffer.wrapping_mul(2);
        rest.wrapping_add(self.kept).wrapping_mul(3) > limit && rest.wrapping_mul(3) <= limit
    }

    /// Whether no payload takes any of the socket's buffer.
    pub(in super::super) fn is_drained(&self) -> bool {
        self.is_empty() && self.in_flight | self.kept == 0
    }

    /// Whether the first segment is a large one that was filled.
    pub(in super::super) fn has_bulk(&self, config: &Config) -> bool {
        self.segments
            .get(0)
            .is_some_and(|first| usize::from(first.len) == config.large_buffer && !first.urgent)
    }

    /// Whether the first segment could be written to so much room.
    pub(in super::super) fn fits(&self, room: usize) -> bool {
        self.segments.get(0).is_some_and(|first| first.payload() <= room && !first.urgent)
    }

    /// Whether the first two segments are complete, and one message of `limit` bytes could carry both.
    #[inline(always)]
    pub(in super::super) fn can_merge(&self, limit: usize) -> bool {
        let (Some(first), Some(second)) = (self.segments.get(0), self.segments.get(1)) else {
            return false;
        };
        !first.sealed
            && second.room() == 0
            && usize::from(first.len).wrapping_add(second.payload()) <= limit
    }

    /// Makes one segment of the first ones, in a buffer that holds `limit` bytes. Their own buffers
    /// go to `spare`.
    pub(in super::super) fn merge(
        &mut self,
        buffer: L::Buffer,
        limit: usize,
        mut spare: impl FnMut(L::Buffer),
    ) -> Result<(), Failure> {
        invariant!(limit <= buffer.len().min(u16::MAX.into()))?;
        let Some(first) = self.segments.front_mut() else { return Ok(()) };
        let small = core::mem::replace(&mut first.buffer, buffer);
        first.len = copy_payload(&small, first.len, &mut first.buffer, HEADER_LEN as u16)?;
        spare(small);
        while self.can_merge(limit) {
            let Some((mut first, second)) =
                self.segments.pop_front().zip(self.segments.front_mut())
            else {
                break;
            };
            let len = copy_payload(&second.buffer, second.len, &mut first.buffer, first.len)?;
            // It keeps the room that it has left unused, which is counted.
            let unused = second.limit.wrapping_sub(second.len);
            (second.len, second.limit) = (len, len.wrapping_add(unused));
            spare(core::mem::replace(&mut second.buffer, first.buffer));
            self.position = self.position.wrapping_add(1);
        }
        Ok(())
    }

    pub(in super::super) fn has_open_segment(&self) -> bool {
        self.segments.back().is_some_and(|last| last.room() > 0)
    }

    /// Whether the first segment is complete, so that waiting could not add to it.
    pub(in super::super) fn has_full_segment(&self) -> bool {
        self.segments.get(0).is_some_and(|first| first.room() == 0)
    }

    /// Starts a message of at most `limit` bytes. There must be [`Self::room`].
    pub(in super::super) fn open(
        &mut self,
        buffer: L::Buffer,
        limit: usize,
    ) -> Result<(), Failure> {
        let limit = limit.min(buffer.len()).try_into().unwrap_or(u16::MAX);
        let pushed = self.segments.push(Segment {
            buffer,
            len: HEADER_LEN as u16,
            limit,
            sealed: false,
            urgent: false,
        });
        invariant!(pushed.is_ok())
    }

    /// Copies up to `most` bytes to the open segment. Returns how many, and whether that is all
    /// that were tried.
    pub(in super::super) fn append(
        &mut self,
        source: &mut impl Source,
        most: usize,
    ) -> (usize, bool) {
        let Some(last) = self.segments.back_mut() else { return (0, true) };
        let (start, wanted) = (usize::from(last.len), last.room().min(most).min(source.left()));
        let place = last.buffer.get_mut(start..start.saturating_add(wanted)).unwrap_or_default();
        let copied = source.copy(place).min(wanted);
        last.len = last.len.saturating_add(copied as u16);
        self.unsent = self.unsent.saturating_add(copied);
        if last.payload() == 0 {
            self.segments.pop_back();
        }
        (copied, copied == wanted)
    }

    /// Adds `len` bytes to the open segment, if it stays open and `copy` succeeds.
    pub(in super::super) fn join(
        &mut self,
        len: usize,
        copy: impl FnOnce(&mut [u8]) -> bool,
    ) -> bool {
        let Some(last) = self.segments.back_mut().filter(|last| last.room() > len) else {
            return false;
        };
        let start = usize::from(last.len);
        let joined = last.buffer.get_mut(start..start.wrapping_add(len)).is_some_and(copy);
        if joined {
            last.len = last.len.wrapping_add(len as u16);
            self.unsent = self.unsent.wrapping_add(len);
        }
        joined
    }

    /// Closes the last segment, whose last byte may be `urgent`.
    pub(in super::super) fn seal(&mut self, urgent: bool) {
        if let Some(last) = self.segments.back_mut() {
            self.wasted = self.wasted.saturating_add(last.room());
            (last.sealed, last.urgent) = (true, last.urgent || urgent);
        }
    }

    #[inline(always)]
    pub(in super::super) fn pop(&mut self) -> Result<Option<Segment<L::Buffer>>, Failure> {
        let Some(segment) = self.segments.pop_front() else { return Ok(None) };
        invariant!(segment.payload() <= self.unsent)?;
        self.unsent = self.unsent.wrapping_sub(segment.payload());
        self.position = self.position.wrapping_add(1);
        if segment.sealed {
            let unused = usize::from(segment.limit.wrapping_sub(segment.len));
            invariant!(unused <= self.wasted)?;
            self.wasted = self.wasted.wrapping_sub(unused);
        }
        Ok(Some(segment))
    }

    pub(in super::super) fn keep(&mut self, payload: usize) {
        self.kept = self.kept.wrapping_add(payload);
    }

    /// Notes that kept payload has been acknowledged, or given to TCP.
    pub(in super::super) fn release(&mut self, payload: usize) -> Result<(), Failure> {
        invariant!(payload <= self.kept)?;
        self.kept = self.kept.wrapping_sub(payload);
        Ok(())
    }

    /// Forgets what was posted, because its link will complete nothing more.
    pub(in super::super) fn forget_in_flight(&mut self) {
        self.in_flight = 0;
    }

    pub(in super::super) fn posted(&mut self, payload: usize) {
        self.in_flight = self.in_flight.saturating_add(payload);
    }

    /// Notes that payload is no longer in flight. If the queue `was_cleared`, it has forgotten
    /// some.
    pub(in super::super) fn completed(
        &mut self,
        payload: usize,
        was_cleared: bool,
    ) -> Result<(), Failure> {
        match self.in_flight.checked_sub(payload) {
            Some(left) => self.in_flight = left,
            None => invariant!(was_cleared)?,
        }
        Ok(())
    }

    pub(in super::super) fn clear(&mut self) {
        self.segments.clear();
        (self.unsent, self.wasted, self.in_flight, self.kept) = (0, 0, 0, 0);
    }
}

/// Puts the payload of a message of `len` bytes at an offset in a buffer, and returns where it ends.
fn copy_payload(message: &[u8], len: u16, into: &mut [u8], offset: u16) -> Result<u16, Failure> {
    let payload = message.get(HEADER_LEN..len.into()).unwrap_or_default();
    let end = usize::from(offset).wrapping_add(payload.len());
    let place = into.get_mut(offset.into()..end);
    let copied = place.map(|place| place.copy_from_slice(payload));
    invariant!(copied.is_some()).map(|()| end as u16)
}
