// SPDX-License-Identifier: GPL-2.0

//! `sockaddr_in` and `sockaddr_in6`, as bytes.

use super::abi::{AF_INET, AF_INET6};
use crate::sys::prelude::*;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6};

const V4_LEN: usize = 16;
const V6_LEN: usize = 28;
/// The length of a `sockaddr_in6` from before scopes, which Linux still takes.
const V6_MIN_LEN: usize = 24;

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Result<[u8; N]> {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).copied().ok_or(EINVAL)
}

/// The family of any socket address.
pub(crate) fn family(bytes: &[u8]) -> Result<u32> {
    Ok(u16::from_ne_bytes(field(bytes, 0)?).into())
}

/// Reads a `sockaddr_in`, whatever family it names.
pub(crate) fn parse_v4(bytes: &[u8]) -> Result<SocketAddrV4> {
    let bytes = bytes.get(..V4_LEN).ok_or(EINVAL)?;
    Ok(SocketAddrV4::new(
        Ipv4Addr::from(field::<4>(bytes, 4)?),
        u16::from_be_bytes(field(bytes, 2)?),
    ))
}

/// Reads a `sockaddr_in6`, whatever family it names.
pub(crate) fn parse_v6(bytes: &[u8]) -> Result<SocketAddrV6> {
    let scope = field(bytes, V6_MIN_LEN).map_or(0, u32::from_ne_bytes);
    let (port, ip) = (u16::from_be_bytes(field(bytes, 2)?), Ipv6Addr::from(field::<16>(bytes, 8)?));
    Ok(SocketAddrV6::new(ip, port, 0, scope))
}

/// Reads an address that the kernel made.
pub(crate) fn parse(bytes: &[u8]) -> Result<SocketAddr> {
    match family(bytes)? {
        AF_INET => parse_v4(bytes).map(Into::into),
        AF_INET6 => parse_v6(bytes).map(Into::into),
        _ => Err(EAFNOSUPPORT),
    }
}

/// Turns an IPv4-mapped address into the IPv4 address that it stands for.
pub(crate) fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip if ip.is_ipv4() => SocketAddr::new(ip, address.port()),
        _ => address,
    }
}

/// An address in the family of the socket that shows it.
pub(crate) fn shown(address: SocketAddr, ipv6: bool) -> SocketAddr {
    match address {
        SocketAddr::V4(v4) if ipv6 => SocketAddr::new(v4.ip().to_ipv6_mapped().into(), v4.port()),
        _ => address,
    }
}

pub(crate) fn wildcard(ipv6: bool) -> SocketAddr {
    let any: IpAddr =
        if ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    SocketAddr::new(any, 0)
}

/// Room for any socket address.
pub(super) type Storage = [u64; 16];

/// A copy of an address, which the hooks of TCP and UDP may rewrite.
#[inline(always)]
pub(super) fn stored(address: &[u8]) -> Result<Storage> {
    let mut storage = Storage::default();
    storage.as_mut_bytes().get_mut(..address.len()).ok_or(EINVAL)?.copy_from_slice(address);
    Ok(storage)
}

/// Runs a call on such a copy.
pub(super) fn on_copy<T>(address: &[u8], call: impl FnOnce(*mut T, c_int) -> c_int) -> Result {
    kernel::error::to_result(call(stored(address)?.as_mut_ptr().cast(), address.len() as c_int))
}

/// An address as the kernel wants it.
#[repr(C, align(8))]
pub(crate) struct RawAddress {
    bytes: [u8; V6_LEN],
    len: usize,
}

impl RawAddress {
    pub(crate) fn new(address: SocketAddr) -> Self {
        let mut raw = Self { bytes: [0; V6_LEN], len: V4_LEN };
        raw.put(2, &address.port().to_be_bytes());
        match address {
            SocketAddr::V4(address) => {
                raw.put(0, &(AF_INET as u16).to_ne_bytes());
                raw.put(4, &address.ip().octets());
            }
            SocketAddr::V6(address) => {
                raw.put(0, &(AF_INET6 as u16).to_ne_bytes());
                raw.put(8, &address.ip().octets());
                raw.put(V6_MIN_LEN, &address.scope_id().to_ne_bytes());
                raw.len = V6_LEN;
            }
        }
        raw
    }

    fn put(&mut self, offset: usize, value: &[u8]) {
        self.bytes.iter_mut().skip(offset).zip(value).for_each(|(to, from)| *to = *from);
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        self.bytes.get(..self.len).unwrap_or_default()
    }

    /// A pointer to a whole address of the family that it names.
    pub(super) fn raw<T>(&mut self) -> *mut T {
        self.bytes.as_mut_ptr().cast()
    }
}
