// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The body of the fuzz target for datagram sockets.

use sdp_protocol::datagram::*;
use sdp_protocol::{Instant, Span};
use std::ops::{Deref, DerefMut};

/// The most destinations, of twice as many routes.
const LIMIT: usize = 4;

/// Takes bytes as each kind of header, and then as a list of what happens to a table.
pub fn datagram(bytes: &[u8]) {
    decode(bytes);
    play(bytes);
}

/// What is accepted must encode to the same meaning.
fn decode(bytes: &[u8]) {
    if let Some(header) = UdpHeader::parse(bytes) {
        let mut again = vec![0; header.wire_len()];
        header.emit(&mut again);
        assert_eq!((UdpHeader::parse(&again), &again[..6]), (Some(header), &bytes[..6]));
        assert!(again.len() <= bytes.len());
        assert_eq!(UdpHeader::is_control(bytes), matches!(header, UdpHeader::Control(_)));
    }
    if let Some((header, payload)) = UdHeader::parse(bytes) {
        let (mut again, len) = (bytes.to_vec(), UdHeader::wire_len(header.source.ip()));
        again[..len].fill(0xee);
        header.emit(&mut again);
        // Only the reserved byte may be ignored.
        again[7] = bytes[7];
        assert_eq!((&again[..], payload), (bytes, &bytes[len..]));
    }
    if let Some(contact) = Contact::parse(bytes) {
        assert_eq!(contact.emit(), bytes[..CONTACT_LEN]);
    }
    for origin in
        [Network::Ipv4, Network::Ipv6].into_iter().filter_map(|kind| Origin::parse(kind, bytes))
    {
        let mut header = [0; GRH_LEN];
        match origin.emit(&mut header) {
            Some((network, len)) => {
                assert_eq!(Origin::parse_header(network, &header[..len]), Some(origin))
            }
            None => assert_ne!(origin.source.is_ipv4(), origin.destination.is_ipv4()),
        }
    }
}

#[derive(Default)]
struct Entries(Vec<Destination<()>>);

impl Deref for Entries {
    type Target = [Destination<()>];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Entries {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl Slots<Destination<()>> for Entries {
    fn try_insert(&mut self, index: usize, value: Destination<()>) -> Option<()> {
        self.0.insert(index, value);
        Some(())
    }

    fn keep(&mut self, keep: impl FnMut(&mut Destination<()>) -> bool) {
        self.0.retain_mut(keep);
    }
}

/// Whatever the order of events, the table stays sorted and bounded, and a lease is only ever on
/// a contact that was probed less than [`LEASE`] ago and sent its receipt.
fn play(bytes: &[u8]) {
    let (mut table, mut now) = (Table::<Entries>::default(), Instant(0));
    let (mut probed, mut proven) = ([None; 2 * LIMIT], [None; 2 * LIMIT]);
    for step in bytes.chunks_exact(2) {
        let (index, value) = (usize::from(step[0] >> 4) % (2 * LIMIT), step[1]);
        let route =
            Route { peer: ([192, 0, 2, 2], index as u16).into(), local: [192, 0, 2, 1].into() };
        let contact =
            Contact { queue_pair: (value & 1).into(), cookie: Cookie((value & 2).into()) };
        match (step[0] & 15, table.enter(&route, LIMIT, now)) {
            (0, _) => now = now.after(Span::millis(20).times(value.into())),
            (1, _) => table.age(Span::millis(20).times(value.into()), now),
            (2, Some(entry)) => assert!(!(entry.sending(now) && entry.sending(now))),
            (3, Some(entry)) => _ = entry.offered(contact, now),
            (4, Some(entry)) => _ = entry.introduced(contact, now),
            (5, Some(entry)) => entry.resolved((value != 0).then_some(())),
            (6, Some(entry)) => entry.withdrawn(contact.cookie, now),
            (7, Some(entry)) => entry.reset(),
            (8..12, Some(entry)) => {
                probed[index] =
                    entry.probe(now).map(|(_, contact)| (contact, now)).or(probed[index]);
            }
            (_, Some(entry)) => {
                entry.received(contact);
                proven[index] = probed[index].filter(|&(to, _)| to == contact).or(proven[index]);
            }
            (_, None) => assert_eq!(table.all().len(), LIMIT),
        }
        let all = table.all();
        assert!(all.len() <= LIMIT && all.is_sorted_by(|a, b| a.route() < b.route()));
        for (entry, (_, leased)) in all.iter().filter_map(|entry| Some((entry, entry.lease(now)?)))
        {
            let (contact, since) =
                proven[usize::from(entry.route().peer.port())].expect("a receipt");
            assert!(contact == leased && now.since(since) < LEASE);
        }
    }
}
