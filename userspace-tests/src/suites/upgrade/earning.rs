//! When a stream gets a queue pair, and when it gives that back.

use std::io::{Read, Write};
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use socket2::Socket;

use super::{add_tests, assert_on_rdma, assert_stays, await_return, await_upgrade, exchange};
use super::{ask_to_move, move_to_tcp, move_when_ready};
use crate::abi::{SDP_REASON_DISABLED, SDP_REASON_IDLE, SDP_REASON_YOUNG, SDP_TRANSPORT_UPGRADED};
use crate::abi::{SDP_REASON_NO_RESOURCES, SDP_REASON_PEER_REMEMBERED, SDP_REASON_PROBE_FAILED};
use crate::fixture::module::{self, defaults};
use crate::fixture::network::{drop_roce, spare_address};
use crate::fixture::{eventually, local_address, output, parameter, switch_after_bytes};
use crate::fixture::{Side, Status, Transport};
use crate::Registry;

pub fn register(tests: &mut Registry) {
    add_tests!(tests, "earning"; the_defaults_are_these, never_by_age, by_bytes, by_exchanges,
        idle_gives_it_back, allowed_later, the_busiest_has_it, slower_than_its_bid);
    add_tests!(tests, "earning", rxe_only; asked_for_despite_a_failure, again_without_its_listener);
}

fn the_defaults_are_these() {
    module::unload();
    output(Command::new("insmod").arg(module::path()));
    assert!(module::has_defaults());
    module::set_up();
}

fn never_by_age() {
    let _defaults = defaults();
    let (before, (client, server)) = (Side::A.stats(), Transport::Auto.pair());
    exchange(&client, &server);
    sleep(Duration::from_secs(1));
    assert_eq!(Status::of(&client).reason, SDP_REASON_YOUNG);
    assert_eq!(Side::A.stats().since(&before)["connects"], 0);
}

/// `accept` falls at each moment of the first request, and the listener closes at once.
fn again_without_its_listener() {
    let _never = switch_after_bytes(u32::MAX as usize);
    for round in 0..100 {
        let listener = Transport::Auto.listener_at(Side::B, Side::B.address(false, 0));
        let client = Transport::Auto.connect(Side::A, local_address(&listener)).unwrap();
        ask_to_move(&client, SDP_TRANSPORT_UPGRADED);
        sleep(Duration::from_micros(50 * round));
        let (server, _) = listener.accept().unwrap();
        drop(listener);
        await_upgrade([&client, &server]);
        move_to_tcp(&client, &server);
        move_when_ready(&client, &server);
        assert_on_rdma(&client, &server);
    }
}

/// Just what earns a queue pair.
fn burst(mut client: &Socket, mut server: &Socket) {
    for _ in 0..8 {
        server.write_all(&[0; 32 << 10]).unwrap();
        client.read_exact(&mut [0; 32 << 10]).unwrap();
    }
}

fn await_no_queue_pairs() {
    eventually("the queue pairs to go", || {
        Side::BOTH.iter().all(|side| side.stats()["connections"] == 0)
    });
}

fn by_bytes() {
    let _defaults = defaults();
    let (client, server) = Transport::Auto.pair();
    burst(&client, &server);
    await_upgrade([&client, &server]);
    assert_on_rdma(&client, &server);
}

fn chat_until_upgraded(client: &Socket, server: &Socket) {
    eventually("the switch", || {
        (0..32).for_each(|_| exchange(client, server));
        Status::of(client).is_upgraded() && Status::of(server).is_upgraded()
    });
    assert_on_rdma(client, server);
}

fn by_exchanges() {
    let _defaults = defaults();
    let (client, server) = Transport::Auto.pair();
    (0..100).for_each(|_| exchange(&client, &server));
    assert_eq!(Status::of(&client).reason, SDP_REASON_YOUNG);
    (0..30).for_each(|_| exchange(&client, &server));
    await_upgrade([&client, &server]);
    assert_on_rdma(&client, &server);
}

fn idle_gives_it_back() {
    let (_defaults, _sooner) = (defaults(), parameter("upgrade_idle_s", 2));
    let (before, (client, server)) = (Side::BOTH.map(Side::stats), Transport::Auto.pair());
    chat_until_upgraded(&client, &server);
    await_return([&client, &server]);
    await_no_queue_pairs();
    assert!([&client, &server].iter().any(|end| Status::of(end).reason == SDP_REASON_IDLE));
    let since = |side: usize| Side::BOTH[side].stats().since(&before[side]);
    assert!(since(0)["left_rdma idle"] + since(1)["left_rdma idle"] > 0);
    chat_until_upgraded(&client, &server);
}

fn allowed_later() {
    let off = parameter("upgrade", 0);
    let (client, server) = Transport::Auto.pair();
    assert_stays(&client, SDP_REASON_DISABLED);
    drop(off);
    chat_until_upgraded(&client, &server);
}

fn asked_for_despite_a_failure() {
    let (address, _undo) = spare_address(41);
    let pair = || super::mixed_pair(Transport::Auto, Transport::Auto, address);
    let (narrow, first) = (drop_roce(Side::B, 1000), pair());
    assert_stays(&first.0, SDP_REASON_PROBE_FAILED);
    drop(narrow);
    let (client, server) = pair();
    assert_stays(&client, SDP_REASON_PEER_REMEMBERED);
    super::move_to_rdma(&client, &server);
    assert_on_rdma(&client, &server);
}

/// There is room for one stream, with its two ends.
fn the_busiest_has_it() {
    let _defaults = defaults();
    await_no_queue_pairs();
    let _limit = parameter("max_connections", 2);
    let (slow, busy) = (super::moved_pair(), Transport::Auto.pair());
    assert_on_rdma(&slow.0, &slow.1);
    let before = Side::BOTH.map(Side::stats);
    chat_until_upgraded(&busy.0, &busy.1);
    let since = |side: usize| Side::BOTH[side].stats().since(&before[side]);
    assert!(since(0)["left_rdma no_resources"] + since(1)["left_rdma no_resources"] > 0);
    exchange(&slow.0, &slow.1);
}

/// The place that a burst has won is the stream's, however little it carries afterwards.
fn slower_than_its_bid() {
    let _defaults = defaults();
    await_no_queue_pairs();
    let _limit = parameter("max_connections", 2);
    let (slow, busy) = (super::moved_pair(), Transport::Auto.pair());
    burst(&busy.0, &busy.1);
    assert_stays(&busy.0, SDP_REASON_NO_RESOURCES);
    await_return([&slow.0, &slow.1]);
    await_no_queue_pairs();
    super::move_to_rdma(&busy.0, &busy.1);
    assert_on_rdma(&busy.0, &busy.1);
}
