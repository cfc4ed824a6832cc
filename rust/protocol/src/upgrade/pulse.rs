// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Whether a stream that could go back to TCP should stay on its link.
//!
//! Both sides keep bare acknowledgements passing on TCP. So connection tracking keeps its entry, an
//! address that has moved answers with its reset, and a side that hears none has met a firewall.

use super::super::{Instant, Span};
use super::{Action, EndpointFacts, Machine, Reason, TcpFacts};

const HEARTBEAT: Span = Span::millis(2500);
/// So many beats in a row without a segment from the peer end the stream's stay.
const SILENT_BEATS: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Pulse {
    due: Instant,
    /// The segments that TCP had received at the last beat, and the beats since that changed.
    segs_in: u32,
    silent: u8,
    /// When the stream was last judged by its traffic, and what it had carried then.
    judged: Instant,
    bytes: u64,
    transfers: u32,
    /// What it has carried in a second since then, and whether it may be judged by that.
    rate: u64,
    is_rated: bool,
}

impl Machine {
    /// The stream's traffic in a second, by which it keeps its link when others want one.
    pub fn rate(&self) -> Option<u64> {
        self.pulse.filter(|pulse| pulse.is_rated).map(|pulse| pulse.rate)
    }

    /// Returns when the next beat is due.
    pub(super) fn beat(&mut self, now: Instant, tcp: &TcpFacts, link: &EndpointFacts) -> Instant {
        let due = now.after(HEARTBEAT);
        let fresh = Pulse {
            due,
            segs_in: tcp.segs_in,
            silent: 0,
            judged: now,
            bytes: link.traffic.0,
            transfers: link.traffic.1,
            rate: 0,
            is_rated: false,
        };
        let last = *self.pulse.get_or_insert(fresh);
        if now < last.due {
            return last.due;
        }
        let silent = if tcp.segs_in == last.segs_in { last.silent.saturating_add(1) } else { 0 };
        let is_judged = tcp.upkeep.period.is_none_or(|period| now.since(last.judged) >= period);
        let Pulse { judged, bytes, transfers, .. } = if is_judged { fresh } else { last };
        let weight =
            tcp.upkeep.weight.saturating_mul(fresh.transfers.wrapping_sub(last.transfers).into());
        let carried = fresh.bytes.wrapping_sub(last.bytes).saturating_add(weight);
        let rate = now.since(last.judged).rate(carried).filter(|_| !link.has_mapped);
        let (is_rated, rate) = (rate.is_some(), rate.unwrap_or(0));
        self.pulse = Some(Pulse { silent, judged, bytes, transfers, rate, is_rated, ..fresh });

        let is_idle = is_judged && tcp.upkeep.period.is_some() && carried < tcp.upkeep.bytes;
        if silent >= SILENT_BEATS {
            self.give_up(Reason::TcpSilent);
        } else if is_idle && !link.has_mapped {
            self.give_up(Reason::Idle);
        } else {
            self.actions.push(Action::Heartbeat);
        }
        due
    }
}
