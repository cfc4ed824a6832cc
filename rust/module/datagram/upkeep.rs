// SPDX-License-Identifier: GPL-2.0

//! The work item: it makes stations, finds paths, ages both, and tears everything down.

use super::station::{self, address_for, Station, Watch};
use super::{expendable, now, Datagram, State, OVER_UD};
use crate::params;
use crate::protocol::datagram::{Route, LEASE};
use crate::protocol::{Instant, Span};
use crate::stats::Counter;
use crate::sys::cm::Resolver;
use crate::sys::prelude::*;
use crate::sys::task::{self, Until};
use crate::sys::verbs::Polled;
use crate::sys::work::{Job, Work};
use core::net::SocketAddr;
use core::sync::atomic::Ordering::SeqCst;
use kernel::sync::Arc;

/// The most queue pairs of one socket. Further local addresses stay on UDP.
const MAX_STATIONS: usize = 16;
/// The most paths that one socket looks for at once.
const MAX_SEARCHES: usize = 256;
/// The most letters that one run answers before it looks for datagrams again.
const BUDGET: usize = 32;
const TICK: Span = Span::seconds(1);
/// For how long an address whose queue pair has failed, or could not be made, stays on UDP.
const PAUSE: Span = Span::seconds(1);
/// How long a closed socket waits for its last sends to leave.
const FLUSH: Span = Span::seconds(5);
/// What RoCE adds to a UD send, with IPv6.
const ROCE_OVERHEAD: usize = 72;

/// A search for the path of a route.
struct Search {
    route: Route,
    resolver: Resolver<Watch>,
    watch: Arc<Watch>,
    /// The traffic class that the path is asked for with.
    class: u8,
    has_address: bool,
}

/// What only the work item uses.
#[derive(Default)]
pub(super) struct Errands {
    searches: KVVec<Search>,
    /// The addresses that are paused, and until when.
    paused: KVec<(SocketAddr, Instant)>,
}

impl Errands {
    fn pause(&mut self, address: SocketAddr) {
        if self.paused.len() == MAX_STATIONS {
            drop(self.paused.remove(0));
        }
        // Without the memory, it is merely tried again sooner.
        let _ = self.paused.push((address, now().after(PAUSE)), expendable());
    }

    /// The number of the queue pair for an address, which is made if there is none.
    pub(super) fn provide_station(
        &mut self,
        socket: &Arc<Datagram>,
        address: SocketAddr,
    ) -> Option<u32> {
        let mut session = socket.session();
        if let Some(station) =
            session.stations.iter_mut().find(|station| station.address == address)
        {
            station.used = now();
            return station.is_sound().then(|| station.pair.number());
        }
        self.paused.retain(|&mut (_, until)| now() < until);
        if session.stations.len() >= MAX_STATIONS
            || self.paused.iter().any(|&(paused, _)| paused == address)
        {
            return None;
        }
        session.stations.reserve(1, expendable()).ok()?;
        drop(session);
        let station = Station::open(socket, address).inspect_err(|_| self.pause(address)).ok()?;
        let number = station.pair.number();
        let mut session = socket.session();
        let refused = session.stations.push_within_capacity(station);
        // A packet for an earlier holder of its number may have used its arming up.
        session.gather(OVER_UD);
        drop(session);
        refused.ok().map(|()| number)
    }

    /// Starts to look for a route's path, unless that is under way.
    pub(super) fn search(&mut self, socket: &Arc<Datagram>, route: Route) -> Result {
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
        Ok(self
            .searches
            .push(Search { route, resolver, watch, class, has_address: false }, expendable())?)
    }
}

impl Search {
    /// Takes the next step if its time has come. Returns whether there are more.
    fn advance(&mut self, socket: &Arc<Datagram>) -> bool {
        let mut has_failed = self.watch.has(Watch::FAILED);
        if !has_failed && !self.has_address && self.watch.has(Watch::ADDRESS_RESOLVED) {
            self.has_address = true;
            has_failed = self.resolver.resolve_route().is_err();
        }
        if !has_failed && !self.watch.has(Watch::ROUTE_RESOLVED) {
            return true;
        }
        let route = &self.route;
        let mtu = socket.open_mtu(route).filter(|_| !has_failed);
        let mut session = socket.session();
        // An option that changes after this ends the lease, under the same lock.
        let ipv6 = route.local.is_ipv6();
        let mtu = mtu.filter(|_| socket.udp.traffic_class(ipv6) == self.class);
        let hop_limit = socket.udp.hop_limit(ipv6);
        let State { table, stations, .. } = &mut *session;
        let path = station::find(stations, route).zip(mtu).and_then(|(station, mtu)| {
            let path = self.resolver.path(&station.pair, hop_limit).ok()?;
            // rdma_cm knows the link's MTU, but not the route's. A packet's length is padded to 4.
            let is_ip = !station.pair.port().is_infiniband;
            Some(if is_ip { path.narrowed(mtu.saturating_sub(ROCE_OVERHEAD) & !3) } else { path })
        });
        if let Some(destination) = table.find(route) {
            destination.resolved(path);
        }
        drop(session);
        socket.probe(route);
        false
    }
}

impl Datagram {
    /// Takes out a station that is broken or has long been idle. No peer has a lease on an idle one,
    /// and we have none through it, since both take an exchange.
    fn retire_one(self: &Arc<Self>) -> Option<Station> {
        let (mut session, idle, now) = (self.session(), idle_time(), now());
        let is_over = |station: &Station| !station.is_sound() || now.since(station.used) >= idle;
        let index = session.stations.iter().position(is_over)?;
        let station = session.stations.remove(index).ok()?;
        // The paths hold the device too.
        self.withdraw(&mut session, |route| address_for(route) == station.address);
        Some(station)
    }

    fn keep_up(self: &Arc<Self>, errands: &mut Errands) {
        drop(self.collect());
        while let Some(station) = self.retire_one() {
            // Only a station keeps the module's unloading waiting for a search.
            errands.searches.retain(|search| address_for(&search.route) != station.address);
            if station.pair.is_broken() {
                self.count(Counter::DatagramPairFailures);
                errands.pause(station.address);
            }
        }
        for _ in 0..BUDGET {
            let Some(letter) = self.session().letters.pop() else { break };
            self.answer(errands, letter);
        }
        errands.searches.retain(|search| search.advance(self));
        let mut session = self.session();
        session.needs_upkeep = session.letters.len() > 0;
    }

    /// Lets the last sends of a closed socket leave, and destroys its RDMA objects.
    fn tear_down(self: &Arc<Self>, errands: &mut Errands) {
        *errands = Errands::default();
        let mut session = self.session();
        session.table.remove(|_| true);
        let stations = core::mem::take(&mut session.stations);
        drop(session);
        // Completions now wake this thread, and do not schedule it again.
        self.attendants.fetch_add(1, SeqCst);
        let deadline = now().after(FLUSH);
        for mut station in stations {
            while station.is_sound() && station.pair.unsent().0 > 0 && now() < deadline {
                self.news.store(0, SeqCst);
                if station.pair.poll(|_| {}) == Polled::Nothing && !station.pair.arm(false) {
                    let jiffies = task::jiffies(deadline.since(now()).0);
                    let is_ready = || self.news.load(SeqCst) != 0;
                    task::sleep([Some(&self.sleepers), None], Until::Woken, jiffies, is_ready);
                }
            }
        }
    }
}

fn idle_time() -> Span {
    Span::seconds(params::DESTINATION_IDLE.get().into()).max(LEASE)
}

pub(super) struct Upkeep;

impl Job for Upkeep {
    type Owner = Datagram;

    fn work(socket: &Datagram) -> &Work<Self> {
        &socket.work
    }

    fn run(socket: Arc<Datagram>) {
        let errands = &mut *socket.errands.lock();
        let is_closed = socket.session().is_closed;
        if is_closed {
            socket.tear_down(errands);
        } else {
            socket.cgroup.charge(|| socket.keep_up(errands));
        }
    }
}

/// The timer, which runs only while the socket has a destination, a station or something uncollected.
pub(super) struct Tick;

impl Tick {
    pub(super) fn set(socket: &Arc<Datagram>) {
        Work::<Self>::schedule_in(socket, task::jiffies(TICK.0));
    }
}

impl Job for Tick {
    type Owner = Datagram;

    fn work(socket: &Datagram) -> &Work<Self> {
        &socket.timer
    }

    fn run(socket: Arc<Datagram>) {
        let mut session = socket.session();
        session.is_ticking = false;
        session.table.age(idle_time(), now());
        // This finds what is not signalled: completed sends, and failures.
        session.gather(OVER_UD);
        for station in session.stations.iter_mut() {
            let _ = socket.cgroup.charge(|| station.stock(&socket.udp));
            // If the device is stuck, those who poll must find out that UDP will do.
            station.is_congested = false;
        }
        session.needs_upkeep = true;
    }
}
