// SPDX-License-Identifier: GPL-2.0

//! Limits on the whole host, of which no user can have all.
//!
//! A user gets one more of a thing only while it has fewer than are free. So one user can have
//! half, the next half of the rest, and so on. Root can have all that is free.

use super::Owner;
use crate::base::params;
use crate::sys::prelude::*;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Every packet of a namespace passes each of its taps.
const MAX_TAPS: u32 = 32;

#[derive(Clone, Copy)]
pub(crate) enum Resource {
    QueuePair,
    UdQueuePair,
    /// One that waits for a packet that is queued.
    Tap,
}

static TOTALS: [AtomicU32; Resource::COUNT] = [const { AtomicU32::new(0) }; Resource::COUNT];

impl Resource {
    pub(super) const COUNT: usize = 3;

    fn limit(self) -> u32 {
        match self {
            Self::QueuePair => params::MAX_CONNECTIONS.get(),
            Self::UdQueuePair => params::MAX_DATAGRAM_PAIRS.get(),
            Self::Tap => MAX_TAPS,
        }
    }

    fn pick(self, counts: &[AtomicU32; Self::COUNT]) -> &AtomicU32 {
        let [queue_pairs, datagram_pairs, taps] = counts;
        match self {
            Self::QueuePair => queue_pairs,
            Self::UdQueuePair => datagram_pairs,
            Self::Tap => taps,
        }
    }
}

/// One of a [`Resource`].
pub(crate) struct Share {
    owner: Owner,
    resource: Resource,
}

impl Owner {
    /// Fails with `ENOBUFS` if the user has its share.
    pub(crate) fn claim(&self, resource: Resource) -> Result<Share> {
        let free = resource.limit().saturating_sub(resource.pick(&TOTALS).fetch_add(1, Relaxed));
        let own = resource.pick(&self.0.user.held).fetch_add(1, Relaxed);
        let share = Share { owner: self.clone(), resource };
        (free > if self.uid() == 0 { 0 } else { own }).then_some(share).ok_or(ENOBUFS)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.resource.pick(&self.owner.0.user.held).fetch_sub(1, Relaxed);
        self.resource.pick(&TOTALS).fetch_sub(1, Relaxed);
    }
}
