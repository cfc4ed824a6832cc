//! Loss, reordering, delay and a link that goes down, in the middle of each kind of transfer.

use super::Suite;
use crate::fixture::module::reads_only_if_patched;
use crate::fixture::{eventually, has_zero_copy, parameter, patient, Parameter, Transport};
use crate::harness::Test;
use crate::testbed::fabric::{on_rdma, transport, Fabric, Host};
use crate::testbed::flow::{self, Flow, Outcome, Shape};
use crate::testbed::ledger::Ledger;
use crate::testbed::BROKEN;
use socket2::Socket;
use std::io::Read;
use std::thread::{self, sleep};
use std::time::Duration;

/// A lost last packet costs 4.096 microseconds times two to the power of this: 134 ms.
pub const ACK_TIMEOUT: u8 = 15;
/// How often a test tries to catch a transfer on the path that it wants.
pub const ATTEMPTS: usize = 20;

const IMPAIRMENTS: [(&str, &str); 3] =
    [("loss", "loss 5%"), ("reordering", "delay 2ms reorder 25%"), ("delay", "delay 20ms")];

pub fn register(suite: &mut Suite) {
    for (name, netem) in IMPAIRMENTS {
        suite.add(format!("network::{name}"), move || impaired(netem, 256 << 10, 0));
        suite
            .add_long(format!("network::{name}_long"), move || impaired(netem, 8 << 20, 30))
            .map(Test::stock_only);
    }
    suite.add("network::brief_outage", brief_outage);
    suite.add("network::advertisement_behind_a_loss", advertisement_behind_a_loss).rxe_only();
    suite.add("network::link_down_and_up", link_down_and_up);
    // Unpatched, soft-RoCE warns if the link goes down just as it begins to answer a Read.
    suite
        .add("network::link_down_under_zero_copy", link_down_under_zero_copy)
        .debug_only()
        .soak()
        .timeout(400);
    suite.add("network::link_stays_down", link_stays_down);
    suite.add("network::idle_across_a_flap", idle_across_a_flap).rxe_only().timeout(120);
}

/// Starts a flow, and waits until it is taking the path that its shape asks for.
pub fn flowing(fabric: &Fabric, shape: Shape) -> Flow {
    flowing_on(fabric, shape, || flow::watchful(fabric.pair_on_rdma()))
}

/// The same, with no keepalive or user timeout.
fn flowing_patiently(fabric: &Fabric, shape: Shape) -> Flow {
    flowing_on(fabric, shape, || fabric.pair_on_rdma())
}

/// On a busy machine a connection may miss its first advertisements, and then copies for long.
pub fn flowing_on(fabric: &Fabric, shape: Shape, pair: impl Fn() -> (Socket, Socket)) -> Flow {
    for _ in 0..ATTEMPTS {
        let goal = fabric.count(shape.counter()) + shape.write as u64 / 2;
        let on_path = || fabric.count(shape.counter()) > goal;
        let flow = Flow::start(pair(), shape);
        eventually("the flow to start", || on_path() || flow.received() > 8 * shape.write);
        if on_path() {
            return flow;
        }
        flow.finish().assert_intact();
    }
    panic!("no flow raised {}", shape.counter());
}

/// The impairment starts under running transfers, which must each move `amount` by its own path.
fn impaired(netem: &str, amount: u64, connections: usize) {
    let _reads = netem.contains("reorder").then(reads_only_if_patched);
    // Repeated packets outlast the default patience, and the flow would rightly turn to copying.
    let _patient = patient();
    let _timeout = parameter("sdp_ack_timeout", ACK_TIMEOUT);
    let fabric = Fabric::standing().with_netem();
    let ledger = Ledger::open(fabric.hosts());
    let shapes =
        [if has_zero_copy() { Shape::ZERO_COPY } else { Shape::BUFFERED }, Shape::BUFFERED];
    let pair = || {
        let pair = fabric.pair_on_rdma();
        // What is queued must drain when the flow stops.
        pair.0.set_send_buffer_size(64 << 10).unwrap();
        pair
    };
    let flows = shapes.map(|shape| flowing_on(&fabric, shape, pair));

    fabric.impair(netem);
    let before = fabric.far.stats();
    while !flows.iter().any(|flow| flow.ended().contains(&true)) {
        let moved = fabric.far.stats().since(&before);
        if shapes.iter().all(|shape| moved[shape.counter()] >= amount) {
            break;
        }
        sleep(Duration::from_millis(50));
    }
    for _ in 0..connections {
        let (client, server) = fabric.pair();
        flow::transfer(&client, &server, Shape::STAGED, 300_000).assert_intact();
    }
    let discipline = fabric.near.tool(&format!("tc -s qdisc show dev {}", fabric.near.link));
    assert!(!discipline.contains("Sent 0 bytes"), "{discipline}");
    fabric.mend();
    flows.into_iter().for_each(|flow| flow.finish().assert_intact());
    assert_eq!(fabric.count("protocol_errors"), 0);
    ledger.settle();
}

/// Has pages pinned only while a call lends them, so that a pin shows a transfer.
fn no_leases() -> Parameter {
    parameter("zcopy_lease_ms", 0)
}

/// Calls `cut` under a zero-copy flow. Returns whether that caught it with pages pinned.
fn cut_under(flow: &Flow, fabric: &Fabric, ledger: &Ledger, cut: impl FnOnce()) -> bool {
    let before = fabric.near.stats();
    cut();
    // A device that fails at once has unpinned already, from a flow that was still registering.
    // In auto mode the flows then go on, and give TCP what the device had not delivered.
    let since = fabric.near.stats().since(&before);
    let failed = flow.ended()[0] || since["tx_replayed_bytes"] > 0;
    ledger.pins() > 0 || failed && since["registrations"] > 0
}

/// Drops every packet, from a moment at which a new zero-copy flow has pages pinned.
fn blackout_while_pinned(
    fabric: &Fabric,
    ledger: &Ledger,
    start: fn(&Fabric, Shape) -> Flow,
) -> Flow {
    for _ in 0..ATTEMPTS {
        let flow = start(fabric, Shape::ZERO_COPY);
        if cut_under(&flow, fabric, ledger, || fabric.impair("loss 100%")) {
            return flow;
        }
        fabric.mend();
        flow.finish().assert_errors_among(&BROKEN);
    }
    panic!("no cut fell inside a zero-copy transfer");
}

/// An outage shorter than the transport's retries loses nothing.
fn brief_outage() {
    let _no_leases = no_leases();
    // Eight tries of a second each.
    let _timeout = parameter("sdp_ack_timeout", 18);
    let fabric = Fabric::standing().with_netem();
    let ledger = Ledger::open(fabric.hosts());
    let buffered = flowing_patiently(&fabric, Shape::BUFFERED);
    let zero_copy = blackout_while_pinned(&fabric, &ledger, flowing_patiently);
    sleep(Duration::from_millis(200));
    fabric.mend();
    for flow in [zero_copy, buffered] {
        flow.advance(512 << 10);
        flow.finish().assert_intact();
    }
    ledger.settle();
}

/// A message is lost, and pages are registered before it has been repeated.
fn advertisement_behind_a_loss() {
    let fabric = Fabric::standing().with_netem();
    let ledger = Ledger::open(fabric.hosts());
    let (client, server) = fabric.pair_on_rdma();
    let size = Shape::ZERO_COPY.write;
    fabric.impair("loss 100%");
    let lost = client.send(flow::bytes(0, 100)).unwrap();
    let outcome = thread::scope(|scope| {
        let writer = scope.spawn(|| flow::write_from(&client, lost, |sent| lost + size - sent));
        eventually("the advertisement", || fabric.near.count("registrations") > 0);
        fabric.mend();
        let reader = flow::read(&server, |_| size);
        Outcome::new(writer.join().unwrap(), reader)
    });
    outcome.assert_intact();
    drop((client, server));
    ledger.settle();
}

fn link_down_and_up() {
    survives_a_link_flap(1, |fabric, _, host| {
        let flow = flowing(fabric, Shape::BUFFERED);
        host.set_link(false);
        (vec![flow], true)
    });
}

fn link_down_under_zero_copy() {
    // A flow that has turned to copying has no transfer to cut.
    let _settings = [no_leases(), patient()];
    survives_a_link_flap(2, |fabric, ledger, host| {
        let buffered = flowing(fabric, Shape::BUFFERED);
        let zero_copy = flowing(fabric, Shape::ZERO_COPY);
        let was_pinned = cut_under(&zero_copy, fabric, ledger, || host.set_link(false));
        (vec![zero_copy, buffered], was_pinned)
    });
}

/// Takes a host's link down under the flows that it returns, and says whether at the moment wanted.
type Cut = fn(&Fabric, &Ledger, &Host) -> (Vec<Flow>, bool);

/// A link that is down has no route, which a device may take for a failure. An idle connection
/// survives, unless the driver fails its queue pair; then it is reset, or goes back to TCP.
fn survives_a_link_flap(hosts: usize, cut: Cut) {
    let _timeout = parameter("sdp_ack_timeout", ACK_TIMEOUT);
    let fabric = Fabric::with_devices();
    let fails_pairs = fabric.near.fails_pairs_with_its_link();
    let ledger = Ledger::open(fabric.hosts());
    let (listener, resumes) = (fabric.far.listener(), transport() == Transport::Auto);
    // Any flap can cost soft-RoCE its management queue pair, so one that misses is seen through too.
    let flap = |host: &Host| {
        let idle = fabric.join(&listener);
        let idle = if fails_pairs { on_rdma(idle) } else { idle };
        let (flows, was_timely) = cut(&fabric, &ledger, host);
        println!("{} went down; at the moment wanted: {was_timely}", host.link);
        host.set_link(true);
        for flow in flows {
            let outcome = flow.finish();
            println!("{outcome:?}");
            outcome.assert_errors_among(if resumes { &[] } else { &BROKEN });
        }
        if fails_pairs && !resumes {
            let mut end = if host.link == fabric.near.link { &idle.0 } else { &idle.1 };
            let outcome = end.send(&[0]).and_then(|_| end.read(&mut [0]));
            assert_eq!(outcome.unwrap_err().raw_os_error(), Some(libc::ECONNRESET));
        } else {
            flow::ping(&idle);
        }
        drop(idle);
        fabric.revive_devices();
        flow::ping(&fabric.join(&listener));
        was_timely
    };
    for host in fabric.hosts().into_iter().take(hosts) {
        assert!((0..ATTEMPTS).any(|_| flap(host)), "no cut fell inside a zero-copy transfer");
    }
    drop(listener);
    ledger.settle();
}

/// If the driver fails an idle connection with its link, both of its readers are told, though the
/// disconnect cannot be sent and neither program sends anything.
fn idle_across_a_flap() {
    let _quick = [parameter("sdp_retry_count", 4), parameter("sdp_ack_timeout", ACK_TIMEOUT)];
    let fabric = Fabric::with_devices();
    let fails_pairs = fabric.near.fails_pairs_with_its_link();
    let pair = fabric.pair_on_rdma();
    flow::ping(&pair);
    fabric.near.set_link(false);
    eventually("the far port to go down", || {
        fabric
            .far
            .tool("rdma link")
            .lines()
            .any(|line| line.contains(&fabric.far.device) && line.contains("state DOWN"))
    });
    fabric.near.set_link(true);
    if !fails_pairs || transport() == Transport::Auto {
        return flow::ping(&pair);
    }
    for mut end in [&pair.0, &pair.1] {
        end.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
        let error = end.read(&mut [0]).unwrap_err().raw_os_error().unwrap();
        assert!(BROKEN.contains(&error), "{error}");
    }
    assert!(fabric.count("resets") + fabric.count("timeouts") >= 2);
}

/// Both ends give up by themselves, and let go of their pages, with no word from each other.
fn link_stays_down() {
    let _no_leases = no_leases();
    let _timeout = parameter("sdp_ack_timeout", ACK_TIMEOUT);
    let fabric = Fabric::standing().with_netem();
    let ledger = Ledger::open(fabric.hosts());
    let buffered = flowing(&fabric, Shape::BUFFERED);
    let flows = [blackout_while_pinned(&fabric, &ledger, flowing), buffered];
    eventually("every call to fail", || flows.iter().all(|flow| flow.ended() == [true; 2]));
    assert_eq!(ledger.pins(), 0);
    for flow in flows {
        let outcome = flow.finish();
        assert!(outcome.writer.error.is_some() && outcome.reader.error.is_some(), "{outcome:?}");
        outcome.assert_errors_among(&BROKEN);
    }
    fabric.mend();
    flow::ping(&fabric.pair());
    ledger.settle();
}
