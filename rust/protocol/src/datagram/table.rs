// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One socket's destinations, and its lease on each.
//!
//! Only sending drives the exchange, so an idle socket is silent and needs no timer but for ageing.

use super::super::time::{Instant, Span};
use super::header::{Contact, Cookie};
use core::net::{IpAddr, SocketAddr};
use core::ops::DerefMut;

/// The age at which a sender starts to renew a lease.
pub const RENEWAL: Span = Span::seconds(1);
/// How long a lease lasts, from when the probe that won it was sent.
pub const LEASE: Span = Span::seconds(2);
/// The least time between two requests. Without a lease it doubles each time, up to the most.
pub const RETRY: Span = Span::millis(200);
const MAX_RETRY: Span = RETRY.times(16);

/// The two ends of a flow, less the socket's own port. IPv4 is spelt as IPv4.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    /// With a scope if it is link-local.
    pub peer: SocketAddr,
    /// The socket's address towards the peer.
    pub local: IpAddr,
}

/// What the caller must do next for a destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Next {
    /// Nothing.
    Rest,
    /// Find the path, give it to [`Destination::resolved`], and probe.
    Resolve,
    /// Send what [`Destination::probe`] says.
    Probe,
}

/// What a socket knows of one route. `P` is the path through the fabric.
#[derive(Debug)]
pub struct Destination<P> {
    route: Route,
    contact: Option<Contact>,
    /// The contact that the last receipt has proven. Its cookie may be older than that of `contact`.
    leased: Option<Contact>,
    path: Option<P>,
    /// When the last probe was sent, if that awaits its receipt.
    probed: Option<Instant>,
    /// When the last probe that got its receipt was sent.
    proven: Option<Instant>,
    /// Whether a request awaits its offer. Any other offer is ignored.
    asked: bool,
    next_request: Instant,
    retry_interval: Span,
    /// When we last sent on it, and when either side last did anything.
    sent: Option<Instant>,
    used: Instant,
}

impl<P> Destination<P> {
    fn new(route: Route, now: Instant) -> Self {
        Self {
            route,
            contact: None,
            leased: None,
            path: None,
            probed: None,
            proven: None,
            asked: false,
            next_request: now,
            retry_interval: RETRY,
            sent: None,
            used: now,
        }
    }

    /// Whose entry it is.
    pub fn route(&self) -> Route {
        self.route
    }

    /// Whether the peer has taken part in an exchange, and so may hold a lease on us.
    pub fn has_answered(&self) -> bool {
        self.contact.is_some()
    }

    fn is_younger(&self, age: Span, now: Instant) -> bool {
        self.proven.is_some_and(|proven| now.since(proven) < age)
    }

    /// Where to send by UD, if that is allowed now.
    pub fn lease(&self, now: Instant) -> Option<(&P, Contact)> {
        self.path.as_ref().zip(self.leased).filter(|_| self.is_younger(LEASE, now))
    }

    /// Notes that a datagram is being sent. Returns whether a request must go with it. One that comes
    /// a whole lease after the last does not ask, since the next may well be as late.
    pub fn sending(&mut self, now: Instant) -> bool {
        self.used = now;
        let is_lone = self.sent.replace(now).is_some_and(|sent| now.since(sent) >= LEASE);
        if is_lone && self.lease(now).is_none()
            || self.is_younger(RENEWAL, now)
            || now < self.next_request
        {
            return false;
        }
        (self.asked, self.next_request) = (true, now.after(self.retry_interval));
        if !self.is_younger(LEASE, now) {
            self.retry_interval = self.retry_interval.times(2).min(MAX_RETRY);
        }
        true
    }

    fn has_queue_pair(&self, number: u32) -> bool {
        self.contact.is_some_and(|contact| contact.queue_pair == number)
    }

    /// Takes a contact. Another queue pair ends the lease, and a new cookie alone does not.
    fn learn(&mut self, contact: Contact) {
        if !self.has_queue_pair(contact.queue_pair) {
            self.proven = None;
        }
        if self.contact.replace(contact) != Some(contact) {
            self.probed = None;
        }
    }

    /// An offer has come. Without a lease the path is found afresh, since it may be what failed.
    pub fn offered(&mut self, contact: Contact, now: Instant) -> Next {
        if !core::mem::take(&mut self.asked) {
            return Next::Rest;
        }
        self.learn(contact);
        self.lease(now).map_or(Next::Resolve, |_| Next::Probe)
    }

    /// The peer's probe has come, with its contact. A new peer is probed in turn, so that one
    /// exchange serves both directions.
    pub fn introduced(&mut self, contact: Contact, now: Instant) -> Next {
        self.used = now;
        if self.has_queue_pair(contact.queue_pair) {
            return Next::Rest;
        }
        self.learn(contact);
        Next::Resolve
    }

    /// The search for a path has ended.
    pub fn resolved(&mut self, path: Option<P>) {
        (self.path, self.probed) = (path, None);
        if self.path.is_none() {
            self.proven = None;
        }
    }

    /// Where to send a probe, which the caller does now.
    pub fn probe(&mut self, now: Instant) -> Option<(&P, Contact)> {
        let target = self.path.as_ref().zip(self.contact)?;
        self.probed = Some(now);
        Some(target)
    }

    /// A receipt has come, and the caller has checked that it holds our own cookie.
    pub fn received(&mut self, contact: Contact) {
        if let Some(probed) = self.probed.take_if(|_| self.contact == Some(contact)) {
            (self.leased, self.proven, self.retry_interval) = (Some(contact), Some(probed), RETRY);
            self.next_request = self.next_request.min(probed.after(RENEWAL));
        }
    }

    /// A withdrawal has come. If it is genuine, the next datagram goes over UDP and asks again.
    pub fn withdrawn(&mut self, cookie: Cookie, now: Instant) {
        if [self.contact, self.leased].into_iter().flatten().any(|contact| contact.cookie == cookie)
        {
            *self = Self { used: self.used, ..Self::new(self.route, now) };
        }
    }

    /// A firewall has refused the request. No offer may then win a lease, which would bypass it.
    pub fn barred(&mut self) {
        self.asked = false;
        self.reset();
    }

    /// Gives up the lease and the path, for a reason on this side.
    pub fn reset(&mut self) {
        (self.contact, self.path, self.probed, self.proven) = (None, None, None, None);
        self.leased = None;
    }
}

/// A vector whose growth may fail.
pub trait Slots<T>: Default + DerefMut<Target = [T]> {
    /// Inserts at an index of at most the length, if there is memory.
    fn try_insert(&mut self, index: usize, value: T) -> Option<()>;
    /// Keeps the values for which `keep` says so, in their order.
    fn keep(&mut self, keep: impl FnMut(&mut T) -> bool);
}

/// The destinations, sorted by route. When it is full a new one stays on UDP until an old one has
/// aged, so that a crowd of newcomers cannot take the leases of those that are at work.
#[derive(Default)]
pub struct Table<S>(S);

impl<P, S: Slots<Destination<P>> + DerefMut<Target = [Destination<P>]>> Table<S> {
    /// All of them.
    pub fn all(&mut self) -> &mut [Destination<P>] {
        &mut self.0
    }

    fn search(&self, route: &Route) -> Result<usize, usize> {
        self.0.binary_search_by(|destination| destination.route.cmp(route))
    }

    /// The entry for a route, if there is one.
    pub fn find(&mut self, route: &Route) -> Option<&mut Destination<P>> {
        let index = self.search(route).ok()?;
        self.0.get_mut(index)
    }

    /// The entry for a route, which is made if there are fewer than `limit`.
    pub fn enter(
        &mut self,
        route: &Route,
        limit: usize,
        now: Instant,
    ) -> Option<&mut Destination<P>> {
        let index = match self.search(route) {
            Ok(index) => index,
            Err(_) if self.0.len() >= limit => return None,
            Err(index) => {
                self.0.try_insert(index, Destination::new(*route, now)).map(|()| index)?
            }
        };
        self.0.get_mut(index)
    }

    /// Removes the entries for which `gone` says so.
    pub fn remove(&mut self, mut gone: impl FnMut(&Destination<P>) -> bool) {
        self.0.keep(|destination| !gone(destination));
        if self.0.is_empty() {
            self.0 = S::default();
        }
    }

    /// Removes the entries that neither side has used for `idle`, or for a lease if that is longer.
    pub fn age(&mut self, idle: Span, now: Instant) {
        self.remove(|destination| now.since(destination.used) >= idle.max(LEASE));
    }
}
