//! Calls that must wait, fail and leave the socket as TCP's do.

use std::fs;
use std::io::Read;
use std::net::Ipv4Addr;
use std::thread;
use std::time::{Duration, Instant};

use libc::{EADDRINUSE, EINPROGRESS, EINVAL, POLLOUT, SOL_TCP};
use nix::sys::resource::{getrusage, UsageWho};

use crate::abi::*;
use crate::fixture::module::kernel_setting;
use crate::fixture::{local_address, parameter, set_int_option};
use crate::fixture::{socket_in_mode, switch_after_bytes, Side, Transport};
use crate::suites::differential::{sys::poll, PATIENCE};
use crate::suites::upgrade::{assert_on_rdma, await_upgrade, exchange, join};
use crate::testbed::sys::{become_user, Region};
use crate::testbed::{add, errno, flow, set};
use crate::Registry;

pub fn register(tests: &mut Registry) {
    add(tests, "safety::calls::fast_open", fast_open);
    add(tests, "safety::calls::fast_open_after_a_reset", fast_open_after_a_reset);
    add(tests, "safety::calls::poll_never_sleeps", poll_never_sleeps).rxe_only();
    add(tests, "safety::calls::bind_finds_a_native_listener", bind_finds_a_native_listener)
        .rxe_only();
    add(tests, "safety::calls::close_keeps_the_user", close_keeps_the_user);
    add(tests, "safety::calls::parameters_have_ranges", parameters_have_ranges);
    add(tests, "safety::calls::placement_is_a_send", placement_is_a_send).stock_only();
}

fn fast_open() {
    const CLIENT_AND_SERVER: u32 = 3;
    let path = "/proc/sys/net/ipv4/tcp_fastopen";
    let former = Side::BOTH.map(|side| side.run(|| fs::read_to_string(path).unwrap()));
    Side::BOTH.iter().for_each(|side| side.run(|| set(path, CLIENT_AND_SERVER)));
    for (kind, ipv6) in [(Transport::Tcp, false), (Transport::Auto, false), (Transport::Auto, true)]
    {
        let listener = kind.listener_at(Side::B, Side::B.address(ipv6, 0));
        set_int_option(&listener, SOL_TCP, libc::TCP_FASTOPEN, 8).unwrap();
        // The first connection fetches the cookie.
        for (round, blocking) in [true, true, false].into_iter().enumerate() {
            let client = Transport::Auto.socket(Side::A, ipv6);
            set_int_option(&client, SOL_TCP, libc::TCP_FASTOPEN_CONNECT, 1).unwrap();
            client.set_nonblocking(!blocking).unwrap();
            client.connect(&listener.local_addr().unwrap()).unwrap();
            assert!(round == 0 || poll(&listener, libc::POLLIN, Duration::ZERO) == 0);
            client.set_nonblocking(false).unwrap();
            client.send(b"early").unwrap();
            let (mut server, mut early) = (listener.accept().unwrap().0, [0; 5]);
            server.read_exact(&mut early).unwrap();
            assert_eq!(&early, b"early");
            exchange(&client, &server);
        }
    }
    Side::BOTH.iter().zip(former).for_each(|(side, value)| side.run(|| set(path, value)));
}

/// The socket keeps its old connection, and a send in any mode then fails and does not spin.
fn fast_open_after_a_reset() {
    for transport in [Transport::Tcp, Transport::Auto] {
        let (client, server) = transport.pair();
        let address = client.peer_addr().unwrap();
        if transport == Transport::Auto {
            await_upgrade([&client, &server]);
            assert_on_rdma(&client, &server);
        }
        server.set_linger(Some(Duration::ZERO)).unwrap();
        drop(server);
        assert_eq!(errno((&client).read(&mut [0])), libc::ECONNRESET);
        let flags = libc::MSG_FASTOPEN | libc::MSG_NOSIGNAL;
        assert_eq!(errno(client.send_to_with_flags(b"x", &address, flags)), libc::EISCONN);
        if transport == Transport::Auto {
            set_int_option(&client, SOL_TCP, SDP_MODE, SDP_MODE_STRICT).unwrap();
        }
        assert_eq!(errno(client.send_with_flags(b"x", libc::MSG_NOSIGNAL)), libc::EPIPE);
    }
}

fn poll_never_sleeps() {
    const ROUNDS: usize = 40;
    let listener = Transport::Strict.listener_at(Side::A, (Ipv4Addr::LOCALHOST, 0).into());
    let sleeps = || getrusage(UsageWho::RUSAGE_THREAD).unwrap().voluntary_context_switches();
    let mut slept = 0;
    // Reading the code in would count as a sleep.
    poll(&listener, POLLOUT, Duration::ZERO);
    for _ in 0..ROUNDS {
        let client = socket_in_mode(Side::A, false, SDP_MODE_STRICT);
        client.set_nonblocking(true).unwrap();
        assert_eq!(errno(client.connect(&listener.local_addr().unwrap())), EINPROGRESS);
        let (start, before) = (Instant::now(), sleeps());
        while poll(&client, POLLOUT, Duration::ZERO) != POLLOUT {
            assert!(start.elapsed() < PATIENCE);
        }
        slept += sleeps() - before;
        client.set_nonblocking(false).unwrap();
        assert_on_rdma(&client, &listener.accept().unwrap().0);
    }
    assert_eq!(slept, 0);
}

fn bind_finds_a_native_listener() {
    for ipv6 in [false, true] {
        let bound = |address| {
            let socket = socket_in_mode(Side::B, ipv6, SDP_MODE_NATIVE);
            socket.set_reuse_address(true).unwrap();
            socket.bind(&address).map(|()| socket)
        };
        let first = bound(Side::B.address(ipv6, 0).into()).unwrap();
        let address = first.local_addr().unwrap();
        drop(bound(address.clone()).unwrap());
        first.listen(8).unwrap();
        assert_eq!(errno(bound(address.clone())), EADDRINUSE);
        drop(first);
        bound(address).unwrap();
    }
}

/// TCP's last packets leave after the program's `close`, and a rule for its user must still hold.
fn close_keeps_the_user() {
    const USER: u32 = 4242;
    let _trigger = switch_after_bytes(1);
    let listener = Transport::Auto.listener(Side::B);
    let open = || {
        Side::A.enter();
        become_user(USER);
        Transport::Auto.open(false).unwrap()
    };
    let (client, server) = join(thread::spawn(open).join().unwrap(), &listener);
    exchange(&client, &server);
    await_upgrade([&client, &server]);
    // Earlier connections in TIME-WAIT may have had either port.
    let [near, far] = [&client, &server].map(|end| format!(":{:04X}", local_address(end).port()));
    let is_ours = |row: &&str| {
        row.split_whitespace().skip(1).zip([&near, &far]).all(|(end, port)| end.ends_with(port))
    };
    let sent = flow::fill(&client, 50_000);
    drop(client);
    let table = Side::A.proc_net("tcp");
    let row = table.lines().find(is_ours).expect("TCP's socket");
    assert_eq!(row.split_whitespace().nth(7), Some(&*USER.to_string()), "{row}");
    assert_eq!(flow::read(&server, |_| 50_000), flow::End { bytes: sent, error: None });
}

fn parameters_have_ranges() {
    for (name, least, most) in [
        ("traffic_class", 0, 255),
        ("zcopy_patience_ms", 0, 10_000),
        ("pipelined", 0, 1),
        ("sdp_inline_thresh", 0, 256),
        ("sdp_retry_count", 0, 7),
        ("sdp_ack_timeout", 8, 24),
        ("sdp_link_layer_ib_only", 0, 1),
        ("sdp_ofed_peers", 0, 1),
        ("recv_poll", 0, 1000),
        ("upgrade", 0, 1),
        ("soft_roce_reads", 0, 1),
        ("max_handshakes", 1, u32::MAX.into()),
        ("max_requests", 1, u32::MAX.into()),
        ("dgram_idle_s", 2, u32::MAX.into()),
        ("sdp_zcopy_thresh", 4096, u32::MAX.into()),
        ("trust_soft_iwarp_peers", 0, 1_i64),
    ] {
        let path = format!("/sys/module/sdp/parameters/{name}");
        for (good, bad) in [(least, least - 1), (most, most + 1)] {
            let _changed = parameter(name, good);
            let refusal = errno(fs::write(&path, bad.to_string()));
            assert!(refusal == EINVAL || bad > u32::MAX.into(), "{name}={bad}: {refusal}");
            assert_eq!(fs::read_to_string(&path).unwrap(), format!("{good}\n"));
        }
    }
}

/// Security modules are asked where the kernel's tracepoint for sends is.
fn placement_is_a_send() {
    const TRACING: &str = "/sys/kernel/tracing";
    let ((client, server), region) = (Transport::Sdp.pair(), Region::new(4096));
    region.map(&server, region.whole(), libc::PROT_WRITE, 0).unwrap();
    exchange(&client, &server);
    let _on = kernel_setting(format!("{TRACING}/events/sock/sock_send_length/enable"), 1);
    set(&format!("{TRACING}/trace"), "");
    sdp_iomap::iowrite(&client, b"placed", 0, 0).unwrap();
    let trace = fs::read_to_string(format!("{TRACING}/trace")).unwrap();
    assert!(trace.contains(&format!("-{} ", std::process::id())), "{trace}");
}
