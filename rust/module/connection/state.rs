// SPDX-License-Identifier: GPL-2.0

//! What a connection's lock guards, and how its changes reach the socket.

use super::{orphans, ConnectError, Connection, Endpoint, Host, Status};
use crate::base::owner::Reservation;
use crate::base::status::state_name;
use crate::protocol::{Failure, Instant, News, Settings, Wake};
use crate::sys::prelude::*;
use crate::sys::socket::Sock;
use crate::sys::trace;
use core::sync::atomic::Ordering;
use kernel::sync::Arc;

/// The socket's options, as far as they matter to its connection.
#[derive(Clone, Copy)]
pub(crate) struct Tuning {
    pub(crate) settings: Settings,
    /// `SDP_ZCOPY_THRESH`, if the program has set it.
    pub(crate) zcopy_threshold: Option<u32>,
    /// `TCP_INQ`.
    pub(crate) report_unread: bool,
}

pub(super) struct ConnectionState {
    /// Set once the handshake is complete, and kept for its unread data after the link has gone.
    pub(super) endpoint: Option<KBox<Endpoint>>,
    /// Why the handshake was not completed.
    pub(super) connect_error: Option<ConnectError>,
    pub(super) host: Option<Arc<dyn Host>>,
    pub(super) tuning: Tuning,
    pub(super) published: Status,
    /// What the completion queue is armed for.
    pub(super) armed: Option<Wake>,
    /// When the timer is set to run.
    pub(super) timer: Option<Instant>,
    /// When the work item gives up waiting for the connection manager.
    pub(super) cm_deadline: Option<Instant>,
    /// When a handshake will count as stalled.
    pub(super) stalls: Option<Instant>,
    /// Waits to go without spinning, and what that becomes after the next spin in vain.
    pub(super) spin_skips: u8,
    pub(super) spin_penalty: u8,
    pub(super) memory: Option<Reservation>,
    /// Set once its socket is closed, while it still has work to do.
    pub(super) orphan: Option<orphans::Key>,
    /// Whether the work item has been asked to tear down, and whether it has finished.
    pub(super) is_ending: bool,
    pub(super) has_ended: bool,
}

impl ConnectionState {
    pub(super) fn new(
        host: Arc<dyn Host>,
        memory: Reservation,
        tuning: Tuning,
        status: Status,
    ) -> Self {
        Self {
            endpoint: None,
            connect_error: None,
            host: Some(host),
            tuning,
            published: status,
            armed: None,
            timer: None,
            cm_deadline: None,
            stalls: None,
            spin_skips: 0,
            spin_penalty: 0,
            memory: Some(memory),
            orphan: None,
            is_ending: false,
            has_ended: false,
        }
    }

    /// Whether the link has no further use.
    pub(super) fn is_finished(&self) -> bool {
        self.connect_error.is_some()
            || self.endpoint.as_ref().is_some_and(|endpoint| endpoint.is_finished())
    }

    pub(super) fn error(&self) -> Option<Error> {
        let failure = self.endpoint.as_ref().and_then(|endpoint| endpoint.failure());
        self.connect_error.map(ConnectError::error).or(failure.map(|failure| match failure {
            Failure::Reset | Failure::Aborted | Failure::Protocol(_) => ECONNRESET,
            Failure::BrokenPipe => EPIPE,
            Failure::TimedOut => ETIMEDOUT,
            Failure::DeviceRemoved => ENETRESET,
        }))
    }

    /// Tells the host and its pollers what has changed. Returns the endpoint's news, and whether
    /// there was anything to tell.
    #[inline(always)]
    pub(super) fn publish(&mut self, connection: &Connection, stalled: bool) -> (News, bool) {
        let old = self.published;
        let (new, news) = match &mut self.endpoint {
            Some(endpoint) => (Status::open(endpoint), endpoint.take_news()),
            None if self.connect_error.is_some() => (Status::failed_connect(), News::default()),
            None => {
                (old.with(Status::STALLED, stalled || old.has(Status::STALLED)), News::default())
            }
        };
        if new == old && !news.readable && !news.urgent {
            return (news, false);
        }
        self.announce(connection, new, news);
        (news, true)
    }

    fn announce(&mut self, connection: &Connection, new: Status, news: News) {
        let old = core::mem::replace(&mut self.published, new);
        let changed = Status(new.0 ^ old.0);
        if changed.has(Status::STAGE) {
            let error = self.error().filter(|_| changed.has(Status::FAILED));
            trace::state(connection.id, state_name(old.state()), state_name(new.state()), error);
            self.host.iter().for_each(|host| host.changed(connection, new, error));
        }
        connection.status.store(new.0, Ordering::Release);
        if let Some(sock) = self.host.as_ref().and_then(|host| host.sock()) {
            wake(sock, old, new, news);
        }
    }
}

/// Wakes pollers and sends signals where TCP would, so that edge-triggered ones see the same edges.
fn wake(sock: &Sock, old: Status, new: Status, news: News) {
    let risen = Status(new.0 & !old.0);
    if news.urgent {
        sock.send_sigurg();
    }
    if risen.has(Status::FAILED) {
        sock.error_report();
    }
    let closed = new.state() == Status::CLOSE && old.state() != Status::CLOSE;
    if closed || risen.has(Status::OPENED | Status::READ_SHUT | Status::WRITE_SHUT) {
        sock.state_change();
    }
    if risen.has(Status::OPENED) {
        sock.send_connected();
    }
    let ended = risen.has(Status::READ_SHUT) && !new.has(Status::FAILED);
    if ended && new.has(Status::WRITE_SHUT) && !news.readable {
        sock.send_hang_up();
    } else if ended
        || risen.has(Status::READABLE | Status::URGENT)
        || news.readable && new.has(Status::READABLE)
    {
        sock.data_ready();
    } else if risen.has(Status::UNFETCHED) {
        // Their next poll has the bytes fetched.
        sock.wake_pollers();
    }
    if risen.has(Status::WRITABLE) && !new.has(Status::WRITE_SHUT) {
        sock.write_space();
    }
}
