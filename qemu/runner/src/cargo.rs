//! The tests that need no kernel. A soak adds those marked `#[ignore]`, which play many more seeds.

use crate::report::Report;
use crate::shell::{command, follow};
use crate::Plan;

/// Tests of the runner itself, for which cargo's need not even be built.
const OWN_GROUPS: [&str; 4] = ["lint::", "build::", "install::", "portable::"];
/// Ignored tests that not even a soak can run: they read captures that are not in the repository.
const NEED_CAPTURES: &str = "legacy::captures::ofed::";

pub fn run(plan: &Plan, report: &Report) {
    let elsewhere = |filter: &String| OWN_GROUPS.iter().any(|group| filter.starts_with(group));
    if !plan.filters.is_empty() && plan.filters.iter().all(elsewhere) {
        return;
    }
    let mut cargo = command(["cargo", "test", "--quiet", "--locked", "--workspace"]);
    cargo.args(["--no-fail-fast", "--", "--format=pretty"]).args(&plan.filters);
    cargo.args(["--skip", NEED_CAPTURES]);
    if plan.soak {
        cargo.arg("--include-ignored");
    }

    let mut failures = 0;
    let status = follow(&mut cargo, |line| {
        match line.strip_prefix("test ").and_then(|line| line.rsplit_once(" ... ")) {
            Some((name, "ok")) => {
                println!("[cargo] ok   {name}");
                report.pass();
            }
            Some((name, "FAILED")) => {
                println!("[cargo] FAIL {name}");
                report.fail(format!("[cargo] {name}"), Vec::new());
                failures += 1;
            }
            Some((_, verdict)) if verdict.starts_with("ignored") => report.leave_to_soak(1),
            _ if line.is_empty() || line.starts_with("running ") => {}
            _ if line.starts_with("test result: ") => {}
            _ => println!("[cargo] {line}"),
        }
    });
    if failures == 0 && !status.as_ref().is_ok_and(|status| status.success()) {
        report.complain("cargo test", &format!("{status:?}"));
    }
}
