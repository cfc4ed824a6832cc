// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The send call.

use super::super::call::{CallPages, Sending, Step, Turn};
use super::super::close::LinkState;
use super::super::link::{Link, Pinned};
use super::super::stream::Source;
use super::super::wire::Capabilities;
use super::Endpoint;

impl<L: Link> Endpoint<L> {
    /// Takes as much of `source` as it can without waiting.
    pub fn send(&mut self, call: &mut Sending<L::Pages>, source: &mut impl Source) -> Step {
        if let Some(step) = self.send_turn.obstacle().filter(|_| !call.has_turn) {
            return if self.can_send() { step } else { self.refusal() };
        }
        loop {
            let step = self.fill(call, source);
            self.send_turn = Turn::during(step);
            call.has_turn = self.send_turn != Turn::Free;
            match step {
                Step::Done => self.finish_write(call),
                Step::Blocked | Step::NoMemory => self.pushing = true,
                _ => {}
            }
            self.drive_fast();
            // Posting may have failed, made room or freed a pinned range, and nothing else would
            // say so.
            match step {
                Step::ZeroCopy if self.zcopy_send.is_returned() => {}
                Step::Blocked if !self.can_send() => return self.refusal(),
                Step::Blocked if self.send_room() > 0 && self.zcopy_send.has_room() => {}
                _ => return step,
            }
        }
    }

    /// Ends a call whose last step was not [`Step::ZeroCopy`], and returns its count.
    pub fn end_send(&mut self, call: Sending<L::Pages>) -> usize {
        if call.has_turn {
            self.send_turn = Turn::Free;
        }
        call.sent
    }

    /// How many more bytes the socket's buffer takes.
    pub(super) fn send_room(&self) -> usize {
        self.stream.tx.room(&self.settings, self.zcopy_send.detached())
    }

    pub(super) fn can_send(&self) -> bool {
        self.close.failure.is_none() && !self.stream.shutdown.write && !self.resumption.has_moved_tx
    }

    /// The step for a call that cannot send.
    fn refusal(&self) -> Step {
        if self.resumption.has_moved_tx {
            Step::Moved
        } else {
            Step::Closed
        }
    }

    fn fill(&mut self, call: &mut Sending<L::Pages>, source: &mut impl Source) -> Step {
        if matches!(call.pages, CallPages::Taken) {
            if call.interrupted {
                self.zcopy_send.withdraw(self.now);
            }
            let Some(taken) = self.zcopy_send.collect() else { return Step::ZeroCopy };
            source.skip(taken);
            call.sent = call.sent.saturating_add(taken);
            call.pages = CallPages::Possible;
        }
        if let Some(pages) = call.pages.take_pinned().filter(|_| self.may_zcopy(call)) {
            if let Some(step) = self.send_zcopy(call, source, pages) {
                return step;
            }
        }
        loop {
            if source.left() == 0 && (call.sent > 0 || self.can_send()) {
                return Step::Done;
            }
            if !self.can_send() {
                return self.refusal();
            }
            if let Some(step) =
                self.ask_for_pages(call, source).or_else(|| self.copy_in(call, source))
            {
                return step;
            }
        }
    }

    fn may_zcopy(&self, call: &Sending<L::Pages>) -> bool {
        matches!(call.pages, CallPages::Possible)
            && !call.interrupted
            && !call.options.urgent
            && self.can_send()
            && self.close.link_state == LinkState::Up
            && self.peer.has(Capabilities::READS)
            && self.config.can_register
            && (self.zcopy_send.is_willing() && self.pipeline.allows_zcopy()
                || self.must_queue(call))
    }

    /// A call whose bytes were all copied would be notified ahead of earlier ones.
    fn must_queue(&self, call: &Sending<L::Pages>) -> bool {
        call.options.notified && call.sent == 0 && !self.zcopy_send.is_empty()
    }

    /// Returns a step if the next bytes are to go without a copy.
    fn ask_for_pages(&self, call: &Sending<L::Pages>, source: &impl Source) -> Option<Step> {
        let (above, len) = (call.options.zcopy_above?, source.contiguous());
        // The short end of a splice joins the pages before it. As Data it would have to wait for them.
        let joins = call.options.detach
            && !call.options.notified
            && !self.zcopy_send.is_empty()
            && self.zcopy_send.is_writable();
        if !(len > above || len > 0 && (joins || self.must_queue(call))) || !self.may_zcopy(call) {
            return None;
        }
        // As in TCP, the last part may overfill the socket's buffer.
        let most = match self.send_room() {
            room @ 1.. if call.options.detach => room.max(above.saturating_add(1)),
            _ if call.options.detach => return Some(Step::Blocked),
            _ => len,
        };
        Some(if self.zcopy_send.has_room() { Step::Pin(len.min(most)) } else { Step::Blocked })
    }

    /// Returns a step if the call must wait for the pages.
    fn send_zcopy(
        &mut self,
        call: &mut Sending<L::Pages>,
        source: &mut impl Source,
        pages: L::Pages,
    ) -> Option<Step> {
        let (len, detach) = (pages.size(), call.options.detach);
        self.on_fast_path = false;
        self.switch.mark_used();
        self.stream.tx.seal(false);
        if let Err(failure) = self.zcopy_send.push(pages, self.stream.tx.end(), detach, self.now) {
            return Some(self.fail_call(failure));
        }
        if !detach {
            call.pages = CallPages::Taken;
            return Some(Step::ZeroCopy);
        }
        source.skip(len);
        call.sent = call.sent.saturating_add(len);
        self.clocks.sent = self.now;
        None
    }

    /// Copies up to one message's worth. Returns a step if the call cannot go on.
    fn copy_in(&mut self, call: &mut Sending<L::Pages>, source: &mut impl Source) -> Option<Step> {
        let room = self.send_room();
        if room == 0 {
            return Some(Step::Blocked);
        }
        if !self.stream.tx.has_open_segment() {
            let Some(buffer) = self.take_send_buffer() else { return Some(Step::NoMemory) };
            if let Err(failure) = self.stream.tx.open(buffer, self.peer_buffers.size()) {
                return Some(self.fail_call(failure));
            }
        }
        self.switch.mark_used();
        let (copied, whole) = self.stream.tx.append(source, room);
        call.sent = call.sent.saturating_add(copied);
        self.zcopy_send.copied(copied);
        self.clocks.sent = self.now;
        if !whole {
            return Some(Step::Fault);
        }
        // As in TCP, a write to a peer that has closed and gone is taken whole before it fails.
        if source.left() > 0
            && !self.stream.tx.has_open_segment()
            && self.close.link_state == LinkState::Up
        {
            // The device works on this message while the next is copied.
            self.peer_buffers.grow(&self.config, &self.peer);
            self.filling = true;
            self.drive();
            self.filling = false;
        }
        None
    }

    /// Decides whether the end of a write waits for the next one.
    fn finish_write(&mut self, call: &Sending<L::Pages>) {
        if call.sent == 0 {
            return;
        }
        if call.options.urgent {
            self.stream.tx.seal(true);
        }
        self.more = call.options.more;
        // The tail of a large write gains little by coalescing, and its reader waits for it.
        self.pushing |= !self.is_corked() && call.sent > self.peer_buffers.size() / 2;
    }
}
