// SPDX-License-Identifier: GPL-2.0

//! A queue pair for unreliable datagrams, and all the memory that its device may touch.

use super::super::bindings;
use super::address_handle::{OwnedHandle, ProtectionDomain};
use super::completions::{CompletionHandler, CompletionQueue};
use super::dma::Mapped;
use super::owned::Owned;
use super::queues::create_pair;
use super::{quiesce, slots, zeroed_buffer, AddressHandle, Buffer, Port};
use crate::sys::prelude::*;
use core::ptr;
use kernel::error::to_result;
use kernel::sync::Arc;

/// The largest MTU of any fabric. Every receive has room for it, since on a card one that is too
/// short can put the queue pair in error.
pub(crate) const MAX_PACKET: usize = 4096;
/// The depth of each queue, unless the device has less.
pub(crate) const MAX_RECEIVES: usize = 255;
const MAX_SENDS: usize = 63;
/// A device whose queues are shorter than this is not used.
const MIN_DEPTH: usize = 16;
/// The room for a packet's own header. It is apart, so that a buffer is no more than a page.
const HEADER_ROOM: usize = size_of::<bindings::rdma_network_hdr>();
/// Marks the identifier of a send. The rest of any identifier is the index of its slot.
const SEND: u64 = 1 << 32;

/// What a packet came over, and so what its header holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum NetworkType {
    /// No IP address, and perhaps nothing.
    InfiniBand,
    RoceV4,
    RoceV6,
}

/// A packet, in its receive buffer.
pub(crate) struct UdPacket<'a> {
    pub(crate) network_type: NetworkType,
    pub(crate) header: &'a [u8],
    pub(crate) bytes: &'a [u8],
}

/// What [`UdQueuePair::poll`] found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Polled {
    Nothing,
    Sent,
    Received,
}

/// A send that has not completed.
struct Sending {
    /// `None` if it is inline.
    memory: Option<Mapped>,
    len: usize,
    _path: Arc<OwnedHandle>,
}

/// # Invariants
///
/// Whatever a posted request names is in the slot of `receives` or `sends` that its identifier
/// gives, and leaves only on that request's successful completion or after the queue pair is
/// destroyed. The completion queue has room for a completion from every slot.
pub(crate) struct UdQueuePair {
    /// `None` only while it is dropped.
    pair: Option<Owned<bindings::ib_qp>>,
    completions: CompletionQueue,
    receives: KVec<Option<[Mapped; 2]>>,
    sends: KVec<Option<Sending>>,
    posted: usize,
    next_send: usize,
    /// The sends that have not completed, and their bytes.
    unsent: (usize, usize),
    is_broken: bool,
    number: u32,
    local_key: u32,
    max_inline: usize,
    domain: Arc<ProtectionDomain>,
}

// SAFETY: Verbs objects belong to no thread, and every method that uses them takes `&mut self`.
unsafe impl Send for UdQueuePair {}

impl UdQueuePair {
    /// One that is ready to send, and to be given receives.
    pub(crate) fn new<N: CompletionHandler>(
        port: Port,
        handler: Arc<N>,
        max_inline: u32,
    ) -> Result<Self> {
        let domain = ProtectionDomain::new(port)?;
        let device = &domain.port.device;
        let limits = device.attributes();
        let most = (limits.max_qp_wr as usize).min(limits.max_cqe as usize / 2);
        let (receives, sends) = (slots(MAX_RECEIVES.min(most))?, slots(MAX_SENDS.min(most))?);
        if limits.max_recv_sge < 2 || most < MIN_DEPTH {
            return Err(ENODEV);
        }

        let room = receives.len().saturating_add(sends.len());
        let completions = CompletionQueue::new(device, room, handler)?;
        let attributes = bindings::ib_qp_init_attr {
            cap: bindings::ib_qp_cap {
                max_send_wr: sends.len() as u32,
                max_recv_wr: receives.len() as u32,
                max_send_sge: 1,
                max_recv_sge: 2,
                max_inline_data: max_inline,
                max_rdma_ctxs: 0,
            },
            sq_sig_type: bindings::IB_SIGNAL_ALL_WR,
            qp_type: bindings::IB_QPT_UD,
            ..Default::default()
        };
        // SAFETY: Both were made on this device, and are dropped after the queue pair.
        let made = unsafe { create_pair(device, &domain.raw, &completions, attributes) };
        let (pair, max_inline) = made?;

        let placed = bindings::IB_QP_PKEY_INDEX | bindings::IB_QP_PORT | bindings::IB_QP_QKEY;
        for (qp_state, mask) in [
            (bindings::IB_QPS_INIT, placed),
            (bindings::IB_QPS_RTR, 0),
            (bindings::IB_QPS_RTS, bindings::IB_QP_SQ_PSN),
        ] {
            let mut attributes = bindings::ib_qp_attr {
                qp_state,
                pkey_index: domain.port.pkey_index,
                port_num: domain.port.number,
                qkey: bindings::RDMA_UDP_QKEY,
                ..Default::default()
            };
            let mask = (mask | bindings::IB_QP_STATE) as c_int;
            // SAFETY: The queue pair is valid, and these attributes hold no pointer.
            to_result(unsafe { bindings::ib_modify_qp(pair.raw(), &mut attributes, mask) })?;
        }
        Ok(Self {
            // SAFETY: The queue pair is valid.
            number: unsafe { bindings::sdp_ib_qp_number(pair.raw()) },
            // SAFETY: The domain is valid.
            local_key: unsafe { bindings::sdp_ib_pd_local_key(domain.raw.raw()) },
            pair: Some(pair),
            completions,
            receives,
            sends,
            posted: 0,
            next_send: 0,
            unsent: (0, 0),
            is_broken: false,
            max_inline,
            domain,
        })
    }

    pub(in crate::sys) fn domain(&self) -> &Arc<ProtectionDomain> {
        &self.domain
    }

    pub(crate) fn port(&self) -> &Port {
        &self.domain.port
    }

    pub(crate) fn number(&self) -> u32 {
        self.number
    }

    /// Whether a request has failed, after which it is of no use.
    pub(crate) fn is_broken(&self) -> bool {
        self.is_broken
    }

    /// The sends whose completions have not been polled, and their bytes.
    pub(crate) fn unsent(&self) -> (usize, usize) {
        self.unsent
    }

    /// How many more sends can be posted.
    pub(crate) fn room(&self) -> usize {
        self.sends.len().saturating_sub(self.unsent.0)
    }

    fn pair(&self) -> Result<*mut bindings::ib_qp> {
        self.pair.as_ref().filter(|_| !self.is_broken).map(Owned::raw).ok_or(ENOBUFS)
    }

    /// Posts receives until there are so many, or the queue is full.
    pub(crate) fn refill(&mut self, count: usize) -> Result {
        for index in 0..self.receives.len() {
            if self.posted < count && matches!(self.receives.get(index), Some(None)) {
                let buffer = |len| zeroed_buffer(len, GFP_MAYFAIL);
                self.receive(index, [buffer(HEADER_ROOM)?, buffer(MAX_PACKET)?])?;
            }
        }
        Ok(())
    }

    fn receive(&mut self, index: usize, [header, body]: [Buffer; 2]) -> Result {
        let (pair, device) = (self.pair()?, &self.domain.port.device);
        let slot = self.receives.get_mut(index).filter(|slot| slot.is_none()).ok_or(ENOSPC)?;
        let header =
            Mapped::new(device, header, HEADER_ROOM, bindings::DMA_FROM_DEVICE).or(Err(ENOMEM))?;
        let body = match Mapped::new(device, body, MAX_PACKET, bindings::DMA_FROM_DEVICE) {
            Ok(body) => body,
            Err(_) => {
                // SAFETY: It was mapped above, and the device has not been given it.
                unsafe { header.unmap(device) };
                return Err(ENOMEM);
            }
        };
        let mut entries = [header.entry(self.local_key), body.entry(self.local_key)];
        *slot = Some([header, body]);
        self.posted = self.posted.saturating_add(1);
        let mut request = bindings::ib_recv_wr {
            sg_list: entries.as_mut_ptr(),
            num_sge: 2,
            ..Default::default()
        };
        request.__bindgen_anon_1.wr_id = index as u64;
        // SAFETY: The queue pair is valid, and the entries describe mapped buffers in their slot.
        to_result(unsafe { bindings::sdp_post_recv(pair, &request) })
            .inspect_err(|_| self.is_broken = true)
    }

    /// Sends all of a buffer to a queue pair at the end of a path, and wakes its owner. Hands the
    /// buffer back if it cannot be mapped.
    pub(crate) fn send(
        &mut self,
        path: &AddressHandle,
        queue_pair: u32,
        buffer: Buffer,
    ) -> Result<Option<Buffer>> {
        let (pair, len, index) = (self.pair()?, buffer.len(), self.next_send);
        if len > path.mtu() || !Arc::ptr_eq(&path.handle.domain, &self.domain) {
            return Err(EMSGSIZE);
        }
        let slot = self.sends.get_mut(index).filter(|slot| slot.is_none()).ok_or(ENOBUFS)?;
        // An inline entry holds a CPU address, which the driver reads while it posts.
        let (mut entry, memory, inline) = if len <= self.max_inline {
            let addr = buffer.as_ptr().expose_provenance() as u64;
            let entry = bindings::ib_sge { addr, length: len as u32, lkey: self.local_key };
            (entry, None, bindings::IB_SEND_INLINE)
        } else {
            match Mapped::new(&self.domain.port.device, buffer, len, bindings::DMA_TO_DEVICE) {
                Ok(memory) => (memory.entry(self.local_key), Some(memory), 0),
                Err(buffer) => return Ok(Some(buffer)),
            }
        };
        *slot = Some(Sending { memory, len, _path: path.handle.clone() });
        self.next_send = index.checked_add(1).filter(|&next| next < self.sends.len()).unwrap_or(0);
        self.unsent = (self.unsent.0.saturating_add(1), self.unsent.1.saturating_add(len));
        let mut request = bindings::ib_ud_wr {
            wr: bindings::ib_send_wr {
                sg_list: &mut entry,
                num_sge: 1,
                opcode: bindings::IB_WR_SEND,
                send_flags: inline | bindings::IB_SEND_SOLICITED | bindings::IB_SEND_SIGNALED,
                ..Default::default()
            },
            ah: path.handle.raw.raw(),
            remote_qpn: queue_pair,
            remote_qkey: bindings::RDMA_UDP_QKEY,
            ..Default::default()
        };
        request.wr.__bindgen_anon_1.wr_id = SEND | index as u64;
        // SAFETY: The queue pair is valid, and the request is one for its type. The slot holds the
        // handle and any mapped buffer, and an inline buffer is dropped only after the call.
        to_result(unsafe { bindings::sdp_post_send(pair, ptr::from_ref(&request).cast()) })
            .inspect_err(|_| self.is_broken = true)?;
        Ok(None)
    }

    /// Takes the next completion. A packet is shown to `take`, and its buffer is posted again.
    pub(crate) fn poll(&mut self, take: impl FnOnce(UdPacket<'_>)) -> Polled {
        let Some(&completion) = self.completions.poll(true).filter(|_| !self.is_broken) else {
            return Polled::Nothing;
        };
        // SAFETY: Every request was given the integer, and any bits are a valid one.
        let id = unsafe { completion.__bindgen_anon_1.wr_id };
        let polled = match (completion.status, id & SEND) {
            (bindings::IB_WC_SUCCESS, SEND) => self.sent((id & !SEND) as usize),
            (bindings::IB_WC_SUCCESS, _) => self.received(id as usize, &completion, take),
            _ => None,
        };
        self.is_broken |= polled.is_none();
        polled.unwrap_or(Polled::Nothing)
    }

    fn sent(&mut self, index: usize) -> Option<Polled> {
        let Sending { memory, len, .. } = self.sends.get_mut(index)?.take()?;
        // SAFETY: Its request has completed.
        drop(memory.map(|memory| unsafe { memory.unmap(&self.domain.port.device) }));
        self.unsent = (self.unsent.0.saturating_sub(1), self.unsent.1.saturating_sub(len));
        Some(Polled::Sent)
    }

    fn received(
        &mut self,
        index: usize,
        completion: &bindings::ib_wc,
        take: impl FnOnce(UdPacket<'_>),
    ) -> Option<Polled> {
        let port = &self.domain.port;
        let memory = self.receives.get_mut(index)?.take()?;
        // SAFETY: Their request has completed.
        let [header, body] = memory.map(|memory| unsafe { memory.unmap(&port.device) });
        self.posted = self.posted.saturating_sub(1);
        let has = |flag: u32| completion.wc_flags as u32 & flag != 0;
        let is_v4 = || match has(bindings::IB_WC_WITH_NETWORK_HDR_TYPE) {
            true => u32::from(completion.network_hdr_type) == bindings::RDMA_NETWORK_IPV4,
            // SAFETY: The buffer is from `kmalloc`, and has the size of that union.
            false => unsafe { bindings::ib_get_rdma_header_version(header.as_ptr().cast()) == 4 },
        };
        let network_type = match port.is_infiniband {
            true => NetworkType::InfiniBand,
            false if is_v4() => NetworkType::RoceV4,
            false => NetworkType::RoceV6,
        };
        let len = (completion.byte_len as usize).saturating_sub(HEADER_ROOM);
        let has_header = has(bindings::IB_WC_GRH) || port.device.quirks().omits_grh_flag;
        take(UdPacket {
            network_type,
            header: if has_header { &header } else { &[] },
            bytes: body.get(..len).unwrap_or_default(),
        });
        // If it cannot be mapped, the queue is one short until it is next refilled.
        let _ = self.receive(index, [header, body]);
        Some(Polled::Received)
    }

    /// Asks for one notification. Returns whether completions may have been missed.
    pub(crate) fn arm(&mut self, solicited_only: bool) -> bool {
        !self.is_broken && self.completions.arm(solicited_only)
    }
}

impl Drop for UdQueuePair {
    /// The order is the point: stop the device, and only then give memory and handles up.
    fn drop(&mut self) {
        if let Some(pair) = self.pair.take() {
            quiesce::destroy(&self.domain.port.device, pair);
        }
        let sends = self.sends.drain_all().flatten().filter_map(|send| send.memory);
        for memory in Iterator::chain(self.receives.drain_all().flatten().flatten(), sends) {
            // SAFETY: The queue pair is destroyed.
            unsafe { memory.unmap(&self.domain.port.device) };
        }
    }
}
