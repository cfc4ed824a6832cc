// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Reads the RoCEv2 packets of a capture, which may be cut short.

use etherparse::{LaxNetSlice, LaxSlicedPacket, TransportSlice};
use pcap_file::pcap::PcapReader;
use pcap_file::{DataLink, TsResolution};
use sdp_protocol::wire::{HELLO_ACK_LEN, HELLO_LEN};
use sdp_protocol::{Instant, Remote};
use std::collections::HashSet;
use std::error::Error;
use std::net::IpAddr;

const ROCE_PORT: u16 = 4791;
const UDP_LEN: usize = 8;
const BTH_LEN: usize = 12;
const IETH_LEN: usize = 4;
const ICRC_LEN: usize = 4;

const SEND_FIRST: u8 = 0x00;
const SEND_ONLY: u8 = 0x04;
const READ_REQUEST: u8 = 0x0c;
const READ_RESPONSE_LAST: u8 = 0x0f;
const READ_RESPONSE_ONLY: u8 = 0x10;
const ACKNOWLEDGE: u8 = 0x11;
const SEND_ONLY_WITH_INVALIDATE: u8 = 0x17;
const UD_SEND_ONLY: u8 = 0x64;

/// Offsets in a UD packet's payload, which is a DETH and a MAD.
const MAD_ATTRIBUTE: usize = 8 + 16;
const REQ_PRIVATE_DATA: usize = 8 + 24 + 140;
const REP_PRIVATE_DATA: usize = 8 + 24 + 36;
const CM_REQ: u64 = 0x10;
const CM_REP: u64 = 0x13;

#[derive(Debug, PartialEq, Eq)]
pub enum Content {
    /// The private data of a REQ.
    Request(Vec<u8>),
    /// The private data of a REP.
    Reply(Vec<u8>),
    /// A whole message, with zeros for what the packet does not hold.
    Send(Vec<u8>),
    Read(Remote),
    /// The last packet of a Read's response.
    ReadResponse,
    /// A NAK that ends the connection.
    FatalNak,
    Other,
}

#[derive(Debug)]
pub struct Packet {
    /// Its number, as Wireshark counts.
    pub frame: usize,
    pub time: Instant,
    pub source: IpAddr,
    pub psn: u32,
    pub content: Content,
}

/// Returns the RoCEv2 packets of a `.pcap` file, without retransmissions.
pub fn read(file: &[u8]) -> Result<Vec<Packet>, Box<dyn Error>> {
    let mut reader = PcapReader::new(file)?;
    if reader.header().datalink != DataLink::ETHERNET {
        return Err("not a capture of Ethernet".into());
    }
    let per_microsecond = match reader.header().ts_resolution {
        TsResolution::MicroSecond => 1,
        TsResolution::NanoSecond => 1000,
    };
    let (mut packets, mut seen, mut frame) = (Vec::new(), HashSet::new(), 0);
    // `next_packet` refuses a packet that was cut.
    while let Some(record) = reader.next_raw_packet().transpose()? {
        frame += 1;
        let sliced = LaxSlicedPacket::from_ethernet(&record.data)?;
        let (source, udp) = match (sliced.net, sliced.transport) {
            (Some(LaxNetSlice::Ipv4(ip)), Some(TransportSlice::Udp(udp))) => {
                (ip.header().source_addr().into(), udp)
            }
            (Some(LaxNetSlice::Ipv6(ip)), Some(TransportSlice::Udp(udp))) => {
                (ip.header().source_addr().into(), udp)
            }
            _ => continue,
        };
        if udp.destination_port() != ROCE_PORT {
            continue;
        }
        let (bth, content) = parse(udp.payload(), udp.length().into())
            .ok_or_else(|| format!("frame {frame} is too short"))?;
        // A NAK repeats a PSN, and the connection manager's packets have no reliable ones.
        let has_own_psn = ![ACKNOWLEDGE, UD_SEND_ONLY].contains(&bth.opcode);
        if !has_own_psn || seen.insert((source, bth)) {
            let fraction = u64::from(record.ts_frac / per_microsecond);
            let time = Instant(u64::from(record.ts_sec) * 1_000_000 + fraction);
            packets.push(Packet { frame, time, source, psn: bth.psn, content });
        }
    }
    Ok(packets)
}

/// The fields of the Base Transport Header that identify a packet.
#[derive(Clone, Copy, Hash, PartialEq, Eq)]
struct Bth {
    opcode: u8,
    queue_pair: u32,
    psn: u32,
}

/// A big-endian field.
fn field(bytes: &[u8], offset: usize, len: usize) -> Option<u64> {
    let bytes = bytes.get(offset..offset + len)?;
    Some(bytes.iter().fold(0, |value, &byte| (value << 8) | u64::from(byte)))
}

/// Parses what was captured of the payload of a UDP datagram whose whole length is `udp_len`.
fn parse(bytes: &[u8], udp_len: usize) -> Option<(Bth, Content)> {
    let (queue_pair, psn) = (field(bytes, 5, 3)? as u32, field(bytes, 9, 3)? as u32);
    let (opcode, padding) = (bytes[0], usize::from((bytes[1] >> 4) & 3));
    let len = udp_len.checked_sub(UDP_LEN + BTH_LEN + padding + ICRC_LEN)?;
    let mut body = bytes[BTH_LEN..].to_vec();
    body.resize(len, 0);
    let private_data = |offset: usize, len| body.get(offset..offset + len).map(<[u8]>::to_vec);
    let content = match opcode {
        SEND_FIRST => {
            // Only the BSDH says how much the later packets bring.
            body.resize(field(&body, 4, 4)? as usize, 0);
            Content::Send(body)
        }
        SEND_ONLY => Content::Send(body),
        SEND_ONLY_WITH_INVALIDATE => Content::Send(body.get(IETH_LEN..)?.to_vec()),
        READ_REQUEST => Content::Read(Remote {
            address: field(&body, 0, 8)?,
            key: field(&body, 8, 4)? as u32,
            len: field(&body, 12, 4)? as u32,
        }),
        READ_RESPONSE_LAST | READ_RESPONSE_ONLY => Content::ReadResponse,
        // The syndrome 0x60 is a NAK too, but only asks for a retransmission.
        ACKNOWLEDGE if (0x61..0x80).contains(body.first()?) => Content::FatalNak,
        UD_SEND_ONLY => match field(&body, MAD_ATTRIBUTE, 2)? {
            CM_REQ => Content::Request(private_data(REQ_PRIVATE_DATA, HELLO_LEN)?),
            CM_REP => Content::Reply(private_data(REP_PRIVATE_DATA, HELLO_ACK_LEN)?),
            _ => Content::Other,
        },
        _ => Content::Other,
    };
    Some((Bth { opcode, queue_pair, psn }, content))
}

#[cfg(test)]
mod tests {
    use super::*;
    use etherparse::PacketBuilder;
    use pcap_file::pcap::{PcapPacket, PcapWriter};
    use std::time::Duration;

    /// The captures at hand have neither a retransmission nor a Send with Invalidate.
    #[test]
    fn a_cut_and_repeated_send_with_invalidate_is_one_message() {
        let bth = [SEND_ONLY_WITH_INVALIDATE, 0, 0xff, 0xff, 0, 0, 0, 17, 0, 0, 0, 5];
        let payload = [&bth[..], &[9; IETH_LEN], &[1; 100], &[9; ICRC_LEN]].concat();
        let builder = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4([10; 4], [11; 4], 64);
        let mut frame = Vec::new();
        builder.udp(1, ROCE_PORT).write(&mut frame, &payload).unwrap();
        let cut = &frame[..frame.len() - ICRC_LEN - 60];
        let mut writer = PcapWriter::new(Vec::new()).unwrap();
        for _ in 0..2 {
            writer.write_packet(&PcapPacket::new(Duration::ZERO, frame.len() as u32, cut)).unwrap();
        }
        let packets = read(&writer.into_writer()).unwrap();
        let contents: Vec<_> = packets.into_iter().map(|packet| packet.content).collect();
        assert_eq!(contents, [Content::Send([&[1; 40][..], &[0; 60]].concat())]);
    }
}
