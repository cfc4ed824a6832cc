// SPDX-License-Identifier: GPL-2.0

//! Keeping a socket in step with the connection beside it, and what to do when that fails.

use super::machine::{now, Machine, Stage, GLANCE, PATIENCE};
use super::{Carrier, Flag, Reason, Upgrade};
use crate::cm::Rejection;
use crate::connection::{Connection, Endpoint, Setback, Status};
use crate::protocol::{Failure, Instant, Span};
use crate::route::Trace;
use crate::sys::prelude::*;
use crate::sys::socket::Flag as SockFlag;
use kernel::sync::Arc;

/// A probe that is unanswered for this long has failed, however its link then ends.
const SLOW_PROBE: Span = Span::seconds(3);
/// The first pause before asking a server again whose handshake was unfinished. It doubles.
const RETRY_PAUSE: Span = Span::millis(10);
const MAX_RETRIES: u32 = 10;

impl Upgrade {
    /// Keeps the socket in step with the connection beside it. Returns when to look again.
    pub(super) fn follow(
        self: &Arc<Self>,
        machine: &mut Machine,
        connection: &Arc<Connection>,
    ) -> Option<Instant> {
        if let (Stage::Unasked(_), Some((_, theirs))) = (machine.stage, self.inherited) {
            (machine.stage, machine.first_in) = (Stage::Pending(None), theirs.wrapping_add(1));
            machine.trace = Some(Trace::new(now()));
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
                || failure != Some(Failure::TimedOut) && !has_waited;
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
        } else if machine.trace.is_some() {
            return self.trace(machine, connection);
        } else if self.tcp.is_taken() && !self.has(Flag::Gone) {
            self.give_up(machine, connection, Reason::DirectReader);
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
        // DisConn overtakes the bytes that are on TCP, and ends nothing until they have arrived.
        let has_ended = self.prefix_missing() == 0;
        let is_known =
            |&error: &Error| error == EPIPE && has_ended || error == ETIMEDOUT && has_limit;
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
    pub(super) fn give_up(
        self: &Arc<Self>,
        machine: &mut Machine,
        connection: &Arc<Connection>,
        reason: Reason,
    ) {
        let mut session = connection.session();
        session.detach();
        if self.inherited.is_some() && machine.trace.is_some() {
            session.refuse(reason.into());
        }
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
        self.tcp.bar_direct_readers::<Self>(false);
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
}
