// SPDX-License-Identifier: GPL-2.0

//! Listening and accepting by TCP, natively, or both at once.

use super::proxy;
use crate::base::status::Mode;
use crate::connection::{Status, Wait};
use crate::native::Native;
use crate::stream::POLL_IN;
use crate::sys::prelude::*;
use crate::sys::socket::{Accept, ProtoOps, TcpSocket};
use crate::sys::task::FOREVER;
use crate::upgrade::{Control, Upgrade};
use kernel::sync::Arc;

pub(super) fn listen(this: &Arc<Upgrade>, socket: TcpSocket<'_>, backlog: usize) -> Result {
    let control = &mut *this.lock();
    if this.mode() != Mode::Native {
        let is_new = this.tcp.state() != Status::LISTEN;
        if proxy::is_in_use(this) {
            return Err(EINVAL);
        }
        this.listen_tcp(control, socket, backlog)?;
        if is_new {
            proxy::close(this, socket.socket);
        }
    }
    this.list(control);
    listen_natively(this, control, socket, backlog)
}

/// Starts the native half of a listener whose mode has one.
pub(super) fn listen_natively(
    this: &Upgrade,
    control: &mut Control,
    socket: TcpSocket<'_>,
    backlog: usize,
) -> Result {
    let listen =
        |native: &Arc<Native>| Native::listen(native.as_arc_borrow(), socket.socket, backlog);
    match this.mode() {
        Mode::Native => proxy::open(this, control, listen).map(drop),
        // Beside TCP it is a convenience, and on iWARP both cannot have the port.
        Mode::Both => proxy::open(this, control, listen).map(drop).or(Ok(())),
        _ => Ok(()),
    }
}

/// What `poll` reports for a TCP listener.
pub(super) fn events(this: &Upgrade, socket: TcpSocket<'_>) -> u32 {
    let native = proxy::native(this).map_or(0, |native| native.events(socket.socket) & POLL_IN);
    native | if this.is_acceptable(socket) { POLL_IN } else { 0 }
}

pub(super) fn accept(this: &Arc<Upgrade>, socket: TcpSocket<'_>, accept: &mut Accept) -> Result {
    let mut wait = Wait::new(if accept.is_blocking() { this.tcp.receive_timeout() } else { 0 });
    loop {
        // The kernel gives its own new socket the listener's table, which is for TCP's alone.
        let native = proxy::native(this).filter(|_| !accept.is_for_kernel());
        let listens = this.tcp.state() == Status::LISTEN;
        if let Some(native) = native.as_ref().filter(|_| !listens) {
            return Native::accept(native.as_arc_borrow(), socket.socket, accept);
        }
        if let Some(result) = native.as_ref().and_then(|native| native.accept_ready(accept)) {
            return result;
        }
        let waits_here = native.is_some() || this.is_strict() && listens;
        match this.accept_tcp(socket, accept, !waits_here) {
            Err(EAGAIN) if waits_here => wait.check()?,
            result => return result,
        }
        wait.sleep([Some(socket.socket.wait_queue()), None], FOREVER, || {
            let native_has =
                native.as_ref().is_some_and(|native| native.events(socket.socket) != 0);
            this.tcp.state() != Status::LISTEN || native_has || this.has_child(socket)
        });
    }
}
