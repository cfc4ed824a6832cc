// SPDX-License-Identifier: GPL-2.0

//! `struct sock`: what the kernel's generic code keeps for any socket.

use super::super::bindings;
use super::super::memcg::Cgroup;
use super::super::net::{from_raw_v6, raw_v4, raw_v6, Net};
use super::super::task::{self, Until, WaitQueue};
use super::inet::Inet;
use crate::sys::prelude::*;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use core::ptr::NonNull;
use kernel::error::to_result;
use kernel::sync::aref::AlwaysRefCounted;

borrowed_type! {
    /// A socket's protocol half, which may outlive its file.
    ///
    /// # Invariants
    ///
    /// It is a full socket whose reference count is not zero. While a reference is held, so is one
    /// to its namespace, by the socket or by the kernel code that made it.
    Sock = sock
}

// SAFETY: A socket belongs to no thread.
unsafe impl Send for Sock {}
// SAFETY: Its fields are read and written once, or under its lock.
unsafe impl Sync for Sock {}

// SAFETY: A counted reference keeps the socket alive.
unsafe impl AlwaysRefCounted for Sock {
    fn inc_ref(&self) {
        // SAFETY: The count is not zero.
        unsafe { bindings::sdp_sock_hold(self.raw()) };
    }

    unsafe fn dec_ref(sock: NonNull<Self>) {
        // SAFETY: The caller gives up a reference.
        unsafe { bindings::sdp_sock_put(sock.as_ptr().cast()) };
    }
}

/// The options of level `SOL_SOCKET` that are one bit of the socket's flags.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum Flag {
    Keepalive = bindings::SOCK_KEEPOPEN,
    Linger = bindings::SOCK_LINGER,
    UrgentInline = bindings::SOCK_URGINLINE,
    ZeroCopy = bindings::SOCK_ZEROCOPY,
    DontRoute = bindings::SOCK_LOCALROUTE,
}

/// The flags that an accepted socket inherits. The others say what state it is in.
const FLAGS: [u32; 16] = [
    bindings::SOCK_KEEPOPEN,
    bindings::SOCK_LINGER,
    bindings::SOCK_URGINLINE,
    bindings::SOCK_ZEROCOPY,
    bindings::SOCK_BROADCAST,
    bindings::SOCK_LOCALROUTE,
    bindings::SOCK_DBG,
    bindings::SOCK_RCVTSTAMP,
    bindings::SOCK_TSTAMP_NEW,
    bindings::SOCK_RXQ_OVFL,
    bindings::SOCK_WIFI_STATUS,
    bindings::SOCK_NOFCS,
    bindings::SOCK_FILTER_LOCKED,
    bindings::SOCK_SELECT_ERR_QUEUE,
    bindings::SOCK_RCVMARK,
    bindings::SOCK_RCVPRIORITY,
];

/// The options of level `SOL_SOCKET` that an accepted socket inherits.
#[derive(Clone, Copy)]
pub(crate) struct SockOptions {
    flags: [bool; FLAGS.len()],
    buffers: (i32, i32),
    timeouts: (isize, isize),
    reuse: (bool, bool),
    user_locks: u8,
    low_water: i32,
    peek_offset: i32,
    linger_time: usize,
    bound_device: i32,
    mark: u32,
    skips_checksums: bool,
    busy_poll: (u32, bool),
}

/// The options that have a say in a socket's route.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct RouteOptions {
    mark: u32,
    bound_device: i32,
    dont_route: bool,
    /// `IP_TOS` and `IPV6_TCLASS`, unless the socket is native.
    classes: Option<(i32, i32)>,
}

/// Where packets for a destination would come from.
pub(crate) struct Source {
    pub(crate) address: IpAddr,
    /// Whether the destination is this namespace.
    pub(crate) is_local: bool,
}

/// A socket's lock, held.
pub(crate) struct Locked<'a>(&'a Sock, kernel::types::NotThreadSafe);

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        // SAFETY: This thread locked it.
        unsafe { bindings::sdp_sock_unlock(self.0.raw()) };
    }
}

impl Sock {
    accessors! {
        /// Has pollers look again. It names no event, which io_uring would take as read, and sends no signal.
        pub(crate) fn wake_pollers() = sdp_sock_wake_pollers;
        fn own_write_space() = sdp_sock_write_space;
        fn wake_writers() = sdp_sock_wake_writers;
        /// Wakes those who wait for any change, or for an error.
        pub(crate) fn state_change() = sdp_sock_state_change;
        pub(crate) fn error_report() = sdp_sock_error_report;
        /// Sends `SIGIO` for a connection that has been made.
        pub(crate) fn send_connected() = sdp_sock_send_connected;
        /// Sends `SIGIO` for a stream that has ended both ways.
        pub(crate) fn send_hang_up() = sdp_sock_send_hang_up;
        pub(crate) fn send_sigurg() = sdp_sock_send_sigurg;
        /// Whether the error queue holds anything.
        pub(crate) fn has_queued_error() -> bool = sdp_sock_has_queued_error;
        /// The owner, as the kernel numbers it and as the calling task's namespace does.
        pub(crate) fn uid() -> u32 = sdp_sock_uid;
        pub(crate) fn shown_uid() -> u32 = sdp_sock_shown_uid;
        /// Whether it has a filter, an IPsec policy, TCP authentication or a least hop limit.
        pub(crate) fn is_protected() -> bool = sdp_sock_is_protected;
        /// Whether it has another option that acts on its packets or reports on them.
        pub(crate) fn uses_packets() -> bool = sdp_sock_uses_packets;
        /// `SO_TIMESTAMP`, which does not count as one.
        pub(crate) fn reports_arrivals() -> bool = sdp_sock_reports_arrivals;
        pub(super) fn is_unaccepted() -> bool = sdp_sock_is_unaccepted;
        fn is_locked() -> bool = sdp_sock_is_locked;
        fn lock_queue() -> *mut bindings::wait_queue_head = sdp_sock_lock_queue;
        /// The user who made the outermost user namespace that it or the calling task is from, or 0.
        pub(crate) fn namespace_maker() -> u32 = sdp_sock_namespace_maker;
        pub(crate) fn inode() -> u64 = sdp_sock_inode;
        pub(crate) fn family() -> u16 = sdp_sock_family;
        /// The state, by TCP's numbers.
        pub(crate) fn state() -> u8 = sdp_sock_state;
        pub(crate) fn low_water() -> i32 = sdp_sock_low_water;
        pub(crate) fn peek_offset() -> i32 = sdp_sock_peek_offset;
        pub(crate) fn set_peek_offset(offset: i32) = sdp_sock_set_peek_offset;
        /// `SO_SNDTIMEO` and `SO_RCVTIMEO`, in jiffies.
        pub(crate) fn send_timeout() -> isize = sdp_sock_send_timeout;
        pub(crate) fn receive_timeout() -> isize = sdp_sock_receive_timeout;
        pub(crate) fn bound_device() -> i32 = sdp_sock_bound_device;
        pub(crate) fn set_bound_device(index: i32) = sdp_sock_set_bound_device;
        pub(crate) fn reuse_address() -> bool = sdp_sock_reuse_address;
        pub(crate) fn reuse_port() -> bool = sdp_sock_reuse_port;
        pub(super) fn set_send_buffer(size: i32) = sdp_sock_set_send_buffer;
        pub(super) fn set_receive_buffer(size: i32) = sdp_sock_set_receive_buffer;
        pub(crate) fn send_buffer() -> i32 = sdp_sock_send_buffer;
        pub(super) fn receive_buffer() -> i32 = sdp_sock_receive_buffer;
        pub(crate) fn set_low_water(count: i32) = sdp_sock_set_low_water;
        fn set_send_timeout(jiffies: isize) = sdp_sock_set_send_timeout;
        fn set_receive_timeout(jiffies: isize) = sdp_sock_set_receive_timeout;
        fn linger_time() -> usize = sdp_sock_linger_time;
        fn set_linger_time(jiffies: usize) = sdp_sock_set_linger_time;
        fn mark() -> u32 = sdp_sock_mark;
        fn skips_checksums() -> bool = sdp_sock_skips_checksums;
        /// Names the NAPI instance on which epoll is to spin for it.
        pub(crate) fn set_napi_id(id: u32) = sdp_sock_set_napi_id;
        fn busy_poll() -> u32 = sdp_sock_busy_poll;
        fn set_busy_poll(micros: u32) = sdp_sock_set_busy_poll;
        fn prefers_busy_poll() -> bool = sdp_sock_prefers_busy_poll;
        fn set_prefers_busy_poll(on: bool) = sdp_sock_set_prefers_busy_poll;
        fn set_mark(mark: u32) = sdp_sock_set_mark;
        fn user_locks() -> u8 = sdp_sock_user_locks;
        fn raw_error() -> i32 = sdp_sock_error;
        fn set_raw_error(errno: i32) = sdp_sock_set_error;
        fn replace_raw_error(from: i32, to: i32) = sdp_sock_replace_error;
        fn take_raw_error() -> i32 = sdp_sock_take_error;
        fn raw_net() -> *mut bindings::net = sdp_sock_net;
        fn raw_memcg() -> *mut bindings::mem_cgroup = sdp_sock_memcg;
        pub(super) fn raw_flag(flag: u32) -> bool = sdp_sock_flag;
        fn set_raw_state(state: u8) = sdp_sock_set_state;
    }

    pub(crate) fn net(&self) -> &Net {
        // SAFETY: By the invariant.
        unsafe { Net::from_raw(self.raw_net()) }
    }

    /// The cgroup that its own memory is charged to. If that is not accounted, or the socket was
    /// made in the root, it is the calling task's.
    pub(crate) fn memcg(&self) -> Cgroup {
        // SAFETY: It is null, or the socket holds it.
        unsafe { Cgroup::or_current(self.raw_memcg()) }
    }

    /// Keeps `SO_PEEK_OFF` pointing at the same byte, or moves it past what was peeked at.
    #[inline(always)]
    pub(crate) fn move_peek_offset(&self, count: usize, peeked: bool) {
        if let offset @ 0.. = self.peek_offset() {
            let step = if peeked { count as i32 } else { (count as i32).saturating_neg() };
            self.set_peek_offset(offset.saturating_add(step).max(0));
        }
    }

    /// Fails for a TCP socket that is still in its listener's accept queue, since a listener that
    /// closes destroys its children without waiting for their locks.
    pub(crate) fn lock(&self) -> Result<Locked<'_>> {
        // SAFETY: A socket that has left that queue never returns to it.
        (!self.is_unaccepted()).then(|| unsafe { self.lock_accepted() }).ok_or(ENOTCONN)
    }

    /// # Safety
    ///
    /// It is in no accept queue.
    pub(super) unsafe fn lock_accepted(&self) -> Locked<'_> {
        // SAFETY: The socket is valid, and the guard unlocks it on this thread.
        unsafe { bindings::sdp_sock_lock(self.raw()) };
        Locked(self, kernel::types::NotThreadSafe)
    }

    /// Whether a call holds the lock, and does not let go of it within so many jiffies. A page
    /// fault can keep it for as long as the program likes.
    pub(crate) fn is_stuck(&self, jiffies: isize) -> bool {
        // SAFETY: It is part of the socket.
        let queue = || unsafe { WaitQueue::from_raw(self.lock_queue()) };
        self.is_locked()
            && task::sleep([Some(queue()), None], Until::Woken, jiffies, || !self.is_locked()) == 0
            && self.is_locked()
    }

    pub(crate) fn route_options(&self) -> RouteOptions {
        // SAFETY: Any socket that is not ours is TCP's or UDP's.
        let inet = (!self.is_native()).then(|| unsafe { Inet::from_raw(self.raw()) });
        RouteOptions {
            mark: self.mark(),
            bound_device: self.bound_device(),
            dont_route: self.flag(Flag::DontRoute),
            classes: inet.map(|inet| (inet.type_of_service(), inet.raw_traffic_class())),
        }
    }

    /// Wakes those who wait for room. TCP's own callback would ask TCP whether there is any.
    pub(crate) fn write_space(&self) {
        if self.is_native() {
            self.own_write_space();
        } else {
            self.wake_writers();
        }
    }

    /// Whether it is of one of our families, and not TCP's.
    pub(crate) fn is_native(&self) -> bool {
        matches!(self.family().into(), bindings::AF_INET_SDP | bindings::AF_INET6_SDP)
    }

    /// Sets the state of a native socket. TCP's states are its own business.
    pub(crate) fn set_state(&self, state: u8) {
        if self.is_native() {
            self.set_raw_state(state);
        }
    }

    pub(crate) fn flag(&self, flag: Flag) -> bool {
        self.raw_flag(flag as u32)
    }

    pub(crate) fn has_error(&self) -> bool {
        self.raw_error() != 0
    }

    /// The pending error.
    pub(crate) fn error(&self) -> Option<Error> {
        to_result(self.raw_error().saturating_neg()).err()
    }

    /// Returns the pending error, and clears it.
    pub(crate) fn take_error(&self) -> Result {
        to_result(self.take_raw_error())
    }

    pub(crate) fn set_error(&self, error: Option<Error>) {
        self.set_raw_error(error.map_or(0, |error| error.to_errno().saturating_neg()));
    }

    /// Makes an error pending again, after it was taken for a call that does not report it.
    pub(crate) fn restore_error(&self, error: Error) {
        self.set_error(Some(error));
        self.error_report();
    }

    /// Changes the pending error if it is `from`, without a moment in which there is none.
    pub(crate) fn replace_error(&self, from: Error, to: Error) {
        self.replace_raw_error(from.to_errno().saturating_neg(), to.to_errno().saturating_neg());
    }

    /// What a send fails with when the stream is shut: the pending error, or else `EPIPE`, and
    /// with that SIGPIPE unless `flags` forbid it.
    pub(crate) fn broken_pipe(&self, flags: u32) -> Error {
        // SAFETY: The socket is valid. It returns a negative errno, as it was given one.
        Error::from_errno(unsafe {
            bindings::sk_stream_error(self.raw(), flags as c_int, EPIPE.to_errno())
        })
    }

    /// `SO_LINGER`, in jiffies, if it is on.
    pub(crate) fn linger(&self) -> Option<isize> {
        self.flag(Flag::Linger).then(|| self.linger_time().try_into().unwrap_or(isize::MAX))
    }

    /// `SO_SNDBUF` and `SO_RCVBUF`, each only if the program has set it.
    pub(crate) fn chosen_buffers(&self) -> (Option<usize>, Option<usize>) {
        let chosen = |lock: u32, size: i32| {
            (u32::from(self.user_locks()) & lock != 0).then_some(size as usize)
        };
        (
            chosen(bindings::SOCK_SNDBUF_LOCK, self.send_buffer()),
            chosen(bindings::SOCK_RCVBUF_LOCK, self.receive_buffer()),
        )
    }

    pub(crate) fn options(&self) -> SockOptions {
        SockOptions {
            flags: FLAGS.map(|flag| self.raw_flag(flag)),
            buffers: (self.send_buffer(), self.receive_buffer()),
            timeouts: (self.send_timeout(), self.receive_timeout()),
            reuse: (self.reuse_address(), self.reuse_port()),
            user_locks: self.user_locks()
                & (bindings::SOCK_SNDBUF_LOCK | bindings::SOCK_RCVBUF_LOCK) as u8,
            low_water: self.low_water(),
            peek_offset: self.peek_offset(),
            linger_time: self.linger_time(),
            bound_device: self.bound_device(),
            mark: self.mark(),
            skips_checksums: self.skips_checksums(),
            busy_poll: (self.busy_poll(), self.prefers_busy_poll()),
        }
    }

    /// Checks that an address can be reached from the given source, or else chooses the best one.
    pub(crate) fn source(&self, to: IpAddr, from: Option<IpAddr>, device: i32) -> Result<Source> {
        let (kind, address) = match (to, from) {
            (IpAddr::V4(to), None | Some(IpAddr::V4(_))) => {
                let mut from = if let Some(IpAddr::V4(from)) = from { raw_v4(from) } else { 0 };
                // SAFETY: The socket is valid, and `from` is writable.
                let kind =
                    unsafe { bindings::sdp_route_v4(self.raw(), raw_v4(to), &mut from, device) };
                (kind, Ipv4Addr::from(from.to_ne_bytes()).into())
            }
            (IpAddr::V6(to), None | Some(IpAddr::V6(_))) if !to.is_multicast() => {
                let mut from = raw_v6(if let Some(IpAddr::V6(from)) = from {
                    from
                } else {
                    Ipv6Addr::UNSPECIFIED
                });
                // SAFETY: The socket and both addresses are valid for the call.
                let kind =
                    unsafe { bindings::sdp_route_v6(self.raw(), &raw_v6(to), &mut from, device) };
                (kind, from_raw_v6(&from).into())
            }
            _ => return Err(ENETUNREACH),
        };
        to_result(kind)?;
        match kind as u32 {
            bindings::RTN_UNICAST => Ok(Source { address, is_local: false }),
            bindings::RTN_LOCAL => Ok(Source { address, is_local: true }),
            _ => Err(ENETUNREACH),
        }
    }
}

impl Locked<'_> {
    pub(crate) fn set_flag(&self, flag: Flag, value: bool) {
        // SAFETY: The lock guards the word that holds the flags.
        unsafe { bindings::sdp_sock_set_flag(self.0.raw(), flag as u32, value) };
    }

    pub(crate) fn set_reuse_port(&self, value: bool) {
        // SAFETY: The lock guards the byte that holds this bit.
        unsafe { bindings::sdp_sock_set_reuse_port(self.0.raw(), value) };
    }

    /// Goes back to options that [`Sock::route_options`] has read.
    pub(crate) fn set_route_options(&self, route_options: RouteOptions) {
        self.0.set_mark(route_options.mark);
        self.0.set_bound_device(route_options.bound_device);
        self.set_flag(Flag::DontRoute, route_options.dont_route);
        if let Some((v4, v6)) = route_options.classes.filter(|_| !self.0.is_native()) {
            // SAFETY: Any socket that is not ours is TCP's or UDP's, and it is locked.
            unsafe { bindings::sdp_sock_set_classes(self.0.raw(), v4, v6) };
        }
        // SAFETY: The socket is valid.
        unsafe { bindings::sdp_sock_forget_route(self.0.raw()) };
    }

    /// Takes a listener's security label.
    pub(crate) fn inherit_label(&self, listener: &Sock) {
        // SAFETY: Both sockets are valid.
        unsafe { bindings::sdp_sock_copy_label(listener.raw(), self.0.raw()) };
    }

    /// Takes a listener's options. Buffer sizes that its program did not choose are left alone.
    pub(crate) fn inherit(&self, options: &SockOptions) {
        let sock = self.0;
        for (flag, value) in FLAGS.into_iter().zip(options.flags) {
            // SAFETY: The lock guards the flags, and these are options that any socket may have.
            unsafe { bindings::sdp_sock_set_flag(sock.raw(), flag, value) };
        }
        sock.set_busy_poll(options.busy_poll.0);
        sock.set_prefers_busy_poll(options.busy_poll.1);
        // SAFETY: The lock guards the byte that holds this bit.
        unsafe { bindings::sdp_sock_set_skips_checksums(sock.raw(), options.skips_checksums) };
        if u32::from(options.user_locks) & bindings::SOCK_SNDBUF_LOCK != 0 {
            sock.set_send_buffer(options.buffers.0);
        }
        if u32::from(options.user_locks) & bindings::SOCK_RCVBUF_LOCK != 0 {
            sock.set_receive_buffer(options.buffers.1);
        }
        sock.set_send_timeout(options.timeouts.0);
        sock.set_receive_timeout(options.timeouts.1);
        sock.set_low_water(options.low_water);
        sock.set_peek_offset(options.peek_offset);
        sock.set_linger_time(options.linger_time);
        sock.set_bound_device(options.bound_device);
        sock.set_mark(options.mark);
        self.set_reuse_port(options.reuse.1);
        // SAFETY: The lock guards the byte that holds this bit.
        unsafe { bindings::sdp_sock_set_reuse_address(sock.raw(), options.reuse.0) };
        // SAFETY: As above.
        unsafe { bindings::sdp_sock_set_user_locks(sock.raw(), options.user_locks) };
    }
}
