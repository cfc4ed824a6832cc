// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Giving up, keeping alive, and giving memory back.

use crate::*;
use sdp_protocol::{Failure, Keepalive, RecvOptions, Span};
use sdp_simulator::{Chance, Device};

const KEEPALIVE: Keepalive = Keepalive { idle: Span::seconds(10), timeout: Span::seconds(3) };

/// Lets time pass while the device answers everything.
fn live(script: &mut Script, seconds: u64) {
    for _ in 0..seconds {
        script.wait(Span::seconds(1));
        script.settle();
    }
}

fn assert_times_out(script: &mut Script, seconds: u64) {
    script.wait(Span(Span::seconds(seconds).0 - 1));
    assert_eq!(script.endpoint.failure(), None);
    script.wait(Span(1));
    assert_eq!(script.endpoint.failure(), Some(Failure::TimedOut));
    assert!(script.endpoint.is_finished());
}

/// An endpoint with a byte for a peer that grants no credits for it.
fn starved(user_timeout: Option<Span>) -> Script {
    let mut script =
        with(|setup| (setup.peer.credits, setup.settings.user_timeout) = (2, user_timeout));
    script.write(1);
    script
}

#[test]
fn a_silent_device_has_a_minute() {
    let mut script = ours();
    script.write(1);
    assert_times_out(&mut script, 60);
}

#[test]
fn the_user_timeout_replaces_that() {
    let mut script = with(|setup| setup.settings.user_timeout = Some(Span::seconds(5)));
    script.write(1);
    assert_times_out(&mut script, 5);
}

#[test]
fn keepalive_probes_a_quiet_peer() {
    let mut script = with(|setup| setup.settings.keepalive = Some(KEEPALIVE));
    script.wait(KEEPALIVE.idle);
    assert_eq!(script.settle(), [Posted::Probe]);
    assert_times_out(&mut script, 13);
}

#[test]
fn a_probe_that_proves_nothing_comes_with_a_ping() {
    let mut script = with(|setup| {
        setup.settings.keepalive = Some(KEEPALIVE);
        (setup.config.sends_are_acknowledged, setup.config.probes_are_answered) = (false, false);
    });
    script.wait(KEEPALIVE.idle);
    assert_eq!(script.settle(), [Posted::Send(Message::Ping), Posted::Probe]);
    script.receive(Message::UPDATE);
    script.wait(KEEPALIVE.idle);
    script.settle();
    assert_times_out(&mut script, 3);
}

#[test]
fn a_port_that_is_back_has_time_to_forward_before_the_peer_is_probed() {
    let mut script = ours();
    for is_down in [true, false, true, false] {
        script.endpoint.port_changed(is_down);
        script.wait(Span::seconds(44));
        assert_eq!(script.settle(), []);
    }
    script.wait(Span::seconds(1));
    assert_eq!(script.settle(), [Posted::Probe]);
    script.wait(Span::seconds(600));
    assert_eq!(script.settle(), []);
}

#[test]
fn a_ping_is_answered() {
    let mut script = ours();
    script.receive(Message::Ping);
    assert_eq!(script.settle(), [Posted::Send(Message::UPDATE)]);
}

/// An endpoint that has begun to read 1,024,000 bytes, for which keepalive allows 8 seconds.
fn reading(keepalive: Keepalive, user_timeout: Option<Span>) -> Script {
    let mut script = with(|setup| {
        (setup.settings.keepalive, setup.settings.user_timeout) = (Some(keepalive), user_timeout);
    });
    script.receive(script.offer(1_024_001, 1));
    let mut call = script.begin_recv(2 << 20, RecvOptions { blocking: true, ..Default::default() });
    assert_eq!(script.resume_recv(&mut call), Step::ZeroCopy);
    assert_eq!(script.posted(), [Posted::ReadDirect(1_024_000)]);
    script
}

#[test]
fn keepalive_notices_a_death_during_a_read() {
    assert_times_out(&mut reading(KEEPALIVE, None), 10 + 3 + 8);
}

#[test]
fn keepalive_allows_little_for_a_staged_read() {
    let mut script = with(|setup| setup.settings.keepalive = Some(KEEPALIVE));
    script.endpoint.want_all_queued();
    script.receive(script.offer(1001, 1));
    assert_eq!(script.posted(), [Posted::ReadStaged(1000)]);
    script.wait(Span::millis(256));
    assert_times_out(&mut script, 10 + 3);
}

#[test]
fn a_slow_read_is_a_sign_of_life() {
    let mut script = reading(KEEPALIVE, None);
    script.wait(Span::seconds(20));
    script.settle();
    assert_times_out(&mut script, 10 + 3);
}

#[test]
fn keepalive_leaves_the_other_limits_of_a_read() {
    let slow = Keepalive { timeout: Span::seconds(600), ..KEEPALIVE };
    assert_times_out(&mut reading(slow, None), 60);
    assert_times_out(&mut reading(KEEPALIVE, Some(Span::seconds(30))), 30);
}

#[test]
fn a_live_peer_may_withhold_credits_for_ever() {
    let mut script = starved(None);
    live(&mut script, 1000);
    assert_times_out(&mut script, 5 + 60);
}

#[test]
fn the_user_timeout_limits_the_wait_for_credits() {
    let mut script = starved(Some(Span::seconds(20)));
    live(&mut script, 19);
    assert_times_out(&mut script, 1);
}

#[test]
fn a_closed_socket_waits_seven_minutes_for_credits() {
    let mut script = starved(None);
    script.endpoint.close();
    live(&mut script, 419);
    assert_times_out(&mut script, 1);
}

#[test]
fn a_closed_socket_waits_on_while_its_owner_has_the_memory() {
    let mut script = starved(None);
    script.nic.device.set(Device { lingers: true, ..Device::SOUND });
    script.endpoint.close();
    live(&mut script, 3 * 420 - 1);
    script.nic.device.set(Device::SOUND);
    assert_times_out(&mut script, 1);
}

#[test]
fn spare_buffers_are_freed_when_idle() {
    let mut script = ours();
    (0..3).for_each(|_| script.receive(data(SEGMENT)));
    script.read(1 << 20);
    assert!(script.nic.memory.get() > 8 * 4096);
    live(&mut script, 2);
    assert_eq!((script.nic.memory.get(), script.endpoint.deadline()), (8 * 4096, None));
}

#[test]
fn a_failed_allocation_is_tried_again() {
    let mut script = ours();
    script.nic.device.set(Device { failed_allocations: Chance(100), ..Device::SOUND });
    (0..6).for_each(|_| script.receive(data(SEGMENT)));
    assert_eq!(script.write(1), (0, Step::NoMemory));
    script.settle();
    script.nic.device.set(Device::SOUND);
    assert_eq!(script.endpoint.deadline(), Some(script.now.after(Span::millis(50))));
    script.wait(Span::millis(50));
    assert_eq!((script.settle(), script.last.credits), (vec![UPDATE], 8));
}
