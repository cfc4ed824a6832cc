//! Bad Hellos and HelloAcks, and peers that stop in the middle of a handshake.

use super::link::{Link, PATIENCE};
use super::message::*;
use super::replay::UPGRADE_PORT;
use super::rig::{ping, Rig};
use crate::fixture::{parameter, provider, Provider, Side, Transport};
use crate::testbed::fabric::port_of;
use crate::testbed::{add, errno};
use crate::Registry;
use socket2::Socket;
use std::io::Write;
use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

const STALLED: usize = 8;
/// The longest that the module may hold a queue pair for a peer that has stalled.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(30);

pub fn register(tests: &mut Registry) {
    add(tests, "peer::handshake::bad_greetings", || {
        Rig::test(|rig, _| {
            bad_hellos(rig);
            bad_hello_acks(rig);
            forged_addresses(rig);
        });
    });
    add(tests, "peer::handshake::stalls", || Rig::test(|rig, _| stalls(rig)));
    add(tests, "peer::handshake::stalls_expire", || Rig::test(|rig, _| stalls_expire(rig))).soak();
    add(tests, "peer::handshake::hang_ups", || Rig::test(|rig, _| hang_ups(rig))).siw_only();
    add(tests, "peer::handshake::no_soft_iwarp_by_default", || Rig::test(|rig, _| refused(rig)))
        .siw_only();
}

#[track_caller]
fn assert_nothing_to_accept(listener: &Socket) {
    listener.set_nonblocking(true).unwrap();
    assert_eq!(errno(listener.accept()), libc::EAGAIN);
    listener.set_nonblocking(false).unwrap();
}

fn bad_hellos(rig: &Rig) {
    let listener = rig.host().listener();
    let hello = || rig.hello();
    let cases = [
        ("empty", hello().cut(0)),
        ("only a header", hello().cut(HEADER)),
        ("all ones", Message(vec![0xff; 92])),
        ("another MID", hello().with(MID, HELLO_ACK)),
        ("version 0", hello().with(VERSION, 0_u8)),
        ("version 3", hello().with(VERSION, 0x32_u8)),
        ("IP version 5", hello().with(IP_VERSION, 0x50_u8)),
        ("no advertisements", hello().with(MAX_ADVERTS, 0_u8)),
        ("no buffers", hello().with(BUFS, 0_u8)),
        ("too few buffers", hello().with(BUFS, 2_u8)),
        ("empty buffers", hello().with(LOCAL_RCV_SZ, 0_u8)),
        ("tiny buffers", hello().with(LOCAL_RCV_SZ, HEADER as u32)),
    ];
    for (count, (name, hello)) in (1..).zip(cases) {
        assert_eq!(rig.request(&listener, &hello).greeting(), None, "accepted: {name}");
        assert_eq!(rig.host().count("rejected_requests"), count, "{name}");
    }
    assert_nothing_to_accept(&listener);

    // These are legal, and must not size anything in the module.
    let greedy =
        hello().with(BUFS, u16::MAX).with(LOCAL_RCV_SZ, u32::MAX).with(DES_REM_RCV_SZ, u32::MAX);
    let mut session = rig.establish(&listener, &greedy.with(MAX_ADVERTS, u8::MAX));
    assert!(session.buffer_size <= 64 << 10);
    ping(&mut session, &listener.accept().unwrap().0);
}

fn bad_hello_acks(rig: &Rig) {
    let ack = Message::hello_ack;
    let cases = [
        ("empty", ack().cut(0)),
        ("only a header", ack().cut(HEADER)),
        ("another MID", ack().with(MID, DATA)),
        ("version 3", ack().with(VERSION, 0x32_u8)),
        ("no buffers", ack().with(BUFS, 0_u8)),
        ("tiny buffers", ack().with(ACT_RCV_SZ, HEADER as u32)),
    ];
    for (count, (name, ack)) in (1..).zip(cases) {
        let (ended, result) = rig.dial(|mut link, _| {
            link.wire.reply(&ack.0);
            link.ends_within(PATIENCE)
        });
        assert!(ended, "accepted: {name}");
        let error = errno(result);
        assert!([libc::ECONNREFUSED, libc::ECONNRESET].contains(&error), "{name}: errno {error}");
        assert_eq!(rig.host().count("connect_failures"), count, "{name}");
    }
}

/// Programs trust a peer's address, and that a listener on loopback is out of the fabric's reach.
fn forged_addresses(rig: &Rig) {
    let host = rig.host();
    let (loopback, stranger) = (Ipv4Addr::LOCALHOST, Ipv4Addr::new(198, 19, 0, 1));
    let local = |hello: Message| hello.marked().with(PURPOSE, 1_u8);
    let forgeries = [
        rig.hello().with(DESTINATION_IPV4, loopback),
        rig.hello().with(SOURCE_IPV4, loopback),
        rig.hello().with(SOURCE_IPV4, stranger),
        rig.hello().with(SOURCE_IPV4, host.address),
        Message::hello(loopback, loopback),
        local(Message::hello(loopback, loopback)),
        local(Message::hello(host.address, host.address)),
    ];
    let answered = |listener: &Socket, hello: &Message| {
        rig.try_request(port_of(listener), hello).is_some_and(|mut link| link.greeting().is_some())
    };

    let private = host.listen_on(loopback, 0);
    for hello in forgeries.iter().chain([&rig.hello()]) {
        assert!(!answered(&private, hello), "a listener on loopback answered {hello:x?}");
    }
    assert_nothing_to_accept(&private);

    // A public listener may go by the transport's addresses instead, but never by the forged ones.
    for hello in &forgeries {
        let public = host.listen_on(Ipv4Addr::UNSPECIFIED, 0);
        if let Some(_session) = rig.try_establish(&public, hello) {
            let (socket, peer) = public.accept().unwrap();
            assert_eq!(peer.as_socket_ipv4().unwrap().ip(), &rig.fabric.far.address, "{hello:x?}");
            assert_eq!(socket.local_addr().unwrap(), host.port(port_of(&public)), "{hello:x?}");
        }
    }
}

/// Takes the HelloAck, and then says nothing.
pub fn stall(rig: &Rig, listener: &Socket) -> Link {
    let mut link = rig.request(listener, &rig.hello());
    link.greeting().expect("the module rejected a good Hello");
    link
}

/// A client that gives up at once can end TCP's connection before the driver has accepted it.
fn hang_ups(rig: &Rig) {
    let listener = rig.host().listener();
    let address = (rig.host().address, port_of(&listener));
    rig.fabric.far.run(|| (0..50).for_each(|_| drop(TcpStream::connect(address).unwrap())));
    let (mut session, socket) = rig.inbound(&listener);
    ping(&mut session, &socket);
}

/// Those would crash a kernel without the lab's patch, so by default nothing listens for them.
fn refused(rig: &Rig) {
    let open_ports = || {
        let (native, _auto) = (rig.host().listener(), Transport::Auto.listener(Side::A));
        [port_of(&native), UPGRADE_PORT].map(|port| rig.tcp(port).is_ok())
    };
    assert_eq!(open_ports(), [true; 2]);
    let _default = parameter("trust_soft_iwarp_peers", 0);
    assert_eq!(open_ports(), [false; 2]);

    assert_eq!(errno(rig.host().connect(&rig.fabric.far.port(1))), libc::ENODEV);
    let status = rig.host().tool("sdp status");
    assert!(status.contains("peer_can_crash_kernel"), "{status}");
}

/// Others get through while every stalled handshake is still pending, so none waited for one.
fn stalls(rig: &Rig) {
    let listener = rig.host().listener();
    let mut stalled: Vec<_> = (0..STALLED).map(|_| stall(rig, &listener)).collect();
    // Over iWARP a peer can stop sooner, inside its request.
    let _half_said = (provider() == Provider::Siw).then(|| {
        let mut stream = rig.tcp(port_of(&listener)).unwrap();
        stream.write_all(b"MPA ID").unwrap();
        stream
    });
    for _ in 0..3 {
        let (mut session, socket) = rig.inbound(&listener);
        ping(&mut session, &socket);
    }
    assert!(!stalled.iter_mut().any(|link| link.ends_within(Duration::ZERO)));
    assert_nothing_to_accept(&listener);

    drop(listener);
    assert!(stalled.iter_mut().all(|link| link.ends_within(PATIENCE)), "one outlived its listener");
}

/// The module keeps its own deadline, however long the peer asks it to wait.
fn stalls_expire(rig: &Rig) {
    let listener = rig.host().listener();
    assert!(stall(rig, &listener).ends_within(HANDSHAKE_LIMIT));
    let (_link, result) = rig.dial(|link, _| link);
    assert_eq!(errno(result), libc::ETIMEDOUT);
}
