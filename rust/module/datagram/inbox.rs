// SPDX-License-Identifier: GPL-2.0

//! The datagrams that a program has yet to read, whichever way they came.

use crate::protocol::datagram::Origin;
use crate::sys::prelude::*;
use crate::sys::socket::ReceiveMetadata;
use core::net::SocketAddr;

/// What a datagram costs besides its bytes. UDP charges more, so a buffer holds no fewer than its.
pub(super) const OVERHEAD: usize = 512;
/// A queue that has emptied keeps storage for no more than this.
const KEPT_CAPACITY: usize = 64;

/// First in, first out.
pub(super) struct Queue<T> {
    /// The older ones, in reverse.
    front: KVVec<T>,
    back: KVVec<T>,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { front: KVVec::new(), back: KVVec::new() }
    }
}

impl<T> Queue<T> {
    pub(super) fn len(&self) -> usize {
        self.front.len().saturating_add(self.back.len())
    }

    pub(super) fn push(&mut self, value: T) -> Result {
        Ok(self.back.push(value, GFP_MAYFAIL)?)
    }

    pub(super) fn pop(&mut self) -> Option<T> {
        if self.front.is_empty() {
            core::mem::swap(&mut self.front, &mut self.back);
            self.front.reverse();
        }
        let oldest = self.front.pop();
        if self.front.is_empty() && self.front.capacity() > KEPT_CAPACITY {
            self.front = KVVec::new();
        }
        oldest
    }

    fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        Iterator::chain(self.front.iter_mut().rev(), self.back.iter_mut())
    }
}

/// All but the bytes of a datagram.
#[derive(Clone, Copy)]
pub(super) struct Label {
    pub(super) origin: Origin,
    /// With a scope if it is link-local.
    pub(super) from: SocketAddr,
    pub(super) port: u16,
    pub(super) metadata: ReceiveMetadata,
}

pub(super) struct Parcel {
    pub(super) label: Label,
    pub(super) bytes: KVVec<u8>,
    was_peeked: bool,
}

#[derive(Default)]
pub(super) struct Inbox {
    parcels: Queue<Parcel>,
    bytes: usize,
}

impl Inbox {
    pub(super) fn is_empty(&self) -> bool {
        self.parcels.len() == 0
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Queues the `len` bytes that `read` supplies, if `SO_RCVBUF` has the room. As in UDP, an
    /// empty one has room for any datagram.
    pub(super) fn push(
        &mut self,
        label: Label,
        len: usize,
        limit: usize,
        read: impl FnOnce(&mut KVVec<u8>) -> Result,
    ) -> Result {
        let total = self.bytes.saturating_add(len);
        let overhead = self.parcels.len().saturating_add(1).saturating_mul(OVERHEAD);
        if total.saturating_add(overhead) > limit && !self.is_empty() {
            return Err(ENOBUFS);
        }
        let mut bytes = KVVec::with_capacity(len, GFP_MAYFAIL)?;
        read(&mut bytes)?;
        self.parcels.push(Parcel { label, bytes, was_peeked: false })?;
        self.bytes = total;
        Ok(())
    }

    pub(super) fn pop(&mut self) -> Option<Parcel> {
        let parcel = self.parcels.pop()?;
        self.bytes = self.bytes.saturating_sub(parcel.bytes.len());
        Some(parcel)
    }

    /// The length of the next datagram.
    pub(super) fn next_len(&mut self) -> Option<usize> {
        self.parcels.iter_mut().next().map(|parcel| parcel.bytes.len())
    }

    /// A copy of the datagram that `SO_PEEK_OFF` points into, and the offset within that.
    pub(super) fn peek(&mut self, offset: Option<usize>) -> Option<Result<(Parcel, usize)>> {
        let mut left = offset.unwrap_or(0);
        let parcel = self.parcels.iter_mut().find(|parcel| {
            let passed = offset.is_some() && (left > 0 || parcel.was_peeked);
            left.checked_sub(parcel.bytes.len())
                .filter(|_| passed)
                .map(|rest| left = rest)
                .is_none()
        })?;
        parcel.was_peeked = true;
        let mut bytes = KVVec::new();
        let copied = bytes.extend_from_slice(&parcel.bytes, GFP_MAYFAIL).map_err(Error::from);
        Some(copied.map(|()| (Parcel { bytes, ..*parcel }, left)))
    }
}
