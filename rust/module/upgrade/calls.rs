// SPDX-License-Identifier: GPL-2.0

//! The socket calls: each goes to TCP, to the native half, or to both TCP and the connection.

use super::guard::protects;
use super::listen::NOT_STRICT;
use super::machine::Machine;
use super::{Carrier, Flag, Mode, Reason, Upgrade};
use crate::connection::{Endpoint, Status};
use crate::native::Native;
use crate::route;
use crate::stream;
use crate::sys::abi::*;
use crate::sys::prelude::*;
use crate::sys::socket::{
    Accept, Incoming, OptionIn, OptionOut, Outgoing, Placement, PollTable, ProtoOps, Socket,
    TcpSocket,
};
use core::net::SocketAddr;
use core::sync::atomic::Ordering;
use kernel::sync::{Arc, ArcBorrow};

/// The backlog of the native half of a listener that was inherited.
const INHERITED_BACKLOG: usize = 128;

impl Upgrade {
    /// The native half, if it stands in TCP's place.
    #[inline(always)]
    pub(super) fn substitute(&self) -> Option<Arc<Native>> {
        match self.carrier() {
            Carrier::Native(native) if self.tcp.state() != Status::LISTEN => Some(native),
            _ => None,
        }
    }

    /// Ends whatever the socket was doing beside TCP, which is about to become unconnected.
    pub(super) fn stop(&self, machine: &mut Machine, socket: &Socket) {
        self.stop_listening(machine);
        self.close_native(socket);
        self.reset(machine);
    }

    pub(super) fn retune(&self) {
        match self.carrier() {
            Carrier::Beside(connection) => connection.session().tune(self.tuning()),
            Carrier::Native(native) => {
                native.follow(&self.tcp, self.zcopy_threshold.load(Ordering::Relaxed))
            }
            Carrier::Tcp | Carrier::Closed => {}
        }
    }

    fn set_mode(
        self: &Arc<Self>,
        socket: TcpSocket<'_>,
        machine: &mut Machine,
        mode: Mode,
    ) -> Result {
        let listens = self.tcp.state() == Status::LISTEN;
        if mode == self.mode() {
            return Ok(());
        }
        let is_idle = self.tcp.state() == Status::CLOSE
            && self.substitute().is_none_or(|native| native.is_idle());
        if !(is_idle || listens && mode != Mode::Native) {
            return Err(if listens { EINVAL } else { EISCONN });
        }
        self.close_native(socket.socket);
        self.mode.store(mode as u32, Ordering::Relaxed);
        self.tcp.set_ulp_flag::<Self>(mode == Mode::Strict);
        for option in NOT_STRICT.into_iter().filter(|_| mode == Mode::Strict) {
            self.tcp.clear_option(option as i32);
        }
        self.tend_listener(machine)
            .or_else(|error| if self.is_strict() { Err(error) } else { Ok(()) })?;
        if listens {
            self.listen_natively(socket, INHERITED_BACKLOG)?;
        }
        Ok(())
    }

    fn tcp_info(&self) -> tcp_info {
        let mut info = self.tcp.info();
        if let Some(connection) = self.connection().filter(|_| self.has(Flag::Committed)) {
            let beside = stream::tcp_info(&connection);
            info = tcp_info {
                tcpi_bytes_sent: info.tcpi_bytes_sent.wrapping_add(beside.tcpi_bytes_sent),
                tcpi_bytes_acked: info.tcpi_bytes_acked.wrapping_add(beside.tcpi_bytes_acked),
                tcpi_bytes_received: self
                    .tcp
                    .bytes_received()
                    .wrapping_add(beside.tcpi_bytes_received),
                tcpi_notsent_bytes: info.tcpi_notsent_bytes.wrapping_add(beside.tcpi_notsent_bytes),
                ..beside
            };
        }
        tcp_info { tcpi_state: self.state(), ..info }
    }
}

impl ProtoOps for Upgrade {
    fn bind(this: ArcBorrow<'_, Self>, socket: &Socket, address: &[u8]) -> Result {
        if this.substitute().is_some_and(|native| !native.is_idle()) {
            return Err(EINVAL);
        }
        if this.mode() == Mode::Native && Native::is_in_use(&this.namespace, &this.tcp, address) {
            return Err(EADDRINUSE);
        }
        this.open(socket)?.bind(address)
    }

    fn connect(
        this: ArcBorrow<'_, Self>,
        socket: &Socket,
        address: &[u8],
        blocking: bool,
    ) -> Result {
        let this: Arc<Self> = this.into();
        this.connect_to(this.open(socket)?, address, blocking)
    }

    fn listen(this: ArcBorrow<'_, Self>, socket: &Socket, backlog: usize) -> Result {
        let this: Arc<Self> = this.into();
        this.start_listening(this.open(socket)?, backlog)
    }

    fn accept(this: ArcBorrow<'_, Self>, socket: &Socket, accept: &mut Accept) -> Result {
        let this: Arc<Self> = this.into();
        this.accept_next(this.open(socket)?, accept)
    }

    fn name(&self, socket: &Socket, peer: i32) -> Result<SocketAddr> {
        match self.substitute() {
            Some(native) => native.name(socket, peer),
            None if peer == 1 && [Status::CLOSE, Status::SYN_SENT].contains(&self.state()) => {
                Err(ENOTCONN)
            }
            None => self.open(socket)?.name(peer),
        }
    }

    fn poll(this: ArcBorrow<'_, Self>, socket: &Socket, table: &PollTable) -> u32 {
        let Ok(open) = this.open(socket) else { return stream::POLL_ERROR };
        if this.has(Flag::Settled) && this.mode() != Mode::Both {
            return open.poll(Some(table));
        }
        socket.poll_wait(table);
        Arc::<Self>::from(this).events(open)
    }

    fn ioctl(this: ArcBorrow<'_, Self>, socket: &Socket, command: u32) -> Option<Result<i32>> {
        match this.substitute() {
            Some(native) => Native::ioctl(native.as_arc_borrow(), socket, command),
            None => this.queue_ioctl(Arc::<Self>::from(this).current().as_ref(), command),
        }
    }

    fn place(this: ArcBorrow<'_, Self>, socket: &Socket, request: &Placement) -> Result<usize> {
        match this.substitute() {
            Some(native) => Native::place(native.as_arc_borrow(), socket, request),
            None => stream::place(&Arc::<Self>::from(this).placing_connection()?, socket, request),
        }
    }

    fn shutdown(this: ArcBorrow<'_, Self>, socket: &Socket, how: i32) -> Result {
        if let Some(native) = this.substitute() {
            return Native::shutdown(native.as_arc_borrow(), socket, how);
        }
        let this: Arc<Self> = this.into();
        let (open, machine) = (this.open(socket)?, &mut *this.machine.lock());
        let (read, write, state) = (how == 0 || how == 2, how == 1 || how == 2, this.state());
        if (read || write) && state == Status::SYN_SENT || read && state == Status::LISTEN {
            this.stop(machine, socket);
            // A strict socket may be connected already, as far as TCP knows.
            let result = open.connect(&(AF_UNSPEC as u16).to_ne_bytes(), false);
            // That alone wakes only one of the threads that wait in `accept`.
            this.tcp.state_change();
            return result;
        }
        if !(read || write) || [Status::LISTEN, Status::CLOSE].contains(&this.tcp.state()) {
            return open.shutdown(how);
        }
        let is_first = write && state == Status::ESTABLISHED;
        let flags = [(Flag::ReadShut, read), (Flag::ShutFirst, is_first), (Flag::WriteShut, write)];
        for (flag, _) in flags.into_iter().filter(|(_, is_due)| *is_due) {
            this.set(flag);
        }
        let Some(connection) = this.connection().filter(|_| this.has(Flag::Committed)) else {
            return open.shutdown(how);
        };
        this.pass_shutdown(&mut connection.session());
        open.finish_connecting();
        if read {
            open.shutdown(0)?;
        }
        (state != Status::CLOSE).then_some(()).ok_or(ENOTCONN)
    }

    fn set_option(
        this: ArcBorrow<'_, Self>,
        socket: &Socket,
        level: u32,
        name: u32,
        value: &OptionIn,
    ) -> Result {
        let this: Arc<Self> = this.into();
        let open = this.open(socket)?;
        match (level, name) {
            // The machine lifts the cork for a moment when it switches.
            (SOL_TCP, TCP_CORK) => {
                let (on, _machine) = (value.int()? != 0, this.machine.lock());
                this.tcp.set_cork(on);
            }
            (SOL_TCP, SDP_MODE) => {
                let mode = Mode::from_number(value.int()? as u32).ok_or(EINVAL)?;
                return this.set_mode(open, &mut this.machine.lock(), mode);
            }
            (SOL_TCP, SDP_ZCOPY_THRESH) => match value.int()? as u32 {
                size @ (0 | SDP_ZCOPY_THRESH_MIN..=SDP_ZCOPY_THRESH_MAX) => {
                    this.zcopy_threshold.store(size as i32, Ordering::Relaxed)
                }
                _ => return Err(EINVAL),
            },
            (SOL_TCP, _) if this.is_strict() && NOT_STRICT.contains(&name) => {
                return value.int().map(drop)
            }
            // It would put TCP's own table of calls back.
            (SOL_IPV6, IPV6_ADDRFORM) => return Err(EBUSY),
            _ if protects(level, name, value) => {
                this.allow_protection()?;
                open.set_option(level, name, value)?
            }
            _ if route::steers(level, name) => {
                let set = || open.set_option(level, name, value).map(|()| this.retune());
                let give_way = |detour: route::Detour| this.keep_on_tcp(detour.into());
                let result = route::steer(&this.tcp, set, || this.check_route(), give_way);
                return result.inspect_err(|_| this.retune());
            }
            _ => open.set_option(level, name, value)?,
        }
        this.retune();
        // As in TCP, this sends what is corked.
        let pushes = (level, name) == (SOL_TCP, TCP_NODELAY) && value.int().is_ok_and(|on| on != 0);
        this.connection()
            .filter(|_| pushes)
            .iter()
            .for_each(|connection| connection.session().apply(Endpoint::push));
        Ok(())
    }

    fn get_option(&self, socket: &Socket, level: u32, name: u32, out: &OptionOut) -> Result {
        match (level, name, self.substitute()) {
            (SOL_TCP, SDP_MODE, _) => out.write_int(self.mode() as i32),
            (SOL_TCP, SDP_STATUS, _) => self.report().write(out),
            (SOL_TCP, SDP_ZCOPY_THRESH, _) => {
                out.write_int(self.zcopy_threshold.load(Ordering::Relaxed))
            }
            (SOL_TCP, TCP_INFO, Some(native)) => native.get_option(socket, level, name, out),
            (SOL_TCP, TCP_INFO, None) => out.write_tcp_info(&self.tcp_info()),
            (SOL_TCP, TCP_ZEROCOPY_RECEIVE, _) => {
                let this = self.tcp.ulp_state::<Self>().ok_or(EINVAL)?;
                this.keep_on_tcp(Reason::DirectReader).map_err(|_| EOPNOTSUPP)?;
                self.open(socket)?.get_option(level, name, out)
            }
            _ => self.open(socket)?.get_option(level, name, out),
        }
    }

    fn send(this: ArcBorrow<'_, Self>, socket: &Socket, message: &mut Outgoing) -> Result<usize> {
        if let Some(result) = this.send_beside(socket, message) {
            return result;
        }
        let this: Arc<Self> = this.into();
        let open = this.open(socket)?;
        this.fall_back(open);
        match this.substitute() {
            // Whatever has taken the socket would wait for its answers on TCP.
            Some(_) if this.tcp.is_taken() => Err(EOPNOTSUPP),
            Some(native) => Native::send(native.as_arc_borrow(), socket, message),
            None if this.mode() == Mode::Native && message.flags() & MSG_FASTOPEN != 0 => {
                Err(EOPNOTSUPP)
            }
            None => this.send_stream(open, message),
        }
    }

    fn recv(
        this: ArcBorrow<'_, Self>,
        socket: &Socket,
        message: &mut Incoming,
        flags: u32,
    ) -> Result<usize> {
        if let Some(result) = this.recv_beside(socket, message, flags) {
            return result;
        }
        let this: Arc<Self> = this.into();
        let open = this.open(socket)?;
        this.fall_back(open);
        match this.substitute() {
            _ if flags & MSG_ERRQUEUE != 0 => open.recv(message, flags),
            Some(native) => Native::recv(native.as_arc_borrow(), socket, message, flags),
            None => this.recv_stream(open, message, flags),
        }
    }

    fn push(this: ArcBorrow<'_, Self>, socket: &Socket) {
        match this.carrier() {
            Carrier::Native(native) => ProtoOps::push(native.as_arc_borrow(), socket),
            Carrier::Beside(connection) if this.has(Flag::Committed) && !this.tcp.is_corked() => {
                connection.session().apply(Endpoint::push)
            }
            _ => this.open(socket).iter().for_each(TcpSocket::push),
        }
    }

    fn close(this: Arc<Self>, socket: &Socket) {
        let mut machine = this.machine.lock();
        // The machine must not take the socket for a listener again.
        this.set(Flag::Settled);
        this.stop_listening(&mut machine);
        let is_listed = core::mem::replace(&mut machine.is_listed, true);
        drop(machine);
        if is_listed {
            this.namespace.unlist(&*this);
        }
        this.close_native(socket);
    }
}
