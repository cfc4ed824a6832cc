//! Options and control messages that need TCP: they bring a stream back, and then work.

use std::ffi::c_int;
use std::io::{self, IoSlice, Write};
use std::time::{Duration, Instant};

use libc::{EBUSY, EEXIST, ENOENT, ENOTCONN, TLS_RX, TLS_TX};
use libc::{EINVAL, ENOPROTOOPT, EOPNOTSUPP, MSG_DONTWAIT, MSG_ERRQUEUE, MSG_WAITALL};
use libc::{SOL_IP, SOL_SOCKET, SOL_TCP};
use socket2::{MsgHdr, SockFilter, Socket};

use super::{add_tests, ask_to_move, assert_on_rdma, assert_stays, await_return, errno, exchange};
use super::{join, move_to_rdma, moved_pair};
use crate::abi::{SDP_MODE, SDP_MODE_NATIVE, SDP_MOVE, SDP_TRANSPORT_UPGRADED};
use crate::abi::{SDP_REASON_PEER_REFUSED, SDP_REASON_SECURED, SDP_REASON_SOCKET_OPTION};
use crate::fixture::module::{self, defaults};
use crate::fixture::sys::set_option;
use crate::fixture::{eventually, pattern, set_int_option};
use crate::fixture::{Side, Status, Transport};
use crate::suites::differential::sys::{self, opt, Opt};
use crate::Registry;

const PACING: Opt = opt!(SOL_SOCKET, SO_MAX_PACING_RATE);
const TIMESTAMPING: Opt = opt!(SOL_SOCKET, SO_TIMESTAMPING);
const TXTIME: Opt = Opt { level: SOL_SOCKET, number: 61, name: "SO_TXTIME" };
const TX_DELAY: Opt = Opt { level: SOL_TCP, number: 37, name: "TCP_TX_DELAY" };
const ULP: Opt = opt!(SOL_TCP, TCP_ULP);
const REPORT_SOFTWARE: c_int = libc::SOF_TIMESTAMPING_SOFTWARE as c_int;

/// Options that need TCP and let the stream flow, each with a value that turns it on.
const FEATURES: [(Opt, &[u8]); 6] = [
    (PACING, &1_000_000_000u32.to_ne_bytes()),
    (opt!(SOL_SOCKET, SO_TIMESTAMPNS), &1u32.to_ne_bytes()),
    (TIMESTAMPING, &REPORT_SOFTWARE.to_ne_bytes()),
    // The clock comes first, and the flags are 0.
    (TXTIME, &(libc::CLOCK_MONOTONIC as u64).to_le_bytes()),
    (TX_DELAY, &10u32.to_ne_bytes()),
    // Four no-operations.
    (opt!(SOL_IP, IP_OPTIONS), &[1; 4]),
];

pub fn register(tests: &mut Registry) {
    add_tests!(tests, "giving_way"; set_afterwards, set_before_the_protocol, inherited,
        ordinary_options, off_or_invalid, refused_without_tcp, pacing, arrival_times, filter, repair,
        stamp_of_one_send);
    add_tests!(tests, "giving_way"; tls_request, tls_before_the_move,
        tls_with_a_blocked_reader, tls_records_that_came_by_rdma, tls_holds_the_module);
}

/// A connection whose bytes have been seen to go by RDMA.
#[track_caller]
fn pair_on_rdma() -> (Socket, Socket) {
    let (client, server) = moved_pair();
    assert_on_rdma(&client, &server);
    (client, server)
}

/// Checks that a socket goes back to TCP for its option, and that TCP then carries an exchange.
#[track_caller]
fn assert_gives_way(socket: &Socket, peer: &Socket) {
    await_return([socket, peer]);
    assert_stays(socket, SDP_REASON_SOCKET_OPTION);
    let before = Status::of(socket);
    exchange(socket, peer);
    let after = Status::of(socket);
    assert_eq!((after.rdma_sent, after.rdma_received), (before.rdma_sent, before.rdma_received));
}

/// Sends a byte, and asks for the time at which it is acknowledged.
fn send_stamped(socket: &Socket) -> io::Result<usize> {
    let header = [SOL_SOCKET, libc::SO_TIMESTAMPING].map(c_int::to_ne_bytes).concat();
    let mut control = (size_of::<libc::cmsghdr>() + 4).to_ne_bytes().to_vec();
    control.extend(header);
    control.extend(libc::SOF_TIMESTAMPING_TX_ACK.to_ne_bytes());
    let data = [IoSlice::new(b"x")];
    socket.sendmsg(&MsgHdr::new().with_buffers(&data).with_control(&control), 0)
}

fn set_afterwards() {
    let before = Side::A.stats();
    for (option, value) in FEATURES {
        println!("{option}");
        let (client, server) = pair_on_rdma();
        option.set_bytes(&client, value).unwrap();
        assert_gives_way(&client, &server);
        let again = set_int_option(&client, SOL_TCP, SDP_MOVE, SDP_TRANSPORT_UPGRADED);
        assert_eq!(errno(again), Some(EOPNOTSUPP));
    }
    let count = Side::A.stats().since(&before)["left_rdma socket_option"];
    assert_eq!(count as usize, FEATURES.len());
}

fn set_before_the_protocol() {
    let (_defaults, listener) = (defaults(), Transport::Auto.listener(Side::B));
    let on: &[u8] = &1u32.to_ne_bytes();
    for (option, value) in FEATURES.into_iter().chain([(opt!(SOL_SOCKET, SO_TIMESTAMP), on)]) {
        println!("{option}");
        let client = Transport::Tcp.socket(Side::A, false);
        option.set_bytes(&client, value).unwrap();
        set_option(&client, SOL_TCP, libc::TCP_ULP, b"sdp").unwrap();
        let (client, server) = join(client, &listener);
        ask_to_move(&client, SDP_TRANSPORT_UPGRADED);
        assert_gives_way(&client, &server);
    }
    let (client, server) = join(Transport::Auto.socket(Side::A, false), &listener);
    move_to_rdma(&client, &server);
}

fn inherited() {
    let (_defaults, listener) = (defaults(), Transport::Auto.listener(Side::B));
    let connect = || join(Transport::Auto.socket(Side::A, false), &listener);
    let (client, server) = connect();
    move_to_rdma(&client, &server);
    PACING.set(&listener, 1_000_000_000).unwrap();
    let (client, server) = connect();
    ask_to_move(&client, SDP_TRANSPORT_UPGRADED);
    assert_stays(&client, SDP_REASON_PEER_REFUSED);
    assert_gives_way(&server, &client);
}

fn ordinary_options() {
    let (client, server) = pair_on_rdma();
    for (option, value) in [
        (opt!(SOL_TCP, TCP_NODELAY), 1),
        (opt!(SOL_TCP, TCP_QUICKACK), 1),
        (opt!(SOL_TCP, TCP_KEEPIDLE), 60),
        (opt!(SOL_SOCKET, SO_KEEPALIVE), 1),
        (opt!(SOL_SOCKET, SO_PRIORITY), 3),
        (opt!(SOL_SOCKET, SO_SNDBUF), 100_000),
        (opt!(SOL_SOCKET, SO_ZEROCOPY), 1),
        (opt!(SOL_IP, IP_TOS), 0x10),
    ] {
        option.set(&client, value).unwrap();
    }
    opt!(SOL_TCP, TCP_CONGESTION).set_bytes(&client, b"reno").unwrap();
    assert_on_rdma(&client, &server);
}

fn off_or_invalid() {
    let (client, server) = pair_on_rdma();
    PACING.set(&client, -1).unwrap();
    PACING.set_bytes(&client, &[0xff; 8]).unwrap();
    for option in [opt!(SOL_SOCKET, SO_TIMESTAMP), TIMESTAMPING, TX_DELAY] {
        option.set(&client, 0).unwrap();
    }
    opt!(SOL_IP, IP_OPTIONS).set_bytes(&client, &[]).unwrap();
    for option in [TX_DELAY, TXTIME, opt!(SOL_TCP, TCP_REPAIR)] {
        assert_eq!(errno(option.set(&client, -2)), Some(EINVAL), "{option}");
    }
    assert_eq!(errno(set_int_option(&client, SOL_TCP, 9999, 1)), Some(ENOPROTOOPT));
    assert_on_rdma(&client, &server);
}

fn refused_without_tcp() {
    for transport in [Transport::Strict, Transport::Sdp] {
        let (client, server) = transport.pair();
        for (option, value) in FEATURES {
            assert_eq!(errno(option.set_bytes(&client, value)), Some(ENOPROTOOPT), "{option}");
        }
        assert_eq!(errno(send_stamped(&client)), Some(EOPNOTSUPP));
        opt!(SOL_SOCKET, SO_TIMESTAMP).set(&client, 1).unwrap();
        assert_on_rdma(&client, &server);
    }
    let paced = Transport::Auto.socket(Side::B, false);
    PACING.set(&paced, 1000).unwrap();
    set_int_option(&paced, SOL_TCP, SDP_MODE, SDP_MODE_NATIVE).unwrap();
    assert_eq!(errno(paced.listen(1)), Some(ENOPROTOOPT));
}

/// TCP sends its first ten segments unpaced, and these bytes take a second at the rate.
fn pacing() {
    const RATE: usize = 400_000;
    let (client, server) = pair_on_rdma();
    PACING.set(&client, RATE as c_int).unwrap();
    let (bytes, start) = (pattern::bytes(2, RATE), Instant::now());
    std::thread::scope(|scope| {
        scope.spawn(|| (&client).write_all(&bytes).unwrap());
        assert!(sys::recv(&server, RATE, MSG_WAITALL).unwrap() == bytes);
    });
    assert!(start.elapsed() > Duration::from_millis(500), "{:?}", start.elapsed());
    assert_gives_way(&client, &server);
}

fn arrival_times() {
    for option in [opt!(SOL_SOCKET, SO_TIMESTAMP), opt!(SOL_SOCKET, SO_TIMESTAMPNS)] {
        let (client, server) = pair_on_rdma();
        option.set(&server, 1).unwrap();
        // The kernel starts to stamp packets a moment after it is first asked to.
        eventually("a timestamp", || {
            client.send(b"x").unwrap();
            !sys::recvmsg(&server, &[1], 0).unwrap().control.is_empty()
        });
        assert_gives_way(&server, &client);
    }
}

fn filter() {
    let (client, server) = pair_on_rdma();
    server.attach_filter(&[SockFilter::new(libc::BPF_RET as u16, 0, 0, 0)]).unwrap();
    client.send(b"x").unwrap();
    assert_eq!(sys::poll(&server, libc::POLLIN, Duration::from_millis(300)), 0);
    server.detach_filter().unwrap();
    assert_eq!(sys::recv(&server, 9, 0).unwrap(), b"x");
    await_return([&client, &server]);
    assert_stays(&server, SDP_REASON_SECURED);
}

/// A checkpoint finds what RDMA had brought in TCP's own queue.
fn repair() {
    const RECEIVE_QUEUE: c_int = 1;
    let (client, server) = pair_on_rdma();
    let before = Status::of(&server).rdma_received;
    client.send(b"unread").unwrap();
    eventually("the bytes to arrive", || Status::of(&server).rdma_received == before + 6);
    opt!(SOL_TCP, TCP_REPAIR).set(&server, 1).unwrap();
    opt!(SOL_TCP, TCP_REPAIR_QUEUE).set(&server, RECEIVE_QUEUE).unwrap();
    assert_eq!(sys::recv(&server, 9, libc::MSG_PEEK | MSG_DONTWAIT).unwrap(), b"unread");
    opt!(SOL_TCP, TCP_REPAIR).set(&server, 0).unwrap();
    assert_eq!(sys::recv(&server, 9, 0).unwrap(), b"unread");
    assert_gives_way(&server, &client);
}

fn stamp_of_one_send() {
    let (client, server) = pair_on_rdma();
    assert_eq!(send_stamped(&client).unwrap(), 1);
    assert_eq!(sys::recv(&server, 9, 0).unwrap(), b"x");
    eventually("the stamp", || sys::recvmsg(&client, &[200], MSG_ERRQUEUE).is_ok());
    assert_gives_way(&client, &server);
}

fn tls_key(direction: c_int) -> Opt {
    Opt { level: libc::SOL_TLS, number: direction, name: "a key" }
}

/// Asks for kernel TLS, and sets a key of TLS 1.3 with AES-GCM for each direction.
#[track_caller]
fn start_tls(socket: &Socket, directions: &[c_int]) {
    let mut key = [0x0304, libc::TLS_CIPHER_AES_GCM_128].map(u16::to_ne_bytes).concat();
    key.resize(40, 7);
    ULP.set_bytes(socket, b"tls").unwrap();
    directions.iter().for_each(|&direction| tls_key(direction).set_bytes(socket, &key).unwrap());
}

/// Without a key it changes nothing, and its errors are TCP's.
fn tls_request() {
    assert_eq!(
        errno(ULP.set_bytes(&Transport::Auto.socket(Side::A, false), b"tls")),
        Some(ENOTCONN)
    );
    assert_eq!(errno(ULP.set_bytes(&Transport::Auto.listener(Side::B), b"tls")), Some(ENOTCONN));
    assert_eq!(errno(ULP.set_bytes(&Transport::Strict.pair().0, b"tls")), Some(EEXIST));
    let (client, server) = pair_on_rdma();
    assert_eq!(errno(ULP.set_bytes(&client, b"tlsx")), Some(ENOENT));
    assert_eq!(errno(tls_key(TLS_TX).set_bytes(&client, &[0; 40])), Some(ENOPROTOOPT));
    start_tls(&client, &[]);
    assert_eq!(ULP.get_bytes(&client, 4).unwrap(), b"tls\0");
    assert_eq!(errno(ULP.set_bytes(&client, b"tls")), Some(EEXIST));
    assert_eq!(errno(tls_key(TLS_TX).get_bytes(&client, 40)), Some(EBUSY));
    assert_on_rdma(&client, &server);
}

fn tls_before_the_move() {
    let _defaults = defaults();
    let (before, (client, server)) = (Side::A.stats(), Transport::Auto.pair());
    [&client, &server].into_iter().for_each(|end| start_tls(end, &[TLS_TX, TLS_RX]));
    exchange(&client, &server);
    assert_eq!(Side::A.stats().since(&before)["stayed_tcp socket_option"], 1);
    opt!(SOL_SOCKET, SO_KEEPALIVE).set(&client, 1).unwrap();
}

fn tls_with_a_blocked_reader() {
    let (client, server) = pair_on_rdma();
    std::thread::scope(|scope| {
        let before = Side::A.stats();
        let reader = scope.spawn(|| sys::recv(&client, 9, 0).unwrap());
        eventually("the call", || Side::A.stats().since(&before)["sdp_recvmsg() calls"] > 0);
        start_tls(&client, &[TLS_TX]);
        assert_eq!(Side::A.stats().since(&before)["left_rdma socket_option"], 1);
        server.send(b"plain").unwrap();
        assert_eq!(reader.join().unwrap(), b"plain");
    });
    client.send(b"secret").unwrap();
    // A record of application data.
    assert_eq!(sys::recv(&server, 3, libc::MSG_PEEK).unwrap(), [23, 3, 3]);
    start_tls(&server, &[TLS_RX]);
    assert_eq!(sys::recv(&server, 9, 0).unwrap(), b"secret");
}

/// The peer encrypts by itself, and its records are unread when the key is set.
fn tls_records_that_came_by_rdma() {
    let bytes = pattern::bytes(2, 40_000);
    let (mut encrypter, tap) = Transport::Tcp.pair();
    start_tls(&encrypter, &[TLS_TX]);
    encrypter.write_all(&bytes).unwrap();
    drop(encrypter);
    let records = sys::recv(&tap, 2 * bytes.len(), MSG_WAITALL).unwrap();

    let (mut client, server) = pair_on_rdma();
    let all = Status::of(&server).rdma_received + records.len();
    client.write_all(&records).unwrap();
    eventually("the records to arrive", || Status::of(&server).rdma_received == all);
    start_tls(&server, &[TLS_RX]);
    assert!(sys::recv(&server, bytes.len(), MSG_WAITALL).unwrap() == bytes);
}

/// TLS keeps a copy of its first socket's table of calls, which must not be the module's.
fn tls_holds_the_module() {
    let (client, server) = pair_on_rdma();
    [&client, &server].into_iter().for_each(|end| start_tls(end, &[TLS_TX, TLS_RX]));
    exchange(&client, &server);
    assert!(module::try_unload().is_err());
    drop((client, server));
    module::unload();
    let (client, server) = Transport::Tcp.pair();
    [&client, &server].into_iter().for_each(|end| start_tls(end, &[TLS_TX, TLS_RX]));
    exchange(&client, &server);
    module::load();
}
