// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Payload that has arrived and not been read, in the buffers that it arrived in.

use super::super::config::QUEUE_SLOTS;
use super::super::error::{Failure, Violation};
use super::super::invariant::invariant;
use super::super::link::Link;
use super::super::pool::Pool;
use super::super::ring::Ring;
use super::user::Urgent;
use core::ops::Range;

/// Payload up to this size is worth copying, to free its buffer for the next message.
const COMPACT_ALWAYS: usize = 1024;

#[derive(Hash)]
struct Segment<B> {
    buffer: B,
    /// The unread part.
    start: u16,
    end: u16,
}

impl<B: core::ops::DerefMut<Target = [u8]>> Segment<B> {
    fn unread(&self) -> &[u8] {
        self.buffer.get(self.start.into()..self.end.into()).unwrap_or_default()
    }

    /// Adds `bytes` if they fit.
    fn extend(&mut self, bytes: &[u8]) -> Option<()> {
        let end = self.end.checked_add(bytes.len().try_into().ok()?)?;
        self.buffer.get_mut(self.end.into()..end.into())?.copy_from_slice(bytes);
        self.end = end;
        Some(())
    }
}

/// The latest urgent byte. As in TCP, a later one turns it into ordinary data.
#[derive(Clone, Copy, Hash)]
struct Mark {
    position: u64,
    /// The byte, until it is read out of band.
    byte: Option<u8>,
}

#[derive(Hash)]
pub(in super::super) struct ReceiveQueue<L: Link> {
    segments: Ring<L, Segment<L::Buffer>>,
    /// The position of the first unread byte. Positions count the bytes that have passed through
    /// this queue, so unlike the stream's offsets they leave out zero copy.
    head: u64,
    /// The position after the last byte.
    tail: u64,
    /// How many of the last bytes the program is not shown yet.
    hidden: usize,
    /// The size of the segments' buffers.
    memory: usize,
    mark: Option<Mark>,
}

impl<L: Link> ReceiveQueue<L> {
    pub(in super::super) fn new(link: &mut L) -> Option<Self> {
        let segments = Ring::new(link, QUEUE_SLOTS)?;
        Some(Self { segments, head: 0, tail: 0, hidden: 0, memory: 0, mark: None })
    }

    pub(in super::super) fn is_empty(&self) -> bool {
        self.segments.is_empty()
    }

    pub(in super::super) fn memory(&self) -> usize {
        self.memory
    }

    pub(in super::super) fn free_slots(&self) -> usize {
        QUEUE_SLOTS.saturating_sub(self.segments.len())
    }

    pub(in super::super) fn position(&self) -> u64 {
        self.head
    }

    /// All the bytes, hidden ones included.
    fn len(&self) -> u64 {
        self.tail.wrapping_sub(self.head)
    }

    pub(in super::super) fn parts(&self) -> impl Iterator<Item = &[u8]> {
        self.segments.iter().map(Segment::unread)
    }

    /// How many bytes come before the urgent one, and that byte unless it was read out of band.
    pub(in super::super) fn mark(&self) -> Option<(usize, Option<u8>)> {
        Some((self.distance_to_mark(self.head)?, self.mark?.byte))
    }

    /// The bytes that can be read, an urgent one included.
    pub(in super::super) fn available(&self) -> usize {
        (self.len() as usize).saturating_sub(self.hidden)
    }

    /// Whether a reader has no reason to come: there is nothing for it but an urgent byte.
    pub(in super::super) fn is_dry(&self) -> bool {
        self.available() <= self.is_at_mark().into()
    }

    /// Queues part of a buffer. Little of it, or any under `pressure`, is copied behind the last
    /// segment if it fits there, and the buffer is handed back.
    pub(in super::super) fn push(
        &mut self,
        buffer: L::Buffer,
        part: Range<usize>,
        pressure: bool,
    ) -> Result<Option<L::Buffer>, Violation> {
        let bytes = buffer.get(part.clone()).ok_or(Violation::Length)?;
        let (len, size) = (bytes.len(), buffer.len());
        let last = self.segments.back_mut().filter(|_| pressure || len <= COMPACT_ALWAYS);
        let spare = if last.and_then(|last| last.extend(bytes)).is_some() {
            Some(buffer)
        } else {
            let segment = Segment { buffer, start: part.start as u16, end: part.end as u16 };
            self.segments.push(segment).map_err(|_| Violation::Credit)?;
            self.memory = self.memory.saturating_add(size);
            None
        };
        self.tail = self.tail.wrapping_add(len as u64);
        self.hidden = 0;
        Ok(spare)
    }

    /// Makes room for so many calls of [`Self::push_front`], beyond the slots that are promised.
    pub(in super::super) fn widen(&mut self, link: &mut L, count: usize) -> Option<()> {
        self.segments.resize(link, QUEUE_SLOTS.saturating_add(count))
    }

    /// Puts the first bytes of a buffer ahead of all others.
    pub(in super::super) fn push_front(&mut self, buffer: L::Buffer, len: usize) -> Option<()> {
        let size = buffer.len();
        self.segments.push_front(Segment { buffer, start: 0, end: len.try_into().ok()? }).ok()?;
        self.memory = self.memory.saturating_add(size);
        self.tail = self.tail.wrapping_add(len as u64);
        if let Some(mark) = &mut self.mark {
            mark.position = mark.position.wrapping_add(len as u64);
        }
        Some(())
    }

    /// Hides the last `count` bytes, until more arrive or this is called with 0.
    pub(in super::super) fn hide(&mut self, count: usize) {
        self.hidden = count;
    }

    pub(in super::super) fn is_hiding(&self) -> bool {
        self.hidden > 0
    }

    /// The bytes from a position on that lie in one buffer.
    pub(in super::super) fn bytes_at(&self, position: u64) -> &[u8] {
        let mut offset = position.wrapping_sub(self.head) as usize;
        let visible = self.available().saturating_sub(offset);
        for unread in self.segments.iter().map(Segment::unread) {
            match unread.get(offset..) {
                Some(rest) if !rest.is_empty() => return rest.get(..visible).unwrap_or(rest),
                _ => offset = offset.saturating_sub(unread.len()),
            }
        }
        &[]
    }

    /// Removes bytes of the first segment.
    #[inline(always)]
    pub(in super::super) fn consume(
        &mut self,
        count: usize,
        pool: &mut Pool<L>,
    ) -> Result<(), Failure> {
        let Some(first) = self.segments.front_mut() else { return Ok(()) };
        let count = count.min(first.unread().len());
        first.start = first.start.wrapping_add(count as u16);
        self.head = self.head.wrapping_add(count as u64);
        if first.start == first.end {
            invariant!(first.buffer.len() <= self.memory)?;
            self.memory = self.memory.wrapping_sub(first.buffer.len());
            if let Some(emptied) = self.segments.pop_front() {
                pool.put(emptied.buffer);
            }
        }
        self.mark = self.mark.filter(|mark| mark.position >= self.head);
        Ok(())
    }

    /// Removes `len` bytes, if the first segment has more, none is urgent and `copy` succeeds.
    pub(in super::super) fn consume_part(
        &mut self,
        len: usize,
        copy: impl FnOnce(&[u8]) -> bool,
    ) -> bool {
        let Some(first) = self.segments.front_mut().filter(|_| self.mark.is_none()) else {
            return false;
        };
        let copied =
            matches!(first.unread().split_at_checked(len), Some((bytes, [_, ..])) if copy(bytes));
        if copied {
            first.start = first.start.wrapping_add(len as u16);
            self.head = self.head.wrapping_add(len as u64);
        }
        copied
    }

    /// Makes the last byte the urgent one. As in TCP, a reader that stands at the previous one
    /// skips it, unless it `keeps` it.
    pub(in super::super) fn mark_urgent(
        &mut self,
        keeps: bool,
        pool: &mut Pool<L>,
    ) -> Result<(), Failure> {
        let byte = self.segments.back().and_then(|last| last.unread().last()).copied();
        self.move_mark(0, byte, keeps, pool)
    }

    /// The same for the last of some bytes that are being dropped, which TCP too takes note of.
    pub(in super::super) fn mark_dropped(
        &mut self,
        bytes: &[u8],
        keeps: bool,
        pool: &mut Pool<L>,
    ) -> Result<(), Failure> {
        self.move_mark(bytes.len(), bytes.last().copied(), keeps, pool)
    }

    fn move_mark(
        &mut self,
        beyond: usize,
        byte: Option<u8>,
        keeps: bool,
        pool: &mut Pool<L>,
    ) -> Result<(), Failure> {
        if self.is_at_mark() && !keeps {
            self.consume(1, pool)?;
        }
        let position = self.tail.wrapping_add(beyond as u64).wrapping_sub(1);
        self.mark = Some(Mark { position, byte });
        Ok(())
    }

    /// How many bytes lie between a position and the urgent byte, if that is ahead.
    pub(in super::super) fn distance_to_mark(&self, position: u64) -> Option<usize> {
        self.mark?.position.checked_sub(position).map(|distance| distance as usize)
    }

    pub(in super::super) fn is_at_mark(&self) -> bool {
        self.distance_to_mark(self.head) == Some(0)
    }

    pub(in super::super) fn has_urgent(&self) -> bool {
        self.mark.is_some_and(|mark| mark.byte.is_some())
    }

    pub(in super::super) fn urgent(&mut self, peek: bool) -> Urgent {
        let byte =
            self.mark.as_mut().and_then(|mark| if peek { mark.byte } else { mark.byte.take() });
        byte.map_or(Urgent::None, Urgent::Byte)
    }

    pub(in super::super) fn clear(&mut self) {
        self.segments.clear();
        (self.head, self.hidden, self.memory, self.mark) = (self.tail, 0, 0, None);
    }
}
