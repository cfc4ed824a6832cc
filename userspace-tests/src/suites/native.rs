//! What is SDP's own, and so has no TCP behaviour to be compared with.

mod addresses;
mod connect;
mod fast_path;
mod observing;
mod options;
pub(super) mod sys;
mod traffic;
mod zero_copy;

use std::fmt::Debug;
use std::io;

use crate::Registry;

pub fn register(tests: &mut Registry) {
    addresses::register(tests);
    connect::register(tests);
    options::register(tests);
    observing::register(tests);
    fast_path::register(tests);
    zero_copy::register(tests);
}

/// The errno of a call that must have failed.
#[track_caller]
fn errno<T: Debug>(result: io::Result<T>) -> i32 {
    result.expect_err("the call must fail").raw_os_error().expect("an errno")
}
