// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What we have mapped. A memory region holds only so much, so a mapping has one or more.

use super::super::error::Violation;
use super::super::link::{Access, Link, MrId};
use super::super::time::Instant;
use super::super::wire::{Extent, Message, Remote};
use super::super::zcopy::CANCEL_LIMIT;
use super::table::Table;
use super::Refusal;

/// An offset is an `off_t`.
const OFFSET_LIMIT: u64 = 1 << 63;
/// The offsets that we choose are multiples of this.
const ALIGNMENT: u64 = 4096;

/// A range of a program's memory.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Buffer {
    /// The address space, since several may share a socket.
    pub owner: u64,
    /// The first byte.
    pub address: u64,
    /// The number of bytes.
    pub len: u64,
}

/// Where the peer may write to a mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Nowhere: it is only a source for our own writes.
    Local,
    /// At this offset.
    At(u64),
    /// At any free offset.
    Anywhere,
}

/// Names one of our mappings.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct MappingId(u64);

#[derive(Clone, Copy, Hash, PartialEq, Eq)]
enum MappingState {
    Open,
    /// Unmap is to be sent.
    Ending,
    /// It was sent, and so many UnmapAcks come before its own.
    Told(u32),
    Invalidating,
}

#[derive(Hash)]
struct Mapping {
    id: MappingId,
    buffer: Buffer,
    offset: Option<u64>,
    /// The bytes that have regions so far.
    covered: u64,
    state: MappingState,
    /// When it began to end.
    ended: Option<Instant>,
}

#[derive(Clone, Copy, Hash, PartialEq, Eq)]
enum MrState {
    /// Map is to be sent.
    Untold(Extent),
    Live,
    /// The peer has finished with it.
    Spent,
    Invalidating,
}

#[derive(Hash)]
struct Region {
    mapping: MappingId,
    /// Its place in the program's memory, until its mapping begins to end.
    source: Option<Buffer>,
    mr: MrId,
    range: Remote,
    state: MrState,
}

#[derive(Hash)]
pub(in super::super) struct Mappings<L: Link> {
    mappings: Table<L, Mapping>,
    regions: Table<L, Region>,
    next_id: u64,
    /// Whether a message or an invalidation may be due, so that other traffic need not search.
    may_tell: bool,
    may_invalidate: bool,
    /// When the oldest of the mappings that are ending began to.
    ending: Option<Instant>,
}

impl<L: Link> Mappings<L> {
    pub(in super::super) fn new() -> Self {
        let (mappings, regions) = (Table::new(), Table::new());
        Self { mappings, regions, next_id: 0, may_tell: false, may_invalidate: false, ending: None }
    }

    pub(in super::super) fn contains(&self, id: MappingId) -> bool {
        self.mappings.iter().any(|mapping| mapping.id == id)
    }

    pub(in super::super) fn is_empty(&self) -> bool {
        self.mappings.iter().next().is_none()
    }

    /// Whether no message or invalidation is due, or awaited.
    pub(in super::super) fn is_at_rest(&self) -> bool {
        !(self.may_tell || self.may_invalidate || self.is_ending())
    }

    pub(in super::super) fn is_ending(&self) -> bool {
        self.ending.is_some()
    }

    pub(in super::super) fn deadline(&self) -> Option<Instant> {
        Some(self.ending?.after(CANCEL_LIMIT))
    }

    fn spans(&self) -> impl Iterator<Item = (u64, u64)> + '_ {
        self.mappings.iter().filter_map(|mapping| {
            Some((mapping.offset?, mapping.offset?.saturating_add(mapping.buffer.len)))
        })
    }

    fn check(&self, offset: u64, len: u64) -> Result<u64, Refusal> {
        let end =
            offset.checked_add(len).filter(|&end| end <= OFFSET_LIMIT).ok_or(Refusal::Invalid)?;
        let overlaps = self.spans().any(|span| span.0 < end && offset < span.1);
        (!overlaps).then_some(offset).ok_or(Refusal::Overlap)
    }

    /// The first offset past all mappings or, if one lies at the very end, the first gap.
    fn choose(&self, len: u64) -> Result<u64, Refusal> {
        let ends = || self.spans().filter_map(|(_, end)| end.checked_next_multiple_of(ALIGNMENT));
        let mut candidates = ends().max().into_iter().chain([0]).chain(ends());
        candidates.find_map(|offset| self.check(offset, len).ok()).ok_or(Refusal::Overlap)
    }

    /// Begins a mapping, which has no pages yet. Returns its offset too.
    pub(in super::super) fn begin(
        &mut self,
        link: &mut L,
        buffer: Buffer,
        reach: Reach,
    ) -> Result<(MappingId, Option<u64>), Refusal> {
        if buffer.len == 0 || buffer.address.checked_add(buffer.len).is_none() {
            return Err(Refusal::Invalid);
        }
        let offset = match reach {
            Reach::Local => None,
            Reach::At(offset) => Some(self.check(offset, buffer.len)?),
            Reach::Anywhere => Some(self.choose(buffer.len)?),
        };
        let id = MappingId(self.next_id);
        *self.mappings.vacancy(link)? = Some(Mapping {
            id,
            buffer,
            offset,
            covered: 0,
            state: MappingState::Open,
            ended: None,
        });
        self.next_id = self.next_id.wrapping_add(1);
        Ok((id, offset))
    }

    /// Gives a mapping its next pages. Returns how many of their bytes it took.
    pub(in super::super) fn extend(
        &mut self,
        link: &mut L,
        id: MappingId,
        pages: L::Pages,
    ) -> Result<u32, Refusal> {
        let is_it =
            |mapping: &&mut Mapping| mapping.id == id && mapping.state == MappingState::Open;
        let mapping = self.mappings.iter_mut().find(is_it).ok_or(Refusal::Invalid)?;
        let slot = self.regions.vacancy(link)?;
        let access = if mapping.offset.is_some() { Access::Write } else { Access::Local };
        let Ok(registered) = link.register_mr(pages, 0, access, true) else {
            // The link keeps the pages until it is destroyed, and so must the mapping.
            let range = Remote { key: 0, address: 0, len: 0 };
            *slot = Some(Region {
                mapping: id,
                source: None,
                mr: MrId::MAX,
                range,
                state: MrState::Invalidating,
            });
            return Err(Refusal::Closed);
        };
        let (mr, range) = registered.map_err(|_| Refusal::NoMemory)?;
        let start = mapping.covered;
        mapping.covered = start.saturating_add(range.len.into());
        let continues = mapping.covered < mapping.buffer.len;
        let state = mapping.offset.map_or(MrState::Live, |offset| {
            MrState::Untold(Extent {
                offset: offset.saturating_add(start),
                buffer: range,
                continues,
            })
        });
        let address = mapping.buffer.address.saturating_add(start);
        let source = Some(Buffer { address, len: range.len.into(), ..mapping.buffer });
        *slot = Some(Region { mapping: id, source, mr, range, state });
        self.may_tell = true;
        Ok(range.len)
    }

    /// The mapping of just this buffer. Another address space's will do, as after a fork.
    pub(in super::super) fn find(&self, buffer: Buffer) -> Option<MappingId> {
        let alike = |mapping: &&Mapping| {
            mapping.state == MappingState::Open
                && Buffer { owner: buffer.owner, ..mapping.buffer } == buffer
        };
        let best =
            self.mappings.iter().filter(alike).max_by_key(|mapping| mapping.buffer == buffer);
        best.map(|mapping| mapping.id)
    }

    /// The region that holds the pages which are at an address now, and the rest of it from there.
    pub(in super::super) fn source(
        &self,
        link: &mut L,
        owner: u64,
        address: u64,
    ) -> Option<(MrId, Remote)> {
        self.regions.iter().find_map(|region| {
            let source = region.source.filter(|source| source.owner == owner)?;
            let into = address.checked_sub(source.address).filter(|&into| into < source.len)?;
            link.mr_is_in_place(region.mr).then(|| (region.mr, region.range.after(into as u32)))
        })
    }

    /// Begins to end one mapping, or all.
    pub(in super::super) fn end(&mut self, which: Option<MappingId>, now: Instant) {
        let is_it = |id: MappingId| which.is_none_or(|which| which == id);
        for mapping in self
            .mappings
            .iter_mut()
            .filter(|mapping| is_it(mapping.id) && mapping.state == MappingState::Open)
        {
            mapping.state = if mapping.offset.is_some() {
                MappingState::Ending
            } else {
                MappingState::Invalidating
            };
            for region in self.regions.iter_mut().filter(|region| region.mapping == mapping.id) {
                region.source = None;
                region.state =
                    if mapping.offset.is_some() { MrState::Live } else { MrState::Spent };
            }
            mapping.ended = Some(now);
            (self.may_tell, self.may_invalidate) = (true, true);
        }
        self.sweep();
    }

    /// Forgets the mappings that have ended.
    fn sweep(&mut self) {
        let regions = &self.regions;
        self.mappings.remove(|mapping| {
            mapping.state == MappingState::Invalidating
                && regions.iter().all(|region| region.mapping != mapping.id)
        });
        self.ending = self.mappings.iter().filter_map(|mapping| mapping.ended).min();
    }

    /// The Map or Unmap that is due.
    pub(in super::super) fn take_message(&mut self) -> Option<Message> {
        if !self.may_tell {
            return None;
        }
        for region in self.regions.iter_mut() {
            if let MrState::Untold(extent) = region.state {
                region.state = MrState::Live;
                return Some(Message::Map(extent));
            }
        }
        let ahead = self
            .mappings
            .iter()
            .filter(|mapping| matches!(mapping.state, MappingState::Told(_)))
            .count();
        let ending = self.mappings.iter_mut().find(|mapping| mapping.state == MappingState::Ending);
        self.may_tell = ending.is_some();
        let mapping = ending?;
        mapping.state = MappingState::Told(ahead as u32);
        Some(Message::Unmap { offset: mapping.offset?, len: mapping.buffer.len })
    }

    /// Takes the peer's UnmapAck.
    pub(in super::super) fn acknowledged(&mut self) -> Result<(), Violation> {
        let mut answered = None;
        for mapping in self.mappings.iter_mut() {
            if let MappingState::Told(ahead) = mapping.state {
                mapping.state =
                    ahead.checked_sub(1).map_or(MappingState::Invalidating, MappingState::Told);
                answered = answered.or((ahead == 0).then_some(mapping.id));
            }
        }
        let id = answered.ok_or(Violation::OutOfTurn)?;
        self.regions
            .iter_mut()
            .filter(|region| region.mapping == id)
            .for_each(|region| region.state = MrState::Spent);
        self.may_invalidate = true;
        self.sweep();
        Ok(())
    }

    /// A region to invalidate now, other than one that a Write is `busy` with.
    pub(in super::super) fn take_invalidation(&mut self, busy: Option<MrId>) -> Option<MrId> {
        if !self.may_invalidate {
            return None;
        }
        let spent = self
            .regions
            .iter_mut()
            .find(|region| region.state == MrState::Spent && Some(region.mr) != busy);
        self.may_invalidate = spent.is_some() || busy.is_some();
        let region = spent?;
        region.state = MrState::Invalidating;
        Some(region.mr)
    }

    /// Returns whether the region was a mapping's.
    pub(in super::super) fn mr_invalidated(&mut self, mr: MrId) -> bool {
        let is_ours = self.regions.iter().any(|region| region.mr == mr);
        if is_ours {
            self.regions.remove(|region| region.mr == mr);
            self.sweep();
        }
        is_ours
    }

    /// Notes that the link is gone, and has released every page. An open mapping is remembered, so
    /// that the program can still end it.
    pub(in super::super) fn abandon(&mut self) {
        self.regions = Table::new();
        self.mappings.remove(|mapping| mapping.state != MappingState::Open);
        self.mappings.iter_mut().for_each(|mapping| mapping.offset = None);
        self.ending = None;
    }
}
