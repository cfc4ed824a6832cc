//! On iWARP any user of the server can take the port at which upgrades are asked for, and hear a
//! client's Hello. That must not give them the stream.

use std::net::{TcpListener, TcpStream};

use super::iwarp;
use super::message::{Message, CAPABILITIES};
use crate::abi::{SDP_REASON_PORT_TAKEN, SDP_TRANSPORT_UPGRADED};
use crate::fixture::{eventually, local_address, switch_after_bytes, Side, Status, Transport};
use crate::suites::upgrade::{ask_to_move, assert_on_rdma, await_upgrade, exchange, join};
use crate::testbed::{add, fabric::Fabric};
use crate::Registry;

pub const UPGRADE_PORT: u16 = 27027;
const RESUMES: u32 = 16;
const SALTS: u32 = 32;

pub fn register(tests: &mut Registry) {
    add(tests, "peer::replay::claims_nothing", claims_nothing).siw_only();
}

/// Whether a Hello that is sent from the client's host, to one of B's ports, is answered.
fn is_answered(hello: &[u8], port: u16) -> bool {
    let stream = Side::A.run(|| TcpStream::connect((Side::B.ipv4(), port))).unwrap();
    iwarp::connect(stream, hello).greeting().is_some()
}

/// What B says to a Hello that lacks some capability bits, which no proof covers.
fn refusal_without(hello: &[u8], capabilities: u32) -> Vec<u8> {
    let hello = Message(hello.to_vec());
    let rest = hello.get(CAPABILITIES) & !capabilities;
    let stream = Side::A.run(|| TcpStream::connect((Side::B.ipv4(), UPGRADE_PORT))).unwrap();
    iwarp::refusal(stream, &hello.with(CAPABILITIES, rest).0)
}

fn claims_nothing() {
    let (_trigger, _fabric) = (switch_after_bytes(1), Fabric::standing());
    let mut squatter = None;
    eventually("the port to be free", || {
        squatter = Side::B.run(|| TcpListener::bind((Side::B.ipv4(), UPGRADE_PORT))).ok();
        squatter.is_some()
    });
    let (squatter, before) = (squatter.unwrap(), Side::B.stats());
    let listener = Transport::Auto.listener(Side::B);
    let (client, server) = join(Transport::Auto.socket(Side::A, false), &listener);
    exchange(&client, &server);
    let mut link = iwarp::accept(squatter.accept().unwrap().0);
    let hello = link.greeting().unwrap();

    let native = Transport::Sdp.listener(Side::B);
    assert!(!is_answered(&hello, local_address(&native).port()));
    assert!(Side::B.stats().since(&before)["upgrade_port_taken"] > 0);
    assert_eq!(Status::of(&server).reason, SDP_REASON_PORT_TAKEN);

    // The next listener wins the port for the module.
    drop(squatter);
    let _next = Transport::Auto.listener(Side::B);
    assert!(!is_answered(&hello, UPGRADE_PORT));
    exchange(&client, &server);
    assert_eq!(Status::of(&server).rdma_received, 0);

    // A strict client is given a salt too, and one of the first release is not.
    assert_eq!(refusal_without(&hello, RESUMES)[..4], *b"SDP\x07");
    assert_eq!(refusal_without(&hello, RESUMES | SALTS), b"SDP\x01");

    // The real client can salt its proof.
    drop(link);
    eventually("the switch", || {
        ask_to_move(&client, SDP_TRANSPORT_UPGRADED);
        Status::of(&server).is_upgraded()
    });
    assert_on_rdma(&client, &server);

    let (client, server) = join(Transport::Auto.socket(Side::A, false), &listener);
    exchange(&client, &server);
    await_upgrade([&client, &server]);
    assert_on_rdma(&client, &server);
}
