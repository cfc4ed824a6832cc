// SPDX-License-Identifier: GPL-2.0

//! connect and shutdown, as `inet_stream_connect` and `inet_shutdown` do them.

use super::ports::Ticket;
use super::{address, Control, Native, Role, IDLE};
use crate::base::owner::{Owner, Reservation};
use crate::base::stats::Counter;
use crate::connection::{ConnectParams, Connection, Status, Wait};
use crate::rdma::route::{self, Detour};
use crate::sys::abi::{AF_UNSPEC, IPPROTO_TCP};
use crate::sys::address::family;
use crate::sys::net::{Netdev, LOOPBACK_INDEX};
use crate::sys::prelude::*;
use crate::sys::socket::route::Flow;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use kernel::sync::Arc;

impl Native {
    pub(super) fn connect_to(self: &Arc<Self>, bytes: &[u8], blocking: bool) -> Result {
        let mut control = self.control.lock();
        if family(bytes)? == AF_UNSPEC {
            control.disconnects = control.disconnects.wrapping_add(1);
            self.disconnect(&mut control);
            return Ok(());
        }
        let (connection, unfinished) = match self.role() {
            Role::Stream(connection) if control.connecting => (connection, EALREADY),
            Role::Stream(_) | Role::Listening(_) => return Err(EISCONN),
            Role::Idle { .. } => {
                let destination = address::parse(bytes, self.ipv6)?;
                let started = self.start_connecting(&mut control, destination);
                let started = started
                    .inspect_err(|_| self.namespace.stats.count(Counter::ConnectFailures))?;
                // TCP's answer never comes within the call either.
                if !blocking {
                    return Err(EINPROGRESS);
                }
                (started, EINPROGRESS)
            }
        };
        let disconnects = control.disconnects;
        drop(control);

        let mut wait = Wait::new(if blocking { self.sock.send_timeout() } else { 0 });
        let mut guard = connection.lock();
        while guard.endpoint().is_none() && guard.connect_error().is_none() {
            guard
                .wait(&mut wait)
                .map_err(|error| if error == EAGAIN { unfinished } else { error })?;
        }
        drop(guard);

        let mut control = self.control.lock();
        if !self.connection().is_some_and(|current| Arc::ptr_eq(&current, &connection)) {
            // Another thread has disconnected the socket, or shut it down.
            let reset = control.disconnects == disconnects;
            return if reset { self.sock.take_error() } else { Ok(()) }.and(Err(EPIPE));
        }
        control.connecting = false;
        // A connection that was made and then reset before this thread ran was still made.
        if connection.status().has(Status::OPENED)
            && (unfinished == EINPROGRESS || connection.status().state() != Status::CLOSE)
        {
            return Ok(());
        }
        let error = self.sock.take_error().and(Err(ECONNABORTED));
        self.disconnect(&mut control);
        error
    }

    fn start_connecting(
        self: &Arc<Self>,
        control: &mut Control,
        mut destination: SocketAddr,
    ) -> Result<Arc<Connection>> {
        if destination.is_ipv4() && self.ipv6 && control.options.v6_only != 0 {
            return Err(ENETUNREACH);
        }
        let bound = Some(control.local.ip()).filter(|ip| !ip.is_unspecified());
        if destination.ip().is_unspecified() {
            let loopback: IpAddr = if destination.is_ipv4() {
                Ipv4Addr::LOCALHOST.into()
            } else {
                Ipv6Addr::LOCALHOST.into()
            };
            destination.set_ip(bound.filter(IpAddr::is_ipv4).unwrap_or(loopback));
        }
        let interface = address::resolve_scope(&mut destination, self.sock.bound_device())?;
        let route = self.sock.source(destination.ip(), bound, interface)?;
        self.sock.set_bound_device(interface);
        control.local = SocketAddr::new(route.address, control.local.port());
        let started = address::resolve_scope(&mut control.local, interface).and_then(|_| {
            let binding = self.take_port(control).map_err(|error| {
                if error == EADDRINUSE {
                    EADDRNOTAVAIL
                } else {
                    error
                }
            })?;
            control.peer = Some(destination);
            binding.connect(self.claim(control))?;
            self.connect(control, destination, route.is_local)
        });
        let connection = started.inspect_err(|_| self.release_port(control))?;
        control.connecting = true;
        self.set_role(control, Role::Stream(connection.clone()));
        Ok(connection)
    }

    fn connect(
        self: &Arc<Self>,
        control: &Control,
        destination: SocketAddr,
        is_local: bool,
    ) -> Result<Arc<Connection>> {
        let (net, interface) = (self.sock.net(), self.sock.bound_device());
        let arrives_on = if interface == 0 { LOOPBACK_INDEX } else { interface };
        let credential = is_local.then(|| Ticket::issue(net, arrives_on)).transpose()?;
        let tuning = control.options.tuning(&self.sock);
        let memory = Reservation::new(&Owner::of(&self.sock)?);
        let connection =
            Connection::new(self.namespace.clone(), memory, self.clone(), tuning, true)?;
        let traffic_class = control.options.traffic_class(destination.is_ipv6());
        self.sock.set_error(None);
        self.sock.set_state(connection.status().state());
        let request = ConnectParams {
            source: control.local,
            destination,
            interface,
            traffic_class,
            is_optional: false,
            is_local,
            credential,
        };
        let allows =
            |netdev| self.check_netdev(control, netdev, traffic_class).map_err(|_| ENETUNREACH);
        connection
            .connect(net, request, allows)
            .inspect_err(|_| self.sock.set_state(Status::CLOSE))?;
        Ok(connection)
    }

    fn check_netdev(
        &self,
        control: &Control,
        netdev: Netdev,
        traffic_class: u8,
    ) -> Result<(), Detour> {
        let (protocol, interface) = (IPPROTO_TCP as u8, self.sock.bound_device());
        let flow = |peer| Flow { local: control.local, peer, protocol, traffic_class, interface };
        control.peer.map_or(Ok(()), |peer| route::check_native(&self.sock, &flow(peer), netdev))
    }

    /// Whether its connection, if it has one, still goes the way that was chosen for the socket.
    pub(crate) fn check_route(&self) -> Result<(), Detour> {
        let control = self.control.lock();
        let class = control.options.traffic_class(control.local.is_ipv6());
        let netdev = self.connection().and_then(|connection| connection.netdev());
        netdev.map_or(Ok(()), |netdev| self.check_netdev(&control, netdev, class))
    }

    /// Makes the socket as good as new, but for its options and what the program bound.
    fn disconnect(&self, control: &mut Control) {
        self.stop_listening(control);
        if let Role::Stream(connection) = self.set_role(control, IDLE) {
            connection.lock().detach();
            if connection.status().state() != Status::CLOSE {
                self.sock.set_error(Some(ECONNRESET));
            }
            connection.close(Some(0));
            self.release_port(control);
        }
        control.connecting = false;
        self.sock.set_state(Status::CLOSE);
        self.sock.set_peek_offset(-1);
        self.sock.error_report();
    }

    pub(super) fn shut(&self, read: bool, write: bool) -> Result {
        let control = &mut *self.control.lock();
        let result = match self.role() {
            Role::Idle { read_shut, write_shut } => {
                self.set_role(
                    control,
                    Role::Idle { read_shut: read_shut || read, write_shut: write_shut || write },
                );
                Err(ENOTCONN)
            }
            Role::Listening(_) if !read => Ok(()),
            Role::Stream(connection) if !connection.status().is_connecting() => {
                let was_closed = connection.status().state() == Status::CLOSE;
                control.connecting &= was_closed;
                connection.lock().apply(|endpoint| {
                    if read {
                        endpoint.shut_read();
                    }
                    if write {
                        endpoint.shut_write();
                    }
                });
                was_closed.then_some(ENOTCONN).map_or(Ok(()), Err)
            }
            Role::Listening(_) | Role::Stream(_) => {
                self.disconnect(control);
                Ok(())
            }
        };
        self.sock.state_change();
        result
    }
}
