// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The receive call.

use super::super::call::{CallPages, Receiving, Step, Turn};
use super::super::close::LinkState;
use super::super::error::Failure;
use super::super::link::{Access, Link, Pinned};
use super::super::pool::Size;
use super::super::stream::{Destination, Urgent};
use super::super::wire::{Message, Remote};
use super::Endpoint;

impl<L: Link> Endpoint<L> {
    /// Fills as much of `to` as it can without waiting.
    ///
    /// [`Step::Blocked`] means that all there is has been taken, which may be enough for the
    /// caller, and [`Step::Closed`] that no more will come.
    pub fn recv(&mut self, call: &mut Receiving<L::Pages>, to: &mut impl Destination) -> Step {
        if let Some(step) = self.recv_turn.obstacle().filter(|_| !call.has_turn) {
            return step;
        }
        let first = !core::mem::replace(&mut call.started, true);
        if first || matches!(call.pages, CallPages::Refused) {
            let is_direct = self.config.can_register && !matches!(call.pages, CallPages::Refused);
            let direct = if is_direct { to.contiguous() } else { 0 };
            self.observe_reader(direct);
            if first {
                let large = call.options.sink_avail_above.is_some_and(|above| direct > above);
                self.sink_avail
                    .request_pipeline(large && self.has_modes() && !self.stream.shutdown.read);
                call.may_advertise = self.sink_avail.requests_pipeline();
            }
        }
        let step = self.drain(call, to);
        if step == Step::Blocked
            && call.received == 0
            && !(call.may_advertise && matches!(call.pages, CallPages::Possible))
        {
            self.sink_avail.request_pipeline(false);
        }
        self.recv_turn = Turn::during(step);
        call.has_turn = self.recv_turn != Turn::Free;
        // A reader that is about to wait may be waiting for the answer to coalesced writes.
        self.pushing |= step == Step::Blocked && call.options.blocking && !self.is_corked();
        let hiding = self.stream.rx.is_hiding();
        self.drive_fast();
        // Posting may have failed or declined the advertisement, and nothing else would say so.
        let changed = hiding && !self.stream.rx.is_hiding() || self.close.failure.is_some();
        if step == Step::Blocked && changed
            || step == Step::ZeroCopy && self.sink_avail.is_returned()
        {
            return self.recv(call, to);
        }
        step
    }

    /// Ends a call whose last step was not [`Step::ZeroCopy`], and returns its count.
    pub fn end_recv(&mut self, call: Receiving<L::Pages>) -> usize {
        if call.has_turn {
            self.recv_turn = Turn::Free;
        }
        call.received
    }

    /// Reads the urgent byte out of band.
    pub fn recv_urgent(&mut self, peek: bool) -> Urgent {
        if self.settings.urgent_inline {
            return Urgent::None;
        }
        self.stream.rx.urgent(peek)
    }

    /// Stages advertised bytes from now on, because the program polls or asks how many have arrived.
    pub fn want_all_queued(&mut self) {
        self.sink.observe_reader(0, &self.config);
        if self.sink_avail.requests_pipeline() {
            self.sink_avail.back_off();
        }
        self.drive();
    }

    /// Judges the reader by a call that could take `direct` bytes into its own pages.
    fn observe_reader(&mut self, direct: usize) {
        self.sink.observe_reader(direct, &self.config);
        if !self.sink.prefers_staging() && !self.sink.is_reading() {
            self.stream.rx.hide(0);
        }
    }

    fn drain(&mut self, call: &mut Receiving<L::Pages>, to: &mut impl Destination) -> Step {
        if matches!(call.pages, CallPages::Taken) {
            if call.interrupted || self.stream.shutdown.read {
                self.sink_avail.withdraw(self.now);
            }
            let Some(landed) = self.sink.collect().or_else(|| self.sink_avail.collect()) else {
                return Step::ZeroCopy;
            };
            let landed = self.take_landing(landed);
            to.skip(landed);
            call.received = call.received.saturating_add(landed);
            call.pages = CallPages::Possible;
        }
        let has_pages = matches!(call.pages, CallPages::Pinned(_));
        let is_fresh = call.received == 0 && call.options.peek.is_none();
        if self.on_fast_path && self.stream.rx.is_empty() && is_fresh && !has_pages {
            return Step::Blocked;
        }
        let before = call.received;
        let stopped = self.copy_out(call, to);
        if call.received != before {
            // Data came while pages were being pinned, and now lies in them.
            drop(call.pages.take_pinned());
        }
        if let Some(step) = stopped.or_else(|| self.use_pages(call, to)) {
            return step;
        }
        if self.resumption.has_moved_rx {
            return Step::Moved;
        }
        let over =
            self.stream.shutdown.peer || self.stream.shutdown.read || self.close.failure.is_some();
        if over {
            Step::Closed
        } else {
            Step::Blocked
        }
    }

    /// Lets go of the pages in which `count` bytes have landed, and returns how many of them the
    /// program can see. If it has put other memory at its buffer's address, that is none: they are
    /// queued instead, ahead of any that came after them, to be copied like any others.
    fn take_landing(&mut self, count: usize) -> usize {
        let Some(mut pages) = self.landing.take() else { return count };
        if count == 0 || self.link.is_in_place(&mut pages) {
            return count;
        }
        if self.requeue(&pages, count).is_none() {
            // What follows the gap must not be read.
            self.stream.rx.clear();
            self.fail(Failure::Aborted);
        }
        0
    }

    #[cold]
    fn requeue(&mut self, pages: &L::Pages, count: usize) -> Option<()> {
        let size = self.config.large_buffer;
        let starts = (0..count).step_by(size);
        self.stream.rx.widen(&mut self.link, starts.len())?;
        for start in starts.rev() {
            let (mut buffer, len) =
                (self.take_buffer(Size::Large)?, size.min(count.saturating_sub(start)));
            pages.copy(start, buffer.get_mut(..len)?);
            self.stream.rx.push_front(buffer, len)?;
        }
        Some(())
    }

    /// Copies queued bytes, and stops at an urgent one as TCP does. Returns a step unless the
    /// queue ran dry.
    fn copy_out(
        &mut self,
        call: &mut Receiving<L::Pages>,
        to: &mut impl Destination,
    ) -> Option<Step> {
        loop {
            let head = self.stream.rx.position();
            let position = match call.options.peek {
                Some(offset) => {
                    (*call.position.get_or_insert(head.saturating_add(offset as u64))).max(head)
                }
                None => head,
            };
            let (bytes, mark) =
                (self.stream.rx.bytes_at(position), self.stream.rx.distance_to_mark(position));
            if call.received > 0 && (to.left() == 0 || mark == Some(0)) {
                return Some(Step::Done);
            }
            if bytes.is_empty() {
                return None;
            }
            if to.left() == 0 {
                return Some(Step::Done);
            }
            let (passed, whole) = if mark == Some(0) && !self.settings.urgent_inline {
                call.urg_hole = true;
                (1, true)
            } else {
                let most =
                    mark.filter(|&distance| distance > 0).unwrap_or(usize::MAX).min(to.left());
                let bytes = bytes.get(..most).unwrap_or(bytes);
                let copied = if call.options.discard {
                    to.skip(bytes.len());
                    bytes.len()
                } else {
                    to.copy(bytes)
                };
                call.received = call.received.saturating_add(copied);
                (copied, copied == bytes.len())
            };
            match call.options.peek {
                Some(_) => call.position = Some(position.saturating_add(passed as u64)),
                None => {
                    if let Err(failure) = self.stream.rx.consume(passed, &mut self.pool) {
                        // The bytes that were just copied must not be read again.
                        self.stream.rx.clear();
                        return Some(self.fail_call(failure));
                    }
                }
            }
            if !whole {
                return Some(Step::Fault);
            }
        }
    }

    /// Has the next bytes brought straight to the call's own pages, if that can be done now.
    fn use_pages(&mut self, call: &mut Receiving<L::Pages>, to: &impl Destination) -> Option<Step> {
        let pages = call.pages.take_pinned();
        if call.interrupted || self.close.link_state != LinkState::Up {
            return None;
        }
        match self.sink.next_direct() {
            Some(offer) => self.read_directly(call, to, offer, pages),
            None if self.may_advertise(call) => self.send_sink_avail(call, to, pages),
            None => None,
        }
    }

    fn may_advertise(&self, call: &Receiving<L::Pages>) -> bool {
        self.sink.is_pipelined()
            && call.may_advertise
            && call.received == 0
            && matches!(call.pages, CallPages::Possible)
            && self.sink_avail.requests_pipeline()
            && !self.sink.is_open()
            && self.stream.rx.is_empty()
            && !self.stream.shutdown.peer
            && self.link.has_room()
            && self.allows_control()
    }

    /// Sends SinkAvail.
    fn send_sink_avail(
        &mut self,
        call: &mut Receiving<L::Pages>,
        to: &impl Destination,
        pages: Option<L::Pages>,
    ) -> Option<Step> {
        let Some(pages) = pages else { return Some(Step::Pin(to.contiguous())) };
        (call.may_advertise, self.clocks.untrimmed) = (false, true);
        let posted = match self.link.register_mr(pages, 0, Access::Write, false) {
            Ok(Ok((mr, buffer))) => {
                let worthwhile = call.options.sink_avail_above.unwrap_or(0);
                let non_discards = self.sink_avail.open(mr, buffer.len, worthwhile, self.now);
                self.post_control(Message::SinkAvail { buffer, non_discards }).map(drop)
            }
            Ok(Err(_)) => {
                self.sink_avail.back_off();
                return None;
            }
            Err(failure) => Err(failure),
        };
        if let Err(failure) = posted {
            self.sink_avail.lose();
            self.break_link(failure);
        }
        call.pages = CallPages::Taken;
        Some(Step::ZeroCopy)
    }

    fn read_directly(
        &mut self,
        call: &mut Receiving<L::Pages>,
        to: &impl Destination,
        offer: Remote,
        pages: Option<L::Pages>,
    ) -> Option<Step> {
        let possible = matches!(call.pages, CallPages::Possible) && to.contiguous() > 0;
        // Of two Reads that would wait for each other, the side that connected declines its own.
        let may_cross =
            self.config.active && self.config.crossing_reads_stall && !self.zcopy_send.is_empty();
        if !possible || may_cross || !self.link.has_room() {
            self.sink.observe_reader(0, &self.config);
            return None;
        }
        let Some(pages) = pages else {
            return Some(Step::Pin(to.contiguous().min(offer.len as usize)));
        };
        self.clocks.untrimmed = true;
        match self.link.read_to_pages(pages, offer) {
            Ok(0) => {
                call.pages = CallPages::Refused;
                self.sink.observe_reader(0, &self.config);
                return None;
            }
            Ok(count) => self.sink.began_direct(count),
            Err(failure) => {
                // The link keeps the pages until it is destroyed.
                self.sink.began_direct(0);
                self.break_link(failure);
            }
        }
        self.begin_operation();
        call.pages = CallPages::Taken;
        Some(Step::ZeroCopy)
    }
}
