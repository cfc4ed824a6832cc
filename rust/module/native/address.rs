// SPDX-License-Identifier: GPL-2.0

//! Addresses as programs give and get them. Inside, IPv4 is always spelt as IPv4.

use crate::sys::abi::{AF_INET, AF_INET6, AF_INET6_SDP, AF_INET_SDP, AF_UNSPEC};
use crate::sys::address::{canonical, family, parse_v4, parse_v6};
pub(super) use crate::sys::address::{shown, wildcard};
use crate::sys::prelude::*;
use core::net::SocketAddr;

/// Reads an address for a socket of either family. SDP's own family numbers are taken too.
pub(super) fn parse(bytes: &[u8], ipv6: bool) -> Result<SocketAddr> {
    let (address, families) = if ipv6 {
        (parse_v6(bytes)?.into(), [AF_INET6, AF_INET6_SDP])
    } else {
        (parse_v4(bytes)?.into(), [AF_INET, AF_INET_SDP])
    };
    families.contains(&family(bytes)?).then(|| canonical(address)).ok_or(EAFNOSUPPORT)
}

/// Reads an address to bind. An IPv4 socket takes two more spellings of the wildcard: with no
/// family, as TCP does, and as IPv6, which is what qperf passes.
pub(super) fn parse_local(bytes: &[u8], ipv6: bool) -> Result<SocketAddr> {
    parse(bytes, ipv6).or_else(|error| {
        let other: SocketAddr = match family(bytes)? {
            AF_UNSPEC if !ipv6 => parse_v4(bytes)?.into(),
            AF_INET6 if !ipv6 => parse_v6(bytes).map_err(|_| error)?.into(),
            _ => return Err(error),
        };
        other
            .ip()
            .is_unspecified()
            .then(|| SocketAddr::new(wildcard(false).ip(), other.port()))
            .ok_or(error)
    })
}

/// The interface that a link-local address needs, or else the one that the socket is `bound` to.
/// Any other address loses its scope, which means nothing.
pub(super) fn resolve_scope(address: &mut SocketAddr, bound: i32) -> Result<i32> {
    let SocketAddr::V6(address) = address else { return Ok(bound) };
    if !address.ip().is_unicast_link_local() {
        address.set_scope_id(0);
        return Ok(bound);
    }
    let interface = match address.scope_id() as i32 {
        0 => bound,
        scope if bound == 0 || scope == bound => scope,
        _ => 0,
    };
    address.set_scope_id(interface as u32);
    (interface != 0).then_some(interface).ok_or(EINVAL)
}
