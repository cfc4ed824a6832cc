// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The machine's state in one word, and what the socket's calls conclude from it.

use super::super::TcpState;
use super::machine::{Phase, Rx, Tx, WayBack};
use super::{Machine, SkState};

/// The low quarter has flags, the next a [count of changes](Self::succeeding), and the high half the
/// sequence number after the peer's bytes on TCP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View(pub u64);

macro_rules! flags {
    ($($(#[$doc:meta])* $test:ident = $name:ident $bit:literal,)*) => {
        $(const $name: u64 = (1u16 << $bit) as u64;)*

        impl View {
            $($(#[$doc])* #[inline(always)] pub fn $test(self) -> bool { self.0 & $name != 0 })*
        }
    };
}

flags! {
    /// Whether the socket is on TCP for good, or closed.
    is_settled = SETTLED 0,
    /// Whether it is a server that no client has asked.
    is_unasked = UNASKED 1,
    /// Whether the machine is to observe each change of TCP's state.
    watches_tcp = WATCHES_TCP 2,
    /// Whether there is a link beside TCP.
    has_link = HAS_LINK 3,
    /// Whether the program's bytes go to the link. Senders test this under TCP's socket lock.
    has_switched = SWITCHED 4,
    /// Whether the peer's bytes come by the link, after those on TCP.
    peer_has_switched = PEER_SWITCHED 5,
    /// Whether those on TCP have all been read.
    is_drained = DRAINED 6,
    /// Whether it is strict, and may be used.
    is_ready = READY 7,
    /// Whether it is strict, and may not be read yet.
    is_held = HELD 8,
    /// Whether it may not be written either. As in TCP, a client is connected once it has sent the
    /// last message that its server needs, and so before `accept` can return.
    is_connecting = CONNECTING 9,
    /// Whether the program has shut its reading.
    is_read_shut = READ_SHUT 10,
    /// Whether it has shut its writing.
    is_write_shut = WRITE_SHUT 11,
    /// Whether it did that before the end of the peer's stream had arrived.
    was_shut_first = SHUT_FIRST 12,
    /// Whether both sides have agreed that the stream goes back to TCP, mappings permitting.
    resumes = RESUMES 13,
    /// Whether it has ended, and TCP is taking the stream over.
    is_returning = RETURNING 14,
    /// Whether the peer may have switched without the machine's knowing.
    peer_may_switch = MAY_SWITCH 15,
}

impl Machine {
    /// What the socket's calls need to know.
    pub fn view(&self) -> View {
        let flag = |is_set: bool, bits: u64| if is_set { bits } else { 0 };
        let phase = match self.phase {
            Phase::Idle | Phase::Waiting(_) => 0,
            Phase::Young { is_watched, .. } => flag(is_watched, WATCHES_TCP),
            Phase::Unasked { is_claimed, .. } => {
                flag(!is_claimed, UNASKED) | flag(self.is_strict, WATCHES_TCP)
            }
            Phase::Tracing | Phase::Admitted(_) | Phase::Leaving(_) => HAS_LINK | WATCHES_TCP,
            Phase::Returning(_) => HAS_LINK | WATCHES_TCP | RETURNING,
            Phase::Settled | Phase::Concluded => SETTLED,
        };
        let rx = match self.rx {
            Rx::Tcp(_) => flag(self.has_link(), MAY_SWITCH),
            Rx::Overtaken | Rx::Back => 0,
            Rx::TcpUntil(end) => (u64::from(end) << 32) | PEER_SWITCHED,
            Rx::Rdma(end) => (u64::from(end) << 32) | PEER_SWITCHED | DRAINED,
        };
        let has_switched = self.tx != Tx::Tcp;
        let strict = match (self.is_strict, self.is_ready) {
            (false, _) => 0,
            (true, true) => READY,
            (true, false) => HELD | flag(self.is_server || !has_switched, CONNECTING),
        };
        let shutdown = flag(self.shutdown.read, READ_SHUT)
            | flag(self.shutdown.write, WRITE_SHUT)
            | flag(self.shutdown.was_first, SHUT_FIRST);
        let tx = flag(has_switched, SWITCHED) | flag(self.way_back != WayBack::None, RESUMES);
        View(phase | rx | tx | strict | shutdown)
    }
}

impl View {
    /// The machine's view as it is published after the `last` one. It counts its changes, so that a
    /// call which was preempted for a whole move and return can tell.
    #[inline(always)]
    pub fn succeeding(self, last: Self) -> Self {
        const CHANGES: u64 = 0xffff << 16;
        let step = u64::from(self.0 != last.0 & !CHANGES) << 16;
        Self(self.0 | (last.0.wrapping_add(step) & CHANGES))
    }

    /// Whether both directions are on the link, and nothing is left to read from TCP.
    #[inline(always)]
    pub fn is_on_rdma(self) -> bool {
        const MOVED: u64 = SWITCHED | PEER_SWITCHED | DRAINED;
        self.0 & (MOVED | HELD) == MOVED
    }

    /// Whether TCP must outlive the program's close.
    pub fn lingers(self) -> bool {
        self.0 & (SWITCHED | RETURNING) != 0
    }

    /// Whether a record may yet come on TCP, which resets a socket that is shut both ways. TCP's
    /// reading is then shut only later.
    pub fn defers_read_shut(self) -> bool {
        self.0 & (RESUMES | RETURNING) != 0
    }

    /// The sequence number after the peer's bytes on TCP, once it has switched.
    #[inline(always)]
    pub fn prefix_end(self) -> Option<u32> {
        self.peer_has_switched().then_some((self.0 >> 32) as u32)
    }

    /// How far a sequence number is past the end of the peer's bytes on TCP.
    #[inline(always)]
    fn past_prefix(self, sequence: u32) -> i32 {
        sequence.wrapping_sub((self.0 >> 32) as u32) as i32
    }

    /// The peer's bytes on TCP from this sequence number on, once it has said how many there are.
    #[inline(always)]
    pub fn prefix_left(self, sequence: u32) -> Option<usize> {
        let left = if self.is_drained() { 0 } else { self.past_prefix(sequence).min(0) };
        self.peer_has_switched().then_some(left.unsigned_abs() as usize)
    }

    /// Whether they are known, and have all arrived.
    pub fn has_prefix_arrived(self, rcv_nxt: u32) -> bool {
        self.prefix_left(rcv_nxt) == Some(0)
    }

    /// Whether the peer has gone on writing to TCP after its switch.
    #[inline(always)]
    pub fn is_overrun(self, rcv_nxt: u32, tcp: SkState) -> bool {
        // A FIN counts as one.
        self.peer_has_switched() && self.past_prefix(rcv_nxt) > (tcp != SkState::Established).into()
    }

    /// Whether a call must run the machine before it acts. FIN and RST can overtake the work item,
    /// and must not be believed while a Switch waits in the link's queue.
    pub fn is_behind(
        self,
        (tcp, rcv_nxt): (SkState, u32),
        link_has_switch: bool,
        link_has_failed: bool,
        link_is_closed: bool,
    ) -> bool {
        if self.is_returning() {
            return true;
        }
        if !self.peer_has_switched() {
            return link_has_switch || link_has_failed || tcp != SkState::Established;
        }
        // One path has failed, and the other has not been told.
        let disagree = if tcp == SkState::Close { !link_is_closed } else { link_has_failed };
        disagree || self.is_overrun(rcv_nxt, tcp) || self.is_held()
    }

    /// The state that TCP would be in, for a stream that has switched or is returning, from the
    /// states of both paths. DisConn overtakes the bytes that are on TCP, and ends a direction only
    /// once they are through.
    pub fn state(
        self,
        (link, tcp): (u8, u8),
        tcp_holds_bytes: bool,
        (rcv_nxt, has_fin): (u32, bool),
    ) -> TcpState {
        let is = |states: &[TcpState]| states.iter().any(|&state| state as u8 == link);
        let is_delivered = if self.has_switched() {
            is(&[TcpState::FinWait2, TcpState::Close]) && !tcp_holds_bytes
        } else {
            tcp == TcpState::FinWait2 as u8
        };
        let peer_ended = if self.peer_has_switched() {
            !is(&[TcpState::Established, TcpState::FinWait1, TcpState::FinWait2])
                && self.has_prefix_arrived(rcv_nxt)
        } else {
            has_fin
        };
        match (self.is_write_shut(), peer_ended) {
            (false, false) => TcpState::Established,
            (false, true) => TcpState::CloseWait,
            (true, false) if is_delivered => TcpState::FinWait2,
            (true, false) => TcpState::FinWait1,
            (true, true) if is_delivered => TcpState::Close,
            (true, true) if self.was_shut_first() => TcpState::Closing,
            (true, true) => TcpState::LastAck,
        }
    }
}
