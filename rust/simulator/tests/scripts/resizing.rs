// SPDX-License-Identifier: GPL-2.0 OR MIT

//! ChRcvBuf, in both directions.

use crate::*;
use sdp_protocol::Span;
use Message::{ChRcvBuf, ChRcvBufAck};
use Posted::Send;

/// Fills a small buffer, which asks for large ones.
fn ask(script: &mut Script) {
    script.write(SEGMENT + 1);
    assert_eq!(script.settle(), [Send(ChRcvBuf(32768)), Send(data(SEGMENT)), Send(data(1))]);
}

/// Has the peer ask for large buffers and use up the small ones. Returns the answer.
fn grow(script: &mut Script) -> Posted {
    script.receive(ChRcvBuf(32768));
    for _ in 0..7 {
        assert!(script.settle().iter().all(|&posted| posted == UPDATE), "answered too early");
        script.receive(Message::UPDATE);
    }
    script.settle()[0]
}

#[test]
fn a_larger_size_applies_after_the_answer() {
    let mut script = ours();
    ask(&mut script);
    assert_eq!(script.endpoint.segment_size(), SEGMENT);
    script.receive(ChRcvBufAck(32768));
    script.write(32752);
    assert_eq!(script.settle(), [Send(data(32752))]);
}

#[test]
fn what_was_cut_for_small_buffers_fills_the_large_ones() {
    let mut script = ours();
    script.write(25 * SEGMENT + 1);
    let sent = script.settle().iter().filter(|&&posted| posted == Send(data(SEGMENT))).count();
    assert_eq!(sent, 5);
    script.receive(ChRcvBufAck(32768));
    assert_eq!(
        script.settle(),
        [8 * SEGMENT, 8 * SEGMENT, 4 * SEGMENT, 1].map(|it| Send(data(it)))
    );
}

#[test]
fn a_refusal_is_final() {
    let mut script = ours();
    ask(&mut script);
    script.receive(ChRcvBufAck(4096));
    script.write(SEGMENT + 1);
    assert_eq!(script.settle(), [Send(data(SEGMENT)), Send(data(1))]);
}

#[test]
fn the_answer_waits_for_the_small_buffers() {
    assert_eq!(grow(&mut ours()), Send(ChRcvBufAck(32768)));
}

/// The peer uses all its credits at once. Returns how many buffers are posted afterwards.
fn run_out(script: &mut Script) -> usize {
    for _ in 0..script.endpoint.windows().1 {
        let message = script.encode(data(SEGMENT));
        script.nic.deliver(&message, true, None);
    }
    script.wait(Span(1));
    script.read(1 << 20);
    script.settle();
    script.nic.receives.borrow().len()
}

#[test]
fn more_are_posted_only_once_large_messages_run_out_of_buffers() {
    let mut script =
        with(|setup| (setup.config.max_posted, setup.settings.receive_buffer) = (31, 2 << 20));
    script.receive(ChRcvBuf(32768));
    script.settle();
    assert_eq!(run_out(&mut script), 8);
    // These reach the first large buffers, but the peer has not had the answer.
    assert_eq!(run_out(&mut script), 8);
    assert_eq!(run_out(&mut script), 31);
}

#[test]
fn an_old_peer_is_told_the_size_without_the_header() {
    assert_eq!(grow(&mut ofed()), Send(ChRcvBufAck(32752)));
}

#[test]
fn a_small_receive_buffer_refuses() {
    let mut script = with(|setup| setup.settings.receive_buffer = 65536);
    script.receive(ChRcvBuf(32768));
    assert_eq!(script.settle(), [Send(ChRcvBufAck(4096))]);
}

#[test]
fn an_idle_sender_asks_for_the_peers_first_size_and_uses_up_the_rest() {
    let mut script = with(|setup| setup.peer.buffer_size = 2048);
    script.write(3000);
    script.settle();
    script.receive(ChRcvBufAck(32768));
    script.wait(Span::seconds(2));
    assert_eq!(script.settle(), [Send(ChRcvBuf(2048))]);
    assert_eq!(script.endpoint.segment_size(), 2032);
    script.receive(ChRcvBufAck(2048));
    assert_eq!(script.settle(), [UPDATE; 6]);
    script.receive(Message::UPDATE);
    assert_eq!(script.settle(), [UPDATE; 2]);
}

#[test]
fn an_old_peer_is_never_asked() {
    let mut script = with(|setup| setup.peer.marked = false);
    script.write(SEGMENT + 1);
    assert_eq!(script.settle(), [Send(data(SEGMENT)), Send(data(1))]);
}
