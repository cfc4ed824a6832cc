// SPDX-License-Identifier: GPL-2.0

//! Sending across the moves of a stream.

use super::Upgrade;
use crate::base::status::Reason;
use crate::connection::{Connection, Status, Wait};
use crate::protocol::upgrade::{Machine, View};
use crate::stream::{self, Stop, POLL_ERROR, POLL_HANG_UP, POLL_OUT};
use crate::sys::abi::{MSG_DONTWAIT, MSG_FASTOPEN, MSG_NOSIGNAL, MSG_ZEROCOPY};
use crate::sys::prelude::*;
use crate::sys::socket::{Outgoing, Socket, TcpSocket};
use crate::sys::task::FOREVER;
use kernel::sync::Arc;

/// How long to pause when TCP refuses bytes although it reports room, as it does short of memory.
const MEMORY_PAUSE_JIFFIES: isize = 2;

impl Upgrade {
    /// Sends if only the connection matters. Otherwise nothing has been sent.
    #[inline(always)]
    pub(crate) fn send_beside(
        &self,
        socket: &Socket,
        message: &mut Outgoing,
        has_control: bool,
    ) -> Option<Result<usize>> {
        let flags = message.flags();
        let connection = (flags & MSG_ZEROCOPY == 0).then(|| self.sole_carrier())??;
        (!self.view().resumes() || !self.may_be_diverted()).then_some(())?;
        if has_control {
            message.check_control(&self.tcp).ok()?;
        }
        if let Some(count) = stream::coalesce(&connection, message, flags) {
            return Some(Ok(count));
        }
        let wait = &mut stream::timeout(flags, self.tcp.send_timeout());
        match stream::send(&connection, socket, message, wait) {
            (0, Stop::Closed) => None,
            (0, Stop::Error(error)) => Some(Err(error)),
            (count, Stop::Moved) => Some(self.send_rest(socket, message, wait, count)),
            (count, _) => Some(Ok(count)),
        }
    }

    /// Goes on with a call that has sent `count` bytes on a link that has ended since.
    #[cold]
    fn send_rest(
        &self,
        socket: &Socket,
        message: &mut Outgoing,
        wait: &mut Wait,
        count: usize,
    ) -> Result<usize> {
        let (socket, whole) = (self.open(socket)?, count.saturating_add(message.left()));
        socket.ulp_state::<Self>().ok_or(EINVAL)?.send_whole(socket, message, wait, whole)
    }

    /// Sends what is left of `whole`. As in TCP, bytes come before errors.
    fn send_whole(
        self: &Arc<Self>,
        socket: TcpSocket<'_>,
        message: &mut Outgoing,
        wait: &mut Wait,
        whole: usize,
    ) -> Result<usize> {
        let stop = self.send_parts(socket, message, wait, whole);
        match whole.saturating_sub(message.left()) {
            0 => stop.map(|()| 0),
            sent => Ok(sent),
        }
    }

    pub(crate) fn send_stream(
        self: &Arc<Self>,
        socket: TcpSocket<'_>,
        message: &mut Outgoing,
    ) -> Result<usize> {
        if message.flags() & MSG_FASTOPEN != 0 && self.tcp.state() == Status::CLOSE {
            if self.is_strict() {
                return Err(EOPNOTSUPP);
            }
            let control = &mut *self.lock();
            self.act(control, Machine::refresh);
            if self.view().has_link() {
                // As in TCP, a connection that has ended is still the socket's.
                return Err(EISCONN);
            }
            // The payload in its SYN would upset the counts.
            self.act(control, |machine| machine.pin(Reason::Disabled));
        }
        if self.is_plain() {
            return socket.send(message).inspect(|&count| self.count_sent(count));
        }
        let mut wait = stream::timeout(message.flags(), self.tcp.send_timeout());
        self.await_handshake(socket, &mut wait, View::is_connecting)?;
        message.notifying(&self.tcp, |message| {
            self.send_whole(socket, message, &mut wait, message.left())
        })
    }

    fn send_parts(
        self: &Arc<Self>,
        socket: TcpSocket<'_>,
        message: &mut Outgoing,
        wait: &mut Wait,
        whole: usize,
    ) -> Result {
        let blocking = message.flags() & MSG_DONTWAIT == 0;
        let mut refused = false;
        loop {
            let (seen, has_sent) = (self.view(), message.left() < whole);
            if let Some(connection) = seen.has_switched().then(|| self.current_to_send()).flatten()
            {
                message.check_control(&self.tcp)?;
                match stream::send(&connection, socket.socket, message, wait) {
                    (_, Stop::Error(error)) => return Err(error),
                    (_, Stop::Moved) => continue,
                    (_, Stop::Closed) if self.may_have_left(seen) => continue,
                    (0, Stop::Closed) if !has_sent => {
                        return Err(self.tcp.broken_pipe(message.flags()))
                    }
                    _ => return Ok(()),
                }
            }
            // As in TCP, an error after some bytes is left for the next call.
            let leaves_error = || has_sent && self.tcp.has_error();
            // A strict socket gets here only without a connection, for TCP to say what is wrong.
            let allowed = || {
                !self.view().has_switched()
                    && !leaves_error()
                    && !self.owes_fin()
                    && (!self.is_strict()
                        || self.tcp.is_write_shut()
                        || self.tcp.state() != Status::ESTABLISHED)
            };
            match socket.send_if(message, if has_sent { MSG_NOSIGNAL } else { 0 }, allowed) {
                None if leaves_error() => return Ok(()),
                None if self.view().is_connecting() => {
                    self.await_handshake(socket, wait, View::is_connecting)?
                }
                None if self.is_strict() && !self.view().has_switched() => return Err(ECONNRESET),
                None if self.owes_fin() && has_sent => return Ok(()),
                None if self.owes_fin() => return Err(self.tcp.broken_pipe(message.flags())),
                None => {}
                Some(Ok(count)) => {
                    self.count_sent(count);
                    self.note_traffic(count);
                    refused = false;
                    if message.left() == 0 || !blocking {
                        return Ok(());
                    }
                }
                Some(Err(EAGAIN)) => {
                    let has_room =
                        || socket.poll(None) & (POLL_OUT | POLL_ERROR | POLL_HANG_UP) != 0;
                    let in_vain = core::mem::replace(&mut refused, true) && has_room();
                    let most = if in_vain { MEMORY_PAUSE_JIFFIES } else { FOREVER };
                    self.pause(socket, wait, most, seen, || !in_vain && has_room())?;
                }
                Some(Err(ECONNRESET)) if !has_sent => return Err(self.report_reset(message)),
                Some(Err(error)) => return Err(error),
            }
        }
    }

    /// What a send fails with that has taken a reset from TCP, where the link may know better.
    #[cold]
    fn report_reset(&self, message: &Outgoing) -> Error {
        match self.connection().and_then(|connection| self.name_of_reset(&connection)) {
            Some(EPIPE) => self.tcp.broken_pipe(message.flags()),
            error => error.unwrap_or(ECONNRESET),
        }
    }

    /// Whether the program has shut its writing, and TCP does not know that yet.
    fn owes_fin(&self) -> bool {
        self.view().is_write_shut() && !self.tcp.is_write_shut()
    }

    /// The connection, if the program's next bytes are to go to it. A route that has changed takes
    /// effect first.
    fn current_to_send(self: &Arc<Self>) -> Option<Arc<Connection>> {
        if let Some(reason) = self.may_be_diverted().then(|| self.recheck_route()).flatten() {
            self.act(&mut self.lock(), |machine| machine.give_up(reason));
        }
        self.current().filter(|_| self.view().has_switched())
    }

    /// The connection for direct placement, whose Writes must keep their place in the stream.
    pub(crate) fn placing_connection(self: &Arc<Self>) -> Result<Arc<Connection>> {
        // The program may have read bytes from behind a Switch that has yet to be answered.
        if !self.view().has_switched() && self.view().has_link() {
            self.progress();
        }
        match self.view().has_switched().then(|| self.current_to_send()).flatten() {
            Some(connection) => Ok(connection),
            None if [Status::CLOSE, Status::SYN_SENT, Status::LISTEN].contains(&self.state()) => {
                Err(ENOTCONN)
            }
            None => Err(EOPNOTSUPP),
        }
    }
}
