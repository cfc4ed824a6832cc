//! What is done to the TCP connection takes effect while its stream is on RDMA.

use std::thread::sleep;
use std::time::Duration;

use libc::{ECONNRESET, MSG_DONTWAIT};
use sdp_iomap::iowrite;
use socket2::Socket;

use super::{add_tests, assert_on_rdma, errno, exchange, moved_pair, pass};
use crate::abi::{SDP_MOVE, SDP_REASON_DIVERTED, SDP_TRANSPORT_TCP};
use crate::fixture::module::kernel_setting;
use crate::fixture::network::{filter, run, Undo};
use crate::fixture::{eventually, eventually_within, local_address, set_int_option, Side, Status};
use crate::suites::differential::sys;
use crate::testbed::sys::{Region, PAGE};
use crate::Registry;

pub fn register(tests: &mut Registry) {
    add_tests!(tests, "truth", rxe_only; later_route_into_a_tunnel,
        later_route_resets_a_mapped_stream, later_firewall_rule, conntrack_keeps_its_entry, another_host_answers);
}

/// Makes a tunnel, which leaves a stream on RDMA, and then has its client send through that.
fn divert(client: &Socket, server: &Socket) -> impl Sized {
    let tunnels = Side::BOTH.map(|side| {
        let ends = format!("local {} remote {}", side.ipv4(), side.peer().ipv4());
        run(side, &format!("ip link add later type ipip {ends}"));
        run(side, "ip link set later up");
        run(side, "sysctl -q net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.later.rp_filter=0");
        Undo::by(side, "ip link delete later")
    });
    assert_on_rdma(client, server);
    run(Side::A, "ip route add default dev later table 77");
    run(
        Side::A,
        &format!("ip rule add ipproto tcp dport {} table 77", local_address(server).port()),
    );
    (Undo::by(Side::A, "ip rule delete table 77"), tunnels)
}

fn later_route_into_a_tunnel() {
    let (client, server) = moved_pair();
    assert_on_rdma(&client, &server);
    let _diversion = divert(&client, &server);
    let before = Status::of(&server).rdma_received;
    pass(&client, &server);
    assert_eq!(Status::of(&server).rdma_received, before);
    eventually("the reason", || Status::of(&client).reason == SDP_REASON_DIVERTED);
}

/// It cannot go back to TCP, and must not go round the tunnel.
fn later_route_resets_a_mapped_stream() {
    let ((client, server), region) = (moved_pair(), Region::new(PAGE));
    region.map(&server, region.whole(), libc::PROT_WRITE, 0).unwrap();
    pass(&server, &client);
    iowrite(&client, b"before", 0, 0).unwrap();
    let back = set_int_option(&client, libc::SOL_TCP, SDP_MOVE, SDP_TRANSPORT_TCP);
    assert_eq!(errno(back), Some(libc::EBUSY));
    let _diversion = divert(&client, &server);
    assert!(iowrite(&client, b"secret", 0, 0).is_err());
    assert_eq!(errno(sys::recv(&server, 1, 0)), Some(ECONNRESET));
    assert!(region.with(0..6, |bytes| bytes == b"before"));
}

fn later_firewall_rule() {
    let (client, server) = moved_pair();
    assert_on_rdma(&client, &server);
    let port = local_address(&server).port();
    let rule = filter(Side::B, "input", &format!("tcp dport {port} drop"));
    let before = Side::B.stats();
    eventually_within(Duration::from_secs(15), "the link to go", || {
        Side::B.stats()["connections"] == 0
    });
    client.send(b"barred").unwrap();
    sleep(Duration::from_millis(500));
    assert_eq!(errno(sys::recv(&server, 9, MSG_DONTWAIT)), Some(libc::EAGAIN));
    drop(rule);
    assert_eq!(sys::recv(&server, 6, libc::MSG_WAITALL).unwrap(), b"barred");
    eventually("the count", || Side::B.stats().since(&before)["left_rdma tcp_silent"] == 1);
}

/// The firewall resets a connection that it has forgotten.
fn conntrack_keeps_its_entry() {
    let rules = "meta l4proto tcp ct state established accept ; tcp flags syn accept ; meta l4proto tcp reject with tcp reset";
    let _firewall = filter(Side::B, "input", rules);
    Side::B.run(|| {
        let _short =
            kernel_setting("/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_established", 6);
        let (client, server) = moved_pair();
        client
            .set_tcp_keepalive(&socket2::TcpKeepalive::new().with_time(Duration::from_secs(10)))
            .unwrap();
        for _ in 0..13 {
            assert_on_rdma(&client, &server);
            sleep(Duration::from_secs(1));
        }
        super::move_to_tcp(&client, &server);
        exchange(&client, &server);
    });
}

/// The server's address has gone to a host that knows nothing of the connection.
fn another_host_answers() {
    let (client, server) = moved_pair();
    assert_on_rdma(&client, &server);
    let _stranger =
        filter(Side::B, "input", "udp dport 4791 drop ; meta l4proto tcp reject with tcp reset");
    client.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
    assert_eq!(errno(sys::recv(&client, 1, 0)), Some(ECONNRESET));
}
