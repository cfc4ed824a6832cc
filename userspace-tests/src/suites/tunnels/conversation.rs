//! Has the sockets of many cases talk at once, and records what became of each.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::time::Duration;

use nix::unistd::{setfsuid, Uid};
use serde_json::Value;
use socket2::{Socket, Type};

use super::capture::{payload, Capture, Frame, PAYLOAD_LEN};
use super::case::{Case, Chooser, Kind, NEITHER};
use super::hosts::Hosts;
use crate::abi::{SDP_REASON_PENDING, SDP_REASON_YOUNG};
use crate::fixture::{eventually, kernel, local_address, Status, Transport};

pub enum Outcome {
    /// The errno of `bind`, `listen` or `connect`, or the one that `accept`'s socket came with.
    Refused(i32),
    /// The payload has passed both ways. These are the two lines of `sdp sockets --json`.
    Talked([Value; 2]),
}

pub struct Record {
    pub outcomes: Vec<(Case, Outcome)>,
    /// What each host has sent.
    pub frames: [Vec<Frame>; 2],
}

/// The client's socket and the server's.
pub type Pair = [Socket; 2];

/// Makes the sockets that `action` opens or accepts a user's. It changes this thread alone.
pub fn as_user<T>(user: u32, action: impl FnOnce() -> T) -> T {
    let former = setfsuid(Uid::from_raw(user));
    let result = action();
    setfsuid(former);
    result
}

/// One end's socket, bound.
fn open(hosts: &Hosts, case: &Case, end: usize) -> io::Result<Socket> {
    let create = || match case.kind.transport() {
        Some(transport) => transport.open(case.ipv6),
        None => Socket::new(Transport::Sdp.domain(case.ipv6), Type::DGRAM, None),
    };
    let socket = hosts.host(end).run(|| as_user(case.user(end), create)).expect("socket");
    let limit = Some(kernel().stretch(Duration::from_secs(20)));
    socket.set_read_timeout(limit).and_then(|()| socket.set_write_timeout(limit)).unwrap();
    socket.set_mark(case.mark(end)).unwrap();
    // Over soft-iWARP all tests' clients share a namespace, and so find each other's TIME_WAIT.
    socket.set_reuse_address(matches!(case.kind, Kind::Auto | Kind::Strict)).unwrap();
    if case.chooses(end, Chooser::BoundDevice) {
        socket.bind_device(Some(b"tunnel")).unwrap();
    }
    let address = SocketAddr::new(hosts.address(end, case.address(end)), case.port(end));
    socket.bind(&address.into()).map(|()| socket)
}

/// A client, and the listener that has yet to accept it.
pub fn dial(hosts: &Hosts, case: &Case) -> io::Result<Pair> {
    let (client, server) = (open(hosts, case, 0)?, open(hosts, case, 1)?);
    if case.kind == Kind::Datagram {
        server.connect(&local_address(&client).into())?;
    } else {
        // Soft-iWARP listens and connects in the calling thread's namespace.
        hosts.host(1).run(|| server.listen(1))?;
    }
    hosts.host(0).run(|| client.connect(&local_address(&server).into()))?;
    Ok([client, server])
}

pub fn connect(hosts: &Hosts, case: &Case) -> io::Result<Pair> {
    let [client, server] = dial(hosts, case)?;
    if case.kind == Kind::Datagram {
        return Ok([client, server]);
    }
    let accepted = as_user(case.user(1), || server.accept());
    let server = accepted.unwrap_or_else(|error| panic!("{case}: accept: {error}")).0;
    server.take_error()?.map_or(Ok([client, server]), Err)
}

/// Waits until a stream has moved to RDMA or has settled on TCP.
pub fn await_decision(case: &Case, sockets: &[Socket]) {
    let is_open =
        |socket| [SDP_REASON_YOUNG, SDP_REASON_PENDING].contains(&Status::of(socket).reason);
    eventually(&format!("a decision in {case}"), || !sockets.iter().any(is_open));
}

/// Passes the payload each way.
pub fn exchange(case: &Case, [client, server]: &Pair) {
    let (sent, mut received) = (payload(case.number), [0; PAYLOAD_LEN]);
    for (mut from, mut to) in [(client, server), (server, client)] {
        let passed = from.write_all(&sent).and_then(|()| to.read_exact(&mut received));
        passed.unwrap_or_else(|error| panic!("{case}: {error}"));
        assert!(sent == received, "{case}: the payload has changed");
    }
}

/// Sends datagrams until those that are expected to have gone by RDMA twice, so that the others
/// have had as long to win a lease.
fn exchange_datagrams(hosts: &Hosts, pairs: &[(&Case, &Pair)], expected: usize) {
    let count = || [0, 1].map(|end| hosts.host(end).count("dgram_rx_ud") as usize);
    let mut rounds = 0;
    eventually("datagrams to go by RDMA", || {
        let (others, controls) = pairs.split_at(pairs.len() - expected);
        others.iter().for_each(|(case, pair)| exchange(case, pair));
        let before = count();
        controls.iter().for_each(|(case, pair)| exchange(case, pair));
        rounds += usize::from(count() == before.map(|count| count + expected));
        rounds == 2
    });
}

/// Each socket's line of `sdp sockets --json`.
pub struct Listing([Vec<Value>; 2]);

impl Listing {
    pub fn new(hosts: &Hosts) -> Self {
        let list = |end| hosts.host(end).tool("sdp sockets --json");
        Self(hosts.each(|end| serde_json::from_str(&list(end)).expect("JSON")))
    }

    pub fn of(&self, pair: &Pair) -> [Value; 2] {
        [0, 1].map(|end| {
            let inode = nix::sys::stat::fstat(&pair[end]).unwrap().st_ino;
            self.0[end].iter().find(|line| line["inode"] == inode).expect("a line").clone()
        })
    }
}

/// The last cases must be those whose datagrams are to go by RDMA, and there must be one.
pub fn hold(hosts: &Hosts, cases: &[Case]) -> Record {
    hold_expecting(hosts, cases, |case| case.ends == NEITHER)
}

/// The same, where `is_for_rdma` says which those are.
pub fn hold_expecting(hosts: &Hosts, cases: &[Case], is_for_rdma: fn(&Case) -> bool) -> Record {
    let captures = [0, 1].map(|end| Capture::start(hosts.host(end)));
    let attempts: Vec<_> = cases.iter().map(|case| (case, connect(hosts, case))).collect();
    let pairs = attempts.iter().filter_map(|(case, pair)| Some((*case, pair.as_ref().ok()?)));
    let (datagrams, streams): (Vec<_>, Vec<_>) =
        pairs.partition(|(case, _)| case.kind == Kind::Datagram);
    for (case, pair) in streams {
        await_decision(case, pair);
        exchange(case, pair);
    }
    let expected = datagrams.iter().filter(|(case, _)| is_for_rdma(case)).count();
    exchange_datagrams(hosts, &datagrams, expected);

    let listing = Listing::new(hosts);
    let outcome = |attempt: &io::Result<Pair>| match attempt {
        Ok(pair) => Outcome::Talked(listing.of(pair)),
        Err(error) => Outcome::Refused(error.raw_os_error().expect("an errno")),
    };
    Record {
        outcomes: attempts.iter().map(|(&case, attempt)| (case, outcome(attempt))).collect(),
        frames: captures.map(|capture| capture.frames()),
    }
}
