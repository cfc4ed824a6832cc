// SPDX-License-Identifier: GPL-2.0

//! When to try an upgrade, when to switch, and what to do when it fails.
//!
//! [`Upgrade::progress`] is the one function that moves things on. A work item runs it, and so does
//! a call that finds the connection ahead of the socket.

use super::{Carrier, Flag, Hosting, Mode, Reason, Secret, Upgrade};
use crate::cm::{Caller, Rejection, Service};
use crate::connection::{Connection, Dial, Endpoint, Errand, Setback, Status};
use crate::params;
use crate::protocol::{Instant, Span};
use crate::stats::Counter;
use crate::sys::cm::Request;
use crate::sys::memcg::Cgroup;
use crate::sys::socket::{Flag as SockFlag, KernelSocket};
use crate::sys::task;
use crate::sys::work::{Job, Work};
use core::sync::atomic::Ordering;
use kernel::prelude::*;
use kernel::sync::Arc;

/// How long a strict listener's child may wait to be claimed, and a probe or a Switch to be
/// answered.
const PATIENCE: Span = Span::seconds(10);
/// A probe that is unanswered for this long has failed, however its link then ends.
const SLOW_PROBE: Span = Span::seconds(3);
/// How often to look for what TCP gives no notice of.
pub(super) const GLANCE: Span = Span::millis(20);
/// The first pause before asking a server again whose handshake was unfinished. It doubles.
const RETRY_PAUSE: Span = Span::millis(10);
const MAX_RETRIES: u32 = 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// There is nothing to decide.
    Idle,
    /// A client, which will try at this time.
    Young(Instant),
    /// A server's child, since this time once the machine has seen it.
    Unasked(Option<Instant>),
    /// A connection is being set up, and has been open since this time.
    Pending(Option<Instant>),
    /// Our direction has been on the connection since this time.
    Switched(Instant),
}

pub(super) struct Machine {
    pub(super) stage: Stage,
    retries: u32,
    /// Changes whenever the socket abandons a connection or begins another.
    pub(super) generation: u32,
    /// The sequence number of the first byte from the peer.
    first_in: u32,
    /// Keeps requests for upgrades coming in.
    pub(super) service: Option<Arc<Service>>,
    /// Keeps TCP open after the program has closed the socket, until the stream is delivered.
    /// Closing it sooner would let FIN overtake the stream's end, and hide a failure.
    pub(super) keeper: Option<KernelSocket>,
    /// Whether the link was checked because the peer went on using TCP.
    has_checked: bool,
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
            generation: 0,
            first_in: 0,
            service: None,
            keeper: None,
            has_checked: false,
            fallback: None,
            is_listed: false,
            is_listener: false,
        }
    }
}

fn now() -> Instant {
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

            fn run(upgrade: Arc<Upgrade>) {
                upgrade.progress();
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
        let cgroup = Cgroup::current().ok();
        self.shared.lock().cgroup = cgroup;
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
        }
        self.flags.store(0, Ordering::SeqCst);
        self.set_reason(Reason::None);
        self.traffic.store(0, Ordering::Relaxed);
        machine.fallback = None;
        (machine.stage, machine.retries, machine.has_checked) = (Stage::Idle, 0, false);
        machine.generation = machine.generation.wrapping_add(1);
        self.sleepers.wake_all();
    }

    /// Counts a young client's bytes, and has it upgraded once it is busy.
    pub(super) fn note_traffic(self: &Arc<Self>, count: usize) {
        let (before, limit) = (
            self.traffic.fetch_add(count, Ordering::Relaxed),
            params::UPGRADE_AFTER_BYTES.get() as usize,
        );
        if self.inherited.is_none() && before < limit && before.saturating_add(count) >= limit {
            Work::<Kick>::schedule(self);
        }
    }

    /// Decides for a socket that has no connection beside it. Returns when to look again.
    fn consider(self: &Arc<Self>, machine: &mut Machine) -> Option<Instant> {
        match machine.stage {
            Stage::Young(due) => {
                self.set(Flag::Watching);
                let busy = self.traffic.load(Ordering::Relaxed)
                    >= params::UPGRADE_AFTER_BYTES.get() as usize;
                match self.tcp.state() {
                    Status::SYN_SENT => {}
                    Status::ESTABLISHED if now() < due && !(busy && machine.retries == 0) => {
                        return Some(due)
                    }
                    Status::ESTABLISHED => {
                        self.ask(machine).unwrap_or_else(|reason| self.stay(machine, reason))
                    }
                    // It never connected, and TCP has its own error for that.
                    Status::CLOSE if self.tcp.info().tcpi_bytes_acked == 0 => {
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

    /// What forbids an upgrade, on either side.
    fn obstacle(&self) -> Result<(), Reason> {
        if params::UPGRADE.get() == 0 || self.mode() == Mode::Tcp || self.tcp.is_bypassed() {
            Err(Reason::Disabled)
        } else if self.tcp.is_secured() {
            Err(Reason::Secured)
        } else if self.tcp.state() != Status::ESTABLISHED || self.has(Flag::WriteShut) {
            Err(Reason::Closing)
        } else {
            Ok(())
        }
    }

    fn new_connection(self: &Arc<Self>, cgroup: Cgroup, active: bool) -> Result<Arc<Connection>> {
        let host = Arc::new(Hosting(self.clone()), GFP_KERNEL)?;
        Connection::new(self.namespace.clone(), cgroup, host, self.tuning(), active)
    }

    /// Asks the server for a connection.
    fn ask(self: &Arc<Self>, machine: &mut Machine) -> Result<(), Reason> {
        self.obstacle()?;
        let (source, destination, interface) =
            (self.tcp.local(), self.tcp.peer(), self.tcp.bound_device());
        let is_local = self.tcp.route(destination.ip(), Some(source.ip()), interface)?.is_local;
        if !self.is_strict() && is_local {
            return Err(Reason::Loopback);
        }
        if !self.is_strict() && self.namespace.rendezvous.has_failed(destination.ip(), now()) {
            return Err(Reason::PeerRemembered);
        }
        let initial = self.tcp.initial_sequences(&self.tcp.lock());
        let errand = Errand::Upgrade(Secret { client: source, server: destination, initial });
        let traffic_class = self.tcp.traffic_class(destination.is_ipv6());
        let cgroup = self.shared.lock().cgroup.clone().ok_or(Reason::NoResources)?;
        let connection = self.new_connection(cgroup, true)?;
        connection.dial(
            self.tcp.net(),
            Dial { source, destination, interface, traffic_class, is_local, errand },
        )?;
        (machine.stage, machine.first_in) = (Stage::Pending(None), initial.1.wrapping_add(1));
        self.set_reason(Reason::Pending);
        self.set_carrier(Carrier::Beside(connection));
        Ok(())
    }

    /// Takes the client's request, from the connection manager's callback. One claim succeeds.
    pub(super) fn answer(
        self: &Arc<Self>,
        request: &mut Request<'_>,
        caller: &Caller,
        secret: Secret,
    ) -> Result<(), Reason> {
        if self.has(Flag::Settled) || !self.set(Flag::Claimed) {
            return Err(Reason::PeerRefused);
        }
        let answered = self.obstacle().and_then(|()| {
            let mut cgroup = self.shared.lock().cgroup.clone();
            self.namespace.rendezvous.each_listener(secret.server.port(), |listener| {
                cgroup = cgroup.take().or_else(|| listener.shared.lock().cgroup.clone());
            });
            let connection =
                self.new_connection(cgroup.map_or_else(Cgroup::current, Ok)?, false)?;
            connection.answer(request, caller.greeting, Some(secret))?;
            Ok(connection)
        });
        self.set_reason(answered.as_ref().err().copied().unwrap_or(Reason::Pending));
        self.set(if answered.is_ok() { Flag::Watching } else { Flag::Settled });
        let result = answered.map(|connection| {
            let mut shared = self.shared.lock();
            if matches!(shared.carrier, Carrier::Tcp) && !self.has(Flag::Settled) {
                shared.carrier = Carrier::Beside(connection.clone());
                connection.admit();
            } else {
                connection.abort_later();
            }
        });
        Work::<Kick>::schedule(self);
        result
    }

    /// Keeps the socket in step with the connection beside it. Returns when to look again.
    fn follow(
        self: &Arc<Self>,
        machine: &mut Machine,
        connection: &Arc<Connection>,
    ) -> Option<Instant> {
        if let (Stage::Unasked(_), Some((_, theirs))) = (machine.stage, self.inherited) {
            (machine.stage, machine.first_in) = (Stage::Pending(None), theirs.wrapping_add(1));
        }
        let mut session = connection.session();
        let (setback, seen) = (
            session.setback(),
            session.endpoint().map(|endpoint| (endpoint.switch_progress(), endpoint.failure())),
        );
        drop(session);
        let (progress, failure) = seen.unwrap_or_default();
        if let Some(count) = progress.peer_count {
            self.peer_switched(machine, count);
        }
        let status = connection.status();
        self.rename_reset(connection);
        if self.is_strict() && progress.peer_count.is_some_and(|count| count > 0) {
            self.give_up(machine, connection, Reason::PeerRefused);
        } else if setback == Some(Setback::Refused(Some(Rejection::TryAgain)))
            && machine.retries < MAX_RETRIES
        {
            let due = now().after(RETRY_PAUSE.times(1 << machine.retries));
            connection.close(Some(0));
            self.set_carrier(Carrier::Tcp);
            (machine.stage, machine.retries) =
                (Stage::Young(due), machine.retries.saturating_add(1));
            return Some(due);
        } else if let Some(setback) = setback {
            // A server that has just closed its last socket looks like one without the module.
            let is_open = self.tcp.state() == Status::ESTABLISHED;
            self.give_up(
                machine,
                connection,
                if is_open { setback.into() } else { Reason::Closing },
            );
        } else if failure.is_some() && !progress.is_used && !self.has(Flag::Ready) {
            // The peer's patience may run out first, and it then only disconnects.
            let has_waited = matches!(machine.stage, Stage::Pending(Some(since)) if now().since(since) > SLOW_PROBE);
            let closing = self.tcp.state() != Status::ESTABLISHED
                || failure != Some(crate::protocol::Failure::TimedOut) && !has_waited;
            self.give_up(
                machine,
                connection,
                if closing { Reason::Closing } else { Reason::ProbeFailed },
            );
        } else if self.has(Flag::Gone) && machine.keeper.is_none() {
            connection.close(Some(0));
            self.conclude(machine);
        } else if failure.is_some() {
            self.fail(machine, connection, status);
        } else if progress.may_switch {
            self.commit(machine, connection);
        } else if let Stage::Pending(since) = machine.stage {
            if self.tcp.state() == Status::CLOSE {
                self.give_up(machine, connection, Reason::Closing);
                return None;
            }
            let since = since.or(seen.map(|_| now()))?;
            machine.stage = Stage::Pending(Some(since));
            if now().since(since) < PATIENCE {
                return Some(since.after(PATIENCE));
            }
            self.give_up(machine, connection, Reason::ProbeFailed);
        } else {
            return self.watch(machine, connection, status);
        }
        None
    }

    /// A reset after the peer's end of file is `EPIPE`, but TCP has not seen that end.
    fn rename_reset(&self, connection: &Arc<Connection>) {
        let is_broken_pipe = self.tcp.has_error()
            && !self.has(Flag::WriteShut)
            && connection.session().endpoint().is_some_and(|endpoint| endpoint.peer_ended())
            && self.prefix_missing() == 0;
        if let Some(error) = is_broken_pipe.then(|| self.tcp.take_error().err()).flatten() {
            self.tcp.set_error(Some(if error == ECONNRESET { EPIPE } else { error }));
        }
    }

    fn peer_switched(&self, machine: &Machine, count: u64) {
        self.prefix_end.store(machine.first_in.wrapping_add(count as u32), Ordering::SeqCst);
        if self.set(Flag::Switched) {
            self.share_prefix();
            self.sleepers.wake_all();
        }
    }

    /// Moves our direction, at whatever TCP has been given by now.
    fn commit(self: &Arc<Self>, machine: &mut Machine, connection: &Arc<Connection>) {
        let active = self.inherited.is_none();
        let keeper = KernelSocket::new(&self.tcp);
        let obstacle = match self.tcp.state() {
            _ if keeper.is_err() => Some(Reason::NoResources),
            _ if self.tcp.is_bypassed() => Some(Reason::Disabled),
            _ if self.is_strict() && self.tcp.bytes_received() > 0 => Some(Reason::PeerRefused),
            Status::CLOSE => Some(Reason::Closing),
            // A server that has shut its side must go through with it: the client may have sent.
            state => (active && state != Status::ESTABLISHED).then_some(Reason::Closing),
        };
        if let Some(reason) = obstacle {
            return self.give_up(machine, connection, reason);
        }
        self.set(Flag::Committed);
        // The lock waits for a sender that has not seen the flag. An unaccepted child has none.
        let mut count = 0;
        if self.tcp.is_accepted() {
            let locked = self.tcp.lock();
            count = self.tcp.bytes_written(active);
            drop(locked);
            self.tcp.flush();
        }
        (machine.stage, machine.keeper, machine.service) =
            (Stage::Switched(now()), keeper.ok(), None);
        self.set_reason(Reason::None);
        self.namespace.stats.count(Counter::Upgrades);
        // The client's connect returns on our Switch, and must find this socket ready to accept.
        self.become_ready();
        let mut session = connection.session();
        session.tune(self.tuning());
        session.apply(|endpoint| endpoint.switch(count));
        self.pass_shutdown(&mut session);
        drop(session);
        self.sleepers.wake_all();
        if active && self.is_strict() {
            self.tcp.state_change();
            self.tcp.send_connected();
            self.tcp.write_space();
        }
        self.catch_up(connection);
        Work::<Kick>::schedule(self);
    }

    pub(super) fn pass_shutdown(&self, session: &mut crate::connection::Session<'_>) {
        if self.has(Flag::ReadShut) {
            session.apply(Endpoint::shut_read);
        }
        if self.has(Flag::WriteShut) {
            session.apply(Endpoint::shut_write);
        }
    }

    /// Wakes pollers for whatever the connection had to offer before they could see it.
    fn catch_up(&self, connection: &Connection) {
        if self.has(Flag::Switched) && connection.status().has(Status::READABLE | Status::READ_SHUT)
        {
            self.tcp.data_ready();
        }
        if self.tcp.is_short_of_room() {
            self.tcp.write_space();
        }
    }

    /// Returns whether a strict socket has become ready just now.
    fn become_ready(&self) -> bool {
        let is_new = self.is_strict()
            && self.has(Flag::Committed)
            && self.has(Flag::Switched)
            && self.set(Flag::Ready);
        if is_new {
            self.sleepers.wake_all();
            self.tell_listeners();
        }
        is_new
    }

    /// Looks after a stream that has switched.
    fn watch(
        self: &Arc<Self>,
        machine: &mut Machine,
        connection: &Arc<Connection>,
        status: Status,
    ) -> Option<Instant> {
        if self.become_ready() {
            self.catch_up(connection);
        }
        let tcp_state = self.tcp.state();
        let complete = status.has(Status::WRITE_SHUT)
            && connection.session().endpoint().is_some_and(|endpoint| endpoint.peer_ended());
        if self.has(Flag::Gone) && status.has(Status::FINISHED) {
            connection.session().detach();
            self.conclude(machine);
        } else if tcp_state == Status::CLOSE && !complete && !status.has(Status::FINISHED) {
            connection.session().abort();
        } else if status.has(Status::FINISHED)
            && self.has(Flag::WriteShut)
            && self.owes_fin(connection)
        {
            self.tcp.shut_write();
        } else if let (Stage::Switched(since), true) = (machine.stage, self.is_held()) {
            if now().since(since) < PATIENCE {
                return Some(since.after(PATIENCE));
            }
            connection.session().abort();
        } else if (tcp_state != Status::ESTABLISHED || self.is_overrun())
            && !status.has(Status::READ_SHUT)
            && !machine.has_checked
        {
            // A peer that went back to TCP says so by a disconnect, which may have been lost.
            machine.has_checked = true;
            connection.session().apply(Endpoint::check_link);
        } else if self.has(Flag::Switched) && !self.has(Flag::Drained) && self.tcp.low_water() > 1 {
            // TCP wakes nobody for a last part that is under the low-water mark.
            if self.prefix_missing() > 0 && tcp_state != Status::CLOSE {
                return Some(now().after(GLANCE));
            }
            self.tcp.data_ready();
        }
        None
    }

    /// Whether only FIN can tell the peer of our end of file. One that took nothing from the link
    /// goes back to TCP when that fails, and after its DisConn that looks like an orderly close.
    fn owes_fin(&self, connection: &Arc<Connection>) -> bool {
        let is_open = [Status::ESTABLISHED, Status::CLOSE_WAIT].contains(&self.tcp.state());
        let totals = connection.session().endpoint().map(|endpoint| endpoint.totals());
        is_open && totals.is_some_and(|totals| totals.bytes_in == 0 && totals.bytes_out == 0)
    }

    /// The stream depended on a connection that has failed, so it is reset.
    fn fail(self: &Arc<Self>, machine: &mut Machine, connection: &Arc<Connection>, status: Status) {
        // TCP's own path may be sound, so only a program that set a time limit hears of a timeout.
        let has_limit = self.tcp.flag(SockFlag::Keepalive) || self.tcp.user_timeout() != 0;
        let is_known = |&error: &Error| error == EPIPE || error == ETIMEDOUT && has_limit;
        let error = connection.session().error().filter(is_known).unwrap_or(ECONNRESET);
        // What was sent before a reset of our own is given its moment to arrive.
        let is_flushing = self.has(Flag::Gone) && !status.has(Status::FINISHED);
        if !is_flushing {
            self.tcp.abort(error);
            self.sleepers.wake_all();
        }
        if self.has(Flag::Gone) && !is_flushing {
            connection.session().detach();
            self.conclude(machine);
        }
    }

    /// Drops the connection. The stream goes on over TCP, unless it had begun to use it.
    fn give_up(
        self: &Arc<Self>,
        machine: &mut Machine,
        connection: &Arc<Connection>,
        reason: Reason,
    ) {
        let mut session = connection.session();
        session.detach();
        session.abort();
        let is_used = session.endpoint().is_some_and(|endpoint| endpoint.switch_progress().is_used);
        drop(session);
        connection.close(Some(0));
        if is_used || self.has(Flag::Aborted) {
            self.tcp.abort(ECONNRESET);
        }
        let was_committed = self.has(Flag::Committed);
        self.clear(&[Flag::Committed, Flag::Switched, Flag::Drained]);
        self.set_carrier(Carrier::Tcp);
        // A closed socket ends TCP by itself, and a FIN before its reset would read as the end.
        if was_committed && self.has(Flag::WriteShut) && !self.has(Flag::Gone) {
            self.tcp.shut_write();
        }
        self.stay(machine, reason);
        if was_committed {
            self.tcp.state_change();
        }
        if self.has(Flag::Gone) {
            self.conclude(machine);
        }
    }

    /// The connection stays on TCP, or in strict mode is reset.
    pub(super) fn stay(&self, machine: &mut Machine, reason: Reason) {
        (machine.stage, machine.service) = (Stage::Idle, None);
        self.set_reason(reason);
        self.namespace.stats.count_reason(reason);
        if self.inherited.is_none() && reason.is_memorable() {
            self.namespace.rendezvous.note_failure(self.tcp.peer().ip(), now());
        }
        self.set(Flag::Settled);
        self.clear(&[Flag::Watching]);
        if self.is_strict() {
            self.tcp.abort(reason.error());
            self.tell_listeners();
        }
        self.sleepers.wake_all();
    }
}
