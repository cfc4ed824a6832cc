// SPDX-License-Identifier: GPL-2.0

//! A queue pair's operations on kernel buffers, which wait if those cannot be mapped for now.

use super::super::bindings::{ib_sge, DMA_FROM_DEVICE, DMA_TO_DEVICE};
use super::queue_pair::{read, send, Operation, SIGNALLED};
use super::registrations::write;
use super::{MessageBuffer, QueuePair, RemoteRange};
use crate::sys::prelude::*;
use core::ptr;

/// What is done with a buffer.
#[derive(Clone, Copy)]
pub(crate) enum Transfer {
    /// Its first bytes are sent.
    Send { len: usize, tag: usize },
    /// It fills the range, from an offset on. That completes as a Send does, with its length as tag.
    Write(usize, RemoteRange),
    /// All of the range is read into it. An iWARP device cannot.
    Read(RemoteRange),
}

impl QueuePair {
    /// May map a buffer that is about to be posted for its later uses too, which allocates.
    pub(crate) fn prepare(&mut self, buffer: &mut MessageBuffer) {
        self.mappings.prepare(&self.queues.device, buffer);
    }

    /// Returns whether the operation is posted. If its buffer cannot be mapped, it waits for
    /// [`Self::retry`], and there is no room for another. After an error the queue pair is broken,
    /// and keeps the buffer for [`Self::salvage`].
    #[inline(always)]
    pub(crate) fn transfer(
        &mut self,
        mut buffer: MessageBuffer,
        transfer: Transfer,
    ) -> Result<bool> {
        let (len, direction) = match transfer {
            Transfer::Send { len, .. } => (len, DMA_TO_DEVICE),
            Transfer::Write(from, to) => (from.saturating_add(to.len as usize), DMA_TO_DEVICE),
            Transfer::Read(from) => (from.len as usize, DMA_FROM_DEVICE),
        };
        if self.check(1).is_err() || !(1..=buffer.len()).contains(&len) {
            self.broken = true;
            self.unposted.get_or_insert((buffer, transfer));
            return Err(ENOSPC);
        }
        let end = buffer.get_mut(..len).and_then(<[u8]>::last_chunk_mut);
        if let (Transfer::Read(_), Some(end)) = (transfer, end) {
            *end = self.unfilled;
        }
        let memory = match self.mappings.lend(&self.queues.device, buffer, len, direction) {
            Ok(memory) => memory,
            Err(buffer) => {
                self.unposted = Some((buffer, transfer));
                return Ok(false);
            }
        };
        let mut entry = memory.entry(self.queues.local_key);
        let (plain, rdma);
        let (request, operation) = match transfer {
            Transfer::Send { tag, .. } => {
                plain = send(SIGNALLED, &mut entry, 0, None);
                (ptr::from_ref(&plain), Operation::Send { memory, tag })
            }
            Transfer::Write(from, to) => {
                entry =
                    ib_sge { addr: entry.addr.wrapping_add(from as u64), length: to.len, ..entry };
                rdma = write(&mut entry, to);
                (ptr::from_ref(&rdma).cast(), Operation::Send { memory, tag: to.len as usize })
            }
            Transfer::Read(from) => {
                rdma = read(SIGNALLED, &mut entry, from);
                (ptr::from_ref(&rdma).cast(), Operation::ReadToBuffer(memory))
            }
        };
        // SAFETY: There is room, and the operation holds the buffer.
        unsafe { self.post(request, 1, Some(operation)) }.map(|()| true)
    }

    /// Tries again an operation that waits. Returns whether none does any longer.
    pub(crate) fn retry(&mut self) -> Result<bool> {
        let waiting = self.unposted.take_if(|_| !self.broken);
        waiting.map_or(Ok(true), |(buffer, transfer)| self.transfer(buffer, transfer))
    }
}
