// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Keeping payload until the peer acknowledges it, and asking for that acknowledgement.

use super::super::error::Failure;
use super::super::kept::{Part, Place};
use super::super::link::Link;
use super::super::wire::Sequence;
use super::Endpoint;

impl<L: Link> Endpoint<L> {
    /// Whether more payload could be kept, if it has to be.
    #[inline(always)]
    pub(super) fn can_keep(&self) -> bool {
        !self.resumes() || self.kept.has_room()
    }

    /// Keeps payload that is about to leave. `message` carries it, unless it goes by a Write.
    #[inline(always)]
    pub(super) fn keep(
        &mut self,
        part: Part<L::Buffer>,
        message: Option<Sequence>,
    ) -> Result<(), Failure> {
        self.stream.tx.keep(part.len as usize);
        self.kept.push(Part { message, ..part })
    }

    /// The same for a pinned range's next bytes, if the stream resumes.
    pub(super) fn keep_pages(
        &mut self,
        range: usize,
        len: usize,
        message: Option<Sequence>,
    ) -> Result<(), Failure> {
        if !self.resumes() || len == 0 {
            return Ok(());
        }
        let start = self.zcopy_send.keep(range, len);
        self.keep(Part::of_pages(start, len), message)
    }

    /// The same for the payload of a buffer that the link is about to be given.
    #[inline(always)]
    pub(super) fn keep_lent(
        &mut self,
        len: usize,
        urgent: bool,
        message: Option<Sequence>,
    ) -> Result<(), Failure> {
        let place = self.kept.lend();
        if !self.resumes() {
            return Ok(());
        }
        self.keep(Part::of_segment(place, len, urgent), message)
    }

    /// Takes back a buffer that the link has sent from.
    #[inline(always)]
    pub(super) fn take_back(&mut self, buffer: L::Buffer) {
        if let Some(spare) = self.kept.take_back(buffer) {
            self.pool.put(spare);
        }
    }

    /// Lets go of what an MSeqAck covers.
    #[inline(always)]
    pub(super) fn release_acknowledged(&mut self, acknowledged: Sequence) -> Result<(), Failure> {
        while let Some(part) = self.kept.pop_acknowledged(acknowledged) {
            self.stream.tx.release(part.len as usize)?;
            match part.place {
                Place::Buffer(buffer) => self.pool.put(buffer),
                Place::Lent(_) => {}
                Place::Pages => self.zcopy_send.release_kept(part.len as usize)?,
            }
        }
        Ok(())
    }

    /// A peer acknowledges only when it has something to say. So it is asked, if the program may be
    /// waiting for the room that kept bytes take.
    #[inline(always)]
    pub(super) fn needs_acknowledgement(&self) -> bool {
        !self.kept.is_empty()
            && (!self.kept.has_room()
                || self.stream.tx.is_clogged(&self.settings, self.zcopy_send.detached()))
            && !self.awaits_pong()
    }

    fn awaits_pong(&self) -> bool {
        self.owes_ping
            || self.resumption.ping.is_some_and(|ping| !self.credits.is_acknowledged(ping))
    }

    /// Finds out whether what was sent has arrived, because the program wants to know.
    pub fn want_acknowledged(&mut self) {
        self.owes_probe |= self.unsignalled.payload > 0 && self.outstanding == 0;
        self.owes_ping |= !self.kept.is_empty() && !self.awaits_pong();
        self.drive();
    }
}
