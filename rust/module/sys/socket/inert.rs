// SPDX-License-Identifier: GPL-2.0

//! The options of TCP's that tune what SDP does not have, as a native socket keeps them.
//!
//! Only TCP knows their ranges, defaults and rounding. So each call is made on a TCP socket that
//! lasts for that call alone, and the values are carried from one such socket to the next.

use super::super::bindings;
use super::super::net::Net;
use super::{KernelSocket, OptionIn, OptionOut, Socket, Tcp, TcpSocket};
use crate::sys::prelude::*;
use core::ptr::{self, NonNull};
use kernel::error::to_result;

/// `None` while all have their defaults.
///
/// # Invariants
///
/// The values are those of some TCP socket, or zero where a child's would be.
#[derive(Clone, Copy, Default)]
pub(crate) struct InertOptions(Option<bindings::sdp_inert>);

impl PartialEq for InertOptions {
    fn eq(&self, other: &Self) -> bool {
        self.0.map(|it| it.values) == other.0.map(|it| it.values)
    }
}

impl InertOptions {
    pub(crate) fn of(tcp: &Tcp) -> Self {
        let mut values = bindings::sdp_inert::default();
        // SAFETY: The socket is TCP's, and is only read.
        unsafe { bindings::sdp_sock_save_inert(tcp.raw(), &mut values) };
        Self(Some(values))
    }

    /// Those of a listener's child, which has neither `TCP_DEFER_ACCEPT` nor `TCP_FASTOPEN`.
    pub(crate) fn inherited(mut self) -> Self {
        self.0.iter_mut().flat_map(|it| it.values.iter_mut().take(2)).for_each(|value| *value = 0);
        self
    }

    /// Makes a call on an unconnected TCP socket that has these options. Returns those that it then has.
    fn call(
        mut self,
        (net, ipv6): (&Net, bool),
        call: impl FnOnce(TcpSocket<'_>) -> Result,
    ) -> Result<Self> {
        let family = if ipv6 { bindings::AF_INET6 } else { bindings::AF_INET } as c_int;
        let (kind, protocol) = (bindings::SOCK_STREAM as c_int, bindings::IPPROTO_TCP as c_int);
        let mut raw = ptr::null_mut();
        // SAFETY: The namespace outlives the socket, which is released before this returns.
        to_result(unsafe {
            bindings::sock_create_kern(net.raw(), family, kind, protocol, &mut raw)
        })?;
        // INVARIANT: It is a TCP socket, with that family's table.
        let holder = KernelSocket(NonNull::new(raw).ok_or(ENOMEM)?);
        // SAFETY: It has a `struct sock`, and the holder outlives the borrow.
        let socket = unsafe { Socket::from_raw(holder.0.as_ptr()) };
        // SAFETY: As above, and that is TCP's.
        let tcp = unsafe { Tcp::from_raw(socket.raw_sock()) };
        if let Some(values) = &mut self.0 {
            // SAFETY: The socket is ours alone and never connects, and by the invariant TCP has held these values.
            unsafe { bindings::sdp_sock_load_inert(tcp.raw(), values) };
        }
        call(TcpSocket::new(socket, tcp)?).map(|()| Self::of(tcp))
    }

    /// Sets an option as TCP would for a socket of this namespace and family, and returns the result.
    pub(crate) fn with(
        self,
        place: (&Net, bool),
        (level, name): (u32, u32),
        value: &OptionIn,
    ) -> Result<Self> {
        self.call(place, |tcp| tcp.set_option(level, name, value))
    }

    pub(crate) fn get(
        self,
        place: (&Net, bool),
        (level, name): (u32, u32),
        out: &OptionOut,
    ) -> Result {
        self.call(place, |tcp| tcp.get_option(level, name, out)).map(drop)
    }
}
