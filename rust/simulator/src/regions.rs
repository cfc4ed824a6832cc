// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The pages that a device has registered, and what their keys allow.

use crate::stream::Pages;
use sdp_protocol::{Access, MrId, Remote};

#[derive(Debug, Hash)]
struct Region {
    range: Remote,
    access: Access,
    pages: Pages,
    /// Where the range begins in the pages.
    offset: usize,
    is_live: bool,
}

#[derive(Debug, Default, Hash)]
pub struct Regions {
    slots: Vec<Option<Region>>,
    keys: u32,
}

impl Regions {
    pub fn is_live(&self, key: u32) -> bool {
        self.slots.iter().flatten().any(|found| found.range.key == key && found.is_live)
    }

    pub fn open(
        &mut self,
        pages: Pages,
        offset: usize,
        len: u32,
        access: Access,
    ) -> (MrId, Remote) {
        self.keys += 1;
        let range = Remote { key: self.keys, address: u64::from(self.keys) * 0x1_0000_0fff, len };
        let mr = self.slots.iter().position(Option::is_none).unwrap_or(self.slots.len());
        self.slots.resize_with(self.slots.len().max(mr + 1), || None);
        self.slots[mr] = Some(Region { range, access, pages, offset, is_live: true });
        (mr as MrId, range)
    }

    fn get(&mut self, mr: MrId) -> &mut Region {
        self.slots[usize::from(mr)].as_mut().expect("a region in use")
    }

    /// The pages that a range lies in, and where, if its key is live and allows `access`.
    pub fn resolve(&self, range: Remote, access: Option<Access>) -> Option<(&Pages, usize)> {
        let found = self.slots.iter().flatten().find(|found| found.range.key == range.key)?;
        let into = range.address.checked_sub(found.range.address)?;
        let allowed = found.is_live && access.is_none_or(|access| access == found.access);
        let within = into + u64::from(range.len) <= found.range.len.into();
        (allowed && within).then(|| (&found.pages, found.offset + into as usize))
    }

    pub fn key(&mut self, mr: MrId) -> u32 {
        self.get(mr).range.key
    }

    /// Invalidates a key for the peer. Returns its region, if it was live.
    pub fn invalidate(&mut self, key: u32) -> Option<MrId> {
        let is_it =
            |slot: &Option<Region>| slot.as_ref().is_some_and(|found| found.range.key == key);
        let mr = self.slots.iter().position(is_it)? as MrId;
        self.invalidate_mr(mr).then_some(mr)
    }

    /// Returns whether the key was live.
    pub fn invalidate_mr(&mut self, mr: MrId) -> bool {
        std::mem::replace(&mut self.get(mr).is_live, false)
    }

    /// Takes out the pages that were registered to be sent.
    pub fn take_sources(&mut self) -> Vec<(MrId, Pages)> {
        let is_source =
            |found: &mut Region| found.access != Access::Write && !found.pages.is_mapping();
        let slots = self.slots.iter_mut().zip(0..);
        slots.filter_map(|(slot, mr)| Some((mr, slot.take_if(is_source)?.pages))).collect()
    }

    /// The pages of a call that the peer could write to.
    pub fn into_sink_pages(self) -> Option<Pages> {
        let is_it = |found: &Region| found.access == Access::Write && !found.pages.is_mapping();
        self.slots.into_iter().flatten().find(is_it).map(|found| found.pages)
    }

    pub fn close(&mut self, mr: MrId) -> Pages {
        self.slots[usize::from(mr)].take().expect("a region in use").pages
    }
}
