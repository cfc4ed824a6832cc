//! Malformed and out-of-turn messages. Each resets its own connection, is counted, and leaves
//! another connection of the same listener working.

use super::link::KEY;
use super::message::*;
use super::rig::{ping, Rig};
use super::session::Session;
use crate::testbed::flow::{self, bytes};
use crate::testbed::{add, errno, BROKEN};
use crate::Registry;
use fastrand::Rng;
use socket2::Socket;
use std::io::{Read, Write};
use std::thread;

type Case = (&'static str, fn(&mut Session));

pub fn register(tests: &mut Registry) {
    add(tests, "peer::malformed::lengths_and_numbers", || {
        each_resets(&[LENGTHS, NUMBERS].concat())
    });
    add(tests, "peer::malformed::out_of_turn", || each_resets(&[OUT_OF_TURN, ADVERTS].concat()));
    add(tests, "peer::malformed::during_zero_copy", || Rig::test(|rig, _| during_zero_copy(rig)));
    add(tests, "peer::malformed::for_the_transport", || Rig::test(|rig, _| for_the_transport(rig)));
    add(tests, "peer::malformed::random", || Rig::test(|rig, _| random(rig, 0..30)));
    add(tests, "peer::malformed::random_many", || Rig::test(|rig, _| random(rig, 30..2000)))
        .soak()
        .stock_only()
        .timeout(900);
}

/// Sends a well-numbered message after `change` has spoiled it.
fn spoil(session: &mut Session, mid: u8, body: &[u8], change: impl FnOnce(Message) -> Message) {
    session.post(change(session.compose(mid, body)));
}

fn data_with(session: &mut Session, field: Field, value: u32) {
    spoil(session, DATA, b"bad", |message| message.with(field, value));
}

const LENGTHS: &[Case] = &[
    ("an empty Send", |s| spoil(s, DATA, b"", |m| m.cut(0))),
    ("most of a header", |s| spoil(s, DATA, b"", |m| m.cut(HEADER - 1))),
    ("Len of 0", |s| data_with(s, LEN, 0)),
    ("Len too short", |s| data_with(s, LEN, 18)),
    ("Len too long", |s| data_with(s, LEN, 20)),
    ("Len of all ones", |s| data_with(s, LEN, u32::MAX)),
    ("RdmaRdCompl with no count", |s| s.send(RDMA_RD_COMPL, &[0; 3])),
    ("ChRcvBuf with no size", |s| s.send(CH_RCV_BUF, &[])),
    ("half a SrcAvail", |s| s.send(SRC_AVAIL, &[1; 8])),
    ("DisConn with payload", |s| s.send(DISCONN, b"bad")),
    ("urgent data with no byte", |s| spoil(s, DATA, b"", |m| m.with(FLAGS, 3_u8))),
];

const NUMBERS: &[Case] = &[
    ("MSeq repeated", |s| data_with(s, MSEQ, s.sent)),
    ("MSeq skipped", |s| data_with(s, MSEQ, s.sent + 2)),
    ("MSeq half way round", |s| data_with(s, MSEQ, s.sent + 1 + (1 << 31))),
    ("MSeqAck of what was not sent", |s| data_with(s, MSEQ_ACK, s.received + 1000)),
    ("MSeqAck before the first message", |s| data_with(s, MSEQ_ACK, u32::MAX)),
    ("MSeqAck going back", |s| {
        s.send(DATA, b"");
        data_with(s, MSEQ_ACK, s.received - 1);
    }),
    ("fewer buffers than messages under way", |s| {
        spoil(s, DATA, b"bad", |m| m.with(BUFS, 0_u8).with(MSEQ_ACK, 0_u8));
    }),
];

const OUT_OF_TURN: &[Case] = &[
    ("Hello", |s| s.send(HELLO, &[0; 76])),
    ("HelloAck", |s| s.send(HELLO_ACK, &[0; 180])),
    ("a reserved MID", |s| s.send(0x3f, &[])),
    ("another reserved MID", |s| s.send(0x80, b"bad")),
    ("SinkAvail", |s| s.send(SINK_AVAIL, &[1; 20])),
    ("RdmaWrCompl", |s| s.send_count(RDMA_WR_COMPL, 1)),
    ("RdmaRdCompl with nothing advertised", |s| s.send_count(RDMA_RD_COMPL, 1)),
    ("SendSm with nothing advertised", |s| s.send(SEND_SM, &[])),
    ("two ChRcvBufs", |s| (0..2).for_each(|_| s.send_count(CH_RCV_BUF, 32768))),
    ("ChRcvBufAck that nobody asked for", |s| s.send_count(CH_RCV_BUF_ACK, 8192)),
    ("ModeChange to no mode", |s| s.send(MODE_CHANGE, &[0x70, 0, 0, 0])),
];

/// An advertisement whose inline byte starts the test stream. The peer will not answer Reads.
fn advertise(session: &mut Session, change: impl FnOnce(&mut Advert)) {
    let mut advert = Advert { length: 1 << 17, key: KEY, address: 0, inline: bytes(0, 1).to_vec() };
    change(&mut advert);
    session.link.withhold();
    session.send(SRC_AVAIL, &advert.body());
}

const ADVERTS: &[Case] = &[
    ("SrcAvail of nothing", |s| advertise(s, |a| a.length = 0)),
    ("SrcAvail over 2 GiB", |s| advertise(s, |a| a.length = u32::MAX)),
    ("SrcAvail shorter than its payload", |s| {
        advertise(s, |a| (a.length, a.inline) = (2, b"bad".into()))
    }),
    ("SrcAvail that wraps round", |s| advertise(s, |a| a.address = u64::MAX - 9)),
    ("SrcAvail with no payload", |s| advertise(s, |a| a.inline.clear())),
    ("DisConn inside a SrcAvail", |s| {
        advertise(s, |_| ());
        s.send(DISCONN, &[]);
    }),
    ("two SrcAvails", |s| {
        advertise(s, |_| ());
        advertise(s, |_| ());
    }),
    ("Data inside a SrcAvail", |s| {
        advertise(s, |_| ());
        s.send(DATA, b"bad");
    }),
];

/// Runs each case on a connection of its own, and reports all that went wrong.
fn each<C>(
    rig: &Rig,
    cases: &[(&str, C)],
    run: impl Fn(&C, &mut Session, &Socket) -> Result<(), String>,
) {
    let listener = rig.host().listener();
    let (mut bystander, its_socket) = rig.inbound(&listener);
    let mut wrong = Vec::new();
    for (name, case) in cases {
        println!("{name}");
        let (mut session, socket) = rig.marked(&listener);
        ping(&mut session, &socket);
        wrong.extend(run(case, &mut session, &socket).err().map(|why| format!("{name}: {why}")));
        ping(&mut bystander, &its_socket);
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

/// Checks that `offend` ends the connection, and is counted once.
fn counted(
    rig: &Rig,
    session: &mut Session,
    offend: impl FnOnce(&mut Session),
) -> Result<(), String> {
    let before = rig.host().count("protocol_errors");
    offend(session);
    if !session.ends() {
        return Err("the connection lives on".into());
    }
    match rig.host().count("protocol_errors") - before {
        1 => Ok(()),
        count => Err(format!("counted {count} times")),
    }
}

fn reset(socket: &Socket) -> Result<(), String> {
    match flow::read(socket, |_| 1000).error {
        Some(libc::ECONNRESET) => Ok(()),
        other => Err(format!("reading ended with {other:?}")),
    }
}

fn each_resets(cases: &[Case]) {
    Rig::test(|rig, _| {
        each(rig, cases, |offend, session, socket| {
            counted(rig, session, offend).and_then(|()| reset(socket))
        });
    });
}

/// Offences that need the module to have advertised a buffer, or the stream to have ended.
fn during_zero_copy(rig: &Rig) {
    type Offence = fn(&mut Session, u32);
    let cases: [(_, Offence); 4] = [
        ("one byte too many read", |s, rest| s.send_count(RDMA_RD_COMPL, rest + 1)),
        ("4 GiB read", |s, _| s.send_count(RDMA_RD_COMPL, u32::MAX)),
        ("too many read in two steps", |s, rest| {
            s.send_count(RDMA_RD_COMPL, rest - 1);
            s.send_count(RDMA_RD_COMPL, 2);
        }),
        ("a bad MSeq", |s, _| data_with(s, MSEQ, 0)),
    ];
    each(rig, &cases, |offend, session, mut socket| {
        thread::scope(|scope| {
            let writer = scope.spawn(move || socket.write_all(bytes(0, 1 << 18)));
            let (_, rest) = Advert::parse(&session.expect(SRC_AVAIL)).rest();
            let verdict = counted(rig, session, |session| offend(session, rest));
            session.link.wire.disconnect();
            let error = errno(writer.join().unwrap());
            assert!(error == libc::ECONNRESET || error == libc::EPIPE, "errno {error}");
            verdict
        })
    });

    let cases: [Case; 3] = [
        ("Data after DisConn", |s| s.send(DATA, b"bad")),
        ("SrcAvail after DisConn", |s| advertise(s, |_| ())),
        ("DisConn twice", |s| s.send(DISCONN, &[])),
    ];
    each(rig, &cases, |offend, session, socket| {
        session.send(DISCONN, &[]);
        counted(rig, session, offend)?;
        assert_eq!(flow::read(socket, |_| 1000).bytes, 0);
        assert!(BROKEN.contains(&errno(socket.send_with_flags(b"x", libc::MSG_NOSIGNAL))));
        Ok(())
    });
}

/// Offences that the device notices before the module does, and an abort.
fn for_the_transport(rig: &Rig) {
    fn lie(session: &mut Session, key: u32, exposed: usize) {
        let advert = Advert { length: 1 << 17, key, address: 0, inline: bytes(0, 1).to_vec() };
        session.link.expose(bytes(0, exposed));
        session.send(SRC_AVAIL, &advert.body());
    }
    let cases: [Case; 5] = [
        ("a Send larger than the buffer", |s| s.send(DATA, &vec![0; s.buffer_size + 4096])),
        ("SrcAvail with a wrong key", |s| lie(s, KEY + 1, 1 << 17)),
        ("SrcAvail of more than there is", |s| lie(s, KEY, 1000)),
        ("a Write with key 0", |s| s.link.wire.write(0, 0, b"bad")),
        ("AbortConn", |s| s.send(ABORT_CONN, &[])),
    ];
    each(rig, &cases, |offend, session, socket| {
        offend(session);
        reset(socket)?;
        session.ends().then_some(()).ok_or("the peer was not told".into())
    });

    // A flood with no regard for credits, at a program that does not read.
    let listener = rig.host().listener();
    listener.set_recv_buffer_size(16 << 10).unwrap();
    let (mut session, socket) = rig.inbound(&listener);
    (0..400).for_each(|n| session.post(session.compose(DATA, bytes(n * 1000, 1000))));
    assert!(session.is_stopped(), "the module took it all");
    drop(session);
    let end = flow::read(&socket, |_| 1000);
    assert!(end.error == Some(libc::ECONNRESET) && end.bytes < 200_000, "{end:?}");
}

/// Plausible messages with random fields, at a program that reads and writes in bulk.
fn random(rig: &Rig, seeds: std::ops::Range<u64>) {
    let listener = rig.host().listener();
    let (mut bystander, its_socket) = rig.inbound(&listener);
    for seed in seeds {
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        let (mut session, socket) = rig.marked(&listener);
        session.link.expose(bytes(0, 1 << 17));
        let (mut socket, size) = (&socket, rng.usize(1..1 << 17));
        thread::scope(|scope| {
            scope.spawn(
                move || while socket.read(&mut vec![0; size]).is_ok_and(|count| count > 0) {},
            );
            scope.spawn(move || socket.write_all(bytes(0, size * 2)));
            for _ in 0..12 {
                session.catch_up();
                session.post(random_message(&session, &mut rng));
            }
            drop(session);
        });
        ping(&mut bystander, &its_socket);
    }
    assert!(rig.host().count("protocol_errors") > 0);
}

fn random_message(session: &Session, rng: &mut Rng) -> Message {
    let mut number = || {
        let edges =
            [0, 1, 36, 37, 4096, 1 << 17, 1 << 31, u32::MAX, rng.u32(..1 << 17), rng.u32(..)];
        rng.choice(edges).unwrap()
    };
    let (a, b) = (number(), number());
    let message = match rng.u8(..12) {
        0..4 => session.compose(DATA, bytes(0, a as usize % 2000)),
        4..6 => {
            let advert =
                Advert { length: a, key: KEY, address: 0, inline: vec![1; b as usize % 9] };
            session.compose(SRC_AVAIL, &advert.body())
        }
        6..8 => session.compose(rng.choice([CH_RCV_BUF, RDMA_RD_COMPL]).unwrap(), &a.to_be_bytes()),
        8..11 => session.compose(rng.choice([SEND_SM, SRC_AVAIL_CANCEL, DISCONN]).unwrap(), &[]),
        _ => session.compose(rng.u8(..0x10), &a.to_be_bytes()),
    };
    match rng.choice([FLAGS, BUFS, BUFS, MSEQ_ACK]) {
        Some(field) if rng.u8(..5) == 0 => message.with(field, b),
        _ => message,
    }
}
