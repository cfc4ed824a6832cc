// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Giving up, keeping alive, and giving memory back.

use crate::*;
use sdp_protocol::{Failure, Keepalive, Span};
use sdp_simulator::{Chance, Device};

const KEEPALIVE: Keepalive = Keepalive { idle: Span::seconds(10), patience: Span::seconds(3) };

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
fn a_closed_socket_waits_five_minutes_for_credits() {
    let mut script = starved(None);
    script.endpoint.close();
    live(&mut script, 299);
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
