// SPDX-License-Identifier: GPL-2.0

//! A connection: one lock, one function that advances it, and one owner of set-up and teardown.
//!
//! It does not live in its socket, and outlives that while it delivers the last data.
//!
//! Whoever holds [`ConnectionState`]'s lock polls the completion queue: a calling thread when there is one,
//! and the work item otherwise (`guard.rs`). Only the work item makes and destroys RDMA objects
//! (`life.rs`). Callbacks from the device and the connection manager record and wake (`inbox.rs`).
//!
//! Lock order: `life`, then `state`, then whatever a [`Host`] takes, then the inbox.

mod connect;
mod guard;
mod handshake;
mod inbox;
mod life;
mod orphans;
mod state;
mod status;

pub(crate) use connect::{ConnectError, ConnectParams, Credential};
pub(crate) use guard::{ConnectionGuard, Wait, KILL_GRACE_MICROS};
pub(crate) use orphans::Orphans;
pub(crate) use state::Tuning;
pub(crate) use status::Status;

use crate::base::namespace::{Namespace, PairRow};
use crate::base::owner::{Owner, Reservation};
use crate::base::stats::Counter;
use crate::base::status::ByteCounts;
use crate::rdma::link::Way;
use crate::rdma::{DeviceUser, Devices};
use crate::sys::net::Netdev;
use crate::sys::prelude::*;
use crate::sys::socket::Sock;
use crate::sys::task::{self, WaitQueue};
use crate::sys::verbs::DeviceEvent;
use crate::sys::work::Work;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use inbox::{Inbox, Note};
use kernel::sync::{new_mutex, Arc, Mutex, SetOnce};
use life::{Life, Step, Timer};
use state::ConnectionState;

pub(crate) type Endpoint = crate::protocol::Endpoint<crate::rdma::link::Link>;

/// How long unloading waits for the last messages of closed sockets.
const UNLOAD_GRACE_MS: u32 = 5000;

/// What a connection serves: a socket, or the listener whose socket has yet to accept it.
pub(crate) trait Host: Send + Sync {
    /// The socket whose pollers are to be woken.
    fn sock(&self) -> Option<&Sock>;

    /// The connection has reached another stage, or has failed with `error`. It is locked, so this
    /// must not wait for anything that waits for it. Pollers see `status` only afterwards.
    fn changed(&self, connection: &Connection, status: Status, error: Option<Error>);
}

#[pin_data]
pub(crate) struct Connection {
    id: u64,
    namespace: Arc<Namespace>,
    owner: Owner,
    /// Set when it is connected or answered.
    way: SetOnce<Way>,
    #[pin]
    state: Mutex<ConnectionState>,
    #[pin]
    life: Mutex<Life>,
    #[pin]
    inbox: Inbox,
    /// A [`Status`], for `poll` to read without the lock.
    status: AtomicU32,
    /// The threads that will poll the completion queue before they leave.
    waiters: AtomicU32,
    /// Where those threads sleep.
    #[pin]
    sleepers: WaitQueue,
    /// Whether the completion queue has signalled since it was last polled.
    signalled: AtomicBool,
    /// Until it is open. iWARP's drivers sleep until TCP has connected or given up, and making a
    /// queue pair can wait for the cgroup.
    is_setting_up: AtomicBool,
    #[pin]
    work: Work<Step>,
    #[pin]
    timer: Work<Timer>,
}

/// The connections that are not torn down.
static CONNECTIONS: AtomicU32 = AtomicU32::new(0);

impl Connection {
    /// A connection that does nothing until it is connected or answered. It keeps `memory`, which is
    /// empty unless the program could do without it, for as long as it has a queue pair.
    pub(crate) fn new(
        namespace: Arc<Namespace>,
        memory: Reservation,
        host: Arc<dyn Host>,
        tuning: Tuning,
        active: bool,
    ) -> Result<Arc<Self>> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let status = Status::connecting(active);
        let (owner, charged) = (memory.owner().clone(), memory.owner().clone());
        let connection = pin_init!(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            namespace,
            owner,
            way: SetOnce::new(),
            state <- new_mutex!(ConnectionState::new(host, memory, tuning, status)),
            life <- new_mutex!(Life::default()),
            inbox <- Inbox::new(),
            status: AtomicU32::new(status.0),
            waiters: AtomicU32::new(0),
            sleepers <- WaitQueue::new(),
            signalled: AtomicBool::new(false),
            is_setting_up: AtomicBool::new(true),
            work <- Work::new(),
            timer <- Work::new(),
        });
        charged.charge(|| Arc::pin_init(connection, GFP_MAYFAIL))
    }

    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    /// The interface that it goes by.
    pub(crate) fn netdev(&self) -> Option<Netdev> {
        self.way.as_ref().map(|way| way.netdev)
    }

    /// Whether its device is out of service.
    pub(crate) fn is_drained(&self) -> bool {
        self.way.as_ref().is_some_and(|way| Devices::is_drained(way.device))
    }

    /// Its queue pair, while it is open.
    pub(crate) fn pair_row(self: &Arc<Self>) -> Option<PairRow> {
        let (device, mut guard) = (self.way.as_ref()?.device, self.lock());
        let endpoint = guard.endpoint()?;
        let number = endpoint.link().pair.as_ref()?.number();
        Some(PairRow { device, number, is_optional: endpoint.can_leave() })
    }

    pub(crate) fn status(&self) -> Status {
        Status(self.status.load(Ordering::Acquire))
    }

    /// The status for `poll`. A program that polls is not about to fetch advertised bytes itself.
    pub(crate) fn poll(self: &Arc<Self>) -> Status {
        let status = self.status();
        if status.has(Status::UNFETCHED) && !status.has(Status::READABLE) {
            self.lock().apply(Endpoint::want_all_queued);
        }
        self.status()
    }

    pub(crate) fn count(&self, counter: Counter) {
        self.namespace.stats.count(counter);
    }

    /// Locks the connection and brings it up to date.
    pub(crate) fn lock(self: &Arc<Self>) -> ConnectionGuard<'_> {
        ConnectionGuard::enter(self)
    }

    /// The same, for a call that sends.
    pub(crate) fn lock_to_send(self: &Arc<Self>) -> ConnectionGuard<'_> {
        ConnectionGuard::enter_to_send(self)
    }

    /// Tries one of the endpoint's fast paths, which bring none of a guard's duties. It does not
    /// wait for the lock, whose holder may be spinning until another thread wants it.
    #[inline(always)]
    pub(crate) fn try_fast_path(&self, way: impl FnOnce(&mut Endpoint, &Tuning) -> bool) -> bool {
        let Some(mut state) = self.state.try_lock() else { return false };
        let ConnectionState { endpoint, tuning, .. } = &mut *state;
        endpoint.as_mut().is_some_and(|endpoint| way(endpoint, tuning))
    }

    /// Lets the handshake of a request, or of an upgrade, go ahead.
    pub(crate) fn admit(self: &Arc<Self>) {
        self.post(Note::Admitted);
    }

    /// Resets the connection soon. It may be called in any context.
    pub(crate) fn abort_later(self: &Arc<Self>) {
        self.post(Note::Abort);
    }

    /// Its bytes so far, by the path that they took.
    pub(crate) fn bytes(self: &Arc<Self>) -> ByteCounts {
        self.lock().endpoint().map(|endpoint| endpoint.link().bytes).unwrap_or_default()
    }

    /// Lets go of the socket, which is being closed. The connection delivers what is queued and
    /// then ends by itself. `linger` is `SO_LINGER`, in jiffies.
    pub(crate) fn close(self: &Arc<Self>, linger: Option<isize>) {
        self.lock().detach();
        self.finish(linger);
    }

    /// The same, for a host that still wants to be told how the connection ends. Returns what is
    /// left of `linger`.
    pub(crate) fn finish(self: &Arc<Self>, linger: Option<isize>) -> Option<isize> {
        let mut guard = self.lock();
        match guard.endpoint().filter(|_| linger != Some(0)) {
            Some(endpoint) => endpoint.close(),
            None => guard.abort(),
        }
        // The program may use its memory for something else as soon as this returns.
        guard.unmap(None);
        guard.endpoint().into_iter().for_each(|endpoint| endpoint.link_mut().end_leases());
        let mut wait = Wait::new(linger.filter(|_| !task::is_exiting()).unwrap_or(0));
        while guard.endpoint().is_some_and(|endpoint| endpoint.is_flushing())
            && guard.wait(&mut wait).is_ok()
        {}
        guard.orphan();
        wait.left()
    }
}

impl DeviceUser for Connection {
    fn device_removed(self: Arc<Self>) {
        self.post(Note::DeviceRemoved);
        // The work item may be stuck in soft-iWARP's connect, and callers need not wait for it.
        Work::<Timer>::schedule_in(&self, 0);
    }

    fn device_event(self: Arc<Self>, event: DeviceEvent) {
        self.post(match event {
            DeviceEvent::Port | DeviceEvent::Address => Note::PortChanged,
            DeviceEvent::Fatal => Note::DeviceFailed,
        });
    }
}

/// Gives the connections of closed sockets a moment to end in good order.
pub(crate) fn wait_for_orphans() {
    const STEP_MS: u32 = 10;
    for _ in (0..UNLOAD_GRACE_MS / STEP_MS).take_while(|_| CONNECTIONS.load(Ordering::Relaxed) > 0)
    {
        task::pause(u64::from(STEP_MS * 1000));
    }
}
