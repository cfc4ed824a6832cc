// SPDX-License-Identifier: GPL-2.0

//! The table of socket calls: C on one side, a safe trait on the other.

use super::super::address::RawAddress;
use super::super::{bindings, this_module, zeroed};
use super::message::Message;
use super::{Incoming, NewSocket, OptionIn, OptionOut, Outgoing, Placement, PollTable, Socket};
use crate::sys::prelude::*;
use core::marker::PhantomData;
use core::net::SocketAddr;
use core::ptr::NonNull;
use kernel::error::from_result;
use kernel::sync::{Arc, ArcBorrow};
use kernel::uaccess::UserSlice;

/// The arguments of `accept`.
pub(crate) struct Accept {
    pub(crate) new: NewSocket,
    pub(super) arguments: NonNull<bindings::proto_accept_arg>,
}

impl Accept {
    pub(super) fn arguments(&mut self) -> &mut bindings::proto_accept_arg {
        // SAFETY: An `Accept` exists only during the call, which has the arguments to itself.
        unsafe { self.arguments.as_mut() }
    }

    pub(crate) fn is_blocking(&mut self) -> bool {
        self.arguments().flags as u32 & bindings::O_NONBLOCK == 0
    }

    pub(crate) fn is_for_kernel(&mut self) -> bool {
        self.arguments().kern
    }
}

/// The calls that can be made on a socket. All may sleep.
pub(crate) trait ProtoOps: Sized + Send + Sync + 'static {
    fn bind(this: ArcBorrow<'_, Self>, socket: &Socket, address: &[u8]) -> Result;
    fn connect(
        this: ArcBorrow<'_, Self>,
        socket: &Socket,
        address: &[u8],
        blocking: bool,
    ) -> Result;
    fn listen(this: ArcBorrow<'_, Self>, socket: &Socket, backlog: usize) -> Result;
    fn accept(this: ArcBorrow<'_, Self>, socket: &Socket, accept: &mut Accept) -> Result;
    /// `peer` is 0 for `getsockname`, 1 for `getpeername`, and 2 for a peer in any state.
    fn name(&self, socket: &Socket, peer: i32) -> Result<SocketAddr>;
    fn poll(this: ArcBorrow<'_, Self>, socket: &Socket, table: &PollTable) -> u32;
    /// The answer to an ioctl that returns an `int`, or `None` for one that is not about queues.
    fn ioctl(this: ArcBorrow<'_, Self>, socket: &Socket, command: u32) -> Option<Result<i32>>;
    /// An ioctl of direct placement.
    fn place(_: ArcBorrow<'_, Self>, _: &Socket, _: &Placement) -> Result<usize> {
        Err(EOPNOTSUPP)
    }
    fn shutdown(this: ArcBorrow<'_, Self>, socket: &Socket, how: i32) -> Result;
    fn set_option(
        this: ArcBorrow<'_, Self>,
        socket: &Socket,
        level: u32,
        name: u32,
        value: &OptionIn,
    ) -> Result;
    fn get_option(&self, socket: &Socket, level: u32, name: u32, value: &OptionOut) -> Result;
    fn send(this: ArcBorrow<'_, Self>, socket: &Socket, message: &mut Outgoing) -> Result<usize>;
    fn recv(
        this: ArcBorrow<'_, Self>,
        socket: &Socket,
        message: &mut Incoming,
        flags: u32,
    ) -> Result<usize>;
    /// A splice that promised more has ended.
    fn push(this: ArcBorrow<'_, Self>, socket: &Socket);
    /// The last descriptor is closed.
    fn close(this: Arc<Self>, socket: &Socket);
}

/// Where a kind of socket keeps its Rust half.
///
/// # Safety
///
/// For a socket whose table was made with this type, `state` returns the pointer of an `Arc`
/// that is held until the socket is released.
pub(super) unsafe trait StateLocation: 'static {
    type State: ProtoOps;

    /// # Safety
    ///
    /// The socket's table was made with this type.
    unsafe fn state(socket: &Socket) -> *const Self::State;

    /// Serves the ioctls that are not about queues.
    fn other_ioctl(socket: &Socket, command: u32, argument: usize) -> c_int;
}

/// The C functions for one kind of socket.
///
/// Each has the same contract: the kernel calls it as the member of `proto_ops` that it is named
/// after, for a socket whose table was made with `H`.
pub(super) struct Adapter<H>(PhantomData<H>);

#[allow(clippy::missing_safety_doc)]
impl<H: StateLocation> Adapter<H> {
    /// `rest`, with the calls of [`ProtoOps`] in place of its own, and this module as its owner.
    pub(super) const fn table(rest: bindings::proto_ops) -> bindings::proto_ops {
        bindings::proto_ops {
            owner: this_module(),
            bind: Some(Self::bind),
            connect: Some(Self::connect),
            listen: Some(Self::listen),
            accept: Some(Self::accept),
            getname: Some(Self::getname),
            poll: Some(Self::poll),
            ioctl: Some(Self::ioctl),
            shutdown: Some(Self::shutdown),
            setsockopt: Some(Self::setsockopt),
            getsockopt: Some(Self::getsockopt),
            sendmsg: Some(Self::sendmsg),
            recvmsg: Some(Self::recvmsg),
            splice_eof: Some(Self::splice_eof),
            ..rest
        }
    }

    /// A table with only those calls that the kernel has for any socket.
    pub(super) const GENERIC: bindings::proto_ops = bindings::proto_ops {
        socketpair: Some(bindings::sock_no_socketpair),
        mmap: Some(bindings::sock_no_mmap),
        gettstamp: Some(bindings::sock_gettstamp),
        set_peek_off: Some(bindings::sk_set_peek_off),
        // SAFETY: Its members are integers, and pointers that may be null.
        ..unsafe { zeroed() }
    };

    unsafe fn open<'a>(socket: *mut bindings::socket) -> (ArcBorrow<'a, H::State>, &'a Socket) {
        // SAFETY: The kernel holds the socket open for the call.
        let socket = unsafe { Socket::from_raw(socket) };
        // SAFETY: Its table was made with `H`.
        let state = unsafe { H::state(socket) };
        // SAFETY: `StateLocation` promises that the reference lasts until the socket is released.
        (unsafe { ArcBorrow::from_raw(state) }, socket)
    }

    unsafe fn address<'a>(address: *mut bindings::sockaddr_unsized, len: c_int) -> &'a [u8] {
        // SAFETY: The kernel passes its own copy, of this length.
        unsafe { core::slice::from_raw_parts(address.cast(), len.max(0) as usize) }
    }

    unsafe extern "C" fn bind(
        socket: *mut bindings::socket,
        address: *mut bindings::sockaddr_unsized,
        len: c_int,
    ) -> c_int {
        // SAFETY: By the contract.
        let (this, socket) = unsafe { Self::open(socket) };
        // SAFETY: By the contract.
        let address = unsafe { Self::address(address, len) };
        status(ProtoOps::bind(this, socket, address))
    }

    unsafe extern "C" fn connect(
        socket: *mut bindings::socket,
        address: *mut bindings::sockaddr_unsized,
        len: c_int,
        flags: c_int,
    ) -> c_int {
        // SAFETY: By the contract.
        let (this, socket) = unsafe { Self::open(socket) };
        // SAFETY: By the contract.
        let address = unsafe { Self::address(address, len) };
        status(ProtoOps::connect(this, socket, address, flags as u32 & bindings::O_NONBLOCK == 0))
    }

    unsafe extern "C" fn listen(socket: *mut bindings::socket, backlog: c_int) -> c_int {
        // SAFETY: By the contract.
        let (this, socket) = unsafe { Self::open(socket) };
        status(ProtoOps::listen(this, socket, backlog.max(0) as usize))
    }

    unsafe extern "C" fn accept(
        socket: *mut bindings::socket,
        new: *mut bindings::socket,
        arguments: *mut bindings::proto_accept_arg,
    ) -> c_int {
        // SAFETY: By the contract.
        let (this, socket) = unsafe { Self::open(socket) };
        let (Some(new), Some(arguments)) = (NonNull::new(new), NonNull::new(arguments)) else {
            return EINVAL.to_errno();
        };
        let mut accept = Accept { new: NewSocket(new), arguments };
        // After a success the kernel makes calls on the new socket, which need its `struct sock`.
        let result = ProtoOps::accept(this, socket, &mut accept);
        status(result.and_then(|()| accept.new.vacant().is_err().then_some(()).ok_or(EINVAL)))
    }

    pub(super) unsafe extern "C" fn getname(
        socket: *mut bindings::socket,
        to: *mut bindings::sockaddr,
        peer: c_int,
    ) -> c_int {
        // SAFETY: By the contract.
        let (this, socket) = unsafe { Self::open(socket) };
        from_result(|| {
            let address = RawAddress::new(this.name(socket, peer)?);
            let bytes = address.bytes();
            // SAFETY: The kernel passes room for any address of the socket's family.
            unsafe { to.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
            Ok(bytes.len() as c_int)
        })
    }

    unsafe extern "C" fn poll(
        file: *mut bindings::file,
        socket: *mut bindings::socket,
        table: *mut bindings::poll_table,
    ) -> u32 {
        // SAFETY: By the contract.
        let (this, socket) = unsafe { Self::open(socket) };
        ProtoOps::poll(this, socket, &PollTable { file, table })
    }

    unsafe extern "C" fn ioctl(
        socket: *mut bindings::socket,
        command: u32,
        argument: usize,
    ) -> c_int {
        // SAFETY: By the contract.
        let (this, socket) = unsafe { Self::open(socket) };
        if let Some(request) = Placement::read(command, argument) {
            return count(request.and_then(|request| ProtoOps::place(this, socket, &request)));
        }
        let Some(answer) = ProtoOps::ioctl(this, socket, command) else {
            return H::other_ioctl(socket, command, argument);
        };
        let mut place = UserSlice::new(UserPtr::from_addr(argument), size_of::<i32>()).writer();
        status(answer.and_then(|answer| place.write(&answer)))
    }

    unsafe extern "C" fn shutdown(socket: *mut bindings::socket, how: c_int) -> c_int {
        // SAFETY: By the contract.
        let (this, socket) = unsafe { Self::open(socket) };
        status(ProtoOps::shutdown(this, socket, how))
    }

    unsafe extern "C" fn setsockopt(
        socket: *mut bindings::socket,
        level: c_int,
        name: c_int,
        pointer: bindings::sockptr_t,
        len: u32,
    ) -> c_int {
        // SAFETY: By the contract.
        let (this, socket) = unsafe { Self::open(socket) };
        status(ProtoOps::set_option(
            this,
            socket,
            level as u32,
            name as u32,
            &OptionIn { pointer, len },
        ))
    }

    unsafe extern "C" fn getsockopt(
        socket: *mut bindings::socket,
        level: c_int,
        name: c_int,
        value: *mut c_char,
        len: *mut c_int,
    ) -> c_int {
        // SAFETY: By the contract.
        let (this, socket) = unsafe { Self::open(socket) };
        let out = OptionOut {
            value: UserPtr::from_ptr(value.cast()),
            len: UserPtr::from_ptr(len.cast()),
        };
        status(this.get_option(socket, level as u32, name as u32, &out))
    }

    unsafe extern "C" fn sendmsg(
        socket: *mut bindings::socket,
        message: *mut bindings::msghdr,
        len: usize,
    ) -> c_int {
        // SAFETY: The message is valid for the call.
        if len == 0 && unsafe { bindings::sdp_msghdr_is_send_check(message) } {
            return 0;
        }
        // SAFETY: By the contract.
        let (this, socket) = unsafe { Self::open(socket) };
        // SAFETY: The message is the argument of this call, and a source.
        let message = unsafe { Message::new(message) };
        count(message.and_then(|mut message| ProtoOps::send(this, socket, &mut message)))
    }

    unsafe extern "C" fn recvmsg(
        socket: *mut bindings::socket,
        message: *mut bindings::msghdr,
        _len: usize,
        flags: c_int,
    ) -> c_int {
        // SAFETY: By the contract.
        let (this, socket) = unsafe { Self::open(socket) };
        // SAFETY: The message is the argument of this call, and a destination.
        let message = unsafe { Message::new(message) };
        count(
            message
                .and_then(|mut message| ProtoOps::recv(this, socket, &mut message, flags as u32)),
        )
    }

    unsafe extern "C" fn splice_eof(socket: *mut bindings::socket) {
        // SAFETY: By the contract.
        let (this, socket) = unsafe { Self::open(socket) };
        ProtoOps::push(this, socket);
    }
}

fn status(result: Result) -> c_int {
    from_result(|| result.map(|()| 0))
}

/// The kernel limits a transfer to what an `int` holds.
fn count(result: Result<usize>) -> c_int {
    from_result(|| result.map(|count| count as c_int))
}
