// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The receive call.

use super::super::call::{Destination, Loan, Receiving, Step, Turn, Urgent};
use super::super::close::Fate;
use super::super::link::Link;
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
        if first || matches!(call.loan, Loan::Refused) {
            self.observe_reader(call, to);
        }
        let step = self.drain(call, to);
        self.recv_turn = Turn::during(step);
        call.has_turn = self.recv_turn != Turn::Free;
        // A reader that is about to wait may be waiting for the answer to gathered writes.
        self.pushing |= step == Step::Blocked && call.options.blocking && !self.is_corked();
        let hiding = self.rx.is_hiding();
        self.drive();
        // Posting may have failed or declined the advertisement, and nothing else would say so.
        let changed = hiding && !self.rx.is_hiding() || self.close.failure.is_some();
        if step == Step::Blocked && changed {
            return self.recv(call, to);
        }
        step
    }

    /// Ends a call whose last step was not [`Step::Lent`], and returns its count.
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
        self.rx.urgent(peek)
    }

    /// Stages advertised bytes from now on, because the program asks how many have arrived.
    pub fn want_all_queued(&mut self) {
        self.sink.observe_reader(0);
        self.drive();
    }

    fn observe_reader(&mut self, call: &Receiving<L::Pages>, to: &impl Destination) {
        let direct = self.config.can_register && !matches!(call.loan, Loan::Refused);
        self.sink.observe_reader(if direct { to.contiguous() } else { 0 });
        if !self.sink.prefers_staging() && !self.sink.is_reading() {
            self.rx.hide(0);
        }
    }

    fn drain(&mut self, call: &mut Receiving<L::Pages>, to: &mut impl Destination) -> Step {
        if matches!(call.loan, Loan::Lent) {
            let Some(landed) = self.sink.collect() else { return Step::Lent };
            to.skip(landed);
            call.received = call.received.saturating_add(landed);
            call.loan = Loan::Possible;
        }
        let before = call.received;
        let stopped = self.copy_out(call, to);
        if call.received != before {
            // Data came while pages were being pinned, and now lies in them.
            drop(call.loan.take_pinned());
        }
        if let Some(step) = stopped.or_else(|| self.read_directly(call, to)) {
            return step;
        }
        let over = self.close.peer_ended || self.close.read_shut || self.close.failure.is_some();
        if over {
            Step::Closed
        } else {
            Step::Blocked
        }
    }

    /// Copies queued bytes, and stops at an urgent one as TCP does. Returns a step unless the
    /// queue ran dry.
    fn copy_out(
        &mut self,
        call: &mut Receiving<L::Pages>,
        to: &mut impl Destination,
    ) -> Option<Step> {
        loop {
            let head = self.rx.position();
            let position = match call.options.peek {
                Some(offset) => {
                    (*call.position.get_or_insert(head.saturating_add(offset as u64))).max(head)
                }
                None => head,
            };
            let (bytes, mark) = (self.rx.bytes_at(position), self.rx.distance_to_mark(position));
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
                None => self.rx.consume(passed, &mut self.pool),
            }
            if !whole {
                return Some(Step::Fault);
            }
        }
    }

    /// Has the peer's advertisement read into the call's own pages, if that can be done now.
    fn read_directly(
        &mut self,
        call: &mut Receiving<L::Pages>,
        to: &impl Destination,
    ) -> Option<Step> {
        let pages = call.loan.take_pinned();
        let offer = self.sink.next_direct().filter(|_| self.close.fate == Fate::Up)?;
        let possible = matches!(call.loan, Loan::Possible) && to.contiguous() > 0;
        if call.interrupted {
            return None;
        }
        if !possible || !self.link.has_room() {
            self.sink.observe_reader(0);
            return None;
        }
        let Some(pages) = pages else {
            return Some(Step::Pin(to.contiguous().min(offer.len as usize)));
        };
        self.clocks.untrimmed = true;
        match self.link.read_to_pages(pages, offer) {
            Ok(0) => {
                call.loan = Loan::Refused;
                self.sink.observe_reader(0);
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
        call.loan = Loan::Lent;
        Some(Step::Lent)
    }
}
