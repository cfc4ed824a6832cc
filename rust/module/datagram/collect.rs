// SPDX-License-Identifier: GPL-2.0

//! Holding the socket's lock, and moving what has arrived into the inbox.

use super::exchange::{ControlMessage, Subject};
use super::inbox::{Inbox, Label, Queue};
use super::upkeep::{Tick, Upkeep, TICK};
use super::{now, Datagram, DatagramState, Outcome, OVER_UD, OVER_UDP};
use crate::base::stats::Counter;
use crate::protocol::datagram::*;
use crate::rdma::scoped;
use crate::sys::prelude::*;
use crate::sys::socket::Packet;
use crate::sys::verbs::{NetworkType, Polled, UdPacket};
use crate::sys::work::Work;
use core::net::{IpAddr, SocketAddr};
use core::ops::{Deref, DerefMut};
use core::sync::atomic::Ordering::*;
use kernel::sync::{Arc, MutexGuard};

/// The most that one holder of the lock takes from UDP, and from each queue pair.
const BUDGET: usize = 128;
/// The most control messages that wait for the work item.
const MAX_CONTROL_MESSAGES: usize = 1024;
/// What the hop limit reads as where the fabric has none.
const NO_HOPS: u8 = 64;

/// The socket's lock, held. Letting go of it tells whoever must know of what has changed.
pub(super) struct DatagramGuard<'a> {
    socket: &'a Arc<Datagram>,
    state: MutexGuard<'a, DatagramState>,
    /// [`Datagram::arrivals`], when the lock was taken.
    arrivals: u32,
    /// Whether the work item has something to do.
    pub(super) needs_upkeep: bool,
}

impl Deref for DatagramGuard<'_> {
    type Target = DatagramState;

    fn deref(&self) -> &DatagramState {
        &self.state
    }
}

impl DerefMut for DatagramGuard<'_> {
    fn deref_mut(&mut self) -> &mut DatagramState {
        &mut self.state
    }
}

impl Drop for DatagramGuard<'_> {
    fn drop(&mut self) {
        let (socket, state) = (self.socket, &mut *self.state);
        let is_readable = !state.inbox.is_empty();
        socket.is_readable.store(is_readable, Release);
        if is_readable && socket.arrivals.load(Relaxed) != self.arrivals {
            socket.udp.wake_readers();
        }
        let is_congested = state.endpoints.iter().any(|endpoint| endpoint.is_congested);
        if is_congested != socket.is_congested.load(Relaxed) {
            socket.is_congested.store(is_congested, Release);
            if !is_congested {
                socket.udp.write_space();
            }
        }
        let destinations = state.table.all().len();
        if destinations != state.counted {
            let change =
                destinations.wrapping_sub(core::mem::replace(&mut state.counted, destinations));
            socket.namespace.stats.add(Counter::Destinations, change);
        }
        let has_upkeep =
            destinations > 0 || !state.endpoints.is_empty() || socket.news.load(Relaxed) != 0;
        if has_upkeep && !state.is_ticking && !state.is_closed {
            state.is_ticking = true;
            Tick::set(socket, TICK);
        }
        if self.needs_upkeep {
            Work::<Upkeep>::schedule(socket);
        }
    }
}

impl Datagram {
    pub(super) fn lock(self: &Arc<Self>) -> DatagramGuard<'_> {
        let state = self.state.lock();
        DatagramGuard {
            socket: self,
            state,
            arrivals: self.arrivals.load(Relaxed),
            needs_upkeep: false,
        }
    }

    /// Locks the socket and brings it up to date.
    pub(super) fn collect(self: &Arc<Self>) -> DatagramGuard<'_> {
        let mut guard = self.lock();
        if self.news.load(SeqCst) != 0 {
            guard.poll_queues(self.news.swap(0, SeqCst));
        }
        guard
    }
}

impl DatagramGuard<'_> {
    /// Collects from the sources that `news` names.
    pub(super) fn poll_queues(&mut self, news: u32) {
        let (socket, state) = (self.socket, &mut *self.state);
        if state.is_closed {
            return;
        }
        let DatagramState { inbox, control_messages, .. } = state;
        let mut sorter = Sorter { socket, inbox, control_messages };
        let left = socket.owner.charge(|| {
            let over_udp = news & OVER_UDP != 0 && sorter.take_from_udp();
            let over_ud = news & OVER_UD != 0
                && sorter.take_from_endpoints(&mut state.endpoints, &mut state.turn);
            (if over_udp { OVER_UDP } else { 0 }) | if over_ud { OVER_UD } else { 0 }
        });
        if left != 0 {
            socket.news.fetch_or(left, SeqCst);
        }
        // UDP's queue waits behind a pending error, until the program has been told of that.
        let can_go_on = left & OVER_UD != 0 || left != 0 && !socket.udp.has_error();
        self.needs_upkeep |= can_go_on
            || state.control_messages.len() > 0
            || state.endpoints.iter().any(|endpoint| endpoint.pair.is_broken());
    }
}

/// Decides what becomes of each packet.
struct Sorter<'a> {
    socket: &'a Datagram,
    inbox: &'a mut Inbox,
    control_messages: &'a mut Queue<ControlMessage>,
}

impl Sorter<'_> {
    fn deliver(
        &mut self,
        outcome: Outcome,
        label: Label,
        len: usize,
        read: impl FnOnce(&mut KVVec<u8>) -> Result,
    ) {
        let socket = self.socket;
        if self.inbox.push(label, len, socket.udp.buffers().1, read).is_ok() {
            socket.arrivals.store(socket.arrivals.load(Relaxed).wrapping_add(1), Release);
            socket.record(outcome);
        } else {
            socket.udp.count_drop();
            socket.record(Outcome::NoRoom);
        }
    }

    /// A control message that finds no room is as good as lost on the way.
    fn post(&mut self, route: Route, subject: Subject) {
        if self.control_messages.len() >= MAX_CONTROL_MESSAGES
            || self.control_messages.push(ControlMessage { route, subject }).is_err()
        {
            self.socket.count(Counter::DatagramControlDropped);
        }
    }

    /// Returns whether any may be left.
    fn take_from_udp(&mut self) -> bool {
        for _ in 0..BUDGET {
            if self.socket.udp.has_error() {
                break;
            }
            match self.socket.udp.next_packet() {
                Ok(Some(packet)) => {
                    if self.sort_udp(&packet).is_none() {
                        self.socket.count(Counter::DatagramBadHeaders);
                    }
                }
                Ok(None) => {}
                Err(EAGAIN) => return false,
                Err(error) => self.socket.udp.restore_error(error),
            }
        }
        true
    }

    fn sort_udp(&mut self, packet: &Packet) -> Option<()> {
        let mut start = [0; CONTROL_LEN];
        let start = start.get_mut(..packet.len().min(CONTROL_LEN))?;
        packet.read(0, start).ok()?;
        let header = UdpHeader::parse(start)?;
        let network = if packet.is_ipv6() { Network::Ipv6 } else { Network::Ipv4 };
        let origin = Origin::parse_header(network, packet.ip_header())?;
        // An IPv6 packet cannot speak for an IPv4 address.
        if origin.source.is_ipv6() != packet.is_ipv6()
            || origin.destination.is_ipv6() != packet.is_ipv6()
        {
            return None;
        }
        let ([from_port, port], metadata) = (packet.ports(), packet.metadata(&self.socket.udp));
        let from = scoped(origin.source, from_port, metadata.interface);
        let control = match header {
            UdpHeader::Data => None,
            UdpHeader::Hail => Some(Control::Request),
            UdpHeader::Control(control) => Some(control),
        };
        if let Some(control) = control {
            let subject = Subject::Control(control, packet.arrival_interface());
            self.post(Route { peer: from, local: origin.destination }, subject);
        }
        if !matches!(header, UdpHeader::Control(_)) {
            let len = packet.len().saturating_sub(UDP_HEADER_LEN);
            self.deliver(
                Outcome::ReceivedOverUdp,
                Label { origin, from, port, metadata },
                len,
                |bytes| {
                    bytes.resize(len, 0, GFP_MAYFAIL)?;
                    packet.read(UDP_HEADER_LEN, bytes)
                },
            );
        }
        Some(())
    }

    /// Takes one completion from each endpoint in turn, so that none can crowd the others out of
    /// the inbox, and arms those that have no more. Returns whether any may be left.
    fn take_from_endpoints(
        &mut self,
        endpoints: &mut [super::UdEndpoint],
        turn: &mut usize,
    ) -> bool {
        let (udp, count) = (&self.socket.udp, endpoints.len());
        *turn = turn.checked_add(1).filter(|&next| next < count).unwrap_or(0);
        for endpoint in endpoints.iter_mut() {
            (endpoint.is_drained, endpoint.batch) = (false, 0);
        }
        let mut busy = count;
        for _ in 0..BUDGET {
            for index in Iterator::chain(*turn..count, 0..*turn) {
                let Some(endpoint) =
                    endpoints.get_mut(index).filter(|endpoint| !endpoint.is_drained)
                else {
                    continue;
                };
                let (local, interface) = (endpoint.address.ip(), endpoint.pair.port().interface);
                let polled = endpoint.pair.poll(|arrival| {
                    if let Err(counter) = self.sort_ud(&arrival, local, interface) {
                        self.socket.count(counter);
                    }
                });
                match polled {
                    Polled::Received => endpoint.note_packet(udp),
                    Polled::Sent => {}
                    Polled::Nothing => {
                        endpoint.is_congested &= endpoint.is_sound() && !endpoint.has_room(udp);
                        endpoint.is_drained = !endpoint.pair.arm(!endpoint.is_congested);
                        busy = busy.saturating_sub(endpoint.is_drained.into());
                    }
                }
            }
            if busy == 0 {
                return false;
            }
        }
        true
    }

    /// Fails with the counter of the reason for which the packet is dropped.
    fn sort_ud(
        &mut self,
        arrival: &UdPacket<'_>,
        local: IpAddr,
        interface: i32,
    ) -> Result<(), Counter> {
        let (socket, udp) = (self.socket, &self.socket.udp);
        let (header, payload) =
            UdHeader::parse(arrival.bytes).ok_or(Counter::DatagramBadHeaders)?;
        let source = header.source.ip();
        let origin = match arrival.network_type {
            NetworkType::RoceV4 => Origin::parse(Network::Ipv4, arrival.header),
            NetworkType::RoceV6 => Origin::parse(Network::Ipv6, arrival.header),
            // Here the cookie alone vouches for the source.
            NetworkType::InfiniBand => {
                Some(Origin { source, destination: local, hop_limit: NO_HOPS, traffic_class: 0 })
            }
        };
        let origin = origin
            .filter(|origin| (origin.source, origin.destination) == (source, local))
            .ok_or(Counter::DatagramWrongSources)?;
        let from = scoped(source, header.source.port(), interface);
        let route = Route { peer: from, local };
        if header.port != udp.port()
            || header.cookie.expiry(now(), socket.cookie_hash(&route)).is_none()
        {
            return Err(Counter::DatagramsMisdirected);
        }
        // The socket may have connected elsewhere since, or another may now match better.
        if !udp.takes(from, SocketAddr::new(local, header.port), interface) {
            self.post(route, Subject::Stray(header.cookie));
            // In the second case a datagram is taken as if it had come a moment sooner.
            let still_fits = udp.peer().is_none() && [0, interface].contains(&udp.bound_device());
            if !still_fits || header.kind != Kind::Data {
                return Err(Counter::DatagramsMisdirected);
            }
        }
        match header.kind {
            Kind::Probe => {
                let contact = Contact::parse(payload).ok_or(Counter::DatagramBadHeaders)?;
                self.post(route, Subject::Probe(header.cookie, contact));
            }
            Kind::Data => {
                let label =
                    Label { origin, from, port: header.port, metadata: udp.metadata(interface) };
                self.deliver(Outcome::ReceivedOverUd, label, payload.len(), |bytes| {
                    Ok(bytes.extend_from_slice(payload, GFP_MAYFAIL)?)
                });
            }
        }
        Ok(())
    }
}
