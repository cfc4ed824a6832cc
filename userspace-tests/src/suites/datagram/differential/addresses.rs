//! Binding, connecting, and whose datagrams a socket gets.

use std::io::IoSlice;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::Duration;

use libc::*;
use nix::sys::socket::{sendmsg, ControlMessage, MsgFlags, SockaddrStorage};
use socket2::{Domain, Socket, Type};

use super::{Case, Run};
use crate::fixture::datagram::Port;
use crate::fixture::Side;
use crate::suites::differential::sys::{bind, connect, opt, poll, recvmsg};

pub const CASES: &[Case] = &[
    ("binding", binding),
    ("bad destinations", bad_destinations),
    ("wildcards", wildcards),
    ("connecting", connecting),
    ("refusal", refusal),
    ("dual stack", dual_stack),
    ("oneself", oneself),
    ("namespaces", namespaces),
];

const UNSPECIFIED: [u8; 16] = [0; 16];
/// Nothing binds a port below the ephemeral ones unless it names it.
const CLOSED_PORT: u16 = 9;

fn wildcard(ipv6: bool) -> SocketAddr {
    (if ipv6 { IpAddr::V6(Ipv6Addr::UNSPECIFIED) } else { Ipv4Addr::UNSPECIFIED.into() }, 0).into()
}

fn loopback(ipv6: bool) -> IpAddr {
    if ipv6 {
        Ipv6Addr::LOCALHOST.into()
    } else {
        Ipv4Addr::LOCALHOST.into()
    }
}

/// A socket's addresses, less the ports that the kernel chose.
fn names(port: &Port) -> impl std::fmt::Debug {
    (port.address().ip(), port.address().port() != 0, port.peer_addr().map(|peer| peer.ip()))
}

fn binding(run: &Run) {
    let (first, second) = (run.on(Side::B), run.open(Side::B));
    run.note((names(&first), names(&second)));
    run.note(first.options().bind(&wildcard(run.ipv6).into()));
    run.note(second.options().bind(&first.address().into()));
    run.note(second.options().bind(&Side::A.address(run.ipv6, 0).into()));
    run.note(second.options().bind(&Side::B.address(!run.ipv6, 0).into()));
    run.note((bind(&second, &[2, 0]), bind(&second, &[27; 28]), connect(&second, &[2])));
    for port in [&first, &second] {
        port.options().set_reuse_address(true).unwrap();
    }
    run.note(run.open(Side::B).options().bind(&first.address().into()));
    run.note(second.options().bind(&first.address().into()));
}

fn bad_destinations(run: &Run) {
    let port = run.open(Side::A);
    run.note(port.send(b"x"));
    run.note(names(&port));
    let unrouted = if run.ipv6 { "[2001:db8:dead::1]:9" } else { "203.0.113.1:9" };
    run.note(port.send_to(b"x", Side::B.address(run.ipv6, 0)));
    run.note((port.send_to(b"x", unrouted), port.connect(unrouted)));
    run.note(port.send_to(b"x", Side::B.address(!run.ipv6, CLOSED_PORT)));
}

/// Neither is bound to an address, and the server answers from the one that it names.
fn wildcards(run: &Run) {
    let (client, server) =
        (run.open(Side::A), Side::B.run(|| run.protocol.bind(wildcard(run.ipv6))));
    let to = Side::B.address(run.ipv6, server.address().port());
    run.prepare(&client, &server, to);
    run.deliver(&server, 1, || client.send_to(b"question", to));
    let (question, from) = server.next();
    run.note((question, from.ip(), from.port() == client.address().port(), names(&client)));

    let ipi_spec_dst = in_addr { s_addr: Side::B.ipv4().to_bits().to_be() };
    let v4 = in_pktinfo { ipi_ifindex: 0, ipi_spec_dst, ipi_addr: in_addr { s_addr: 0 } };
    let v6 =
        in6_pktinfo { ipi6_ifindex: 0, ipi6_addr: in6_addr { s6_addr: Side::B.ipv6().octets() } };
    let source = if run.ipv6 {
        ControlMessage::Ipv6PacketInfo(&v6)
    } else {
        ControlMessage::Ipv4PacketInfo(&v4)
    };
    let (answer, from) = ([IoSlice::new(b"answer")], SockaddrStorage::from(from));
    run.deliver(&client, 1, || {
        Ok(sendmsg(server.as_raw_fd(), &answer, &[source], MsgFlags::empty(), Some(&from))?)
    });
    run.note(client.next() == (b"answer".into(), to));
}

fn connecting(run: &Run) {
    // It keeps its port through a disconnect only if the program named that.
    let address = Side::B.address(run.ipv6, 7002);
    let server = Side::B.run(|| run.protocol.bind(address));
    let (friend, stranger) = (run.on(Side::A), run.on(Side::A));
    run.prepare(&friend, &server, address);
    run.prepare(&stranger, &server, address);
    run.deliver(&server, 1, || stranger.send_to(b"before", address));
    run.note((server.connect(friend.address()), names(&server)));
    stranger.send_to(b"unheard", address).unwrap();
    run.deliver(&server, 1, || friend.send_to(b"heard", address));
    run.note(server.drain());
    run.deliver(&stranger, 1, || server.send_to(b"elsewhere", stranger.address()));
    run.note(stranger.drain());

    run.note((connect(&server, &UNSPECIFIED), names(&server), server.send(b"x")));
    let third = run.on(Side::A);
    run.deliver(&server, 1, || third.send_to(b"after", address));
    run.note(server.drain().contains(&b"after".to_vec()));

    let unbound = run.open(Side::A);
    run.note((unbound.connect(address), names(&unbound)));
    run.prepare(&unbound, &server, address);
    run.note((connect(&unbound, &UNSPECIFIED), names(&unbound)));
    run.deliver(&server, 1, || unbound.send_to(b"anew", address));
    run.note(server.next().1.port() == unbound.address().port());
}

/// On loopback, where the rate of ICMP errors has no limit.
fn refusal(run: &Run) {
    let (port, closed) = (run.open(Side::A), (loopback(run.ipv6), CLOSED_PORT));
    let refused = || {
        port.send(b"anybody there?").unwrap();
        poll(&port, 0, Duration::from_secs(60))
    };
    port.connect(closed).unwrap();
    run.note((refused(), port.recv(&mut [0])));
    run.note((refused(), port.send(b"x")));
    run.note((refused(), port.take_error(), port.take_error()));

    // An error fails the first part of a datagram, and outlasts the others.
    let more = || port.options().send_with_flags(b"part", libc::MSG_MORE);
    run.note((refused(), more()));
    let domain = Domain::for_address(port.address());
    let twin = Side::A.run(|| Socket::new(domain, Type::DGRAM, None)).unwrap();
    twin.set_reuse_address(true).unwrap();
    port.options().set_reuse_address(true).unwrap();
    twin.bind(&port.address().into()).unwrap();
    let refused_meanwhile = || {
        twin.send_to(b"", &SocketAddr::from(closed).into()).unwrap();
        poll(&port, 0, Duration::from_secs(60))
    };
    run.note((more(), refused_meanwhile(), port.send(b"last"), port.take_error()));
    let uncork = || opt!(SOL_UDP, UDP_CORK).set(&port, 0);
    run.note((more(), refused_meanwhile(), uncork(), port.take_error()));

    let queued = if run.ipv6 { opt!(SOL_IPV6, IPV6_RECVERR) } else { opt!(SOL_IP, IP_RECVERR) };
    queued.set(&port, 1).unwrap();
    run.note(refused());
    let error = recvmsg(&port, &[20], MSG_ERRQUEUE).unwrap();
    run.note((error.length, error.parts, error.flags, error.control));
    run.note(recvmsg(&port, &[20], MSG_ERRQUEUE).map(drop));
}

fn dual_stack(run: &Run) {
    let server = Side::B.run(|| run.protocol.bind(wildcard(true)));
    opt!(SOL_IPV6, IPV6_RECVPKTINFO).set(&server, 1).unwrap();
    let (client, to) = (run.on(Side::A), Side::B.address(run.ipv6, server.address().port()));
    run.prepare(&client, &server, to);
    run.deliver(&server, 1, || client.send_to(b"question", to));
    run.note(recvmsg(&server, &[1], MSG_PEEK).unwrap().control);
    let from = server.next().1;
    run.deliver(&client, 1, || server.send_to(b"answer", from));
    run.note((from.ip(), client.next().1 == to));

    let only = Side::A.run(|| run.protocol.open(true)).unwrap();
    only.options().set_only_v6(true).unwrap();
    run.note(only.send_to(b"x", (Side::B.ipv4().to_ipv6_mapped(), to.port())));
}

fn oneself(run: &Run) {
    let port = Side::A.run(|| run.protocol.bind(wildcard(run.ipv6)));
    let own = Side::A.address(run.ipv6, port.address().port());
    run.prepare(&port, &port, own);
    for ip in [own.ip(), loopback(run.ipv6), wildcard(run.ipv6).ip()] {
        run.deliver(&port, 1, || port.send_to(b"me", (ip, own.port())));
        let (bytes, from) = port.next();
        run.note((bytes, from.ip(), from.port() == own.port()));
    }
}

/// One port of loopback in two namespaces.
fn namespaces(run: &Run) {
    let address = SocketAddr::new(loopback(run.ipv6), 7000 + u16::from(run.ipv6));
    let [here, there] = Side::BOTH.map(|side| side.run(|| run.protocol.bind(address)));
    run.deliver(&here, 1, || run.open(Side::A).send_to(b"here", address));
    run.deliver(&there, 1, || run.open(Side::B).send_to(b"there", address));
    run.note((here.drain(), there.drain()));
}
