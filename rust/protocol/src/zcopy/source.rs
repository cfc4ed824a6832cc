// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Zero-copy sends: pages that go without a copy, and the SrcAvails for them.
//!
//! Either a blocking call waits for its pinned range, which is then the last, or the range is
//! *detached*: the call has returned, and the pages belong to the connection. An advertisement that
//! makes no progress is cancelled. What is left of it then goes back to its call, or is copied as
//! it is sent.

use super::super::config::Config;
use super::super::error::{Failure, Violation};
use super::super::invariant::invariant;
use super::super::link::{Access, Link, MrId, Pinned};
use super::super::ring::Ring;
use super::super::time::{Instant, Span};
use super::super::wire::{Remote, Sequence, MAX_ADVERTS};
use super::pacing::{AdvertTimeout, Backoff, Expiry, CANCEL_LIMIT};
use super::pinned::{Hold, Kind, PinnedRange, Registered};
use super::Cancel;

const MAX_RANGES: usize = 32;
/// Spliced pages come 64 KiB at a time. While they wait, they coalesce into ranges of this size.
const COALESCE_LIMIT: usize = 256 << 10;

#[derive(Hash)]
pub(in super::super) struct ZcopySend<L: Link> {
    ranges: Ring<L, PinnedRange<L::Pages>>,
    /// The bytes that detached ranges have left.
    detached: usize,
    /// The bytes that the peer took of an awaited range, until its call learns it.
    returned: Option<usize>,
    adverts: usize,
    cancel: Cancel,
    /// When the oldest advertisement's turn began.
    started: Instant,
    /// When something last made progress, or was cancelled.
    progressed: Instant,
    timeout: AdvertTimeout,
    backoff: Backoff,
    has_advertised: bool,
}

/// What the socket and the timers ask.
impl<L: Link> ZcopySend<L> {
    pub(in super::super) fn new(link: &mut L, config: &Config) -> Option<Self> {
        Some(Self {
            ranges: Ring::new(link, MAX_RANGES)?,
            detached: 0,
            returned: None,
            adverts: 0,
            cancel: Cancel::No,
            started: Instant(0),
            progressed: Instant(0),
            timeout: AdvertTimeout::new(config),
            backoff: Backoff::new(config),
            has_advertised: false,
        })
    }

    pub(in super::super) fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    pub(in super::super) fn has_room(&self) -> bool {
        self.ranges.room() > 0
    }

    /// As for the socket's buffer, a third must be free.
    pub(in super::super) fn is_writable(&self) -> bool {
        self.ranges.room() >= MAX_RANGES / 3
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

    /// Whether some range waits for nothing but a completion.
    pub(in super::super) fn awaits_device(&self) -> bool {
        self.ranges.iter().any(|range| !range.is_advertised())
    }

    pub(in super::super) fn timeout(&self) -> Span {
        self.timeout.span
    }

    pub(in super::super) fn measure(&mut self, took: Span) {
        self.timeout.measure(took);
    }

    pub(in super::super) fn lengthen_timeout(&mut self) {
        self.timeout.ran_out();
    }

    pub(in super::super) fn copied(&mut self, count: usize) {
        self.backoff.pass(count);
    }

    /// Notes that the peer is taking what is ahead of an awaited range.
    pub(in super::super) fn queue_moved(&mut self, now: Instant) {
        if self.adverts == 0 {
            self.progressed = now;
        }
    }

    /// Queues pages at a position of the send queue. There must be [`Self::has_room`].
    pub(in super::super) fn push(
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
            let last = self.ranges.back_mut().filter(|last| last.position == at && last.taken == 0);
            if let Some(PinnedRange {
                hold: Hold::Pages(earlier),
                left: left @ ..COALESCE_LIMIT,
                ..
            }) = last
            {
                pages = pages.and_then(|pages| earlier.join(pages));
                *left = earlier.size();
            }
        }
        let kind = if detach { Kind::Detached } else { Kind::Awaited };
        if let Some(hold) = pages.map(Hold::Pages) {
            let range =
                PinnedRange { kind, hold, position: at, left: len, taken: 0, uncopied: 0, kept: 0 };
            let pushed = self.ranges.push(range);
            invariant!(pushed.is_ok())?;
        }
        Ok(())
    }

    /// Asks for the awaited range back.
    pub(in super::super) fn withdraw(&mut self, now: Instant) {
        let is_awaited = |kind| matches!(kind, Kind::Awaited | Kind::Withdrawn);
        let Some(range) = self.ranges.back_mut().filter(|range| is_awaited(range.kind)) else {
            return;
        };
        range.kind = Kind::Withdrawn;
        if range.is_advertised() {
            self.begin_cancel(now);
        } else {
            range.left = 0;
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
        if self.ranges.back().is_some_and(|range| range.kind != Kind::Detached && range.is_over()) {
            self.returned = self.ranges.pop_back().map(|range| range.taken);
        }
    }

    /// The bytes that the peer took of the awaited range, once its pages are released.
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
        let awaited = self.ranges.back().filter(|range| range.kind != Kind::Detached);
        self.returned = self.returned.or(awaited.map(|range| range.taken));
        self.ranges.clear();
        (self.detached, self.adverts, self.cancel) = (0, 0, Cancel::No);
    }

    pub(in super::super) fn deadline(&self) -> Option<Instant> {
        let last = self.ranges.back()?;
        let writing = matches!(last.hold, Hold::Registered(Registered { writes: 1.., .. }));
        let waiting = self.adverts > 0 || last.kind == Kind::Awaited && last.left > 0 && !writing;
        let limit = if self.cancel == Cancel::No { self.timeout.span } else { CANCEL_LIMIT };
        waiting.then(|| self.progressed.after(limit))
    }

    pub(in super::super) fn expire(&mut self, now: Instant) -> Expiry {
        match (self.adverts, self.cancel) {
            (0, _) => self.back_off(now),
            // The sink may be reading. If it is not, its SendSm backs us off.
            (_, Cancel::No) => self.begin_cancel(now),
            _ => return Expiry::PeerIsStuck,
        }
        self.timeout.ran_out();
        Expiry::Withdrawn
    }
}

/// Sending. A range is named by its index, which holds until the next [`ZcopySend::release`].
impl<L: Link> ZcopySend<L> {
    fn first(&self) -> Option<(usize, &PinnedRange<L::Pages>)> {
        self.ranges.iter().enumerate().find(|(_, range)| range.left > 0)
    }

    /// The range that has the stream's next bytes, when the send queue is at a position.
    pub(in super::super) fn next(&self, at: u32) -> Option<usize> {
        self.first().filter(|(_, range)| range.position == at).map(|(index, _)| index)
    }

    /// Whether more than one advertisement could be open.
    pub(in super::super) fn has_several(&self) -> bool {
        self.ranges.iter().filter(|range| range.left > 0).count() > 1
    }

    /// Whether a range is out of any region, and should stay so. `worthwhile` bytes would pay for
    /// one.
    pub(in super::super) fn must_copy(&self, index: usize, worthwhile: usize) -> bool {
        self.ranges.get(index).is_some_and(|range| {
            let small = range.kind == Kind::Detached && range.left < worthwhile;
            matches!(range.hold, Hold::Pages(_)) && (small || !self.is_willing())
        })
    }

    /// The range to advertise next: `first`, or in Pipelined mode one behind those that are.
    /// With `more` to come, the last waits behind the others until it has coalesced enough.
    pub(in super::super) fn unadvertised(
        &self,
        first: usize,
        several: bool,
        more: bool,
    ) -> Option<usize> {
        if self.cancel != Cancel::No || self.adverts >= if several { MAX_ADVERTS } else { 1 } {
            return None;
        }
        let position = self.ranges.get(first)?.position;
        let is_covered = |range: &PinnedRange<L::Pages>| match &range.hold {
            Hold::Registered(Registered { advert: Some(_), rest, .. }) => {
                rest.len as usize == range.left
            }
            _ => false,
        };
        let (index, range) =
            self.ranges.iter().enumerate().skip(first).find(|(_, range)| !is_covered(range))?;
        let is_last = self.ranges.get(index.saturating_add(1)).is_none();
        let coalesces = more && is_last && index > first && range.left < COALESCE_LIMIT;
        // The peer may invalidate the key of an advertisement, which a repeated Write would still
        // need.
        let is_fit = matches!(
            range.hold,
            Hold::Pages(_)
                | Hold::Registered(Registered {
                    advert: None,
                    writes: 0,
                    access: Access::Read,
                    ..
                })
        );
        let ready = range.position == position && range.left > 0 && is_fit;
        (ready && !coalesces).then_some(index)
    }

    /// Copies a range's next bytes, unless it is in a region. Returns how many.
    pub(in super::super) fn peek(&self, index: usize, place: &mut [u8]) -> usize {
        let Some(PinnedRange { hold: Hold::Pages(pages), taken, left, .. }) =
            self.ranges.get(index)
        else {
            return 0;
        };
        let count = place.len().min(*left);
        pages.copy(*taken, place.get_mut(..count).unwrap_or_default());
        count
    }

    /// The region of a range and what is left in it, if it has one.
    pub(in super::super) fn mr(&self, index: usize) -> Option<(MrId, Remote)> {
        match &self.ranges.get(index)?.hold {
            Hold::Registered(registered) if registered.rest.len > 0 => {
                Some((registered.mr, registered.rest))
            }
            _ => None,
        }
    }

    /// Puts a range's pages in a region, or backs off. Returns false if it does not have them.
    pub(in super::super) fn register_mr(
        &mut self,
        link: &mut L,
        index: usize,
        access: Access,
        now: Instant,
    ) -> Result<bool, Failure> {
        let Some(range) = self.ranges.get_mut(index) else { return Ok(false) };
        let pages = match core::mem::replace(&mut range.hold, Hold::Link(None)) {
            Hold::Pages(pages) => pages,
            other => {
                range.hold = other;
                return Ok(false);
            }
        };
        match link.register_mr(pages, range.taken, access, false)? {
            Ok((mr, rest)) => {
                range.hold =
                    Hold::Registered(Registered { mr, rest, advert: None, writes: 0, access });
                if range.kind != Kind::Detached {
                    range.left = rest.len as usize;
                }
            }
            Err(pages) => {
                range.hold = Hold::Pages(pages);
                self.back_off(now);
            }
        }
        Ok(true)
    }

    /// Moves on over bytes of a range that have gone.
    pub(in super::super) fn pass(
        &mut self,
        index: usize,
        count: usize,
        copied: bool,
    ) -> Result<(), Failure> {
        let Some(range) = self.ranges.get_mut(index) else { return Ok(()) };
        let was_advertised = range.is_advertised();
        let detached = range.pass(count, copied)?;
        invariant!(detached <= self.detached)?;
        self.detached = self.detached.wrapping_sub(detached);
        if was_advertised && !range.is_advertised() {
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
        if let Some(registered) = self.ranges.get_mut(index).and_then(PinnedRange::registered) {
            registered.advert = Some(sequence);
            self.adverts = self.adverts.saturating_add(1);
        }
        self.has_advertised = true;
        self.pass(index, payload, true)
    }

    /// Notes a Write of so many of a range's bytes.
    pub(in super::super) fn began_write(
        &mut self,
        index: usize,
        count: u32,
    ) -> Result<(), Failure> {
        if let Some(registered) = self.ranges.get_mut(index).and_then(PinnedRange::registered) {
            registered.writes = registered.writes.saturating_add(1);
        }
        self.backoff.hit();
        self.pass(index, count as usize, false)
    }

    fn in_mr(&mut self, mr: MrId) -> Option<&mut Registered> {
        self.ranges
            .find_mut(
                |range| matches!(&range.hold, Hold::Registered(registered) if registered.mr == mr),
            )?
            .registered()
    }

    /// Returns whether the region was a range's.
    pub(in super::super) fn finished_write(
        &mut self,
        mr: MrId,
        now: Instant,
    ) -> Result<bool, Failure> {
        self.queue_moved(now);
        let Some(registered) = self.in_mr(mr) else { return Ok(false) };
        invariant!(registered.writes > 0)?;
        registered.writes = registered.writes.wrapping_sub(1);
        Ok(true)
    }

    /// Whether the region is a range's, and has nothing left in it.
    pub(in super::super) fn is_spent(&mut self, mr: MrId) -> bool {
        self.in_mr(mr).is_some_and(|registered| registered.rest.len == 0)
    }

    /// Whether to send SrcAvailCancel now.
    pub(in super::super) fn take_cancel(&mut self) -> bool {
        self.cancel.take()
    }

    /// The oldest advertised range, if a message with this MSeqAck can be about it.
    fn oldest_advert(&self, acknowledged: Sequence) -> Option<(usize, u32)> {
        let (index, range) = self.first()?;
        let Hold::Registered(registered) = &range.hold else { return None };
        acknowledged.covers(registered.advert?).then_some((index, registered.rest.len))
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
            self.timeout.measure(now.since(core::mem::replace(&mut self.started, now)));
        }
        self.pass(index, count as usize, false)?;
        // Once it is cancelled, a trickle of reports must not hold a call for ever.
        if count > 0 && self.cancel == Cancel::No {
            self.progressed = now;
        }
        Ok(())
    }

    /// Has an unanswered cancel sent again. OFED overlooks one that comes during its Read.
    pub(in super::super) fn repeat_cancel(&mut self) {
        if self.cancel == Cancel::Sent {
            self.cancel = Cancel::Due;
        }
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
        for index in 0..self.ranges.len() {
            let Some(range) = self.ranges.get_mut(index) else { break };
            if let Some(registered) = range.registered() {
                registered.advert = None;
            }
            if range.kind == Kind::Withdrawn {
                range.left = 0;
            }
        }
        (self.adverts, self.cancel, self.progressed) = (0, Cancel::No, now);
    }

    /// A region to invalidate now. One that still has bytes is kept only in Pipelined mode, which
    /// needs no copy of them, and only if it could be advertised or the peer `expects_writes`.
    pub(in super::super) fn take_invalidation(
        &mut self,
        pipelined: bool,
        expects_writes: bool,
    ) -> Option<MrId> {
        let keeps = pipelined && self.is_willing();
        let range = self.ranges.find_mut(|range| match &range.hold {
            Hold::Registered(Registered { advert: None, writes: 0, rest, access, .. }) => {
                let is_unreadable = !expects_writes && *access != Access::Read;
                rest.len == 0 || range.left == 0 || !keeps || is_unreadable
            }
            _ => false,
        })?;
        let mr = range.registered()?.mr;
        range.hold = Hold::Link(Some(mr));
        Some(mr)
    }

    /// Takes the pages of an invalidated region, or hands them back if they are not a range's.
    pub(in super::super) fn mr_invalidated(
        &mut self,
        mr: MrId,
        pages: L::Pages,
    ) -> Option<L::Pages> {
        let is_its =
            |range: &PinnedRange<_>| matches!(range.hold, Hold::Link(Some(own)) if own == mr);
        let Some(range) = self.ranges.find_mut(is_its) else { return Some(pages) };
        range.hold = Hold::Pages(pages);
        self.return_awaited();
        None
    }

    /// Lets go of the detached ranges that have gone, in their order.
    pub(in super::super) fn release(&mut self, link: &mut L) {
        while self.ranges.get(0).is_some_and(PinnedRange::is_over) {
            if let Some(PinnedRange { hold: Hold::Pages(pages), uncopied, .. }) =
                self.ranges.pop_front()
            {
                link.release(pages, uncopied);
            }
        }
    }
}

/// Keeping bytes for the replay on TCP.
impl<L: Link> ZcopySend<L> {
    /// Keeps a range's next bytes, which are about to go. Returns their offset.
    pub(in super::super) fn keep(&mut self, index: usize, count: usize) -> usize {
        let Some(range) = self.ranges.get_mut(index) else { return 0 };
        range.kept = range.kept.saturating_add(count);
        range.taken
    }

    /// Copies from an offset in the oldest range that keeps any bytes.
    pub(in super::super) fn copy_kept(&self, offset: usize, place: &mut [u8]) -> Option<()> {
        let Hold::Pages(pages) = &self.ranges.iter().find(|range| range.kept > 0)?.hold else {
            return None;
        };
        pages.copy(offset, place);
        Some(())
    }

    /// Notes that the oldest kept bytes are needed no longer.
    pub(in super::super) fn release_kept(&mut self, count: usize) -> Result<(), Failure> {
        let range = self.ranges.find_mut(|range| range.kept > 0).filter(|it| it.kept >= count);
        invariant!(range.is_some())?;
        range.into_iter().for_each(|range| range.kept = range.kept.wrapping_sub(count));
        self.return_awaited();
        Ok(())
    }

    /// How many of a range's bytes have not gone.
    pub(in super::super) fn left(&self, index: usize) -> usize {
        self.ranges.get(index).map_or(0, |range| range.left)
    }

    /// Settles how much of the awaited range is sent, once the link has ended: all that the peer
    /// may have read, and no more.
    pub(in super::super) fn commit(&mut self, now: Instant) {
        let awaited = self.ranges.back_mut().filter(|range| range.kind != Kind::Detached);
        match awaited.filter(|range| range.is_advertised()) {
            Some(range) => range.kind = Kind::Committed,
            None => self.withdraw(now),
        }
    }

    /// Takes back the pages of a region that was destroyed.
    pub(in super::super) fn salvage(&mut self, mr: MrId, pages: L::Pages) {
        let is_its = |range: &PinnedRange<L::Pages>| match range.hold {
            Hold::Registered(Registered { mr: own, .. }) | Hold::Link(Some(own)) => own == mr,
            _ => false,
        };
        let is_known = self.ranges.iter().any(is_its);
        // A registration that failed did not name its region.
        let is_unnamed = |range: &PinnedRange<L::Pages>| matches!(range.hold, Hold::Link(None));
        if let Some(range) =
            self.ranges.find_mut(|it| if is_known { is_its(it) } else { is_unnamed(it) })
        {
            range.hold = Hold::Pages(pages);
        }
        self.adverts = 0;
        self.return_awaited();
    }
}
