//! Who can reach a listener. Forged Hellos are among the test peer's handshakes.

use crate::fixture::{local_address, Side, Transport};
use crate::testbed::fabric::{port_of, Fabric};
use crate::testbed::flow::ping;
use crate::testbed::{add, errno};
use crate::Registry;
use socket2::Socket;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

pub fn register(tests: &mut Registry) {
    tests.add("faults::isolation::loopback", loopback);
    add(tests, "faults::isolation::other_namespace", other_namespace);
}

#[track_caller]
fn assert_undisturbed(listener: &Socket) {
    listener.set_nonblocking(true).unwrap();
    assert_eq!(errno(listener.accept()), libc::EAGAIN);
    listener.set_nonblocking(false).unwrap();
}

fn loopback() {
    for transport in [Transport::Tcp, Transport::Sdp, Transport::Strict] {
        for address in [SocketAddr::from((Ipv4Addr::LOCALHOST, 0)), (Ipv6Addr::LOCALHOST, 0).into()]
        {
            for side in Side::BOTH {
                let listener = transport.listener_at(side, address);
                let private = local_address(&listener);
                let public = side.address(address.is_ipv6(), private.port());
                assert_eq!(errno(transport.connect(Side::A, public)), libc::ECONNREFUSED);
                if side == Side::B {
                    assert_eq!(errno(transport.connect(Side::A, private)), libc::ECONNREFUSED);
                }
                assert_undisturbed(&listener);
                if side == Side::A {
                    let client = transport.connect(side, private).unwrap();
                    ping(&(client, listener.accept().unwrap().0));
                }
            }
        }
    }
}

/// RDMA devices are shared by all namespaces, and so is the table of service IDs. Ports are not.
fn other_namespace() {
    let fabric = Fabric::with_devices();
    let elsewhere = Transport::Sdp.listener_at(Side::B, (Ipv4Addr::UNSPECIFIED, 0).into());
    let port = port_of(&elsewhere);
    assert_eq!(errno(fabric.near.connect(&fabric.far.port(port))), libc::ECONNREFUSED);

    let here = fabric.far.listen_on(Ipv4Addr::UNSPECIFIED, port);
    let client = fabric.near.connect(&fabric.far.port(port)).unwrap();
    ping(&(client, here.accept().unwrap().0));
    assert_undisturbed(&elsewhere);

    let client = Transport::Sdp.connect(Side::A, Side::B.address(false, port)).unwrap();
    ping(&(client, elsewhere.accept().unwrap().0));
    assert_undisturbed(&here);

    drop(elsewhere);
    assert_eq!(
        errno(Transport::Sdp.connect(Side::A, Side::B.address(false, port))),
        libc::ECONNREFUSED
    );
    let client = fabric.near.connect(&fabric.far.port(port)).unwrap();
    ping(&(client, here.accept().unwrap().0));
}
