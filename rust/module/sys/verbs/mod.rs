// SPDX-License-Identifier: GPL-2.0

//! RDMA devices and their verbs.
//!
//! Soft devices forgive a missing DMA mapping, a wrong inline address and an ignored limit; cards
//! do not. So nothing here takes an address: operations take memory, and keep it until they end.

mod address_handle;
mod buffers;
mod busy_poll;
mod completions;
mod device;
mod dma;
mod held;
mod lasting;
mod memory_region;
mod owned;
mod page_list;
mod queue_pair;
mod queues;
mod quiesce;
mod quirks;
mod registrations;
mod ud_queue_pair;

pub(crate) use address_handle::{AddressHandle, Port};
pub(crate) use buffers::Transfer;
pub(crate) use busy_poll::Pollers;
pub(crate) use completions::CompletionHandler;
pub(crate) use device::{Client, ClientRegistration, Device, DeviceEvent, DeviceName};
pub(crate) use dma::{zeroed_buffer, Buffer};
pub(crate) use lasting::MessageBuffer;
pub(crate) use queue_pair::{
    QueuePair, RemoteRange, WorkCompletion, MAX_UNSIGNALLED, SHORT_MESSAGE,
};
pub(crate) use queues::RECEIVE_DEPTH;
pub(crate) use registrations::RemoteAccess;
pub(crate) use ud_queue_pair::{
    NetworkType, Polled, UdPacket, UdQueuePair, MAX_PACKET, MAX_RECEIVES,
};

use crate::sys::prelude::*;

/// So many empty places, charged to the memory cgroup.
pub(crate) fn slots<T>(count: usize) -> Result<KVec<Option<T>>> {
    let mut slots = KVec::with_capacity(count, GFP_MAYFAIL)?;
    while slots.len() < count && slots.push_within_capacity(None).is_ok() {}
    Ok(slots)
}
