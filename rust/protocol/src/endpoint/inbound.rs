// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Completions and the peer's messages, and the buffers that they arrive in.

use super::super::close::LinkState;
use super::super::credit::PAYLOAD_CREDITS;
use super::super::error::{Failure, Violation};
use super::super::invariant::invariant;
use super::super::link::{Completion, Event, Link, MrId, Path};
use super::super::pool::Size;
use super::super::resize::CONTROL_BUFFERS;
use super::super::wire::{Capabilities, Header, Message, Mode};
use super::Endpoint;
use core::ops::Range;

impl<L: Link> Endpoint<L> {
    pub(super) fn complete(
        &mut self,
        completion: Completion<L::Buffer, L::Pages>,
    ) -> Result<(), Failure> {
        self.on_fast_path &= matches!(completion, Completion::Received(..) | Completion::Sent(..));
        match completion {
            Completion::Received(buffer, len, invalidated) => {
                return self.receive(buffer, len, invalidated)
            }
            Completion::Flushed => self.link_closed(),
            // An update for a peer that has closed and gone can fail before its disconnect is here.
            Completion::Failed(Failure::Reset) if !self.has_payload_under_way() => {
                self.link_closed()
            }
            Completion::Failed(failure) => self.break_link(failure),
            Completion::Sent(buffer, payload) => {
                buffer.into_iter().for_each(|buffer| self.take_back(buffer));
                self.retire(self.config.sends_are_acknowledged)?;
                self.stream.tx.completed(payload, !self.close.is_up())?;
            }
            Completion::Probed => self.retire(!self.needs_pings())?,
            Completion::Written(mr, count) => {
                self.retire(self.config.sends_are_acknowledged)?;
                self.stream.tx.completed(count, !self.close.is_up())?;
                if !self.zcopy_send.finished_write(mr, self.now)? {
                    self.placement_written(count);
                }
            }
            Completion::Registered => self.retire(false)?,
            Completion::Invalidated(mr, pages) => {
                self.retire(false)?;
                self.mr_invalidated(mr, pages);
            }
            Completion::Read(pages) => {
                self.landing = Some(pages);
                self.retire(true)?;
                let count = self.sink.finished_direct()?;
                self.count_in(Path::Direct, count as usize);
            }
            Completion::Staged(buffer, len) => {
                self.retire(true)?;
                self.sink.finished_staging(len as u32)?;
                // Nothing arrives after a failure, which the reader may have been told already.
                if self.close.link_state != LinkState::Up {
                    return Ok(());
                }
                if let Some(spare) = self.enqueue(buffer, 0..len, Path::Staged)? {
                    self.pool.put(spare);
                }
            }
        }
        Ok(())
    }

    /// Whether there is payload that neither the peer nor its device has acknowledged.
    fn has_payload_under_way(&self) -> bool {
        (self.stream.tx.in_flight() > 0 || self.unsignalled.payload > 0)
            && self.last_payload.is_some()
    }

    /// Accounts for an operation of the send queue, whose completion may prove the peer `alive`.
    #[inline(always)]
    fn retire(&mut self, alive: bool) -> Result<(), Failure> {
        match self.outstanding.checked_sub(1) {
            Some(left) => self.outstanding = left,
            // An invalidation whose post failed was not counted, and may complete all the same.
            None => invariant!(self.close.link_state != LinkState::Up)?,
        }
        self.clocks.completed = self.now;
        if alive {
            self.confirm_unsignalled();
            self.clocks.hear(self.now);
        }
        Ok(())
    }

    fn receive(
        &mut self,
        buffer: L::Buffer,
        len: usize,
        invalidated: Option<MrId>,
    ) -> Result<(), Failure> {
        self.posted.remove(Size::fitting(buffer.len(), &self.config))?;
        if self.close.link_state != LinkState::Up {
            return Ok(());
        }
        let (header, message) = Message::parse(buffer.get(..len).ok_or(Violation::Length)?)?;
        match message {
            // The compiler makes a copy for Data alone, with every other case left out.
            Message::Data { payload, urgent } => {
                self.take(header, Message::Data { payload, urgent }, buffer, invalidated)
            }
            _ => {
                self.on_fast_path = false;
                self.take(header, message, buffer, invalidated)
            }
        }
    }

    #[inline(always)]
    fn take(
        &mut self,
        header: Header,
        message: Message,
        buffer: L::Buffer,
        invalidated: Option<MrId>,
    ) -> Result<(), Failure> {
        self.link.note(Event::Received(header, message));
        self.totals.messages_in = self.totals.messages_in.wrapping_add(1);
        self.credits.receive(&header, &message)?;
        if self.last_payload.take_if(|last| self.credits.is_acknowledged(*last)).is_some() {
            self.confirm_unsignalled();
        }
        self.release_acknowledged(header.acknowledged)?;
        self.clocks.hear(self.now);
        self.check_agreed(&message)?;
        self.switch.receive(&message)?;
        self.pipeline.hear(&header);
        self.news.urgent |= header.urgent_pending;
        let spare = if message.payload() > 0 {
            self.take_payload(message, buffer)?
        } else {
            self.take_control(&header, message)?;
            Some(buffer)
        };
        // Only the report that ends an advertisement may invalidate its key.
        if invalidated
            .is_some_and(|mr| !self.zcopy_send.is_spent(mr) && !self.sink_avail.is_spent(mr))
        {
            return Err(Violation::Field.into());
        }
        match spare {
            Some(buffer) => self.reuse(buffer),
            None => Ok(()),
        }
    }

    fn check_agreed(&self, message: &Message) -> Result<(), Violation> {
        use Message::*;
        let agreed = match message {
            ModeChange { .. }
            | SinkAvail { .. }
            | RdmaWrCompl(_)
            | SinkAvailCancel
            | SinkCancelAck => self.has_modes(),
            Map(_) | Unmap { .. } | UnmapAck => self.peer.has(Capabilities::PLACES),
            _ => true,
        };
        agreed.then_some(()).ok_or(Violation::Type)
    }

    /// Returns the buffer if the payload was copied out of it.
    #[inline(always)]
    fn take_payload(
        &mut self,
        message: Message,
        buffer: L::Buffer,
    ) -> Result<Option<L::Buffer>, Failure> {
        if self.stream.shutdown.peer || self.sink.is_open() {
            return Err(Violation::OutOfTurn.into());
        }
        let part = message.header_len()..message.wire_len();
        let keeps = self.settings.urgent_inline || self.settings.reader_is_behind;
        if self.stream.shutdown.refuses_payload() {
            if matches!(message, Message::Data { urgent: true, .. }) {
                self.stream.rx.mark_dropped(
                    buffer.get(part).unwrap_or_default(),
                    keeps,
                    &mut self.pool,
                )?;
            }
            return Err(self.forfeit());
        }
        self.resumption.first_in = self.resumption.first_in.or(buffer.get(part.start).copied());
        self.close.heard_payload = true;
        self.sink_avail.heard_payload(message.wire_len() == self.config.large_buffer);
        if self.credits.granted() < PAYLOAD_CREDITS {
            self.posted.ran_out(&self.config);
        }
        let spare = self.enqueue(buffer, part, Path::Buffered)?;
        match message {
            Message::Data { urgent: true, .. } => {
                self.stream.rx.mark_urgent(keeps, &mut self.pool)?;
            }
            Message::SrcAvail { buffer, payload } => {
                self.sink.offered(buffer, payload, false)?;
                self.decline_if_ending();
                // A reader that cannot wait is not woken for the first few bytes alone.
                if self.sink.next_staged().is_some() {
                    self.stream.rx.hide(payload);
                }
            }
            _ => {}
        }
        Ok(spare)
    }

    fn take_control(&mut self, header: &Header, message: Message) -> Result<(), Failure> {
        match message {
            Message::Ping => self.owes_update = true,
            Message::DisConn => self.take_disconn()?,
            Message::AbortConn => {
                let failure = self.forfeit();
                self.break_link(failure)
            }
            Message::SendSm => {
                let unasked =
                    self.zcopy_send.declined(header.acknowledged, self.peer.marked, self.now)?;
                self.pipeline.declined(unasked);
            }
            Message::SrcAvail { .. } if self.stream.shutdown.peer => {
                return Err(Violation::OutOfTurn.into())
            }
            Message::SrcAvail { .. } | Message::RdmaWrCompl(_)
                if self.stream.shutdown.refuses_payload() =>
            {
                return Err(self.forfeit())
            }
            Message::SrcAvail { buffer, .. } => {
                self.sink.offered(buffer, 0, self.sink_avail.is_open())?
            }
            Message::ModeChange { mode, from_sink } => self.take_mode(mode, from_sink)?,
            Message::SinkAvail { buffer, non_discards } => {
                if self.pipeline.offered(buffer, non_discards)? {
                    self.clocks
                        .held
                        .take()
                        .into_iter()
                        .for_each(|since| self.zcopy_send.measure(self.now.since(since)));
                    self.zcopy_send.void(self.now);
                }
            }
            Message::RdmaWrCompl(count) => {
                self.sink_avail.written(count, self.now)?;
                // The writer's call may be waiting to get its pages back.
                (self.close.heard_payload, self.owes_update) =
                    (true, self.owes_update || self.resumes());
                self.count_in(Path::Written, count as usize);
            }
            Message::SinkAvailCancel => self.pipeline.cancelled(),
            Message::SinkCancelAck => self.sink_avail.acknowledged()?,
            Message::Map(extent) => {
                self.resumption.has_mapped = true;
                self.extents.mapped(&mut self.link, extent)?
            }
            Message::Unmap { offset, len } => self.extents.unmapped(offset, len),
            Message::UnmapAck => self.mappings.acknowledged()?,
            Message::RdmaRdCompl(count) => {
                self.zcopy_send.read(count, header.acknowledged, self.now)?;
                self.count_out(Path::Direct, count as usize);
                if !self.peer.marked {
                    self.zcopy_send.repeat_cancel();
                }
            }
            Message::SrcAvailCancel => {
                self.sink.cancelled(header.sequence);
                self.reveal();
            }
            Message::ChRcvBuf(size) => self.resize(size)?,
            Message::ChRcvBufAck(size) => {
                self.peer_buffers.answered(size, header.credits, &self.config)?;
            }
            Message::Data { .. } | Message::Switch(_) | Message::PathProbe(_) => {}
        }
        Ok(())
    }

    fn take_mode(&mut self, mode: Mode, from_sink: bool) -> Result<(), Violation> {
        if from_sink {
            return self.pipeline.asked_for(mode);
        }
        self.sink_avail.void();
        self.sink.change_mode(mode)
    }

    fn take_disconn(&mut self) -> Result<(), Violation> {
        if self.close.heard_disconn || self.sink.is_open() {
            return Err(Violation::OutOfTurn);
        }
        (self.close.heard_disconn, self.stream.shutdown.peer) = (true, true);
        self.sink_avail.void();
        self.close.since = self.now;
        if let Some(ours) = self.close.disconn {
            self.close.answered = self.credits.is_acknowledged(ours);
            // When two DisConns cross, neither acknowledges the other.
            self.close.owes_acknowledgement = !self.close.answered;
            self.close.delivered |= self.close.answered;
        }
        if self.switch.is_upgrade() {
            self.close.owes_acknowledgement |= self.close.heard_payload;
            // An earlier acknowledgement may still be on its way.
            self.unconfirmed |= !self.config.sends_are_acknowledged;
        }
        Ok(())
    }

    #[inline(always)]
    fn enqueue(
        &mut self,
        buffer: L::Buffer,
        part: Range<usize>,
        path: Path,
    ) -> Result<Option<L::Buffer>, Violation> {
        let pressure = self.stream.rx.memory() >= self.settings.receive_buffer / 4;
        let (len, spare) = (part.len(), self.stream.rx.push(buffer, part, pressure)?);
        self.count_in(path, len);
        self.news.readable = true;
        Ok(spare)
    }

    /// Shows the reader the first bytes of an advertisement whose rest will not be staged.
    pub(super) fn reveal(&mut self) {
        self.news.readable |= self.stream.rx.is_hiding();
        self.stream.rx.hide(0);
    }

    /// Reposts a buffer if control messages need it, so that they never wait for an allocation.
    fn reuse(&mut self, buffer: L::Buffer) -> Result<(), Failure> {
        if self.posted.count() >= CONTROL_BUFFERS || self.close.link_state != LinkState::Up {
            self.pool.put(buffer);
            return Ok(());
        }
        // While the size is changing, the old one would never be used up.
        let stale = Size::fitting(buffer.len(), &self.config) != self.posted.size();
        if let Some(fresh) = stale.then(|| self.take_buffer(self.posted.size())).flatten() {
            if self.post_receive(fresh)? {
                self.pool.free(buffer);
                return Ok(());
            }
        }
        self.post_receive(buffer).map(drop)
    }

    /// Returns whether the link took the buffer.
    fn post_receive(&mut self, buffer: L::Buffer) -> Result<bool, Failure> {
        let size = Size::fitting(buffer.len(), &self.config);
        let Some(refused) = self.link.post_receive(buffer)? else {
            self.posted.add(size);
            return Ok(true);
        };
        self.pool.put(refused);
        self.clocks.short_of_memory.get_or_insert(self.now);
        Ok(false)
    }

    pub(super) fn buffers_wanted(&self) -> u16 {
        let slots = self.stream.rx.free_slots().saturating_sub(self.sink.staging());
        // Memory that no reader will come to free must not keep the window shut.
        let held = if self.stream.rx.is_dry() { 0 } else { self.stream.rx.memory() };
        let wanted = self.posted.wanted(&self.config, self.settings.receive_buffer, held, slots);
        if !self.peer.marked && self.sink.is_open() {
            let limit = self.settings.receive_buffer;
            return wanted.max(self.posted.wanted_for_cancel(&self.config, limit, held, slots));
        }
        wanted
    }

    /// Posts as many buffers as the reader has room for.
    #[inline(always)]
    pub(super) fn replenish(&mut self) -> Result<(), Failure> {
        if self.posted.is_full() {
            self.clocks.short_of_memory = None;
            return Ok(());
        }
        self.post_receives()
    }

    fn post_receives(&mut self) -> Result<(), Failure> {
        for _ in self.posted.count()..self.buffers_wanted() {
            let Some(buffer) = self.take_buffer(self.posted.size()) else {
                self.clocks.short_of_memory.get_or_insert(self.now);
                return Ok(());
            };
            if !self.post_receive(buffer)? {
                return Ok(());
            }
        }
        self.clocks.short_of_memory = None;
        Ok(())
    }
}
