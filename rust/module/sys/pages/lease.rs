// SPDX-License-Identifier: GPL-2.0

//! Pages that stay pinned after their call, for a program that uses one buffer again and again.
//!
//! Only ordinary anonymous memory qualifies: a file system, CMA or the unplugging of memory may be
//! waiting for any other. If the program unmaps it, it stays allocated until the lease expires, so a
//! lease needs a budget.

use super::super::bindings;
use super::{PageRange, Pages, PinCache};
use crate::sys::prelude::*;
use kernel::page::PAGE_SIZE;
use kernel::sync::Arc;

/// A buffer, as a call of the program's names it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::sys) struct Place {
    pub(in crate::sys) address: usize,
    pub(in crate::sys) len: usize,
    pub(in crate::sys) writable: bool,
}

/// Something that is made for leased pages, and must end before they are let go.
pub(in crate::sys) trait Dependent: Send + Sync {
    /// # Safety
    ///
    /// No device can reach the pages.
    unsafe fn end(&self);
}

pub(super) struct Lease {
    pub(super) place: Place,
    /// The cache's, when the pages were pinned.
    pub(super) epoch: u64,
    pub(super) dependent: Option<Arc<dyn Dependent>>,
    _budget: KBox<dyn Send>,
}

impl Pages {
    /// A buffer's pages: those of its lease, or else what `pin` gives, which is told whether a lease
    /// may begin. One does at a buffer's second use in a row, if `reserve` grants the memory that it
    /// could keep from being freed.
    pub(in crate::sys) fn of_buffer<B: Send + 'static>(
        place: Place,
        cache: &Arc<PinCache>,
        reserve: impl Fn(usize) -> Option<B>,
        pin: impl FnOnce(bool) -> Result<Self>,
    ) -> Result<Self> {
        let (kept, epoch) = cache.revisit(place);
        if let Some(mut this) = kept.filter(|kept| epoch.is_some() && kept.is_unchanged()) {
            this.charge(place.len)?;
            (this.cache, this.cost) = (Some(cache.clone()), Default::default());
            return Ok(this);
        }
        // Following an address space costs its program something, so the budget is asked first.
        let epoch = epoch.filter(|_| reserve(place.len).is_some());
        let mut this = pin(epoch.is_some())?;
        if let Some(footprint) = this.footprint().filter(|_| this.len == place.len) {
            cache.remember(place);
            this.lease = epoch.and_then(|epoch| {
                let _budget = KBox::new(reserve(footprint)?, GFP_MAYFAIL).ok()?;
                Some(Lease { place, epoch, dependent: None, _budget })
            });
        }
        Ok(this)
    }
}

impl PageRange {
    pub(crate) fn is_leased(&self) -> bool {
        self.lease.is_some()
    }

    /// What has been made for them, if they are leased.
    pub(in crate::sys) fn dependent(&self) -> Option<&Arc<dyn Dependent>> {
        self.lease.as_ref()?.dependent.as_ref()
    }

    /// Has `dependent` end before they are let go. Fails unless they are leased, and have none yet.
    pub(in crate::sys) fn attach(&mut self, dependent: Arc<dyn Dependent>) -> Result {
        let lease = self.lease.as_mut().filter(|lease| lease.dependent.is_none()).ok_or(EINVAL)?;
        lease.dependent = Some(dependent);
        Ok(())
    }

    /// The size of the folios that they are part of, if all qualify for a lease.
    fn footprint(&self) -> Option<usize> {
        let (array, count) = (self.pages.as_ptr().cast_mut(), self.pages.len());
        // SAFETY: The pages are held, and the array is only read.
        Some(unsafe { bindings::sdp_leasable_footprint(array, count) }).filter(|&bytes| bytes > 0)
    }

    /// Whether the calling task has changed no mapping since they were pinned. A protection key
    /// changes none, so each end of the range is tried too, unless it is the zero page, which a
    /// lookup without a lock does not find.
    fn is_unchanged(&self) -> bool {
        let Some(origin) = self.origin.as_ref().filter(|origin| origin.mm.is_current()) else {
            return false;
        };
        let is_at = |index: usize| {
            let at = origin.start.wrapping_add(index.saturating_mul(PAGE_SIZE));
            self.pages.get(index).is_some_and(|&page| {
                // SAFETY: The page is held.
                let is_zero = unsafe { bindings::sdp_page_is_zero(page) };
                // SAFETY: It takes any address, does not fault, and only compares the page.
                is_zero || unsafe { bindings::sdp_page_is_at(page, at, self.writable) }
            })
        };
        origin.seen.is_some()
            && origin.seen == origin.mm.generation()
            && is_at(0)
            && is_at(self.pages.len().saturating_sub(1))
    }
}
