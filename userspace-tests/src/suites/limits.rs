//! The module's limits hold, whatever programs and peers do.

mod bounds;
mod cost;
mod idle;
mod memory;
mod scale;

use crate::fixture::Transport;
use crate::harness::Test;
use crate::testbed::{self, fabric};
use crate::Registry;

pub fn register(tests: &mut Registry) {
    bounds::register(tests);
    memory::register(tests);
    idle::register(tests);
    scale::register(tests);
    cost::register(tests);
}

/// Adds a test whose sockets are all of one kind. The name says which, unless they are native.
fn add_for<'a>(
    tests: &'a mut Registry,
    transport: Transport,
    subject: &str,
    name: &str,
    body: impl Fn() + 'static,
) -> &'a mut Test {
    let kind = match transport {
        Transport::Sdp => String::new(),
        other => format!("{other:?}::").to_lowercase(),
    };
    testbed::add(tests, format!("limits::{subject}::{kind}{name}"), move || {
        let _settings = fabric::choose(transport);
        body();
    })
}
