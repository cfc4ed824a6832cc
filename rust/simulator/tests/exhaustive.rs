// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Searches every interleaving of small exchanges. Buffers are 128 bytes, so 200 is bulk.

use sdp_simulator::explore::Op::*;
use sdp_simulator::explore::{explore, Case, Op};
use std::rc::Rc;

/// More than any case sends: a read of this goes to the end of the stream.
const ALL: usize = 1000;

const fn case(threads: &'static [(usize, &'static [Op])], early_timers: u8, signals: u8) -> Case {
    Case { threads, early_timers, signals, iwarp: false }
}

/// Passing means little unless the case has done what it is there for.
#[track_caller]
fn search(case: Case, events: &[&str]) {
    let tally = Rc::default();
    let states = explore(case, &tally);
    let seen = tally.take().events;
    println!("{states} states: {:?}", seen.keys());
    let missing: Vec<_> = events.iter().filter(|&event| !seen.contains_key(event)).collect();
    assert!(missing.is_empty(), "no interleaving has {missing:?}");
}

const BLOCKING: &[(usize, &[Op])] =
    &[(0, &[ZeroCopy(200), ZeroCopy(200), Shutdown]), (1, &[SinkAvail(ALL)])];
const DETACHED: &[(usize, &[Op])] =
    &[(0, &[Detach(100), Detach(100), Detach(100), Shutdown]), (1, &[Read(100), SinkAvail(ALL)])];
const COPIED: &[(usize, &[Op])] =
    &[(0, &[ZeroCopy(200), Copy(120), Copy(5), Shutdown]), (1, &[SinkAvail(ALL)])];

#[test]
fn a_blocking_sender_and_a_timeout() {
    search(
        case(BLOCKING, 1, 0),
        &[
            "RdmaWrCompl crosses SinkAvailCancel",
            "SinkCancelAck",
            "ModeChange voids SinkAvail",
            "DisConn voids SinkAvail",
        ],
    );
}

#[test]
fn a_blocking_sender_and_a_signal() {
    search(case(BLOCKING, 0, 1), &["RdmaWrCompl crosses SinkAvailCancel", "SinkCancelAck"]);
}

#[test]
fn a_sender_that_copies() {
    search(
        case(COPIED, 1, 0),
        &["RdmaWrCompl", "Data retires SinkAvail", "Data crosses SinkAvailCancel"],
    );
}

#[test]
fn advertisements_that_cross() {
    search(case(DETACHED, 0, 0), &["several SrcAvails", "SrcAvail crosses SinkAvail"]);
}

#[test]
fn a_reader_that_declines() {
    let threads: &[(_, &[_])] = &[(0, &[Detach(100), Shutdown]), (1, &[Poll(50), Read(ALL)])];
    search(Case { iwarp: true, ..case(threads, 1, 0) }, &["to Buffered", "from Buffered"]);
}

#[test]
fn both_sides_advertise_before_they_read() {
    search(case(&[(0, &[ZeroCopy(100), Read(100)]), (1, &[ZeroCopy(100), Poll(100)])], 0, 0), &[]);
}

#[test]
fn unmapping_races_writes() {
    search(case(&[(0, &[Place(200), Place(10)]), (1, &[Map, Unmap])], 0, 0), &[]);
}

#[test]
#[ignore = "a soak test"]
fn with_more_mishaps() {
    search(case(DETACHED, 1, 0), &["SrcAvailCancel crosses SinkAvail"]);
    search(case(BLOCKING, 1, 1), &[]);
    search(Case { iwarp: true, ..case(BLOCKING, 1, 0) }, &[]);
}
