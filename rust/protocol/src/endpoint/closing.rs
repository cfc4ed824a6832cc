// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Shutdown, close and failure. The rules are in `close.rs`.

use super::super::call::Step;
use super::super::close::{LinkState, TcpState};
use super::super::error::Failure;
use super::super::link::{Event, Link};
use super::super::wire::Message;
use super::Endpoint;

impl<L: Link> Endpoint<L> {
    /// Makes receive calls return instead of waiting. As in TCP, data still arrives.
    pub fn shut_read(&mut self) {
        self.stream.shutdown.read = true;
        self.sink_avail.request_pipeline(false);
        self.drive();
    }

    /// Ends the stream after the data that is queued.
    pub fn shut_write(&mut self) {
        if !self.stream.shutdown.write {
            self.stream.shutdown.write = true;
            self.stream.shutdown.first = !self.stream.shutdown.peer;
            self.close.since = self.now;
            self.zcopy_send.withdraw(self.now);
            self.decline_if_ending();
            self.push();
        }
    }

    /// Once OFED has read our DisConn it sends no updates, so we could not report our Reads.
    pub(super) fn decline_if_ending(&mut self) {
        if !self.peer.marked && self.stream.shutdown.write {
            self.sink.decline();
            self.reveal();
        }
    }

    /// Lets the connection finish by itself, because its socket is closed. As in TCP, unread data
    /// makes that a reset.
    pub fn close(&mut self) {
        if !self.stream.rx.is_empty() || self.sink.has_unread() {
            self.abort();
        }
        self.stream.rx.clear();
        self.mappings.end(None, self.now);
        if self.close.has_sent_disconn() {
            // The DisConn is too old to tell the peer that its latest bytes were read.
            self.close.owes_acknowledgement |= self.credits.has_heard_news();
            self.unconfirmed = !self.config.sends_are_acknowledged;
        }
        (self.stream.shutdown.orphan, self.stream.shutdown.read) = (true, true);
        self.close.since = self.now;
        self.shut_write();
        self.drive();
    }

    /// Resets the connection, after sending what the peer has room for.
    pub fn abort(&mut self) {
        self.pipeline.leave(true);
        self.zcopy_send.back_off(self.now);
        self.push();
        self.fail(Failure::Aborted);
    }

    /// Has the stream end with its link, as it would on TCP too. Returns the failure for that.
    pub(super) fn forfeit(&mut self) -> Failure {
        self.resumption.is_agreed &= self.is_complete();
        Failure::Reset
    }

    /// Whether the stream outlives a failure of its link.
    fn survives(&self, failure: Failure) -> bool {
        failure != Failure::Aborted && (self.can_leave_whole() || self.is_stranded())
    }

    /// Once both streams are complete there is nothing left to go wrong.
    fn is_complete(&self) -> bool {
        self.stream.shutdown.peer && self.close.delivered
    }

    /// Ends the link at once. Unless the stream resumes, it fails too, and the peer sees a reset.
    pub fn fail(&mut self, failure: Failure) {
        if self.survives(failure) {
            return self.strand(Some(failure));
        }
        if matches!(failure, Failure::TimedOut | Failure::DeviceRemoved) || !self.established {
            return self.break_link(failure);
        }
        if self.close.link_state == LinkState::Up {
            self.close.link_state = LinkState::Aborting;
            // After DisConn, a disconnect alone would look orderly.
            self.close.owes_abort = self.close.has_sent_disconn();
        }
        self.record(failure);
        self.approach_end();
    }

    /// The same in the middle of a call, whose next step it returns.
    #[cold]
    pub(super) fn fail_call(&mut self, failure: Failure) -> Step {
        self.fail(failure);
        Step::Closed
    }

    /// Ends a connection whose link can carry nothing more.
    pub(super) fn break_link(&mut self, failure: Failure) {
        if self.survives(failure) {
            return self.strand(Some(failure));
        }
        self.close.link_state = LinkState::Down;
        self.record(failure);
    }

    fn record(&mut self, failure: Failure) {
        self.on_fast_path = false;
        let (peer_ended, write_shut) = (self.stream.shutdown.peer, self.stream.shutdown.write);
        if self.close.failure.is_some() || self.is_complete() {
            return;
        }
        let failure = match failure {
            Failure::Reset if peer_ended && !write_shut => Failure::BrokenPipe,
            other => other,
        };
        self.close.failure = Some(failure);
        self.close.since = self.now;
        self.link.note(Event::Failed(failure));
        self.stream.tx.clear();
        self.unsignalled.payload = 0;
        self.kept.clear();
        self.stream.rx.hide(0);
        self.zcopy_send.fail(self.now);
        if self.resumption.is_destroyed() {
            self.zcopy_send.abandon();
        }
    }

    /// Takes the news that the peer has disconnected. [`Self::advance`] must have come first, for
    /// the messages that it sent before.
    pub fn peer_disconnected(&mut self) {
        while self.news.backlog {
            self.advance(self.now);
        }
        self.link_closed();
    }

    /// Whether the peer has every byte that was written. It must have said so, since its device
    /// still completes a Send that comes just after it has closed.
    fn has_all_arrived(&self) -> bool {
        !self.has_unsent() && self.last_payload.is_none()
    }

    /// Whether the peer might go back to TCP without some of our bytes.
    pub(super) fn is_in_doubt(&self) -> bool {
        self.switch.is_in_doubt(self.last_payload.is_some())
    }

    pub(super) fn link_closed(&mut self) {
        if self.close.link_state == LinkState::Down {
            return;
        }
        let has_ended = self.close.has_sent_disconn();
        let orderly = has_ended || self.peer.marked && self.has_all_arrived();
        if self.stream.shutdown.peer && orderly && !self.is_in_doubt() {
            // The disconnect may overtake the completion of our DisConn.
            self.close.delivered |= has_ended;
            if self.resumes() {
                return self.strand(None);
            }
            self.close.link_state = LinkState::Down;
            self.stream.tx.clear();
        } else {
            self.break_link(Failure::Reset);
        }
    }

    /// Takes the next step towards the end, if one is due.
    pub(super) fn approach_end(&mut self) {
        match (self.close.link_state, self.close.disconn) {
            (LinkState::Up, Some(disconn)) => {
                let acknowledged = self.credits.is_acknowledged(disconn);
                let flushed = self.outstanding == 0 && !self.unconfirmed;
                self.close.delivered |= (acknowledged || flushed) && !self.is_in_doubt();
                let settled = flushed && !self.close.owes_acknowledgement && !self.sink.is_open();
                let finished = match (self.close.heard_disconn, self.switch.is_upgrade()) {
                    (true, false) => self.close.answered || acknowledged && self.peer.marked,
                    (true, true) => acknowledged && settled,
                    (false, _) => self.stream.shutdown.orphan && self.peer.marked && settled,
                };
                if finished && self.close.delivered {
                    self.close.link_state = LinkState::Down;
                }
            }
            (LinkState::Aborting, _) if self.flush_abort() != Ok(false) => {
                self.close.link_state = LinkState::Down
            }
            (LinkState::Down, _) => {
                // No timer is left to free the buffers that the reader empties.
                self.pool.clear();
                // The peer has closed and gone, and this write is the one that learns it.
                if !self.stream.tx.is_empty() && !self.resumes() {
                    self.record(Failure::Reset);
                }
            }
            _ => {}
        }
    }

    /// Sends AbortConn if that is owed and possible. Returns whether everything has arrived.
    fn flush_abort(&mut self) -> Result<bool, Failure> {
        if self.close.owes_abort && self.credits.available() > 0 && self.link.has_room() {
            self.close.owes_abort = false;
            self.post_control(Message::AbortConn)?;
        }
        if self.link.has_room() {
            self.probe()?;
        }
        Ok(self.outstanding == 0)
    }

    /// Whether the link has no further use.
    pub fn is_finished(&self) -> bool {
        self.close.link_state == LinkState::Down
    }

    /// Takes the news that the queue pair is destroyed, and with it every key. The link has let go of
    /// all its pages but `sink_pages`, which are those of our SinkAvail.
    pub fn link_destroyed(&mut self, sink_pages: Option<L::Pages>) {
        if sink_pages.is_some() && !self.sink_avail.is_at_rest() {
            self.landing = sink_pages;
        }
        if self.is_stranded() {
            self.prepare_replay();
        } else {
            self.zcopy_send.abandon();
        }
        self.sink_avail.released();
        self.abandon_placement();
        self.sink.abandon();
        self.pool.clear();
        self.unsignalled.payload = 0;
        self.link.hold(self.stream.rx.memory().saturating_add(self.unacknowledged()));
        self.outstanding = 0;
    }

    /// Whether a lingering close has anything to wait for on the link.
    pub fn is_flushing(&self) -> bool {
        matches!(self.state(), TcpState::FinWait1 | TcpState::Closing | TcpState::LastAck)
            && !self.is_stranded()
    }
}
