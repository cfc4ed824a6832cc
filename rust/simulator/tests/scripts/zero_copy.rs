// SPDX-License-Identifier: GPL-2.0 OR MIT

//! SrcAvail and its answers, as source and as sink.

use crate::*;
use sdp_protocol::{Failure, Receiving, RecvOptions, Span};
use Message::{RdmaRdCompl, SendSm, SrcAvailCancel};
use Posted::{LocalInvalidate, ReadDirect, ReadStaged, Send};

/// Has the peer advertise, and begins a receive call that waits for a Read of `len` bytes.
fn begin_read(script: &mut Script, len: u32) -> Call<Receiving<Pages>> {
    script.receive(script.offer(ADVERT, INLINE));
    let options = RecvOptions { blocking: true, ..Default::default() };
    let mut call = script.begin_recv(INLINE + len as usize, options);
    assert_eq!(script.resume_recv(&mut call), Step::ZeroCopy);
    assert_eq!(script.posted(), [ReadDirect(len)]);
    call
}

#[test]
fn a_send_returns_once_all_is_read_and_the_key_is_dead() {
    let mut script = ours();
    let mut call = advertise(&mut script);
    script.receive(RdmaRdCompl(1000));
    script.receive(RdmaRdCompl(REST - 1000));
    assert_eq!(script.posted(), [LocalInvalidate]);
    assert_eq!(script.resume_send(&mut call), Step::ZeroCopy);
    script.complete(1);
    assert_eq!((script.resume_send(&mut call), call.0.count()), (Step::Done, ADVERT as usize));
}

#[test]
fn send_sm_has_the_rest_copied() {
    let mut script = ofed();
    let mut call = advertise(&mut script);
    script.receive(RdmaRdCompl(REST - 100));
    script.receive(SendSm);
    assert_eq!(script.settle(), [LocalInvalidate]);
    assert_eq!(script.resume_send(&mut call), Step::Done);
    assert_eq!(script.settle(), [Send(data(100))]);
}

#[test]
fn an_advertisement_is_cancelled_after_10_ms_and_invalidated_after_the_answer() {
    let mut script = ours();
    let _call = advertise(&mut script);
    script.wait(Span::millis(10));
    assert_eq!(script.settle(), [Send(SrcAvailCancel)]);
    script.receive(SendSm);
    assert_eq!(script.settle(), [LocalInvalidate]);
}

#[test]
fn the_last_report_may_cross_the_cancel_of_a_signal() {
    let mut script = ours();
    let mut call = advertise(&mut script);
    call.0.interrupt();
    assert_eq!(script.resume_send(&mut call), Step::ZeroCopy);
    script.receive(RdmaRdCompl(REST));
    assert_eq!(script.settle(), [Send(SrcAvailCancel), LocalInvalidate]);
    assert_eq!((script.resume_send(&mut call), call.0.count()), (Step::Done, ADVERT as usize));
}

#[test]
fn an_unanswered_cancel_keeps_the_pages_until_the_link_is_destroyed() {
    let mut script = ours();
    let mut call = advertise(&mut script);
    script.wait(Span::millis(10));
    script.settle();
    script.wait(Span::seconds(60));
    assert_eq!(script.endpoint.failure(), Some(Failure::TimedOut));
    assert_eq!(script.resume_send(&mut call), Step::ZeroCopy);
    script.tear_down();
    assert_eq!((script.resume_send(&mut call), call.0.count()), (Step::Closed, INLINE));
}

#[test]
fn a_stale_send_sm_from_ofed_is_ignored() {
    let mut script = ofed();
    let stale = script.encode(SendSm);
    let _call = advertise(&mut script);
    script.receive_bytes(&stale);
    assert_eq!((script.settle(), script.endpoint.failure()), (vec![], None));
}

#[test]
fn only_ofed_is_sent_a_cancel_again_after_a_partial_report() {
    for (mut script, again) in [(ofed(), vec![Send(SrcAvailCancel)]), (ours(), vec![])] {
        let _call = advertise(&mut script);
        script.wait(Span::millis(10));
        assert_eq!(script.settle(), [Send(SrcAvailCancel)]);
        script.receive(RdmaRdCompl(100));
        assert_eq!(script.settle(), again);
    }
}

#[test]
fn ofed_has_the_credits_for_a_cancel_while_our_reader_is_away() {
    let mut script =
        with(|setup| (setup.peer.marked, setup.settings.receive_buffer) = (false, 32768));
    for _ in 0..5 {
        script.receive(data(SEGMENT));
    }
    script.receive(script.offer(131_072, 127));
    script.settle();
    let unseen = script.next.sequence.previous().since(script.last.acknowledged);
    assert!(u32::from(script.last.credits) >= unseen + 3, "{:?}", script.last);
}

#[test]
fn a_peer_that_does_not_read_gets_data() {
    let mut script = with(|setup| setup.peer.capabilities = Capabilities(0));
    assert_eq!(script.resume_send(&mut begin_zcopy(&script)), Step::Done);
    assert!(script.settle().iter().all(|posted| matches!(posted, Send(_))));
}

#[test]
fn a_blocking_reader_reads_into_its_own_pages() {
    let mut script = ours();
    let mut call = begin_read(&mut script, REST);
    assert_eq!(script.settle(), [Send(RdmaRdCompl(REST))]);
    assert_eq!((script.resume_recv(&mut call), call.0.count()), (Step::Done, ADVERT as usize));
}

#[test]
fn pages_are_pinned_again_if_data_came_meanwhile() {
    let mut script = ours();
    script.receive(script.offer(ADVERT, INLINE));
    let Call(mut call, mut to) =
        script.begin_recv(1 << 20, RecvOptions { blocking: true, ..Default::default() });
    assert_eq!(script.endpoint.recv(&mut call, &mut to), Step::Pin(REST as usize));
    script.receive(SrcAvailCancel);
    script.settle();
    script.receive(script.offer(ADVERT, INLINE));
    call.pinned(Some(to.pin(REST as usize)));
    assert_eq!(script.endpoint.recv(&mut call, &mut to), Step::Pin(REST as usize));
    assert_eq!((call.count(), to.is_pinned()), (2 * INLINE, false));
}

#[test]
fn another_reader_is_shown_nothing_until_bytes_are_staged() {
    let mut script = ours();
    script.read(1);
    script.receive(script.offer(40_000, 100));
    assert_eq!(script.posted(), [ReadStaged(32768), ReadStaged(7132)]);
    assert!(!script.endpoint.readiness().readable);
    assert_eq!(script.settle(), [Send(RdmaRdCompl(39_900))]);
    assert_eq!(script.read(50_000), (40_000, Step::Blocked));
}

#[test]
fn on_iwarp_such_a_reader_declines() {
    let mut script = iwarp();
    script.read(1);
    script.receive(script.offer(ADVERT, INLINE));
    assert_eq!(script.settle(), [Send(SendSm)]);
    assert_eq!(script.read(1000), (INLINE, Step::Blocked));
}

#[test]
fn a_read_that_declines_takes_the_first_bytes_too() {
    let mut script =
        with(|setup| (setup.config.can_stage, setup.settings.receive_buffer) = (false, 4096));
    script.read(1);
    script.receive(data(10));
    script.receive(script.offer(ADVERT, INLINE));
    assert!(!script.settle().contains(&Send(SendSm)));
    assert_eq!(script.read(1000), (10 + INLINE, Step::Blocked));
    assert_eq!(script.settle(), [Send(SendSm)]);
}

#[test]
fn a_cancel_is_not_acknowledged_before_the_read_that_it_overtook() {
    let mut script = ours();
    let _call = begin_read(&mut script, 50_000);
    script.receive(SrcAvailCancel);
    script.write(1);
    assert_eq!(script.posted(), [Send(data(1))]);
    assert_eq!((script.last.acknowledged.0, script.last.credits), (1, 8 + 1));
    assert_eq!(script.settle(), [Send(RdmaRdCompl(50_000)), Send(SendSm)]);
    assert_eq!(script.last.acknowledged.0, 2);
}

#[test]
fn an_old_peers_advertisements_are_declined_from_shutdown_on() {
    let mut script = ofed();
    let _call = begin_read(&mut script, 50_000);
    script.endpoint.shut_write();
    assert_eq!(script.settle(), [Send(RdmaRdCompl(50_000)), Send(SendSm), Send(Message::DisConn)]);
    script.receive(script.offer(ADVERT, INLINE));
    assert_eq!(script.settle(), [Send(SendSm)]);
}

#[test]
fn a_cancel_of_nothing_has_no_answer() {
    let mut script = ours();
    let _call = begin_read(&mut script, REST);
    script.receive(SrcAvailCancel);
    assert_eq!(script.settle(), [Send(RdmaRdCompl(REST))]);
    script.receive(SrcAvailCancel);
    assert_eq!((script.settle(), script.endpoint.failure()), (vec![], None));
}

#[test]
fn a_receive_keeps_its_pages_until_a_broken_link_is_destroyed() {
    let mut script = ours();
    let mut call = begin_read(&mut script, REST);
    script.break_link();
    call.0.interrupt();
    assert_eq!(script.resume_recv(&mut call), Step::ZeroCopy);
    script.tear_down();
    assert_eq!((script.resume_recv(&mut call), call.0.count()), (Step::Closed, INLINE));
}
