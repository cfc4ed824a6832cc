//! RDMA fails under a stream in auto mode, whose programs must see nothing of it.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::thread::sleep;
use std::time::Duration;

use super::flow::{under_traffic, Flow, Way};
use super::{add, add_tests, assert_on_rdma, await_return, exchange};
use super::{ask_to_move, move_to_tcp, move_when_ready, moved_pair};
use crate::abi::{
    SDP_REASON_LINK_FAILED, SDP_REASON_PEER_LEFT, SDP_REASON_PENDING, SDP_TRANSPORT_TCP,
    SDP_TRANSPORT_UPGRADED,
};
use crate::fixture::module::defaults;
use crate::fixture::network::{drop_roce, filter, run, Undo};
use crate::fixture::{
    eventually, eventually_within, kernel, output, parameter, patient, pattern, provider,
    rebuild_network, Kernel, Provider, Side, Status, Transport,
};
use crate::suites::differential::sys;
use crate::Registry;

/// Every path, in one direction or the other.
const WAYS: [(&str, [Way; 2]); 3] = [
    ("buffered", [Way::Short, Way::Buffered]),
    ("zero_copy", [Way::Read, Way::Written]),
    ("detached", [Way::Sendfile, Way::Notified]),
];

/// What happens to the network, and returns once that is over or the stream is past it.
type Fault = fn(&Flow);

const FAULTS: [(&str, Fault); 9] = [
    ("blackout", blackout),
    ("link_blinks", link_blinks),
    ("output_dropped", output_dropped),
    ("address_added_again", address_added_again),
    ("mac_changed", mac_changed),
    ("mtu_lowered", mtu_lowered),
    ("roce_dropped_with_few_retries", roce_dropped),
    ("path_crawls", path_crawls),
    ("queue_overflows", queue_overflows),
];

pub fn register(tests: &mut Registry) {
    for (name, ways) in WAYS {
        add(tests, &format!("failover::moves::{name}"), move || moves(ways, 6)).timeout(120);
        add(tests, &format!("failover::many_moves::{name}"), move || moves(ways, 300))
            .timeout(900)
            .soak();
        add(tests, &format!("failover::device_removed::{name}"), move || device_removed(ways));
        add(tests, &format!("failover::roce_dropped::{name}"), move || {
            survives(ways, 7, roce_dropped)
        })
        .rxe_only();
    }
    for (index, (name, fault)) in FAULTS.into_iter().enumerate() {
        let ways = WAYS[index % WAYS.len()].1;
        add(tests, &format!("failover::{name}"), move || {
            let _default = parameter("soft_roce_reads", 0);
            survives(ways, 6, fault)
        })
        .rxe_only()
        .timeout(120);
        // That setting is for a driver that is patched, as the debug kernel's is.
        add(tests, &format!("failover::with_reads::{name}"), move || survives(WAYS[1].1, 6, fault))
            .rxe_only()
            .debug_only()
            .timeout(120);
    }
    add_tests!(tests, "failover"; port_goes_down);
    add_tests!(tests, "failover", rxe_only; last_bytes_after_close, half_closed,
        before_any_payload, lost_urgent_byte, urgent_byte_during_a_try, comes_back_after_repair, no_reads_by_default);
}

fn returns() -> u64 {
    Side::BOTH.iter().map(|side| side.stats()["returns"]).sum()
}

/// The stream moves each way again and again, with either end leading.
fn moves(ways: [Way; 2], rounds: usize) {
    let _stays = parameter("upgrade_after_bytes", u32::MAX);
    let _stays_too = parameter("upgrade_after_calls", 0);
    let (client, server) = moved_pair();
    let before = Side::A.stats();
    under_traffic([&client, &server], ways, |flow| {
        for round in 0..rounds {
            flow.await_rdma();
            move_to_tcp(flow.ends[round % 2], flow.ends[1 - round % 2]);
            flow.await_tcp();
            // It waits for each end to have read what its last link brought.
            move_when_ready(&client, &server);
        }
    });
    assert!(Side::A.stats().since(&before)["returns"] >= rounds as u64);
}

fn device_removed(ways: [Way; 2]) {
    let (client, server) = moved_pair();
    under_traffic([&client, &server], ways, |flow| {
        flow.await_rdma();
        run(Side::B, &format!("rdma link delete {}", Side::B.device()));
        await_return(flow.ends);
        flow.await_tcp();
        let kind = if provider() == Provider::Rxe { "rxe" } else { "siw" };
        run(Side::B, &format!("rdma link add {} type {kind} netdev veth_b", Side::B.device()));
        move_when_ready(&client, &server);
        flow.await_rdma();
    });
    drop((client, server));
    rebuild_network(provider());
}

/// With 7 retries, soft-RoCE never gives up. With 6, it does so as a card would.
fn survives(ways: [Way; 2], retries: u8, fault: Fault) {
    let _retries = parameter("sdp_retry_count", retries);
    let (client, server) = moved_pair();
    under_traffic([&client, &server], ways, |flow| {
        flow.await_rdma();
        let (before, _defaults) = (returns(), defaults());
        // A change of an option passes the limit on to a stream that has its link already.
        flow.ends.iter().for_each(|end| end.set_keepalive(false).unwrap());
        fault(flow);
        eventually("both ends to have left RDMA", || returns() >= before + 2);
        flow.await_progress(|status| status.tcp_received + status.rdma_received);
    });
    drop((client, server));
    rebuild_network(provider());
}

fn roce_dropped(flow: &Flow) {
    let _loss = drop_roce(Side::B, 0);
    await_return(flow.ends);
    flow.await_tcp();
}

fn blackout(_: &Flow) {
    let _loss = Side::BOTH.map(|side| filter(side, "input", "drop"));
    sleep(Duration::from_secs(8));
}

fn link_blinks(_: &Flow) {
    run(Side::A, "ip link set veth_a down");
    sleep(Duration::from_secs(2));
    run(Side::A, "ip link set veth_a up");
}

fn output_dropped(_: &Flow) {
    let _loss = filter(Side::A, "output", "drop");
    sleep(Duration::from_secs(1));
}

fn address_added_again(_: &Flow) {
    run(Side::A, &format!("ip address delete {}/24 dev veth_a", Side::A.ipv4()));
    sleep(Duration::from_secs(1));
    run(Side::A, &format!("ip address add {}/24 dev veth_a", Side::A.ipv4()));
}

fn mac_changed(_: &Flow) {
    run(Side::A, "ip link set veth_a address 02:00:00:00:00:77");
    sleep(Duration::from_secs(1));
    run(Side::B, "ip neighbour flush dev veth_b");
}

fn mtu_lowered(_: &Flow) {
    Side::BOTH.iter().for_each(|&side| run(side, &format!("ip link set {} mtu 1500", side.link())));
}

/// Puts a queueing discipline on A's link until the stream has left RDMA, and returns its counters.
fn shape(flow: &Flow, discipline: &str) -> String {
    run(Side::A, &format!("tc qdisc add dev veth_a root {discipline}"));
    let _undo = Undo::by(Side::A, "tc qdisc delete dev veth_a root");
    eventually("an end to leave RDMA", || {
        flow.ends.iter().any(|end| !Status::of(end).is_upgraded())
    });
    output(Side::A.command("tc").args(["-s", "qdisc", "show", "dev", "veth_a"]))
}

fn queue_overflows(flow: &Flow) {
    let discipline = match kernel() {
        // It has no token bucket.
        Kernel::Debug => "netem rate 2mbit limit 7",
        _ => "tbf rate 2mbit burst 10k limit 30k",
    };
    let report = shape(flow, discipline);
    assert!(!report.contains("(dropped 0,"), "{report}");
}

fn path_crawls(flow: &Flow) {
    shape(flow, "netem loss 1% duplicate 1% delay 2ms 2ms");
}

/// Nothing is sent, so only the device's event can tell either end. B loses no more than its carrier.
fn port_goes_down() {
    let (client, server) = moved_pair();
    assert_on_rdma(&client, &server);
    let before = Side::BOTH.map(Side::stats);
    run(Side::A, "ip link set veth_a down");
    let has_left = |(side, before): (Side, _)| side.stats().since(before)["returns"] > 0;
    let is_leaving = |end| Status::of(end).reason == SDP_REASON_LINK_FAILED;
    eventually("both queue pairs to go", || {
        Side::BOTH.iter().all(|side| {
            !output(side.command("rdma").args(["resource", "show", "qp"])).contains("type RC")
        })
    });
    run(Side::A, "ip link set veth_a up");
    exchange(&client, &server);
    eventually("the counts", || Side::BOTH.into_iter().zip(&before).all(has_left));
    assert!(is_leaving(&client) && is_leaving(&server));
    drop((client, server));
    rebuild_network(provider());
}

fn read_all(mut from: &socket2::Socket) -> Vec<u8> {
    let mut bytes = Vec::new();
    from.read_to_end(&mut bytes).expect("a read");
    bytes
}

/// The peer's record must not draw a reset from the socket that is closed.
fn last_bytes_after_close() {
    let _defaults = defaults();
    let ((a, b), (c, d)) = (moved_pair(), moved_pair());
    assert_on_rdma(&a, &b);
    assert_on_rdma(&c, &d);
    let _loss = Side::BOTH.map(|side| drop_roce(side, 0));
    let bytes = pattern::bytes(3, 60_000);
    for mut writer in [a, d] {
        writer.write_all(&bytes).unwrap();
    }
    for reader in [b, c] {
        assert!(read_all(&reader) == bytes);
        assert_eq!(Status::of(&reader).tcp_received, bytes.len());
        assert!(reader.take_error().unwrap().is_none());
    }
}

fn half_closed() {
    let _defaults = defaults();
    let (client, mut server) = moved_pair();
    assert_on_rdma(&client, &server);
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(read_all(&server), b"");
    let _loss = drop_roce(Side::A, 0);
    server.write_all(b"reply").unwrap();
    await_return([&client, &server]);
    assert_eq!(sys::recv(&server, 1, libc::MSG_DONTWAIT).unwrap(), b"");
    server.shutdown(Shutdown::Write).unwrap();
    assert_eq!(read_all(&client), b"reply");
}

/// The disconnect is lost, so only the bytes on TCP tell a blocked reader that its peer has left.
fn before_any_payload() {
    let (client, server) = moved_pair();
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| sys::recv(&server, 10, 0).unwrap());
        let _loss = drop_roce(Side::B, 0);
        ask_to_move(&client, SDP_TRANSPORT_TCP);
        client.send(b"by TCP").unwrap();
        assert_eq!(reader.join().unwrap(), b"by TCP");
    });
    exchange(&client, &server);
    assert_eq!(Status::of(&server).reason, SDP_REASON_PEER_LEFT);
}

fn lost_urgent_byte() {
    let _defaults = defaults();
    let (client, server) = moved_pair();
    assert_on_rdma(&client, &server);
    let _loss = drop_roce(Side::B, 0);
    client.send_out_of_band(b"ab!").unwrap();
    client.send(b"cd").unwrap();
    eventually("the replay", || Status::of(&server).tcp_received == 5);
    assert_eq!(sys::recv(&server, 1, libc::MSG_OOB).unwrap(), b"!");
    assert_eq!(sys::recv(&server, 9, 0).unwrap(), b"ab");
    assert_eq!(sys::recv(&server, 9, 0).unwrap(), b"cd");
}

/// A read passes over the byte, as on TCP, while nobody can tell where the peer's bytes there end.
fn urgent_byte_during_a_try() {
    let (_defaults, _forgets) = (defaults(), parameter("upgrade_memory_s", 0));
    let (client, server) = Transport::Auto.pair();
    let _loss = drop_roce(Side::B, 1000);
    ask_to_move(&client, SDP_TRANSPORT_UPGRADED);
    server.send_out_of_band(b"!").unwrap();
    let is_at_mark = || sys::ioctl(&client, sys::SIOCATMARK).unwrap() == 1;
    eventually("the urgent byte", is_at_mark);
    assert_eq!(super::errno(sys::recv(&client, 9, libc::MSG_DONTWAIT)), Some(libc::EAGAIN));
    assert_eq!((is_at_mark(), Status::of(&client).reason), (false, SDP_REASON_PENDING));
}

/// The stream earns its way back by its traffic alone, after tries that have failed.
fn comes_back_after_repair() {
    let _defaults = defaults();
    let (client, server) = moved_pair();
    under_traffic([&client, &server], [Way::Buffered, Way::Short], |flow| {
        flow.await_rdma();
        let (before, loss) = (Side::A.stats(), drop_roce(Side::B, 0));
        eventually("another try", || Side::A.stats().since(&before)["connects"] > 0);
        flow.await_tcp();
        drop(loss);
        eventually_within(Duration::from_secs(30), "RDMA again", || {
            flow.ends.iter().all(|end| Status::of(end).is_upgraded())
        });
        flow.await_rdma();
    });
}

/// Soft-RoCE warns if the network disturbs a Read. Writes still bring bulk without a copy.
fn no_reads_by_default() {
    let _defaults = defaults();
    // In a busy guest the reader is often late, and each miss in a row doubles what is copied.
    let _patient = patient();
    let kinds: [fn() -> _; 3] = [moved_pair, || Transport::Strict.pair(), || Transport::Sdp.pair()];
    for (pair, ways) in kinds.into_iter().flat_map(|pair| [(pair, WAYS[1].1), (pair, WAYS[2].1)]) {
        let (client, server) = pair();
        let before = Side::BOTH.map(Side::stats);
        let count = |name| [0, 1].map(|end| Side::BOTH[end].stats().since(&before[end])[name]);
        under_traffic([&client, &server], ways, |flow| {
            flow.await_rdma();
            eventually("Writes from the program's pages", || {
                count("rx_sinkavail_bytes")[0] > 4 << 20 && count("tx_zcopy_bytes")[1] > 4 << 20
            });
        });
        assert_eq!(count("post_send SDP_MID_RDMARDCOMPL"), [0, 0]);
    }
}
