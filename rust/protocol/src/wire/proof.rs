// SPDX-License-Identifier: GPL-2.0 OR MIT

//! How each end of a TCP connection proves, over RDMA, that it is that end.

use core::net::{IpAddr, SocketAddr};

/// What only the two ends of a TCP connection know, and anyone on the path between them.
#[derive(Clone, Copy)]
pub struct Secret {
    /// The client's address and port.
    pub client: SocketAddr,
    /// The server's.
    pub server: SocketAddr,
    /// The client's initial sequence number, and the server's.
    pub initial: (u32, u32),
    /// Which end we are. A proof names its side, so that it cannot be reflected.
    pub is_server: bool,
    /// How often the stream has moved to RDMA before. A proof is good for one move.
    pub moves: u32,
    /// What the server has asked to have covered too, or 0.
    pub salt: u64,
}

impl Secret {
    /// Two SipHash values, keyed by the sequence numbers and the count of moves, of the addresses
    /// and the queue pair that the prover speaks from.
    pub fn sign(&self, queue_pair: u32, siphash: impl Fn((u64, u64), &[u8]) -> u64) -> [u8; 16] {
        let ip = |address: SocketAddr| match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        let half = |index: u8| {
            let (client, server) = (ip(self.client), ip(self.server));
            let ports = [self.client.port().to_be_bytes(), self.server.port().to_be_bytes()];
            let fields: [&[u8]; 6] = [
                &client,
                &server,
                ports.as_flattened(),
                &queue_pair.to_be_bytes(),
                &[if self.is_server { index | 2 } else { index }],
                &self.salt.to_be_bytes(),
            ];
            let mut message = [0; 49];
            message.iter_mut().zip(fields.into_iter().flatten()).for_each(|(to, from)| *to = *from);
            let key = (u64::from(self.moves) << 32) | u64::from(self.initial.0);
            let [unsalted @ .., _, _, _, _, _, _, _, _] = &message;
            siphash((key, self.initial.1.into()), if self.salt == 0 { unsalted } else { &message })
        };
        ((u128::from(half(0)) << 64) | u128::from(half(1))).to_be_bytes()
    }
}
