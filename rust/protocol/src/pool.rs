// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Spare buffers, so that a busy connection allocates nothing.

use super::config::Config;
use super::error::Failure;
use super::invariant::invariant;
use super::link::Link;
use super::ring::Ring;

/// The most spares of each size.
const SMALL_SPARES: usize = 16;
const LARGE_SPARES: usize = 64;

/// Buffers come in two sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Size {
    Small,
    Large,
}

impl Size {
    pub(super) fn bytes(self, config: &Config) -> usize {
        match self {
            Self::Small => config.small_buffer,
            Self::Large => config.large_buffer,
        }
    }

    /// The smaller size that holds `bytes`, or else the larger.
    pub(super) fn fitting(bytes: usize, config: &Config) -> Self {
        if bytes <= config.small_buffer {
            Self::Small
        } else {
            Self::Large
        }
    }
}

pub(super) struct Pool<L: Link> {
    config: Config,
    small: Ring<L, L::Buffer>,
    large: Ring<L, L::Buffer>,
    /// The bytes of the buffers that it has allocated and not freed, wherever they are now.
    owned: usize,
    /// Set if that count went wrong. The timers act on it, so that `put` need not return it.
    failure: Option<Failure>,
}

impl<L: Link> Pool<L> {
    pub(super) fn new(link: &mut L, config: Config) -> Option<Self> {
        let (small, large) = (Ring::new(link, SMALL_SPARES)?, Ring::new(link, LARGE_SPARES)?);
        Some(Self { config, small, large, owned: 0, failure: None })
    }

    fn spares(&mut self, size: Size) -> &mut Ring<L, L::Buffer> {
        match size {
            Size::Small => &mut self.small,
            Size::Large => &mut self.large,
        }
    }

    pub(super) fn owned(&self) -> usize {
        self.owned
    }

    /// The spare used last, whose memory is likeliest to be cached.
    pub(super) fn take(&mut self, size: Size) -> Option<L::Buffer> {
        self.spares(size).pop_back()
    }

    pub(super) fn allocate(&mut self, link: &mut L, size: Size) -> Option<L::Buffer> {
        let buffer = link.allocate(size.bytes(&self.config))?;
        self.owned = self.owned.saturating_add(buffer.len());
        Some(buffer)
    }

    /// Keeps a buffer, or frees it if there are spares enough.
    pub(super) fn put(&mut self, buffer: L::Buffer) {
        let size = Size::fitting(buffer.len(), &self.config);
        if let Err(surplus) = self.spares(size).push(buffer) {
            self.free(surplus);
        }
    }

    pub(super) fn free(&mut self, buffer: L::Buffer) {
        match invariant!(buffer.len() <= self.owned) {
            Ok(()) => self.owned = self.owned.wrapping_sub(buffer.len()),
            Err(failure) => self.failure = Some(failure),
        }
    }

    pub(super) fn take_failure(&mut self) -> Option<Failure> {
        self.failure.take()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.small.is_empty() && self.large.is_empty()
    }

    pub(super) fn clear(&mut self) {
        while let Some(spare) = self.small.pop_back().or_else(|| self.large.pop_back()) {
            self.free(spare);
        }
    }
}
