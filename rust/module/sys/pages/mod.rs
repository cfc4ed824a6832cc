// SPDX-License-Identifier: GPL-2.0

//! Pages that are held in place for a device: a program's own, or those of a splice.

mod cache;
mod lease;
mod parked;

pub(crate) use cache::PinCache;
pub(super) use lease::{Dependent, Place};

use super::bindings;
use super::mm::TrackedMm;
use super::notification::Notification;
use crate::sys::prelude::*;
use core::mem::ManuallyDrop;
use core::ops::{Deref, DerefMut};
use kernel::error::to_result;
use kernel::page::PAGE_SIZE;
use kernel::sync::Arc;
use lease::Lease;
use parked::Parked;

/// The most bytes in one [`Pages`], and the pages that they may touch.
pub(super) const MAX_LEN: usize = 1 << 20;
pub(crate) const MAX_PAGES: usize = MAX_LEN / PAGE_SIZE + 1;

/// Every call and every completion has room for one, so it is kept out of line.
pub(crate) struct Pages(ManuallyDrop<KBox<PageRange>>);

/// What it took to get them.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cost {
    pub(crate) has_allocated: bool,
    pub(crate) has_pinned: bool,
}

/// Where a program had pages when they were pinned.
struct Origin {
    mm: Arc<TrackedMm>,
    /// The address of the first page.
    start: usize,
    /// The address space's generation when they were last known to be there.
    seen: Option<isize>,
}

impl Origin {
    /// For pages that are about to be pinned.
    fn new(mm: Arc<TrackedMm>, address: usize) -> Self {
        Self { start: address & !(PAGE_SIZE - 1), seen: mm.generation(), mm }
    }
}

/// A range of memory.
///
/// # Invariants
///
/// Each of `pages` is pinned once or, unless `is_pinned`, has a reference of ours. The range begins
/// `offset` bytes into the first, and they are just enough to cover it. Outside a [`Pages`] it is empty.
pub(crate) struct PageRange {
    pages: KVec<*mut bindings::page>,
    offset: usize,
    len: usize,
    is_pinned: bool,
    /// Whether they were pinned for the device to write.
    writable: bool,
    /// Against `RLIMIT_MEMLOCK`. A notification has a charge of its own.
    charge: bindings::ubuf_info_msgzc_mmpin,
    /// It is let go after the pages, with whether their bytes were copied after all.
    notification: Option<(Notification, bool)>,
    /// For a mapping, a lease and the buffer of a receive call, which stand for those addresses.
    origin: Option<Origin>,
    is_longterm: bool,
    lease: Option<Lease>,
    parked: bindings::sdp_parked,
    cost: Cost,
    /// Where it goes once the pages are let go.
    cache: Option<Arc<PinCache>>,
}

// SAFETY: Pages may be unpinned and uncharged by any thread.
unsafe impl Send for PageRange {}

impl Pages {
    /// None yet, but with room for `len` bytes.
    fn empty(
        len: usize,
        (is_pinned, writable): (bool, bool),
        cache: Option<Arc<PinCache>>,
    ) -> Result<Self> {
        let cached = cache.as_ref().and_then(|cache| cache.take_list());
        let cost = Cost { has_allocated: cached.is_none(), has_pinned: is_pinned };
        let mut range = cached.map_or_else(|| KBox::new(PageRange::new(), GFP_MAYFAIL), Ok)?;
        range.cost = cost;
        range.pages.reserve(len.div_ceil(PAGE_SIZE).saturating_add(1), GFP_MAYFAIL)?;
        (range.is_pinned, range.writable, range.cache) = (is_pinned, writable, cache);
        Ok(Self(ManuallyDrop::new(range)))
    }

    fn charge(&mut self, len: usize) -> Result {
        // SAFETY: The charge is valid, and `release` takes it back.
        to_result(unsafe { bindings::mm_account_pinned_pages(&mut self.0.charge, len) })
    }

    /// Holds up to `len` of the next bytes of an iterator, and leaves it where it was. A user's that
    /// are writable or `for_lease` remember where they were.
    ///
    /// # Safety
    ///
    /// The iterator is the caller's alone, and is a destination if and only if `writable`. With
    /// `is_user` it is over the current task's memory, and otherwise over pages that may be kept.
    pub(super) unsafe fn extract(
        iterator: *mut bindings::iov_iter,
        len: usize,
        (is_user, writable): (bool, bool),
        notification: Option<Notification>,
        (cache, for_lease): (Arc<PinCache>, bool),
    ) -> Result<Self> {
        let len = len.min(MAX_LEN);
        let mm = (is_user && (writable || for_lease)).then(|| cache.current_mm()).transpose()?;
        let mut this = Self::empty(len, (is_user, writable), Some(cache))?;
        this.origin = mm.map(|mm| {
            // SAFETY: The iterator is over a user's memory.
            Origin::new(mm, unsafe { bindings::sdp_iter_address(iterator) })
        });
        if is_user && notification.is_none() {
            this.charge(len)?;
        }
        let (mut array, most) =
            (this.pages.as_mut_ptr(), this.pages.capacity().min(MAX_PAGES) as u32);
        // SAFETY: The array has room for `most` pages, and the caller vouches for the iterator.
        let found = unsafe {
            bindings::iov_iter_extract_pages(iterator, &mut array, len, most, 0, &mut this.offset)
        };
        this.len = usize::try_from(found).ok().filter(|&len| len > 0).ok_or(EFAULT)?;
        // SAFETY: The call above advanced it by this much.
        unsafe { bindings::iov_iter_revert(iterator, this.len) };
        let count = this.offset.saturating_add(this.len).div_ceil(PAGE_SIZE);
        if !is_user {
            // SAFETY: The call filled in the pages that cover what it returned.
            let found = unsafe { core::slice::from_raw_parts(array, count) };
            // SAFETY: The iterator's owner holds the page.
            if !found.iter().all(|&page| unsafe { bindings::sdp_page_can_be_kept(page) }) {
                return Err(EFAULT);
            }
            // SAFETY: As above, and it is one whose references count.
            found.iter().for_each(|&page| unsafe { bindings::sdp_page_get(page) });
        }
        // SAFETY: So many are filled in. INVARIANT: The call pinned a user's, and others are held.
        unsafe { this.pages.inc_len(count) };
        // Dirtying a file's page takes its lock, which a FUSE server can keep for ever.
        // SAFETY: The pages are held.
        if is_user && writable && !unsafe { bindings::sdp_pages_are_memory(array, count) } {
            this.writable = false;
            return Err(EFAULT);
        }
        this.notification = notification.map(|notification| (notification, true));
        Ok(this)
    }

    /// Pins the first part of a range of the current task's memory, for as long as it likes.
    pub(crate) fn pin_longterm(address: usize, len: usize, writable: bool) -> Result<Self> {
        let offset = address % PAGE_SIZE;
        let len = len.min(MAX_LEN.saturating_sub(offset));
        let count = offset.saturating_add(len).div_ceil(PAGE_SIZE);
        let mut this = Self::empty(len, (true, writable), None)?;
        (this.origin, this.is_longterm) = (Some(Origin::new(TrackedMm::current()?, address)), true);
        this.charge(len).map_err(|_| ENOMEM)?;
        let (start, array) = (address.saturating_sub(offset), this.pages.as_mut_ptr());
        // SAFETY: The array has room for `count` pages, and the task has an address space.
        let pinned = unsafe { bindings::sdp_pin_longterm(start, count as c_int, writable, array) };
        to_result(pinned)?;
        // SAFETY: The call filled in, and pinned, so many.
        unsafe { this.pages.inc_len(pinned as usize) };
        (this.offset, this.len) =
            (offset, len.min((pinned as usize).saturating_mul(PAGE_SIZE).saturating_sub(offset)));
        (this.len > 0).then_some(this).ok_or(EFAULT)
    }
}

impl Deref for Pages {
    type Target = PageRange;

    fn deref(&self) -> &PageRange {
        &self.0
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut PageRange {
        &mut self.0
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: Nothing uses the field afterwards.
        let mut range = unsafe { ManuallyDrop::take(&mut self.0) };
        let Some(cache) = range.cache.take() else { return range.release() };
        match range.lease.as_ref().map(|lease| (lease.place, lease.epoch)) {
            Some((place, epoch)) => {
                // Between calls it is the lease's budget that pays.
                range.uncharge();
                drop(Parked::new(range).and_then(|pages| cache.keep(pages, place, epoch)));
            }
            None => {
                range.release();
                cache.keep_list(range);
            }
        }
    }
}

impl PageRange {
    /// Private, so that nothing can take a range out of its [`Pages`] by putting one in its place.
    fn new() -> Self {
        Self {
            pages: KVec::new(),
            offset: 0,
            len: 0,
            is_pinned: false,
            writable: false,
            charge: Default::default(),
            notification: None,
            origin: None,
            is_longterm: false,
            lease: None,
            parked: Default::default(),
            cost: Cost::default(),
            cache: None,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn cost(&self) -> Cost {
        self.cost
    }

    pub(super) fn is_writable(&self) -> bool {
        self.writable
    }

    pub(super) fn is_longterm(&self) -> bool {
        self.is_longterm
    }

    /// Whether the calling task has these pages at the addresses that they were pinned from. The
    /// page tables are read only if something has been unmapped since the last time.
    pub(crate) fn is_in_place(&mut self) -> bool {
        let Some(origin) = self.origin.as_mut().filter(|origin| origin.mm.is_current()) else {
            return false;
        };
        let generation = origin.mm.generation();
        if generation.is_some() && generation == origin.seen {
            return true;
        }
        let mut places = self.pages.iter().zip((origin.start..).step_by(PAGE_SIZE));
        let all = places.all(|(&page, at)| {
            // SAFETY: It takes any address, does not fault, and only compares the page.
            unsafe { bindings::sdp_page_is_at(page, at, self.writable) }
        });
        origin.seen = generation.filter(|_| all);
        all
    }

    pub(crate) fn is_notified(&self) -> bool {
        self.notification.is_some()
    }

    /// Lets the notification say that the bytes were not copied.
    pub(crate) fn mark_uncopied(&mut self) {
        self.notification.iter_mut().for_each(|(_, copied)| *copied = false);
    }

    /// Appends the next pages of a splice, if they meet these at a page's edge.
    pub(crate) fn append(&mut self, more: &mut Self) -> bool {
        let are_spliced =
            [&*self, &*more].iter().all(|pages| !pages.is_pinned && !pages.is_notified());
        let meet = self.offset.saturating_add(self.len) % PAGE_SIZE == 0 && more.offset == 0;
        let fit = self.pages.len().saturating_add(more.pages.len()) <= MAX_PAGES;
        if !(are_spliced && meet && fit)
            || self.pages.extend_from_slice(&more.pages, GFP_MAYFAIL).is_err()
        {
            return false;
        }
        // INVARIANT: The references have moved here.
        more.pages.clear();
        self.len = self.len.saturating_add(core::mem::take(&mut more.len));
        true
    }

    /// Each page from so many bytes into the range on, with the offset and the length of its part.
    pub(super) fn parts(
        &self,
        skip: usize,
    ) -> impl ExactSizeIterator<Item = (*mut bindings::page, usize, usize)> + '_ {
        let (start, mut left) = (self.offset.saturating_add(skip), self.len.saturating_sub(skip));
        let pages = self.pages.get(start / PAGE_SIZE..).filter(|_| left > 0).unwrap_or_default();
        let mut offset = start % PAGE_SIZE;
        pages.iter().map(move |&page| {
            let start = core::mem::take(&mut offset);
            let len = left.min(PAGE_SIZE.saturating_sub(start));
            left = left.saturating_sub(len);
            (page, start, len)
        })
    }

    /// Copies the bytes from so many into the range on, as many as there are and as fit.
    pub(crate) fn copy(&self, skip: usize, mut to: &mut [u8]) {
        for (page, offset, len) in self.parts(skip) {
            let Some((part, rest)) =
                to.split_at_mut_checked(len.min(to.len())).filter(|(part, _)| !part.is_empty())
            else {
                return;
            };
            // SAFETY: The page is held, the range lies within it, and `part` is that long.
            unsafe {
                bindings::sdp_copy_from_page(part.as_mut_ptr().cast(), page, offset, part.len())
            };
            to = rest;
        }
    }

    fn uncharge(&mut self) {
        // SAFETY: The charge is empty or was made by `charge`.
        unsafe { bindings::mm_unaccount_pinned_pages(&mut self.charge) };
        self.charge = Default::default();
    }

    /// Lets go of the pages. It sleeps only to `dirty` them.
    fn unpin(&mut self, dirty: bool) {
        if let Some(dependent) = self.dependent() {
            // SAFETY: Whoever lets a device reach pages holds them until it no longer can.
            unsafe { dependent.end() };
        }
        if self.is_pinned {
            let (array, count) = (self.pages.as_mut_ptr(), self.pages.len());
            // SAFETY: By the invariant.
            unsafe { bindings::unpin_user_pages_dirty_lock(array, count, dirty) };
        } else {
            // SAFETY: By the invariant.
            self.pages.iter().for_each(|&page| unsafe { bindings::sdp_page_put(page) });
        }
        self.pages.clear();
        (self.offset, self.len) = (0, 0);
    }

    /// Lets go of everything but the room for a list of pages.
    fn release(&mut self) {
        self.unpin(self.writable);
        self.uncharge();
        (self.lease, self.origin, self.is_longterm) = Default::default();
        if let Some((notification, copied)) = self.notification.take() {
            notification.finish(copied);
        }
    }
}
