// SPDX-License-Identifier: GPL-2.0

//! Shutting and closing the socket, and letting go of it once its stream is delivered.

use super::jobs::Tick;
use super::{Control, Note, Upgrade};
use crate::connection::{Connection, Status, Wait};
use crate::protocol::upgrade::{CloseFacts, Machine, POLL_INTERVAL};
use crate::stream;
use crate::sys::prelude::*;
use crate::sys::socket::{Flag, KernelSocket, TcpSocket};
use crate::sys::task;
use crate::sys::work::Work;
use core::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use kernel::sync::Arc;

static CLOSINGS: AtomicU32 = AtomicU32::new(0);
static ARE_HURRIED: AtomicBool = AtomicBool::new(false);

/// Counts a closed socket whose machine still runs.
pub(super) struct Closing(());

impl Closing {
    fn new() -> Self {
        CLOSINGS.fetch_add(1, Ordering::SeqCst);
        Self(())
    }
}

impl Drop for Closing {
    fn drop(&mut self) {
        CLOSINGS.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Dropping it waits for all such sockets, which have lost their links by then. Each has a second
/// or two left to give its stream to TCP.
pub(crate) struct Closings;

impl Closings {
    pub(super) fn are_hurried() -> bool {
        ARE_HURRIED.load(Ordering::Relaxed)
    }
}

impl Drop for Closings {
    fn drop(&mut self) {
        ARE_HURRIED.store(true, Ordering::Relaxed);
        while CLOSINGS.load(Ordering::SeqCst) > 0 {
            task::pause(POLL_INTERVAL.0);
        }
    }
}

impl Upgrade {
    /// Shuts a connected socket. After the switch that sends DisConn, and no FIN.
    pub(crate) fn shut(
        self: &Arc<Self>,
        control: &mut Control,
        socket: TcpSocket<'_>,
        how: i32,
    ) -> Result {
        let (read, write, state) = (how != 1, how != 0, self.state());
        self.tell(|machine| machine.shut(read, write, state == Status::ESTABLISHED));
        let (view, connection) = (self.view(), self.connection());
        let is_whole = view.is_read_shut() && view.is_write_shut() && view.defers_read_shut();
        if let Some(Ok(tcp)) = is_whole.then(|| self.tcp.lock_queues()) {
            self.tell(|machine| machine.shut_deferred(tcp.data_end()));
        }
        let defers = read && view.defers_read_shut();
        let outcome = (state != Status::CLOSE).then_some(()).ok_or(ENOTCONN);
        if !view.has_switched() && !defers {
            return socket.shutdown(how).and(outcome);
        }
        connection.iter().for_each(|connection| self.pass_shutdown(&mut connection.lock()));
        socket.finish_connecting();
        if write && !view.has_switched() {
            socket.shutdown(1)?;
        }
        if defers {
            self.tcp.state_change();
            self.act(control, Machine::refresh);
        } else if read {
            socket.shutdown(0)?;
        }
        outcome
    }

    /// The program has closed the socket. A stream that has switched delivers its last data first.
    pub(crate) fn finish(self: &Arc<Self>, keep: &mut dyn FnMut(&KernelSocket)) {
        // A Switch that has arrived is answered, so that the peer need not be reset.
        if self.view().has_link() {
            self.progress();
        }
        let mut control = self.lock();
        control.listener = None;
        self.unlist(&mut control);
        let Some(connection) = self.connection().filter(|_| self.view().lingers()) else {
            control.lingering = None;
            return self.act(&mut control, |machine| machine.close(CloseFacts::default()));
        };
        if self.tcp.state() != Status::CLOSE {
            self.note_if_over(&connection);
        }
        let (status, linger) = (connection.status(), self.tcp.linger());
        let facts = CloseFacts {
            has_unread: self.link_has_unread()
                || self.prefix_left().map_or_else(|| self.tcp_has_unread(), |left| left > 0),
            has_zero_linger: linger == Some(0),
            is_complete: self.has(Note::Over)
                || status.state() == Status::CLOSE
                    && !status.has(Status::FAILED)
                    && stream::queue_lengths(&connection).1 == 0
                    && self.has_prefix_arrived()
                    && !self.tcp_holds_bytes(),
        };
        self.tell(|machine| machine.close(facts));
        if facts.is_complete {
            self.discard_unread();
            // A link that ended before the stream did would fail for the bytes that it still has.
            connection.lock().apply(|endpoint| _ = endpoint.give_unread(|_| true));
        }
        if !facts.resets() {
            self.forgo_linger();
        }
        control.lingering.iter().for_each(keep);
        control.closing = Some(Closing::new());
        // The machine must be able to run for as long as this lingers.
        drop(control);
        let linger = if facts.resets() { Some(0) } else { linger.filter(|_| !facts.is_complete) };
        let linger = connection.finish(self.linger_while(linger, || self.tcp_holds_bytes()));
        self.progress();
        // What the link has not delivered goes by TCP.
        let is_replaying =
            || self.view().is_returning() && self.view().has_switched() || self.tcp_holds_bytes();
        self.linger_while(linger, is_replaying);
    }

    /// Without the lock, a FIN that is counted and not yet noted would pass for a byte.
    fn tcp_has_unread(&self) -> bool {
        let _locked = self.tcp.lock();
        self.tcp.unread() > self.tcp.has_ended().into()
    }

    /// Notes whether the program can see that its stream has ended both ways, in good order.
    pub(super) fn note_if_over(&self, connection: &Connection) {
        if !connection.status().has(Status::FAILED) && self.state() == Status::CLOSE {
            self.note(Note::Over);
        }
    }

    /// For a stream that has ended both ways. TCP may not have, and would reset it for these bytes.
    fn discard_unread(&self) {
        if let Ok(tcp) = self.tcp.lock_queues() {
            tcp.discard_until(self.view().prefix_end().unwrap_or(tcp.data_end()));
        }
    }

    /// Has TCP's own close neither reset nor wait.
    fn forgo_linger(&self) {
        if let Ok(locked) = self.tcp.lock() {
            locked.set_flag(Flag::Linger, false);
        }
    }

    /// Spends `SO_LINGER` on bytes that are still to be delivered, and returns what is left of it.
    fn linger_while(
        &self,
        linger: Option<isize>,
        is_delivering: impl Fn() -> bool,
    ) -> Option<isize> {
        let Some(jiffies @ 1..) = linger else { return linger };
        let mut wait = Wait::new(if task::is_exiting() { 0 } else { jiffies });
        while is_delivering() {
            wait.check().ok()?;
            wait.sleep([Some(&self.sleepers), None], task::jiffies(POLL_INTERVAL.0), || false);
        }
        wait.left()
    }

    /// Lets go of everything, for a socket that is gone and has nothing left to deliver.
    pub(super) fn conclude(
        self: &Arc<Self>,
        control: &mut Control,
        connection: Option<&Arc<Connection>>,
    ) {
        if let Some(connection) = connection {
            // One that has ended in good order must not be counted as reset.
            connection.close((!connection.status().has(Status::FINISHED)).then_some(0));
        }
        if self.has(Note::Over) {
            self.discard_unread();
            self.forgo_linger();
        }
        (control.service, control.lingering, control.trace) = (None, None, None);
        Work::<Tick>::cancel(self);
        control.closing = None;
    }
}
