// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The sending half: one advertisement at a time, and how long to wait for it.
//!
//! TCP would have buffered the bytes, so a peer that is not reading must not hold the sender for
//! long. An advertisement that makes no progress is cancelled and its bytes are copied. Each such
//! miss doubles both the bytes copied before the next try and the patience for it.

use super::super::error::Violation;
use super::super::time::{Instant, Span};
use super::super::wire::Sequence;

const MIN_PATIENCE: Span = Span::millis(10);
const MAX_PATIENCE: Span = Span::millis(500);
/// Patience is this many times what an advertisement lately took, or at first the handshake.
const PATIENCE_FACTOR: u64 = 4;
/// How long a cancel may go unanswered. It outlasts the transport's retries.
const CANCEL_LIMIT: Span = Span::seconds(60);
const MIN_BACKOFF: usize = 128 << 10;
const MAX_BACKOFF: usize = 64 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Cancel {
    No,
    Due,
    Sent,
}

enum State<P> {
    Idle,
    /// Waiting for earlier Data to leave. The peer knows nothing.
    Queued(P),
    /// The peer may read `left` more bytes.
    Open {
        left: u32,
        sequence: Sequence,
        cancel: Cancel,
    },
    /// The peer has finished. The key is to be revoked.
    Settled {
        cancelled: bool,
    },
    Revoking,
    /// The pages are released, and their call has yet to learn it.
    Returned,
}

/// What the deadline meant.
pub(in super::super) enum Expiry {
    Withdrawn,
    PeerIsStuck,
}

pub(in super::super) struct Lender<P> {
    state: State<P>,
    /// The bytes of the current advertisement that the peer has.
    taken: usize,
    started: Instant,
    /// When it last made progress, or was cancelled.
    progressed: Instant,
    patience: Span,
    /// Bytes to copy before advertising again.
    backoff: usize,
    next_backoff: usize,
    has_advertised: bool,
}

impl<P> Lender<P> {
    pub(in super::super) fn new() -> Self {
        Self {
            state: State::Idle,
            taken: 0,
            started: Instant(0),
            progressed: Instant(0),
            patience: MIN_PATIENCE,
            backoff: 0,
            next_backoff: MIN_BACKOFF,
            has_advertised: false,
        }
    }

    /// Learns how long an exchange with the peer takes. Patience rises at once and falls slowly.
    pub(in super::super) fn measure(&mut self, took: Span) {
        let decayed = Span(self.patience.0.saturating_sub(self.patience.0 / 8));
        self.patience = took.times(PATIENCE_FACTOR).max(decayed).clamp(MIN_PATIENCE, MAX_PATIENCE);
    }

    pub(in super::super) fn is_willing(&self) -> bool {
        matches!(self.state, State::Idle) && self.backoff == 0
    }

    pub(in super::super) fn copied(&mut self, count: usize) {
        self.backoff = self.backoff.saturating_sub(count);
    }

    pub(in super::super) fn is_queued(&self) -> bool {
        matches!(self.state, State::Queued(_))
    }

    pub(in super::super) fn is_returned(&self) -> bool {
        matches!(self.state, State::Returned)
    }

    /// Whether bytes are offered that the peer may yet take.
    pub(in super::super) fn is_offering(&self) -> bool {
        matches!(self.state, State::Queued(_) | State::Open { .. })
    }

    /// Whether a cancel is sent and not answered.
    pub(in super::super) fn awaits_answer(&self) -> bool {
        matches!(self.state, State::Open { cancel: Cancel::Sent, .. })
    }

    /// Whether only the device stands between a call and its pages.
    pub(in super::super) fn awaits_device(&self) -> bool {
        matches!(self.state, State::Settled { .. } | State::Revoking)
    }

    pub(in super::super) fn lend(&mut self, pages: P, now: Instant) {
        self.state = State::Queued(pages);
        (self.taken, self.started, self.progressed) = (0, now, now);
    }

    /// Notes that the peer is taking the Data ahead of the advertisement.
    pub(in super::super) fn queue_moved(&mut self, now: Instant) {
        if self.is_queued() {
            self.progressed = now;
        }
    }

    /// Takes the pages for exposing. [`Self::opened`] or [`Self::back_off`] follows.
    pub(in super::super) fn take_pages(&mut self) -> Option<P> {
        match core::mem::replace(&mut self.state, State::Returned) {
            State::Queued(pages) => Some(pages),
            other => {
                self.state = other;
                None
            }
        }
    }

    pub(in super::super) fn opened(
        &mut self,
        len: u32,
        payload: usize,
        sequence: Sequence,
        now: Instant,
    ) {
        self.progressed = now;
        self.taken = payload;
        self.has_advertised = true;
        self.state = match len.saturating_sub(payload as u32) {
            0 => State::Settled { cancelled: false },
            left => State::Open { left, sequence, cancel: Cancel::No },
        };
    }

    pub(in super::super) fn back_off(&mut self) {
        self.backoff = self.next_backoff;
        self.next_backoff = self.next_backoff.saturating_mul(2).min(MAX_BACKOFF);
    }

    /// Asks for the pages back.
    pub(in super::super) fn withdraw(&mut self, now: Instant) {
        match &mut self.state {
            State::Queued(_) => self.state = State::Returned,
            State::Open { cancel: cancel @ Cancel::No, .. } => {
                *cancel = Cancel::Due;
                self.progressed = now;
            }
            _ => {}
        }
    }

    /// Whether to send SrcAvailCancel now.
    pub(in super::super) fn take_cancel(&mut self) -> bool {
        let State::Open { cancel: cancel @ Cancel::Due, .. } = &mut self.state else {
            return false;
        };
        *cancel = Cancel::Sent;
        true
    }

    /// Takes the peer's RdmaRdCompl.
    pub(in super::super) fn read(
        &mut self,
        count: u32,
        acknowledged: Sequence,
        now: Instant,
    ) -> Result<(), Violation> {
        let State::Open { left, sequence, cancel } = &mut self.state else {
            return Err(Violation::OutOfTurn);
        };
        if !acknowledged.covers(*sequence) {
            return Err(Violation::OutOfTurn);
        }
        *left = left.checked_sub(count).ok_or(Violation::Overrun)?;
        self.taken = self.taken.saturating_add(count as usize);
        // Once it is cancelled, a trickle of reports must not hold the call for ever.
        if count > 0 && *cancel == Cancel::No {
            self.progressed = now;
        }
        if *left == 0 {
            self.state = State::Settled { cancelled: *cancel == Cancel::Sent };
            self.next_backoff = MIN_BACKOFF;
            self.measure(now.since(self.started));
        }
        Ok(())
    }

    /// Takes the peer's SendSm. OFED may send one for an advertisement that is over already.
    pub(in super::super) fn declined(
        &mut self,
        acknowledged: Sequence,
        marked: bool,
    ) -> Result<(), Violation> {
        match self.state {
            State::Open { sequence, .. } if acknowledged.covers(sequence) => {
                self.state = State::Settled { cancelled: true };
                self.back_off();
                Ok(())
            }
            _ if self.has_advertised && !marked => Ok(()),
            _ => Err(Violation::OutOfTurn),
        }
    }

    /// Whether to revoke the key now, and if so whether the advertisement was cut short.
    pub(in super::super) fn take_revocation(&mut self) -> Option<bool> {
        let State::Settled { cancelled } = self.state else { return None };
        self.state = State::Revoking;
        Some(cancelled)
    }

    /// Notes that the link has released the pages.
    pub(in super::super) fn released(&mut self) {
        if !matches!(self.state, State::Idle) {
            self.state = State::Returned;
        }
    }

    /// The bytes that the peer took, once the pages are released.
    pub(in super::super) fn collect(&mut self) -> Option<usize> {
        self.is_returned().then(|| {
            self.state = State::Idle;
            self.taken
        })
    }

    pub(in super::super) fn deadline(&self) -> Option<Instant> {
        match self.state {
            State::Queued(_) | State::Open { cancel: Cancel::No, .. } => {
                Some(self.progressed.after(self.patience))
            }
            State::Open { .. } => Some(self.progressed.after(CANCEL_LIMIT)),
            _ => None,
        }
    }

    pub(in super::super) fn expire(&mut self, now: Instant) -> Expiry {
        match self.state {
            State::Queued(_) => self.back_off(),
            // The sink may be reading. If it is not, its SendSm backs us off.
            State::Open { cancel: Cancel::No, .. } => {}
            _ => return Expiry::PeerIsStuck,
        }
        self.patience = self.patience.times(2).min(MAX_PATIENCE);
        self.withdraw(now);
        Expiry::Withdrawn
    }
}
