// SPDX-License-Identifier: GPL-2.0

//! A list of pinned pages, mapped for a device: for one registration, or for as long as a lease.

use super::super::bindings::{self, dma_data_direction, scatterlist};
use super::super::pages::{Dependent, PageRange, Pages};
use super::Device;
use crate::sys::prelude::*;
use core::sync::atomic::{AtomicU64, Ordering};
use kernel::sync::{new_spinlock, Arc, SpinLock};

/// # Invariants
///
/// If `mapped` is set, it says how the first entries were mapped for `device`.
pub(super) struct PageList {
    entries: KVec<scatterlist>,
    mapped: Option<Mapped>,
    device: Device,
}

// SAFETY: A scatter list belongs to no thread.
unsafe impl Send for PageList {}

#[derive(Clone, Copy)]
struct Mapped {
    pages: c_int,
    /// An IOMMU may have joined pages.
    segments: c_int,
    direction: dma_data_direction,
    attributes: usize,
}

impl PageList {
    pub(super) fn new(device: &Device, pages: usize) -> Result<Self> {
        let entries = KVec::from_elem(Default::default(), pages, GFP_MAYFAIL)?;
        Ok(Self { entries, mapped: None, device: device.clone() })
    }

    /// Maps as many of the pages as it holds, from so many bytes into them on.
    ///
    /// # Safety
    ///
    /// The pages stay held until [`Self::unmap`].
    pub(super) unsafe fn map(&mut self, pages: &PageRange, skip: usize) -> Result {
        let count = pages.parts(skip).len().min(self.entries.len());
        if count == 0 || self.mapped.is_some() {
            return Err(EINVAL);
        }
        // SAFETY: The list has at least this many entries, which is not none.
        unsafe { bindings::sg_init_table(self.entries.as_mut_ptr(), count as u32) };
        for (entry, (page, offset, len)) in self.entries.iter_mut().zip(pages.parts(skip)) {
            // SAFETY: The entry is initialised, and the page is held.
            unsafe { bindings::sdp_sg_set_page(entry, page, len as u32, offset as u32) };
        }
        // A mapping is both written to and written from.
        let direction =
            if pages.is_writable() { bindings::DMA_BIDIRECTIONAL } else { bindings::DMA_TO_DEVICE };
        // The program uses a mapping's pages while the device does, so nothing may stand in for them.
        let attributes = if pages.is_longterm() { bindings::SDP_DMA_COHERENT as usize } else { 0 };
        let (device, list, pages) = (self.device.raw(), self.entries.as_mut_ptr(), count as c_int);
        // SAFETY: The list describes pages that the caller holds.
        let segments =
            unsafe { bindings::sdp_dma_map_sg(device, list, pages, direction, attributes) };
        self.mapped = (segments > 0).then_some(Mapped { pages, segments, direction, attributes });
        self.mapped.map(drop).ok_or(ENOMEM)
    }

    /// Makes it a region's list of pages, as far as that has room.
    ///
    /// # Safety
    ///
    /// The region is valid and of this device, and nobody can use its key.
    pub(super) unsafe fn describe_to(&mut self, mr: *mut bindings::ib_mr) -> Result {
        let (list, segments) = (self.entries.as_mut_ptr(), self.mapped.ok_or(EINVAL)?.segments);
        let (offset, size) = (core::ptr::null_mut(), kernel::page::PAGE_SIZE as u32);
        // SAFETY: The caller vouches for the region, and so many entries are mapped.
        let taken = unsafe { bindings::ib_map_mr_sg(mr, list, segments, offset, size) };
        (taken > 0).then_some(()).ok_or(EINVAL)
    }

    /// # Safety
    ///
    /// The device can no longer reach the pages.
    pub(super) unsafe fn unmap(&mut self) {
        let Some(Mapped { pages, direction, attributes, .. }) = self.mapped.take() else { return };
        let (device, list) = (self.device.raw(), self.entries.as_mut_ptr());
        // SAFETY: These are the arguments that the list was mapped with.
        unsafe { bindings::sdp_dma_unmap_sg(device, list, pages, direction, attributes) };
    }
}

/// All of a lease's pages. It ends with the lease or with the queue pair, whichever is first.
#[pin_data]
pub(super) struct LeasedList {
    /// No other has had it.
    pub(super) serial: u64,
    /// `None` once it has ended. An MMU notifier takes it.
    #[pin]
    list: SpinLock<Option<PageList>>,
}

impl LeasedList {
    /// The driver must not sleep in `ib_map_mr_sg`. Only hns does, and it is given no region.
    ///
    /// # Safety
    ///
    /// As for [`PageList::describe_to`].
    pub(super) unsafe fn describe_to(&self, mr: *mut bindings::ib_mr) -> Result {
        let mut guard = self.list.lock();
        let list = Option::as_mut(&mut guard).ok_or(EINVAL)?;
        // SAFETY: The caller vouches for the region.
        unsafe { list.describe_to(mr) }
    }
}

impl Dependent for LeasedList {
    unsafe fn end(&self) {
        // The lease's owner lets the pages go as soon as it gets the lock.
        let mut guard = self.list.lock();
        if let Some(list) = Option::as_mut(&mut guard) {
            // SAFETY: The caller vouches for it.
            unsafe { list.unmap() };
        }
        *guard = None;
    }
}

/// Those of one queue pair, which drops this only after it has been destroyed, and its regions too.
#[derive(Default)]
pub(super) struct LeasedLists(KVec<Arc<LeasedList>>);

impl LeasedLists {
    /// The list of leased pages. A device that bounces, or is not coherent, needs a mapping for each
    /// use. The device is the queue pair's.
    pub(super) fn of(&mut self, device: &Device, pages: &mut Pages) -> Option<Arc<LeasedList>> {
        let Some(known) = pages.dependent().map(Arc::as_ptr) else {
            let fits = pages.parts(0).len() <= device.registration_pages();
            let may_last = pages.is_leased() && fits && !device.needs_sync();
            return may_last.then(|| self.map(device, pages).ok())?;
        };
        self.0.iter().find(|&list| core::ptr::addr_eq(Arc::as_ptr(list), known)).cloned()
    }

    fn map(&mut self, device: &Device, pages: &mut Pages) -> Result<Arc<LeasedList>> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        self.prune();
        let (serial, list) =
            (NEXT.fetch_add(1, Ordering::Relaxed), PageList::new(device, pages.parts(0).len())?);
        let leased = pin_init!(LeasedList { serial, list <- new_spinlock!(Some(list)) });
        let leased = Arc::pin_init(leased, GFP_MAYFAIL)?;
        self.0.push(leased.clone(), GFP_MAYFAIL)?;
        let mapped = pages.attach(leased.clone()).and_then(|()| {
            let mut guard = leased.list.lock();
            let list = Option::as_mut(&mut guard).ok_or(EINVAL)?;
            // SAFETY: The pages end it before they are let go, now that it is attached.
            unsafe { list.map(pages, 0) }
        });
        // This mapping may have been the device's first to bounce.
        if mapped.is_err() || device.needs_sync() {
            // SAFETY: No region has been given it.
            unsafe { leased.end() };
            self.prune();
            return Err(ENOMEM);
        }
        Ok(leased)
    }

    /// Forgets those that have ended.
    pub(super) fn prune(&mut self) {
        self.0.retain(|leased| leased.list.lock().is_some());
    }
}

impl Drop for LeasedLists {
    fn drop(&mut self) {
        for leased in &self.0 {
            // SAFETY: Only the queue pair's regions were given it, and they have been destroyed.
            unsafe { leased.end() };
        }
    }
}
