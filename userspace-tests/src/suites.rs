//! Every suite of guest tests.

use crate::Registry;

pub mod differential;
pub mod faults;
pub mod lab;
pub mod limits;
pub mod native;
pub mod peer;
pub mod programs;
pub mod soak;
pub mod streams;
pub mod tools;
pub mod unmodified;
pub mod upgrade;

/// Adds the tests of every suite.
pub fn register(tests: &mut Registry) {
    lab::register(tests);
    native::register(tests);
    programs::register(tests);
    differential::register(tests);
    streams::register(tests);
    peer::register(tests);
    faults::register(tests);
    limits::register(tests);
    soak::register(tests);
    tools::register(tests);
    unmodified::register(tests);
    upgrade::register(tests);
}
