//! `make bench`: SDP beside raw verbs, rsockets and TCP, and `sdp run` beside TCP, all in one guest.
//!
//! Under `qemu/run --icount` a nanosecond is an instruction, so the same programs report either.

mod datagram;
mod paths;
mod rstream;
mod table;
mod unmodified;
mod work;

use std::env;
use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicU16, Ordering};

use sdp_tests::fixture::output;
use sdp_tests::fixture::qperf::Qperf;
use work::Work;

/// How the figures are taken.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Clock {
    Instructions,
    Wall,
}

impl Clock {
    /// How often each contender runs. Instruction counts hardly vary.
    fn rounds(self) -> usize {
        match self {
            Self::Instructions => 1,
            Self::Wall => 5,
        }
    }
}

/// A port that no earlier run has left connections at.
fn fresh_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(7000);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Every contender's figures. The rounds are interleaved, so that drift falls on all alike.
fn measure(work: &Work, clock: Clock, qperf: &Qperf) -> Vec<Vec<f64>> {
    let mut samples = vec![Vec::new(); work.contenders.len()];
    for _ in 0..clock.rounds() {
        for (contender, samples) in work.contenders.iter().zip(&mut samples) {
            samples.push(contender.cost(qperf) / work.per_byte.unwrap_or(1) as f64);
        }
    }
    samples
}

fn main() -> ExitCode {
    let (mut works, names) = (work::all(), env::args().skip(1).collect::<Vec<_>>());
    if let Some(name) = names.iter().find(|name| works.iter().all(|work| work.name != *name)) {
        let known: Vec<_> = works.iter().map(|work| work.name).collect();
        eprintln!("sdp-bench: no work is called '{name}': choose from {}", known.join(", "));
        return ExitCode::from(2);
    }
    works.retain(|work| names.is_empty() || names.iter().any(|name| name == work.name));

    let icount = env::var("SDP_ICOUNT").is_ok_and(|value| !value.is_empty());
    let clock = if icount { Clock::Instructions } else { Clock::Wall };
    let kernel = output(Command::new("uname").arg("-sr"));
    match clock {
        Clock::Instructions => println!("\n== Guest instructions on one CPU, {}", kernel.trim()),
        Clock::Wall => {
            println!("\n== Wall time on two CPUs, {} rounds, {}", clock.rounds(), kernel.trim());
        }
    }
    let qperf = Qperf::start();
    for work in &works {
        table::print(work, clock, &measure(work, clock, &qperf));
    }
    ExitCode::SUCCESS
}
