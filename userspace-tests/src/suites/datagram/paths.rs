//! Which way datagrams go, and how a sender finds a peer that has changed.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, SocketAddrV6};
use std::time::Duration;

use socket2::SockAddr;

use super::pair;
use crate::fixture::datagram::{Port, Protocol::*, MOST_ON_UD};
use crate::fixture::launch::run;
use crate::fixture::network::{spare_address, Undo};
use crate::fixture::{eventually, pattern, set_int_option, Side};
use crate::suites::differential::sys::{connect, poll};
use crate::testbed::errno;
use crate::Registry;

pub fn register(tests: &mut Registry) {
    let mut add = |name: &str, body: fn()| {
        tests.add(format!("datagram::paths::{name}"), body).rxe_only();
    };
    add("by_size", by_size);
    add("one_exchange_serves_both", one_exchange_serves_both);
    add("restarted_peer", || restarted_peer(false));
    add("silently_restarted_peer", || restarted_peer(true));
    add("peer_restarted_under_a_busy_sender", busy_sender);
    add("closed_peer", closed_peer);
    add("better_match", better_match);
    add("send_and_close", send_and_close);
    add("full_receiver", full_receiver);
    add("full_sender", full_sender);
    add("control_messages_raise_no_error", control_messages_raise_no_error);
    tests.add("datagram::paths::several_addresses", several_addresses).rxe_only().exclusive();
    tests.add("datagram::paths::iwarp_stays_on_udp", iwarp_stays_on_udp).siw_only();
    tests.add("datagram::paths::refusals", refusals);
}

/// The first datagram goes over UDP, and so does whatever exceeds the path's MTU.
fn by_size() {
    for ipv6 in [false, true] {
        let ((a, b), most) = (pair(ipv6), MOST_ON_UD[usize::from(ipv6)]);
        assert_eq!(a.pass(b"first", &b, b.address()), (a.address(), false));
        for size in [0, 1, 300, most] {
            let bytes = pattern::bytes(3, size);
            eventually("that size to go by UD send", || a.pass(&bytes, &b, b.address()).1);
        }
        assert!(!a.pass(&pattern::bytes(4, most + 1), &b, b.address()).1);
        let limit = if ipv6 { 65527 } else { 65507 } - crate::abi::SDP_DGRAM_HEADER as usize;
        a.pass(&pattern::bytes(5, limit), &b, b.address());
        assert_eq!(errno(a.send_to(&vec![0; limit + 1], b.address())), libc::EMSGSIZE);
    }
}

/// The receiver gets a lease without sending. It does not renew that, so a slow guest can miss it,
/// and then looks at another pair.
fn one_exchange_serves_both() {
    eventually("a receiver to have a lease", || {
        let (a, b) = pair(false);
        a.warm(&b, b.address());
        (0..20).any(|_| a.pass(b"", &b, b.address()).1 && b.row()["transport"] == "ud")
    });
}

/// The sender never receives a datagram. A socket that is shut for writing cannot say goodbye.
fn restarted_peer(silently: bool) {
    let (a, b) = pair(false);
    let address = b.address();
    a.warm(&b, address);
    if silently {
        drop(b.options().shutdown(Shutdown::Write));
    }
    drop(b);
    let b = Side::B.run(|| Sdp.bind(address));
    if silently {
        // No lease outlasts this, so the very next datagram arrives.
        std::thread::sleep(Duration::from_secs(2));
    } else {
        eventually("the withdrawal", || a.row()["transport"] == "udp");
    }
    assert!(!a.pass(b"again", &b, address).1);
    a.warm(&b, address);
    assert_eq!(a.count("udp_rx+ud_rx"), 0);
}

/// The sender goes on using its lease on a queue pair that has gone, and the renewal ends that.
fn busy_sender() {
    let (a, b) = pair(false);
    let address = b.address();
    a.warm(&b, address);
    drop(b.options().shutdown(Shutdown::Write));
    drop(b);
    let (b, start) = (Side::B.run(|| Sdp.bind(address)), std::time::Instant::now());
    a.reach(&b, address, "ud_rx");
    println!("on UD again after {:?}", start.elapsed());
}

/// UD sends bring no ICMP error, but the datagrams that follow them over UDP do.
fn closed_peer() {
    let (a, b) = pair(true);
    a.connect(b.address()).unwrap();
    a.warm(&b, b.address());
    drop(b);
    eventually("a refusal", || {
        a.send(b"x").is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    });
}

/// A server answers a client from a new socket on the same port, as those of DTLS and QUIC do.
fn better_match() {
    let share = |address: SocketAddr| {
        let port = Side::B.run(|| Sdp.open(false)).unwrap();
        port.options().set_reuse_address(true).unwrap();
        port.options().bind(&address.into()).unwrap();
        port
    };
    let (client, listener) = (Sdp.on(Side::A, false), Sdp.on(Side::B, false));
    let address = listener.address();
    listener.options().set_reuse_address(true).unwrap();
    client.warm(&listener, address);
    let session = share(address);
    session.connect(client.address()).unwrap();
    // Those on their way come to the old socket, as if they had come a moment sooner.
    let (mut sent, mut received) = (0, 0);
    eventually("the new socket to get the flow, and none to be lost", || {
        if session.count("ud_rx") == 0 {
            sent += client.send_to(b"x", address).unwrap();
        }
        received += listener.drain().len() + session.drain().len();
        session.count("ud_rx") > 0 && received == sent
    });
    client.pass(b"for the session", &session, address);
    assert!(listener.drain().is_empty());
}

fn send_and_close() {
    let b = Sdp.on(Side::B, false);
    for _ in 0..5 {
        let a = Sdp.on(Side::A, false);
        a.warm(&b, b.address());
        (0..12).for_each(|byte| assert_eq!(a.send_to(&[byte; 2000], b.address()).unwrap(), 2000));
        drop(a);
        let mut received: Vec<_> = (0..12).map(|_| b.next().0).collect();
        received.sort();
        assert!(received.into_iter().eq((0..12).map(|byte| vec![byte; 2000])));
    }
}

/// Nobody reads, so the module's worker fills the buffer. The lease is renewed all the same.
fn full_receiver() {
    let (a, b) = pair(false);
    b.options().set_recv_buffer_size(8192).unwrap();
    a.warm(&b, b.address());
    let (mut sent, start) = (a.count("ud_tx+udp_tx"), std::time::Instant::now());
    let mut send = || {
        a.send_to(&[7; 1000], b.address()).unwrap();
        sent += 1;
        eventually("the datagram to be counted", || b.count("ud_rx+udp_rx+drops") == sent);
    };
    (0..20).for_each(|_| send());
    assert!(b.count("drops") > 0 && (8192..=16384).contains(&b.count("rx_queue")));
    eventually("a later lease", || {
        send();
        start.elapsed() > Duration::from_secs(2) && a.row()["transport"] == "ud"
    });
    assert!(b.drain().iter().all(|bytes| *bytes == [7; 1000]));
}

/// A sender that outruns its device is made to wait, and is woken.
fn full_sender() {
    let (a, b) = pair(false);
    a.options().set_send_buffer_size(0).unwrap();
    a.connect(b.address()).unwrap();
    for is_blocking in [true, false] {
        a.set_nonblocking(!is_blocking).unwrap();
        let goal = a.count("ud_tx") + 200;
        eventually("enough to go by UD send", || {
            for _ in 0..100 {
                if let Err(error) = a.send(&[0; 4000]) {
                    assert_eq!((is_blocking, error.raw_os_error()), (false, Some(libc::EAGAIN)));
                    assert_eq!(poll(&a, libc::POLLOUT, Duration::from_secs(60)), libc::POLLOUT);
                }
            }
            a.count("ud_tx") >= goal
        });
    }
}

/// The receiver answers a sender that has gone. The ICMP error for that is not its program's.
fn control_messages_raise_no_error() {
    let (b, plain) = (Sdp.on(Side::B, false), Udp.on(Side::A, false));
    set_int_option(&b.options(), libc::SOL_IP, libc::IP_RECVERR, 1).unwrap();
    // Being connected elsewhere, it refuses the offer.
    plain.connect((Side::B.ipv4(), 9)).unwrap();
    let refusals = || {
        let table = Side::B.proc_net("snmp");
        let mut rows =
            table.lines().filter(|row| row.starts_with("Icmp:")).map(str::split_whitespace);
        let column = rows.next().unwrap().position(|name| name == "InDestUnreachs").unwrap();
        rows.next().unwrap().nth(column).unwrap().parse::<u64>().unwrap()
    };
    let before = refusals();
    eventually("offers to be refused", || {
        plain.send_to(&super::forged::over_udp(super::forged::HAIL, b"x"), b.address()).unwrap();
        assert_eq!(b.next().0, b"x");
        refusals() >= before + 2
    });
    assert!(b.take_error().unwrap().is_none());
}

/// One socket on the wildcard has a queue pair for each address that it is reached at.
fn several_addresses() {
    super::await_no_queue_pairs();
    let (spare, _undo) = spare_address(77);
    let link_local = |side: Side| Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0x77, side as u16 + 1);
    let _undo = Side::BOTH.map(|side| {
        let address = format!("{}/64 dev {}", link_local(side), side.link());
        run(side, &format!("ip address add {address} nodad"));
        Undo::by(side, format!("ip address delete {address}"))
    });
    let scope = Side::A.run(|| nix::net::if_::if_nametoindex(Side::A.link())).unwrap();
    let server = Side::B.run(|| Sdp.bind((Ipv6Addr::UNSPECIFIED, 0)));
    let port = server.address().port();
    let targets: [SocketAddr; 4] = [
        Side::B.address(false, port),
        (spare.ip(), port).into(),
        Side::B.address(true, port),
        SocketAddrV6::new(link_local(Side::B), port, 0, scope).into(),
    ];
    let clients = targets.map(|to| Side::A.run(|| Sdp.open(to.is_ipv6())).unwrap());
    let each = || clients.iter().zip(targets);
    each().for_each(|(client, to)| _ = client.warm(&server, to));
    assert_eq!(Side::B.stats()["dgram_queue_pairs"], 4);
    clients[3].warm_both_ways(&server, targets[3]);

    // A flood at one address does not keep the others from being served.
    server.options().set_recv_buffer_size(1 << 20).unwrap();
    for round in 0..5u8 {
        each().for_each(|(client, to)| _ = client.warm(&server, to));
        (0..14).for_each(|_| drop(clients[0].send_to(b"flood", targets[0])));
        each().skip(1).for_each(|(client, to)| drop(client.send_to(&[round], to)));
        let received: Vec<_> = (0..17).map(|_| server.next().0).collect();
        assert_eq!(received.iter().filter(|bytes| **bytes == [round]).count(), 3);
    }
}

fn iwarp_stays_on_udp() {
    let (a, b) = pair(false);
    for size in [0, 64, 9000].repeat(20) {
        assert!(!a.pass(&pattern::bytes(6, size), &b, b.address()).1);
        assert!(!b.pass(b"answer", &a, a.address()).1);
    }
    assert_eq!((a.count("udp_tx"), Side::B.stats()["dgram_queue_pairs"]), (60, 0));
}

/// What these sockets lack fails plainly.
fn refusals() {
    let open = |ipv6| -> Port { Side::A.run(|| Sdp.open(ipv6)).unwrap() };
    for group in
        ["255.255.255.255:9", "192.0.2.255:9", "224.0.0.1:9", "[ff02::1]:9", "[::ffff:224.0.0.1]:9"]
    {
        let group: SocketAddr = group.parse().unwrap();
        let port = open(group.is_ipv6());
        port.set_broadcast(true).unwrap();
        assert_eq!(errno(port.options().bind(&SockAddr::from(group))), libc::EOPNOTSUPP);
        assert_eq!(errno(port.send_to(b"x", group)), libc::EOPNOTSUPP);
        assert_eq!(errno(port.connect(group)), libc::EOPNOTSUPP);
    }
    let (v4, v6) = (open(false), open(true));
    assert_eq!(
        errno(v4.join_multicast_v4(&Ipv4Addr::new(224, 1, 1, 1), &Side::A.ipv4())),
        libc::EOPNOTSUPP
    );
    assert_eq!(errno(v6.join_multicast_v6(&"ff05::5".parse().unwrap(), 0)), libc::EOPNOTSUPP);
    for (level, name) in [
        (libc::SOL_UDP, libc::UDP_SEGMENT),
        (libc::SOL_UDP, libc::UDP_GRO),
        (libc::SOL_UDP, libc::UDP_ENCAP),
        (libc::SOL_IPV6, libc::IPV6_ADDRFORM),
        (libc::SOL_SOCKET, libc::SO_ATTACH_BPF),
    ] {
        assert_eq!(errno(set_int_option(&v6.options(), level, name, 2)), libc::ENOPROTOOPT);
    }
    let in_sdps_family = [[27, 0, 0, 9], Side::B.ipv4().octets(), [0; 4], [0; 4]];
    assert_eq!(errno(connect(&v4, in_sdps_family.as_flattened())), libc::EAFNOSUPPORT);
}
