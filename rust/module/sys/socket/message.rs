// SPDX-License-Identifier: GPL-2.0

//! The buffers of `sendmsg` and `recvmsg`.
//!
//! Copies never fault a page in, because they are made under a connection's lock, and a program
//! can make a fault last as long as it likes.

use super::super::bindings;
use super::super::notification::Notification;
use super::super::pages::{Pages, PinCache, Place, MAX_LEN};
use super::{Flag, Sock};
use crate::sys::prelude::*;
use core::ptr::NonNull;
use kernel::error::to_result;
use kernel::sync::Arc;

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
    /// How much was left at first, less what [`Incoming::limited`] hides.
    len: usize,
    /// How much was left at the last fault, and how many faults there have been at that place.
    faults: (usize, u8),
    /// While [`Outgoing::notifying`] runs, and whether any pages have been given a share in it.
    notification: Option<Notification>,
    is_shared: bool,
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
        Ok(Self {
            header: NonNull::new(header).ok_or(EINVAL)?,
            // SAFETY: The caller vouches for the message, which is not null.
            len: unsafe { bindings::sdp_msghdr_left(header) },
            faults: (0, 0),
            notification: None,
            is_shared: false,
        })
    }

    pub(super) fn raw(&self) -> *mut bindings::msghdr {
        self.header.as_ptr()
    }

    accessors! {
        pub(crate) fn left() -> usize = sdp_msghdr_left;
        fn user_segment() -> usize = sdp_msghdr_user_segment;
        pub(super) fn control_room() -> usize = sdp_msghdr_control_room;
        fn is_over_pages() -> bool = sdp_msghdr_is_over_pages;
        pub(crate) fn flags() -> u32 = sdp_msghdr_flags;
        pub(super) fn set_flags(flags: u32) = sdp_msghdr_set_flags;
        pub(super) fn iterator() -> *mut bindings::iov_iter = sdp_msghdr_iter;
    }

    /// The same as [`Self::left`] until it has moved on, without a call.
    pub(crate) fn whole(&self) -> usize {
        self.len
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

    /// Whether the caller lets its pages be kept after the call: a splice, or one that is notified.
    pub(crate) fn is_detachable(&self) -> bool {
        !INCOMING
            && (self.is_notified()
                || self.flags() & bindings::MSG_SPLICE_PAGES != 0 && self.is_over_pages())
    }

    pub(crate) fn is_notified(&self) -> bool {
        self.notification.is_some()
    }

    /// How much of what is left [`Self::pin`] may be able to take.
    pub(crate) fn segment(&self) -> usize {
        match self.user_segment() {
            0 if self.is_detachable() && self.is_over_pages() => self.left(),
            len => len,
        }
    }

    /// Holds up to `len` of the next bytes in place, and does not move on. A program's buffer may stay
    /// pinned for its next call, if `reserve` grants so many bytes.
    pub(crate) fn pin<B: Send + 'static>(
        &mut self,
        len: usize,
        cache: Arc<PinCache>,
        reserve: impl Fn(usize) -> Option<B>,
    ) -> Result<Pages> {
        let len = len.min(self.segment()).min(MAX_LEN);
        if len == 0 {
            return Err(EFAULT);
        }
        let (is_user, iterator) = (!self.is_over_pages(), self.iterator());
        let pin = |for_lease: bool| {
            let (notification, cache) = (self.notification.clone(), (cache.clone(), for_lease));
            // SAFETY: The iterator is ours and has the right direction. Since it has a segment, it
            // is over user memory or over pages that may be kept.
            unsafe { Pages::extract(iterator, len, (is_user, INCOMING), notification, cache) }
        };
        let pages = if is_user && !self.is_notified() {
            // SAFETY: The iterator is over a user's memory, and has a segment.
            let address = unsafe { bindings::sdp_iter_address(iterator) };
            Pages::of_buffer(Place { address, len, writable: INCOMING }, &cache, reserve, pin)?
        } else {
            pin(false)?
        };
        self.is_shared = true;
        Ok(pages)
    }
}

impl Outgoing {
    accessors! {
        fn ubuf() -> *mut bindings::ubuf_info = sdp_msghdr_ubuf;
    }

    /// The caller's own notification, as io_uring has. The field means nothing without the flag.
    pub(super) fn own_notification(&self) -> Option<NonNull<bindings::ubuf_info>> {
        (self.flags() & bindings::MSG_ZEROCOPY != 0).then(|| NonNull::new(self.ubuf())).flatten()
    }

    pub(crate) fn copy_to(&mut self, place: &mut [u8]) -> usize {
        // SAFETY: The iterator is ours and a source, and `place` is writable for its length.
        unsafe { bindings::sdp_copy_from_msg(self.raw(), place.as_mut_ptr().cast(), place.len()) }
    }

    /// The same, but it takes nothing unless it can fill `place`. Returns whether it did.
    pub(crate) fn copy_whole_to(&mut self, place: &mut [u8]) -> bool {
        let (to, len) = (place.as_mut_ptr().cast(), place.len());
        // SAFETY: The iterator is ours and a source, and `place` is writable for its length.
        unsafe { bindings::sdp_copy_whole_from_msg(self.raw(), to, len) }
    }

    /// Checks the control messages, none of which means anything to us, as TCP does.
    pub(crate) fn check_control(&self, sock: &Sock) -> Result {
        if self.control_room() == 0 {
            return Ok(());
        }
        // SAFETY: Both are valid.
        to_result(unsafe { bindings::sdp_check_cmsgs(sock.raw(), self.raw()) })
    }

    /// Runs a send. If it has `MSG_ZEROCOPY`, the program is notified once it has returned and
    /// any pages that were pinned meanwhile are let go.
    pub(crate) fn notifying(
        &mut self,
        sock: &Sock,
        send: impl FnOnce(&mut Self) -> Result<usize>,
    ) -> Result<usize> {
        if self.flags() & bindings::MSG_ZEROCOPY == 0 {
            return send(self);
        }
        let (asked, own) = (sock.flag(Flag::ZeroCopy), self.own_notification());
        self.notification = match own {
            // SAFETY: The caller of `sendmsg` holds it.
            Some(own) => Some(unsafe { Notification::share(own) }),
            None if asked && self.left() > 0 => {
                // SAFETY: The socket is valid.
                Some(unsafe { Notification::new(sock.raw(), self.left()) }?)
            }
            None => return send(self),
        };
        let result = send(self);
        match self.notification.take().filter(|_| own.is_none()) {
            Some(notification) if result.is_err() => notification.abort(),
            Some(notification) => notification.finish(!self.is_shared),
            None => {}
        }
        result
    }
}

impl Incoming {
    accessors! {
        /// Whether io_uring asks how much is left to read, and the answer.
        pub(crate) fn wants_unread() -> bool = sdp_msghdr_wants_inq;
        pub(crate) fn set_unread(count: i32) = sdp_msghdr_set_inq;
    }

    pub(crate) fn copy_from(&mut self, bytes: &[u8]) -> usize {
        // SAFETY: The iterator is ours and a destination, and `bytes` is readable for its length.
        unsafe { bindings::sdp_copy_to_msg(self.raw(), bytes.as_ptr().cast(), bytes.len()) }
    }

    /// The same, but it moves on only if all the bytes fit. Returns whether they did.
    pub(crate) fn copy_whole_from(&mut self, bytes: &[u8]) -> bool {
        // SAFETY: The iterator is ours and a destination, and `bytes` is readable for its length.
        unsafe { bindings::sdp_copy_whole_to_msg(self.raw(), bytes.as_ptr().cast(), bytes.len()) }
    }

    /// Goes back to its beginning.
    pub(crate) fn rewind(&mut self) {
        // SAFETY: The iterator is ours, and has advanced by this much.
        unsafe { bindings::iov_iter_revert(self.iterator(), self.len.saturating_sub(self.left())) };
    }

    /// Runs `receive` with room for at most so many more bytes.
    pub(crate) fn limited<T>(&mut self, most: usize, receive: impl FnOnce(&mut Self) -> T) -> T {
        let (header, hidden) = (self.raw(), self.left().saturating_sub(most));
        self.len = self.len.saturating_sub(hidden);
        // SAFETY: The message is ours, and less room is always safe.
        unsafe { bindings::sdp_msghdr_set_left(header, self.left().saturating_sub(hidden)) };
        let result = receive(self);
        // SAFETY: The room that was hidden follows what is left.
        unsafe { bindings::sdp_msghdr_set_left(self.raw(), self.left().saturating_add(hidden)) };
        self.len = self.len.saturating_add(hidden);
        result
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
