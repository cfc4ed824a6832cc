// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The machine's state, and the events that it is told of.

use super::super::Instant;
use super::action::Actions;
use super::policy::Policy;
use super::{Action, CloseFacts, Reason};

/// How far the upgrade has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Phase {
    /// The socket has no connection.
    Idle,
    /// A client that will ask at this time. A short connection never needs to hear of TCP's
    /// changes of state, so they are watched only once the machine has first run.
    Young { due: Instant, is_watched: bool },
    /// A client for which there was no room while it was idle. It asks again when it is busy.
    Deferred,
    /// A server, since this time once the machine has seen it. A request may be being answered.
    Unasked { since: Option<Instant>, is_claimed: bool },
    /// It has a link, which says nothing until TCP's packets are known to go its way.
    Tracing,
    /// The link may speak, and has been open since this time.
    Admitted(Option<Instant>),
    /// The link is being dropped.
    Leaving(Reason),
    /// It is on TCP for good.
    Settled,
    /// The socket is closed, and nothing is left to do.
    Concluded,
}

/// The path of the bytes that the program writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Tx {
    Tcp,
    Rdma {
        since: Instant,
        /// Whether the link was checked because the peer went on using TCP.
        is_checked: bool,
    },
}

/// The path of the bytes that the program reads. Each holds a sequence number of TCP's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Rx {
    /// The peer's stream began here.
    Tcp(u32),
    /// The peer has switched, and its bytes on TCP end here.
    TcpUntil(u32),
    /// They ended here, and have all been read.
    Rdma(u32),
}

/// What the program has ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Shutdown {
    pub(super) read: bool,
    pub(super) write: bool,
    /// Whether it shut its own stream before the end of the peer's had arrived.
    pub(super) was_first: bool,
    /// Set once the socket is closed, to whether that resets the stream.
    pub(super) close: Option<bool>,
}

/// The stream can no longer be kept on TCP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TooLate;

/// One TCP socket's upgrade. The module's documentation gives the order of the calls.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Machine {
    pub(super) is_server: bool,
    pub(super) is_strict: bool,
    pub(super) phase: Phase,
    pub(super) tx: Tx,
    pub(super) rx: Rx,
    pub(super) shutdown: Shutdown,
    pub(super) reason: Reason,
    /// Whether a strict socket has had both directions on the link.
    pub(super) is_ready: bool,
    /// Whether it has been counted as short of resources.
    was_short: bool,
    pub(super) policy: Policy,
    pub(super) actions: Actions,
}

impl Machine {
    /// For a socket without a connection.
    pub fn new(is_strict: bool) -> Self {
        Self {
            is_server: false,
            is_strict,
            phase: Phase::Idle,
            tx: Tx::Tcp,
            rx: Rx::Tcp(0),
            shutdown: Shutdown::default(),
            reason: Reason::None,
            is_ready: false,
            was_short: false,
            policy: Policy::default(),
            actions: Actions::default(),
        }
    }

    /// For a listener's child, whose client's initial sequence number is `irs`.
    pub fn child(is_strict: bool, irs: u32) -> Self {
        Self {
            is_server: true,
            phase: Phase::Unasked { since: None, is_claimed: false },
            rx: Rx::Tcp(irs.wrapping_add(1)),
            reason: Reason::Unasked,
            ..Self::new(is_strict)
        }
    }

    /// Something may have changed on either path. This asks for `observe`, after what is due.
    pub fn refresh(&mut self) {
        self.actions.push(Action::Observe);
    }

    /// The program has chosen a mode.
    pub fn set_strict(&mut self, is_strict: bool) {
        self.is_strict = is_strict;
    }

    /// The socket abandons its connection. The caller closes the link, if there was one.
    pub fn disconnect(&mut self) {
        *self = Self { is_server: self.is_server, ..Self::new(self.is_strict) };
    }

    /// A client has begun to connect, and is to ask for an upgrade at `due`.
    pub fn connect(&mut self, due: Instant) {
        self.disconnect();
        (self.phase, self.reason) = (Phase::Young { due, is_watched: false }, Reason::Young);
    }

    /// Answers [`Action::Connect`]: the link has begun. The server's initial sequence number is `irs`.
    pub fn connecting(&mut self, irs: u32) {
        (self.phase, self.reason) = (Phase::Tracing, Reason::Pending);
        self.rx = Rx::Tcp(irs.wrapping_add(1));
        self.actions.push(Action::Observe);
    }

    /// A client asks a server. Returns whether to answer, by `claim_accepted` or `claim_refused`.
    pub fn claim(&mut self) -> bool {
        let Phase::Unasked { is_claimed, .. } = &mut self.phase else { return false };
        !core::mem::replace(is_claimed, true)
    }

    /// The request has its link. Returns whether that is still wanted.
    pub fn claim_accepted(&mut self) -> bool {
        let is_wanted = matches!(self.phase, Phase::Unasked { is_claimed: true, .. });
        if is_wanted {
            (self.phase, self.reason) = (Phase::Tracing, Reason::Pending);
        }
        is_wanted
    }

    /// The request gets no link.
    pub fn claim_refused(&mut self, reason: Reason) {
        let Phase::Unasked { is_claimed, .. } = &mut self.phase else { return };
        if reason == Reason::NoResources && !self.is_strict {
            // The client asks again if it becomes busy.
            *is_claimed = false;
            self.note_reason(reason);
        } else {
            self.stay(reason);
        }
    }

    /// No request can reach this server, because another socket has the port of upgrades.
    pub fn port_taken(&mut self) {
        if matches!(self.reason, Reason::None | Reason::Unasked) {
            self.reason = Reason::PortTaken;
        }
    }

    /// Answers [`Action::Trace`]: the link may speak.
    pub fn admit(&mut self) {
        self.phase = Phase::Admitted(None);
    }

    /// Answers [`Action::Commit`]: the program's bytes go to the link from now on.
    pub fn commit(&mut self, now: Instant) {
        (self.tx, self.reason) = (Tx::Rdma { since: now, is_checked: false }, Reason::None);
        // The client's connect returns on our Switch, and must find this socket ready to accept.
        self.become_ready();
        for action in [Action::SendSwitch, Action::CatchUp, Action::Observe] {
            self.actions.push(action);
        }
    }

    /// Returns whether a strict socket has become ready just now.
    pub(super) fn become_ready(&mut self) -> bool {
        let has_switched = self.tx != Tx::Tcp && !matches!(self.rx, Rx::Tcp(_));
        let is_new = self.is_strict && has_switched && !self.is_ready;
        self.is_ready |= is_new;
        self.actions.push_if(is_new, Action::Ready);
        is_new
    }

    /// A reader has taken the last of the peer's bytes from TCP. Returns whether that is still so:
    /// the stream may have gone back to TCP since the reader looked.
    pub fn drained(&mut self, copied_seq: u32) -> bool {
        if let (Rx::TcpUntil(end), Some(0)) = (self.rx, self.view().prefix_left(copied_seq)) {
            self.rx = Rx::Rdma(end);
        }
        matches!(self.rx, Rx::Rdma(_))
    }

    /// The program needs something that only TCP can give.
    pub fn keep_on_tcp(&mut self, reason: Reason) -> Result<(), TooLate> {
        match self.phase {
            _ if self.is_strict => return Err(TooLate),
            Phase::Young { .. } | Phase::Deferred | Phase::Unasked { .. } => self.stay(reason),
            // A client may switch, and send, as soon as its server has admitted it.
            Phase::Admitted(_) if self.is_server || self.tx != Tx::Tcp => return Err(TooLate),
            _ => self.give_up(reason),
        }
        Ok(())
    }

    /// Drops the link, if there is one. The stream goes on over TCP, unless it had used the link.
    pub fn give_up(&mut self, reason: Reason) {
        if matches!(self.phase, Phase::Tracing | Phase::Admitted(_)) {
            let is_unanswered = self.is_server && self.phase == Phase::Tracing;
            self.actions.push_if(is_unanswered, Action::RejectLink);
            self.actions.push(Action::DropLink);
            self.phase = Phase::Leaving(reason);
        }
    }

    /// Answers [`Action::DropLink`]. Only now is it certain whether the stream depended on it.
    pub fn link_dropped(&mut self, was_used: bool) {
        // Going back to TCP must not turn a close with a reset into a FIN.
        self.actions.push_if(was_used || self.shutdown.close == Some(true), Action::ResetTcp);
        self.actions.push(Action::FallBack);
    }

    /// TCP has been reset by now if it had to be, so no call can write after a gap.
    fn fall_back(&mut self, reason: Reason) {
        let (had_switched, is_closed) = (self.tx != Tx::Tcp, self.is_closed());
        (self.tx, self.rx) = (Tx::Tcp, Rx::Tcp(0));
        // A closed socket ends TCP by itself, and a FIN before its reset would read as the end.
        self.actions.push_if(had_switched && self.shutdown.write && !is_closed, Action::SendFin);
        self.actions.push_if(had_switched, Action::WakePollers);
        self.actions.push_if(is_closed, Action::Conclude);
        self.settle(reason);
    }

    /// The connection stays on TCP, and a strict one is reset. A link that it has is dropped first.
    pub fn stay(&mut self, reason: Reason) {
        if self.has_link() {
            self.give_up(reason)
        } else {
            self.settle(reason)
        }
    }

    fn settle(&mut self, reason: Reason) {
        self.note_reason(reason);
        self.actions.push(Action::Release);
        let may_ask_again = !self.is_server && !self.is_strict && !self.policy.was_busy;
        if reason == Reason::NoResources && may_ask_again {
            self.phase = Phase::Deferred;
            // It may have become busy since it asked.
            return self.actions.push(Action::Observe);
        }
        self.phase = Phase::Settled;
        self.actions.push_if(!self.is_server && reason.is_memorable(), Action::RememberPeer);
        self.actions.push_if(self.is_strict, Action::FailStrict);
    }

    /// A shortage is counted once, however often it recurs.
    fn note_reason(&mut self, reason: Reason) {
        self.reason = reason;
        if reason == Reason::NoResources {
            let is_new = !core::mem::replace(&mut self.was_short, true);
            self.actions.push_if(is_new, Action::CountShortage);
        } else {
            self.actions.push(Action::CountReason);
        }
    }

    /// The program shuts either direction. It `is_first` if the peer's stream has not ended.
    pub fn shut(&mut self, read: bool, write: bool, is_first: bool) {
        self.shutdown.read |= read;
        self.shutdown.write |= write;
        self.shutdown.was_first |= write && is_first;
    }

    /// The program closes the socket. If it sends on the link, the caller then keeps TCP open, and
    /// closes or aborts the endpoint as `facts` say. Closing TCP sooner would let FIN overtake the
    /// stream's end, and hide a failure.
    pub fn close(&mut self, facts: CloseFacts) {
        let has_switched = self.tx != Tx::Tcp;
        self.shutdown.close = Some(has_switched && facts.resets());
        self.shutdown.write |= has_switched && !facts.resets();
        if !self.has_link() {
            self.conclude();
        }
        self.actions.push_if(self.has_link() && !has_switched, Action::Observe);
    }

    pub(super) fn conclude(&mut self) {
        let is_undecided = match self.phase {
            Phase::Concluded => return,
            Phase::Young { .. } | Phase::Unasked { .. } | Phase::Tracing => true,
            Phase::Admitted(_) => self.tx == Tx::Tcp,
            _ => false,
        };
        let is_uncounted = is_undecided && self.reason != Reason::NoResources;
        self.actions.push_if(is_uncounted, Action::CountReason);
        self.actions.push(Action::Conclude);
        if !self.has_link() {
            self.phase = Phase::Settled;
        }
    }

    /// The next thing to do.
    pub fn poll(&mut self) -> Option<Action> {
        let action = self.actions.pop()?;
        match (action, self.phase) {
            (Action::FallBack, Phase::Leaving(reason)) => self.fall_back(reason),
            (Action::Conclude, _) => self.phase = Phase::Concluded,
            _ => {}
        }
        Some(action)
    }

    /// Whether [`Machine::poll`] has anything.
    pub fn has_actions(&self) -> bool {
        !self.actions.is_empty()
    }

    /// Why the connection is on TCP.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// The reason for the actions that are due. It shows in `reason` once the link is dropped.
    pub fn cause(&self) -> Reason {
        let Phase::Leaving(reason) = self.phase else { return self.reason };
        reason
    }

    /// Whether the caller is to keep the link.
    pub fn has_link(&self) -> bool {
        matches!(self.phase, Phase::Tracing | Phase::Admitted(_) | Phase::Leaving(_))
    }

    pub(super) fn is_closed(&self) -> bool {
        self.shutdown.close.is_some()
    }
}
