// SPDX-License-Identifier: GPL-2.0

//! The socket calls: each goes to TCP, to the native socket, or to the upgrade.

use super::proxy::{self, substitute};
use super::{giving_way, listen, options};
use crate::base::status::Mode;
use crate::connection::{Endpoint, Status};
use crate::native::Native;
use crate::stream;
use crate::sys::abi::*;
use crate::sys::prelude::*;
use crate::sys::socket::{
    Accept, Incoming, OptionIn, OptionOut, Outgoing, Placement, PollTable, ProtoOps, Socket,
    TcpSocket,
};
use crate::upgrade::Upgrade;
use core::net::SocketAddr;
use kernel::sync::{Arc, ArcBorrow};

impl ProtoOps for Upgrade {
    fn bind(this: ArcBorrow<'_, Self>, socket: &Socket, address: &[u8]) -> Result {
        if proxy::is_in_use(&this) {
            return Err(EINVAL);
        }
        if this.mode() == Mode::Native && Native::is_in_use(&this.tcp, address) {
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
        proxy::connect(&this, this.open(socket)?, address, blocking)
    }

    fn listen(this: ArcBorrow<'_, Self>, socket: &Socket, backlog: usize) -> Result {
        let this: Arc<Self> = this.into();
        listen::listen(&this, this.open(socket)?, backlog)
    }

    fn accept(this: ArcBorrow<'_, Self>, socket: &Socket, accept: &mut Accept) -> Result {
        listen::accept(&this.into(), this.open(socket)?, accept)
    }

    fn name(&self, socket: &Socket, peer: i32) -> Result<SocketAddr> {
        match substitute(self) {
            Some(native) => native.name(socket, peer),
            None if peer == 1 && [Status::CLOSE, Status::SYN_SENT].contains(&self.state()) => {
                Err(ENOTCONN)
            }
            None => self.open(socket)?.name(peer),
        }
    }

    fn poll(this: ArcBorrow<'_, Self>, socket: &Socket, table: &PollTable) -> u32 {
        let Ok(open) = this.open(socket) else { return stream::POLL_ERROR };
        if this.view().is_settled() && this.user_data.as_ref().is_none() {
            return open.poll(Some(table));
        }
        socket.poll_wait(table);
        if this.tcp.state() == Status::LISTEN {
            return listen::events(&this, open);
        }
        proxy::take_refusal(&this, open);
        match proxy::native(&this) {
            Some(native) => native.events(socket),
            None => Arc::<Self>::from(this).events(open),
        }
    }

    fn ioctl(this: ArcBorrow<'_, Self>, socket: &Socket, command: u32) -> Option<Result<i32>> {
        match substitute(&this) {
            Some(native) => Native::ioctl(native.as_arc_borrow(), socket, command),
            None => Arc::<Self>::from(this).queue_ioctl(command),
        }
    }

    fn place(this: ArcBorrow<'_, Self>, socket: &Socket, request: &Placement) -> Result<usize> {
        match substitute(&this) {
            Some(native) => Native::place(native.as_arc_borrow(), socket, request),
            None => stream::place(&Arc::<Self>::from(this).placing_connection()?, socket, request),
        }
    }

    fn shutdown(this: ArcBorrow<'_, Self>, socket: &Socket, how: i32) -> Result {
        if let Some(native) = substitute(&this) {
            return Native::shutdown(native.as_arc_borrow(), socket, how);
        }
        let this: Arc<Self> = this.into();
        let (open, control) = (this.open(socket)?, &mut *this.lock());
        let (read, write, state) = (how == 0 || how == 2, how == 1 || how == 2, this.state());
        if (read || write) && state == Status::SYN_SENT || read && state == Status::LISTEN {
            proxy::close(&this, socket);
            this.stop(control);
            // A strict socket may be connected already, as far as TCP knows.
            let result = open.connect(&(AF_UNSPEC as u16).to_ne_bytes(), false);
            // That alone wakes only one of the threads that wait in `accept`.
            this.tcp.state_change();
            return result;
        }
        if !(read || write) || [Status::LISTEN, Status::CLOSE].contains(&this.tcp.state()) {
            return open.shutdown(how);
        }
        this.shut(control, open, how)
    }

    fn set_option(
        this: ArcBorrow<'_, Self>,
        socket: &Socket,
        level: u32,
        name: u32,
        value: &OptionIn,
    ) -> Result {
        options::set(&this.into(), this.open(socket)?, (level, name), value)
    }

    fn get_option(&self, socket: &Socket, level: u32, name: u32, out: &OptionOut) -> Result {
        options::get(self, self.open(socket)?, (level, name), out)
    }

    fn send(this: ArcBorrow<'_, Self>, socket: &Socket, message: &mut Outgoing) -> Result<usize> {
        let has_control = message.has_control();
        if has_control {
            giving_way::before_send(&this.into(), message)?;
        }
        if let Some(result) = this.send_beside(socket, message, has_control) {
            return result;
        }
        let this: Arc<Self> = this.into();
        let open = this.open(socket)?;
        proxy::take_refusal(&this, open);
        match substitute(&this) {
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
        proxy::take_refusal(&this, open);
        match substitute(&this) {
            _ if flags & MSG_ERRQUEUE != 0 => open.recv(message, flags),
            Some(native) => Native::recv(native.as_arc_borrow(), socket, message, flags),
            None => this.recv_stream(open, message, flags),
        }
    }

    fn push(this: ArcBorrow<'_, Self>, socket: &Socket) {
        match (proxy::native(&this), this.sending_connection()) {
            (Some(native), _) => ProtoOps::push(native.as_arc_borrow(), socket),
            (_, Some(connection)) if !this.tcp.is_corked() => {
                connection.lock().apply(Endpoint::push)
            }
            _ => this.open(socket).iter().for_each(TcpSocket::push),
        }
    }

    fn close(this: Arc<Self>, socket: &Socket) {
        proxy::close(&this, socket);
    }
}
