// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The receiving half: the peer's advertisement, and the Reads that take it.
//!
//! A blocking reader has the bytes read straight into its own pages, so the advertisement waits
//! for its next call. A reader that cannot wait for the network, or that takes little at a time,
//! has them *staged*: read into kernel buffers as soon as they are offered. Which kind of reader
//! the socket has is judged by its latest calls.

use super::super::error::Violation;
use super::super::link::Remote;
use super::super::wire::{Message, Sequence};

/// Reading less than this into a program's pages costs more than copying it.
const MIN_DIRECT: usize = 32 << 10;
/// So many small reads in a row make a small reader. Fewer may be headers, or ends of records.
const SMALL_READS: u8 = 4;
/// The most staging Reads in flight.
const MAX_STAGING: usize = 8;
/// While Reads follow each other without a pause, report after this many bytes.
const REPORT_STEP: u32 = 256 << 10;

#[derive(Default)]
pub(in super::super) struct Sink {
    /// What is not yet asked for, while an advertisement is open.
    offer: Option<Remote>,
    /// Whether the rest is to be left unread.
    declined: bool,
    /// The SrcAvailCancel that withdrew the advertisement.
    cancel: Option<Sequence>,
    /// Staging Reads in flight.
    staging: usize,
    /// The length of the direct Read in flight.
    direct: Option<u32>,
    /// The length of the finished direct Read, until its call learns it.
    landed: Option<u32>,
    unreported: u32,
    small_reads: u8,
}

impl Sink {
    pub(in super::super) fn is_open(&self) -> bool {
        self.offer.is_some()
    }

    /// Whether any of the advertised bytes have yet to land.
    pub(in super::super) fn has_unread(&self) -> bool {
        self.is_reading() || self.offer.is_some_and(|offer| offer.len > 0)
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

    /// Judges the reader by a call that could take `direct` bytes into its own pages.
    pub(in super::super) fn observe_reader(&mut self, direct: usize) {
        self.small_reads = match direct {
            0 => SMALL_READS,
            1..MIN_DIRECT => self.small_reads.saturating_add(1),
            _ => 0,
        };
    }

    pub(in super::super) fn prefers_staging(&self) -> bool {
        self.small_reads >= SMALL_READS
    }

    /// Takes the peer's SrcAvail.
    pub(in super::super) fn offered(
        &mut self,
        buffer: Remote,
        payload: usize,
    ) -> Result<(), Violation> {
        if self.is_open() {
            return Err(Violation::OutOfTurn);
        }
        (self.offer, self.declined, self.cancel) = (Some(buffer), false, None);
        self.take(payload as u32);
        self.close_if_done();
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
        self.offer.filter(|offer| offer.len > 0 && !self.declined && self.direct.is_none())
    }

    /// What a call may read into its own pages now.
    pub(in super::super) fn next_direct(&self) -> Option<Remote> {
        self.readable().filter(|_| self.staging == 0 && !self.prefers_staging())
    }

    /// What should be read into kernel buffers now.
    pub(in super::super) fn next_staged(&self) -> Option<Remote> {
        self.readable().filter(|_| self.staging < MAX_STAGING && self.prefers_staging())
    }

    fn take(&mut self, count: u32) {
        if let Some(offer) = &mut self.offer {
            offer.address = offer.address.wrapping_add(count.into());
            offer.len = offer.len.saturating_sub(count);
        }
    }

    pub(in super::super) fn began_direct(&mut self, count: u32) {
        self.take(count);
        self.direct = Some(count);
    }

    pub(in super::super) fn began_staging(&mut self, count: u32) {
        self.take(count);
        self.staging = self.staging.saturating_add(1);
    }

    /// Returns the length of the Read.
    pub(in super::super) fn finished_direct(&mut self) -> u32 {
        self.landed = self.direct.take();
        let count = self.landed.unwrap_or(0);
        self.unreported = self.unreported.saturating_add(count);
        count
    }

    pub(in super::super) fn finished_staging(&mut self, count: u32) {
        self.staging = self.staging.saturating_sub(1);
        self.unreported = self.unreported.saturating_add(count);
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
        self.cancel.filter(|_| self.is_reading() || self.unreported > 0)
    }

    fn close_if_done(&mut self) {
        if !self.has_unread() && self.unreported == 0 {
            self.offer = None;
        }
    }

    /// The RdmaRdCompl or SendSm that is due.
    pub(in super::super) fn take_report(&mut self) -> Option<Message> {
        if self.unreported >= if self.is_reading() { REPORT_STEP } else { 1 } {
            let count = core::mem::take(&mut self.unreported);
            self.close_if_done();
            return Some(Message::RdmaRdCompl(count));
        }
        (self.declined && !self.is_reading() && self.offer.take().is_some())
            .then_some(Message::SendSm)
    }
}
