// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The handshake, which travels as the connection manager's private data.

use super::super::error::Violation;
use super::cursor::{Reader, Writer};
use super::MAX_ADVERTS;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

/// The length of a Hello.
pub const HELLO_LEN: usize = 92;
/// The length of a HelloAck.
pub const HELLO_ACK_LEN: usize = 196;
/// The smallest receive buffer that the specification allows.
const MIN_BUFFER_SIZE: u32 = 37;
/// With fewer credits, payload could never be sent.
const MIN_CREDITS: u16 = 3;

const HELLO: u8 = 0x00;
const HELLO_ACK: u8 = 0x01;
const VERSION: u8 = 0x22;
/// Topspin's version, whose headers are the same.
const OLD_MAJOR_VERSION: u8 = 1;

/// Where the marker begins, in either message. These bytes are reserved in OFED's.
const MARKER_OFFSET: usize = 64;
/// The marker's two halves. The two bytes after the first stay zero: they are ExtMaxAdverts.
const MAGIC: ([u8; 2], [u8; 2]) = (*b"RS", *b"dp");
const MARKER_VERSION: u8 = 1;

/// What a marked peer can do. Unknown bits are ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities(pub u16);

impl Capabilities {
    /// It serves SrcAvail.
    pub const READS: Self = Self(1);
    /// It has all three modes, and holds [`MAX_ADVERTS`] SrcAvails.
    pub const PIPELINES: Self = Self(2);
    /// It accepts Send with Invalidate.
    pub const INVALIDATES: Self = Self(4);
    /// It knows the messages of direct placement.
    pub const PLACES: Self = Self(8);
    /// Its stream goes on over TCP when this link ends.
    pub const RESUMES: Self = Self(16);
    /// It asks again with the salt that a refusal gives it.
    pub const SALTS: Self = Self(32);

    /// These, and if `present` some more.
    pub const fn with(self, more: Self, present: bool) -> Self {
        Self(if present { self.0 | more.0 } else { self.0 & !more.0 })
    }

    /// Whether all of `wanted` is present.
    pub const fn has(self, wanted: Self) -> bool {
        self.0 & wanted.0 == wanted.0
    }
}

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// To reach a listener at the address that the request was sent to.
    Native,
    /// To reach a listener of the same namespace, by way of some local device's address.
    Local,
    /// To take over the TCP connection from the Hello's source to this port of its destination.
    Upgrade(u16),
}

/// The block by which our peers recognise each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marker {
    /// What the connection is for.
    pub purpose: Purpose,
    /// What the sender can do.
    pub capabilities: Capabilities,
    /// Evidence that the sender is entitled to the purpose.
    pub proof: [u8; 16],
}

impl Marker {
    /// Any version is accepted, since later ones only add capabilities and purposes.
    fn parse(message: &[u8]) -> Result<Option<Self>, Violation> {
        let mut reader = Reader(message.get(MARKER_OFFSET..).ok_or(Violation::Length)?);
        let (first, _zero, version) = (reader.bytes()?, reader.u16()?, reader.u8()?);
        let (purpose, capabilities) = (reader.u8()?, Capabilities(reader.u16()?));
        let (port, second, proof) = (reader.u16()?, reader.bytes()?, reader.bytes()?);
        if (first, second) != MAGIC || version == 0 {
            return Ok(None);
        }
        let purpose = match purpose {
            0 => Purpose::Native,
            1 => Purpose::Local,
            2 => Purpose::Upgrade(port),
            _ => return Err(Violation::Field),
        };
        Ok(Some(Self { purpose, capabilities, proof }))
    }

    fn emit(&self, message: &mut [u8]) {
        let (purpose, port) = match self.purpose {
            Purpose::Native => (0, 0),
            Purpose::Local => (1, 0),
            Purpose::Upgrade(port) => (2, port),
        };
        Writer(message.get_mut(MARKER_OFFSET..).unwrap_or_default())
            .put(MAGIC.0)
            .put([0, 0, MARKER_VERSION, purpose])
            .put(self.capabilities.0.to_be_bytes())
            .put(port.to_be_bytes())
            .put(MAGIC.1)
            .put(self.proof);
    }
}

/// What both sides say of themselves. On its own, it is a HelloAck.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HelloParams {
    /// Receive buffers posted.
    pub credits: u16,
    /// Their size, header included.
    pub buffer_size: u32,
    /// Present if the sender is one of ours.
    pub marker: Option<Marker>,
}

/// The first 20 bytes of either message.
struct Opening {
    credits: u16,
    ip_version: u8,
    max_adverts: u8,
}

impl Opening {
    /// Len is not checked, because early OFED sent 0.
    fn parse(reader: &mut Reader<'_>, id: u8) -> Result<Self, Violation> {
        let ([found, _flags], credits) = (reader.bytes()?, reader.u16()?);
        let _len_and_sequences: [u8; 12] = reader.bytes()?;
        let [version, ip_version, _reserved, max_adverts] = reader.bytes()?;
        if found != id {
            return Err(Violation::Type);
        }
        if ![VERSION >> 4, OLD_MAJOR_VERSION].contains(&(version >> 4)) {
            return Err(Violation::Version);
        }
        Ok(Self { credits, ip_version: ip_version >> 4, max_adverts })
    }
}

impl HelloParams {
    fn checked(credits: u16, buffer_size: u32, message: &[u8]) -> Result<Self, Violation> {
        if credits < MIN_CREDITS || buffer_size < MIN_BUFFER_SIZE {
            return Err(Violation::Field);
        }
        Ok(Self { credits, buffer_size, marker: Marker::parse(message)? })
    }

    /// Writes what both messages share, and returns a writer for what follows the opening.
    fn emit_opening<'a>(&self, message: &'a mut [u8], id: u8, ip_version: u8) -> Writer<'a> {
        if let Some(marker) = &self.marker {
            marker.emit(message);
        }
        let len = message.len() as u32;
        let pipelines =
            self.marker.is_some_and(|marker| marker.capabilities.has(Capabilities::PIPELINES));
        let mut writer = Writer(message);
        writer
            .put([id, 0])
            .put(self.credits.to_be_bytes())
            .put(len.to_be_bytes())
            .put([0; 8])
            .put([VERSION, ip_version << 4, 0, if pipelines { MAX_ADVERTS as u8 } else { 1 }]);
        writer
    }

    /// Checks and decodes a HelloAck. Its MaxAdverts is not checked, because early OFED sent 0.
    pub fn parse_ack(message: &[u8]) -> Result<Self, Violation> {
        let mut reader = Reader(message);
        let opening = Opening::parse(&mut reader, HELLO_ACK)?;
        Self::checked(opening.credits, reader.u32()?, message)
    }

    /// Encodes a HelloAck.
    pub fn emit_ack(&self) -> [u8; HELLO_ACK_LEN] {
        let mut message = [0; HELLO_ACK_LEN];
        self.emit_opening(&mut message, HELLO_ACK, 0).put(self.buffer_size.to_be_bytes());
        message
    }
}

/// A request for a connection. The port that it wants is in the service ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    /// What the sender says of itself.
    pub params: HelloParams,
    /// The address that it claims.
    pub source: SocketAddr,
    /// The address that it wants, of the same family.
    pub destination: IpAddr,
}

impl Hello {
    /// Checks and decodes a Hello.
    pub fn parse(message: &[u8]) -> Result<Self, Violation> {
        let mut reader = Reader(message);
        let opening = Opening::parse(&mut reader, HELLO)?;
        let (_wanted_size, buffer_size) = (reader.u32()?, reader.u32()?);
        let (port, _reserved) = (reader.u16()?, reader.u16()?);
        let source = parse_address(opening.ip_version, reader.bytes()?)?;
        let destination = parse_address(opening.ip_version, reader.bytes()?)?;
        if opening.max_adverts == 0 {
            return Err(Violation::Field);
        }
        let params = HelloParams::checked(opening.credits, buffer_size, message)?;
        Ok(Self { params, source: SocketAddr::new(source, port), destination })
    }

    /// Encodes a Hello.
    pub fn emit(&self) -> [u8; HELLO_LEN] {
        let mut message = [0; HELLO_LEN];
        let size = self.params.buffer_size.to_be_bytes();
        self.params
            .emit_opening(&mut message, HELLO, if self.source.is_ipv4() { 4 } else { 6 })
            .put(size)
            .put(size)
            .put(self.source.port().to_be_bytes())
            .put([0; 2])
            .put(emit_address(self.source.ip()))
            .put(emit_address(self.destination));
        message
    }
}

fn parse_address(ip_version: u8, field: [u8; 16]) -> Result<IpAddr, Violation> {
    let [.., a, b, c, d] = field;
    let address = Ipv6Addr::from(field);
    match ip_version {
        4 => Ok(Ipv4Addr::new(a, b, c, d).into()),
        // IPv4 travels as IPv4, so that an address has one spelling.
        6 if address.to_ipv4_mapped().is_none() => Ok(address.into()),
        _ => Err(Violation::Field),
    }
}

fn emit_address(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_compatible().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}
