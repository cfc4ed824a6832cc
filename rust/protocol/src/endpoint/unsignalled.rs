// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Sending a short answer without asking for its completion.
//!
//! In a conversation the peer's next message acknowledges ours, so the completion would tell nothing.
//! If no such message comes, a probe takes its place, as it does where a completion proves nothing.
//! The answer is no operation, so a write that follows it does not wait.

use super::super::error::Failure;
use super::super::link::Link;
use super::Endpoint;

#[derive(Default, Hash)]
pub(super) struct Unsignalled {
    /// The Sends that no operation follows. Each keeps its place in the send queue until one does.
    pub(super) count: u8,
    /// The payload of the latest, until it is known to have arrived.
    pub(super) payload: usize,
}

impl<L: Link> Endpoint<L> {
    /// Whether the next message is an answer, with nothing else of ours under way.
    #[inline(always)]
    pub(super) fn may_go_unsignalled(&self) -> bool {
        self.unsignalled.count < self.config.max_unsignalled
            && self.config.sends_are_acknowledged
            && self.on_fast_path
            && self.close.heard_payload
            && self.outstanding == 0
            && self.last_payload.is_none()
            // Its limit would count from the probe.
            && self.settings.user_timeout.is_none()
    }

    /// Posts Data that has been numbered.
    #[inline(always)]
    pub(super) fn post_unsignalled(
        &mut self,
        message: &[u8],
        payload: usize,
    ) -> Result<(), Failure> {
        self.unsignalled = Unsignalled { count: self.unsignalled.count.saturating_add(1), payload };
        (self.unconfirmed, self.clocks.completed) = (true, self.now);
        self.link.post_unsignalled(message)
    }

    /// Notes that the peer or its device has acknowledged the latest such Send, or something later.
    #[inline(always)]
    pub(super) fn confirm_unsignalled(&mut self) {
        self.unconfirmed &= core::mem::take(&mut self.unsignalled.payload) == 0;
    }
}
