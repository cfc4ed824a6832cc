// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Our SinkAvail: a waiting reader's pages, for the peer to write to.
//!
//! While the reader is of the kind that would send one, every message says so with REQ_PIPE, and
//! the peer holds bulk back. So that request must be taken back as soon as it will not be met.

use super::super::config::Config;
use super::super::error::Violation;
use super::super::link::MrId;
use super::super::time::{Instant, Span};
use super::pacing::{AdvertTimeout, Backoff, Expiry, CANCEL_LIMIT};
use super::Cancel;

/// So many SinkAvails in a row that bring little cause a backoff. Fewer may be headers.
const POOR_RESULTS: u8 = 3;

#[derive(Clone, Copy, Hash)]
enum SinkAvailState {
    Idle,
    Open {
        mr: MrId,
        len: u32,
        cancel: Cancel,
    },
    /// The peer has finished. The key is to be invalidated.
    Settled(MrId),
    /// The link has the pages until the region is invalidated, or it is destroyed.
    Invalidating,
    /// The pages are released, and their call has yet to learn it.
    Returned,
}

#[derive(Hash)]
pub(in super::super) struct SinkAvail {
    state: SinkAvailState,
    /// When it was made, or cancelled.
    since: Instant,
    landed: u32,
    /// More bytes than this make it worth its cost.
    worthwhile: usize,
    poor_results: u8,
    /// NonDiscards: the messages with payload that retired no SinkAvail.
    non_discards: u32,
    requests_pipeline: bool,
    /// REQ_PIPE, as we last gave it.
    told: bool,
    timeout: AdvertTimeout,
    backoff: Backoff,
}

impl SinkAvail {
    pub(in super::super) fn new(config: &Config) -> Self {
        Self {
            state: SinkAvailState::Idle,
            since: Instant(0),
            landed: 0,
            worthwhile: 0,
            poor_results: 0,
            non_discards: 0,
            requests_pipeline: false,
            told: false,
            timeout: AdvertTimeout::new(config),
            backoff: Backoff::new(config),
        }
    }

    pub(in super::super) fn measure(&mut self, took: Span) {
        self.timeout.measure(took);
    }

    pub(in super::super) fn requests_pipeline(&self) -> bool {
        self.requests_pipeline
    }

    /// Judges the reader by its latest call.
    pub(in super::super) fn request_pipeline(&mut self, would_advertise: bool) {
        self.requests_pipeline = would_advertise && self.backoff.is_over();
    }

    /// Stops setting REQ_PIPE for some time.
    pub(in super::super) fn back_off(&mut self) {
        self.backoff.miss();
        self.requests_pipeline = false;
    }

    /// REQ_PIPE, for a message that is about to be sent.
    pub(in super::super) fn tell(&mut self) -> bool {
        self.told = self.requests_pipeline;
        self.told
    }

    /// Whether the peer counts on a REQ_PIPE that is over.
    pub(in super::super) fn is_misleading(&self) -> bool {
        self.told && !self.requests_pipeline
    }

    pub(in super::super) fn passed(&mut self, count: usize) {
        self.backoff.pass(count);
    }

    pub(in super::super) fn is_at_rest(&self) -> bool {
        matches!(self.state, SinkAvailState::Idle)
    }

    pub(in super::super) fn is_open(&self) -> bool {
        matches!(self.state, SinkAvailState::Open { .. })
    }

    pub(in super::super) fn is_returned(&self) -> bool {
        matches!(self.state, SinkAvailState::Returned)
    }

    /// Whether only the device stands between a call and its pages.
    pub(in super::super) fn awaits_device(&self) -> bool {
        matches!(self.state, SinkAvailState::Settled(_) | SinkAvailState::Invalidating)
    }

    pub(in super::super) fn is_spent(&self, mr: MrId) -> bool {
        matches!(self.state, SinkAvailState::Settled(own) if own == mr)
    }

    /// Notes the region of a call's pages, and returns NonDiscards for its SinkAvail.
    pub(in super::super) fn open(
        &mut self,
        mr: MrId,
        len: u32,
        worthwhile: usize,
        now: Instant,
    ) -> u32 {
        self.state = SinkAvailState::Open { mr, len, cancel: Cancel::No };
        (self.since, self.worthwhile) = (now, worthwhile);
        self.non_discards
    }

    /// Notes that a link which is broken has kept a call's pages.
    pub(in super::super) fn lose(&mut self) {
        self.state = SinkAvailState::Invalidating;
    }

    /// Asks for the pages back.
    pub(in super::super) fn withdraw(&mut self, now: Instant) {
        if let SinkAvailState::Open { cancel: cancel @ Cancel::No, .. } = &mut self.state {
            (*cancel, self.since) = (Cancel::Due, now);
        }
    }

    /// Whether to send SinkAvailCancel now.
    pub(in super::super) fn take_cancel(&mut self) -> bool {
        match &mut self.state {
            SinkAvailState::Open { cancel, .. } => cancel.take(),
            _ => false,
        }
    }

    /// Ends it, if it is open. Returns whether it was.
    pub(in super::super) fn void(&mut self) -> bool {
        let SinkAvailState::Open { mr, .. } = self.state else { return false };
        self.state = SinkAvailState::Settled(mr);
        true
    }

    fn judge(&mut self, brought: usize) {
        if brought > self.worthwhile {
            self.poor_results = 0;
            return self.backoff.hit();
        }
        self.poor_results = self.poor_results.saturating_add(1);
        if self.poor_results >= POOR_RESULTS {
            self.back_off();
        }
    }

    /// Notes a message with payload, which retires it. One of `bulk` was sent before the peer knew
    /// to wait, and says nothing of what the next will bring, unless the device registered too little.
    pub(in super::super) fn heard_payload(&mut self, bulk: bool) {
        let is_short = matches!(self.state, SinkAvailState::Open { len, .. } if len as usize <= self.worthwhile);
        if !self.void() {
            self.non_discards = self.non_discards.wrapping_add(1);
        } else if !bulk || is_short {
            self.judge(0);
        }
    }

    /// Takes the peer's RdmaWrCompl.
    pub(in super::super) fn written(&mut self, count: u32, now: Instant) -> Result<(), Violation> {
        let SinkAvailState::Open { len, cancel, .. } = self.state else {
            return Err(Violation::OutOfTurn);
        };
        if count > len {
            return Err(Violation::Overrun);
        }
        if cancel == Cancel::No {
            self.timeout.measure(now.since(self.since));
        }
        self.landed = count;
        self.void();
        self.judge(count as usize);
        Ok(())
    }

    /// Takes the peer's SinkCancelAck.
    pub(in super::super) fn acknowledged(&mut self) -> Result<(), Violation> {
        if !matches!(self.state, SinkAvailState::Open { cancel: Cancel::Sent, .. }) {
            return Err(Violation::OutOfTurn);
        }
        self.void();
        self.judge(0);
        Ok(())
    }

    /// The region to invalidate now.
    pub(in super::super) fn take_invalidation(&mut self) -> Option<MrId> {
        let SinkAvailState::Settled(mr) = self.state else { return None };
        self.state = SinkAvailState::Invalidating;
        Some(mr)
    }

    /// Notes that the link has released the pages.
    pub(in super::super) fn released(&mut self) {
        if !matches!(self.state, SinkAvailState::Idle) {
            self.state = SinkAvailState::Returned;
        }
    }

    /// The bytes that landed in a call's pages, once those are released.
    pub(in super::super) fn collect(&mut self) -> Option<usize> {
        self.is_returned().then(|| {
            self.state = SinkAvailState::Idle;
            core::mem::take(&mut self.landed) as usize
        })
    }

    pub(in super::super) fn deadline(&self) -> Option<Instant> {
        let SinkAvailState::Open { cancel, .. } = self.state else { return None };
        Some(self.since.after(if cancel == Cancel::No { self.timeout.span } else { CANCEL_LIMIT }))
    }

    pub(in super::super) fn expire(&mut self, now: Instant) -> Expiry {
        if !matches!(self.state, SinkAvailState::Open { cancel: Cancel::No, .. }) {
            return Expiry::PeerIsStuck;
        }
        self.timeout.ran_out();
        self.requests_pipeline = false;
        self.withdraw(now);
        Expiry::Withdrawn
    }
}
