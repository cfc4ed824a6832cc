// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The upgrade's four messages, in their order and out of it.

use crate::violations::assert_refuses;
use crate::*;
use sdp_protocol::{Failure, Progress, Span, TcpState, Violation};
use Message::{DisConn, PathProbe, Switch};
use Posted::Send;

const PROBE: Message = PathProbe(SEGMENT);

/// One side, after the first `steps` of: hearing the probe, and each of the two Switch messages.
fn after(active: bool, steps: usize) -> Script {
    let mut script = with(|setup| (setup.upgrade, setup.config.active) = (true, active));
    assert_eq!(script.settle(), [Send(PROBE)][..usize::from(active)]);
    for step in 0..steps {
        match (step, active) {
            (0, _) => script.receive(PROBE),
            (1, true) | (2, false) => script.endpoint.switch(7),
            _ => script.receive(Switch(9)),
        }
        script.settle();
    }
    script
}

fn progress(may_switch: bool, peer_count: Option<u64>) -> Progress {
    Progress { may_switch, peer_count, is_used: false }
}

#[test]
fn the_connecting_side_switches_first() {
    let mut script = after(true, 0);
    script.endpoint.switch(1);
    assert_eq!(script.settle(), []);
    script.receive(PROBE);
    assert_eq!(script.endpoint.switch_progress(), progress(true, None));
    script.endpoint.switch(u64::MAX);
    script.endpoint.switch(2);
    assert_eq!(script.settle(), [Send(Switch(u64::MAX))]);
    script.receive(Switch(9));
    assert_eq!(script.endpoint.switch_progress(), progress(false, Some(9)));
}

#[test]
fn the_accepting_side_answers() {
    let mut script = after(false, 0);
    script.receive(PROBE);
    script.endpoint.switch(1);
    assert_eq!(script.settle(), [Send(PROBE)]);
    script.receive(Switch(9));
    assert_eq!(script.endpoint.switch_progress(), progress(true, Some(9)));
    script.endpoint.switch(7);
    assert_eq!(script.settle(), [Send(Switch(7))]);
}

#[test]
fn payload_and_disconn_wait_for_our_switch() {
    let mut script = after(true, 1);
    script.write(5);
    script.endpoint.shut_write();
    assert_eq!(script.settle(), []);
    script.endpoint.switch(7);
    assert_eq!(script.settle(), [Send(Switch(7)), Send(data(5)), Send(DisConn)]);
}

#[test]
fn what_makes_a_connection_used() {
    let is_used = |event: fn(&mut Script)| {
        let mut script = after(false, 3);
        event(&mut script);
        script.endpoint.switch_progress().is_used
    };
    assert!(is_used(|script| _ = script.write(1)));
    assert!(is_used(|script| script.receive(data(1))));
    assert!(is_used(|script| script.receive(DisConn)));
    assert!(!is_used(|script| script.receive(Message::UPDATE)));
    assert!(!is_used(|script| script.endpoint.shut_write()));
}

#[test]
fn bytes_that_wait_for_tcp_are_not_delivered() {
    for (peer_ends, state) in [(false, TcpState::FinWait1), (true, TcpState::Closing)] {
        let mut script = with(|setup| {
            (setup.upgrade, setup.settings.failover) = (true, Some(Span::millis(500)));
            setup.peer.capabilities = setup.peer.capabilities.with(Capabilities::RESUMES, true);
        });
        script.receive(PROBE);
        script.endpoint.switch(0);
        script.receive(Switch(0));
        script.write(5);
        script.endpoint.shut_write();
        if peer_ends {
            script.receive(DisConn);
        }
        script.endpoint.leave();
        assert!(script.endpoint.remains().is_some());
        assert_eq!((script.endpoint.unacknowledged(), script.endpoint.state()), (5, state));
        assert!(!script.endpoint.is_flushing());
    }
}

/// A side whose last byte and DisConn only the peer's device has acknowledged.
fn in_doubt(mut script: Script) -> Script {
    script.write(1);
    script.endpoint.close();
    assert_eq!(script.settle(), [Send(data(1)), Send(DisConn)]);
    assert!(script.endpoint.is_flushing() && !script.endpoint.is_finished());
    script
}

fn ending(script: &Script) -> (bool, Option<Failure>) {
    (script.endpoint.is_finished(), script.endpoint.failure())
}

#[test]
fn a_writer_leaves_once_its_payload_is_acknowledged() {
    let mut script = in_doubt(after(true, 3));
    script.receive(Message::UPDATE);
    assert_eq!(ending(&script), (true, None));
}

#[test]
fn a_writer_also_waits_for_the_peer_to_switch() {
    let mut script = in_doubt(after(true, 2));
    script.receive(Message::UPDATE);
    assert_eq!(ending(&script), (false, None));
    script.receive(Switch(9));
    assert_eq!(ending(&script), (true, None));
}

#[test]
fn a_peer_that_goes_back_resets_a_writer_even_after_its_disconn() {
    for has_ended in [false, true] {
        let mut script = after(true, 3);
        if has_ended {
            script.receive(DisConn);
        }
        let mut script = in_doubt(script);
        script.endpoint.peer_disconnected();
        assert_eq!(ending(&script), (true, Some(Failure::Reset)));
    }
}

#[test]
fn doubt_lasts_a_minute() {
    let mut script = in_doubt(after(true, 3));
    script.wait(Span::seconds(59));
    assert_eq!(ending(&script), (false, None));
    script.wait(Span::seconds(1));
    assert_eq!(ending(&script), (true, Some(Failure::TimedOut)));
}

#[test]
fn a_side_that_wrote_nothing_leaves_at_once() {
    let mut script = after(true, 2);
    script.endpoint.close();
    assert_eq!(script.settle(), [Send(DisConn)]);
    assert_eq!(ending(&script), (true, None));
}

#[test]
fn the_last_payload_is_acknowledged_before_leaving() {
    let mut script = after(false, 3);
    script.endpoint.shut_write();
    script.settle();
    script.receive(data(1));
    script.receive(DisConn);
    assert_eq!((script.posted(), ending(&script)), (vec![UPDATE], (false, None)));
    script.complete(1);
    assert_eq!(ending(&script), (true, None));
}

#[test]
fn a_suspect_link_is_checked_until_the_stream_ends() {
    let mut script = after(true, 3);
    script.endpoint.check_link();
    for _ in 0..3 {
        assert_eq!(script.settle(), [Posted::Probe]);
        script.wait(Span::seconds(5));
    }
    script.receive(DisConn);
    script.settle();
    script.wait(Span::seconds(100));
    assert_eq!((script.settle(), ending(&script)), (vec![], (false, None)));
}

#[test]
fn one_probe_follows_payload_that_is_never_acknowledged() {
    let mut script = after(true, 3);
    for probes in [vec![Posted::Probe], vec![]] {
        script.write(1);
        script.settle();
        script.wait(Span::seconds(5));
        assert_eq!(script.settle(), probes);
    }
}

#[test]
fn every_message_out_of_turn_is_refused() {
    for (active, switch_is_due) in [(true, 2), (false, 1)] {
        for steps in 0..=3 {
            let early = steps <= switch_is_due;
            let cases = [
                (PROBE, steps != 0),
                (Switch(0), steps != switch_is_due),
                (data(1), early),
                (ours().offer(100, 1), early),
                (DisConn, early),
            ];
            for (message, _) in cases.into_iter().filter(|case| case.1) {
                assert_refuses(after(active, steps), message, Violation::OutOfTurn);
            }
        }
    }
}

#[test]
fn a_native_connection_has_no_switch() {
    for (active, message) in [(true, PROBE), (false, PROBE), (true, Switch(0)), (false, Switch(0))]
    {
        assert_refuses(with(|setup| setup.config.active = active), message, Violation::OutOfTurn);
    }
}

#[test]
fn unread_data_is_no_reset_once_a_disconnect_has_overtaken_the_last_completion() {
    let mut script = after(false, 3);
    script.receive(data(6));
    script.receive(DisConn);
    script.settle();
    script.endpoint.shut_write();
    assert_eq!(script.posted(), [Send(DisConn)]);
    script.endpoint.peer_disconnected();
    assert_eq!(script.endpoint.state(), TcpState::Close);
    script.endpoint.close();
    assert_eq!(script.endpoint.failure(), None);
}
