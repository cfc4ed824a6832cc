// SPDX-License-Identifier: GPL-2.0

//! What must keep a stream on TCP: its protections, its route, and readers that go past us.

use super::machine::{now, Machine, Stage, PATIENCE};
use super::{Carrier, Flag, Mode, Reason, Upgrade};
use crate::connection::{Connection, Status};
use crate::params;
use crate::protocol::Instant;
use crate::route::{self, Detour, Finding, Trace};
use crate::sys::abi::*;
use crate::sys::prelude::*;
use crate::sys::socket::route::Flow;
use crate::sys::socket::OptionIn;
use crate::sys::task;
use kernel::sync::Arc;

/// Whether an option would guard TCP's packets, and so nothing that goes by RDMA.
pub(super) fn protects(level: u32, name: u32, value: &OptionIn) -> bool {
    match (level, name) {
        (SOL_SOCKET, SO_ATTACH_FILTER | SO_ATTACH_BPF)
        | (SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF | SO_ATTACH_REUSEPORT_EBPF)
        | (SOL_TCP, TCP_MD5SIG | TCP_MD5SIG_EXT | TCP_AO_ADD_KEY) => true,
        (SOL_IP, IP_XFRM_POLICY | IP_IPSEC_POLICY)
        | (SOL_IPV6, IPV6_XFRM_POLICY | IPV6_IPSEC_POLICY) => value.len() > 0,
        (SOL_IP, IP_MINTTL) | (SOL_IPV6, IPV6_MINHOPCOUNT) => value.int() != Ok(0),
        _ => false,
    }
}

impl Upgrade {
    pub(super) fn flow(&self) -> Flow {
        let (local, peer) = (self.tcp.local(), self.tcp.peer());
        Flow {
            local,
            peer,
            protocol: IPPROTO_TCP as u8,
            traffic_class: self.tcp.traffic_class(peer.is_ipv6()),
            interface: self.tcp.bound_device(),
        }
    }

    /// Whether something reads TCP's queue without our calls, and would wait there for ever.
    fn has_direct_reader(&self) -> bool {
        // In this order, bytes that arrive meanwhile do not look as if they had been read.
        let (received, unread) = (self.tcp.bytes_received(), self.tcp.unread());
        self.tcp.is_taken() || received > unread as u64 && !self.has(Flag::HasRead)
    }

    /// What forbids an upgrade, on either side.
    pub(super) fn obstacle(&self) -> Result<(), Reason> {
        if params::UPGRADE.get() == 0 || self.mode() == Mode::Tcp || self.tcp.is_bypassed() {
            Err(Reason::Disabled)
        } else if self.tcp.is_protected() {
            Err(Reason::Secured)
        } else if self.tcp.state() != Status::ESTABLISHED || self.has(Flag::WriteShut) {
            Err(Reason::Closing)
        } else if self.has_direct_reader() {
            Err(Reason::DirectReader)
        } else {
            Ok(())
        }
    }

    /// Admits the connection once TCP's packets are known to go RDMA's way, in both directions.
    /// Returns when to look again.
    pub(super) fn trace(
        self: &Arc<Self>,
        machine: &mut Machine,
        connection: &Arc<Connection>,
    ) -> Option<Instant> {
        match self.look(machine, connection) {
            Ok(Some(due)) => return Some(due),
            Ok(None) => {
                machine.trace = None;
                connection.admit();
            }
            Err(reason) => self.give_up(machine, connection, reason),
        }
        None
    }

    fn look(
        &self,
        machine: &mut Machine,
        connection: &Connection,
    ) -> Result<Option<Instant>, Reason> {
        self.obstacle()?;
        if !self.is_strict() && !self.tcp.is_accepted() && self.tcp.net().filters_output() {
            // See `trace_accepted`. Accepting it runs the machine sooner.
            return Ok(Some(now().after(PATIENCE)));
        }
        let (trace, netdev) =
            machine.trace.as_mut().zip(connection.netdev()).ok_or(Reason::NoDevice)?;
        let (tcp, owner) = (&self.tcp, self.owner()?);
        let passage = match trace
            .look((tcp, &owner), (&self.flow(), netdev), now(), || tcp.try_acknowledge())?
        {
            Finding::Later(due) => return Ok(Some(due)),
            Finding::Shared(passage) => passage,
        };
        passage.check_arrival(tcp.arrival_interface())?;
        if passage.is_local() {
            self.set(Flag::Local);
        }
        Ok(None)
    }

    /// Netfilter may choose a route by the socket's owner, which a child gets when it is accepted.
    /// One in auto mode has waited for that. A strict one could not, so it is traced again before
    /// its program can send, and is reset if that fails.
    pub(super) fn trace_accepted(self: &Arc<Self>, machine: &mut Machine) {
        if let Some(trace) = &mut machine.trace {
            *trace = Trace::new(now());
        }
        let Carrier::Beside(connection) = self.carrier() else { return };
        let netdev =
            connection.netdev().filter(|_| self.is_strict() && self.tcp.net().filters_output());
        let Some((netdev, owner)) = netdev.zip(self.owner().ok()) else { return };
        let (tcp, mut trace) = (&self.tcp, Trace::new(now()));
        while [Status::ESTABLISHED, Status::CLOSE_WAIT].contains(&tcp.state()) {
            match trace.look((tcp, &owner), (&self.flow(), netdev), now(), || tcp.try_acknowledge())
            {
                Ok(Finding::Shared(_)) => return,
                Ok(Finding::Later(due)) => task::pause(due.since(now()).0),
                Err(detour) => return self.give_up(machine, &connection, detour.into()),
            }
        }
    }

    /// Whether whatever carries the stream beside TCP still goes the way that was chosen for it.
    pub(super) fn check_route(&self) -> Result<(), Detour> {
        match self.carrier() {
            Carrier::Beside(connection) => connection.netdev().map_or(Ok(()), |netdev| {
                route::check(&self.tcp, &self.flow(), netdev)?
                    .check_arrival(self.tcp.arrival_interface())
            }),
            Carrier::Native(native) => native.check_route(),
            Carrier::Tcp | Carrier::Closed => Ok(()),
        }
    }

    /// Makes way for a protection. A mode that cannot use TCP refuses it, as a native socket does.
    pub(super) fn allow_protection(self: &Arc<Self>) -> Result {
        if self.is_strict() || self.mode() == Mode::Native || self.substitute().is_some() {
            return Err(ENOPROTOOPT);
        }
        self.keep_on_tcp(Reason::Secured)
    }

    /// Has the present connection stay on TCP. Fails with `EBUSY` if it is too late for that.
    pub(super) fn keep_on_tcp(self: &Arc<Self>, reason: Reason) -> Result {
        let machine = &mut *self.machine.lock();
        if self.is_strict() || self.substitute().is_some() {
            return Err(EBUSY);
        }
        let is_undecided =
            matches!(machine.stage, Stage::Young(_) | Stage::Deferred | Stage::Unasked(_));
        let carrier = self.carrier.lock();
        let Carrier::Beside(connection) = carrier.clone() else {
            // Under this lock, so that a claim which is under way sees it.
            if is_undecided {
                self.set(Flag::Settled);
            }
            drop(carrier);
            if is_undecided {
                self.stay(machine, reason);
            }
            return Ok(());
        };
        drop(carrier);
        // A client may switch, and send, as soon as its server has admitted it.
        let is_admitted = self.inherited.is_some() && !is_undecided && machine.trace.is_none();
        if self.has(Flag::Committed) || is_admitted {
            return Err(EBUSY);
        }
        self.give_up(machine, &connection, reason);
        Ok(())
    }
}
