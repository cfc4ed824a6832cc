// SPDX-License-Identifier: GPL-2.0

//! What is there to read, on both sides of the switch: poll and the queue ioctls.

use super::machine::{Kick, STUCK_JIFFIES};
use super::{Carrier, Flag, Upgrade};
use crate::connection::{Connection, Status};
use crate::stream::{
    self, POLL_ERROR, POLL_HANG_UP, POLL_IN, POLL_OUT, POLL_PRIORITY, POLL_READ_HANG_UP,
};
use crate::sys::abi::{SIOCATMARK, SIOCINQ, SIOCOUTQ};
use crate::sys::net::LOOPBACK_INDEX;
use crate::sys::prelude::*;
use crate::sys::socket::{Lookup, Tcp, TcpSocket};
use crate::sys::work::Work;
use core::sync::atomic::Ordering;
use kernel::sync::Arc;

impl Upgrade {
    /// How far a sequence number is from the end of the peer's bytes on TCP.
    fn short_of_end(&self, sequence: u32) -> usize {
        (self.prefix_end.load(Ordering::SeqCst).wrapping_sub(sequence) as i32).max(0) as usize
    }

    /// The peer's bytes on TCP that have yet to be read, once it has said how many there are.
    pub(super) fn prefix_left(&self) -> Option<usize> {
        if self.has(Flag::Drained) {
            return Some(0);
        }
        let left = self.has(Flag::Switched).then(|| self.short_of_end(self.tcp.copied_seq()))?;
        if left == 0 {
            // Unless the stream has just gone back to TCP.
            let drain =
                |flags| (flags & Flag::Switched.bit() != 0).then_some(flags | Flag::Drained.bit());
            self.flags.fetch_update(Ordering::SeqCst, Ordering::SeqCst, drain).ok()?;
        }
        Some(left)
    }

    /// The same, less an urgent byte that the next read will skip.
    pub(super) fn prefix_readable(&self) -> Option<usize> {
        self.prefix_left()
            .map(|left| left.saturating_sub((left > 0 && self.tcp.skips_next()).into()))
    }

    /// Those of them that have yet to arrive.
    pub(super) fn prefix_missing(&self) -> usize {
        self.short_of_end(self.tcp.rcv_nxt())
    }

    /// Whether the peer has gone on writing to TCP after its switch.
    pub(super) fn is_overrun(&self) -> bool {
        let beyond = self.tcp.rcv_nxt().wrapping_sub(self.prefix_end.load(Ordering::SeqCst));
        // A FIN counts as one.
        self.has(Flag::Switched) && beyond as i32 > (self.tcp.state() != Status::ESTABLISHED).into()
    }

    /// The connection beside TCP, after the socket has caught up with both. FIN and RST can
    /// overtake the work item, and must not be acted on while a Switch waits in the queue.
    #[inline(always)]
    pub(super) fn current(self: &Arc<Self>) -> Option<Arc<Connection>> {
        self.reconcile(self.connection()?, true)
    }

    /// Unless it `may_wait`, it leaves to the work item what a stalled call would hold up.
    fn reconcile(
        self: &Arc<Self>,
        connection: Arc<Connection>,
        may_wait: bool,
    ) -> Option<Arc<Connection>> {
        let (status, tcp_state) = (connection.status(), self.tcp.state());
        let behind = if self.has(Flag::Switched) {
            // One path has failed, and the other has not been told.
            let disagree = match tcp_state {
                Status::CLOSE => status.state() != Status::CLOSE,
                _ => status.has(Status::FAILED),
            };
            disagree || self.is_overrun() || self.is_held()
        } else {
            status.has(Status::PEER_SWITCHED | Status::FAILED) || tcp_state != Status::ESTABLISHED
        };
        let behind = behind || self.tcp.is_taken();
        if !may_wait
            && (behind || self.has_two_marks(&connection))
            && self.tcp.is_stuck(STUCK_JIFFIES)
        {
            Work::<Kick>::schedule(self);
            return Some(connection);
        }
        let connection = if behind {
            self.progress();
            self.connection()?
        } else {
            connection
        };
        self.rename_reset(&connection);
        self.keep_one_mark(&connection);
        Some(connection)
    }

    fn has_two_marks(&self, connection: &Connection) -> bool {
        (self.has(Flag::Superseded) || connection.status().has(Status::URGENT))
            && self.tcp.distance_to_mark().is_some()
    }

    /// A stream has only one urgent byte, which is the latest on either path.
    fn keep_one_mark(&self, connection: &Connection) {
        if self.prefix_left().is_some_and(|left| left > 0) {
            if connection.status().has(Status::URGENT) {
                self.set(Flag::Superseded);
            }
            if self.has(Flag::Superseded) && self.tcp.distance_to_mark().is_some() {
                self.tcp.supersede_urgent();
                self.share_prefix();
            }
        }
    }

    /// What `TCP_INQ` reports. As in TCP, the end of the stream counts as one byte.
    pub(super) fn unread_hint(&self) -> usize {
        match (self.prefix_left(), self.connection()) {
            (Some(left), Some(connection)) if self.prefix_missing() == 0 => {
                left.saturating_add(stream::unread_hint(&mut connection.session()))
            }
            _ => self.tcp.unread().max(self.tcp.has_ended().into()),
        }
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
        match self.has(Flag::Local).then(find)? {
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
        let Some(server) = self.local_peer().filter(|_| self.inherited.is_none()) else {
            return false;
        };
        let is_hidden = || self.is_held() && server.is_held() && !server.has(Flag::Settled);
        is_hidden() && {
            self.set(Flag::Withheld);
            is_hidden()
        }
    }

    /// What `poll` reports, once the poller is on the socket's queue.
    pub(super) fn events(self: &Arc<Self>, socket: TcpSocket<'_>) -> u32 {
        if self.tcp.state() == Status::LISTEN {
            return self.listener_events(socket);
        }
        self.fall_back(socket);
        if let Carrier::Native(native) = self.carrier() {
            return native.events(socket.socket);
        }
        // This comes first, so that a socket which is not connecting has its connection.
        let is_connecting = self.is_held() && (self.is_connecting() || self.awaits_local_server());
        let connection = self.connection().and_then(|connection| self.reconcile(connection, false));
        let tcp = socket.poll(None);
        if is_connecting && self.tcp.state() != Status::CLOSE {
            return tcp & POLL_ERROR;
        }
        let Some(connection) =
            connection.filter(|_| self.tcp.state() != Status::CLOSE || self.has(Flag::Switched))
        else {
            return tcp;
        };
        let (status, has) = (connection.poll(), |events: u32| tcp & events != 0);
        let is_reset = self.tcp.state() == Status::CLOSE;
        let (readable, read_shut) = match self.prefix_left() {
            None => (has(POLL_IN), has(POLL_READ_HANG_UP)),
            Some(0) => (status.has(Status::READABLE), status.has(Status::READ_SHUT)),
            Some(left) if self.prefix_missing() > 0 => {
                (has(POLL_IN) && left > self.prefix_missing(), self.tcp.is_read_shut())
            }
            Some(left) => {
                let left = self.prefix_readable().unwrap_or(left);
                let wanted = (self.tcp.low_water() as usize).saturating_sub(left);
                let queued =
                    || connection.session().endpoint().map_or(0, |endpoint| endpoint.queued());
                (wanted == 0 || queued() >= wanted, status.has(Status::READ_SHUT))
            }
        };
        let (writable, write_shut) = if self.has(Flag::Committed) {
            // The bytes that TCP still holds back count against the limits too.
            let is_clogged = !has(POLL_OUT) && self.tcp_holds_bytes();
            (status.has(Status::WRITABLE) && !is_clogged, status.has(Status::WRITE_SHUT))
        } else {
            (has(POLL_OUT), self.tcp.is_write_shut())
        };
        let urgent = has(POLL_PRIORITY) || self.has(Flag::Switched) && status.has(Status::URGENT);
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
    pub(super) fn queue_ioctl(
        &self,
        connection: Option<&Arc<Connection>>,
        command: u32,
    ) -> Option<Result<i32>> {
        let beside = stream::queue_ioctl(connection, command)?;
        Some(self.tcp.queue_ioctl(command).map(|tcp| match (command, self.prefix_left()) {
            _ if self.is_connecting() => 0,
            (SIOCINQ | SIOCATMARK, _) if self.is_held() => 0,
            (SIOCINQ | SIOCATMARK, Some(0)) => beside,
            // Bytes that are still to come, or an urgent one, stand between the two.
            (SIOCINQ, Some(left)) if tcp as usize == left => tcp.saturating_add(beside),
            (SIOCINQ | SIOCATMARK, _) => tcp,
            _ => tcp.saturating_add(beside),
        }))
    }

    /// The bytes that wait to be read, and to be acknowledged.
    pub(super) fn queue_lengths(&self) -> (usize, usize) {
        let (beside_in, beside_out) =
            self.connection().as_ref().map_or((0, 0), stream::queue_lengths);
        // SIOCINQ would wait for the socket's lock.
        let unread = self.tcp.unread();
        let unsent = self.tcp.queue_ioctl(SIOCOUTQ).unwrap_or(0) as usize;
        (unread.saturating_add(beside_in), unsent.saturating_add(beside_out))
    }
}
