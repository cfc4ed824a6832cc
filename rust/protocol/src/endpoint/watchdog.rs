// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Noticing that a link has gone silent, or crawls, long before its device gives up.
//!
//! While anything depends on the peer, a timer ticks four times in `Settings::failover`. It marks
//! the next message, and expects that to be acknowledged. If no tick later finds it so, the stream
//! leaves. Ticks are counted and not timed, so a host that is slow to run does not blame the link.

use super::super::error::Failure;
use super::super::link::Link;
use super::super::time::{Instant, Span};
use super::super::wire::Sequence;
use super::Endpoint;

const TICKS: u8 = 4;

#[derive(Clone, Copy, Hash)]
pub(super) struct Watch {
    pub(super) due: Instant,
    mark: Sequence,
    /// The ticks that have found the mark unacknowledged.
    misses: u8,
}

impl<L: Link> Endpoint<L> {
    /// Whether a loss on the link would hold anything up.
    fn depends_on_peer(&self) -> bool {
        let is_acknowledged = |disconn| self.credits.is_acknowledged(disconn);
        !self.kept.is_empty()
            || self.outstanding > 0
            || self.clocks.starved.is_some()
            || !self.zcopy_send.is_empty()
            || self.sink_avail.is_open()
            || self.stream.shutdown.write && !self.close.disconn.is_some_and(is_acknowledged)
    }

    fn next_tick(&self) -> Instant {
        let share = self.settings.failover.and_then(|limit| limit.0.checked_div(TICKS.into()));
        self.now.after(Span(share.unwrap_or(0)).max(self.peer.round_trip).max(Span::millis(1)))
    }

    /// Starts the timer if it is needed. The path probe has a limit of its own.
    #[inline(always)]
    pub(super) fn watch_peer(&mut self) {
        if self.resumes()
            && self.watch.is_none()
            && self.switch.has_begun()
            && self.depends_on_peer()
        {
            self.watch =
                Some(Watch { due: self.next_tick(), mark: self.credits.sent(), misses: 0 });
        }
    }

    pub(super) fn tick(&mut self) {
        let Some(watch) = self.watch.take().filter(|_| self.depends_on_peer()) else { return };
        let (mark, misses) = if self.credits.is_acknowledged(watch.mark) {
            (self.credits.sent().next(), 0)
        } else {
            (watch.mark, watch.misses.saturating_add(1))
        };
        if misses == TICKS {
            return self.fail(Failure::TimedOut);
        }
        self.owes_ping |= misses == 1;
        self.watch = Some(Watch { due: self.next_tick(), mark, misses });
    }
}
