// SPDX-License-Identifier: GPL-2.0

//! The side that connects, and asks for the upgrade.

use super::jobs::Tick;
use super::proof::credential;
use super::reasons::strict_error;
use super::{Control, Rendezvous, Upgrade};
use crate::base::status::{Mode, Reason};
use crate::base::{now, params};
use crate::connection::{ConnectParams, Status, Wait};
use crate::protocol::upgrade::{Machine, View};
use crate::protocol::wire::Secret;
use crate::protocol::{Instant, Span};
use crate::sys::prelude::*;
use crate::sys::socket::TcpSocket;
use crate::sys::task;
use crate::sys::work::Work;
use core::sync::atomic::Ordering;
use kernel::sync::{Arc, MutexGuard};

impl Upgrade {
    #[inline(always)]
    pub(super) fn note_traffic(self: &Arc<Self>, count: usize) {
        if count != 0 && self.traffic.count(count) && self.child.is_none() {
            self.became_busy();
        }
    }

    #[cold]
    fn became_busy(self: &Arc<Self>) {
        match (self.owner(), self.reserve_jobs(GFP_MAYFAIL)) {
            (Ok(_), Ok(())) => self.kick(),
            _ => self.traffic.restart(now()),
        }
    }

    /// Connects by TCP, and calls `began` if that is a new connection.
    pub(crate) fn connect_tcp(
        self: &Arc<Self>,
        (mut control, socket): (MutexGuard<'_, Control>, TcpSocket<'_>),
        address: &[u8],
        blocking: bool,
        began: impl FnOnce(),
    ) -> Result {
        let mut unfinished = EALREADY;
        if self.tcp.state() == Status::CLOSE {
            self.rename_refusal();
            self.connection().iter().for_each(|connection| self.rename_reset(connection));
            // A plain server's bytes reach TCP's queue before the refusal, and stay there after it.
            if self.is_strict() {
                self.tcp.bar_direct_readers::<Self>(true);
            }
            let is_done = match socket.connect(address, false) {
                // As with `TCP_FASTOPEN_CONNECT`, whose handshake waits for the first send.
                Ok(()) => true,
                Err(EINPROGRESS) => false,
                Err(error) => {
                    // In reporting how the last connection ended, TCP has forgotten it.
                    if !self.tcp.is_read_shut() && self.view().has_link() {
                        self.forget(&mut control, Machine::disconnect);
                    }
                    return Err(error);
                }
            };
            unfinished = EINPROGRESS;
            self.begin(&mut control);
            began();
            if is_done && !self.is_strict() {
                return Ok(());
            }
            if !blocking {
                return Err(EINPROGRESS);
            }
        }
        let generation = control.generation;
        drop(control);

        let mut wait = Wait::new(if blocking { self.tcp.send_timeout() } else { 0 });
        let translate =
            |error| if error == EAGAIN || error == EALREADY { unfinished } else { error };
        // One that blocks also waits for the server's answer, so that `accept` is ready after it.
        let stage = if blocking { View::is_held } else { View::is_connecting };
        self.await_handshake(socket, &mut wait, stage).map_err(translate)?;
        // Another thread has abandoned the attempt, and asking TCP would begin a new one.
        if self.is_strict() && self.lock().generation != generation {
            return self.tcp.take_error().and(Err(ECONNABORTED));
        }
        match socket.connect(address, blocking) {
            Err(EISCONN) if unfinished == EINPROGRESS => Ok(()),
            result => result.map_err(translate),
        }
    }

    /// A server resets TCP when a strict upgrade fails, and that can overtake the machine. Every
    /// call that may report the error does this first, so that it is the same either way.
    #[cold]
    pub(super) fn rename_refusal(&self) {
        if self.tcp.error() == Some(ECONNRESET) {
            if let Some(reason) = self.inspect(Machine::refusal) {
                self.tcp.replace_error(ECONNRESET, strict_error(reason));
            }
        }
    }

    /// When a client in auto mode that connects now is to ask, however little it carries.
    pub(super) fn first_ask(now: Instant) -> Instant {
        match (params::UPGRADE_AFTER_BYTES.get(), params::UPGRADE_AFTER_MS.get()) {
            // A threshold of nothing is met before any call.
            (0, _) => now,
            (_, u32::MAX) => Instant::NEVER,
            (_, millis) => now.after(Span::millis(millis.into())),
        }
    }

    fn begin(self: &Arc<Self>, control: &mut Control) {
        let now = now();
        let due = if self.is_strict() { now } else { Self::first_ask(now) };
        self.forget(control, |machine| machine.connect(due));
        self.traffic.restart(now);
        self.tcp.watch_state::<Self>();
        // A socket that was once accepted would be taken for the server.
        if self.mode() == Mode::Tcp || self.tcp.defers_connect() || self.child.is_some() {
            return self.act(control, |machine| machine.pin(Reason::Disabled));
        }
        if due == Instant::NEVER {
            return;
        }
        match self.reserve_jobs(GFP_MAYFAIL) {
            Ok(()) => Work::<Tick>::schedule_in(self, task::jiffies(due.since(now).0)),
            Err(_) => self.act(control, |machine| machine.pin(Reason::NoResources)),
        }
    }

    /// Ends whatever the socket was doing beside TCP, which is about to become unconnected.
    pub(crate) fn stop(&self, control: &mut Control) {
        control.listener = None;
        self.forget(control, Machine::disconnect);
    }

    /// Forgets the last connection, by an event that starts the machine afresh.
    fn forget(&self, control: &mut Control, event: impl FnOnce(&mut Machine)) {
        // No call may take TCP while the connection still takes bytes.
        self.connection().iter().for_each(|connection| connection.close(Some(0)));
        let (late, _history) = self.update(|state| {
            event(&mut state.machine);
            (state.connection.take(), state.history.take())
        });
        if let Some(connection) = late {
            connection.close(Some(0));
            self.unhook_tcp();
        }
        self.notes.store(0, Ordering::SeqCst);
        self.swap_salt(0);
        (control.trace, control.generation) = (None, control.generation.wrapping_add(1));
        self.sleepers.wake_all();
    }

    /// Starts the connection by which to ask the server. It says nothing until it is admitted.
    pub(super) fn ask(self: &Arc<Self>) -> Result<(), Reason> {
        let salt = self.swap_salt(0);
        self.obstacle()?;
        let (flow, owner) = (self.flow(), self.owner()?);
        let (source, destination, interface) = (flow.local, flow.peer, flow.interface);
        let is_local = self.tcp.source(destination.ip(), Some(source.ip()), interface)?.is_local;
        // A salt comes in answer to a try that has passed the next two tests.
        let insists = salt != 0 || self.inspect(Machine::insists);
        if !insists && is_local {
            return Err(Reason::Loopback);
        }
        let peer = (destination.ip(), owner.uid());
        if !insists && Rendezvous::of(self.tcp.net())?.has_failed(peer, now()) {
            return Err(Reason::PeerRemembered);
        }
        let initial = self.tcp.initial_sequences(&self.tcp.lock().map_err(|_| Reason::Closing)?);
        let [moves, _] = self.inspect(Machine::move_numbers);
        let secret =
            Secret { client: source, server: destination, initial, is_server: false, moves, salt };
        let (credential, traffic_class) = (Some(credential(secret, &owner)?), flow.traffic_class);
        let connection = self.new_connection()?;
        let is_optional = !self.is_strict();
        let request = ConnectParams {
            source,
            destination,
            interface,
            traffic_class,
            is_local,
            is_optional,
            credential,
        };
        connection.connect(self.tcp.net(), request, |_| Ok(()))?;
        self.update(|state| {
            state.machine.connecting(initial.1);
            state.connection = Some(connection);
        });
        Ok(())
    }
}
