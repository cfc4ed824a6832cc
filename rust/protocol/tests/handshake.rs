// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Hello, HelloAck and our marker, byte for byte.

mod common;

use common::{hex, with};
use sdp_protocol::wire::{Capabilities, Hello, HelloParams, Marker, Purpose};
use sdp_protocol::{Peer, Span, Violation};

const PARAMS: HelloParams = HelloParams { credits: 64, buffer_size: 32784, marker: None };
const MARKER: Marker = Marker {
    purpose: Purpose::Local,
    capabilities: Capabilities::READS,
    proof: *b"0123456789abcdef",
};
const MARKED: HelloParams = HelloParams { marker: Some(MARKER), ..PARAMS };

fn hello(params: HelloParams, source: &str, destination: &str) -> Hello {
    Hello { params, source: source.parse().unwrap(), destination: destination.parse().unwrap() }
}

fn example(params: HelloParams) -> Hello {
    hello(params, "192.0.2.1:40000", "192.0.2.2")
}

fn hello_bytes() -> Vec<u8> {
    let fields = "00 00 00 40 00 00 00 5c  00 00 00 00 00 00 00 00
                  22 40 00 01 00 00 80 10  00 00 80 10 9c 40 00 00
                  00 00 00 00 00 00 00 00  00 00 00 00 c0 00 02 01
                  00 00 00 00 00 00 00 00  00 00 00 00 c0 00 02 02";
    [hex(fields), vec![0; 28]].concat()
}

fn ack_bytes() -> Vec<u8> {
    let fields = "01 00 00 40 00 00 00 c4  00 00 00 00 00 00 00 00
                  22 00 00 01 00 00 80 10";
    [hex(fields), vec![0; 172]].concat()
}

fn marked(message: &[u8]) -> Vec<u8> {
    with(message, 64, b"RS\0\0\x01\x01\0\x01\0\0dp0123456789abcdef")
}

/// Changes the same field of a marked Hello and HelloAck, which must then be judged alike.
fn both_with(offset: usize, field: &[u8]) -> Result<HelloParams, Violation> {
    let hello = Hello::parse(&with(&marked(&hello_bytes()), offset, field));
    let ack = HelloParams::parse_ack(&with(&marked(&ack_bytes()), offset, field));
    assert_eq!(hello.map(|hello| hello.params), ack);
    ack
}

#[test]
fn hello_example() {
    assert_eq!(example(PARAMS).emit()[..], hello_bytes());
    assert_eq!(Hello::parse(&hello_bytes()), Ok(example(PARAMS)));
}

#[test]
fn hello_ack_example() {
    assert_eq!(PARAMS.emit_ack()[..], ack_bytes());
    assert_eq!(HelloParams::parse_ack(&ack_bytes()), Ok(PARAMS));
}

#[test]
fn ipv6_hello() {
    let addresses = "20 01 0d b8 00 00 00 00  00 00 00 00 00 00 00 01
                     20 01 0d b8 00 00 00 00  00 00 00 00 00 00 00 02";
    let bytes = with(&with(&hello_bytes(), 17, &[0x60]), 32, &hex(addresses));
    let hello = hello(PARAMS, "[2001:db8::1]:40000", "2001:db8::2");
    assert_eq!(hello.emit()[..], bytes);
    assert_eq!(Hello::parse(&bytes), Ok(hello));
}

#[test]
fn special_addresses_keep_their_family() {
    for (source, destination) in
        [("[::1]:1", "::1"), ("[::]:0", "::"), ("0.0.0.1:65535", "0.0.0.0")]
    {
        let hello = hello(MARKED, source, destination);
        assert_eq!(Hello::parse(&hello.emit()), Ok(hello));
    }
}

#[test]
fn marker_layout() {
    assert_eq!(example(MARKED).emit()[..], marked(&hello_bytes()));
    assert_eq!(MARKED.emit_ack()[..], marked(&ack_bytes()));
    assert_eq!(both_with(64, b"RS"), Ok(MARKED));
}

#[test]
fn half_a_marker_is_none() {
    assert_eq!(both_with(64, b"rs"), Ok(PARAMS));
    assert_eq!(both_with(74, b"DP"), Ok(PARAMS));
    assert_eq!(both_with(68, &[0]), Ok(PARAMS));
}

#[test]
fn later_markers_are_understood() {
    assert_eq!(both_with(68, &[200]), Ok(MARKED));
    let marker = both_with(70, &[0xff, 0xff]).unwrap().marker.unwrap();
    assert!(marker.capabilities.has(Capabilities::READS));
}

#[test]
fn an_unknown_purpose_is_refused() {
    assert_eq!(both_with(69, &[0xff]), Err(Violation::Field));
}

#[test]
fn only_known_peers_are_sent_src_avail() {
    let reads = |params, ofed| Peer::new(&params, ofed, Span(0)).has(Capabilities::READS);
    let unable = both_with(70, &[0, 0]).unwrap();
    assert!(reads(MARKED, false) && reads(PARAMS, true));
    assert!(!reads(PARAMS, false) && !reads(unable, true));
}

#[test]
fn versions() {
    for version in 0..=u8::MAX {
        let expected =
            if matches!(version >> 4, 1 | 2) { Ok(MARKED) } else { Err(Violation::Version) };
        assert_eq!(both_with(16, &[version]), expected);
    }
}

#[test]
fn early_ofed_is_accepted() {
    assert_eq!(both_with(4, &[0; 4]), Ok(MARKED));
    assert_eq!(HelloParams::parse_ack(&with(&ack_bytes(), 19, &[0])), Ok(PARAMS));
}

#[test]
fn hints_and_padding_are_ignored() {
    let hinted = with(&with(&hello_bytes(), 17, &[0x43]), 20, &[0; 4]);
    assert_eq!(Hello::parse(&[hinted, vec![0xff; 100]].concat()), Ok(example(PARAMS)));
}

#[test]
fn each_is_refused_as_the_other() {
    assert_eq!(Hello::parse(&ack_bytes()), Err(Violation::Type));
    assert_eq!(HelloParams::parse_ack(&hello_bytes()), Err(Violation::Type));
}

#[test]
fn truncation_is_refused() {
    for len in 0..hello_bytes().len() {
        assert_eq!(Hello::parse(&hello_bytes()[..len]), Err(Violation::Length));
        assert_eq!(HelloParams::parse_ack(&ack_bytes()[..len]), Err(Violation::Length));
    }
}

#[test]
fn too_few_credits_are_refused() {
    assert_eq!(both_with(2, &[0, 2]), Err(Violation::Field));
    assert_eq!(both_with(2, &[0, 3]), Ok(HelloParams { credits: 3, ..MARKED }));
}

#[test]
fn too_small_buffers_are_refused() {
    for (buffer_size, expected) in [(36, Err(Violation::Field)), (37, Ok(37))] {
        let params = HelloParams { buffer_size, ..PARAMS };
        let hello = Hello::parse(&example(params).emit());
        assert_eq!(hello.map(|hello| hello.params.buffer_size), expected);
        assert_eq!(HelloParams::parse_ack(&params.emit_ack()).map(|ack| ack.buffer_size), expected);
    }
}

#[test]
fn a_hello_needs_room_for_an_advertisement() {
    assert_eq!(Hello::parse(&with(&hello_bytes(), 19, &[0])), Err(Violation::Field));
}

#[test]
fn other_ip_versions_are_refused() {
    for version in (0..16).filter(|version| ![4, 6].contains(version)) {
        assert_eq!(Hello::parse(&with(&hello_bytes(), 17, &[version << 4])), Err(Violation::Field));
    }
}

#[test]
fn ipv4_in_ipv6_is_refused() {
    for (source, destination) in [("[::ffff:192.0.2.1]:1", "::1"), ("[::1]:1", "::ffff:192.0.2.2")]
    {
        assert_eq!(Hello::parse(&hello(PARAMS, source, destination).emit()), Err(Violation::Field));
    }
}
