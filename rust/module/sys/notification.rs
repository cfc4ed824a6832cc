// SPDX-License-Identifier: GPL-2.0

//! How a program learns that the pages of a zero-copy send are its own again.

use super::bindings;
use crate::sys::prelude::*;
use core::mem::ManuallyDrop;
use core::ptr::NonNull;

/// A reference to the `ubuf_info` of `MSG_ZEROCOPY` or io_uring. The program is notified when the
/// last one is dropped.
///
/// # Invariants
///
/// The pointer is valid, and this owns one of its references.
pub(super) struct Notification(NonNull<bindings::ubuf_info>);

// SAFETY: The kernel itself completes these on any thread.
unsafe impl Send for Notification {}

impl Notification {
    /// A new one, for the socket's error queue. It charges `len` bytes to `RLIMIT_MEMLOCK`.
    ///
    /// # Safety
    ///
    /// The socket is valid.
    pub(super) unsafe fn new(sock: *mut bindings::sock, len: usize) -> Result<Self> {
        // SAFETY: The caller vouches for the socket, and no earlier notification is being extended.
        NonNull::new(unsafe { bindings::sdp_zerocopy_begin(sock, len) }).map(Self).ok_or(ENOBUFS)
    }

    /// # Safety
    ///
    /// Somebody holds a reference to it for the length of this call.
    pub(super) unsafe fn share(raw: NonNull<bindings::ubuf_info>) -> Self {
        // SAFETY: The caller vouches for it.
        unsafe { bindings::sdp_ubuf_info_get(raw.as_ptr()) };
        Self(raw)
    }

    /// Has the program told whether bytes were copied. Once some were, that stands.
    pub(super) fn finish(self, copied: bool) {
        let raw = ManuallyDrop::new(self).0.as_ptr();
        let finish = if copied {
            bindings::sdp_ubuf_info_put_copied
        } else {
            bindings::sdp_ubuf_info_put_used
        };
        // SAFETY: This gives up our reference.
        unsafe { finish(raw) };
    }

    /// Takes back one from [`Self::new`] whose call has failed.
    pub(super) fn abort(self) {
        // SAFETY: This gives up our reference, and does no more than that to one of io_uring's.
        unsafe { bindings::sdp_ubuf_info_abort(ManuallyDrop::new(self).0.as_ptr()) };
    }
}

impl Clone for Notification {
    fn clone(&self) -> Self {
        // SAFETY: We hold a reference.
        unsafe { Self::share(self.0) }
    }
}

impl Drop for Notification {
    fn drop(&mut self) {
        // SAFETY: This gives up our reference.
        unsafe { bindings::sdp_ubuf_info_put(self.0.as_ptr()) };
    }
}
