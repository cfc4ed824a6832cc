// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The send call.

use super::super::call::{Loan, Sending, Source, Step, Turn};
use super::super::close::Fate;
use super::super::link::Link;
use super::super::pool::Size;
use super::Endpoint;

impl<L: Link> Endpoint<L> {
    /// Takes as much of `source` as it can without waiting.
    pub fn send(&mut self, call: &mut Sending<L::Pages>, source: &mut impl Source) -> Step {
        if let Some(step) = self.send_turn.obstacle().filter(|_| !call.has_turn) {
            return if self.can_send() { step } else { Step::Closed };
        }
        let step = self.fill(call, source);
        self.send_turn = Turn::during(step);
        call.has_turn = self.send_turn != Turn::Free;
        match step {
            Step::Done => self.finish_write(call),
            Step::Blocked | Step::NoMemory => self.pushing = true,
            _ => {}
        }
        self.drive();
        // Posting may have failed or freed a queued advertisement's pages, and nothing else would
        // say so.
        match step {
            Step::Lent if self.lender.is_returned() => self.send(call, source),
            Step::Blocked if !self.can_send() => Step::Closed,
            _ => step,
        }
    }

    /// Ends a call whose last step was not [`Step::Lent`], and returns its count.
    pub fn end_send(&mut self, call: Sending<L::Pages>) -> usize {
        if call.has_turn {
            self.send_turn = Turn::Free;
        }
        call.sent
    }

    fn can_send(&self) -> bool {
        self.close.failure.is_none() && !self.close.is_write_shut()
    }

    fn fill(&mut self, call: &mut Sending<L::Pages>, source: &mut impl Source) -> Step {
        if matches!(call.loan, Loan::Lent) {
            if call.interrupted {
                self.lender.withdraw(self.now);
            }
            let Some(taken) = self.lender.collect() else { return Step::Lent };
            source.skip(taken);
            call.sent = call.sent.saturating_add(taken);
            call.loan = Loan::Possible;
        }
        let pages = call.loan.take_pinned();
        if let Some(pages) = pages.filter(|_| self.may_lend(call)) {
            self.switch.mark_used();
            self.lender.lend(pages, self.now);
            call.loan = Loan::Lent;
            self.pushing = true;
            return Step::Lent;
        }
        loop {
            if source.left() == 0 && (call.sent > 0 || self.can_send()) {
                return Step::Done;
            }
            if !self.can_send() {
                return Step::Closed;
            }
            let large = call.options.lend_above.is_some_and(|above| source.contiguous() > above);
            if large && self.may_lend(call) {
                return Step::Pin(source.contiguous());
            }
            if let Some(step) = self.copy_in(call, source) {
                return step;
            }
        }
    }

    fn may_lend(&self, call: &Sending<L::Pages>) -> bool {
        matches!(call.loan, Loan::Possible)
            && !call.interrupted
            && !call.options.urgent
            && self.can_send()
            && self.close.fate == Fate::Up
            && self.peer.reads
            && self.config.can_register
            && self.lender.is_willing()
    }

    /// Copies up to one message's worth. Returns a step if the call cannot go on.
    fn copy_in(&mut self, call: &mut Sending<L::Pages>, source: &mut impl Source) -> Option<Step> {
        let room = self.tx.room(&self.settings);
        if room == 0 {
            return Some(Step::Blocked);
        }
        if !self.tx.has_open_segment() {
            let limit = self.peer_buffers.size();
            // Shorter messages are better than large buffers that stay half empty.
            let wasteful = limit <= self.config.large_buffer / 2;
            let size = if wasteful { Size::Small } else { Size::fitting(limit, &self.config) };
            let Some(buffer) = self.pool.take(&mut self.link, size) else {
                return Some(Step::NoMemory);
            };
            self.tx.open(buffer, limit);
        }
        self.switch.mark_used();
        let (copied, whole) = self.tx.append(source, room);
        call.sent = call.sent.saturating_add(copied);
        self.lender.copied(copied);
        self.clocks.sent = self.now;
        if !whole {
            return Some(Step::Fault);
        }
        // As in TCP, a write to a peer that has closed and gone is taken whole before it fails.
        if source.left() > 0 && !self.tx.has_open_segment() && self.close.fate == Fate::Up {
            // The device works on this message while the next is copied.
            self.peer_buffers.grow(&self.config, &self.peer);
            self.drive();
        }
        None
    }

    /// Decides whether the end of a write waits for the next one.
    fn finish_write(&mut self, call: &Sending<L::Pages>) {
        if call.sent == 0 {
            return;
        }
        if call.options.urgent {
            self.tx.mark_urgent();
        }
        self.more = call.options.more;
        // The tail of a large write gains little by gathering, and its reader waits for it.
        self.pushing |= !self.is_corked() && call.sent > self.peer_buffers.size() / 2;
    }
}
