// SPDX-License-Identifier: GPL-2.0

//! The traffic by which a stream earns a queue pair, and keeps it.

use crate::base::{now, params};
use crate::protocol::upgrade::Upkeep;
use crate::protocol::{Instant, Span};
use core::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

/// Traffic that takes longer than this to add up earns nothing.
const WINDOW: Span = Span::seconds(10);

/// What a call counts for, however few its bytes are.
fn weight(threshold: u32) -> u32 {
    threshold.checked_div(params::UPGRADE_AFTER_CALLS.get()).unwrap_or(0)
}

/// It is a quarter of what earns a queue pair, so that a steady stream does not come and go.
pub(super) fn upkeep() -> Upkeep {
    let (threshold, seconds) = (params::UPGRADE_AFTER_BYTES.get(), params::UPGRADE_IDLE.get());
    Upkeep {
        period: (seconds != 0).then(|| Span::seconds(seconds.into())),
        bytes: (threshold / 4).max(1).into(),
        weight: weight(threshold).into(),
    }
}

/// What a stream has lately carried on TCP.
pub(super) struct Traffic {
    count: AtomicUsize,
    since: AtomicU64,
}

impl Traffic {
    pub(super) fn since(start: Instant) -> Self {
        Self { count: AtomicUsize::new(0), since: AtomicU64::new(start.0) }
    }

    pub(super) fn restart(&self, now: Instant) {
        self.count.store(0, Ordering::Relaxed);
        self.since.store(now.0, Ordering::Relaxed);
    }

    /// Counts a call. Returns whether the stream has become busy just now.
    #[inline(always)]
    pub(super) fn count(&self, bytes: usize) -> bool {
        let threshold = params::UPGRADE_AFTER_BYTES.get();
        let (added, threshold) = (bytes.max(weight(threshold) as usize), threshold as usize);
        let before = self.count.fetch_add(added, Ordering::Relaxed);
        before < threshold
            && before.saturating_add(added) >= threshold
            && self.is_recent(added >= threshold)
    }

    /// Begins afresh if the count has taken too long, unless the last call `was_enough`.
    #[cold]
    fn is_recent(&self, was_enough: bool) -> bool {
        let now = now();
        let is_recent =
            was_enough || now.since(Instant(self.since.load(Ordering::Relaxed))) <= WINDOW;
        if !is_recent {
            self.restart(now);
        }
        is_recent
    }

    /// What it carries in a second.
    pub(super) fn rate(&self, now: Instant) -> u64 {
        let span = now.since(Instant(self.since.load(Ordering::Relaxed)));
        span.rate(self.count.load(Ordering::Relaxed) as u64).unwrap_or(0)
    }

    pub(super) fn is_busy(&self) -> bool {
        self.count.load(Ordering::Relaxed) >= params::UPGRADE_AFTER_BYTES.get() as usize
    }
}
