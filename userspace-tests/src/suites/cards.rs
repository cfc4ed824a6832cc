//! Where cards and their drivers differ from soft-RoCE.
//!
//! The debug kernel's soft-RoCE imitates them, from a reading of their source. Each test here makes
//! devices of its own. `on_cards` has the ordinary tests that run in a guest of such devices.

mod choosing;
mod failures;
mod habits;

use crate::fixture::module::kernel_setting;
use crate::fixture::Transport;
use crate::testbed::fabric::{self, Fabric};
use crate::testbed::{self, ledger::Ledger};
use crate::Registry;

const IMITATION: &str = "/sys/module/rdma_rxe/parameters/card";

pub fn register(tests: &mut Registry) {
    habits::register(tests);
    failures::register(tests);
    choosing::register(tests);
}

/// Adds a test of two hosts with such cards, which must leave nothing behind.
fn add(
    tests: &mut Registry,
    name: &str,
    (card, transport): (&'static str, Transport),
    body: impl Fn(&Fabric) + 'static,
) {
    let test = testbed::add(tests, format!("cards::{name}"), move || {
        let imitation = kernel_setting(IMITATION, card);
        let (_settings, fabric) = (fabric::choose(transport), Fabric::with_devices());
        drop(imitation);
        let ledger = Ledger::open(fabric.hosts());
        body(&fabric);
        ledger.settle();
        assert_eq!(fabric.count("protocol_errors"), 0);
    });
    test.debug_only().rxe_only();
}
