// SPDX-License-Identifier: GPL-2.0

//! Whole datagrams: out of UDP's queue, out of `sendmsg`'s arguments, and into `recvmsg`'s.
//!
//! These copies may fault, so no lock is held across one that reaches a program's memory.

use super::super::address::RawAddress;
use super::super::bindings;
use super::super::net::raw_v4;
use super::{Incoming, Outgoing, SendMetadata, Udp};
use crate::sys::prelude::*;
use core::net::{IpAddr, SocketAddr};
use core::ptr::NonNull;
use kernel::alloc::Allocator;
use kernel::error::to_result;

/// # Invariants
///
/// The packet is valid, and ours alone.
struct Skb(NonNull<bindings::sk_buff>);

impl Skb {
    fn raw(&self) -> *mut bindings::sk_buff {
        self.0.as_ptr()
    }

    accessors! {
        fn len() -> u32 = sdp_sk_buff_len;
        fn is_ipv6() -> bool = sdp_sk_buff_is_ipv6;
        fn set_ipv6(ipv6: bool) = sdp_sk_buff_set_ipv6;
        fn is_corrupt() -> bool = sdp_sk_buff_is_corrupt;
        fn network_header() -> *mut u8 = sdp_sk_buff_network_header;
        fn transport_header() -> *mut u8 = sdp_sk_buff_transport_header;
        fn stamp() -> i64 = sdp_sk_buff_stamp;
        fn set_stamp(stamp: i64) = sdp_sk_buff_set_stamp;
        fn set_drops(count: u32) = sdp_sk_buff_set_drops;
        fn arrival_interface() -> i32 = sdp_sk_buff_arrival_interface;
        fn v4_interface() -> i32 = sdp_sk_buff_v4_interface;
        fn set_v4_interface(index: i32) = sdp_sk_buff_set_v4_interface;
        fn set_v4_local(address: u32) = sdp_sk_buff_set_v4_local;
        fn v6_interface() -> i32 = sdp_sk_buff_v6_interface;
        fn set_v6_interface(index: i32) = sdp_sk_buff_set_v6_interface;
    }
}

impl Drop for Skb {
    fn drop(&mut self) {
        // SAFETY: By the invariant.
        unsafe { bindings::sdp_sk_buff_consume(self.raw()) };
    }
}

/// What this host notes of a datagram as it arrives.
#[derive(Clone, Copy)]
pub(crate) struct ReceiveMetadata {
    /// For IPv4 over UDP it is 0, unless the program has asked for `IP_PKTINFO`.
    pub(crate) interface: i32,
    /// The wall clock, or 0 if the program has not asked for it.
    stamp: i64,
    drops: u32,
}

/// A datagram from UDP's queue.
///
/// # Invariants
///
/// Its IP and UDP headers are in its linear part, and its data is the payload.
pub(crate) struct Packet(Skb);

impl Udp {
    /// Takes the next datagram, which is `None` if its checksum is wrong. Like any receive, it fails
    /// with `EAGAIN`, or with the pending error if there is one, and clears that.
    pub(crate) fn next_packet(&self) -> Result<Option<Packet>> {
        let (mut offset, mut errno) = (0, 0);
        // SAFETY: The socket is UDP's, and both results are writable.
        let taken = unsafe {
            bindings::__skb_recv_udp(self.raw(), bindings::MSG_DONTWAIT, &mut offset, &mut errno)
        };
        let skb = Skb(NonNull::new(taken).ok_or_else(|| Error::from_errno(errno))?);
        if skb.is_corrupt() {
            self.count_drop();
            return Ok(None);
        }
        Ok(Some(Packet(skb)))
    }

    /// For a datagram that arrives now.
    pub(crate) fn metadata(&self, interface: i32) -> ReceiveMetadata {
        // SAFETY: It only reads the clock.
        let clock = || unsafe { bindings::sdp_wall_clock() };
        let stamp = if self.stamps_arrivals() { clock() } else { 0 };
        ReceiveMetadata { interface, stamp, drops: self.drops() }
    }

    /// Whether the program has asked for any control message.
    pub(crate) fn wants_control(&self) -> bool {
        self.wants_socket_control() || self.wants_v4_control() || self.wants_v6_control()
    }
}

impl Packet {
    pub(crate) fn len(&self) -> usize {
        self.0.len() as usize
    }

    pub(crate) fn is_ipv6(&self) -> bool {
        self.0.is_ipv6()
    }

    /// The interface that it came in on, or its VRF.
    pub(crate) fn arrival_interface(&self) -> i32 {
        self.0.arrival_interface()
    }

    /// Without options or extensions.
    pub(crate) fn ip_header(&self) -> &[u8] {
        let len = if self.is_ipv6() { 40 } else { 20 };
        // SAFETY: By the invariant.
        unsafe { core::slice::from_raw_parts(self.0.network_header(), len) }
    }

    /// The source's, and the destination's.
    pub(crate) fn ports(&self) -> [u16; 2] {
        // SAFETY: By the invariant; the header begins with them.
        unsafe { self.0.transport_header().cast::<[[u8; 2]; 2]>().read() }.map(u16::from_be_bytes)
    }

    pub(crate) fn metadata(&self, udp: &Udp) -> ReceiveMetadata {
        let interface = if self.is_ipv6() { self.0.v6_interface() } else { self.0.v4_interface() };
        ReceiveMetadata { interface, stamp: self.0.stamp(), drops: udp.drops() }
    }

    /// Fills `place` from an offset of the payload, if that has enough.
    pub(crate) fn read(&self, offset: usize, place: &mut [u8]) -> Result {
        let (offset, len) = (c_int::try_from(offset)?, c_int::try_from(place.len())?);
        // SAFETY: The place is writable for its length, and the call checks the range.
        to_result(unsafe {
            bindings::skb_copy_bits(self.0.raw(), offset, place.as_mut_ptr().cast(), len)
        })
    }
}

impl Outgoing {
    accessors! {
        fn control() -> *mut c_void = sdp_msghdr_control;
        fn name() -> *mut c_void = sdp_msghdr_name;
        fn name_len() -> c_int = sdp_msghdr_name_len;
    }

    pub(crate) fn metadata(&self) -> SendMetadata<'_> {
        let bytes = |start: *mut c_void, len: usize| {
            let start = NonNull::new(start)?.as_ptr().cast();
            // SAFETY: `sendmsg` has copied both into the kernel, where they stay for the call.
            Some(unsafe { core::slice::from_raw_parts(start, len) })
        };
        let control = match self.control_room() {
            0 => None,
            len => bytes(self.control(), len),
        };
        let name = bytes(self.name(), self.name_len().max(0) as usize);
        SendMetadata { name, control: control.unwrap_or_default(), flags: self.flags() }
    }

    /// Appends all that is left to a vector that has the room.
    pub(crate) fn append_to<A: Allocator>(&mut self, bytes: &mut Vec<u8, A>) -> Result {
        let len = self.left();
        let place = bytes.spare_capacity_mut().get_mut(..len).ok_or(EMSGSIZE)?;
        // SAFETY: The iterator is ours and a source, and the place is writable for its length.
        if !unsafe { bindings::sdp_copy_all_from_msg(self.raw(), place.as_mut_ptr().cast(), len) } {
            return Err(EFAULT);
        }
        // SAFETY: So many bytes of the spare capacity have just been written.
        unsafe { bytes.inc_len(len) };
        Ok(())
    }
}

impl Incoming {
    /// Copies bytes for which there is room.
    pub(crate) fn fill(&mut self, bytes: &[u8]) -> Result {
        // SAFETY: The iterator is ours and a destination, and `bytes` is readable for its length.
        let whole = unsafe {
            bindings::sdp_copy_all_to_msg(self.raw(), bytes.as_ptr().cast(), bytes.len())
        };
        whole.then_some(()).ok_or(EFAULT)
    }

    /// Names the sender, if the program has asked.
    pub(crate) fn set_sender(&mut self, sender: SocketAddr) {
        // SAFETY: The message is ours.
        let Some(name) = NonNull::new(unsafe { bindings::sdp_msghdr_name(self.raw()) }) else {
            return;
        };
        let sender = RawAddress::new(sender);
        let bytes = sender.bytes();
        // SAFETY: `recvmsg` passes room for any address.
        unsafe { name.as_ptr().cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        // SAFETY: So much of it has been written.
        unsafe { bindings::sdp_msghdr_set_name_len(self.raw(), bytes.len() as c_int) };
    }

    /// Adds the control messages that UDP would, by showing the kernel a packet with these headers.
    pub(crate) fn describe(
        &mut self,
        udp: &Udp,
        ip_header: &[u8; 40],
        (from, to): (SocketAddr, SocketAddr),
        metadata: ReceiveMetadata,
    ) -> Result {
        let udp_header = [from.port().to_be(), to.port().to_be(), 0, 0];
        // SAFETY: It may be called in any process context.
        let skb = Skb(NonNull::new(unsafe { bindings::sdp_alloc_skb(48) }).ok_or(ENOMEM)?);
        // SAFETY: The packet has room for both headers. This one is readable for that length.
        unsafe { bindings::sdp_skb_put_network(skb.raw(), ip_header.as_ptr().cast(), 40) };
        // SAFETY: As above.
        unsafe { bindings::sdp_skb_put_transport(skb.raw(), udp_header.as_ptr().cast(), 8) };
        skb.set_ipv6(to.is_ipv6());
        skb.set_stamp(metadata.stamp);
        skb.set_drops(metadata.drops);
        let (message, sock) = (self.raw(), udp.raw());
        // SAFETY: All three are valid, and the message is ours.
        unsafe { bindings::sdp_put_socket_control(message, sock, skb.raw()) };
        match to.ip() {
            IpAddr::V6(_) if udp.is_ipv6() => {
                skb.set_v6_interface(metadata.interface);
                // SAFETY: As above. The socket is IPv6's, and the packet claims no extension header.
                unsafe { bindings::ip6_datagram_recv_ctl(sock, message, skb.raw()) };
            }
            IpAddr::V6(_) => {}
            IpAddr::V4(ip) => {
                if udp.wants_v6_address() {
                    let mut info =
                        [0, 0, 0xffff_u32.to_be(), raw_v4(ip), metadata.interface as u32];
                    let (level, kind) =
                        (bindings::SOL_IPV6 as c_int, bindings::IPV6_PKTINFO as c_int);
                    // SAFETY: The message is ours, and the value is readable for the length given.
                    unsafe {
                        bindings::put_cmsg(message, level, kind, 20, info.as_mut_ptr().cast())
                    };
                }
                skb.set_v4_interface(metadata.interface);
                skb.set_v4_local(raw_v4(ip));
                // SAFETY: As above. The packet claims no option.
                unsafe { bindings::ip_cmsg_recv_offset(message, sock, skb.raw(), 8, 0) };
            }
        }
        Ok(())
    }
}
