// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Which way the stream's next bytes go: by Write, by SrcAvail or as Data.

use super::super::error::Failure;
use super::super::link::{Access, Link, Path, Window, COPY_MAX};
use super::super::wire::{Message, Mode, Remote, HEADER_LEN, SRC_AVAIL_LEN};
use super::Endpoint;

impl<L: Link> Endpoint<L> {
    /// Whether any bytes of the stream have yet to leave, or to be reported as written.
    pub(super) fn has_unsent(&self) -> bool {
        !self.stream.tx.is_empty() || self.lender.is_offering() || self.pipeline.is_writing()
    }

    pub(super) fn send_payload(&mut self) -> Result<bool, Failure> {
        if !self.has_unsent() || self.is_pacing() {
            return Ok(false);
        }
        if self.pipeline.has_target() && (self.write()? || self.report_writes()?) {
            return Ok(true);
        }
        if self.pipeline.is_writing() {
            return Ok(false);
        }
        match self.lender.next(self.stream.tx.position()) {
            Some(loan) if self.must_copy(loan) => self.copy_loan(loan),
            Some(loan) => self.advertise(loan),
            None if self.pipeline.awaits_target() && self.stream.tx.has_bulk(&self.config) => {
                Ok(false)
            }
            None if self.stream.tx.exceeds(self.peer_buffers.size()) => self.send_part(),
            None => self.send_data(),
        }
    }

    /// Whether more is to be written to the peer's reader, once earlier Writes have completed.
    fn is_pacing(&self) -> bool {
        self.pipeline.room().is_some()
            && self.stream.tx.in_flight() >= self.config.write_burst
            && (!self.stream.tx.is_empty() || self.lender.is_offering())
    }

    fn must_copy(&self, loan: usize) -> bool {
        self.lender.must_copy(
            loan,
            if self.pipeline.allows_loans() { self.config.small_buffer } else { usize::MAX },
        )
    }

    /// Whether the next bytes are many, and not advertised.
    pub(super) fn has_bulk(&self) -> bool {
        match self.lender.next(self.stream.tx.position()) {
            Some(loan) => !self.lender.is_advertising() && !self.must_copy(loan),
            None => self.stream.tx.has_bulk(&self.config),
        }
    }

    pub(super) fn change_mode(&mut self) -> Result<bool, Failure> {
        if self.has_unsent()
            && self.pipeline.may_enter()
            && self.has_bulk()
            && (self.pipeline.is_requested() || self.lender.has_several())
        {
            self.pipeline.enter();
        }
        let ready = |_: &Mode| self.allows_control() && !self.lender.is_advertising();
        let Some(mode) = self.pipeline.change_due().filter(ready) else { return Ok(false) };
        let header = self.post_control(Message::ModeChange { mode, from_sink: false })?;
        self.pipeline.changed(mode, header.sequence);
        Ok(true)
    }

    /// Sends the next part of a detached loan as Data.
    fn copy_loan(&mut self, loan: usize) -> Result<bool, Failure> {
        if !self.credits.allows_payload() {
            return Ok(false);
        }
        let Some(mut buffer) = self.take_send_buffer() else {
            self.clocks.short_of_memory.get_or_insert(self.now);
            return Ok(false);
        };
        let limit = self.peer_buffers.size().min(buffer.len());
        let payload = self.lender.peek(loan, buffer.get_mut(HEADER_LEN..limit).unwrap_or_default());
        self.lender.pass(loan, payload, true)?;
        self.lender.copied(payload);
        if self.lender.next(self.stream.tx.position()) == Some(loan) {
            self.peer_buffers.grow(&self.config, &self.peer);
        }
        self.post_data(buffer, payload, false).map(|()| true)
    }

    /// Sends SrcAvail. In Combined mode it has as much payload as a copied message holds.
    fn advertise(&mut self, first: usize) -> Result<bool, Failure> {
        let pipelined = self.pipeline.is_in(Mode::Pipelined);
        if !(pipelined || self.pipeline.is_in(Mode::Combined))
            || self.pipeline.is_invited()
            || !self.credits.allows_payload()
        {
            return Ok(false);
        }
        let next = self.lender.unadvertised(first, pipelined, self.is_corked());
        let Some(loan) = next.filter(|_| self.lender.is_willing()) else { return Ok(false) };
        let mut bytes = [0; COPY_MAX];
        let limit =
            if pipelined { 0 } else { self.config.copy_limit.min(self.peer_buffers.size()) };
        let head = self.lender.peek(loan, bytes.get_mut(SRC_AVAIL_LEN..limit).unwrap_or_default());
        let exposing = self.expose(loan, Access::Read)?;
        let Some((_, buffer)) = self.lender.window(loan).filter(|_| pipelined || head > 0) else {
            return Ok(exposing);
        };
        let payload = head.min(buffer.len as usize);
        let message = Message::SrcAvail { buffer, payload };
        let header = self.stamp(message, &mut bytes)?;
        self.lender.advertised(loan, header.sequence, payload, self.now)?;
        self.link.post_copy(bytes.get(..message.wire_len()).unwrap_or_default(), payload, None)?;
        Ok(true)
    }

    fn expose(&mut self, loan: usize, access: Access) -> Result<bool, Failure> {
        self.clocks.untrimmed = true;
        self.lender.expose(&mut self.link, loan, access, self.now)
    }

    /// Writes the next bytes to the peer's reader, if they can go that way.
    fn write(&mut self) -> Result<bool, Failure> {
        let Some(room) = self.pipeline.room() else { return Ok(false) };
        match self.lender.next(self.stream.tx.position()) {
            Some(loan) if self.must_copy(loan) => Ok(false),
            Some(loan) => self.write_loan(loan, room),
            None => self.write_segment(room),
        }
    }

    fn write_loan(&mut self, loan: usize, room: Remote) -> Result<bool, Failure> {
        let exposing = self.expose(loan, Access::Local)?;
        let Some((window, from)) = self.lender.window(loan) else { return Ok(exposing) };
        let to = room.first(from.len as usize).first(self.config.write_burst);
        self.lender.began_write(loan, to.len)?;
        self.count_write(Path::Written, to.len);
        self.link.write_window(window, from.address, to).map(|()| true)
    }

    /// A segment is never split: one that does not fit waits for the next SinkAvail, or goes as Data.
    fn write_segment(&mut self, room: Remote) -> Result<bool, Failure> {
        let joins = self.pipeline.is_writing() && !self.filling && !self.is_corked();
        if !(joins || self.is_ripe()) || !self.stream.tx.fits(room.len as usize) {
            return Ok(false);
        }
        let Some(segment) = self.stream.tx.pop()? else { return Ok(false) };
        let to = room.first(segment.payload());
        self.count_write(Path::Staged, to.len);
        self.link.write_buffer(segment.buffer, HEADER_LEN, to).map(|()| true)
    }

    fn count_write(&mut self, path: Path, count: u32) {
        self.pipeline.wrote(count);
        self.begin_operation();
        self.stream.tx.posted(count as usize);
        self.count_out(path, count as usize);
        self.queue_moved();
    }

    /// Sends RdmaWrCompl, unless a call is just copying more for the same buffer.
    fn report_writes(&mut self) -> Result<bool, Failure> {
        let more =
            self.filling && !self.stream.tx.has_full_segment() && self.pipeline.room().is_some();
        if more || !self.allows_control() {
            return Ok(false);
        }
        let Some((count, key)) = self.pipeline.take_report() else { return Ok(false) };
        self.post_report(Message::RdmaWrCompl(count), Some(key)).map(|_| true)
    }

    /// Kills the next key that has served its purpose.
    pub(super) fn revoke(&mut self) -> Result<bool, Failure> {
        let due = (self
            .lender
            .take_revocation(self.pipeline.is_in(Mode::Pipelined), self.pipeline.is_invited()))
        .or_else(|| self.invitation.take_revocation())
        .or_else(|| self.take_placement_revocation());
        let Some(window) = due else { return Ok(false) };
        match self.link.revoke(window)? {
            Some(pages) => self.revoked(window, pages),
            None => self.begin_operation(),
        }
        Ok(true)
    }

    pub(super) fn revoked(&mut self, window: Window, pages: L::Pages) {
        self.clocks.untrimmed = true;
        let Some(pages) = self.lender.revoked(window, pages) else { return };
        if !self.placement_revoked(window) {
            self.landing = Some(pages);
            self.invitation.released();
        }
    }
}
