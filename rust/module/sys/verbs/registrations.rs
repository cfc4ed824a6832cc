// SPDX-License-Identifier: GPL-2.0

//! A queue pair's memory regions: registering pages, writing from them, and invalidating them.

use super::super::bindings::{self, ib_rdma_wr, ib_sge};
use super::super::pages::Pages;
use super::held::Request;
use super::memory_region::{Invalidation, MemoryRegion};
use super::queue_pair::{
    local_invalidate, request, with_entry, Operation, SHORTEST_READ, SIGNALLED,
};
use super::{QueuePair, RemoteRange};
use crate::sys::prelude::*;

/// What the peer may do with a region.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RemoteAccess {
    None,
    Read,
    Write,
}

/// What is known of a region while it holds pages.
struct Registration {
    remote_access: RemoteAccess,
    range: ib_sge,
    /// The address of its first byte, for the protocol and the peer.
    address: u64,
    key: u32,
    /// The operations that were posted before its registration.
    after: u64,
    /// Writes from it that have not completed.
    writes: usize,
    /// Whether the peer has invalidated its key, in a way that can be relied on.
    is_invalid: bool,
    is_invalidating: bool,
}

/// A place in the table. Its region is kept for the next pages.
#[derive(Default)]
pub(super) struct Slot {
    region: Option<MemoryRegion>,
    registration: Option<Registration>,
    /// The pages that were being sent from it when the queue pair was stopped.
    pub(super) source: Option<Pages>,
}

/// A signalled Write. Soft-iWARP goes on reading the memory of any other after it has completed.
pub(super) fn write(from: &mut ib_sge, to: RemoteRange) -> ib_rdma_wr {
    let wr = with_entry(request(bindings::IB_WR_RDMA_WRITE, SIGNALLED, 0), from);
    ib_rdma_wr { wr, remote_addr: to.address, rkey: to.key }
}

impl QueuePair {
    fn registration(&mut self, index: u16) -> Result<&mut Registration> {
        let slot = self.regions.get_mut(usize::from(index));
        slot.and_then(|slot| slot.registration.as_mut())
            .filter(|registration| !registration.is_invalidating)
            .ok_or(EINVAL)
    }

    fn free_slot(&mut self) -> Option<u16> {
        let found = self.regions.iter().position(|slot| slot.registration.is_none());
        let index = found.unwrap_or(self.regions.len()).try_into().ok()?;
        if found.is_none() {
            self.regions.push(Slot::default(), GFP_MAYFAIL).ok()?;
        }
        Some(index)
    }

    /// Registers pages from so many bytes into them on, or the first part of that, for whatever is
    /// posted next. Hands them back if that cannot be done. Only `alone` has it a completion, and
    /// otherwise it takes room for two held requests.
    pub(crate) fn register(
        &mut self,
        pages: Pages,
        skip: usize,
        remote_access: RemoteAccess,
        alone: bool,
    ) -> Result<Result<(u16, RemoteRange), Pages>> {
        if self.check(SHORTEST_READ).is_err() {
            return Ok(Err(pages));
        }
        let access = match remote_access {
            RemoteAccess::None => 0,
            RemoteAccess::Read => bindings::IB_ACCESS_REMOTE_READ,
            RemoteAccess::Write if !pages.is_writable() => return Err(EINVAL),
            RemoteAccess::Write => {
                bindings::IB_ACCESS_LOCAL_WRITE | bindings::IB_ACCESS_REMOTE_WRITE
            }
        };
        let free_slot = self.free_slot();
        let Some((index, slot)) =
            free_slot.and_then(|index| Some((index, self.regions.get_mut(usize::from(index))?)))
        else {
            return Ok(Err(pages));
        };
        let mut prepared = match MemoryRegion::load(
            &mut slot.region,
            (&self.queues, &mut self.leased),
            pages,
            skip,
            access,
        ) {
            Ok(prepared) => prepared,
            Err(pages) => return Ok(Err(pages)),
        };
        let (range, key, after) = (prepared.range, prepared.request.key, self.operations.0);
        let address = prepared.address;
        slot.registration = Some(Registration {
            remote_access,
            range,
            address,
            key,
            after,
            writes: 0,
            is_invalid: false,
            is_invalidating: false,
        });
        if alone {
            prepared.request.wr = request(bindings::IB_WR_REG_MR, SIGNALLED, 0);
            // SAFETY: There is room, and the region holds the pages.
            unsafe { self.post_registration(&mut prepared, 0, Operation::Register) }?;
        } else {
            let barrier = self.barrier(&prepared).map(Request::Invalidate);
            for request in
                [barrier, Some(Request::Register(prepared.request))].into_iter().flatten()
            {
                // SAFETY: There is room, and the region holds the pages until a later operation
                // has completed: see `invalidate`.
                unsafe { self.hold(request, None) }?;
            }
        }
        Ok(Ok((index, RemoteRange { key, address, len: range.length })))
    }

    /// Fills `to` from an address in a region. The request is held.
    pub(crate) fn write_region(&mut self, index: u16, from: u64, to: RemoteRange) -> Result {
        self.check(1)?;
        let registration = self.registration(index)?;
        let into = from.checked_sub(registration.address).ok_or(EINVAL)?;
        if into.saturating_add(to.len.into()) > registration.range.length.into() {
            return Err(EINVAL);
        }
        registration.writes = registration.writes.saturating_add(1);
        let addr = registration.range.addr.wrapping_add(into);
        let mut entry = ib_sge { addr, length: to.len, ..registration.range };
        let (write, operation) =
            (write(&mut entry, to), Operation::Write { index, len: to.len as usize });
        // SAFETY: There is room, and the region keeps its pages while it counts this Write.
        unsafe { self.hold(Request::Write(write, entry), Some(operation)) }
    }

    pub(super) fn finished_write(&mut self, index: u16) {
        let slot = self.regions.get_mut(usize::from(index));
        if let Some(registration) = slot.and_then(|slot| slot.registration.as_mut()) {
            registration.writes = registration.writes.saturating_sub(1);
        }
    }

    /// Takes a Send with Invalidate, and returns the region that it names.
    ///
    /// It proves nothing if it may have come before the registration. Nor does it stop every
    /// driver's answer to an earlier Read.
    pub(super) fn remotely_invalidated(&mut self, key: u32) -> Option<u16> {
        let (completed, quirks) = (self.operations.1, self.queues.device.quirks());
        self.regions.iter_mut().zip(0..=u16::MAX).find_map(|(slot, index)| {
            let registration =
                slot.registration.as_mut().filter(|registration| registration.key == key)?;
            registration.is_invalid |= completed > registration.after
                && !(quirks.reads_outlive_key && registration.remote_access == RemoteAccess::Read);
            Some(index)
        })
    }

    /// Whether the calling task still has a region's pages where they were pinned from.
    pub(crate) fn is_in_place(&mut self, index: u16) -> bool {
        let region = self.regions.get_mut(usize::from(index)).and_then(|slot| slot.region.as_mut());
        region.and_then(MemoryRegion::pages).is_some_and(|pages| pages.is_in_place())
    }

    /// Destroys the queue pair and its regions. Returns the pages of a call that the peer may write
    /// to, and keeps for [`Self::salvage`] those that it was sending.
    pub(crate) fn stop(&mut self) -> Option<Pages> {
        self.broken = true;
        self.queues.stop();
        self.sink = None;
        let mut sink_pages = None;
        for slot in self.regions.iter_mut() {
            let pages = slot.region.take().and_then(|mut region| region.destroy());
            let pages = pages.filter(|pages| !pages.is_longterm());
            match slot.registration.take().map(|registration| registration.remote_access) {
                Some(RemoteAccess::Write) => sink_pages = sink_pages.or(pages),
                _ => slot.source = pages,
            }
        }
        sink_pages
    }

    /// Invalidates a region's key, or returns its pages if the peer has.
    pub(crate) fn invalidate(&mut self, index: u16) -> Result<Option<Pages>> {
        self.check(1)?;
        let registration = self.registration(index)?;
        if registration.is_invalid && registration.writes == 0 {
            // SAFETY: The key is invalid, and the registration and every Write have completed.
            return unsafe { self.unregister(index, Invalidation::Remote) }.map(Some).ok_or(EINVAL);
        }
        registration.is_invalidating = true;
        let request = local_invalidate(registration.key, SIGNALLED, 0);
        // SAFETY: There is room, and the request names only the region's key.
        unsafe { self.post(&request, 1, Some(Operation::Invalidate(index))) }.map(|()| None)
    }

    /// # Safety
    ///
    /// As for [`MemoryRegion::release`].
    pub(super) unsafe fn unregister(
        &mut self,
        index: u16,
        invalidation: Invalidation,
    ) -> Option<Pages> {
        let slot = self.regions.get_mut(usize::from(index))?;
        slot.registration = None;
        // SAFETY: The caller vouches for it.
        unsafe { MemoryRegion::release(&mut slot.region, invalidation) }
    }

    /// Destroys the regions that hold no pages.
    pub(crate) fn trim(&mut self) {
        self.mappings.prune();
        self.leased.prune();
        self.sink.take_if(|region| !region.is_loaded());
        self.regions
            .iter_mut()
            .filter(|slot| slot.registration.is_none())
            .for_each(|slot| slot.region = None);
        if self.regions.iter().all(|slot| slot.registration.is_none()) {
            self.regions = KVec::new();
        }
    }
}
