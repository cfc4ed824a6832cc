//! Each reason to stay on TCP: the stream works, the socket names the reason, and it is counted.

use std::ffi::c_int;
use std::net::{Shutdown, SocketAddr};

use libc::SOL_TCP;
use socket2::{SockAddr, Socket};

use super::{
    add_tests, assert_on_rdma, assert_stays, await_upgrade, exchange, join, mixed_pair, pass,
};
use crate::abi::*;
use crate::fixture::network::{drop_roce, run, spare_address, Undo};
use crate::fixture::{eventually, local_address, parameter, switch_after_bytes};
use crate::fixture::{Side, Status, Transport};
use crate::suites::differential::sys::opt;
use crate::Registry;

pub fn register(tests: &mut Registry) {
    add_tests!(tests, "reasons"; young_and_unasked, loopback, disabled, peer_refused, peer_remembered,
        few_queue_pairs, secured, closing, forged_claim);
    add_tests!(tests, "reasons", rxe_only; interface_without_rdma);
    add_tests!(tests, "reasons", rxe_only, soak; unresolved, peer_silent, probe_failed);
}

fn counted(side: Side, word: &str) -> u64 {
    side.stats()[&format!("stayed_tcp {word}")]
}

/// The transport and the reason in a socket's line of `/proc/net/sdp_sockets`.
fn listed(side: Side, socket: &Socket) -> [String; 2] {
    let (table, inode) =
        (side.proc_net("sdp_sockets"), nix::sys::stat::fstat(socket).unwrap().st_ino);
    let rows: Vec<Vec<_>> = table.lines().map(|row| row.split_whitespace().collect()).collect();
    let column = |name| rows[0].iter().position(|&heading| heading == name).unwrap();
    let row = rows.iter().find(|row| row[column("inode")] == inode.to_string()).expect("a line");
    ["transport", "reason"].map(|name| row[column(name)].into())
}

/// Checks that the client of a new connection, which is in A, stays on TCP for a reason.
#[track_caller]
fn check(reason: c_int, word: &str, connect: impl FnOnce() -> (Socket, Socket)) {
    let before = counted(Side::A, word);
    let (client, server) = connect();
    exchange(&client, &server);
    assert_stays(&client, reason);
    exchange(&client, &server);
    assert_eq!(listed(Side::A, &client), ["tcp", word]);
    assert_eq!(counted(Side::A, word), before + 1);
}

fn auto_pair(address: SocketAddr) -> (Socket, Socket) {
    mixed_pair(Transport::Auto, Transport::Auto, address)
}

fn upgraded_pair() -> (Socket, Socket) {
    let (client, server) = Transport::Auto.pair();
    exchange(&client, &server);
    await_upgrade([&client, &server]);
    (client, server)
}

fn young_and_unasked() {
    let _trigger = switch_after_bytes(1 << 20);
    let counts = || [counted(Side::A, "young"), counted(Side::B, "unasked")];
    let (before, (client, server)) = (counts(), Transport::Auto.pair());
    exchange(&client, &server);
    assert_eq!(listed(Side::A, &client), ["tcp", "young"]);
    assert_eq!(listed(Side::B, &server), ["tcp", "unasked"]);
    drop((client, server));
    eventually("both to be counted", || counts() == before.map(|count| count + 1));
}

fn loopback() {
    let _trigger = switch_after_bytes(1);
    for address in ["127.0.0.1:0".parse().unwrap(), Side::A.address(false, 0)] {
        check(SDP_REASON_LOOPBACK, "loopback", || {
            join(
                Transport::Auto.socket(Side::A, false),
                &Transport::Auto.listener_at(Side::A, address),
            )
        });
    }
}

/// The parameter stops new upgrades, and leaves finished ones alone.
fn disabled() {
    let _trigger = switch_after_bytes(1);
    let (client, server) = upgraded_pair();
    let off = parameter("upgrade", 0);
    check(SDP_REASON_DISABLED, "disabled", || Transport::Auto.pair());
    assert_on_rdma(&client, &server);
    drop(off);
    upgraded_pair();
}

fn peer_refused() {
    let (_trigger, _other) = (switch_after_bytes(1), Transport::Auto.listener(Side::B));
    check(SDP_REASON_PEER_REFUSED, "peer_refused", || {
        mixed_pair(Transport::Auto, Transport::Tcp, Side::B.address(false, 0))
    });
}

fn peer_remembered() {
    let (_trigger, (address, _undo)) = (switch_after_bytes(1), spare_address(13));
    check(SDP_REASON_PEER_WITHOUT_SDP, "peer_without_sdp", || {
        mixed_pair(Transport::Auto, Transport::Tcp, address)
    });
    let memory = parameter("upgrade_memory_s", 3600);
    check(SDP_REASON_PEER_REMEMBERED, "peer_remembered", || auto_pair(address));
    let (client, server) = mixed_pair(Transport::Strict, Transport::Strict, address);
    assert_on_rdma(&client, &server);
    drop(memory);
    let (client, server) = auto_pair(address);
    exchange(&client, &server);
    await_upgrade([&client, &server]);
}

/// Both ends are in one kernel, so a limit of 2 stops the second client, and 3 its server.
fn few_queue_pairs() {
    let _trigger = switch_after_bytes(1);
    let in_use = || Side::BOTH.iter().map(|side| side.stats()["connections"]).sum::<u64>();
    eventually("earlier connections to end", || in_use() == 0);
    let (client, server) = upgraded_pair();
    let _limit = parameter("max_connections", 2);
    check(SDP_REASON_NO_RESOURCES, "no_resources", || Transport::Auto.pair());

    let (_limit, before) = (parameter("max_connections", 3), counted(Side::B, "no_resources"));
    let (asking, refusing) = Transport::Auto.pair();
    exchange(&asking, &refusing);
    eventually("the refusal to be counted", || counted(Side::B, "no_resources") == before + 1);
    assert_stays(&refusing, SDP_REASON_NO_RESOURCES);
    exchange(&asking, &refusing);
    assert_on_rdma(&client, &server);
}

fn secured() {
    let sign = |socket: &Socket, peer: Side| {
        // A struct tcp_md5sig: the address, the key's length at 130, and the key at 136.
        let mut value = [0; 216];
        value[..2].copy_from_slice(&(libc::AF_INET as u16).to_ne_bytes());
        value[4..8].copy_from_slice(&peer.ipv4().octets());
        value[130..132].copy_from_slice(&3u16.to_ne_bytes());
        value[136..139].copy_from_slice(b"key");
        opt!(SOL_TCP, TCP_MD5SIG).set_bytes(socket, &value).unwrap();
    };
    let _trigger = switch_after_bytes(1);
    let (client, listener) =
        (Transport::Auto.socket(Side::A, false), Transport::Auto.listener(Side::B));
    sign(&client, Side::B);
    sign(&listener, Side::A);
    check(SDP_REASON_SECURED, "secured", || join(client, &listener));
}

fn closing() {
    let _trigger = switch_after_bytes(1);
    let (client, server) = Transport::Auto.pair();
    client.shutdown(Shutdown::Write).unwrap();
    pass(&server, &client);
    assert_stays(&client, SDP_REASON_CLOSING);
    pass(&server, &client);
}

/// A second link on the same subnet, which one of B's addresses is routed over.
fn interface_without_rdma() {
    let _trigger = switch_after_bytes(1);
    run(Side::A, "ip link add plain_a type veth peer plain_b netns b");
    let _undo = Undo::by(Side::A, "ip link delete plain_a");
    for (side, own, peer) in [(Side::A, 21, 22), (Side::B, 22, 21)] {
        let link = format!("plain_{}", side.name());
        run(side, &format!("ip address add 192.0.2.{own}/24 dev {link} metric 100"));
        run(side, &format!("ip link set {link} up"));
        run(side, &format!("ip route add 192.0.2.{peer} dev {link} src 192.0.2.{own}"));
    }
    check(SDP_REASON_NO_DEVICE, "no_device", || auto_pair("192.0.2.22:0".parse().unwrap()));
    upgraded_pair();
}

/// The server's address goes away just before the client asks.
fn unresolved() {
    let (_trigger, (address, undo)) = (switch_after_bytes(1), spare_address(14));
    let (client, _server) = auto_pair(address);
    drop(undo);
    run(Side::A, &format!("ip neighbour flush to {}", address.ip()));
    client.send(b"x").unwrap();
    assert_stays(&client, SDP_REASON_UNRESOLVED);
}

fn peer_silent() {
    let (_trigger, (address, _undo)) = (switch_after_bytes(1), spare_address(15));
    let _silence = drop_roce(Side::B, 0);
    check(SDP_REASON_PEER_SILENT, "peer_silent", || auto_pair(address));
}

/// The handshake's packets pass, and full ones do not.
fn probe_failed() {
    let (_trigger, (address, _undo)) = (switch_after_bytes(1), spare_address(16));
    for side in Side::BOTH {
        let _narrow = drop_roce(side, 1000);
        check(SDP_REASON_PROBE_FAILED, "probe_failed", || auto_pair(address));
    }
}

/// A socket with a real connection's addresses and ports, but not its sequence numbers, asks for it.
fn forged_claim() {
    let (_trigger, listener) = (switch_after_bytes(1), Transport::Auto.listener(Side::B));
    let client = Transport::Auto.socket(Side::A, false);
    // This lets a second socket have the same addresses.
    client.bind_device(Some(Side::A.link().as_bytes())).unwrap();
    let (client, server) = join(client, &listener);

    let forger = Transport::Auto.socket(Side::A, false);
    // In repair mode a socket connects and closes without a packet.
    opt!(SOL_TCP, TCP_REPAIR).set(&forger, 1).unwrap();
    forger.bind(&client.local_addr().unwrap()).unwrap();
    Side::A.run(|| forger.connect(&SockAddr::from(local_address(&listener)))).unwrap();
    // It asks for nothing in that mode, which -1 ends without a packet.
    opt!(SOL_TCP, TCP_REPAIR).set(&forger, -1).unwrap();
    super::ask_to_move(&forger, SDP_TRANSPORT_UPGRADED);
    assert_stays(&forger, SDP_REASON_PEER_REFUSED);
    opt!(SOL_TCP, TCP_REPAIR).set(&forger, 1).unwrap();
    drop(forger);

    assert_eq!(Status::of(&server).reason, SDP_REASON_UNASKED);
    exchange(&client, &server);
    await_upgrade([&client, &server]);
    assert_on_rdma(&client, &server);
}
