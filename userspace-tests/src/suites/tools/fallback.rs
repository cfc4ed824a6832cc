//! Connections that cannot have RDMA work over TCP and say why, and the firewall keeps its word.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use super::check::set_firewall;
use super::probe::{assert_fails, Probe, AUTO, BUSY, PLAIN, STRICT};
use crate::fixture::launch::{run, Traffic};
use crate::fixture::{local_address, parameter, pattern, provider, rebuild_network};
use crate::fixture::{Side, Transport};
use crate::Registry;

pub fn register(tests: &mut Registry) {
    for (name, test) in [
        ("plain_peers_see_no_extra_byte", plain_peers as fn()),
        ("few_queue_pairs", few_queue_pairs),
        ("second_interface_without_rdma", second_interface),
        ("firewall_blocks_the_upgraded_port", firewall),
    ] {
        // A peer that fails is remembered, and must not be held against later tests.
        let isolated = move || {
            test();
            rebuild_network(provider());
        };
        tests.add(format!("tools::{name}"), isolated).stock_only().rxe_only().exclusive();
    }
}

fn plain_peers() {
    let listener = Transport::Tcp.listener(Side::B);
    let mut client = Probe::client(AUTO, local_address(&listener)).unwrap();
    let mut server = TcpStream::from(listener.accept().unwrap().0);
    let echo = std::thread::spawn(move || {
        let (mut seen, mut buffer) = (Vec::new(), [0; 8192]);
        while let length @ 1.. = server.read(&mut buffer).unwrap() {
            server.write_all(&buffer[..length]).unwrap();
            seen.extend_from_slice(&buffer[..length]);
        }
        seen
    });
    client.echo(4 * BUSY);
    assert_eq!(client.sockets()[0]["transport"], "tcp");
    drop(client);
    assert!(echo.join().unwrap() == pattern::bytes(1, 4 * BUSY));

    for (server, client) in [(PLAIN, AUTO), (AUTO, PLAIN)] {
        let (_server, address) = Probe::greeter(server, "!");
        Probe::client_with(client, address, "greeted").unwrap().echo(4 * BUSY);
    }
}

fn few_queue_pairs() {
    let (_server, address) = Probe::server(AUTO);
    let traffic = Traffic::afresh();
    // Both ends of a connection are in this kernel.
    let _limit = parameter("max_connections", 4);
    let connect = || Probe::client(AUTO, address).unwrap();
    // Streams in auto mode would make way for busier ones.
    let lucky = [(); 2].map(|()| Probe::client(STRICT, address).unwrap());
    let _lucky = lucky.map(|mut client| (client.assert_rdma("upgraded"), client));
    for _ in 0..3 {
        assert_eq!(connect().settle("reason", "no_resources")["transport"], "tcp");
    }
    assert_eq!(traffic.of(Side::A)["stayed_tcp no_resources"], 3);
}

fn second_interface() {
    run(Side::A, "ip link add plain type veth peer plain netns b");
    for (side, here, there) in [(Side::A, 11, 12), (Side::B, 12, 11)] {
        run(side, &format!("ip address add 192.0.2.{here}/24 dev plain metric 10"));
        run(side, "sysctl -w net.ipv4.conf.all.arp_ignore=1");
        run(side, "ip link set plain up");
        run(side, &format!("ip route add 192.0.2.{there} dev plain src 192.0.2.{here}"));
    }
    let (_server, address) = Probe::server(AUTO);
    let other = SocketAddr::from(([192, 0, 2, 12], address.port()));
    let mut client = Probe::client(AUTO, other).unwrap();
    assert_eq!(client.settle("reason", "no_device")["transport"], "tcp");
    assert!(run(Side::A, "sdp sockets").lines().any(|row| row.contains(" tcp:no_device ")));
    super::check::assert_stops_at(&format!("{other}"), "route", "on plain, which has no active");
    Probe::client(AUTO, address).unwrap().assert_rdma("upgraded");
}

fn firewall() {
    let (_server, address) = Probe::server(AUTO);
    let port = address.port();
    Probe::client(STRICT, address).unwrap().assert_rdma("upgraded");

    let traffic = Traffic::start();
    set_firewall(&format!("tcp dport {port} reject with tcp reset"));
    for under in [STRICT, AUTO] {
        assert_fails(Probe::client(under, address), libc::ECONNREFUSED);
    }
    set_firewall(&format!("tcp dport {port} drop"));
    run(Side::A, "sysctl -w net.ipv4.tcp_syn_retries=1 net.ipv4.tcp_syn_linear_timeouts=0");
    for under in [STRICT, AUTO] {
        assert_fails(Probe::client(under, address), libc::ETIMEDOUT);
    }
    let blocked = traffic.of(Side::B);
    assert_eq!((blocked["upgrades"], blocked["accepts"], blocked["rx_bytes"]), (0, 0, 0));

    set_firewall("");
    Probe::client(STRICT, address).unwrap().assert_rdma("upgraded");
}
