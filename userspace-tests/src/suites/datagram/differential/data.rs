//! The bytes of datagrams, their boundaries, and what comes with them.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut};
use std::os::fd::AsRawFd;
use std::time::Duration;

use libc::*;
use nix::sys::sendfile::sendfile;
use nix::sys::socket::{self, ControlMessage, MsgFlags, MultiHeaders, SockaddrStorage};

use super::{Case, Run};
use crate::fixture::{launch, pattern, Side};
use crate::suites::differential::sys::{ioctl, opt, poll, recvmsg};
use crate::testbed::sys::wild;

pub const CASES: &[Case] = &[
    ("sizes", sizes),
    ("truncation", truncation),
    ("peeking", peeking),
    ("vectors", vectors),
    ("batches", batches),
    ("corking", corking),
    ("control messages", control_messages),
    ("notifications", notifications),
    ("options", options),
    ("bad pointers", bad_pointers),
];

fn sizes(run: &Run) {
    let (client, server) = run.pair();
    let most = if run.ipv6 { 65527 } else { 65507 };
    for size in [0, 1, 233, 1000, 4060, 4061, 4072, 4073, 20_000, most - 8] {
        run.send(&client, &server, &pattern::bytes(1, size));
        run.note(ioctl(&server, FIONREAD));
        run.note_recv(&server, 1 << 16, 0);
    }
    for size in [most + 1, 65536, 100_000] {
        run.note(client.send(&vec![0; size]));
    }
    run.note(client.options().send_out_of_band(b"x"));
    run.note_recv(&server, 10, 0);
    run.note(ioctl(&server, FIONREAD));
}

fn truncation(run: &Run) {
    let (client, server) = run.pair();
    for (room, flags) in
        [(4, 0), (4, MSG_TRUNC), (0, 0), (0, MSG_TRUNC), (10, 0), (11, MSG_WAITALL), (4, MSG_OOB)]
    {
        run.send(&client, &server, b"0123456789");
        let message = recvmsg(&server, &[room], flags).unwrap();
        run.note((message.length, message.parts, message.flags, message.name_length));
        run.note_recv(&server, 10, 0);
    }
}

fn peeking(run: &Run) {
    let (client, server) = run.pair();
    for bytes in [&b"first"[..], b"", b"third"] {
        run.send(&client, &server, bytes);
    }
    for (room, flags) in [(2, MSG_PEEK), (0, MSG_PEEK | MSG_TRUNC), (9, MSG_PEEK)] {
        run.note_recv(&server, room, flags);
    }
    let offset = opt!(SOL_SOCKET, SO_PEEK_OFF);
    offset.set(&server, 0).unwrap();
    for flags in [MSG_PEEK, MSG_PEEK, MSG_PEEK, MSG_PEEK, 0, MSG_PEEK, MSG_PEEK, 0, 0, 0] {
        let message = recvmsg(&server, &[3], flags | MSG_DONTWAIT);
        run.note(message.map(|message| (message.length, message.parts, message.flags)));
        run.note((offset.get(&server), ioctl(&server, FIONREAD)));
    }
}

fn vectors(run: &Run) {
    let (client, server) = run.pair();
    let parts = [&b"one"[..], b"", b"two and three"].map(IoSlice::new);
    run.note(run.deliver(&server, 1, || client.options().send_vectored(&parts)));
    run.note(recvmsg(&server, &[1, 0, 5, 20], 0).unwrap().parts);
    run.note(run.deliver(&server, 1, || client.options().send_vectored(&[])));
    run.note_recv(&server, 10, 0);
}

fn batches(run: &Run) {
    let (client, server) = run.pair();
    let messages = [&b"a"[..], b"", b"ccc"].map(|bytes| [IoSlice::new(bytes)]);
    let sent = run.deliver(&server, 3, || {
        let mut headers = MultiHeaders::<SockaddrStorage>::preallocate(3, None);
        let (names, none): (_, [ControlMessage; 0]) = ([Some(server.address().into()); 3], []);
        let sent = socket::sendmmsg(
            client.as_raw_fd(),
            &mut headers,
            &messages,
            names,
            none,
            MsgFlags::empty(),
        );
        Ok(sent?.map(|message| message.bytes).collect::<Vec<_>>())
    });
    run.note(sent);
    let mut buffers = [[0; 2]; 5];
    let mut slices: Vec<_> = buffers.iter_mut().map(|buffer| [IoSliceMut::new(buffer)]).collect();
    let mut headers = MultiHeaders::<SockaddrStorage>::preallocate(5, None);
    let received = socket::recvmmsg(
        server.as_raw_fd(),
        &mut headers,
        &mut slices,
        MsgFlags::MSG_WAITFORONE,
        None,
    );
    let is_clients = |from| from == Some(client.address().into());
    let mut received: Vec<_> =
        received.unwrap().map(|one| (one.bytes, one.flags, is_clients(one.address))).collect();
    // Those that straddle the change of path may overtake each other.
    received.sort();
    run.note(received);
}

fn corking(run: &Run) {
    let (client, server) = run.pair();
    let more = |bytes: &[u8]| client.options().send_with_flags(bytes, MSG_MORE);
    run.note((more(b"one "), more(b"")));
    run.note_recv(&server, 100, 0);
    run.send(&client, &server, b"datagram");
    run.note_recv(&server, 100, 0);

    let cork = opt!(SOL_UDP, UDP_CORK);
    run.note((cork.set(&client, 7), cork.get(&client), client.send(b"a"), client.send(b"b")));
    run.deliver(&server, 1, || cork.set(&client, 0));
    run.note_recv(&server, 100, 0);

    run.note((more(&[1; 40_000]), more(&[2; 40_000])));
    run.send(&client, &server, b"alone");
    run.note_recv(&server, 1 << 16, 0);
    run.note(run.open(Side::A).options().send_with_flags(b"x", MSG_MORE));

    let file = File::open(launch::write("corked", pattern::bytes(2, 3000))).unwrap();
    run.note(run.deliver(&server, 1, || Ok(sendfile(&client, &file, None, 3000)?)));
    run.note_recv(&server, 1 << 16, 0);
}

fn control_messages(run: &Run) {
    let (client, server) = (run.on(Side::A), run.on(Side::B));
    let (class, hops, wanted) = match run.ipv6 {
        false => (
            opt!(SOL_IP, IP_TOS),
            opt!(SOL_IP, IP_TTL),
            [opt!(SOL_IP, IP_PKTINFO), opt!(SOL_IP, IP_RECVTTL), opt!(SOL_IP, IP_RECVTOS)],
        ),
        true => (
            opt!(SOL_IPV6, IPV6_TCLASS),
            opt!(SOL_IPV6, IPV6_UNICAST_HOPS),
            [
                opt!(SOL_IPV6, IPV6_RECVPKTINFO),
                opt!(SOL_IPV6, IPV6_RECVHOPLIMIT),
                opt!(SOL_IPV6, IPV6_RECVTCLASS),
            ],
        ),
    };
    wanted.iter().for_each(|option| option.set(&server, 1).unwrap());
    client.connect(server.address()).unwrap();
    for (traffic_class, hop_limit) in [(0, -1), (0x28, 9)] {
        class.set(&client, traffic_class).and(hops.set(&client, hop_limit)).unwrap();
        run.prepare(&client, &server, server.address());
        run.send(&client, &server, b"x");
        let message = recvmsg(&server, &[1], 0).unwrap();
        run.note((message.control, message.flags));
    }
    wanted.iter().for_each(|option| option.set(&server, 0).unwrap());
    opt!(SOL_SOCKET, SO_TIMESTAMP).set(&server, 1).unwrap();
    run.send(&client, &server, b"x");
    let control = recvmsg(&server, &[1], 0).unwrap().control;
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let seconds = u64::from_ne_bytes(control[16..24].try_into().unwrap());
    run.note((&control[..16], now.abs_diff(seconds) < 1000));
}

/// Each send gets its own, and the module's control messages get none.
fn notifications(run: &Run) {
    let (client, server) = run.pair();
    let take = || {
        poll(&client, 0, Duration::from_secs(60));
        recvmsg(&client, &[0], MSG_ERRQUEUE).unwrap().control
    };
    opt!(SOL_SOCKET, SO_ZEROCOPY).set(&client, 1).unwrap();
    run.deliver(&server, 1, || client.options().send_with_flags(b"lent", MSG_ZEROCOPY));
    run.note((take(), server.drain()));

    let stamps = SOF_TIMESTAMPING_TX_SCHED | SOF_TIMESTAMPING_OPT_ID | SOF_TIMESTAMPING_OPT_TSONLY;
    opt!(SOL_SOCKET, SO_TIMESTAMPING).set(&client, stamps as c_int).unwrap();
    for _ in 0..2 {
        run.deliver(&client, 1, || server.send_to(b"question", client.address()));
        run.send(&client, &server, b"stamped");
        run.note((take(), recvmsg(&client, &[0], MSG_ERRQUEUE).map(drop)));
    }
}

fn options(run: &Run) {
    let port = run.open(Side::A);
    for option in [
        opt!(SOL_SOCKET, SO_TYPE),
        opt!(SOL_SOCKET, SO_DOMAIN),
        opt!(SOL_SOCKET, SO_PROTOCOL),
        opt!(SOL_SOCKET, SO_RCVBUF),
        opt!(SOL_SOCKET, SO_SNDBUF),
        opt!(SOL_SOCKET, SO_REUSEPORT),
        opt!(SOL_SOCKET, SO_BROADCAST),
        opt!(SOL_SOCKET, SO_ZEROCOPY),
        opt!(SOL_IP, IP_MTU_DISCOVER),
        opt!(SOL_IPV6, IPV6_V6ONLY),
        opt!(SOL_TCP, TCP_NODELAY),
    ] {
        run.note((
            option.get(&port),
            option.set(&port, 1),
            option.set(&port, 9000),
            option.get(&port),
        ));
    }
    run.note((port.options().listen(1), port.options().accept().map(drop)));
    run.note((ioctl(&port, TIOCOUTQ), ioctl(&port, SIOCOUTQNSD)));
}

fn bad_pointers(run: &Run) {
    let (client, server) = run.pair();
    for call in wild::unconnected() {
        run.note((call.name, call.make(&run.open(Side::A).options())));
    }
    for call in wild::connected() {
        // What is left shows whether a failed receive used its datagram up.
        run.deliver(&client, 1, || server.send_to(b"unread", client.address()));
        run.note((call.name, call.make(&client.options()), client.drain()));
    }
    run.note(server.drain());
}
