// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The private data with which a request is refused.

/// Why we refuse a request, as our peers are told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejection {
    /// Nothing here wants it.
    Unwanted = 1,
    /// We lack the memory or the queue pair.
    NoResources = 2,
    /// The TCP connection that it names has not finished its handshake here.
    TryAgain = 3,
    /// On this side its packets are under IPsec.
    Secured = 4,
    /// On this side its packets take another way than RDMA would.
    Diverted = 5,
    /// Our device is out of service.
    Drained = 6,
}

impl Rejection {
    const MAGIC: [u8; 3] = *b"SDP";

    /// Reads a refusal's private data. Any other peer's says only that it refused.
    pub fn parse(private: &[u8]) -> Self {
        match private.strip_prefix(&Self::MAGIC) {
            Some([2, ..]) => Self::NoResources,
            Some([3, ..]) => Self::TryAgain,
            Some([4, ..]) => Self::Secured,
            Some([5, ..]) => Self::Diverted,
            Some([6, ..]) => Self::Drained,
            _ => Self::Unwanted,
        }
    }

    /// The bytes that say so.
    pub fn private_data(self) -> [u8; 4] {
        let [a, b, c] = Self::MAGIC;
        [a, b, c, self as u8]
    }
}
