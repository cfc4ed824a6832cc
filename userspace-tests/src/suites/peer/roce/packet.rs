//! RoCEv2 packets over IPv4: the base transport header and the invariant CRC.

use crate::fixture::set_int_option;
use crate::suites::peer::link::{field, set_field};
use socket2::{Domain, Socket, Type};
use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};

const UDP_PORT: u16 = 4791;
const HEADER: usize = 12;

/// Packet sequence numbers have 24 bits.
pub const PSN_MASK: u32 = 0xff_ffff;

/// The flag that asks for a wake-up.
pub const SOLICITED: u8 = 0x80;

pub struct Packet {
    pub opcode: u8,
    pub queue_pair: u32,
    pub psn: u32,
    /// Extended headers and payload.
    pub body: Vec<u8>,
}

/// A UDP socket that exchanges packets with one RDMA device.
pub struct Tunnel {
    socket: UdpSocket,
    pub local: Ipv4Addr,
    pub remote: Ipv4Addr,
}

impl Tunnel {
    /// The calling thread's namespace must have no soft-RoCE device, which would own the port.
    pub fn open(local: Ipv4Addr, remote: Ipv4Addr) -> Tunnel {
        let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).unwrap();
        // The CRC covers the IP header. Unconnected and unfragmentable, its identification is 0.
        set_int_option(&socket, libc::SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO).unwrap();
        // The peer never retransmits, so it must not drop either.
        set_int_option(&socket, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, 32 << 20).unwrap();
        socket.bind(&SocketAddrV4::new(local, UDP_PORT).into()).unwrap();
        Tunnel { socket: socket.into(), local, remote }
    }

    pub fn send(&self, opcode: u8, queue_pair: u32, psn: u32, body: &[u8]) {
        self.send_with(0, opcode, queue_pair, psn, body);
    }

    pub fn send_with(&self, flags: u8, opcode: u8, queue_pair: u32, psn: u32, body: &[u8]) {
        let padding = body.len().next_multiple_of(4) - body.len();
        let mut packet = [&[0; HEADER], body, &[0; 3][..padding]].concat();
        packet[0] = opcode;
        packet[1] = flags | ((padding as u8) << 4);
        set_field(&mut packet, 2, 2, 0xffff_u16); // The default partition.
        set_field(&mut packet, 5, 3, queue_pair);
        set_field(&mut packet, 9, 3, psn);
        packet.extend(self.crc(&packet).to_le_bytes());
        // This fails once the link is gone, which is just a lost packet.
        let _ = self.socket.send_to(&packet, (self.remote, UDP_PORT));
    }

    pub fn receive(&self) -> Packet {
        let mut bytes = [0; 4200];
        let length = self.socket.recv(&mut bytes).unwrap();
        let padding = usize::from((bytes[1] >> 4) & 3);
        Packet {
            opcode: bytes[0],
            queue_pair: field(&bytes, 5, 3) as u32,
            psn: field(&bytes, 9, 3) as u32,
            body: bytes[HEADER..length - 4 - padding].to_vec(),
        }
    }

    /// The CRC of the packet and its IP and UDP headers, with ones for the fields that may change.
    fn crc(&self, packet: &[u8]) -> u32 {
        let udp_length = 8 + packet.len() as u16 + 4;
        let mut ip = [0xff; 20];
        ip[0] = 0x45;
        set_field(&mut ip, 2, 2, 20 + udp_length);
        set_field(&mut ip, 4, 4, 0x4000_u32); // Identification 0, don't fragment.
        ip[9] = 17;
        ip[12..16].copy_from_slice(&self.local.octets());
        ip[16..20].copy_from_slice(&self.remote.octets());
        let udp = [UDP_PORT, UDP_PORT, udp_length, 0xffff].map(u16::to_be_bytes).concat();
        crc32fast::hash(&[&[0xff; 8], &ip[..], &udp, &packet[..4], &[0xff], &packet[5..]].concat())
    }
}
