//! `sdp-bench`: SDP beside raw verbs, rsockets, SMC-R and TCP, between two hosts.
//!
//! This process only directs. An [`agent`] on each host runs the [`programs`] and reads the
//! counters, and the lab's two namespaces are hosts like any others. Under `qemu/run --icount` a
//! nanosecond is an instruction, so the same programs report either.

mod agent;
mod counters;
mod ends;
mod figures;
mod host;
mod options;
mod programs;
mod report;
mod rig;
mod sampler;
mod target;
mod transport;
mod verdict;
mod works;

use std::env;
use std::process::ExitCode;

use anyhow::{ensure, Result};

use figures::Figures;
use options::Options;
use rig::Rig;
use sampler::Sampler;

fn benchmark(options: &Options) -> Result<()> {
    let mut rig = Rig::new(&options.setup)?;
    let works = works::choose(&options.works, rig.zero_copy_threshold()?);
    report::print_heading(&rig, options.rounds);
    let mut sampler = Sampler::new(rig);
    let mut all = Vec::new();
    for work in works {
        let figures = Figures::measure(work, &mut sampler, options);
        report::print_work(&figures, sampler.rig.clock);
        all.push(figures);
    }
    report::print_targets(&all, sampler.rig.clock);
    if let Some(folder) = &options.output {
        report::write_files(folder, &all, &sampler.rig)?;
    }
    let failures: usize = all.iter().map(|figures| figures.failures.len()).sum();
    ensure!(failures == 0, "{failures} of the measurements failed");
    Ok(())
}

fn main() -> ExitCode {
    let outcome = match env::args().nth(1).as_deref() {
        Some("agent") => agent::serve(),
        Some("end") => ends::run(&env::args().nth(2).unwrap_or_default()),
        _ => match Options::parse() {
            Ok(options) => benchmark(&options),
            Err(error) => {
                eprintln!("sdp-bench: {error:#}; see sdp-bench --help");
                return ExitCode::from(2);
            }
        },
    };
    outcome.inspect_err(|error| eprintln!("sdp-bench: {error:#}")).map_or(1, |()| 0).into()
}
