// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What follows from how the two paths stand.

use super::super::{Failure, Instant, Span};
use super::machine::{Phase, Rx, Tx, WayBack};
use super::resume::is_after;
use super::{Action, EndpointFacts, LinkFacts, Machine, Reason, SkState, TcpFacts};

/// How long a strict listener's child may wait to be asked, and a probe or a Switch to be answered.
pub const UPGRADE_TIMEOUT: Span = Span::seconds(10);
/// How often to look for what TCP gives no notice of.
pub const POLL_INTERVAL: Span = Span::millis(20);
/// The same for a record, which may be the only sign that the peer has left the link.
const RECORD_POLL: Span = Span::millis(250);
/// A probe that is unanswered for this long has failed, however its link then ends.
const SLOW_PROBE: Span = Span::seconds(3);

/// When a wait that began at `since` runs out, unless it has.
fn deadline(since: Instant, now: Instant) -> Option<Instant> {
    Some(since.after(UPGRADE_TIMEOUT)).filter(|&due| now < due)
}

impl Machine {
    /// Looks at both paths. Returns when to do so again, if nothing happens before.
    pub fn observe(
        &mut self,
        now: Instant,
        tcp: &TcpFacts,
        link: Option<LinkFacts>,
    ) -> Option<Instant> {
        if tcp.is_destroyed {
            self.shutdown.close.get_or_insert(false);
        }
        match self.phase {
            // Without facts, the link has come just now, and is observed next.
            Phase::Tracing | Phase::Admitted(_) => return self.follow(now, tcp, link?),
            Phase::Returning(state) => {
                let LinkFacts::Open(link) = link? else { return None };
                return self.follow_return(now, state, tcp, &link);
            }
            Phase::Leaving(_) => {}
            _ if self.is_closed() => self.conclude(),
            Phase::Young { due, is_watched: true } => return self.consider(now, due, tcp),
            Phase::Young { due, is_watched: false } => {
                // TCP's state may change before it is watched.
                self.phase = Phase::Young { due, is_watched: true };
                self.actions.push(Action::Observe);
            }
            Phase::Waiting(due) => return self.reconsider(now, due, tcp),
            Phase::Unasked { since, is_claimed } if self.is_strict => {
                let since = since.unwrap_or(now);
                self.phase = Phase::Unasked { since: Some(since), is_claimed };
                let is_open = matches!(tcp.state, SkState::Established | SkState::SynRecv);
                if is_open && !tcp.has_received && deadline(since, now).is_some() {
                    return Some(now.after(POLL_INTERVAL));
                }
                self.stay(self.reason);
            }
            _ => {}
        }
        None
    }

    /// Decides for a socket that has a link.
    fn follow(&mut self, now: Instant, tcp: &TcpFacts, link: LinkFacts) -> Option<Instant> {
        let refusal = match link {
            LinkFacts::Connecting => return self.prepare(now, tcp, None),
            LinkFacts::TryAgain if self.is_closed() => return self.prepare(now, tcp, None),
            LinkFacts::Open(endpoint) => return self.follow_open(now, tcp, &endpoint),
            LinkFacts::TryAgain => match self.policy.retry(now) {
                Some(due) => {
                    self.phase = Phase::Young { due, is_watched: true };
                    self.actions.push(Action::CloseLink);
                    return Some(due);
                }
                None => Reason::PeerRefused,
            },
            LinkFacts::Failed(reason) => reason,
        };
        // A server that has just closed its last socket looks like one without the module.
        self.give_up(if tcp.state == SkState::Established { refusal } else { Reason::Closing });
        None
    }

    fn follow_open(
        &mut self,
        now: Instant,
        tcp: &TcpFacts,
        link: &EndpointFacts,
    ) -> Option<Instant> {
        self.way_back = match (link.resumes, link.can_leave) {
            (false, _) => WayBack::None,
            (true, false) => WayBack::Barred,
            (true, true) => WayBack::Open,
        };
        self.learn_switch(link);
        let resumes = link.resumes && link.failure.is_none();
        if let Some(reason) = self.cause_to_leave(tcp, link).filter(|_| resumes) {
            // One that nothing has passed on yet may have failed its probe.
            if link.remains.is_none() || self.tx != Tx::Tcp || link.progress.peer_count.is_some() {
                self.give_up(reason);
                return None;
            }
        }
        let cause = link.remains.map(|remains| remains.cause.unwrap_or(Failure::Reset));
        match (link.failure.or(cause), self.tx) {
            _ if self.is_strict && link.progress.peer_count > Some(0) => {
                self.give_up(Reason::PeerRefused)
            }
            (Some(failure), tx) if !link.progress.is_used && !self.is_ready => {
                // The peer's timeout may run out first, and it then only disconnects.
                let is_slow = matches!((self.phase, tx), (Phase::Admitted(Some(since)), Tx::Tcp)
                    if now.since(since) > SLOW_PROBE);
                let has_failed = failure == Failure::TimedOut || is_slow;
                self.give_up(match tcp.state {
                    SkState::Established if has_failed => Reason::ProbeFailed,
                    // There was no memory for our probe.
                    SkState::Established if failure == Failure::Aborted && !self.is_closed() => {
                        Reason::NoResources
                    }
                    _ => Reason::Closing,
                });
            }
            (Some(_), Tx::Tcp) if self.is_closed() => self.conclude(),
            (Some(failure), _) => self.fail(tcp, link, failure),
            (None, Tx::Tcp) => return self.prepare(now, tcp, Some(link)),
            (None, _) if tcp.is_taken && !self.is_closed() => self.give_up(Reason::DirectReader),
            (None, Tx::Rdma { since, .. }) if resumes && tcp.state == SkState::Established => {
                self.policy.link_has_lasted(now.since(since));
                let due = self.beat(now, tcp, link);
                return Some(self.watch_low_water(now, tcp).map_or(due, |poll| poll.min(due)));
            }
            (None, Tx::Rdma { since, is_checked }) => {
                return self.watch(now, tcp, link, (since, is_checked))
            }
        }
        None
    }

    /// Notes where the peer's bytes on TCP end, once it has said.
    pub(super) fn learn_switch(&mut self, link: &EndpointFacts) {
        let (Rx::Tcp(vouched), Some(count)) = (self.rx, link.progress.peer_count) else { return };
        let end = self.first.wrapping_add(count as u32);
        let is_overtaken = link.resumes && vouched.is_some_and(|vouched| is_after(vouched, end));
        self.rx = if is_overtaken { Rx::Overtaken } else { Rx::TcpUntil(end) };
        self.is_prefix_announced = false;
        self.moves = self.moves.wrapping_add(self.is_server.into());
        self.actions.push(Action::PeerSwitched);
    }

    /// Works towards the switch of our direction.
    fn prepare(
        &mut self,
        now: Instant,
        tcp: &TcpFacts,
        link: Option<&EndpointFacts>,
    ) -> Option<Instant> {
        let may_switch = link.is_some_and(|link| link.progress.may_switch);
        match (self.phase, tcp.state) {
            _ if self.is_closed() => self.conclude(),
            (Phase::Tracing, _) => self.actions.push(Action::Trace),
            _ if tcp.is_taken => self.give_up(Reason::DirectReader),
            _ if may_switch && self.is_strict && tcp.has_received => {
                self.give_up(Reason::PeerRefused)
            }
            (_, SkState::Close) => self.give_up(Reason::Closing),
            // A server that has shut its side must go through with it: the client may have sent.
            (_, state) if may_switch && (self.is_server || state == SkState::Established) => {
                self.actions.push(Action::Commit)
            }
            _ if may_switch => self.give_up(Reason::Closing),
            (Phase::Admitted(since), _) => {
                let since = since.or(link.map(|_| now))?;
                self.phase = Phase::Admitted(Some(since));
                if let Some(due) = deadline(since, now) {
                    return Some(due);
                }
                self.give_up(Reason::ProbeFailed);
            }
            _ => {}
        }
        None
    }

    /// Looks after a stream that has switched.
    fn watch(
        &mut self,
        now: Instant,
        tcp: &TcpFacts,
        link: &EndpointFacts,
        (since, is_checked): (Instant, bool),
    ) -> Option<Instant> {
        if self.become_ready() {
            self.actions.push(Action::CatchUp);
        }
        let view = self.view();
        // A link that fails after both DisConns looks like an orderly close, though ours may be lost.
        // FIN then ends the stream for a peer that has gone back to TCP, and has any other probe.
        let owes_fin = link.is_finished
            && self.shutdown.write
            && matches!(tcp.state, SkState::Established | SkState::CloseWait);
        let peer_uses_tcp =
            tcp.state != SkState::Established || view.is_overrun(tcp.rcv_nxt, tcp.state);
        if self.is_closed() && link.is_finished {
            self.conclude();
        } else if tcp.state == SkState::Close && !link.is_complete && !link.is_finished {
            self.actions.push(Action::AbortLink);
        } else if owes_fin {
            self.actions.push(Action::SendFin);
        } else if view.is_held() {
            let due = deadline(since, now);
            self.actions.push_if(due.is_none(), Action::AbortLink);
            return due;
        } else if peer_uses_tcp && !link.read_shut && !is_checked {
            // A peer that went back to TCP says so by a disconnect, which may have been lost.
            self.tx = Tx::Rdma { since, is_checked: true };
            self.actions.push(Action::CheckLink);
        } else {
            return self.watch_low_water(now, tcp);
        }
        None
    }

    /// TCP gives no notice of bytes that are under the low-water mark.
    pub(super) fn watch_low_water(&mut self, now: Instant, tcp: &TcpFacts) -> Option<Instant> {
        if !tcp.has_low_water {
            return None;
        }
        if matches!(self.rx, Rx::TcpUntil(_)) {
            if !self.view().has_prefix_arrived(tcp.rcv_nxt) && tcp.state != SkState::Close {
                return Some(now.after(POLL_INTERVAL));
            }
            // Only once: `poll` observes too, and would wake itself.
            self.actions.push_if(!self.is_prefix_announced, Action::WakeReaders);
            self.is_prefix_announced = true;
        }
        (self.way_back != WayBack::None).then(|| now.after(RECORD_POLL))
    }

    /// The stream depended on a link that has failed, so it is reset.
    pub(super) fn fail(&mut self, tcp: &TcpFacts, link: &EndpointFacts, failure: Failure) {
        // What was sent before a reset of our own is given its moment to arrive.
        if self.is_closed() && !link.is_finished {
            return;
        }
        self.actions.push(match failure {
            // DisConn overtakes the bytes that are on TCP, and ends nothing until they have arrived.
            Failure::BrokenPipe if self.view().has_prefix_arrived(tcp.rcv_nxt) => {
                Action::ResetTcpBroken
            }
            // TCP's own path may be sound, so only a program that set a limit hears of a timeout.
            Failure::TimedOut if tcp.has_time_limit => Action::ResetTcpTimedOut,
            _ => Action::ResetTcp,
        });
        if self.is_closed() {
            self.conclude();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_prefix_is_announced_once() {
        let mut machine = Machine::child(false, 0);
        let mut link = EndpointFacts::default();
        link.progress.peer_count = Some(5);
        let tcp = TcpFacts { has_low_water: true, rcv_nxt: 6, ..Default::default() };
        for _ in 0..2 {
            machine.rx = Rx::Tcp(None);
            machine.learn_switch(&link);
            for expected in [1, 0] {
                machine.watch_low_water(Instant(0), &tcp);
                let actions = core::iter::from_fn(|| machine.poll());
                assert_eq!(actions.filter(|&it| it == Action::WakeReaders).count(), expected);
            }
        }
    }

    #[test]
    fn what_was_read_beside_an_earlier_link_says_nothing_of_the_next() {
        let mut machine = Machine::new(false);
        machine.vouch(100);
        machine.connecting(0);
        let mut link = EndpointFacts { resumes: true, ..Default::default() };
        link.progress.peer_count = Some(3 << 30);
        machine.learn_switch(&link);
        assert_eq!(machine.rx, Rx::TcpUntil((3 << 30) + 1));
    }
}
