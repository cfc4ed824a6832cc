//! Today's module in one guest, and the first release's in another. See `sdp-two-guests`.

use std::thread;

use crate::guests::{cabled, passes};
use crate::report::{Report, Verdict};
use crate::shell::{command, output, scratch};
use crate::{Job, Plan};

const NAME: &str = "released::peer";
/// The Makefile makes this from the repository's history.
const ARCHIVE: &str = "build/released.tar";
const SOURCE: &str = "/out/released/source";
const PRODUCTS: &str = "/out/released/module";

pub fn jobs<'a>(plan: &'a Plan, report: &'a Report) -> Vec<Job<'a>> {
    let job: Job = Box::new(move || report.test(NAME, || converse(report)));
    plan.wants_long(NAME, report).then_some(job).into_iter().collect()
}

fn build(destination: &str) -> Verdict {
    let release = output(&mut command(["cat", "/kernels/stock/release"]))?;
    let mut make = command(["make", "-s", "-C", "/kernels/stock", "modules"]);
    make.args([format!("M={SOURCE}"), format!("MO={PRODUCTS}")]);
    output(&mut command(["mkdir", "-p", SOURCE]))?;
    output(&mut command(["tar", "-xf", ARCHIVE, "-C", SOURCE]))?;
    output(make.arg(format!("KERNELRELEASE={}", release.trim())))?;
    let module = format!("{PRODUCTS}/sdp.ko");
    output(&mut command(["strip", "--strip-debug", "-o", destination, &module])).map(drop)
}

fn converse(report: &Report) -> Verdict {
    let share = scratch("released")?;
    build(&format!("{share}/sdp.ko"))?;
    let [mut present, mut released] = ["a", "b"].map(|side| cabled("stock", &share, side));
    present.args(["--", "sdp-two-guests", "present"]);
    released.args(["--no-module", "--", "sdp-two-guests", "released"]);
    thread::scope(|scope| {
        let released = scope.spawn(|| output(&mut released));
        let verdict = passes(&mut present, "released", report);
        released.join().expect("output does not panic").and(verdict)
    })
}
