// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What the peer has mapped.

use super::super::error::Violation;
use super::super::link::Link;
use super::super::wire::{Extent, Remote};
use super::table::Table;
use super::Refusal;

#[derive(Hash)]
pub(in super::super) struct Extents<L: Link> {
    table: Table<L, Extent>,
    /// UnmapAcks to send.
    owed: u32,
}

impl<L: Link> Extents<L> {
    pub(in super::super) fn new() -> Self {
        Self { table: Table::new(), owed: 0 }
    }

    /// Takes the peer's Map. Without memory for it, writes there are refused.
    pub(in super::super) fn mapped(&mut self, link: &mut L, new: Extent) -> Result<(), Violation> {
        if self.table.iter().any(|old| old.offset < new.end() && new.offset < old.end()) {
            return Err(Violation::Field);
        }
        match self.table.vacancy(link) {
            Ok(slot) => *slot = Some(new),
            Err(Refusal::TooMany) => return Err(Violation::Overrun),
            Err(_) => {}
        }
        Ok(())
    }

    /// Takes the peer's Unmap.
    pub(in super::super) fn unmapped(&mut self, offset: u64, len: u64) {
        self.table
            .remove(|extent| extent.offset.checked_sub(offset).is_some_and(|into| into < len));
        self.owed = self.owed.saturating_add(1);
    }

    pub(in super::super) fn is_empty(&self) -> bool {
        self.table.iter().next().is_none()
    }

    /// Whether no message is due.
    pub(in super::super) fn is_at_rest(&self) -> bool {
        self.owed == 0
    }

    /// Whether to send UnmapAck now.
    pub(in super::super) fn take_acknowledgement(&mut self) -> bool {
        self.owed.checked_sub(1).map(|left| self.owed = left).is_some()
    }

    fn at(&self, offset: u64) -> Result<&Extent, Refusal> {
        self.table
            .iter()
            .find(|extent| (extent.offset..extent.end()).contains(&offset))
            .ok_or(Refusal::Unmapped)
    }

    /// Checks that a write lies within one mapping.
    pub(in super::super) fn check(&self, offset: u64, len: usize) -> Result<(), Refusal> {
        let end = offset.checked_add(len as u64).ok_or(Refusal::Unmapped)?;
        let mut last = self.at(offset)?;
        while last.end() < end {
            last = self.at(last.end()).ok().filter(|_| last.continues).ok_or(Refusal::Unmapped)?;
        }
        Ok(())
    }

    /// The memory from an offset on, as far as one key goes.
    pub(in super::super) fn resolve(&self, offset: u64) -> Result<Remote, Refusal> {
        self.at(offset)
            .map(|extent| extent.buffer.after(offset.saturating_sub(extent.offset) as u32))
    }
}
