// SPDX-License-Identifier: GPL-2.0

//! Running the machine: telling it how both paths stand, and carrying out its actions.
//!
//! A job does that, and so does a call that finds the connection ahead of the socket.

use super::close::Closings;
use super::reasons::strict_error;
use super::traffic::upkeep;
use super::{Control, Note, Rendezvous, Upgrade};
use crate::base::now;
use crate::base::owner::Owner;
use crate::base::stats::Counter;
use crate::base::status::Reason;
use crate::connection::{ConnectError, Connection, ConnectionGuard, Endpoint, Status};
use crate::protocol::upgrade::{Action, LinkFacts, Machine, TcpFacts};
use crate::protocol::wire::Rejection;
use crate::sys::prelude::*;
use crate::sys::socket::Flag;
use crate::sys::trace;
use kernel::sync::Arc;

impl Upgrade {
    /// Brings the machine up to date.
    pub(super) fn progress(self: &Arc<Self>) {
        self.act(&mut self.lock(), Machine::refresh);
    }

    /// Tells the machine of an event, and carries out all that is then due.
    pub(super) fn act(self: &Arc<Self>, control: &mut Control, event: impl FnOnce(&mut Machine)) {
        let mut event = Some(event);
        loop {
            let (action, reason, connection) = self.update(|state| {
                let machine = &mut state.machine;
                if let Some(event) = event.take() {
                    event(machine);
                }
                let (action, connection) = (machine.poll(), state.connection.clone());
                // The clone outlives this lock, so the connection is not freed under it.
                state.connection.take_if(|_| !machine.has_link());
                (action, machine.cause(), connection)
            });
            let Some(action) = action else { return };
            self.perform(control, action, reason, connection.as_ref());
            // Short connections pay for every look, and nothing follows this.
            if action == Action::Conclude {
                return;
            }
        }
    }

    fn perform(
        self: &Arc<Self>,
        control: &mut Control,
        action: Action,
        reason: Reason,
        connection: Option<&Arc<Connection>>,
    ) {
        let (tcp, stats) = (&self.tcp, &self.namespace.stats);
        match (action, connection) {
            (Action::Observe, _) => self.observe(connection),
            (Action::Connect, _) => self.ask().unwrap_or_else(|why| self.tell(|it| it.stay(why))),
            (Action::Trace, Some(connection)) => self.trace(control, connection),
            (Action::Commit, Some(link)) => self.commit(control, link),
            (Action::PeerSwitched, _) => {
                self.share_prefix();
                self.sleepers.wake_all();
            }
            (Action::Ready, _) => self.announce_ready(),
            (Action::SendSwitch, Some(connection)) => self.send_switch(connection),
            (Action::CatchUp, Some(connection)) => self.catch_up(connection),
            (Action::WakeReaders, _) => {
                self.announce_bytes();
                self.sleepers.wake_all();
            }
            (Action::WakePollers, _) => tcp.state_change(),
            (Action::CheckLink, Some(link)) => link.lock().apply(Endpoint::check_link),
            (Action::AbortLink, Some(link)) => link.lock().abort(),
            (Action::CloseLink, Some(link)) => {
                control.trace = None;
                link.close(Some(0));
            }
            (Action::RejectLink, Some(link)) => link.lock().refuse(reason.into()),
            (Action::Heartbeat, Some(link)) => self.heartbeat(link),
            (Action::DropLink, Some(link)) => self.drop_link(link),
            (Action::Replay, Some(link)) => self.replay(control, link),
            (Action::ReadResume, _) => self.read_resume(),
            (Action::SkipOverlap, _) => self.skip_overlap(),
            (Action::Rejoin | Action::DiscardUnread, Some(link)) => self.rejoin(link),
            (Action::Retire, Some(link)) => self.retire(link),
            (Action::ResetTcp, _) => self.reset_tcp(ECONNRESET),
            (Action::ResetTcpBroken, _) => self.reset_tcp(EPIPE),
            (Action::ResetTcpTimedOut, _) => self.reset_tcp(ETIMEDOUT),
            (Action::FallBack, _) => self.unhook_tcp(),
            (Action::ShutRead, _) => self.shut_read_at_last(),
            (Action::SendFin, _) => tcp.shut_write(),
            (Action::CountReturn, _) => stats.count_return(reason),
            (Action::CountReason, _) => stats.count_reason(reason),
            (Action::RememberPeer, _) => {
                if let (Ok(rendezvous), Some(owner)) =
                    (Rendezvous::of(tcp.net()), self.owner.as_ref())
                {
                    rendezvous.note_failure((tcp.peer().ip(), owner.uid()), now());
                }
            }
            (Action::Release, _) => {
                self.swap_salt(0);
                control.trace = None;
                control.service.take_if(|_| self.view().is_settled());
                control.lingering.take_if(|_| control.closing.is_none());
                let (now, is_short) = (now(), reason == Reason::NoResources && !self.is_strict());
                let owner = self
                    .owner
                    .as_ref()
                    .filter(|_| is_short && self.traffic.is_busy() && !self.is_overfull());
                if let Some(owner) = owner {
                    owner.bid(self.bidder(self.traffic.rate(now)), now);
                }
                self.traffic.restart(now);
                self.sleepers.wake_all();
            }
            (Action::FailStrict, _) => {
                self.reset_tcp(strict_error(reason));
                self.rename_refusal();
                self.tell_listeners();
            }
            (Action::Conclude, _) => self.conclude(control, connection),
            (_, None) => {}
        }
    }

    fn observe(self: &Arc<Self>, connection: Option<&Arc<Connection>>) {
        let tcp = &self.tcp;
        // FIN changes several of these, one after another.
        let locked = connection.and_then(|_| tcp.lock().ok());
        let facts = TcpFacts {
            state: tcp.state().into(),
            rcv_nxt: tcp.rcv_nxt(),
            copied_seq: tcp.copied_seq(),
            has_fin: tcp.has_ended(),
            holds_bytes: self.tcp_holds_bytes(),
            segs_in: tcp.segs_in(),
            upkeep: upkeep(),
            is_hurried: Closings::are_hurried(),
            has_connected: tcp.bytes_acked() != 0,
            has_received: tcp.bytes_received() > 0,
            is_busy: self.traffic.is_busy(),
            is_taken: tcp.is_taken() || connection.is_some() && tcp.is_bypassed(),
            has_low_water: tcp.low_water() > 1,
            has_time_limit: self.has_time_limit(),
            keepalive_left: connection.and_then(|_| self.keepalive_left()),
            is_destroyed: self.has(Note::Destroyed),
        };
        drop(locked);
        let (link, now) = (connection.map(|it| self.link_facts(it)), now());
        if let Some(due) = self.tell(|machine| machine.observe(now, &facts, link)) {
            self.tick_at(due);
        }
        connection.into_iter().for_each(|connection| self.rename_reset(connection));
    }

    fn link_facts(&self, connection: &Arc<Connection>) -> LinkFacts {
        let mut guard = connection.lock();
        match guard.connect_error() {
            Some(ConnectError::Refused(Some(Rejection::TryAgain))) => LinkFacts::TryAgain,
            Some(ConnectError::Refused(Some(Rejection::Salt(salt)))) => {
                self.swap_salt(salt);
                LinkFacts::TryAgain
            }
            Some(cause) => LinkFacts::Failed(cause.into()),
            None => guard.endpoint().map_or(LinkFacts::Connecting, |endpoint| {
                let is_device_sound = endpoint.link().fault.is_none();
                LinkFacts::from(&*endpoint).with_sound_device(is_device_sound)
            }),
        }
    }

    /// Undoes what a link has changed in the way that TCP's bytes are read and announced.
    pub(super) fn unhook_tcp(&self) {
        if !self.is_strict() {
            self.tcp.bar_direct_readers::<Self>(false);
        }
        self.tcp.watch_data::<Self>(false);
    }

    fn heartbeat(&self, connection: &Connection) {
        self.tcp.try_acknowledge();
        if connection.is_drained() && self.tell(|it| it.move_to_tcp(Reason::Drained)).is_ok() {
            return;
        }
        let rate = self.inspect(Machine::rate).zip(self.owner.as_ref());
        let makes_way =
            || rate.is_some_and(|(rate, owner)| owner.must_make_way(self.bidder(rate), now()));
        if let Some(reason) =
            self.recheck_route().or_else(|| makes_way().then_some(Reason::NoResources))
        {
            self.tell(|machine| machine.give_up(reason));
        }
    }

    pub(super) fn has_time_limit(&self) -> bool {
        self.tcp.flag(Flag::Keepalive) || self.tcp.user_timeout() != 0
    }

    fn commit(&self, control: &mut Control, connection: &Connection) {
        let outcome = match self.child {
            _ if self.tcp.is_bypassed() => Err(Reason::Disabled),
            // By now a client has seen a packet of the server's.
            None => self.check_route().map_err(Reason::from),
            Some(_) => Ok(()),
        };
        match outcome {
            Ok(()) => {
                let resumes = self.view().resumes();
                control.service.take_if(|_| !resumes);
                self.tcp.watch_data::<Self>(resumes);
                self.tcp.bar_direct_readers::<Self>(true);
                self.namespace.stats.count(Counter::Upgrades);
                trace::moved(connection.id(), self.tcp.inode(), c"rdma", self.cause_of_upgrade());
                self.owner
                    .as_ref()
                    .filter(|_| !self.is_strict())
                    .into_iter()
                    .for_each(Owner::close_bid);
                let now = now();
                self.traffic.restart(now);
                self.tell(|machine| machine.commit(now));
            }
            Err(reason) => self.tell(|machine| machine.give_up(reason)),
        }
    }

    /// Moves our direction, at whatever TCP has been given by now.
    fn send_switch(&self, connection: &Arc<Connection>) {
        // The lock waits for a sender that has not seen the new view. An unaccepted child has none.
        let mut count = 0;
        if let Ok(locked) = self.tcp.lock() {
            count = self.tcp.bytes_written(self.child.is_none());
            drop(locked);
            self.tcp.flush();
        }
        let mut guard = connection.lock();
        guard.tune(self.tuning());
        guard.apply(|endpoint| endpoint.switch(count));
        self.pass_shutdown(&mut guard);
        drop(guard);
        self.sleepers.wake_all();
        if self.child.is_none() && self.is_strict() {
            self.tcp.state_change();
            self.tcp.send_connected();
            self.tcp.write_space();
        }
    }

    pub(super) fn pass_shutdown(&self, guard: &mut ConnectionGuard<'_>) {
        if self.view().is_read_shut() {
            guard.apply(Endpoint::shut_read);
        }
        if self.view().is_write_shut() {
            guard.apply(Endpoint::shut_write);
        }
    }

    fn catch_up(&self, connection: &Connection) {
        let has_news = connection.status().has(Status::READABLE | Status::READ_SHUT);
        if self.view().peer_has_switched() && has_news {
            self.tcp.data_ready();
        }
        if self.tcp.is_short_of_room() {
            self.tcp.write_space();
        }
    }

    fn announce_ready(&self) {
        let stop_withholding = |end: &Self| {
            if end.forget_note(Note::Withheld) {
                end.tcp.state_change();
            }
        };
        self.sleepers.wake_all();
        stop_withholding(self);
        self.local_peer().iter().for_each(|client| stop_withholding(client));
        self.tell_listeners();
    }

    fn reset_tcp(&self, error: Error) {
        self.tcp.abort(error);
        self.sleepers.wake_all();
    }
}
