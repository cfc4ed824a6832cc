// SPDX-License-Identifier: GPL-2.0

//! The route that the packets of one flow take.

use super::super::bindings;
use super::super::net::{raw_v4, raw_v6, Net};
use super::Sock;
use crate::sys::prelude::*;
use core::net::{IpAddr, SocketAddr};
use core::ptr::{self, NonNull};
use kernel::error::{from_err_ptr, to_result};

/// What a socket's packets to one peer have in common. IPv4 is spelt as IPv4.
#[derive(Clone, Copy)]
pub(crate) struct Flow {
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
    pub(crate) protocol: u8,
    pub(crate) traffic_class: u8,
    /// The interface that they must leave by, or 0.
    pub(crate) interface: i32,
}

impl Flow {
    /// Its addresses alone, with an interface or 0.
    pub(crate) fn bare(&self, interface: i32) -> Self {
        let (local, peer) = ((self.local.ip(), 0).into(), (self.peer.ip(), 0).into());
        Self { local, peer, protocol: 0, traffic_class: 0, interface }
    }
}

/// The neighbour that a route hands packets to.
#[derive(Clone, Copy)]
pub(crate) struct NextHop {
    /// No other present neighbour has it.
    pub(crate) id: usize,
    /// If it is on Ethernet, and has been resolved.
    pub(crate) address: [u8; 6],
}

/// Holding one delays the removal of its interface, so it is held briefly.
///
/// # Invariants
///
/// `entry` is a counted reference, to a route of the family of `to` unless IPsec has it.
pub(crate) struct Route {
    entry: NonNull<bindings::dst_entry>,
    to: IpAddr,
}

impl Route {
    /// The route of a socket's own packets, by its mark, its user and IPsec.
    pub(crate) fn of_socket(sock: &Sock, flow: &Flow) -> Result<Self> {
        Self::find(sock.net(), Some(sock), flow)
    }

    /// The route of packets that belong to no socket.
    pub(crate) fn without_socket(net: &Net, flow: &Flow) -> Result<Self> {
        Self::find(net, None, flow)
    }

    fn find(net: &Net, sock: Option<&Sock>, flow: &Flow) -> Result<Self> {
        let (net, sock) = (net.raw(), sock.map_or(ptr::null_mut(), Sock::raw));
        let Flow { local, peer, protocol, traffic_class: class, interface } = *flow;
        let (sport, dport) = (local.port(), peer.port());
        let found = match (local.ip(), peer.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let (route, from, to) = (bindings::sdp_flow_route_v4, raw_v4(from), raw_v4(to));
                // SAFETY: The namespace is alive, and the socket is null or valid.
                unsafe { route(net, sock, from, sport, to, dport, protocol, class, interface) }
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let (route, from, to) = (bindings::sdp_flow_route_v6, &raw_v6(from), &raw_v6(to));
                // SAFETY: As above, and the addresses are readable for the call.
                unsafe { route(net, sock, from, sport, to, dport, protocol, class, interface) }
            }
            _ => return Err(ENETUNREACH),
        };
        // INVARIANT: Both return an error or a counted reference.
        let entry = NonNull::new(from_err_ptr(found)?).ok_or(ENETUNREACH)?;
        let route = Self { entry, to: peer.ip() };
        to_result(route.error()).map(|()| route)
    }

    fn raw(&self) -> *mut bindings::dst_entry {
        self.entry.as_ptr()
    }

    accessors! {
        pub(crate) fn mtu() -> u32 = sdp_dst_entry_mtu;
        /// Whether IPsec takes the packets, or will once it has keys.
        pub(crate) fn is_secured() -> bool = sdp_dst_entry_is_secured;
        /// Whether the route itself is a tunnel, as with MPLS and segment routing.
        pub(crate) fn is_encapsulated() -> bool = sdp_dst_entry_is_encapsulated;
        pub(crate) fn is_local() -> bool = sdp_dst_entry_is_local;
        pub(crate) fn interface() -> i32 = sdp_dst_entry_interface;
        fn error() -> i32 = sdp_dst_entry_error;
    }

    pub(crate) fn next_hop(&self) -> Option<NextHop> {
        if self.is_secured() {
            return None;
        }
        // An IPv4 address is the first word.
        let to = match self.to {
            IpAddr::V4(to) => u128::from(to.to_bits()) << 96,
            IpAddr::V6(to) => to.to_bits(),
        };
        let (to, mut address) = (to.to_be(), [0; 6]);
        // SAFETY: By the invariant the address is of the route's family, and there is room for six bytes.
        let id = unsafe {
            bindings::sdp_dst_entry_next_hop(
                self.raw(),
                ptr::from_ref(&to).cast(),
                address.as_mut_ptr(),
            )
        };
        (id != 0).then_some(NextHop { id, address })
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        // SAFETY: By the invariant.
        unsafe { bindings::sdp_dst_entry_put(self.raw()) };
    }
}
