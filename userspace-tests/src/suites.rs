//! Every suite of guest tests.

use crate::fixture::{kernel, Kernel};
use crate::Registry;

pub mod costs;
pub mod datagram;
pub mod differential;
pub mod faults;
pub mod lab;
pub mod limits;
pub mod native;
pub mod network;
pub mod paths;
pub mod peer;
pub mod programs;
pub mod safety;
pub mod soak;
pub mod streams;
pub mod tools;
pub mod tunnels;
pub mod unmodified;
pub mod upgrade;

/// What the debug kernel leaves to its soak, because there it would take most of `make test`'s time.
const SLOW_ON_DEBUG: [&str; 4] = ["peer::", "faults::", "limits::", "unmodified::"];

/// Adds the tests of every suite.
pub fn register(tests: &mut Registry) {
    lab::register(tests);
    native::register(tests);
    paths::register(tests);
    costs::register(tests);
    network::register(tests);
    programs::register(tests);
    differential::register(tests);
    streams::register(tests);
    peer::register(tests);
    faults::register(tests);
    limits::register(tests);
    safety::register(tests);
    soak::register(tests);
    tools::register(tests);
    unmodified::register(tests);
    upgrade::register(tests);
    datagram::register(tests);
    tunnels::register(tests);
    if kernel() == Kernel::Debug {
        SLOW_ON_DEBUG.into_iter().for_each(|suite| tests.leave_to_soak(suite));
    }
}
