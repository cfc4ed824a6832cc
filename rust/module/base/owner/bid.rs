// SPDX-License-Identifier: GPL-2.0

//! Which of an owner's streams have the queue pairs and the memory, when those run short.
//!
//! A stream that was refused leaves its rate as a bid. One stream that is far slower then makes way,
//! and its place is kept from others like it until the bidder comes again. Races only cost a move.

use super::Owner;
use crate::protocol::{Instant, Span};
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

/// It outlasts the longest pause between a stream's tries.
const LIFE: Span = Span::seconds(20);
/// So much slower must a stream be, so that two of a kind do not take turns.
const MARGIN: u64 = 4;

/// A stream, by any number that no other has, and what it carries in a second.
#[derive(Clone, Copy)]
pub(crate) struct Bidder {
    pub(crate) stream: usize,
    pub(crate) rate: u64,
}

#[derive(Default)]
pub(super) struct Bid {
    stream: AtomicUsize,
    rate: AtomicU64,
    until: AtomicU64,
    /// Whether no stream has made way for it yet.
    is_open: AtomicBool,
}

impl Owner {
    /// Notes that a stream has found no room.
    pub(crate) fn bid(&self, bidder: Bidder, now: Instant) {
        let bid = &self.0.bid;
        if bidder.rate > 0 && !self.is_outbid(bidder, now) {
            bid.stream.store(bidder.stream, Relaxed);
            bid.rate.store(bidder.rate, Relaxed);
            bid.until.store(now.after(LIFE).0, Relaxed);
            bid.is_open.store(true, Relaxed);
        }
    }

    /// Whether a stream must leave the next place to another. It may have slowed since its own bid.
    pub(crate) fn is_outbid(&self, bidder: Bidder, now: Instant) -> bool {
        let bid = &self.0.bid;
        now.0 < bid.until.load(Relaxed)
            && bidder.stream != bid.stream.load(Relaxed)
            && bidder.rate.saturating_mul(MARGIN) < bid.rate.load(Relaxed)
    }

    /// Whether a stream is the one to give its place up.
    pub(crate) fn must_make_way(&self, bidder: Bidder, now: Instant) -> bool {
        self.is_outbid(bidder, now) && self.0.bid.is_open.swap(false, Relaxed)
    }

    /// Notes that a stream has got its place. If that was not the bidder, it will bid again.
    pub(crate) fn close_bid(&self) {
        self.0.bid.until.store(0, Relaxed);
    }
}
