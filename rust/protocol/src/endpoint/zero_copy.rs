// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Which way the stream's next bytes go: by Write, by SrcAvail or as Data.

use super::super::error::Failure;
use super::super::link::{Access, Link, MrId, Path, COPY_MAX};
use super::super::wire::{Message, Mode, Remote, HEADER_LEN, SRC_AVAIL_LEN};
use super::Endpoint;

impl<L: Link> Endpoint<L> {
    /// Whether any bytes of the stream have yet to leave, or to be reported as written.
    pub(super) fn has_unsent(&self) -> bool {
        !self.stream.tx.is_empty() || self.zcopy_send.is_offering() || self.pipeline.is_writing()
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
        match self.zcopy_send.next(self.stream.tx.position()) {
            Some(range) if self.must_copy(range) => self.copy_range(range),
            Some(range) => self.advertise(range),
            None if self.pipeline.awaits_target() && self.stream.tx.has_bulk(&self.config) => {
                Ok(false)
            }
            None => self.send_data(),
        }
    }

    /// Whether more is to be written to the peer's reader, once earlier Writes have completed.
    fn is_pacing(&self) -> bool {
        self.pipeline.room().is_some()
            && self.stream.tx.in_flight() >= self.config.write_burst
            && (!self.stream.tx.is_empty() || self.zcopy_send.is_offering())
    }

    fn must_copy(&self, range: usize) -> bool {
        self.zcopy_send.must_copy(
            range,
            if self.pipeline.allows_zcopy() { self.config.small_buffer } else { usize::MAX },
        )
    }

    /// Whether the next bytes are many, and not advertised.
    pub(super) fn has_bulk(&self) -> bool {
        match self.zcopy_send.next(self.stream.tx.position()) {
            Some(range) => !self.zcopy_send.is_advertising() && !self.must_copy(range),
            None => self.stream.tx.has_bulk(&self.config),
        }
    }

    pub(super) fn change_mode(&mut self) -> Result<bool, Failure> {
        // Both sides of a stream that resumes must know its first byte, so a message carries that.
        if self.has_unsent()
            && (self.stream.snd_nxt() > 0 || !self.resumes())
            && self.pipeline.may_enter()
            && self.has_bulk()
            && (self.pipeline.is_requested() || self.zcopy_send.has_several())
        {
            self.pipeline.enter();
        }
        let ready = |_: &Mode| self.allows_control() && !self.zcopy_send.is_advertising();
        let Some(mode) = self.pipeline.change_due().filter(ready) else { return Ok(false) };
        let header = self.post_control(Message::ModeChange { mode, from_sink: false })?;
        self.pipeline.changed(mode, header.sequence);
        Ok(true)
    }

    /// Sends the next part of a detached range as Data.
    fn copy_range(&mut self, range: usize) -> Result<bool, Failure> {
        if !self.allows_payload() {
            return Ok(false);
        }
        let Some(mut buffer) = self.take_send_buffer() else {
            self.clocks.short_of_memory.get_or_insert(self.now);
            return Ok(false);
        };
        let limit = self.peer_buffers.size().min(buffer.len());
        let payload =
            self.zcopy_send.peek(range, buffer.get_mut(HEADER_LEN..limit).unwrap_or_default());
        self.zcopy_send.pass(range, payload, true)?;
        self.zcopy_send.copied(payload);
        if self.zcopy_send.next(self.stream.tx.position()) == Some(range) {
            self.peer_buffers.grow(&self.config, &self.peer);
        }
        self.post_data(buffer, payload, false).map(|()| true)
    }

    /// Sends SrcAvail. In Combined mode it has as much payload as a copied message holds.
    fn advertise(&mut self, first: usize) -> Result<bool, Failure> {
        let pipelined = self.pipeline.is_in(Mode::Pipelined);
        if !(pipelined || self.pipeline.is_in(Mode::Combined))
            || self.pipeline.expects_writes()
            || !self.allows_payload()
        {
            return Ok(false);
        }
        let next = self.zcopy_send.unadvertised(first, pipelined, self.is_corked());
        let Some(range) = next.filter(|_| self.zcopy_send.is_willing()) else { return Ok(false) };
        let mut bytes = [0; COPY_MAX];
        let limit =
            if pipelined { 0 } else { self.config.copy_limit.min(self.peer_buffers.size()) };
        let head =
            self.zcopy_send.peek(range, bytes.get_mut(SRC_AVAIL_LEN..limit).unwrap_or_default());
        let registering = self.register_mr(range, Access::Read)?;
        let Some((_, buffer)) = self.zcopy_send.mr(range).filter(|_| pipelined || head > 0) else {
            return Ok(registering);
        };
        let payload = head.min(buffer.len as usize);
        let message = Message::SrcAvail { buffer, payload };
        let header = self.stamp(message, &mut bytes)?;
        let first = bytes.get(SRC_AVAIL_LEN).copied().filter(|_| payload > 0);
        self.resumption.first_out = self.resumption.first_out.or(first);
        self.keep_pages(range, payload, Some(header.sequence))?;
        self.zcopy_send.advertised(range, header.sequence, payload, self.now)?;
        self.link.post_copy(bytes.get(..message.wire_len()).unwrap_or_default(), payload, None)?;
        Ok(true)
    }

    fn register_mr(&mut self, range: usize, access: Access) -> Result<bool, Failure> {
        self.clocks.untrimmed = true;
        self.zcopy_send.register_mr(&mut self.link, range, access, self.now)
    }

    /// Writes the next bytes to the peer's reader, if they can go that way.
    fn write(&mut self) -> Result<bool, Failure> {
        let Some(room) = self.pipeline.room().filter(|_| self.can_keep()) else { return Ok(false) };
        match self.zcopy_send.next(self.stream.tx.position()) {
            Some(range) if self.must_copy(range) => Ok(false),
            Some(range) => self.write_range(range, room),
            None => self.write_segment(room),
        }
    }

    fn write_range(&mut self, range: usize, room: Remote) -> Result<bool, Failure> {
        let registering = self.register_mr(range, Access::Local)?;
        let Some((mr, from)) = self.zcopy_send.mr(range) else { return Ok(registering) };
        let to = room.first(from.len as usize).first(self.config.write_burst);
        self.keep_pages(range, to.len as usize, None)?;
        self.zcopy_send.began_write(range, to.len)?;
        self.count_write(Path::Written, to.len);
        self.link.write_from_mr(mr, from.address, to).map(|()| true)
    }

    /// A segment is never split: one that does not fit waits for the next SinkAvail, or goes as Data.
    fn write_segment(&mut self, room: Remote) -> Result<bool, Failure> {
        let joins = self.pipeline.is_writing() && !self.filling && !self.is_corked();
        if !(joins || self.is_ready_to_send()) || !self.stream.tx.fits(room.len as usize) {
            return Ok(false);
        }
        let Some(segment) = self.stream.tx.pop()? else { return Ok(false) };
        let to = room.first(segment.payload());
        self.count_write(Path::Staged, to.len);
        self.keep_lent(segment.payload(), false, None)?;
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
        let report = self.post_report(Message::RdmaWrCompl(count), Some(key))?;
        self.kept.reported(report.sequence);
        Ok(true)
    }

    /// Invalidates the next key that has served its purpose.
    pub(super) fn invalidate_next(&mut self) -> Result<bool, Failure> {
        let due = (self.zcopy_send.take_invalidation(
            self.pipeline.is_in(Mode::Pipelined),
            self.pipeline.expects_writes(),
        ))
        .or_else(|| self.sink_avail.take_invalidation())
        .or_else(|| self.take_placement_invalidation());
        let Some(mr) = due else { return Ok(false) };
        match self.link.invalidate_mr(mr)? {
            Some(pages) => self.mr_invalidated(mr, pages),
            None => self.begin_operation(),
        }
        Ok(true)
    }

    pub(super) fn mr_invalidated(&mut self, mr: MrId, pages: L::Pages) {
        self.clocks.untrimmed = true;
        let Some(pages) = self.zcopy_send.mr_invalidated(mr, pages) else { return };
        if !self.placement_invalidated(mr) {
            self.landing = Some(pages);
            self.sink_avail.released();
        }
    }
}
