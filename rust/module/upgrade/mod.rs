// SPDX-License-Identifier: GPL-2.0

//! TCP sockets that move to RDMA.
//!
//! The program keeps its own TCP socket, with one file and one wait queue, so that epoll, fork,
//! ports, firewalls and security modules stay TCP's. The protocol's [`Machine`] decides which path
//! each direction takes, `actions.rs` carries that out, and the calls read and write across the
//! boundary (`send.rs`, `receive.rs`). A socket is a [`Listener`], a client or a listener's [`Child`].
//!
//! Lock order: `control` or `reading`, TCP's socket lock, the services, a connection, the
//! rendezvous, `state`.

mod actions;
mod child;
mod client;
mod close;
mod covered;
mod giving_way;
mod guard;
mod history;
mod jobs;
mod listener;
mod mptcp;
mod proof;
mod readiness;
mod reasons;
mod receive;
mod rendezvous;
mod report;
mod resume;
mod send;
mod traffic;
mod transfer;
mod urgent;

pub(crate) use close::Closings;
pub(crate) use mptcp::MptcpServer;
pub(crate) use rendezvous::Rendezvous;

use crate::base::namespace::{Listing, Namespace};
use crate::base::owner::{Bidder, Need, Owner, Reservation};
use crate::base::status::{Mode, Reason};
use crate::base::{now, params};
use crate::connection::{Connection, Host, Status, Tuning};
use crate::protocol::upgrade::{Machine, View};
use crate::protocol::{Instant, Span};
use crate::rdma::link::IDLE_MEMORY;
use crate::rdma::route::Trace;
use crate::rdma::Service;
use crate::stream::Options;
use crate::sys::once_box::OnceBox;
use crate::sys::prelude::*;
use crate::sys::socket::{Heritage, KernelSocket, Sock, Socket, Tcp, TcpSocket};
use crate::sys::task::WaitQueue;
use child::Child;
use close::Closing;
use core::any::Any;
use core::sync::atomic::{fence, AtomicBool, AtomicI32, AtomicU32, AtomicU64, AtomicU8, Ordering};
use history::History;
use jobs::Jobs;
use kernel::alloc::Flags;
use kernel::sync::aref::ARef;
use kernel::sync::{new_mutex, new_spinlock, Arc, Mutex, MutexGuard, SetOnce, SpinLock};
use listener::Listener;
use traffic::Traffic;

/// A stream that has carried this much is not idle. It is less than what makes a client ask, since
/// the server may not have all of that yet.
const BUSY_BYTES: u32 = 16 << 10;
/// The same for short exchanges.
const BUSY_SEGMENTS: u32 = 32;

/// The connection managers' callbacks and the readers change this too, so it has a spin lock.
struct Shared {
    machine: Machine,
    /// Set while the machine has a link.
    connection: Option<Arc<Connection>>,
    /// Set once the stream has begun to leave a link.
    history: Option<KBox<History>>,
}

const _: () = assert!(size_of::<Shared>() <= 184, "with its lock, it must fit the size of 192");

/// What the actions use. Holding it is the right to carry them out.
#[derive(Default)]
pub(crate) struct Control {
    /// Changes whenever the socket abandons a connection or begins another.
    generation: u32,
    /// Set while the connection waits to learn where TCP's packets go.
    trace: Option<KBox<Trace>>,
    listener: Option<KBox<Listener>>,
    /// Keeps requests coming in for a child that outlives its listener.
    service: Option<Arc<Service>>,
    /// Keeps TCP open after the program has closed the socket, until the stream is delivered.
    lingering: Option<KernelSocket>,
    closing: Option<Closing>,
    is_listed: bool,
}

/// What a call or a callback has seen. No decision on a path is stored here.
#[derive(Clone, Copy)]
enum Note {
    /// The program has read by `recv`, and so not straight from TCP's queue.
    HasRead = 1,
    /// An urgent byte has come by the connection, so none that came by TCP is urgent any longer.
    Superseded = 2,
    /// The peer is in the socket's own network namespace.
    Local = 4,
    /// A poller of a strict client was told nothing, because its local server was not ready.
    Withheld = 8,
    /// TCP has destroyed the socket.
    Destroyed = 16,
    /// TCP's queue has bytes that came by a link: see [`History::unread`].
    Rejoined = 32,
    /// Both directions had ended when the link did, so TCP's own closing is not to show.
    Over = 64,
}

/// A TCP socket, and the connection that may be beside it.
///
/// An idle connection must cost less than 512 bytes. So this fits the allocator's size of 256, and
/// its state that of 192. `upgrade::crowd::` measures the whole.
#[pin_data]
pub(crate) struct Upgrade {
    pub(crate) tcp: ARef<Tcp>,
    namespace: Arc<Namespace>,
    traffic: Traffic,
    child: Option<Child>,
    /// A socket that got the protocol where nothing may sleep finds this when it first needs it. A
    /// child's is its listener's.
    owner: SetOnce<Owner>,
    mode: AtomicU32,
    zcopy_threshold: AtomicI32,
    /// Whether it needs TCP for something that TCP's own state does not show.
    has_hidden_need: AtomicBool,
    /// Whether it has the protocol by an administrator's choice, and its program has made none.
    is_covered: AtomicBool,
    /// For [`Ulp::holds_table`](crate::sys::socket::Ulp::holds_table).
    pub(crate) holds_table: AtomicBool,
    /// Whether the program has asked for kernel TLS.
    pub(crate) wants_tls: AtomicBool,
    /// For the layer above, as `sk_user_data` is.
    pub(crate) user_data: SetOnce<Arc<dyn Any + Send + Sync>>,
    /// The machine's [`View`].
    view: AtomicU64,
    notes: AtomicU8,
    /// The namespace's, when the link's route was last checked.
    route_generation: AtomicU32,
    /// The calls that read TCP without a limit, having seen no link, or with one that cannot hold.
    free_readers: AtomicU32,
    pub(crate) listing: Listing,
    state: Pin<KBox<SpinLock<Shared>>>,
    jobs: OnceBox<Jobs>,
    #[pin]
    control: Mutex<Control>,
    /// Wakes blocked calls, and not pollers, when a direction switches.
    #[pin]
    sleepers: WaitQueue,
}

impl Upgrade {
    fn new(tcp: &Tcp, child: Option<Child>, mode: Mode, flags: Flags) -> Result<Arc<Self>> {
        let is_strict = mode == Mode::Strict;
        let machine =
            child.map_or(Machine::new(is_strict), |child| Machine::child(is_strict, child.irs));
        let namespace = Namespace::of(tcp.net())?;
        let view = AtomicU64::new(machine.view().0);
        let state = new_spinlock!(Shared { machine, connection: None, history: None });
        let state = KBox::pin_init(state, flags)?;
        let upgrade = pin_init!(Self {
            tcp: tcp.into(),
            namespace,
            traffic: Traffic::since(Instant(child.map_or(0, |child| child.born))),
            child,
            owner: SetOnce::new(),
            mode: AtomicU32::new(mode as u32),
            zcopy_threshold: AtomicI32::new(-1),
            has_hidden_need: AtomicBool::new(false),
            is_covered: AtomicBool::new(false),
            holds_table: AtomicBool::new(false),
            wants_tls: AtomicBool::new(false),
            user_data: SetOnce::new(),
            view,
            notes: AtomicU8::new(0),
            route_generation: AtomicU32::new(0),
            free_readers: AtomicU32::new(0),
            listing: Listing::default(),
            state,
            jobs: OnceBox::new(),
            control <- new_mutex!(Control::default()),
            sleepers <- WaitQueue::new(),
        });
        let upgrade: Arc<Self> = Arc::pin_init(upgrade, flags)?;
        if is_strict {
            upgrade.reserve_jobs(flags)?;
        }
        Ok(upgrade)
    }

    /// For a socket that is unconnected or listens. It is locked here.
    pub(crate) fn unconnected(tcp: &Tcp) -> Result<Arc<Self>> {
        let upgrade = Self::new(tcp, None, Mode::Auto, GFP_MAYFAIL)?;
        upgrade.owner.populate(Owner::of(tcp)?);
        // A listener that was inherited may never call `listen`.
        if tcp.state() == Status::LISTEN {
            upgrade.reserve_jobs(GFP_MAYFAIL)?;
            upgrade.kick();
        }
        Ok(upgrade)
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Control> {
        self.control.lock()
    }

    #[inline(always)]
    pub(crate) fn view(&self) -> View {
        View(self.view.load(Ordering::SeqCst))
    }

    /// Answers from facts of both paths, which no one lock covers. As with a seqcount, it asks again
    /// if the view has changed meanwhile, which one move does only a few times.
    #[inline(always)]
    fn in_one_view<T>(&self, question: impl Fn() -> T) -> T {
        loop {
            let (view, answer) = (self.view(), question());
            fence(Ordering::Acquire);
            if self.view() == view {
                return answer;
            }
        }
    }

    /// Changes the machine, and publishes its view.
    fn update<T>(&self, change: impl FnOnce(&mut Shared) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        self.view.store(state.machine.view().succeeding(self.view()).0, Ordering::SeqCst);
        result
    }

    /// Tells the machine of an event. Its actions wait for [`Upgrade::act`] or for the work item.
    fn tell<T>(&self, event: impl FnOnce(&mut Machine) -> T) -> T {
        self.update(|state| event(&mut state.machine))
    }

    /// Asks the machine something, which leaves its view as it is.
    fn inspect<T>(&self, question: impl FnOnce(&Machine) -> T) -> T {
        question(&self.state.lock().machine)
    }

    // Short connections pay for every call on their way to TCP, so such first tests are inlined.
    #[inline(always)]
    pub(crate) fn connection(&self) -> Option<Arc<Connection>> {
        self.view().has_link().then(|| self.stored_connection())?
    }

    #[inline(never)]
    fn stored_connection(&self) -> Option<Arc<Connection>> {
        self.state.lock().connection.clone()
    }

    /// The connection, if the program's bytes go to it.
    pub(crate) fn sending_connection(&self) -> Option<Arc<Connection>> {
        self.view().has_switched().then(|| self.stored_connection())?
    }

    /// Whether the program has shut its reading, or TCP has.
    fn is_read_shut(&self) -> bool {
        self.view().is_read_shut() || self.tcp.is_read_shut()
    }

    fn has(&self, note: Note) -> bool {
        self.notes.load(Ordering::SeqCst) & note as u8 != 0
    }

    fn note(&self, note: Note) {
        self.notes.fetch_or(note as u8, Ordering::SeqCst);
    }

    /// Returns whether it was noted.
    fn forget_note(&self, note: Note) -> bool {
        self.notes.fetch_and(!(note as u8), Ordering::SeqCst) & note as u8 != 0
    }

    pub(crate) fn mode(&self) -> Mode {
        Mode::from_number(self.mode.load(Ordering::Relaxed)).unwrap_or(Mode::Auto)
    }

    pub(crate) fn is_strict(&self) -> bool {
        self.mode.load(Ordering::Relaxed) == Mode::Strict as u32
    }

    /// What its children are made with, if it listens.
    fn heritage(&self) -> Heritage {
        match self.mode() {
            Mode::Strict => Heritage::Strict,
            Mode::Tcp if self.is_covered() => Heritage::Nothing,
            _ if self.is_covered() => Heritage::Covered,
            _ => Heritage::Auto,
        }
    }

    fn store_mode(&self, mode: Mode) {
        if self.mode.swap(mode as u32, Ordering::Relaxed) != mode as u32 {
            self.tell(|machine| machine.set_strict(mode == Mode::Strict));
        }
    }

    /// `SDP_ZCOPY_THRESH`, or -1.
    pub(crate) fn zcopy_threshold(&self) -> i32 {
        self.zcopy_threshold.load(Ordering::Relaxed)
    }

    pub(crate) fn set_zcopy_threshold(&self, threshold: i32) {
        self.zcopy_threshold.store(threshold, Ordering::Relaxed);
    }

    pub(crate) fn open<'a>(&'a self, socket: &'a Socket) -> Result<TcpSocket<'a>> {
        TcpSocket::new(socket, &self.tcp)
    }

    /// Shows the socket in the status files, which find by themselves only a connection that has
    /// our protocol.
    pub(crate) fn list(self: &Arc<Self>, control: &mut Control) {
        control.is_listed = control.is_listed || self.namespace.list(self.clone()).is_ok();
    }

    /// Takes it off the list for good.
    fn unlist(&self, control: &mut Control) {
        if core::mem::replace(&mut control.is_listed, true) {
            self.namespace.unlist(&self.listing);
        }
    }

    /// Who pays for it. A child that has not been told looks for its listener, and has none if that
    /// takes no upgrades.
    fn owner(&self) -> Result<Owner, Reason> {
        if let Some(owner) = self.owner.as_ref() {
            return Ok(owner.clone());
        }
        let owner = match self.child {
            Some(_) => self.listeners_owner().ok_or(Reason::Disabled)?,
            None => Owner::of(&self.tcp).or(Err(Reason::NoResources))?,
        };
        self.owner.populate(owner.clone());
        Ok(owner)
    }

    fn bidder(&self, rate: u64) -> Bidder {
        Bidder { stream: core::ptr::from_ref(self).addr(), rate }
    }

    /// A strict socket cannot do without its connection. Any other must leave its program room.
    fn new_connection(self: &Arc<Self>) -> Result<Arc<Connection>, Reason> {
        let (owner, (sent, received)) = (self.owner()?, self.tcp_bytes());
        let is_busy = sent.saturating_add(received)
            >= params::UPGRADE_AFTER_BYTES.get().min(BUSY_BYTES).into()
            || self.tcp.segs_in() >= BUSY_SEGMENTS;
        // A stream that has made way must not take its place back before the busier one asks again.
        let was_short = self.inspect(Machine::reason) == Reason::NoResources;
        let memory = if self.is_strict() {
            Reservation::new(&owner)
        } else if was_short && owner.is_outbid(self.bidder(self.traffic.rate(now())), now()) {
            return Err(Reason::NoResources);
        } else {
            owner.reserve(IDLE_MEMORY, if is_busy { Need::Busy } else { Need::Spare })?
        };
        let (namespace, active) = (self.namespace.clone(), self.child.is_none());
        owner.charge(|| self.reserve_jobs(GFP_MAYFAIL))?;
        let host =
            owner.charge(|| Arc::new(Hosting(self.clone()), GFP_MAYFAIL)).map_err(Error::from)?;
        Ok(Connection::new(namespace, memory, host, self.tuning(), active)?)
    }

    fn tuning(&self) -> Tuning {
        let mut tuning = Options::of_tcp(&self.tcp, self.zcopy_threshold()).tuning(&self.tcp);
        // What is left to read from TCP counts towards the mark.
        let mark = &mut tuning.settings.low_water;
        *mark = mark.saturating_sub(self.prefix_readable().unwrap_or(0)).max(1);
        tuning.settings.reader_is_behind = self.prefix_left() != Some(0);
        let failover = Span::millis(params::FAILOVER_MS.get().into());
        tuning.settings.failover = (!self.is_strict()).then_some(failover);
        tuning
    }

    /// Passes the socket's options on to its connection.
    pub(crate) fn retune(&self) {
        self.connection().iter().for_each(|connection| connection.lock().tune(self.tuning()));
    }

    /// Tells the connection how much is left to read from TCP, if that matters to it.
    fn share_prefix(&self) {
        if self.prefix_left().is_some_and(|left| left == 0 || self.tcp.low_water() > 1) {
            self.retune();
        }
    }
}

/// A connection's view of the socket, which can have the socket's machine run.
struct Hosting(Arc<Upgrade>);

impl Host for Hosting {
    /// Until a direction is on the connection, nothing that happens to it may show.
    fn sock(&self) -> Option<&Sock> {
        let view = self.0.view();
        (view.has_switched() || view.peer_has_switched()).then_some(&self.0.tcp)
    }

    fn changed(&self, _: &Connection, _: Status, _: Option<Error>) {
        self.0.kick();
    }
}
