// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Buffers, and how many of them the owner's memory allows.
//!
//! While the link has no memory to spare, the connection works as if its program had chosen small
//! socket buffers. So it goes on at a lower rate, and no allocation has to fail.

use super::super::error::Violation;
use super::super::link::Link;
use super::super::pool::Size;
use super::super::resize::BUFFERS_TO_GROW;
use super::Endpoint;

/// `SO_SNDBUF` and `SO_RCVBUF` while memory is short.
const SHORT_BUFFER: usize = 32 << 10;

/// What the program has chosen, and whether that is in force.
#[derive(Clone, Copy, Hash)]
pub(super) struct Allowance {
    pub(super) send_buffer: usize,
    pub(super) receive_buffer: usize,
    pub(super) is_short: bool,
}

impl<L: Link> Endpoint<L> {
    /// A spare buffer, or else a new one.
    #[inline(always)]
    pub(super) fn take_buffer(&mut self, size: Size) -> Option<L::Buffer> {
        self.pool.take(size).or_else(|| self.allocate(size))
    }

    #[inline(never)]
    fn allocate(&mut self, size: Size) -> Option<L::Buffer> {
        let buffer = self.pool.allocate(&mut self.link, size)?;
        // Only the timers end a shortage, since all that was held back must then be driven on.
        self.allowance.is_short |= !self.hold(self.posted.size());
        self.limit_buffers();
        Some(buffer)
    }

    /// Tells the link what the connection holds while it posts buffers of a size, and returns its
    /// answer. Large ones cannot be taken back, so they count from when they are promised.
    fn hold(&mut self, posted: Size) -> bool {
        let promised = posted.bytes(&self.config).saturating_mul(BUFFERS_TO_GROW);
        self.link.hold(self.pool.owned().max(promised))
    }

    /// Asks the link afresh.
    pub(super) fn review_memory(&mut self) {
        self.allowance.is_short = !self.hold(self.posted.size());
        self.limit_buffers();
    }

    /// Derives the buffer sizes that are in force.
    pub(super) fn limit_buffers(&mut self) {
        let most = if self.allowance.is_short { SHORT_BUFFER } else { usize::MAX };
        self.settings.send_buffer = self.allowance.send_buffer.min(most);
        self.settings.receive_buffer = self.allowance.receive_buffer.min(most);
    }

    /// Takes the peer's ChRcvBuf.
    pub(super) fn resize(&mut self, wanted: u32) -> Result<(), Violation> {
        let size = Size::fitting(wanted as usize, &self.config);
        let room = if self.hold(size) { self.allowance.receive_buffer } else { 0 };
        self.posted.resize(size, &self.config, room)?;
        self.hold(self.posted.size());
        Ok(())
    }
}
