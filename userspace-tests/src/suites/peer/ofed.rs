//! A peer with no marker, which does what OFED's source does. It is a model of OFED, not OFED.

use super::link::KEY;
use super::message::*;
use super::rig::{ping, Rig};
use super::session::Session;
use crate::fixture::{parameter, provider, Provider};
use crate::testbed::fabric::port_of;
use crate::testbed::flow::{self, bytes, verify, End, Shape};
use crate::testbed::{add, errno};
use crate::Registry;
use socket2::Socket;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::thread;

const BULK: usize = 256 << 10;

pub fn register(tests: &mut Registry) {
    add(tests, "peer::ofed::streams_and_closes", || {
        Rig::test(|rig, _| {
            let listener = rig.host().listener();
            for (mut session, socket) in [rig.inbound(&listener), rig.outbound()] {
                stream(&mut session, &socket);
                close_first(session, socket);
            }
            let (session, socket) = rig.inbound(&listener);
            close_second(session, socket);
            let (session, socket) = rig.inbound(&listener);
            abort(session, socket);
            greetings(rig, &listener);
            let stats = rig.host().stats();
            assert_eq!((stats["post_send SDP_MID_SRCAVAIL"], stats["protocol_errors"]), (0, 0));
        });
    });
    add(tests, "peer::ofed::zero_copy", || {
        Rig::test(|rig, _| {
            let listener = rig.host().listener();
            for shape in [Shape::ZERO_COPY, Shape::STAGED] {
                let (mut session, socket) = rig.inbound(&listener);
                advertise(&mut session, &socket, shape);
            }
            let stats = rig.host().stats();
            assert!(
                stats[Shape::ZERO_COPY.counter()] > 0 && stats[Shape::STAGED.counter()] > 0,
                "{stats:?}"
            );
            let _fabric_is_ofed = parameter("sdp_ofed_peers", 1);
            let (mut session, socket) = rig.inbound(&listener);
            fetch(&mut session, &socket);
            assert!(rig.host().count("tx_zcopy_bytes") as usize >= BULK - 4096);
            assert_eq!(rig.host().count("protocol_errors"), 0);
        });
    });
}

/// Bulk each way. It must all be Data, since FreeBSD would take a SrcAvail for payload.
fn stream(session: &mut Session, mut socket: &Socket) {
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut buffer = vec![0; BULK];
            socket.read_exact(&mut buffer).unwrap();
            socket.write_all(&buffer).unwrap();
        });
        session.send_data(bytes(0, BULK));
        verify(0, &session.receive_data(BULK));
    });
    // OFED's keepalive. iWARP has no key 0.
    if provider() == Provider::Rxe {
        session.link.wire.write(0, 0, &[]);
    }
    ping(session, socket);
}

/// In OFED the side that closed first disconnects, once it has the other's DisConn.
fn close_first(mut session: Session, socket: Socket) {
    session.send_data(bytes(0, 10));
    session.send(DISCONN, &[]);
    assert_eq!(flow::read(&socket, |_| 100), End { bytes: 10, error: None });
    socket.send(bytes(0, 10)).unwrap();
    socket.shutdown(Shutdown::Write).unwrap();
    verify(0, &session.receive_data(10));
    session.expect(DISCONN);
    drop(session);
    assert_eq!(flow::read(&socket, |_| 100), End { bytes: 0, error: None });
}

/// When it closes second, it waits for the other side to disconnect.
fn close_second(mut session: Session, socket: Socket) {
    socket.shutdown(Shutdown::Write).unwrap();
    session.expect(DISCONN);
    session.send_data(bytes(0, 10));
    session.send(DISCONN, &[]);
    assert_eq!(flow::read(&socket, |_| 100), End { bytes: 10, error: None });
    drop(socket);
    assert!(session.ends());
}

/// It aborts by disconnecting with no DisConn.
fn abort(mut session: Session, mut socket: Socket) {
    ping(&mut session, &socket);
    drop(session);
    assert_eq!(errno(socket.read(&mut [0])), libc::ECONNRESET);
}

/// The module's Hello and HelloAck are as OFED reads them, and it accepts older Hellos.
fn greetings(rig: &Rig, listener: &Socket) {
    let ((), refused) = rig.dial(|_link, hello| {
        assert_eq!(
            (hello.mid(), hello.get(LEN), hello.get(MSEQ), hello.get(MSEQ_ACK)),
            (HELLO, 92, 0, 0)
        );
        assert_eq!(
            (hello.get(VERSION), hello.get(IP_VERSION) >> 4, hello.get(MAX_ADVERTS)),
            (0x22, 4, 4)
        );
        assert_eq!(hello.get(SOURCE_IPV4), rig.host().address.to_bits());
        assert_eq!(hello.get(DESTINATION_IPV4), rig.fabric.far.address.to_bits());
        assert!(hello.get(BUFS) >= 3 && hello.get(LOCAL_RCV_SZ) >= 37);
    });
    assert!(refused.is_err());

    let ack = Message(rig.request(listener, &rig.hello()).greeting().unwrap());
    assert_eq!((ack.mid(), ack.get(LEN), ack.get(VERSION)), (HELLO_ACK, 196, 0x22));
    // It would never ask for large buffers.
    assert!(ack.get(BUFS) >= 3 && ack.get(ACT_RCV_SZ) == 32768);
    let _fabric_is_ofed = parameter("sdp_ofed_peers", 1);
    assert_eq!(rig.dial(|_link, hello| hello.get(LOCAL_RCV_SZ)).0, 32768);

    let listener = rig.host().listener();
    for hello in [rig.hello().with(LEN, 0_u32), rig.hello().with(VERSION, 0x11_u8)] {
        let mut session = rig.establish(&listener, &hello);
        let (socket, peer) = listener.accept().unwrap();
        assert_eq!(peer, rig.fabric.far.port(OWN_PORT));
        assert_eq!(port_of(&socket), port_of(&listener));
        ping(&mut session, &socket);
    }
}

/// Sends one buffer by SrcAvail, whose inline part runs to the end of the first page.
pub fn advertise(session: &mut Session, mut socket: &Socket, shape: Shape) {
    const OFFSET: usize = 0xffc;
    let inline = bytes(0, 4096 - OFFSET).to_vec();
    let mut done = inline.len();
    session.link.expose(&[&[0; OFFSET], bytes(0, BULK)].concat());
    let advert = Advert { length: BULK as u32, key: KEY, address: OFFSET as u64, inline };
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut buffer = vec![0; BULK];
            buffer.chunks_mut(shape.read).for_each(|piece| socket.read_exact(piece).unwrap());
            verify(0, &buffer);
        });
        session.send(SRC_AVAIL, &advert.body());
        while done < BULK {
            let answer = session.next_message().unwrap();
            if answer.mid() == SEND_SM {
                return session.send_data(bytes(done, BULK - done));
            }
            assert_eq!(answer.mid(), RDMA_RD_COMPL);
            done += answer.get(ARGUMENT) as usize;
        }
        assert_eq!(done, BULK);
    });
}

/// Receives one buffer by Reads, each with its own RdmaRdCompl.
fn fetch(session: &mut Session, mut socket: &Socket) {
    thread::scope(|scope| {
        scope.spawn(move || socket.write_all(bytes(0, BULK)).unwrap());
        let advert = Advert::parse(&session.expect(SRC_AVAIL));
        assert_eq!(advert.length as usize, BULK);
        assert!(!advert.inline.is_empty(), "Combined mode needs an inline byte");
        let mut buffer = advert.inline.clone();
        while buffer.len() < BULK {
            let length = (BULK - buffer.len()).min(100_000) as u32;
            let address = advert.address + buffer.len() as u64;
            buffer.extend(session.link.read(advert.key, address, length).unwrap());
            session.send_count(RDMA_RD_COMPL, length);
        }
        verify(0, &buffer);
    });
}
