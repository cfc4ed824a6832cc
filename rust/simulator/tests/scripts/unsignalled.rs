// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A short answer asks for no completion, and nobody is the worse for it.

use super::{data, with};
use sdp_protocol::wire::Message;
use sdp_protocol::{Settings, Span};
use sdp_simulator::script::{Posted, Script, Setup};

const ANSWER: Posted = Posted::Send(Message::Data { payload: 10, urgent: false });

fn answer(script: &mut Script) {
    script.receive(data(5));
    script.read(5);
    script.write(10);
    assert_eq!(script.settle(), [ANSWER]);
}

/// Its device has sent an answer, and has told nobody.
fn answered() -> Script {
    let mut script =
        with(|setup| (setup.config.max_unsignalled, setup.config.stages_alone) = (2, true));
    answer(&mut script);
    assert_eq!(script.endpoint.unacknowledged(), 10);
    script
}

#[test]
fn so_many_in_a_row_and_then_one_is_signalled() {
    let mut script = answered();
    for unacknowledged in [10, 0, 10, 10, 0] {
        answer(&mut script);
        assert_eq!(script.endpoint.unacknowledged(), unacknowledged);
    }
}

#[test]
fn the_next_request_confirms_it() {
    let mut script = answered();
    script.receive(data(5));
    assert_eq!(script.endpoint.unacknowledged(), 0);
    script.wait(Span::seconds(5));
    assert_eq!(script.settle(), []);
}

#[test]
fn a_probe_confirms_it_otherwise() {
    let causes: [fn(&mut Script); 3] = [
        |script| script.wait(Span::seconds(1)),
        |script| script.endpoint.want_acknowledged(),
        |script| script.endpoint.abort(),
    ];
    for cause in causes {
        let mut script = answered();
        cause(&mut script);
        assert!(!script.endpoint.is_finished());
        assert_eq!(script.settle(), [Posted::Probe]);
        assert_eq!(script.endpoint.unacknowledged(), 0);
    }
}

#[test]
fn the_next_write_does_not_wait_for_it() {
    let mut script = answered();
    script.write(10);
    assert_eq!(script.settle(), [ANSWER]);
    assert_eq!(script.endpoint.unacknowledged(), 0);
}

#[test]
fn a_read_that_must_be_alone_waits_for_a_probe() {
    let mut script = answered();
    script.read(1);
    script.receive(script.offer(1001, 1));
    assert_eq!(script.posted(), [Posted::Probe]);
    script.complete(1);
    assert_eq!(script.posted(), [Posted::ReadStaged(1000)]);
}

#[test]
fn its_probe_waits_for_the_end_of_an_outage() {
    let mut script = answered();
    for is_down in [true, false] {
        script.endpoint.port_changed(is_down);
        script.wait(Span::seconds(44));
        assert_eq!(script.settle(), []);
    }
    script.wait(Span::seconds(1));
    assert_eq!(script.settle(), [Posted::Probe]);
    assert_eq!(script.endpoint.unacknowledged(), 0);
}

#[test]
fn a_user_timeout_that_is_set_afterwards_counts_from_then() {
    let mut script = answered();
    let user_timeout = Some(Span::millis(100));
    script.endpoint.configure(Settings { user_timeout, ..Setup::default().settings });
    assert_eq!(script.posted(), [Posted::Probe]);
}

#[test]
fn a_disconn_that_crosses_it_confirms_nothing() {
    let mut script = with(|setup| (setup.upgrade, setup.config.max_unsignalled) = (true, 2));
    script.receive(Message::PathProbe(super::SEGMENT));
    script.receive(Message::Switch(0));
    script.endpoint.switch(0);
    script.settle();
    script.receive(data(5));
    let crossing = script.encode(Message::DisConn);
    script.read(5);
    script.write(10);
    assert_eq!(script.settle(), [ANSWER]);
    script.receive_bytes(&crossing);
    script.endpoint.abort();
    assert_eq!(script.settle(), [Posted::Probe]);
}
