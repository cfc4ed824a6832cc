//! Taking a device out of service under load.

use std::process::{self, Command};
use std::time::Duration;

use serde_json::Value;

use super::{add, earn_rdma, enable_both_sides, refusal};
use crate::abi::SDP_REASON_DRAINED;
use crate::fixture::datagram::Protocol;
use crate::fixture::launch::{run, Traffic};
use crate::fixture::{eventually, eventually_within, kernel, output, Side, Status, Transport::*};
use crate::suites::tools::check::assert_stops_at;
use crate::suites::upgrade::flow::{under_traffic, Flow, Way};
use crate::suites::upgrade::{assert_on_rdma, exchange};
use crate::Registry;

pub fn register(tests: &mut Registry) {
    add(tests, "drain::driver_is_reloaded", driver_is_reloaded).stock_only();
    add(tests, "drain::one_device", one_device);
    add(tests, "drain::lists_what_cannot_move", lists_what_cannot_move);
    add(tests, "drain::datagrams", datagrams);
}

fn state(side: Side) -> Value {
    let status: Value = serde_json::from_str(&run(side, "sdp status --json")).unwrap();
    status["devices"].as_array().unwrap().iter().find(|it| it["name"] == side.device()).unwrap()
        ["state"]
        .clone()
}

fn await_rdma(flow: &Flow) {
    let limit = kernel().stretch(Duration::from_secs(30));
    eventually_within(limit, "RDMA", || flow.ends.iter().all(|end| Status::of(end).is_upgraded()));
    flow.await_rdma();
}

fn driver_is_reloaded() {
    enable_both_sides();
    let (traffic, (client, server)) = (Traffic::afresh(), Tcp.pair());
    under_traffic([&client, &server], [Way::Buffered, Way::Written], |flow| {
        await_rdma(flow);
        assert!(run(Side::A, "sdp drain").ends_with("left on all devices: 0\n"));
        flow.await_tcp();
        Side::BOTH
            .iter()
            .for_each(|&side| drop(run(side, &format!("rdma link delete {}", side.device()))));
        output(Command::new("rmmod").arg("rdma_rxe"));
        output(Command::new("modprobe").arg("rdma_rxe"));
        for side in Side::BOTH {
            run(side, &format!("rdma link add {} type rxe netdev {}", side.device(), side.link()));
            assert_eq!(state(side), "drained");
        }
        eventually("a try to be refused", || Status::of(&client).reason == SDP_REASON_DRAINED);
        run(Side::A, "sdp resume");
        await_rdma(flow);
    });
    let counts = Side::BOTH.map(|side| traffic.of(side));
    assert!(counts[0]["left_rdma drained"] + counts[1]["left_rdma drained"] >= 1);
    assert!(counts.iter().all(|it| it["resets"] + it["left_rdma link_failed"] == 0), "{counts:?}");
}

/// It is the server's, and its client is told why.
fn one_device() {
    enable_both_sides();
    let (client, server) = Tcp.pair();
    assert!(refusal(Side::A, "sdp drain rxe_c").contains("rxe_b"));
    under_traffic([&client, &server], [Way::Short, Way::Buffered], |flow| {
        await_rdma(flow);
        run(Side::A, "sdp drain rxe_b");
        assert_eq!([Side::A, Side::B].map(state), ["active", "drained"]);
        eventually("a try to be refused", || Status::of(&client).reason == SDP_REASON_DRAINED);
        flow.await_tcp();
        let listener = Auto.listener(Side::B);
        assert_stops_at(&crate::fixture::local_address(&listener).to_string(), "peer", "(drained)");
        assert!(refusal(Side::B, "sdp check").contains("sdp resume rxe_b"));
        run(Side::A, "sdp resume rxe_b");
        await_rdma(flow);
    });
}

fn lists_what_cannot_move() {
    Traffic::afresh();
    let (native, strict, auto) = (Sdp.pair(), Strict.pair(), Auto.pair());
    earn_rdma(&auto.0, &auto.1);
    let said = refusal(Side::A, "sdp drain rxe_b");
    let words = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    let process = format!("sdp-test[{}]", process::id());
    let rows: Vec<_> =
        said.lines().filter_map(|line| line.strip_prefix(&process)).map(words).collect();
    assert_eq!(rows, ["b rxe_b native SDP 1", "b rxe_b strict mode 1"], "{said}");
    assert_eq!((state(Side::B), Status::of(&auto.1).is_upgraded()), ("draining".into(), false));
    exchange(&auto.0, &auto.1);
    // They have no other way, so they go on, and so can new ones.
    [native, strict, Strict.pair()]
        .iter()
        .for_each(|(client, server)| assert_on_rdma(client, server));
}

fn datagrams() {
    let (sender, receiver) = (Protocol::Sdp.on(Side::A, false), Protocol::Sdp.on(Side::B, false));
    sender.warm(&receiver, receiver.address());
    assert_eq!(sender.row()["device"], "rxe_a");
    run(Side::A, "sdp drain");
    assert!(!sender.pass(b"by UDP", &receiver, receiver.address()).1);
    run(Side::A, "sdp resume");
    sender.warm(&receiver, receiver.address());
}
