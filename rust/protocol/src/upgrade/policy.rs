// SPDX-License-Identifier: GPL-2.0 OR MIT

//! When a client asks for an upgrade.

use super::super::{Instant, Span};
use super::machine::Phase;
use super::{Action, Machine, Reason, SkState, TcpFacts};

/// The first pause before asking a server again whose handshake was unfinished. It doubles.
const RETRY_PAUSE: Span = Span::millis(10);
const MAX_RETRIES: u8 = 10;

/// What a client remembers of its tries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Policy {
    retries: u8,
    /// Whether it was busy when it last asked.
    pub(super) was_busy: bool,
}

impl Policy {
    /// When to ask again, unless it has asked often enough.
    pub(super) fn retry(&mut self, now: Instant) -> Option<Instant> {
        let due = (self.retries < MAX_RETRIES).then(|| RETRY_PAUSE.times(1 << self.retries))?;
        self.retries = self.retries.wrapping_add(1);
        Some(now.after(due))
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
        match tcp.state {
            SkState::SynSent => {}
            SkState::Established if now < due && !(tcp.is_busy && self.policy.retries == 0) => {
                return Some(due)
            }
            SkState::Established => self.ask(tcp),
            // TCP has its own error for that.
            SkState::Close if !tcp.has_connected => {
                (self.phase, self.reason) = (Phase::Idle, Reason::None)
            }
            _ => self.stay(Reason::Closing),
        }
        None
    }

    pub(super) fn ask(&mut self, tcp: &TcpFacts) {
        self.policy.was_busy = tcp.is_busy;
        self.actions.push(Action::Connect);
    }
}
