// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Random choices, all from the thread's generator, which a run seeds.

use sdp_protocol::Span;

/// A probability, in percent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Chance(pub u8);

impl Chance {
    pub const NEVER: Self = Self(0);

    /// Never in most runs, and up to `most` percent in the others. A feature that is absent
    /// cannot hide the bugs of the rest.
    pub fn sometimes(most: u8) -> Self {
        Self(if one_in(3) { fastrand::u8(1..=most) } else { 0 })
    }

    pub fn happens(self) -> bool {
        self != Self::NEVER && fastrand::u8(..100) < self.0
    }
}

pub fn one_in(count: u32) -> bool {
    fastrand::u32(..count) == 0
}

pub fn pick<T: Copy>(choices: &[T]) -> T {
    choices[fastrand::usize(..choices.len())]
}

/// A number from 1 to `most`, of which every order of magnitude is as likely.
pub fn up_to(most: usize) -> usize {
    let bits = fastrand::u32(..=most.max(1).ilog2() + 1);
    fastrand::usize(1..=most.clamp(1, 1 << bits))
}

/// A time from nothing to `most`.
pub fn delay(most: Span) -> Span {
    Span(up_to(most.0 as usize + 1) as u64 - 1)
}
