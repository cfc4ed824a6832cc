// SPDX-License-Identifier: GPL-2.0

//! Shutting and closing the socket, and letting go of it once its stream is delivered.

use super::actions::Tick;
use super::{Control, Upgrade};
use crate::base::stats::Counter;
use crate::base::status::Reason;
use crate::connection::{Connection, Status, Wait};
use crate::protocol::upgrade::{CloseFacts, POLL_INTERVAL};
use crate::sys::abi::SIOCINQ;
use crate::sys::prelude::*;
use crate::sys::socket::{Flag, KernelSocket, TcpSocket};
use crate::sys::task;
use crate::sys::work::Work;
use kernel::sync::Arc;

impl Upgrade {
    /// Shuts a connected socket. After the switch that sends DisConn, and no FIN.
    pub(crate) fn shut(&self, _: &mut Control, socket: TcpSocket<'_>, how: i32) -> Result {
        let (read, write, state) = (how != 1, how != 0, self.state());
        self.tell(|machine| machine.shut(read, write, state == Status::ESTABLISHED));
        let Some(connection) = self.sending_connection() else { return socket.shutdown(how) };
        self.pass_shutdown(&mut connection.lock());
        socket.finish_connecting();
        if read {
            socket.shutdown(0)?;
        }
        (state != Status::CLOSE).then_some(()).ok_or(ENOTCONN)
    }

    /// The program has closed the socket. A stream that has switched delivers its last data first.
    pub(crate) fn finish(self: &Arc<Self>, keep: &mut dyn FnMut(&KernelSocket)) {
        // A Switch that has arrived is answered, so that the peer need not be reset.
        if self.view().has_link() {
            self.progress();
        }
        let mut control = self.lock();
        control.listener = None;
        if core::mem::replace(&mut control.is_listed, true) {
            self.namespace.unlist(&**self);
        }
        let Some(connection) = self.sending_connection() else {
            control.lingering = None;
            return self.act(&mut control, |machine| machine.close(CloseFacts::default()));
        };
        let (status, linger) = (connection.status(), self.tcp.linger());
        let facts = CloseFacts {
            has_unread: self.tcp.queue_ioctl(SIOCINQ).is_ok_and(|count| count > 0)
                || self.prefix_left().is_some_and(|left| left > 0),
            has_zero_linger: linger == Some(0),
            is_complete: status.state() == Status::CLOSE
                && !status.has(Status::FAILED)
                && self.has_prefix_arrived()
                && !self.tcp_holds_bytes(),
        };
        self.tell(|machine| machine.close(facts));
        if facts.is_complete {
            self.tcp.discard_unread();
        }
        if let Some(Ok(locked)) = (!facts.resets()).then(|| self.tcp.lock()) {
            locked.set_flag(Flag::Linger, false);
        }
        control.lingering.iter().for_each(keep);
        // The machine must be able to run for as long as this lingers.
        drop(control);
        let linger = if facts.resets() { Some(0) } else { linger.filter(|_| !facts.is_complete) };
        connection.finish(self.linger_over_prefix(linger));
        self.progress();
    }

    /// Spends `SO_LINGER` on the bytes that TCP still holds, and returns what is left of it.
    fn linger_over_prefix(&self, linger: Option<isize>) -> Option<isize> {
        let Some(jiffies @ 1..) = linger else { return linger };
        let mut wait = Wait::new(if task::is_exiting() { 0 } else { jiffies });
        while self.tcp_holds_bytes() {
            wait.check().ok()?;
            wait.sleep([Some(&self.sleepers), None], task::jiffies(POLL_INTERVAL.0), || false);
        }
        wait.left()
    }

    /// Lets go of everything, for a socket that is gone and has nothing left to deliver.
    pub(super) fn conclude(
        self: &Arc<Self>,
        control: &mut Control,
        reason: Reason,
        connection: Option<&Arc<Connection>>,
    ) {
        if let Some(connection) = connection {
            // One that has ended in good order must not be counted as reset.
            connection.close((!connection.status().has(Status::FINISHED)).then_some(0));
        }
        if reason != Reason::None || self.view().has_switched() {
            let (sent, received) = self.tcp_bytes();
            self.namespace.stats.add(Counter::TxTcp, sent as usize);
            self.namespace.stats.add(Counter::RxTcp, received as usize);
        }
        (control.service, control.lingering, control.trace) = (None, None, None);
        Work::<Tick>::cancel(self);
    }
}
