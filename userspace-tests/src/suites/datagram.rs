//! Datagram sockets: against UDP, on each path, under faults, and under unmodified programs.

mod differential;
mod faults;
pub mod forged;
mod guards;
mod paths;
mod programs;
mod scale;
mod sys;

use crate::fixture::datagram::{Port, Protocol};
use crate::fixture::{eventually, Side};
use crate::testbed::fabric::Host;
use crate::Registry;

pub fn register(tests: &mut Registry) {
    differential::register(tests);
    paths::register(tests);
    guards::register(tests);
    forged::register(tests);
    faults::register(tests);
    scale::register(tests);
    programs::register(tests);
}

/// A socket on each side, bound to its address.
fn pair(ipv6: bool) -> (Port, Port) {
    (Protocol::Sdp.on(Side::A, ipv6), Protocol::Sdp.on(Side::B, ipv6))
}

/// A socket on a host's address.
fn port_of(host: &Host) -> Port {
    host.run(|| Protocol::Sdp.bind((host.address, 0)))
}

/// Waits until closed sockets have given back all that they had.
#[track_caller]
fn await_no_queue_pairs() {
    eventually("every datagram queue pair to go", || {
        let gauges =
            |side: Side| side.stats()["dgram_queue_pairs"] + side.stats()["dgram_destinations"];
        Side::BOTH.map(gauges) == [0, 0]
    });
}
