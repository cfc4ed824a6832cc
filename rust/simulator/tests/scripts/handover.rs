// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A stream that moves from one link to another.

use crate::*;
use sdp_protocol::{Endpoint, Failure, Settings, TcpState, Urgent, Violation};
use sdp_simulator::URGENT;
use Posted::Send;

/// A peer with large buffers, and too few of them for any payload.
fn stalled() -> Script {
    with(|setup| (setup.peer.credits, setup.peer.buffer_size) = (2, 32768))
}

#[test]
fn unread_bytes_and_offsets_outlive_the_link() {
    let mut script = ours();
    script.write(7);
    script.receive(data(3000));
    script.receive(data(3000));
    script.read(1000);
    let mut script = script.relink(Setup::default());
    assert!(script.endpoint.take_news().readable && script.endpoint.readiness().readable);
    assert_eq!(script.endpoint.in_flight(), 0);
    script.receive(data(500));
    assert_eq!(script.read(5200), (5200, Step::Done));
    script.write(2);
    assert_eq!(script.posted(), [Send(data(2))]);
    let stream = script.endpoint.into_stream().0.unwrap();
    assert_eq!((stream.snd_nxt(), stream.copied_seq(), stream.rcv_nxt()), (9, 6200, 6500));
}

#[test]
fn queued_bytes_are_cut_again_for_smaller_buffers() {
    let urgently = SendOptions { urgent: true, ..Default::default() };
    let (mut script, mut reference) = (stalled(), capable());
    for script in [&mut script, &mut reference] {
        assert_eq!(script.write_with(10_000, urgently), (10_000, Step::Done));
    }
    assert_eq!(script.posted(), []);
    let mut script = script.relink(Setup::default());
    assert_eq!(script.payload(), reference.payload());
    let last = Message::Data { payload: 10_000 - 2 * SEGMENT, urgent: true };
    assert_eq!(
        script.settle(),
        [Send(data(SEGMENT)), Send(Message::ChRcvBuf(32768)), Send(data(SEGMENT)), Send(last)]
    );
    assert_eq!((script.endpoint.unsent(), script.endpoint.totals().bytes_out), (0, 10_000));
}

#[test]
fn a_later_write_does_not_join_a_segment_of_the_old_link() {
    let mut script = stalled();
    script.write(10);
    let mut setup = Setup::default();
    setup.peer.credits = 2;
    let mut script = script.relink(setup);
    script.write(20);
    script.next.credits = 8;
    script.receive(Message::UPDATE);
    assert_eq!(script.settle(), [Send(data(10)), Send(data(20))]);
}

#[test]
fn the_urgent_mark_outlives_the_link() {
    let mut script = ours();
    script.receive(Message::Data { payload: 11, urgent: true });
    script.receive(data(5));
    let mut script = script.relink(Setup::default());
    assert!(script.endpoint.readiness().urgent);
    assert_eq!(script.read(100), (10, Step::Done));
    assert!(script.endpoint.is_at_mark());
    assert_eq!(script.endpoint.recv_urgent(false), Urgent::Byte(URGENT));
    assert_eq!(script.read(100), (5, Step::Blocked));
}

#[test]
fn our_end_follows_the_queued_bytes_and_is_repeated_on_each_link() {
    let mut script = stalled();
    script.write(10);
    script.endpoint.shut_write();
    let mut script = script.relink(Setup::default());
    assert_eq!(script.endpoint.state(), TcpState::FinWait1);
    assert_eq!(script.write(1), (0, Step::Closed));
    assert_eq!(script.settle(), [Send(data(10)), Send(Message::DisConn)]);
    let mut script = script.relink(Setup::default());
    assert_eq!(script.settle(), [Send(Message::DisConn)]);
    script.receive(Message::DisConn);
    assert!(script.endpoint.is_finished() && script.endpoint.failure().is_none());
}

#[test]
fn the_peers_end_outlives_the_link() {
    let mut script = ours();
    script.receive(data(10));
    script.receive(Message::DisConn);
    let mut script = script.relink(Setup::default());
    assert_eq!(script.endpoint.state(), TcpState::CloseWait);
    assert_eq!(script.read(100), (10, Step::Closed));
    script.receive(Message::DisConn);
    assert_eq!(script.write(1), (1, Step::Done));
    let mut script = script.relink(Setup::default());
    script.receive(data(1));
    assert_eq!(script.endpoint.failure(), Some(Failure::Protocol(Violation::OutOfTurn)));
}

#[test]
fn a_stream_that_is_not_whole_is_not_released() {
    let (mut sending, mut receiving, mut failed) = (ours(), ours(), ours());
    let _call = advertise(&mut sending);
    receiving.receive(receiving.offer(ADVERT, INLINE));
    failed.break_link();
    for script in [sending, receiving, failed] {
        assert!(script.endpoint.into_stream().0.is_none());
    }
}

#[test]
fn a_stream_that_is_refused_stays_with_its_owner() {
    let mut script = ours();
    script.receive(data(10));
    let (mut stream, _) = script.endpoint.into_stream();
    ours().endpoint.adopt(&mut stream);
    assert!(stream.is_some(), "an established endpoint has a stream");
    let mut config = Setup::default().config;
    config.small_buffer *= 2;
    Endpoint::new(ours().endpoint.into_stream().1, config, Settings::default(), script.now)
        .unwrap()
        .adopt(&mut stream);
    assert!(stream.is_some(), "the buffers are of another size");
}
