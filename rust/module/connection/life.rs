// SPDX-License-Identifier: GPL-2.0

//! The work item: the stages of a connection's life, and its teardown.
//!
//! That and the handshake sleep, and wait for callbacks to return, so neither is done under the
//! connection's lock or in a `Drop` that an interrupt can reach. One sequence serves close, reset
//! and device removal.

use super::connect::Attempt;
use super::handshake::Handshake;
use super::inbox::{Note, Notes};
use super::{ConnectError, Connection, Credential, Orphans, CONNECTIONS};
use crate::base::now;
use crate::base::owner::Share;
use crate::base::stats::Counter;
use crate::base::status::Reason;
use crate::protocol::wire::HelloParams;
use crate::protocol::{Failure, Span};
use crate::rdma::{DeviceRegistration, Devices, Fault};
use crate::sys::cm::{CmId, Resolver};
use crate::sys::prelude::*;
use crate::sys::trace;
use crate::sys::verbs::Device;
use crate::sys::work::{Job, Queue, Work};
use core::net::SocketAddr;
use core::sync::atomic::Ordering;
use kernel::sync::Arc;

/// How long a request may wait for room in a backlog, which is how long TCP repeats its SYN.
const BACKLOG_LIMIT: Span = Span::seconds(127);
/// How long to wait for any other word from the peer's connection manager.
pub(super) const ANSWER_LIMIT: Span = Span::seconds(10);
/// How long to wait for a queue pair in error to complete its receives.
const FLUSH_LIMIT: Span = Span::seconds(1);
/// After this, a handshake no longer holds a place in its listener's backlog.
pub(super) const STALL: Span = Span::seconds(1);

#[derive(Default)]
pub(super) enum CmState {
    /// Not begun, or over.
    #[default]
    None,
    /// An upgrade waits here to be admitted.
    Bound {
        resolver: Resolver<Connection>,
        attempt: Attempt,
        target: SocketAddr,
    },
    Resolving {
        resolver: Resolver<Connection>,
        attempt: Attempt,
    },
    /// Our Hello is sent.
    Requested {
        handshake: Handshake,
        attempt: Attempt,
    },
    /// The peer's Hello waits for room in the backlog.
    Parked {
        cm_id: KBox<dyn CmId>,
        peer: HelloParams,
        credential: Option<KBox<dyn Credential>>,
    },
    /// Our HelloAck is sent.
    Accepted {
        handshake: Handshake,
        peer: HelloParams,
    },
    Open {
        cm_id: KBox<dyn CmId>,
        _pair: Share,
    },
    /// Given up just after our Hello or HelloAck. A rejection could overtake that, or be lost, and
    /// leave the peer waiting or connected to nothing. So the peer's next word is awaited: a
    /// HelloAck is then rejected, and a confirmation is answered by a disconnect.
    Withdrawing {
        cm_id: KBox<dyn CmId>,
    },
    /// The queue pair is gone, and the peer has yet to answer our disconnect.
    Disconnecting {
        _cm_id: KBox<dyn CmId>,
    },
}

#[derive(Default)]
pub(super) struct Life {
    pub(super) stage: CmState,
    /// `None` before the connection has started, and after it has ended.
    pub(super) registration: Option<DeviceRegistration>,
}

/// The job that does everything but timers.
pub(super) struct Step;

impl Job for Step {
    type Owner = Connection;

    fn work(connection: &Connection) -> Option<&Work<Self>> {
        Some(&connection.work)
    }

    fn queue(connection: &Connection) -> Option<&Queue> {
        connection.is_setting_up.load(Ordering::Relaxed).then(|| connection.owner.setup_queue())
    }

    fn run(connection: Arc<Connection>) {
        connection.count(Counter::WakeUps);
        let mut life = connection.life.lock();
        let notes = connection.inbox.take_notes();
        if notes.is_empty() {
            // Entering and leaving polls the completion queue, which is all that was wanted.
            drop(connection.lock());
            return;
        }
        if life.registration.is_none() {
            let Some(start) = connection.inbox.take_start() else {
                return connection.inbox.restore(notes);
            };
            *life = start;
            connection.set_cm_timeout(BACKLOG_LIMIT);
        }
        let Life { stage, registration: Some(registration) } = &mut *life else { return };
        *stage = connection.step(core::mem::take(stage), &registration.device, notes);
        if matches!(stage, CmState::Open { .. } | CmState::None) {
            connection.is_setting_up.store(false, Ordering::Relaxed);
        }
        if matches!(stage, CmState::None) {
            connection.end();
            // The module may unload from here on.
            life.registration = None;
        }
    }
}

impl Connection {
    pub(super) fn set_cm_timeout(self: &Arc<Self>, limit: Span) {
        self.lock().state().cm_deadline = Some(now().after(limit));
    }

    fn step(self: &Arc<Self>, stage: CmState, device: &Device, notes: Notes) -> CmState {
        let mail = self.inbox.take_mail();
        let is_over = [Note::Disconnected, Note::Expired, Note::DeviceRemoved]
            .into_iter()
            .any(|note| notes.has(note));
        let is_answered = mail.answer.is_some() || mail.connect_error.is_some();
        match stage {
            CmState::Open { .. } => self.serve(stage, notes, mail.connect_error.is_some()),
            CmState::Disconnecting { .. } | CmState::Withdrawing { .. } if is_over => CmState::None,
            CmState::Disconnecting { .. } => stage,
            CmState::Withdrawing { .. } if is_answered => CmState::None,
            CmState::Withdrawing { cm_id } => self.withdraw(cm_id, notes),
            CmState::Requested { handshake, .. } | CmState::Accepted { handshake, .. }
                if !is_over
                    && !is_answered
                    && !device.is_iwarp()
                    && now().since(handshake.began) < STALL
                    && self.lock().connect_error() == Some(ConnectError::Aborted) =>
            {
                self.count(Counter::ConnectFailures);
                self.set_cm_timeout(STALL);
                self.withdraw(handshake.cm_id, notes)
            }
            _ => match self.shake_hands(stage, device, notes, &mail) {
                Ok(open @ CmState::Open { .. }) => {
                    self.serve(open, notes, mail.connect_error.is_some())
                }
                Ok(stage) => stage,
                Err(cause) => {
                    self.note_failed_handshake(cause);
                    self.lock().give_up(cause);
                    CmState::None
                }
            },
        }
    }

    /// A peer that refuses or is silent may simply have no RDMA, so that is no fault.
    fn note_failed_handshake(&self, cause: ConnectError) {
        self.count(Counter::ConnectFailures);
        trace::failure(self.id, c"handshake_errno", cause.error().to_errno());
        let fault = match cause {
            ConnectError::Malformed => {
                self.count(Counter::ProtocolErrors);
                Fault::Violation
            }
            ConnectError::Broken(error) if Reason::from(error) == Reason::DeviceFailed => {
                Fault::DeviceError
            }
            _ => return,
        };
        self.way.as_ref().into_iter().for_each(|it| Devices::note_fault(it.device, it.peer, fault));
    }

    fn withdraw(self: &Arc<Self>, mut cm_id: KBox<dyn CmId>, notes: Notes) -> CmState {
        if notes.has(Note::Established) && cm_id.disconnect() {
            self.set_cm_timeout(ANSWER_LIMIT);
            return CmState::Disconnecting { _cm_id: cm_id };
        }
        CmState::Withdrawing { cm_id }
    }

    /// Passes events on to an open connection, and tears it down once it has finished.
    fn serve(self: &Arc<Self>, stage: CmState, notes: Notes, rejected: bool) -> CmState {
        let CmState::Open { mut cm_id, _pair } = stage else { return stage };
        let disconnected = rejected || notes.has(Note::Disconnected);
        let mut guard = self.lock();
        // A card acknowledges a message before it delivers it, so the disconnect may be ahead of one.
        let running = guard.endpoint().filter(|endpoint| disconnected && !endpoint.is_finished());
        let is_flushing =
            running.is_some_and(|it| it.link_mut().pair.as_mut().is_some_and(|pair| pair.flush()));
        if is_flushing {
            guard.state().cm_deadline = Some(now().after(FLUSH_LIMIT));
        }
        guard.apply(|endpoint| {
            if disconnected && !is_flushing || notes.has(Note::Expired) {
                endpoint.peer_disconnected();
            }
            if notes.has(Note::DeviceFailed) {
                endpoint.link().pair.iter().for_each(|pair| pair.fail());
            }
            // A driver that flushes in software, as bnxt_re does, need not interrupt.
            if is_flushing || notes.has(Note::DeviceFailed) {
                endpoint.advance(now());
            }
            if notes.has(Note::DeviceRemoved) {
                endpoint.fail(Failure::DeviceRemoved);
            }
            if notes.has(Note::PortChanged) {
                let is_down = endpoint.link().pair.as_ref().is_some_and(|pair| pair.is_port_down());
                if is_down && endpoint.can_leave() {
                    endpoint.link_mut().fault = Some(Fault::PortDown);
                }
                endpoint.port_changed(is_down);
            }
            if notes.has(Note::Abort) {
                endpoint.abort();
            }
        });
        let Some(endpoint) = guard.endpoint().filter(|endpoint| endpoint.is_finished()) else {
            return CmState::Open { cm_id, _pair };
        };
        let mut pair = endpoint.link_mut().dismantle();
        drop(guard);

        // 1. Tell the peer.
        let must_repeat = cm_id.disconnect() && !notes.has(Note::DeviceRemoved);
        let cm_id = must_repeat.then_some(cm_id);
        // 2. Stop the device, and invalidate the keys.
        let sink_pages = pair.as_mut().and_then(|pair| pair.stop());
        // 3. Only now may a call whose pages were in zero copy return, or TCP repeat its bytes.
        self.lock().apply(|endpoint| {
            while let Some(salvage) = pair.as_mut().and_then(|pair| pair.salvage()) {
                endpoint.salvage(salvage);
            }
            endpoint.link_destroyed(sink_pages)
        });
        drop((pair, _pair));
        // 4. Repeat the disconnect until it is answered.
        cm_id.map_or(CmState::None, |_cm_id| {
            self.set_cm_timeout(ANSWER_LIMIT);
            CmState::Disconnecting { _cm_id }
        })
    }

    /// Nothing of the connection is left but its unread data.
    fn end(self: &Arc<Self>) {
        let mut guard = self.lock();
        let state = guard.state();
        state.has_ended = true;
        state.memory = None;
        if let Some(key) = state.orphan.take() {
            Orphans::forget(self, key);
        }
        Work::<Timer>::cancel(self);
        self.namespace.stats.uncount(Counter::Connections);
        CONNECTIONS.fetch_sub(1, Ordering::Relaxed);
    }
}

/// The job that runs when time has passed. It is apart from [`Step`] so that a call times out even
/// while that is asleep in a driver.
pub(super) struct Timer;

impl Job for Timer {
    type Owner = Connection;

    fn work(connection: &Connection) -> Option<&Work<Self>> {
        Some(&connection.timer)
    }

    fn run(connection: Arc<Connection>) {
        let mut guard = connection.lock();
        let (state, now) = (guard.state(), now());
        state.timer = None;
        if state.stalls.take_if(|due| *due <= now).is_some() {
            state.publish(&connection, true);
        }
        if state.cm_deadline.take_if(|due| *due <= now).is_some() {
            guard.give_up(ConnectError::Silent);
            connection.post(Note::Expired);
        }
        if connection.inbox.peek().has(Note::DeviceRemoved) {
            guard.give_up(ConnectError::DeviceRemoved);
        }
        guard.apply(|endpoint| {
            if let Err(failure) = endpoint.link_mut().expire(now) {
                endpoint.fail(failure);
            }
            endpoint.expire();
        });
    }
}
