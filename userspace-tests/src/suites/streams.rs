//! Faults that users of other RDMA socket layers have met. Each scenario asserts its right result, and
//! runs over TCP first to show that this is TCP's result too.

mod endings;
mod servers;
mod transfers;

use super::differential::{Group, Needs, Run};
use crate::Registry;

const EXCLUSIVE: Needs = Needs { exclusive: true, ..Needs::NOTHING };

pub fn register(tests: &mut Registry) {
    let group = &mut Group::new(tests, "streams", "");
    transfers::register(group);
    servers::register(group);
    endings::register(group);
}

/// Adds a scenario at its full size for the stock kernel, and smaller for the far slower debug kernel.
fn add_sized(group: &mut Group, name: &str, sizes: [usize; 2], scenario: fn(&Run, usize)) {
    let [full, reduced] = sizes;
    let stock = Needs { stock: true, timeout: Some(600), ..Needs::NOTHING };
    group.add_with(&format!("{name}_{full}"), stock, move |run| scenario(run, full));
    let debug = Needs { debug: true, timeout: Some(200), ..Needs::NOTHING };
    group.add_with(&format!("{name}_{reduced}"), debug, move |run| scenario(run, reduced));
}

/// Asserts a scenario's result, and records it.
#[track_caller]
fn expect<T: PartialEq + std::fmt::Debug>(run: &Run, what: &str, seen: T, right: T) {
    assert_eq!(seen, right, "{what}, over {:?}", run.transport);
    run.note(what, seen);
}

fn errno<T>(result: std::io::Result<T>) -> Option<i32> {
    result.err()?.raw_os_error()
}
