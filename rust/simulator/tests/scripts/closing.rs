// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Orderly ends and resets.

use crate::*;
use sdp_protocol::{Failure, Span, TcpState};
use Message::{AbortConn, DisConn};
use Posted::{Probe, Send};

fn assert_ended(script: &Script, failure: Option<Failure>) {
    assert!(script.endpoint.is_finished());
    assert_eq!(script.endpoint.failure(), failure);
}

#[test]
fn disconn_follows_queued_data() {
    let mut script = with(|setup| setup.settings.cork = true);
    script.write(10);
    script.endpoint.shut_write();
    assert_eq!(script.posted(), [Send(data(10)), Send(DisConn)]);
    assert_eq!(script.write(1), (0, Step::Closed));
}

#[test]
fn the_first_to_close_disconnects() {
    for mut script in [ours(), ofed()] {
        script.endpoint.shut_write();
        assert_eq!(script.endpoint.state(), TcpState::FinWait1);
        script.settle();
        assert_eq!(script.endpoint.state(), TcpState::FinWait2);
        script.receive(data(10));
        script.receive(DisConn);
        assert_ended(&script, None);
        script.tear_down();
        assert_eq!(script.read(100), (10, Step::Closed));
    }
}

#[test]
fn the_second_to_close_waits_for_an_old_peer() {
    let mut script = ofed();
    script.receive(DisConn);
    assert_eq!(script.endpoint.state(), TcpState::CloseWait);
    script.endpoint.close();
    assert_eq!(script.endpoint.state(), TcpState::LastAck);
    assert_eq!(script.settle(), [Send(DisConn)]);
    script.receive(Message::UPDATE);
    script.wait(Span::seconds(59));
    assert!(!script.endpoint.is_finished());
    script.wait(Span::seconds(1));
    assert_ended(&script, None);
}

#[test]
fn crossing_disconns_are_acknowledged() {
    let mut script = ours();
    script.endpoint.shut_write();
    script.receive(DisConn);
    assert_eq!(script.endpoint.state(), TcpState::Closing);
    assert_eq!(script.posted(), [Send(DisConn), UPDATE]);
    script.receive(Message::UPDATE);
    assert_ended(&script, None);
}

#[test]
fn a_half_closed_connection_lives_on() {
    let mut script = ours();
    script.endpoint.shut_write();
    script.settle();
    assert_eq!(script.endpoint.deadline(), None);
}

#[test]
fn a_closed_socket_leaves_only_our_own_peer_at_once() {
    for (mut script, leaves) in [(ours(), true), (ofed(), false)] {
        script.endpoint.close();
        assert!(!script.endpoint.is_finished());
        script.settle();
        assert_eq!(script.endpoint.is_finished(), leaves);
    }
}

#[test]
fn a_closed_socket_first_acknowledges_what_it_read() {
    let mut script = ours();
    script.endpoint.shut_write();
    script.settle();
    script.receive(data(10));
    script.read(10);
    script.endpoint.close();
    assert!(!script.endpoint.is_finished());
    assert_eq!(script.settle(), [UPDATE]);
    assert_ended(&script, None);
}

#[test]
fn on_iwarp_a_probe_proves_that_disconn_arrived() {
    let mut script = iwarp();
    script.endpoint.close();
    assert_eq!(script.posted(), [Send(DisConn), Probe]);
    script.complete(1);
    assert!(script.endpoint.is_flushing());
    script.complete(1);
    assert_ended(&script, None);
}

#[test]
fn a_write_learns_that_the_peer_has_gone() {
    let mut script = ours();
    script.receive(data(10));
    script.receive(DisConn);
    script.endpoint.peer_disconnected();
    assert_ended(&script, None);
    assert_eq!(script.read(100), (10, Step::Closed));
    assert_eq!(script.write(1), (1, Step::Done));
    assert_ended(&script, Some(Failure::BrokenPipe));
}

#[test]
fn a_failed_send_after_disconn_is_an_error_only_if_it_had_payload() {
    for (payload, failure) in [(0, None), (1, Some(Failure::BrokenPipe))] {
        let mut script = ours();
        script.receive(DisConn);
        script.write(payload);
        script.endpoint.announce();
        script.break_link();
        assert_ended(&script, failure);
    }
}

#[test]
fn an_update_may_fail_behind_the_last_disconn() {
    let mut script = ours();
    script.receive(DisConn);
    script.write(1);
    script.endpoint.shut_write();
    script.endpoint.announce();
    assert_eq!(script.posted(), [Send(data(1)), Send(DisConn), UPDATE]);
    script.complete(2);
    script.break_link();
    assert_ended(&script, None);
}

#[test]
fn a_disconnect_without_disconn_is_a_reset() {
    let mut script = ours();
    script.endpoint.peer_disconnected();
    assert_ended(&script, Some(Failure::Reset));
    assert!(!script.endpoint.peer_ended());
}

#[test]
fn closing_with_unread_data_sends_no_disconn() {
    let mut script = ours();
    script.receive(data(1));
    script.endpoint.close();
    assert_eq!(script.settle(), []);
    assert_ended(&script, Some(Failure::Aborted));
}

#[test]
fn data_for_a_closed_socket_brings_abort_conn() {
    let mut script = ofed();
    script.endpoint.close();
    script.settle();
    script.receive(data(1));
    assert_eq!(script.settle(), [Send(AbortConn)]);
    assert_ended(&script, Some(Failure::Reset));
}

#[test]
fn abort_conn_is_a_reset() {
    let mut script = ours();
    script.receive(DisConn);
    script.receive(AbortConn);
    assert_ended(&script, Some(Failure::BrokenPipe));
}
