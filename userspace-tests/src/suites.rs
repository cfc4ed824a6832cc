//! Every suite of guest tests.

use crate::Registry;

pub mod lab;

/// Adds the tests of every suite.
pub fn register(tests: &mut Registry) {
    lab::register(tests);
}
