// SPDX-License-Identifier: GPL-2.0

//! Starting the connection beside TCP: the client asks for it, and the server answers.

use super::machine::{now, Kick, Machine, Stage};
use super::{Carrier, Flag, Hosting, Mode, Reason, Secret, Upgrade};
use crate::cm::Caller;
use crate::connection::{Connection, Dial, Errand, Status};
use crate::params;
use crate::sys::cm::Request;
use crate::sys::memcg::Cgroup;
use crate::sys::prelude::*;
use crate::sys::work::Work;
use kernel::sync::Arc;

impl Upgrade {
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
    pub(super) fn ask(self: &Arc<Self>, machine: &mut Machine) -> Result<(), Reason> {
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
        if is_local {
            self.set(Flag::Local);
        }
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
            let connection = self.new_connection(cgroup.unwrap_or_else(Cgroup::current), false)?;
            connection.answer(request, caller.greeting, Some(secret))?;
            Ok(connection)
        });
        self.set_reason(answered.as_ref().err().copied().unwrap_or(Reason::Pending));
        self.set(if answered.is_ok() { Flag::Watching } else { Flag::Settled });
        let result = answered.map(|connection| {
            let mut shared = self.lock_to_change_carrier();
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
}
