//! What a data centre's network asks of RDMA traffic: its class, and its VLAN.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr};

use libc::{IPV6_TCLASS, IP_TOS, SOL_IP, SOL_IPV6};
use socket2::Socket;

use crate::fixture::datagram::Protocol;
use crate::fixture::network::{run, Undo};
use crate::fixture::{eventually, local_address, output, parameter, pattern, set_int_option};
use crate::fixture::{Side, Status, Transport};
use crate::Registry;

const BYTES: usize = 20_000;
const DATAGRAMS: usize = 10;
/// Traffic classes, whose upper six bits are the DSCP.
const OWN: u8 = 26 << 2;
const DEFAULT: u8 = 10 << 2;

#[derive(Clone, Copy)]
enum Kind {
    Stream(Transport),
    Datagram,
}

pub fn register(tests: &mut Registry) {
    let kinds = [
        ("native", Kind::Stream(Transport::Sdp)),
        ("upgraded", Kind::Stream(Transport::Strict)),
        ("datagram", Kind::Datagram),
    ];
    for (name, kind) in kinds {
        let mut add = |subject: &str, test: fn(Kind)| {
            let test = tests.add(format!("network::{subject}::{name}"), move || test(kind));
            test.exclusive().rxe_only().stock_only();
        };
        add("traffic_class", traffic_class);
        add("vlan", vlan);
    }
}

/// Counts the bytes of the RoCE packets that arrive at both sides and match an nftables expression.
struct Meter([Undo; 2]);

impl Meter {
    fn new(matching: &str) -> Self {
        let chain = "chain input { type filter hook input priority 0 ;";
        let table = format!("{chain} udp dport 4791 {matching} counter ; }} ;");
        Self(Side::BOTH.map(|side| {
            run(side, &format!("nft table inet tally {{ {table} }}"));
            Undo::by(side, "nft delete table inet tally")
        }))
    }

    fn assert_each_saw(self, least: usize) {
        for side in Side::BOTH {
            let table = output(side.command("nft").args(["list", "table", "inet", "tally"]));
            let mut words = table.split_whitespace().skip_while(|&word| word != "bytes");
            let bytes: usize = words.nth(1).expect(&table).parse().expect(&table);
            assert!(bytes >= least, "{side:?} saw {bytes} bytes of {least}");
        }
        drop(self.0);
    }
}

/// Moves at least [`BYTES`] each way over RDMA, with a class of the program's own if it is not 0.
fn converse(kind: Kind, [near, far]: [IpAddr; 2], class: u8) {
    let (level, name) = if far.is_ipv6() { (SOL_IPV6, IPV6_TCLASS) } else { (SOL_IP, IP_TOS) };
    let classify = |socket: &Socket| set_int_option(socket, level, name, class.into()).unwrap();
    let bytes = pattern::bytes(1, BYTES);
    match kind {
        Kind::Stream(transport) => {
            let listener = transport.listener_at(Side::B, SocketAddr::new(far, 0));
            let client = transport.socket(Side::A, far.is_ipv6());
            classify(&client);
            client.connect(&local_address(&listener).into()).unwrap();
            let server = listener.accept().unwrap().0;
            for (mut from, mut to) in [(&client, &server), (&server, &client)] {
                let mut received = vec![0; BYTES];
                from.write_all(&bytes).and_then(|()| to.read_exact(&mut received)).unwrap();
                assert!(received == bytes && Status::of(to).rdma_received == BYTES);
            }
        }
        Kind::Datagram => {
            let a = Side::A.run(|| Protocol::Sdp.bind((near, 0)));
            let b = Side::B.run(|| Protocol::Sdp.bind((far, 0)));
            [&a, &b].into_iter().for_each(|port| classify(&port.options()));
            for (from, to) in [(&a, &b), (&b, &a)] {
                for part in bytes.chunks(BYTES / DATAGRAMS) {
                    eventually("a UD send", || from.pass(part, to, to.address()).1);
                }
            }
        }
    }
    eventually("the queue pairs to go", || {
        let stats = Side::BOTH.map(Side::stats);
        stats.iter().all(|stats| stats["connections"] + stats["dgram_queue_pairs"] == 0)
    });
}

fn traffic_class(kind: Kind) {
    let _default = parameter("traffic_class", DEFAULT);
    for (family, ipv6) in [("ip", false), ("ip6", true)] {
        for (asked, expected) in [(OWN, OWN), (0, DEFAULT)] {
            let meter = Meter::new(&format!("{family} dscp {}", expected >> 2));
            converse(kind, Side::BOTH.map(|side| side.address(ipv6, 0).ip()), asked);
            meter.assert_each_saw(BYTES);
        }
    }
}

fn vlan(kind: Kind) {
    let addresses = [1, 2].map(|host| IpAddr::from([198, 51, 100, host]));
    let _links = [(Side::A, addresses[0]), (Side::B, addresses[1])].map(|(side, address)| {
        run(side, &format!("ip link add link {} name tagged up type vlan id 42", side.link()));
        run(side, &format!("ip address add {address}/24 dev tagged"));
        Undo::by(side, "ip link delete tagged")
    });
    for (side, address) in Side::BOTH.into_iter().zip(addresses) {
        eventually("the device to learn the address", || {
            let mut shown = side.command("ibv_devinfo");
            output(shown.args(["-v", "-d", side.device()])).contains(&format!("::ffff:{address}"))
        });
    }
    let meter = Meter::new("iifname tagged");
    converse(kind, addresses, 0);
    meter.assert_each_saw(BYTES);
}
