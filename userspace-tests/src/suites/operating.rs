//! What an operator does: turning it on without a launcher, draining a device, and watching.

mod containers;
mod draining;
mod drivers;
mod enabling;
mod harmless;
mod permanent;
mod races;
pub mod ring;
mod watching;

use std::process::Output;

use socket2::Socket;

use crate::abi::SDP_MODE;
use crate::fixture::launch::{command, run};
use crate::fixture::module::{defaults, forget_choices};
use crate::fixture::{eventually, int_option, parameter, Side, Status};
use crate::harness::Test;
use crate::suites::upgrade::{assert_on_rdma, exchange, pass};
use crate::Registry;

pub fn register(tests: &mut Registry) {
    enabling::register(tests);
    harmless::register(tests);
    drivers::register(tests);
    permanent::register(tests);
    containers::register(tests);
    draining::register(tests);
    watching::register(tests);
    races::register(tests);
}

/// Adds a test that runs alone, and with the default thresholds. It is for soft-RoCE unless it says
/// otherwise, since soft-iWARP takes upgrades only in the initial namespace.
fn add<'a>(tests: &'a mut Registry, name: &str, body: impl Fn() + 'static) -> &'a mut Test {
    let body = move || {
        let _defaults = defaults();
        let _steady = [parameter("upgrade_memory_s", 0), parameter("failover_ms", 20_000)];
        body();
        forget_choices();
    };
    tests.add(format!("operating::{name}"), body).exclusive().rxe_only().timeout(180)
}

fn enable_both_sides() {
    Side::BOTH.iter().for_each(|&side| drop(run(side, "sdp enable")));
}

/// What a command that must fail with status 1 has said.
#[track_caller]
fn refusal(side: Side, line: &str) -> String {
    let Output { status, stdout, stderr } = command(side, line).output().unwrap();
    let said = String::from_utf8([stdout, stderr].concat()).unwrap();
    assert_eq!(status.code(), Some(1), "{said}");
    said
}

fn has_protocol(socket: &Socket) -> bool {
    int_option(socket, libc::IPPROTO_TCP, SDP_MODE).is_ok()
}

/// Keeps a connection busy until RDMA carries it.
#[track_caller]
fn earn_rdma(client: &Socket, server: &Socket) {
    eventually("the switch", || {
        (0..32).for_each(|_| exchange(client, server));
        Status::of(client).is_upgraded() && Status::of(server).is_upgraded()
    });
    assert_on_rdma(client, server);
}

/// The same, for the client of an echo server.
#[track_caller]
pub fn earn_rdma_by_echo(client: &Socket) {
    eventually("echoes to come by RDMA", || {
        (0..32).for_each(|_| pass(client, client));
        Status::of(client).rdma_received > 0
    });
}
