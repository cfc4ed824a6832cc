// SPDX-License-Identifier: GPL-2.0

//! Whether a socket has options that need TCP, and whether its stream could go back there.

use super::{Control, Upgrade};
use crate::base::status::Reason;
use crate::protocol::upgrade::Machine;
use crate::sys::prelude::*;
use core::sync::atomic::Ordering;
use kernel::sync::Arc;

impl Upgrade {
    /// Whether it has an option, other than a protection, that no socket can have without TCP.
    pub(crate) fn needs_tcp(&self) -> bool {
        self.tcp.uses_packets() || self.has_hidden_need.load(Ordering::SeqCst)
    }

    /// Has that hold for all of its later connections too.
    pub(crate) fn note_hidden_need(&self, _: &mut Control) {
        self.has_hidden_need.store(true, Ordering::SeqCst);
    }

    /// A child may have moved before it was accepted, and then goes back if it can.
    pub(super) fn inherit_need(self: &Arc<Self>, control: &mut Control, listener: &Self) {
        if listener.has_hidden_need.load(Ordering::SeqCst) {
            self.note_hidden_need(control);
            let _ = self.keep_on_tcp(control, Reason::SocketOption);
        }
    }

    /// Fails with `EBUSY` if the stream could not go back to TCP now.
    pub(crate) fn check_return(self: &Arc<Self>) -> Result {
        if self.view().has_link() {
            self.progress();
        }
        self.inspect(Machine::clone).move_to_tcp(Reason::SocketOption).or(Err(EBUSY))
    }

    /// Has it begin to go back, without keeping it there.
    pub(crate) fn leave_for_option(self: &Arc<Self>) -> Result {
        let mut result = Ok(());
        let leave = |machine: &mut Machine| result = machine.move_to_tcp(Reason::SocketOption);
        self.act(&mut self.lock(), leave);
        result.or(Err(EBUSY))
    }
}
