//! The count of what has passed and failed.

use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::Mutex;
use std::time::Instant;

/// A test's result. The error says what went wrong.
pub type Verdict = Result<(), String>;

/// Fails with `complaint` unless a condition holds.
pub fn ensure(condition: bool, complaint: impl Into<String>) -> Verdict {
    condition.then_some(()).ok_or_else(|| complaint.into())
}

/// So many of a failure's last lines are repeated at the end, where a cut log still has them.
const REPEATED_LINES: usize = 20;

#[derive(Default)]
pub struct Report {
    passed: AtomicUsize,
    /// What `make soak` would run, and this run does not.
    left: AtomicUsize,
    /// Each failure's name, and what it said.
    failed: Mutex<Vec<(String, Vec<String>)>>,
}

impl Report {
    /// Counts a pass that has been printed already.
    pub fn pass(&self) {
        self.passed.fetch_add(1, Ordering::Relaxed);
    }

    /// Counts tests that only a soak runs.
    pub fn leave_to_soak(&self, count: usize) {
        self.left.fetch_add(count, Ordering::Relaxed);
    }

    /// Counts a failure that has been printed already.
    pub fn fail(&self, name: String, said: Vec<String>) {
        self.failed.lock().expect("nothing panics under this lock").push((name, said));
    }

    /// Prints and counts a failure.
    pub fn complain(&self, name: &str, complaint: &str) {
        println!("FAIL {name}\n     | {}", complaint.trim_end().replace('\n', "\n     | "));
        self.fail(name.into(), complaint.lines().map(String::from).collect());
    }

    /// Runs, prints and counts one test.
    pub fn test(&self, name: &str, test: impl FnOnce() -> Verdict) {
        let start = Instant::now();
        match test() {
            Ok(()) => {
                println!("ok   {name} ({:.1} s)", start.elapsed().as_secs_f64());
                self.pass();
            }
            Err(complaint) => self.complain(name, &complaint),
        }
    }

    /// Prints the closing lines. To have run nothing is a failure.
    pub fn finish(self, is_soak: bool) -> ExitCode {
        let (passed, left) = (self.passed.into_inner(), self.left.into_inner());
        let failed = self.failed.into_inner().expect("nothing panics under this lock");
        println!();
        for (name, said) in &failed {
            println!("failed: {name}");
            let earlier = said.len().saturating_sub(REPEATED_LINES);
            said.iter().skip(earlier).for_each(|line| println!("     | {line}"));
        }
        if passed + failed.len() + left == 0 {
            println!("no test has such a name");
        }
        let rest = if is_soak { String::new() } else { format!(", {left} left to make soak") };
        println!("{passed} passed, {} failed{rest}", failed.len());
        ExitCode::from(u8::from(passed == 0 || !failed.is_empty()))
    }
}
