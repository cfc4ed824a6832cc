//! Addresses: IPv4, IPv6, both at once, loopback, link-local and malformed.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use libc::*;
use nix::ifaddrs::getifaddrs;

use crate::fixture::Side;
use crate::suites::differential::sys::{self, opt, Opt};
use crate::suites::differential::transcript::Bytes;
use crate::suites::differential::{add_cases, Group, Run, Sock};

const V6_ONLY: Opt = opt!(SOL_IPV6, IPV6_V6ONLY);

pub fn register(group: &mut Group) {
    add_cases!(group;
        ipv4, ipv6, dual_stack, mapped, ipv6_only, loopback, own_address, wildcard_destination,
        loopback_listener_is_private, link_local, malformed, short_name_buffers,
    );
}

fn socket<'a>(run: &'a Run, name: &str, side: Side, ip: IpAddr) -> Sock<'a> {
    run.adopt(name, run.transport.socket(side, ip.is_ipv6()))
}

/// Connects from side A to a listener on `side`, and records how everyone is named.
fn meet(run: &Run, side: Side, bound: impl Into<IpAddr>, dialled: impl Into<IpAddr>) {
    let (bound, dialled) = (bound.into(), dialled.into());
    let listener = socket(run, "listener", side, bound).nonblocking();
    listener.bind((bound, run.private_port()));
    listener.listen(1);
    let client = socket(run, "client", Side::A, dialled);
    client.connect((dialled, listener.address().port()));
    introduce(run, &listener, &client);
}

fn introduce(run: &Run, listener: &Sock, client: &Sock) {
    let Some(server) = listener.try_accept("server") else { return };
    [listener, client, &server].iter().for_each(|socket| socket.names());
    let peer_port = |socket: &Sock| socket.raw().peer_addr().unwrap().as_socket().unwrap().port();
    run.note("the client's port", peer_port(&server) == client.address().port());
    run.note("the server's port", peer_port(client) == server.address().port());
    client.send(b"hello");
    server.recv(10);
}

fn ipv4(run: &Run) {
    meet(run, Side::B, Side::B.ipv4(), Side::B.ipv4());
    meet(run, Side::B, Ipv4Addr::UNSPECIFIED, Side::B.ipv4());
    meet(run, Side::B, Ipv4Addr::UNSPECIFIED, Side::B.ipv6());
}

fn ipv6(run: &Run) {
    meet(run, Side::B, Side::B.ipv6(), Side::B.ipv6());
    meet(run, Side::B, Ipv6Addr::UNSPECIFIED, Side::B.ipv6());
    meet(run, Side::B, Side::B.ipv6(), Side::B.ipv4());
}

fn dual_stack(run: &Run) {
    meet(run, Side::B, Ipv6Addr::UNSPECIFIED, Side::B.ipv4());
}

fn mapped(run: &Run) {
    let mapped = Side::B.ipv4().to_ipv6_mapped();
    meet(run, Side::B, Side::B.ipv4(), mapped);
    meet(run, Side::B, mapped, Side::B.ipv4());
    meet(run, Side::B, Ipv4Addr::UNSPECIFIED.to_ipv6_mapped(), Side::B.ipv6());
}

fn ipv6_only(run: &Run) {
    let (mapped, port) = (Side::B.ipv4().to_ipv6_mapped(), run.private_port());
    let listener = run.socket6("listener", Side::B);
    listener.set(V6_ONLY, 1);
    listener.bind((mapped, port));
    listener.bind((Ipv6Addr::UNSPECIFIED, port));
    listener.set(V6_ONLY, 0);
    listener.listen(1);
    run.socket("four", Side::A).connect((Side::B.ipv4(), port));
    let client = run.socket6("six", Side::A);
    client.set(V6_ONLY, 1);
    client.connect((mapped, port));
    client.connect((Side::B.ipv6(), port));
    listener.accept("server").get(V6_ONLY);

    let specific = run.socket6("specific", Side::B);
    specific.bind((Side::B.ipv6(), 0));
    specific.get(V6_ONLY);
}

fn loopback(run: &Run) {
    meet(run, Side::A, Ipv4Addr::LOCALHOST, Ipv4Addr::LOCALHOST);
    meet(run, Side::A, Ipv4Addr::UNSPECIFIED, [127, 1, 2, 3]);
    meet(run, Side::A, Ipv6Addr::LOCALHOST, Ipv6Addr::LOCALHOST);
    meet(run, Side::A, Ipv6Addr::UNSPECIFIED, Ipv4Addr::LOCALHOST);
    meet(run, Side::A, Side::A.ipv4(), Ipv4Addr::LOCALHOST);
}

fn own_address(run: &Run) {
    meet(run, Side::A, Side::A.ipv4(), Side::A.ipv4());
    meet(run, Side::A, Ipv6Addr::UNSPECIFIED, Side::A.ipv6());
    meet(run, Side::A, Ipv4Addr::LOCALHOST, Side::A.ipv4());
}

fn wildcard_destination(run: &Run) {
    meet(run, Side::A, Ipv4Addr::UNSPECIFIED, Ipv4Addr::UNSPECIFIED);
    meet(run, Side::A, Ipv6Addr::UNSPECIFIED, Ipv6Addr::UNSPECIFIED);
}

fn loopback_listener_is_private(run: &Run) {
    meet(run, Side::B, Ipv4Addr::LOCALHOST, Side::B.ipv4());
    meet(run, Side::B, Ipv4Addr::LOCALHOST, Ipv4Addr::LOCALHOST);
    meet(run, Side::B, Ipv6Addr::LOCALHOST, Side::B.ipv6());
}

/// The link-local address of a side's link, with its scope.
fn link_local_address(side: Side) -> SocketAddrV6 {
    let all = side.run(|| getifaddrs().unwrap().collect::<Vec<_>>());
    let ours = all.into_iter().filter(|entry| entry.interface_name == side.link());
    ours.filter_map(|entry| entry.address?.as_sockaddr_in6().map(|&a| SocketAddrV6::from(a)))
        .find(|address| address.ip().is_unicast_link_local())
        .expect("a link-local address")
}

fn link_local(run: &Run) {
    let (here, there) = (link_local_address(Side::A), link_local_address(Side::B));
    let listener = run.socket6("listener", Side::B);
    listener.bind(SocketAddrV6::new(*there.ip(), 0, 0, 0));
    listener.bind(SocketAddrV6::new(*there.ip(), 0, 0, 9999));
    listener.bind(there);
    listener.listen(1);
    let (client, port) = (run.socket6("client", Side::A), listener.address().port());
    client.connect(SocketAddrV6::new(*there.ip(), port, 0, 0));
    client.connect(SocketAddrV6::new(*there.ip(), port, 0, here.scope_id()));
    introduce(run, &listener, &client);
}

fn malformed(run: &Run) {
    // Port 0 of the wildcard address: it can be bound, and nobody listens there.
    let address = |family: i32, length: usize| {
        let mut bytes = vec![0; length.max(2)];
        bytes[..2].copy_from_slice(&(family as u16).to_ne_bytes());
        bytes.truncate(length);
        bytes
    };
    for ipv6 in [false, true] {
        for family in [AF_UNSPEC, AF_UNIX, AF_INET, AF_INET6] {
            for length in [0, 1, 2, 15, 16, 23, 24, 28, 128, 129] {
                let what = format!("family {family}, length {length}, IPv6 socket {ipv6}");
                let (socket, address) =
                    (|| run.transport.socket(Side::A, ipv6), address(family, length));
                // See `differences::address_families`.
                if ipv6 || family != AF_INET6 || length < 24 {
                    run.result(&format!("bind: {what}"), sys::bind(&socket(), &address));
                }
                run.result(&format!("connect: {what}"), sys::connect(&socket(), &address));
            }
        }
    }
}

fn short_name_buffers(run: &Run) {
    let port = run.private_port();
    for address in [SocketAddr::from((Side::B.ipv4(), port)), (Side::B.ipv6(), port).into()] {
        let socket = socket(run, "socket", Side::B, address.ip());
        socket.bind(address);
        for length in [-1, 0, 2, 8, 16, 28, 128] {
            socket.ask(&format!("getsockname({length})"), |socket| {
                let mut name = sys::getsockname(socket, length)?;
                name[2..4].fill(0);
                Ok(Bytes(name))
            });
        }
    }
}
