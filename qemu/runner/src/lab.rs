//! Tests of the lab itself. Every other result rests on a guest's failures being noticed.

use std::fs::{self, File};
use std::process::{Command, Output};

use crate::guests::boot;
use crate::report::{ensure, Report, Verdict};
use crate::shell::scratch;
use crate::{Job, Plan};

const LIMIT: &str = "300";

pub fn jobs<'a>(plan: &'a Plan, report: &'a Report) -> Vec<Job<'a>> {
    let mut jobs: Vec<Job> = Vec::new();
    let mut add = |name: &'static str, test: fn(&str) -> Verdict| {
        if plan.wants(name) {
            jobs.push(Box::new(move || report.test(name, || test(&plan.kernels[0]))));
        }
    };
    add("run::passes_arguments_streams_and_status", passes_arguments_streams_and_status);
    add("run::fails_on_a_kernel_warning", fails_on_a_kernel_warning);
    add("run::fails_on_a_timeout", fails_on_a_timeout);
    jobs
}

/// Runs a guest that must exit with `status` and say `complaint`.
fn expect(guest: &mut Command, status: i32, complaint: &str) -> Result<Output, String> {
    let result = guest.output().map_err(|error| error.to_string())?;
    let said = String::from_utf8_lossy(&result.stderr);
    let as_expected = result.status.code() == Some(status) && said.contains(complaint);
    ensure(as_expected, format!("{said}\n{}", result.status))?;
    Ok(result)
}

fn passes_arguments_streams_and_status(kernel: &str) -> Verdict {
    const ARGUMENT: &str = "two  words, 'quotes\", $HOME and\na new line";
    const SCRIPT: &str = r#"tee /mnt/copy; printf %s "$1" >/dev/stderr; sleep 999 & exit 3"#;

    let share = scratch("run")?;
    let input: Vec<u8> = (0..1_000_000_u32).map(|n| (n ^ (n >> 8)) as u8).collect();
    let path = format!("{share}/input");
    let stdin = fs::write(&path, &input).and_then(|()| File::open(&path));
    let mut guest = boot(kernel, LIMIT);
    guest.args(["--share", &share, "--", "sh", "-c", SCRIPT, "sh", ARGUMENT]);
    let result = expect(guest.stdin(stdin.map_err(|error| error.to_string())?), 3, ARGUMENT)?;

    ensure(result.stderr == ARGUMENT.as_bytes(), "something else came on standard error")?;
    ensure(result.stdout == input, "standard output differs from standard input")?;
    ensure(fs::read(format!("{share}/copy")).is_ok_and(|copy| copy == input), "/mnt/copy differs")
}

fn fails_on_a_kernel_warning(kernel: &str) -> Verdict {
    let script = "echo '<4>WARNING: this is a drill' >/dev/kmsg";
    expect(boot(kernel, LIMIT).args(["--", "sh", "-c", script]), 125, "this is a drill").map(drop)
}

fn fails_on_a_timeout(kernel: &str) -> Verdict {
    expect(boot(kernel, "1").args(["--", "sleep", "999"]), 124, "timed out").map(drop)
}
