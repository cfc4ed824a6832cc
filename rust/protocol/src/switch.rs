// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Moving a stream from TCP to this connection, one direction at a time.
//!
//! ```text
//! connecting side                         accepting side
//!     PathProbe  ------------------------------>
//!                <------------------------------  PathProbe
//!     Switch(n)  ------------------------------>
//!                <------------------------------  Switch(m)
//! ```
//!
//! A probe is a full-size message, since the handshake's small packets get through where full ones
//! do not. Switch says that its sender wrote so many bytes to TCP, and that the rest follow here.
//! Neither payload nor DisConn may come before it.
//!
//! Between peers that resume, the stream then survives its link (see `endpoint/leaving.rs`). Between
//! others, a side that has neither written nor received anything here goes back to TCP if the link
//! fails, and any other resets TCP. So either both go back, or both see a reset.
//!
//! A side that has gone back takes FIN for the end of the stream, and its device may acknowledge
//! Sends that nobody will look at. So a side that has written here is *in doubt* until the peer has
//! switched too and has acknowledged all the payload. An end while in doubt is a failure.

use super::error::Violation;
use super::wire::Message;

/// How far the move has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// Full-size packets have passed both ways, so `Endpoint::switch` may be called.
    pub may_switch: bool,
    /// The bytes that the peer wrote to TCP, once it has said.
    pub peer_count: Option<u64>,
    /// Whether anything of the stream depends on this connection.
    pub is_used: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Ours {
    Waiting,
    Due(u64),
    Sent,
}

#[derive(Hash)]
pub(super) struct Switch {
    is_upgrade: bool,
    active: bool,
    sent_probe: bool,
    heard_probe: bool,
    ours: Ours,
    theirs: Option<u64>,
    is_used: bool,
}

impl Switch {
    /// For a connection that carries its stream from the first byte.
    pub(super) fn unneeded() -> Self {
        Self {
            is_upgrade: false,
            active: false,
            sent_probe: true,
            heard_probe: true,
            ours: Ours::Sent,
            theirs: Some(0),
            is_used: true,
        }
    }

    pub(super) fn new(active: bool) -> Self {
        Self {
            is_upgrade: true,
            active,
            sent_probe: false,
            heard_probe: false,
            ours: Ours::Waiting,
            theirs: None,
            is_used: false,
        }
    }

    pub(super) fn progress(&self) -> Progress {
        let passed = if self.active { self.heard_probe } else { self.theirs.is_some() };
        Progress {
            may_switch: passed && self.ours == Ours::Waiting,
            peer_count: self.theirs,
            is_used: self.is_used,
        }
    }

    pub(super) fn is_upgrade(&self) -> bool {
        self.is_upgrade
    }

    /// Whether both directions are here for good.
    pub(super) fn is_over(&self) -> bool {
        self.is_used && self.is_announced() && self.theirs.is_some()
    }

    /// Whether the peer might yet go back to TCP without bytes that were written here.
    pub(super) fn is_in_doubt(&self, has_unacknowledged: bool) -> bool {
        self.is_upgrade && (has_unacknowledged || self.is_used && self.theirs.is_none())
    }

    /// Whether either direction has switched.
    pub(super) fn has_begun(&self) -> bool {
        self.ours != Ours::Waiting || self.theirs.is_some()
    }

    /// Whether payload and DisConn may be sent.
    pub(super) fn is_announced(&self) -> bool {
        self.ours == Ours::Sent
    }

    pub(super) fn mark_used(&mut self) {
        self.is_used = true;
    }

    pub(super) fn commit(&mut self, count: u64) {
        if self.progress().may_switch {
            self.ours = Ours::Due(count);
        }
    }

    /// Whether to send PathProbe now.
    pub(super) fn take_probe(&mut self) -> bool {
        (self.active || self.heard_probe) && !core::mem::replace(&mut self.sent_probe, true)
    }

    pub(super) fn take_announcement(&mut self) -> Option<Message> {
        let Ours::Due(count) = self.ours else { return None };
        self.ours = Ours::Sent;
        Some(Message::Switch(count))
    }

    /// Sees every message of the peer's.
    #[inline(always)]
    pub(super) fn receive(&mut self, message: &Message) -> Result<(), Violation> {
        let in_turn = match *message {
            Message::PathProbe(_) => {
                self.sent_probe == self.active && !core::mem::replace(&mut self.heard_probe, true)
            }
            Message::Switch(count) => {
                let expected = if self.active { self.is_announced() } else { self.sent_probe };
                expected && self.theirs.replace(count).is_none()
            }
            _ if is_of_stream(message) => {
                self.is_used |= self.theirs.is_some();
                self.theirs.is_some()
            }
            _ => true,
        };
        in_turn.then_some(()).ok_or(Violation::OutOfTurn)
    }
}

/// Whether a message comes of what its sender's program has done on this connection.
fn is_of_stream(message: &Message) -> bool {
    use Message::*;
    matches!(
        message,
        Data { payload: 1.., .. } | SrcAvail { .. } | RdmaWrCompl(_) | Map(_) | DisConn
    )
}
