//! Many connections at once: the last ones take the memory and the device's work that the first
//! ones did. `cost.rs` compares their instructions.

use std::thread;
use std::time::Duration;

use super::add_for;
use super::idle::END_LIMIT;
use crate::fixture::{eventually_within, kernel, Kernel, Transport};
use crate::testbed::fabric::Fabric;
use crate::testbed::flow::ping;
use crate::testbed::ledger::Ledger;
use crate::testbed::memory::kernel_memory;
use crate::Registry;

/// The counters of the module's work.
const WORK: [&str; 4] = ["allocations", "completions", "interrupts", "post_recv"];
/// Longer than an end waits before it probes for the fate of its last send.
const QUIET: Duration = Duration::from_secs(6);

pub fn register(tests: &mut Registry) {
    for transport in [Transport::Sdp, Transport::Strict] {
        add_for(tests, transport, "scale", "1000", || hold(1000)).stock_only().timeout(300);
        let most = add_for(tests, transport, "scale", "10000", || hold(10_000));
        most.stock_only().soak().timeout(1800);
        add_for(tests, transport, "scale", "100_debug", || hold(100)).debug_only();
        let most = add_for(tests, transport, "scale", "1000_debug", || hold(1000));
        most.debug_only().rxe_only().soak().timeout(600);
    }
    // Few enough that none need stay on TCP for want of memory.
    add_for(tests, Transport::Auto, "scale", "200", || hold(200)).stock_only();
}

fn work(fabric: &Fabric) -> [u64; 4] {
    WORK.map(|label| fabric.count(label))
}

/// The counters once the probes are over, which would otherwise count against later connections.
fn work_at_rest(fabric: &Fabric) -> [u64; 4] {
    eventually_within(QUIET * 5, "a spell without work", || {
        let before = work(fabric);
        thread::sleep(QUIET);
        work(fabric) == before
    });
    work(fabric)
}

fn hold(count: usize) {
    let fabric = Fabric::standing();
    let ledger = Ledger::open(fabric.hosts());
    let listener = fabric.far.listener();
    let mut pairs = Vec::new();
    let [first, second] = [(); 2].map(|()| {
        let (memory, before) = (kernel_memory(), work(&fabric));
        pairs.extend((0..count / 2).map(|_| fabric.join_on_rdma(&listener)));
        let per_end = (kernel_memory() - memory) / count as i64;
        let after = work_at_rest(&fabric);
        let work: Vec<_> = after.iter().zip(before).map(|(after, before)| after - before).collect();
        println!("{} connections: {per_end} bytes per end, {WORK:?} {work:?}", count / 2);
        (per_end, work)
    });
    assert!(fabric.count("connections") >= 2 * count as u64);
    assert_eq!(ledger.queue_pairs(), 2 * count as u64);
    // Growth with the square would make the second half cost three times the first.
    for ((label, first), second) in WORK.iter().zip(first.1).zip(second.1) {
        assert!(first > 0, "no {label} were counted");
        assert!(second <= first * 3 / 2, "{label} grew from {first} to {second}");
    }
    // KASAN pads every object, and holds on to freed ones.
    if kernel() != Kernel::Debug {
        assert!(first.0 > 0, "no memory was measured");
        assert!(first.0.max(second.0) <= END_LIMIT && second.0 <= first.0 * 5 / 4);
    }
    pairs.iter().step_by(10).for_each(ping);
    drop((pairs, listener));
    ledger.settle();
}
