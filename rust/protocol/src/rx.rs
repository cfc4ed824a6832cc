// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Payload that has arrived and not been read, in the buffers that it arrived in.

use super::call::Urgent;
use super::config::QUEUE_SLOTS;
use super::error::Violation;
use super::link::Link;
use super::pool::Pool;
use super::ring::Ring;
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
pub(super) struct ReceiveQueue<L: Link> {
    segments: Ring<L, Segment<L::Buffer>>,
    /// The stream position of the first unread byte.
    read: u64,
    /// The position after the last byte.
    arrived: u64,
    /// How many of the last bytes the program is not shown yet.
    hidden: usize,
    /// The size of the segments' buffers.
    memory: usize,
    mark: Option<Mark>,
}

impl<L: Link> ReceiveQueue<L> {
    pub(super) fn new(link: &mut L) -> Option<Self> {
        let segments = Ring::new(link, QUEUE_SLOTS)?;
        Some(Self { segments, read: 0, arrived: 0, hidden: 0, memory: 0, mark: None })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.segments.is_empty()
    }

    pub(super) fn memory(&self) -> usize {
        self.memory
    }

    pub(super) fn free_slots(&self) -> usize {
        QUEUE_SLOTS.saturating_sub(self.segments.len())
    }

    pub(super) fn position(&self) -> u64 {
        self.read
    }

    /// The bytes that can be read, an urgent one included.
    pub(super) fn available(&self) -> usize {
        (self.arrived.wrapping_sub(self.read) as usize).saturating_sub(self.hidden)
    }

    /// Whether a reader has no reason to come: there is nothing for it but an urgent byte.
    pub(super) fn is_dry(&self) -> bool {
        self.available() <= self.is_at_mark().into()
    }

    /// Queues part of a buffer. Little of it, or any under `pressure`, is copied behind the last
    /// segment if it fits there, and the buffer is handed back.
    pub(super) fn push(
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
        self.arrived = self.arrived.wrapping_add(len as u64);
        self.hidden = 0;
        Ok(spare)
    }

    /// Makes room for so many calls of [`Self::push_front`], beyond the slots that are promised.
    pub(super) fn widen(&mut self, link: &mut L, count: usize) -> Option<()> {
        self.segments.resize(link, QUEUE_SLOTS.saturating_add(count))
    }

    /// Puts the first bytes of a buffer ahead of all others.
    pub(super) fn push_front(&mut self, buffer: L::Buffer, len: usize) -> Option<()> {
        let size = buffer.len();
        self.segments.push_front(Segment { buffer, start: 0, end: len.try_into().ok()? }).ok()?;
        self.memory = self.memory.saturating_add(size);
        self.arrived = self.arrived.wrapping_add(len as u64);
        if let Some(mark) = &mut self.mark {
            mark.position = mark.position.wrapping_add(len as u64);
        }
        Some(())
    }

    /// Hides the last `count` bytes, until more arrive or this is called with 0.
    pub(super) fn hide(&mut self, count: usize) {
        self.hidden = count;
    }

    pub(super) fn is_hiding(&self) -> bool {
        self.hidden > 0
    }

    /// The bytes from a position on that lie in one buffer.
    pub(super) fn bytes_at(&self, position: u64) -> &[u8] {
        let mut offset = position.wrapping_sub(self.read) as usize;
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
    pub(super) fn consume(&mut self, count: usize, pool: &mut Pool<L>) {
        let Some(first) = self.segments.front_mut() else { return };
        let count = count.min(first.unread().len());
        first.start = first.start.saturating_add(count as u16);
        self.read = self.read.wrapping_add(count as u64);
        if first.start == first.end {
            self.memory = self.memory.saturating_sub(first.buffer.len());
            if let Some(emptied) = self.segments.pop_front() {
                pool.put(emptied.buffer);
            }
        }
        self.mark = self.mark.filter(|mark| mark.position >= self.read);
    }

    /// Removes `len` bytes, if the first segment has more, none is urgent and `copy` succeeds.
    pub(super) fn skim(&mut self, len: usize, copy: impl FnOnce(&[u8]) -> bool) -> bool {
        let Some(first) = self.segments.front_mut().filter(|_| self.mark.is_none()) else {
            return false;
        };
        let skimmed =
            matches!(first.unread().split_at_checked(len), Some((bytes, [_, ..])) if copy(bytes));
        if skimmed {
            first.start = first.start.wrapping_add(len as u16);
            self.read = self.read.wrapping_add(len as u64);
        }
        skimmed
    }

    /// Makes the last byte the urgent one. As in TCP, a reader that stands at the previous one
    /// skips it, unless it `keeps` it.
    pub(super) fn mark_urgent(&mut self, keeps: bool, pool: &mut Pool<L>) {
        let byte = self.segments.back().and_then(|last| last.unread().last()).copied();
        self.move_mark(0, byte, keeps, pool);
    }

    /// The same for the last of some bytes that are being dropped, which TCP too takes note of.
    pub(super) fn mark_dropped(&mut self, bytes: &[u8], keeps: bool, pool: &mut Pool<L>) {
        self.move_mark(bytes.len(), bytes.last().copied(), keeps, pool);
    }

    fn move_mark(&mut self, beyond: usize, byte: Option<u8>, keeps: bool, pool: &mut Pool<L>) {
        if self.is_at_mark() && !keeps {
            self.consume(1, pool);
        }
        let position = self.arrived.wrapping_add(beyond as u64).wrapping_sub(1);
        self.mark = Some(Mark { position, byte });
    }

    /// How many bytes lie between a position and the urgent byte, if that is ahead.
    pub(super) fn distance_to_mark(&self, position: u64) -> Option<usize> {
        self.mark?.position.checked_sub(position).map(|distance| distance as usize)
    }

    pub(super) fn is_at_mark(&self) -> bool {
        self.distance_to_mark(self.read) == Some(0)
    }

    pub(super) fn has_urgent(&self) -> bool {
        self.mark.is_some_and(|mark| mark.byte.is_some())
    }

    pub(super) fn urgent(&mut self, peek: bool) -> Urgent {
        let byte =
            self.mark.as_mut().and_then(|mark| if peek { mark.byte } else { mark.byte.take() });
        byte.map_or(Urgent::None, Urgent::Byte)
    }

    pub(super) fn clear(&mut self) {
        self.segments.clear();
        (self.read, self.hidden, self.memory, self.mark) = (self.arrived, 0, 0, None);
    }
}
