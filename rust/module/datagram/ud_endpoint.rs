// SPDX-License-Identifier: GPL-2.0

//! A socket's queue pair for one local address.

use super::route::scope;
use super::upkeep::Upkeep;
use super::{inbox, now, Datagram, DatagramState};
use crate::base::namespace::PairRow;
use crate::base::owner::{Need, Reservation, Resource, Share};
use crate::base::params;
use crate::base::stats::Counter;
use crate::protocol::datagram::Route;
use crate::protocol::Instant;
use crate::rdma::{scoped, DeviceRegistration, DeviceUser, Devices};
use crate::sys::cm::{Event, Handler, Resolver};
use crate::sys::net::Netdev;
use crate::sys::prelude::*;
use crate::sys::socket::Udp;
use crate::sys::verbs::{DeviceEvent, Polled, UdQueuePair, MAX_PACKET, MAX_RECEIVES};
use crate::sys::work::Work;
use core::net::SocketAddr;
use core::sync::atomic::{AtomicU32, Ordering};
use kernel::sync::{Arc, ArcBorrow};

/// The fewest receives that are posted, however small `SO_RCVBUF` is.
const MIN_RECEIVES: usize = 16;
/// The sends that datagrams leave free, so that a flood cannot keep its own lease from renewal.
const PROBE_ROOM: usize = 4;
/// So many packets at once are a burst, and more may follow.
const BURST: usize = 4;

/// The most completions that a closed socket takes at once.
const FLUSH_BUDGET: usize = 512;
/// What a receive takes, and what a queue pair takes besides.
const RECEIVE_MEMORY: usize = MAX_PACKET + 64;
const PAIR_MEMORY: usize = 64 << 10;

/// Where the callbacks of a device or of a search for a path leave word for a socket's work item.
pub(super) struct Watch {
    socket: Arc<Datagram>,
    notes: AtomicU32,
}

impl Watch {
    pub(super) const ADDRESS_RESOLVED: u32 = 1;
    pub(super) const ROUTE_RESOLVED: u32 = 2;
    pub(super) const FAILED: u32 = 4;

    pub(super) fn new(socket: &Arc<Datagram>) -> Result<Arc<Self>> {
        let watch = Self { socket: socket.clone(), notes: AtomicU32::new(0) };
        Ok(Arc::new(watch, GFP_MAYFAIL)?)
    }

    fn post(&self, note: u32) {
        self.notes.fetch_or(note, Ordering::AcqRel);
        Work::<Upkeep>::schedule(&self.socket);
    }

    pub(super) fn has(&self, note: u32) -> bool {
        self.notes.load(Ordering::Acquire) & note != 0
    }
}

impl DeviceUser for Watch {
    fn device_removed(self: Arc<Self>) {
        self.post(Self::FAILED);
    }

    fn device_event(self: Arc<Self>, event: DeviceEvent) {
        if let DeviceEvent::Address | DeviceEvent::Fatal = event {
            self.post(Self::FAILED);
        }
    }

    fn device_drained(self: Arc<Self>) {
        self.post(Self::FAILED);
    }
}

impl Handler for Watch {
    fn event(this: ArcBorrow<'_, Self>, event: Event<'_>) {
        this.post(match event {
            Event::AddressResolved => Self::ADDRESS_RESOLVED,
            Event::RouteResolved => Self::ROUTE_RESOLVED,
            _ => Self::FAILED,
        });
    }
}

/// Counts a queue pair.
struct Permit {
    socket: Arc<Datagram>,
    _share: Share,
}

impl Permit {
    fn new(socket: &Arc<Datagram>) -> Result<Self> {
        let _share = socket.owner.claim(Resource::UdQueuePair)?;
        socket.count(Counter::DatagramPairs);
        Ok(Self { socket: socket.clone(), _share })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.socket.namespace.stats.uncount(Counter::DatagramPairs);
    }
}

/// The address that serves a route, as rdma_cm wants it.
pub(super) fn address_for(route: &Route) -> SocketAddr {
    scoped(route.local, 0, scope(route.peer))
}

/// The receives that `SO_RCVBUF` calls for, at one for so many of its bytes.
fn receives_for(udp: &Udp, each: usize) -> usize {
    udp.buffers().1.checked_div(each).unwrap_or(0).clamp(MIN_RECEIVES, MAX_RECEIVES)
}

fn memory_for(receives: usize) -> usize {
    receives.saturating_mul(RECEIVE_MEMORY).saturating_add(PAIR_MEMORY)
}

/// Dropping one sleeps, for as long as the device takes.
pub(super) struct UdEndpoint {
    pub(super) address: SocketAddr,
    pub(super) netdev: Netdev,
    pub(super) pair: UdQueuePair,
    memory: Reservation,
    /// Whether a sender waits for room, so that every completion is signalled.
    pub(super) is_congested: bool,
    /// When it was last offered to a peer, or probed from.
    pub(super) used: Instant,
    /// How the present round of collecting stands: its packets, and whether that is all.
    pub(super) batch: usize,
    pub(super) is_drained: bool,
    has_seen_burst: bool,
    watch: Arc<Watch>,
    registration: DeviceRegistration,
    _permit: Permit,
}

impl UdEndpoint {
    /// Fails with `ENODEV` unless a device that has unreliable datagrams has the address. The
    /// caller says whether it `allows` that device's interface.
    pub(super) fn open(
        socket: &Arc<Datagram>,
        address: SocketAddr,
        allows: impl FnOnce(Netdev) -> Result,
    ) -> Result<Self> {
        let watch = Watch::new(socket)?;
        let resolver = Resolver::new(socket.udp.net(), watch.clone(), address)?;
        let registration = Devices::join(resolver.device(), watch.clone(), true)?;
        let port = resolver.port(&registration.device)?;
        if params::INFINIBAND_ONLY.get() != 0 && !port.is_infiniband {
            return Err(ENODEV);
        }
        let netdev = resolver.netdev(socket.udp.net())?;
        allows(netdev)?;
        let permit = Permit::new(socket)?;
        let memory =
            socket.owner.reserve(memory_for(receives_for(&socket.udp, MAX_PACKET)), Need::Busy)?;
        let pair = UdQueuePair::new(port, socket.clone(), params::INLINE_THRESHOLD.get())?;
        let mut endpoint = Self {
            address,
            netdev,
            pair,
            memory,
            is_congested: false,
            used: now(),
            batch: 0,
            is_drained: true,
            has_seen_burst: false,
            watch,
            registration,
            _permit: permit,
        };
        endpoint.refill(&socket.udp)?;
        endpoint.pair.arm(true);
        Ok(endpoint)
    }

    pub(super) fn row(&self) -> PairRow {
        let device = self.registration.device.id();
        PairRow { device, number: self.pair.number(), is_optional: true }
    }

    /// Whether it can still be used.
    pub(super) fn is_sound(&self) -> bool {
        !self.pair.is_broken() && !self.watch.has(Watch::FAILED)
    }

    /// Drops what has arrived. Returns whether sends are still under way, and then signals the next.
    pub(super) fn is_flushing(&mut self) -> bool {
        for _ in 0..FLUSH_BUDGET {
            if !self.is_sound() || self.pair.unsent().0 == 0 {
                return false;
            }
            if self.pair.poll(|_| {}) == Polled::Nothing && !self.pair.arm(false) {
                return true;
            }
        }
        self.watch.post(0);
        true
    }

    /// Posts the receives that are due.
    ///
    /// A packet that finds none is lost, however empty the inbox is. So there is one for each
    /// datagram that would fit in `SO_RCVBUF`. While memory is scarce and there has been no burst,
    /// they take no more than that.
    pub(super) fn refill(&mut self, udp: &Udp) -> Result {
        let need = if self.has_seen_burst { Need::Growth } else { Need::Spare };
        for (each, need) in [(inbox::OVERHEAD, need), (MAX_PACKET, Need::Growth)] {
            let count = receives_for(udp, each);
            if self.memory.try_grow(memory_for(count), need) {
                return self.pair.refill(count);
            }
        }
        self.pair.refill(MIN_RECEIVES)
    }

    /// Counts a packet of the present round.
    pub(super) fn note_packet(&mut self, udp: &Udp) {
        self.batch = self.batch.saturating_add(1);
        if self.batch == BURST && !core::mem::replace(&mut self.has_seen_burst, true) {
            // Without the memory it goes on with what it has, and tries again at the next tick.
            let _ = self.refill(udp);
        }
    }

    /// Whether `SO_SNDBUF` and the send queue allow another datagram.
    pub(super) fn has_room(&self, udp: &Udp) -> bool {
        self.pair.room() > PROBE_ROOM && self.pair.unsent().1 < udp.buffers().0.max(1)
    }
}

/// The sound endpoint that serves a route.
pub(super) fn find<'a>(
    endpoints: &'a mut [UdEndpoint],
    route: &Route,
) -> Option<&'a mut UdEndpoint> {
    let address = address_for(route);
    endpoints.iter_mut().find(|endpoint| endpoint.address == address && endpoint.is_sound())
}

impl DatagramState {
    /// The memory that sends still hold, on both paths.
    pub(super) fn unsent(&self, udp: &Udp) -> usize {
        let bytes = self.endpoints.iter().map(|endpoint| endpoint.pair.unsent().1);
        bytes.fold(udp.unsent().max(0) as usize, usize::saturating_add)
    }
}
