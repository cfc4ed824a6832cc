// SPDX-License-Identifier: GPL-2.0

//! TCP's own socket calls, for a socket whose table we have overlaid.

use super::super::address;
use super::super::bindings::{self, proto_ops};
use super::{Accept, Incoming, OptionIn, OptionOut, Outgoing, PollTable, Socket, Tcp};
use crate::sys::prelude::*;
use core::net::SocketAddr;
use core::ops::Deref;
use core::ptr::{self, NonNull};
use kernel::error::to_result;

/// TCP's table for a family.
pub(super) fn base_table(ipv6: bool) -> &'static proto_ops {
    let table = if ipv6 {
        &raw const bindings::inet6_stream_ops
    } else {
        &raw const bindings::inet_stream_ops
    };
    // SAFETY: Both are constants of the kernel's.
    unsafe { &*table }
}

fn count(result: c_int) -> Result<usize> {
    usize::try_from(result).map_err(|_| Error::from_errno(result))
}

/// An open TCP socket.
///
/// # Invariants
///
/// `tcp` is `socket`'s `struct sock`, so every member of `base` may be called on it.
#[derive(Clone, Copy)]
pub(crate) struct TcpSocket<'a>(Parts<'a>);

/// What a [`TcpSocket`] shows, but does not let be replaced.
#[derive(Clone, Copy)]
pub(crate) struct Parts<'a> {
    pub(crate) socket: &'a Socket,
    pub(super) tcp: &'a Tcp,
    base: &'static proto_ops,
}

impl<'a> Deref for TcpSocket<'a> {
    type Target = Parts<'a>;

    fn deref(&self) -> &Parts<'a> {
        &self.0
    }
}

impl<'a> TcpSocket<'a> {
    /// Fails if the two are not halves of one socket.
    pub(crate) fn new(socket: &'a Socket, tcp: &'a Tcp) -> Result<Self> {
        (socket.raw_sock() == tcp.raw())
            .then(|| Self(Parts { socket, tcp, base: base_table(tcp.is_ipv6()) }))
            .ok_or(EINVAL)
    }

    fn raw(&self) -> *mut bindings::socket {
        self.socket.raw()
    }

    pub(crate) fn bind(&self, address: &[u8]) -> Result {
        let bind = self.base.bind.ok_or(EOPNOTSUPP)?;
        // SAFETY: By the invariant; the address is valid for its length.
        address::on_copy(address, |address, len| unsafe { bind(self.raw(), address, len) })
    }

    pub(crate) fn connect(&self, address: &[u8], blocking: bool) -> Result {
        let (connect, flags) =
            (self.base.connect.ok_or(EOPNOTSUPP)?, if blocking { 0 } else { bindings::O_NONBLOCK });
        // SAFETY: By the invariant; the address is valid for its length.
        address::on_copy(address, |address, len| unsafe {
            connect(self.raw(), address, len, flags as c_int)
        })
    }

    pub(crate) fn listen(&self, backlog: usize) -> Result {
        let listen = self.base.listen.ok_or(EOPNOTSUPP)?;
        // SAFETY: By the invariant.
        to_result(unsafe { listen(self.raw(), backlog as c_int) })
    }

    pub(crate) fn shutdown(&self, how: i32) -> Result {
        let shutdown = self.base.shutdown.ok_or(EOPNOTSUPP)?;
        // SAFETY: By the invariant.
        to_result(unsafe { shutdown(self.raw(), how) })
    }

    /// Does what TCP's `shutdown` does besides sending FIN: a `connect` that did not block no
    /// longer has a result to report.
    pub(crate) fn finish_connecting(&self) {
        let _locked = self.socket.lock();
        // SAFETY: The socket is valid, and the lock guards this field.
        if unsafe { bindings::sdp_socket_state(self.raw()) } == bindings::SS_CONNECTING {
            // SAFETY: As above.
            unsafe { bindings::sdp_socket_set_state(self.raw(), bindings::SS_CONNECTED) };
        }
    }

    pub(crate) fn name(&self, peer: i32) -> Result<SocketAddr> {
        let (name, mut storage) =
            (self.base.getname.ok_or(EOPNOTSUPP)?, address::Storage::default());
        // SAFETY: By the invariant; there is room for any address.
        to_result(unsafe { name(self.raw(), storage.as_mut_ptr().cast(), peer) })?;
        address::parse(storage.as_bytes())
    }

    /// TCP's events. With a table, the poller is added to the socket's queue. It does not sleep
    /// without one.
    pub(crate) fn poll(&self, table: Option<&PollTable>) -> u32 {
        let (file, table) =
            table.map_or((ptr::null_mut(), ptr::null_mut()), |poll| (poll.file, poll.table));
        // SAFETY: By the invariant; the file is used only with a table.
        self.base.poll.map_or(0, |poll| unsafe { poll(file, self.raw(), table) })
    }

    pub(super) fn ioctl(&self, command: u32, argument: usize) -> c_int {
        self.base
            .ioctl
            // SAFETY: By the invariant; the argument is only ever taken as a user pointer.
            .map_or(ENOIOCTLCMD.to_errno(), |ioctl| unsafe { ioctl(self.raw(), command, argument) })
    }

    pub(crate) fn push(&self) {
        if let Some(push) = self.base.splice_eof {
            // SAFETY: By the invariant.
            unsafe { push(self.raw()) };
        }
    }

    pub(crate) fn set_option(&self, level: u32, name: u32, value: &OptionIn) -> Result {
        if level == bindings::SOL_SOCKET {
            return self.socket.set_generic_option(name, value);
        }
        let set = self.base.setsockopt.ok_or(EOPNOTSUPP)?;
        // SAFETY: By the invariant; the value is as the caller of `setsockopt` gave it.
        to_result(unsafe {
            set(self.raw(), level as c_int, name as c_int, value.pointer, value.len)
        })
    }

    pub(crate) fn get_option(&self, level: u32, name: u32, out: &OptionOut) -> Result {
        let get = self.base.getsockopt.ok_or(EOPNOTSUPP)?;
        let (value, len) = (out.value.as_mut_ptr().cast(), out.len.as_mut_ptr().cast());
        // SAFETY: By the invariant; both are only ever taken as user pointers.
        to_result(unsafe { get(self.raw(), level as c_int, name as c_int, value, len) })
    }

    /// Sends as TCP does, and may block.
    pub(crate) fn send(&self, message: &mut Outgoing) -> Result<usize> {
        let send = self.base.sendmsg.ok_or(EOPNOTSUPP)?;
        // SAFETY: By the invariant; the message is ours.
        count(unsafe { send(self.raw(), message.raw(), message.left()) })
    }

    /// Sends what fits, with more `flags`, if `allowed` says so under the socket's lock. That lock
    /// is held throughout, so whoever else takes it finds no sender half way.
    ///
    /// `MSG_ZEROCOPY` is left to the caller, for whom this may be one part of a call.
    pub(crate) fn send_if(
        &self,
        message: &mut Outgoing,
        flags: u32,
        allowed: impl FnOnce() -> bool,
    ) -> Option<Result<usize>> {
        let _locked = self.socket.lock();
        allowed().then(|| {
            let original = message.flags();
            let copied =
                if message.own_notification().is_some() { 0 } else { bindings::MSG_ZEROCOPY };
            message.set_flags(
                (original | flags | bindings::MSG_DONTWAIT) & !(copied | bindings::MSG_FASTOPEN),
            );
            // SAFETY: The socket is TCP's and locked, and the message is ours.
            let sent = unsafe {
                bindings::tcp_sendmsg_locked(self.tcp.raw(), message.raw(), message.left())
            };
            message.set_flags(original);
            count(sent)
        })
    }

    pub(crate) fn recv(&self, message: &mut Incoming, flags: u32) -> Result<usize> {
        let recv = self.base.recvmsg.ok_or(EOPNOTSUPP)?;
        // SAFETY: By the invariant; the message is ours.
        count(unsafe { recv(self.raw(), message.raw(), message.left(), flags as c_int) })
    }

    /// Receives without waiting, and leaves the message where it was. Returns how far it had got.
    pub(crate) fn recv_in_place(&self, message: &mut Incoming, flags: u32) -> Result<usize> {
        let before = message.left();
        let result = self.recv(message, flags | bindings::MSG_DONTWAIT);
        // SAFETY: The iterator is ours, and has just advanced by this much.
        unsafe {
            bindings::iov_iter_revert(message.iterator(), before.saturating_sub(message.left()))
        };
        result
    }

    /// Gives the new socket the next connection. Its table stays ours, for `accept_ulp` to settle.
    pub(super) fn accept(&self, accept: &mut Accept, blocking: bool) -> Result {
        let (call, new) = (self.base.accept.ok_or(EOPNOTSUPP)?, accept.new.vacant()?);
        let arguments = accept.arguments();
        let flags = arguments.flags;
        arguments.flags |= if blocking { 0 } else { bindings::O_NONBLOCK as c_int };
        // SAFETY: By the invariant; the new socket has no `struct sock` yet.
        let result = unsafe { call(self.raw(), new, arguments) };
        arguments.flags = flags;
        to_result(result)
    }

    /// # Safety
    ///
    /// The kernel is releasing the socket, and nothing uses it afterwards.
    pub(super) unsafe fn release(self) {
        if let Some(release) = self.base.release {
            // SAFETY: By the invariant, and the caller's promise.
            unsafe { release(self.raw()) };
        }
    }
}

impl Tcp {
    /// Accepts the next connection and resets it.
    pub(crate) fn discard_child(&self) -> Result {
        let holder = KernelSocket::new(self)?;
        let flags = bindings::O_NONBLOCK as c_int;
        let mut arguments = bindings::proto_accept_arg { flags, ..Default::default() };
        // SAFETY: The socket is TCP's, which checks under its lock that it listens.
        let raw = unsafe { bindings::sdp_sock_accept(self.raw(), &mut arguments) };
        // SAFETY: It is a TCP socket, and its reference is ours until the holder is dropped.
        let child = unsafe { Tcp::from_raw(NonNull::new(raw).ok_or(EAGAIN)?.as_ptr()) };
        // SAFETY: It has just left the queue.
        let locked = unsafe { child.lock_accepted() };
        // SAFETY: The holder is empty, and takes that reference over.
        unsafe { bindings::sdp_sock_graft(raw, holder.0.as_ptr()) };
        drop(locked);
        child.abort(ECONNRESET);
        Ok(())
    }
}

/// A `struct socket` with no file. It keeps a TCP connection open, and dropping it closes that.
///
/// # Invariants
///
/// It has TCP's table, and holds that table's module.
pub(crate) struct KernelSocket(pub(super) NonNull<bindings::socket>);

// SAFETY: A socket may be released on any thread.
unsafe impl Send for KernelSocket {}

impl KernelSocket {
    /// An empty one, of the same family as `like`.
    pub(crate) fn new(like: &Tcp) -> Result<Self> {
        // SAFETY: It may be called in any process context.
        let socket = NonNull::new(unsafe { bindings::sock_alloc() }).ok_or(ENOMEM)?;
        let table = base_table(like.is_ipv6());
        // SAFETY: The table's module is loaded, since `like` uses it. Null stands for none.
        unsafe { bindings::sdp_swap_module(ptr::null_mut(), table.owner) };
        // SAFETY: The socket is ours alone.
        unsafe { bindings::sdp_socket_set_ops(socket.as_ptr(), table) };
        // SAFETY: As above.
        unsafe { bindings::sdp_socket_set_type(socket.as_ptr(), bindings::SOCK_STREAM as i16) };
        Ok(Self(socket))
    }
}

impl Drop for KernelSocket {
    fn drop(&mut self) {
        // SAFETY: By the invariant. TCP's release does nothing without a `struct sock`.
        unsafe { bindings::sock_release(self.0.as_ptr()) };
    }
}
