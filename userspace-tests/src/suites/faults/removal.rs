//! Devices, links and namespaces that are deleted under traffic.

use super::network::flowing;
use super::Suite;
use crate::fixture::{eventually, module, parameter, Transport};
use crate::harness::Test;
use crate::testbed::fabric::{transport, Fabric, Host};
use crate::testbed::flow::{self, bytes, Flow, Shape};
use crate::testbed::ledger::Ledger;
use crate::testbed::{errno, BROKEN};
use socket2::Socket;
use std::io::Read;
use std::thread;

pub fn register(suite: &mut Suite) {
    suite.add("removal::device", device);
    suite.add("removal::device_during_handshakes", || during_handshakes(2));
    suite
        .add_long("removal::device_during_handshakes_long", || during_handshakes(60))
        .map(Test::stock_only);
    suite.add("removal::everything_then_the_module", everything);
}

fn traffic(fabric: &Fabric) -> [Flow; 3] {
    [Shape::ZERO_COPY, Shape::STAGED, Shape::BUFFERED].map(|shape| flowing(fabric, shape))
}

fn allowed() -> Vec<i32> {
    [&BROKEN[..], &[libc::ENETRESET]].concat()
}

/// Checks that a flow gets further, and ends intact.
pub fn assert_goes_on(flow: Flow) {
    (0..4).for_each(|_| flow.advance(1 << 20));
    flow.finish().assert_intact();
}

fn assert_fail(mut idle: &Socket, flows: [Flow; 3], ledger: &Ledger) {
    // A program that asked for TCP would not know ENETRESET.
    let error = if transport() == Transport::Sdp { libc::ENETRESET } else { libc::ECONNRESET };
    assert_eq!(errno(idle.read(&mut [0])), error);
    assert_eq!(errno(idle.send_with_flags(b"x", libc::MSG_NOSIGNAL)), libc::EPIPE);
    eventually("every call to fail", || flows.iter().all(|flow| flow.ended() == [true; 2]));
    assert_eq!(ledger.pins(), 0);
    for outcome in flows.map(Flow::finish) {
        assert!(outcome.writer.error.is_some() && outcome.reader.error.is_some(), "{outcome:?}");
        outcome.assert_errors_among(&allowed());
    }
}

/// Sockets outlive their device, on TCP or with an error, and a listener takes up the device that replaces it.
fn device() {
    let fabric = Fabric::with_devices();
    let ledger = Ledger::open(fabric.hosts());
    let listener = fabric.far.listener();
    for (index, host) in fabric.hosts().into_iter().enumerate() {
        let pair = fabric.pair_on_rdma();
        let flows = traffic(&fabric);
        host.remove_device();
        if transport() == Transport::Auto {
            flow::ping(&pair);
            flows.into_iter().for_each(assert_goes_on);
        } else {
            assert_fail(if index == 0 { &pair.0 } else { &pair.1 }, flows, &ledger);
        }
        if transport() == Transport::Auto {
            flow::ping(&fabric.join(&listener));
        } else if index == 0 {
            assert_eq!(errno(host.connect(&listener.local_addr().unwrap())), libc::ENODEV);
        }
        host.add_device();
        fabric.pair_on_rdma();
    }
    flow::ping(&fabric.join(&listener));
    drop(listener);
    ledger.settle();
}

/// The device goes while requests are being resolved, sent, parked, answered and queued.
fn during_handshakes(rounds: usize) {
    let fabric = Fabric::with_devices();
    let ledger = Ledger::open(fabric.hosts());
    for host in fabric.hosts().into_iter().cycle().take(rounds) {
        let listener = fabric.far.listener();
        listener.listen(8).unwrap();
        let address = listener.local_addr().unwrap();
        let start = || {
            let client = fabric.near.socket();
            client.set_nonblocking(true).unwrap();
            let error = errno(fabric.near.run(|| client.connect(&address)));
            assert!([libc::EINPROGRESS, libc::ENODEV, libc::ENETRESET].contains(&error), "{error}");
            client
        };
        let mut clients = std::collections::VecDeque::from([(); 12].map(|()| start()));
        listener.set_nonblocking(true).unwrap();
        thread::scope(|scope| {
            let removal = scope.spawn(|| host.remove_device());
            while !removal.is_finished() {
                clients.push_back(start());
                clients.pop_front();
                drop(listener.accept());
                thread::sleep(std::time::Duration::from_millis(5));
            }
        });
        drop((clients, listener));
        host.add_device();
        fabric.pair_on_rdma();
    }
    ledger.settle();
}

fn has_link(host: &Host) -> bool {
    host.proc_net("dev").contains(&host.link)
}

fn everything() {
    let _timeout = parameter("sdp_ack_timeout", 15);

    // The device and then the link, as deleting a namespace does.
    let fabric = Fabric::with_devices();
    let ledger = Ledger::open(fabric.hosts());
    let flows = traffic(&fabric);
    assert!(module::try_unload().is_err());
    fabric.far.remove_device();
    fabric.far.tool(&format!("ip link delete {}", fabric.far.link));
    eventually("every call to fail", || flows.iter().all(|flow| flow.ended() == [true; 2]));
    flows.into_iter().for_each(|flow| flow.finish().assert_errors_among(&allowed()));
    ledger.settle();
    drop(ledger);
    drop(fabric);

    // A namespace with its device in it, whose last users are closed sockets with bytes to send.
    let Fabric { near, far } = Fabric::with_devices();
    let listener = far.listener();
    let client = near.connect(&listener.local_addr().unwrap()).unwrap();
    let server = listener.accept().unwrap().0;
    let unaccepted = near.connect(&listener.local_addr().unwrap()).unwrap();
    server.set_nonblocking(true).unwrap();
    while server.send(bytes(0, 60_000)).is_ok() {}
    drop((server, listener));
    far.abandon();
    drop((client, unaccepted));
    eventually("the namespace to go, and its link with it", || {
        !has_link(&near) && !near.has_device()
    });

    module::unload();
    module::load();
}
