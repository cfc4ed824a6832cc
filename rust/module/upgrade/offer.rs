// SPDX-License-Identifier: GPL-2.0

//! Starting the connection beside TCP: the client asks for it, and the server answers. Neither
//! says a word over RDMA before it has traced its own packets (`guard.rs`).

use super::machine::{now, Kick, Machine, Stage};
use super::{Carrier, Flag, Hosting, Reason, Secret, Upgrade};
use crate::cm::Caller;
use crate::connection::{Connection, Dial, Errand};
use crate::link::IDLE_MEMORY;
use crate::owner::{Need, Owner, Reservation};
use crate::params;
use crate::route::Trace;
use crate::sys::cm::Request;
use crate::sys::prelude::*;
use crate::sys::work::Work;
use kernel::sync::Arc;

/// A stream that has carried this much is not idle. It is less than what makes a client ask, since
/// the server may not have all of that yet.
const BUSY_BYTES: u32 = 16 << 10;

impl Upgrade {
    /// A strict socket cannot do without its connection. Any other must leave its program room.
    fn reserve(&self, owner: &Owner) -> Result<Reservation> {
        if self.is_strict() {
            return Ok(Reservation::new(owner));
        }
        let carried = self
            .tcp
            .bytes_written(self.inherited.is_none())
            .saturating_add(self.tcp.bytes_received());
        let is_busy = carried >= params::UPGRADE_AFTER_BYTES.get().min(BUSY_BYTES).into();
        owner.reserve(IDLE_MEMORY, if is_busy { Need::Busy } else { Need::Spare })
    }

    fn new_connection(self: &Arc<Self>, owner: &Owner) -> Result<Arc<Connection>> {
        let memory = self.reserve(owner)?;
        let host = owner.charge(|| Arc::new(Hosting(self.clone()), GFP_MAYFAIL))?;
        Connection::new(
            self.namespace.clone(),
            memory,
            host,
            self.tuning(),
            self.inherited.is_none(),
        )
    }

    /// Makes the connection by which to ask the server.
    pub(super) fn ask(self: &Arc<Self>, machine: &mut Machine) -> Result<Arc<Connection>, Reason> {
        self.obstacle()?;
        let (flow, owner) = (self.flow(), self.owner()?);
        let (source, destination, interface) = (flow.local, flow.peer, flow.interface);
        let is_local = self.tcp.source(destination.ip(), Some(source.ip()), interface)?.is_local;
        if !self.is_strict() && is_local {
            return Err(Reason::Loopback);
        }
        let peer = (destination.ip(), owner.uid());
        if !self.is_strict() && self.namespace.rendezvous.has_failed(peer, now()) {
            return Err(Reason::PeerRemembered);
        }
        let initial = self.tcp.initial_sequences(&self.tcp.lock().map_err(|_| Reason::Closing)?);
        let errand = Errand::Upgrade(Secret { client: source, server: destination, initial });
        let traffic_class = flow.traffic_class;
        let connection = self.new_connection(&owner)?;
        let dial = Dial { source, destination, interface, traffic_class, is_local, errand };
        connection.dial(self.tcp.net(), dial, |_| Ok(()))?;
        (machine.stage, machine.first_in) = (Stage::Pending(None), initial.1.wrapping_add(1));
        machine.trace = Some(Trace::new(now()));
        self.set_reason(Reason::Pending);
        self.set(Flag::Watching);
        self.set_carrier(Carrier::Beside(connection.clone()));
        Ok(connection)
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
            let connection = self.new_connection(&self.owner()?)?;
            connection.answer(request, caller, Some(secret))?;
            Ok(connection)
        });
        match &answered {
            Ok(connection) => self.place_beside(connection),
            // The client asks again if it becomes busy.
            Err(Reason::NoResources) if !self.is_strict() => {
                if self.reason() != Reason::NoResources {
                    self.namespace.stats.count_reason(Reason::NoResources);
                }
                self.set_reason(Reason::NoResources);
                self.clear(&[Flag::Claimed]);
            }
            Err(reason) => {
                self.set_reason(*reason);
                self.set(Flag::Settled);
            }
        }
        Work::<Kick>::schedule(self);
        answered.map(drop)
    }

    /// Gives the machine a claim's connection, unless the socket has closed or settled meanwhile.
    fn place_beside(&self, connection: &Arc<Connection>) {
        let mut carrier = self.lock_to_change_carrier();
        if matches!(*carrier, Carrier::Tcp) && !self.has(Flag::Settled) {
            self.set_reason(Reason::Pending);
            self.set(Flag::Watching);
            *carrier = Carrier::Beside(connection.clone());
        } else {
            connection.abort_later();
        }
    }
}
