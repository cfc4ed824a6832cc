// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Our SinkAvail: a waiting reader's pages, for the peer to write to.
//!
//! While the reader is of the kind that would invite it, every message says so with REQ_PIPE, and
//! the peer holds bulk back. So that wish must be taken back as soon as it will not be met.

use super::super::config::Config;
use super::super::error::Violation;
use super::super::link::Window;
use super::super::time::{Instant, Span};
use super::pacing::{Backoff, Expiry, Patience, CANCEL_LIMIT};
use super::Cancel;

/// So many invitations in a row that bring little cause a backoff. Fewer may be headers.
const POOR_RESULTS: u8 = 3;

#[derive(Clone, Copy, Hash)]
enum State {
    Idle,
    Open {
        window: Window,
        len: u32,
        cancel: Cancel,
    },
    /// The peer has finished. The key is to be revoked.
    Settled(Window),
    /// The link has the pages until the window is revoked, or it is destroyed.
    Revoking,
    /// The pages are released, and their call has yet to learn it.
    Returned,
}

#[derive(Hash)]
pub(in super::super) struct Invitation {
    state: State,
    /// When it was made, or cancelled.
    since: Instant,
    landed: u32,
    /// More bytes than this make it worth its cost.
    worthwhile: usize,
    poor_results: u8,
    /// NonDiscards: the messages with payload that retired no SinkAvail.
    non_discards: u32,
    wished: bool,
    /// REQ_PIPE, as we last gave it.
    told: bool,
    patience: Patience,
    backoff: Backoff,
}

impl Invitation {
    pub(in super::super) fn new(config: &Config) -> Self {
        Self {
            state: State::Idle,
            since: Instant(0),
            landed: 0,
            worthwhile: 0,
            poor_results: 0,
            non_discards: 0,
            wished: false,
            told: false,
            patience: Patience::new(config),
            backoff: Backoff::new(config),
        }
    }

    pub(in super::super) fn measure(&mut self, took: Span) {
        self.patience.measure(took);
    }

    pub(in super::super) fn is_wished(&self) -> bool {
        self.wished
    }

    /// Judges the reader by its latest call.
    pub(in super::super) fn wish(&mut self, would_invite: bool) {
        self.wished = would_invite && self.backoff.is_over();
    }

    /// Stops wishing for some time.
    pub(in super::super) fn back_off(&mut self) {
        self.backoff.miss();
        self.wished = false;
    }

    /// REQ_PIPE, for a message that is about to be sent.
    pub(in super::super) fn tell(&mut self) -> bool {
        self.told = self.wished;
        self.told
    }

    /// Whether the peer counts on a wish that is over.
    pub(in super::super) fn is_misleading(&self) -> bool {
        self.told && !self.wished
    }

    pub(in super::super) fn passed(&mut self, count: usize) {
        self.backoff.pass(count);
    }

    pub(in super::super) fn is_at_rest(&self) -> bool {
        matches!(self.state, State::Idle)
    }

    pub(in super::super) fn is_open(&self) -> bool {
        matches!(self.state, State::Open { .. })
    }

    pub(in super::super) fn is_returned(&self) -> bool {
        matches!(self.state, State::Returned)
    }

    /// Whether only the device stands between a call and its pages.
    pub(in super::super) fn awaits_device(&self) -> bool {
        matches!(self.state, State::Settled(_) | State::Revoking)
    }

    pub(in super::super) fn is_spent(&self, window: Window) -> bool {
        matches!(self.state, State::Settled(own) if own == window)
    }

    /// Notes the window of a call's pages, and returns NonDiscards for its SinkAvail.
    pub(in super::super) fn open(
        &mut self,
        window: Window,
        len: u32,
        worthwhile: usize,
        now: Instant,
    ) -> u32 {
        self.state = State::Open { window, len, cancel: Cancel::No };
        (self.since, self.worthwhile) = (now, worthwhile);
        self.non_discards
    }

    /// Notes that a link which is broken has kept a call's pages.
    pub(in super::super) fn lose(&mut self) {
        self.state = State::Revoking;
    }

    /// Asks for the pages back.
    pub(in super::super) fn withdraw(&mut self, now: Instant) {
        if let State::Open { cancel: cancel @ Cancel::No, .. } = &mut self.state {
            (*cancel, self.since) = (Cancel::Due, now);
        }
    }

    /// Whether to send SinkAvailCancel now.
    pub(in super::super) fn take_cancel(&mut self) -> bool {
        match &mut self.state {
            State::Open { cancel, .. } => cancel.take(),
            _ => false,
        }
    }

    /// Ends it, if it is open. Returns whether it was.
    pub(in super::super) fn void(&mut self) -> bool {
        let State::Open { window, .. } = self.state else { return false };
        self.state = State::Settled(window);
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
    /// to wait, and says nothing of what the next will bring.
    pub(in super::super) fn heard_payload(&mut self, bulk: bool) {
        if !self.void() {
            self.non_discards = self.non_discards.wrapping_add(1);
        } else if !bulk {
            self.judge(0);
        }
    }

    /// Takes the peer's RdmaWrCompl.
    pub(in super::super) fn written(&mut self, count: u32, now: Instant) -> Result<(), Violation> {
        let State::Open { len, cancel, .. } = self.state else { return Err(Violation::OutOfTurn) };
        if count > len {
            return Err(Violation::Overrun);
        }
        if cancel == Cancel::No {
            self.patience.measure(now.since(self.since));
        }
        self.landed = count;
        self.void();
        self.judge(count as usize);
        Ok(())
    }

    /// Takes the peer's SinkCancelAck.
    pub(in super::super) fn acknowledged(&mut self) -> Result<(), Violation> {
        if !matches!(self.state, State::Open { cancel: Cancel::Sent, .. }) {
            return Err(Violation::OutOfTurn);
        }
        self.void();
        self.judge(0);
        Ok(())
    }

    /// The window to revoke now.
    pub(in super::super) fn take_revocation(&mut self) -> Option<Window> {
        let State::Settled(window) = self.state else { return None };
        self.state = State::Revoking;
        Some(window)
    }

    /// Notes that the link has released the pages.
    pub(in super::super) fn released(&mut self) {
        if !matches!(self.state, State::Idle) {
            self.state = State::Returned;
        }
    }

    /// The bytes that landed in a call's pages, once those are released.
    pub(in super::super) fn collect(&mut self) -> Option<usize> {
        self.is_returned().then(|| {
            self.state = State::Idle;
            core::mem::take(&mut self.landed) as usize
        })
    }

    pub(in super::super) fn deadline(&self) -> Option<Instant> {
        let State::Open { cancel, .. } = self.state else { return None };
        Some(self.since.after(if cancel == Cancel::No { self.patience.span } else { CANCEL_LIMIT }))
    }

    pub(in super::super) fn expire(&mut self, now: Instant) -> Expiry {
        if !matches!(self.state, State::Open { cancel: Cancel::No, .. }) {
            return Expiry::PeerIsStuck;
        }
        self.patience.ran_out();
        self.wished = false;
        self.withdraw(now);
        Expiry::Withdrawn
    }
}
