// SPDX-License-Identifier: GPL-2.0

//! Listening and accepting.
//!
//! A strict listener shows a connection only once it has switched, so its program never holds a
//! socket that it could not write to yet. Those that switch overtake those that have not.

use super::{Child, Control, Rendezvous, Upgrade};
use crate::base::status::{Mode, Reason};
use crate::connection::Status;
use crate::protocol::upgrade::Machine;
use crate::rdma::{Service, UPGRADE_PORT};
use crate::stream::POLL_IN;
use crate::sys::prelude::*;
use crate::sys::socket::{Accept, Heritage, TcpSocket};
use kernel::sync::Arc;

/// A TCP listener's place in the rendezvous, and the service that brings requests for its children.
pub(super) struct Listener {
    rendezvous: Arc<Rendezvous>,
    address: usize,
    pub(super) service: Option<Arc<Service>>,
}

impl Listener {
    fn new(socket: &Arc<Upgrade>) -> Result<KBox<Self>> {
        let (rendezvous, address) = (Rendezvous::of(socket.tcp.net())?, Arc::as_ptr(socket).addr());
        let listener = KBox::new(Self { rendezvous, address, service: None }, GFP_MAYFAIL)?;
        listener.rendezvous.add_listener(socket)?;
        Ok(listener)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.rendezvous.remove_listener(self.address);
    }
}

/// Whether a strict listener's child is ready or has failed, once it is either.
fn verdict(child: Option<&Upgrade>) -> Option<bool> {
    match child.map(Upgrade::view) {
        Some(view) if view.is_ready() => Some(true),
        Some(view) if view.is_held() && !view.is_settled() => None,
        _ => Some(false),
    }
}

impl Upgrade {
    pub(crate) fn listen_tcp(
        self: &Arc<Self>,
        control: &mut Control,
        socket: TcpSocket<'_>,
        backlog: usize,
    ) -> Result {
        let state = self.tcp.state();
        let is_new = state != Status::LISTEN;
        if is_new {
            // TCP's own tests, since a socket that goes on with its connection keeps its bar.
            if state != Status::CLOSE || !socket.socket.is_unconnected() {
                return Err(EINVAL);
            }
            // Children are made from their listener's protocol, which should be TCP's own.
            self.tcp.bar_direct_readers::<Self>(false);
        }
        // On iWARP only a connection that is younger than the service can be upgraded.
        let _early = (is_new && self.is_strict())
            .then(|| Service::new::<Child>(self.tcp.net(), UPGRADE_PORT));
        socket.listen(backlog)?;
        if is_new {
            self.stop(control);
        }
        // A strict listener that cannot be asked for upgrades would never have a connection.
        if let Some(error) = self.start_service(control).err().filter(|_| self.is_strict()) {
            control.listener = None;
            return socket.shutdown(0).and(Err(error));
        }
        Ok(())
    }

    /// Changes the mode of a socket that is unconnected or listens.
    pub(crate) fn change_mode(self: &Arc<Self>, control: &mut Control, mode: Mode) -> Result {
        if mode == Mode::Strict {
            self.reserve_jobs(GFP_MAYFAIL)?;
        }
        self.store_mode(mode);
        // TCP's queue may still hold the bytes of a connection that has ended.
        self.tcp.bar_direct_readers::<Self>(self.is_strict() && self.tcp.state() == Status::CLOSE);
        self.tcp.set_heritage::<Self>(self.heritage());
        self.start_service(control)
            .or_else(|error| if self.is_strict() { Err(error) } else { Ok(()) })
    }

    /// Makes a TCP listener reachable for upgrades. If that fails, its connections stay on TCP.
    pub(super) fn start_service(self: &Arc<Self>, control: &mut Control) -> Result {
        if self.heritage() == Heritage::Nothing {
            control.listener = None;
        }
        if self.tcp.state() != Status::LISTEN
            || self.child.is_some()
            || control.listener.is_some()
            || self.mode() == Mode::Tcp
        {
            return Ok(());
        }
        self.list(control);
        self.owner().or(Err(ENOMEM))?;
        let listener = control.listener.insert(Listener::new(self)?);
        let service = Service::new::<Child>(self.tcp.net(), UPGRADE_PORT)?;
        let (is_unreachable, is_taken) = (service.is_unreachable(), service.hold.is_taken());
        listener.service = Some(Arc::new(service, GFP_MAYFAIL)?);
        if is_taken {
            self.tell(Machine::port_taken);
        }
        (!is_unreachable).then_some(()).ok_or(EADDRINUSE)
    }

    /// Says that a strict child is ready, or is to be thrown away.
    pub(super) fn tell_listeners(&self) {
        if let Some(Ok(rendezvous)) = self.child.map(|_| Rendezvous::of(self.tcp.net())) {
            rendezvous.each_listener(self.tcp.local().port(), |listener| {
                if self.view().is_ready() {
                    listener.tcp.data_ready();
                } else {
                    listener.kick();
                }
            });
        }
    }

    /// Resets a strict listener's children that have failed, whether or not it is accepting.
    pub(super) fn discard_failures(&self, _: &mut Control) {
        let has_failed = |child: Option<&Self>| verdict(child).filter(|&ready| !ready);
        while self.is_strict()
            && self.tcp.find_child(true, has_failed).is_some()
            && self.tcp.discard_child().is_ok()
        {}
    }

    /// Returns whether a child that is ready is now first.
    fn sort_children(&self, control: &mut Control) -> bool {
        self.discard_failures(control);
        self.tcp.find_child(true, |child| verdict(child).filter(|&ready| ready)).is_some()
    }

    pub(crate) fn has_child(&self, socket: TcpSocket<'_>) -> bool {
        if self.is_strict() {
            self.tcp.find_child(false, verdict).is_some()
        } else {
            socket.poll(None) & POLL_IN != 0
        }
    }

    /// Whether `poll` reports a TCP listener readable.
    pub(crate) fn is_acceptable(&self, socket: TcpSocket<'_>) -> bool {
        self.has_child(socket) && (!self.is_strict() || self.sort_children(&mut self.lock()))
    }

    /// Accepts from TCP. Unless it `may_block`, which a strict listener must not, it does not wait.
    pub(crate) fn accept_tcp(
        self: &Arc<Self>,
        socket: TcpSocket<'_>,
        accept: &mut Accept,
        may_block: bool,
    ) -> Result {
        let child = if self.is_strict() && self.tcp.state() == Status::LISTEN && !may_block {
            let control = &mut *self.lock();
            self.sort_children(control).then_some(()).ok_or(EAGAIN)?;
            socket.accept_ulp(accept, false)
        } else {
            socket.accept_ulp(accept, may_block)
        };
        let Some(child) = child? else { return Ok(()) };
        self.init_accepted(&child);
        // A driver that has taken a program's listener, as NFS's server does, reads TCP's queue.
        if accept.is_for_kernel() {
            let _ = child.keep_on_tcp(&mut child.lock(), Reason::DirectReader);
        }
        Ok(())
    }
}
