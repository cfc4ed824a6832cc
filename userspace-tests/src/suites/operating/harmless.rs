//! A program that has not asked for SDP loses nothing by being covered.

use std::io::{Read, Write};
use std::net::Ipv4Addr;
use std::thread;

use libc::{IPPROTO_TCP, TCP_ULP};
use socket2::{Protocol, Socket, Type};

use super::{add, earn_rdma, enable_both_sides, has_protocol};
use crate::fixture::launch::{command, run, sockets};
use crate::fixture::{eventually, local_address, sys, Side, Transport::*};
use crate::suites::upgrade::{exchange, join};
use crate::testbed::bpf::{Event, Mesh};
use crate::testbed::sys::Stall;
use crate::Registry;

pub fn register(tests: &mut Registry) {
    add(tests, "harmless::loopback", loopback);
    add(tests, "harmless::fast_open", fast_open);
    add(tests, "harmless::mptcp", mptcp);
    add(tests, "harmless::other_protocols", other_protocols);
    add(tests, "harmless::service_mesh", service_mesh).stock_only();
    add(tests, "harmless::locked_listener", locked_listener);
    add(tests, "harmless::the_kernels_sockets", the_kernels_sockets).siw_only();
}

fn loopback() {
    enable_both_sides();
    let listener = Tcp.listener_at(Side::A, (Ipv4Addr::LOCALHOST, 0).into());
    let (client, server) = join(Tcp.socket(Side::A, false), &listener);
    assert!(![listener, client, server].iter().any(has_protocol));
}

fn fast_open() {
    enable_both_sides();
    let (listener, client) = (Tcp.listener(Side::B), Tcp.socket(Side::A, false));
    client
        .send_to_with_flags(b"early", &local_address(&listener).into(), libc::MSG_FASTOPEN)
        .unwrap();
    let (mut server, mut first) = (listener.accept().unwrap().0, [0; 5]);
    server.read_exact(&mut first).unwrap();
    assert_eq!((&first, has_protocol(&client)), (b"early", false));
    exchange(&client, &server);
}

/// MPTCP's own connections are left alone. The plain ones of its listener are TCP's, and are covered.
fn mptcp() {
    for ipv6 in [false, true] {
        let socket = |side: Side| {
            side.run(|| Socket::new(Tcp.domain(ipv6), Type::STREAM, Some(Protocol::MPTCP))).unwrap()
        };
        let listen = || {
            let listener = socket(Side::B);
            listener.bind(&Side::B.address(ipv6, 0).into()).unwrap();
            listener.listen(8).unwrap();
            listener
        };
        let older = listen();
        enable_both_sides();
        for listener in [older, listen()] {
            let (client, server) = join(socket(Side::A), &listener);
            exchange(&client, &server);
            assert_eq!(server.protocol().unwrap(), Some(Protocol::MPTCP));
            assert!(sockets(Side::A).is_empty() && sockets(Side::B).is_empty());

            let mut client = Tcp.connect(Side::A, local_address(&listener)).unwrap();
            client.write_all(b"!").unwrap();
            let mut server = listener.accept().unwrap().0;
            server.read_exact(&mut [0]).unwrap();
            listener.set_nonblocking(true).unwrap();
            assert_eq!(listener.accept().unwrap_err().raw_os_error(), Some(libc::EAGAIN));
            listener.set_nonblocking(false).unwrap();
            run(Side::B, "sdp disable");
            assert!(!has_protocol(&join(Tcp.socket(Side::A, ipv6), &listener).1));
            run(Side::B, "sdp enable");
            drop(listener);
            earn_rdma(&client, &server);
        }
        run(Side::B, "sdp disable");
    }
}

/// Asking for another upper-layer protocol ends as it does on TCP. No program may have MPTCP's.
fn other_protocols() {
    let ask = |socket: &Socket, name: &str| {
        sys::set_option(socket, IPPROTO_TCP, TCP_ULP, name.as_bytes())
            .err()
            .and_then(|it| it.raw_os_error())
    };
    let outcomes = |is_covered| {
        ["tls", "mptcp", "nothing"].map(|name| {
            let listener = Tcp.listener(Side::B);
            let (client, server) = join(Tcp.socket(Side::A, false), &listener);
            if is_covered {
                earn_rdma(&client, &server);
            }
            assert!(ask(&listener, name).is_some());
            let outcome = [&client, &server].map(|socket| ask(socket, name));
            exchange(&client, &server);
            outcome
        })
    };
    let on_tcp = outcomes(false);
    enable_both_sides();
    assert_eq!(outcomes(true), on_tcp);
}

/// A sockmap gets every socket, even the child of a listener that was covered before the mesh came.
fn service_mesh() {
    enable_both_sides();
    let (older, mesh) = (Tcp.listener(Side::B), Mesh::attach());
    let newer = Tcp.listener(Side::B);
    assert_eq!(mesh.last(Event::Listening), newer.cookie().ok());
    for listener in [&older, &newer] {
        let (client, server) = join(Tcp.socket(Side::A, false), listener);
        assert_eq!(mesh.last(Event::Connected), client.cookie().ok());
        assert_eq!(mesh.last(Event::Accepted), server.cookie().ok());
        exchange(&client, &server);
    }
    drop(mesh);
    let (client, server) = join(Tcp.socket(Side::A, false), &older);
    earn_rdma(&client, &server);
}

/// A program that stalls with its listener locked holds up neither the command nor other listeners.
fn locked_listener() {
    let listeners = [(); 3].map(|()| Tcp.listener(Side::B));
    thread::scope(|scope| {
        let page = Stall::new();
        let (set, stalled) = (page.setter(), &listeners[1]);
        scope.spawn(move || set(stalled).unwrap());
        eventually("the call to stall", || page.waiters() == 1);
        let outcome = command(Side::B, "sdp enable").output().unwrap();
        assert!(
            outcome.status.success()
                && String::from_utf8_lossy(&outcome.stderr).contains("passed over")
        );
    });
    assert_eq!(listeners.each_ref().map(has_protocol), [true, false, true]);
    run(Side::B, "sdp enable");
    assert!(has_protocol(&listeners[1]));
}

/// Soft-iWARP's own sockets look like a program's, but for having no file.
fn the_kernels_sockets() {
    run(Side::A, "sdp enable --all-namespaces");
    let (client, server) = join(Tcp.socket(Side::A, false), &Auto.listener(Side::B));
    earn_rdma(&client, &server);
    assert!(run(Side::A, "ss -tnH").contains(":27027"));
    assert!(!run(Side::A, "sdp sockets --all-namespaces").contains(":27027"));
}
