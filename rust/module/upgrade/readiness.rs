// SPDX-License-Identifier: GPL-2.0

//! What is there to read, on both sides of the switch: poll and the queue ioctls.

use super::jobs::STUCK_JIFFIES;
use super::{Note, Upgrade};
use crate::connection::{Connection, Status};
use crate::stream::{
    self, POLL_ERROR, POLL_HANG_UP, POLL_IN, POLL_OUT, POLL_PRIORITY, POLL_READ_HANG_UP,
};
use crate::sys::abi::{SIOCATMARK, SIOCINQ, SIOCOUTQ};
use crate::sys::net::LOOPBACK_INDEX;
use crate::sys::prelude::*;
use crate::sys::socket::{Lookup, Tcp, TcpSocket};
use kernel::sync::Arc;

impl Upgrade {
    /// The peer's bytes on TCP that have yet to be read, once it has said how many there are.
    pub(super) fn prefix_left(&self) -> Option<usize> {
        let view = self.view();
        if view.is_drained() || !view.peer_has_switched() {
            return view.is_drained().then_some(0);
        }
        let left = view.prefix_left(self.tcp.copied_seq()).filter(|&left| left > 0);
        left.or_else(|| self.tell(|machine| machine.drained(self.tcp.copied_seq())).then_some(0))
    }

    /// The same, less an urgent byte that the next read will skip.
    pub(super) fn prefix_readable(&self) -> Option<usize> {
        self.prefix_left()
            .map(|left| left.saturating_sub((left > 0 && self.tcp.skips_next()).into()))
    }

    /// Whether they are known, and have all arrived.
    pub(super) fn has_prefix_arrived(&self) -> bool {
        self.view().has_prefix_arrived(self.tcp.rcv_nxt())
    }

    /// The connection beside TCP, after the socket has caught up with both. FIN and RST can
    /// overtake the work item, and must not be acted on while a Switch waits in the queue.
    #[inline(always)]
    pub(crate) fn current(self: &Arc<Self>) -> Option<Arc<Connection>> {
        self.reconcile(self.connection()?, true)
    }

    /// Unless it `may_wait`, it leaves to the work item what a stalled call would hold up.
    fn reconcile(
        self: &Arc<Self>,
        connection: Arc<Connection>,
        may_wait: bool,
    ) -> Option<Arc<Connection>> {
        let status = connection.status();
        // The work item holds the machine for most of a handshake, and wakes the poller after it.
        // But the link may already have announced bytes behind the peer's Switch.
        let input = Status::READABLE | Status::UNFETCHED | Status::URGENT | Status::READ_SHUT;
        let has_input = status.has(Status::PEER_SWITCHED) && status.has(input);
        let is_early = || self.view().is_held() && !has_input;
        if !may_wait && is_early() && self.tcp.state() == Status::ESTABLISHED {
            return Some(connection);
        }
        let behind = self.tcp.is_taken()
            || self.view().is_behind(
                (self.tcp.state().into(), self.tcp.rcv_nxt()),
                status.has(Status::PEER_SWITCHED),
                status.has(Status::FAILED),
                status.state() == Status::CLOSE,
            );
        let needs_tcp = || behind || self.has_two_marks(&connection);
        if !may_wait && needs_tcp() && self.tcp.is_stuck(STUCK_JIFFIES) {
            self.kick();
            return Some(connection);
        }
        let connection = if behind {
            self.progress();
            self.connection()?
        } else {
            connection
        };
        self.rename_reset(&connection);
        self.keep_one_mark();
        Some(connection)
    }

    /// Tells of bytes that TCP has not announced, if they reach the low-water mark, the end or an
    /// urgent byte. At any wake-up io_uring would take what there is, and then hear nothing of the rest.
    pub(super) fn announce_bytes(&self) {
        let is_pressing = || {
            self.connection()
                .is_some_and(|link| link.status().has(Status::READ_SHUT | Status::URGENT))
        };
        let is_enough = match self.prefix_left() {
            None => self.tcp.is_readable() || self.has_tcp_mark(),
            Some(_) => self.queue_lengths().0 >= self.tcp.low_water() as usize || is_pressing(),
        };
        if is_enough {
            self.tcp.data_ready();
        }
    }

    /// What `TCP_INQ` reports. As in TCP, the end of the stream counts as one byte.
    pub(super) fn unread_hint(&self) -> usize {
        self.in_one_view(|| match (self.prefix_left(), self.connection()) {
            (Some(left), Some(connection)) if self.has_prefix_arrived() => {
                left.saturating_add(stream::unread_hint(&mut connection.lock()))
            }
            _ => self.tcp.unread().max(self.tcp.has_ended().into()),
        })
    }

    /// The other end, if that is in this namespace.
    pub(super) fn local_peer(&self) -> Option<Arc<Self>> {
        let interface = Some(self.tcp.bound_device()).filter(|&index| index != 0);
        let find = || {
            Tcp::find(
                self.tcp.net(),
                self.tcp.local(),
                self.tcp.peer(),
                interface.unwrap_or(LOOPBACK_INDEX),
            )
        };
        match self.has(Note::Local).then(find)? {
            Lookup::Socket(peer) => peer.ulp_state(),
            Lookup::Request | Lookup::Nothing => None,
        }
    }

    /// Whether a strict client has a local server that `accept` would not give yet.
    ///
    /// On one host TCP readies both ends within `connect`, and an event loop that holds both relies
    /// on that. So such a client polls writable by the very flag that its listener polls by.
    #[cold]
    fn awaits_local_server(&self) -> bool {
        let Some(server) = self.local_peer().filter(|_| self.child.is_none()) else {
            return false;
        };
        let is_hidden =
            || self.view().is_held() && server.view().is_held() && !server.view().is_settled();
        is_hidden() && {
            self.note(Note::Withheld);
            is_hidden()
        }
    }

    /// What `poll` reports for a socket that does not listen, once the poller is on its queue.
    pub(crate) fn events(self: &Arc<Self>, socket: TcpSocket<'_>) -> u32 {
        self.in_one_view(|| self.merge_events(socket))
    }

    fn merge_events(self: &Arc<Self>, socket: TcpSocket<'_>) -> u32 {
        // This comes first, so that a socket which is not connecting has its connection.
        let is_connecting =
            self.view().is_held() && (self.view().is_connecting() || self.awaits_local_server());
        let connection = self.connection().and_then(|connection| self.reconcile(connection, false));
        let tcp = socket.poll(None);
        if is_connecting {
            let is_over = self.tcp.state() == Status::CLOSE;
            self.rename_refusal();
            if !is_over {
                return tcp & POLL_ERROR;
            }
        }
        let Some(connection) = connection
            .filter(|_| self.tcp.state() != Status::CLOSE || self.view().peer_has_switched())
        else {
            return tcp;
        };
        let (status, has) = (connection.poll(), |events: u32| tcp & events != 0);
        let is_reset = self.tcp.state() == Status::CLOSE;
        let (readable, read_shut) = match self.prefix_left() {
            None => (has(POLL_IN), has(POLL_READ_HANG_UP) || self.view().is_read_shut()),
            Some(0) => (status.has(Status::READABLE), status.has(Status::READ_SHUT)),
            Some(_) if !self.has_prefix_arrived() => {
                (has(POLL_IN) && self.tcp.unread() > 0, self.is_read_shut())
            }
            Some(left) => {
                let left = self.prefix_readable().unwrap_or(left);
                let wanted = (self.tcp.low_water() as usize).saturating_sub(left);
                let queued =
                    || connection.lock().endpoint().map_or(0, |endpoint| endpoint.queued());
                (wanted == 0 || queued() >= wanted, status.has(Status::READ_SHUT))
            }
        };
        let (writable, write_shut) = if self.view().has_switched() {
            // The bytes that TCP still holds back count against the limits too.
            let is_clogged = !has(POLL_OUT) && self.tcp_holds_bytes();
            (status.has(Status::WRITABLE) && !is_clogged, status.has(Status::WRITE_SHUT))
        } else {
            (has(POLL_OUT), self.tcp.is_write_shut())
        };
        let urgent = has(POLL_PRIORITY) && self.has_tcp_mark()
            || self.view().peer_has_switched() && status.has(Status::URGENT);
        let merged = Status::established()
            .with(Status::READABLE, readable)
            .with(Status::READ_SHUT, read_shut || is_reset)
            .with(Status::WRITABLE, writable)
            .with(Status::WRITE_SHUT, write_shut || is_reset)
            .with(Status::URGENT, urgent);
        let mask = stream::poll_mask(socket.socket, merged);
        // A reset may have come just now, and `SO_ERROR` does not pass through the module.
        self.rename_reset(&connection);
        mask | if is_reset { POLL_HANG_UP } else { 0 }
    }

    /// Answers an ioctl about the queues, for both paths together.
    pub(crate) fn queue_ioctl(self: &Arc<Self>, command: u32) -> Option<Result<i32>> {
        self.in_one_view(|| self.merge_queues(command))
    }

    fn merge_queues(self: &Arc<Self>, command: u32) -> Option<Result<i32>> {
        let beside = stream::queue_ioctl(self.current().as_ref(), command)?;
        Some(self.tcp.queue_ioctl(command).map(|tcp| match (command, self.prefix_left()) {
            _ if self.view().is_connecting() => 0,
            (SIOCINQ | SIOCATMARK, _) if self.view().is_held() => 0,
            (SIOCINQ | SIOCATMARK, Some(0)) => beside,
            // Bytes that are still to come, or an urgent one, stand between the two.
            (SIOCINQ, Some(left)) if tcp as usize >= left => (left as i32).saturating_add(beside),
            (SIOCINQ | SIOCATMARK, _) => tcp,
            _ => tcp.saturating_add(beside),
        }))
    }

    pub(crate) fn link_has_unread(&self) -> bool {
        self.connection().is_some_and(|connection| stream::queue_lengths(&connection).0 > 0)
    }

    /// The bytes that wait to be read, and to be acknowledged.
    pub(super) fn queue_lengths(&self) -> (usize, usize) {
        let (beside_in, beside_out) =
            self.connection().as_ref().map_or((0, 0), stream::queue_lengths);
        // SIOCINQ would wait for the socket's lock.
        let unread = self.tcp.unread().min(self.prefix_left().unwrap_or(usize::MAX));
        let unsent = self.tcp.queue_ioctl(SIOCOUTQ).unwrap_or(0) as usize;
        (unread.saturating_add(beside_in), unsent.saturating_add(beside_out))
    }
}
