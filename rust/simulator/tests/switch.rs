// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Plays thousands of switches from TCP. The example `replay` plays one, step by step.

use sdp_simulator::switch::{run, Outcome};
use std::collections::BTreeSet;
use std::ops::Range;
use std::panic::catch_unwind;

const REPLAY: &str = "qemu/lab exec cargo run -p sdp-simulator --example replay switch";
/// A test stops after this many failed seeds.
const MAX_FAILURES: usize = 10;

fn play(seeds: Range<u64>) {
    let mut seen = BTreeSet::new();
    let fails = |&seed: &u64| {
        let outcomes = catch_unwind(|| run(seed, false));
        outcomes.map(|outcomes| seen.extend(outcomes)).is_err()
    };
    let failed: Vec<_> = seeds.filter(fails).take(MAX_FAILURES).collect();
    assert!(failed.is_empty(), "seeds {failed:?} fail: {REPLAY} SEED");
    use Outcome::*;
    assert_eq!(seen, [Stayed, WentBack, Resumed, MovedTwice, Reset, Switched].into());
}

#[test]
fn switches() {
    play(0..20_000);
}

#[test]
#[ignore = "a soak test"]
fn many_more_switches() {
    play(20_000..320_000);
}
