// SPDX-License-Identifier: GPL-2.0

//! Sockets of families 27 and 28, which are on RDMA from their first byte.
//!
//! Lock order: `control`, the services, a connection, the port
//! table, a listener, `role`.

mod address;
mod bind;
mod connect;
mod hosted;
mod listener;
mod ports;
mod request;
mod sockopt;

pub(crate) use ports::Ports;

use crate::base::namespace::{Listed, Listing, Namespace, Row};
use crate::base::status::Mode;
use crate::connection::{Connection, Host, Status};
use crate::rdma::Service;
use crate::stream::{self, Options, Reading, Stop, DEFAULT_BUFFER};
use crate::sys::abi::{
    AF_INET6_SDP, IPV6_RECVERR, IP_RECVERR, MSG_ERRQUEUE, MSG_FASTOPEN, MSG_OOB, SIOCATMARK,
    SIOCGIFADDR, SIOCGIFBRDADDR, SIOCGIFDSTADDR, SIOCGIFNETMASK, SOL_IP, SOL_IPV6,
};
use crate::sys::prelude::*;
use crate::sys::socket::{
    Accept, Family, Incoming, OptionIn, OptionOut, Outgoing, Placement, PollTable, ProtoOps, Sock,
    Socket,
};
use core::net::SocketAddr;
use kernel::sync::aref::ARef;
use kernel::sync::{new_mutex, new_spinlock, Arc, ArcBorrow, Mutex, SpinLock};
use listener::Listener;
use ports::Binding;

/// What a socket is being used for.
#[derive(Clone)]
enum Role {
    Idle { read_shut: bool, write_shut: bool },
    Listening(Arc<Listener>),
    Stream(Arc<Connection>),
}

const IDLE: Role = Role::Idle { read_shut: false, write_shut: false };

/// What only the calls that set a socket up use. No call waits for the network while it holds this.
struct Control {
    options: Options,
    /// The local address, with IPv4 spelt as IPv4.
    local: SocketAddr,
    /// What the program bound, to which the local address returns after a connection.
    bound: SocketAddr,
    binding: Option<Arc<Binding>>,
    peer: Option<SocketAddr>,
    /// Whether `connect` has yet to report how the connection turned out.
    connecting: bool,
    /// How often the program has connected to `AF_UNSPEC`. It wraps.
    disconnects: u32,
    service: Option<Service>,
    last_bind_error: Option<Error>,
}

#[pin_data]
pub(crate) struct Native {
    sock: ARef<Sock>,
    namespace: Arc<Namespace>,
    listing: Listing,
    ipv6: bool,
    /// Changed only under `control`.
    #[pin]
    role: SpinLock<Role>,
    #[pin]
    control: Mutex<Control>,
}

impl Native {
    fn new(sock: &Sock, ipv6: bool) -> Result<Arc<Self>> {
        let control = Control {
            options: Options::new(sock.net()),
            local: address::wildcard(ipv6),
            bound: address::wildcard(ipv6),
            binding: None,
            peer: None,
            connecting: false,
            disconnects: 0,
            service: None,
            last_bind_error: None,
        };
        let namespace = Namespace::of(sock.net())?;
        let native = pin_init!(Self {
            sock: sock.into(),
            namespace,
            listing: Listing::default(),
            ipv6,
            role <- new_spinlock!(IDLE),
            control <- new_mutex!(control),
        });
        Arc::pin_init(native, GFP_MAYFAIL)
    }

    fn role(&self) -> Role {
        self.role.lock().clone()
    }

    /// Returns the old role, which the caller drops outside the spin lock.
    fn set_role(&self, _: &mut Control, role: Role) -> Role {
        core::mem::replace(&mut self.role.lock(), role)
    }

    /// What `poll` reports.
    pub(crate) fn events(&self, socket: &Socket) -> u32 {
        match self.role() {
            Role::Idle { read_shut, write_shut } => {
                stream::poll_mask(socket, Status::unconnected(read_shut, write_shut))
            }
            Role::Listening(listener) if listener.has_child() => stream::POLL_IN,
            Role::Listening(_) => 0,
            Role::Stream(connection) => stream::poll_mask(socket, connection.poll()),
        }
    }

    fn connection(&self) -> Option<Arc<Connection>> {
        match self.role() {
            Role::Stream(connection) => Some(connection),
            _ => None,
        }
    }
}

impl Family for Native {
    const BUFFER_SIZE: i32 = DEFAULT_BUFFER as i32;

    fn create(sock: &Sock) -> Result<Arc<Self>> {
        let native = Self::new(sock, u32::from(sock.family()) == AF_INET6_SDP)?;
        native.namespace.list(native.clone())?;
        Ok(native)
    }
}

impl Host for Native {
    fn sock(&self) -> Option<&Sock> {
        Some(&self.sock)
    }

    fn changed(&self, _: &Connection, status: Status, error: Option<Error>) {
        if error.is_some() {
            self.sock.set_error(error);
        }
        self.sock.set_state(status.state());
    }
}

impl Listed for Native {
    fn listing(&self) -> &Listing {
        &self.listing
    }

    fn row(&self) -> Option<Row> {
        let control = self.control.lock();
        let (state, unread, unsent) = match self.role() {
            Role::Idle { .. } => return None,
            Role::Listening(listener) => (Status::LISTEN, listener.occupancy().0, 0),
            Role::Stream(connection) => {
                let (unread, unsent) = stream::queue_lengths(&connection);
                (connection.status().state(), unread, unsent)
            }
        };
        Some(Row {
            local: address::shown(control.local, self.ipv6),
            peer: address::shown(control.peer.unwrap_or(address::wildcard(self.ipv6)), self.ipv6),
            uid: self.sock.shown_uid(),
            inode: self.sock.inode(),
            unread,
            unsent,
            state,
            mode: Mode::Native,
            report: self.report(),
            pair: self.connection().and_then(|connection| connection.pair_row()),
            last_move: c"none",
        })
    }
}

impl ProtoOps for Native {
    fn bind(this: ArcBorrow<'_, Self>, _: &Socket, address: &[u8]) -> Result {
        let mut control = this.control.lock();
        let result = this.bind_address(&mut control, address);
        control.last_bind_error = result.err();
        result
    }

    fn connect(this: ArcBorrow<'_, Self>, _: &Socket, address: &[u8], blocking: bool) -> Result {
        Arc::<Self>::from(this).connect_to(address, blocking)
    }

    fn listen(this: ArcBorrow<'_, Self>, _: &Socket, backlog: usize) -> Result {
        this.start_listening(backlog)
    }

    fn accept(this: ArcBorrow<'_, Self>, socket: &Socket, accept: &mut Accept) -> Result {
        this.accept_next(socket, accept)
    }

    fn name(&self, _: &Socket, peer: i32) -> Result<SocketAddr> {
        let control = self.control.lock();
        let is_connected = self
            .connection()
            .map(|connection| connection.status())
            .is_some_and(|status| !status.is_connecting() && status.state() != Status::CLOSE);
        let address = match peer {
            0 => control.local,
            _ => control.peer.filter(|_| is_connected || peer != 1).ok_or(ENOTCONN)?,
        };
        Ok(address::shown(address, self.ipv6))
    }

    fn poll(this: ArcBorrow<'_, Self>, socket: &Socket, table: &PollTable) -> u32 {
        socket.poll_wait(table);
        this.events(socket)
    }

    fn ioctl(this: ArcBorrow<'_, Self>, _: &Socket, command: u32) -> Option<Result<i32>> {
        let for_ipv4 = [SIOCGIFADDR, SIOCGIFBRDADDR, SIOCGIFDSTADDR, SIOCGIFNETMASK];
        if this.ipv6 && for_ipv4.contains(&command) {
            return Some(Err(ENOTTY));
        }
        let answer = stream::queue_ioctl(this.connection().as_ref(), command)?;
        let listens = matches!(this.role(), Role::Listening(_));
        Some(if listens && command != SIOCATMARK { Err(EINVAL) } else { Ok(answer) })
    }

    fn place(this: ArcBorrow<'_, Self>, socket: &Socket, request: &Placement) -> Result<usize> {
        stream::place(&this.connection().ok_or(ENOTCONN)?, socket, request)
    }

    fn shutdown(this: ArcBorrow<'_, Self>, _: &Socket, how: i32) -> Result {
        match how {
            0..=2 => this.shut(how != 1, how != 0),
            _ => Err(EINVAL),
        }
    }

    fn set_option(
        this: ArcBorrow<'_, Self>,
        socket: &Socket,
        level: u32,
        name: u32,
        value: &OptionIn,
    ) -> Result {
        this.set_sockopt(socket, level, name, value)
    }

    fn get_option(&self, _: &Socket, level: u32, name: u32, value: &OptionOut) -> Result {
        self.get_sockopt(level, name, value)
    }

    fn send(this: ArcBorrow<'_, Self>, socket: &Socket, message: &mut Outgoing) -> Result<usize> {
        let (sock, flags) = (socket.sock(), message.flags());
        if flags & MSG_FASTOPEN != 0 {
            // As for TCP with Fast Open turned off, so that programs go on to connect.
            return Err(EOPNOTSUPP);
        }
        let connection = this.connection().ok_or_else(|| sock.broken_pipe(flags))?;
        if message.has_control() {
            message.check_control(sock)?;
            (!stream::control_needs_tcp(message)).then_some(()).ok_or(EOPNOTSUPP)?;
        }
        if let Some(count) = stream::coalesce(&connection, message, flags) {
            return Ok(count);
        }
        message.notifying(sock, |message| {
            match stream::send(
                &connection,
                socket,
                message,
                &mut stream::timeout(flags, sock.send_timeout()),
            ) {
                (0, Stop::Error(error)) => Err(error),
                (0, Stop::Closed) => Err(sock.broken_pipe(flags)),
                (count, _) => Ok(count),
            }
        })
    }

    fn recv(
        this: ArcBorrow<'_, Self>,
        socket: &Socket,
        message: &mut Incoming,
        flags: u32,
    ) -> Result<usize> {
        let sock = socket.sock();
        if flags & MSG_ERRQUEUE != 0 {
            let (level, kind) =
                if this.ipv6 { (SOL_IPV6, IPV6_RECVERR) } else { (SOL_IP, IP_RECVERR) };
            return message.take_queued_error(sock, level, kind);
        }
        match this.role() {
            Role::Listening(_) => Err(ENOTCONN),
            Role::Idle { .. } if flags & MSG_OOB != 0 => Err(EINVAL),
            Role::Idle { read_shut, .. } => {
                sock.take_error().and(read_shut.then_some(0).ok_or(ENOTCONN))
            }
            Role::Stream(connection) if flags & MSG_OOB != 0 => {
                stream::recv_urgent(&connection, message, flags)
            }
            Role::Stream(connection) => {
                if let Some(count) = stream::recv_fast(&connection, sock, message, flags) {
                    return Ok(count);
                }
                let mut reading = Reading::new(sock, message, flags);
                let stop = stream::recv(&connection, socket, message, &mut reading);
                reading.result(sock, stop)
            }
        }
    }

    fn push(this: ArcBorrow<'_, Self>, _: &Socket) {
        let corked = this.control.lock().options.cork != 0;
        if let Some(connection) = this.connection().filter(|_| !corked) {
            connection.lock().apply(|endpoint| endpoint.push());
        }
    }

    fn close(this: Arc<Self>, _: &Socket) {
        this.namespace.unlist(&this.listing);
        let mut control = this.control.lock();
        this.stop_listening(&mut control);
        let role = this.set_role(&mut control, IDLE);
        control.binding = None;
        drop(control);
        if let Role::Stream(connection) = role {
            connection.close(this.sock.linger());
        }
    }
}
