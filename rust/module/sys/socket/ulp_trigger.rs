// SPDX-License-Identifier: GPL-2.0

//! The moments at which a program's TCP socket can be given our protocol without its asking.
//!
//! A module can put nothing in the way of `socket`, `connect` or `listen`. But the tracepoint
//! `inet_sock_set_state` fires within the last two, in the caller's task and with the socket locked.
//! Nothing outside this file knows that a tracepoint is used.

use super::super::bindings;
use super::inet::Inet;
use super::mptcp::MptcpListener;
use super::{Socket, Tcp, Ulp};
use crate::sys::prelude::*;
use core::ops::Deref;
use core::ptr::NonNull;
use kernel::error::to_result;
use kernel::sync::Arc;

/// # Invariants
///
/// The socket is locked, has a file that stays open, and listens or has no connection yet.
pub(crate) struct Candidate<'a>(&'a Tcp);

impl Deref for Candidate<'_> {
    type Target = Tcp;

    fn deref(&self) -> &Tcp {
        self.0
    }
}

impl Candidate<'_> {
    /// Gives it our protocol, with the Rust half that `make` returns. Only that may sleep.
    pub(crate) fn attach<U: Ulp>(&self, make: impl FnOnce(&Tcp) -> Result<Arc<U>>) -> Result {
        // SAFETY: By the invariant.
        unsafe { self.0.impose_ulp(make) }
    }
}

/// Who hears of programs' sockets. No call may sleep, and those about listeners may take no lock that
/// softirq could not.
pub(crate) trait Watcher: 'static {
    /// It has its peer's address and no upper-layer protocol, and is about to send its SYN.
    fn connecting(socket: &Candidate<'_>);

    /// It listens, or is about to. Its port is 0 if it is not bound yet.
    fn listening(socket: &Candidate<'_>);

    /// The same for MPTCP.
    fn listening_by_mptcp(socket: &MptcpListener<'_>);
}

/// Tells `W` of a socket, if that is a program's.
///
/// # Safety
///
/// It is a full socket and locked, and its file, if it has one, stays open. It `listens` or is about
/// to, and else is about to connect.
unsafe fn tell<W: Watcher>(sock: *mut bindings::sock, listens: bool) {
    // SAFETY: The caller vouches for it.
    let is_kernels = unsafe { bindings::sdp_sock_is_kernels(sock) };
    // SAFETY: As above.
    if is_kernels || !unsafe { bindings::sdp_sock_has_file(sock) } {
        return;
    }
    // SAFETY: As above.
    if unsafe { bindings::sdp_sock_is_tcp(sock) } {
        // SAFETY: It is a program's TCP socket, and so holds its namespace.
        // INVARIANT: By the caller's promise.
        let socket = Candidate(unsafe { Tcp::from_raw(sock) });
        match listens {
            true => W::listening(&socket),
            false if !socket.has_ulp() => W::connecting(&socket),
            false => {}
        }
    // SAFETY: As above.
    } else if listens && unsafe { bindings::sdp_sock_is_mptcp(sock) } {
        // SAFETY: It is a program's MPTCP socket.
        let socket = unsafe { Inet::from_raw(sock) };
        // SAFETY: By the caller's promise.
        W::listening_by_mptcp(&unsafe { MptcpListener::new(socket) });
    }
}

impl Tcp {
    accessors! {
        /// Whether its SYN is to carry payload.
        pub(crate) fn opens_fast() -> bool = sdp_sock_opens_fast;
        fn get_file() -> *mut bindings::file = sdp_sock_get_file;
    }

    /// Tells `W` of the open listener that this is, or is the subflow of. Returns false if a call has
    /// that locked, since a program can make a wait for its lock last for ever.
    pub(crate) fn try_revisit<W: Watcher>(&self) -> bool {
        let Some(file) = NonNull::new(self.get_file()) else { return true };
        // SAFETY: The file is held.
        let socket = unsafe { bindings::sock_from_file(file.as_ptr()) };
        // SAFETY: It is a socket's file, and is held. A socket in TCP's tables has its `struct sock`.
        let sock = unsafe { Socket::from_raw(socket) }.sock();
        // SAFETY: The socket is valid, and is unlocked below.
        let is_locked = unsafe { bindings::sdp_sock_try_lock_briefly(sock.raw()) };
        if is_locked {
            if u32::from(sock.state()) == bindings::TCP_LISTEN {
                // SAFETY: It is locked and listens, and its file is held.
                unsafe { tell::<W>(sock.raw(), true) };
            }
            // SAFETY: It was locked above.
            unsafe { bindings::sdp_sock_unlock_briefly(sock.raw()) };
        }
        // SAFETY: This is the reference from above.
        unsafe { bindings::fput(file.as_ptr()) };
        is_locked
    }
}

/// Has a [`Watcher`] told while it is on. While it is off, sockets pay nothing. Turning it off, as
/// dropping it does, waits for the watcher.
pub(crate) struct Trigger {
    is_on: bool,
    /// A generic function may have several addresses, and the probe is removed by its address.
    probe: bindings::sdp_state_probe,
}

impl Trigger {
    pub(crate) fn new<W: Watcher>() -> Self {
        Self { is_on: false, probe: Some(probe::<W>) }
    }

    /// Fails with `EOPNOTSUPP` on a kernel without tracepoints.
    pub(crate) fn set(&mut self, is_on: bool) -> Result {
        if is_on != self.is_on {
            // SAFETY: The probe has the tracepoint's prototype, and `drop` takes it off.
            to_result(unsafe { bindings::sdp_set_state_probe(self.probe, is_on) })?;
            self.is_on = is_on;
            if !is_on {
                // SAFETY: It may be called in any process context.
                unsafe { bindings::sdp_wait_for_probes() };
            }
        }
        Ok(())
    }
}

impl Drop for Trigger {
    fn drop(&mut self) {
        // Removing a probe that is there does not fail.
        let _ = self.set(false);
    }
}

/// # Safety
///
/// Only the tracepoint calls this.
unsafe extern "C" fn probe<W: Watcher>(
    _: *mut c_void,
    sock: *const bindings::sock,
    old: c_int,
    new: c_int,
) {
    let (old, new) = (old as u32, new as u32);
    if old == bindings::TCP_CLOSE && [bindings::TCP_SYN_SENT, bindings::TCP_LISTEN].contains(&new) {
        // SAFETY: Only `connect` and `listen` make these changes, with the socket locked, and their
        // caller holds the file.
        unsafe { tell::<W>(sock.cast_mut(), new == bindings::TCP_LISTEN) };
    }
}
