// SPDX-License-Identifier: GPL-2.0

//! Receiving across the moves of a stream.

use super::resume::distance;
use super::{Note, Upgrade};
use crate::connection::{Connection, Status};
use crate::protocol::upgrade::{View, POLL_INTERVAL};
use crate::stream::{self, Reading, Stop};
use crate::sys::abi::{
    MSG_DONTWAIT, MSG_ERRQUEUE, MSG_OOB, MSG_PEEK, MSG_TRUNC, MSG_WAITALL, SIOCATMARK,
};
use crate::sys::prelude::*;
use crate::sys::socket::{Flag, Incoming, LockedTcp, Socket, TcpSocket};
use crate::sys::task::{self, FOREVER};
use core::sync::atomic::Ordering;
use kernel::sync::Arc;

fn is_unused(connection: &Connection) -> bool {
    !connection.status().has(Status::USED | Status::READ_SHUT)
}

impl Upgrade {
    /// Receives if only the connection matters. Otherwise nothing has been received.
    #[inline(always)]
    pub(crate) fn recv_beside(
        &self,
        socket: &Socket,
        message: &mut Incoming,
        flags: u32,
    ) -> Option<Result<usize>> {
        let is_plain = flags & (MSG_OOB | MSG_PEEK | MSG_ERRQUEUE) == 0;
        let connection = is_plain.then(|| self.sole_carrier())??;
        if let Some(count) = stream::recv_fast(&connection, &self.tcp, message, flags) {
            return Some(Ok(count));
        }
        let mut reading = Reading::new(&self.tcp, message, flags);
        match stream::recv(&connection, socket, message, &mut reading) {
            Stop::Closed if reading.count == 0 => None,
            Stop::Moved => Some(self.recv_rest(socket, message, reading)),
            stop => Some(reading.result(&self.tcp, stop)),
        }
    }

    /// Goes on with a call that has waited on a link that has ended since.
    #[cold]
    fn recv_rest(
        &self,
        socket: &Socket,
        message: &mut Incoming,
        reading: Reading,
    ) -> Result<usize> {
        let socket = self.open(socket)?;
        self.note(Note::HasRead);
        socket.ulp_state::<Self>().ok_or(EINVAL)?.recv_counted(socket, message, reading)
    }

    pub(crate) fn recv_stream(
        self: &Arc<Self>,
        socket: TcpSocket<'_>,
        message: &mut Incoming,
        flags: u32,
    ) -> Result<usize> {
        if self.is_plain() {
            let result = socket.recv(message, flags);
            self.count_received(result.ok().filter(|_| flags & MSG_PEEK == 0).unwrap_or(0));
            return result;
        }
        if !self.has(Note::HasRead) {
            self.note(Note::HasRead);
        }
        if flags & MSG_OOB != 0 {
            return self.recv_urgent(socket, message, flags);
        }
        let mut reading = Reading::new(&self.tcp, message, flags);
        if reading.target == 1 && flags & (MSG_PEEK | MSG_TRUNC) == 0 && !self.is_strict() {
            if let Some(result) = self.recv_unlinked(socket, message, &mut reading) {
                return result;
            }
        }
        self.recv_counted(socket, message, reading)
    }

    /// Takes TCP's first answer, for as long as there is no link. Most connections never have one,
    /// and should not pay for the boundary. With `None`, nothing has been received.
    #[inline(always)]
    fn recv_unlinked(
        self: &Arc<Self>,
        socket: TcpSocket<'_>,
        message: &mut Incoming,
        reading: &mut Reading,
    ) -> Option<Result<usize>> {
        loop {
            let seen = (self.view(), self.tcp.rcv_nxt(), self.tcp.state());
            match self.unless_linked(|| socket.recv(message, reading.flags | MSG_DONTWAIT))? {
                Ok(count) => {
                    self.count_received(count);
                    self.note_traffic(count);
                    return Some(Ok(count));
                }
                Err(EAGAIN) => {}
                error => return Some(error),
            }
            if let Err(error) = self.await_tcp(socket, reading, seen) {
                return Some(Err(error));
            }
        }
    }

    /// Runs a receive on TCP without a limit, if there is no link. None is admitted meanwhile.
    #[inline(always)]
    fn unless_linked<T>(&self, recv: impl FnOnce() -> T) -> Option<T> {
        self.free_readers.fetch_add(1, Ordering::SeqCst);
        let result = (!self.view().has_link()).then(|| self.as_only_reader(recv));
        self.free_readers.fetch_sub(1, Ordering::SeqCst);
        result
    }

    /// A reader's limit holds only while no other takes bytes from TCP, even if its link has ended.
    #[inline(always)]
    fn as_only_reader<T>(&self, recv: impl FnOnce() -> T) -> T {
        let _reading = self.jobs.get().map(|jobs| jobs.reading.lock());
        recv()
    }

    /// Waits until the view, TCP's next sequence number or its state is no longer what was `seen`.
    #[inline(always)]
    fn await_tcp(
        &self,
        socket: TcpSocket<'_>,
        reading: &mut Reading,
        seen: (View, u32, u8),
    ) -> Result {
        let most = self.longest_sleep(reading);
        self.pause(socket, &mut reading.wait, most, seen.0, || {
            (self.tcp.rcv_nxt(), self.tcp.state()) != (seen.1, seen.2)
                || self.is_read_shut()
                || self.tcp.has_error()
        })
    }

    /// TCP gives no notice of bytes that are under the low-water mark. A move wakes a call early, and
    /// so does a link, so that it may have taken some of its bytes and lack fewer than that.
    #[inline(always)]
    fn longest_sleep(&self, reading: &Reading) -> isize {
        let lacking = reading.target.saturating_sub(reading.count);
        let may_miss = reading.count > 0 && lacking < self.tcp.low_water() as usize;
        if may_miss {
            task::jiffies(POLL_INTERVAL.0)
        } else {
            FOREVER
        }
    }

    /// Receives, and says what is left if the program has asked for that.
    #[inline(always)]
    fn recv_counted(
        self: &Arc<Self>,
        socket: TcpSocket<'_>,
        message: &mut Incoming,
        reading: Reading,
    ) -> Result<usize> {
        let as_control = self.tcp.reports_unread();
        if !(as_control || message.wants_unread()) {
            return self.recv_parts(socket, message, reading);
        }
        // Each part would report what is left on its own path.
        let recv = |message: &mut Incoming| self.recv_parts(socket, message, reading);
        let count = if as_control { message.without_control(recv) } else { recv(message) }?;
        stream::report_unread(message, self.unread_hint(), as_control);
        Ok(count)
    }

    fn recv_parts(
        self: &Arc<Self>,
        socket: TcpSocket<'_>,
        message: &mut Incoming,
        mut reading: Reading,
    ) -> Result<usize> {
        let flags = reading.flags;
        // The link may have announced bytes behind a Switch that the work item has yet to see.
        if self.view().is_held() {
            self.current();
        }
        self.await_handshake(socket, &mut reading.wait, View::is_held)?;
        // Whatever came by TCP for a strict socket is never delivered.
        if self.view().is_held() && self.tcp.bytes_received() > 0 {
            return self.tcp.take_error().and(Ok(0));
        }
        let mut has_stepped = false;
        loop {
            let seen = (self.view(), self.tcp.rcv_nxt(), self.tcp.state());
            let connection = self.current();
            // Having skipped a last, urgent byte, TCP would report its error ahead of later bytes.
            if flags & MSG_PEEK == 0 && reading.count == 0 {
                self.supersede_mark_if(|| self.prefix_left() == Some(1) && self.tcp.skips_next());
            }
            // As in TCP, the offset does not move on for a skipped byte. But the later parts of
            // this call start from it, so it counts that byte until the call ends.
            match (flags & MSG_PEEK != 0, reading.count) {
                (true, 0) => reading.urg_hole = self.skips_at_offset(0),
                (true, _) if reading.urg_hole && !has_stepped => {
                    self.tcp.move_peek_offset(1, true);
                    has_stepped = true;
                }
                _ => {}
            }
            // How far into the unread bytes the call stands.
            let (ahead, left) = match (flags & MSG_PEEK != 0, self.tcp.peek_offset()) {
                (false, _) => (0, self.prefix_left()),
                (true, ..0) => (reading.count, self.prefix_readable()),
                (true, offset) => {
                    (offset as usize, self.prefix_for_peek((reading.count == 0).then_some(0)))
                }
            };
            // Otherwise `left` may speak of a later link than `connection`.
            if self.view() != seen.0 {
                continue;
            }
            // A peek that was past TCP's bytes begins again, now that TCP has them all.
            let is_peeking_on =
                flags & MSG_PEEK != 0 && reading.count > 0 && self.tcp.peek_offset() < 0;
            if is_peeking_on && (left.is_none_or(|left| ahead < left) || connection.is_none()) {
                message.rewind();
                reading.count = 0;
            }
            let stop = match (&connection, left.and_then(|left| ahead.checked_sub(left))) {
                (Some(connection), Some(_)) if is_unused(connection) && reading.may_wait() => {
                    // The peer may yet go back to TCP, so the call listens to both paths.
                    let has_news = || !is_unused(connection) || self.tcp.rcv_nxt() != seen.1;
                    let most = self.longest_sleep(&reading);
                    match self.pause(socket, &mut reading.wait, most, seen.0, has_news) {
                        Ok(()) => continue,
                        Err(error) => Stop::Error(error),
                    }
                }
                (Some(connection), Some(beyond)) => {
                    reading.peek_offset = beyond;
                    match stream::recv(connection, socket.socket, message, &mut reading) {
                        Stop::Moved => continue,
                        Stop::Closed if self.may_have_left(seen.0) => continue,
                        stop => stop,
                    }
                }
                _ => match self.recv_prefix(socket, message, &mut reading, seen) {
                    Ok(()) => continue,
                    Err(stop) => stop,
                },
            };
            if has_stepped {
                self.tcp.move_peek_offset(1, false);
            }
            return reading.result(&self.tcp, stop);
        }
    }

    /// Whether a peek at an offset, which has `count` bytes, began by skipping TCP's urgent byte.
    #[cold]
    fn skips_at_offset(&self, count: usize) -> bool {
        let start =
            usize::try_from(self.tcp.peek_offset()).ok().and_then(|it| it.checked_sub(count));
        start.is_some_and(|start| self.tcp.distance_to_mark() == Some(start))
            && self.has_tcp_mark()
            && !self.tcp.flag(Flag::UrgentInline)
    }

    /// Where TCP's bytes end for a peek. Only the `first` part of a call, given by its length so
    /// far, can have skipped an urgent byte that `SO_PEEK_OFF` does not count.
    fn prefix_for_peek(&self, first: Option<usize>) -> Option<usize> {
        if self.tcp.peek_offset() < 0 {
            return self.prefix_readable();
        }
        let skips = || first.is_some_and(|count| self.skips_at_offset(count));
        self.prefix_left().map(|left| left.saturating_sub(skips().into()))
    }

    /// Runs a receive on TCP that takes nothing from behind the peer's prefix. Returns `None` if
    /// more is known of that than the call has `seen`.
    #[inline(always)]
    fn recv_short_of_overlap(
        &self,
        message: &mut Incoming,
        seen: View,
        peeks: bool,
        recv: impl Fn(&mut Incoming) -> Result<usize>,
    ) -> Option<Result<usize>> {
        if self.is_strict() {
            // Another thread may have connected it since this call found it unconnected.
            return Some(if seen.is_held() { message.limited(0, recv) } else { recv(message) });
        }
        if message.left() == 0 {
            // TCP may not know yet that its reading is shut.
            let result = recv(message);
            return Some(if result == Err(EAGAIN) && seen.is_read_shut() { Ok(0) } else { result });
        }
        if let Some(result) = self.unless_linked(|| recv(message)) {
            return Some(result);
        }
        self.as_only_reader(|| {
            // A reader from before the socket had its mutex can take the bytes that the limit is
            // for. Then this one too must end before a link is admitted.
            let is_free = self.free_readers.load(Ordering::SeqCst) != 0;
            self.free_readers.fetch_add(is_free.into(), Ordering::SeqCst);
            let result = self.readable_on_tcp(seen, peeks).map(|readable| match readable {
                Ok(most @ 1..) => message.limited(most, recv),
                end => end,
            });
            self.free_readers.fetch_sub(is_free.into(), Ordering::SeqCst);
            result
        })
    }

    /// Tells the machine that what TCP has is no record, unless the link has a Switch that the
    /// machine has yet to see. Then it returns `false`.
    pub(super) fn vouch_for(&self, tcp: &LockedTcp<'_>) -> bool {
        let connection = self.connection().filter(|_| self.view().peer_may_switch());
        connection.is_none_or(|connection| {
            let mut guard = connection.lock();
            let count = guard.endpoint().and_then(|it| it.switch_progress().peer_count);
            count.is_none().then(|| self.tell(|machine| machine.vouch(tcp.data_end()))).is_some()
        })
    }

    /// How many bytes a call may take from TCP now, or else what it returns.
    #[cold]
    fn readable_on_tcp(&self, view: View, peeks: bool) -> Option<Result<usize>> {
        let tcp = self.tcp.lock_queues().ok()?;
        let passed = if peeks { tcp.peek_offset().max(0) as usize } else { 0 };
        // TCP's end or error must not overtake bytes that the link has.
        let left = if peeks { self.prefix_for_peek(Some(0)) } else { self.prefix_readable() };
        let is_past = left.is_some_and(|left| left <= passed);
        if is_past || self.view() != view || !self.vouch_for(&tcp) {
            return None;
        }
        let arrived = tcp.data_end();
        let hidden = view.prefix_end().map_or(0, |end| distance(end, arrived));
        if hidden == 0 && (tcp.has_ended() || tcp.state() == Status::CLOSE) {
            return Some(Ok(usize::MAX));
        }
        let skips = tcp.distance_to_mark() == Some(passed) && !tcp.flag(Flag::UrgentInline);
        let visible = distance(tcp.copied_seq(), arrived).saturating_sub(hidden);
        // As in TCP, a read passes over an urgent byte even if nothing follows it.
        if skips && visible == 1 && !peeks {
            tcp.supersede_urgent();
        }
        match visible.saturating_sub(passed.saturating_add(skips.into())) {
            0 if !view.is_read_shut() => Some(tcp.take_error().and(Err(EAGAIN))),
            count => Some(Ok(count)),
        }
    }

    /// Takes what TCP has, and waits if that is not enough. Returns an error to end the call.
    fn recv_prefix(
        self: &Arc<Self>,
        socket: TcpSocket<'_>,
        message: &mut Incoming,
        reading: &mut Reading,
        seen: (View, u32, u8),
    ) -> Result<(), Stop> {
        let (flags, before) = (reading.flags & !MSG_WAITALL, reading.count);
        let peeks = flags & MSG_PEEK != 0;
        // As in TCP, a call that has bytes leaves an error for the next, and stops at an urgent byte.
        let is_at_mark = || match peeks {
            false => self.tcp.queue_ioctl(SIOCATMARK) == Ok(1),
            true => usize::try_from(self.tcp.peek_offset())
                .is_ok_and(|offset| self.tcp.distance_to_mark() == Some(offset)),
        };
        if before > 0 && (self.tcp.has_error() || is_at_mark()) {
            return Err(Stop::Done);
        }
        // Without `SO_PEEK_OFF`, each peek starts again from the first byte.
        let repeats = peeks && self.tcp.peek_offset() < 0;
        let (room, had_switched) = (message.left(), seen.0.peer_has_switched());
        let result = self.recv_short_of_overlap(message, seen.0, peeks, |message| match repeats {
            true => socket.recv_in_place(message, flags),
            false => socket.recv(message, flags | MSG_DONTWAIT),
        });
        let Some(result) = result else {
            self.progress();
            return Ok(());
        };
        let count = match result {
            Ok(0) if room > 0 => {
                // FIN ends the stream only if no Switch came before it.
                self.current();
                let has_switched =
                    self.prefix_left().is_some_and(|left| left == 0 || !had_switched);
                return if has_switched { Ok(()) } else { Err(Stop::EndOfStream) };
            }
            Ok(0) => return Err(Stop::Done),
            Ok(count) => count,
            Err(EAGAIN) => 0,
            Err(error) => {
                // TCP has given its error away, not knowing that the call has bytes.
                let is_tcps =
                    self.tcp.state() == Status::CLOSE && ![EFAULT, ENOTCONN].contains(&error);
                if before > 0 && is_tcps {
                    self.tcp.restore_error(error);
                }
                return Err(Stop::Error(error));
            }
        };
        let passed = match (repeats, peeks) {
            (true, _) => count,
            (false, true) => self.tcp.peek_offset().max(0) as usize,
            (false, false) => 0,
        };
        let first = (before == 0).then_some(count);
        if peeks && before == 0 {
            reading.urg_hole = self.skips_at_offset(count);
        }
        let left = if peeks { self.prefix_for_peek(first) } else { self.prefix_left() };
        // If the prefix has gone meanwhile, the link's bytes have joined it in TCP's queue.
        let goes_on = left.map_or(had_switched, |left| left <= passed);
        let meets_mark = repeats && count > 0 && self.tcp.distance_to_mark() == Some(count);
        let is_full = count == room && count > 0;
        let total = if repeats { count } else { before.saturating_add(count) };
        let is_enough = total >= reading.target
            || meets_mark
            || (self.is_read_shut() || self.tcp.has_error() && count > 0) && repeats && !goes_on;
        if !repeats || goes_on || is_enough || reading.wait.check().is_err() {
            reading.count = total;
            // TCP does not move on over bytes that it discards.
            message.advance(if repeats || flags & MSG_TRUNC != 0 { count } else { 0 });
        }
        if !peeks {
            self.count_received(count);
            self.note_traffic(count);
            self.share_prefix();
        }
        if is_full || is_enough && !goes_on {
            return Err(Stop::Done);
        }
        if goes_on || count > 0 && !repeats {
            return Ok(());
        }
        self.await_tcp(socket, reading, seen).map_err(Stop::Error)
    }
}
