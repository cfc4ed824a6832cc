// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A stream that goes on over TCP when its link ends.
//!
//! The sender replays and the receiver skips, with no round trip. On TCP the peer's bytes are then
//! its *prefix*, an *overlap* that says nothing new, and the rest. The overlap is a Resume record
//! and the bytes that the link had brought already, or those bytes alone (see `wire/resume.rs`).
//! Once it has arrived, the link's unread bytes take its place in TCP's queue, and the socket is a
//! plain TCP socket again.

use super::super::wire::Resume;
use super::super::{Failure, Instant, Remains, Span};
use super::machine::{Phase, Rx, Tx};
use super::{Action, EndpointFacts, Machine, Reason, SkState, TcpFacts};

/// TCP gives a closed socket no notice of anything, so a return is polled: at first this often,
/// and then less and less.
const FIRST_POLL: Span = Span::millis(2);
const LAST_POLL: Span = Span::seconds(1);
/// How long a closed socket waits for the peer's overlap, and how long if TCP is still delivering.
const CLOSE_LIMIT: Span = Span::seconds(60);
const DELIVERY_LIMIT: Span = Span::seconds(900);
/// No sender keeps so many bytes, and sequence numbers must compare across them.
const MAX_OVERLAP: u64 = 1 << 30;

/// The sequence numbers of TCP's that the link's unread bytes replace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Overlap {
    /// The first, which is where the prefix ends.
    pub start: u32,
    /// The one after the last.
    pub end: u32,
}

/// How far a return has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Return {
    pub(super) reason: Reason,
    /// When it began, or when the socket was closed.
    pub(super) since: Option<Instant>,
    /// How many bytes the link has brought, and the first of them.
    received: u64,
    first_byte: u8,
    overlap: Option<Overlap>,
}

impl Return {
    pub(super) fn new(reason: Reason) -> Self {
        Self { reason, since: None, received: 0, first_byte: 0, overlap: None }
    }
}

pub(super) fn is_after(sequence: u32, other: u32) -> bool {
    sequence.wrapping_sub(other) as i32 > 0
}

pub(super) fn later(sequence: u32, other: u32) -> u32 {
    if is_after(sequence, other) {
        sequence
    } else {
        other
    }
}

impl Machine {
    /// Why to leave a link that the stream could leave, if anything says so.
    pub(super) fn cause_to_leave(&self, tcp: &TcpFacts, link: &EndpointFacts) -> Option<Reason> {
        let is_overrun = self.view().is_overrun(tcp.rcv_nxt, tcp.state) || self.rx == Rx::Overtaken;
        // A peer that never switched ends its stream with FIN alone.
        let has_ended = link.peer_ended || self.is_closed() || link.progress.peer_count.is_none();
        let has_shut = self.tx == Tx::Tcp && (self.shutdown.read || self.shutdown.write);
        let cause = link.remains.map(|remains| remains.cause);
        // Once both streams have ended, the peer's record may come before its FIN and its disconnect.
        let peer_left = if link.is_complete { Reason::Closing } else { Reason::PeerLeft };
        Some(match cause {
            // A reset leaves nothing to go back to, unless bytes came before it.
            None if tcp.state == SkState::Close && !is_overrun => return None,
            Some(Some(Failure::TimedOut)) => Reason::LinkStalled,
            Some(None) => Reason::Closing,
            _ if has_shut || has_ended && tcp.has_fin || tcp.state == SkState::Close => {
                Reason::Closing
            }
            _ if is_overrun || tcp.has_fin => peer_left,
            Some(Some(Failure::Reset)) if link.is_device_sound => peer_left,
            Some(Some(_)) => Reason::LinkFailed,
            None => return None,
        })
    }

    /// Answers [`Action::DropLink`]: the link has ended, and the stream has not.
    pub fn link_stranded(&mut self) {
        self.phase = Phase::Returning(Return::new(self.cause()));
        self.actions.push(Action::Observe);
    }

    /// Decides for a stream whose link has ended.
    pub(super) fn follow_return(
        &mut self,
        now: Instant,
        mut state: Return,
        tcp: &TcpFacts,
        link: &EndpointFacts,
    ) -> Option<Instant> {
        self.learn_switch(link);
        let Some(remains) = link.remains else {
            self.fail(tcp, link, link.failure.unwrap_or(Failure::Aborted));
            return None;
        };
        let since = *state.since.get_or_insert(now);
        // The peer has not left RDMA alone, but has reset the stream.
        if state.reason == Reason::PeerLeft && tcp.state == SkState::Close {
            state.reason = Reason::Closing;
        }
        (state.received, state.first_byte) = (remains.received, remains.first_byte.unwrap_or(0));
        self.phase = Phase::Returning(state);
        // The return looks at TCP often enough by itself.
        self.watch_low_water(now, tcp);

        let limit = match (tcp.is_hurried, tcp.holds_bytes) {
            (true, _) => LAST_POLL,
            (false, true) => DELIVERY_LIMIT,
            (false, false) => CLOSE_LIMIT,
        };
        let is_late = self.is_closed() && now.since(since) >= limit;
        let is_dead = tcp.state == SkState::Close || tcp.is_destroyed;
        let can_replay = self.tx != Tx::Tcp && remains.acknowledged.is_some() && !is_dead;
        // Whatever reads TCP's queue by itself would take the overlap for payload.
        let is_exposed = tcp.is_taken && remains.received > 0 && !self.is_closed();
        // The program has nothing in flight, so it expects a dead peer to be found by keepalive.
        let has_replayed = self.has_committed && self.tx == Tx::Tcp;
        let keepalive_left =
            tcp.keepalive_left.filter(|_| has_replayed && !is_dead && !self.is_closed());
        if self.shutdown.close == Some(true) || is_exposed || is_late && self.tx != Tx::Tcp {
            self.reset();
        } else if is_late || is_dead && self.is_closed() {
            self.conclude();
        } else if keepalive_left == Some(Span(0)) {
            self.actions.push(Action::AbortLink);
            self.actions.push(Action::ResetTcpTimedOut);
        } else if can_replay {
            self.actions.push(Action::Replay);
            self.await_overlap(state, tcp, link, &remains);
        } else if !self.await_overlap(state, tcp, link, &remains) && is_dead {
            // The calls that wait on the link must learn of the reset.
            self.actions.push_if(self.tx != Tx::Tcp || self.is_receiving(), Action::AbortLink);
            self.finish_return();
            return None;
        } else if keepalive_left.is_none() && self.finish_return() {
            return None;
        }
        Some(now.after(Span(now.since(since).0 / 2).clamp(FIRST_POLL, LAST_POLL)))
    }

    /// Whether the link has a part in the bytes that the program reads.
    fn is_receiving(&self) -> bool {
        matches!(self.rx, Rx::TcpUntil(_) | Rx::Rdma(_) | Rx::Overtaken)
    }

    fn finish_return(&mut self) -> bool {
        let is_back = self.tx == Tx::Tcp && !self.is_receiving();
        if is_back {
            self.end_link(Action::Retire);
        }
        is_back
    }

    fn reset(&mut self) {
        self.actions.push(Action::AbortLink);
        self.actions.push(Action::ResetTcp);
        if self.is_closed() {
            self.conclude();
        }
    }

    /// Takes the next step of the peer's direction. Returns whether there is one.
    fn await_overlap(
        &mut self,
        state: Return,
        tcp: &TcpFacts,
        link: &EndpointFacts,
        remains: &Remains,
    ) -> bool {
        let start = match self.rx {
            Rx::TcpUntil(end) | Rx::Rdma(end) => end,
            Rx::Overtaken => {
                self.actions.push(Action::DiscardUnread);
                return true;
            }
            Rx::Tcp(_) | Rx::Back => return false,
        };
        let arrived = tcp.data_end();
        let step = match state.overlap {
            // With nothing to say, or with all of it acknowledged, a sender writes no record.
            None if remains.received == 0 => return self.set_overlap(start, Some(0)),
            // TCP has passed over an urgent byte there, which no record has.
            None if is_after(tcp.copied_seq, start) => {
                return self.set_overlap(start, Some(remains.received))
            }
            None if remains.first_byte.is_none() => return self.set_overlap(start, None),
            None if is_after(arrived, start) && self.examined != Some(arrived) => {
                self.examined = Some(arrived);
                Action::ReadResume
            }
            // The program may have seen the end of the stream, and must go on seeing it.
            Some(overlap) if !is_after(overlap.end, arrived) || overlap.end == start => {
                if link.peer_ended && !tcp.has_fin {
                    return false;
                }
                Action::Rejoin
            }
            _ if tcp.has_fin => return self.set_overlap(start, None),
            // The overlap may be more than TCP's window.
            Some(_) if !is_after(start, tcp.copied_seq) && is_after(arrived, tcp.copied_seq) => {
                Action::SkipOverlap
            }
            _ => return false,
        };
        self.actions.push(step);
        true
    }

    /// Notes the overlap's length. Without one, the peer has broken the protocol.
    fn set_overlap(&mut self, start: u32, len: Option<u64>) -> bool {
        match (&mut self.phase, len.filter(|&len| len <= MAX_OVERLAP)) {
            (Phase::Returning(state), Some(len)) => {
                state.overlap = Some(Overlap { start, end: start.wrapping_add(len as u32) });
                self.actions.push(Action::Observe);
            }
            _ => self.reset(),
        }
        true
    }

    /// Answers [`Action::ReadResume`] with as many of a record's bytes as have arrived.
    pub fn read_resume(&mut self, head: &[u8]) {
        let (Phase::Returning(state), Rx::TcpUntil(start) | Rx::Rdma(start)) =
            (self.phase, self.rx)
        else {
            return;
        };
        match Resume::overlap(head, state.first_byte, state.received) {
            Ok(None) if head.is_empty() => self.examined = None,
            Ok(None) => self.actions.push(Action::Observe),
            len => {
                self.set_overlap(start, len.ok().flatten());
            }
        }
    }

    /// What [`Action::SkipOverlap`] and [`Action::Rejoin`] are about.
    pub fn overlap(&self) -> Option<Overlap> {
        let Phase::Returning(state) = self.phase else { return None };
        state.overlap
    }

    /// Answers [`Action::Replay`]: the program's bytes go to TCP from now on.
    pub fn replayed(&mut self) {
        self.tx = Tx::Tcp;
        self.actions.push_if(self.shutdown.write, Action::SendFin);
        self.actions.push(Action::Observe);
    }

    /// Answers [`Action::Rejoin`] and [`Action::DiscardUnread`]: TCP has all that is to be read.
    pub fn rejoined(&mut self) {
        self.rx = Rx::Back;
        let ends = self.shutdown.last.zip(self.overlap());
        self.shutdown.last = ends.map(|(last, overlap)| later(last, overlap.end));
        self.actions.push(Action::Observe);
    }

    /// Answers [`Action::Retire`].
    pub fn retired(&mut self) {
        let reason = self.cause();
        self.actions.push_if(self.has_committed && reason != Reason::Closing, Action::CountReturn);
        self.fall_back(reason);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tcps_reading_is_shut_while_the_view_still_has_the_link() {
        let dropped: fn(&mut Machine) = |machine| {
            machine.phase = Phase::Leaving(Reason::Closing);
            machine.link_dropped(false);
        };
        let returned: fn(&mut Machine) = |machine| {
            machine.phase = Phase::Returning(Return::new(Reason::Requested));
            machine.finish_return();
        };
        for end in [dropped, returned] {
            let mut machine = Machine::new(false);
            machine.shut(true, false, true);
            end(&mut machine);
            assert_eq!(machine.poll(), Some(Action::ShutRead));
            assert!(machine.view().has_link());
        }
    }

    #[test]
    fn a_peer_whose_record_follows_the_end_of_both_streams_has_not_left() {
        let mut machine = Machine::new(false);
        machine.rx = Rx::Overtaken;
        let tcp = TcpFacts { state: SkState::Established, ..Default::default() };
        for (is_complete, reason) in [(false, Reason::PeerLeft), (true, Reason::Closing)] {
            let link = EndpointFacts { is_complete, peer_ended: true, ..Default::default() };
            assert_eq!(machine.cause_to_leave(&tcp, &link), Some(reason));
        }
    }
}
