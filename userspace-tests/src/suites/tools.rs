//! `libsdp.so` and the `sdp` command, with a small program of our own under them.

pub mod check;
mod fallback;
mod harmless;
mod launcher;
mod logging;
pub mod probe;
mod reports;
mod rules;
mod self_test;

use crate::Registry;

pub fn register(tests: &mut Registry) {
    harmless::register(tests);
    logging::register(tests);
    launcher::register(tests);
    rules::register(tests);
    fallback::register(tests);
    reports::register(tests);
    check::register(tests);
    self_test::register(tests);
}
