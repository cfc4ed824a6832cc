//! Where native SDP sockets differ from TCP's: one test for each row of Documentation/differences.md.
//! Each asserts both sides of the difference.

use std::fmt::Debug;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr};
use std::process::Command;
use std::time::{Duration, Instant};

use libc::*;
use nix::sched::{unshare, CloneFlags};
use nix::sys::signal::{SaFlags, Signal};
use socket2::{Socket, Type};

use super::sys::{self, opt, State};
use super::{counting, cut_link, small_buffers, PATIENCE};
use crate::abi::{AF_INET6_SDP, AF_INET_SDP};
use crate::fixture::{eventually, local_address, output, Side, Transport};
use crate::Registry;

pub fn register(tests: &mut Registry) {
    macro_rules! add {
        ($name:ident) => {
            tests.add(concat!("differential::differences::", stringify!($name)), $name).rxe_only()
        };
    }
    add!(domain);
    add!(address_families);
    add!(separate_ports);
    add!(no_time_wait);
    add!(needs_a_device);
    add!(soft_iwarp_namespaces).siw_only().soak();
    add!(silent_peer).exclusive().soak();
    add!(full_backlog_on_iwarp).siw_only().soak();
    add!(no_self_connection);
    add!(no_fast_open);
    add!(shutdown_before_connect);
    add!(default_buffers);
    add!(send_queue_limit);
    add!(urgent_notice);
    add!(output_queue_after_a_reset);
    add!(refused_options);
    add!(inert_options);
    add!(negative_lengths);
    add!(no_timestamps);
    add!(no_retransmission_figures);
}

#[track_caller]
fn differ<T: PartialEq + Debug>(tcp: T, sdp: T, observe: impl Fn(Transport) -> T) {
    assert_ne!(tcp, sdp);
    assert_eq!(observe(Transport::Tcp), tcp, "over TCP");
    assert_eq!(observe(Transport::Sdp), sdp, "over SDP");
}

/// A call's errno, or 0.
fn errno<T>(result: io::Result<T>) -> i32 {
    result.err().map_or(0, |error| error.raw_os_error().unwrap())
}

fn fresh(transport: Transport) -> Socket {
    transport.socket(Side::A, false)
}

fn await_event(socket: &Socket, event: i16) {
    assert_ne!(sys::poll(socket, event, PATIENCE) & event, 0);
}

fn pair_with(transport: Transport, prepare: impl Fn(&Socket)) -> (Socket, Socket) {
    let listener = transport.listener(Side::B);
    prepare(&listener);
    let client = transport.connect(Side::A, local_address(&listener)).unwrap();
    (client, listener.accept().unwrap().0)
}

fn domain() {
    differ([AF_INET, AF_INET6], [AF_INET_SDP, AF_INET6_SDP], |transport| {
        [false, true].map(|ipv6| transport.socket(Side::A, ipv6).domain().unwrap().into())
    });
}

fn address_families() {
    differ([EAFNOSUPPORT; 2], [0; 2], |transport| {
        let mut own = [0; 16];
        own[..2].copy_from_slice(&(AF_INET_SDP as u16).to_ne_bytes());
        let wildcard = SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0)).into();
        [errno(sys::bind(&fresh(transport), &own)), errno(fresh(transport).bind(&wildcard))]
    });
}

fn separate_ports() {
    let listener = Transport::Tcp.listener_at(Side::B, Side::B.address(false, 9_001));
    let address = local_address(&listener);
    differ((0, EADDRINUSE), (ECONNREFUSED, 0), |transport| {
        let bound = transport.socket(Side::B, false).bind(&address.into());
        (errno(transport.connect(Side::A, address)), errno(bound))
    });
}

fn no_time_wait() {
    differ(EADDRINUSE, 0, |transport| {
        let (client, server) = transport.pair();
        let address = local_address(&server);
        drop(server);
        await_event(&client, POLLRDHUP);
        client.shutdown(Shutdown::Write).unwrap();
        eventually("the end", || sys::tcp_info(&client).unwrap().state() == State::Close);
        errno(transport.socket(Side::B, false).bind(&address.into()))
    });
}

fn needs_a_device() {
    unshare(CloneFlags::CLONE_NEWNET).unwrap();
    output(Command::new("ip").args(["link", "set", "lo", "up"]));
    differ(ECONNREFUSED, ENODEV, |transport| {
        let socket = Socket::new(transport.domain(false), Type::STREAM, None).unwrap();
        errno(socket.connect(&SocketAddr::from((Ipv4Addr::LOCALHOST, 9)).into()))
    });
}

fn soft_iwarp_namespaces() {
    differ([0; 2], [ENODEV, ECONNREFUSED], |transport| {
        let listener = transport.listener(Side::A);
        let outward = errno(transport.connect(Side::B, local_address(&listener)));
        let stray = transport.socket(Side::B, false);
        stray.bind(&Side::B.address(false, 0).into()).unwrap();
        Side::A.run(|| stray.listen(1)).unwrap();
        [outward, errno(transport.connect(Side::A, local_address(&stray)))]
    });
}

/// Starts a connect on each transport, and sees SDP's time out while TCP's goes on.
fn only_sdp_times_out(address: impl Fn(Transport) -> SocketAddr) {
    let start = Instant::now();
    let [tcp, sdp] = [Transport::Tcp, Transport::Sdp].map(|transport| {
        let socket = fresh(transport);
        socket.set_nonblocking(true).unwrap();
        assert_eq!(errno(socket.connect(&address(transport).into())), EINPROGRESS);
        socket
    });
    await_event(&sdp, POLLERR);
    assert!(start.elapsed() > Duration::from_secs(5));
    assert_eq!(sdp.take_error().unwrap().and_then(|error| error.raw_os_error()), Some(ETIMEDOUT));
    assert_eq!(sys::tcp_info(&tcp).unwrap().state(), State::SynSent);
}

fn silent_peer() {
    // This leaves the peer's link-layer address known.
    drop(Transport::Tcp.pair());
    let _cut = cut_link();
    only_sdp_times_out(|_| Side::B.address(false, 9));
}

fn full_backlog_on_iwarp() {
    let [(tcp, _tcp_clients), (sdp, _sdp_clients)] =
        [Transport::Tcp, Transport::Sdp].map(|transport| {
            let listener = transport.listener(Side::B);
            listener.listen(1).unwrap();
            let connect = || transport.connect(Side::A, local_address(&listener)).unwrap();
            let clients = [connect(), connect()];
            (listener, clients)
        });
    only_sdp_times_out(|it| local_address(if it == Transport::Tcp { &tcp } else { &sdp }));

    // The request that was given up is not accepted, and takes no later one's place.
    (0..2).for_each(|_| drop(sdp.accept().unwrap()));
    let later = Transport::Sdp.connect(Side::A, local_address(&sdp)).unwrap();
    assert_eq!(sdp.accept().unwrap().1, later.local_addr().unwrap());
}

fn no_self_connection() {
    differ(0, ECONNREFUSED, |transport| {
        let socket = fresh(transport);
        socket.bind(&Side::A.address(false, 0).into()).unwrap();
        errno(socket.connect(&socket.local_addr().unwrap()))
    });
}

fn no_fast_open() {
    differ(0, EOPNOTSUPP, |transport| {
        let listener = transport.listener(Side::B);
        let address = listener.local_addr().unwrap();
        errno(fresh(transport).send_to_with_flags(b"data", &address, MSG_FASTOPEN))
    });
}

fn shutdown_before_connect() {
    differ(EPIPE, 0, |transport| {
        let (listener, client) = (transport.listener(Side::B), fresh(transport));
        assert_eq!(errno(client.shutdown(Shutdown::Write)), ENOTCONN);
        client.connect(&listener.local_addr().unwrap()).unwrap();
        errno(client.send_with_flags(b"data", MSG_NOSIGNAL))
    });
}

fn default_buffers() {
    differ([16 << 10, 128 << 10], [1 << 20; 2], |transport| {
        let socket = fresh(transport);
        [socket.send_buffer_size().unwrap(), socket.recv_buffer_size().unwrap()]
    });
}

fn send_queue_limit() {
    const SIZE: usize = 1 << 20;
    differ(true, false, |transport| {
        let (client, _server) = pair_with(transport, small_buffers);
        opt!(SOL_SOCKET, SO_SNDBUFFORCE).set(&client, 4 * SIZE as i32).unwrap();
        let sent = client.send_with_flags(&vec![0; SIZE], MSG_DONTWAIT).unwrap();
        assert!(sent >= 500_000);
        sent == SIZE
    });
}

fn urgent_notice() {
    const SIZE: usize = 60_000;
    differ(true, false, |transport| {
        let (client, server) = pair_with(transport, |s| s.set_recv_buffer_size(4096).unwrap());
        opt!(SOL_SOCKET, SO_SNDBUFFORCE).set(&client, 1 << 20).unwrap();
        sys::catch(Signal::SIGURG, SaFlags::SA_RESTART);
        sys::own(&server, false);
        assert_eq!(client.send_out_of_band(&counting(SIZE)).unwrap(), SIZE);
        await_event(&server, POLLIN);
        assert!(sys::ioctl(&client, sys::SIOCOUTQNSD).unwrap() > 0);
        let early = sys::caught(Signal::SIGURG);
        let mut received = 0;
        while received < SIZE - 1 {
            received += sys::recv(&server, SIZE - 1 - received, 0).unwrap().len();
        }
        eventually("SIGURG", || sys::caught(Signal::SIGURG));
        early
    });
}

fn output_queue_after_a_reset() {
    differ(4, 0, |transport| {
        let (client, server) = transport.pair();
        drop(server);
        await_event(&client, POLLRDHUP);
        client.send(b"lost").unwrap();
        await_event(&client, POLLERR);
        sys::ioctl(&client, sys::SIOCOUTQ).unwrap()
    });
}

fn refused_options() {
    let options = [
        opt!(SOL_SOCKET, SO_ATTACH_FILTER),
        opt!(SOL_SOCKET, SO_ATTACH_BPF),
        opt!(SOL_TCP, TCP_CONGESTION),
        opt!(SOL_TCP, TCP_MD5SIG),
        opt!(SOL_TCP, TCP_REPAIR),
        opt!(SOL_TCP, TCP_FASTOPEN_CONNECT),
        opt!(SOL_TCP, TCP_ULP),
        opt!(SOL_IP, IP_MINTTL),
        opt!(SOL_IP, IP_OPTIONS),
        opt!(SOL_IP, IP_TRANSPARENT),
    ];
    for option in options {
        let is_refused = |transport| errno(option.set(&fresh(transport), 1)) == ENOPROTOOPT;
        assert!(!is_refused(Transport::Tcp) && is_refused(Transport::Sdp), "{option}");
    }
}

fn inert_options() {
    differ((7, false), (7, true), |transport| {
        let (listener, option) = (transport.listener(Side::B), opt!(SOL_TCP, TCP_DEFER_ACCEPT));
        option.set(&listener, 5).unwrap();
        let rounded = option.get(&listener).unwrap();
        option.set(&listener, 1000).unwrap();
        let _client = transport.connect(Side::A, local_address(&listener)).unwrap();
        let wait = if transport == Transport::Tcp { Duration::from_millis(100) } else { PATIENCE };
        (rounded, sys::poll(&listener, POLLIN, wait) != 0)
    });
}

fn negative_lengths() {
    differ(0, EINVAL, |transport| {
        errno(opt!(SOL_IPV6, IPV6_V6ONLY).get_bytes(&transport.socket(Side::A, true), -1))
    });
}

fn no_timestamps() {
    differ(true, false, |transport| {
        let (client, server) = transport.pair();
        opt!(SOL_SOCKET, SO_TIMESTAMP).set(&server, 1).unwrap();
        let stamped = || {
            client.send(b"x").unwrap();
            !sys::recvmsg(&server, &[1], 0).unwrap().control.is_empty()
        };
        // The kernel starts to stamp packets a moment after it is first asked to.
        if transport == Transport::Tcp {
            eventually("a timestamp", stamped);
        }
        stamped()
    });
}

fn no_retransmission_figures() {
    differ((true, 1), (false, 0), |transport| {
        let info = sys::tcp_info(&transport.pair().0).unwrap();
        (info.rto() > 0, info.bytes_acked())
    });
}
