// SPDX-License-Identifier: GPL-2.0

//! Moving each direction from TCP to the connection, and waking whoever waited for that.

use super::machine::{now, Kick, Machine, Stage};
use super::{Flag, Reason, Upgrade};
use crate::connection::{Connection, Endpoint, Session, Status};
use crate::stats::Counter;
use crate::sys::socket::KernelSocket;
use crate::sys::work::Work;
use core::sync::atomic::Ordering;
use kernel::sync::Arc;

impl Upgrade {
    pub(super) fn peer_switched(&self, machine: &Machine, count: u64) {
        self.prefix_end.store(machine.first_in.wrapping_add(count as u32), Ordering::SeqCst);
        if self.set(Flag::Switched) {
            self.share_prefix();
            self.sleepers.wake_all();
        }
    }

    /// Moves our direction, at whatever TCP has been given by now.
    pub(super) fn commit(self: &Arc<Self>, machine: &mut Machine, connection: &Arc<Connection>) {
        let active = self.inherited.is_none();
        let keeper = KernelSocket::new(&self.tcp);
        let obstacle = match self.tcp.state() {
            _ if keeper.is_err() => Some(Reason::NoResources),
            _ if self.tcp.is_bypassed() => Some(Reason::Disabled),
            _ if self.is_strict() && self.tcp.bytes_received() > 0 => Some(Reason::PeerRefused),
            Status::CLOSE => Some(Reason::Closing),
            // A server that has shut its side must go through with it: the client may have sent.
            _ if !active => None,
            // By now it has seen a packet of the server's.
            Status::ESTABLISHED => self.check_route().err().map(Reason::from),
            _ => Some(Reason::Closing),
        };
        if let Some(reason) = obstacle {
            return self.give_up(machine, connection, reason);
        }
        self.tcp.bar_direct_readers::<Self>(true);
        self.set(Flag::Committed);
        // The lock waits for a sender that has not seen the flag. An unaccepted child has none.
        let mut count = 0;
        if self.tcp.is_accepted() {
            let locked = self.tcp.lock().ok();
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

    pub(super) fn pass_shutdown(&self, session: &mut Session<'_>) {
        if self.has(Flag::ReadShut) {
            session.apply(Endpoint::shut_read);
        }
        if self.has(Flag::WriteShut) {
            session.apply(Endpoint::shut_write);
        }
    }

    /// Wakes pollers for whatever the connection had to offer before they could see it.
    pub(super) fn catch_up(&self, connection: &Connection) {
        if self.has(Flag::Switched) && connection.status().has(Status::READABLE | Status::READ_SHUT)
        {
            self.tcp.data_ready();
        }
        if self.tcp.is_short_of_room() {
            self.tcp.write_space();
        }
    }

    /// Returns whether a strict socket has become ready just now.
    pub(super) fn become_ready(&self) -> bool {
        let is_new = self.is_strict()
            && self.has(Flag::Committed)
            && self.has(Flag::Switched)
            && self.set(Flag::Ready);
        if is_new {
            self.sleepers.wake_all();
            self.stop_withholding();
            self.local_peer().iter().for_each(|client| client.stop_withholding());
            self.tell_listeners();
        }
        is_new
    }

    fn stop_withholding(&self) {
        if self.take(Flag::Withheld) {
            self.tcp.state_change();
        }
    }
}
