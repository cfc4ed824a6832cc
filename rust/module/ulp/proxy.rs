// SPDX-License-Identifier: GPL-2.0

//! A TCP socket that stands for a native one: in mode `native`, and in mode `both` for a listener
//! or once TCP has been refused.

use crate::base::status::Mode;
use crate::connection::Status;
use crate::native::Native;
use crate::sys::abi::AF_UNSPEC;
use crate::sys::address::{self, RawAddress};
use crate::sys::prelude::*;
use crate::sys::socket::{ProtoOps, Socket, TcpSocket};
use crate::upgrade::{Control, Upgrade};
use core::net::SocketAddr;
use kernel::sync::{new_spinlock, Arc, MutexGuard, SpinLock};

/// Only a socket in one of those modes gets one. It changes under the socket's [`Control`].
#[pin_data]
struct Proxy {
    #[pin]
    native: SpinLock<Option<Arc<Native>>>,
    /// Where a client in mode `both` turns if TCP is refused.
    #[pin]
    destination: SpinLock<Option<SocketAddr>>,
}

impl Proxy {
    #[inline(always)]
    fn of(this: &Upgrade) -> Option<&Self> {
        (**this.user_data.as_ref()?).downcast_ref()
    }

    fn ensure<'a>(this: &'a Upgrade, _: &mut Control) -> Result<&'a Self> {
        if Self::of(this).is_none() {
            let proxy = pin_init!(Self { native <- new_spinlock!(None), destination <- new_spinlock!(None) });
            this.user_data.populate(Arc::<Self>::pin_init(proxy, GFP_MAYFAIL)?);
        }
        Self::of(this).ok_or(ENOMEM)
    }
}

/// The native socket, whether in TCP's place or beside a TCP listener.
#[inline(always)]
pub(super) fn native(this: &Upgrade) -> Option<Arc<Native>> {
    Proxy::of(this)?.native.lock().clone()
}

/// The native socket, if it stands in TCP's place.
#[inline(always)]
pub(super) fn substitute(this: &Upgrade) -> Option<Arc<Native>> {
    native(this).filter(|_| this.tcp.state() != Status::LISTEN)
}

/// Whether such a one listens or has a connection.
pub(super) fn is_in_use(this: &Upgrade) -> bool {
    substitute(this).is_some_and(|native| !native.is_idle())
}

/// The native socket. A new one is kept if `prepare` succeeds on it.
pub(super) fn open(
    this: &Upgrade,
    control: &mut Control,
    prepare: impl FnOnce(&Arc<Native>) -> Result,
) -> Result<Arc<Native>> {
    let proxy = Proxy::ensure(this, control)?;
    let native = match native(this) {
        Some(native) => native,
        None if this.needs_tcp() => return Err(ENOPROTOOPT),
        None => Native::hosted(&this.tcp, this.zcopy_threshold())?,
    };
    prepare(&native)?;
    proxy.native.lock().get_or_insert_with(|| native.clone());
    Ok(native)
}

pub(super) fn close(this: &Upgrade, socket: &Socket) {
    let Some(proxy) = Proxy::of(this) else { return };
    *proxy.destination.lock() = None;
    let native = proxy.native.lock().take();
    native.into_iter().for_each(|native| Native::close(native, socket));
}

/// Connects by TCP, natively, or natively once TCP has been refused.
pub(super) fn connect(
    this: &Arc<Upgrade>,
    socket: TcpSocket<'_>,
    address: &[u8],
    blocking: bool,
) -> Result {
    take_refusal(this, socket);
    let (mut control, mode) = (this.lock(), this.mode());
    if [Mode::Native, Mode::Both].contains(&mode) {
        this.list(&mut control);
    }
    if mode == Mode::Both && substitute(this).is_some_and(|native| native.is_idle()) {
        close(this, socket.socket);
    }
    if mode == Mode::Native || substitute(this).is_some() {
        let native = open(this, &mut control, |_| Ok(()))?;
        drop(control);
        return Native::connect(native.as_arc_borrow(), socket.socket, address, blocking);
    }
    if address::family(address)? == AF_UNSPEC {
        // TCP may still be open under a stream that has ended, and would report a reset.
        let has_ended = this.state() == Status::CLOSE && !this.tcp.has_error();
        close(this, socket.socket);
        this.stop(&mut control);
        let result = socket.connect(address, false);
        if has_ended {
            this.tcp.set_error(None);
        }
        return result;
    }
    let proxy = (mode == Mode::Both).then(|| Proxy::ensure(this, &mut control)).transpose()?;
    let aim = |at| proxy.iter().for_each(|proxy| *proxy.destination.lock() = at);
    if this.tcp.state() == Status::CLOSE {
        // TCP may refuse at once, and the last destination is no longer wanted.
        aim(None);
    }
    let began = || aim(address::parse(address).ok());
    match this.connect_tcp((control, socket), address, blocking, began) {
        Err(ECONNREFUSED) if mode == Mode::Both => turn_native(this, this.lock(), socket, blocking),
        result => result,
    }
}

/// In mode `both`, turns to native SDP once TCP has been refused, before the program hears.
#[inline(always)]
pub(super) fn take_refusal(this: &Upgrade, socket: TcpSocket<'_>) {
    if let Some(proxy) = Proxy::of(this) {
        proxy.take_refusal(this, socket);
    }
}

impl Proxy {
    #[cold]
    fn take_refusal(&self, this: &Upgrade, socket: TcpSocket<'_>) {
        let is_refused =
            this.tcp.state() == Status::CLOSE && this.tcp.error() == Some(ECONNREFUSED);
        let destination = *self.destination.lock();
        let Some(destination) = destination.filter(|_| is_refused) else { return };
        // Connecting again reports how the last try ended, and readies TCP for another.
        let error = match socket.connect(RawAddress::new(destination).bytes(), false) {
            Err(ECONNREFUSED) => {
                turn_native(this, this.lock(), socket, false).err().filter(|&it| it != EINPROGRESS)
            }
            other => other.err(),
        };
        *self.destination.lock() = None;
        if error.is_some() {
            this.tcp.set_error(error);
        }
    }
}

fn turn_native(
    this: &Upgrade,
    mut control: MutexGuard<'_, Control>,
    socket: TcpSocket<'_>,
    blocking: bool,
) -> Result {
    let destination = Proxy::of(this).and_then(|proxy| proxy.destination.lock().take());
    let address = RawAddress::new(destination.ok_or(ECONNREFUSED)?);
    this.stop(&mut control);
    let native = open(this, &mut control, |_| Ok(())).map_err(|_| ECONNREFUSED)?;
    drop(control);
    match Native::connect(native.as_arc_borrow(), socket.socket, address.bytes(), blocking) {
        // That there is no RDMA here is no news to a program that asked for TCP.
        Err(ENODEV | ENETUNREACH) => Err(ECONNREFUSED),
        result => result,
    }
}
