//! Drivers that treat inline sends, or the arming of a queue, otherwise than soft-RoCE.
//!
//! The debug kernel's soft-RoCE imitates them, from a reading of their source.

use std::io::Read;
use std::thread;

use crate::fixture::datagram::Protocol;
use crate::fixture::module::kernel_setting;
use crate::fixture::parameter;
use crate::testbed::fabric::Fabric;
use crate::testbed::flow::{self, bytes, verify};
use crate::testbed::{add, ledger::Ledger};
use crate::Registry;

/// By their numbers in `enum rdma_driver_id`.
const BNXT_RE: u32 = 6;
const CARDS: [(&str, u32); 5] =
    [("mlx4", 2), ("bnxt_re", BNXT_RE), ("pvrdma", 10), ("hns", 12), ("hfi1", 15)];

pub fn register(tests: &mut Registry) {
    for (name, card) in CARDS {
        add(tests, format!("safety::cards::inline::{name}"), move || with(card, short_messages))
            .debug_only()
            .rxe_only();
    }
    add(tests, "safety::cards::arming", || with(BNXT_RE, arming)).debug_only().rxe_only();
}

fn with(card: u32, body: fn(&Fabric)) {
    let imitation = kernel_setting("/sys/module/rdma_rxe/parameters/card", card);
    let fabric = Fabric::with_devices();
    drop(imitation);
    let ledger = Ledger::open(fabric.hosts());
    body(&fabric);
    assert_eq!(fabric.count("protocol_errors") + fabric.count("resets"), 0);
    ledger.settle();
}

fn short_messages(fabric: &Fabric) {
    const LENGTHS: [usize; 5] = [1, 15, 17, 100, 220];
    let (client, mut server) = fabric.pair();
    let [near, far] = fabric.hosts().map(|host| host.run(|| Protocol::Sdp.bind((host.address, 0))));
    near.warm(&far, far.address());
    for length in LENGTHS {
        let mut received = vec![0; length];
        client.send(bytes(length, length)).unwrap();
        server.read_exact(&mut received).unwrap();
        verify(length, &received);
        near.pass(bytes(length, length), &far, far.address());
    }
    assert_eq!(fabric.far.count("rx_bcopy_bytes"), LENGTHS.iter().sum::<usize>() as u64);
    assert!(far.count("ud_rx") > LENGTHS.len() as u64 / 2);
}

/// Both ends sleep for every message, and completions keep arriving as they prepare to.
fn arming(fabric: &Fabric) {
    const ROUNDS: usize = 3000;
    let _settings = [parameter("recv_poll", 0), parameter("sdp_inline_thresh", 0)];
    let (client, server) = fabric.pair();
    thread::scope(|scope| {
        for mut socket in [&client, &server] {
            socket.set_tcp_nodelay(true).unwrap();
            socket.set_read_timeout(Some(std::time::Duration::from_secs(20))).unwrap();
            scope.spawn(move || {
                for round in 0..ROUNDS {
                    let mut received = [0; 8];
                    socket.send(bytes(round, 8)).unwrap();
                    socket.read_exact(&mut received).unwrap();
                    verify(round, &received);
                }
            });
        }
    });
    flow::ping(&(client, server));
}
