// SPDX-License-Identifier: GPL-2.0

//! TCP sockets that move to RDMA.
//!
//! The program keeps its own TCP socket, with one file and one wait queue, so that epoll, fork,
//! ports, firewalls and security modules stay TCP's. A connection is built beside it
//! (`rendezvous.rs`), each direction switches at a byte count (`switch.rs`, here and in the
//! protocol), and the calls read and write across that boundary (`transfer.rs`).
//!
//! Lock order: `machine`, the services, TCP's socket lock, a connection, the rendezvous, `shared`.

mod calls;
mod close;
mod connect;
mod follow;
mod listen;
mod machine;
mod offer;
mod readiness;
mod rendezvous;
mod report;
mod state;
mod switch;
mod transfer;

pub(crate) use rendezvous::{claim, Prover, Rendezvous, Secret};
pub(crate) use report::{Mode, Reason, Report, Transport};

use crate::connection::{Connection, Host, Status, Tuning};
use crate::namespace::{Listed, Namespace, Row};
use crate::native::{tcp_tuning, Native};
use crate::sys::address::shown;
use crate::sys::memcg::Cgroup;
use crate::sys::prelude::*;
use crate::sys::socket::{KernelSocket, Sock, Socket, Tcp, TcpSocket, Ulp};
use crate::sys::task::WaitQueue;
use crate::sys::work::Work;
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicUsize, Ordering};
use kernel::alloc::Flags;
use kernel::sync::aref::ARef;
use kernel::sync::{new_mutex, new_spinlock, Arc, ArcBorrow, Mutex, SpinLock, SpinLockGuard};
use machine::{Kick, Machine, Tick};

/// What carries a socket's stream, or is about to.
#[derive(Clone)]
enum Carrier {
    Tcp,
    /// A connection beside TCP. [`Flag`]s say which directions are on it.
    Beside(Arc<Connection>),
    /// A native socket in TCP's place or, for a listener in mode `both`, next to it.
    Native(Arc<Native>),
    /// The socket is closed, and takes no connection.
    Closed,
}

/// What the calls need to know without a lock.
#[derive(Clone, Copy)]
enum Flag {
    /// It is on TCP for good, so calls go straight there.
    Settled,
    /// The machine wants to hear of TCP's changes of state.
    Watching,
    /// A connection is being set up, or a request for one has been accepted.
    Claimed,
    /// Our direction is on the connection. Senders test it under TCP's socket lock.
    Committed,
    /// The peer's direction is on the connection, after `prefix_end`.
    Switched,
    /// Everything before that has been read.
    Drained,
    /// An urgent byte has come by the connection, so none that came by TCP is urgent any longer.
    Superseded,
    /// A strict socket may be used.
    Ready,
    /// A strict client's server is in its own network namespace, and worth a poller's wait.
    Local,
    /// The program has shut this direction.
    ReadShut,
    WriteShut,
    /// It shut its own before the end of the peer's stream had arrived.
    ShutFirst,
    /// The program has closed it in a way that resets the connection.
    Aborted,
    /// TCP has destroyed the socket, or the program has closed it.
    Gone,
}

impl Flag {
    const fn bit(self) -> u32 {
        1 << self as u32
    }
}

/// What the connection managers' callbacks may need, and so is not under `machine`.
struct Shared {
    /// It changes only under [`Upgrade::lock_to_change_carrier`].
    carrier: Carrier,
    /// Where the connection's memory is charged.
    cgroup: Option<Cgroup>,
}

#[pin_data]
pub(crate) struct Upgrade {
    tcp: ARef<Tcp>,
    namespace: Arc<Namespace>,
    /// For a child of a listener, its initial sequence number and its peer's.
    inherited: Option<(u32, u32)>,
    mode: AtomicU32,
    reason: AtomicU32,
    flags: AtomicU32,
    /// The sequence number after the peer's last byte on TCP.
    prefix_end: AtomicU32,
    /// The bytes that a young connection has moved.
    traffic: AtomicUsize,
    zcopy_threshold: AtomicI32,
    /// Until this is set the carrier is TCP, which a short connection can learn without a lock.
    carrier_may_differ: AtomicBool,
    #[pin]
    shared: SpinLock<Shared>,
    #[pin]
    machine: Mutex<Machine>,
    /// Wakes blocked calls, and not pollers, when a direction switches.
    #[pin]
    sleepers: WaitQueue,
    #[pin]
    kick: Work<Kick>,
    #[pin]
    tick: Work<Tick>,
}

impl Upgrade {
    fn new(
        tcp: &Tcp,
        inherited: Option<(u32, u32)>,
        mode: Mode,
        flags: Flags,
    ) -> Result<Arc<Self>> {
        let reason = if inherited.is_some() { Reason::Unasked } else { Reason::None };
        let upgrade = pin_init!(Self {
            tcp: tcp.into(),
            namespace: Namespace::of(tcp.net()),
            inherited,
            mode: AtomicU32::new(mode as u32),
            reason: AtomicU32::new(reason as u32),
            flags: AtomicU32::new(0),
            prefix_end: AtomicU32::new(0),
            traffic: AtomicUsize::new(0),
            zcopy_threshold: AtomicI32::new(-1),
            carrier_may_differ: AtomicBool::new(false),
            shared <- new_spinlock!(Shared { carrier: Carrier::Tcp, cgroup: None }),
            machine <- new_mutex!(Machine::new(inherited.is_some())),
            sleepers <- WaitQueue::new(),
            kick <- Work::new(),
            tick <- Work::new(),
        });
        Arc::pin_init(upgrade, flags)
    }

    fn has(&self, flag: Flag) -> bool {
        self.flags.load(Ordering::SeqCst) & flag.bit() != 0
    }

    /// Returns whether it was clear.
    fn set(&self, flag: Flag) -> bool {
        self.flags.fetch_or(flag.bit(), Ordering::SeqCst) & flag.bit() == 0
    }

    fn clear(&self, flags: &[Flag]) {
        self.flags
            .fetch_and(!flags.iter().fold(0, |mask, &flag| mask | flag.bit()), Ordering::SeqCst);
    }

    fn mode(&self) -> Mode {
        Mode::from_number(self.mode.load(Ordering::Relaxed)).unwrap_or(Mode::Auto)
    }

    fn is_strict(&self) -> bool {
        self.mode.load(Ordering::Relaxed) == Mode::Strict as u32
    }

    /// Whether it is strict and may not be read yet.
    fn is_held(&self) -> bool {
        self.is_strict() && !self.has(Flag::Ready)
    }

    /// Whether it may not be written either. As in TCP, a client is connected once it has sent the
    /// last message that its server needs, and so before `accept` can return.
    fn is_connecting(&self) -> bool {
        self.is_held() && !(self.inherited.is_none() && self.has(Flag::Committed))
    }

    fn reason(&self) -> Reason {
        Reason::from_number(self.reason.load(Ordering::Relaxed)).unwrap_or(Reason::None)
    }

    fn set_reason(&self, reason: Reason) {
        self.reason.store(reason as u32, Ordering::Relaxed);
    }

    // Short connections pay for every call on their way to TCP, so such first tests are inlined.
    #[inline(always)]
    fn carrier(&self) -> Carrier {
        if self.carrier_may_differ.load(Ordering::SeqCst) {
            self.stored_carrier()
        } else {
            Carrier::Tcp
        }
    }

    #[inline(never)]
    fn stored_carrier(&self) -> Carrier {
        self.shared.lock().carrier.clone()
    }

    fn lock_to_change_carrier(&self) -> SpinLockGuard<'_, Shared> {
        self.carrier_may_differ.store(true, Ordering::SeqCst);
        self.shared.lock()
    }

    /// Returns the old one, which the caller drops outside the spin lock.
    fn set_carrier(&self, carrier: Carrier) -> Carrier {
        core::mem::replace(&mut self.lock_to_change_carrier().carrier, carrier)
    }

    #[inline(always)]
    fn connection(&self) -> Option<Arc<Connection>> {
        match self.carrier() {
            Carrier::Beside(connection) => Some(connection),
            _ => None,
        }
    }

    fn open<'a>(&'a self, socket: &'a Socket) -> Result<TcpSocket<'a>> {
        TcpSocket::new(socket, &self.tcp)
    }

    fn tuning(&self) -> Tuning {
        let mut tuning = tcp_tuning(&self.tcp, self.zcopy_threshold.load(Ordering::Relaxed));
        // What is left to read from TCP counts towards the mark.
        let mark = &mut tuning.settings.low_water;
        *mark = mark.saturating_sub(self.prefix_readable().unwrap_or(0)).max(1);
        tuning.settings.reader_is_behind = self.prefix_left() != Some(0);
        tuning
    }

    /// Tells the connection how much is left to read from TCP, if that matters to it.
    fn share_prefix(&self) {
        if self.prefix_left().is_some_and(|left| left == 0 || self.tcp.low_water() > 1) {
            self.retune();
        }
    }

    fn report(&self) -> Report {
        let connection = match self.carrier() {
            Carrier::Native(native) if self.tcp.state() != Status::LISTEN => {
                return native.report()
            }
            Carrier::Beside(connection) => Some(connection),
            _ => None,
        };
        let transport =
            if self.has(Flag::Committed) { Transport::Upgraded } else { Transport::Tcp };
        let mut report = Report::new(transport, connection.as_ref());
        report.reason = self.reason();
        if report.reason != Reason::None || connection.is_some() {
            report.tcp =
                (self.tcp.bytes_written(self.inherited.is_none()), self.tcp.bytes_received());
        }
        report
    }
}

impl Ulp for Upgrade {
    fn attach(tcp: &Tcp) -> Result<Arc<Self>> {
        let upgrade = Self::new(tcp, None, Mode::Auto, GFP_KERNEL_ACCOUNT)?;
        // A listener that was inherited may never call `listen`. The socket is locked here.
        if tcp.state() == Status::LISTEN {
            Work::<Kick>::schedule(&upgrade);
        }
        Ok(upgrade)
    }

    fn inherit(tcp: &Tcp, strict: bool, initial: (u32, u32)) -> Result<Arc<Self>> {
        let mode = if strict { Mode::Strict } else { Mode::Auto };
        let upgrade = Self::new(tcp, Some(initial), mode, GFP_ATOMIC | __GFP_NOWARN)?;
        if strict {
            // TCP's step to ESTABLISHED then starts the machine.
            upgrade.set(Flag::Watching);
        }
        Ok(upgrade)
    }

    fn state_changed(this: ArcBorrow<'_, Self>) {
        if this.has(Flag::Watching) {
            Work::<Kick>::schedule(&this.into());
        }
    }

    fn abandoned(this: Arc<Self>) {
        this.set(Flag::Gone);
        Work::<Kick>::schedule(&this);
    }

    fn closed(this: Arc<Self>, keep: &mut dyn FnMut(&KernelSocket)) {
        this.finish(keep);
    }
}

/// A connection's view of the socket, which can have the socket's machine run.
struct Hosting(Arc<Upgrade>);

impl Host for Hosting {
    /// Until a direction is on the connection, nothing that happens to it may show.
    fn sock(&self) -> Option<&Sock> {
        (self.0.has(Flag::Committed) || self.0.has(Flag::Switched)).then_some(&self.0.tcp)
    }

    fn changed(&self, _: &Connection, _: Status, _: Option<Error>) {
        Work::<Kick>::schedule(&self.0);
    }
}

impl Listed for Upgrade {
    fn row(&self) -> Option<Row> {
        if let Carrier::Native(native) = self.carrier() {
            return native.row().map(|row| Row { mode: self.mode(), ..row });
        }
        let (unread, unsent) = self.queue_lengths();
        let shown = |address| shown(address, self.tcp.is_ipv6());
        (self.tcp.state() != Status::CLOSE).then(|| Row {
            local: shown(self.tcp.local()),
            peer: shown(self.tcp.peer()),
            uid: self.tcp.shown_uid(),
            inode: self.tcp.inode(),
            unread,
            unsent,
            state: self.state(),
            mode: self.mode(),
            report: self.report(),
        })
    }
}
