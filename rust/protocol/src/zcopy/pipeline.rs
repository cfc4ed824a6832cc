// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The sender's mode, and the peer's SinkAvail.
//!
//! The mode follows the traffic. Bulk enters Pipelined mode if the sink asks for it with REQ_PIPE,
//! or if several pinned ranges wait. While the sink asks, bulk is held back for its next SinkAvail.
//! When that does not come, or the sink declines, or nothing is sent, the mode is Combined again. A
//! sink that declines there too gets Buffered mode, until it asks for Combined.

use super::super::config::Config;
use super::super::error::Violation;
use super::super::wire::{Header, Mode, Remote, Sequence};
use super::pacing::Backoff;

/// The buffer of a SinkAvail.
#[derive(Hash)]
struct Target {
    /// What has not been written to.
    room: Remote,
    written: u32,
    cancelled: bool,
}

#[derive(Hash)]
pub(in super::super) struct Pipeline {
    /// Whether both sides announced the modes, and our direction has not ended.
    enabled: bool,
    mode: Mode,
    due: Option<Mode>,
    /// The ModeChange out of Pipelined mode until it is acknowledged, with `payloads` before it.
    leaving: Option<(Sequence, u32)>,
    /// REQ_PIPE, as the peer last gave it.
    requested: bool,
    /// The messages with payload that retired no SinkAvail: what NonDiscards must be.
    payloads: u32,
    target: Option<Target>,
    backoff: Backoff,
}

impl Pipeline {
    pub(in super::super) fn new(config: &Config, enabled: bool) -> Self {
        Self {
            enabled,
            mode: Mode::Combined,
            due: None,
            leaving: None,
            requested: false,
            payloads: 0,
            target: None,
            backoff: Backoff::new(config),
        }
    }

    /// Whether the mode is this one, and is to stay so.
    pub(in super::super) fn is_in(&self, mode: Mode) -> bool {
        self.mode == mode && self.due.is_none()
    }

    pub(in super::super) fn is_at_rest(&self) -> bool {
        self.is_in(Mode::Combined) && !self.has_target()
    }

    pub(in super::super) fn allows_zcopy(&self) -> bool {
        self.due.unwrap_or(self.mode) != Mode::Buffered
    }

    pub(in super::super) fn is_requested(&self) -> bool {
        self.requested
    }

    pub(in super::super) fn may_enter(&self) -> bool {
        self.enabled
            && self.is_in(Mode::Combined)
            && self.leaving.is_none()
            && self.backoff.is_over()
    }

    /// Whether bulk should wait for a SinkAvail.
    pub(in super::super) fn awaits_target(&self) -> bool {
        self.requested && self.is_in(Mode::Pipelined) && self.target.is_none()
    }

    /// Whether a SinkAvail is here or on its way, so that none of our own advertisements is wanted.
    pub(in super::super) fn expects_writes(&self) -> bool {
        self.has_target() || self.awaits_target()
    }

    pub(in super::super) fn has_target(&self) -> bool {
        self.target.is_some()
    }

    /// Whether Writes are posted and not reported. No other payload may pass them.
    pub(in super::super) fn is_writing(&self) -> bool {
        self.target.as_ref().is_some_and(|target| target.written > 0)
    }

    pub(in super::super) fn enter(&mut self) {
        self.due = Some(Mode::Pipelined);
    }

    /// Leaves Pipelined mode, and after a `miss` for some time.
    pub(in super::super) fn leave(&mut self, miss: bool) {
        if self.is_in(Mode::Pipelined) {
            self.due = Some(Mode::Combined);
            if miss {
                self.backoff.miss();
            }
        }
    }

    /// Takes the peer's SendSm.
    pub(in super::super) fn declined(&mut self, unasked: bool) {
        if unasked && self.enabled && self.is_in(Mode::Combined) {
            self.due = Some(Mode::Buffered);
        }
        self.leave(true);
    }

    /// The mode to announce now. No SrcAvail may be open.
    pub(in super::super) fn change_due(&self) -> Option<Mode> {
        self.due.filter(|_| {
            self.target.as_ref().is_none_or(|target| target.written == 0 && !target.cancelled)
        })
    }

    /// Notes our ModeChange.
    pub(in super::super) fn changed(&mut self, mode: Mode, sequence: Sequence) {
        if core::mem::replace(&mut self.mode, mode) == Mode::Pipelined {
            self.leaving = Some((sequence, self.payloads));
        }
        (self.due, self.target) = (None, None);
    }

    /// Takes the sink's ModeChange.
    pub(in super::super) fn asked_for(&mut self, mode: Mode) -> Result<(), Violation> {
        if (self.mode, mode) != (Mode::Buffered, Mode::Combined) {
            return Err(Violation::OutOfTurn);
        }
        self.mode = mode;
        Ok(())
    }

    /// Notes our DisConn, which voids every SinkAvail.
    pub(in super::super) fn end(&mut self) {
        (self.enabled, self.due, self.target) = (false, None, None);
        if self.mode == Mode::Pipelined {
            self.mode = Mode::Combined;
        }
    }

    /// Sees the header of every message of the peer's.
    pub(in super::super) fn hear(&mut self, header: &Header) {
        self.requested = header.requests_pipeline;
        self.leaving.take_if(|(change, _)| header.acknowledged.covers(*change));
    }

    pub(in super::super) fn passed(&mut self, count: usize) {
        self.backoff.pass(count);
    }

    /// Notes a message of ours with payload, which retires any SinkAvail.
    pub(in super::super) fn sent_payload(&mut self) {
        if self.target.take().is_none() {
            self.payloads = self.payloads.wrapping_add(1);
        }
    }

    /// Takes the peer's SinkAvail. Returns whether it holds, and so overrides our SrcAvails.
    pub(in super::super) fn offered(
        &mut self,
        room: Remote,
        non_discards: u32,
    ) -> Result<bool, Violation> {
        if !self.enabled {
            return Ok(false);
        }
        if self.target.is_some() || self.mode != Mode::Pipelined && self.leaving.is_none() {
            return Err(Violation::OutOfTurn);
        }
        // Payload that follows the ModeChange retires nothing: the sink has forgotten it by then.
        let stale = non_discards != self.leaving.map_or(self.payloads, |(_, before)| before);
        if stale {
            self.payloads = self.payloads.wrapping_sub(1);
            self.leaving = self.leaving.map(|(change, before)| (change, before.wrapping_sub(1)));
        }
        let holds = !stale && self.leaving.is_none();
        self.target = holds.then_some(Target { room, written: 0, cancelled: false });
        Ok(holds)
    }

    /// Takes the peer's SinkAvailCancel, which may have crossed whatever ended the advertisement.
    pub(in super::super) fn cancelled(&mut self) {
        self.target.iter_mut().for_each(|target| target.cancelled = true);
    }

    /// Whether to send SinkCancelAck now.
    pub(in super::super) fn take_acknowledgement(&mut self) -> bool {
        self.target.take_if(|target| target.cancelled && target.written == 0).is_some()
    }

    /// Where the next bytes may be written.
    pub(in super::super) fn room(&self) -> Option<Remote> {
        let target =
            self.target.as_ref().filter(|target| !target.cancelled && self.due.is_none())?;
        (target.room.len > 0).then_some(target.room)
    }

    pub(in super::super) fn wrote(&mut self, count: u32) {
        if let Some(target) = &mut self.target {
            (target.room, target.written) =
                (target.room.after(count), target.written.saturating_add(count));
        }
        self.backoff.hit();
    }

    /// The count for RdmaWrCompl, and the key that it makes useless.
    pub(in super::super) fn take_report(&mut self) -> Option<(u32, u32)> {
        let target = self.target.take_if(|target| target.written > 0)?;
        Some((target.written, target.room.key))
    }
}
