//! The program behind `make test` and `make soak`. It runs in the lab tree, outside the guests.

#![forbid(unsafe_code)]

mod cargo;
mod guests;
mod install;
mod lab;
mod layers;
mod lint;
mod mismatch;
mod options;
mod portable;
mod released;
mod report;
mod shell;
mod trees;

use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::sync::Mutex;
use std::{env, thread};

use lexopt::prelude::*;
use report::Report;

/// A guest keeps little more than one core busy, and there are only so many long ones.
const MAX_JOBS: usize = 4;
const USAGE: &str = "\
usage: sdp-runner test|soak [--kernel stock|debug]... [--jobs N] [FILTER]...
       sdp-runner layers";

/// What to run.
struct Plan {
    soak: bool,
    kernels: Vec<String>,
    /// How many guests may run at once.
    jobs: usize,
    filters: Vec<String>,
}

impl Plan {
    fn parse() -> Result<Self, lexopt::Error> {
        let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let mut plan = Self {
            soak: false,
            kernels: Vec::new(),
            jobs: cores.min(MAX_JOBS),
            filters: Vec::new(),
        };
        let mut parser = lexopt::Parser::from_env();
        plan.soak = match parser.value()?.string()?.as_str() {
            "test" => false,
            "soak" => true,
            other => return Err(format!("cannot run '{other}'").into()),
        };
        while let Some(argument) = parser.next()? {
            match argument {
                Long("kernel") => plan.kernels.push(parser.value()?.string()?),
                Long("jobs") => plan.jobs = parser.value()?.parse::<NonZeroUsize>()?.get(),
                Value(filter) => plan.filters.push(filter.string()?),
                _ => return Err(argument.unexpected()),
            }
        }
        if plan.kernels.is_empty() {
            return Err("name a kernel".into());
        }
        Ok(plan)
    }

    /// Whether to run one of the runner's own short tests.
    fn wants(&self, name: &str) -> bool {
        !self.soak && (self.filters.is_empty() || self.filters.iter().any(|f| name.contains(f)))
    }

    /// The same for a long one, which `make test` counts as left. A filter must name its group, as
    /// the Makefile needs to make its trees.
    fn wants_long(&self, name: &str, report: &Report) -> bool {
        let selects = |filter: &String| filter.contains("::") && name.starts_with(filter);
        let named = self.filters.is_empty() || self.filters.iter().any(selects);
        let applies = self.has_kernel("stock") && named;
        report.leave_to_soak(usize::from(applies && !self.soak));
        applies && self.soak
    }

    fn has_kernel(&self, name: &str) -> bool {
        self.kernels.iter().any(|kernel| kernel == name)
    }
}

/// Work that boots a guest, and can run beside other such work.
type Job<'a> = Box<dyn FnOnce() + Send + 'a>;

fn run_jobs(jobs: Vec<Job>, at_once: usize) {
    let queue = Mutex::new(jobs.into_iter());
    let next = || queue.lock().expect("nothing panics under this lock").next();
    thread::scope(|scope| {
        for _ in 0..at_once {
            scope.spawn(|| std::iter::from_fn(next).for_each(|job| job()));
        }
    });
}

/// Keeps the variables that steer a single test from reaching any. Call it before any thread starts.
fn forget_variables() {
    /// They say where the lab is, and have done their work.
    const OF_THE_LAB: [&str; 2] = ["SDP_CACHE", "SDP_MIRROR"];
    for name in env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        if name.starts_with("SDP_") && !OF_THE_LAB.contains(&name.as_str()) {
            println!("ignoring {name}, which is for qemu/run");
            env::remove_var(name);
        }
    }
}

fn main() -> ExitCode {
    forget_variables();
    let report = Report::default();
    // This lint needs nothing built, so it also serves while the module does not compile.
    if env::args_os().skip(1).eq(["layers"]) {
        report.test("lint::layers", layers::check);
        return report.finish(false);
    }
    let plan = match Plan::parse() {
        Ok(plan) => plan,
        Err(error) => {
            eprintln!("sdp-runner: {error}\n{USAGE}");
            return ExitCode::from(2);
        }
    };
    let built = guests::build(&plan, &report);
    lint::run(&plan, &report);
    cargo::run(&plan, &report);
    if built {
        let mut jobs = guests::jobs(&plan, &report);
        jobs.extend(lab::jobs(&plan, &report));
        jobs.extend(install::jobs(&plan, &report));
        jobs.extend(portable::jobs(&plan, &report));
        jobs.extend(released::jobs(&plan, &report));
        run_jobs(jobs, plan.jobs);
    }
    report.finish(plan.soak)
}
