// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The peer's mode and its SrcAvails, and the Reads that take them.
//!
//! A blocking reader has the bytes read straight into its own pages, so an advertisement waits
//! for its next call. A reader that cannot wait for the network, or that takes little at a time,
//! has them *staged*: read into kernel buffers as soon as they are offered. Which kind of reader
//! the socket has is judged by its latest calls.

use super::super::config::Config;
use super::super::error::{Failure, Violation};
use super::super::invariant::invariant;
use super::super::wire::{Message, Mode, Remote, Sequence, MAX_ADVERTS};

/// So many small reads in a row make a small reader. Fewer may be headers, or ends of records.
const SMALL_READS: u8 = 4;
/// The most staging Reads in flight.
const MAX_STAGING: usize = 8;
/// While Reads follow each other without a pause, report after this many bytes.
const REPORT_STEP: u32 = 256 << 10;

#[derive(Clone, Copy, Hash)]
struct Offer {
    /// What is not yet asked for.
    rest: Remote,
    /// The bytes of the Reads in flight.
    coming: u32,
    unreported: u32,
}

#[derive(Default, Hash)]
pub(in super::super) struct Sink {
    mode: Mode,
    /// Whether our SendSm has ended Pipelined mode, and the peer has yet to say so.
    stepping_down: bool,
    /// The open advertisements, oldest first.
    offers: [Option<Offer>; MAX_ADVERTS],
    /// Whether the rest of them is to be left unread.
    declined: bool,
    /// The SrcAvailCancel that withdrew them.
    cancel: Option<Sequence>,
    /// Staging Reads in flight.
    staging: usize,
    /// The length of the direct Read in flight.
    direct: Option<u32>,
    /// The length of the finished direct Read, until its call learns it.
    landed: Option<u32>,
    small_reads: u8,
}

impl Sink {
    pub(in super::super) fn is_open(&self) -> bool {
        matches!(self.offers, [Some(_), ..])
    }

    /// Whether nothing is offered, and no other mode is in force.
    pub(in super::super) fn is_at_rest(&self) -> bool {
        self.mode == Mode::Combined && !self.is_open() && !self.is_reading()
    }

    fn offers(&self) -> impl Iterator<Item = &Offer> {
        self.offers.iter().map_while(Option::as_ref)
    }

    fn find(&mut self, is_it: impl Fn(&Offer) -> bool) -> Option<&mut Offer> {
        self.offers.iter_mut().flatten().find(|offer| is_it(offer))
    }

    /// Whether any of the advertised bytes have yet to land.
    pub(in super::super) fn has_unread(&self) -> bool {
        self.is_reading() || self.offers().any(|offer| offer.rest.len > 0)
    }

    pub(in super::super) fn is_reading(&self) -> bool {
        self.staging > 0 || self.direct.is_some()
    }

    /// The most bytes that a Read in flight may have, given the size of a staging buffer.
    pub(in super::super) fn longest_read(&self, buffer: usize) -> Option<usize> {
        self.direct.map(|len| len as usize).or((self.staging > 0).then_some(buffer))
    }

    pub(in super::super) fn staging(&self) -> usize {
        self.staging
    }

    /// Judges the reader by a call that could take `direct` bytes into its own pages. Reading less
    /// than a large buffer there costs more than copying it.
    pub(in super::super) fn observe_reader(&mut self, direct: usize, config: &Config) {
        self.small_reads = match direct {
            _ if direct == 0 || !config.can_read => SMALL_READS,
            _ if direct < config.large_buffer => {
                self.small_reads.saturating_add(1).min(SMALL_READS)
            }
            _ => 0,
        };
    }

    pub(in super::super) fn prefers_staging(&self) -> bool {
        self.small_reads >= SMALL_READS
    }

    pub(in super::super) fn is_pipelined(&self) -> bool {
        self.mode == Mode::Pipelined && !self.stepping_down
    }

    /// Takes the source's ModeChange.
    pub(in super::super) fn change_mode(&mut self, mode: Mode) -> Result<(), Violation> {
        use Mode::*;
        if self.is_open()
            || !matches!(
                (self.mode, mode),
                (Combined, Buffered | Pipelined) | (Pipelined, Combined)
            )
        {
            return Err(Violation::OutOfTurn);
        }
        (self.mode, self.stepping_down) = (mode, false);
        Ok(())
    }

    /// Our ModeChange out of Buffered mode, once an advertisement would be taken up, or the reader
    /// `wants_writes` and has no other way to zero copy.
    pub(in super::super) fn take_change(
        &mut self,
        config: &Config,
        wants_writes: bool,
    ) -> Option<Message> {
        let would_gain = if config.can_read {
            config.can_stage || !self.prefers_staging()
        } else {
            wants_writes
        };
        (self.mode == Mode::Buffered && would_gain).then(|| {
            self.mode = Mode::Combined;
            Message::ModeChange { mode: Mode::Combined, from_sink: true }
        })
    }

    /// Takes the peer's SrcAvail. It is ignored if it has `crossed` our SinkAvail, or our SendSm.
    pub(in super::super) fn offered(
        &mut self,
        buffer: Remote,
        payload: usize,
        crossed: bool,
    ) -> Result<(), Violation> {
        match (self.mode, payload) {
            (Mode::Combined, 0) | (Mode::Pipelined, 1..) => return Err(Violation::Field),
            (Mode::Combined, _) if !self.is_open() => {}
            (Mode::Pipelined, _) if crossed || self.stepping_down => return Ok(()),
            (Mode::Pipelined, _) => {}
            _ => return Err(Violation::OutOfTurn),
        }
        if !self.is_open() {
            (self.declined, self.cancel) = (false, None);
        }
        let rest = buffer.after(payload as u32);
        let free =
            self.offers.iter_mut().find(|offer| offer.is_none()).ok_or(Violation::OutOfTurn)?;
        *free = (rest.len > 0).then_some(Offer { rest, coming: 0, unreported: 0 });
        Ok(())
    }

    /// Takes the peer's SrcAvailCancel, which may have crossed our last word on the matter.
    pub(in super::super) fn cancelled(&mut self, sequence: Sequence) {
        if self.is_open() {
            self.declined = true;
            self.cancel = self.cancel.or(Some(sequence));
        }
    }

    pub(in super::super) fn decline(&mut self) {
        self.declined = true;
    }

    /// What may be read now.
    fn readable(&self) -> Option<Remote> {
        let rest = self.offers().map(|offer| offer.rest).find(|rest| rest.len > 0)?;
        (!self.declined && self.direct.is_none()).then_some(rest)
    }

    /// What a call may read into its own pages now.
    pub(in super::super) fn next_direct(&self) -> Option<Remote> {
        self.readable().filter(|_| self.staging == 0 && !self.prefers_staging())
    }

    /// What should be read into kernel buffers now.
    pub(in super::super) fn next_staged(&self) -> Option<Remote> {
        self.readable().filter(|_| self.staging < MAX_STAGING && self.prefers_staging())
    }

    fn began(&mut self, count: u32) {
        if let Some(offer) = self.find(|offer| offer.rest.len > 0) {
            (offer.rest, offer.coming) =
                (offer.rest.after(count), offer.coming.saturating_add(count));
        }
    }

    fn finished(&mut self, count: u32) -> Result<(), Failure> {
        if let Some(offer) = self.find(|offer| offer.coming > 0) {
            invariant!(count <= offer.coming)?;
            offer.coming = offer.coming.wrapping_sub(count);
            offer.unreported = offer.unreported.saturating_add(count);
        }
        Ok(())
    }

    pub(in super::super) fn began_direct(&mut self, count: u32) {
        self.began(count);
        self.direct = Some(count);
    }

    pub(in super::super) fn began_staging(&mut self, count: u32) {
        self.began(count);
        self.staging = self.staging.saturating_add(1);
    }

    /// Returns the length of the Read.
    pub(in super::super) fn finished_direct(&mut self) -> Result<u32, Failure> {
        self.landed = self.direct.take();
        let count = self.landed.unwrap_or(0);
        self.finished(count).map(|()| count)
    }

    pub(in super::super) fn finished_staging(&mut self, count: u32) -> Result<(), Failure> {
        invariant!(self.staging > 0)?;
        self.staging = self.staging.wrapping_sub(1);
        self.finished(count)
    }

    /// The bytes that landed in a call's pages, once those are released.
    pub(in super::super) fn collect(&mut self) -> Option<usize> {
        self.landed.take().map(|count| count as usize)
    }

    /// Forgets everything, because the link is gone and has released any pages.
    pub(in super::super) fn abandon(&mut self) {
        let landed = self.landed.or(self.direct.map(|_| 0));
        *self = Self { landed, ..Self::default() };
    }

    /// A cancel is not acknowledged until the Reads that it overtook are reported.
    pub(in super::super) fn withheld(&self) -> Option<Sequence> {
        self.cancel.filter(|_| self.is_reading() || self.offers().any(|offer| offer.unreported > 0))
    }

    /// The RdmaRdCompl or SendSm that is due, with the key that it makes useless, if any.
    pub(in super::super) fn take_report(&mut self) -> Option<(Message, Option<u32>)> {
        let reading = self.is_reading();
        let [Some(oldest), ..] = &mut self.offers else { return None };
        let (whole, key) = (oldest.rest.len == 0 && oldest.coming == 0, oldest.rest.key);
        if oldest.unreported >= if reading && !whole { REPORT_STEP } else { 1 } {
            let report = Message::RdmaRdCompl(core::mem::take(&mut oldest.unreported));
            if whole {
                let [_, second, third, fourth] = self.offers;
                self.offers = [second, third, fourth, None];
            }
            return Some((report, whole.then_some(key)));
        }
        (self.declined && !reading).then(|| {
            (self.offers, self.stepping_down) = (Default::default(), self.mode == Mode::Pipelined);
            (Message::SendSm, None)
        })
    }
}
