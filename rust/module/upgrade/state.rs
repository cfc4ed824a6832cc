// SPDX-License-Identifier: GPL-2.0

//! The state and the error that the program sees, made from those of both paths.

use super::{Flag, Upgrade};
use crate::connection::{Connection, Status};
use crate::protocol::State;
use crate::sys::abi::SIOCOUTQ;
use crate::sys::prelude::*;
use kernel::sync::Arc;

impl Upgrade {
    /// Whether TCP has bytes of ours that it has yet to deliver. It counts a FIN as one.
    pub(super) fn tcp_holds_bytes(&self) -> bool {
        self.tcp.state() != Status::CLOSE
            && self
                .tcp
                .queue_ioctl(SIOCOUTQ)
                .is_ok_and(|count| count > self.tcp.is_write_shut().into())
    }

    /// TCP's own state stands still once the stream has left it.
    pub(super) fn state(&self) -> u8 {
        match (self.tcp.state(), self.connection()) {
            (Status::ESTABLISHED, _) if self.is_connecting() => Status::SYN_SENT,
            (Status::CLOSE, _) => Status::CLOSE,
            (state, Some(connection)) if self.has(Flag::Committed) => match connection.status() {
                status if !status.has(Status::FAILED) => self.merged_state(status) as u8,
                _ if self.has(Flag::Switched) => Status::CLOSE,
                // It may be about to go back to TCP.
                _ => state,
            },
            (state, _) => state,
        }
    }

    /// DisConn overtakes the bytes that are on TCP, and ends a direction only once they are through.
    fn merged_state(&self, status: Status) -> State {
        let is = |states: &[State]| states.iter().any(|&state| state as u8 == status.state());
        let is_delivered = is(&[State::FinWait2, State::Close]) && !self.tcp_holds_bytes();
        let peer_ended = if self.has(Flag::Switched) {
            !is(&[State::Established, State::FinWait1, State::FinWait2])
                && self.prefix_missing() == 0
        } else {
            self.tcp.has_ended()
        };
        match (self.has(Flag::WriteShut), peer_ended) {
            (false, false) => State::Established,
            (false, true) => State::CloseWait,
            (true, false) if is_delivered => State::FinWait2,
            (true, false) => State::FinWait1,
            (true, true) if is_delivered => State::Close,
            (true, true) if self.has(Flag::ShutFirst) => State::Closing,
            (true, true) => State::LastAck,
        }
    }

    /// A reset after the peer's end of file is `EPIPE`, but TCP has not seen that end. Every call
    /// that may report the error does this first, since the machine may not have run yet.
    pub(super) fn rename_reset(&self, connection: &Arc<Connection>) {
        let is_broken_pipe = self.tcp.error() == Some(ECONNRESET)
            && !self.has(Flag::WriteShut)
            && connection.session().endpoint().is_some_and(|endpoint| endpoint.peer_ended())
            && self.prefix_missing() == 0;
        if is_broken_pipe {
            self.tcp.replace_error(ECONNRESET, EPIPE);
        }
    }
}
