// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The machine's state, and the events that it is told of.

use super::super::Instant;
use super::action::Actions;
use super::policy::Policy;
use super::pulse::Pulse;
use super::resume::{is_after, later, Return};
use super::{Action, CloseFacts, Reason};

/// How far the upgrade has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Phase {
    /// The socket has no connection.
    Idle,
    /// A client that will ask at this time. A short connection never needs to hear of TCP's
    /// changes of state, so they are watched only once the machine has first run.
    Young { due: Instant, is_watched: bool },
    /// A client that has tried, or has been on RDMA. It asks again when it is busy, after this time.
    Waiting(Option<Instant>),
    /// A server, since this time once the machine has seen it. A request may be being answered.
    Unasked { since: Option<Instant>, is_claimed: bool },
    /// It has a link, which says nothing until TCP's packets are known to go its way.
    Tracing,
    /// The link may speak, and has been open since this time.
    Admitted(Option<Instant>),
    /// The link is being dropped.
    Leaving(Reason),
    /// The link has ended, and TCP is taking the stream over.
    Returning(Return),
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
    /// A reader may have taken the bytes on TCP up to here, if any has said so.
    Tcp(Option<u32>),
    /// The peer has switched, and its bytes on TCP end here.
    TcpUntil(u32),
    /// They ended here, and have all been read.
    Rdma(u32),
    /// The peer's Switch came after its replay, some of which may have been read.
    Overtaken,
    /// They come by TCP again, whatever the link says.
    Back,
}

/// What the program has ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Shutdown {
    pub(super) read: bool,
    pub(super) write: bool,
    /// Whether it shut its own stream before the end of the peer's had arrived.
    pub(super) was_first: bool,
    /// TCP resets a socket that is shut both ways for any new byte. Until its own reading is shut,
    /// this is where the bytes that are not new end.
    pub(super) last: Option<u32>,
    /// Set once the socket is closed, to whether that resets the stream.
    pub(super) close: Option<bool>,
}

/// The stream can no longer be kept on TCP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TooLate;

/// Whether the stream would survive its present link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum WayBack {
    /// The two sides have not agreed to resume on TCP.
    None,
    /// They have, but something holds the stream on the link for now, as a mapping does.
    Barred,
    Open,
}

/// One TCP socket's upgrade. The module's documentation gives the order of the calls.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Machine {
    pub(super) is_server: bool,
    pub(super) is_strict: bool,
    pub(super) phase: Phase,
    pub(super) tx: Tx,
    pub(super) rx: Rx,
    /// The sequence number of the peer's first byte.
    pub(super) first: u32,
    pub(super) shutdown: Shutdown,
    pub(super) reason: Reason,
    /// Whether a strict socket has had both directions on the link.
    pub(super) is_ready: bool,
    /// Whether it is to stay on TCP once it is there.
    is_pinned: bool,
    pub(super) way_back: WayBack,
    /// Whether we have switched to the present link.
    pub(super) has_committed: bool,
    /// The number of the next move to RDMA. A server may be one behind its client.
    pub(super) moves: u32,
    /// The reasons that it has been counted under, a bit for each.
    counted: u32,
    /// Up to where TCP's bytes have been looked at for a record.
    pub(super) examined: Option<u32>,
    /// Whether readers have been told that the present prefix has arrived.
    pub(super) is_prefix_announced: bool,
    pub(super) pulse: Option<Pulse>,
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
            rx: Rx::Tcp(None),
            first: 0,
            shutdown: Shutdown::default(),
            reason: Reason::None,
            is_ready: false,
            is_pinned: false,
            way_back: WayBack::None,
            has_committed: false,
            moves: 0,
            counted: 0,
            examined: None,
            is_prefix_announced: false,
            pulse: None,
            policy: Policy::default(),
            actions: Actions::default(),
        }
    }

    /// For a listener's child, whose client's initial sequence number is `irs`.
    pub fn child(is_strict: bool, irs: u32) -> Self {
        Self {
            is_server: true,
            phase: Phase::Unasked { since: None, is_claimed: false },
            first: irs.wrapping_add(1),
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
        // What was vouched for beside an earlier link may be too old to compare.
        (self.first, self.rx) = (irs.wrapping_add(1), Rx::Tcp(None));
        self.actions.push(Action::Observe);
    }

    /// A client asks a server. Returns whether to answer, by `claim_accepted` or `claim_refused`.
    pub fn claim(&mut self) -> bool {
        let Phase::Unasked { is_claimed, .. } = &mut self.phase else { return false };
        !core::mem::replace(is_claimed, true)
    }

    /// The numbers that a client's proof may have. A client uses the first.
    pub fn move_numbers(&self) -> [u32; 2] {
        [self.moves, self.moves.wrapping_add(1)]
    }

    /// The request for a move of this number has its link, and says whether the stream `resumes`.
    /// Returns whether that is still wanted.
    pub fn claim_accepted(&mut self, number: u32, resumes: bool) -> bool {
        let is_wanted = matches!(self.phase, Phase::Unasked { is_claimed: true, .. });
        if is_wanted {
            (self.phase, self.reason) = (Phase::Tracing, Reason::Pending);
            (self.moves, self.rx) = (number, Rx::Tcp(None));
            self.way_back = if resumes { WayBack::Open } else { WayBack::None };
        }
        is_wanted
    }

    /// The request gets no link.
    pub fn claim_refused(&mut self, reason: Reason) {
        if matches!(self.phase, Phase::Unasked { .. }) {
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
        self.has_committed = true;
        self.moves = self.moves.wrapping_add((!self.is_server).into());
        // The client's connect returns on our Switch, and must find this socket ready to accept.
        self.become_ready();
        for action in [Action::SendSwitch, Action::CatchUp, Action::Observe] {
            self.actions.push(action);
        }
    }

    /// Returns whether a strict socket has become ready just now.
    pub(super) fn become_ready(&mut self) -> bool {
        let has_switched = self.tx != Tx::Tcp && self.view().peer_has_switched();
        let is_new = self.is_strict && has_switched && !self.is_ready;
        self.is_ready |= is_new;
        self.actions.push_if(is_new, Action::Ready);
        is_new
    }

    /// A reader is about to take TCP's bytes up to here, having made sure that no Switch had come
    /// when they had. So none of them is a record.
    pub fn vouch(&mut self, sequence: u32) {
        if let Rx::Tcp(vouched) = &mut self.rx {
            *vouched = Some(vouched.map_or(sequence, |known| later(known, sequence)));
        }
    }

    /// A reader has taken the last of the peer's bytes from TCP. Returns whether that is still so:
    /// the stream may have gone back to TCP since the reader looked.
    pub fn drained(&mut self, copied_seq: u32) -> bool {
        if let (Rx::TcpUntil(end), Some(0)) = (self.rx, self.view().prefix_left(copied_seq)) {
            self.rx = Rx::Rdma(end);
        }
        matches!(self.rx, Rx::Rdma(_))
    }

    /// The program needs something that only TCP can give, from now on.
    pub fn keep_on_tcp(&mut self, reason: Reason) -> Result<(), TooLate> {
        self.move_to_tcp(reason)?;
        self.is_pinned = true;
        if matches!(self.phase, Phase::Young { .. } | Phase::Waiting(_) | Phase::Unasked { .. }) {
            self.stay(reason);
        }
        Ok(())
    }

    /// A connection that has no link is never to have one.
    pub fn pin(&mut self, reason: Reason) {
        self.is_pinned = true;
        self.stay(reason);
    }

    /// The stream is to be on TCP, until it has earned another link.
    pub fn move_to_tcp(&mut self, reason: Reason) -> Result<(), TooLate> {
        // A client may switch, and send, as soon as its server has admitted it.
        let may_be_used =
            matches!(self.phase, Phase::Admitted(_)) && (self.is_server || self.tx != Tx::Tcp);
        if self.is_strict || may_be_used && self.way_back != WayBack::Open {
            return Err(TooLate);
        }
        self.policy.is_wanted = false;
        self.give_up(reason);
        Ok(())
    }

    /// Drops the link, if there is one. The stream goes on over TCP if it resumes, or had not used
    /// the link.
    pub fn give_up(&mut self, reason: Reason) {
        if self.is_on_link() {
            let is_unanswered = self.is_server && self.phase == Phase::Tracing;
            self.actions.push_if(is_unanswered, Action::RejectLink);
            self.actions.push(Action::DropLink);
            self.phase = Phase::Leaving(reason);
        }
    }

    /// Answers [`Action::DropLink`]. Only now is it certain whether the stream depended on it.
    pub fn link_dropped(&mut self, was_used: bool) {
        // Going back to TCP must not turn a close with a reset into a FIN.
        let resets = was_used || self.is_ready || self.shutdown.close == Some(true);
        self.actions.push_if(resets, Action::ResetTcp);
        self.end_link(Action::FallBack);
    }

    /// Asks for an action that ends in [`Self::fall_back`].
    pub(super) fn end_link(&mut self, action: Action) {
        self.actions.push_if(self.shutdown.read && !self.is_closed(), Action::ShutRead);
        self.actions.push(action);
    }

    /// TCP has been reset by now if it had to be, so no call can write after a gap.
    pub(super) fn fall_back(&mut self, reason: Reason) {
        let (had_switched, is_closed) = (self.tx != Tx::Tcp, self.is_closed());
        // A peer that does not resume takes no second move.
        self.is_pinned |= had_switched;
        (self.tx, self.rx, self.pulse, self.examined) = (Tx::Tcp, Rx::Tcp(None), None, None);
        // A closed socket ends TCP by itself, and a FIN before its reset would read as the end.
        self.actions.push_if(had_switched && self.shutdown.write && !is_closed, Action::SendFin);
        self.actions.push_if(had_switched, Action::WakePollers);
        self.actions.push_if(is_closed, Action::Conclude);
        if matches!(self.phase, Phase::Returning(_)) && self.has_committed {
            self.counted |= 1 << reason as u32;
        }
        (self.way_back, self.has_committed) = (WayBack::None, false);
        self.settle(reason);
    }

    /// The connection stays on TCP for now, and a strict one is reset. A link that it has is
    /// dropped first.
    pub fn stay(&mut self, reason: Reason) {
        if self.has_link() {
            self.give_up(reason)
        } else {
            self.settle(reason)
        }
    }

    fn settle(&mut self, reason: Reason) {
        self.reason = reason;
        self.count_reason();
        self.actions.push(Action::Release);
        self.actions.push_if(!self.is_server && reason.is_memorable(), Action::RememberPeer);
        self.actions.push_if(self.is_strict, Action::FailStrict);
        self.phase = if self.is_strict || self.is_pinned || self.is_closed() || reason.is_final() {
            Phase::Settled
        } else if self.is_server {
            Phase::Unasked { since: None, is_claimed: false }
        } else {
            self.actions.push(Action::Observe);
            Phase::Waiting(None)
        };
    }

    /// A connection counts once under each reason, however often that recurs.
    fn count_reason(&mut self) {
        let bit = 1 << self.reason as u32;
        self.actions.push_if(self.counted & bit == 0, Action::CountReason);
        self.counted |= bit;
    }

    /// The program shuts either direction. It `is_first` if the peer's stream has not ended.
    pub fn shut(&mut self, read: bool, write: bool, is_first: bool) {
        self.shutdown.read |= read;
        self.shutdown.write |= write;
        self.shutdown.was_first |= write && is_first;
    }

    /// Follows [`Self::shut`] once both ways are shut, if the view `defers_read_shut`. TCP's bytes
    /// end at `data_end` now.
    pub fn shut_deferred(&mut self, data_end: u32) {
        self.shutdown.last.get_or_insert(data_end);
    }

    /// Answers [`Action::ShutRead`], after which TCP's bytes end at `data_end`. Returns where
    /// those begin that came after the program's shutdown, which TCP would not have kept.
    pub fn read_shut(&mut self, data_end: u32) -> Option<u32> {
        let late = self.shutdown.last.take().filter(|&last| is_after(data_end, last));
        self.actions.push_if(late.is_some(), Action::ResetTcp);
        late
    }

    /// The program closes the socket. If the view says that it `lingers`, the caller then keeps TCP
    /// open, and closes or aborts the endpoint as `facts` say. Closing TCP sooner would let FIN
    /// overtake the stream's end, hide a failure, or answer the peer's record with a reset.
    pub fn close(&mut self, facts: CloseFacts) {
        let lingers = self.view().lingers();
        self.shutdown.close = Some(lingers && facts.resets());
        self.shutdown.write |= lingers && !facts.resets();
        if let Phase::Returning(state) = &mut self.phase {
            state.since = None;
            self.actions.push_if(self.tx == Tx::Tcp && !facts.resets(), Action::SendFin);
        }
        if !self.has_link() {
            self.conclude();
        }
        self.actions.push_if(self.has_link() && !lingers, Action::Observe);
    }

    pub(super) fn conclude(&mut self) {
        match self.phase {
            Phase::Concluded => return,
            Phase::Young { .. } | Phase::Unasked { .. } | Phase::Tracing => self.count_reason(),
            Phase::Admitted(_) if self.tx == Tx::Tcp => self.count_reason(),
            _ => {}
        }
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

    /// Why the connection is on TCP.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// The reason for the actions that are due. It shows in `reason` once the link is dropped.
    pub fn cause(&self) -> Reason {
        match self.phase {
            Phase::Leaving(reason) | Phase::Returning(Return { reason, .. }) => reason,
            _ => self.reason,
        }
    }

    /// What a reset means to a strict client that has yet to connect: its upgrade has failed, for
    /// this reason. Once it has switched, its server may have read its bytes.
    pub fn refusal(&self) -> Option<Reason> {
        let is_connecting = self.phase != Phase::Idle && !self.has_committed && !self.is_pinned;
        (self.is_strict && !self.is_server && is_connecting).then(|| self.cause())
    }

    /// Whether the caller is to keep the link.
    pub fn has_link(&self) -> bool {
        self.is_on_link() || matches!(self.phase, Phase::Leaving(_) | Phase::Returning(_))
    }

    /// Whether it has a link, and is not leaving that.
    pub(super) fn is_on_link(&self) -> bool {
        matches!(self.phase, Phase::Tracing | Phase::Admitted(_))
    }

    pub(super) fn is_closed(&self) -> bool {
        self.shutdown.close.is_some()
    }
}
