// SPDX-License-Identifier: GPL-2.0

//! The control messages by which leases are won, renewed and withdrawn.

use super::route::scope;
use super::station::{self, address_for};
use super::upkeep::Errands;
use super::{expendable, now, Datagram, State};
use crate::params;
use crate::protocol::datagram::*;
use crate::protocol::Instant;
use crate::stats::Counter;
use crate::sys::hash::siphash;
use crate::sys::prelude::*;
use crate::sys::verbs::{zeroed_buffer, Path};
use core::net::{IpAddr, SocketAddr};
use kernel::sync::Arc;

/// Something for the work item to answer.
#[derive(Clone, Copy)]
pub(super) struct Letter {
    pub(super) route: Route,
    pub(super) subject: Subject,
}

#[derive(Clone, Copy)]
pub(super) enum Subject {
    Control(Control),
    /// A probe with the right cookie, and its sender's contact.
    Probe(Contact),
    /// A UD send with the right cookie, which UDP would no longer give to this socket.
    Stray,
}

impl Datagram {
    /// What UD sends on a route must carry. It goes only to the route's peer, over UDP, and to the
    /// queue pair that an offer from there named. Each socket has its own key.
    pub(super) fn cookie(&self, route: &Route) -> Cookie {
        let ports = (u32::from(route.peer.port()) << 16) | u32::from(self.udp.port());
        Cookie(match (route.peer.ip(), route.local) {
            (IpAddr::V4(peer), IpAddr::V4(local)) => {
                siphash(self.secret, [peer.to_bits(), local.to_bits(), ports].as_bytes())
            }
            (peer, local) => {
                let bits = |ip| match ip {
                    IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
                    IpAddr::V6(ip) => ip.octets(),
                };
                // Two links may have the same pair of link-local addresses.
                let rest = (u128::from(scope(route.peer) as u32) << 32) | u128::from(ports);
                siphash(self.secret, [bits(peer), bits(local), rest.to_ne_bytes()].as_flattened())
            }
        })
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
            Err(ECONNREFUSED) => self.restore_error(ECONNREFUSED),
            Err(error) => return error != EPERM,
        }
        true
    }

    /// Has the peers of some routes go back to UDP now, and gives up our own leases on them.
    pub(super) fn withdraw(&self, state: &mut State, affects: impl Fn(&Route) -> bool) {
        for destination in state.table.all().iter_mut().filter(|entry| affects(&entry.route())) {
            let route = destination.route();
            if destination.has_answered() {
                self.tell(&route, Control::Withdrawal(self.cookie(&route)));
            }
            destination.reset();
        }
    }

    /// The entry for a route, if the table has it or has room for it.
    pub(super) fn enter<'a>(
        &self,
        state: &'a mut State,
        route: &Route,
        now: Instant,
    ) -> Option<&'a mut Destination<Path>> {
        let entry = state.table.enter(route, params::MAX_DESTINATIONS.get() as usize, now);
        if entry.is_none() {
            self.count(Counter::DestinationsRefused);
        }
        entry
    }

    /// The MTU of a route's IP packets, unless UD sends must not take it: they would bypass IPsec.
    pub(super) fn open_mtu(&self, route: &Route) -> Option<usize> {
        let interface = Some(scope(route.peer)).filter(|&scope| scope != 0);
        let interface = interface.unwrap_or(self.udp.bound_device());
        let passage = self.udp.passage(route.local, route.peer, interface).ok()?;
        (!passage.is_secured).then_some(passage.mtu)
    }

    /// How the peer of a route can reach us, with the queue pair made if need be.
    fn contact(self: &Arc<Self>, errands: &mut Errands, route: &Route) -> Option<Contact> {
        self.open_mtu(route).filter(|_| !self.udp.stamps_sends())?;
        let queue_pair = errands.provide_station(self, address_for(route))?;
        Some(Contact { queue_pair, cookie: self.cookie(route) })
    }

    pub(super) fn answer(self: &Arc<Self>, errands: &mut Errands, letter: Letter) -> Option<()> {
        let route = &letter.route;
        let next = match letter.subject {
            Subject::Control(Control::Request) => {
                self.tell(route, Control::Offer(self.contact(errands, route)?));
                Next::Rest
            }
            Subject::Control(Control::Offer(contact)) => {
                self.session().table.find(route)?.offered(contact, now())
            }
            Subject::Probe(theirs) => {
                let receipt = Control::Receipt(self.contact(errands, route)?, theirs.cookie);
                self.tell(route, receipt).then_some(())?;
                self.enter(&mut self.session(), route, now())?.introduced(theirs, now())
            }
            Subject::Control(Control::Receipt(contact, cookie)) if cookie == self.cookie(route) => {
                self.session().table.find(route)?.received(contact);
                Next::Rest
            }
            Subject::Control(Control::Receipt(..)) => Next::Rest,
            Subject::Control(Control::Withdrawal(cookie)) => {
                self.session().table.find(route)?.withdrawn(cookie, now());
                Next::Rest
            }
            Subject::Stray => {
                self.tell(route, Control::Withdrawal(self.cookie(route)));
                Next::Rest
            }
        };
        match next {
            Next::Rest => Some(()),
            Next::Resolve => {
                self.contact(errands, route).and_then(|_| errands.search(self, *route).ok())
            }
            Next::Probe => self.contact(errands, route).and_then(|_| self.probe(route)),
        }
    }

    /// Sends a probe as long as any datagram that may follow it.
    pub(super) fn probe(self: &Arc<Self>, route: &Route) -> Option<()> {
        let mut session = self.session();
        // Completions may be waiting to make room.
        session.gather(super::OVER_UD);
        let State { table, stations, .. } = &mut *session;
        let pair = &mut station::find(stations, route)?.pair;
        let (path, theirs) = table.find(route)?.probe(now())?;
        let ours = Contact { queue_pair: pair.number(), cookie: self.cookie(route) };
        let mut buffer = zeroed_buffer(path.mtu(), expendable()).ok()?;
        let (header, payload) = buffer.split_at_mut_checked(UdHeader::wire_len(route.local))?;
        self.header(Kind::Probe, route, theirs).emit(header);
        *payload.first_chunk_mut()? = ours.emit();
        pair.send(path, theirs.queue_pair, buffer).ok()
    }

    pub(super) fn header(&self, kind: Kind, route: &Route, to: Contact) -> UdHeader {
        let source = SocketAddr::new(route.local, self.udp.port());
        UdHeader { kind, source, port: route.peer.port(), cookie: to.cookie }
    }
}
