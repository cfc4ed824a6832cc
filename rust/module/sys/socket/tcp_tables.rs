// SPDX-License-Identifier: GPL-2.0

//! Walking TCP's own tables of sockets. No lock is held between two buckets, and a socket that
//! stays in its table meanwhile comes once.

use super::super::bindings;
use super::super::net::Net;
use super::Tcp;
use crate::sys::prelude::*;
use kernel::sync::aref::ARef;

/// One of the tables. Either may have the sockets of other namespaces too.
#[derive(Clone, Copy)]
pub(crate) struct Table<'a> {
    net: &'a Net,
    listeners: bool,
}

impl<'a> Table<'a> {
    pub(crate) fn connections(net: &'a Net) -> Self {
        Self { net, listeners: false }
    }

    /// It has those of every namespace.
    pub(crate) fn listeners(net: &'a Net) -> Self {
        Self { net, listeners: true }
    }

    /// The first bucket from this one on that is not empty.
    pub(crate) fn used_bucket(self, from: u32) -> Option<u32> {
        // SAFETY: The namespace is alive, and the helper checks the bucket's number.
        unsafe { bindings::sdp_net_used_bucket(self.net.raw(), self.listeners, from) }
            .try_into()
            .ok()
    }

    /// The buckets that are not empty.
    pub(crate) fn used_buckets(self) -> impl Iterator<Item = u32> + 'a {
        let next = move |&bucket: &u32| self.used_bucket(bucket.checked_add(1)?);
        core::iter::successors(self.used_bucket(0), next)
    }

    /// The sockets that a bucket has at one instant.
    pub(crate) fn bucket(self, bucket: u32) -> Result<KVVec<ARef<Tcp>>> {
        const { assert!(size_of::<ARef<Tcp>>() == size_of::<*mut bindings::sock>()) };
        let (net, mut wanted) = (self.net.raw(), 4);
        loop {
            let mut found = KVVec::<ARef<Tcp>>::with_capacity(wanted, GFP_KERNEL)?;
            let (place, room) = (found.as_mut_ptr().cast(), found.capacity());
            // SAFETY: As in `used_bucket`. An `ARef` is one pointer, and there is room for so many.
            let count =
                unsafe { bindings::sdp_net_hold_bucket(net, self.listeners, bucket, place, room) };
            if count <= room {
                // SAFETY: So many are stored. Each is counted, and a full TCP socket that holds its namespace.
                unsafe { found.inc_len(count) };
                return Ok(found);
            }
            wanted = count.saturating_mul(2);
        }
    }
}
