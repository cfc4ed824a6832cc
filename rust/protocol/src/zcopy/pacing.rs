// SPDX-License-Identifier: GPL-2.0 OR MIT

//! How long to wait for the peer, and how long to go without trying after it has not come.
//!
//! TCP would have buffered the bytes, so a peer that is not reading must not hold them up for long.

use super::super::config::Config;
use super::super::time::Span;

const MAX_TIMEOUT: Span = Span::millis(500);
/// The timeout is this many times what an exchange lately took, or at first the handshake.
const TIMEOUT_FACTOR: u64 = 4;
/// How long a cancel may go unanswered. It outlasts the transport's retries.
pub(in super::super) const CANCEL_LIMIT: Span = Span::seconds(60);
/// The first backoff, in large buffers, and how often it doubles: from 128 KiB to 64 MiB.
const FIRST_BACKOFF: usize = 4;
const DOUBLINGS: u32 = 9;

/// What an advertisement's deadline meant.
pub(in super::super) enum Expiry {
    Withdrawn,
    PeerIsStuck,
}

#[derive(Hash)]
pub(super) struct AdvertTimeout {
    pub(super) span: Span,
    least: Span,
}

impl AdvertTimeout {
    pub(super) fn new(config: &Config) -> Self {
        Self { span: config.min_advert_timeout, least: config.min_advert_timeout }
    }

    /// Learns how long an exchange takes. The timeout rises at once and falls slowly.
    pub(super) fn measure(&mut self, took: Span) {
        let decayed = Span(self.span.0.saturating_sub(self.span.0 / 8));
        self.set(took.times(TIMEOUT_FACTOR).max(decayed));
    }

    pub(super) fn ran_out(&mut self) {
        self.set(self.span.times(2));
    }

    fn set(&mut self, span: Span) {
        self.span = span.min(MAX_TIMEOUT).max(self.least);
    }
}

/// The bytes that must pass before the next try. Each miss in a row doubles them.
#[derive(Hash)]
pub(super) struct Backoff {
    left: usize,
    first: usize,
    misses: u32,
}

impl Backoff {
    pub(super) fn new(config: &Config) -> Self {
        Self { left: 0, first: config.large_buffer.saturating_mul(FIRST_BACKOFF), misses: 0 }
    }

    pub(super) fn is_over(&self) -> bool {
        self.left == 0
    }

    pub(super) fn pass(&mut self, count: usize) {
        self.left = self.left.saturating_sub(count);
    }

    pub(super) fn hit(&mut self) {
        self.misses = 0;
    }

    pub(super) fn miss(&mut self) {
        self.left = self.first.saturating_mul(2usize.saturating_pow(self.misses));
        self.misses = self.misses.saturating_add(1).min(DOUBLINGS);
    }
}
