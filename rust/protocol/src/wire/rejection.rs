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
    /// Others may have heard its proof. It is to ask again, with a proof that covers this too.
    Salt(u64),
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
            Some([7, salt @ ..]) => {
                salt.first_chunk().map_or(Self::Unwanted, |it| Self::Salt(u64::from_be_bytes(*it)))
            }
            _ => Self::Unwanted,
        }
    }

    /// The bytes that say so, and their count. On iWARP the first release reads no refusal that is
    /// longer than four.
    pub fn private_data(self) -> ([u8; 12], usize) {
        let (code, salt) = match self {
            Self::Unwanted => (1, None),
            Self::NoResources => (2, None),
            Self::TryAgain => (3, None),
            Self::Secured => (4, None),
            Self::Diverted => (5, None),
            Self::Drained => (6, None),
            Self::Salt(salt) => (7, Some(salt)),
        };
        let (mut bytes, tail) = ([0; 12], salt.unwrap_or(0).to_be_bytes());
        let fields = Self::MAGIC.into_iter().chain([code]).chain(tail);
        bytes.iter_mut().zip(fields).for_each(|(to, from)| *to = from);
        (bytes, if salt.is_some() { bytes.len() } else { 4 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_salt_takes_more_than_four_bytes() {
        for (rejection, expected) in [(Rejection::TryAgain, 4), (Rejection::Salt(u64::MAX - 1), 12)]
        {
            let (bytes, len) = rejection.private_data();
            assert_eq!((bytes.get(..len).map(Rejection::parse), len), (Some(rejection), expected));
        }
    }
}
