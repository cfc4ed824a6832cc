// SPDX-License-Identifier: GPL-2.0

//! The one urgent byte of a stream that has two paths.

use super::{Note, Upgrade};
use crate::connection::{Connection, Status};
use crate::stream;
use crate::sys::abi::MSG_PEEK;
use crate::sys::prelude::*;
use crate::sys::socket::{Incoming, Mark, TcpSocket};
use kernel::sync::Arc;

impl Upgrade {
    /// Whether TCP has an urgent byte that is not hidden behind the peer's prefix.
    pub(super) fn has_tcp_mark(&self) -> bool {
        let left = self.prefix_left().unwrap_or(usize::MAX);
        self.tcp.distance_to_mark().is_some_and(|distance| distance < left)
    }

    pub(super) fn has_two_marks(&self, connection: &Connection) -> bool {
        (self.has(Note::Superseded) || connection.status().has(Status::URGENT))
            && self.has_tcp_mark()
    }

    /// A stream has only one urgent byte, which is the latest on either path.
    pub(super) fn keep_one_mark(&self) {
        let has_prefix = || self.prefix_left().is_some_and(|left| left > 0);
        if !has_prefix() {
            return;
        }
        // Under this lock, the note cannot outlive the link that it speaks of.
        let state = self.state.lock();
        if state.connection.as_ref().is_some_and(|link| link.status().has(Status::URGENT)) {
            self.note(Note::Superseded);
        }
        drop(state);
        self.supersede_mark_if(|| {
            self.has(Note::Superseded) && has_prefix() && self.has_tcp_mark()
        });
    }

    /// Gives up TCP's urgent byte if that `is_due`. It asks again under TCP's lock, since a return
    /// puts the link's urgent byte in its place.
    pub(super) fn supersede_mark_if(&self, is_due: impl Fn() -> bool) {
        if let Some(tcp) =
            is_due().then(|| self.tcp.lock_queues().ok()).flatten().filter(|_| is_due())
        {
            tcp.supersede_urgent();
            drop(tcp);
            self.share_prefix();
        }
    }

    /// Takes the urgent byte from whichever path has it. Having found none, it looks again if the
    /// byte may have changed paths meanwhile.
    #[cold]
    pub(super) fn recv_urgent(
        self: &Arc<Self>,
        socket: TcpSocket<'_>,
        message: &mut Incoming,
        flags: u32,
    ) -> Result<usize> {
        let holder = || {
            self.current().filter(|connection| {
                self.view().peer_has_switched() && connection.status().has(Status::URGENT)
            })
        };
        loop {
            let (view, connection) = (self.view(), holder());
            let result = match &connection {
                Some(connection) => stream::recv_urgent(connection, message, flags),
                None if self.view().is_held() && self.tcp.state() != Status::LISTEN => Err(EINVAL),
                None => self.recv_urgent_of_prefix(socket, message, flags),
            };
            if result != Err(EINVAL)
                || (holder().is_some(), self.view()) == (connection.is_some(), view)
            {
                return result;
            }
        }
    }

    fn has_ended_on_link(&self) -> bool {
        let has_ended =
            |link: Arc<Connection>| link.lock().endpoint().is_some_and(|it| it.peer_ended());
        self.has_prefix_arrived() && self.connection().is_some_and(has_ended)
    }

    /// A replay may bring an urgent byte again at any time. So TCP is asked only for a peek, which
    /// counts if the mark was the prefix's before it and is the same after it.
    fn recv_urgent_of_prefix(
        &self,
        socket: TcpSocket<'_>,
        message: &mut Incoming,
        flags: u32,
    ) -> Result<usize> {
        loop {
            let tcp = self.tcp.lock_queues()?;
            if tcp.mark().is_some() && !(self.vouch_for(&tcp) && self.has_tcp_mark()) {
                return Err(EINVAL);
            }
            let seen = (tcp.mark(), self.view());
            drop(tcp);
            let result = match (socket.recv(message, flags | MSG_PEEK), seen.0.and_then(Mark::byte))
            {
                // A reset after the peer's end leaves the byte, but TCP has not seen that end.
                (Err(ENOTCONN), Some(byte)) if self.has_ended_on_link() => {
                    stream::give_urgent(byte, message, flags)
                }
                (result, _) => result,
            };
            let tcp = self.tcp.lock_queues()?;
            if (tcp.mark(), self.view()) == seen {
                // As in TCP, a bad buffer loses the byte.
                if flags & MSG_PEEK == 0 && matches!(result, Ok(_) | Err(EFAULT)) {
                    tcp.set_mark(tcp.mark().map(Mark::read_out));
                }
                return result;
            }
            message.rewind();
        }
    }
}
