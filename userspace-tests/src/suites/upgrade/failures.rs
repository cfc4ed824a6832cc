//! The RDMA path fails after the switch, while TCP's still works.

use std::net::Shutdown;

use libc::ECONNRESET;
use socket2::Socket;

use super::network::{drop_roce, run};
use super::{add_tests, assert_on_rdma, await_upgrade, errno, exchange};
use crate::fixture::{eventually, parameter, provider, rebuild_network, switch_after_bytes};
use crate::fixture::{Parameter, Side, Status, Transport};
use crate::suites::differential::sys::{self, State};
use crate::Registry;

pub fn register(tests: &mut Registry) {
    add_tests!(tests, "failures"; device_removed, peer_goes_back_after_its_end);
    add_tests!(tests, "failures", rxe_only; packets_lost, peer_goes_back_unheard,
        peer_goes_back_unheard_after_its_end, last_bytes_lost_after_close);
}

/// Soft-RoCE takes the default of 7 retries to mean that it never gives up.
fn few_retries() -> [Parameter; 2] {
    [parameter("sdp_retry_count", 4), parameter("sdp_ack_timeout", 16)]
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

/// A stream that has switched and carried nothing since, whose client has sent its end of file.
/// The server has read that and acknowledged it, so nothing is in flight when the link goes.
fn half_closed() -> (Socket, Socket) {
    let (client, server) = switched();
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(sys::recv(&server, 1, 0).unwrap(), b"");
    eventually("the end of file to be acknowledged", || {
        sys::tcp_info(&client).unwrap().state() == State::FinWait2
    });
    (client, server)
}

/// To the server the client has closed, yet the client still waits on TCP for the server's end.
fn peer_goes_back_after_its_end() {
    let (client, server) = half_closed();
    run(Side::A, &format!("rdma link delete {}", Side::A.device()));
    eventually("the way back", || !Status::of(&client).is_upgraded());
    eventually("the link to go", || Side::B.stats()["connections"] == 0);
    server.shutdown(Shutdown::Write).unwrap();
    assert_eq!(sys::recv(&client, 1, 0).unwrap(), b"");
    drop((client, server));
    rebuild_network(provider());
}

/// The same, but the disconnect is lost. The server's end of file goes to a link that then fails.
fn peer_goes_back_unheard_after_its_end() {
    let _quick = few_retries();
    let (client, server) = half_closed();
    let loss = drop_roce(Side::B, 0);
    run(Side::A, &format!("rdma link delete {}", Side::A.device()));
    eventually("the way back", || !Status::of(&client).is_upgraded());
    assert!(Status::of(&server).is_upgraded());
    server.shutdown(Shutdown::Write).unwrap();
    assert_reset(&client);
    drop((loss, client, server));
    rebuild_network(provider());
}

fn packets_lost() {
    let _quick = few_retries();
    let (used, unused) = (switched(), switched());
    assert_on_rdma(&used.0, &used.1);
    let _loss = drop_roce(Side::B, 0);
    for (client, _) in [&used, &unused] {
        client.send(b"lost").unwrap();
    }
    [&used.0, &used.1, &unused.0, &unused.1].into_iter().for_each(assert_reset);
    assert_eq!(errno(used.0.send_with_flags(b"x", libc::MSG_NOSIGNAL)), Some(libc::EPIPE));
}

/// The peer's disconnect is lost, so only its bytes on TCP tell a blocked reader that it has left.
fn peer_goes_back_unheard() {
    let _quick = few_retries();
    let (client, server) = switched();
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| sys::recv(&client, 10, 0).unwrap());
        let _loss = drop_roce(Side::A, 0);
        run(Side::B, &format!("rdma link delete {}", Side::B.device()));
        eventually("the way back", || !Status::of(&server).is_upgraded());
        server.send(b"by TCP").unwrap();
        assert_eq!(reader.join().unwrap(), b"by TCP");
    });
    exchange(&client, &server);
    drop((client, server));
    rebuild_network(provider());
}

/// TCP's FIN must not tell the reader that a stream without its last bytes is whole.
fn last_bytes_lost_after_close() {
    let _quick = few_retries();
    let ((client, reading_server), (reading_client, server)) = (switched(), switched());
    let _loss = Side::BOTH.map(|side| drop_roce(side, 0));
    for writer in [client, server] {
        writer.send(b"lost").unwrap();
    }
    assert_reset(&reading_server);
    assert_reset(&reading_client);
}
