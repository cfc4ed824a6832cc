// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The modes, SinkAvail and detached zero-copy sends, as source and as sink.

use crate::*;
use sdp_protocol::wire::Mode;
use sdp_protocol::{Failure, Receiving, RecvOptions, Remote, Span, Violation};
use sdp_simulator::{Chance, Device};
use Message::{RdmaRdCompl, RdmaWrCompl, SendSm, SinkAvailCancel, SinkCancelAck};
use Posted::{
    Advertise, LocalInvalidate, Send, SendWithInvalidate, SinkAvail, WriteDirect, WriteStaged,
};

const ROOM: u32 = 1 << 20;
/// The payload of a full large buffer.
const BULK: usize = 32752;

fn to(mode: Mode) -> Message {
    Message::ModeChange { mode, from_sink: false }
}

fn sink_avail(len: u32, non_discards: u32) -> Message {
    Message::SinkAvail { buffer: Remote { key: 9, address: 0, len }, non_discards }
}

/// A source that holds a full segment back for the sink's first SinkAvail.
fn holding() -> Script {
    let mut script = capable();
    script.next.requests_pipeline = true;
    script.receive(Message::UPDATE);
    script.write(BULK);
    assert_eq!(script.settle(), [Send(to(Mode::Pipelined))]);
    script
}

fn detach(script: &mut Script, len: usize) {
    let options =
        SendOptions { zcopy_above: Some(0), detach: true, notified: true, ..Default::default() };
    assert_eq!(script.write_with(len, options), (len, Step::Done));
}

/// A sink whose reader has sent SinkAvail, after one message of Data.
fn expects_writes() -> (Script, Call<Receiving<Pages>>) {
    let mut script = capable();
    script.receive(data(1));
    script.read(1);
    script.receive(to(Mode::Pipelined));
    let options =
        RecvOptions { blocking: true, sink_avail_above: Some(65536), ..Default::default() };
    let mut call = script.begin_recv(ROOM as usize, options);
    assert_eq!(script.resume_recv(&mut call), Step::ZeroCopy);
    assert_eq!((script.settle(), script.last.requests_pipeline), (vec![SinkAvail(ROOM, 1)], true));
    (script, call)
}

#[test]
fn a_peer_that_did_not_announce_the_modes_may_not_use_them() {
    for message in [
        to(Mode::Pipelined),
        sink_avail(1, 0),
        RdmaWrCompl(1),
        SinkAvailCancel,
        SinkCancelAck,
        Message::UnmapAck,
    ] {
        let mut script = ours();
        script.receive(message);
        assert_eq!(
            script.endpoint.failure(),
            Some(Failure::Protocol(Violation::Type)),
            "{message:?}"
        );
    }
}

#[test]
fn messages_out_of_their_mode_are_refused() {
    let to_sink = Message::ModeChange { mode: Mode::Combined, from_sink: true };
    for message in [
        to(Mode::Combined),
        to_sink,
        sink_avail(1, 0),
        RdmaWrCompl(1),
        SinkCancelAck,
        Message::UnmapAck,
    ] {
        let mut script = capable();
        script.receive(message);
        assert_eq!(
            script.endpoint.failure(),
            Some(Failure::Protocol(Violation::OutOfTurn)),
            "{message:?}"
        );
    }
}

#[test]
fn a_kernel_buffer_is_written_and_reported_with_invalidate() {
    let mut script = holding();
    script.write(100);
    script.receive(sink_avail(ROOM, 0));
    assert_eq!(
        script.settle(),
        [
            WriteStaged(BULK as u32),
            WriteStaged(100),
            SendWithInvalidate(RdmaWrCompl(BULK as u32 + 100))
        ]
    );
}

#[test]
fn bulk_that_is_held_in_vain_goes_as_data() {
    let mut script = holding();
    script.wait(Span::millis(10));
    assert_eq!(script.settle(), [Send(to(Mode::Combined)), Send(data(BULK))]);
}

#[test]
fn a_sink_that_stops_asking_gets_data_at_once() {
    let mut script = holding();
    script.next.requests_pipeline = false;
    script.receive(Message::UPDATE);
    assert_eq!(script.settle(), [Send(data(BULK))]);
}

#[test]
fn a_stale_sink_avail_is_dropped() {
    let mut script = holding();
    script.receive(sink_avail(ROOM, 0));
    script.settle();
    script.write(1);
    assert_eq!(script.settle(), [Send(data(1))]);
    script.write(BULK);
    script.receive(sink_avail(ROOM, 0));
    assert_eq!(script.settle(), []);
    script.receive(sink_avail(ROOM, 0));
    assert_eq!(
        script.settle(),
        [WriteStaged(BULK as u32), SendWithInvalidate(RdmaWrCompl(BULK as u32))]
    );
}

#[test]
fn a_cancel_is_acknowledged_only_if_it_dropped_something() {
    let mut script = holding();
    script.receive(sink_avail(ROOM, 0));
    script.settle();
    script.receive(SinkAvailCancel);
    assert_eq!(script.settle(), []);
    script.receive(sink_avail(ROOM, 0));
    script.receive(SinkAvailCancel);
    assert_eq!(script.settle(), [Send(SinkCancelAck)]);
}

/// A source with four SrcAvails open, and a fifth range behind them.
fn advertising() -> Script {
    let mut script = capable();
    (0..6).for_each(|_| detach(&mut script, ADVERT as usize));
    assert_eq!(script.settle(), [Advertise(ADVERT, INLINE)]);
    script.receive(RdmaRdCompl(REST));
    let advert = Advertise(ADVERT, 0);
    assert_eq!(
        script.settle(),
        [LocalInvalidate, Send(to(Mode::Pipelined)), advert, advert, advert, advert]
    );
    script
}

#[test]
fn sink_avail_overrides_the_src_avails_that_it_crossed() {
    let mut script = advertising();
    script.next.requests_pipeline = true;
    script.receive(sink_avail(ADVERT + 7, 1));
    assert_eq!(
        script.posted(),
        [WriteDirect(ADVERT), WriteDirect(7), SendWithInvalidate(RdmaWrCompl(ADVERT + 7))]
    );
    assert_eq!(
        (script.settle(), script.endpoint.unsent()),
        (vec![LocalInvalidate], 4 * ADVERT as usize - 7)
    );
}

#[test]
fn send_sm_ends_every_src_avail_and_pipelined_mode() {
    let mut script = advertising();
    script.receive(SendSm);
    assert_eq!(
        script.settle()[..6],
        [
            LocalInvalidate,
            LocalInvalidate,
            LocalInvalidate,
            LocalInvalidate,
            Send(to(Mode::Combined)),
            Send(data(BULK))
        ]
    );
}

#[test]
fn a_reader_gets_what_was_written_once_the_key_is_dead() {
    let (mut script, mut call) = expects_writes();
    script.fill_sink_avail(70_000, false);
    assert_eq!(
        (script.resume_recv(&mut call), script.settle()),
        (Step::ZeroCopy, vec![LocalInvalidate])
    );
    assert_eq!((script.resume_recv(&mut call), call.0.count()), (Step::Blocked, 70_000));

    let (mut script, mut call) = expects_writes();
    script.fill_sink_avail(70_000, true);
    assert_eq!(
        (script.resume_recv(&mut call), call.0.count(), script.settle()),
        (Step::Blocked, 70_000, vec![])
    );
}

#[test]
fn an_idle_reader_advertises_once_and_then_sleeps_unpinned() {
    let (mut script, mut call) = expects_writes();
    script.wait(Span::millis(10));
    assert_eq!(
        (script.settle(), script.last.requests_pipeline),
        (vec![Send(SinkAvailCancel)], false)
    );
    script.receive(SinkCancelAck);
    assert_eq!(script.settle(), [LocalInvalidate]);
    assert_eq!((script.resume_recv(&mut call), call.1.is_pinned()), (Step::Blocked, false));
    script.wait(Span::seconds(5));
    assert_eq!(
        (script.resume_recv(&mut call), script.settle(), script.endpoint.deadline()),
        (Step::Blocked, vec![], None)
    );
}

#[test]
fn an_unanswered_sink_avail_cancel_ends_the_connection() {
    let (mut script, mut call) = expects_writes();
    call.0.interrupt();
    assert_eq!(
        (script.resume_recv(&mut call), script.settle()),
        (Step::ZeroCopy, vec![Send(SinkAvailCancel)])
    );
    script.wait(Span::seconds(60));
    assert_eq!(
        (script.endpoint.failure(), script.resume_recv(&mut call)),
        (Some(Failure::TimedOut), Step::ZeroCopy)
    );
    script.tear_down();
    assert_eq!(script.resume_recv(&mut call), Step::Closed);
}

#[test]
fn a_sink_holds_no_more_src_avails_than_it_announced() {
    let mut script = capable();
    script.receive(to(Mode::Pipelined));
    (0..4).for_each(|_| script.receive(script.offer(ADVERT, 0)));
    assert_eq!(script.endpoint.failure(), None);
    script.receive(script.offer(ADVERT, 0));
    assert_eq!(script.endpoint.failure(), Some(Failure::Protocol(Violation::OutOfTurn)));
}

#[test]
fn bytes_that_land_in_replaced_pages_are_copied_ahead_of_later_ones() {
    for link_is_gone in [false, true] {
        let (mut script, mut call) = expects_writes();
        script.nic.device.set(Device { remaps: Chance(100), ..Device::SOUND });
        script.fill_sink_avail(100_000, false);
        script.receive(data(7));
        if link_is_gone {
            script.break_link();
            script.tear_down();
        } else {
            script.settle();
        }
        script.resume_recv(&mut call);
        assert_eq!(call.0.count(), 100_007);
        assert_eq!(script.nic.tally.borrow().events["receive buffer remapped"], 1);
    }
}

/// No segment fits, so each comes as Data, and each has waited for the offer.
#[test]
fn a_reader_whose_device_registers_little_stops_offering() {
    let mut script = with(|setup| {
        (setup.peer.capabilities, setup.peer.credits) = (setup.config.capabilities(), 32);
        (setup.config.start_large, setup.device.max_registration) = (true, 4080);
    });
    script.receive(to(Mode::Pipelined));
    let options =
        RecvOptions { blocking: true, sink_avail_above: Some(65536), ..Default::default() };
    for _ in 0..3 {
        let mut call = script.begin_recv(ROOM as usize, options);
        assert_eq!(script.resume_recv(&mut call), Step::ZeroCopy);
        assert!(script.settle().iter().any(|it| matches!(it, SinkAvail(..=4080, _))));
        script.receive(data(BULK));
        script.settle();
        assert_eq!((script.resume_recv(&mut call), call.0.count()), (Step::Blocked, BULK));
    }
    let mut call = script.begin_recv(ROOM as usize, options);
    assert_eq!(script.resume_recv(&mut call), Step::Blocked);
}
