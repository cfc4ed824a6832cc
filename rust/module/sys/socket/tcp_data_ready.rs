// SPDX-License-Identifier: GPL-2.0

//! Hearing of the bytes that arrive on a TCP socket whose stream has left it.

use super::super::bindings;
use super::{Sock, Tcp, Ulp};
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicPtr, Ordering};
use kernel::sync::ArcBorrow;

type Callback = unsafe extern "C" fn(*mut bindings::sock);

/// The `sk_data_ready` of every program's TCP socket, which is not exported, and ours.
static ORIGINAL: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());
static HOOK: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());

fn original() -> Option<Callback> {
    // SAFETY: It is null, or was such a function before `learn_data_ready` stored it.
    unsafe { core::mem::transmute::<*mut (), Option<Callback>>(ORIGINAL.load(Ordering::Acquire)) }
}

fn is(callback: Option<Callback>, known: &AtomicPtr<()>) -> bool {
    callback.is_some_and(|callback| callback as *mut () == known.load(Ordering::Acquire))
}

impl Sock {
    fn data_callback(&self) -> Option<Callback> {
        // SAFETY: The socket is valid.
        unsafe { bindings::sdp_sock_on_data(self.raw()) }
    }

    /// Wakes those who wait for data.
    pub(crate) fn data_ready(&self) {
        let callback = self.data_callback();
        if let Some(callback) = if is(callback, &HOOK) { original() } else { callback } {
            // SAFETY: It is the callback that the socket has, or had before ours.
            unsafe { callback(self.raw()) };
        }
    }
}

impl Tcp {
    /// Notes TCP's own callback, from a program's socket that has no connection.
    pub(super) fn learn_data_ready(&self) {
        if let Some(callback) = self.data_callback().filter(|_| !self.is_taken()) {
            ORIGINAL.store(callback as *mut (), Ordering::Release);
        }
    }

    /// Has [`Ulp::data_arrived`] called from now on, or no longer.
    pub(crate) fn watch_data<U: Ulp>(&self, is_watched: bool) {
        self.with_callbacks_locked(|| {
            let may_watch = !self.raw_ulp_state::<U>().is_null()
                && u32::from(self.state()) != bindings::TCP_LISTEN;
            if !is_watched {
                self.restore_data_ready();
            } else if may_watch && is(self.data_callback(), &ORIGINAL) {
                let hook: Callback = data_ready::<U>;
                HOOK.store(hook as *mut (), Ordering::Release);
                // SAFETY: It is a TCP socket, and `exchange_ulp_state` takes the callback away.
                unsafe { bindings::sdp_sock_set_on_data(self.raw(), Some(hook)) };
            }
        });
    }

    /// The caller holds the lock of the callbacks.
    pub(super) fn restore_data_ready(&self) {
        if is(self.data_callback(), &HOOK) {
            // SAFETY: It is the callback that the socket had before ours.
            unsafe { bindings::sdp_sock_set_on_data(self.raw(), original()) };
        }
    }
}

/// # Safety
///
/// TCP calls this with the socket locked. Anything else that does has taken the socket.
unsafe extern "C" fn data_ready<U: Ulp>(sock: *mut bindings::sock) {
    // SAFETY: Only TCP sockets are given this callback.
    let tcp = unsafe { Tcp::from_raw(sock) };
    let state = NonNull::new(tcp.raw_ulp_state::<U>().cast_mut()).filter(|_| !tcp.is_taken());
    // SAFETY: The socket's reference is taken away only under its lock.
    let state = state.map(|state| unsafe { ArcBorrow::from_raw(state.as_ptr()) });
    let is_news = state.is_none_or(U::data_arrived);
    if let Some(original) = original().filter(|_| is_news) {
        // SAFETY: It is the callback that the socket had.
        unsafe { original(sock) };
    }
}
