// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What precedes a datagram, over UDP and by UD send. Every integer is big-endian.

use super::super::wire::cursor::{Reader, Writer};
use core::net::{IpAddr, SocketAddr};

/// The length of the header of a program's datagram over UDP.
pub const UDP_HEADER_LEN: usize = 8;
/// The length of an encoded [`Contact`].
pub const CONTACT_LEN: usize = 12;
/// The length of every control message.
pub const CONTROL_LEN: usize = UDP_HEADER_LEN + CONTACT_LEN + 8;

const TAG: [u8; 4] = *b"SDPd";
const VERSION: u8 = 1;

const DATA: u8 = 0;
const HAIL: u8 = 1;
const REQUEST: u8 = 2;
const OFFER: u8 = 3;
const PROBE: u8 = 4;
const RECEIPT: u8 = 5;
const WITHDRAWAL: u8 = 6;

/// What a socket wants to see in UD sends from one address and port, and tells only to those.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cookie(pub u64);

/// How to reach a socket by UD send.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Contact {
    /// Its number, which has 24 bits.
    pub queue_pair: u32,
    /// What its sends must carry.
    pub cookie: Cookie,
}

impl Contact {
    /// Reads the start of a probe's payload. Queue pairs 0 and 1 are the fabric's own, and the last
    /// stands for multicast, so no peer may point us at those.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        let (queue_pair, cookie) = (reader.u32().ok()?, Cookie(reader.u64().ok()?));
        (2..0xff_ffff).contains(&queue_pair).then_some(Self { queue_pair, cookie })
    }

    /// The bytes that [`Self::parse`] reads.
    pub fn emit(&self) -> [u8; CONTACT_LEN] {
        let mut bytes = [0; CONTACT_LEN];
        Writer(&mut bytes).put(self.queue_pair.to_be_bytes()).put(self.cookie.0.to_be_bytes());
        bytes
    }
}

/// A message over UDP that no program sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    /// Asks for an offer.
    Request,
    /// Anyone could have sent this, so it is only ever a reason to probe.
    Offer(Contact),
    /// A probe has arrived at this contact. The cookie is the one that the probe offered.
    Receipt(Contact, Cookie),
    /// The offer that had this cookie no longer holds.
    Withdrawal(Cookie),
}

/// The start of a UDP datagram. It claims no address, so it passes through NAT.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UdpHeader {
    /// A program's bytes follow.
    Data,
    /// The same, and it is a [`Control::Request`] too.
    Hail,
    /// Nothing follows.
    Control(Control),
}

/// Reads the tag and the version, and returns the operation.
fn operation(reader: &mut Reader<'_>) -> Option<u8> {
    (reader.bytes().ok()? == TAG && reader.u8().ok()? == VERSION).then_some(reader.u8().ok()?)
}

impl UdpHeader {
    /// Reads a datagram's first [`CONTROL_LEN`] bytes, or all of a shorter one.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        let (operation, _reserved) = (operation(&mut reader)?, reader.u16().ok()?);
        match operation {
            DATA => return Some(Self::Data),
            HAIL => return Some(Self::Hail),
            _ => {}
        }
        let contact = Contact::parse(&reader.bytes::<CONTACT_LEN>().ok()?);
        let cookie = Cookie(reader.u64().ok()?);
        Some(Self::Control(match operation {
            REQUEST => Control::Request,
            OFFER => Control::Offer(contact?),
            RECEIPT => Control::Receipt(contact?, cookie),
            WITHDRAWAL => Control::Withdrawal(cookie),
            _ => return None,
        }))
    }

    /// Whether a datagram that starts with these bytes is a control message.
    pub fn is_control(bytes: &[u8]) -> bool {
        operation(&mut Reader(bytes)).is_some_and(|operation| operation > HAIL)
    }

    /// The length on the wire.
    pub const fn wire_len(&self) -> usize {
        match self {
            Self::Data | Self::Hail => UDP_HEADER_LEN,
            Self::Control(_) => CONTROL_LEN,
        }
    }

    /// Fills the first [`Self::wire_len`] bytes.
    pub fn emit(&self, bytes: &mut [u8]) {
        let (no_contact, no_cookie) = Default::default();
        let (operation, fields) = match *self {
            Self::Data => (DATA, None),
            Self::Hail => (HAIL, None),
            Self::Control(Control::Request) => (REQUEST, Some((no_contact, no_cookie))),
            Self::Control(Control::Offer(contact)) => (OFFER, Some((contact, no_cookie))),
            Self::Control(Control::Receipt(contact, cookie)) => (RECEIPT, Some((contact, cookie))),
            Self::Control(Control::Withdrawal(cookie)) => (WITHDRAWAL, Some((no_contact, cookie))),
        };
        let mut writer = Writer(bytes);
        writer.put(TAG).put([VERSION, operation, 0, 0]);
        if let Some((contact, Cookie(cookie))) = fields {
            writer.put(contact.emit()).put(cookie.to_be_bytes());
        }
    }
}

/// What a UD send carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A program's bytes.
    Data,
    /// The sender's [`Contact`], padded to the largest size that it means to send.
    Probe,
}

/// The start of a UD send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UdHeader {
    /// What follows.
    pub kind: Kind,
    /// The sender's address and port, as it claims them. There is no scope.
    pub source: SocketAddr,
    /// The receiver's port.
    pub port: u16,
    /// From the receiver's offer.
    pub cookie: Cookie,
}

impl UdHeader {
    /// The length of the header of a sender with this address.
    pub const fn wire_len(source: IpAddr) -> usize {
        match source {
            IpAddr::V4(_) => 24,
            IpAddr::V6(_) => 36,
        }
    }

    /// Returns the header, and what follows it.
    pub fn parse(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let mut reader = Reader(bytes);
        let kind = match operation(&mut reader)? {
            DATA => Kind::Data,
            PROBE => Kind::Probe,
            _ => return None,
        };
        let [ip_version, _reserved] = reader.bytes().ok()?;
        let (source_port, port) = (reader.u16().ok()?, reader.u16().ok()?);
        let cookie = Cookie(reader.u64().ok()?);
        let ip = match ip_version {
            4 => IpAddr::from(reader.bytes::<4>().ok()?),
            // An IPv4 address has one spelling.
            6 => Some(IpAddr::from(reader.bytes::<16>().ok()?))
                .filter(|ip| ip.to_canonical().is_ipv6())?,
            _ => return None,
        };
        Some((Self { kind, source: SocketAddr::new(ip, source_port), port, cookie }, reader.0))
    }

    /// Fills the first [`Self::wire_len`] bytes.
    pub fn emit(&self, bytes: &mut [u8]) {
        let operation = if self.kind == Kind::Data { DATA } else { PROBE };
        let mut writer = Writer(bytes);
        writer
            .put(TAG)
            .put([VERSION, operation, if self.source.is_ipv4() { 4 } else { 6 }, 0])
            .put(self.source.port().to_be_bytes())
            .put(self.port.to_be_bytes())
            .put(self.cookie.0.to_be_bytes());
        match self.source.ip() {
            IpAddr::V4(ip) => writer.put(ip.octets()),
            IpAddr::V6(ip) => writer.put(ip.octets()),
        };
    }
}
