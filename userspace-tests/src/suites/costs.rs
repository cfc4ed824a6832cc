//! What a message costs in the steady state, in the events that a card charges for.

use std::io::{Read, Write};
use std::thread;

use socket2::Socket;

use super::native::sys::{query, Query};
use crate::fixture::{eventually, parameter, Side, Stats, Transport};
use crate::Registry;

const BULK: usize = 256 << 10;
/// In percent of the messages. A credit update, or a pause that lets buffers go, costs a little.
const SLACK: u64 = 10;

pub fn register(tests: &mut Registry) {
    for (name, transport) in [("native", Transport::Sdp), ("upgraded", Transport::Strict)] {
        let mut add = |subject: &str, test: fn(Transport)| {
            let test = tests.add(format!("costs::{subject}::{name}"), move || test(transport));
            test.exclusive().rxe_only().stock_only();
        };
        add("short_message", short_message);
        add("buffered_message", buffered_message);
        add("src_avail", src_avail);
        add("sink_avail", sink_avail);
    }
}

/// Both sides' counters for so many rounds, after as many again to settle in.
fn steady(rounds: u64, mut round: impl FnMut()) -> [Stats; 2] {
    eventually("earlier connections to end", || {
        Side::BOTH.iter().all(|side| side.stats()["connections"] == 1)
    });
    (0..rounds).for_each(|_| round());
    Side::BOTH.into_iter().for_each(Side::clear_stats);
    (0..rounds).for_each(|_| round());
    Side::BOTH.map(Side::stats)
}

/// Checks what each message may cost a side.
#[track_caller]
fn check(stats: &Stats, messages: u64, budget: &[(&str, u64)]) {
    for &(label, _) in budget {
        println!("{label}: {:.2}", stats[label] as f64 / messages as f64);
    }
    for &(label, each) in budget {
        let most = messages * each + messages * SLACK / 100;
        assert!(stats[label] <= most, "{label}: {} for {messages} messages", stats[label]);
    }
}

/// A write that finds the last one still under way waits for it, which costs an interrupt more.
fn await_delivery(socket: &Socket) {
    while query(socket, Query::Unsent).unwrap() > 0 {
        thread::yield_now();
    }
}

/// It is sent inline, and mostly without a completion.
fn short_message(transport: Transport) {
    ping_pong::<64>(transport, 1);
}

fn buffered_message(transport: Transport) {
    ping_pong::<1000>(transport, 2);
}

/// In each round, each side sends one message and receives one.
fn ping_pong<const LEN: usize>(transport: Transport, completions: u64) {
    const ROUNDS: u64 = 300;
    let (client, server) = transport.pair();
    let sides = steady(ROUNDS, || {
        for (mut from, mut to) in [(&client, &server), (&server, &client)] {
            await_delivery(from);
            from.write_all(&[1; LEN]).and_then(|()| to.read_exact(&mut [0; LEN])).unwrap();
        }
    });
    for stats in &sides {
        assert_eq!(stats["rx_bcopy_bytes"], LEN as u64 * ROUNDS);
        check(stats, ROUNDS, &[("doorbells", 1), ("post_recv", 1), ("completions", completions)]);
        check(stats, ROUNDS, &[("cq_arms", 1), ("interrupts", 1), ("wakeups", 1)]);
        check(stats, ROUNDS, &[("allocations", 0), ("registrations", 0), ("dma_mappings", 0)]);
    }
}

/// Returns the sender's counters and the reader's, and how many messages they are for.
fn bulk(transport: Transport, pipelined: bool) -> ([Stats; 2], u64) {
    const ROUNDS: u64 = 40;
    let _settings =
        [parameter("pipelined", u8::from(pipelined)), parameter("zcopy_patience_ms", 10_000)];
    let (mut client, mut server) = transport.pair();
    let message = vec![1; BULK];
    let sides = thread::scope(|scope| {
        scope.spawn(move || {
            let mut buffer = vec![1; BULK];
            while server.read(&mut buffer).unwrap() > 0 {}
        });
        let sides = steady(ROUNDS, || client.write_all(&message).unwrap());
        drop(client);
        sides
    });
    for stats in &sides {
        check(stats, ROUNDS, &[("registrations", 1), ("allocations", 0)]);
    }
    (sides, ROUNDS)
}

/// Only the bytes that ride on SrcAvail are copied.
fn src_avail(transport: Transport) {
    let ([sender, reader], messages) = bulk(transport, false);
    assert_eq!(sender["tx_bytes"], messages * BULK as u64);
    check(&sender, messages, &[("tx_bcopy_bytes", 256), ("doorbells", 3), ("completions", 3)]);
    check(&reader, messages, &[("rx_staged_bytes", 0), ("doorbells", 2), ("completions", 3)]);
}

fn sink_avail(transport: Transport) {
    let ([sender, reader], messages) = bulk(transport, true);
    assert_eq!(sender["tx_sinkavail_bytes"], messages * BULK as u64);
    check(&sender, messages, &[("tx_bcopy_bytes", 0), ("doorbells", 4), ("completions", 4)]);
    check(&reader, messages, &[("rx_bcopy_bytes", 0), ("doorbells", 3), ("completions", 3)]);
}
