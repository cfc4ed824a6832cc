// SPDX-License-Identifier: GPL-2.0

//! Looking through a TCP listener's accept queue, and changing its order.

use super::super::bindings;
use super::{Tcp, Ulp};
use core::ptr;

impl Tcp {
    /// Moves the first child in the accept queue that is `wanted` to its front, and returns what
    /// `wanted` said of it. With `promote` false it only looks. `wanted` must not sleep.
    pub(crate) fn find_child<U: Ulp, T>(
        &self,
        promote: bool,
        mut wanted: impl FnMut(Option<&U>) -> Option<T>,
    ) -> Option<T> {
        if u32::from(self.state()) != bindings::TCP_LISTEN {
            return None;
        }
        // SAFETY: A socket that has listened has the queue, and it is unlocked below.
        unsafe { bindings::sdp_sock_lock_children(self.raw()) };
        // SAFETY: The queue is locked, so its requests and their sockets stay.
        let first = unsafe { bindings::sdp_sock_first_child(self.raw()) };
        let (mut previous, mut request, mut found) = (ptr::null_mut(), first, None);
        while !request.is_null() {
            // SAFETY: As above.
            let child = unsafe { bindings::sdp_request_sock_sock(request) };
            // SAFETY: A request in the queue has a full TCP socket.
            let state = unsafe { Tcp::from_raw(child) }.raw_ulp_state::<U>();
            // SAFETY: A child keeps its reference until it has left the queue.
            found = wanted(unsafe { state.as_ref() });
            if found.is_some() {
                break;
            }
            previous = request;
            // SAFETY: The queue is locked.
            request = unsafe { bindings::sdp_request_sock_next(request) };
        }
        if promote && found.is_some() && !previous.is_null() {
            // SAFETY: The queue is locked, and `request` follows `previous` in it.
            unsafe { self.promote(first, previous, request) };
        }
        // SAFETY: It was locked above.
        unsafe { bindings::sdp_sock_unlock_children(self.raw()) };
        found
    }

    /// # Safety
    ///
    /// The accept queue is locked, begins with `first`, and has `request` right after `previous`.
    unsafe fn promote(
        &self,
        first: *mut bindings::request_sock,
        previous: *mut bindings::request_sock,
        request: *mut bindings::request_sock,
    ) {
        // SAFETY: The caller vouches for the queue, here and below.
        let next = unsafe { bindings::sdp_request_sock_next(request) };
        // SAFETY: As above.
        unsafe { bindings::sdp_request_sock_set_next(previous, next) };
        if next.is_null() {
            // SAFETY: As above.
            unsafe { bindings::sdp_sock_set_last_child(self.raw(), previous) };
        }
        // SAFETY: As above.
        unsafe { bindings::sdp_request_sock_set_next(request, first) };
        // SAFETY: As above.
        unsafe { bindings::sdp_sock_set_first_child(self.raw(), request) };
    }
}
