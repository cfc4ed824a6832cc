// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Buffered data: coalescing, corking, waking, and urgent bytes.

use crate::*;
use sdp_protocol::{Settings, Span, Urgent, Wake};
use sdp_simulator::{Chance, Device, URGENT};
use Posted::Send;

const URGENTLY: SendOptions =
    SendOptions { zcopy_above: None, detach: false, notified: false, more: false, urgent: true };

#[test]
fn the_first_send_is_number_one() {
    let mut script = ours();
    assert_eq!(script.write(5), (5, Step::Done));
    assert_eq!(script.posted(), [Send(data(5))]);
    let header = script.last;
    assert_eq!((header.sequence.0, header.acknowledged.0, header.credits), (1, 0, 8));
}

#[test]
fn small_writes_coalesce_behind_a_send() {
    let mut script = ours();
    (1..=4).for_each(|len| _ = script.write(len));
    assert_eq!(script.posted(), [Send(data(1))]);
    assert_eq!(script.endpoint.wake(), Wake::Always);
    script.complete(1);
    assert_eq!(script.posted(), [Send(data(9))]);
}

#[test]
fn a_lone_send_wakes_nobody_unless_the_peer_is_unmarked() {
    for (mut script, wake) in [(ours(), Wake::Solicited), (ofed(), Wake::Always)] {
        script.write(1);
        assert_eq!(script.endpoint.wake(), wake);
    }
}

#[test]
fn a_cork_holds_a_partial_message_for_200_ms() {
    let mut script = with(|setup| setup.settings.cork = true);
    script.write(10);
    script.wait(Span::millis(199));
    assert_eq!(script.posted(), []);
    script.wait(Span::millis(1));
    assert_eq!(script.settle(), [Send(data(10))]);
    script.write(20);
    script.endpoint.configure(Settings::default());
    assert_eq!(script.posted(), [Send(data(20))]);
}

#[test]
fn more_joins_two_writes() {
    let mut script = ours();
    script.write_with(10, SendOptions { more: true, ..Default::default() });
    script.write(20);
    assert_eq!(script.posted(), [Send(data(30))]);
}

#[test]
fn a_read_takes_part_of_a_message_or_several() {
    let mut script = ours();
    script.receive(data(3000));
    script.receive(data(3000));
    assert_eq!(script.read(1000), (1000, Step::Done));
    assert_eq!(script.read(9000), (5000, Step::Blocked));
}

#[test]
fn the_low_water_mark_delays_readiness() {
    let mut script = with(|setup| setup.settings.low_water = 10);
    script.receive(data(9));
    assert!(!script.endpoint.readiness().readable);
    script.receive(data(1));
    assert!(script.endpoint.readiness().readable);
}

#[test]
fn the_send_buffer_limits_a_write() {
    let mut script = with(|setup| setup.settings.send_buffer = 3000);
    assert_eq!(script.write(5000), (3000, Step::Blocked));
    assert!(!script.endpoint.readiness().writable);
    script.settle();
    assert!(script.endpoint.readiness().writable);
}

#[test]
fn a_write_that_breaks_the_link_does_not_wait() {
    let mut script = with(|setup| setup.settings.send_buffer = 3000);
    script.nic.device.set(Device { failed_posts: Chance(100), ..Device::SOUND });
    assert_eq!(script.write(5000), (3000, Step::Closed));
}

#[test]
fn an_urgent_byte_ends_its_message_with_both_flags() {
    let mut script = ours();
    script.write_with(3, URGENTLY);
    assert_eq!(script.posted(), [Send(Message::Data { payload: 3, urgent: true })]);
    assert!(script.last.urgent_pending);
}

#[test]
fn a_reader_stops_at_an_urgent_byte_and_skips_it() {
    let mut script = ours();
    script.next.urgent_pending = true;
    script.receive(Message::Data { payload: 4, urgent: true });
    script.receive(data(5));
    assert!(script.endpoint.take_news().urgent && script.endpoint.readiness().urgent);
    assert_eq!(script.endpoint.unread(), 3);
    assert_eq!(script.read(100), (3, Step::Done));
    assert!(script.endpoint.is_at_mark());
    assert_eq!(script.endpoint.recv_urgent(false), Urgent::Byte(URGENT));
    assert_eq!(script.endpoint.recv_urgent(false), Urgent::None);
    assert_eq!(script.read(100), (5, Step::Blocked));
}

#[test]
fn an_inline_urgent_byte_stays_in_the_stream() {
    let mut script = with(|setup| setup.settings.urgent_inline = true);
    script.receive(Message::Data { payload: 4, urgent: true });
    assert_eq!(script.endpoint.recv_urgent(false), Urgent::None);
    assert_eq!([script.read(100).0, script.read(100).0], [3, 1]);
}

#[test]
fn a_later_urgent_byte_makes_the_earlier_ordinary() {
    let mut script = ours();
    script.receive(Message::Data { payload: 4, urgent: true });
    script.receive(Message::Data { payload: 4, urgent: true });
    assert_eq!([script.read(100).0, script.read(100).0], [7, 0]);
}
