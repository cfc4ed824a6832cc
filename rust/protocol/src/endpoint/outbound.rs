// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What to post next, and when.

use super::super::error::Failure;
use super::super::kept::{Part, Place};
use super::super::link::{Event, Link, Path, COPY_MIN};
use super::super::pool::Size;
use super::super::wire::{Capabilities, Header, Message, Remote, HEADER_LEN};
use super::Endpoint;

impl<L: Link> Endpoint<L> {
    /// Posts until nothing is due or the send queue is full.
    pub(super) fn transmit(&mut self) -> Result<(), Failure> {
        let posted = self.post_all();
        posted.and(self.link.ring_doorbell())?;
        self.zcopy_send.release(&mut self.link);
        self.watch_queue();
        Ok(())
    }

    #[inline(always)]
    fn post_all(&mut self) -> Result<(), Failure> {
        while self.link.has_room() && self.post_next()? {}
        Ok(())
    }

    /// Returns whether anything was due. Payload goes ahead of updates, because it carries
    /// credits too.
    #[inline(always)]
    pub(super) fn post_next(&mut self) -> Result<bool, Failure> {
        Ok(self.invalidate_next()?
            || self.stage()?
            || self.send_control()?
            || self.send_path_probe()?
            || self.switch.is_announced()
                && (self.send_placement_message()?
                    || self.change_mode()?
                    || self.send_payload()?
                    || self.send_disconn()?)
            || self.send_ping()?
            || self.send_update()?
            || self.probe()?)
    }

    /// Starts and stops the clocks of payload that waits.
    #[inline(always)]
    pub(super) fn watch_queue(&mut self) {
        self.time_queue();
        self.watch_peer();
    }

    #[inline(always)]
    fn time_queue(&mut self) {
        let waiting = !self.stream.tx.is_empty();
        self.pushing &= waiting;
        if !waiting && self.zcopy_send.is_empty() {
            return self.clocks.queue_emptied();
        }
        if !waiting && self.zcopy_send.detached() == 0 || self.credits.allows_payload() {
            self.clocks.starved = None;
        } else if self.clocks.starved.is_none() {
            self.clocks.starved = Some(self.now);
            self.link.note(Event::OutOfCredits);
        }
        let corked = waiting && self.is_corked() && !self.pushing;
        self.clocks.corked = corked.then(|| self.clocks.corked.unwrap_or(self.now));
        // The peer's reader cannot come again before what was written to it has arrived.
        let held =
            self.pipeline.awaits_target() && self.stream.tx.in_flight() == 0 && self.has_bulk();
        self.clocks.held = held.then(|| self.clocks.held.unwrap_or(self.now));
    }

    /// Notes that payload has left.
    pub(super) fn queue_moved(&mut self) {
        self.zcopy_send.queue_moved(self.now);
        (self.clocks.starved, self.clocks.corked) = (None, None);
    }

    pub(super) fn is_corked(&self) -> bool {
        self.settings.cork || self.more
    }

    /// Accounts for an operation that is about to be posted.
    pub(super) fn begin_operation(&mut self) {
        if self.outstanding == 0 {
            self.clocks.completed = self.now;
        }
        self.outstanding = self.outstanding.saturating_add(1);
        self.unsignalled.count = 0;
    }

    /// Numbers a message that is about to be posted as an operation, and writes its headers.
    #[inline(always)]
    pub(super) fn stamp(&mut self, message: Message, bytes: &mut [u8]) -> Result<Header, Failure> {
        let header = self.number(message, bytes)?;
        self.begin_send(message.payload());
        Ok(header)
    }

    #[inline(always)]
    fn begin_send(&mut self, payload: usize) {
        self.begin_operation();
        self.stream.tx.posted(payload);
    }

    #[inline(always)]
    fn number(&mut self, message: Message, bytes: &mut [u8]) -> Result<Header, Failure> {
        let mut header = self.credits.spend(self.posted.count(), self.sink.withheld())?;
        header.urgent_pending = matches!(message, Message::Data { urgent: true, .. });
        header.requests_pipeline = self.sink_avail.tell();
        message.emit(&header, bytes);
        self.link.note(Event::Sent(header, message));
        self.totals.messages_out = self.totals.messages_out.wrapping_add(1);
        let awaited = core::mem::take(&mut self.close.owes_acknowledgement);
        (self.owes_update, self.close.heard_payload) = (false, false);
        if message.payload() > 0 {
            self.pipeline.sent_payload();
            self.count_out(Path::Buffered, message.payload());
        }
        let delivers = message.payload() > 0 || matches!(message, Message::RdmaWrCompl(_));
        if delivers {
            self.last_payload = Some(header.sequence);
        }
        let last_word = self.stream.shutdown.orphan && !matches!(message, Message::Ping)
            || awaited && self.switch.is_upgrade()
            || matches!(message, Message::DisConn | Message::AbortConn);
        if delivers || last_word {
            self.unconfirmed = !self.config.sends_are_acknowledged;
        }
        Ok(header)
    }

    /// Sends a message that has no payload.
    pub(super) fn post_control(&mut self, message: Message) -> Result<Header, Failure> {
        self.post_report(message, None)
    }

    /// The same, for one that may make a `spent` key of the peer's useless.
    pub(super) fn post_report(
        &mut self,
        message: Message,
        spent: Option<u32>,
    ) -> Result<Header, Failure> {
        let mut bytes = [0; COPY_MIN];
        let header = self.stamp(message, &mut bytes)?;
        let invalidates =
            spent.filter(|_| self.config.can_register && self.peer.has(Capabilities::INVALIDATES));
        self.link.post_copy(bytes.get(..message.wire_len()).unwrap_or_default(), 0, invalidates)?;
        Ok(header)
    }

    pub(super) fn allows_payload(&self) -> bool {
        self.credits.allows_payload() && self.can_keep()
    }

    pub(super) fn allows_control(&self) -> bool {
        self.credits.allows_control(self.posted.count())
    }

    fn send_control(&mut self) -> Result<bool, Failure> {
        if !self.allows_control() {
            return Ok(false);
        }
        if let Some((report, spent)) = self.sink.take_report() {
            return self.post_report(report, spent).map(|_| true);
        }
        let due = (self.switch.take_announcement())
            .or_else(|| self.zcopy_send.take_cancel().then_some(Message::SrcAvailCancel))
            .or_else(|| self.sink_avail.take_cancel().then_some(Message::SinkAvailCancel))
            .or_else(|| self.pipeline.take_acknowledgement().then_some(Message::SinkCancelAck))
            .or_else(|| self.sink.take_change(&self.config, self.sink_avail.requests_pipeline()))
            .or_else(|| self.posted.take_answer(&self.config, &self.peer))
            .or_else(|| self.peer_buffers.take_request(&self.config));
        due.map_or(Ok(false), |message| self.post_control(message).map(|_| true))
    }

    /// It goes behind the payload that can be sent now, so that its answer covers all of that.
    fn send_ping(&mut self) -> Result<bool, Failure> {
        self.owes_ping |= self.needs_acknowledgement();
        if !self.owes_ping || !self.allows_control() {
            return Ok(false);
        }
        self.owes_ping = false;
        self.resumption.ping = Some(self.post_control(Message::Ping)?.sequence);
        Ok(true)
    }

    fn send_path_probe(&mut self) -> Result<bool, Failure> {
        if !self.allows_control() || !self.switch.take_probe() {
            return Ok(false);
        }
        let mut buffer = self.take_buffer(Size::Small).ok_or(Failure::Aborted)?;
        let len = buffer.len().min(self.peer_buffers.size());
        self.stamp(Message::PathProbe(len.saturating_sub(HEADER_LEN)), &mut buffer)?;
        self.kept.lend();
        self.link.post_buffer(buffer, len, 0).map(|()| true)
    }

    /// The first small write goes at once. Later ones coalesce behind it until it completes.
    pub(super) fn is_ready_to_send(&self) -> bool {
        self.stream.tx.has_full_segment()
            || self.pushing
            || !self.is_corked() && self.stream.tx.in_flight() == 0
    }

    #[inline(always)]
    pub(super) fn send_data(&mut self) -> Result<bool, Failure> {
        if !self.is_ready_to_send() || !self.allows_payload() {
            return Ok(false);
        }
        if self.stream.tx.can_merge(self.peer_buffers.size()) {
            self.merge_segments()?;
        }
        let Some(segment) = self.stream.tx.pop()? else { return Ok(false) };
        let payload = segment.payload();
        self.post_data(segment.buffer, payload, segment.urgent).map(|()| true)
    }

    /// What was queued before the peer's buffers grew is cut for the small ones. Each such message
    /// would use up a large buffer, and have the peer post more of those.
    #[cold]
    fn merge_segments(&mut self) -> Result<(), Failure> {
        let is_large = self.send_buffer_size() == Size::Large;
        let Some(buffer) = is_large.then(|| self.take_buffer(Size::Large)).flatten() else {
            return Ok(());
        };
        self.stream.tx.merge(buffer, self.peer_buffers.size(), |spare| self.pool.put(spare))
    }

    /// Sends Data whose payload is in place.
    pub(super) fn post_data(
        &mut self,
        mut buffer: L::Buffer,
        payload: usize,
        urgent: bool,
    ) -> Result<(), Failure> {
        let message = Message::Data { payload, urgent };
        let len = message.wire_len();
        let is_unsignalled = len <= self.config.copy_limit && self.may_go_unsignalled();
        let sequence = Some(self.number(message, &mut buffer)?.sequence);
        if !is_unsignalled {
            self.begin_send(payload);
        }
        self.resumption.first_out = self.resumption.first_out.or(buffer.get(HEADER_LEN).copied());
        self.queue_moved();
        if len > self.config.copy_limit {
            self.keep_lent(payload, urgent, sequence)?;
            return self.link.post_buffer(buffer, len, payload);
        }
        let bytes = buffer.get(..len).unwrap_or_default();
        let posted = if is_unsignalled {
            self.post_unsignalled(bytes, payload)
        } else {
            self.link.post_copy(bytes, payload, None)
        };
        if self.resumes() {
            self.keep(Part::of_segment(Place::Buffer(buffer), payload, urgent), sequence)?;
        } else {
            self.pool.put(buffer);
        }
        posted
    }

    /// A buffer for one of the peer's.
    pub(super) fn take_send_buffer(&mut self) -> Option<L::Buffer> {
        self.take_buffer(self.send_buffer_size())
    }

    fn send_buffer_size(&self) -> Size {
        let limit = self.peer_buffers.size();
        // Shorter messages are better than large buffers that stay half empty.
        let wasteful = limit <= self.config.large_buffer / 2;
        if wasteful {
            Size::Small
        } else {
            Size::fitting(limit, &self.config)
        }
    }

    /// Reads the next part of the peer's advertisement into a kernel buffer, if there is room.
    fn stage(&mut self) -> Result<bool, Failure> {
        let Some(offer) = self.sink.next_staged() else { return Ok(false) };
        // Only a completion shows that the device has its acknowledgement of an earlier Send.
        let is_covered = self.unsignalled.count == 0;
        if self.config.stages_alone && (self.outstanding > self.sink.staging() || !is_covered) {
            self.owes_probe |= !is_covered;
            return Ok(false);
        }
        let size =
            Size::fitting((offer.len as usize).min(self.settings.receive_buffer / 2), &self.config);
        let bytes = size.bytes(&self.config);
        let staging = self.sink.staging();
        let memory =
            self.stream.rx.memory().saturating_add(bytes.saturating_mul(staging.saturating_add(1)));
        let reader_is_dry = staging == 0 && self.stream.rx.is_dry();
        let promised = staging.saturating_add(self.posted.count().into());
        if self.stream.rx.free_slots() <= promised
            || memory > self.settings.receive_buffer && !reader_is_dry
        {
            return Ok(false);
        }
        match (self.config.can_read && self.config.can_stage)
            .then(|| self.take_buffer(size))
            .flatten()
        {
            Some(buffer) => {
                let len = offer.len.min(bytes as u32);
                self.begin_operation();
                self.sink.began_staging(len);
                self.link.read_to_buffer(buffer, Remote { len, ..offer })?;
            }
            None => {
                self.sink.decline();
                self.reveal();
            }
        }
        Ok(true)
    }

    /// Whether DisConn is to follow whatever is queued.
    pub(super) fn owes_disconn(&self) -> bool {
        self.stream.shutdown.write && !self.close.has_sent_disconn()
    }

    fn send_disconn(&mut self) -> Result<bool, Failure> {
        let reporting = !self.peer.marked && self.sink.is_open();
        if !self.owes_disconn() || self.has_unsent() || reporting || !self.allows_control() {
            return Ok(false);
        }
        self.close.disconn = Some(self.post_control(Message::DisConn)?.sequence);
        self.pipeline.end();
        self.close.since = self.now;
        Ok(true)
    }

    #[inline(always)]
    pub(super) fn send_update(&mut self) -> Result<bool, Failure> {
        let awaited = !self.peer.marked && self.zcopy_send.awaits_answer();
        let owed = self.owes_update
            || self.close.owes_acknowledgement
            || self.sink_avail.is_misleading()
                && self.sink.is_pipelined()
                && !self.stream.shutdown.peer
            || self.credits.owes_update(self.posted.count(), awaited);
        let due = owed && self.allows_control()
            || self.credits.allows_payload() && self.peer_buffers.take_filler();
        if due {
            self.post_control(Message::UPDATE)?;
        }
        Ok(due)
    }

    pub(super) fn probe(&mut self) -> Result<bool, Failure> {
        let ending = self.close.has_sent_disconn() || self.close.failure.is_some();
        if !(self.owes_probe || self.unconfirmed && ending) {
            return Ok(false);
        }
        (self.owes_probe, self.unconfirmed) = (false, false);
        self.begin_operation();
        self.link.post_probe().map(|()| true)
    }
}
