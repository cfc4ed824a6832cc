//! The module on Debian's previous series of Linux, and on arm64: built as a user would build it,
//! and then given one test of each way in which it meets the kernel.

use std::fs;
use std::process::Command;

use crate::guests::passes;
use crate::report::{ensure, Report, Verdict};
use crate::shell::{command, fails_saying, output};
use crate::trees::{guest, in_workshop, release};
use crate::{Job, Plan};

const SMOKE_TESTS: [&str; 9] = [
    "native::ipv4_is_carried_by_rdma",
    "native::ipv6_is_carried_by_rdma",
    "native::zero_copy_lands_in_the_readers_pages",
    "native::queue_ioctls",
    "upgrade::boundary::one_read",
    "upgrade::modes::auto_by_age",
    "datagram::paths::several_addresses",
    "tools::run_supervises_only_who_needs_it",
    "tools::run_adopts_an_inherited_listener",
];
const ARM64: &str = "aarch64-unknown-linux-gnu";

pub fn jobs<'a>(plan: &'a Plan, report: &'a Report) -> Vec<Job<'a>> {
    let mut jobs: Vec<Job> = Vec::new();
    for port in ["previous", "arm64"] {
        let name = format!("portable::{port}");
        if plan.wants_long(&name, report) {
            jobs.push(Box::new(move || report.test(&name, || test(port, report))));
        }
    }
    jobs
}

/// The `make` that builds the module against the headers in `kdir`.
fn make(port: &str, kdir: &str, build: &str) -> Result<Command, String> {
    let release = release(&format!("/trees/{port}"))?;
    let series = release.splitn(3, '.').take(2).collect::<Vec<_>>().join(".");
    let source = format!("KSRC=/trees/{port}/usr/src/linux-source-{series}.tar.xz");
    let (kdir, build) = (format!("KDIR={kdir}"), format!("BUILD={build}"));
    Ok(in_workshop(&command(["make", "modules", &kdir, &build, &source])))
}

fn test(port: &str, report: &Report) -> Verdict {
    let tree = format!("/trees/{port}");
    let kdir = format!("{tree}/usr/lib/modules/{}/build", release(&tree)?);
    let build = format!("/out/{port}/module");
    output(&mut make(port, &kdir, &build)?)?;
    if port == "previous" {
        let name = "portable::refuses_another_kernels_metadata";
        report.test(name, || refuses_other_symbols(port, &kdir, &build));
    }

    let programs = if port == "arm64" { cross_build()? } else { "/out/target/guest".into() };
    let mut files = vec![format!("{build}/sdp.ko")];
    files.extend(["sdp", "libsdp.so", "sdp-test", "sdp-probe"].map(|f| format!("{programs}/{f}")));

    let list = output(command(["/out/target/guest/sdp-test", "--list"]).args(SMOKE_TESTS))?;
    ensure(list.lines().count() == SMOKE_TESTS.len(), format!("the smoke tests are now:\n{list}"))?;
    let mut guest = guest(port, &tree, &files)?;
    guest.args(["--", "sdp-test", "--audit"]).args(SMOKE_TESTS);
    passes(&mut if port == "arm64" { in_workshop(&guest) } else { guest }, port, report)
}

/// Builds the guest's programs for arm64, and returns their directory.
fn cross_build() -> Result<String, String> {
    let linker = format!("--config=target.{ARM64}.linker='aarch64-linux-gnu-gcc'");
    let mut cargo = command(["cargo", "build", "--quiet", "--locked", "--profile=guest", &linker]);
    cargo.args(["--target", ARM64, "--package=sdp", "--package=libsdp", "--package=sdp-tests"]);
    cargo.args(["--lib", "--bin=sdp", "--bin=sdp-test", "--bin=sdp-probe"]);
    output(&mut in_workshop(&cargo))?;
    Ok(format!("/out/target/{ARM64}/guest"))
}

/// A kernel that lacks one of the metadata's Rust symbols was made from some other source.
fn refuses_other_symbols(port: &str, kdir: &str, build: &str) -> Verdict {
    let headers = format!("/out/{port}/other-headers");
    output(&mut command(["cp", "-a", &format!("{kdir}/."), &headers]))?;
    let path = format!("{headers}/Module.symvers");
    let symbols = fs::read_to_string(&path).map_err(|error| error.to_string())?;
    fs::write(&path, symbols.replacen("\t_R", "\t_Rx", 1)).map_err(|error| error.to_string())?;
    fails_saying(&mut make(port, &headers, build)?, "does not give the Rust symbols")
}
