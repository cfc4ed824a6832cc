// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The life of a cookie. A new one can be had only over UDP, so a peer that the firewall has shut
//! out soon has none.
//!
//! A cookie is a keyed hash of the period in which it was given, with the end of that period's
//! number in its low bits. To its holder it is just eight bytes.

use super::super::time::{Instant, Span};
use super::header::Cookie;
use super::table::LEASE;

const PERIOD_MICROS: u64 = 2_000_000;
/// A cookie holds for the rest of its period and two more: from four seconds to six.
const PERIODS: u64 = 3;
const TAG: u64 = 3;
/// A lease runs from when its probe was sent, and its last datagram is some time on its way.
const MARGIN: Span = Span::millis(500);

impl Cookie {
    fn of_period(period: u64, hash: impl Fn(u64) -> u64) -> Self {
        Self(hash(period) & !TAG | period & TAG)
    }

    /// The one to give out now. `hash` is keyed, and covers the route besides its argument.
    pub fn fresh(now: Instant, hash: impl Fn(u64) -> u64) -> Self {
        Self::of_period(now.0 / PERIOD_MICROS, hash)
    }

    /// All that hold now.
    pub fn live(now: Instant, hash: impl Fn(u64) -> u64) -> impl Iterator<Item = Self> {
        let periods = (0..=now.0 / PERIOD_MICROS).rev().take(PERIODS as usize);
        periods.map(move |period| Self::of_period(period, &hash))
    }

    /// When it expires, if it is genuine and has not.
    pub fn expiry(self, now: Instant, hash: impl Fn(u64) -> u64) -> Option<Instant> {
        let present = now.0 / PERIOD_MICROS;
        let age = Some(present.wrapping_sub(self.0) & TAG).filter(|&age| age < PERIODS)?;
        let period = present.checked_sub(age)?;
        (self == Self::of_period(period, hash))
            .then(|| Instant(period.saturating_add(PERIODS).saturating_mul(PERIOD_MICROS)))
    }

    /// Whether it holds for as long as a lease that is won with it now.
    pub fn outlasts_a_lease(self, now: Instant, hash: impl Fn(u64) -> u64) -> bool {
        self.expiry(now, hash).is_some_and(|expiry| now.after(LEASE).after(MARGIN) <= expiry)
    }
}
