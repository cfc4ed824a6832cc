// SPDX-License-Identifier: GPL-2.0

//! A UDP socket whose table we have overlaid, and UDP's own calls on it.

use super::super::address::{self, stored, RawAddress, Storage};
use super::super::bindings;
use super::super::net::{raw_v4, raw_v6};
use super::inet::Inet;
use super::{Incoming, OptionIn, OptionOut, PollTable, Sock, Socket};
use crate::sys::prelude::*;
use core::net::{IpAddr, SocketAddr};
use core::ptr;
use kernel::error::to_result;
use kernel::sync::aref::ARef;
use kernel::sync::{new_mutex, Mutex};

/// Where UDP is to send, as the arguments of `sendmsg` say it.
#[derive(Clone, Copy)]
pub(crate) struct SendMetadata<'a> {
    pub(crate) name: Option<&'a [u8]>,
    pub(crate) control: &'a [u8],
    pub(crate) flags: u32,
}

/// What our own sends must know of the program's use of the socket.
pub(super) struct Use {
    pub(super) is_open: bool,
    /// The calls that may hold UDP's lock across a page fault.
    calls: usize,
}

/// The `struct sock` of a UDP socket.
///
/// # Invariants
///
/// `sock` is UDP's, and a program's. It has its `struct socket` for as long as `usage` says
/// that it is open.
#[pin_data]
pub(crate) struct Udp {
    sock: ARef<Sock>,
    #[pin]
    pub(super) usage: Mutex<Use>,
}

impl core::ops::Deref for Udp {
    type Target = Inet;

    fn deref(&self) -> &Inet {
        // SAFETY: By the invariant.
        unsafe { Inet::from_raw(self.sock.raw()) }
    }
}

impl Udp {
    /// # Safety
    ///
    /// The socket is an open one of UDP's, and `is_open` is cleared before it is released.
    pub(super) unsafe fn new(sock: &Sock) -> impl PinInit<Self> {
        let sock = ARef::from(sock);
        pin_init!(Self { sock, usage <- new_mutex!(Use { is_open: true, calls: 0 }) })
    }

    accessors! {
        /// Counts a datagram as UDP counts one that finds no room, and says how many there were.
        pub(crate) fn count_drop() = sdp_sock_count_drop;
        pub(crate) fn drops() -> u32 = sdp_sock_drops;
        /// The memory that UDP's own sends still hold.
        pub(crate) fn unsent() -> i32 = sdp_sock_unsent;
        /// Whether the program wants to be told when datagrams leave, and when they arrive.
        pub(crate) fn stamps_sends() -> bool = sdp_sock_stamps_sends;
        pub(super) fn stamps_arrivals() -> bool = sdp_sock_stamps_arrivals;
        pub(super) fn wants_socket_control() -> bool = sdp_sock_wants_socket_control;
        pub(super) fn wants_v4_control() -> bool = sdp_sock_wants_v4_control;
        pub(super) fn wants_v6_control() -> bool = sdp_sock_wants_v6_control;
        pub(super) fn wants_v6_address() -> bool = sdp_sock_wants_v6_address;
        fn ttl() -> i32 = sdp_sock_ttl;
        fn raw_hop_limit() -> i32 = sdp_sock_hop_limit;
    }

    /// `SO_SNDBUF` and `SO_RCVBUF`.
    pub(crate) fn buffers(&self) -> (usize, usize) {
        (self.send_buffer().max(0) as usize, self.receive_buffer().max(0) as usize)
    }

    /// If the program has chosen one.
    pub(crate) fn hop_limit(&self, ipv6: bool) -> Option<u8> {
        (if ipv6 { self.raw_hop_limit() } else { self.ttl() }).try_into().ok()
    }

    pub(crate) fn peer(&self) -> Option<SocketAddr> {
        (u32::from(self.state()) == bindings::TCP_ESTABLISHED).then(|| Inet::peer(self))
    }

    /// Whether an address stands for more than one host.
    pub(crate) fn is_group(&self, address: IpAddr) -> bool {
        match address {
            IpAddr::V4(ip) if !ip.is_multicast() && !ip.is_unspecified() => {
                self.net().type_of_v4(raw_v4(ip)) == bindings::RTN_BROADCAST
            }
            _ => address.is_multicast(),
        }
    }

    /// Whether UDP would give this socket a datagram between these addresses, from an interface.
    pub(crate) fn takes(&self, from: SocketAddr, to: SocketAddr, interface: i32) -> bool {
        let (sk, sport, dport) = (self.raw(), from.port(), to.port());
        match (from.ip(), to.ip()) {
            // SAFETY: The socket is valid, and holds its namespace.
            (IpAddr::V4(from), IpAddr::V4(to)) => unsafe {
                bindings::sdp_udp_takes_v4(sk, raw_v4(from), sport, raw_v4(to), dport, interface)
            },
            // SAFETY: As above, and the addresses are readable for the call.
            (IpAddr::V6(from), IpAddr::V6(to)) => unsafe {
                bindings::sdp_udp_takes_v6(sk, &raw_v6(from), sport, &raw_v6(to), dport, interface)
            },
            _ => false,
        }
    }

    /// Runs a call of the program's that may hold UDP's lock across a page fault.
    fn faulting<T>(&self, call: impl FnOnce() -> T) -> T {
        let count = |step: isize| {
            let mut usage = self.usage.lock();
            usage.calls = usage.calls.wrapping_add_signed(step);
        };
        count(1);
        let result = call();
        count(-1);
        result
    }

    /// # Safety
    ///
    /// The socket stays open for the call, and `socket` is null or its other half.
    unsafe fn send_through(
        &self,
        socket: *mut bindings::socket,
        metadata: SendMetadata<'_>,
        bytes: &[u8],
    ) -> Result {
        let SendMetadata { name, control, flags } = metadata;
        let mut storage = name.map(stored).transpose()?;
        let name_len = name.map_or(0, <[u8]>::len) as c_int;
        let name = storage.as_mut().map_or(ptr::null_mut(), |name| name.as_mut_ptr().cast());
        // These would have UDP keep references to the bytes, or hold them back.
        let flags =
            flags & !(bindings::MSG_ZEROCOPY | bindings::MSG_SPLICE_PAGES | bindings::MSG_MORE);
        if !control.is_empty() && !control.as_ptr().cast::<usize>().is_aligned() {
            return Err(EINVAL);
        }
        // SAFETY: The caller vouches for the socket. The name is writable, and the rest readable,
        // for the lengths given. UDP checks the control messages, and copies the bytes.
        to_result(unsafe {
            bindings::sdp_udp_send(
                self.raw(),
                socket,
                name,
                name_len,
                control.as_ptr().cast(),
                control.len(),
                flags,
                bytes.as_ptr().cast(),
                bytes.len(),
            )
        })
    }

    /// Sends a datagram of our own from an address, without waiting and without binding a port.
    /// A cgroup's hook would take UDP's lock, so it fails while the program may be holding that.
    pub(crate) fn send_from(&self, from: IpAddr, to: SocketAddr, bytes: &[u8]) -> Result {
        const HEADER: usize = size_of::<bindings::cmsghdr>();
        // `in_pktinfo` has the address after an interface, and `in6_pktinfo` before one.
        let (level, kind, len) = match from {
            IpAddr::V4(_) => (bindings::SOL_IP, bindings::IP_PKTINFO, HEADER + 12),
            IpAddr::V6(_) => (bindings::SOL_IPV6, bindings::IPV6_PKTINFO, HEADER + 20),
        };
        let mut control = [0u64; 5];
        let mut put = |offset: usize, field: &[u8]| {
            control
                .as_mut_bytes()
                .iter_mut()
                .skip(offset)
                .zip(field)
                .for_each(|(to, from)| *to = *from)
        };
        put(0, &len.to_ne_bytes());
        put(size_of::<usize>(), [level, kind].as_bytes());
        match from {
            IpAddr::V4(ip) => put(HEADER + 4, &ip.octets()),
            IpAddr::V6(ip) => put(HEADER, &ip.octets()),
        }
        let (name, control) = (RawAddress::new(to), control.as_bytes().get(..len).ok_or(EINVAL)?);
        let flags = bindings::MSG_DONTWAIT | bindings::MSG_NOSIGNAL;
        let usage = self.usage.lock();
        if !usage.is_open || usage.calls > 0 {
            return Err(EAGAIN);
        }
        let metadata = SendMetadata { name: Some(name.bytes()), control, flags };
        // SAFETY: By the invariant, it stays open while that lock is held.
        unsafe { self.send_through(ptr::null_mut(), metadata, bytes) }
    }

    /// Fails if the two are not halves of one socket.
    pub(crate) fn on<'a>(&'a self, socket: &'a Socket) -> Result<UdpSocket<'a>> {
        (socket.raw_sock() == self.raw()).then_some(UdpSocket { socket, udp: self }).ok_or(EINVAL)
    }
}

/// An open UDP socket.
///
/// # Invariants
///
/// `udp` is `socket`'s `struct sock`, so the calls of UDP's table for its family may be made on it.
#[derive(Clone, Copy)]
pub(crate) struct UdpSocket<'a> {
    socket: &'a Socket,
    udp: &'a Udp,
}

impl<'a> UdpSocket<'a> {
    pub(crate) fn socket(&self) -> &'a Socket {
        self.socket
    }

    fn raw(&self) -> *mut bindings::socket {
        self.socket.raw()
    }

    pub(crate) fn bind(&self, address: &[u8]) -> Result {
        let bind = if self.udp.is_ipv6() { bindings::inet6_bind } else { bindings::inet_bind };
        // SAFETY: By the invariant; the address is valid for its length.
        address::on_copy(address, |address, len| unsafe { bind(self.raw(), address, len) })
    }

    pub(crate) fn connect(&self, address: &[u8]) -> Result {
        // SAFETY: By the invariant; the address is valid for its length.
        address::on_copy(address, |address, len| unsafe {
            bindings::inet_dgram_connect(self.raw(), address, len, 0)
        })
    }

    pub(crate) fn shutdown(&self, how: i32) -> Result {
        // SAFETY: By the invariant.
        to_result(unsafe { bindings::inet_shutdown(self.raw(), how) })
    }

    pub(crate) fn name(&self, peer: i32) -> Result<SocketAddr> {
        let name =
            if self.udp.is_ipv6() { bindings::inet6_getname } else { bindings::inet_getname };
        let mut storage = Storage::default();
        // SAFETY: By the invariant; there is room for any address.
        to_result(unsafe { name(self.raw(), storage.as_mut_ptr().cast(), peer) })?;
        address::parse(storage.as_bytes())
    }

    /// UDP's events, with the poller added to the socket's queue.
    pub(crate) fn poll(&self, poll: &PollTable) -> u32 {
        // SAFETY: By the invariant; a `PollTable` exists only during the call that it was passed to.
        unsafe { bindings::datagram_poll(poll.file, self.raw(), poll.table) }
    }

    pub(crate) fn set_option(&self, level: u32, name: u32, value: &OptionIn) -> Result {
        // These would replace our table and our callback, and have UDP gather sends of ours.
        let taken = [
            (bindings::SOL_IPV6, bindings::IPV6_ADDRFORM),
            (bindings::SOL_UDP, bindings::UDP_ENCAP),
            (bindings::SOL_UDP, bindings::UDP_CORK),
        ];
        if taken.contains(&(level, name)) {
            return Err(ENOPROTOOPT);
        }
        let (level, name) = (level as c_int, name as c_int);
        // SAFETY: By the invariant; the value is as the caller of `setsockopt` gave it.
        to_result(self.udp.faulting(|| unsafe {
            bindings::sock_common_setsockopt(self.raw(), level, name, value.pointer, value.len)
        }))
    }

    pub(crate) fn get_option(&self, level: u32, name: u32, out: &OptionOut) -> Result {
        let (value, len) = (out.value.as_mut_ptr().cast(), out.len.as_mut_ptr().cast());
        // SAFETY: By the invariant; both are only ever taken as user pointers.
        to_result(self.udp.faulting(|| unsafe {
            bindings::sock_common_getsockopt(self.raw(), level as c_int, name as c_int, value, len)
        }))
    }

    /// Sends a datagram as UDP does: it may bind a port, and may block.
    pub(crate) fn send(&self, metadata: SendMetadata<'_>, bytes: &[u8]) -> Result {
        // SAFETY: By the invariant; the socket is not released while it is borrowed.
        unsafe { self.udp.send_through(self.raw(), metadata, bytes) }
    }

    /// Takes the next entry of the error queue.
    pub(crate) fn take_queued_error(&self, message: &mut Incoming, flags: u32) -> Result<usize> {
        let flags = (flags | bindings::MSG_ERRQUEUE) as c_int;
        // SAFETY: By the invariant; the message is ours.
        let copied =
            unsafe { bindings::inet_recvmsg(self.raw(), message.raw(), message.left(), flags) };
        to_result(copied).map(|()| copied as usize)
    }
}
