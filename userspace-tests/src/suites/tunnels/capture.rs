//! Payloads that can be recognised, and a packet capture that finds them in what a host sends.

use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::net::if_::if_nametoindex;
use nix::sys::socket::{recvfrom, setsockopt, sockopt, LinkAddr};
use socket2::{Domain, SockFilter, Socket, Type};

use crate::fixture::sys::option;
use crate::testbed::fabric::Host;

pub const PAYLOAD_LEN: usize = 600;
const SECRET: &[u8] = b"secret";
const ROCE_PORT: u16 = 4791;
const PACKET_STATISTICS: i32 = 6;

/// What the sockets of one case send.
pub fn payload(case: u16) -> Vec<u8> {
    [SECRET, &case.to_be_bytes()].concat().repeat(PAYLOAD_LEN / (SECRET.len() + 2))
}

/// What a frame on the link is, by its outermost headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outer {
    /// Not IP, but this Ethernet type.
    Ethernet(u16),
    /// Either version of IP, directly in either.
    IpInIp,
    /// IP with this other protocol.
    Ip(u8),
    /// UDP to this port.
    Udp(u16),
    /// Anything for the Ethernet address of [`GATEWAY`].
    Gateway,
}

pub const ROCE: Outer = Outer::Udp(ROCE_PORT);
/// How the Ethernet address of a second gateway begins.
const GATEWAY: [u8; 5] = [2, 0, 0, 0, 0];

impl Outer {
    fn of(frame: &[u8]) -> Self {
        let number = |at: usize| u16::from_be_bytes([frame[at], frame[at + 1]]);
        let (protocol, transport) = match number(12) {
            _ if frame.starts_with(&GATEWAY) => return Self::Gateway,
            0x0800 => (frame[23], 14 + usize::from(frame[14] & 15) * 4),
            0x86dd => (frame[20], 54),
            other => return Self::Ethernet(other),
        };
        match i32::from(protocol) {
            libc::IPPROTO_UDP => Self::Udp(number(transport + 2)),
            libc::IPPROTO_IPIP | libc::IPPROTO_IPV6 => Self::IpInIp,
            _ => Self::Ip(protocol),
        }
    }
}

/// Something long enough for a payload that a host gave to one of its interfaces.
pub struct Frame {
    /// `None` for any other interface than the link.
    pub outer: Option<Outer>,
    /// The case whose payload it shows in clear.
    pub case: Option<u16>,
}

pub struct Capture {
    socket: Socket,
    link: usize,
}

impl Capture {
    pub fn start(host: &Host) -> Self {
        let everything = i32::from((libc::ETH_P_ALL as u16).to_be());
        let open = || Socket::new(Domain::PACKET, Type::RAW.nonblocking(), Some(everything.into()));
        let socket = host.run(open).expect("a packet socket");
        socket.attach_filter(&outgoing()).unwrap();
        setsockopt(&socket, sockopt::RcvBufForce, &(64 << 20)).unwrap();
        Self { socket, link: host.run(|| if_nametoindex(host.link.as_str())).unwrap() as usize }
    }

    /// The frames so far, of which none may have been missed.
    pub fn frames(&self) -> Vec<Frame> {
        let (mut frames, mut buffer) = (Vec::new(), vec![0; 1 << 16]);
        loop {
            let (length, from) = match recvfrom::<LinkAddr>(self.socket.as_raw_fd(), &mut buffer) {
                Err(Errno::EAGAIN) => break,
                result => result.expect("reading the capture"),
            };
            let bytes = &buffer[..length];
            let is_on_link = from.expect("an interface").ifindex() == self.link;
            let secret = bytes.windows(SECRET.len() + 2).find(|part| part.starts_with(SECRET));
            let case = secret.map(|part| u16::from_be_bytes(*part.last_chunk().unwrap()));
            if case.is_some() || length >= PAYLOAD_LEN {
                frames.push(Frame { outer: is_on_link.then(|| Outer::of(bytes)), case });
            }
        }
        let mut counts = [0; 8];
        option(&self.socket, libc::SOL_PACKET, PACKET_STATISTICS, &mut counts).unwrap();
        assert_eq!(counts[4..], [0; 4], "the capture has dropped frames");
        frames
    }
}

/// A filter for the frames that leave. Those that arrive are in the other host's capture.
fn outgoing() -> [SockFilter; 4] {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, SKF_AD_OFF, SKF_AD_PKTTYPE};
    [
        SockFilter::new((BPF_LD | BPF_ABS) as u16, 0, 0, (SKF_AD_OFF + SKF_AD_PKTTYPE) as u32),
        SockFilter::new((BPF_JMP | BPF_JEQ) as u16, 0, 1, libc::PACKET_OUTGOING.into()),
        SockFilter::new(BPF_RET as u16, 0, 0, u32::MAX),
        SockFilter::new(BPF_RET as u16, 0, 0, 0),
    ]
}
