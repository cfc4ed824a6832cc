// SPDX-License-Identifier: GPL-2.0

//! Kernel memory that a device may be given.

use super::super::bindings;
use super::Device;
use crate::sys::prelude::*;
use core::mem::ManuallyDrop;
use core::ops::DerefMut;
use kernel::alloc::{flags::__GFP_ZERO, Flags};

/// Memory from `kmalloc`, which can be mapped for DMA where the stack and `vmalloc` cannot.
pub(crate) type Buffer = KVec<u8>;

/// # Safety
///
/// Its bytes are from `kmalloc`, and stay where they are when it moves.
pub(super) unsafe trait Kmalloced: DerefMut<Target = [u8]> {}

// SAFETY: That is its allocator.
unsafe impl Kmalloced for Buffer {}

/// What `KVec::zeroed` does from Linux 7.3 on.
pub(crate) fn zeroed_buffer(len: usize, flags: Flags) -> Result<Buffer> {
    let mut buffer = Buffer::with_capacity(len, flags | __GFP_ZERO)?;
    // SAFETY: It has room for that many bytes, which the allocator has cleared.
    unsafe { buffer.inc_len(len) };
    Ok(buffer)
}

/// The first bytes of a buffer, mapped for a device. The CPU cannot reach them meanwhile.
///
/// Its holder calls [`Mapped::unmap`] once the device has finished. Merely dropping it leaks the
/// buffer and its mapping.
pub(super) struct Mapped<B = Buffer> {
    buffer: ManuallyDrop<B>,
    address: u64,
    len: usize,
    /// `DMA_NONE` if the mapping is not this use's to end.
    direction: bindings::dma_data_direction,
}

impl<B: Kmalloced> Mapped<B> {
    /// # Safety
    ///
    /// So many of its bytes are mapped both ways at the address, and need no sync. They stay so
    /// while the device may use them.
    #[inline(always)]
    pub(super) unsafe fn lasting(buffer: B, address: u64, len: usize) -> Self {
        Self { buffer: ManuallyDrop::new(buffer), address, len, direction: bindings::DMA_NONE }
    }

    /// Hands the buffer back if it fails.
    pub(super) fn new(
        device: &Device,
        mut buffer: B,
        len: usize,
        direction: bindings::dma_data_direction,
    ) -> Result<Self, B> {
        let Some(bytes) = buffer.get_mut(..len).filter(|bytes| !bytes.is_empty()) else {
            return Err(buffer);
        };
        let mut address = 0;
        // SAFETY: The bytes are from `kmalloc`, and `Self` keeps them until they are unmapped.
        let status = unsafe {
            bindings::sdp_dma_map(
                device.raw(),
                bytes.as_mut_ptr().cast(),
                len,
                direction,
                &mut address,
            )
        };
        if status != 0 {
            return Err(buffer);
        }
        Ok(Self { buffer: ManuallyDrop::new(buffer), address, len, direction })
    }

    pub(super) fn entry(&self, lkey: u32) -> bindings::ib_sge {
        bindings::ib_sge { addr: self.address, length: self.len as u32, lkey }
    }

    /// Copies bytes to an offset, and returns the entry for them.
    ///
    /// # Safety
    ///
    /// It was mapped for this device to read, which has finished with that part of it.
    pub(super) unsafe fn rewrite(
        &mut self,
        device: &Device,
        offset: usize,
        bytes: &[u8],
        lkey: u32,
    ) -> Option<bindings::ib_sge> {
        let place = self.buffer.get_mut(..self.len)?.get_mut(offset..)?.get_mut(..bytes.len())?;
        place.copy_from_slice(bytes);
        let addr = self.address.wrapping_add(offset as u64);
        // SAFETY: The range is within a mapping for this device and direction.
        unsafe {
            bindings::sdp_dma_sync_for_device(device.raw(), addr, bytes.len(), self.direction)
        };
        Some(bindings::ib_sge { addr, length: bytes.len() as u32, lkey })
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// # Safety
    ///
    /// It was mapped for this device, which has finished with it.
    pub(super) unsafe fn unmap(self, device: &Device) -> B {
        if self.direction != bindings::DMA_NONE {
            // SAFETY: These are the arguments that it was mapped with.
            unsafe {
                bindings::sdp_dma_unmap(device.raw(), self.address, self.len, self.direction)
            };
        }
        ManuallyDrop::into_inner(self.buffer)
    }
}
