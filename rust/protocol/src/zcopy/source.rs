// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The sender's loans: pages that go without a copy, and the SrcAvails for them.
//!
//! Either a blocking call waits for its loan, which is then the last, or the loan is *detached*:
//! the call has returned, and the pages belong to the connection. An advertisement that makes no
//! progress is cancelled. What is left of it then goes back to its call, or is copied as it is sent.

use super::super::config::Config;
use super::super::error::{Failure, Violation};
use super::super::invariant::invariant;
use super::super::link::{Access, Link, Pinned, Window};
use super::super::ring::Ring;
use super::super::time::{Instant, Span};
use super::super::wire::{Remote, Sequence, MAX_ADVERTS};
use super::loan::{Exposed, Hold, Kind, Loan};
use super::pacing::{Backoff, Expiry, Patience, CANCEL_LIMIT};
use super::Cancel;

const MAX_LOANS: usize = 32;
/// Spliced pages come 64 KiB at a time. While they wait, they gather into loans of this size.
const GATHER_LIMIT: usize = 256 << 10;

#[derive(Hash)]
pub(in super::super) struct Lender<L: Link> {
    loans: Ring<L, Loan<L::Pages>>,
    /// The bytes that detached loans have left.
    detached: usize,
    /// The bytes that the peer took of an awaited loan, until its call learns it.
    returned: Option<usize>,
    adverts: usize,
    cancel: Cancel,
    /// When the oldest advertisement's turn began.
    started: Instant,
    /// When something last made progress, or was cancelled.
    progressed: Instant,
    patience: Patience,
    backoff: Backoff,
    has_advertised: bool,
}

/// What the socket and the timers ask.
impl<L: Link> Lender<L> {
    pub(in super::super) fn new(link: &mut L, config: &Config) -> Option<Self> {
        Some(Self {
            loans: Ring::new(link, MAX_LOANS)?,
            detached: 0,
            returned: None,
            adverts: 0,
            cancel: Cancel::No,
            started: Instant(0),
            progressed: Instant(0),
            patience: Patience::new(config),
            backoff: Backoff::new(config),
            has_advertised: false,
        })
    }

    pub(in super::super) fn is_empty(&self) -> bool {
        self.loans.is_empty()
    }

    pub(in super::super) fn has_room(&self) -> bool {
        self.loans.room() > 0
    }

    /// As for the socket's buffer, a third must be free.
    pub(in super::super) fn is_writable(&self) -> bool {
        self.loans.room() >= MAX_LOANS / 3
    }

    pub(in super::super) fn detached(&self) -> usize {
        self.detached
    }

    pub(in super::super) fn is_willing(&self) -> bool {
        self.backoff.is_over()
    }

    pub(in super::super) fn is_returned(&self) -> bool {
        self.returned.is_some()
    }

    /// Whether bytes are offered that the peer may yet take.
    pub(in super::super) fn is_offering(&self) -> bool {
        !self.is_empty() && self.first().is_some()
    }

    pub(in super::super) fn is_advertising(&self) -> bool {
        self.adverts > 0
    }

    /// Whether a cancel is sent and not answered.
    pub(in super::super) fn awaits_answer(&self) -> bool {
        self.cancel == Cancel::Sent
    }

    /// Whether some loan waits for nothing but a completion.
    pub(in super::super) fn awaits_device(&self) -> bool {
        self.loans.iter().any(|loan| !loan.is_advertised())
    }

    pub(in super::super) fn patience(&self) -> Span {
        self.patience.span
    }

    pub(in super::super) fn measure(&mut self, took: Span) {
        self.patience.measure(took);
    }

    pub(in super::super) fn lengthen_patience(&mut self) {
        self.patience.ran_out();
    }

    pub(in super::super) fn copied(&mut self, count: usize) {
        self.backoff.pass(count);
    }

    /// Notes that the peer is taking what is ahead of an awaited loan.
    pub(in super::super) fn queue_moved(&mut self, now: Instant) {
        if self.adverts == 0 {
            self.progressed = now;
        }
    }

    /// Queues pages at a position of the send queue. There must be [`Self::has_room`].
    pub(in super::super) fn lend(
        &mut self,
        pages: L::Pages,
        at: u32,
        detach: bool,
        now: Instant,
    ) -> Result<(), Failure> {
        let (len, mut pages) = (pages.size(), Some(pages));
        self.queue_moved(now);
        if detach {
            self.detached = self.detached.saturating_add(len);
            let last = self.loans.back_mut().filter(|last| last.position == at && last.taken == 0);
            if let Some(Loan { hold: Hold::Pages(earlier), left: left @ ..GATHER_LIMIT, .. }) = last
            {
                pages = pages.and_then(|pages| earlier.join(pages));
                *left = earlier.size();
            }
        }
        let kind = if detach { Kind::Detached } else { Kind::Awaited };
        if let Some(hold) = pages.map(Hold::Pages) {
            let loan = Loan { kind, hold, position: at, left: len, taken: 0, uncopied: 0 };
            let pushed = self.loans.push(loan);
            invariant!(pushed.is_ok())?;
        }
        Ok(())
    }

    /// Asks for the awaited loan back.
    pub(in super::super) fn withdraw(&mut self, now: Instant) {
        let Some(loan) = self.loans.back_mut().filter(|loan| loan.kind != Kind::Detached) else {
            return;
        };
        loan.kind = Kind::Recalled;
        if loan.is_advertised() {
            self.begin_cancel(now);
        } else {
            loan.left = 0;
            self.return_awaited();
        }
    }

    /// Has the next bytes copied.
    pub(in super::super) fn back_off(&mut self, now: Instant) {
        self.backoff.miss();
        self.withdraw(now);
    }

    fn begin_cancel(&mut self, now: Instant) {
        if self.cancel == Cancel::No {
            (self.cancel, self.progressed) = (Cancel::Due, now);
        }
    }

    fn return_awaited(&mut self) {
        if self.loans.back().is_some_and(|loan| loan.kind != Kind::Detached && loan.is_over()) {
            self.returned = self.loans.pop_back().map(|loan| loan.taken);
        }
    }

    /// The bytes that the peer took of the awaited loan, once its pages are released.
    pub(in super::super) fn collect(&mut self) -> Option<usize> {
        self.returned.take()
    }

    /// Gives up what has not gone, because the connection has failed.
    pub(in super::super) fn fail(&mut self, now: Instant) {
        self.withdraw(now);
        self.detached = 0;
    }

    /// Forgets everything, because the link is gone and has released the pages that it had.
    pub(in super::super) fn abandon(&mut self) {
        let awaited = self.loans.back().filter(|loan| loan.kind != Kind::Detached);
        self.returned = self.returned.or(awaited.map(|loan| loan.taken));
        self.loans.clear();
        (self.detached, self.adverts, self.cancel) = (0, 0, Cancel::No);
    }

    pub(in super::super) fn deadline(&self) -> Option<Instant> {
        let last = self.loans.back()?;
        let writing = matches!(last.hold, Hold::Exposed(Exposed { writes: 1.., .. }));
        let waiting = self.adverts > 0 || last.kind == Kind::Awaited && last.left > 0 && !writing;
        let limit = if self.cancel == Cancel::No { self.patience.span } else { CANCEL_LIMIT };
        waiting.then(|| self.progressed.after(limit))
    }

    pub(in super::super) fn expire(&mut self, now: Instant) -> Expiry {
        match (self.adverts, self.cancel) {
            (0, _) => self.back_off(now),
            // The sink may be reading. If it is not, its SendSm backs us off.
            (_, Cancel::No) => self.begin_cancel(now),
            _ => return Expiry::PeerIsStuck,
        }
        self.patience.ran_out();
        Expiry::Withdrawn
    }
}

/// Sending. A loan is named by its index, which holds until the next [`Lender::release`].
impl<L: Link> Lender<L> {
    fn first(&self) -> Option<(usize, &Loan<L::Pages>)> {
        self.loans.iter().enumerate().find(|(_, loan)| loan.left > 0)
    }

    /// The loan that has the stream's next bytes, when the send queue is at a position.
    pub(in super::super) fn next(&self, at: u32) -> Option<usize> {
        self.first().filter(|(_, loan)| loan.position == at).map(|(index, _)| index)
    }

    /// Whether more than one advertisement could be open.
    pub(in super::super) fn has_several(&self) -> bool {
        self.loans.iter().filter(|loan| loan.left > 0).count() > 1
    }

    /// Whether a loan is out of any window, and should stay so. `worthwhile` bytes would pay for one.
    pub(in super::super) fn must_copy(&self, index: usize, worthwhile: usize) -> bool {
        self.loans.get(index).is_some_and(|loan| {
            let small = loan.kind == Kind::Detached && loan.left < worthwhile;
            matches!(loan.hold, Hold::Pages(_)) && (small || !self.is_willing())
        })
    }

    /// The loan to advertise next: `first`, or in Pipelined mode one behind those that are.
    /// With `more` to come, the last waits behind the others until it has gathered enough.
    pub(in super::super) fn unadvertised(
        &self,
        first: usize,
        several: bool,
        more: bool,
    ) -> Option<usize> {
        if self.cancel != Cancel::No || self.adverts >= if several { MAX_ADVERTS } else { 1 } {
            return None;
        }
        let position = self.loans.get(first)?.position;
        let is_covered = |loan: &Loan<L::Pages>| matches!(&loan.hold, Hold::Exposed(Exposed { advert: Some(_), rest, .. }) if rest.len as usize == loan.left);
        let (index, loan) =
            self.loans.iter().enumerate().skip(first).find(|(_, loan)| !is_covered(loan))?;
        let is_last = self.loans.get(index.saturating_add(1)).is_none();
        let gathers = more && is_last && index > first && loan.left < GATHER_LIMIT;
        // The peer may kill the key of an advertisement, which a repeated Write would still need.
        let is_fit = matches!(
            loan.hold,
            Hold::Pages(_)
                | Hold::Exposed(Exposed { advert: None, writes: 0, access: Access::Read, .. })
        );
        let ready = loan.position == position && loan.left > 0 && is_fit;
        (ready && !gathers).then_some(index)
    }

    /// Copies a loan's next bytes, unless it is in a window. Returns how many.
    pub(in super::super) fn peek(&self, index: usize, place: &mut [u8]) -> usize {
        let Some(Loan { hold: Hold::Pages(pages), taken, left, .. }) = self.loans.get(index) else {
            return 0;
        };
        let count = place.len().min(*left);
        pages.copy(*taken, place.get_mut(..count).unwrap_or_default());
        count
    }

    /// The window of a loan and what is left in it, if it has one.
    pub(in super::super) fn window(&self, index: usize) -> Option<(Window, Remote)> {
        match &self.loans.get(index)?.hold {
            Hold::Exposed(exposed) if exposed.rest.len > 0 => Some((exposed.window, exposed.rest)),
            _ => None,
        }
    }

    /// Puts a loan's pages in a window, or backs off. Returns false if it does not have them.
    pub(in super::super) fn expose(
        &mut self,
        link: &mut L,
        index: usize,
        access: Access,
        now: Instant,
    ) -> Result<bool, Failure> {
        let Some(loan) = self.loans.get_mut(index) else { return Ok(false) };
        let pages = match core::mem::replace(&mut loan.hold, Hold::Link(None)) {
            Hold::Pages(pages) => pages,
            other => {
                loan.hold = other;
                return Ok(false);
            }
        };
        match link.expose(pages, loan.taken, access, false)? {
            Ok((window, rest)) => {
                loan.hold =
                    Hold::Exposed(Exposed { window, rest, advert: None, writes: 0, access });
                if loan.kind != Kind::Detached {
                    loan.left = rest.len as usize;
                }
            }
            Err(pages) => {
                loan.hold = Hold::Pages(pages);
                self.back_off(now);
            }
        }
        Ok(true)
    }

    /// Moves on over bytes of a loan that have gone.
    pub(in super::super) fn pass(
        &mut self,
        index: usize,
        count: usize,
        copied: bool,
    ) -> Result<(), Failure> {
        let Some(loan) = self.loans.get_mut(index) else { return Ok(()) };
        let was_advertised = loan.is_advertised();
        let detached = loan.pass(count, copied)?;
        invariant!(detached <= self.detached)?;
        self.detached = self.detached.wrapping_sub(detached);
        if was_advertised && !loan.is_advertised() {
            invariant!(self.adverts > 0)?;
            self.adverts = self.adverts.wrapping_sub(1);
            if self.adverts == 0 {
                self.cancel = Cancel::No;
            }
        }
        Ok(())
    }

    /// Notes a SrcAvail, with so many bytes of payload.
    pub(in super::super) fn advertised(
        &mut self,
        index: usize,
        sequence: Sequence,
        payload: usize,
        now: Instant,
    ) -> Result<(), Failure> {
        if self.adverts == 0 {
            (self.started, self.progressed) = (now, now);
        }
        if let Some(exposed) = self.loans.get_mut(index).and_then(Loan::exposed) {
            exposed.advert = Some(sequence);
            self.adverts = self.adverts.saturating_add(1);
        }
        self.has_advertised = true;
        self.pass(index, payload, true)
    }

    /// Notes a Write of so many of a loan's bytes.
    pub(in super::super) fn began_write(
        &mut self,
        index: usize,
        count: u32,
    ) -> Result<(), Failure> {
        if let Some(exposed) = self.loans.get_mut(index).and_then(Loan::exposed) {
            exposed.writes = exposed.writes.saturating_add(1);
        }
        self.backoff.hit();
        self.pass(index, count as usize, false)
    }

    fn in_window(&mut self, window: Window) -> Option<&mut Exposed> {
        self.loans
            .find_mut(
                |loan| matches!(&loan.hold, Hold::Exposed(exposed) if exposed.window == window),
            )?
            .exposed()
    }

    /// Returns whether the window was a loan's.
    pub(in super::super) fn finished_write(
        &mut self,
        window: Window,
        now: Instant,
    ) -> Result<bool, Failure> {
        self.queue_moved(now);
        let Some(exposed) = self.in_window(window) else { return Ok(false) };
        invariant!(exposed.writes > 0)?;
        exposed.writes = exposed.writes.wrapping_sub(1);
        Ok(true)
    }

    /// Whether the window is a loan's, and has nothing left in it.
    pub(in super::super) fn is_spent(&mut self, window: Window) -> bool {
        self.in_window(window).is_some_and(|exposed| exposed.rest.len == 0)
    }

    /// Whether to send SrcAvailCancel now.
    pub(in super::super) fn take_cancel(&mut self) -> bool {
        self.cancel.take()
    }

    /// The oldest advertised loan, if a message with this MSeqAck can be about it.
    fn oldest_advert(&self, acknowledged: Sequence) -> Option<(usize, u32)> {
        let (index, loan) = self.first()?;
        let Hold::Exposed(exposed) = &loan.hold else { return None };
        acknowledged.covers(exposed.advert?).then_some((index, exposed.rest.len))
    }

    /// Takes the peer's RdmaRdCompl.
    pub(in super::super) fn read(
        &mut self,
        count: u32,
        acknowledged: Sequence,
        now: Instant,
    ) -> Result<(), Failure> {
        let (index, left) = self.oldest_advert(acknowledged).ok_or(Violation::OutOfTurn)?;
        let left = left.checked_sub(count).ok_or(Violation::Overrun)?;
        if left == 0 {
            self.backoff.hit();
            self.patience.measure(now.since(core::mem::replace(&mut self.started, now)));
        }
        self.pass(index, count as usize, false)?;
        // Once it is cancelled, a trickle of reports must not hold a call for ever.
        if count > 0 && self.cancel == Cancel::No {
            self.progressed = now;
        }
        Ok(())
    }

    /// Takes the peer's SendSm, which ends every advertisement. Returns whether it came unasked.
    /// OFED may send one for an advertisement that is over already.
    pub(in super::super) fn declined(
        &mut self,
        acknowledged: Sequence,
        marked: bool,
        now: Instant,
    ) -> Result<bool, Violation> {
        if self.oldest_advert(acknowledged).is_none() {
            return (self.has_advertised && !marked).then_some(false).ok_or(Violation::OutOfTurn);
        }
        let unasked = self.cancel != Cancel::Sent;
        self.void(now);
        self.back_off(now);
        Ok(unasked)
    }

    /// Ends every advertisement.
    pub(in super::super) fn void(&mut self, now: Instant) {
        for index in 0..self.loans.len() {
            let Some(loan) = self.loans.get_mut(index) else { break };
            if let Some(exposed) = loan.exposed() {
                exposed.advert = None;
            }
            if loan.kind == Kind::Recalled {
                loan.left = 0;
            }
        }
        (self.adverts, self.cancel, self.progressed) = (0, Cancel::No, now);
    }

    /// A window to revoke now. One that still has bytes is kept only in Pipelined mode, which needs
    /// no copy of them, and only if it could be advertised or the peer is `inviting`.
    pub(in super::super) fn take_revocation(
        &mut self,
        pipelined: bool,
        inviting: bool,
    ) -> Option<Window> {
        let keeps = pipelined && self.is_willing();
        let loan = self.loans.find_mut(|loan| {
            matches!(&loan.hold, Hold::Exposed(Exposed { advert: None, writes: 0, rest, access, .. })
                if rest.len == 0 || loan.left == 0 || !keeps || !inviting && *access != Access::Read)
        })?;
        let window = loan.exposed()?.window;
        loan.hold = Hold::Link(Some(window));
        Some(window)
    }

    /// Takes the pages of a revoked window, or hands them back if they are not a loan's.
    pub(in super::super) fn revoked(
        &mut self,
        window: Window,
        pages: L::Pages,
    ) -> Option<L::Pages> {
        let is_its =
            |loan: &Loan<L::Pages>| matches!(loan.hold, Hold::Link(Some(own)) if own == window);
        let Some(loan) = self.loans.find_mut(is_its) else { return Some(pages) };
        loan.hold = Hold::Pages(pages);
        self.return_awaited();
        None
    }

    /// Lets go of the detached loans that have gone, in their order.
    pub(in super::super) fn release(&mut self, link: &mut L) {
        while self.loans.get(0).is_some_and(Loan::is_over) {
            if let Some(Loan { hold: Hold::Pages(pages), uncopied, .. }) = self.loans.pop_front() {
                link.release(pages, uncopied);
            }
        }
    }
}
