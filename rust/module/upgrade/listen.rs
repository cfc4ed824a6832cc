// SPDX-License-Identifier: GPL-2.0

//! Listening and accepting.
//!
//! A strict listener shows a connection only once it has switched, so its program never holds a
//! socket that it could not write to yet. Those that switch overtake those that have not.

use super::machine::{Kick, Machine};
use super::{Carrier, Flag, Mode, Reason, Upgrade};
use crate::cm::{Service, UPGRADE_PORT};
use crate::connection::{Status, Wait};
use crate::native::Native;
use crate::stream::POLL_IN;
use crate::sys::abi::{TCP_DEFER_ACCEPT, TCP_FASTOPEN, TCP_FASTOPEN_CONNECT};
use crate::sys::prelude::*;
use crate::sys::socket::{Accept, ProtoOps, TcpSocket};
use crate::sys::task::FOREVER;
use crate::sys::work::Work;
use core::sync::atomic::Ordering;
use kernel::sync::Arc;

/// Options that would put payload on TCP, or wait for some, before an upgrade.
pub(super) const NOT_STRICT: [u32; 3] = [TCP_DEFER_ACCEPT, TCP_FASTOPEN, TCP_FASTOPEN_CONNECT];

/// Whether a strict listener's child is ready or has failed, once it is either.
fn verdict(child: Option<&Upgrade>) -> Option<bool> {
    match child {
        Some(child) if child.has(Flag::Ready) => Some(true),
        Some(child) if child.is_strict() && !child.has(Flag::Settled) => None,
        _ => Some(false),
    }
}

impl Upgrade {
    /// Shows the socket in the status files.
    pub(super) fn list(self: &Arc<Self>, machine: &mut Machine) {
        machine.is_listed = machine.is_listed || self.namespace.list(self.clone()).is_ok();
    }

    pub(super) fn start_listening(
        self: &Arc<Self>,
        socket: TcpSocket<'_>,
        backlog: usize,
    ) -> Result {
        let machine = &mut *self.machine.lock();
        if self.mode() != Mode::Native {
            let is_new = self.tcp.state() != Status::LISTEN;
            if is_new && self.substitute().is_some_and(|native| !native.is_idle()) {
                return Err(EINVAL);
            }
            // On iWARP only a connection that is younger than the service can be upgraded.
            let _early =
                (is_new && self.is_strict()).then(|| Service::new(self.tcp.net(), UPGRADE_PORT));
            if self.tcp.state() == Status::CLOSE {
                // A child would be made from the disguise, and outlive it.
                self.tcp.bar_direct_readers::<Self>(false);
            }
            socket.listen(backlog)?;
            if is_new {
                self.stop(machine, socket.socket);
            }
            // A strict listener that cannot be asked for upgrades would never have a connection.
            if let Some(error) = self.tend_listener(machine).err().filter(|_| self.is_strict()) {
                self.stop_listening(machine);
                return socket.shutdown(0).and(Err(error));
            }
        }
        self.list(machine);
        self.listen_natively(socket, backlog)
    }

    /// Starts the native half of a listener whose mode has one.
    pub(super) fn listen_natively(&self, socket: TcpSocket<'_>, backlog: usize) -> Result {
        if ![Mode::Native, Mode::Both].contains(&self.mode()) {
            return Ok(());
        }
        let listen = || {
            let native = self.native()?;
            Native::listen(native.as_arc_borrow(), socket.socket, backlog)?;
            self.set_carrier(Carrier::Native(native));
            Ok(())
        };
        // Beside TCP it is a convenience, and on iWARP both cannot have the port.
        listen().or_else(|error| if self.mode() == Mode::Both { Ok(()) } else { Err(error) })
    }

    /// The socket's native half, or a new one.
    pub(super) fn native(&self) -> Result<Arc<Native>> {
        match self.carrier() {
            Carrier::Native(native) => Ok(native),
            _ => Native::hosted(&self.tcp, self.zcopy_threshold.load(Ordering::Relaxed)),
        }
    }

    /// Makes a TCP listener reachable for upgrades. If that fails, its connections stay on TCP.
    pub(super) fn tend_listener(self: &Arc<Self>, machine: &mut Machine) -> Result {
        if self.tcp.state() != Status::LISTEN
            || self.inherited.is_some()
            || machine.is_listener
            || self.mode() == Mode::Tcp
            || self.has(Flag::Settled)
        {
            return Ok(());
        }
        self.list(machine);
        self.namespace.rendezvous.add_listener(self)?;
        machine.is_listener = true;
        let service = Service::new(self.tcp.net(), UPGRADE_PORT)?;
        let is_unreachable = service.is_unreachable();
        machine.service = Some(Arc::new(service, GFP_MAYFAIL)?);
        if self.namespace.tenure.is_taken() {
            self.set_reason(Reason::PortTaken);
        }
        (!is_unreachable).then_some(()).ok_or(EADDRINUSE)
    }

    pub(super) fn stop_listening(&self, machine: &mut Machine) {
        if core::mem::take(&mut machine.is_listener) {
            machine.service = None;
            self.namespace.rendezvous.remove_listener(self);
        }
    }

    /// Says that a strict child is ready, or is to be thrown away.
    pub(super) fn tell_listeners(&self) {
        if self.inherited.is_some() {
            self.namespace.rendezvous.each_listener(self.tcp.local().port(), |listener| {
                if self.has(Flag::Ready) {
                    listener.tcp.data_ready();
                } else {
                    Work::<Kick>::schedule(listener);
                }
            });
        }
    }

    /// Resets a strict listener's children that have failed, whether or not it is accepting.
    pub(super) fn discard_failures(&self, _: &mut Machine) {
        let has_failed = |child: Option<&Self>| verdict(child).filter(|&ready| !ready);
        while self.is_strict()
            && self.tcp.find_child(true, has_failed).is_some()
            && self.tcp.discard_child().is_ok()
        {}
    }

    /// Returns whether a child that is ready is now first.
    fn sort_children(&self, machine: &mut Machine) -> bool {
        self.discard_failures(machine);
        self.tcp.find_child(true, |child| verdict(child).filter(|&ready| ready)).is_some()
    }

    fn has_child(&self, socket: TcpSocket<'_>) -> bool {
        if self.is_strict() {
            self.tcp.find_child(false, verdict).is_some()
        } else {
            socket.poll(None) & POLL_IN != 0
        }
    }

    /// What `poll` reports for a TCP listener.
    pub(super) fn listener_events(&self, socket: TcpSocket<'_>) -> u32 {
        let native = match self.carrier() {
            Carrier::Native(native) => native.events(socket.socket) & POLL_IN,
            _ => 0,
        };
        let ready = self.has_child(socket)
            && (!self.is_strict() || self.sort_children(&mut self.machine.lock()));
        native | if ready { POLL_IN } else { 0 }
    }

    pub(super) fn accept_next(
        self: &Arc<Self>,
        socket: TcpSocket<'_>,
        accept: &mut Accept,
    ) -> Result {
        let mut wait = Wait::new(if accept.is_blocking() { self.tcp.receive_timeout() } else { 0 });
        loop {
            let native = match self.carrier() {
                Carrier::Native(native) if self.tcp.state() != Status::LISTEN => {
                    return Native::accept(native.as_arc_borrow(), socket.socket, accept);
                }
                Carrier::Native(native) => Some(native),
                _ => None,
            };
            if let Some(result) = native.as_ref().and_then(|native| native.accept_ready(accept)) {
                return result;
            }
            let accepted = if self.is_strict() && self.tcp.state() == Status::LISTEN {
                let mut machine = self.machine.lock();
                self.sort_children(&mut machine)
                    .then(|| socket.accept_ulp(accept, false))
                    .unwrap_or(Err(EAGAIN))
            } else if native.is_some() {
                socket.accept_ulp(accept, false)
            } else {
                return socket.accept_ulp(accept, true).map(|child| self.welcome(child));
            };
            if !matches!(accepted, Err(EAGAIN)) {
                return accepted.map(|child| self.welcome(child));
            }
            wait.check()?;
            wait.sleep([Some(socket.socket.wait_queue()), None], FOREVER, || {
                let native_has =
                    native.as_ref().is_some_and(|native| native.events(socket.socket) != 0);
                self.tcp.state() != Status::LISTEN || native_has || self.has_child(socket)
            });
        }
    }

    /// Gives an accepted socket what it could not inherit in softirq.
    fn welcome(&self, child: Option<Arc<Self>>) {
        let Some(child) = child else { return };
        // It may outlive the listener, and still be asked.
        let service = self.machine.lock().service.clone();
        if let Some(owner) = self.owner.as_ref() {
            child.owner.populate(owner.clone());
        }
        let threshold = self.zcopy_threshold.load(Ordering::Relaxed);
        child.zcopy_threshold.store(threshold, Ordering::Relaxed);
        child.mode.store(self.mode() as u32, Ordering::Relaxed);
        let mut machine = child.machine.lock();
        child.list(&mut machine);
        if self.mode() == Mode::Tcp && child.set(Flag::Claimed) {
            child.stay(&mut machine, Reason::Disabled);
        } else if !child.has(Flag::Claimed) {
            machine.service = service;
            if self.namespace.tenure.is_taken() && child.reason() == Reason::Unasked {
                child.set_reason(Reason::PortTaken);
            }
        } else if threshold != -1 {
            child.retune();
        }
        // A failure that came while it was in the queue could not be applied there.
        if child.has(Flag::Claimed) {
            child.trace_accepted(&mut machine);
            Work::<Kick>::schedule(&child);
        }
    }
}
