//! What restricts a UDP socket restricts a datagram socket too.

use std::thread;

use super::{pair, port_of, sys};
use crate::fixture::datagram::{Port, Protocol::*};
use crate::fixture::launch::run;
use crate::fixture::network::{drop_roce, Undo};
use crate::fixture::{eventually, Side};
use crate::testbed::fabric::Fabric;
use crate::testbed::sys::become_user;
use crate::testbed::{add, errno};
use crate::Registry;

pub fn register(tests: &mut Registry) {
    tests.add("datagram::guards::landlock", landlock).stock_only();
    tests.add("datagram::guards::ports", ports);
    add(tests, "datagram::guards::firewall", firewall).rxe_only();
    add(tests, "datagram::guards::blocked_fabric", blocked_fabric).rxe_only();
    add(tests, "datagram::guards::ipsec", ipsec).stock_only().soak();
}

/// A lease that was won before the confinement gives no way round it.
fn landlock() {
    let (client, allowed) = pair(false);
    let denied = Sdp.on(Side::B, false);
    client.warm(&denied, denied.address());
    let confined = || {
        Side::A.enter();
        sys::confine_udp(7010, allowed.address().port()).unwrap();
        assert_eq!(errno(client.send_to(b"x", denied.address())), libc::EACCES);
        assert_eq!(errno(client.connect(denied.address())), libc::EACCES);
        client.warm(&allowed, allowed.address());
        let fresh = Sdp.open(false).unwrap();
        assert_eq!(errno(fresh.send_to(b"x", allowed.address())), libc::EACCES);
        assert_eq!(errno(fresh.options().bind(&Side::A.address(false, 7011).into())), libc::EACCES);
        fresh.options().bind(&Side::A.address(false, 7010).into()).unwrap();
    };
    thread::scope(|scope| drop(scope.spawn(confined)));
}

/// They are UDP's.
fn ports() {
    let (plain, ours) = (Udp.on(Side::B, false), Sdp.on(Side::B, false));
    Side::B.enter();
    let bind =
        |port: Port, address: std::net::SocketAddr| errno(port.options().bind(&address.into()));
    assert_eq!(bind(Sdp.open(false).unwrap(), plain.address()), libc::EADDRINUSE);
    assert_eq!(bind(Udp.open(false).unwrap(), ours.address()), libc::EADDRINUSE);
    let port = Sdp.open(false).unwrap();
    become_user(1000);
    assert_eq!(bind(port, Side::B.address(false, 53)), libc::EACCES);
}

/// A rule that is added later ends the lease, because renewing it takes UDP.
fn firewall() {
    let (a, b) = pair(false);
    a.warm(&b, b.address());
    let chain = "chain input { type filter hook input priority 0 ;";
    run(
        Side::B,
        &format!("nft table inet shut {{ {chain} udp dport {} drop ; }} ; }}", b.address().port()),
    );
    let undo = Undo::by(Side::B, "nft delete table inet shut");
    eventually("the lease to end", || {
        a.send_to(b"x", b.address()).unwrap();
        a.row()["transport"] == "udp"
    });
    let before = a.count("ud_tx");
    (0..10).for_each(|_| drop(a.send_to(b"shut out", b.address())));
    assert_eq!(a.count("ud_tx"), before);
    assert!(!b.drain().contains(&b"shut out".to_vec()));
    drop(undo);
    a.reach(&b, b.address(), "ud_rx");
}

/// UDP passes and long RoCE packets do not, so no probe does, and nothing is lost.
fn blocked_fabric() {
    let ((a, b), undo) = (pair(false), drop_roce(Side::B, 2000));
    let before = Side::B.stats();
    eventually("several offers to come to nothing", || {
        assert!(!a.pass(&[1; 3000], &b, b.address()).1);
        Side::B.stats().since(&before)["dgram_tx_control"] >= 2
    });
    drop(undo);
    a.warm(&b, b.address());
}

/// UD sends would leave in the clear.
fn ipsec() {
    let fabric = Fabric::with_devices();
    let (near, far) = (&fabric.near, &fabric.far);
    let (a, secured, open) = (port_of(near), port_of(far), port_of(far));
    let ends = format!("src {} dst {}", near.address, far.address);
    let (key, port) = ("0x".to_owned() + &"5a".repeat(16), secured.address().port());
    for (host, direction) in [(near, "out"), (far, "in")] {
        host.tool(&format!("ip xfrm state add {ends} proto esp spi 256 enc cbc(aes) {key}"));
        let flow = format!("{ends} proto udp dport {port}");
        host.tool(&format!("ip xfrm policy add {flow} dir {direction} tmpl proto esp"));
    }
    eventually("several offers to be passed over", || {
        assert!(!a.pass(b"secret", &secured, secured.address()).1);
        far.count("dgram_tx_control") >= 3
    });
    a.warm(&open, open.address());
    assert!(!a.pass(b"secret", &secured, secured.address()).1);
}
