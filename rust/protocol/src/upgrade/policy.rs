// SPDX-License-Identifier: GPL-2.0 OR MIT

//! When a client asks for an upgrade.
//!
//! It asks when it is busy. After a try that has failed, or a link that has, it first waits for a
//! time that doubles, and that differs from one connection to the next.

use super::super::{Instant, Span};
use super::machine::Phase;
use super::{Action, Machine, Reason, SkState, TcpFacts};

/// The first pause before asking a server again whose handshake was unfinished. It doubles.
const RETRY_PAUSE: Span = Span::millis(10);
const MAX_RETRIES: u8 = 10;
/// The first pause after a failure is between half of this and all of it.
const BACKOFF: Span = Span::seconds(1);
const MAX_DOUBLINGS: u8 = 4;
/// A link that has lasted so long shows that earlier failures are over.
const STEADY: Span = Span::seconds(60);

/// What a client remembers of its tries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Policy {
    retries: u8,
    /// The tries and links that have failed in a row.
    failures: u8,
    /// Whether the program has asked for the next try.
    pub(super) is_wanted: bool,
    /// Whether it had asked for the latest.
    was_wanted: bool,
}

impl Policy {
    /// When to ask again, unless it has asked often enough.
    pub(super) fn retry(&mut self, now: Instant) -> Option<Instant> {
        let due = (self.retries < MAX_RETRIES).then(|| RETRY_PAUSE.times(1 << self.retries))?;
        self.retries = self.retries.wrapping_add(1);
        Some(now.after(due))
    }

    pub(super) fn link_has_lasted(&mut self, span: Span) {
        if span >= STEADY {
            self.failures = 0;
        }
    }

    /// The pause after one more failure. `salt` is any number that is random for the connection.
    fn back_off(&mut self, salt: u32) -> Span {
        let half = BACKOFF.times(1 << self.failures).0 / 2;
        self.failures = self.failures.saturating_add(1).min(MAX_DOUBLINGS);
        let fraction = salt.wrapping_add(self.failures.into()).wrapping_mul(0x9e37_79b9);
        Span(half.saturating_add(half.saturating_mul(fraction.into()) >> 32))
    }
}

impl Machine {
    /// Decides for a client that will ask at `due`, or sooner if it is busy.
    pub(super) fn consider(
        &mut self,
        now: Instant,
        due: Instant,
        tcp: &TcpFacts,
    ) -> Option<Instant> {
        let is_early = (tcp.is_busy || self.policy.is_wanted) && self.policy.retries == 0;
        match tcp.state {
            SkState::SynSent => {}
            SkState::Established if now < due && !is_early => {
                return Some(due).filter(|&due| due != Instant::NEVER)
            }
            SkState::Established => self.ask(),
            // TCP has its own error for that.
            SkState::Close if !tcp.has_connected => {
                (self.phase, self.reason) = (Phase::Idle, Reason::None)
            }
            _ => self.stay(Reason::Closing),
        }
        None
    }

    /// Decides for a client that has tried before, and may not again until `due`, once that is set.
    pub(super) fn reconsider(
        &mut self,
        now: Instant,
        due: Option<Instant>,
        tcp: &TcpFacts,
    ) -> Option<Instant> {
        let is_blameless = matches!(self.reason, Reason::Idle | Reason::Requested);
        let due = due.unwrap_or_else(|| match is_blameless {
            true => now,
            false => now.after(self.policy.back_off(tcp.rcv_nxt)),
        });
        self.phase = Phase::Waiting(Some(due));
        if tcp.state != SkState::Established {
            self.phase = Phase::Settled;
        } else if self.policy.is_wanted || tcp.is_busy && due <= now {
            self.policy.retries = 0;
            self.ask();
        } else if tcp.is_busy {
            return Some(due);
        }
        None
    }

    fn ask(&mut self) {
        self.policy.was_wanted = core::mem::take(&mut self.policy.is_wanted);
        self.actions.push(Action::Connect);
    }

    /// Whether [`Action::Connect`] is to try even a peer on this host, or one that has failed lately.
    pub fn insists(&self) -> bool {
        self.is_strict || self.policy.was_wanted
    }

    /// The program wants the stream on RDMA, however little it carries. Returns whether this side
    /// can see to that.
    pub fn want_link(&mut self) -> bool {
        self.policy.is_wanted = !self.is_on_link();
        self.actions.push(Action::Observe);
        self.is_on_link() || !self.is_server && !matches!(self.phase, Phase::Idle | Phase::Settled)
    }
}
