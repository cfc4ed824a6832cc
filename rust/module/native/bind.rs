// SPDX-License-Identifier: GPL-2.0

//! bind, listen and accept.

use super::listener::{Child, InheritedOptions, Listener};
use super::ports::{Binding, Claim};
use super::{address, Control, Native, Role, IDLE};
use crate::connection::{Status, Wait};
use crate::rdma::Service;
use crate::sys::prelude::*;
use crate::sys::socket::{Accept, Socket};
use crate::sys::task::FOREVER;
use core::net::SocketAddr;
use kernel::sync::Arc;

impl Native {
    /// Checks in the order that TCP does, so that the errors are the same.
    pub(super) fn bind_address(&self, control: &mut Control, bytes: &[u8]) -> Result {
        let (net, options) = (self.sock.net(), control.options);
        let mut local = address::parse_local(bytes, self.ipv6)?;
        if local.is_ipv6() && local.ip().is_multicast()
            || local.is_ipv4() && self.ipv6 && options.v6_only != 0
        {
            return Err(EINVAL);
        }
        let scoped = matches!(local, SocketAddr::V6(local) if local.scope_id() != 0 && local.ip().is_unicast_link_local());
        let interface =
            address::resolve_scope(&mut local, if scoped { 0 } else { self.sock.bound_device() })?;
        if scoped && net.interface(interface).is_none() {
            return Err(ENODEV);
        }
        if options.free_bind == 0 && !net.may_bind_address(local.ip()) {
            return Err(EADDRNOTAVAIL);
        }
        if !net.may_bind_port(local.port()) {
            return Err(EACCES);
        }
        if control.binding.is_some() || !matches!(self.role(), Role::Idle { .. }) {
            return Err(EINVAL);
        }
        self.sock.set_bound_device(interface);
        let unbound = core::mem::replace(&mut control.local, local);
        if local.port() != 0 || options.bind_without_port == 0 {
            self.take_port(control).inspect_err(|_| control.local = unbound)?;
        }
        control.bound = local;
        if local.is_ipv6() && !local.ip().is_unspecified() {
            control.options.v6_only = 1;
        }
        Ok(())
    }

    pub(super) fn claim(&self, control: &Control) -> Claim {
        Claim::new(&self.sock, control.local.ip(), control.options.v6_only != 0, control.peer)
    }

    /// Takes the local address's port, or a free one if that is 0, unless the socket has one.
    pub(super) fn take_port(&self, control: &mut Control) -> Result<Arc<Binding>> {
        let binding = match &control.binding {
            Some(binding) => binding.clone(),
            None => Binding::new(self.sock.net(), control.local.port(), self.claim(control))?,
        };
        control.local.set_port(binding.port);
        control.binding = Some(binding.clone());
        Ok(binding)
    }

    /// Returns to the address that the program bound, and gives up a port that it did not choose.
    pub(super) fn release_port(&self, control: &mut Control) {
        (control.local, control.peer) = (control.bound, None);
        if control.bound.port() == 0 {
            control.binding = None;
        }
        control.binding.iter().for_each(|binding| binding.update(self.claim(control)));
    }

    pub(super) fn inherited(&self, control: &Control) -> InheritedOptions {
        InheritedOptions {
            sock: self.sock.options(),
            options: control.options.inherited(),
            tuning: control.options.tuning(&self.sock),
        }
    }

    pub(super) fn start_listening(&self, backlog: usize) -> Result {
        let control = &mut *self.control.lock();
        match self.role() {
            Role::Idle { .. } => {}
            Role::Stream(_) => return Err(EINVAL),
            Role::Listening(listener) => {
                listener.set_backlog(backlog);
                return Ok(());
            }
        }
        let binding = self.take_port(control)?;
        let listener =
            Listener::new(&self.sock, self.namespace.clone(), self.inherited(control), backlog)?;
        let service = Service::new::<Self>(self.sock.net(), binding.port)?;
        binding.listen(self.claim(control), listener.clone())?;
        control.service = Some(service);
        self.sock.set_state(Status::LISTEN);
        self.set_role(control, Role::Listening(listener));
        Ok(())
    }

    /// Resets the connections that were not accepted.
    pub(super) fn stop_listening(&self, control: &mut Control) {
        let Role::Listening(listener) = self.role() else { return };
        control.binding.iter().for_each(|binding| binding.stop_listening());
        control.service = None;
        listener.close();
        self.sock.set_state(Status::CLOSE);
        self.set_role(control, IDLE);
        self.release_port(control);
    }

    /// Accepts a connection if one is ready.
    pub(crate) fn accept_ready(&self, accept: &mut Accept) -> Option<Result> {
        let Role::Listening(listener) = self.role() else { return Some(Err(EINVAL)) };
        let child = listener.take_child()?;
        Some(self.adopt(&child, accept).inspect_err(|_| child.connection.close(Some(0))))
    }

    pub(super) fn accept_next(&self, socket: &Socket, accept: &mut Accept) -> Result {
        let mut wait =
            Wait::new(if accept.is_blocking() { self.sock.receive_timeout() } else { 0 });
        loop {
            if let Some(result) = self.accept_ready(accept) {
                return result;
            }
            wait.check()?;
            let is_ready =
                || !matches!(self.role(), Role::Listening(listener) if !listener.has_child());
            wait.sleep([Some(socket.wait_queue()), None], FOREVER, is_ready);
        }
    }

    /// Makes the socket of an accepted connection.
    fn adopt(&self, child: &Child, accept: &mut Accept) -> Result {
        let (binding, for_kernel) = (self.control.lock().binding.clone(), accept.is_for_kernel());
        accept.new.make(self.sock.net(), self.ipv6, for_kernel, |sock| {
            let native = Self::new(sock, self.ipv6)?;
            native.namespace.list(native.clone())?;
            sock.lock()?.inherit(&child.inherited.sock);
            sock.lock()?.inherit_label(&self.sock);
            if let SocketAddr::V6(peer) = child.peer {
                sock.set_bound_device(if peer.scope_id() != 0 {
                    peer.scope_id() as i32
                } else {
                    sock.bound_device()
                });
            }
            let control = &mut *native.control.lock();
            (control.options, control.binding) = (child.inherited.options, binding);
            (control.local, control.peer) = (child.local, Some(child.peer));
            native.set_role(control, Role::Stream(child.connection.clone()));
            child.connection.lock().attach(native.clone());
            Ok(native.clone())
        })
    }
}
