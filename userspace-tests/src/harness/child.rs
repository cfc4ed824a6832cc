//! One test, running in a forked process.

use std::fmt::Write;
use std::fs::{self, File};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{io, process, thread};

use libc::pid_t;

use super::Test;
use crate::fixture::{kernel, sys};

/// How long a killed test has to die.
const DEATH_LIMIT: Duration = Duration::from_secs(30);
/// How much of a test's output is shown, from its end.
const OUTPUT_LIMIT: usize = 32 << 10;

/// How a test ended.
pub struct Outcome {
    /// Why it failed, if it did.
    pub failure: Option<String>,
    pub output: String,
    pub elapsed: Duration,
}

pub struct Child<'a> {
    pub test: &'a Test,
    pid: pid_t,
    started: Instant,
    /// Where its threads were when it ran out of time.
    overdue: Option<String>,
}

impl<'a> Child<'a> {
    pub fn start(test: &'a Test) -> Self {
        // A kernel report then follows the name of the test that caused it.
        fs::write("/dev/kmsg", format!("sdp-test: {}\n", test.name)).expect("writing /dev/kmsg");
        match sys::fork_session().expect("fork") {
            Some(pid) => Self { test, pid, started: Instant::now(), overdue: None },
            None => process::exit(i32::from(!passes(test))),
        }
    }

    /// The outcome, once there is one.
    pub fn poll(&mut self) -> Option<Outcome> {
        let limit = kernel().stretch(self.test.timeout);
        let elapsed = self.started.elapsed();
        let failure = match (sys::try_wait(self.pid).expect("waitpid"), &self.overdue) {
            (Some(status), None) => (!status.success()).then(|| status.to_string()),
            (Some(_), Some(stacks)) => Some(format!("timed out after {limit:?}{stacks}")),
            (None, Some(stacks)) if elapsed > limit + DEATH_LIMIT => {
                Some(format!("timed out, and cannot be killed{stacks}"))
            }
            (None, None) if elapsed > limit => {
                self.overdue = Some(self.kernel_stacks());
                self.kill_group();
                return None;
            }
            (None, _) => return None,
        };
        self.kill_group();
        let log = fs::read(log_path(self.pid)).unwrap_or_default();
        let _ = fs::remove_file(log_path(self.pid));
        let output = String::from_utf8_lossy(&log[log.len().saturating_sub(OUTPUT_LIMIT)..]).into();
        Some(Outcome { failure, output, elapsed })
    }

    fn kill_group(&self) {
        // The group is empty when the test has left nothing behind.
        let _ = sys::kill(-self.pid, libc::SIGKILL);
    }

    fn kernel_stacks(&self) -> String {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.pid)).into_iter().flatten();
        tasks.flatten().take(8).fold(String::new(), |mut text, task| {
            let stack = fs::read_to_string(task.path().join("stack")).unwrap_or_default();
            let _ = write!(text, "\nthread {:?}:\n{}", task.file_name(), stack.trim_end());
            text
        })
    }
}

fn log_path(pid: pid_t) -> String {
    format!("/run/lab/test-{pid}.log")
}

/// Runs a test in this process, with its output going to its log.
fn passes(test: &Test) -> bool {
    static THREAD_PANICKED: AtomicBool = AtomicBool::new(false);

    let log = File::create(log_path(process::id() as pid_t)).expect("creating the log");
    sys::redirect(io::stdout(), &log).expect("dup2");
    sys::redirect(io::stderr(), &log).expect("dup2");
    sys::redirect(io::stdin(), &File::open("/dev/null").expect("/dev/null")).expect("dup2");
    drop(log);

    let (main, print) = (thread::current().id(), panic::take_hook());
    panic::set_hook(Box::new(move |info| {
        THREAD_PANICKED.fetch_or(thread::current().id() != main, Ordering::Relaxed);
        print(info);
    }));
    let returned = panic::catch_unwind(AssertUnwindSafe(&test.body)).is_ok();
    returned && !THREAD_PANICKED.load(Ordering::Relaxed)
}
