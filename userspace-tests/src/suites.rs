//! Every suite of guest tests.

use crate::fixture::{card, Kernel, Provider};
use crate::Registry;

pub mod cards;
pub mod costs;
pub mod datagram;
pub mod differential;
pub mod faults;
pub mod inheritance;
pub mod lab;
pub mod limits;
pub mod native;
pub mod network;
mod on_cards;
pub mod operating;
pub mod paths;
pub mod peer;
pub mod programs;
pub mod safety;
pub mod soak;
pub mod streams;
pub mod tools;
pub mod tunnels;
mod under_kasan;
pub mod unmodified;
pub mod upgrade;

/// Adds the tests of every suite, divided between `make test` and `make soak` as one guest has them.
pub fn register(tests: &mut Registry, kernel: Kernel, provider: Provider) {
    lab::register(tests);
    native::register(tests);
    inheritance::register(tests);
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
    operating::register(tests);
    unmodified::register(tests);
    upgrade::register(tests);
    datagram::register(tests);
    tunnels::register(tests);
    cards::register(tests);
    if let Some(card) = card() {
        tests.drop_all_but(kernel, provider, &on_cards::choices(&card));
        tests.keep_only(kernel, provider, on_cards::short_set(&card));
    } else if kernel == Kernel::Debug {
        tests.keep_only(kernel, provider, &under_kasan::choices(provider));
    }
}
