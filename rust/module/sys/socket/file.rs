// SPDX-License-Identifier: GPL-2.0

//! `struct socket`: the half of a socket that its file sees.

use super::super::bindings;
use super::super::task::WaitQueue;
use super::sock::Locked;
use super::{OptionIn, Sock};
use crate::sys::prelude::*;
use kernel::error::to_result;

borrowed_type! {
    /// A socket on which a call is being made.
    ///
    /// # Invariants
    ///
    /// It has a `struct sock`, and is not released while it is borrowed.
    Socket = socket
}

/// The arguments of `poll`.
pub(crate) struct PollTable {
    pub(super) file: *mut bindings::file,
    pub(super) table: *mut bindings::poll_table,
}

impl Socket {
    accessors! {
        /// Asks for SIGIO when there is room to send.
        pub(crate) fn want_space() = sdp_socket_want_space;
        /// Whether it has no connection, not even one that has ended.
        pub(crate) fn is_unconnected() -> bool = sdp_socket_is_unconnected;
        pub(super) fn is_nonblocking() -> bool = sdp_socket_is_nonblocking;
        pub(super) fn raw_sock() -> *mut bindings::sock = sdp_socket_sock;
        fn check_send() -> c_int = sdp_socket_check_send;
        fn raw_wait_queue() -> *mut bindings::wait_queue_head = sdp_socket_wait_queue;
    }

    pub(crate) fn sock(&self) -> &Sock {
        // SAFETY: By the invariant.
        unsafe { Sock::from_raw(self.raw_sock()) }
    }

    pub(super) fn lock(&self) -> Locked<'_> {
        // SAFETY: A socket gets its `struct socket` only after it has left the accept queue.
        unsafe { self.sock().lock_accepted() }
    }

    /// The queue that `poll` waits on, and that the wake-ups of [`Sock`] reach.
    pub(crate) fn wait_queue(&self) -> &WaitQueue {
        // SAFETY: It is part of the socket.
        unsafe { WaitQueue::from_raw(self.raw_wait_queue()) }
    }

    /// Asks the security modules, as `send` does, for a call that they take for an ioctl.
    pub(crate) fn may_send(&self) -> Result {
        to_result(self.check_send())
    }

    /// Adds the poller to that queue.
    pub(crate) fn poll_wait(&self, poll: &PollTable) {
        // SAFETY: A `PollTable` exists only during the call that it was passed to.
        unsafe { bindings::sdp_poll_wait(poll.file, self.raw(), poll.table) };
    }

    /// Sets an option of level `SOL_SOCKET` as the kernel does for any socket.
    pub(crate) fn set_generic_option(&self, name: u32, value: &OptionIn) -> Result {
        let (level, name) = (bindings::SOL_SOCKET as c_int, name as c_int);
        // SAFETY: The socket is valid, and the value is as the caller of `setsockopt` gave it.
        to_result(unsafe {
            bindings::sock_setsockopt(self.raw(), level, name, value.pointer, value.len)
        })
    }
}
