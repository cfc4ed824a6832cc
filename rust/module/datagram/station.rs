// SPDX-License-Identifier: GPL-2.0

//! A socket's queue pair for one local address.

use super::route::{scope, scoped};
use super::upkeep::Upkeep;
use super::{inbox, now, Datagram, State};
use crate::device::{Devices, Seat, Tenant};
use crate::params;
use crate::protocol::datagram::Route;
use crate::protocol::Instant;
use crate::stats::Counter;
use crate::sys::cm::{Event, Handler, Resolver};
use crate::sys::prelude::*;
use crate::sys::socket::Udp;
use crate::sys::verbs::{DatagramPair, MAX_PACKET};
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

/// The queue pairs of all datagram sockets.
static PAIRS: AtomicU32 = AtomicU32::new(0);

/// Where the callbacks of a device or of a search for a path leave word for a socket's work item.
pub(crate) struct Watch {
    socket: Arc<Datagram>,
    notes: AtomicU32,
}

impl Watch {
    pub(super) const ADDRESS_RESOLVED: u32 = 1;
    pub(super) const ROUTE_RESOLVED: u32 = 2;
    pub(super) const FAILED: u32 = 4;

    pub(super) fn new(socket: &Arc<Datagram>) -> Result<Arc<Self>> {
        let watch = Self { socket: socket.clone(), notes: AtomicU32::new(0) };
        Ok(Arc::new(watch, GFP_KERNEL_ACCOUNT)?)
    }

    fn post(&self, note: u32) {
        self.notes.fetch_or(note, Ordering::AcqRel);
        Work::<Upkeep>::schedule(&self.socket);
    }

    pub(super) fn has(&self, note: u32) -> bool {
        self.notes.load(Ordering::Acquire) & note != 0
    }

    pub(crate) fn device_removed(&self) {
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

/// One of [`PAIRS`].
struct Permit(Arc<Datagram>);

impl Permit {
    fn new(socket: &Arc<Datagram>) -> Result<Self> {
        let more = |count: u32| {
            count.checked_add(1).filter(|&count| count <= params::MAX_DATAGRAM_PAIRS.get())
        };
        PAIRS.fetch_update(Ordering::Relaxed, Ordering::Relaxed, more).map_err(|_| ENOBUFS)?;
        socket.count(Counter::DatagramPairs);
        Ok(Self(socket.clone()))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        PAIRS.fetch_sub(1, Ordering::Relaxed);
        self.0.namespace.stats.uncount(Counter::DatagramPairs);
    }
}

/// The address that serves a route, as rdma_cm wants it.
pub(super) fn address_for(route: &Route) -> SocketAddr {
    scoped(route.local, 0, scope(route.peer))
}

/// Dropping one sleeps, for as long as the device takes.
pub(super) struct Station {
    pub(super) address: SocketAddr,
    pub(super) pair: DatagramPair,
    /// Whether a sender waits for room, so that every completion is signalled.
    pub(super) is_congested: bool,
    /// When it was last offered to a peer, or probed from.
    pub(super) used: Instant,
    /// How the present round of collecting stands: its packets, and whether that is all.
    pub(super) batch: usize,
    pub(super) is_drained: bool,
    has_seen_burst: bool,
    watch: Arc<Watch>,
    _seat: Seat,
    _permit: Permit,
}

impl Station {
    /// Fails with `ENODEV` unless a device that has unreliable datagrams has the address.
    pub(super) fn open(socket: &Arc<Datagram>, address: SocketAddr) -> Result<Self> {
        let watch = Watch::new(socket)?;
        let resolver = Resolver::new(socket.udp.net(), watch.clone(), address)?;
        let seat = Devices::join(resolver.device(), Tenant::Datagram(watch.clone()))?;
        let port = resolver.port(&seat.device)?;
        if params::INFINIBAND_ONLY.get() != 0 && !port.is_infiniband {
            return Err(ENODEV);
        }
        let permit = Permit::new(socket)?;
        let pair = DatagramPair::new(port, socket.clone(), params::INLINE_THRESHOLD.get())?;
        let mut station = Self {
            address,
            pair,
            is_congested: false,
            used: now(),
            batch: 0,
            is_drained: true,
            has_seen_burst: false,
            watch,
            _seat: seat,
            _permit: permit,
        };
        station.stock(&socket.udp)?;
        station.pair.arm(true);
        Ok(station)
    }

    /// Whether it can still be used.
    pub(super) fn is_sound(&self) -> bool {
        !self.pair.is_broken() && !self.watch.has(Watch::FAILED)
    }

    /// Posts the receives that are due.
    ///
    /// A packet that finds none is lost, however empty the inbox is. At first they take no more
    /// memory than `SO_RCVBUF`. After a burst there is one for each datagram that would fit in that.
    pub(super) fn stock(&mut self, udp: &Udp) -> Result {
        let size = udp.buffers().1;
        let count = if self.has_seen_burst { size / inbox::OVERHEAD } else { size / MAX_PACKET };
        self.pair.stock(count.max(MIN_RECEIVES))
    }

    /// Counts a packet of the present round.
    pub(super) fn note_packet(&mut self, udp: &Udp) {
        self.batch = self.batch.saturating_add(1);
        if self.batch == BURST && !core::mem::replace(&mut self.has_seen_burst, true) {
            // Without the memory it goes on with what it has, and tries again at the next tick.
            let _ = self.stock(udp);
        }
    }

    /// Whether `SO_SNDBUF` and the send queue allow another datagram.
    pub(super) fn has_room(&self, udp: &Udp) -> bool {
        self.pair.room() > PROBE_ROOM && self.pair.unsent().1 < udp.buffers().0.max(1)
    }
}

/// The sound station that serves a route.
pub(super) fn find<'a>(stations: &'a mut [Station], route: &Route) -> Option<&'a mut Station> {
    let address = address_for(route);
    stations.iter_mut().find(|station| station.address == address && station.is_sound())
}

impl State {
    /// The memory that sends still hold, on both paths.
    pub(super) fn unsent(&self, udp: &Udp) -> usize {
        let bytes = self.stations.iter().map(|station| station.pair.unsent().1);
        bytes.fold(udp.unsent().max(0) as usize, usize::saturating_add)
    }
}
