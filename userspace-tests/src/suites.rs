//! Every suite of guest tests.

use crate::Registry;

pub mod differential;
pub mod lab;
pub mod native;
pub mod programs;
pub mod streams;

/// Adds the tests of every suite.
pub fn register(tests: &mut Registry) {
    lab::register(tests);
    native::register(tests);
    programs::register(tests);
    differential::register(tests);
    streams::register(tests);
}
