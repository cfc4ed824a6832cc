// SPDX-License-Identifier: GPL-2.0

//! The control messages by which leases are won, renewed and withdrawn.

use super::route::scope;
use super::ud_endpoint;
use super::upkeep::Lookups;
use super::{now, Datagram, DatagramState};
use crate::base::params;
use crate::base::stats::Counter;
use crate::protocol::datagram::*;
use crate::protocol::Instant;
use crate::rdma::route::{self, Detour, Passage};
use crate::sys::abi::IPPROTO_UDP;
use crate::sys::hash::siphash;
use crate::sys::net::Netdev;
use crate::sys::prelude::*;
use crate::sys::socket::route::Flow;
use crate::sys::verbs::{zeroed_buffer, AddressHandle};
use core::net::{IpAddr, SocketAddr};
use kernel::sync::Arc;

/// Something for the work item to answer.
#[derive(Clone, Copy)]
pub(super) struct ControlMessage {
    pub(super) route: Route,
    pub(super) subject: Subject,
}

#[derive(Clone, Copy)]
pub(super) enum Subject {
    /// With the interface that it came in on.
    Control(Control, i32),
    /// A probe with a cookie of ours that holds, and its sender's contact.
    Probe(Cookie, Contact),
    /// A UD send with such a cookie, which UDP would no longer give to this socket.
    Stray(Cookie),
}

impl Datagram {
    /// The keyed hash of the cookies that UD sends on a route must carry. One goes only to the
    /// route's peer, over UDP, and to the queue pair that an offer from there named. Each socket
    /// has its own key.
    pub(super) fn cookie_hash<'a>(&'a self, route: &'a Route) -> impl Fn(u64) -> u64 + 'a {
        let ports = (u32::from(route.peer.port()) << 16) | u32::from(self.udp.port());
        move |period| match (route.peer.ip(), route.local) {
            (IpAddr::V4(peer), IpAddr::V4(local)) => siphash(
                self.secret,
                [peer.to_bits(), local.to_bits(), ports, period as u32].as_bytes(),
            ),
            (peer, local) => {
                let bits = |ip| match ip {
                    IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
                    IpAddr::V6(ip) => ip.octets(),
                };
                // Two links may have the same pair of link-local addresses.
                let rest = (u128::from(period) << 64)
                    | (u128::from(scope(route.peer) as u32) << 32)
                    | u128::from(ports);
                siphash(self.secret, [bits(peer), bits(local), rest.to_ne_bytes()].as_flattened())
            }
        }
    }

    /// Sends a control message. If it is lost, the peer or we will ask again.
    /// Returns false if a firewall refused it.
    pub(super) fn tell(&self, route: &Route, control: Control) -> bool {
        // Sending would take a pending error away from the program, or give it a timestamp.
        if self.udp.has_error() || self.udp.stamps_sends() || self.udp.port() == 0 {
            return true;
        }
        let mut bytes = [0; CONTROL_LEN];
        UdpHeader::Control(control).emit(&mut bytes);
        match self.udp.send_from(route.local, route.peer, &bytes) {
            Ok(()) => self.count(Counter::DatagramControlSent),
            // It has done so all the same, for no send fails that way by itself.
            Err(ECONNREFUSED) => self.udp.restore_error(ECONNREFUSED),
            Err(error) => return error != EPERM,
        }
        true
    }

    /// Has the peers of some routes go back to UDP now, and gives up our own leases on them.
    pub(super) fn withdraw(&self, state: &mut DatagramState, affects: impl Fn(&Route) -> bool) {
        for destination in state.table.all().iter_mut().filter(|entry| affects(&entry.route())) {
            let route = destination.route();
            if destination.has_answered() {
                for cookie in Cookie::live(now(), self.cookie_hash(&route)) {
                    self.tell(&route, Control::Withdrawal(cookie));
                }
            }
            destination.reset();
        }
    }

    /// The entry for a route, if the table has it or has room for it.
    pub(super) fn enter<'a>(
        &self,
        state: &'a mut DatagramState,
        route: &Route,
        now: Instant,
    ) -> Option<&'a mut Destination<AddressHandle>> {
        let entry = state.table.enter(route, params::MAX_DESTINATIONS.get() as usize, now);
        if entry.is_none() {
            self.count(Counter::DestinationsRefused);
        }
        entry
    }

    pub(super) fn flow(&self, route: &Route) -> Flow {
        let interface = Some(scope(route.peer)).filter(|&scope| scope != 0);
        Flow {
            local: SocketAddr::new(route.local, self.udp.port()),
            peer: route.peer,
            protocol: IPPROTO_UDP as u8,
            traffic_class: self.udp.traffic_class(route.local.is_ipv6()),
            interface: interface.unwrap_or(self.udp.bound_device()),
        }
    }

    /// Whether a route's datagrams go RDMA's way, and so did one that `came` in on an interface.
    pub(super) fn check_route(
        &self,
        route: &Route,
        netdev: Netdev,
        came: Option<i32>,
    ) -> Result<Passage, Detour> {
        if self.udp.is_protected() {
            return Err(Detour::Secured);
        }
        let passage = route::check(&self.udp, &self.flow(route), netdev)?;
        came.map_or(Ok(()), |interface| passage.check_arrival(interface)).map(|()| passage)
    }

    pub(super) fn answer(
        self: &Arc<Self>,
        lookups: &mut Lookups,
        message: ControlMessage,
    ) -> Option<()> {
        let (route, hash) = (&message.route, self.cookie_hash(&message.route));
        // A fresh cookie is only for a peer that has just come through the firewall.
        let (cookie, came) = match message.subject {
            Subject::Control(_, interface) => (Cookie::fresh(now(), &hash), Some(interface)),
            Subject::Probe(cookie, _) | Subject::Stray(cookie) => (cookie, None),
        };
        let mut contact = || {
            let queue_pair = lookups.provide_endpoint(self, route, came)?;
            Some(Contact { queue_pair, cookie })
        };
        let next = match message.subject {
            Subject::Control(Control::Request, _) => {
                self.tell(route, Control::Offer(contact()?));
                Next::Rest
            }
            Subject::Control(Control::Offer(theirs), _) => {
                let next = self.lock().table.find(route)?.offered(theirs, now());
                Some(next).filter(|&next| next != Next::Rest && contact().is_some())?
            }
            Subject::Probe(_, theirs) if cookie.outlasts_a_lease(now(), &hash) => {
                self.tell(route, Control::Receipt(contact()?, theirs.cookie)).then_some(())?;
                self.enter(&mut self.lock(), route, now())?.introduced(theirs, now())
            }
            Subject::Control(Control::Receipt(theirs, ours), _)
                if ours.expiry(now(), &hash).is_some() =>
            {
                self.lock().table.find(route)?.received(theirs);
                Next::Rest
            }
            Subject::Probe(..) | Subject::Control(Control::Receipt(..), _) => Next::Rest,
            Subject::Control(Control::Withdrawal(theirs), _) => {
                self.lock().table.find(route)?.withdrawn(theirs, now());
                Next::Rest
            }
            Subject::Stray(_) => {
                self.tell(route, Control::Withdrawal(cookie));
                Next::Rest
            }
        };
        match next {
            Next::Rest => Some(()),
            Next::Resolve => lookups.search(self, *route, cookie).ok(),
            Next::Probe => lookups.trace(*route, cookie).ok(),
        }
    }

    /// Sends a probe with a cookie of ours, as long as any datagram that may follow it.
    pub(super) fn probe(self: &Arc<Self>, route: &Route, cookie: Cookie) -> Option<()> {
        let mut guard = self.lock();
        // Completions may be waiting to make room.
        guard.poll_queues(super::OVER_UD);
        let DatagramState { table, endpoints, .. } = &mut *guard;
        let pair = &mut ud_endpoint::find(endpoints, route)?.pair;
        let (path, theirs) = table.find(route)?.probe(now())?;
        let ours = Contact { queue_pair: pair.number(), cookie };
        let mut buffer = zeroed_buffer(path.mtu(), GFP_MAYFAIL).ok()?;
        let (header, payload) = buffer.split_at_mut_checked(UdHeader::wire_len(route.local))?;
        self.header(Kind::Probe, route, theirs).emit(header);
        *payload.first_chunk_mut()? = ours.emit();
        matches!(pair.send(path, theirs.queue_pair, buffer), Ok(None)).then_some(())
    }

    pub(super) fn header(&self, kind: Kind, route: &Route, to: Contact) -> UdHeader {
        let source = SocketAddr::new(route.local, self.udp.port());
        UdHeader { kind, source, port: route.peer.port(), cookie: to.cookie }
    }
}
