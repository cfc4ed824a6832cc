// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Who may send, and when credits are granted.

use crate::*;
use sdp_protocol::{Settings, Span};
use sdp_simulator::{Chance, Device};
use Posted::Send;

/// Sends full messages for as long as the endpoint lets the peer. Returns how many.
fn fill(script: &mut Script) -> usize {
    let mut count = 0;
    while script.endpoint.windows().1 > 0 {
        script.receive(data(SEGMENT));
        script.settle();
        count += 1;
    }
    count
}

/// An endpoint whose reader has stalled, and which has just granted its two buffers.
fn stalled(active: bool) -> Script {
    let mut script =
        with(|setup| (setup.config.active, setup.settings.receive_buffer) = (active, 0));
    fill(&mut script);
    script.endpoint.announce();
    script.settle();
    assert_eq!(script.last.credits, 2);
    script
}

#[test]
fn payload_leaves_two_credits() {
    let mut script = with(|setup| setup.peer.credits = 3);
    script.write(1);
    script.write(2);
    assert_eq!(script.settle(), [Send(data(1))]);
    script.receive(Message::UPDATE);
    assert_eq!(script.settle(), [Send(data(2))]);
}

#[test]
fn unacknowledged_messages_count_against_bufs() {
    let mut script = ours();
    let update = script.encode(Message::UPDATE);
    script.write(1);
    script.receive_bytes(&update);
    assert_eq!(script.endpoint.windows().0, 8 - 1 - 2);
}

#[test]
fn an_update_follows_half_the_window() {
    let mut script = ours();
    (0..3).for_each(|_| script.receive(data(1)));
    assert_eq!(script.posted(), []);
    script.receive(data(1));
    assert_eq!(script.posted(), [UPDATE]);
    assert_eq!((script.last.acknowledged.0, script.last.credits), (4, 8));
}

#[test]
fn the_receive_buffer_limits_the_peer_until_it_is_read() {
    let mut script = with(|setup| setup.settings.receive_buffer = 16 * 4096);
    let count = fill(&mut script);
    assert!((8..=16).contains(&count), "{count} messages");
    assert_eq!(script.read(1 << 20).0, count * SEGMENT);
    assert_eq!(script.posted(), [UPDATE]);
    assert_eq!(script.last.credits, 8);
}

#[test]
fn tiny_messages_share_a_buffer() {
    let mut script = ours();
    for _ in 0..1000 {
        script.receive(data(1));
        script.settle();
    }
    assert!(script.nic.memory.get() <= 10 * 4096);
    assert_eq!(script.read(2000).0, 1000);
}

#[test]
fn the_eager_side_restores_the_second_credit() {
    let mut script = stalled(true);
    script.receive(Message::UPDATE);
    assert_eq!(script.settle(), [UPDATE]);
}

#[test]
fn the_other_side_restores_only_the_last() {
    let mut script = stalled(false);
    script.receive(Message::UPDATE);
    assert_eq!(script.settle(), []);
    script.receive(Message::UPDATE);
    assert_eq!(script.settle(), [UPDATE]);
}

#[test]
fn an_old_peer_gets_its_second_credit_back_to_answer_a_cancel() {
    let mut script = with(|setup| (setup.peer.marked, setup.settings.receive_buffer) = (false, 0));
    fill(&mut script);
    let _call = advertise(&mut script);
    script.wait(Span::millis(10));
    assert_eq!((script.settle(), script.last.credits), (vec![Send(Message::SrcAvailCancel)], 2));
    script.receive(Message::UPDATE);
    assert_eq!(script.settle(), [UPDATE]);
}

#[test]
fn a_lone_urgent_byte_does_not_keep_the_window_shut() {
    let mut script = with(|setup| setup.settings.receive_buffer = 65536);
    script.read(1);
    script.receive(script.offer(10_000, 1));
    script.settle();
    script.receive(Message::Data { payload: 1, urgent: true });
    script.endpoint.configure(Settings { receive_buffer: 0, ..Settings::default() });
    while script.endpoint.windows().1 > 0 {
        script.receive(Message::UPDATE);
    }
    assert_eq!(script.read(10_000), (10_000, Step::Done));
    assert!(!script.endpoint.readiness().readable);
    assert!(script.endpoint.windows().1 > 0);
}

#[test]
fn only_the_eager_side_spends_its_last_credit_without_granting() {
    for (active, expected) in [(true, &[Send(Message::DisConn)][..]), (false, &[])] {
        let mut script = with(|setup| (setup.config.active, setup.peer.credits) = (active, 1));
        script.endpoint.shut_write();
        assert_eq!(script.posted(), expected);
    }
}

#[test]
fn numbers_wrap() {
    let mut script = with(|setup| setup.config.sequence_base = u32::MAX - 1);
    for expected in [u32::MAX, 0, 1] {
        script.receive(data(1));
        script.write(1);
        script.settle();
        assert_eq!((script.last.sequence.0, script.last.acknowledged.0), (expected, expected));
    }
}

#[test]
fn the_last_credit_waits_until_it_can_grant_one() {
    for active in [true, false] {
        let mut script = with(|setup| (setup.config.active, setup.peer.credits) = (active, 1));
        let sound = script.nic.device.get();
        script.nic.device.set(Device { failed_allocations: Chance(100), ..sound });
        (0..8).for_each(|_| script.receive(Message::UPDATE));
        script.endpoint.announce();
        assert_eq!(script.settle(), []);
        script.nic.device.set(sound);
        script.wait(Span::millis(50));
        assert_eq!(script.settle()[0], UPDATE);
        assert_eq!(script.last.credits, 8);
    }
}
