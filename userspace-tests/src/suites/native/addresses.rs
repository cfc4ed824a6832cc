//! Families 27 and 28, and the addresses that they take.

use std::ffi::c_int;
use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr};

use libc::{AF_INET, AF_INET6, AF_UNSPEC};
use socket2::{Domain, Protocol, Socket, Type};

use super::traffic::{counted, exchange, transfer, MIB};
use super::{errno, sys};
use crate::abi::{AF_INET6_SDP, AF_INET_SDP};
use crate::fixture::Side::{A, B};
use crate::fixture::Transport::{Sdp, Tcp};
use crate::fixture::{int_option, local_address, provider, Provider, Side};
use crate::Registry;

pub fn register(tests: &mut Registry) {
    tests.add("native::socket_takes_only_streams", socket_takes_only_streams);
    for (version, ipv6) in [("ipv4", false), ("ipv6", true)] {
        let name = |what| format!("native::{version}_{what}");
        tests.add(name("is_carried_by_rdma"), move || is_carried_by_rdma(ipv6)).exclusive();
        tests.add(name("loopback"), move || loopback(ipv6));
        tests.add(name("to_our_own_address"), move || {
            meet(A, &Sdp.listener_at(A, A.address(ipv6, 0)), A.address(ipv6, 0).ip());
        });
        tests.add(name("addresses_may_name_the_sdp_family"), move || sdp_family(ipv6));
        tests.add(name("listen_binds_by_itself"), move || listen_binds_by_itself(ipv6));
    }
    tests.add("native::dual_stack_listener", dual_stack_listener);
    tests.add("native::connect_to_a_mapped_address", connect_to_a_mapped_address);
    tests.add("native::family_27_binds_the_ipv6_wildcard", family_27_binds_the_ipv6_wildcard);
    tests.add("native::bind_takes_af_unspec_for_the_wildcard", bind_takes_af_unspec);
    tests.add("native::ports_are_apart_from_tcp", ports_are_apart_from_tcp);
    tests
        .add("native::either_side_may_listen", || {
            meet(B, &Sdp.listener(A), A.ipv4().into());
        })
        .rxe_only();
}

/// The bytes of a `sockaddr_in` or `sockaddr_in6`, with any family in them.
fn sockaddr(family: c_int, address: SocketAddr) -> Vec<u8> {
    let rest = match address.ip() {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 8]].concat(),
        IpAddr::V6(ip) => [&[0; 4][..], &ip.octets(), &[0; 4]].concat(),
    };
    [&(family as u16).to_ne_bytes()[..], &address.port().to_be_bytes(), &rest].concat()
}

fn peer_address(socket: &Socket) -> SocketAddr {
    socket.peer_addr().unwrap().as_socket().expect("AF_INET or AF_INET6")
}

/// Connects to a listener's port at `host`, checks both ends' names, talks and says goodbye.
/// Returns the address that `accept` gave.
fn meet(from: Side, listener: &Socket, host: IpAddr) -> SocketAddr {
    let target = SocketAddr::new(host, local_address(listener).port());
    let client = Sdp.connect(from, target).unwrap();
    let (server, peer) = listener.accept().unwrap();
    let peer = peer.as_socket().expect("AF_INET or AF_INET6");

    let plain = |address: SocketAddr| (address.ip().to_canonical(), address.port());
    assert_eq!(peer_address(&client), target);
    assert_eq!(peer_address(&server), peer);
    assert_eq!(plain(local_address(&client)), plain(peer));
    assert_eq!(plain(local_address(&server)), plain(target));
    exchange(&client, &server);
    for (closer, mut reader) in [(&client, &server), (&server, &client)] {
        closer.shutdown(Shutdown::Write).unwrap();
        assert_eq!(reader.read(&mut [0]).unwrap(), 0);
    }
    peer
}

fn socket_takes_only_streams() {
    for family in [AF_INET_SDP, AF_INET6_SDP] {
        let new = |kind, protocol| A.run(|| Socket::new(family.into(), kind, protocol));
        for protocol in [None, Some(Protocol::TCP)] {
            let socket = new(Type::STREAM, protocol).unwrap();
            assert_eq!(int_option(&socket, libc::SOL_SOCKET, libc::SO_DOMAIN).unwrap(), family);
            assert_eq!(socket.r#type().unwrap(), Type::STREAM);
        }
        assert_eq!(errno(new(Type::STREAM, Some(Protocol::UDP))), libc::EPROTONOSUPPORT);
        assert_eq!(errno(new(Type::SEQPACKET, None)), libc::ESOCKTNOSUPPORT);
        assert_eq!(errno(new(Type::RAW, None)), libc::ESOCKTNOSUPPORT);
        assert_eq!(errno(Socket::pair(Domain::from(family), Type::STREAM, None)), libc::EOPNOTSUPP);
    }
}

fn is_carried_by_rdma(ipv6: bool) {
    let [a, b] = counted(|| {
        let listener = Sdp.listener_at(B, B.address(ipv6, 0));
        assert_eq!(meet(A, &listener, local_address(&listener).ip()).ip(), A.address(ipv6, 0).ip());
    });
    assert_eq!((a["connects"], a["accepts"], b["connects"], b["accepts"]), (1, 0, 0, 1));
    for stats in [a, b] {
        assert_eq!((stats["tx_bytes"], stats["rx_bytes"]), (64, 64));
        assert_eq!((stats["post_send SDP_MID_DISCONN"], stats["recv SDP_MID_DISCONN"]), (1, 1));
        assert!(stats["completions"] > 0);
        assert_eq!(stats["resets"], 0);
    }
}

fn loopback(ipv6: bool) {
    let host = if ipv6 { IpAddr::V6(Ipv6Addr::LOCALHOST) } else { Ipv4Addr::LOCALHOST.into() };
    let listener = Sdp.listener_at(A, SocketAddr::new(host, 0));
    assert_eq!(meet(A, &listener, host).ip(), host);

    let client = Sdp.connect(A, local_address(&listener)).unwrap();
    transfer(&client, &listener.accept().unwrap().0, MIB, MIB);
}

/// DRBD puts 27 in the addresses that it gives both `bind` and `connect`.
fn sdp_family(ipv6: bool) {
    let family = if ipv6 { AF_INET6_SDP } else { AF_INET_SDP };
    let (listener, client) = (Sdp.socket(B, ipv6), Sdp.socket(A, ipv6));
    sys::bind(&listener, &sockaddr(family, B.address(ipv6, 0))).unwrap();
    B.run(|| listener.listen(1)).unwrap();
    sys::bind(&client, &sockaddr(family, A.address(ipv6, 0))).unwrap();
    sys::connect(&client, &sockaddr(family, local_address(&listener))).unwrap();

    let (server, peer) = listener.accept().unwrap();
    assert_eq!(c_int::from(peer.family()), if ipv6 { AF_INET6 } else { AF_INET });
    assert_eq!(peer.as_socket(), Some(local_address(&client)));
    exchange(&client, &server);
}

/// netperf's server relies on this.
fn listen_binds_by_itself(ipv6: bool) {
    let listener = Sdp.socket(B, ipv6);
    B.run(|| listener.listen(5)).unwrap();
    let address = local_address(&listener);
    assert!(address.ip().is_unspecified() && address.port() != 0 && address.is_ipv6() == ipv6);
    meet(A, &listener, B.address(ipv6, 0).ip());
}

fn dual_stack_listener() {
    let listener = Sdp.listener_at(B, (Ipv6Addr::UNSPECIFIED, 0).into());
    assert_eq!(meet(A, &listener, B.ipv4().into()).ip(), A.ipv4().to_ipv6_mapped());
    assert_eq!(meet(A, &listener, B.ipv6().into()).ip(), A.ipv6());
}

fn connect_to_a_mapped_address() {
    assert_eq!(meet(A, &Sdp.listener(B), B.ipv4().to_ipv6_mapped().into()).ip(), A.ipv4());
}

/// qperf 0.4.11 does this.
fn family_27_binds_the_ipv6_wildcard() {
    let listener = Sdp.socket(B, false);
    listener.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0)).into()).unwrap();
    B.run(|| listener.listen(1)).unwrap();
    meet(A, &listener, B.ipv4().into());
}

fn bind_takes_af_unspec() {
    let socket = Sdp.socket(B, false);
    let specific = sockaddr(AF_UNSPEC, B.address(false, 0));
    assert_eq!(errno(sys::bind(&socket, &specific)), libc::EAFNOSUPPORT);
    sys::bind(&socket, &sockaddr(AF_UNSPEC, (Ipv4Addr::UNSPECIFIED, 0).into())).unwrap();
    assert_ne!(local_address(&socket).port(), 0);
}

fn ports_are_apart_from_tcp() {
    let tcp = Tcp.listener_at(B, B.address(false, 5027));
    let sdp = Sdp.socket(B, false);
    sdp.bind(&local_address(&tcp).into()).unwrap();
    // iWARP runs over TCP, so there an SDP listener takes the TCP port too.
    if provider() == Provider::Siw {
        drop(tcp);
    }
    B.run(|| sdp.listen(1)).unwrap();
    meet(A, &sdp, B.ipv4().into());
}
