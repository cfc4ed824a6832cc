//! The RDMA path fails after the switch, while TCP's still works.

use libc::ECONNRESET;
use socket2::Socket;

use super::network::run;
use super::{add_tests, assert_on_rdma, await_upgrade, exchange};
use crate::fixture::{eventually, provider, rebuild_network, switch_after_bytes};
use crate::fixture::{Side, Status, Transport};
use crate::suites::differential::sys;
use crate::Registry;

pub fn register(tests: &mut Registry) {
    add_tests!(tests, "failures"; device_removed);
}

fn switched() -> (Socket, Socket) {
    let _trigger = switch_after_bytes(1);
    let (client, server) = Transport::Auto.pair();
    // Only this goes by TCP, so nothing has used RDMA yet.
    super::pass(&client, &server);
    await_upgrade([&client, &server]);
    (client, server)
}

#[track_caller]
fn assert_reset(socket: &Socket) {
    let result = sys::recv(socket, 1, 0);
    assert_eq!(result.map_err(|error| error.raw_os_error()), Err(Some(ECONNRESET)));
}

/// A stream that has used RDMA is reset, and one that has not goes back to TCP.
fn device_removed() {
    let (used, unused, strict) = (switched(), switched(), Transport::Strict.pair());
    assert_on_rdma(&used.0, &used.1);
    run(Side::B, &format!("rdma link delete {}", Side::B.device()));
    [&used.0, &used.1, &strict.0, &strict.1].into_iter().for_each(assert_reset);
    eventually("the way back", || {
        [&unused.0, &unused.1].iter().all(|end| !Status::of(end).is_upgraded())
    });
    exchange(&unused.0, &unused.1);
    drop((used, unused, strict));
    rebuild_network(provider());
}
