//! The limits on pending handshakes, connections, orphans and pinned pages.

use crate::fixture::{eventually, parameter};
use crate::suites::peer::link::Event;
use crate::suites::peer::message::{Advert, SRC_AVAIL};
use crate::suites::peer::rig::{ping, Rig};
use crate::testbed::fabric::Fabric;
use crate::testbed::flow::{self, End, Shape};
use crate::testbed::ledger::Ledger;
use crate::testbed::sys::{self, PAGE};
use crate::testbed::{add, errno};
use crate::Registry;
use nix::sys::resource::{setrlimit, Resource};
use std::thread;
use std::time::Duration;

/// The most that one send pins, however large it is.
const PINNED_PAGES: i64 = 513;

pub fn register(tests: &mut Registry) {
    add(tests, "limits::handshakes", || Rig::test(handshakes));
    add(tests, "limits::requests", || Rig::test(requests));
    add(tests, "limits::connections", connections);
    add(tests, "limits::orphans", orphans);
    add(tests, "limits::pinned_pages", || Rig::test(pinned_pages));
    add(tests, "limits::locked_memory", locked_memory);
}

/// Peers that stall hold only so many queue pairs, and make way for a peer that does not.
fn handshakes(rig: &Rig, ledger: &Ledger) {
    const LIMIT: u64 = 4;
    let _limit = parameter("max_handshakes", LIMIT);
    let listener = rig.host().listener();
    let mut waiting: Vec<_> =
        (0..2 * LIMIT).map(|_| rig.request(&listener, &rig.hello())).collect();
    // The connection manager does not keep the order of requests, and the next has to come last.
    eventually("the first half to make way", || rig.host().count("evicted_handshakes") == LIMIT);
    let (mut session, socket) = rig.inbound(&listener);
    ping(&mut session, &socket);
    eventually("the oldest to be let go", || {
        waiting.retain_mut(|link| !link.ends_within(Duration::ZERO));
        waiting.len() < LIMIT as usize && ledger.queue_pairs() <= LIMIT
    });
    // The others go too once they have waited ten seconds, so only the counter tells why one went.
    assert_eq!(rig.host().count("evicted_handshakes"), LIMIT + 1);
}

/// Requests that find the backlog full wait without a queue pair, and only so many of them.
fn requests(rig: &Rig, ledger: &Ledger) {
    const LIMIT: u64 = 8;
    const FLOOD: u64 = 40;
    let _limit = parameter("max_requests", LIMIT);
    let (listener, other) = (rig.host().listener(), rig.host().listener());
    listener.listen(0).unwrap();
    let _queued = rig.establish(&listener, &rig.hello());
    eventually("the backlog to fill", || rig.host().count("accepts") == 1);
    let mut links: Vec<_> = (0..FLOOD).map(|_| rig.request(&listener, &rig.hello())).collect();
    eventually("the excess to be dropped", || {
        rig.host().count("dropped_requests") >= FLOOD - LIMIT
    });
    assert_eq!((rig.host().count("dropped_requests"), ledger.queue_pairs()), (FLOOD - LIMIT, 1));

    // The limit is each listener's own, and a request goes ahead when there is room.
    let (mut session, socket) = rig.inbound(&other);
    ping(&mut session, &socket);
    listener.accept().unwrap();
    eventually("a waiting request to be answered", || {
        links.iter_mut().any(|link| matches!(link.poll(Duration::ZERO), Some(Event::Greeting(_))))
    });
}

/// Each end counts against the limit on connections, and gives its place back.
fn connections() {
    let fabric = Fabric::standing();
    let ledger = Ledger::open(fabric.hosts());
    let listener = fabric.far.listener();
    let connect = || fabric.near.connect(&listener.local_addr().unwrap());
    let limit = parameter("max_connections", 4);
    let pairs = [(); 2].map(|()| fabric.join(&listener));
    assert_eq!(errno(connect()), libc::ENOBUFS);
    let odd = parameter("max_connections", 5);
    assert_eq!(errno(connect()), libc::ECONNREFUSED);
    pairs.iter().for_each(flow::ping);
    drop(pairs);
    eventually("the connections to go", || fabric.count("connections") == 0);
    flow::ping(&fabric.join(&listener));
    drop((odd, limit, listener));
    ledger.settle();
}

/// Closed sockets with bytes still to send: those within the limit deliver, and the rest are reset.
fn orphans() {
    const LIMIT: u64 = 3;
    const CLOSED: u64 = 8;
    let fabric = Fabric::standing();
    let ledger = Ledger::open(fabric.hosts());
    let _limit = parameter("max_orphans", LIMIT);
    let listener = fabric.far.listener();
    listener.set_recv_buffer_size(16 << 10).unwrap();
    let orphan = |_| {
        let (client, server) = fabric.join(&listener);
        client.set_send_buffer_size(128 << 10).unwrap();
        (flow::fill(&client, 50_000), server)
    };
    let servers: Vec<_> = (0..CLOSED).map(orphan).collect();
    eventually("the excess to go", || fabric.near.count("orphans") == LIMIT);
    assert_eq!(fabric.near.count("orphans_reset"), CLOSED - LIMIT);

    let mut delivered = 0;
    for (sent, server) in &servers {
        let end = flow::read(server, |_| 50_000);
        delivered += u64::from(end == End { bytes: *sent, error: None });
        assert!(end.bytes == *sent || end.error == Some(libc::ECONNRESET), "{end:?} of {sent}");
    }
    assert_eq!(delivered, LIMIT);
    drop((servers, listener));
    ledger.settle();
    assert_eq!(fabric.near.count("orphans"), 0);
}

fn pinned_pages(rig: &Rig, ledger: &Ledger) {
    let (mut session, socket) = rig.marked(&rig.host().listener());
    let sender =
        thread::spawn(move || socket.send_with_flags(&vec![1; 16 << 20], libc::MSG_NOSIGNAL));
    let advert = Advert::parse(&session.expect(SRC_AVAIL));
    let pins = ledger.pins();
    assert!((1..=PINNED_PAGES).contains(&pins), "{pins} pages are pinned");
    assert!(advert.length as usize <= (pins as usize + 1) * PAGE);
    drop(session);
    assert!(!sender.join().unwrap().is_ok_and(|sent| sent > advert.length as usize));
}

/// An ordinary user pins no more than RLIMIT_MEMLOCK, gets it back each time, and copies when short.
fn locked_memory() {
    const TOTAL: usize = 2 << 20;
    let fabric = Fabric::standing();
    let ledger = Ledger::open(fabric.hosts());
    let transfer = |limit| {
        let (client, server) = fabric.pair();
        let before = fabric.hosts().map(|host| host.stats());
        setrlimit(Resource::RLIMIT_MEMLOCK, limit as u64, limit as u64).unwrap();
        let user = move || {
            sys::become_user(4242);
            flow::transfer(&client, &server, Shape::ZERO_COPY, TOTAL).assert_intact();
        };
        thread::spawn(user).join().unwrap();
        (fabric.near.stats().since(&before[0]), fabric.far.stats().since(&before[1]))
    };
    // Room for one buffer at each end, which is less than the total.
    let (near, far) = transfer(2 * (Shape::ZERO_COPY.write + 2 * PAGE));
    assert!(near["tx_zcopy_bytes"] > 0);
    assert_eq!(near["zcopy_pin_failures"] + far["zcopy_pin_failures"], 0);

    let (near, far) = transfer(0);
    assert!(near["zcopy_pin_failures"] > 0);
    assert_eq!((near["tx_zcopy_bytes"], far["rx_zcopy_bytes"]), (0, 0));
    ledger.settle();
}
