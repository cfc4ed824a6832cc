//! An idle connection uses no processor time and little memory, even after a bulk transfer.

use crate::fixture::{eventually_within, kernel, Kernel};
use crate::testbed::fabric::Fabric;
use crate::testbed::flow::{self, bytes, Shape};
use crate::testbed::ledger::Ledger;
use crate::testbed::memory::kernel_memory;
use crate::testbed::{add, set};
use crate::Registry;
use socket2::Socket;
use std::io::{Read, Write};
use std::time::Duration;
use std::{fs, thread};

/// The most kernel memory that an idle end may take, its queue pair included.
pub const END_LIMIT: i64 = 128 << 10;
/// How soon after a transfer that must hold again.
const SHRINK_LIMIT: Duration = Duration::from_secs(10);
/// How long an idle connection is watched. It outlasts every timer of a native socket's traffic.
const WATCH: Duration = Duration::from_millis(2500);

const TRACING: &str = "/sys/kernel/tracing";

pub fn register(tests: &mut Registry) {
    // Enough connections that the machine's other memory is lost in them.
    add(tests, "limits::idle::after_bulk", || idle(32, true)).stock_only();
    add(tests, "limits::idle::no_work", || idle(2, false)).debug_only();
}

/// Records every work item and timer that the kernel runs.
struct Trace;

impl Trace {
    fn switch(on: u8) {
        for event in ["workqueue/workqueue_execute_start", "timer/timer_expire_entry"] {
            set(&format!("{TRACING}/events/{event}/enable"), on);
        }
    }

    fn start() -> Trace {
        set(&format!("{TRACING}/trace"), "");
        Trace::switch(1);
        Trace
    }

    /// Those since the last call whose code is the module's or the device's.
    fn take(&self) -> Vec<String> {
        let trace = fs::read_to_string(format!("{TRACING}/trace")).unwrap();
        set(&format!("{TRACING}/trace"), "");
        let functions = trace.lines().filter_map(|line| line.split_once(" function"));
        let ours =
            |function: &&str| ["sdp", "rxe", "siw"].iter().any(|name| function.contains(name));
        functions.map(|(_, function)| function).filter(ours).map(str::to_owned).collect()
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        Trace::switch(0);
    }
}

/// Moves enough one way, by each path, to grow whatever grows.
fn bulk(mut from: &Socket, mut to: &Socket) {
    for shape in [Shape::BUFFERED, Shape::ZERO_COPY] {
        const TOTAL: usize = 256 << 10;
        thread::scope(|scope| {
            scope.spawn(move || {
                bytes(0, TOTAL).chunks(shape.write).for_each(|piece| from.write_all(piece).unwrap())
            });
            let mut buffer = vec![0; TOTAL];
            to.read_exact(&mut buffer).unwrap();
            flow::verify(0, &buffer);
        });
    }
}

fn idle(count: i64, measure: bool) {
    assert!(!measure || kernel() != Kernel::Debug, "KASAN pads every object");
    let fabric = Fabric::standing();
    let ledger = Ledger::open(fabric.hosts());
    let listener = fabric.far.listener();
    flow::ping(&fabric.join(&listener));

    // The first trace allocates its buffers.
    drop(Trace::start());
    let before = kernel_memory();
    let per_end = || (kernel_memory() - before) / (2 * count);
    let pairs: Vec<_> = (0..count).map(|_| fabric.join(&listener)).collect();
    let fresh = per_end();
    for (client, server) in &pairs {
        bulk(client, server);
        bulk(server, client);
    }
    assert!(fabric.count("recv SDP_MID_CHRCVBUF") > 0, "no buffer grew");
    if measure {
        let busy = per_end();
        eventually_within(SHRINK_LIMIT, "the buffers to shrink", || per_end() <= END_LIMIT);
        println!("bytes per end: {fresh} fresh, {busy} after bulk");
        assert!(fresh <= END_LIMIT);
    }

    let trace = Trace::start();
    pairs[0].0.send(&[0]).unwrap();
    (&pairs[0].1).read_exact(&mut [0]).unwrap();
    pairs[0].1.send(&[0]).unwrap();
    eventually_within(SHRINK_LIMIT, "the trace to show the module", || {
        trace.take().iter().any(|f| f.contains("sdp"))
    });
    // Nothing is counted, run or sent: not even for a thread that waits to read.
    thread::scope(|scope| {
        scope.spawn(|| (&pairs[1].1).read_exact(&mut [0]).unwrap());
        eventually_within(SHRINK_LIMIT, "a spell with no work at all", || {
            let counters = fabric.hosts().map(|host| host.stats());
            trace.take();
            thread::sleep(WATCH);
            let work = trace.take();
            println!("work: {:?}", &work[..work.len().min(5)]);
            work.is_empty() && counters == fabric.hosts().map(|host| host.stats())
        });
        pairs[1].0.send(&[0]).unwrap();
    });
    if measure {
        println!("bytes per end at rest: {}", per_end());
        assert!(per_end() <= END_LIMIT);
    }
    drop((trace, pairs, listener));
    ledger.settle();
}
