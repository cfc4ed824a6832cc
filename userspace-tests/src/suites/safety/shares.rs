//! No user can take all of a limit, and what a closed socket has accepted is delivered.

use std::net::Ipv4Addr;
use std::thread;
use std::time::Duration;

use socket2::Socket;

use crate::fixture::datagram::{Port, Protocol};
use crate::fixture::{eventually, local_address, parameter, switch_after_bytes};
use crate::fixture::{Side, Transport};
use crate::suites::upgrade::assert_on_rdma;
use crate::testbed::add;
use crate::testbed::fabric::Fabric;
use crate::testbed::flow::{self, End};
use crate::testbed::sys::become_user;
use crate::Registry;

const HOG: u32 = 4242;
const NEIGHBOUR: u32 = 4243;

pub fn register(tests: &mut Registry) {
    add(tests, "safety::shares::orphans", orphans);
    add(tests, "safety::shares::connections", connections);
    add(tests, "safety::shares::datagram_pairs", datagram_pairs).rxe_only();
    add(tests, "safety::shares::unloading_spares_orphans", unloading_spares_orphans);
    add(tests, "safety::shares::late_reader", late_reader).soak().timeout(900);
}

/// Runs `work` in A as a user.
fn as_user<T: Send>(uid: u32, work: impl FnOnce() -> T + Send) -> T {
    let run = || {
        Side::A.enter();
        become_user(uid);
        work()
    };
    thread::scope(|scope| scope.spawn(run).join().unwrap())
}

/// A connection within the calling thread's namespace.
fn local_pair() -> std::io::Result<(Socket, Socket)> {
    let (listener, client) = (Transport::Sdp.open(false)?, Transport::Sdp.open(false)?);
    listener.bind(&std::net::SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
    listener.listen(1)?;
    client.connect(&listener.local_addr()?)?;
    Ok((client, listener.accept()?.0))
}

/// Fills a connection and closes its sender. Returns what the reader is owed.
fn orphan((client, server): (Socket, Socket)) -> (End, Socket) {
    (End { bytes: flow::fill(&client, 50_000), error: None }, server)
}

fn read((_, server): &(End, Socket)) -> End {
    flow::read(server, |_| 50_000)
}

fn orphans() {
    const LIMIT: u64 = 4;
    let (_fabric, _limit) = (Fabric::standing(), parameter("max_orphans", LIMIT));
    let hoard = || as_user(HOG, || [(); LIMIT as usize].map(|()| orphan(local_pair().unwrap())));
    let first = hoard();
    assert_eq!(Side::A.stats()["orphans"], LIMIT);
    let others = [0, NEIGHBOUR].map(|uid| as_user(uid, || orphan(local_pair().unwrap())));
    let _more = hoard();
    others.iter().for_each(|other| assert_eq!(read(other), other.0));
    assert_eq!(read(&first[0]).error, Some(libc::ECONNRESET));
}

fn connections() {
    let (_fabric, _limit) = (Fabric::standing(), parameter("max_connections", 16));
    let listener = Transport::Sdp.listener(Side::B);
    let hoard = as_user(HOG, || std::iter::from_fn(|| local_pair().ok()).collect::<Vec<_>>());
    assert!(!hoard.is_empty());
    let client = as_user(NEIGHBOUR, || {
        let client = Transport::Sdp.open(false).unwrap();
        client.connect(&local_address(&listener).into()).map(|()| client)
    });
    assert_on_rdma(&client.unwrap(), &listener.accept().unwrap().0);
}

fn datagram_pairs() {
    const LIMIT: usize = 8;
    let count = |side: Side| side.stats()["dgram_queue_pairs"];
    eventually("earlier queue pairs to go", || Side::BOTH.map(count) == [0, 0]);
    let _limit = parameter("max_dgram_queue_pairs", LIMIT);
    let server = Protocol::Sdp.on(Side::B, false);
    let open = |uid| -> Port { as_user(uid, || Protocol::Sdp.bind(Side::A.address(false, 0))) };
    let hoard = [(); LIMIT].map(|()| open(HOG));
    hoard[0].warm(&server, server.address());
    for _ in 0..20 {
        hoard.iter().for_each(|port| _ = port.pass(b"hoard", &server, server.address()));
        thread::sleep(Duration::from_millis(50));
    }
    assert!((2..=LIMIT as u64 / 2).contains(&count(Side::A)), "{}", count(Side::A));
    open(NEIGHBOUR).warm(&server, server.address());
}

/// Its reader may be on another host, where it does not hold the module as this one does.
fn unloading_spares_orphans() {
    let _fabric = Fabric::standing();
    let users = || {
        std::fs::read_to_string("/sys/module/sdp/refcnt").unwrap().trim().parse::<u32>().unwrap()
    };
    let listener = Transport::Sdp.listener(Side::B);
    let before = users();
    let client = Transport::Sdp.connect(Side::A, local_address(&listener)).unwrap();
    let per_socket = users() - before;
    let orphan = orphan((client, listener.accept().unwrap().0));
    assert_eq!(users(), before + per_socket + 1, "the orphan does not hold the module");
    drop(listener);
    assert_eq!(read(&orphan), orphan.0);
    drop(orphan);
    eventually("the module to be free", || users() == 0);
}

/// It comes later than any limit that the module has for a peer that does not answer.
fn late_reader() {
    let _trigger = switch_after_bytes(1);
    let orphans = [Transport::Sdp.pair(), super::upgraded_pair()].map(orphan);
    thread::sleep(Duration::from_secs(450));
    orphans.iter().for_each(|orphan| assert_eq!(read(orphan), orphan.0));
}
