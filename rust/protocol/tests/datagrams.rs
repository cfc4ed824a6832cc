// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The headers of datagrams, byte for byte, and the life of a lease.

use sdp_protocol::datagram::*;
use sdp_protocol::{Instant, Span};
use std::ops::{Deref, DerefMut};

const CONTACT: Contact = Contact { queue_pair: 0x12_3456, cookie: Cookie(0xa1a2_a3a4_a5a6_a7a8) };
const CONTACT_BYTES: &[u8] = b"\0\x12\x34\x56\xa1\xa2\xa3\xa4\xa5\xa6\xa7\xa8";
const OTHER: Contact = Contact { queue_pair: 77, cookie: Cookie(7) };

#[test]
fn headers_over_udp() {
    let cookie = b"\0\0\0\0\0\0\x01\x02";
    for (header, operation, rest) in [
        (UdpHeader::Data, 0, vec![]),
        (UdpHeader::Hail, 1, vec![]),
        (UdpHeader::Control(Control::Request), 2, vec![0; 20]),
        (UdpHeader::Control(Control::Offer(CONTACT)), 3, [CONTACT_BYTES, &[0; 8]].concat()),
        (
            UdpHeader::Control(Control::Receipt(CONTACT, Cookie(258))),
            5,
            [CONTACT_BYTES, cookie].concat(),
        ),
        (UdpHeader::Control(Control::Withdrawal(Cookie(258))), 6, [&[0; 12][..], cookie].concat()),
    ] {
        let expected = [b"SDPd\x01", &[operation, 0, 0][..], &rest].concat();
        let mut bytes = vec![0xee; header.wire_len()];
        header.emit(&mut bytes);
        assert_eq!((&bytes, UdpHeader::parse(&expected)), (&expected, Some(header)));
        assert_eq!(UdpHeader::is_control(&bytes[..UDP_HEADER_LEN]), !rest.is_empty());
        assert!((0..bytes.len()).all(|len| UdpHeader::parse(&bytes[..len]).is_none()));
    }
}

#[test]
fn headers_of_ud_sends() {
    let v6 = b"\x20\x01\x0d\xb8\0\0\0\0\0\0\0\0\0\0\0\x01";
    for (kind, source, start, ip) in [
        (Kind::Data, "192.0.2.1:258", b"SDPd\x01\0\x04\0", &[192, 0, 2, 1][..]),
        (Kind::Probe, "[2001:db8::1]:258", b"SDPd\x01\x04\x06\0", v6),
    ] {
        let header =
            UdHeader { kind, source: source.parse().unwrap(), port: 772, cookie: CONTACT.cookie };
        let mut bytes = vec![0xee; UdHeader::wire_len(header.source.ip())];
        header.emit(&mut bytes);
        assert_eq!(bytes, [start, &[1, 2, 3, 4][..], &CONTACT_BYTES[4..], ip].concat());
        assert!((0..bytes.len()).all(|len| UdHeader::parse(&bytes[..len]).is_none()));
        bytes.push(9);
        assert_eq!(UdHeader::parse(&bytes), Some((header, &[9][..])));
    }
    let source = "[::ffff:192.0.2.1]:1".parse().unwrap();
    let mut mapped = [0; 36];
    UdHeader { kind: Kind::Data, source, port: 1, cookie: Cookie(1) }.emit(&mut mapped);
    assert_eq!(UdHeader::parse(&mapped), None);
}

#[test]
fn no_contact_names_a_queue_pair_of_the_fabric() {
    for (queue_pair, is_valid) in
        [(0, false), (1, false), (2, true), (0xff_fffe, true), (0xff_ffff, false), (1 << 24, false)]
    {
        assert_eq!(Contact::parse(&Contact { queue_pair, ..CONTACT }.emit()).is_some(), is_valid);
    }
}

#[test]
fn origins() {
    let (source, destination) = ([192, 0, 2, 1], [192, 0, 2, 2]);
    let expected = Origin {
        source: source.into(),
        destination: destination.into(),
        hop_limit: 9,
        traffic_class: 0x28,
    };
    let v4 = [&[0xee; 20][..], &[0x45, 0x28, 0, 0, 0, 0, 0, 0, 9, 17, 0, 0], &source, &destination];
    assert_eq!(Origin::parse(Network::Ipv4, &v4.concat()), Some(expected));
    // RoCE's first version.
    let mapped = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff];
    let grh = [&[0x62, 0x80, 0, 0, 0, 0, 0x1b, 9][..], &mapped, &source, &mapped, &destination];
    assert_eq!(Origin::parse(Network::Ipv6, &grh.concat()), Some(expected));
    assert_eq!(Origin::parse(Network::Ipv4, &[]), None);
}

struct Entries(Vec<Destination<&'static str>>);

impl Default for Entries {
    fn default() -> Self {
        Self(Vec::with_capacity(8))
    }
}

impl Deref for Entries {
    type Target = [Destination<&'static str>];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Entries {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

/// There is memory for eight.
impl Slots<Destination<&'static str>> for Entries {
    fn try_insert(&mut self, index: usize, value: Destination<&'static str>) -> Option<()> {
        (self.0.len() < 8).then(|| self.0.insert(index, value))
    }

    fn keep(&mut self, keep: impl FnMut(&mut Destination<&'static str>) -> bool) {
        self.0.retain_mut(keep);
    }
}

fn at(millis: u64) -> Instant {
    Instant(millis * 1000)
}

fn route(port: u16) -> Route {
    Route { peer: ([192, 0, 2, 2], port).into(), local: [192, 0, 2, 1].into() }
}

/// Runs a case on a destination whose lease began at 0.
fn leased(case: impl FnOnce(&mut Destination<&'static str>)) {
    let mut table = Table::<Entries>::default();
    let entry = table.enter(&route(1), 1, at(0)).unwrap();
    assert!(entry.sending(at(0)) && !entry.has_answered());
    assert_eq!(entry.offered(CONTACT, at(0)), Next::Resolve);
    entry.resolved(Some("path"));
    assert_eq!(entry.probe(at(0)), Some((&"path", CONTACT)));
    assert_eq!(entry.lease(at(0)), None);
    entry.received(CONTACT);
    assert_eq!(entry.lease(at(0)), Some((&"path", CONTACT)));
    case(entry);
}

/// When a sender that sends every millisecond asks, if nobody answers.
fn requests(entry: &mut Destination<&'static str>, millis: std::ops::Range<u64>) -> Vec<u64> {
    millis.filter(|&now| entry.sending(at(now))).collect()
}

#[test]
fn a_busy_sender_renews_each_second_and_never_lapses() {
    leased(|entry| {
        for now in 1..10_000 {
            assert!(entry.lease(at(now)).is_some());
            assert_eq!(entry.sending(at(now)), now % 1000 == 0);
            if now % 1000 == 0 {
                assert_eq!(entry.offered(CONTACT, at(now)), Next::Probe);
                entry.probe(at(now));
                entry.received(CONTACT);
            }
        }
    });
}

#[test]
fn an_unanswered_sender_goes_back_to_udp_and_asks_ever_less() {
    leased(|entry| {
        assert_eq!(requests(entry, 0..2000), [1000, 1200, 1400, 1600, 1800]);
        assert!(entry.lease(at(1999)).is_some() && entry.lease(at(2000)).is_none());
        assert_eq!(requests(entry, 2000..12_000), [2000, 2200, 2600, 3400, 5000, 8200, 11_400]);
        assert_eq!(entry.offered(CONTACT, at(12_000)), Next::Resolve);
    });
}

#[test]
fn a_slow_sender_stays_on_udp_and_asks_nothing() {
    leased(|entry| {
        assert!((1..5).all(|step| !entry.sending(at(2000 * step))));
        assert!(entry.sending(at(9999)));
    });
}

#[test]
fn a_restarted_peer_ends_the_lease_at_the_next_renewal() {
    leased(|entry| {
        assert!(entry.sending(at(1000)));
        assert_eq!(entry.offered(OTHER, at(1000)), Next::Resolve);
        assert_eq!(entry.lease(at(1000)), None);
        entry.probe(at(1001));
        entry.received(CONTACT);
        assert_eq!(entry.lease(at(1002)), None);
        entry.received(OTHER);
        assert_eq!(entry.lease(at(3000)), Some((&"path", OTHER)));
        assert_eq!(entry.lease(at(3001)), None);
    });
}

#[test]
fn what_was_not_asked_for_changes_nothing() {
    leased(|entry| {
        assert_eq!(entry.offered(OTHER, at(1)), Next::Rest);
        entry.withdrawn(OTHER.cookie, at(1));
        entry.received(CONTACT);
        assert_eq!(entry.introduced(CONTACT, at(1)), Next::Rest);
        assert!(entry.lease(at(1999)).is_some() && entry.lease(at(2000)).is_none());
    });
}

#[test]
fn a_request_that_a_firewall_refused_takes_no_offer() {
    leased(|entry| {
        assert!(entry.sending(at(1000)));
        entry.barred();
        assert_eq!(entry.offered(CONTACT, at(1001)), Next::Rest);
        assert!(entry.lease(at(1001)).is_none() && entry.probe(at(1001)).is_none());
    });
}

#[test]
fn a_lease_ends_early() {
    leased(|entry| {
        entry.withdrawn(CONTACT.cookie, at(1));
        assert!(entry.lease(at(1)).is_none() && entry.sending(at(1)));
    });
    leased(|entry| {
        assert_eq!(entry.introduced(OTHER, at(1)), Next::Resolve);
        assert_eq!(entry.lease(at(1)), None);
    });
    leased(|entry| {
        entry.resolved(None);
        assert!(entry.lease(at(1)).is_none() && entry.probe(at(1)).is_none());
    });
    leased(|entry| {
        entry.reset();
        assert!(entry.lease(at(1)).is_none() && !entry.has_answered());
    });
}

#[test]
fn a_late_receipt_wins_only_what_is_left_of_the_lease() {
    leased(|entry| {
        entry.probe(at(500));
        entry.received(CONTACT);
        assert!(entry.lease(at(2499)).is_some() && entry.lease(at(2500)).is_none());
    });
}

#[test]
fn the_table_is_bounded_and_ages() {
    let mut table = Table::<Entries>::default();
    let mut enter =
        |port, limit| table.enter(&route(port), limit, at(0)).map(|entry| entry.route());
    assert_eq!(
        [5, 1, 3, 2, 3].map(|port| enter(port, 3).is_some()),
        [true, true, true, false, true]
    );
    assert_eq!((10..20).filter_map(|port| enter(port, 100)).count(), 5);
    table.find(&route(3)).unwrap().sending(at(20_000));
    table.age(Span::seconds(30), at(29_999));
    assert_eq!(table.all().len(), 8);
    table.age(Span::seconds(30), at(30_000));
    assert_eq!(table.all().iter().map(Destination::route).collect::<Vec<_>>(), [route(3)]);
    table.age(Span(0), at(21_999));
    assert!(table.find(&route(3)).is_some() && table.find(&route(5)).is_none());
}

fn hash(period: u64) -> u64 {
    (period + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

#[test]
fn a_cookie_holds_for_four_to_six_seconds() {
    for (given, expires) in [(0, 6000), (1999, 6000), (2000, 8000), (101_000, 106_000)] {
        let cookie = Cookie::fresh(at(given), hash);
        for now in given..given + 40_000 {
            let holds = now < expires;
            assert_eq!(cookie.expiry(at(now), hash), holds.then_some(at(expires)));
            assert_eq!(Cookie::live(at(now), hash).any(|live| live == cookie), holds);
            assert_eq!(cookie.outlasts_a_lease(at(now), hash), now + 2500 <= expires);
        }
        assert!((0..64).all(|bit| Cookie(cookie.0 ^ (1 << bit)).expiry(at(given), hash).is_none()));
    }
}
