// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The pages that a device has registered, and what their keys allow.

use crate::stream::Pages;
use sdp_protocol::{Access, Remote, Window};

#[derive(Debug, Hash)]
struct Registered {
    range: Remote,
    access: Access,
    pages: Pages,
    /// Where the range begins in the pages.
    offset: usize,
    is_live: bool,
}

#[derive(Debug, Default, Hash)]
pub struct Windows {
    slots: Vec<Option<Registered>>,
    keys: u32,
}

impl Windows {
    pub fn is_live(&self, key: u32) -> bool {
        self.slots.iter().flatten().any(|found| found.range.key == key && found.is_live)
    }

    pub fn open(
        &mut self,
        pages: Pages,
        offset: usize,
        len: u32,
        access: Access,
    ) -> (Window, Remote) {
        self.keys += 1;
        let range = Remote { key: self.keys, address: u64::from(self.keys) * 0x1_0000_0fff, len };
        let window = self.slots.iter().position(Option::is_none).unwrap_or(self.slots.len());
        self.slots.resize_with(self.slots.len().max(window + 1), || None);
        self.slots[window] = Some(Registered { range, access, pages, offset, is_live: true });
        (window as Window, range)
    }

    fn get(&mut self, window: Window) -> &mut Registered {
        self.slots[usize::from(window)].as_mut().expect("a window in use")
    }

    /// The pages that a range lies in, and where, if its key is live and allows `access`.
    pub fn resolve(&self, range: Remote, access: Option<Access>) -> Option<(&Pages, usize)> {
        let found = self.slots.iter().flatten().find(|found| found.range.key == range.key)?;
        let into = range.address.checked_sub(found.range.address)?;
        let allowed = found.is_live && access.is_none_or(|access| access == found.access);
        let within = into + u64::from(range.len) <= found.range.len.into();
        (allowed && within).then(|| (&found.pages, found.offset + into as usize))
    }

    pub fn key(&mut self, window: Window) -> u32 {
        self.get(window).range.key
    }

    /// Kills a key for the peer. Returns its window, if it was live.
    pub fn invalidate(&mut self, key: u32) -> Option<Window> {
        let is_it =
            |slot: &Option<Registered>| slot.as_ref().is_some_and(|found| found.range.key == key);
        let window = self.slots.iter().position(is_it)? as Window;
        self.kill(window).then_some(window)
    }

    /// Returns whether the key was live.
    pub fn kill(&mut self, window: Window) -> bool {
        std::mem::replace(&mut self.get(window).is_live, false)
    }

    /// The pages of a call that the peer could write to.
    pub fn into_invited(self) -> Option<Pages> {
        let is_it = |found: &Registered| found.access == Access::Write && !found.pages.is_mapping();
        self.slots.into_iter().flatten().find(is_it).map(|found| found.pages)
    }

    pub fn close(&mut self, window: Window) -> Pages {
        self.slots[usize::from(window)].take().expect("a window in use").pages
    }
}
