// SPDX-License-Identifier: GPL-2.0

//! RDMA devices and their verbs.
//!
//! Soft devices forgive a missing DMA mapping, a wrong inline address and an ignored limit; cards
//! do not. So nothing here takes an address: operations take memory, and keep it until they end.

mod address_handle;
mod completions;
mod datagram_pair;
mod device;
mod dma;
mod exposing;
mod owned;
mod queue_pair;
mod queues;
mod quiesce;
mod quirks;
mod window;

pub(crate) use address_handle::{Path, Port};
pub(crate) use completions::Notify;
pub(crate) use datagram_pair::{Arrival, DatagramPair, Fabric, Polled, MAX_PACKET, MAX_RECEIVES};
pub(crate) use device::{Client, Device, Registration};
pub(crate) use dma::{zeroed_buffer, Buffer};
pub(crate) use exposing::Rights;
pub(crate) use queue_pair::{Done, QueuePair, RemoteRange, SHORT_MESSAGE};
pub(crate) use queues::RECEIVE_DEPTH;

use crate::sys::prelude::*;

/// So many empty places, charged to the memory cgroup.
pub(crate) fn slots<T>(count: usize) -> Result<KVec<Option<T>>> {
    let mut slots = KVec::with_capacity(count, GFP_MAYFAIL)?;
    while slots.len() < count && slots.push_within_capacity(None).is_ok() {}
    Ok(slots)
}
