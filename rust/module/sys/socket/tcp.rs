// SPDX-License-Identifier: GPL-2.0

//! The `struct sock` of a TCP socket.

use super::super::bindings;
use super::super::net::{raw_v4, raw_v6, Net};
use super::inet::Inet;
use super::sock::Locked;
use super::{Flag, Sock};
use crate::sys::prelude::*;
use core::net::{IpAddr, SocketAddr};
use core::ops::Deref;
use core::ptr::NonNull;
use kernel::sync::aref::{ARef, AlwaysRefCounted};

borrowed_type! {
    /// # Invariants
    ///
    /// Those of [`Sock`], and it is TCP's.
    Tcp = sock
}

// SAFETY: As for `Sock`.
unsafe impl Send for Tcp {}
// SAFETY: As for `Sock`.
unsafe impl Sync for Tcp {}

// SAFETY: A counted reference keeps the socket alive.
unsafe impl AlwaysRefCounted for Tcp {
    fn inc_ref(&self) {
        Sock::inc_ref(self);
    }

    unsafe fn dec_ref(tcp: NonNull<Self>) {
        // SAFETY: The caller gives up a reference, and both types are transparent.
        unsafe { Sock::dec_ref(tcp.cast()) };
    }
}

impl Deref for Tcp {
    type Target = Inet;

    fn deref(&self) -> &Inet {
        // SAFETY: By the invariant.
        unsafe { Inet::from_raw(self.raw()) }
    }
}

/// What TCP has for a pair of addresses.
pub(crate) enum Lookup {
    Nothing,
    /// A handshake that is not complete.
    Request,
    Socket(ARef<Tcp>),
}

impl Tcp {
    accessors! {
        pub(crate) fn is_corked() -> bool = sdp_sock_is_corked;
        /// `TCP_INQ`.
        pub(crate) fn reports_unread() -> bool = sdp_sock_reports_inq;
        /// `TCP_FASTOPEN_CONNECT`.
        pub(crate) fn defers_connect() -> bool = sdp_sock_defers_connect;
        /// Whether TCP would not report it writable.
        pub(crate) fn is_short_of_room() -> bool = sdp_sock_is_short_of_room;
        /// Whether it has bytes for which it would wake a reader.
        pub(crate) fn is_readable() -> bool = sdp_sock_is_readable;
        pub(crate) fn is_v6_only() -> bool = sdp_sock_is_v6_only;
        pub(crate) fn has_nodelay() -> bool = sdp_sock_has_nodelay;
        /// `IP_FREEBIND` and `IP_BIND_ADDRESS_NO_PORT`.
        pub(crate) fn binds_freely() -> bool = sdp_sock_binds_freely;
        pub(crate) fn binds_without_port() -> bool = sdp_sock_binds_without_port;
        /// Whether a driver of the kernel's, or PSP, has attached itself to it.
        pub(crate) fn is_taken() -> bool = sdp_sock_is_taken;
        /// `rcv_nxt` if it is established and not taken, and else -1, in one call.
        pub(crate) fn rcv_nxt_if_free() -> i64 = sdp_sock_rcv_nxt_if_free;
        /// It changes whenever a route, a rule or an IPsec policy of its namespace does.
        pub(crate) fn route_generation() -> u32 = sdp_sock_route_generation;
        /// The interface that the peer's last packets came in on, or its VRF.
        pub(crate) fn arrival_interface() -> i32 = sdp_sock_arrival_interface;
        /// Sends a bare acknowledgement, unless a call has the socket locked.
        pub(crate) fn try_acknowledge() = sdp_sock_try_ack;
        /// How long ago the peer's last segment came.
        pub(crate) fn silent_millis() -> u32 = sdp_sock_silent_millis;
        pub(crate) fn keep_idle() -> i32 = sdp_sock_keep_idle;
        pub(crate) fn keep_interval() -> i32 = sdp_sock_keep_interval;
        pub(crate) fn keep_count() -> i32 = sdp_sock_keep_count;
        pub(crate) fn user_timeout() -> i32 = sdp_sock_user_timeout;
        pub(crate) fn notsent_lowat() -> i32 = sdp_sock_notsent_lowat;
        /// The sequence numbers of the next byte to arrive, and of the next to be read.
        pub(crate) fn rcv_nxt() -> u32 = sdp_sock_rcv_nxt;
        pub(crate) fn copied_seq() -> u32 = sdp_sock_copied_seq;
        /// The segments that have arrived, which wraps.
        pub(crate) fn segs_in() -> u32 = sdp_sock_segs_in;
        fn raw_socket() -> *mut bindings::socket = sdp_sock_socket;
        pub(super) fn urg_data() -> u16 = sdp_sock_urg_data;
        pub(super) fn urg_seq() -> u32 = sdp_sock_urg_seq;
        fn write_seq() -> u32 = sdp_sock_write_seq;
        fn snd_una() -> u32 = sdp_sock_snd_una;
        fn bytes_sent_once() -> u64 = sdp_sock_bytes_sent;
        /// With the SYN of a side that connected as one.
        pub(crate) fn bytes_acked() -> u64 = sdp_sock_bytes_acked;
        fn bytes_arrived() -> u64 = sdp_sock_bytes_received;
    }

    /// Finds the connection from `peer` to `local` that came in on an interface.
    pub(crate) fn find(net: &Net, peer: SocketAddr, local: SocketAddr, interface: i32) -> Lookup {
        let (net, sport, dport) = (net.raw(), peer.port(), local.port());
        let found = match (peer.ip(), local.ip()) {
            // SAFETY: The namespace is alive.
            (IpAddr::V4(from), IpAddr::V4(to)) => unsafe {
                bindings::sdp_lookup_v4(net, raw_v4(from), sport, raw_v4(to), dport, interface)
            },
            // SAFETY: The namespace is alive, and the addresses are readable for the call.
            (IpAddr::V6(from), IpAddr::V6(to)) => unsafe {
                bindings::sdp_lookup_v6(net, &raw_v6(from), sport, &raw_v6(to), dport, interface)
            },
            _ => return Lookup::Nothing,
        };
        let Some(found) = NonNull::new(found) else { return Lookup::Nothing };
        // SAFETY: It is a counted reference, and every kind of socket has a state.
        let lesser = match unsafe { bindings::sdp_sock_state(found.as_ptr()) }.into() {
            bindings::TCP_NEW_SYN_RECV => Lookup::Request,
            bindings::TCP_TIME_WAIT => Lookup::Nothing,
            // SAFETY: In any other state it is a full TCP socket.
            _ if !unsafe { bindings::sdp_sock_holds_net(found.as_ptr()) } => Lookup::Nothing,
            // SAFETY: As above, and it holds its namespace, which one of the kernel's own may not.
            _ => return Lookup::Socket(unsafe { ARef::from_raw(found.cast()) }),
        };
        // SAFETY: This gives up the reference, whatever its kind.
        unsafe { bindings::sdp_sock_put_any(found.as_ptr()) };
        lesser
    }

    /// Whether it has left its listener's accept queue, and is not closed.
    pub(crate) fn is_accepted(&self) -> bool {
        !self.raw_socket().is_null()
    }

    /// The bytes that the program has written, exactly if the socket is locked and connected. TCP
    /// counts a FIN as one, and a SYN too on the side that is `active`.
    pub(crate) fn bytes_written(&self, active: bool) -> u64 {
        // Disconnecting moves the sequence numbers on.
        if u32::from(self.state()) == bindings::TCP_CLOSE {
            return self.bytes_sent_once();
        }
        let unacknowledged = self.write_seq().wrapping_sub(self.snd_una());
        let counted = self.bytes_acked().wrapping_add(unacknowledged.into());
        counted.saturating_sub(active.into()).saturating_sub(self.is_write_shut().into())
    }

    /// A number that changes as calls send or receive bytes.
    pub(crate) fn progress(&self) -> u32 {
        self.write_seq().wrapping_add(self.copied_seq())
    }

    /// The bytes of the stream that have arrived.
    pub(crate) fn bytes_received(&self) -> u64 {
        self.bytes_arrived().saturating_sub(self.has_ended().into())
    }

    /// The initial sequence numbers of a socket that connected: its own, and its peer's.
    pub(crate) fn initial_sequences(&self, _: &Locked<'_>) -> (u32, u32) {
        let ours = self.snd_una().wrapping_sub(self.bytes_acked() as u32);
        (ours, self.rcv_nxt().wrapping_sub(self.bytes_arrived() as u32).wrapping_sub(1))
    }

    /// How many unread bytes come before the urgent one, if there is one.
    pub(crate) fn distance_to_mark(&self) -> Option<usize> {
        let distance = self.urg_seq().wrapping_sub(self.copied_seq()) as i32;
        distance.try_into().ok().filter(|_| self.urg_data() != 0)
    }

    /// Whether the next unread byte is urgent, and so will be skipped.
    pub(crate) fn skips_next(&self) -> bool {
        self.distance_to_mark() == Some(0)
            && self.copied_seq() != self.rcv_nxt()
            && !self.flag(Flag::UrgentInline)
    }

    /// The bytes that have arrived and are not read, with FIN as one.
    pub(crate) fn unread(&self) -> usize {
        (self.rcv_nxt().wrapping_sub(self.copied_seq()) as i32).max(0) as usize
    }

    /// Whether the peer's FIN has arrived.
    pub(crate) fn has_ended(&self) -> bool {
        self.raw_flag(bindings::SOCK_DONE)
    }

    /// The answer to an ioctl about the queues.
    pub(crate) fn queue_ioctl(&self, command: u32) -> Result<i32> {
        let mut answer = 0;
        // SAFETY: The socket is TCP's, whose ioctls each write one `int`.
        kernel::error::to_result(unsafe {
            bindings::sdp_sock_queue_ioctl(self.raw(), command as c_int, &mut answer)
        })?;
        Ok(answer)
    }

    /// Turns an option of level TCP off, unless the socket is yet to be accepted.
    pub(crate) fn clear_option(&self, name: i32) {
        if !self.is_unaccepted() {
            // SAFETY: The socket is TCP's, and may be locked. The helper passes the value's length.
            unsafe { bindings::sdp_sock_clear_tcp_option(self.raw(), name) };
        }
    }

    /// Sets `TCP_CORK`, unless the socket is yet to be accepted.
    pub(crate) fn set_cork(&self, on: bool) {
        if !self.is_unaccepted() {
            // SAFETY: The socket is TCP's, and may be locked.
            unsafe { bindings::tcp_sock_set_cork(self.raw(), on) };
        }
    }

    /// It takes the socket's lock.
    pub(crate) fn info(&self) -> bindings::tcp_info {
        let mut info = bindings::tcp_info::default();
        // SAFETY: The socket is TCP's, and the result is writable.
        unsafe { bindings::tcp_get_info(self.raw(), &mut info) };
        info
    }

    /// Sends what a cork or `MSG_MORE` holds back.
    pub(crate) fn flush(&self) {
        let corked = self.is_corked();
        self.set_cork(false);
        self.set_cork(corked);
    }

    /// Sends FIN.
    pub(crate) fn shut_write(&self) {
        let Ok(_locked) = self.lock() else { return };
        // SAFETY: The socket is TCP's, and locked.
        unsafe { bindings::sdp_sock_shut_write(self.raw()) };
    }

    /// Resets the connection and makes `error` pending, unless it is closed or not accepted.
    /// Returns whether it did.
    pub(crate) fn abort(&self, error: Error) -> bool {
        let errno = error.to_errno().saturating_neg();
        // SAFETY: The socket is TCP's, and may be locked.
        self.is_accepted() && unsafe { bindings::tcp_abort(self.raw(), errno) } == 0
    }
}
