// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Plays thousands of seeds. The example `replay` plays one, step by step.

use sdp_protocol::Path;
use sdp_simulator::{run, Pairing, Tally};
use std::ops::Range;
use std::panic::{catch_unwind, AssertUnwindSafe};
use std::rc::Rc;

const REPLAY: &str = "qemu/lab exec cargo run -p sdp-simulator --example replay";
/// A test stops after this many failed seeds.
const MAX_FAILURES: usize = 10;

/// Returns what the seeds did.
fn play(pairing: Pairing, seeds: Range<u64>) -> Tally {
    let tally = Rc::default();
    let fails = |&seed: &u64| {
        let failed = catch_unwind(AssertUnwindSafe(|| run(seed, pairing, false, &tally))).is_err();
        if failed {
            let peer = format!("{pairing:?}").to_lowercase();
            eprintln!("to replay that: {REPLAY} {peer} {seed}");
        }
        failed
    };
    let failed: Vec<_> = seeds.filter(fails).take(MAX_FAILURES).collect();
    assert!(failed.is_empty(), "seeds {failed:?} fail");
    tally.take()
}

/// Passing means little unless the seeds did all that there is to do.
fn assert_covers(what: &str, counts: &[u64], wanted: &[usize]) {
    let missing: Vec<_> = wanted.iter().filter(|&&index| counts[index] == 0).collect();
    assert!(missing.is_empty(), "no seed has {what} {missing:#x?}");
}

const PATHS: [usize; 3] = [Path::Buffered as usize, Path::Direct as usize, Path::Staged as usize];
const EVERY_MID: [usize; 9] = [0x02, 0x03, 0x04, 0x06, 0x08, 0x0b, 0x0c, 0xfe, 0xff];

/// What only our own peers use.
const OUR_MIDS: [usize; 9] = [0x05, 0x07, 0x09, 0x0a, 0x43, 0x44, 0x45, 0xfd, 0xfe];
const EVENTS: [&str; 21] = [
    "unsignalled Send",
    "to Buffered",
    "from Buffered",
    "to Pipelined",
    "from Pipelined",
    "several SrcAvails",
    "RdmaWrCompl",
    "SinkCancelAck",
    "SrcAvail crosses SinkAvail",
    "SrcAvailCancel crosses SinkAvail",
    "Data retires SinkAvail",
    "Data crosses SinkAvailCancel",
    "RdmaWrCompl crosses SinkAvailCancel",
    "ModeChange voids SinkAvail",
    "DisConn voids SinkAvail",
    "Send with Invalidate",
    "detached pages taken",
    "detached pages copied",
    "short of memory",
    "receive buffer remapped",
    "mapped source remapped",
];

#[test]
fn ours() {
    let tally = play(Pairing::Ours, 0..16_000);
    assert_covers("received MID", &tally.received, &[EVERY_MID, OUR_MIDS].concat());
    assert_covers("received by path", &tally.bytes_in, &[0, 1, 2, Path::Written as usize]);
    assert_covers("sent by path", &tally.bytes_out, &[0, 1, 2, 3, 4, Path::PlacedCopy as usize]);
    let missing: Vec<_> =
        EVENTS.iter().filter(|&event| !tally.events.contains_key(event)).collect();
    assert!(missing.is_empty(), "no seed has {missing:?}");
    println!("{:#?}", tally.events);
}

#[test]
fn ofed() {
    let tally = play(Pairing::Ofed, 0..2000);
    // It may ask for larger buffers, and is never asked.
    assert_covers("sent MID", &tally.sent, &[0x02, 0x03, 0x04, 0x06, 0x08, 0x0c, 0xfe, 0xff]);
    assert_covers("received MID", &tally.received, &[0x04, 0x06, 0x08, 0x0b, 0xfe, 0xff]);
    assert_covers("received by path", &tally.bytes_in, &PATHS);
    assert_covers("sent by path", &tally.bytes_out, &PATHS[..2]);
}

#[test]
#[ignore = "a soak test"]
fn many_more() {
    play(Pairing::Ours, 16_000..200_000);
    play(Pairing::Ofed, 2000..50_000);
    play(Pairing::FreeBsd, 1000..50_000);
}

#[test]
fn freebsd() {
    let tally = play(Pairing::FreeBsd, 0..1000);
    assert_covers("received by path", &tally.bytes_in, &PATHS[..1]);
    assert_covers("sent by path", &tally.bytes_out, &PATHS[..1]);
}
