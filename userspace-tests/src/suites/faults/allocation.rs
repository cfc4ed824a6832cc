//! Every allocation and user copy failing in turn, through connect, transfer and close.
//!
//! A call may fail, and a connection may end unless it is in auto mode. No byte may be wrong, lost
//! in silence or doubled, and nothing may hang or be left behind.

use super::Suite;
use crate::abi::{SDP_REASON_PENDING, SDP_REASON_YOUNG, SDP_TRANSPORT_TCP};
use crate::fixture::module::kernel_setting;
use crate::fixture::{eventually, parameter, provider, Provider, Status, Transport};
use crate::suites::upgrade::ask_to_move;
use crate::testbed::fabric::{self, Fabric};
use crate::testbed::flow::{self, bytes, End, Outcome, Shape};
use crate::testbed::inject::{self, Allocator, Workers};
use crate::testbed::ledger::Ledger;
use crate::testbed::BROKEN;
use libc::{ECONNABORTED, ECONNREFUSED, EFAULT, EHOSTUNREACH, ENETUNREACH, ENOBUFS, ENOMEM};
use socket2::Socket;
use std::io::{self, Read};
use std::net::Shutdown;
use std::thread;
use std::time::Duration;

/// The most allocations that one step may make.
const MOST: usize = 2000;
/// Just enough for zero copy.
const BULK: usize = 72 << 10;

/// What a call may say when the fault strikes inside it.
/// Without a new socket, Linux says that the system has too many.
const STRUCK: [i32; 4] = [ENOMEM, ENOBUFS, EFAULT, libc::ENFILE];
/// What a connect may say when it strikes on the way.
const UNCONNECTED: [i32; 4] = [ECONNREFUSED, ECONNABORTED, EHOSTUNREACH, ENETUNREACH];

/// Runs a connection's life with the `nth` fault in one step. Says whether the step had that many.
type Step = fn(&Fabric, &Socket, usize) -> bool;

pub fn register(suite: &mut Suite) {
    let groups: [(_, &[(_, Step)]); 4] = [
        ("connect", &[("listen", listen), ("connect", connect), ("accept", accept)]),
        (
            "send",
            &[
                ("small", |fabric, listener, nth| send(fabric, listener, nth, 100)),
                ("buffered", |fabric, listener, nth| send(fabric, listener, nth, 20_000)),
                ("zero copy", |fabric, listener, nth| send(fabric, listener, nth, BULK)),
            ],
        ),
        (
            "receive",
            &[
                ("buffered", |fabric, listener, nth| {
                    receive(fabric, listener, nth, 10_000, 10_000)
                }),
                ("staged", |fabric, listener, nth| receive(fabric, listener, nth, BULK, 20_000)),
                ("zero copy", |fabric, listener, nth| receive(fabric, listener, nth, BULK, BULK)),
            ],
        ),
        ("close", &[("close", close), ("abort", abort)]),
    ];
    for (name, steps) in groups {
        let steps = steps.to_vec();
        suite.add(format!("allocation::{name}"), move || in_the_caller(name, &steps)).debug_only();
    }
    for (name, allocator) in [("slab", Allocator::Slab), ("pages", Allocator::Pages)] {
        let name = format!("allocation::workers_{name}");
        if suite.transport == Transport::Auto {
            let body = move || in_the_workers(life_with_a_move, allocator, None);
            suite.add(name, body).debug_only().timeout(900);
            continue;
        }
        suite.add(&name, move || in_the_workers(life, allocator, Some(12))).debug_only();
        suite
            .add_long(name + "_all", move || in_the_workers(life, allocator, None))
            .map(|test| test.debug_only().rxe_only());
    }
}

#[track_caller]
fn tolerate<T>(result: io::Result<T>, also: &[i32]) -> Option<T> {
    let check = |error: &io::Error| {
        let errno = error.raw_os_error().unwrap();
        assert!(STRUCK.contains(&errno) || also.contains(&errno), "{error}");
    };
    result.inspect_err(check).ok()
}

/// How a fault may end a stream.
fn endings() -> &'static [i32] {
    if fabric::transport() == Transport::Auto {
        &[]
    } else {
        &BROKEN
    }
}

fn with_ledger(body: impl FnOnce(&Fabric)) {
    let _timeout = parameter("sdp_ack_timeout", 15);
    let fabric = Fabric::standing();
    let ledger = Ledger::open(fabric.hosts());
    // Resolves the neighbours, and makes the test stream.
    flow::ping(&fabric.pair());
    body(&fabric);
    flow::ping(&fabric.pair());
    assert_eq!(fabric.count("protocol_errors"), 0);
    println!("the module saw {} failures", fabric.count("allocation_failures"));
    ledger.settle();
}

fn in_the_caller(group: &str, steps: &[(&str, Step)]) {
    inject::prepare();
    inject::assert_fail_nth_works();
    // Over iWARP, listen repeats one allocation for each place in this backlog, eight times over.
    let _backlog = kernel_setting("/proc/sys/net/iw_cm/default_backlog", 4);
    with_ledger(|fabric| {
        let listener = fabric.far.listener();
        for (name, step) in steps {
            let before = fabric.count("allocation_failures");
            let faults = (1..=MOST).take_while(|&nth| {
                print!("\r{name}: fault {nth}");
                step(fabric, &listener, nth)
            });
            let faults = faults.count();
            let seen = fabric.count("allocation_failures") - before;
            println!("\r{name}: {faults} faults, of which the module counted {seen}");
            assert!(faults > 0, "no fault struck {name}");
            assert!(faults < MOST);
        }
        let has_buffers = ["send", "receive"].contains(&group);
        assert!(!has_buffers || fabric.count("allocation_failures") > 0, "none struck the module");
    });
}

fn listen(fabric: &Fabric, _: &Socket, nth: usize) -> bool {
    let (listener, struck) = fabric.far.run(|| {
        inject::fail_nth(nth, || {
            let listener = fabric::socket()?;
            listener.bind(&fabric.far.port(0))?;
            listener.listen(1).map(|()| listener)
        })
    });
    // This is what TCP's own bind says when it has no memory for a port. Soft-iWARP binds one too.
    let binds_tcp = fabric::transport() != Transport::Sdp || provider() == Provider::Siw;
    let of_tcp = binds_tcp.then_some(libc::EADDRINUSE);
    // A listener that is said to listen does.
    if let Some(listener) = tolerate(listener, of_tcp.as_slice()) {
        flow::ping(&fabric.join(&listener));
    }
    struck
}

fn connect(fabric: &Fabric, _: &Socket, nth: usize) -> bool {
    let listener = fabric.far.listener();
    let address = listener.local_addr().unwrap();
    let (client, struck) = fabric.near.run(|| {
        inject::fail_nth(nth, || {
            fabric::socket().and_then(|client| client.connect(&address).map(|()| client))
        })
    });
    if let Some(client) = tolerate(client, &[&UNCONNECTED[..], endings()].concat()) {
        flow::ping(&(client, listener.accept().unwrap().0));
    }
    struck
}

fn accept(fabric: &Fabric, _: &Socket, nth: usize) -> bool {
    let listener = fabric.far.listener();
    let client = fabric.near.connect(&listener.local_addr().unwrap()).unwrap();
    let (server, struck) = inject::fail_nth(nth, || listener.accept());
    match tolerate(server, &[]) {
        Some((server, _)) => flow::ping(&(client, server)),
        None => {
            drop(listener);
            assert_eq!(flow::read(&client, |_| 1).bytes, 0);
        }
    }
    struck
}

/// A connection whose next call is the module's. In auto mode a new one's would be TCP's.
fn join(fabric: &Fabric, listener: &Socket) -> (Socket, Socket) {
    flow::watchful(match fabric::transport() {
        Transport::Auto => fabric.join_on_rdma(listener),
        _ => fabric.join(listener),
    })
}

/// After the fault, the stream goes on from the count that send gave.
fn send(fabric: &Fabric, listener: &Socket, nth: usize, size: usize) -> bool {
    let (client, server) = join(fabric, listener);
    let reader = thread::spawn(move || flow::read(&server, |_| BULK));
    let (sent, struck) =
        inject::fail_nth(nth, || client.send_with_flags(bytes(0, size), libc::MSG_NOSIGNAL));
    let sent = tolerate(sent, endings()).unwrap_or(0);
    let writer = flow::write_from(&client, sent, |sent| size + 10 - sent);
    Outcome::new(writer, reader.join().unwrap())
        .assert_errors_among(&[&STRUCK[..], endings()].concat());
    struck
}

/// What a failed read did not return, the next one does.
fn receive(fabric: &Fabric, listener: &Socket, nth: usize, size: usize, piece: usize) -> bool {
    let (client, mut server) = join(fabric, listener);
    let writer = thread::spawn(move || flow::write(&client, |sent| size - sent));
    let (mut buffer, mut received) = (vec![1; size + piece], 0);
    let (error, struck) = inject::fail_nth(nth, || loop {
        match server.read(&mut buffer[received..][..piece]) {
            Ok(0) => break None,
            Ok(count) => received += count,
            Err(error) if STRUCK.contains(&error.raw_os_error().unwrap()) => {}
            Err(error) => break error.raw_os_error(),
        }
    });
    flow::verify(0, &buffer[..received]);
    Outcome::new(writer.join().unwrap(), End { bytes: received, error })
        .assert_errors_among(endings());
    struck
}

fn close(fabric: &Fabric, listener: &Socket, nth: usize) -> bool {
    let (client, server) = join(fabric, listener);
    let sent = client.send(bytes(0, 20_000)).unwrap();
    let (shut, struck) = inject::fail_nth(nth, move || client.shutdown(Shutdown::Write));
    tolerate(shut, &[]);
    Outcome::new(End { bytes: sent, error: None }, flow::read(&server, |_| BULK))
        .assert_errors_among(endings());
    struck
}

fn abort(fabric: &Fabric, listener: &Socket, nth: usize) -> bool {
    let (client, server) = join(fabric, listener);
    client.set_linger(Some(Duration::ZERO)).unwrap();
    let ((), struck) = inject::fail_nth(nth, move || drop(client));
    assert!(
        BROKEN.contains(&flow::read(&server, |_| 1).error.expect("an abort looked like a close"))
    );
    struck
}

/// A whole connection, of which the workers make the passive side, receive for, and tear down.
fn life(fabric: &Fabric) {
    let listener = fabric.far.listener();
    let errors = [&STRUCK[..], &UNCONNECTED, &BROKEN].concat();
    let Some(client) = tolerate(fabric.near.connect(&listener.local_addr().unwrap()), &errors)
    else {
        return;
    };
    // The passive side may have failed after the active one was done.
    listener.set_read_timeout(Some(Duration::from_secs(3))).unwrap();
    let Some((server, _)) = tolerate(listener.accept(), &[libc::EAGAIN]) else { return };
    server.set_read_timeout(None).unwrap();
    let (client, server) = flow::watchful((client, server));
    let mut shape = Shape::STAGED;
    shape.write = BULK;
    flow::transfer(&client, &server, shape, BULK + 5000).assert_errors_among(&errors);
}

/// In auto mode the workers also make the move. TCP needs none of them, so no call may fail.
fn life_with_a_move(fabric: &Fabric) {
    let pair = flow::watchful(fabric.pair());
    eventually("the move to be made or given up", || {
        flow::ping(&pair);
        ![SDP_REASON_YOUNG, SDP_REASON_PENDING].contains(&Status::of(&pair.0).reason)
    });
    let mut shape = Shape::STAGED;
    shape.write = BULK;
    flow::transfer(&pair.0, &pair.1, shape, BULK + 5000).assert_intact();
    // A stream that has moved has its way back.
    ask_to_move(&pair.0, SDP_TRANSPORT_TCP);
    flow::transfer(&pair.1, &pair.0, shape, 5000).assert_intact();
}

/// Fails the workers' allocations from the last to the first, or a sample spread over them.
fn in_the_workers(life: fn(&Fabric), allocator: Allocator, sample: Option<usize>) {
    with_ledger(|fabric| {
        let open = fabric.count("connections");
        let run = || {
            life(fabric);
            crate::fixture::eventually_within(
                Duration::from_secs(90),
                "the connection to go",
                || fabric.count("connections") <= open,
            );
        };
        let workers = Workers::mark(allocator);
        let received = fabric.count("rx_bcopy_bytes");
        let total = workers.measure(run);
        assert!(fabric.count("rx_bcopy_bytes") > received, "RDMA carried nothing");
        let (mut amount, mut faults) = (total, 0);
        while amount > 0 {
            print!("\rfault at {amount}");
            let (before, struck) = workers.fail_at(amount, run);
            faults += usize::from(struck);
            fabric.revive_devices();
            amount =
                before.min(amount.saturating_sub(sample.map_or(1, |count| total.div_ceil(count))));
        }
        println!("\r{faults} faults in {total} units of {allocator:?}");
        assert!(faults > 0);
    });
}
