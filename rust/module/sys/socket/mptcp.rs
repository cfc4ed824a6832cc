// SPDX-License-Identifier: GPL-2.0

//! The plain TCP connections of an MPTCP listener, which is what Go's servers listen with.
//!
//! Such a listener's children have no upper-layer protocol to inherit. So the listener gets a copy of
//! its own table of calls, with our `accept` and `release` around MPTCP's. Nothing else of it changes,
//! and a child that does speak MPTCP is never touched. `icsk_ulp_data`, which an MPTCP socket has and
//! does not use, points to the listener's [`Acceptor`].

use super::super::{bindings, this_module, ModuleHold};
use super::inet::Inet;
use super::{Handshake, Socket, Tcp, Ulp};
use crate::sys::prelude::*;
use core::ops::Deref;
use core::ptr;
use kernel::sync::{Arc, SetOnce};

/// What a listener does with each of its plain children. It is dropped in process context.
pub(crate) trait Acceptor: Send + Sync {
    /// It may sleep.
    fn accepted(&self, child: &PlainChild<'_>);
}

/// # Invariants
///
/// `ours` is a copy of `original`, which is built into the kernel, but for its owner and two calls.
#[repr(C)]
struct Table {
    ours: bindings::proto_ops,
    original: &'static bindings::proto_ops,
}

// SAFETY: It never changes, and only the kernel follows its pointers.
unsafe impl Send for Table {}
// SAFETY: As above.
unsafe impl Sync for Table {}

/// For IPv4 and IPv6. MPTCP's own are not exported, so each is learnt from the first listener.
static TABLES: [SetOnce<Table>; 2] = [SetOnce::new(), SetOnce::new()];

/// # Invariants
///
/// It is an MPTCP socket that is locked, and has a file that stays open.
pub(crate) struct MptcpListener<'a>(&'a Inet);

impl Deref for MptcpListener<'_> {
    type Target = Inet;

    fn deref(&self) -> &Inet {
        self.0
    }
}

impl<'a> MptcpListener<'a> {
    /// # Safety
    ///
    /// The invariants hold for `'a`.
    pub(super) unsafe fn new(socket: &'a Inet) -> Self {
        Self(socket)
    }

    /// Has an acceptor see its children until it is closed, unless one does. It does not sleep.
    pub(crate) fn watch(&self, make: impl FnOnce() -> Result<KBox<dyn Acceptor>>) -> Result {
        // SAFETY: The socket is valid.
        let socket = unsafe { bindings::sdp_sock_socket(self.raw()) };
        // SAFETY: It is open, so its `struct socket` stays.
        let current = unsafe { bindings::sdp_socket_ops(socket) };
        // SAFETY: An open socket has a table, which is a constant of the kernel's if it has no owner.
        let current = unsafe { &*current };
        if !current.owner.is_null() {
            return Err(EEXIST);
        }
        let [v4, v6] = &TABLES;
        let learnt = if self.is_ipv6() { v6 } else { v4 };
        let ours = bindings::proto_ops {
            owner: this_module(),
            accept: Some(accept),
            release: Some(release),
            ..*current
        };
        learnt.populate(Table { ours, original: current });
        let table = learnt.as_ref().filter(|it| ptr::eq(it.original, current)).ok_or(EBUSY)?;
        let module = ModuleHold::new().ok_or(ENODEV)?;
        let place = KBox::new_uninit(GFP_ATOMIC_ACCOUNT)?;
        let acceptor = KBox::into_raw(place.write(make()?));
        // SAFETY: It is locked, and MPTCP does not use the field.
        unsafe { bindings::sdp_sock_set_ulp_data(self.raw(), acceptor.cast()) };
        // SAFETY: The socket has what the table's calls need, and takes over the module's reference.
        unsafe { bindings::sdp_socket_publish_ops(socket, ptr::from_ref(table).cast()) };
        core::mem::forget(module);
        Ok(())
    }
}

/// # Safety
///
/// The socket has one of [`TABLES`].
unsafe fn original(socket: *mut bindings::socket) -> &'static bindings::proto_ops {
    // SAFETY: The socket is valid.
    let table = unsafe { bindings::sdp_socket_ops(socket) };
    // SAFETY: It begins a static `Table`.
    unsafe { &*table.cast::<Table>() }.original
}

/// # Safety
///
/// Only the kernel calls this, as `proto_ops::accept`.
unsafe extern "C" fn accept(
    listener: *mut bindings::socket,
    new: *mut bindings::socket,
    arguments: *mut bindings::proto_accept_arg,
) -> c_int {
    // Nothing in the kernel takes a program's MPTCP listener, and its child would be left with our table.
    // SAFETY: The arguments are valid for the call.
    if unsafe { (*arguments).kern } {
        return EOPNOTSUPP.to_errno();
    }
    // SAFETY: It was called through one of the tables.
    let original = unsafe { original(listener) };
    // SAFETY: The new socket is ours alone, and was given its listener's table.
    unsafe { bindings::sdp_socket_set_ops(new, original) };
    // SAFETY: It held this module for that. The listener still does.
    unsafe { bindings::sdp_module_put(this_module()) };
    let Some(call) = original.accept else { return EOPNOTSUPP.to_errno() };
    // SAFETY: The arguments are as MPTCP would have got them.
    let result = unsafe { call(listener, new, arguments) };
    if result < 0 {
        return result;
    }
    // SAFETY: It has its `struct sock` now, and is not released during this call.
    let new = unsafe { Socket::from_raw(new) };
    // SAFETY: That is valid.
    if unsafe { bindings::sdp_sock_is_tcp(new.raw_sock()) } {
        // SAFETY: The listener is open.
        let sock = unsafe { bindings::sdp_socket_sock(listener) };
        // SAFETY: As above.
        let acceptor = unsafe { bindings::sdp_sock_ulp_data(sock) };
        // SAFETY: `watch` stored it before the table, and only `release` frees it.
        let acceptor = unsafe { &*acceptor.cast::<KBox<dyn Acceptor>>() };
        // SAFETY: It is a program's TCP socket.
        // INVARIANT: The kernel installs its file only after this call.
        acceptor.accepted(&PlainChild(new, unsafe { Tcp::from_raw(new.raw_sock()) }));
    }
    result
}

/// # Safety
///
/// Only the kernel calls this, as `proto_ops::release`.
unsafe extern "C" fn release(socket: *mut bindings::socket) -> c_int {
    // SAFETY: It was called through one of the tables.
    let original = unsafe { original(socket) };
    // SAFETY: The socket is valid.
    let sock = unsafe { bindings::sdp_socket_sock(socket) };
    // An accept that failed before it came to us releases a socket that has none.
    if !sock.is_null() {
        // SAFETY: It is valid.
        let acceptor = unsafe { bindings::sdp_sock_ulp_data(sock) };
        // SAFETY: Any other socket with the table is a listener that `watch` gave this box, and no
        // call on it is running.
        drop(unsafe { KBox::from_raw(acceptor.cast::<KBox<dyn Acceptor>>()) });
    }
    // SAFETY: It is the function of the socket's own table.
    original.release.map_or(0, |release| unsafe { release(socket) })
}

/// # Invariants
///
/// The two are halves of a socket that has just been accepted, and that no program can reach yet.
pub(crate) struct PlainChild<'a>(&'a Socket, &'a Tcp);

impl Deref for PlainChild<'_> {
    type Target = Tcp;

    fn deref(&self) -> &Tcp {
        self.1
    }
}

impl PlainChild<'_> {
    /// Gives it our protocol, if it is established.
    pub(crate) fn attach<U: Ulp>(
        &self,
        make: impl FnOnce(&Tcp, Handshake) -> Result<Arc<U>>,
    ) -> Result {
        let locked = self.0.lock();
        if u32::from(self.state()) != bindings::TCP_ESTABLISHED {
            return Err(ENOTCONN);
        }
        let handshake = self.past_handshake(&locked);
        // SAFETY: It is locked, and by the invariant it is open and no call is in TCP's table.
        unsafe { self.1.impose_ulp(|tcp| make(tcp, handshake)) }?;
        self.watch_state::<U>();
        Ok(())
    }
}
