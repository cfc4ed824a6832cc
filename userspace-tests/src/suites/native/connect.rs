//! Each way in which `connect` can fail has an errno of its own.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::process::Command;

use socket2::{Socket, Type};

use super::traffic::counted;
use super::{errno, sys};
use crate::fixture::module::kernel_setting;
use crate::fixture::Side::{A, B};
use crate::fixture::Transport::Sdp;
use crate::fixture::{local_address, output};
use crate::Registry;

pub fn register(tests: &mut Registry) {
    tests.add("native::no_rdma_device_is_enodev", no_rdma_device);
    tests.add("native::no_route_is_enetunreach", || {
        assert_eq!(failure(Ipv4Addr::new(198, 51, 100, 1)), libc::ENETUNREACH);
    });
    tests.add("native::no_neighbour_is_ehostunreach", || {
        assert_eq!(failure(Ipv4Addr::new(192, 0, 2, 71)), libc::EHOSTUNREACH);
    });
    tests.add("native::no_listener_is_econnrefused", no_listener).exclusive();
    // The CM's own retries would take over a minute, and TCP's two.
    tests.add("native::a_silent_peer_is_etimedout", a_silent_peer).timeout(20);
    tests.add("native::avoids_the_ports_of_tcp", avoids_the_ports_of_tcp).exclusive().siw_only();
}

fn failure(host: Ipv4Addr) -> i32 {
    errno(Sdp.connect(A, (host, 5001).into()))
}

fn ip(command: &mut Command, words: &str) {
    output(command.args(words.split(' ')));
}

fn no_rdma_device() {
    sys::unshare_network();
    for words in [
        "link set lo up",
        "link add near up type veth peer far",
        "link set far up",
        "address add 192.0.2.1/24 dev near",
    ] {
        ip(&mut Command::new("ip"), words);
    }
    for host in [B.ipv4(), Ipv4Addr::LOCALHOST] {
        let socket = Socket::new(Sdp.domain(false), Type::STREAM, None).unwrap();
        let result = socket.connect(&SocketAddr::from((host, 5001)).into());
        assert_eq!(errno(result), libc::ENODEV, "{host}");
    }
}

fn no_listener() {
    let [a, _] = counted(|| {
        let bound = Sdp.socket(B, false);
        bound.bind(&B.address(false, 0).into()).unwrap();
        assert_eq!(errno(Sdp.connect(A, local_address(&bound))), libc::ECONNREFUSED);
        assert_eq!(errno(Sdp.connect(A, B.address(true, 5001))), libc::ECONNREFUSED);
    });
    assert_eq!(a["connect_failures"], 2);
}

/// The neighbour is known, but no interface has its hardware address.
fn a_silent_peer() {
    let neighbour = format!("192.0.2.72 lladdr 02:00:00:00:00:72 dev {}", A.link());
    ip(&mut A.command("ip"), &format!("neighbour replace {neighbour}"));
    assert_eq!(failure(Ipv4Addr::new(192, 0, 2, 72)), libc::ETIMEDOUT);
    ip(&mut A.command("ip"), &format!("neighbour delete {neighbour}"));
}

/// iWARP's own connection needs a port of TCP's, and a third of those on offer are taken.
fn avoids_the_ports_of_tcp() {
    let listener = Sdp.listener(B);
    A.run(|| {
        let _range = kernel_setting("/proc/sys/net/ipv4/ip_local_port_range", "61000 61299");
        let take = |port| TcpListener::bind((A.ipv4(), port)).unwrap();
        let _taken: Vec<_> = (61000..61300).step_by(3).map(take).collect();
        for _ in 0..20 {
            let _client = Sdp.connect(A, local_address(&listener)).unwrap();
            listener.accept().unwrap();
        }
    });
}
