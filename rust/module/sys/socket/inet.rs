// SPDX-License-Identifier: GPL-2.0

//! What TCP's and UDP's sockets have in common.

use super::super::address::canonical;
use super::super::bindings;
use super::super::net::from_raw_v6;
use super::Sock;
use crate::sys::prelude::*;
use core::net::{IpAddr, Ipv4Addr, SocketAddr};
use core::ops::Deref;
use kernel::sync::rcu;

borrowed_type! {
    /// # Invariants
    ///
    /// Those of [`Sock`], and it begins an `inet_sock`.
    Inet = sock
}

impl Deref for Inet {
    type Target = Sock;

    fn deref(&self) -> &Sock {
        // SAFETY: By the invariant.
        unsafe { Sock::from_raw(self.raw()) }
    }
}

impl Inet {
    accessors! {
        /// 0 until it is bound.
        pub(crate) fn port() -> u16 = sdp_sock_local_port;
        /// Whether its cgroup has a BPF program of the type that puts sockets into sockmaps.
        pub(crate) fn has_sock_ops() -> bool = sdp_sock_has_sock_ops;
        fn peer_port() -> u16 = sdp_sock_peer_port;
        fn local_v4() -> u32 = sdp_sock_local_v4;
        fn peer_v4() -> u32 = sdp_sock_peer_v4;
        fn local_v6() -> bindings::in6_addr = sdp_sock_local_v6;
        fn peer_v6() -> bindings::in6_addr = sdp_sock_peer_v6;
        fn shutdown_bits() -> u8 = sdp_sock_shutdown;
        pub(super) fn type_of_service() -> i32 = sdp_sock_tos;
        pub(super) fn raw_traffic_class() -> i32 = sdp_sock_tclass;
    }

    /// Whether this kernel notes the cgroup in which each socket was made.
    pub(crate) fn knows_cgroups() -> bool {
        // SAFETY: It returns a constant.
        unsafe { bindings::sdp_sockets_know_cgroups() }
    }

    /// The names on the path of that cgroup, from the outermost.
    pub(crate) fn cgroups<'a>(&'a self, _: &'a rcu::Guard) -> impl Iterator<Item = &'a [u8]> {
        (1..=u32::MAX).map_while(|level| {
            // SAFETY: The socket holds its cgroup, and that its ancestors. RCU is held.
            let name = unsafe { bindings::sdp_sock_cgroup_name(self.raw(), level) };
            // SAFETY: It ends with a NUL, and lasts while the guard does.
            (!name.is_null()).then(|| unsafe { CStr::from_char_ptr(name) }.to_bytes())
        })
    }

    pub(crate) fn is_ipv6(&self) -> bool {
        u32::from(self.family()) == bindings::AF_INET6
    }

    pub(crate) fn is_read_shut(&self) -> bool {
        self.shutdown_bits() & 1 != 0
    }

    pub(crate) fn is_write_shut(&self) -> bool {
        self.shutdown_bits() & 2 != 0
    }

    /// Without the bits that signal congestion.
    pub(crate) fn traffic_class(&self, ipv6: bool) -> u8 {
        (if ipv6 { self.raw_traffic_class() } else { self.type_of_service() }) as u8 & !3
    }

    fn address(
        &self,
        v4: fn(&Self) -> u32,
        v6: fn(&Self) -> bindings::in6_addr,
        port: u16,
    ) -> SocketAddr {
        let ip: IpAddr = if self.is_ipv6() {
            from_raw_v6(&v6(self)).into()
        } else {
            Ipv4Addr::from(v4(self).to_ne_bytes()).into()
        };
        canonical(SocketAddr::new(ip, port))
    }

    /// The addresses, with IPv4 spelt as IPv4 and without scopes.
    pub(crate) fn local(&self) -> SocketAddr {
        self.address(Self::local_v4, Self::local_v6, self.port())
    }

    pub(crate) fn peer(&self) -> SocketAddr {
        self.address(Self::peer_v4, Self::peer_v6, self.peer_port())
    }
}
