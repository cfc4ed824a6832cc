// SPDX-License-Identifier: GPL-2.0

//! Which two addresses a send is between.
//!
//! Only what is plain is understood here. Anything else has no route, and is left for UDP to carry
//! or to refuse.

use super::Datagram;
use crate::protocol::datagram::Route;
use crate::rdma::scoped;
use crate::sys::abi::*;
use crate::sys::address::{canonical, family, parse_v4, parse_v6};
use crate::sys::prelude::*;
use crate::sys::socket::{Flag, SendMetadata};
use core::net::{IpAddr, SocketAddr};

const WORD: usize = size_of::<usize>();

pub(super) fn scope(address: SocketAddr) -> i32 {
    match address {
        SocketAddr::V6(address) => address.scope_id() as i32,
        SocketAddr::V4(_) => 0,
    }
}

/// The level, type and data of each control message. UDP refuses any that is malformed.
fn control_messages(mut bytes: &[u8]) -> impl Iterator<Item = (u32, u32, &[u8])> {
    core::iter::from_fn(move || {
        let len = usize::from_ne_bytes(*bytes.first_chunk()?);
        let (level, rest) = bytes.get(WORD..len)?.split_first_chunk()?;
        let (kind, data) = rest.split_first_chunk()?;
        bytes = bytes.get(len.next_multiple_of(WORD)..).unwrap_or_default();
        Some((u32::from_ne_bytes(*level), u32::from_ne_bytes(*kind), data))
    })
}

/// The source and the interface that `IP_PKTINFO` or `IPV6_PKTINFO` asks for, if that is all.
fn chosen_source(control: &[u8], ipv6: bool) -> Option<(IpAddr, i32)> {
    let mut messages = control_messages(control);
    let (ip, interface): (IpAddr, _) = match (messages.next()?, messages.next()) {
        ((SOL_IP, IP_PKTINFO, data), None) if data.len() == 12 => {
            let (interface, rest) = data.split_first_chunk()?;
            ((*rest.first_chunk::<4>()?).into(), interface)
        }
        ((SOL_IPV6, IPV6_PKTINFO, data), None) if ipv6 && data.len() == 20 => {
            ((*data.first_chunk::<16>()?).into(), data.last_chunk()?)
        }
        _ => return None,
    };
    Some((ip.to_canonical(), i32::from_ne_bytes(*interface)))
}

impl Datagram {
    /// Reads an address as UDP does. SDP's own families are not taken in it, since a security
    /// module that has let it pass may not have understood it.
    pub(super) fn parse(&self, name: &[u8]) -> Option<SocketAddr> {
        match family(name).ok()? {
            AF_INET => parse_v4(name).ok().map(Into::into),
            AF_UNSPEC if !self.udp.is_ipv6() => parse_v4(name).ok().map(Into::into),
            AF_INET6 if self.udp.is_ipv6() => {
                parse_v6(name).ok().map(|name| canonical(name.into()))
            }
            _ => None,
        }
    }

    /// Fails for broadcast and multicast.
    pub(super) fn check_unicast(&self, name: &[u8]) -> Result {
        let is_group = self.parse(name).is_some_and(|address| self.udp.is_group(address.ip()));
        if is_group {
            return Err(EOPNOTSUPP);
        }
        Ok(())
    }

    /// Fails for what UDP would do wrongly to a datagram with our header.
    pub(super) fn check_envelope(&self, metadata: SendMetadata<'_>) -> Result {
        if control_messages(metadata.control).any(|(level, ..)| level == SOL_UDP) {
            return Err(EINVAL);
        }
        metadata.name.map_or(Ok(()), |name| self.check_unicast(name))
    }

    /// The route of a datagram that a UD send could carry just as UDP would, and the interface
    /// that this one datagram must leave by, or 0.
    pub(super) fn route(&self, metadata: SendMetadata<'_>) -> Option<(Route, i32)> {
        let udp = &self.udp;
        let is_special = metadata.flags & (MSG_OOB | MSG_PROBE | MSG_DONTROUTE) != 0
            || udp.flag(Flag::DontRoute)
            || udp.stamps_sends();
        if is_special || udp.has_error() || udp.is_write_shut() {
            return None;
        }
        let peer = metadata.name.map_or_else(|| udp.peer(), |name| self.parse(name))?;
        let ip = peer.ip();
        if ip.is_loopback() || ip.is_unspecified() || ip.is_multicast() || peer.port() == 0 {
            return None;
        }
        let (mut local, mut interface) = (udp.local().ip(), udp.bound_device());
        if !metadata.control.is_empty() {
            let chosen = chosen_source(metadata.control, udp.is_ipv6())?;
            (local, interface) = (chosen.0, if chosen.1 != 0 { chosen.1 } else { interface });
        }
        let peer = scoped(ip, peer.port(), if scope(peer) != 0 { scope(peer) } else { interface });
        if local.is_unspecified() {
            let interface = if scope(peer) != 0 { scope(peer) } else { interface };
            local = udp.source(ip, None, interface).ok()?.address;
        }
        (local.is_ipv4() == ip.is_ipv4()).then_some((
            Route { peer, local },
            if metadata.control.is_empty() { 0 } else { interface },
        ))
    }
}
