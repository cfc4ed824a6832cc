// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Which directions of a stream have ended.

/// The half-close state. No flag is ever cleared.
#[derive(Default, Hash)]
pub(in super::super) struct Shutdown {
    /// Whether the program has finished sending. The end follows whatever is queued.
    pub(in super::super) write: bool,
    /// Whether receive calls return instead of waiting.
    pub(in super::super) read: bool,
    /// Whether the peer has finished sending, and all its bytes have arrived.
    pub(in super::super) peer: bool,
    /// Whether we finished sending before the peer did.
    pub(in super::super) first: bool,
    /// Whether the socket is closed.
    pub(in super::super) orphan: bool,
}

impl Shutdown {
    /// Whether both directions are open.
    pub(in super::super) fn is_open(&self) -> bool {
        !(self.write || self.read || self.peer || self.orphan)
    }

    /// As in TCP, data for a socket that is shut both ways resets the connection.
    pub(in super::super) fn refuses_payload(&self) -> bool {
        self.read && self.write
    }
}
