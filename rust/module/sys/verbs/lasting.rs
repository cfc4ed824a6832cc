// SPDX-License-Identifier: GPL-2.0

//! Buffers that stay mapped from one message to the next.
//!
//! Under an IOMMU, each mapping is an update of its page tables and an invalidation. A device that
//! bounces, or is not coherent, still gets a mapping for each use: it would need a sync that costs as
//! much, and unread data would hold bounce buffers that the whole host shares.

use super::super::bindings::{self, dma_data_direction, DMA_BIDIRECTIONAL};
use super::dma::{Kmalloced, Mapped};
use super::{zeroed_buffer, Device};
use crate::sys::prelude::*;
use core::ops::{Deref, DerefMut};
use core::sync::atomic::{AtomicU64, Ordering};
use kernel::sync::{new_spinlock, Arc, SpinLock};

/// So many of a queue pair's first uses get a mapping each, since a short connection uses no buffer twice.
const FIRST_USES: u8 = 12;

/// All of a buffer, mapped both ways. It ends with the buffer or with the queue pair, since unread
/// data must not keep a device from being removed.
#[pin_data]
struct Mapping {
    /// The serial number of its [`Mappings`].
    owner: u64,
    address: u64,
    len: usize,
    /// `None` once it has ended.
    #[pin]
    device: SpinLock<Option<Device>>,
}

impl Mapping {
    /// # Safety
    ///
    /// The device has finished with the buffer.
    unsafe fn end(&self) {
        // The buffer's owner frees it as soon as it gets the lock.
        let mut guard = self.device.lock();
        let Some(device) = guard.take() else { return };
        // SAFETY: These are the arguments that it was mapped with.
        unsafe { bindings::sdp_dma_unmap(device.raw(), self.address, self.len, DMA_BIDIRECTIONAL) };
        drop(guard);
    }
}

/// Memory for one message of a connection.
pub(crate) struct MessageBuffer {
    bytes: KBox<[u8]>,
    mapping: Option<Arc<Mapping>>,
}

impl MessageBuffer {
    pub(crate) fn zeroed(len: usize) -> Result<Self> {
        let (start, len, _) = zeroed_buffer(len, GFP_MAYFAIL)?.into_raw_parts();
        // SAFETY: The bytes are initialised, and from the box's allocator, which frees by address.
        let bytes = unsafe { KBox::from_raw(core::ptr::slice_from_raw_parts_mut(start, len)) };
        Ok(Self { bytes, mapping: None })
    }

    /// Whether it has a mapping that lasts.
    pub(crate) fn is_mapped(&self) -> bool {
        self.mapping.is_some()
    }
}

impl Deref for MessageBuffer {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl DerefMut for MessageBuffer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

// SAFETY: The box is from `kmalloc`, and is never replaced.
unsafe impl Kmalloced for MessageBuffer {}

impl Drop for MessageBuffer {
    fn drop(&mut self) {
        if let Some(mapping) = &self.mapping {
            // SAFETY: While a device may use it, it is in a `Mapped`, which never drops it.
            unsafe { mapping.end() };
        }
    }
}

/// The lasting mappings of one queue pair, which drops this only after it has been destroyed.
pub(super) struct Mappings {
    serial: u64,
    first_uses_left: u8,
    /// Some may have ended.
    all: KVec<Arc<Mapping>>,
}

impl Mappings {
    pub(super) fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let serial = NEXT.fetch_add(1, Ordering::Relaxed);
        Self { serial, first_uses_left: FIRST_USES, all: KVec::new() }
    }

    /// Gives a buffer a mapping that lasts, if that is due and can be done. The device is the queue
    /// pair's.
    pub(super) fn prepare(&mut self, device: &Device, buffer: &mut MessageBuffer) {
        if buffer.mapping.is_none() && !device.needs_sync() {
            match self.first_uses_left.checked_sub(1) {
                Some(left) => self.first_uses_left = left,
                None => buffer.mapping = self.map(device, &mut buffer.bytes).ok(),
            }
        }
    }

    /// As [`Mapped::new`]. The device is the queue pair's.
    #[inline(always)]
    pub(super) fn lend(
        &self,
        device: &Device,
        buffer: MessageBuffer,
        len: usize,
        direction: dma_data_direction,
    ) -> Result<Mapped<MessageBuffer>, MessageBuffer> {
        match buffer.mapping.as_deref() {
            Some(&Mapping { owner, address, len: whole, .. })
                if owner == self.serial && len <= whole =>
            {
                // SAFETY: The mapping needs no sync, and lasts as long as the buffer and `self`.
                Ok(unsafe { Mapped::lasting(buffer, address, len) })
            }
            _ => Mapped::new(device, buffer, len, direction),
        }
    }

    fn map(&mut self, device: &Device, bytes: &mut [u8]) -> Result<Arc<Mapping>> {
        if self.all.len() == self.all.capacity() {
            self.prune();
            self.all.reserve(self.all.len().max(8), GFP_MAYFAIL)?;
        }
        let (raw, len, mut address) = (device.raw(), bytes.len(), 0);
        let start = bytes.as_mut_ptr().cast();
        // SAFETY: The bytes are a message buffer's, which ends the mapping before it frees them.
        if unsafe { bindings::sdp_dma_map(raw, start, len, DMA_BIDIRECTIONAL, &mut address) } != 0 {
            return Err(ENOMEM);
        }
        let owner = self.serial;
        let mapping = pin_init!(Mapping {
            owner,
            address,
            len,
            device <- new_spinlock!(Some(device.clone())),
        });
        // This mapping may have been the device's first to bounce.
        let made =
            if device.needs_sync() { Err(EAGAIN) } else { Arc::pin_init(mapping, GFP_MAYFAIL) };
        made.and_then(|it| self.all.push_within_capacity(it.clone()).map(|()| it).or(Err(ENOMEM)))
            // SAFETY: It was mapped above, and the device has not been given it.
            .inspect_err(|_| unsafe {
                bindings::sdp_dma_unmap(raw, address, len, DMA_BIDIRECTIONAL)
            })
    }

    /// Forgets those whose buffers have been freed.
    pub(super) fn prune(&mut self) {
        self.all.retain(|mapping| mapping.device.lock().is_some());
    }
}

impl Drop for Mappings {
    fn drop(&mut self) {
        for mapping in &self.all {
            // SAFETY: Only the queue pair was given the address, and it has been destroyed.
            unsafe { mapping.end() };
        }
    }
}
