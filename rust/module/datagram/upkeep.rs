// SPDX-License-Identifier: GPL-2.0

//! The work item: it makes endpoints, finds paths, ages both, and tears everything down.

use super::ud_endpoint::{self, address_for, UdEndpoint, Watch};
use super::{now, Datagram, DatagramState, OVER_UD};
use crate::base::params;
use crate::base::stats::Counter;
use crate::protocol::datagram::{Contact, Control, Cookie, Route};
use crate::protocol::{Instant, Span};
use crate::rdma::route::{Finding, Trace};
use crate::sys::cm::Resolver;
use crate::sys::prelude::*;
use crate::sys::task;
use crate::sys::work::{Job, Work};
use core::net::SocketAddr;
use kernel::sync::Arc;

/// The most queue pairs of one socket. Further local addresses stay on UDP.
const MAX_UD_ENDPOINTS: usize = 16;
/// The most paths that one socket looks for at once, and the most routes that it traces.
const MAX_SEARCHES: usize = 256;
/// The most control messages that one run answers before it looks for datagrams again.
const BUDGET: usize = 32;
pub(super) const TICK: Span = Span::seconds(1);
/// For how long an address whose queue pair has failed, or could not be made, stays on UDP.
const PAUSE: Span = Span::seconds(1);
/// How long a closed socket waits for its last sends to leave.
const FLUSH: Span = Span::seconds(5);
/// The lowest number that a contact may have.
const FIRST_QUEUE_PAIR: u32 = 2;
/// What RoCE adds to a UD send, with IPv6.
const ROCE_OVERHEAD: usize = 72;

/// A search for the path of a route.
struct Search {
    route: Route,
    /// Ours, for the probe that follows.
    cookie: Cookie,
    resolver: Resolver<Watch>,
    watch: Arc<Watch>,
    /// The traffic class that the path is asked for with.
    class: u8,
    has_address: bool,
}

/// A probe that waits until the route's packets have been seen to go RDMA's way. That is checked
/// for every lease, so a new route or rule ends the last one.
struct Tracing {
    route: Route,
    cookie: Cookie,
    trace: Trace,
    due: Instant,
}

/// What only the work item uses.
#[derive(Default)]
pub(super) struct Lookups {
    searches: KVVec<Search>,
    tracings: KVVec<Tracing>,
    /// Until when the sends of a closed socket may take.
    flush_deadline: Option<Instant>,
    /// The addresses that are paused, and until when.
    paused: KVec<(SocketAddr, Instant)>,
}

impl Lookups {
    fn pause(&mut self, address: SocketAddr) {
        if self.paused.len() == MAX_UD_ENDPOINTS {
            drop(self.paused.remove(0));
        }
        // Without the memory, it is merely tried again sooner.
        let _ = self.paused.push((address, now().after(PAUSE)), GFP_MAYFAIL);
    }

    /// The number of the queue pair for a route, which is made if there is none. It is `None` if
    /// RDMA must not stand in for the route, or for a message that `came` in on an interface.
    pub(super) fn provide_endpoint(
        &mut self,
        socket: &Arc<Datagram>,
        route: &Route,
        came: Option<i32>,
    ) -> Option<u32> {
        if socket.udp.stamps_sends() {
            return None;
        }
        let allows =
            |netdev| socket.check_route(route, netdev, came).map(drop).map_err(|_| EHOSTUNREACH);
        let (address, mut guard) = (address_for(route), socket.lock());
        if let Some(endpoint) =
            guard.endpoints.iter_mut().find(|endpoint| endpoint.address == address)
        {
            allows(endpoint.netdev).ok()?;
            endpoint.used = now();
            return endpoint.is_sound().then(|| endpoint.pair.number());
        }
        self.paused.retain(|&mut (_, until)| now() < until);
        if guard.endpoints.len() >= MAX_UD_ENDPOINTS
            || self.paused.iter().any(|&(paused, _)| paused == address)
        {
            return None;
        }
        guard.endpoints.reserve(1, GFP_MAYFAIL).ok()?;
        drop(guard);
        let endpoint = UdEndpoint::open(socket, address, allows);
        // One peer's route says nothing of the address.
        if endpoint.as_ref().is_err_and(|&error| error != EHOSTUNREACH) {
            self.pause(address);
        }
        let endpoint = endpoint.ok()?;
        let number = endpoint.pair.number();
        let mut guard = socket.lock();
        let refused = guard.endpoints.push_within_capacity(endpoint);
        // A packet for an earlier holder of its number may have used its arming up.
        guard.poll_queues(OVER_UD);
        drop(guard);
        refused.ok().map(|()| number)
    }

    /// Starts to look for a route's path, unless that is under way.
    pub(super) fn search(
        &mut self,
        socket: &Arc<Datagram>,
        route: Route,
        cookie: Cookie,
    ) -> Result {
        if self.searches.len() >= MAX_SEARCHES
            || self.searches.iter().any(|search| search.route == route)
        {
            return Err(EALREADY);
        }
        let watch = Watch::new(socket)?;
        let mut resolver = Resolver::new(socket.udp.net(), watch.clone(), address_for(&route))?;
        let class = socket.udp.traffic_class(route.local.is_ipv6());
        resolver.configure(params::traffic_class(class), 0);
        resolver.resolve_address(route.peer)?;
        Ok(self.searches.push(
            Search { route, cookie, resolver, watch, class, has_address: false },
            GFP_MAYFAIL,
        )?)
    }

    /// Starts to trace a route, and then to probe it, unless that is under way.
    pub(super) fn trace(&mut self, route: Route, cookie: Cookie) -> Result {
        if self.tracings.len() >= MAX_SEARCHES
            || self.tracings.iter().any(|other| other.route == route)
        {
            return Err(EALREADY);
        }
        let due = now();
        Ok(self
            .tracings
            .push(Tracing { route, cookie, trace: Trace::new(due), due }, GFP_MAYFAIL)?)
    }

    fn advance(&mut self, socket: &Arc<Datagram>) {
        let mut searches = core::mem::take(&mut self.searches);
        searches.retain(|search| search.advance(socket, self));
        self.searches = searches;
        self.tracings.retain(|tracing| now() < tracing.due || tracing.advance(socket));
        if let Some(due) = self.tracings.iter().map(|tracing| tracing.due).min() {
            let mut guard = socket.lock();
            if !guard.is_closed {
                guard.is_ticking = true;
                Tick::set(socket, due.since(now()).min(TICK));
            }
        }
    }
}

impl Tracing {
    /// Returns whether it goes on.
    fn advance(&mut self, socket: &Arc<Datagram>) -> bool {
        let route = &self.route;
        let netdev =
            ud_endpoint::find(&mut socket.lock().endpoints, route).map(|endpoint| endpoint.netdev);
        let Some(netdev) = netdev else { return false };
        // Every peer ignores a receipt that is not for a cookie of its own.
        let provoke = || {
            socket.tell(
                route,
                Control::Receipt(
                    Contact { queue_pair: FIRST_QUEUE_PAIR, cookie: Cookie(0) },
                    Cookie(0),
                ),
            );
        };
        match self.trace.look(
            (&socket.udp, &socket.owner),
            (&socket.flow(route), netdev),
            now(),
            provoke,
        ) {
            Ok(Finding::Later(due)) => {
                self.due = due;
                return true;
            }
            Ok(Finding::Shared(_)) => drop(socket.probe(route, self.cookie)),
            Err(_) => {
                socket.lock().table.find(route).into_iter().for_each(|entry| entry.resolved(None))
            }
        }
        false
    }
}

impl Search {
    /// Takes the next step if its time has come. Returns whether there are more.
    fn advance(&mut self, socket: &Arc<Datagram>, lookups: &mut Lookups) -> bool {
        let mut has_failed = self.watch.has(Watch::FAILED);
        if !has_failed && !self.has_address && self.watch.has(Watch::ADDRESS_RESOLVED) {
            self.has_address = true;
            has_failed = self.resolver.resolve_route().is_err();
        }
        if !has_failed && !self.watch.has(Watch::ROUTE_RESOLVED) {
            return true;
        }
        let route = &self.route;
        let mut guard = socket.lock();
        let endpoint = ud_endpoint::find(&mut guard.endpoints, route).filter(|_| !has_failed);
        let mtu = endpoint
            .and_then(|endpoint| Some(socket.check_route(route, endpoint.netdev, None).ok()?.mtu));
        // An option that changes after this ends the lease, under the same lock.
        let ipv6 = route.local.is_ipv6();
        let mtu = mtu.filter(|_| socket.udp.traffic_class(ipv6) == self.class);
        let hop_limit = socket.udp.hop_limit(ipv6);
        let DatagramState { table, endpoints, .. } = &mut *guard;
        let path = ud_endpoint::find(endpoints, route).zip(mtu).and_then(|(endpoint, mtu)| {
            let path = self.resolver.path(&endpoint.pair, hop_limit).ok()?;
            // rdma_cm knows the link's MTU, but not the route's. A packet's length is padded to 4.
            let is_ip = !endpoint.pair.port().is_infiniband;
            Some(if is_ip { path.narrowed(mtu.saturating_sub(ROCE_OVERHEAD) & !3) } else { path })
        });
        if path.is_some() {
            // Without the memory, the next request begins again.
            let _ = lookups.trace(*route, self.cookie);
        }
        if let Some(destination) = table.find(route) {
            destination.resolved(path);
        }
        false
    }
}

impl Datagram {
    /// Takes out an endpoint that is broken or has long been idle. No peer has a lease on an idle one,
    /// and we have none through it, since both take an exchange.
    fn retire_one(self: &Arc<Self>) -> Option<UdEndpoint> {
        let (mut guard, idle, now) = (self.lock(), idle_time(), now());
        let is_over =
            |endpoint: &UdEndpoint| !endpoint.is_sound() || now.since(endpoint.used) >= idle;
        let index = guard.endpoints.iter().position(is_over)?;
        let endpoint = guard.endpoints.remove(index).ok()?;
        // The paths hold the device too.
        self.withdraw(&mut guard, |route| address_for(route) == endpoint.address);
        Some(endpoint)
    }

    fn keep_up(self: &Arc<Self>, lookups: &mut Lookups) {
        drop(self.collect());
        while let Some(endpoint) = self.retire_one() {
            // Only an endpoint keeps the module's unloading waiting for a search.
            lookups.searches.retain(|search| address_for(&search.route) != endpoint.address);
            if endpoint.pair.is_broken() {
                self.count(Counter::DatagramPairFailures);
                lookups.pause(endpoint.address);
            }
        }
        for _ in 0..BUDGET {
            let Some(message) = self.lock().control_messages.pop() else { break };
            self.answer(lookups, message);
        }
        lookups.advance(self);
        let mut guard = self.lock();
        guard.needs_upkeep = guard.control_messages.len() > 0;
    }

    /// Lets the last sends of a closed socket leave, and destroys its RDMA objects.
    fn tear_down(self: &Arc<Self>, lookups: &mut Lookups) {
        let deadline = lookups.flush_deadline.unwrap_or(now().after(FLUSH));
        *lookups = Lookups { flush_deadline: Some(deadline), ..Lookups::default() };
        let mut guard = self.lock();
        guard.table.remove(|_| true);
        let mut endpoints = core::mem::take(&mut guard.endpoints);
        drop(guard);
        endpoints.retain(|endpoint| now() < deadline && endpoint.is_flushing());
        // A completion brings the work item back, and else the timer does.
        let mut guard = self.lock();
        if endpoints.is_empty() {
            Work::<Tick>::cancel(self);
        } else {
            Tick::set(self, deadline.since(now()));
        }
        guard.endpoints = endpoints;
    }
}

fn idle_time() -> Span {
    Span::seconds(params::DESTINATION_IDLE.get().into())
}

pub(super) struct Upkeep;

impl Job for Upkeep {
    type Owner = Datagram;

    fn work(socket: &Datagram) -> Option<&Work<Self>> {
        Some(&socket.work)
    }

    fn run(socket: Arc<Datagram>) {
        let lookups = &mut *socket.lookups.lock();
        let is_closed = socket.lock().is_closed;
        if is_closed {
            socket.tear_down(lookups);
        } else {
            socket.owner.charge(|| socket.keep_up(lookups));
        }
    }
}

/// The timer, which runs only while the socket has a destination, an endpoint or something uncollected.
pub(super) struct Tick;

impl Tick {
    pub(super) fn set(socket: &Arc<Datagram>, after: Span) {
        Work::<Self>::schedule_in(socket, task::jiffies(after.0));
    }
}

impl Job for Tick {
    type Owner = Datagram;

    fn work(socket: &Datagram) -> Option<&Work<Self>> {
        Some(&socket.timer)
    }

    fn run(socket: Arc<Datagram>) {
        let mut guard = socket.lock();
        (guard.is_ticking, guard.needs_upkeep) = (false, true);
        if guard.is_closed {
            return;
        }
        guard.table.age(idle_time(), now());
        // This finds what is not signalled: completed sends, and failures.
        guard.poll_queues(OVER_UD);
        for endpoint in guard.endpoints.iter_mut() {
            let _ = socket.owner.charge(|| endpoint.refill(&socket.udp));
            // If the device is stuck, those who poll must find out that UDP will do.
            endpoint.is_congested = false;
        }
    }
}
