//! The guests that run the suites of `userspace-tests`.

use std::collections::HashSet;
use std::process::Command;
use std::thread;

use crate::report::{ensure, Report, Verdict};
use crate::shell::{command, follow, output, scratch};
use crate::{Job, Plan};

/// A kind of guest that the suites run in.
#[derive(Clone, Copy)]
struct Guest {
    kernel: &'static str,
    provider: &'static str,
    /// What its soft-RoCE imitates.
    card: Option<&'static str>,
    /// Its clock counts instructions.
    icount: bool,
}

impl Guest {
    const DEBUG: Self = Self { kernel: "debug", provider: "rxe", card: None, icount: false };
    const STOCK: Self = Self { kernel: "stock", ..Self::DEBUG };

    /// The slowest come first.
    fn all() -> impl Iterator<Item = Self> {
        let cards = CARDS.map(|card| Self { card: Some(card), ..Self::DEBUG });
        [Self::DEBUG, Self { provider: "siw", ..Self::DEBUG }, Self::STOCK]
            .into_iter()
            .chain(cards)
            .chain([Self { icount: true, ..Self::STOCK }])
    }
}

const CARDS: [&str; 6] = ["strict", "mlx5", "mlx4", "bnxt_re", "hns", "hfi1"];
/// How many seconds one guest may take for `make test`, and for `make soak`.
const TEST_LIMIT: &str = "2400";
const SOAK_LIMIT: &str = "21600";
/// The same for each of two guests that are cabled together.
const PAIR_LIMIT: &str = "600";

/// Builds the module and the guest programs for every kernel, and says whether that worked.
pub fn build(plan: &Plan, report: &Report) -> bool {
    plan.kernels.iter().all(|kernel| {
        println!("building for the {kernel} kernel");
        let result = output(&mut command(["qemu/build", kernel]));
        result.inspect_err(|said| report.complain(&format!("build::{kernel}"), said)).is_ok()
    })
}

/// `qemu/boot`, still open to more options.
pub fn boot(kernel: &str, seconds: &str) -> Command {
    command(["qemu/boot", "--kernel", kernel, "--timeout", seconds])
}

/// The same for one side of a pair of guests, which share a directory.
pub fn cabled(kernel: &str, share: &str, side: &str) -> Command {
    let mut guest = boot(kernel, PAIR_LIMIT);
    guest.args(["--share", share, "--side", side]);
    guest
}

pub fn jobs<'a>(plan: &'a Plan, report: &'a Report) -> Vec<Job<'a>> {
    let mut jobs: Vec<Job> = Vec::new();
    for guest in Guest::all().filter(|guest| plan.has_kernel(guest.kernel)) {
        jobs.push(Box::new(move || {
            let kind = if guest.icount { "icount" } else { guest.card.unwrap_or(guest.provider) };
            let label = format!("{} {kind}", guest.kernel);
            if let Err(complaint) = suites(plan, report, &label, guest) {
                report.complain(&format!("[{label}] the guest"), &complaint);
            }
        }));
    }
    if plan.wants("two_guests::") || plan.filters.iter().any(|f| f.starts_with("two_guests::")) {
        jobs.push(Box::new(|| {
            if let Err(complaint) = two_guests(plan, report) {
                report.complain("two_guests", &complaint);
            }
        }));
    }
    jobs
}

/// The arguments with which `sdp-test` runs a guest's ordinary tests, or its long ones.
fn selection(plan: &Plan, guest: Guest, soak: bool) -> Vec<&str> {
    let mut arguments = vec!["--provider", guest.provider];
    arguments.extend(soak.then_some("--soak"));
    arguments.extend(plan.filters.iter().map(String::as_str));
    arguments
}

/// The names of those tests.
fn names(plan: &Plan, guest: Guest, soak: bool) -> Result<HashSet<String>, String> {
    let mut list = command(["/out/target/guest/sdp-test", "--list"]);
    list.env("SDP_KERNEL", guest.kernel).envs(guest.icount.then_some(("SDP_ICOUNT", "yes")));
    list.envs(guest.card.map(|card| ("SDP_CARD", card)));
    Ok(output(list.args(selection(plan, guest, soak)))?.lines().map(String::from).collect())
}

fn suites(plan: &Plan, report: &Report, label: &str, guest: Guest) -> Verdict {
    let chosen = names(plan, guest, plan.soak)?;
    report.leave_to_soak(names(plan, guest, true)?.difference(&chosen).count());
    if chosen.is_empty() {
        return Ok(());
    }
    println!("[{label}] booting");
    let mut boot = boot(guest.kernel, if plan.soak { SOAK_LIMIT } else { TEST_LIMIT });
    boot.args(guest.card.into_iter().flat_map(|card| ["--card", card]));
    // A counting clock leaps ahead while the guest waits for a file, and the audit has time limits.
    match guest.icount {
        true => boot.args(["--icount", "--", "sdp-test"]),
        false => boot.args(["--", "sdp-test", "--audit"]),
    };
    count(boot.args(selection(plan, guest, plan.soak)), label, report)
}

/// Runs a guest, and counts the results that it prints. The error is for any other trouble.
fn count(guest: &mut Command, label: &str, report: &Report) -> Verdict {
    count_failures(guest, label, report).map(drop)
}

/// The same as one step of a larger test, which fails if any of the guest's does.
pub fn passes(guest: &mut Command, label: &str, report: &Report) -> Verdict {
    ensure(count_failures(guest, label, report)? == 0, "a test has failed in the guest")
}

fn count_failures(guest: &mut Command, label: &str, report: &Report) -> Result<usize, String> {
    let (mut failed, mut finished) = (Vec::<(String, Vec<String>)>::new(), false);
    let status = follow(guest, |line| {
        if line.starts_with("ok   ") {
            report.pass();
        } else if let Some(result) = line.strip_prefix("FAIL ") {
            let name = result.rsplit_once(" (").map_or(result, |(name, _)| name);
            failed.push((format!("[{label}] {name}"), Vec::new()));
        } else if let Some((said, (_, all))) = line.strip_prefix("     | ").zip(failed.last_mut()) {
            all.push(said.into());
        } else if line.starts_with(char::is_numeric) && line.ends_with(" failed") {
            finished = true;
            return;
        } else if line.starts_with("failed: ") {
            return;
        }
        println!("[{label}] {line}");
    });
    let failures = failed.len();
    failed.into_iter().for_each(|(name, said)| report.fail(name, said));
    let (status, expected) = (status?, i32::from(failures != 0));
    ensure(finished && status.code() == Some(expected), format!("qemu/boot: {status}"))?;
    Ok(failures)
}

/// One guest loses its power under another's connections. See `sdp-two-guests`.
fn two_guests(plan: &Plan, report: &Report) -> Verdict {
    let share = scratch("two-guests")?;
    let survivor_kernel = if plan.has_kernel("debug") { "debug" } else { &plan.kernels[0] };
    let mut survivor = cabled(survivor_kernel, &share, "a");
    let mut victim = cabled(&plan.kernels[0], &share, "b");
    survivor.args(["--", "sdp-two-guests", "survivor"]);
    victim.args(["--no-module", "--", "sdp-two-guests", "victim"]);

    thread::scope(|scope| {
        let victim = scope.spawn(|| output(&mut victim));
        let survived = count(&mut survivor, "two guests", report);
        let said = victim.join().expect("output does not panic").unwrap_or_else(|said| said);
        let died = said.contains("sysrq: Resetting") && said.contains("the guest stopped");
        ensure(died, format!("the victim did not die as planned:\n{said}")).and(survived)
    })
}
