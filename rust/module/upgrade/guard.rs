// SPDX-License-Identifier: GPL-2.0

//! What must keep a stream on TCP: its protections, its route, and readers that go past us.

use super::resume::distance;
use super::{Control, Note, Upgrade};
use crate::base::status::{Mode, Reason, Transport};
use crate::base::{now, params};
use crate::connection::{Connection, Status};
use crate::protocol::upgrade::{Machine, UPGRADE_TIMEOUT};
use crate::protocol::{Instant, Span};
use crate::rdma::route::{self, Detour, Finding, Trace};
use crate::sys::abi::*;
use crate::sys::prelude::*;
use crate::sys::socket::{route::Flow, KernelSocket};
use crate::sys::task;
use core::sync::atomic::Ordering;
use kernel::sync::Arc;

/// A stream moves again only once TCP holds at most this much beyond the socket's buffers.
const MAX_EXCESS: usize = 64 << 10;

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
        let ((_, received), unread) = (self.tcp_bytes(), self.tcp.unread());
        self.tcp.is_taken() || received > unread as u64 && !self.has(Note::HasRead)
    }

    /// Whether TCP still holds more than its buffers allow, from the last link. Each further move
    /// could add as much again.
    pub(super) fn is_overfull(&self) -> bool {
        let history = self.history();
        let rejoined = history.rejoined.map(|end| distance(self.tcp.copied_seq(), end));
        let queued = || self.tcp.queue_ioctl(SIOCOUTQ).map_or(0, |count| count as usize);
        rejoined.is_some_and(|count| (MAX_EXCESS..=self.tcp.unread()).contains(&count))
            || history.rdma.iter().any(|&bytes| bytes > 0)
                && queued().saturating_sub(self.tcp.send_buffer() as usize) > MAX_EXCESS
    }

    /// What forbids an upgrade, on either side.
    pub(super) fn obstacle(&self) -> Result<(), Reason> {
        let view = self.view();
        let is_half_closed = view.is_write_shut() || view.is_read_shut() && !self.is_strict();
        if params::UPGRADE.get() == 0 || self.mode() == Mode::Tcp || self.tcp.is_bypassed() {
            Err(Reason::Disabled)
        } else if self.tcp.is_protected() {
            Err(Reason::Secured)
        } else if self.needs_tcp() || self.tcp.reports_arrivals() && !self.is_strict() {
            Err(Reason::SocketOption)
        } else if self.tcp.state() != Status::ESTABLISHED || is_half_closed {
            Err(Reason::Closing)
        } else if self.has_direct_reader() {
            Err(Reason::DirectReader)
        } else if self.is_overfull() {
            Err(Reason::NoResources)
        } else {
            Ok(())
        }
    }

    /// Admits the connection once TCP's packets are known to go RDMA's way, in both directions.
    pub(super) fn trace(self: &Arc<Self>, control: &mut Control, connection: &Arc<Connection>) {
        if control.trace.is_none() {
            control.trace = self.charge(|| KBox::new(Trace::new(now()), GFP_MAYFAIL).ok());
        }
        // Once the link is admitted the stream may depend on it, and that would be too late to fail.
        if control.lingering.is_none() {
            control.lingering = KernelSocket::new(&self.tcp).ok();
        }
        let trace = control.lingering.as_ref().and(control.trace.as_deref_mut());
        let trace = trace.ok_or(Reason::NoResources);
        match trace.and_then(|trace| self.look(trace, connection)) {
            Ok(Some(due)) => self.tick_at(due),
            Ok(None) => {
                control.trace = None;
                self.tell(Machine::admit);
                connection.admit();
            }
            Err(reason) => self.tell(|machine| machine.give_up(reason)),
        }
    }

    /// Returns when to look again.
    fn look(&self, trace: &mut Trace, connection: &Connection) -> Result<Option<Instant>, Reason> {
        self.obstacle()?;
        // Such a reader would take a record for payload. Later ones see the link.
        if self.free_readers.load(Ordering::SeqCst) != 0 {
            return Ok(Some(now().after(Span::millis(1))));
        }
        self.route_generation.store(self.tcp.route_generation(), Ordering::Relaxed);
        if !self.is_strict() && !self.tcp.is_accepted() && self.tcp.net().filters_output() {
            // See `trace_accepted`. Accepting it runs the machine sooner.
            return Ok(Some(now().after(UPGRADE_TIMEOUT)));
        }
        let netdev = connection.netdev().ok_or(Reason::NoDevice)?;
        let (tcp, owner) = (&self.tcp, self.owner()?);
        let passage = match trace
            .look((tcp, &owner), (&self.flow(), netdev), now(), || tcp.try_acknowledge())?
        {
            Finding::Later(due) => return Ok(Some(due)),
            Finding::Shared(passage) => passage,
        };
        passage.check_arrival(tcp.arrival_interface())?;
        if passage.is_local() {
            self.note(Note::Local);
        }
        Ok(None)
    }

    /// Netfilter may choose a route by the socket's owner, which a child gets when it is accepted.
    /// One in auto mode has waited for that. A strict one could not, so it is traced again before
    /// its program can send, and is reset if that fails.
    pub(super) fn trace_accepted(self: &Arc<Self>, control: &mut Control) {
        control.trace = None;
        let Some(connection) = self.connection() else { return };
        let netdev =
            connection.netdev().filter(|_| self.is_strict() && self.tcp.net().filters_output());
        let Some((netdev, owner)) = netdev.zip(self.owner().ok()) else { return };
        let (tcp, mut trace) = (&self.tcp, Trace::new(now()));
        while [Status::ESTABLISHED, Status::CLOSE_WAIT].contains(&tcp.state()) {
            match trace.look((tcp, &owner), (&self.flow(), netdev), now(), || tcp.try_acknowledge())
            {
                Ok(Finding::Shared(_)) => return,
                Ok(Finding::Later(due)) => task::pause(due.since(now()).0),
                Err(detour) => return self.act(control, |machine| machine.give_up(detour.into())),
            }
        }
    }

    /// Whether the connection beside TCP, if any, still goes the way that was chosen for the socket.
    pub(crate) fn check_route(&self) -> Result<(), Detour> {
        let Some(netdev) = self.connection().and_then(|it| it.netdev()) else { return Ok(()) };
        route::check(&self.tcp, &self.flow(), netdev)?.check_arrival(self.tcp.arrival_interface())
    }

    /// Whether any route, rule or IPsec policy has changed since the link's way was checked.
    #[inline(always)]
    pub(super) fn may_be_diverted(&self) -> bool {
        self.route_generation.load(Ordering::Relaxed) != self.tcp.route_generation()
    }

    /// Checks the way again, and returns the reason to leave if there is one. A stream that a
    /// mapping holds on RDMA is then reset.
    pub(super) fn recheck_route(&self) -> Option<Reason> {
        let generation = self.tcp.route_generation();
        let detour = self.view().resumes().then(|| self.check_route().err()).flatten();
        if detour.is_none() {
            self.route_generation.store(generation, Ordering::Relaxed);
        }
        detour.map(Reason::from)
    }

    /// `SDP_MOVE`.
    pub(crate) fn move_to(self: &Arc<Self>, transport: Transport) -> Result {
        self.reserve_jobs(GFP_MAYFAIL)?;
        let (control, mut result) = (&mut *self.lock(), Err(EINVAL));
        self.act(control, Machine::refresh);
        self.act(control, |machine| match transport {
            Transport::Tcp => result = machine.move_to_tcp(Reason::Requested).or(Err(EBUSY)),
            Transport::Upgraded => result = machine.want_link().then_some(()).ok_or(EOPNOTSUPP),
            Transport::Native => {}
        });
        result
    }

    /// Has the present connection stay on TCP, or begin to go back there for good. Fails with
    /// `EBUSY` if it cannot.
    pub(crate) fn keep_on_tcp(self: &Arc<Self>, control: &mut Control, reason: Reason) -> Result {
        if self.view().has_link() {
            self.act(control, Machine::refresh);
        }
        let mut result = Ok(());
        self.act(control, |machine| result = machine.keep_on_tcp(reason));
        result.map_err(|_| EBUSY)
    }
}
