//! Runs tests, several at once where they allow it, and prints a line for each.

use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use super::child::Child;
use super::Test;
use crate::fixture::{self, module, Parameter};

const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The results so far.
#[derive(Default)]
pub struct Tally {
    pub passed: usize,
    pub failed: Vec<String>,
}

impl Tally {
    /// Prints the closing lines, and gives the status to exit with.
    pub fn finish(self) -> ExitCode {
        self.failed.iter().for_each(|name| println!("failed: {name}"));
        println!("{} passed, {} failed", self.passed, self.failed.len());
        ExitCode::from(u8::from(!self.failed.is_empty()))
    }
}

/// Runs the tests that can share the guest, `jobs` at a time, and then the others one by one.
/// With `verbose`, the output of those that pass is shown too.
pub fn run(tests: &[&Test], jobs: usize, verbose: bool, tally: &mut Tally) {
    let (exclusive, shared): (Vec<&Test>, _) = tests.iter().partition(|test| test.exclusive);
    run_together(&shared, jobs, verbose, tally);

    let (provider, loaded) = (fixture::provider(), module::is_loaded());
    for test in exclusive {
        let (failures, _parameters) = (tally.failed.len(), Parameter::save_all());
        run_together(&[test], 1, verbose, tally);
        // A test that failed half way must not take the following ones with it.
        if tally.failed.len() > failures && !test.name.starts_with("audit::") {
            module::forget_choices();
            fixture::rebuild_network(provider);
            if loaded && !module::is_loaded() {
                module::load();
            }
        }
    }
}

fn run_together(tests: &[&Test], jobs: usize, verbose: bool, tally: &mut Tally) {
    let mut waiting = tests.iter();
    let mut running = Vec::new();
    loop {
        running.extend(waiting.by_ref().take(jobs - running.len()).map(|test| Child::start(test)));
        if running.is_empty() {
            return;
        }
        thread::sleep(POLL_INTERVAL);
        running.retain_mut(|child| {
            let Some(outcome) = child.poll() else { return true };
            let verdict = if outcome.failure.is_some() { "FAIL" } else { "ok  " };
            println!("{verdict} {} ({:.1} s)", child.test.name, outcome.elapsed.as_secs_f64());
            if verbose || outcome.failure.is_some() {
                let reason = outcome.failure.iter().flat_map(|reason| reason.lines());
                outcome.output.lines().chain(reason).for_each(|line| println!("     | {line}"));
            }
            match outcome.failure {
                Some(_) => tally.failed.push(child.test.name.clone()),
                None => tally.passed += 1,
            }
            false
        });
    }
}
