// SPDX-License-Identifier: GPL-2.0

//! A fast-registration memory region, and the pinned pages behind it.

use super::super::bindings;
use super::super::pages::{Pages, MAX_PAGES};
use super::owned::Owned;
use super::page_list::{LeasedList, LeasedLists, PageList};
use super::queues::Queues;
use super::quirks::Iova;
use super::Device;
use crate::sys::prelude::*;
use kernel::page::PAGE_SIZE;

/// A region that is reused for one range after another.
///
/// # Invariants
///
/// While `loaded` is set, its pages are mapped for the device, by `list` or by a list of their
/// lease's. The pages are given up only when nobody can use the key: by [`MemoryRegion::release`],
/// or by [`MemoryRegion::destroy`].
pub(super) struct MemoryRegion {
    mr: Option<Owned<bindings::ib_mr>>,
    list: PageList,
    /// The serial number of the leased list that the driver has, and the address that it gave that.
    described: Option<(u64, u64)>,
    loaded: Option<Loaded>,
    /// Whether its last key was left for the next registration to invalidate.
    is_stale: bool,
    device: Device,
}

/// What makes loaded pages reachable.
pub(super) struct RegisterRequest {
    pub(super) request: bindings::ib_reg_wr,
    /// The pages as our own requests name them, and their address for everybody else.
    pub(super) range: bindings::ib_sge,
    pub(super) address: u64,
    /// The region's previous key, and whether that has yet to be invalidated.
    pub(super) old_key: u32,
    pub(super) is_stale: bool,
}

struct Loaded {
    pages: Pages,
    /// Whether the key lets the peer in.
    is_reachable: bool,
}

/// How a key was invalidated.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Invalidation {
    /// By a request of our own.
    Local,
    /// By a message of the peer's that came after all its other uses of the key.
    Remote,
    /// Not yet. It never let the peer in, and no request of ours will name it.
    Deferred,
}

impl MemoryRegion {
    /// Its owner drops it before the queues' protection domain, and not while a request that names
    /// it is on a live queue pair.
    fn new(queues: &Queues) -> Result<Self> {
        let pages = queues.device.registration_pages().min(MAX_PAGES);
        let list = PageList::new(&queues.device, pages)?;
        // SAFETY: The domain is valid.
        let mr = unsafe {
            bindings::ib_alloc_mr(queues.domain.raw(), bindings::IB_MR_TYPE_MEM_REG, pages as u32)
        };
        // SAFETY: Nothing is made on a region.
        let mr = unsafe { Owned::new(mr, bindings::sdp_ib_mr_destroy) }?;
        Ok(Self {
            mr: Some(mr),
            list,
            described: None,
            loaded: None,
            is_stale: false,
            device: queues.device.clone(),
        })
    }

    pub(super) fn is_loaded(&self) -> bool {
        self.loaded.is_some()
    }

    /// Maps as much of the pages as a region holds, from so many bytes into them on, under a new key.
    /// It makes the region if there is none, and hands the pages back if it fails.
    pub(super) fn load(
        region: &mut Option<Self>,
        (queues, leased): (&Queues, &mut LeasedLists),
        mut pages: Pages,
        skip: usize,
        access: u32,
    ) -> Result<RegisterRequest, Pages> {
        if region.is_none() {
            *region = Self::new(queues).ok();
        }
        let Some(region) = region else { return Err(pages) };
        let leased = (skip == 0).then(|| leased.of(&queues.device, &mut pages)).flatten();
        region.map(pages, skip, leased.as_deref(), access)
    }

    /// Gives the driver a lease's list, unless it still has that.
    ///
    /// # Safety
    ///
    /// The region is ours and of the list's device, and nobody can use its key.
    unsafe fn describe_leased(&mut self, mr: *mut bindings::ib_mr, list: &LeasedList) -> Result {
        let keeps = self.device.quirks().keeps_page_list;
        if let Some((_, iova)) = self.described.filter(|&(it, _)| keeps && it == list.serial) {
            // SAFETY: The region is valid, and no request names it.
            unsafe { (*mr).iova = iova };
            return Ok(());
        }
        self.described = None;
        // SAFETY: The caller vouches for the region.
        unsafe { list.describe_to(mr) }?;
        // SAFETY: The region is valid.
        self.described = Some((list.serial, unsafe { (*mr).iova }));
        Ok(())
    }

    /// `leased` is the pages' own, on this device.
    fn map(
        &mut self,
        pages: Pages,
        skip: usize,
        leased: Option<&LeasedList>,
        access: u32,
    ) -> Result<RegisterRequest, Pages> {
        let mr = self.mr.as_ref().filter(|_| self.loaded.is_none());
        let Some(mr) = mr.map(Owned::raw) else { return Err(pages) };
        let described = match leased {
            // SAFETY: The region is ours and is not loaded, so nobody can use its key.
            Some(list) => unsafe { self.describe_leased(mr, list) },
            None => {
                self.described = None;
                // SAFETY: `loaded` keeps the pages until they are unmapped, as a failure does below.
                let mapped = unsafe { self.list.map(&pages, skip) };
                // SAFETY: The region is ours and is not loaded, so nobody can use its key.
                mapped.and_then(|()| unsafe { self.list.describe_to(mr) })
            }
        };
        if described.is_err() {
            // SAFETY: No key was made valid.
            unsafe { self.list.unmap() };
            return Err(pages);
        }
        let remote = bindings::IB_ACCESS_REMOTE_READ | bindings::IB_ACCESS_REMOTE_WRITE;
        self.loaded = Some(Loaded { pages, is_reachable: access & remote != 0 });
        // SAFETY: The region is valid, and no request names it.
        let old_key = unsafe { (*mr).rkey };
        // SAFETY: As above.
        unsafe { bindings::sdp_ib_mr_next_key(mr) };
        // SAFETY: As above, so it is ours alone.
        let fields = unsafe { &mut *mr };
        // The address defaults to the DMA address, which a peer has no business knowing.
        let (offset, dma) = (fields.iova & (PAGE_SIZE - 1) as u64, fields.iova);
        let (addr, address) = match self.device.quirks().iova {
            Iova::Nobody => (offset, offset),
            Iova::Local => (dma, offset),
            Iova::Everybody => (dma, dma),
        };
        fields.iova = address;
        let range = bindings::ib_sge { addr, length: fields.length as u32, lkey: fields.lkey };
        let wr = bindings::ib_send_wr { opcode: bindings::IB_WR_REG_MR, ..Default::default() };
        let request = bindings::ib_reg_wr { wr, mr, key: fields.rkey, access: access as c_int };
        let is_stale = core::mem::take(&mut self.is_stale);
        Ok(RegisterRequest { request, range, address, old_key, is_stale })
    }

    pub(super) fn pages(&mut self) -> Option<&mut Pages> {
        self.loaded.as_mut().map(|loaded| &mut loaded.pages)
    }

    /// Gives up the pages of a region whose key nobody can use.
    ///
    /// Where a local invalidation does not wait for the peer's accesses, a region that the peer
    /// could reach is destroyed too, which does.
    ///
    /// # Safety
    ///
    /// The key was invalidated as `invalidation` says, and no request that names it is outstanding.
    pub(super) unsafe fn release(
        region: &mut Option<Self>,
        invalidation: Invalidation,
    ) -> Option<Pages> {
        let this = region.as_mut()?;
        let may_be_copying = this.device.quirks().invalidates_early;
        if may_be_copying
            && invalidation == Invalidation::Local
            && this.loaded.as_ref()?.is_reachable
        {
            return region.take()?.destroy();
        }
        this.is_stale = invalidation == Invalidation::Deferred;
        // SAFETY: Nobody can use the key, and the device has no copy under way.
        unsafe { this.unload() }
    }

    /// Gives the pages up.
    ///
    /// # Safety
    ///
    /// Nobody can use the key, and the device has finished with them.
    unsafe fn unload(&mut self) -> Option<Pages> {
        // SAFETY: The caller vouches for it.
        unsafe { self.list.unmap() };
        self.loaded.take().map(|loaded| loaded.pages)
    }

    /// Destroys the region, and then gives the pages up.
    pub(super) fn destroy(&mut self) -> Option<Pages> {
        self.mr = None;
        if self.device.quirks().deregisters_early
            && self.loaded.as_ref().is_some_and(|loaded| loaded.pages.is_writable())
        {
            // SAFETY: The caller may sleep, as it must to destroy a region.
            unsafe { bindings::synchronize_rcu_expedited() };
        }
        // SAFETY: Destroying the region has invalidated its key, and copies under way have ended.
        unsafe { self.unload() }
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        self.destroy();
    }
}
