//! Sockets that the tunnel is chosen for only after they have connected.

use std::io::{self, Write};

use socket2::Socket;

use super::capture::Capture;
use super::case::{Case, Chooser, Kind, BOTH, MARK, NEITHER, NFT_USER, SERVER};
use super::catalogue::{Tunnel, ESP_POLICY, IPIP};
use super::conversation::{as_user, await_decision, connect, dial, exchange, Listing, Pair};
use super::steering::Site;
use super::{add, verdict, Reach};
use crate::fixture::{eventually, parameter, Status};
use crate::testbed::errno;
use crate::Registry;

/// A mark and a traffic class that no rule knows, and a class that chooses the tunnel.
const IDLE_MARK: u32 = 8;
const IDLE_CLASS: u32 = 0x08;
const CLASS: u32 = 0x10;

pub fn register(tests: &mut Registry) {
    add(tests, "changes::options", Reach::BothKernels, options);
    add(tests, "changes::owner", Reach::BothKernels, owner);
}

fn options() {
    let site = Site::new(&IPIP, &[]);
    site.hosts.run(&format!("ip rule add tos {CLASS:#x} lookup 100"));
    let case = |number, kind| Case::new(number, kind, Chooser::SocketMark, NEITHER, false);
    for (number, kind) in [(1, Kind::Strict), (2, Kind::Native)] {
        refused_on_rdma(&site, &case(number, kind));
    }
    mark_on_rdma(&site, &case(0, Kind::Auto));
    mark_while_young(&site, &case(3, Kind::Auto));
    mark_under_a_lease(&site, &case(4, Kind::Datagram));
}

/// An option that would lead a strict or native stream off RDMA fails and changes nothing. Any other works.
fn refused_on_rdma(site: &Site, case: &Case) {
    let pair = connect(&site.hosts, case).unwrap();
    await_decision(case, &pair);
    exchange(case, &pair);
    for socket in &pair {
        assert_eq!(errno(socket.set_mark(MARK)), libc::EBUSY, "{case}");
        assert_eq!(errno(socket.set_tos_v4(CLASS)), libc::EBUSY, "{case}");
        assert_eq!(errno(socket.bind_device(Some(b"tunnel"))), libc::EBUSY, "{case}");
        let options = (socket.mark().unwrap(), socket.tos_v4().unwrap(), socket.device().unwrap());
        assert_eq!(options, (0, 0, None), "{case}");
        socket.set_mark(IDLE_MARK).and_then(|()| socket.set_tos_v4(IDLE_CLASS)).unwrap();
    }
    exchange(case, &pair);
    assert!(pair.iter().all(|socket| Status::of(socket).tcp_sent == 0), "{case}");
}

/// The very next bytes are in the tunnel.
fn mark_on_rdma(site: &Site, case: &Case) {
    let pair = connect(&site.hosts, case).unwrap();
    await_decision(case, &pair);
    pair.iter().for_each(|socket| socket.set_mark(IDLE_MARK).unwrap());
    exchange(case, &pair);
    assert!(pair.iter().all(|socket| Status::of(socket).tcp_sent == 0), "{case}");
    pair.iter().for_each(|socket| socket.set_mark(MARK).unwrap());
    assert_inside(site, &IPIP, &Case { ends: BOTH, ..*case }, &pair);
    assert_eq!(Listing::new(&site.hosts).of(&pair)[0]["reason"], "diverted");
}

fn mark_while_young(site: &Site, case: &Case) {
    let _triggers = [parameter("upgrade_after_ms", 3_600_000), parameter("upgrade_after_bytes", 1)];
    let pair = connect(&site.hosts, case).unwrap();
    pair.iter().for_each(|socket| socket.set_mark(MARK).unwrap());
    exchange(case, &pair);
    await_decision(case, &pair);
    assert_inside(site, &IPIP, &Case { ends: BOTH, ..*case }, &pair);
    assert_eq!(Listing::new(&site.hosts).of(&pair)[0]["reason"], "diverted");
}

/// The very next datagram is in the tunnel.
fn mark_under_a_lease(site: &Site, case: &Case) {
    let pair = connect(&site.hosts, case).unwrap();
    let received = || [0, 1].map(|end| site.hosts.host(end).count("dgram_rx_ud"));
    eventually("leases both ways", || {
        let before = received();
        exchange(case, &pair);
        received() == before.map(|count| count + 1)
    });
    pair.iter().for_each(|socket| socket.set_mark(MARK).unwrap());
    assert_inside(site, &IPIP, &Case { ends: BOTH, ..*case }, &pair);
}

/// Root listens, and a worker whom nftables sends into the tunnel accepts after the client has asked.
fn owner() {
    let case = |number, kind| Case::new(number, kind, Chooser::NftUser, SERVER, false);
    let site = Site::new(&ESP_POLICY, &[]);
    let dial = |case: &Case| dial(&site.hosts, &Case { ends: NEITHER, ..*case }).unwrap();
    let accept = |listener: &Socket, user| as_user(user, || listener.accept()).unwrap().0;

    let (secured, plain) = (case(0, Kind::Auto), case(1, Kind::Auto));
    let [[client, listener], [plain_client, plain_listener]] = [&secured, &plain].map(dial);
    // This one is younger, so by its decision the others have asked.
    let younger = Case { ends: NEITHER, ..case(2, Kind::Auto) };
    await_decision(&younger, &connect(&site.hosts, &younger).unwrap());
    let pair = [client, accept(&listener, NFT_USER)];
    await_decision(&secured, &pair);
    assert_inside(&site, &ESP_POLICY, &secured, &pair);
    let pair = [plain_client, accept(&plain_listener, 0)];
    await_decision(&plain, &pair);
    assert!(pair.iter().all(|socket| Status::of(socket).is_upgraded()));

    // A strict stream is on RDMA by then, and can only be reset.
    let [_client, listener] = dial(&case(3, Kind::Strict));
    assert_eq!(errno(accept(&listener, NFT_USER).send(b"x")), libc::ECONNRESET);
    let [mut client, listener] = dial(&case(4, Kind::Strict));
    client.write_all(b"last words").unwrap();
    drop(client);
    assert_eq!(io::read_to_string(accept(&listener, 0)).unwrap(), "last words");
}

#[track_caller]
fn assert_inside(site: &Site, tunnel: &Tunnel, case: &Case, pair: &Pair) {
    let captures = [0, 1].map(|end| Capture::start(site.hosts.host(end)));
    exchange(case, pair);
    for end in [0, 1].into_iter().filter(|&end| case.ends[end]) {
        assert_eq!(verdict::inside(tunnel, case, &captures[end].frames()), Ok(()), "{case}");
    }
}
