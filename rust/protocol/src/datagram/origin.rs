// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What the network itself says of a packet.

use super::super::wire::cursor::{Reader, Writer};
use core::net::IpAddr;

/// The room that a device takes at the start of every UD receive, for the packet's own header.
pub const GRH_LEN: usize = 40;
const IPV4_LEN: usize = 20;
const UDP: u8 = 17;

/// The kind of header in that room. InfiniBand's global route header is laid out as IPv6's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    /// In the last 20 bytes.
    Ipv4,
    /// In all of them. RoCE's first version spells IPv4 addresses as mapped ones.
    Ipv6,
}

/// The fields of an IP header that a program can ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    /// The sender's address.
    pub source: IpAddr,
    /// The address that it sent to.
    pub destination: IpAddr,
    /// Or time to live.
    pub hop_limit: u8,
    /// Or type of service.
    pub traffic_class: u8,
}

impl Origin {
    /// Reads the start of a UD receive.
    pub fn parse(network: Network, room: &[u8]) -> Option<Self> {
        match network {
            Network::Ipv4 => Self::parse_header(network, room.get(GRH_LEN - IPV4_LEN..)?),
            Network::Ipv6 => Self::parse_header(network, room),
        }
    }

    /// Reads a bare header.
    pub fn parse_header(network: Network, header: &[u8]) -> Option<Self> {
        let mut reader = Reader(header);
        let (source, destination, hop_limit, traffic_class): (IpAddr, IpAddr, _, _) = match network
        {
            Network::Ipv4 => {
                let [_, class, .., hop_limit, _, _, _] = reader.bytes::<12>().ok()?;
                let source = reader.bytes::<4>().ok()?.into();
                (source, reader.bytes::<4>().ok()?.into(), hop_limit, class)
            }
            Network::Ipv6 => {
                let [high, low, .., hop_limit] = reader.bytes::<8>().ok()?;
                let source = reader.bytes::<16>().ok()?.into();
                (source, reader.bytes::<16>().ok()?.into(), hop_limit, (high << 4) | (low >> 4))
            }
        };
        let [source, destination] = [source, destination].map(|ip| ip.to_canonical());
        Some(Self { source, destination, hop_limit, traffic_class })
    }

    /// Writes the header of a UDP datagram with these fields, less its lengths and its checksum,
    /// and returns its kind and its length. Both addresses are of one family.
    pub fn emit(&self, header: &mut [u8; GRH_LEN]) -> Option<(Network, usize)> {
        let (mut writer, class) = (Writer(header), self.traffic_class);
        match (self.source, self.destination) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                writer.put([0x45, class, 0, 0, 0, 0, 0, 0, self.hop_limit, UDP, 0, 0]);
                writer.put(source.octets()).put(destination.octets());
                Some((Network::Ipv4, IPV4_LEN))
            }
            (IpAddr::V6(source), IpAddr::V6(destination)) => {
                writer.put([0x60 | (class >> 4), class << 4, 0, 0, 0, 0, UDP, self.hop_limit]);
                writer.put(source.octets()).put(destination.octets());
                Some((Network::Ipv6, GRH_LEN))
            }
            _ => None,
        }
    }
}
