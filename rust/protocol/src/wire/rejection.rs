// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The private data with which a request is refused.

/// Why we refuse a request, as our peers are told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejection {
    /// Nothing here wants it.
    Unwanted,
    /// We lack the memory or the queue pair.
    NoResources,
    /// The TCP connection that it names has not finished its handshake here.
    TryAgain,
    /// On this side its packets are under IPsec.
    Secured,
    /// On this side its packets take another way than RDMA would.
    Diverted,
    /// Our device is out of service.
    Drained,
    /// Others may have heard its proof. It is to ask again, with this added to the move's number.
    Salt(u32),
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
            Some(&[7, a, b, c, d, ..]) => Self::Salt(u32::from_be_bytes([a, b, c, d])),
            _ => Self::Unwanted,
        }
    }

    /// The bytes that say so.
    pub fn private_data(self) -> [u8; 8] {
        let (code, salt) = match self {
            Self::Unwanted => (1, 0),
            Self::NoResources => (2, 0),
            Self::TryAgain => (3, 0),
            Self::Secured => (4, 0),
            Self::Diverted => (5, 0),
            Self::Drained => (6, 0),
            Self::Salt(salt) => (7, salt),
        };
        let ([a, b, c], [d, e, f, g]) = (Self::MAGIC, salt.to_be_bytes());
        [a, b, c, code, d, e, f, g]
    }
}
