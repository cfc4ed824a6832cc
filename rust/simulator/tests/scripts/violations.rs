// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Each malformed or out-of-turn message resets the connection, for a reason that is known.

use crate::*;
use sdp_protocol::wire::Sequence;
use sdp_protocol::{Failure, Span, Violation};
use Message::{ChRcvBuf, ChRcvBufAck, DisConn, RdmaRdCompl, SendSm};

/// Checks that the connection is healthy until the bytes arrive, and is then given up.
#[track_caller]
fn assert_refuses_bytes(mut script: Script, bytes: &[u8], violation: Violation) {
    assert_eq!(script.endpoint.failure(), None);
    let queued = script.endpoint.queued();
    script.receive_bytes(bytes);
    assert_eq!(script.endpoint.failure(), Some(Failure::Protocol(violation)));
    assert!(!script.settle().contains(&Posted::Send(DisConn)));
    assert!(script.endpoint.is_finished());
    assert_eq!((script.endpoint.queued(), script.write(1)), (queued, (0, Step::Closed)));
}

#[track_caller]
pub fn assert_refuses(mut script: Script, message: Message, violation: Violation) {
    let bytes = script.encode(message);
    assert_refuses_bytes(script, &bytes, violation);
}

fn after(message: Message) -> Script {
    let mut script = ours();
    script.receive(message);
    script
}

#[test]
fn a_short_message() {
    for len in [0, 15, 20] {
        let mut script = ours();
        let bytes = script.encode(data(5));
        assert_refuses_bytes(script, &bytes[..len], Violation::Length);
    }
}

#[test]
fn a_message_of_the_handshake_or_of_no_known_type() {
    for id in [0x00, 0x01, 0x0d, 0x0e, 0x0f, 0x7f] {
        let mut script = ours();
        let mut bytes = script.encode(data(20));
        bytes[0] = id;
        assert_refuses_bytes(script, &bytes, Violation::Type);
    }
}

#[test]
fn an_impossible_field() {
    let urgent = Message::Data { payload: 0, urgent: true };
    for message in [urgent, ours().offer(100, 0), ours().offer(1, 2), ours().offer(u32::MAX, 1)] {
        assert_refuses(ours(), message, Violation::Field);
    }
}

#[test]
fn a_repeated_or_skipped_number() {
    for sequence in [0, 1, 3] {
        let mut script = after(data(1));
        script.next.sequence = Sequence(sequence);
        assert_refuses(script, data(1), Violation::Sequence);
    }
}

#[test]
fn an_acknowledgement_of_the_future_or_the_past() {
    for acknowledged in [0, 2] {
        let mut script = ours();
        script.write(1);
        script.settle();
        script.receive(Message::UPDATE);
        script.next.acknowledged = Sequence(acknowledged);
        assert_refuses(script, Message::UPDATE, Violation::Acknowledgement);
    }
}

#[test]
fn payload_on_the_last_two_credits() {
    let mut script = ours();
    script.next.credits = 0;
    (0..6).for_each(|_| script.receive(data(1)));
    assert_refuses(script, data(1), Violation::Credit);
}

#[test]
fn a_message_without_any_credit() {
    let mut script = ours();
    script.next.credits = 0;
    (0..8).for_each(|_| script.receive(Message::UPDATE));
    assert_refuses(script, Message::UPDATE, Violation::Credit);
}

#[test]
fn fewer_buffers_than_messages_under_way() {
    let mut script = ours();
    script.write(1);
    script.next.credits = 0;
    assert_refuses(script, Message::UPDATE, Violation::Credit);
}

#[test]
fn more_of_a_stream_that_has_ended() {
    for message in [data(1), ours().offer(ADVERT, 1), DisConn] {
        assert_refuses(after(DisConn), message, Violation::OutOfTurn);
    }
}

#[test]
fn more_of_a_stream_while_its_advertisement_is_open() {
    let offer = ours().offer(ADVERT, 1);
    for message in [data(1), offer, DisConn] {
        assert_refuses(after(offer), message, Violation::OutOfTurn);
    }
}

#[test]
fn an_answer_to_nothing() {
    for message in [SendSm, RdmaRdCompl(1), ChRcvBufAck(32768)] {
        assert_refuses(ours(), message, Violation::OutOfTurn);
        assert_refuses(ofed(), message, Violation::OutOfTurn);
    }
}

#[test]
fn an_answer_older_than_the_advertisement() {
    for message in [SendSm, RdmaRdCompl(1)] {
        let mut script = ours();
        let bytes = script.encode(message);
        let _call = advertise(&mut script);
        assert_refuses_bytes(script, &bytes, Violation::OutOfTurn);
    }
}

#[test]
fn an_answer_after_the_last() {
    for message in [SendSm, RdmaRdCompl(1)] {
        let mut script = ours();
        let _call = advertise(&mut script);
        script.receive(SendSm);
        assert_refuses(script, message, Violation::OutOfTurn);
    }
}

#[test]
fn a_report_of_more_than_was_advertised() {
    for count in [REST, u32::MAX] {
        let mut script = ours();
        let _call = advertise(&mut script);
        script.receive(RdmaRdCompl(1));
        assert_refuses(script, RdmaRdCompl(count), Violation::Overrun);
    }
}

#[test]
fn a_second_resize_before_the_answer() {
    assert_refuses(after(ChRcvBuf(32768)), ChRcvBuf(4096), Violation::OutOfTurn);
}

#[test]
fn buffers_that_shrink_further_than_was_asked() {
    let mut script = ours();
    script.write(SEGMENT + 1);
    script.settle();
    script.receive(ChRcvBufAck(32768));
    script.wait(Span::seconds(2));
    script.settle();
    assert_refuses(script, ChRcvBufAck(4095), Violation::Field);
}
