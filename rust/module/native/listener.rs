// SPDX-License-Identifier: GPL-2.0

//! A listening socket's queue of connections.
//!
//! TCP drops a SYN that finds the backlog full, and the client repeats it. Here such a request is
//! parked instead, which costs no queue pair, and goes ahead as soon as there is room.

use crate::base::namespace::Namespace;
use crate::base::owner::{Owner, Reservation};
use crate::base::params;
use crate::base::stats::Counter;
use crate::connection::{Connection, Host, Status, Tuning};
use crate::protocol::wire::Rejection;
use crate::rdma::route;
use crate::rdma::Caller;
use crate::stream::Options;
use crate::sys::abi::IPPROTO_TCP;
use crate::sys::cm::{Refusal, Request};
use crate::sys::prelude::*;
use crate::sys::socket::route::Flow;
use crate::sys::socket::{Sock, SockOptions};
use core::net::SocketAddr;
use core::sync::atomic::{AtomicBool, Ordering};
use kernel::sync::aref::ARef;
use kernel::sync::{new_mutex, Arc, Mutex};

/// What an accepted socket inherits. As in TCP, that is fixed when its request arrives.
#[derive(Clone, Copy)]
pub(super) struct InheritedOptions {
    pub(super) sock: SockOptions,
    pub(super) options: Options,
    pub(super) tuning: Tuning,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ChildState {
    Parked,
    Handshaking,
    /// Its peer is slow to complete the handshake, so it no longer keeps others waiting.
    Stalled,
    Ready,
}

/// A connection that has not been accepted.
pub(super) struct Child {
    pub(super) connection: Arc<Connection>,
    pub(super) local: SocketAddr,
    pub(super) peer: SocketAddr,
    pub(super) inherited: InheritedOptions,
    stage: ChildState,
}

struct Queue {
    /// Oldest first.
    children: KVVec<KBox<Child>>,
    backlog: usize,
    inherited: InheritedOptions,
    is_closed: bool,
}

impl Queue {
    fn count(&self, stage: ChildState) -> usize {
        self.children.iter().filter(|child| child.stage == stage).count()
    }

    fn take(&mut self, wanted: impl Fn(&Child) -> bool) -> Option<KBox<Child>> {
        self.children.remove(self.children.iter().position(|child| wanted(child))?).ok()
    }

    /// Lets parked requests go ahead while there is room. As in TCP, a backlog of n holds n + 1.
    /// At the limit on handshakes, the oldest stalled one makes way.
    fn admit(&mut self) {
        let (mut handshaking, mut stalled) =
            (self.count(ChildState::Handshaking), self.count(ChildState::Stalled));
        let occupied = handshaking.saturating_add(self.count(ChildState::Ready));
        for _ in (occupied..=self.backlog).take(self.count(ChildState::Parked)) {
            if handshaking.saturating_add(stalled) >= params::MAX_HANDSHAKES.get() as usize {
                let Some(evicted) = self.take(|child| child.stage == ChildState::Stalled) else {
                    return;
                };
                evicted.connection.count(Counter::EvictedHandshakes);
                evicted.connection.abort_later();
                stalled = stalled.saturating_sub(1);
            }
            let Some(child) =
                self.children.iter_mut().find(|child| child.stage == ChildState::Parked)
            else {
                return;
            };
            child.stage = ChildState::Handshaking;
            child.connection.admit();
            handshaking = handshaking.saturating_add(1);
        }
    }
}

#[pin_data]
pub(super) struct Listener {
    sock: ARef<Sock>,
    namespace: Arc<Namespace>,
    /// Who pays for its connections.
    owner: Owner,
    /// Whether any child is ready, for `poll` to read without the lock.
    has_child: AtomicBool,
    #[pin]
    queue: Mutex<Queue>,
}

impl Listener {
    pub(super) fn new(
        sock: &Sock,
        namespace: Arc<Namespace>,
        inherited: InheritedOptions,
        backlog: usize,
    ) -> Result<Arc<Self>> {
        let owner = Owner::of(sock)?;
        let listener = pin_init!(Self {
            sock: sock.into(),
            namespace,
            owner,
            has_child: AtomicBool::new(false),
            queue <- new_mutex!(Queue { children: KVVec::new(), backlog, inherited, is_closed: false }),
        });
        Arc::pin_init(listener, GFP_MAYFAIL)
    }

    /// Changes the queue, and then does what that allows.
    fn update<T>(&self, change: impl FnOnce(&mut Queue) -> T) -> T {
        let mut queue = self.queue.lock();
        let result = change(&mut queue);
        queue.admit();
        self.has_child.store(
            queue.children.iter().any(|child| child.stage == ChildState::Ready),
            Ordering::SeqCst,
        );
        result
    }

    /// Takes a request, from the connection manager's callback.
    pub(super) fn offer(
        self: &Arc<Self>,
        request: &mut Request<'_>,
        caller: Caller,
    ) -> Result<(), Refusal> {
        self.update(|queue| {
            if queue.is_closed || !self.may_serve(queue, &caller) {
                return Err(Rejection::Unwanted.into());
            }
            if queue.count(ChildState::Parked) >= params::MAX_REQUESTS.get() as usize {
                return Err(Refusal::Ignore);
            }
            self.owner
                .charge(|| self.park(queue, request, caller))
                .map_err(|_| Rejection::NoResources.into())
        })
    }

    /// Whether a native connection would evade nothing that guards or routes the socket's packets.
    fn may_serve(&self, queue: &Queue, caller: &Caller) -> bool {
        let flow = Flow {
            local: caller.local,
            peer: caller.peer,
            protocol: IPPROTO_TCP as u8,
            traffic_class: queue.inherited.options.traffic_class(caller.peer.is_ipv6()),
            interface: match caller.peer {
                SocketAddr::V6(peer) if peer.scope_id() != 0 => peer.scope_id() as i32,
                _ => self.sock.bound_device(),
            },
        };
        !(self.sock.is_protected() || self.sock.uses_packets())
            && (caller.is_local || route::check_native(&self.sock, &flow, caller.netdev).is_ok())
    }

    /// Everything that can fail is done before the request is taken over.
    fn park(
        self: &Arc<Self>,
        queue: &mut Queue,
        request: &mut Request<'_>,
        caller: Caller,
    ) -> Result {
        let inherited = queue.inherited;
        let connection = Connection::new(
            self.namespace.clone(),
            Reservation::new(&self.owner),
            self.clone(),
            inherited.tuning,
            false,
        )?;
        let child = Child {
            connection,
            local: caller.local,
            peer: caller.peer,
            inherited,
            stage: ChildState::Parked,
        };
        let child = KBox::new(child, GFP_MAYFAIL)?;
        queue.children.reserve(1, GFP_MAYFAIL)?;
        child.connection.answer(request, &caller, None, false)?;
        Ok(queue.children.push_within_capacity(child)?)
    }

    pub(super) fn has_child(&self) -> bool {
        self.has_child.load(Ordering::SeqCst)
    }

    pub(super) fn take_child(&self) -> Option<KBox<Child>> {
        self.update(|queue| queue.take(|child| child.stage == ChildState::Ready))
    }

    /// The connections that wait to be accepted, and the backlog.
    pub(super) fn occupancy(&self) -> (usize, usize) {
        let queue = self.queue.lock();
        (queue.count(ChildState::Ready), queue.backlog)
    }

    pub(super) fn set_backlog(&self, backlog: usize) {
        self.update(|queue| queue.backlog = backlog);
    }

    pub(super) fn set_inherited(&self, inherited: InheritedOptions) {
        self.queue.lock().inherited = inherited;
    }

    pub(super) fn close(&self) {
        let children = self.update(|queue| {
            queue.is_closed = true;
            core::mem::take(&mut queue.children)
        });
        children.iter().for_each(|child| child.connection.close(Some(0)));
    }
}

impl Host for Listener {
    fn sock(&self) -> Option<&Sock> {
        None
    }

    /// As in TCP, a connection that is reset once it is ready stays in the queue.
    fn changed(&self, connection: &Connection, status: Status, _: Option<Error>) {
        let is_it = |child: &Child| {
            child.connection.id() == connection.id() && child.stage != ChildState::Ready
        };
        let became_ready = self.update(|queue| {
            if !status.has(Status::OPENED | Status::FAILED) {
                queue.children.iter_mut().find(|child| is_it(child))?.stage = ChildState::Stalled;
                return None;
            }
            let mut child = queue.take(is_it).filter(|_| status.has(Status::OPENED))?;
            child.stage = ChildState::Ready;
            // It goes last, so that sockets are accepted in the order in which they connected.
            queue.children.push_within_capacity(child).ok()
        });
        if became_ready.is_some() {
            self.sock.data_ready();
        }
    }
}
