// SPDX-License-Identifier: GPL-2.0

//! Pages that stay pinned after their call, for a program that uses one buffer again and again.
//!
//! Only ordinary anonymous memory qualifies: a file system, CMA or the unplugging of memory may be
//! waiting for any other. It cannot be swapped out meanwhile, so a lease needs a budget.

use super::super::bindings;
use super::super::mm::protection_keys;
use super::{PageRange, Pages, PinCache};
use crate::sys::prelude::*;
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
    /// It does not sleep.
    ///
    /// # Safety
    ///
    /// No device can reach the pages.
    unsafe fn end(&self);
}

pub(super) struct Lease {
    pub(super) place: Place,
    /// The cache's, when the pages were pinned.
    pub(super) epoch: u64,
    /// The address space's, at the same time.
    pub(super) generation: isize,
    /// The rights under which they were pinned.
    keys: u64,
    pub(super) dependent: Option<Arc<dyn Dependent>>,
    _budget: KBox<dyn Send>,
}

impl Pages {
    /// A buffer's pages: those of its lease, or else what `pin` gives, which is told whether a lease
    /// may begin. One does at a buffer's second use in a row, if `reserve` grants the memory that it
    /// keeps from being swapped out.
    pub(in crate::sys) fn of_buffer<B: Send + 'static>(
        place: Place,
        cache: &Arc<PinCache>,
        reserve: impl Fn(usize) -> Option<B>,
        pin: impl FnOnce(bool) -> Result<Self>,
    ) -> Result<Self> {
        let (kept, epoch) = cache.revisit(place);
        let kept = kept.and_then(|mut parked| parked.unpark());
        if let Some(mut this) = kept.filter(|kept| kept.serves(place)) {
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
                let (generation, keys) = (this.origin.as_ref()?.seen?, protection_keys());
                let _budget = KBox::new(reserve(footprint)?, GFP_MAYFAIL).ok()?;
                Some(Lease { place, epoch, generation, keys, dependent: None, _budget })
            });
        }
        if this.is_leased() && this.writable {
            // SAFETY: The pages are held, and the caller may sleep, as it must to pin them.
            unsafe { bindings::sdp_pages_dirty(this.pages.as_mut_ptr(), this.pages.len()) };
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

    /// Whether pinning a buffer of the calling thread's would give these pages.
    fn serves(&self, place: Place) -> bool {
        let (Some(lease), Some(origin)) = (&self.lease, &self.origin) else { return false };
        (lease.place, lease.keys, self.len) == (place, protection_keys(), place.len)
            && origin.mm.is_current()
            && origin.mm.generation() == Some(lease.generation)
    }
}
