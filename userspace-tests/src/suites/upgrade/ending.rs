//! Streams that are shut, closed or reset in the middle of a move.

use std::net::Shutdown;
use std::time::Duration;

use libc::{FIONREAD, MSG_DONTWAIT, MSG_NOSIGNAL, MSG_OOB, MSG_WAITALL, POLLPRI};
use socket2::{SockAddr, Socket};

use super::rejoining::{await_no_link, await_plain_tcp, await_tcps_end, queue};
use super::{add_tests, assert_on_rdma, errno, move_to_rdma, moved_pair};
use crate::abi::{SDP_MOVE, SDP_TRANSPORT_TCP, SDP_TRANSPORT_UPGRADED};
use crate::fixture::module::defaults;
use crate::fixture::network::{drop_roce, filter};
use crate::fixture::{eventually, local_address, set_int_option, Side, Transport};
use crate::suites::differential::sys::{self, State};
use crate::suites::differential::PATIENCE;
use crate::testbed::sys::{Region, PAGE};
use crate::Registry;

pub fn register(tests: &mut Registry) {
    add_tests!(tests, "ending"; shut_both_ways, shut_while_mapped, late_byte_resets,
        late_byte_with_fin, both_ends_shut, closed_stays_closed, ended_stays_ended,
        reset_halfway_back, unread_halfway_back, no_reset_after_the_end,
        no_reset_after_an_end_in_mid_return, urgent_byte_outlives_a_reset,
        send_after_end_and_reset, connect_after_end_and_reset);
    add_tests!(tests, "ending", rxe_only; late_byte_replayed, shut_before_the_prefix,
        close_at_the_mark);
}

/// TCP resets such a socket for any byte, and the peer's record must not count as one.
fn shut_both_ways() {
    let _defaults = defaults();
    let (client, server) = moved_pair();
    assert_on_rdma(&client, &server);
    queue(&client, b"last", &server, 4);
    client.shutdown(Shutdown::Both).unwrap();
    super::ask_to_move(&client, SDP_TRANSPORT_TCP);
    await_plain_tcp([&client, &client]);
    assert_eq!(sys::recv(&client, 9, 0).unwrap(), b"");
    assert_eq!(sys::recv(&server, 9, MSG_WAITALL).unwrap(), b"last");
    assert!([&client, &server].iter().all(|end| end.take_error().unwrap().is_none()));
}

/// The same if a mapping held the stream on RDMA at the time.
fn shut_while_mapped() {
    let ((client, server), region) = (moved_pair(), Region::new(PAGE));
    region.map(&client, region.whole(), libc::PROT_WRITE, 0).unwrap();
    assert_on_rdma(&client, &server);
    queue(&client, b"last", &server, 4);
    let back = set_int_option(&client, libc::SOL_TCP, SDP_MOVE, SDP_TRANSPORT_TCP);
    assert_eq!(errno(back), Some(libc::EBUSY));
    client.shutdown(Shutdown::Both).unwrap();
    region.unmap(&client, region.whole()).unwrap();
    super::ask_to_move(&client, SDP_TRANSPORT_TCP);
    await_plain_tcp([&client, &client]);
    assert_eq!(sys::recv(&server, 9, MSG_WAITALL).unwrap(), b"last");
    assert!([&client, &server].iter().all(|end| end.take_error().unwrap().is_none()));
}

/// TCP has not been told of the shutdown, and no read may show that, not even one of no bytes.
fn shut_before_the_prefix() {
    let _never = crate::fixture::switch_after_bytes(u32::MAX as usize);
    let (client, server) = Transport::Auto.pair();
    let port = local_address(&server).port();
    let rule = format!("tcp dport {port} meta length > 200 drop");
    let _delay = filter(Side::B, "input", &rule);
    client.send(&[0; 200]).unwrap();
    move_to_rdma(&client, &server);
    assert_eq!(errno(sys::recv(&server, 0, MSG_DONTWAIT)), Some(libc::EAGAIN));
    server.shutdown(Shutdown::Read).unwrap();
    for length in [0, 1] {
        assert_eq!(sys::recv(&server, length, MSG_DONTWAIT).unwrap(), b"");
    }
}

/// The server's direction stays on TCP, since its Switch is lost. `FIONREAD` stops at the mark, but
/// the byte there is unread all the same.
fn close_at_the_mark() {
    let _never = crate::fixture::switch_after_bytes(u32::MAX as usize);
    let (client, server) = Transport::Auto.pair();
    server.send_with_flags(b"u", MSG_OOB).unwrap();
    assert_eq!(sys::poll(&client, POLLPRI, PATIENCE), POLLPRI);
    // Opcode 4 is a send, and 0x40 behind its transport header is the MID of a Switch.
    let rule = "udp dport 4791 @th,64,8 4 @th,160,8 0x40 drop";
    let _lost = filter(Side::A, "input", rule);
    super::ask_to_move(&client, SDP_TRANSPORT_UPGRADED);
    super::await_upgrade([&client, &server]);
    drop(client);
    eventually("the reset", || sys::tcp_info(&server).unwrap().state() == State::Close);
    assert_eq!(errno(sys::recv(&server, 9, 0)), Some(libc::ECONNRESET));
}

/// On TCP a FIN has come before that reset, and the byte can then still be read.
fn urgent_byte_outlives_a_reset() {
    let _never = crate::fixture::switch_after_bytes(u32::MAX as usize);
    let (client, server) = Transport::Auto.pair();
    client.send_with_flags(b"u", MSG_OOB).unwrap();
    move_to_rdma(&client, &server);
    client.shutdown(Shutdown::Write).unwrap();
    eventually("the end", || sys::tcp_info(&server).unwrap().state() == State::CloseWait);
    client.set_linger(Some(Duration::ZERO)).unwrap();
    drop(client);
    eventually("the reset", || sys::poll(&server, 0, Duration::ZERO) & libc::POLLERR != 0);
    assert_eq!(sys::recv(&server, 1, MSG_OOB).unwrap(), b"u");
    assert_eq!(errno(sys::recv(&server, 1, MSG_OOB)), Some(libc::EINVAL));
}

/// A byte that follows the record does count, even if it comes before TCP has the stream again.
fn late_byte_resets() {
    for flags in [0, MSG_OOB] {
        let (client, server) = arrive_late(|client| {
            client.send_with_flags(b"late", flags).unwrap();
        });
        assert_reset(&server, libc::ECONNRESET);
        assert_reset(&client, libc::EPIPE);
        assert_eq!(sys::ioctl(&server, FIONREAD).unwrap(), 0, "TCP keeps no such byte");
        let has_mark = sys::poll(&server, POLLPRI, Duration::ZERO) & POLLPRI != 0;
        assert_eq!(has_mark, flags == MSG_OOB, "but it keeps their mark");
    }
}

/// A FIN behind it makes no orderly end, and lets nothing of it be read.
fn late_byte_with_fin() {
    let (_client, server) = arrive_late(|client| {
        client.send_with_flags(b"late", MSG_OOB).unwrap();
        client.shutdown(Shutdown::Write).unwrap();
    });
    assert_reset(&server, libc::ECONNRESET);
    assert_eq!(sys::ioctl(&server, FIONREAD).unwrap(), 0);
    assert!(sys::recv(&server, 1, MSG_OOB).is_err());
}

/// A replay keeps an urgent byte in one segment with those before it, as `send` does.
fn late_byte_replayed() {
    let (client, server) = moved_pair();
    server.shutdown(Shutdown::Both).unwrap();
    assert_eq!(sys::recv(&client, 9, 0).unwrap(), b"");
    let (before, _loss) = (Side::A.stats(), drop_roce(Side::B, 0));
    client.send_with_flags(b"late", MSG_OOB).unwrap();
    super::ask_to_move(&server, SDP_TRANSPORT_TCP);
    assert_reset(&server, libc::ECONNRESET);
    eventually("the replay", || Side::A.stats().since(&before)["tx_replayed_bytes"] == 4);
    assert_ne!(sys::poll(&server, POLLPRI, Duration::ZERO) & POLLPRI, 0);
}

#[track_caller]
fn assert_reset(end: &Socket, error: i32) {
    eventually("the reset", || sys::poll(end, 0, Duration::ZERO) & libc::POLLERR != 0);
    eventually("the end", || sys::tcp_info(end).unwrap().state() == State::Close);
    assert_eq!(end.take_error().unwrap().and_then(|it| it.raw_os_error()), Some(error));
}

/// What the client sends reaches a server that is shut both ways, together with the record.
fn arrive_late(send: impl FnOnce(&Socket)) -> (Socket, Socket) {
    let (client, server) = moved_pair();
    assert_on_rdma(&client, &server);
    server.shutdown(Shutdown::Both).unwrap();
    assert_eq!(sys::recv(&client, 9, 0).unwrap(), b"");
    let port = local_address(&server).port();
    let delay = filter(Side::B, "input", &format!("tcp dport {port} drop"));
    super::ask_to_move(&client, SDP_TRANSPORT_TCP);
    await_no_link();
    send(&client);
    drop(delay);
    (client, server)
}

/// TCP's own connection ends too, although both descriptors stay open.
fn both_ends_shut() {
    let (client, server) = moved_pair();
    assert_on_rdma(&client, &server);
    [&client, &server].iter().for_each(|end| end.shutdown(Shutdown::Write).unwrap());
    await_tcps_end(&server);
    assert_eq!(sys::tcp_info(&client).unwrap().state(), State::Close);
}

/// The peer's FIN is lost, so that TCP alone would call the stream established again.
fn ended_stays_ended() {
    let (client, server) = moved_pair();
    assert_on_rdma(&client, &server);
    server.shutdown(Shutdown::Write).unwrap();
    assert_eq!(sys::recv(&client, 9, 0).unwrap(), b"");
    let port = local_address(&server).port();
    let _lost = filter(Side::A, "input", &format!("tcp sport {port} drop"));
    super::ask_to_move(&client, SDP_TRANSPORT_TCP);
    await_no_link();
    super::pass(&client, &server);
    assert_eq!(sys::tcp_info(&client).unwrap().state(), State::CloseWait);
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(sys::tcp_info(&client).unwrap().state(), State::LastAck);
}

fn send_after_end_and_reset() {
    for _ in 0..4 {
        reset_after_the_end(|client, _| client.send_with_flags(b"late", MSG_NOSIGNAL).map(drop));
    }
}

/// A `connect` that did not block reports the socket's error when it is first repeated.
fn connect_after_end_and_reset() {
    for _ in 0..4 {
        reset_after_the_end(|client, address| client.connect(address));
    }
}

/// That is `EPIPE`, although TCP has seen no FIN. The call races the module's worker to the reset.
fn reset_after_the_end(call: fn(&Socket, &SockAddr) -> std::io::Result<()>) {
    let listener = Transport::Auto.listener(Side::B);
    let (client, address) = (Transport::Auto.socket(Side::A, false), local_address(&listener));
    client.set_nonblocking(true).unwrap();
    assert_eq!(errno(Side::A.run(|| client.connect(&address.into()))), Some(libc::EINPROGRESS));
    let (server, _) = listener.accept().unwrap();
    client.set_nonblocking(false).unwrap();
    move_to_rdma(&client, &server);
    assert_on_rdma(&client, &server);
    server.shutdown(Shutdown::Write).unwrap();
    assert_eq!(sys::recv(&client, 9, 0).unwrap(), b"");
    let rule = format!("tcp sport {} tcp flags & rst == 0 drop", address.port());
    let _lost = filter(Side::A, "input", &rule);
    super::ask_to_move(&client, SDP_TRANSPORT_TCP);
    await_no_link();
    super::pass(&client, &server);
    server.set_linger(Some(Duration::ZERO)).unwrap();
    let race = || {
        sys::run_when_woken();
        drop(server);
        errno(call(&client, &address.into()))
    };
    assert_eq!(std::thread::scope(|scope| scope.spawn(race).join().unwrap()), Some(libc::EPIPE));
}

/// TCP's FINs follow the end of a stream on RDMA. Here they are lost, so that it would show if they counted.
fn closed_stays_closed() {
    let (client, server) = moved_pair();
    assert_on_rdma(&client, &server);
    let port = local_address(&server).port();
    let lost = filter(Side::B, "input", &format!("tcp dport {port} drop"));
    [&client, &server].iter().for_each(|end| end.shutdown(Shutdown::Write).unwrap());
    let states = || [&client, &server].map(|end| sys::tcp_info(end).unwrap().state());
    await_no_link();
    eventually("an end to close", || states().contains(&State::Close));
    std::thread::sleep(Duration::from_millis(300));
    assert!(states().contains(&State::Close), "{:?}", states());
    drop(lost);
    await_tcps_end(&server);
}

/// TCP resets no stream that has ended both ways. Here its FINs are held up, one or both.
fn no_reset_after_the_end() {
    for (holds_both, has_unread) in [(true, false), (false, false), (true, true), (false, true)] {
        let (client, server) = moved_pair();
        assert_on_rdma(&client, &server);
        queue(&client, b"data", &server, 4);
        if has_unread {
            queue(&server, b"unread", &client, 6);
        } else {
            client.set_linger(Some(Duration::ZERO)).unwrap();
        }
        let port = local_address(&server).port();
        let hold = |side, way| {
            let rule = format!("tcp {way} {port} tcp flags & rst == 0 drop");
            filter(side, "input", &rule)
        };
        let held = (hold(Side::B, "dport"), holds_both.then(|| hold(Side::A, "sport")));
        client.shutdown(Shutdown::Write).unwrap();
        eventually("the end of file", || {
            sys::tcp_info(&server).unwrap().state() == State::CloseWait
        });
        server.shutdown(Shutdown::Write).unwrap();
        await_no_link();
        eventually("the end", || sys::tcp_info(&client).unwrap().state() == State::Close);
        drop(client);
        drop(held);
        await_tcps_end(&server);
        let error = server.take_error().unwrap();
        assert!(error.is_none(), "{error:?}, holds both: {holds_both}, has unread: {has_unread}");
        assert_eq!(sys::recv(&server, 9, MSG_WAITALL).unwrap(), b"data");
    }
}

/// The second end shuts as the stream returns, so a program can see the end before TCP has either FIN.
fn no_reset_after_an_end_in_mid_return() {
    let state = |end: &Socket| sys::tcp_info(end).unwrap().state();
    for round in 0..40 {
        let (client, server) = moved_pair();
        queue(&client, b"data", &server, 4);
        client.shutdown(Shutdown::Write).unwrap();
        eventually("the end of file", || state(&client) == State::FinWait2);
        [&client, &server].iter().for_each(|end| super::ask_to_move(end, SDP_TRANSPORT_TCP));
        server.shutdown(Shutdown::Write).unwrap();
        client.set_linger(Some(Duration::ZERO)).unwrap();
        let (closer, peer) = if round % 2 == 0 { (client, server) } else { (server, client) };
        // The moment is too short for a wait that sleeps.
        eventually("the end", || (0..1000).any(|_| state(&closer) == State::Close));
        drop(closer);
        await_no_link();
        eventually("the peer's end", || state(&peer) == State::Close);
        let error = peer.take_error().unwrap();
        assert!(error.is_none(), "{error:?} in round {round}");
    }
}

/// The closer's own direction is back on TCP, and its unread bytes are still the link's.
fn unread_halfway_back() {
    let (client, server) = moved_pair();
    assert_on_rdma(&client, &server);
    queue(&client, b"unread", &server, 6);
    let rule = format!("tcp dport {} drop", local_address(&server).port());
    let _lost = filter(Side::B, "input", &rule);
    super::ask_to_move(&server, SDP_TRANSPORT_TCP);
    await_no_link();
    super::pass(&server, &client);
    drop(server);
    assert_eq!(errno(sys::recv(&client, 9, 0)), Some(libc::ECONNRESET));
}

/// The server's direction is back on TCP, and the client's record is lost, when the client resets.
fn reset_halfway_back() {
    let (client, server) = moved_pair();
    assert_on_rdma(&client, &server);
    let port = local_address(&server).port();
    let rule = format!("tcp dport {port} tcp flags & rst == 0 drop");
    let _lost = filter(Side::B, "input", &rule);
    super::ask_to_move(&server, SDP_TRANSPORT_TCP);
    await_no_link();
    super::pass(&server, &client);
    client.set_linger(Some(Duration::ZERO)).unwrap();
    drop(client);
    eventually("the reset", || sys::tcp_info(&server).unwrap().state() == State::Close);
    super::assert_stays(&server, crate::abi::SDP_REASON_CLOSING);
}
