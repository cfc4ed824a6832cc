// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The byte stream that a program sees, apart from the link that carries it.
//!
//! Nothing here knows of credits, modes or zero copy, which begin afresh on each link.

mod rx;
mod shutdown;
mod tx;
mod user;

pub(super) use shutdown::Shutdown;
pub use user::{Destination, Source, Urgent};

use super::link::Link;
use core::hash::{Hash, Hasher};
use rx::ReceiveQueue;
use tx::SendQueue;

/// Both directions of a stream: their offsets, the unsent and the unread bytes, the urgent mark and
/// the half-close state.
///
/// It outlives its link, until TCP has taken over what is in it. `L` only names the types of its
/// buffers.
pub(super) struct Stream<L: Link> {
    pub(super) tx: SendQueue<L>,
    pub(super) rx: ReceiveQueue<L>,
    pub(super) shutdown: Shutdown,
    snd_nxt: u64,
    rcv_nxt: u64,
}

impl<L: Link> Stream<L> {
    /// An empty stream, whose queues `link` allocates.
    pub(super) fn new(link: &mut L) -> Option<Self> {
        let (tx, rx) = (SendQueue::new(link)?, ReceiveQueue::new(link)?);
        Some(Self { tx, rx, shutdown: Shutdown::default(), snd_nxt: 0, rcv_nxt: 0 })
    }

    /// The offset of the next byte to leave, by whichever path.
    pub(super) fn snd_nxt(&self) -> u64 {
        self.snd_nxt
    }

    /// The offset of the next byte to arrive, by whichever path.
    pub(super) fn rcv_nxt(&self) -> u64 {
        self.rcv_nxt
    }

    /// Notes that bytes have left, from the send queue or without a copy.
    pub(super) fn sent(&mut self, count: usize) {
        self.snd_nxt = self.snd_nxt.wrapping_add(count as u64);
    }

    /// Notes that bytes have arrived, for the receive queue or without a copy.
    pub(super) fn received(&mut self, count: usize) {
        self.rcv_nxt = self.rcv_nxt.wrapping_add(count as u64);
    }
}

/// For the exhaustive search. The offsets follow from the rest, and are left out.
impl<L: Link<Buffer: Hash> + Hash> Hash for Stream<L> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let Self { tx, rx, shutdown, snd_nxt: _, rcv_nxt: _ } = self;
        (tx, rx, shutdown).hash(state);
    }
}
