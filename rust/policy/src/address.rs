//! The addresses that programs pass to `connect()`.

use std::net::SocketAddr;

/// The most of an address that [`parse`] looks at: a `sockaddr_in6` up to its scope.
pub const LENGTH: usize = 24;

/// Reads the start of a `sockaddr`, if that is an IP address.
pub fn parse(bytes: &[u8]) -> Option<SocketAddr> {
    fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
        bytes.get(offset..)?.first_chunk().copied()
    }
    let port = u16::from_be_bytes(field(bytes, 2)?);
    match u16::from_ne_bytes(field(bytes, 0)?).into() {
        libc::AF_INET => Some((field::<4>(bytes, 4)?, port).into()),
        libc::AF_INET6 => Some((field::<16>(bytes, 8)?, port).into()),
        _ => None,
    }
}
