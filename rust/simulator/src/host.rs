// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The kernel's part: the connection's lock, its worker, and who is woken when.
//!
//! Nobody is woken without one of the reasons that `Endpoint` documents. A wake-up that is missed
//! would often be made good by the next timer, so it is also caught in the act: whoever looks at
//! the connection without having been called must find nothing to do.

use crate::fabric::Fabric;
use crate::nic::{Device, Nic, SimLink};
use crate::random::{delay, Chance};
use crate::scenario::{memory_limit, Machine};
use crate::scheduler::{earlier, now, sleep, trace, Bell};
use sdp_protocol::{Endpoint, Failure, Instant, News, Readiness, Settings, Span};
use std::cell::{Cell, RefCell};
use std::rc::Rc;

/// Each message that is kept for a replay has its buffer, however short it is.
const KEPT_BUFFERS: usize = 64;

pub struct Host {
    pub machine: Machine,
    pub nic: Rc<Nic>,
    pub endpoint: RefCell<Endpoint<SimLink>>,
    pub settings: Cell<Settings>,
    /// Where blocked calls wait, and how often they have been woken.
    pub calls: Rc<Bell>,
    pub wakes: Cell<u64>,
    /// Where `poll` waits, what it reports, and whether epoll has an edge for either direction.
    pub pollers: Bell,
    pub readiness: Cell<Readiness>,
    pub unfetched: Cell<bool>,
    pub read_edge: Cell<bool>,
    pub write_edge: Cell<bool>,
    /// Whether a fatal signal is pending for every thread.
    pub killed: Cell<bool>,
    pub destroyed: Cell<bool>,
    deadline: Cell<Option<Instant>>,
    /// The memory of the connection before any traffic.
    resting_memory: usize,
}

impl Host {
    pub fn new(machine: Machine, nic: Rc<Nic>) -> Rc<Self> {
        Self::waking(machine, nic, Rc::default())
    }

    /// One whose `calls` may also be waiting for something else.
    pub fn waking(machine: Machine, nic: Rc<Nic>, calls: Rc<Bell>) -> Rc<Self> {
        let device = nic.device.get();
        nic.device.set(Device { failed_allocations: Chance::NEVER, ..device });
        let link = SimLink(nic.clone());
        let endpoint = Endpoint::make(link, machine.config, machine.settings, now(), |it| it);
        nic.device.set(device);
        Rc::new(Self {
            endpoint: RefCell::new(endpoint.expect("an endpoint")),
            settings: Cell::new(machine.settings),
            calls,
            wakes: Cell::new(0),
            pollers: Bell::default(),
            readiness: Cell::default(),
            unfetched: Cell::new(false),
            read_edge: Cell::new(false),
            write_edge: Cell::new(false),
            killed: Cell::new(false),
            destroyed: Cell::new(false),
            deadline: Cell::new(None),
            resting_memory: nic.memory.get(),
            machine,
            nic,
        })
    }

    /// Runs `action` under the connection's lock.
    pub fn locked<T>(&self, action: impl FnOnce(&mut Endpoint<SimLink>) -> T) -> T {
        let endpoint = &mut *self.endpoint.borrow_mut();
        let observe = |endpoint: &Endpoint<SimLink>| {
            let (posted, readiness) = (self.nic.sends.borrow().len(), endpoint.readiness());
            (posted, readiness, endpoint.state(), endpoint.is_finished())
        };
        let before = (!self.is_called_for()).then(|| observe(endpoint));
        self.nic.interrupted.set(false);
        let queued = endpoint.queued();
        if endpoint.advance(now()) > 0 {
            self.wake_calls();
        }
        let arrival = endpoint.queued() > queued && endpoint.failure().is_none();
        // An allocation that succeeds at last is news without a cause.
        if self.nic.device.get().failed_allocations == Chance::NEVER {
            let unchanged = before.is_none_or(|before| before == observe(endpoint));
            assert!(unchanged, "{} slept on {before:?}, {:?}", self.nic.name, observe(endpoint));
        }
        let result = action(endpoint);
        let news = self.publish(endpoint);
        assert!(news.readable || !arrival, "{} has data, and no news of it", self.nic.name);
        result
    }

    /// Tries the endpoint's fast path, which must leave nothing to be done.
    pub fn briefly(&self, action: impl FnOnce(&mut Endpoint<SimLink>) -> bool) -> bool {
        let endpoint = &mut *self.endpoint.borrow_mut();
        let observe = |endpoint: &Endpoint<SimLink>| {
            (endpoint.readiness(), endpoint.has_unfetched(), endpoint.wake(), endpoint.deadline())
        };
        let before = observe(endpoint);
        let served = action(endpoint);
        assert_eq!(observe(endpoint), before, "the fast path of {} was noticed", self.nic.name);
        served
    }

    /// Runs a call that never waits, and that may matter to those who do.
    pub fn change(&self, what: &str, action: impl FnOnce(&mut Endpoint<SimLink>)) {
        trace!("{} {what}", self.nic.name);
        self.locked(action);
        self.wake_calls();
    }

    /// Waits, as a call does, until something holds.
    pub async fn until(&self, holds: impl Fn(&Endpoint<SimLink>) -> bool) {
        while !self.locked(|endpoint| holds(endpoint)) {
            self.calls.wait(None).await;
        }
    }

    pub fn configure(&self, change: impl FnOnce(&mut Settings)) {
        let mut settings = self.settings.get();
        change(&mut settings);
        if self.settings.replace(settings) != settings {
            trace!("{} {settings:?}", self.nic.name);
            self.change("configures", |endpoint| endpoint.configure(settings));
        }
    }

    /// Whether the worker is on its way. An error need not interrupt: a timer looks for those.
    pub fn is_called_for(&self) -> bool {
        self.nic.interrupted.get() || self.nic.down.get()
    }

    pub fn wake_calls(&self) {
        self.wakes.set(self.wakes.get() + 1);
        self.calls.ring(self.machine.latency);
    }

    pub fn kill(&self) {
        self.killed.set(true);
        self.wake_calls();
        self.pollers.ring(self.machine.latency);
    }

    /// Does what must be done before the lock is let go.
    fn publish(&self, endpoint: &mut Endpoint<SimLink>) -> News {
        let (news, new) = (endpoint.take_news(), endpoint.readiness());
        let old = self.readiness.replace(new);
        let rose = |flag: fn(Readiness) -> bool| flag(new) && !flag(old);
        let read_edge = news.readable || rose(|r| r.readable) || rose(|r| r.read_shut);
        let write_edge = rose(|r| r.writable) || rose(|r| r.write_shut);
        self.read_edge.set(self.read_edge.get() || read_edge);
        self.write_edge.set(self.write_edge.get() || write_edge);
        let unfetched =
            !self.unfetched.replace(endpoint.has_unfetched()) && endpoint.has_unfetched();
        if read_edge || write_edge || rose(|r| r.urgent) || unfetched {
            self.pollers.ring(self.machine.latency);
        }
        if news.readable || old != new {
            self.wake_calls();
        }
        self.nic.armed.set(endpoint.wake());
        self.nic.interrupted.set(news.backlog);
        let deadline = endpoint.deadline();
        let sooner = earlier(self.deadline.get(), deadline) != self.deadline.replace(deadline);
        if sooner || news.backlog || endpoint.is_finished() {
            self.nic.attention.ring(Span(0));
        }
        self.check_bounds();
        news
    }

    fn check_bounds(&self) {
        let (name, config) = (self.nic.name, &self.machine.config);
        let posted = self.nic.receives.borrow().len();
        assert!(posted <= config.max_posted.into(), "the receive queue of {name} overflows");
        let limit = memory_limit(config, &self.machine.settings, &self.machine.device)
            + self.nic.remapped.get()
            + self.machine.settings.failover.map_or(0, |_| KEPT_BUFFERS * config.large_buffer);
        let memory = self.nic.memory.get();
        assert!(memory <= limit, "{name} holds {memory} bytes, more than {limit}");
    }

    /// Whether its keepalive makes the peer's endpoint answer, and not just the peer's device.
    pub fn pings(&self) -> bool {
        self.settings.get().keepalive.is_some() && !self.machine.config.probes_are_answered
    }

    /// Checks that a connection without traffic costs nothing but its first buffers.
    pub fn check_idle(&self, peer_is_marked: bool, is_pinged: bool) {
        let name = self.nic.name;
        if self.settings.get().keepalive.is_none() && !is_pinged {
            assert_eq!(self.endpoint.borrow().deadline(), None, "{name} is idle, with a deadline");
        }
        assert!(!self.nic.keeps_registrations.get(), "{name} is idle, and keeps registrations");
        let posted: usize = self.nic.receives.borrow().iter().map(|buffer| buffer.len()).sum();
        let allowed = if peer_is_marked { self.resting_memory } else { posted };
        let memory = self.nic.memory.get();
        assert!(memory <= allowed, "{name} is idle with {memory} bytes, more than {allowed}");
    }

    pub fn failure(&self) -> Option<Failure> {
        self.endpoint.borrow().failure()
    }

    /// Serves interrupts, timers and the connection manager, and then tears the link down.
    pub async fn work(self: Rc<Self>, fabric: Rc<Fabric>, peer: Rc<Nic>) {
        let is_due = || self.deadline.get().is_some_and(|deadline| deadline <= now());
        while !self.endpoint.borrow().is_finished() {
            if !self.nic.interrupted.get() && !self.nic.disconnected.get() && !is_due() {
                self.nic.attention.wait(self.deadline.get()).await;
                continue;
            }
            sleep(delay(self.machine.latency)).await;
            if self.nic.disconnected.get() {
                self.change("is disconnected", Endpoint::peer_disconnected);
            } else if is_due() {
                self.change("runs its timers", Endpoint::expire);
            } else {
                self.locked(|_| ());
            }
        }
        sleep(delay(self.machine.latency)).await;
        fabric.disconnect(&self.nic, &peer);
        sleep(delay(self.machine.latency)).await;
        self.destroy_link();
    }

    pub fn destroy_link(&self) {
        let salvage = self.nic.salvage();
        let sink_pages = self.nic.destroy();
        self.change("destroys its link", |endpoint| {
            salvage.into_iter().for_each(|it| endpoint.salvage(it));
            endpoint.link_destroyed(sink_pages);
        });
        self.destroyed.set(true);
    }
}
