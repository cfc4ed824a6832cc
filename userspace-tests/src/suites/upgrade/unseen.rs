//! Neither a plain peer nor the program's own events and threads can tell that there is an upgrade.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use libc::{MSG_DONTWAIT, POLLIN, POLLOUT, POLLRDHUP};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::signal::{SaFlags, Signal};
use nix::sys::stat::fstat;
use socket2::Socket;

use super::{add_tests, assert_on_rdma, assert_stays, await_upgrade, exchange, mixed_pair, pass};
use crate::abi::{SDP_REASON_PEER_WITHOUT_SDP, SDP_REASON_PENDING, SDP_REASON_UNASKED};
use crate::fixture::network::{drop_roce, spare_address};
use crate::fixture::{eventually, local_address, parameter, switch_after_bytes};
use crate::fixture::{Side, Status, Transport};
use crate::suites::differential::{sys, PATIENCE};
use crate::Registry;

pub fn register(tests: &mut Registry) {
    add_tests!(tests, "unseen"; plain_server, plain_client, edges_with_an_upgrade, edges_without_one,
        edges_in_strict_mode, signals, first_signal_in_strict_mode, other_threads);
    add_tests!(tests, "unseen", rxe_only; no_call_waits_for_the_upgrade);
}

/// An edge-triggered epoll for one socket.
pub struct Edges(Epoll);

impl Edges {
    pub fn of(socket: &Socket) -> Self {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).unwrap();
        let events = EpollFlags::from_bits_retain((POLLIN | POLLOUT | POLLRDHUP).into());
        epoll.add(socket, EpollEvent::new(events | EpollFlags::EPOLLET, 0)).unwrap();
        Self(epoll)
    }

    /// The events of the next edge, or none.
    pub fn take(&self, limit: Duration) -> i16 {
        let mut events = [EpollEvent::empty()];
        self.0.wait(&mut events, EpollTimeout::try_from(limit).unwrap()).unwrap();
        events[0].events().bits() as i16
    }

    #[track_caller]
    pub fn expect(&self, wanted: i16) {
        loop {
            match self.take(PATIENCE) {
                0 => panic!("no edge with {wanted:#x}"),
                events if events & wanted != 0 => return,
                _ => {}
            }
        }
    }
}

/// Both ends shut down, and neither may find a byte before the end of file.
fn assert_nothing_more(sockets: [&Socket; 2]) {
    sockets.iter().for_each(|socket| socket.shutdown(Shutdown::Write).unwrap());
    sockets.into_iter().for_each(|mut socket| assert_eq!(socket.read(&mut [0]).unwrap(), 0));
}

fn plain_server() {
    let (_trigger, (address, _undo)) = (switch_after_bytes(1), spare_address(10));
    for speaks_first in [false, true] {
        let (client, server) = mixed_pair(Transport::Auto, Transport::Tcp, address);
        if speaks_first {
            pass(&server, &client);
        }
        exchange(&client, &server);
        assert_stays(&client, SDP_REASON_PEER_WITHOUT_SDP);
        exchange(&client, &server);
        assert_nothing_more([&client, &server]);
    }
}

fn plain_client() {
    let _trigger = switch_after_bytes(1);
    let (client, server) = mixed_pair(Transport::Tcp, Transport::Auto, Side::B.address(false, 0));
    exchange(&server, &client);
    assert_stays(&server, SDP_REASON_UNASKED);
    assert_nothing_more([&client, &server]);
}

/// The request is never answered, and traffic goes on while it is under way.
fn no_call_waits_for_the_upgrade() {
    let (_trigger, (address, _undo)) = (switch_after_bytes(1), spare_address(11));
    let _silence = drop_roce(Side::B, 0);
    let (client, server) = mixed_pair(Transport::Auto, Transport::Tcp, address);
    exchange(&client, &server);
    eventually("the request", || Status::of(&client).reason == SDP_REASON_PENDING);
    (0..10).for_each(|_| exchange(&client, &server));
    assert_eq!(Status::of(&client).reason, SDP_REASON_PENDING);
    assert_nothing_more([&client, &server]);
}

/// Takes a client through its life. `arm` forgets past events, and `expect` waits for a new one.
fn live(client: &Socket, kind: Transport, upgrades: bool, arm: impl Fn(), expect: impl Fn(i16)) {
    let listener = kind.listener(Side::B);
    client.set_nonblocking(true).unwrap();
    arm();
    let connecting = Side::A.run(|| client.connect(&local_address(&listener).into()));
    assert_eq!(super::errno(connecting), Some(libc::EINPROGRESS));
    expect(POLLOUT);
    let mut server = listener.accept().unwrap().0;
    let echo = |mut server: &Socket| {
        arm();
        server.write_all(b"x").unwrap();
        expect(POLLIN);
        assert_eq!(sys::recv(client, 2, 0).unwrap(), b"x");
    };
    // The first of these sets the switch off, and the others race it.
    (0..20).for_each(|_| echo(&server));
    if upgrades {
        await_upgrade([client, &server]);
    }
    echo(&server);
    assert_eq!(Status::of(client).rdma_received > 0, upgrades);

    client.set_send_buffer_size(32 << 10).unwrap();
    arm();
    let fill = std::iter::from_fn(|| client.send_with_flags(&[0; 16384], MSG_DONTWAIT).ok());
    server.read_exact(&mut vec![0; fill.sum()]).unwrap();
    expect(POLLOUT);
    arm();
    drop(server);
    expect(POLLIN);
    assert_eq!(sys::recv(client, 1, 0).unwrap(), b"");
}

fn edges(kind: Transport, upgrades: bool) {
    let _settings = (switch_after_bytes(1), parameter("upgrade", u8::from(upgrades)));
    let client = kind.socket(Side::A, false);
    let edges = Edges::of(&client);
    live(&client, kind, upgrades, || _ = edges.take(Duration::ZERO), |event| edges.expect(event));
}

fn edges_with_an_upgrade() {
    edges(Transport::Auto, true);
}

fn edges_without_one() {
    edges(Transport::Auto, false);
}

fn edges_in_strict_mode() {
    edges(Transport::Strict, true);
}

/// The values of `si_code` for input and for output.
const CODES: [u32; 2] = [1, 2];

fn signals() {
    let _trigger = switch_after_bytes(1);
    for kind in [Transport::Auto, Transport::Strict] {
        let arm = || sys::catch(Signal::SIGIO, SaFlags::SA_RESTART);
        let client = kind.socket(Side::A, false);
        arm();
        sys::own(&client, true);
        sys::queue_io_signals(&client);
        live(&client, kind, true, arm, |event| {
            let code = CODES[usize::from(event == POLLOUT)];
            eventually(&format!("SIGIO {code}"), || sys::caught_with(Signal::SIGIO, code));
        });
    }
}

/// The server's first byte comes right behind its Switch, which the client's work item may not have seen.
fn first_signal_in_strict_mode() {
    const ROUNDS: usize = 80;
    let listener = Transport::Strict.listener(Side::B);
    for round in 0..ROUNDS {
        let client = Transport::Strict.socket(Side::A, false);
        sys::catch(Signal::SIGIO, SaFlags::SA_RESTART);
        sys::own(&client, true);
        sys::queue_io_signals(&client);
        client.set_nonblocking(true).unwrap();
        let connecting = Side::A.run(|| client.connect(&local_address(&listener).into()));
        assert_eq!(super::errno(connecting), Some(libc::EINPROGRESS));
        let mut server = listener.accept().unwrap().0;
        server.write_all(b"x").unwrap();
        // A sleep would give the work item time.
        let start = Instant::now();
        while !sys::caught_with(Signal::SIGIO, CODES[0]) {
            assert!(start.elapsed() < PATIENCE, "no SIGIO");
        }
        // Either call may be the first to look.
        if round % 2 == 1 {
            assert_eq!(sys::poll(&client, POLLIN, Duration::ZERO), POLLIN);
        }
        assert_eq!(sys::recv(&client, 2, 0).unwrap(), b"x");
        assert_eq!(Status::of(&client).rdma_received, 1);
    }
}

fn other_threads() {
    let _trigger = switch_after_bytes(1);
    let (client, server) = Transport::Auto.pair();
    let look = |socket: &Socket| {
        let copy = socket.try_clone().unwrap();
        let (file, events) = (
            fstat(&copy).unwrap(),
            sys::poll(&copy, !POLLIN & sys::ALL_EVENTS & !libc::POLLRDNORM, Duration::ZERO),
        );
        let names = (local_address(&copy), copy.peer_addr().unwrap().as_socket());
        let state = sys::tcp_info(&copy).unwrap().state();
        (file.st_ino, file.st_mode, events, names, state, copy.take_error().unwrap().is_some())
    };
    let done = &AtomicBool::new(false);
    thread::scope(|scope| {
        for socket in [&client, &server] {
            let first = look(socket);
            scope.spawn(move || {
                while !done.load(Ordering::SeqCst) {
                    assert_eq!(look(socket), first);
                }
            });
        }
        // This read begins on TCP and ends on RDMA.
        let blocked = scope.spawn(|| sys::recv(&client, 10, 0).unwrap());
        pass(&client, &server);
        await_upgrade([&client, &server]);
        assert!(!blocked.is_finished());
        (&server).write_all(b"late").unwrap();
        assert_eq!(blocked.join().unwrap(), b"late");
        assert_on_rdma(&client, &server);
        done.store(true, Ordering::SeqCst);
    });
}
