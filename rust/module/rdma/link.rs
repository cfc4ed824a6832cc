// SPDX-License-Identifier: GPL-2.0

//! The protocol's [`Link`](protocol::Link), on a real queue pair.

use super::device::{can_read, can_register};
use super::{Devices, Fault};
use crate::base::namespace::Namespace;
use crate::base::owner::{Need, Owner, Reservation};
use crate::base::stats::Counter;
use crate::base::status::{ByteCounts, Column};
use crate::base::{now, params};
use crate::protocol::wire::Message;
use crate::protocol::{
    self, Access, Completion, Config, Event, Failure, Instant, MrId, MrRegistration, Path, Pinned,
    Remote, Span, COPY_MAX,
};
use crate::sys::net::Netdev;
use crate::sys::pages::{PageRange, Pages, PinCache};
use crate::sys::prelude::*;
use crate::sys::trace;
use crate::sys::verbs::{
    self, Device, MessageBuffer, QueuePair, RemoteAccess, RemoteRange, Transfer, WorkCompletion,
    MAX_UNSIGNALLED, RECEIVE_DEPTH, SHORT_MESSAGE,
};
use core::net::IpAddr;
use kernel::sync::Arc;

/// One page, so that eight of them and the queue pair keep an idle connection under 128 KiB.
const SMALL_BUFFER: usize = 4096;
/// The largest that the page allocator does not count as costly, and so does not fail to find.
pub(crate) const LARGE_BUFFER: usize = 32768;
/// What an idle connection takes, with its queue pair, and what that leaves for its buffers.
pub(crate) const IDLE_MEMORY: usize = 128 << 10;
const IDLE_BUFFERS: usize = 64 << 10;
/// How soon to try again a buffer that could not be mapped for DMA.
const MAPPING_RETRY: Span = Span::millis(10);

/// The way that a connection goes.
#[derive(Clone, Copy)]
pub(crate) struct Way {
    /// The identifier of its device.
    pub(crate) device: usize,
    /// On iWARP, a peer's disconnect flushes the queue pair.
    pub(crate) is_iwarp: bool,
    pub(crate) netdev: Netdev,
    pub(crate) peer: IpAddr,
}

pub(crate) struct Link {
    /// `None` while the handshake or the teardown has it.
    pub(crate) pair: Option<KBox<QueuePair>>,
    pub(crate) bytes: ByteCounts,
    /// `None` while the connection is idle.
    pins: Option<Arc<PinCache>>,
    /// When the pages that are leased now must be let go.
    leases_end: Option<Instant>,
    connection: u64,
    namespace: Arc<Namespace>,
    /// Its buffers beyond those of an idle connection, and all of it once it `lingers`.
    memory: Reservation,
    lingers: bool,
    way: Way,
    /// What the device has reported amiss, if anything.
    pub(crate) fault: Option<Fault>,
    /// When to try again an operation whose buffer could not be mapped.
    retry_at: Option<Instant>,
}

/// What the protocol may assume of a queue pair.
pub(crate) fn config(device: &Device, pair: &QueuePair, active: bool) -> Config {
    let quirks = device.quirks();
    Config {
        active,
        small_buffer: SMALL_BUFFER,
        large_buffer: LARGE_BUFFER,
        start_large: params::INITIAL_BUFFER_SIZE.get() as usize > SMALL_BUFFER,
        initial_posted: 8,
        max_posted: RECEIVE_DEPTH as u16,
        copy_limit: pair.max_inline().clamp(SHORT_MESSAGE, COPY_MAX),
        can_register: can_register(device),
        pipelines: params::PIPELINED.get() != 0,
        min_advert_timeout: Span::millis(params::MIN_ADVERT_TIMEOUT_MS.get().max(1).into()),
        write_burst: quirks.write_burst.unwrap_or(usize::MAX),
        can_read: can_read(device),
        crossing_reads_stall: device.is_iwarp(),
        can_stage: !device.is_iwarp(),
        stages_alone: quirks.stages_alone,
        sends_are_acknowledged: !device.is_iwarp(),
        max_unsignalled: MAX_UNSIGNALLED,
        probes_are_answered: !quirks.mishandles_empty_read,
        sequence_base: 0,
    }
}

fn range(remote: Remote) -> RemoteRange {
    RemoteRange { key: remote.key, address: remote.address, len: remote.len }
}

impl Pinned for Pages {
    fn size(&self) -> usize {
        self.len()
    }

    fn copy(&self, offset: usize, place: &mut [u8]) {
        PageRange::copy(self, offset, place);
    }

    fn join(&mut self, mut more: Self) -> Option<Self> {
        (!self.append(&mut more)).then_some(more)
    }
}

impl Link {
    pub(crate) fn new(
        pair: KBox<QueuePair>,
        (connection, way): (u64, Way),
        namespace: Arc<Namespace>,
        owner: &Owner,
    ) -> Self {
        Self {
            pair: Some(pair),
            bytes: ByteCounts::default(),
            pins: None,
            leases_end: None,
            connection,
            namespace,
            memory: Reservation::new(owner),
            lingers: false,
            way,
            fault: None,
            retry_at: None,
        }
    }

    /// Gives up the queue pair, to be destroyed, and what was kept for its traffic.
    pub(crate) fn dismantle(&mut self) -> Option<KBox<QueuePair>> {
        self.end_leases();
        self.pins = None;
        self.pair.take()
    }

    /// Has the calling CPU's busy polling reach it, if its interface may do without interrupts.
    /// Returns the NAPI ID by which that would.
    #[inline(always)]
    pub(crate) fn follow_caller(&mut self) -> Option<u32> {
        let deferral = self.way.netdev.deferral?;
        self.pair.as_mut()?.follow_caller(deferral)
    }

    /// What a call that is about to pin pages needs: the cache, and whose budget a lease is from.
    pub(crate) fn prepare_to_pin(&mut self) -> Result<(Arc<PinCache>, Option<Owner>)> {
        let pins = self.pins.take().map_or_else(PinCache::new, Ok)?;
        let may_lease = self.pair.is_some() && params::LEASE_MS.get() > 0;
        Ok((self.pins.insert(pins).clone(), may_lease.then(|| self.memory.owner().clone())))
    }

    /// Follows that, once there are pages.
    pub(crate) fn pinned(&mut self, pages: &Pages) {
        let (stats, cost) = (&self.namespace.stats, pages.cost());
        stats.add(Counter::Allocations, cost.has_allocated.into());
        stats.add(Counter::Pins, cost.has_pinned.into());
        if pages.is_leased() && self.leases_end.is_none() {
            self.leases_end = Some(now().after(Span::millis(params::LEASE_MS.get().into())));
        }
    }

    /// Lets go of the pages that stayed pinned after their calls.
    pub(crate) fn end_leases(&mut self) {
        self.leases_end = None;
        self.pins.iter().for_each(|pins| pins.expire());
    }

    /// When [`Self::expire`] is due.
    #[inline(always)]
    pub(crate) fn deadlines(&self) -> [Option<Instant>; 2] {
        [self.retry_at, self.leases_end]
    }

    /// Ends the leases that have run out, and tries again to post an operation whose buffer could not
    /// be mapped.
    pub(crate) fn expire(&mut self, now: Instant) -> Result<(), Failure> {
        if self.leases_end.is_some_and(|end| end <= now) {
            self.end_leases();
        }
        if self.retry_at.take().is_none() || self.pair.is_none() {
            return Ok(());
        }
        self.post(QueuePair::retry).map(|is_posted| self.note_mapping(is_posted))
    }

    /// Posts to the send queue.
    #[inline(always)]
    fn ring<T>(&mut self, post: impl FnOnce(&mut QueuePair) -> Result<T>) -> Result<T, Failure> {
        self.namespace.stats.count(Counter::Doorbells);
        self.post(post)
    }

    /// Makes room for so many requests that wait for the next doorbell.
    fn prepare_to_hold(&mut self, requests: usize) -> Result<(), Failure> {
        if self.pair.as_ref().is_some_and(|pair| pair.can_hold(requests)) {
            return Ok(());
        }
        protocol::Link::ring_doorbell(self)
    }

    #[inline(always)]
    fn post<T>(&mut self, post: impl FnOnce(&mut QueuePair) -> Result<T>) -> Result<T, Failure> {
        let result = post(self.pair.as_deref_mut().ok_or(Failure::Reset)?);
        result.map_err(|error| self.refused(error))
    }

    fn send_copy(
        &mut self,
        message: &[u8],
        tag: Option<usize>,
        invalidates: Option<u32>,
    ) -> Result<(), Failure> {
        if self.pair.as_ref().is_some_and(|pair| message.len() <= pair.max_inline()) {
            self.namespace.stats.count(Counter::InlineSends);
        }
        self.ring(|pair| pair.send_copy(message, tag, invalidates))
    }

    #[inline(always)]
    fn transfer(&mut self, mut buffer: MessageBuffer, transfer: Transfer) -> Result<(), Failure> {
        self.prepare(&mut buffer);
        self.namespace.stats.count(Counter::Doorbells);
        let result = self.pair.as_mut().ok_or(Failure::Reset)?.transfer(buffer, transfer);
        result.map(|is_posted| self.note_mapping(is_posted)).map_err(|error| self.refused(error))
    }

    /// Comes before a buffer is posted.
    #[inline(always)]
    fn prepare(&mut self, buffer: &mut MessageBuffer) {
        if let Some(pair) = self.pair.as_mut().filter(|_| !buffer.is_mapped()) {
            self.namespace.stats.count(Counter::DmaMappings);
            self.memory.owner().charge(|| pair.prepare(buffer));
        }
    }

    #[inline(always)]
    fn note_mapping(&mut self, is_mapped: bool) {
        if !is_mapped {
            self.namespace.stats.count(Counter::AllocationFailures);
            self.retry_at = Some(now().after(MAPPING_RETRY));
        }
    }

    fn refused(&mut self, error: Error) -> Failure {
        self.fault.get_or_insert(Fault::DeviceError);
        trace::failure(self.connection, c"post_errno", error.to_errno());
        Failure::Reset
    }

    /// Posts an operation that may have to allocate a memory region.
    fn register<T>(
        &mut self,
        rings: bool,
        post: impl FnOnce(&mut QueuePair) -> Result<T>,
    ) -> Result<T, Failure> {
        self.namespace.stats.count(Counter::Registrations);
        self.namespace.stats.add(Counter::Doorbells, rings.into());
        let pair = self.pair.as_deref_mut().ok_or(Failure::Reset)?;
        let result = self.memory.owner().charge(|| post(pair));
        result.map_err(|error| self.refused(error))
    }

    /// Counts, traces and logs an end that was not orderly, which the stream may `survive`.
    #[cold]
    fn note_end(&mut self, failure: Failure, survives: bool) {
        use Counter::*;
        self.end_leases();
        let (fault, counter, cause, code) = match (failure, self.fault) {
            (Failure::Protocol(it), _) => {
                (Some(Fault::Violation), ProtocolErrors, c"violation", it as i32)
            }
            (Failure::TimedOut, _) => (Some(Fault::Timeout), Timeouts, c"timeout", 0),
            (Failure::DeviceRemoved, _) => (None, ResetsByRemoval, c"device_removal", 0),
            (Failure::Aborted, _) => (None, ResetsByThisHost, c"this_host", 0),
            (_, Some(fault)) => (Some(fault), ResetsByError, fault.name(), 0),
            (_, None) => (None, ResetsByDisconnect, c"disconnect", 0),
        };
        trace::failure(self.connection, cause, code);
        if !survives || counter == ProtocolErrors {
            self.namespace.stats.count(counter);
            self.namespace
                .stats
                .add(Resets, (![ProtocolErrors, Timeouts].contains(&counter)).into());
        }
        fault.into_iter().for_each(|it| Devices::note_fault(self.way.device, self.way.peer, it));
    }

    #[inline(always)]
    fn note_bytes(&mut self, counters: &[Counter], column: Column, count: usize) {
        counters.iter().for_each(|&counter| self.namespace.stats.add(counter, count));
        if let Some(total) = self.bytes.get_mut(column as usize) {
            *total = total.wrapping_add(count as u64);
        }
    }

    #[inline(always)]
    fn note_message(&self, sent: bool, header: &protocol::wire::Header, message: &Message) {
        self.namespace.stats.count_message(sent, message);
        if trace::wants_messages() {
            let len = message.wire_len() as u32;
            let fields = (len, header.credits, header.sequence.0, header.acknowledged.0);
            trace::message(self.connection, sent, message.name(), fields);
        }
    }
}

impl protocol::Link for Link {
    type Buffer = MessageBuffer;
    type Pages = Pages;
    type Slots<T> = KVec<Option<T>>;

    fn slots<T>(&mut self, count: usize) -> Option<KVec<Option<T>>> {
        self.memory.owner().charge(|| verbs::slots(count)).ok()
    }

    fn allocate(&mut self, size: usize) -> Option<MessageBuffer> {
        let buffer = self.memory.owner().charge(|| MessageBuffer::zeroed(size)).ok();
        self.namespace.stats.count(if buffer.is_some() {
            Counter::Allocations
        } else {
            Counter::AllocationFailures
        });
        buffer
    }

    fn hold(&mut self, bytes: usize) -> bool {
        let idle = if self.lingers && self.pair.is_some() { IDLE_MEMORY } else { 0 };
        self.memory.set(bytes.saturating_sub(IDLE_BUFFERS).saturating_add(idle), Need::Growth)
    }

    fn may_linger(&mut self) -> bool {
        let idle = if core::mem::replace(&mut self.lingers, true) { 0 } else { IDLE_MEMORY };
        self.memory.set(self.memory.bytes().saturating_add(idle), Need::Busy)
    }

    #[inline(always)]
    fn poll(&mut self, afresh: bool) -> Option<Completion<MessageBuffer, Pages>> {
        let pair = self.pair.as_mut()?;
        let done = pair.poll(afresh)?;
        self.namespace.stats.count(Counter::Completions);
        Some(match done {
            WorkCompletion::Received(buffer, len, invalidated) => {
                if invalidated.is_some() {
                    self.namespace.stats.count(Counter::RemoteInvalidations);
                }
                Completion::Received(buffer, len, invalidated)
            }
            WorkCompletion::Sent(buffer, payload) => Completion::Sent(buffer, payload),
            WorkCompletion::Registered => Completion::Registered,
            WorkCompletion::Probed => Completion::Probed,
            WorkCompletion::ReadToBuffer(buffer, len) => Completion::Staged(buffer, len),
            WorkCompletion::ReadToPages(pages) => Completion::Read(pages),
            WorkCompletion::Written(mr, len) => Completion::Written(mr, len),
            WorkCompletion::Invalidated(mr, pages) => Completion::Invalidated(mr, pages),
            WorkCompletion::Flushed => {
                let is_expected = self.way.is_iwarp || pair.is_flushing();
                self.fault = self.fault.or((!is_expected).then_some(Fault::DeviceError));
                Completion::Flushed
            }
            WorkCompletion::Unanswered => Completion::Failed(Failure::TimedOut),
            WorkCompletion::Failed(status) => {
                trace::failure(self.connection, c"completion_status", status as i32);
                self.fault.get_or_insert(Fault::DeviceError);
                Completion::Failed(Failure::Reset)
            }
        })
    }

    fn post_receive(
        &mut self,
        mut buffer: MessageBuffer,
    ) -> Result<Option<MessageBuffer>, Failure> {
        self.prepare(&mut buffer);
        let unmapped = self.post(|pair| pair.receive(buffer))?;
        self.namespace.stats.count(match unmapped {
            None => Counter::PostedReceives,
            Some(_) => Counter::AllocationFailures,
        });
        Ok(unmapped)
    }

    fn has_room(&self) -> bool {
        self.pair.as_ref().is_some_and(|pair| pair.has_room())
    }

    fn post_copy(
        &mut self,
        message: &[u8],
        payload: usize,
        invalidates: Option<u32>,
    ) -> Result<(), Failure> {
        self.send_copy(message, Some(payload), invalidates)
    }

    fn post_unsignalled(&mut self, message: &[u8]) -> Result<(), Failure> {
        self.send_copy(message, None, None)
    }

    fn post_buffer(
        &mut self,
        buffer: MessageBuffer,
        len: usize,
        payload: usize,
    ) -> Result<(), Failure> {
        self.transfer(buffer, Transfer::Send { len, tag: payload })
    }

    fn post_probe(&mut self) -> Result<(), Failure> {
        self.namespace.stats.count(Counter::Probes);
        self.ring(QueuePair::probe)
    }

    fn register_mr(
        &mut self,
        pages: Pages,
        offset: usize,
        access: Access,
        alone: bool,
    ) -> Result<MrRegistration<Pages>, Failure> {
        let rights = match access {
            Access::Local => RemoteAccess::None,
            Access::Read => RemoteAccess::Read,
            Access::Write => RemoteAccess::Write,
        };
        self.prepare_to_hold(if alone { 0 } else { 2 })?;
        let registered =
            self.register(alone, |pair| pair.register(pages, offset, rights, alone))?;
        Ok(registered
            .map(|(mr, RemoteRange { key, address, len })| (mr, Remote { key, address, len })))
    }

    fn invalidate_mr(&mut self, mr: MrId) -> Result<Option<Pages>, Failure> {
        let pages = self.post(|pair| pair.invalidate(mr))?;
        self.namespace.stats.add(Counter::Doorbells, pages.is_none().into());
        Ok(pages)
    }

    fn write_from_mr(&mut self, mr: MrId, from: u64, to: Remote) -> Result<(), Failure> {
        self.prepare_to_hold(1)?;
        self.post(|pair| pair.write_region(mr, from, range(to)))
    }

    #[inline(always)]
    fn ring_doorbell(&mut self) -> Result<(), Failure> {
        let result = self.pair.as_deref_mut().map_or(Ok(false), QueuePair::ring);
        if result.map_err(|error| self.refused(error))? {
            self.namespace.stats.count(Counter::Doorbells);
        }
        Ok(())
    }

    fn write_buffer(
        &mut self,
        buffer: MessageBuffer,
        from: usize,
        to: Remote,
    ) -> Result<(), Failure> {
        self.transfer(buffer, Transfer::Write(from, range(to)))
    }

    fn release(&mut self, mut pages: Pages, uncopied: usize) {
        let counter = if pages.is_notified() { Counter::TxNotified } else { Counter::TxSpliced };
        self.namespace.stats.add(counter, uncopied);
        if uncopied > pages.len() / 2 {
            pages.mark_uncopied();
        }
    }

    fn read_to_pages(&mut self, pages: Pages, from: Remote) -> Result<u32, Failure> {
        self.register(true, |pair| pair.read_to_pages(pages, range(from)))
    }

    fn read_to_buffer(&mut self, buffer: MessageBuffer, from: Remote) -> Result<(), Failure> {
        self.transfer(buffer, Transfer::Read(range(from)))
    }

    fn is_in_place(&mut self, pages: &mut Pages) -> bool {
        let is_in_place = pages.is_in_place();
        self.namespace.stats.add(Counter::Remaps, (!is_in_place).into());
        is_in_place
    }

    fn mr_is_in_place(&mut self, mr: MrId) -> bool {
        let is_in_place = self.pair.as_mut().is_some_and(|pair| pair.is_in_place(mr));
        self.namespace.stats.add(Counter::Remaps, (!is_in_place).into());
        is_in_place
    }

    fn trim(&mut self) {
        self.pair.iter_mut().for_each(|pair| pair.trim());
        self.end_leases();
        self.pins = None;
    }

    #[inline(always)]
    fn note(&mut self, event: Event) {
        use {Column::*, Counter::*};
        let stats = &self.namespace.stats;
        match event {
            Event::Sent(header, message) => {
                match message {
                    Message::Data { payload: 0, .. } => stats.count(CreditUpdates),
                    Message::Data { .. } => stats.count(BufferedSegments),
                    Message::SrcAvail { .. } => stats.count(DirectSegments),
                    _ => {}
                }
                self.note_message(true, &header, &message);
            }
            Event::Received(header, message) => self.note_message(false, &header, &message),
            Event::BytesOut(path, count) => match path {
                Path::Buffered => self.note_bytes(&[TxBytes, TxBuffered], BcopyTx, count),
                Path::Direct => self.note_bytes(&[TxBytes, TxDirect], ZcopyTx, count),
                Path::Written => self.note_bytes(&[TxBytes, TxDirect, TxWritten], ZcopyTx, count),
                Path::Staged => self.note_bytes(&[TxBytes, TxStaged, TxWritten], StagedTx, count),
                Path::Placed => self.note_bytes(&[TxPlaced], PlacedTx, count),
                Path::PlacedCopy => self.note_bytes(&[TxPlaced, TxPlacedCopy], PlacedTx, count),
            },
            Event::BytesIn(path, count) => match path {
                Path::Buffered => self.note_bytes(&[RxBytes, RxBuffered], BcopyRx, count),
                Path::Staged => self.note_bytes(&[RxBytes, RxStaged], StagedRx, count),
                Path::Written => self.note_bytes(&[RxBytes, RxDirect, RxWritten], ZcopyRx, count),
                _ => self.note_bytes(&[RxBytes, RxDirect], ZcopyRx, count),
            },
            Event::OutOfCredits => stats.count(OutOfCredits),
            Event::AdvertisementExpired => stats.count(ExpiredAdvertisements),
            Event::Failed(failure) => self.note_end(failure, false),
            Event::Stranded(failure) => self.note_end(failure, true),
        }
    }
}
