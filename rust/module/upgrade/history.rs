// SPDX-License-Identifier: GPL-2.0

//! What a stream's earlier links have added to its counts, and what their ends have added to TCP's.

use crate::base::status::{ByteCounts, Reason};

#[derive(Clone, Copy, Default)]
pub(super) struct History {
    /// The bytes that the links carried, by path.
    pub(super) rdma: ByteCounts,
    /// Those of the stream that TCP did not carry: sent, and received.
    pub(super) bypassed: (u64, u64),
    /// TCP's bytes that were nothing new of the stream: our records, and the peer's overlaps.
    pub(super) surplus: (u64, u64),
    /// What TCP had been given when the present replay began.
    pub(super) replay_began: Option<u64>,
    /// How much of the stream it had been given when the last link ended, if the stream was ending too.
    pub(super) ended: Option<u64>,
    /// The sequence number after the bytes that were last put into TCP's queue.
    pub(super) rejoined: Option<u32>,
    /// How many of the bytes that were put there are still to be read, and so not to be counted as TCP's.
    pub(super) unread: usize,
    /// Why it last left a link.
    pub(super) cause: Option<Reason>,
}
