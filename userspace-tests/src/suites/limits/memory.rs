//! A socket's memory is bounded by its buffer sizes, and charged to its control group.

use super::add_for;
use crate::fixture::{eventually, kernel, Kernel, Status, Transport};
use crate::testbed::fabric::Fabric;
use crate::testbed::flow::{self, End};
use crate::testbed::ledger::Ledger;
use crate::testbed::memory::Cgroup;
use crate::Registry;
use std::net::Shutdown;

/// What an end may take beyond the bytes that it holds: its posted buffers and its bookkeeping.
const OVERHEAD: i64 = 192 << 10;

pub fn register(tests: &mut Registry) {
    for transport in [Transport::Sdp, Transport::Strict, Transport::Auto] {
        add_for(tests, transport, "memory", "large_writes", || full_socket(60_000, 512 << 10));
        add_for(tests, transport, "memory", "tiny_writes", || full_socket(7, 16 << 10));
    }
}

/// Fills a connection whose reader is away, so that the module's workers do the receiving.
fn full_socket(write: usize, buffers: usize) {
    let fabric = Fabric::standing();
    let ledger = Ledger::open(fabric.hosts());
    fabric.join_on_rdma(&fabric.far.listener());
    let cgroup = Cgroup::enter();
    let empty = cgroup.kernel_memory();

    let listener = fabric.far.listener();
    listener.set_recv_buffer_size(buffers).unwrap();
    let (client, server) = fabric.join_on_rdma(&listener);
    client.set_send_buffer_size(buffers).unwrap();
    client.set_tcp_nodelay(true).unwrap();
    let allowed = client.send_buffer_size().unwrap() + server.recv_buffer_size().unwrap();
    let by_rdma = Status::of(&server).rdma_received;
    let sent = flow::fill(&client, write);

    // The kernel brings a group's figures up to date every few seconds.
    eventually("the bytes to be charged", || cgroup.kernel_memory() - empty >= sent as i64);
    let charged = cgroup.kernel_memory() - empty;
    println!("{sent} bytes held in buffers of {allowed}; {charged} charged");
    assert!(sent >= allowed / 4 && sent as i64 <= allowed as i64 + OVERHEAD);
    // KASAN pads every object.
    if kernel() != Kernel::Debug {
        assert!(charged <= allowed as i64 + 2 * OVERHEAD);
    }

    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(flow::read(&server, |_| 100_000), End { bytes: sent, error: None });
    assert_eq!(Status::of(&server).rdma_received - by_rdma, sent, "bytes bypassed RDMA");
    drop((client, server, listener));
    ledger.settle();
    eventually("the charge to be lifted", || cgroup.kernel_memory() - empty < charged / 2);
}
