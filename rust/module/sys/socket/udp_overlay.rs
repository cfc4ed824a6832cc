// SPDX-License-Identifier: GPL-2.0

//! Making a datagram socket: a true UDP socket, with our table of calls and two callbacks.
//!
//! There is no inner socket. Security modules, cgroup hooks and the port table all see the
//! program's own UDP socket, and its options are UDP's.

use super::super::bindings;
use super::super::net::Net;
use super::proto_ops::{Adapter, StateLocation};
use super::{NewSocket, ProtoOps, Sock, Socket, Udp};
use crate::sys::prelude::*;
use core::ptr;
use core::sync::atomic::{AtomicPtr, Ordering};
use kernel::error::to_result;
use kernel::sync::{Arc, ArcBorrow};

/// The Rust half of a datagram socket.
pub(crate) trait OverUdp: ProtoOps {
    /// The length of what precedes a program's bytes in each datagram.
    const HEADER_LEN: usize;

    fn create(udp: Arc<Udp>, sock: &Sock) -> Result<Arc<Self>>;

    /// UDP has queued a datagram. It runs in softirq, and may only record and wake.
    fn arrived(this: ArcBorrow<'_, Self>);

    /// Whether a datagram with this header was our own, so that its fate is no news to the program.
    fn is_own(header: &[u8]) -> bool;
}

/// How the kernel wakes the readers of a UDP socket, which it does not export.
static WAKE_READERS: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());

impl Udp {
    /// Wakes those who wait for data, and sends `SIGIO`.
    pub(crate) fn wake_readers(&self) {
        let wake = WAKE_READERS.load(Ordering::Relaxed);
        // SAFETY: It is null or was made from such a pointer, to a function of the kernel's.
        let wake = unsafe { core::mem::transmute::<*mut (), bindings::sdp_sock_callback>(wake) };
        if let Some(wake) = wake {
            // SAFETY: It takes any socket, open or not.
            unsafe { wake(self.raw()) };
        }
    }
}

/// What the socket's user data points to, which also keeps tunnels and sockmap from claiming it.
struct UserData<D> {
    state: Arc<D>,
    udp: Arc<Udp>,
}

impl<D: OverUdp> UserData<D> {
    const TABLE_V4: bindings::proto_ops = Adapter::<Self>::table(bindings::proto_ops {
        family: bindings::AF_INET as c_int,
        release: Some(Self::release),
        ..Adapter::<Self>::GENERIC
    });
    const TABLE_V6: bindings::proto_ops =
        bindings::proto_ops { family: bindings::AF_INET6 as c_int, ..Self::TABLE_V4 };

    /// # Safety
    ///
    /// The socket is UDP's, and the pointer is null or from `KBox::into_raw`.
    unsafe fn install(sock: *mut bindings::sock, this: *mut Self) {
        // SAFETY: The socket is valid.
        unsafe { bindings::sdp_sock_lock_callbacks(sock) };
        // SAFETY: That lock keeps `on_data` out.
        unsafe { bindings::sdp_sock_set_user_data(sock, this.cast()) };
        // SAFETY: It was locked above.
        unsafe { bindings::sdp_sock_unlock_callbacks(sock) };
    }

    /// The callbacks stay. UDP makes them under RCU, and not once the socket is closed and
    /// unhashed, and unloading waits for a grace period.
    ///
    /// # Safety
    ///
    /// Only the kernel calls this, as `proto_ops::release`.
    unsafe extern "C" fn release(raw: *mut bindings::socket) -> c_int {
        // SAFETY: The socket is valid.
        if unsafe { bindings::sdp_socket_sock(raw) }.is_null() {
            // A failed accept releases a socket that has this table and nothing else.
            return 0;
        }
        // SAFETY: It has a `struct sock`, and is released only below.
        let socket = unsafe { Socket::from_raw(raw) };
        // SAFETY: It has a `struct sock`.
        let this = unsafe { bindings::sdp_sock_user_data(socket.raw_sock()) };
        // SAFETY: It is UDP's.
        unsafe { Self::install(socket.raw_sock(), ptr::null_mut()) };
        // SAFETY: Neither a call nor a callback can reach it now, so the box is ours.
        let this = unsafe { KBox::<Self>::from_raw(this.cast()) };
        D::close(this.state.clone(), socket);
        this.udp.usage.lock().is_open = false;
        let release =
            if this.udp.is_ipv6() { bindings::inet6_release } else { bindings::inet_release };
        // SAFETY: It is the member of UDP's own table for this family.
        unsafe { release(raw) }
    }

    /// # Safety
    ///
    /// Only UDP calls this, as `sk_data_ready`.
    unsafe extern "C" fn on_data(sock: *mut bindings::sock) {
        // SAFETY: The socket is valid for the call.
        unsafe { bindings::sdp_sock_share_callbacks(sock) };
        // SAFETY: As above.
        let this = unsafe { bindings::sdp_sock_user_data(sock) };
        // SAFETY: `release` takes the box away only under the lock that is held.
        if let Some(this) = unsafe { this.cast::<Self>().as_ref() } {
            D::arrived(this.state.as_arc_borrow());
        }
        // SAFETY: It was locked above.
        unsafe { bindings::sdp_sock_unshare_callbacks(sock) };
    }

    /// Does what `udp_err` and `udpv6_err` would, unless the error is about a message of our own.
    ///
    /// # Safety
    ///
    /// Only UDP calls this, as `encap_err_rcv`: the packet is an ICMP error whose transport header
    /// is ICMP's, and `payload` points into its linear part, after the UDP header that it quotes.
    unsafe extern "C" fn on_icmp(
        sock: *mut bindings::sock,
        packet: *mut bindings::sk_buff,
        errno: c_int,
        port: u16,
        info: u32,
        payload: *mut u8,
    ) {
        // SAFETY: The packet is valid for the call.
        let start = || unsafe { bindings::sdp_sk_buff_data(packet) };
        let mut offset = payload.addr().wrapping_sub(start().addr());
        let end = offset.saturating_add(D::HEADER_LEN);
        // SAFETY: As above. It may move the bytes, but UDP uses no pointer to them afterwards.
        if unsafe { bindings::sdp_skb_may_pull(packet, end as u32) } {
            // SAFETY: The linear part reaches as far as `end`.
            let header =
                unsafe { core::slice::from_raw_parts(start().wrapping_add(offset), D::HEADER_LEN) };
            if D::is_own(header) {
                return;
            }
            offset = end;
        }
        // SAFETY: The packet is valid.
        let ipv6 = unsafe { bindings::sdp_sk_buff_is_ipv6(packet) };
        let queues = if ipv6 {
            bindings::sdp_sock_queues_v6_errors
        } else {
            bindings::sdp_sock_queues_v4_errors
        };
        let queue = if ipv6 { bindings::ipv6_icmp_error } else { bindings::ip_icmp_error };
        // SAFETY: The socket is UDP's, and RCU keeps it for the call.
        if unsafe { queues(sock) } {
            // SAFETY: These are UDP's own arguments, and the payload is still in the linear part.
            unsafe { queue(sock, packet, errno, port, info, start().wrapping_add(offset)) };
        // SAFETY: As above.
        } else if !unsafe { is_fatal(sock, packet, ipv6) } {
            return;
        }
        // SAFETY: As above.
        unsafe { bindings::sdp_sock_set_error(sock, errno) };
        // SAFETY: As above.
        unsafe { bindings::sdp_sock_error_report(sock) };
    }
}

/// Whether UDP reports an ICMP error to a program that has not asked for all of them.
///
/// # Safety
///
/// As for [`UserData::on_icmp`].
unsafe fn is_fatal(sock: *mut bindings::sock, packet: *mut bindings::sk_buff, ipv6: bool) -> bool {
    // SAFETY: The packet is valid.
    let header = unsafe { bindings::sdp_sk_buff_transport_header(packet) };
    // SAFETY: ICMP has pulled its header, which begins with the type and the code.
    let [kind, code] = unsafe { header.cast::<[u8; 2]>().read() };
    let is_hard = match (ipv6, kind.into(), code.into()) {
        // SAFETY: The socket is UDP's.
        (true, bindings::ICMPV6_PKT_TOOBIG, _) => unsafe { bindings::sdp_sock_finds_v6_mtu(sock) },
        // SAFETY: It only computes, and writes the `int`.
        (true, ..) => unsafe { bindings::icmpv6_err_convert(kind, code, &mut 0) != 0 },
        (false, bindings::ICMP_PARAMETERPROB, _) => true,
        (false, bindings::ICMP_DEST_UNREACH, bindings::ICMP_FRAG_NEEDED) => true,
        // SAFETY: It checks the code against its table.
        (false, bindings::ICMP_DEST_UNREACH, _) => unsafe { bindings::sdp_icmp_is_fatal(code) },
        _ => false,
    };
    // SAFETY: The socket is valid.
    is_hard && u32::from(unsafe { bindings::sdp_sock_state(sock) }) == bindings::TCP_ESTABLISHED
}

// SAFETY: `make_datagram` sets the user data before the table, and only `release` clears it.
unsafe impl<D: OverUdp> StateLocation for UserData<D> {
    type State = D;

    unsafe fn state(socket: &Socket) -> *const D {
        // SAFETY: The socket has its `struct sock`.
        let this = unsafe { bindings::sdp_sock_user_data(socket.raw_sock()) };
        // SAFETY: A socket with this table has the box.
        Arc::as_ptr(unsafe { &(*this.cast::<Self>()).state })
    }

    fn other_ioctl(socket: &Socket, command: u32, argument: usize) -> c_int {
        let ipv6 = u32::from(socket.sock().family()) == bindings::AF_INET6;
        let ioctl = if ipv6 { bindings::inet6_ioctl } else { bindings::inet_ioctl };
        // SAFETY: The socket is UDP's, and the argument is only ever taken as a user pointer.
        unsafe { ioctl(socket.raw(), command, argument) }
    }
}

/// A UDP socket that has no file. Dropping it closes it.
struct Donor(*mut bindings::socket);

impl Drop for Donor {
    fn drop(&mut self) {
        // SAFETY: It is from `__sock_create`. UDP's release does nothing without a `struct sock`.
        unsafe { bindings::sock_release(self.0) };
    }
}

impl NewSocket {
    /// Makes it a datagram socket, if the caller may make a UDP socket.
    pub(super) fn make_datagram<D: OverUdp>(&mut self, net: &Net, ipv6: bool) -> Result {
        let family = if ipv6 { bindings::AF_INET6 } else { bindings::AF_INET } as c_int;
        let (kind, protocol) = (bindings::SOCK_DGRAM as c_int, bindings::IPPROTO_UDP as c_int);
        let (socket, mut donor) = (self.0.as_ptr(), ptr::null_mut());
        // SAFETY: The namespace is alive, and the result is writable.
        to_result(unsafe {
            bindings::__sock_create(net.raw(), family, kind, protocol, &mut donor, 0)
        })?;
        let donor = Donor(donor);
        // SAFETY: It is valid.
        let raw = unsafe { bindings::sdp_socket_sock(donor.0) };
        // SAFETY: It is a full socket of a program's, which holds its namespace.
        let sock = unsafe { Sock::from_raw(raw) };
        let place = KBox::<UserData<D>>::new_uninit(GFP_MAYFAIL)?;
        // SAFETY: It is UDP's, and is marked as closed if `create` fails, and else by `release`.
        let udp = Arc::pin_init(unsafe { Udp::new(sock) }, GFP_MAYFAIL)?;
        let state =
            D::create(udp.clone(), sock).inspect_err(|_| udp.usage.lock().is_open = false)?;

        // Nothing fails from here on, and nothing else has the socket, which has no port yet.
        // SAFETY: The donor is ours alone.
        unsafe { bindings::sdp_socket_set_sock(donor.0, ptr::null_mut()) };
        // SAFETY: The new socket is empty, and takes the donor's reference over.
        unsafe { bindings::sdp_sock_graft(raw, socket) };
        // SAFETY: The socket is UDP's.
        unsafe { UserData::install(raw, KBox::into_raw(place.write(UserData { state, udp }))) };
        // SAFETY: It is valid.
        let wake = unsafe { bindings::sdp_sock_on_data(raw) };
        WAKE_READERS.store(wake.map_or(ptr::null_mut(), |wake| wake as *mut ()), Ordering::Relaxed);
        // SAFETY: The user data is what the callback expects.
        unsafe { bindings::sdp_sock_set_on_data(raw, Some(UserData::<D>::on_data)) };
        // SAFETY: The socket is UDP's, whose destruction undoes this.
        unsafe { bindings::sdp_sock_set_on_icmp(raw, Some(UserData::<D>::on_icmp)) };
        // SAFETY: The socket is ours alone.
        unsafe { bindings::sdp_socket_claim_options(socket) };
        let table = if ipv6 { &UserData::<D>::TABLE_V6 } else { &UserData::<D>::TABLE_V4 };
        // SAFETY: The table is static, and the kernel takes a reference to its owner next.
        unsafe { bindings::sdp_socket_set_ops(socket, table) };
        Ok(())
    }
}
