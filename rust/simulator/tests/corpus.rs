// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Replays the fuzzers' corpus, and random inputs beside it, without libFuzzer.

use sdp_simulator::fuzz;
use std::fs;
use std::panic::catch_unwind;
use std::path::Path;

fn replay(name: &str, target: fn(&[u8])) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/corpus").join(name);
    let paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!paths.is_empty(), "the corpus of {name} is empty");
    for path in paths {
        let input = fs::read(&path).unwrap();
        assert!(catch_unwind(|| target(&input)).is_ok(), "{} fails", path.display());
    }
}

#[test]
fn datagram() {
    replay("datagram", fuzz::datagram);
}

#[test]
fn decode() {
    replay("decode", fuzz::decode);
}

#[test]
fn endpoint() {
    replay("endpoint", fuzz::endpoint);
}

#[test]
fn endpoint_survives_noise() {
    for seed in 0..2000 {
        let mut input = [0; 120];
        fastrand::Rng::with_seed(seed).fill(&mut input);
        assert!(catch_unwind(|| fuzz::endpoint(&input)).is_ok(), "the noise of seed {seed} fails");
    }
}
