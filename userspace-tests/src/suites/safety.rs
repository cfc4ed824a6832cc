//! Under default settings the module does no harm that TCP would not do.

mod calls;
mod leases;
mod memory;
mod protections;
mod readers;
mod remapping;
mod shares;
mod stalls;
pub(crate) mod sys;

use nix::sys::resource::{setrlimit, Resource};
use socket2::Socket;

use super::upgrade::{await_upgrade, exchange};
use crate::fixture::Transport;
use crate::Registry;

pub fn register(tests: &mut Registry) {
    protections::register(tests);
    calls::register(tests);
    readers::register(tests);
    remapping::register(tests);
    leases::register(tests);
    shares::register(tests);
    stalls::register(tests);
    memory::register(tests);
}

/// A connection in auto mode that has switched. The test has set a trigger.
fn upgraded_pair() -> (Socket, Socket) {
    let (client, server) = Transport::Auto.pair();
    exchange(&client, &server);
    await_upgrade([&client, &server]);
    (client, server)
}

fn allow_many_descriptors() {
    setrlimit(Resource::RLIMIT_NOFILE, 1 << 14, 1 << 14).unwrap();
}
