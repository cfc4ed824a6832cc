// SPDX-License-Identifier: GPL-2.0

//! The stages of an upgrade, and when to try one.
//!
//! [`Upgrade::progress`] is the one function that moves things on. A work item runs it, and so does
//! a call that finds the connection ahead of the socket. `offer.rs` starts that connection, and
//! `follow.rs` takes over from there.

use super::{Carrier, Flag, Mode, Reason, Upgrade};
use crate::cm::Service;
use crate::connection::Status;
use crate::owner::Owner;
use crate::params;
use crate::protocol::{Instant, Span};
use crate::route::Trace;
use crate::sys::socket::KernelSocket;
use crate::sys::task;
use crate::sys::work::{Job, Queue, Work};
use core::sync::atomic::Ordering;
use kernel::sync::Arc;

/// How long a strict listener's child may wait to be claimed, and a probe or a Switch to be
/// answered.
pub(super) const PATIENCE: Span = Span::seconds(10);
/// How often to look for what TCP gives no notice of.
pub(super) const GLANCE: Span = Span::millis(20);
/// A call that keeps TCP's lock for so long may keep it for ever.
pub(super) const STUCK_JIFFIES: isize = 2;
/// A job that finds it so comes back after twice as long each time, up to a thousand times this.
const DEFERRAL: Span = Span::millis(2);
const MAX_DOUBLINGS: u8 = 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// There is nothing to decide.
    Idle,
    /// A client, which will try at this time.
    Young(Instant),
    /// A client for which there was no room while it was idle, and which will try when it is busy.
    Deferred,
    /// A server's child, since this time once the machine has seen it.
    Unasked(Option<Instant>),
    /// A connection is being set up, and has been open since this time.
    Pending(Option<Instant>),
    /// Our direction has been on the connection since this time.
    Switched(Instant),
}

pub(super) struct Machine {
    pub(super) stage: Stage,
    pub(super) retries: u32,
    /// Whether a client was busy when it last asked.
    was_busy: bool,
    /// Whether it has been [`Stage::Deferred`], and so has been counted as short of resources.
    was_deferred: bool,
    /// Changes whenever the socket abandons a connection or begins another.
    pub(super) generation: u32,
    /// The sequence number of the first byte from the peer.
    pub(super) first_in: u32,
    /// Set while the connection waits to learn where TCP's packets go.
    pub(super) trace: Option<Trace>,
    /// Keeps requests for upgrades coming in.
    pub(super) service: Option<Arc<Service>>,
    /// Keeps TCP open after the program has closed the socket, until the stream is delivered.
    /// Closing it sooner would let FIN overtake the stream's end, and hide a failure.
    pub(super) keeper: Option<KernelSocket>,
    /// Whether the link was checked because the peer went on using TCP.
    pub(super) has_checked: bool,
    /// Where a client in mode `both` turns if TCP is refused.
    pub(super) fallback: Option<core::net::SocketAddr>,
    pub(super) is_listed: bool,
    /// Whether the rendezvous knows it as a listener.
    pub(super) is_listener: bool,
}

impl Machine {
    pub(super) fn new(is_child: bool) -> Self {
        Self {
            stage: if is_child { Stage::Unasked(None) } else { Stage::Idle },
            retries: 0,
            was_busy: false,
            was_deferred: false,
            generation: 0,
            first_in: 0,
            trace: None,
            service: None,
            keeper: None,
            has_checked: false,
            fallback: None,
            is_listed: false,
            is_listener: false,
        }
    }
}

pub(super) fn now() -> Instant {
    Instant(task::micros())
}

macro_rules! job {
    ($(#[$doc:meta])* $name:ident, $field:ident) => {
        $(#[$doc])*
        pub(super) struct $name;

        impl Job for $name {
            type Owner = Upgrade;

            fn work(upgrade: &Upgrade) -> &Work<Self> {
                &upgrade.$field
            }

            fn queue(upgrade: &Upgrade) -> Option<&Queue> {
                upgrade.owner.as_ref().map(Owner::queue)
            }

            fn run(upgrade: Arc<Upgrade>) {
                upgrade.work();
            }
        }
    };
}

job! {
    /// Runs the machine because something happened.
    Kick, kick
}
job! {
    /// Runs it because time has passed.
    Tick, tick
}

impl Upgrade {
    /// Runs the machine from a job. That needs TCP's lock, so it steps aside for a call that is
    /// stalled with it. One that stalls just afterwards holds up its own user's queue alone.
    fn work(self: &Arc<Self>) {
        if self.owner.as_ref().is_none() && self.owner().is_ok() {
            return Work::<Kick>::schedule(self);
        }
        if self.tcp.is_stuck(STUCK_JIFFIES) {
            let doublings = self.deferrals.load(Ordering::Relaxed).min(MAX_DOUBLINGS);
            self.deferrals.store(doublings.saturating_add(1), Ordering::Relaxed);
            return Work::<Tick>::schedule_in(
                self,
                task::jiffies(DEFERRAL.times(1 << doublings).0),
            );
        }
        self.deferrals.store(0, Ordering::Relaxed);
        self.progress();
    }

    pub(super) fn progress(self: &Arc<Self>) {
        self.step(&mut self.machine.lock());
    }

    pub(super) fn step(self: &Arc<Self>, machine: &mut Machine) {
        let due = match self.carrier() {
            Carrier::Beside(connection) => self.follow(machine, &connection),
            _ if self.has(Flag::Gone) => return self.conclude(machine),
            _ => self.consider(machine),
        };
        if let Some(due) = due {
            Work::<Tick>::schedule_in(self, task::jiffies(due.since(now()).0).max(1));
        }
    }

    /// Notes that a client has begun to connect.
    pub(super) fn begin(self: &Arc<Self>, machine: &mut Machine) {
        self.reset(machine);
        self.tcp.watch_state::<Self>();
        self.set_reason(Reason::Young);
        // A socket that was once accepted would be taken for the server.
        if self.mode() == Mode::Tcp || self.tcp.defers_connect() || self.inherited.is_some() {
            return self.stay(machine, Reason::Disabled);
        }
        let delay = if self.is_strict() {
            Span(0)
        } else {
            Span::millis(params::UPGRADE_AFTER_MS.get().into())
        };
        machine.stage = Stage::Young(now().after(delay));
        Work::<Tick>::schedule_in(self, task::jiffies(delay.0));
    }

    /// Forgets the last connection, because the socket is being used for another.
    pub(super) fn reset(&self, machine: &mut Machine) {
        if let Carrier::Beside(connection) = self.carrier() {
            connection.close(Some(0));
            self.set_carrier(Carrier::Tcp);
            self.tcp.bar_direct_readers::<Self>(false);
        }
        self.flags.store(0, Ordering::SeqCst);
        self.set_reason(Reason::None);
        self.traffic.store(0, Ordering::Relaxed);
        (machine.fallback, machine.trace, machine.was_deferred) = (None, None, false);
        (machine.stage, machine.retries, machine.has_checked) = (Stage::Idle, 0, false);
        machine.generation = machine.generation.wrapping_add(1);
        self.sleepers.wake_all();
    }

    /// Counts a young client's bytes, and has it upgraded once it is busy.
    #[inline(always)]
    pub(super) fn note_traffic(self: &Arc<Self>, count: usize) {
        if count == 0 || self.inherited.is_some() {
            return;
        }
        let (before, limit) = (
            self.traffic.fetch_add(count, Ordering::Relaxed),
            params::UPGRADE_AFTER_BYTES.get() as usize,
        );
        if before < limit && before.saturating_add(count) >= limit {
            Work::<Kick>::schedule(self);
        }
    }

    fn is_busy(&self) -> bool {
        self.traffic.load(Ordering::Relaxed) >= params::UPGRADE_AFTER_BYTES.get() as usize
    }

    fn try_asking(self: &Arc<Self>, machine: &mut Machine) -> Option<Instant> {
        machine.was_busy = self.is_busy();
        match self.ask(machine) {
            Ok(connection) => self.follow(machine, &connection),
            Err(reason) => {
                self.stay(machine, reason);
                None
            }
        }
    }

    /// Decides for a socket that has no connection beside it. Returns when to look again.
    fn consider(self: &Arc<Self>, machine: &mut Machine) -> Option<Instant> {
        match machine.stage {
            Stage::Deferred if !self.is_busy() => None,
            Stage::Deferred => self.try_asking(machine),
            Stage::Young(due) => {
                self.set(Flag::Watching);
                match self.tcp.state() {
                    Status::SYN_SENT => {}
                    Status::ESTABLISHED
                        if now() < due && !(self.is_busy() && machine.retries == 0) =>
                    {
                        return Some(due)
                    }
                    Status::ESTABLISHED => return self.try_asking(machine),
                    // It never connected, and TCP has its own error for that.
                    Status::CLOSE if self.tcp.bytes_acked() == 0 => {
                        machine.stage = Stage::Idle;
                        self.set_reason(Reason::None);
                    }
                    _ => self.stay(machine, Reason::Closing),
                }
                None
            }
            Stage::Unasked(since) if self.is_strict() => {
                let since = since.unwrap_or_else(now);
                machine.stage = Stage::Unasked(Some(since));
                let is_open = [Status::ESTABLISHED, Status::SYN_RECV].contains(&self.tcp.state());
                if is_open
                    && self.tcp.bytes_received() == 0
                    && now().since(since) < PATIENCE
                    && !self.has(Flag::Settled)
                {
                    return Some(now().after(GLANCE));
                }
                self.stay(machine, self.reason());
                None
            }
            Stage::Unasked(_) if self.has(Flag::Settled) => {
                self.stay(machine, self.reason());
                None
            }
            _ => {
                let _ = self.tend_listener(machine);
                self.discard_failures(machine);
                None
            }
        }
    }

    /// The connection stays on TCP, or in strict mode is reset.
    pub(super) fn stay(self: &Arc<Self>, machine: &mut Machine, reason: Reason) {
        (machine.stage, machine.service, machine.trace) = (Stage::Idle, None, None);
        self.set_reason(reason);
        if !(machine.was_deferred && reason == Reason::NoResources) {
            self.namespace.stats.count_reason(reason);
        }
        self.clear(&[Flag::Watching]);
        let is_client = self.inherited.is_none();
        if is_client && reason == Reason::NoResources && !self.is_strict() && !machine.was_busy {
            (machine.stage, machine.was_deferred) = (Stage::Deferred, true);
            // It may have become busy since it asked.
            return Work::<Kick>::schedule(self);
        }
        if let Some(owner) = self.owner.as_ref().filter(|_| is_client && reason.is_memorable()) {
            self.namespace.rendezvous.note_failure((self.tcp.peer().ip(), owner.uid()), now());
        }
        self.set(Flag::Settled);
        if self.is_strict() {
            self.tcp.abort(reason.error());
            self.tell_listeners();
        }
        self.sleepers.wake_all();
    }
}
