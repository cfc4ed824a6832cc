// SPDX-License-Identifier: GPL-2.0

//! The buffers of `sendmsg` and `recvmsg`.
//!
//! Copies never fault a page in, because they are made under a connection's lock, and a program
//! can make a fault last as long as it likes.

use super::super::bindings;
use super::super::pages::Pages;
use super::{Flag, Sock};
use core::ptr::NonNull;
use kernel::error::to_result;
use kernel::prelude::*;

/// How far ahead one fault brings pages in.
const FAULT_AHEAD: usize = 256 << 10;
/// Some memory, such as a shadow stack, can be faulted in and yet never copied to.
const MAX_FAULTS_IN_PLACE: u8 = 64;

/// A message in one direction.
///
/// # Invariants
///
/// The pointer is the argument of a call that this thread is in, and nothing else uses it. Its
/// iterator is a destination if and only if `INCOMING`.
pub(crate) struct Message<const INCOMING: bool> {
    header: NonNull<bindings::msghdr>,
    /// How much was left at the last fault, and how many faults there have been at that place.
    faults: (usize, u8),
}

/// What `sendmsg` sends.
pub(crate) type Outgoing = Message<false>;
/// What `recvmsg` fills.
pub(crate) type Incoming = Message<true>;

impl<const INCOMING: bool> Message<INCOMING> {
    /// # Safety
    ///
    /// The pointer meets the invariants for as long as the result lives.
    pub(super) unsafe fn new(header: *mut bindings::msghdr) -> Result<Self> {
        Ok(Self { header: NonNull::new(header).ok_or(EINVAL)?, faults: (0, 0) })
    }

    pub(super) fn raw(&self) -> *mut bindings::msghdr {
        self.header.as_ptr()
    }

    accessors! {
        pub(crate) fn left() -> usize = sdp_msghdr_left;
        /// How much of what is left is one range of the program's memory.
        pub(crate) fn user_segment() -> usize = sdp_msghdr_user_segment;
        pub(crate) fn flags() -> u32 = sdp_msghdr_flags;
        pub(super) fn set_flags(flags: u32) = sdp_msghdr_set_flags;
        pub(super) fn iterator() -> *mut bindings::iov_iter = sdp_msghdr_iter;
    }

    /// Moves on by up to `count` bytes.
    pub(crate) fn advance(&mut self, count: usize) {
        // SAFETY: The iterator is ours, and stops at its end.
        unsafe { bindings::iov_iter_advance(self.iterator(), count) };
    }

    /// Brings in the pages that come next. Fails if not even the first byte is there.
    pub(crate) fn fault_in(&mut self) -> Result {
        let fault = if INCOMING {
            bindings::fault_in_iov_iter_writeable
        } else {
            bindings::fault_in_iov_iter_readable
        };
        let len = self.left().min(FAULT_AHEAD);
        // SAFETY: The iterator is ours.
        let missing = unsafe { fault(self.iterator(), len) };
        let repeats = if self.faults.0 == self.left() { self.faults.1 } else { 0 };
        self.faults = (self.left(), repeats.saturating_add(1));
        if missing == len || repeats >= MAX_FAULTS_IN_PLACE {
            return Err(EFAULT);
        }
        Ok(())
    }

    /// Pins up to `len` of the next bytes, and does not move on.
    pub(crate) fn pin(&mut self, len: usize) -> Result<Pages> {
        let len = len.min(self.user_segment());
        if len == 0 {
            return Err(EFAULT);
        }
        // SAFETY: The iterator is ours, has the right direction, and is over user memory.
        unsafe { Pages::pin(self.iterator(), len, INCOMING) }
    }
}

impl Outgoing {
    accessors! {
        pub(super) fn has_own_notification() -> bool = sdp_msghdr_has_ubuf;
    }

    pub(crate) fn copy_to(&mut self, place: &mut [u8]) -> usize {
        // SAFETY: The iterator is ours and a source, and `place` is writable for its length.
        unsafe { bindings::sdp_copy_from_msg(self.raw(), place.as_mut_ptr().cast(), place.len()) }
    }

    /// Checks the control messages, none of which means anything to us, as TCP does.
    pub(crate) fn check_control(&self, sock: &Sock) -> Result {
        // SAFETY: Both are valid.
        to_result(unsafe { bindings::sdp_check_cmsgs(sock.raw(), self.raw()) })
    }

    /// Runs a send. If it has `MSG_ZEROCOPY`, its notification is queued as soon as it returns,
    /// marked as copied: by then nothing refers to the program's pages.
    pub(crate) fn notifying(
        &mut self,
        sock: &Sock,
        send: impl FnOnce(&mut Self) -> Result<usize>,
    ) -> Result<usize> {
        let asked = self.flags() & bindings::MSG_ZEROCOPY != 0 && sock.flag(Flag::ZeroCopy);
        if !asked || self.left() == 0 || self.has_own_notification() {
            return send(self);
        }
        let notification =
            // SAFETY: The socket is valid, and no earlier notification is being extended.
            NonNull::new(unsafe { bindings::sdp_zerocopy_begin(sock.raw(), self.left()) })
                .ok_or(ENOBUFS)?;
        let result = send(self);
        let end = if result.is_ok() {
            bindings::sdp_zerocopy_copied
        } else {
            bindings::sdp_zerocopy_abort
        };
        // SAFETY: This gives up the one reference that was made above.
        unsafe { end(notification.as_ptr()) };
        result
    }
}

impl Incoming {
    accessors! {
        /// Whether io_uring asks how much is left to read, and the answer.
        pub(crate) fn wants_unread() -> bool = sdp_msghdr_wants_inq;
        fn control_room() -> usize = sdp_msghdr_control_room;
        pub(crate) fn set_unread(count: i32) = sdp_msghdr_set_inq;
    }

    pub(crate) fn copy_from(&mut self, bytes: &[u8]) -> usize {
        // SAFETY: The iterator is ours and a destination, and `bytes` is readable for its length.
        unsafe { bindings::sdp_copy_to_msg(self.raw(), bytes.as_ptr().cast(), bytes.len()) }
    }

    pub(crate) fn add_flags(&mut self, flags: u32) {
        self.set_flags(self.flags() | flags);
    }

    /// Runs `receive` with no room for control messages, and no sign that any was left out.
    pub(crate) fn without_control<T>(&mut self, receive: impl FnOnce(&mut Self) -> T) -> T {
        let room = self.control_room();
        // SAFETY: The message is ours, and less room is always safe.
        unsafe { bindings::sdp_msghdr_set_control_room(self.raw(), 0) };
        let result = receive(self);
        // SAFETY: Without room, nothing has moved the place that this is the length of.
        unsafe { bindings::sdp_msghdr_set_control_room(self.raw(), room) };
        self.set_flags(self.flags() & !bindings::MSG_CTRUNC);
        result
    }

    /// Adds a control message that holds an `int`. Without room, that sets `MSG_CTRUNC`.
    pub(crate) fn put_control(&mut self, level: u32, kind: u32, mut value: i32) {
        // SAFETY: The message is ours, and the value is readable for the length given.
        unsafe {
            bindings::put_cmsg(
                self.raw(),
                level as c_int,
                kind as c_int,
                4,
                (&raw mut value).cast(),
            )
        };
    }

    /// Takes the next entry of the error queue, as a control message of this level and type.
    pub(crate) fn take_queued_error(
        &mut self,
        sock: &Sock,
        level: u32,
        kind: u32,
    ) -> Result<usize> {
        let len = self.left().try_into().unwrap_or(c_int::MAX);
        // SAFETY: Both are valid, and the message is ours.
        let copied = unsafe {
            bindings::sock_recv_errqueue(sock.raw(), self.raw(), len, level as c_int, kind as c_int)
        };
        to_result(copied).map(|()| copied as usize)
    }
}
