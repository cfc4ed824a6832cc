// SPDX-License-Identifier: GPL-2.0

//! Closing the socket, and letting go of it once its stream is delivered.

use super::machine::{Machine, Stage, Tick, GLANCE};
use super::{Carrier, Flag, Reason, Upgrade};
use crate::connection::{Status, Wait};
use crate::stats::Counter;
use crate::sys::abi::SIOCINQ;
use crate::sys::socket::{Flag as SockFlag, KernelSocket};
use crate::sys::task;
use crate::sys::work::Work;
use kernel::sync::Arc;

impl Upgrade {
    /// The program has closed the socket. A stream that has switched delivers its last data first.
    pub(super) fn finish(self: &Arc<Self>, keep: &mut dyn FnMut(&KernelSocket)) {
        let connection = self.connection();
        // A Switch that has arrived is answered, so that the peer need not be reset.
        connection.iter().for_each(|_| self.progress());
        let mut machine = self.machine.lock();
        self.set(Flag::Gone);
        let (Some(connection), Some(keeper)) =
            (self.connection().filter(|_| self.has(Flag::Committed)), &machine.keeper)
        else {
            machine.keeper = None;
            return self.step(&mut machine);
        };
        // As in TCP, unread data makes it a reset, whichever path that took.
        let unread = self.tcp.queue_ioctl(SIOCINQ).is_ok_and(|count| count > 0)
            || self.prefix_left().is_some_and(|left| left > 0);
        // Once both streams have ended, there is nothing to reset.
        let status = connection.status();
        let has_ended = status.state() == Status::CLOSE
            && !status.has(Status::FAILED)
            && self.prefix_missing() == 0
            && !self.tcp_holds_bytes();
        if has_ended {
            self.tcp.discard_unread();
        }
        let linger = if unread { Some(0) } else { self.tcp.linger() }.filter(|_| !has_ended);
        if linger == Some(0) {
            // Going back to TCP must not turn the reset into a FIN.
            self.set(Flag::Aborted);
        } else {
            self.set(Flag::WriteShut);
            if let Ok(locked) = self.tcp.lock() {
                locked.set_flag(SockFlag::Linger, false);
            }
        }
        keep(keeper);
        // The machine must be able to run for as long as this lingers.
        drop(machine);
        connection.finish(self.linger_over_prefix(linger));
        self.progress();
    }

    /// Spends `SO_LINGER` on the bytes that TCP still holds, and returns what is left of it.
    fn linger_over_prefix(&self, linger: Option<isize>) -> Option<isize> {
        let Some(jiffies @ 1..) = linger else { return linger };
        let mut wait = Wait::new(if task::is_exiting() { 0 } else { jiffies });
        while self.tcp_holds_bytes() {
            wait.check().ok()?;
            wait.sleep([Some(&self.sleepers), None], task::jiffies(GLANCE.0), || false);
        }
        wait.left()
    }

    /// Lets go of everything, for a socket that is gone and has nothing left to deliver.
    pub(super) fn conclude(self: &Arc<Self>, machine: &mut Machine) {
        let late = self.set_carrier(Carrier::Closed);
        if matches!(late, Carrier::Closed) {
            return;
        }
        // A claim may have come in since the caller looked.
        if let Carrier::Beside(connection) = &late {
            // One that has ended in good order must not be counted as reset.
            connection.close((!connection.status().has(Status::FINISHED)).then_some(0));
        }
        // A refusal for want of room was counted when it was made.
        let is_undecided =
            matches!(machine.stage, Stage::Young(_) | Stage::Unasked(_) | Stage::Pending(_));
        if is_undecided && self.reason() != Reason::NoResources {
            self.namespace.stats.count_reason(self.reason());
        }
        if self.reason() != Reason::None || self.has(Flag::Committed) {
            self.namespace
                .stats
                .add(Counter::TxTcp, self.tcp.bytes_written(self.inherited.is_none()) as usize);
            self.namespace.stats.add(Counter::RxTcp, self.tcp.bytes_received() as usize);
        }
        (machine.stage, machine.service, machine.keeper) = (Stage::Idle, None, None);
        machine.trace = None;
        Work::<Tick>::cancel(self);
    }
}
