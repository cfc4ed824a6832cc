//! The RDMA path fails under a stream that cannot go back to TCP.

use libc::{ECONNRESET, EPIPE, MSG_NOSIGNAL};
use socket2::Socket;

use super::{add_tests, assert_on_rdma, errno};
use crate::abi::{SDP_MODE_AUTO, SDP_MODE_STRICT};
use crate::fixture::network::{drop_roce, run};
use crate::fixture::{parameter, provider, rebuild_network, socket_in_mode};
use crate::fixture::{Parameter, Side, Transport};
use crate::suites::differential::sys;
use crate::suites::native::sys::await_sent;
use crate::Registry;

pub fn register(tests: &mut Registry) {
    add_tests!(tests, "failures"; device_removed);
    add_tests!(tests, "failures", rxe_only; packets_lost, last_bytes_lost_after_close);
}

/// Soft-RoCE takes the default of 7 retries to mean that it never gives up.
fn few_retries() -> [Parameter; 2] {
    [parameter("sdp_retry_count", 4), parameter("sdp_ack_timeout", 16)]
}

/// Streams that have used RDMA: one that is strict at both ends, and one whose server is not.
fn strict_pairs() -> [(Socket, Socket); 2] {
    [SDP_MODE_STRICT, SDP_MODE_AUTO].map(|mode| {
        let listener = socket_in_mode(Side::B, false, mode);
        listener.bind(&Side::B.address(false, 0).into()).unwrap();
        Side::B.run(|| listener.listen(1)).unwrap();
        let (client, server) = super::join(Transport::Strict.socket(Side::A, false), &listener);
        super::await_upgrade([&client, &server]);
        assert_on_rdma(&client, &server);
        // An end whose answer is unconfirmed would probe, and so meet a fault by itself.
        [&client, &server].into_iter().for_each(await_sent);
        (client, server)
    })
}

#[track_caller]
fn assert_reset(socket: &Socket) {
    let result = sys::recv(socket, 1, 0);
    assert_eq!(result.map_err(|error| error.raw_os_error()), Err(Some(ECONNRESET)));
}

fn device_removed() {
    let (pairs, before) = (strict_pairs(), Side::B.stats());
    run(Side::B, &format!("rdma link delete {}", Side::B.device()));
    pairs.iter().flat_map(|(client, server)| [client, server]).for_each(assert_reset);
    assert!(Side::B.stats().since(&before)["resets_by_device_removal"] >= 2);
    drop(pairs);
    rebuild_network(provider());
}

fn packets_lost() {
    let _quick = few_retries();
    let pairs = strict_pairs();
    // A server whose last bytes no message has acknowledged would probe, and time out first.
    pairs.iter().for_each(|(client, server)| super::pass(client, server));
    let (before, _loss) = (Side::A.stats(), drop_roce(Side::B, 0));
    for (client, _) in &pairs {
        client.send(b"lost").unwrap();
    }
    for (client, server) in &pairs {
        [client, server].into_iter().for_each(assert_reset);
        assert_eq!(errno(client.send_with_flags(b"x", MSG_NOSIGNAL)), Some(EPIPE));
    }
    assert!(Side::A.stats().since(&before)["timeouts"] >= 2);
}

/// TCP's FIN must not tell the reader that a stream without its last bytes is whole.
fn last_bytes_lost_after_close() {
    let _quick = few_retries();
    let [(client, reading_server), (reading_client, server)] = strict_pairs();
    let _loss = Side::BOTH.map(|side| drop_roce(side, 0));
    for writer in [client, server] {
        writer.send(b"lost").unwrap();
    }
    assert_reset(&reading_server);
    assert_reset(&reading_client);
}
