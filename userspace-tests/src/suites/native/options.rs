//! OFED's socket options and ioctls, and the module's parameters.

use std::fs;

use libc::{EINVAL, IPPROTO_TCP, SOL_SOCKET, SO_KEEPALIVE};

use super::errno;
use super::sys::{query, Query};
use super::traffic::{counted, exchange, receive, send};
use crate::abi::*;
use crate::fixture::Side::{A, B};
use crate::fixture::Transport::Sdp;
use crate::fixture::{eventually, int_option, local_address, parameter, set_int_option};
use crate::Registry;

/// Every parameter, with its default.
const PARAMETERS: [(&str, u32); 12] = [
    ("max_handshakes", 256),
    ("max_orphans", 16384),
    ("max_requests", 1024),
    ("rcvbuf_initial_size", 4096),
    ("recv_poll", 50),
    ("sdp_ack_timeout", 17),
    ("sdp_fmr_pool_size", 2),
    ("sdp_inline_thresh", 256),
    ("sdp_link_layer_ib_only", 0),
    ("sdp_ofed_peers", 0),
    ("sdp_retry_count", 7),
    ("sdp_zcopy_thresh", 65536),
];

pub fn register(tests: &mut Registry) {
    tests.add("native::zcopy_thresh_has_a_range", zcopy_thresh_has_a_range);
    tests.add("native::last_bind_err", last_bind_err);
    tests.add("native::ofed_tcp_options", ofed_tcp_options);
    tests.add("native::unknown_options", unknown_options);
    tests.add("native::queue_ioctls", queue_ioctls);
    tests.add("native::keepalive_at_level_27", keepalive_at_level_27).exclusive();
    tests.add("native::parameters_have_defaults", parameters_have_defaults).exclusive();
    tests.add("native::link_layer_ib_only", link_layer_ib_only).exclusive();
    tests.add("native::rcvbuf_initial_size", rcvbuf_initial_size).exclusive();
}

fn zcopy_thresh_has_a_range() {
    let socket = Sdp.socket(A, false);
    let get = || int_option(&socket, IPPROTO_TCP, SDP_ZCOPY_THRESH).unwrap();
    let set = |value| set_int_option(&socket, IPPROTO_TCP, SDP_ZCOPY_THRESH, value);
    assert_eq!(get(), -1);
    for value in [0, SDP_ZCOPY_THRESH_MIN, SDP_ZCOPY_THRESH_MAX] {
        set(value).unwrap();
        assert_eq!(get(), value);
    }
    for value in [-1, 1, SDP_ZCOPY_THRESH_MIN - 1, SDP_ZCOPY_THRESH_MAX + 1] {
        assert_eq!(errno(set(value)), EINVAL, "{value}");
        assert_eq!(get(), SDP_ZCOPY_THRESH_MAX);
    }
}

fn last_bind_err() {
    let (listener, socket) = (Sdp.listener(B), Sdp.socket(B, false));
    let last = || int_option(&socket, IPPROTO_TCP, SDP_LAST_BIND_ERR).unwrap();
    assert_eq!(last(), 0);
    assert_eq!(errno(socket.bind(&local_address(&listener).into())), libc::EADDRINUSE);
    assert_eq!(last(), -libc::EADDRINUSE);
    assert_eq!(errno(socket.bind(&A.address(false, 0).into())), libc::EADDRNOTAVAIL);
    assert_eq!(last(), -libc::EADDRNOTAVAIL);
    socket.bind(&B.address(false, 0).into()).unwrap();
    assert_eq!(last(), 0);
    let set = set_int_option(&socket, IPPROTO_TCP, SDP_LAST_BIND_ERR, 0);
    assert_eq!(errno(set), libc::ENOPROTOOPT);
}

fn ofed_tcp_options() {
    let (client, _server) = Sdp.pair();
    for (name, value) in [(libc::TCP_NODELAY, 1), (libc::TCP_CORK, 1), (libc::TCP_KEEPIDLE, 77)] {
        assert_ne!(int_option(&client, IPPROTO_TCP, name).unwrap(), value);
        set_int_option(&client, IPPROTO_TCP, name, value).unwrap();
        assert_eq!(int_option(&client, IPPROTO_TCP, name).unwrap(), value);
    }
}

fn unknown_options() {
    const TOPSPIN_LEVEL: i32 = 1025;
    let socket = Sdp.socket(A, false);
    assert_eq!(errno(int_option(&socket, IPPROTO_TCP, 99)), libc::ENOPROTOOPT);
    assert_eq!(errno(set_int_option(&socket, IPPROTO_TCP, 99, 1)), libc::ENOPROTOOPT);
    assert_eq!(errno(int_option(&socket, TOPSPIN_LEVEL, 256)), libc::EOPNOTSUPP);
    assert_eq!(errno(set_int_option(&socket, TOPSPIN_LEVEL, 256, 1)), libc::ENOPROTOOPT);
}

fn queue_ioctls() {
    let listener = Sdp.listener(B);
    assert_eq!(errno(query(&listener, Query::Unread)), EINVAL);
    assert_eq!(errno(query(&listener, Query::Unsent)), EINVAL);

    let (client, server) = Sdp.pair();
    send(&client, 1000, 1000);
    eventually("the bytes to arrive", || query(&server, Query::Unread).unwrap() == 1000);
    super::sys::await_sent(&client);
    receive(&server, 1000, 1000);
    assert_eq!(query(&server, Query::Unread).unwrap(), 0);
}

/// libsdp sets SO_KEEPALIVE this way.
fn keepalive_at_level_27() {
    counted(|| {
        let (client, server) = Sdp.pair();
        set_int_option(&client, IPPROTO_TCP, libc::TCP_KEEPIDLE, 1).unwrap();
        set_int_option(&client, AF_INET_SDP, SO_KEEPALIVE, 1).unwrap();
        assert_eq!(int_option(&client, SOL_SOCKET, SO_KEEPALIVE).unwrap(), 1);
        eventually("a probe", || A.stats()["keepalive_probes"] > 0);
        exchange(&client, &server);
    });
}

fn parameters_have_defaults() {
    let read = |name| {
        let text = fs::read_to_string(format!("/sys/module/sdp/parameters/{name}")).expect(name);
        text.trim().parse::<u32>().expect(name)
    };
    for (name, default) in PARAMETERS {
        assert_eq!(read(name), default, "{name}");
        let other = if default == 0 { 1 } else { default - 1 };
        let _changed = parameter(name, other);
        assert_eq!(read(name), other, "{name}");
    }
}

fn link_layer_ib_only() {
    let listener = Sdp.listener(B);
    let only_infiniband = parameter("sdp_link_layer_ib_only", 1);
    assert_eq!(errno(Sdp.connect(A, local_address(&listener))), libc::ENETUNREACH);
    drop(only_infiniband);
    Sdp.connect(A, local_address(&listener)).unwrap();
}

/// TCP_MAXSEG is the most that one message carries: the peer's buffer, less the 16-byte header.
fn rcvbuf_initial_size() {
    // Buffers come in two sizes.
    for (wanted, size) in [(4096, 4096), (4097, 32768), (32768, 32768)] {
        let _size = parameter("rcvbuf_initial_size", wanted);
        let (client, _server) = Sdp.pair();
        let payload = int_option(&client, IPPROTO_TCP, libc::TCP_MAXSEG).unwrap();
        assert_eq!(payload, size - 16, "{wanted}");
    }
}
