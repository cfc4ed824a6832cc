//! The module against a peer of our own, which writes every header by hand.
//!
//! It has no RDMA device, but speaks RoCEv2 on a UDP socket, and shares no code with the module.

use std::net::{Ipv4Addr, SocketAddr};
use std::thread::sleep;
use std::time::Duration;

use super::port_of;
use crate::fixture::datagram::{Port, Protocol::Udp};
use crate::fixture::eventually;
use crate::suites::peer::roce::packet::{Tunnel, SOLICITED};
use crate::testbed::add;
use crate::testbed::fabric::Fabric;
use crate::Registry;

const DATA: u8 = 0;
pub const HAIL: u8 = 1;
const REQUEST: u8 = 2;
const OFFER: u8 = 3;
const PROBE: u8 = 4;
const RECEIPT: u8 = 5;
const WITHDRAWAL: u8 = 6;

const COOKIE_LIFE: Duration = Duration::from_secs(6);

const UD_SEND: u8 = 0x64;
const Q_KEY: u32 = 0x0123_4567;
/// Our queue pair, and our cookie.
const CONTACT: [u8; 12] = *b"\0\0\x07\x07a cookie";

pub fn register(tests: &mut Registry) {
    add(tests, "datagram::forged::headers", || {
        let fabric = Fabric::without_devices();
        fabric.far.add_device();
        let (near, far) = (fabric.near.address, fabric.far.address);
        let (udp, tunnel) = fabric.near.run(|| (Udp.bind((near, 0)), Tunnel::open(near, far)));
        let peer = Peer { module: port_of(&fabric.far), udp, tunnel, fabric };
        peer.bad_headers_over_udp();
        peer.bad_sends();
        peer.bad_control_messages();
        peer.old_cookie();
    })
    .rxe_only();
}

pub fn over_udp(operation: u8, rest: &[u8]) -> Vec<u8> {
    [b"SDPd\x01", &[operation, 0, 0][..], rest].concat()
}

fn control(operation: u8, contact: &[u8], cookie: &[u8]) -> Vec<u8> {
    over_udp(operation, &[contact, cookie].concat())
}

fn over_ud(operation: u8, source: SocketAddr, port: u16, cookie: &[u8], rest: &[u8]) -> Vec<u8> {
    let SocketAddr::V4(source) = source else { panic!("the peer has only IPv4") };
    let ports = [source.port(), port].map(u16::to_be_bytes).concat();
    [b"SDPd\x01", &[operation, 4, 0][..], &ports, cookie, &source.ip().octets(), rest].concat()
}

struct Peer {
    /// The module's socket.
    module: Port,
    udp: Port,
    tunnel: Tunnel,
    fabric: Fabric,
}

impl Peer {
    fn tell(&self, bytes: &[u8]) {
        self.udp.send_to(bytes, self.module.address()).unwrap();
    }

    /// The rest of the next datagram that has this operation.
    fn hear(&self, operation: u8) -> Vec<u8> {
        let mut datagrams = std::iter::repeat_with(|| self.udp.next().0);
        datagrams.find(|bytes| bytes[5] == operation).unwrap().split_off(8)
    }

    /// A socket's contact. Since control messages are answered in order, the earlier ones have been.
    fn ask(&self, socket: &Port) -> Vec<u8> {
        self.udp.send_to(&control(REQUEST, &[0; 12], &[0; 8]), socket.address()).unwrap();
        self.hear(OFFER)[..12].to_vec()
    }

    fn send(&self, contact: &[u8], bytes: &[u8]) {
        let queue_pair = u32::from_be_bytes(contact[..4].try_into().unwrap());
        let body = [&Q_KEY.to_be_bytes(), &CONTACT[..4], bytes].concat();
        self.tunnel.send_with(SOLICITED, UD_SEND, queue_pair, 0, &body);
    }

    /// Runs `send`, whose packet must be counted under a label and not be delivered.
    #[track_caller]
    fn expect_drop(&self, label: &str, send: impl FnOnce()) {
        let before = self.fabric.far.count(label);
        send();
        eventually(label, || self.fabric.far.count(label) == before + 1);
        assert!(self.module.drain().is_empty());
    }

    fn bad_headers_over_udp(&self) {
        let good = over_udp(DATA, b"");
        for bad in [
            Vec::new(),
            b"a plain UDP peer".to_vec(),
            good[..7].to_vec(),
            [b"SDPd\x02", &good[5..]].concat(),
            control(PROBE, &CONTACT, &[0; 8]),
            control(99, &CONTACT, &[0; 8]),
            control(OFFER, &CONTACT, &[0; 7]),
            control(OFFER, b"\0\0\0\x01a cookie", &[0; 8]),
            control(OFFER, b"\0\xff\xff\xffa cookie", &[0; 8]),
        ] {
            self.expect_drop("dgram_bad_headers", || self.tell(&bad));
        }
        self.tell(&over_udp(DATA, b"good"));
        assert_eq!(self.module.next(), (b"good".into(), self.udp.address()));
    }

    fn bad_sends(&self) {
        let (contact, us, port) =
            (self.ask(&self.module), self.udp.address(), self.module.address().port());
        let (cookie, other) = (&contact[4..], port_of(&self.fabric.far));
        let others = self.ask(&other);
        let good = over_ud(DATA, us, port, cookie, b"good");
        let (elsewhere, other_port) =
            ((Ipv4Addr::LOCALHOST, us.port()).into(), (us.ip(), 53).into());
        for (label, bad) in [
            ("dgram_bad_headers", Vec::new()),
            ("dgram_bad_headers", good[..23].to_vec()),
            ("dgram_bad_headers", over_ud(OFFER, us, port, cookie, b"")),
            ("dgram_bad_headers", over_ud(PROBE, us, port, cookie, b"short")),
            ("dgram_wrong_sources", over_ud(DATA, elsewhere, port, cookie, b"")),
            ("dgram_misdirected", over_ud(DATA, other_port, port, cookie, b"")),
            ("dgram_misdirected", over_ud(DATA, us, port ^ 1, cookie, b"")),
            ("dgram_misdirected", over_ud(DATA, us, port, &[0; 8], b"")),
            // As if the other socket's queue pair number had been given to this one.
            ("dgram_misdirected", over_ud(DATA, us, other.address().port(), &others[4..], b"")),
        ] {
            self.expect_drop(label, || self.send(&contact, &bad));
        }
        self.send(&contact, &good);
        assert_eq!(self.module.next(), (b"good".into(), us));

        // As if the number had been given to the next socket on the same port.
        let address = other.address();
        drop(other);
        let heir = self.fabric.far.run(|| crate::fixture::datagram::Protocol::Sdp.bind(address));
        let (heirs, stale) =
            (self.ask(&heir), over_ud(DATA, us, address.port(), &others[4..], b""));
        self.expect_drop("dgram_misdirected", || self.send(&heirs, &stale));
        assert!(heir.drain().is_empty());
    }

    /// A new cookie comes only by UDP, so a peer that the firewall has shut out gets none.
    fn old_cookie(&self) {
        let (contact, port) = (self.ask(&self.module), self.module.address().port());
        let datagram = over_ud(DATA, self.udp.address(), port, &contact[4..], b"still here");
        self.send(&contact, &datagram);
        assert_eq!(self.module.next().0, b"still here");
        sleep(COOKIE_LIFE);
        self.expect_drop("dgram_misdirected", || self.send(&contact, &datagram));
    }

    /// Has the module send until it asks for our contact, and returns its probe.
    fn draw_probe(&self) -> Vec<u8> {
        eventually("the module to ask", || {
            self.module.send_to(b"x", self.udp.address()).unwrap();
            self.udp.drain().iter().any(|bytes| [HAIL, REQUEST].contains(&bytes[5]))
        });
        self.tell(&control(OFFER, &CONTACT, &[0; 8]));
        let mut packets = std::iter::repeat_with(|| self.tunnel.receive());
        let probe = packets.find(|packet| packet.body[8 + 5] == PROBE).unwrap();
        assert_eq!((probe.opcode, probe.queue_pair, probe.body.len()), (UD_SEND, 0x707, 8 + 4096));
        probe.body[8..].to_vec()
    }

    fn bad_control_messages(&self) {
        let has_lease = || {
            self.ask(&self.module);
            self.module.row()["transport"] == "ud"
        };
        let probe = self.draw_probe();
        let (header, theirs) = (&probe[..24], &probe[24..36]);
        assert_eq!(
            header,
            over_ud(PROBE, self.module.address(), self.udp.address().port(), &CONTACT[4..], b"")
        );
        self.tell(&control(RECEIPT, &CONTACT, b"a guess!"));
        self.tell(&control(RECEIPT, b"\0\0\x07\x08a cookie", &theirs[4..]));
        assert!(!has_lease());

        eventually("a lease that a forged withdrawal does not end", || {
            self.draw_probe();
            self.tell(&control(RECEIPT, &CONTACT, &theirs[4..]));
            self.tell(&control(WITHDRAWAL, &[0; 12], b"a guess!"));
            has_lease()
        });
        self.tell(&control(WITHDRAWAL, &[0; 12], &CONTACT[4..]));
        assert!(!has_lease());
    }
}
