// SPDX-License-Identifier: GPL-2.0

//! Carrying out a stream's return to TCP, which the protocol's `upgrade/resume.rs` explains.

use super::history::History;
use super::{Control, Note, Upgrade};
use crate::base::stats::Counter;
use crate::base::status::Reason;
use crate::connection::{Connection, Endpoint, Status, Wait};
use crate::protocol::upgrade::{Machine, Overlap, View, POLL_INTERVAL, UPGRADE_TIMEOUT};
use crate::protocol::wire::RESUME_LEN;
use crate::protocol::{Span, Unread, Urgency};
use crate::sys::abi::{MSG_MORE, MSG_OOB, SIOCOUTQ};
use crate::sys::prelude::*;
use crate::sys::socket::{Flag, LockedTcp, Mark, Segments};
use crate::sys::{task, trace};
use kernel::sync::Arc;

/// The bytes from one sequence number to another, if that is later.
pub(super) fn distance(from: u32, to: u32) -> usize {
    (to.wrapping_sub(from) as i32).max(0) as usize
}

impl Upgrade {
    /// Ends the link. A stream that depended on it and cannot resume is then reset.
    pub(super) fn drop_link(&self, connection: &Arc<Connection>) {
        let mut guard = connection.lock();
        if guard.endpoint().is_some_and(|it| it.outlives_link()) {
            guard.apply(Endpoint::leave);
            // A link that the stream never switched to has not been told.
            if self.view().is_read_shut() {
                guard.apply(Endpoint::shut_read);
            }
            drop(guard);
            let cause = self.inspect(Machine::cause);
            trace::moved(connection.id(), self.tcp.inode(), c"tcp", cause.c_name());
            return self.begin_return();
        }
        guard.detach();
        guard.abort();
        let was_used = guard.endpoint().is_some_and(|it| it.switch_progress().is_used);
        drop(guard);
        connection.close(Some(0));
        self.tell(|machine| machine.link_dropped(was_used));
    }

    /// Without memory for the history, the counts are off.
    fn begin_return(&self) {
        let mut history = self.charge(|| KBox::new(History::default(), GFP_MAYFAIL).ok());
        self.tcp.watch_data::<Self>(true);
        let locked = self.tcp.lock();
        let (sent, _) = self.tcp_bytes();
        drop(locked);
        self.update(|state| {
            state.history = state.history.take().or_else(|| history.take());
            let has_ended =
                state.machine.cause() == Reason::Closing && state.machine.reason() == Reason::None;
            state.history.iter_mut().for_each(|history| {
                (history.ended, history.cause) =
                    (has_ended.then_some(sent), Some(state.machine.cause()))
            });
            state.machine.link_stranded();
        });
    }

    pub(super) fn charge<T>(&self, allocate: impl FnOnce() -> Option<T>) -> Option<T> {
        self.owner.as_ref()?.charge(allocate)
    }

    /// Tells the machine of an event, and changes the history in the same instant.
    fn record(&self, event: impl FnOnce(&mut Machine), change: impl FnOnce(&mut History)) {
        self.update(|state| {
            event(&mut state.machine);
            state.history.as_deref_mut().map(change);
        });
    }

    pub(super) fn replay(&self, control: &Control, connection: &Arc<Connection>) {
        // Bytes that have come since a close are to draw their reset.
        if control.closing.is_none() {
            self.note_if_over(connection);
        }
        // A socket that is yet to be accepted has written nothing.
        let tcp = self.tcp.lock_queues().ok();
        let written = self.tcp.bytes_written(self.child.is_none());
        self.record(
            |_| {},
            |history| history.replay_began = history.replay_began.or(Some(written)),
        );
        let mut guard = connection.lock();
        let was_writable = connection.status().has(Status::WRITABLE);
        guard.touch();
        let Some(endpoint) = guard.endpoint() else { return };
        let write = |bytes: &[u8], urgency| {
            let flags = match urgency {
                Urgency::None => 0,
                Urgency::Next => MSG_MORE,
                Urgency::Now => MSG_OOB,
            };
            tcp.as_ref().map_or(0, |it| it.force_send(bytes, flags))
        };
        if !endpoint.replay(write) {
            return;
        }
        let acknowledged = endpoint.remains().and_then(|it| it.acknowledged).unwrap_or(0);
        let repeated = endpoint.totals().bytes_out.saturating_sub(acknowledged);
        self.namespace.stats.add(Counter::TxReplayed, repeated as usize);
        self.namespace.stats.add(Counter::TxTcp, repeated as usize);
        self.record(Machine::replayed, |history| {
            let record = if acknowledged > 0 { RESUME_LEN as u64 } else { 0 };
            history.bypassed.0 = history.bypassed.0.wrapping_add(acknowledged);
            history.surplus.0 = history.surplus.0.wrapping_add(record);
            history.replay_began = None;
        });
        drop(guard);
        // Whoever waits for room has asked the link for it.
        match &tcp {
            Some(tcp) if tcp.is_short_of_room() => tcp.want_space(),
            _ if !was_writable => self.tcp.write_space(),
            _ => {}
        }
        self.sleepers.wake_all();
    }

    /// See [`TcpFacts::keepalive_left`](crate::protocol::upgrade::TcpFacts::keepalive_left).
    pub(super) fn keepalive_left(&self) -> Option<Span> {
        let tcp = &self.tcp;
        let is_held_up = self.view().is_returning()
            && tcp.flag(Flag::Keepalive)
            && tcp.queue_ioctl(SIOCOUTQ) == Ok(RESUME_LEN as i32);
        is_held_up.then(|| {
            let millis = |seconds: i32| (seconds as u64).saturating_mul(1000);
            let (idle, interval) = (millis(tcp.keep_idle()), millis(tcp.keep_interval()));
            // As in TCP, a user timeout replaces the count, but lets the first probe go.
            let limit = match tcp.user_timeout() as u64 {
                0 => idle.saturating_add(interval.saturating_mul(tcp.keep_count() as u64)),
                timeout => timeout.max(idle.saturating_add(interval)),
            };
            Span::millis(limit.saturating_sub(tcp.silent_millis().into()))
        })
    }

    pub(super) fn read_resume(&self) {
        let mut head = [0; RESUME_LEN];
        let tcp = self.tcp.lock_queues().ok().zip(self.view().prefix_end());
        let count = tcp.map_or(0, |(tcp, start)| tcp.peek(start, &mut head));
        self.tell(|machine| machine.read_resume(head.get(..count).unwrap_or_default()));
    }

    /// The last byte is left, since discarding that would take a FIN behind it too.
    pub(super) fn skip_overlap(&self) {
        if let (Ok(tcp), Some(overlap)) = (self.tcp.lock_queues(), self.inspect(Machine::overlap)) {
            tcp.discard_until(overlap.end.wrapping_sub(1));
        }
    }

    /// Makes TCP the only source of the program's bytes. Without an overlap, TCP has them all.
    pub(super) fn rejoin(&self, connection: &Arc<Connection>) {
        let overlap = self.inspect(Machine::overlap);
        self.keep_one_mark();
        let Ok(tcp) = self.tcp.lock_queues() else { return };
        let (mut guard, end) = (connection.lock(), tcp.data_end());
        let was_shut = connection.status().has(Status::READ_SHUT);
        let Some(endpoint) = guard.endpoint() else { return };
        let received = endpoint.totals().bytes_in;
        let mut given = 0;
        let take = |unread: Unread<'_, '_>| {
            given = unread.len;
            overlap.is_none_or(|it| self.charge(|| splice(&tcp, it, unread).ok()).is_some())
        };
        if !endpoint.give_unread(take) {
            return;
        }
        self.record(Machine::rejoined, |history| {
            let Some(Overlap { start, end }) = overlap else { return };
            history.bypassed.1 = history.bypassed.1.wrapping_add(received);
            history.surplus.1 = history.surplus.1.wrapping_add(distance(start, end) as u64);
            (history.rejoined, history.unread) = (Some(end), history.unread.saturating_add(given));
            self.note(Note::Rejoined);
        });
        guard.touch();
        drop((guard, tcp));
        // What TCP has had beyond the overlap was hidden until now.
        if self.tcp.has_ended() && !was_shut {
            self.tcp.state_change();
        }
        if overlap.is_none_or(|overlap| distance(overlap.end, end) > 0) {
            self.announce_bytes();
        }
        self.sleepers.wake_all();
    }

    /// Shuts TCP's reading, now that no record can come. Without memory, late bytes stay readable.
    pub(super) fn shut_read_at_last(&self) {
        if let Ok(tcp) = self.tcp.lock_queues() {
            tcp.shut_read();
            let end = tcp.data_end();
            if let Some(start) = self.tell(|machine| machine.read_shut(end)) {
                let nothing = Unread { parts: &mut core::iter::empty(), len: 0, mark: None };
                // TCP notes an urgent byte before it drops the segment, so that lies past the end.
                let late =
                    tcp.mark().filter(|mark| distance(mark.sequence, start) == 0).map(|mark| {
                        mark.moved_to(end.wrapping_add(distance(start, mark.sequence) as u32))
                    });
                let is_cut = self.charge(|| splice(&tcp, Overlap { start, end }, nothing).ok());
                if is_cut.and(late).is_some() && !self.tcp.has_ended() {
                    tcp.set_mark(late);
                }
                drop(tcp);
                self.refuse_late_bytes();
            }
        }
        self.tcp.state_change();
    }

    /// A FIN behind them can close TCP in good order at any time before the reset. The program
    /// must still hear of their loss, and not read an urgent one.
    fn refuse_late_bytes(&self) {
        let is_reset = self.tcp.abort(ECONNRESET);
        if let Some(tcp) = self.tcp.lock_queues().ok().filter(|_| self.tcp.has_ended()) {
            tcp.set_mark(tcp.mark().filter(|mark| distance(mark.sequence, tcp.data_end()) > 0));
            if !is_reset && !self.tcp.has_error() {
                self.tcp.restore_error(ECONNRESET);
            }
        }
    }

    pub(super) fn retire(&self, connection: &Arc<Connection>) {
        let bytes = connection.bytes();
        connection.lock().detach();
        self.unhook_tcp();
        self.update(|state| {
            if let Some(history) = &mut state.history {
                history
                    .rdma
                    .iter_mut()
                    .zip(bytes)
                    .for_each(|(sum, more)| *sum = sum.wrapping_add(more));
            }
            state.machine.retired();
            // The caller's reference outlives this lock.
            state.connection = None;
            self.forget_note(Note::Superseded);
        });
    }

    /// Bytes have arrived on TCP. Returns whether the program could read any of them.
    pub(crate) fn see_data(self: &Arc<Self>) -> bool {
        let view = self.view();
        let is_overrun = view.is_overrun(self.tcp.rcv_nxt(), self.tcp.state().into());
        if is_overrun {
            self.kick();
        }
        !(is_overrun && view.is_drained() && view.defers_read_shut())
    }

    /// Waits while a stream that is returning to TCP is still `unfinished`. Fails with `EBUSY` if
    /// that takes too long.
    pub(crate) fn await_return(self: &Arc<Self>, unfinished: fn(View) -> bool) -> Result {
        let mut wait = Wait::new(task::jiffies(UPGRADE_TIMEOUT.0));
        let is_over = || !unfinished(self.view()) || self.tcp.state() == Status::CLOSE;
        while !is_over() {
            wait.check().map_err(|error| if error == EAGAIN { EBUSY } else { error })?;
            wait.sleep([Some(&self.sleepers), None], task::jiffies(POLL_INTERVAL.0), is_over);
        }
        Ok(())
    }
}

/// In TCP's queue, puts a link's unread bytes in the place of the overlap. It does all or nothing.
fn splice(tcp: &LockedTcp<'_>, mut overlap: Overlap, unread: Unread<'_, '_>) -> Result {
    let (copied, end) = (tcp.copied_seq(), tcp.data_end());
    if overlap.start == overlap.end && unread.len == 0 {
        return Ok(());
    }
    // TCP may have passed its end, over a run of urgent bytes or because the peer's count is false.
    overlap.end = overlap.end.wrapping_add(distance(overlap.end, copied) as u32);
    let (before, after) = (distance(copied, overlap.start), distance(overlap.end, end));
    let ahead = before.saturating_add(unread.len);
    let first = overlap.end.wrapping_sub(ahead as u32);
    // A stream has one urgent byte, which is the latest. One in the overlap is the link's again.
    let links = unread
        .mark
        .filter(|&(at, _)| at < unread.len)
        .map(|(at, byte)| Mark::new(first.wrapping_add(before.saturating_add(at) as u32), byte));
    let is_before = |mark: &Mark, limit: u32| distance(mark.sequence, limit) > 0;
    let prefix =
        tcp.mark().filter(|mark| is_before(mark, overlap.start) && !is_before(mark, copied));
    let prefix = prefix
        .map(|mark| mark.moved_to(first.wrapping_add(distance(copied, mark.sequence) as u32)));
    let (later, earlier) =
        (tcp.mark().filter(|mark| !is_before(mark, overlap.end)), links.or(prefix));
    if ahead == 0 {
        tcp.discard_until(overlap.end);
    } else {
        let mut segments = Segments::new(ahead.saturating_add(after))?;
        let copy = |start: u32| {
            move |offset: usize, place: &mut [u8]| {
                let count = tcp.peek(start.wrapping_add(offset as u32), place);
                (count == place.len()).then_some(()).ok_or(EFAULT)
            }
        };
        segments.extend(before, copy(copied))?;
        for part in unread.parts {
            segments.extend(part.len(), |offset, place| {
                let from = part.get(offset..).and_then(|rest| rest.get(..place.len()));
                from.map(|from| place.copy_from_slice(from)).ok_or(EFAULT)
            })?;
        }
        segments.extend(after, copy(overlap.end))?;
        tcp.replace_unread(segments);
    }
    tcp.set_mark(earlier);
    if later.is_some() {
        tcp.supersede_urgent();
        tcp.set_mark(later);
    }
    Ok(())
}
