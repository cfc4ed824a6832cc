// SPDX-License-Identifier: GPL-2.0

//! The operations of one connection, each holding its memory until it completes.

use super::super::bindings::{self, ib_rdma_wr, ib_send_wr, ib_sge};
use super::super::net::Deferral;
use super::super::pages::Pages;
use super::super::task::random;
use super::buffers::Transfer;
use super::completions::CompletionHandler;
use super::dma::Mapped;
use super::held::Request;
use super::lasting::Mappings;
use super::memory_region::{Invalidation, MemoryRegion, RegisterRequest};
use super::page_list::LeasedLists;
use super::queues::{Queues, RECEIVE_DEPTH, SEND_DEPTH};
use super::registrations::Slot;
use super::{slots, zeroed_buffer, Device, MessageBuffer};
use crate::protocol::invariant::invariant;
use crate::protocol::Salvage;
use crate::sys::prelude::*;
use core::ptr;
use kernel::sync::Arc;

/// The longest message that [`QueuePair::send_copy`] takes on a device without inline sends.
pub(crate) const SHORT_MESSAGE: usize = 128;
/// How many Sends in a row may go without a completion. They leave room for any operation.
pub(crate) const MAX_UNSIGNALLED: u8 = SEND_DEPTH as u8 / 2;
/// A long range is read in parts of this size. The device has only four under way at once, which
/// fills a fast link but does not bury the receiver in one burst, and a loss repeats one part.
const READ_SIZE: u32 = 64 << 10;
const MAX_READS: usize = 16;
/// The requests of a Read in one part. No other operation needs as many.
pub(super) const SHORTEST_READ: usize = 4;

/// What a completion's identifier says of it. Unsignalled requests complete only in error.
const UNSIGNALLED: u64 = 0;
pub(super) const SIGNALLED: u64 = 1;
const RECEIVE: u64 = 2;
/// On soft-iWARP later Sends complete ahead of a probe, so iWARP's probes are not matched by order.
const PROBE: u64 = 3;

/// Memory as the other side of the connection names it.
#[derive(Clone, Copy)]
pub(crate) struct RemoteRange {
    pub(crate) key: u32,
    pub(crate) address: u64,
    pub(crate) len: u32,
}

/// An operation that has ended, with the memory that it held.
pub(crate) enum WorkCompletion {
    /// With the region whose key the message has invalidated.
    Received(MessageBuffer, usize, Option<u16>),
    /// With the tag that the Send was given, and the buffer of this Send or of an earlier one.
    Sent(Option<MessageBuffer>, usize),
    Probed,
    ReadToBuffer(MessageBuffer, usize),
    ReadToPages(Pages),
    Registered,
    Written(u16, usize),
    Invalidated(u16, Pages),
    /// The queue pair is in error, for no fault of this operation.
    Flushed,
    /// The peer's device did not answer.
    Unanswered,
    /// With the device's `ib_wc_status`, which is 0 if the completion was not one that we expect.
    Failed(u32),
}

/// An operation on the send queue.
pub(super) enum Operation {
    /// A Send that is inline, or from the scratch buffer.
    Copied {
        tag: usize,
    },
    Send {
        memory: Mapped<MessageBuffer>,
        tag: usize,
    },
    ReadToBuffer(Mapped<MessageBuffer>),
    ReadToPages(Invalidation),
    Probe,
    Register,
    Write {
        index: u16,
        len: usize,
    },
    Invalidate(u16),
}

/// Things that were posted, oldest first.
struct Posted<T> {
    slots: KVec<Option<T>>,
    oldest: usize,
    count: usize,
}

impl<T> Posted<T> {
    fn new(depth: usize) -> Result<Self> {
        Ok(Self { slots: slots(depth)?, oldest: 0, count: 0 })
    }

    fn wrap(&self, index: usize) -> usize {
        index.checked_sub(self.slots.len()).unwrap_or(index)
    }

    fn next_index(&self) -> usize {
        self.wrap(self.oldest.saturating_add(self.count))
    }

    /// The place for the next one, which the caller fills.
    fn reserve(&mut self) -> Result<&mut Option<T>> {
        let index = self.next_index();
        let slot = self.slots.get_mut(index).filter(|slot| slot.is_none()).ok_or(ENOSPC)?;
        self.count = self.count.saturating_add(1);
        Ok(slot)
    }

    fn pop(&mut self) -> Option<T> {
        let oldest = self.slots.get_mut(self.oldest)?.take()?;
        self.oldest = self.wrap(self.oldest.saturating_add(1));
        self.count = self.count.saturating_sub(1);
        Some(oldest)
    }
}

/// A queue pair, and all the memory that its device may touch.
///
/// # Invariants
///
/// Whatever a held or posted request names is in `receives`, `sends`, `scratch`, `regions` or `sink`, and
/// leaves only on that request's successful completion or after the queue pair is destroyed. Completions are
/// matched by order, so after any error `broken` stops both posting and matching.
pub(crate) struct QueuePair {
    receives: Posted<Mapped<MessageBuffer>>,
    /// Each with the number of requests that its completion frees.
    sends: Posted<(Operation, usize)>,
    /// Requests on the send queue, and those of them that no signalled one follows yet.
    requests: usize,
    trailing: usize,
    pub(super) broken: bool,
    /// How many operations have been posted, and how many have completed.
    pub(super) operations: (u64, u64),
    /// The regions that the protocol names, and the one that we read into.
    pub(super) regions: KVec<Slot>,
    pub(super) sink: Option<MemoryRegion>,
    /// Room for as many short messages as the send queue holds, on a device that cannot send them
    /// inline. It stays mapped, so that no control message waits for memory.
    scratch: Option<Mapped>,
    /// Its places are used in turn.
    next_scratch: usize,
    /// Whether it is in error or about to be, and its last receives are completing.
    is_flushing: bool,
    /// The buffer of the Send that completed last, which comes back with the next. Soft-RoCE can
    /// complete a Send on a repeated acknowledgement while it is still retransmitting from it.
    deferred_free: Option<MessageBuffer>,
    /// An operation that could not be posted. Unless it is `broken`, that waits for its mapping.
    pub(super) unposted: Option<(MessageBuffer, Transfer)>,
    /// What the end of a buffer holds until a Read has filled it. Soft-RoCE can report success for
    /// a Read that it has abandoned. One into pages is followed by a request that then fails.
    pub(super) unfilled: [u8; 8],
    pub(super) mappings: Mappings,
    pub(super) leased: LeasedLists,
    pub(super) queues: Queues,
}

// SAFETY: Verbs objects belong to no thread. Every method that uses them takes `&mut self`, and a
// poller's lock keeps its own use of the completion queue apart from theirs.
unsafe impl Send for QueuePair {}

pub(super) fn request(opcode: bindings::ib_wr_opcode, id: u64, flags: c_int) -> ib_send_wr {
    let signal = if id != UNSIGNALLED { bindings::IB_SEND_SIGNALED } else { 0 };
    let mut request = ib_send_wr { opcode, send_flags: flags | signal, ..Default::default() };
    request.__bindgen_anon_1.wr_id = id;
    request
}

pub(super) fn with_entry(request: ib_send_wr, entry: &mut ib_sge) -> ib_send_wr {
    ib_send_wr { sg_list: entry, num_sge: 1, ..request }
}

pub(super) fn send(
    id: u64,
    from: &mut ib_sge,
    flags: c_int,
    invalidates: Option<u32>,
) -> ib_send_wr {
    let opcode =
        if invalidates.is_some() { bindings::IB_WR_SEND_WITH_INV } else { bindings::IB_WR_SEND };
    let mut send = request(opcode, id, flags | bindings::IB_SEND_SOLICITED);
    send.ex.invalidate_rkey = invalidates.unwrap_or(0);
    with_entry(send, from)
}

pub(super) fn read(id: u64, into: &mut ib_sge, from: RemoteRange) -> ib_rdma_wr {
    let wr = with_entry(request(bindings::IB_WR_RDMA_READ, id, 0), into);
    ib_rdma_wr { wr, remote_addr: from.address, rkey: from.key }
}

pub(super) fn local_invalidate(key: u32, id: u64, flags: c_int) -> ib_send_wr {
    let mut request = request(bindings::IB_WR_LOCAL_INV, id, flags);
    request.ex.invalidate_rkey = key;
    request
}

impl QueuePair {
    pub(crate) fn new<N: CompletionHandler>(
        device: &Device,
        handler: Arc<N>,
        max_inline: u32,
    ) -> Result<Self> {
        let queues = Queues::new(device, handler, max_inline)?;
        let (receives, sends) = (Posted::new(RECEIVE_DEPTH)?, Posted::new(SEND_DEPTH)?);
        let map_scratch = || {
            let len = SHORT_MESSAGE * SEND_DEPTH;
            let buffer = zeroed_buffer(len, GFP_MAYFAIL)?;
            Mapped::new(device, buffer, len, bindings::DMA_TO_DEVICE).or(Err(ENOMEM))
        };
        let scratch = (queues.max_inline < SHORT_MESSAGE).then(map_scratch).transpose()?;
        Ok(Self {
            receives,
            sends,
            requests: 0,
            trailing: 0,
            broken: false,
            operations: (0, 0),
            regions: KVec::new(),
            sink: None,
            scratch,
            next_scratch: 0,
            is_flushing: false,
            deferred_free: None,
            unposted: None,
            unfilled: random(),
            mappings: Mappings::new(),
            leased: LeasedLists::default(),
            queues,
        })
    }

    pub(in crate::sys) fn queues(&self) -> &Queues {
        &self.queues
    }

    pub(crate) fn number(&self) -> u32 {
        self.queues.number
    }

    pub(crate) fn is_port_down(&self) -> bool {
        self.queues.is_port_down()
    }

    /// The longest message that is sent inline.
    pub(crate) fn max_inline(&self) -> usize {
        self.queues.max_inline
    }

    /// Whether any one operation can be posted, and then a Send.
    pub(crate) fn has_room(&self) -> bool {
        self.requests < SEND_DEPTH - SHORTEST_READ && self.unposted.is_none()
    }

    /// Asks for one notification. Returns whether completions may have been missed.
    pub(crate) fn arm(&mut self, solicited_only: bool) -> bool {
        let solicited_only = solicited_only && !self.queues.device.quirks().ignores_solicited;
        self.queues.completions.arm(solicited_only)
    }

    /// Has the calling CPU's busy polling reach it. Returns the NAPI ID by which that would.
    pub(crate) fn follow_caller(&mut self, deferral: Deferral) -> Option<u32> {
        (!self.queues.is_stopped()).then(|| self.queues.completions.follow_caller(deferral))?
    }

    /// Has a completion in error follow those that have come, since the device may give no more.
    pub(crate) fn fail(&self) {
        self.queues.completions.fail();
    }

    /// Puts it in error, if a message that the device has acknowledged may have yet to complete.
    /// Returns whether it did. [`WorkCompletion::Flushed`] then follows the last such message.
    pub(crate) fn flush(&mut self) -> bool {
        let device = &self.queues.device;
        // On iWARP the peer's disconnect follows its messages in one stream.
        let is_settled = device.is_iwarp() || device.quirks().completes_before_ack;
        if is_settled || self.broken || self.is_flushing || self.receives.count == 0 {
            return false;
        }
        let mut error =
            bindings::ib_qp_attr { qp_state: bindings::IB_QPS_ERR, ..Default::default() };
        // SAFETY: The mask selects no pointer.
        let result = unsafe { self.queues.modify(&mut error, bindings::IB_QP_STATE as c_int) };
        self.is_flushing = result.is_ok();
        self.is_flushing
    }

    pub(crate) fn is_flushing(&self) -> bool {
        self.is_flushing
    }

    pub(super) fn check(&self, requests: usize) -> Result {
        let is_blocked = self.broken || self.unposted.is_some();
        if is_blocked || self.requests.saturating_add(requests) > SEND_DEPTH {
            return Err(ENOSPC);
        }
        Ok(())
    }

    /// Posts `count` chained requests. Unless `operation` is `None`, the last is signalled.
    ///
    /// # Safety
    ///
    /// [`Self::check`] has passed, the chain is well formed, and whatever it names is inline, in
    /// `operation`, or in one of the regions.
    #[inline(always)]
    pub(super) unsafe fn post(
        &mut self,
        chain: *const ib_send_wr,
        count: usize,
        operation: Option<Operation>,
    ) -> Result {
        self.account(count, operation)?;
        // SAFETY: The caller vouches for the chain, and the invariant keeps what it names.
        unsafe { self.queues.post_send(chain) }.or_else(|error| self.refused(error))
    }

    /// The same for one request, which the device is given with the next or by [`Self::ring`].
    ///
    /// # Safety
    ///
    /// As for [`Self::post`]. A region that it names stays loaded until an operation that comes no
    /// earlier has completed, or the queue pair is destroyed.
    pub(super) unsafe fn hold(&mut self, request: Request, operation: Option<Operation>) -> Result {
        let held = self.account(1, operation).and_then(|()| self.queues.held.push(request));
        // Completions are matched by order, so nothing may follow a request that is missing.
        self.broken |= held.is_err();
        held
    }

    /// Whether so many more requests can wait for the next doorbell.
    pub(crate) fn can_hold(&self, requests: usize) -> bool {
        self.queues.held.has_room(requests)
    }

    /// Gives the device the requests that are held. Returns whether there were any.
    #[inline(always)]
    pub(crate) fn ring(&mut self) -> Result<bool> {
        if self.queues.held.is_empty() || self.broken {
            return Ok(false);
        }
        // SAFETY: There are some, and the invariant keeps what they name.
        unsafe { self.queues.post_send(ptr::null()) }.or_else(|error| self.refused(error))?;
        Ok(true)
    }

    /// Takes places in the send queue.
    #[inline(always)]
    fn account(&mut self, count: usize, operation: Option<Operation>) -> Result {
        self.requests = self.requests.saturating_add(count);
        self.trailing = self.trailing.saturating_add(count);
        if let Some(operation) = operation {
            // There is a slot, because each operation takes a request and those are not used up.
            *self.sends.reserve()? = Some((operation, core::mem::take(&mut self.trailing)));
            self.operations.0 = self.operations.0.wrapping_add(1);
        }
        Ok(())
    }

    /// Takes a post's failure. While it flushes that is none, since messages that have arrived are yet
    /// to be polled. ocrdma then refuses all posts, and soft-iWARP does as the peer's disconnect comes.
    #[cold]
    fn refused(&mut self, error: Error) -> Result {
        self.queues.has_refused = true;
        self.is_flushing |= error == ENOTCONN && self.queues.device.is_iwarp() && !self.broken;
        self.broken |= !self.is_flushing;
        self.is_flushing.then_some(()).ok_or(error)
    }

    /// Hands the buffer back if it cannot be mapped.
    #[inline(always)]
    pub(crate) fn receive(&mut self, buffer: MessageBuffer) -> Result<Option<MessageBuffer>> {
        if self.broken || self.receives.count == RECEIVE_DEPTH {
            return Err(ENOSPC);
        }
        let len = buffer.len();
        let memory =
            match self.mappings.lend(&self.queues.device, buffer, len, bindings::DMA_FROM_DEVICE) {
                Ok(memory) => memory,
                Err(buffer) => return Ok(Some(buffer)),
            };
        let mut entry = memory.entry(self.queues.local_key);
        *self.receives.reserve()? = Some(memory);
        let mut request =
            bindings::ib_recv_wr { sg_list: &mut entry, num_sge: 1, ..Default::default() };
        request.__bindgen_anon_1.wr_id = RECEIVE;
        // SAFETY: The entry describes a mapped buffer that `receives` holds.
        unsafe { self.queues.post_receive(&request) }.or_else(|error| self.refused(error))?;
        Ok(None)
    }

    /// Sends a message of at most [`Self::max_inline`] or [`SHORT_MESSAGE`] bytes, copying it now.
    /// Its arrival `invalidates` a key of the peer's. Without a `tag` it completes only in error.
    pub(crate) fn send_copy(
        &mut self,
        message: &[u8],
        tag: Option<usize>,
        invalidates: Option<u32>,
    ) -> Result {
        self.check(1)?;
        let id = if tag.is_some() { SIGNALLED } else { UNSIGNALLED };
        let operation = tag.map(|tag| Operation::Copied { tag });
        if message.len() > self.queues.max_inline {
            let scratch = self.scratch.as_mut().filter(|_| message.len() <= SHORT_MESSAGE);
            let (scratch, Queues { device, local_key, .. }) =
                (scratch.ok_or(EMSGSIZE)?, &self.queues);
            let offset = self.next_scratch.saturating_mul(SHORT_MESSAGE);
            self.next_scratch = self.next_scratch.wrapping_add(1) % SEND_DEPTH;
            // SAFETY: There is room, so a completion has covered the Send that last had this place.
            let entry = unsafe { scratch.rewrite(device, offset, message, *local_key) };
            let mut entry = entry.ok_or(EMSGSIZE)?;
            let send = send(id, &mut entry, 0, invalidates);
            // SAFETY: There is room, and the message is in `scratch`.
            return unsafe { self.post(&send, 1, operation) };
        }
        // An inline entry holds a CPU address, which the driver reads while it posts.
        let mut entry = ib_sge {
            addr: message.as_ptr().expose_provenance() as u64,
            length: message.len() as u32,
            lkey: self.queues.local_key,
        };
        // Without the invalidation, the peer invalidates its key itself.
        let invalidates = invalidates.filter(|_| !self.queues.device.quirks().no_inline_invalidate);
        let send = send(id, &mut entry, bindings::IB_SEND_INLINE, invalidates);
        // SAFETY: There is room, and the message is inline.
        unsafe { self.post(&send, 1, operation) }
    }

    /// Posts an empty RDMA Write, as OFED does. On iWARP that would complete without the peer, so
    /// there it is an empty Read, with the keys of 1 that iWARP's own handshake uses for one.
    pub(crate) fn probe(&mut self) -> Result {
        self.check(1)?;
        let mut entry = ib_sge { addr: 0, length: 0, lkey: 1 };
        let device = &self.queues.device;
        let id = if device.is_iwarp() { PROBE } else { SIGNALLED };
        let probe = if device.is_iwarp() && !device.quirks().mishandles_empty_read {
            read(PROBE, &mut entry, RemoteRange { key: 1, address: 0, len: 0 })
        } else {
            ib_rdma_wr {
                // After an empty Write, soft-RoCE cannot answer an earlier Read a second time.
                wr: request(bindings::IB_WR_RDMA_WRITE, id, bindings::IB_SEND_FENCE),
                remote_addr: 0,
                rkey: 0,
            }
        };
        let chain = ptr::from_ref(&probe).cast();
        if id == SIGNALLED {
            // SAFETY: There is room, and the request is well formed and names no memory.
            return unsafe { self.post(chain, 1, Some(Operation::Probe)) };
        }
        self.requests = self.requests.saturating_add(1);
        // SAFETY: The request is well formed, and names no memory.
        unsafe { self.queues.post_send(chain) }.or_else(|error| self.refused(error))
    }

    /// The invalidation of the old key that goes in front of a registration, if that is due. It is
    /// too where a retransmission would repeat the registration, since it holds that back until all
    /// earlier requests complete.
    pub(super) fn barrier(&self, registration: &RegisterRequest) -> Option<ib_send_wr> {
        let may_repeat = self.requests > 0 && self.queues.device.quirks().repeats_registrations;
        (may_repeat || registration.is_stale)
            .then(|| local_invalidate(registration.old_key, UNSIGNALLED, 0))
    }

    /// Posts a registration, which `following` more requests are chained to.
    ///
    /// # Safety
    ///
    /// As for [`Self::post`].
    pub(super) unsafe fn post_registration(
        &mut self,
        registration: &mut RegisterRequest,
        following: usize,
        operation: Operation,
    ) -> Result {
        let barrier = self.barrier(registration);
        let next: *mut ib_send_wr = ptr::from_mut(&mut registration.request).cast();
        let barrier = barrier.map(|barrier| ib_send_wr { next, ..barrier });
        let (chain, own) = barrier.as_ref().map_or((next.cast_const(), 1), |it| (it, 2));
        // SAFETY: The caller vouches for the rest, and the barrier names only the same region.
        unsafe { self.post(chain, following.saturating_add(own), Some(operation)) }
    }

    /// Reads as much of `from` as fits into writable pages, and returns how much that is: 0 if
    /// they cannot be registered.
    pub(crate) fn read_to_pages(&mut self, pages: Pages, from: RemoteRange) -> Result<u32> {
        self.check(SHORTEST_READ)?;
        if !pages.is_writable() {
            return Err(EINVAL);
        }
        // On iWARP the answer to a Read is a write by the peer.
        let remote =
            if self.queues.device.is_iwarp() { bindings::IB_ACCESS_REMOTE_WRITE } else { 0 };
        let access = bindings::IB_ACCESS_LOCAL_WRITE | remote;
        let Ok(mut registration) =
            MemoryRegion::load(&mut self.sink, (&self.queues, &mut self.leased), pages, 0, access)
        else {
            return Ok(0);
        };
        let range = registration.range;
        // A registration and an invalidation go with the Reads, and a Send must still fit.
        let room = SEND_DEPTH.saturating_sub(self.requests).saturating_sub(SHORTEST_READ).max(1);
        let len = range.length.min(from.len);
        let count = (len.div_ceil(READ_SIZE) as usize).min(room).min(MAX_READS);
        let len = len.min(READ_SIZE.saturating_mul(count as u32));

        let mut invalidate =
            local_invalidate(registration.request.key, SIGNALLED, bindings::IB_SEND_FENCE);
        let mut parts = [(ib_rdma_wr::default(), ib_sge::default()); MAX_READS];
        // A key that only our Reads can use may as well stay valid until the next registration.
        let defers = remote == 0 && self.queues.device.quirks().ignores_invalidate_fence;
        let mut next: *mut ib_send_wr = if defers { ptr::null_mut() } else { &mut invalidate };
        for (index, (request, entry)) in parts.iter_mut().enumerate().take(count).rev() {
            let offset = READ_SIZE.saturating_mul(index as u32);
            let length = len.saturating_sub(offset).min(READ_SIZE);
            *entry = ib_sge { addr: range.addr.wrapping_add(offset.into()), length, ..range };
            let address = from.address.wrapping_add(offset.into());
            let id = if next.is_null() { SIGNALLED } else { UNSIGNALLED };
            *request = read(id, entry, RemoteRange { address, ..from });
            request.wr.next = next;
            next = ptr::from_mut(request).cast();
        }
        registration.request.wr.next = next;
        let invalidation = if defers { Invalidation::Deferred } else { Invalidation::Local };
        let (following, operation) =
            (count.saturating_add((!defers).into()), Operation::ReadToPages(invalidation));
        // SAFETY: There is room, the requests outlive the call, and `sink` holds the pages.
        unsafe { self.post_registration(&mut registration, following, operation) }.map(|()| len)
    }

    /// Takes the next completion. Unless `afresh`, it may overlook any that came after the last call.
    #[inline]
    pub(crate) fn poll(&mut self, afresh: bool) -> Option<WorkCompletion> {
        let (completion, id) = loop {
            let completion = *self.queues.completions.poll(afresh)?;
            // SAFETY: Every request was given the integer, and any bits are a valid one.
            let id = unsafe { completion.__bindgen_anon_1.wr_id };
            // Receives may still complete after `flush` has ended the send queue's operations.
            let is_flushed = completion.status == bindings::IB_WC_WR_FLUSH_ERR;
            if !(is_flushed && self.is_flushing && id != RECEIVE) {
                break (completion, id);
            }
        };
        let done = match (completion.status, id) {
            (bindings::IB_WC_WR_FLUSH_ERR, _) => WorkCompletion::Flushed,
            (bindings::IB_WC_RETRY_EXC_ERR | bindings::IB_WC_RESP_TIMEOUT_ERR, _) => {
                WorkCompletion::Unanswered
            }
            (bindings::IB_WC_SUCCESS, RECEIVE) if !self.broken => self.received(&completion),
            (bindings::IB_WC_SUCCESS, SIGNALLED) if !self.broken => self.sent(),
            (bindings::IB_WC_SUCCESS, PROBE) if !self.broken => {
                self.retire(1);
                WorkCompletion::Probed
            }
            (status, _) => WorkCompletion::Failed(status),
        };
        self.broken |= matches!(
            done,
            WorkCompletion::Flushed | WorkCompletion::Unanswered | WorkCompletion::Failed(_)
        );
        Some(done)
    }

    /// Gives up what it was sending from, once it is stopped: the buffers in the order in which it
    /// was given them, and then the pages of each region.
    pub(crate) fn salvage(&mut self) -> Option<Salvage<MessageBuffer, Pages>> {
        if !self.queues.is_stopped() {
            return None;
        }
        while self.deferred_free.is_none() {
            let Some((operation, _)) = self.sends.pop() else { break };
            if let Operation::Send { .. } | Operation::ReadToBuffer(_) = operation {
                // SAFETY: The queue pair is destroyed, and neither of these names a region.
                unsafe { self.finish(operation) };
            }
        }
        let buffer = self.deferred_free.take().or_else(|| match self.unposted.take()? {
            (_, Transfer::Read(_)) => None,
            (buffer, _) => Some(buffer),
        });
        buffer.map(Salvage::Buffer).or_else(|| {
            let mut slots = self.regions.iter_mut().zip(0..=u16::MAX);
            slots.find_map(|(slot, index)| Some(Salvage::Pages(index, slot.source.take()?)))
        })
    }

    /// Frees the places of requests that have completed. A wrong count would overflow the queue.
    #[inline(always)]
    fn retire(&mut self, requests: usize) {
        self.broken |= invariant!(requests <= self.requests).is_err();
        self.requests = self.requests.saturating_sub(requests);
    }

    #[inline]
    fn received(&mut self, completion: &bindings::ib_wc) -> WorkCompletion {
        // SAFETY: Both members are integers of one size, and any bits are a valid one.
        let key = unsafe { completion.ex.invalidate_rkey };
        let invalidates = completion.wc_flags as u32 & bindings::IB_WC_WITH_INVALIDATE != 0;
        let region = invalidates.then(|| self.remotely_invalidated(key)).flatten();
        // A Write with Immediate uses a buffer without filling it.
        let plain = completion.opcode == bindings::IB_WC_RECV && invalidates == region.is_some();
        match plain.then(|| self.receives.pop()).flatten() {
            Some(memory) => WorkCompletion::Received(
                // SAFETY: Receives complete in order, so the device has finished with the oldest.
                unsafe { memory.unmap(&self.queues.device) },
                completion.byte_len as usize,
                region,
            ),
            None => WorkCompletion::Failed(0),
        }
    }

    #[inline]
    fn sent(&mut self) -> WorkCompletion {
        let Some((operation, requests)) = self.sends.pop() else {
            return WorkCompletion::Failed(0);
        };
        self.retire(requests);
        self.operations.1 = self.operations.1.wrapping_add(1);
        // SAFETY: Operations complete in order, since each Read is fenced or on a device that keeps
        // the order, so this is the one that has.
        unsafe { self.finish(operation) }
    }

    /// # Safety
    ///
    /// The operation has completed successfully, or the queue pair is destroyed and so are the
    /// regions.
    #[inline(always)]
    unsafe fn finish(&mut self, operation: Operation) -> WorkCompletion {
        // SAFETY: The caller vouches that the device has finished.
        let unmap = |memory: Mapped<MessageBuffer>| unsafe { memory.unmap(&self.queues.device) };
        match operation {
            Operation::Copied { tag } => WorkCompletion::Sent(self.deferred_free.take(), tag),
            Operation::Send { memory, tag } => {
                WorkCompletion::Sent(self.deferred_free.replace(unmap(memory)), tag)
            }
            Operation::ReadToBuffer(memory) => {
                let len = memory.len();
                let buffer = unmap(memory);
                match buffer.get(..len).and_then(<[u8]>::last_chunk) {
                    Some(end) if *end == self.unfilled => WorkCompletion::Failed(0),
                    _ => WorkCompletion::ReadToBuffer(buffer, len),
                }
            }
            Operation::ReadToPages(invalidation) => {
                // SAFETY: The operation dealt with the region's key in that way.
                let pages = unsafe { MemoryRegion::release(&mut self.sink, invalidation) };
                pages.map_or(WorkCompletion::Failed(0), WorkCompletion::ReadToPages)
            }
            Operation::Probe => WorkCompletion::Probed,
            Operation::Register => WorkCompletion::Registered,
            Operation::Write { index, len } => {
                self.finished_write(index);
                WorkCompletion::Written(index, len)
            }
            Operation::Invalidate(index) => {
                // SAFETY: The operation invalidated the key, and nothing used that afterwards.
                match unsafe { self.unregister(index, Invalidation::Local) } {
                    Some(pages) => WorkCompletion::Invalidated(index, pages),
                    None => WorkCompletion::Failed(0),
                }
            }
        }
    }
}

impl Drop for QueuePair {
    /// The order is the point: stop the device, invalidate the keys, and only then give memory up.
    fn drop(&mut self) {
        self.queues.stop();
        (self.regions, self.sink) = (KVec::new(), None);
        while let Some((operation, _)) = self.sends.pop() {
            // SAFETY: The queue pair and the regions are destroyed.
            unsafe { self.finish(operation) };
        }
        if let Some(memory) = self.scratch.take() {
            // SAFETY: The queue pair is destroyed.
            unsafe { memory.unmap(&self.queues.device) };
        }
        while let Some(memory) = self.receives.pop() {
            // SAFETY: The queue pair is destroyed.
            unsafe { memory.unmap(&self.queues.device) };
        }
    }
}
