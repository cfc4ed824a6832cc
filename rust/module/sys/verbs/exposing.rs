// SPDX-License-Identifier: GPL-2.0

//! A queue pair's windows: registering pages, writing from them, and killing their keys.

use super::super::bindings::{self, ib_rdma_wr, ib_sge};
use super::super::pages::Pages;
use super::dma::Mapped;
use super::queue_pair::{invalidate, request, with_entry, Operation, SHORTEST_READ, SIGNALLED};
use super::window::{Killer, Window};
use super::{Buffer, QueuePair, RemoteRange};
use crate::sys::prelude::*;
use core::ptr;

/// What the peer may do with a window.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rights {
    None,
    Read,
    Write,
}

/// What is known of a window while it holds pages.
struct Tenancy {
    rights: Rights,
    range: ib_sge,
    key: u32,
    /// The operations that were posted before its registration.
    after: u64,
    /// Writes from it that have not completed.
    writes: usize,
    /// Whether the peer has killed its key, in a way that can be relied on.
    is_dead: bool,
    is_revoking: bool,
}

/// A place in the table. Its region is kept for the next pages.
#[derive(Default)]
pub(super) struct Slot {
    window: Option<Window>,
    tenancy: Option<Tenancy>,
}

/// A signalled Write. Soft-iWARP goes on reading the memory of any other after it has completed.
fn write(from: &mut ib_sge, to: RemoteRange) -> ib_rdma_wr {
    let wr = with_entry(request(bindings::IB_WR_RDMA_WRITE, SIGNALLED, 0), from);
    ib_rdma_wr { wr, remote_addr: to.address, rkey: to.key }
}

impl QueuePair {
    fn tenancy(&mut self, index: u16) -> Result<&mut Tenancy> {
        let slot = self.windows.get_mut(usize::from(index));
        slot.and_then(|slot| slot.tenancy.as_mut())
            .filter(|tenancy| !tenancy.is_revoking)
            .ok_or(EINVAL)
    }

    fn vacancy(&mut self) -> Option<u16> {
        let found = self.windows.iter().position(|slot| slot.tenancy.is_none());
        let index = found.unwrap_or(self.windows.len()).try_into().ok()?;
        if found.is_none() {
            self.windows.push(Slot::default(), GFP_MAYFAIL).ok()?;
        }
        Some(index)
    }

    /// Registers pages from so many bytes into them on, or the first part of that, for whatever is
    /// posted next. Hands them back if that cannot be done. Only `alone` has it a completion.
    pub(crate) fn expose(
        &mut self,
        pages: Pages,
        skip: usize,
        rights: Rights,
        alone: bool,
    ) -> Result<Result<(u16, RemoteRange), Pages>> {
        self.check(SHORTEST_READ)?;
        let access = match rights {
            Rights::None => 0,
            Rights::Read => bindings::IB_ACCESS_REMOTE_READ,
            Rights::Write if !pages.is_writable() => return Err(EINVAL),
            Rights::Write => bindings::IB_ACCESS_LOCAL_WRITE | bindings::IB_ACCESS_REMOTE_WRITE,
        };
        let vacancy = self.vacancy();
        let Some((index, slot)) =
            vacancy.and_then(|index| Some((index, self.windows.get_mut(usize::from(index))?)))
        else {
            return Ok(Err(pages));
        };
        let mut registration =
            match Window::load(&mut slot.window, &self.queues, pages, skip, access) {
                Ok(registration) => registration,
                Err(pages) => return Ok(Err(pages)),
            };
        let (range, key, after) = (registration.range, registration.request.key, self.operations.0);
        slot.tenancy = Some(Tenancy {
            rights,
            range,
            key,
            after,
            writes: 0,
            is_dead: false,
            is_revoking: false,
        });
        if alone {
            registration.request.wr = request(bindings::IB_WR_REG_MR, SIGNALLED, 0);
        }
        // SAFETY: There is room, and the window holds the pages.
        unsafe { self.register(&mut registration, 0, alone.then_some(Operation::Register)) }?;
        Ok(Ok((index, RemoteRange { key, address: range.addr, len: range.length })))
    }

    /// Fills `to` from an address in a window.
    pub(crate) fn write_window(&mut self, index: u16, from: u64, to: RemoteRange) -> Result {
        self.check(1)?;
        let tenancy = self.tenancy(index)?;
        let end =
            from.checked_sub(tenancy.range.addr).and_then(|into| into.checked_add(to.len.into()));
        if end.is_none_or(|end| end > tenancy.range.length.into()) {
            return Err(EINVAL);
        }
        tenancy.writes = tenancy.writes.saturating_add(1);
        let mut entry = ib_sge { addr: from, length: to.len, ..tenancy.range };
        let (write, operation) =
            (write(&mut entry, to), Operation::Write { index, len: to.len as usize });
        // SAFETY: There is room, and the window keeps its pages while it counts this Write.
        unsafe { self.post(ptr::from_ref(&write).cast(), 1, Some(operation)) }
    }

    /// Fills `to` from an offset in a buffer. It completes as a Send does, with its length as tag.
    pub(crate) fn write_buffer(&mut self, buffer: Buffer, from: usize, to: RemoteRange) -> Result {
        self.check(1)?;
        let tag = to.len as usize;
        let memory = Mapped::new(
            &self.queues.device,
            buffer,
            from.saturating_add(tag),
            bindings::DMA_TO_DEVICE,
        )?;
        let whole = memory.entry(self.queues.local_key);
        let mut entry =
            ib_sge { addr: whole.addr.wrapping_add(from as u64), length: to.len, ..whole };
        let (write, operation) =
            (write(&mut entry, to), Operation::Send { memory, tag, is_scratch: false });
        // SAFETY: There is room, and the operation holds the buffer.
        unsafe { self.post(ptr::from_ref(&write).cast(), 1, Some(operation)) }
    }

    pub(super) fn finished_write(&mut self, index: u16) {
        let slot = self.windows.get_mut(usize::from(index));
        if let Some(tenancy) = slot.and_then(|slot| slot.tenancy.as_mut()) {
            tenancy.writes = tenancy.writes.saturating_sub(1);
        }
    }

    /// Takes a Send with Invalidate, and returns the window that it names.
    ///
    /// It proves nothing if it may have come before the registration. Nor does it stop every
    /// driver's answer to an earlier Read.
    pub(super) fn invalidated(&mut self, key: u32) -> Option<u16> {
        let (completed, quirks) = (self.operations.1, self.queues.device.quirks());
        self.windows.iter_mut().zip(0..=u16::MAX).find_map(|(slot, index)| {
            let tenancy = slot.tenancy.as_mut().filter(|tenancy| tenancy.key == key)?;
            tenancy.is_dead |= completed > tenancy.after
                && !(quirks.reads_outlive_key && tenancy.rights == Rights::Read);
            Some(index)
        })
    }

    /// Whether the calling task still has a window's pages where they were pinned from.
    pub(crate) fn is_in_place(&mut self, index: u16) -> bool {
        let window = self.windows.get_mut(usize::from(index)).and_then(|slot| slot.window.as_mut());
        window.and_then(Window::pages).is_some_and(|pages| pages.is_in_place())
    }

    /// Destroys the queue pair. Returns the pages of a call that the peer was invited to write to.
    pub(crate) fn stop(&mut self) -> Option<Pages> {
        self.broken = true;
        self.queues.stop();
        self.windows.iter_mut().find_map(|slot| {
            slot.tenancy.as_ref().filter(|tenancy| tenancy.rights == Rights::Write)?;
            slot.window.as_mut()?.pages().filter(|pages| !pages.is_lasting())?;
            slot.window.take()?.destroy()
        })
    }

    /// Kills a window's key, or returns its pages if the peer has.
    pub(crate) fn revoke(&mut self, index: u16) -> Result<Option<Pages>> {
        self.check(1)?;
        let tenancy = self.tenancy(index)?;
        if tenancy.is_dead && tenancy.writes == 0 {
            // SAFETY: The key is dead, and the registration and every Write have completed.
            return unsafe { self.vacate(index, Killer::Peer) }.map(Some).ok_or(EINVAL);
        }
        tenancy.is_revoking = true;
        let invalidate = invalidate(tenancy.key, SIGNALLED, 0);
        // SAFETY: There is room, and the request names only the window's key.
        unsafe { self.post(&invalidate, 1, Some(Operation::Revoke(index))) }.map(|()| None)
    }

    /// # Safety
    ///
    /// As for [`Window::release`].
    pub(super) unsafe fn vacate(&mut self, index: u16, killer: Killer) -> Option<Pages> {
        let slot = self.windows.get_mut(usize::from(index))?;
        slot.tenancy = None;
        // SAFETY: The caller vouches for it.
        unsafe { Window::release(&mut slot.window, killer) }
    }

    /// Destroys the regions that hold no pages.
    pub(crate) fn trim(&mut self) {
        self.sink.take_if(|window| !window.is_loaded());
        self.windows
            .iter_mut()
            .filter(|slot| slot.tenancy.is_none())
            .for_each(|slot| slot.window = None);
        if self.windows.iter().all(|slot| slot.tenancy.is_none()) {
            self.windows = KVec::new();
        }
    }
}
