// SPDX-License-Identifier: GPL-2.0

//! TCP sockets that move to RDMA.
//!
//! The program keeps its own TCP socket, with one file and one wait queue, so that epoll, fork,
//! ports, firewalls and security modules stay TCP's. A connection is built beside it
//! (`rendezvous.rs`), each direction switches at a byte count (`switch.rs`, here and in the
//! protocol), and the calls read and write across that boundary (`transfer.rs`).
//!
//! Lock order: `machine`, the services, TCP's socket lock, a connection, the rendezvous, `carrier`.

mod calls;
mod close;
mod connect;
mod follow;
mod guard;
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
use crate::owner::Owner;
use crate::sys::address::shown;
use crate::sys::prelude::*;
use crate::sys::socket::{Handshake, KernelSocket, Sock, Socket, Tcp, TcpSocket, Ulp};
use crate::sys::task::{self, WaitQueue};
use crate::sys::work::Work;
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU8, AtomicUsize, Ordering};
use kernel::alloc::Flags;
use kernel::sync::aref::ARef;
use kernel::sync::{
    new_mutex, new_spinlock, Arc, ArcBorrow, Mutex, SetOnce, SpinLock, SpinLockGuard,
};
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
    /// Its peer is in its own network namespace.
    Local,
    /// A poller of a strict client was told nothing, because its local server was not ready.
    Withheld,
    /// The program has read by `recv`, and so not straight from TCP's queue.
    HasRead,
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

/// For how long TCP takes back a SYN cookie, in microseconds.
const COOKIE_LIFE: u64 = 120_000_000;

#[pin_data]
pub(crate) struct Upgrade {
    tcp: ARef<Tcp>,
    namespace: Arc<Namespace>,
    /// For a child of a listener, its initial sequence number and its peer's.
    inherited: Option<(u32, u32)>,
    /// For a child, the earliest time at which its client can have been connected.
    born: u64,
    /// A child gets its listener's, which it cannot reach in softirq, when it first needs one.
    owner: SetOnce<Owner>,
    /// How often in a row its jobs have found TCP's lock stuck.
    deferrals: AtomicU8,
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
    /// The connection managers' callbacks need it, so it is not under `machine`. It changes only
    /// under [`Upgrade::lock_to_change_carrier`].
    #[pin]
    carrier: SpinLock<Carrier>,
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
    fn new(tcp: &Tcp, handshake: Option<Handshake>, mode: Mode, flags: Flags) -> Result<Arc<Self>> {
        let inherited = handshake.map(|handshake| handshake.initial);
        let born = handshake.map_or(0, |handshake| {
            handshake.answered.map_or_else(|| task::micros().saturating_sub(COOKIE_LIFE), u64::from)
        });
        let reason = if inherited.is_some() { Reason::Unasked } else { Reason::None };
        let namespace = Namespace::of(tcp.net())?;
        let upgrade = pin_init!(Self {
            tcp: tcp.into(),
            namespace,
            inherited,
            born,
            owner: SetOnce::new(),
            deferrals: AtomicU8::new(0),
            mode: AtomicU32::new(mode as u32),
            reason: AtomicU32::new(reason as u32),
            flags: AtomicU32::new(0),
            prefix_end: AtomicU32::new(0),
            traffic: AtomicUsize::new(0),
            zcopy_threshold: AtomicI32::new(-1),
            carrier_may_differ: AtomicBool::new(false),
            carrier <- new_spinlock!(Carrier::Tcp),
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

    /// Returns whether it was set.
    fn take(&self, flag: Flag) -> bool {
        self.flags.fetch_and(!flag.bit(), Ordering::SeqCst) & flag.bit() != 0
    }

    /// Who pays for it. A child that has not been told looks for its listener, and has none if that
    /// takes no upgrades.
    fn owner(&self) -> Result<Owner, Reason> {
        if let Some(owner) = self.owner.as_ref() {
            return Ok(owner.clone());
        }
        let (mut found, local) = (None, self.tcp.local());
        self.namespace.rendezvous.each_listener(local.port(), |listener| {
            let address = listener.tcp.local().ip();
            if listener.tcp.uid() == self.tcp.uid()
                && (address.is_unspecified() || address == local.ip())
            {
                found = found.take().or_else(|| listener.owner.as_ref().cloned());
            }
        });
        let owner = found.ok_or(Reason::Disabled)?;
        self.owner.populate(owner.clone());
        Ok(owner)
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
        self.carrier.lock().clone()
    }

    fn lock_to_change_carrier(&self) -> SpinLockGuard<'_, Carrier> {
        self.carrier_may_differ.store(true, Ordering::SeqCst);
        self.carrier.lock()
    }

    /// Returns the old one, which the caller drops outside the spin lock.
    fn set_carrier(&self, carrier: Carrier) -> Carrier {
        core::mem::replace(&mut self.lock_to_change_carrier(), carrier)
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
        let upgrade = Self::new(tcp, None, Mode::Auto, GFP_MAYFAIL)?;
        upgrade.owner.populate(Owner::of(tcp)?);
        // A listener that was inherited may never call `listen`. The socket is locked here.
        if tcp.state() == Status::LISTEN {
            Work::<Kick>::schedule(&upgrade);
        }
        Ok(upgrade)
    }

    fn inherit(tcp: &Tcp, strict: bool, handshake: Handshake) -> Result<Arc<Self>> {
        let mode = if strict { Mode::Strict } else { Mode::Auto };
        // It has no cgroup until it is accepted, and must not be charged to the interrupted task's.
        let upgrade = Self::new(tcp, Some(handshake), mode, GFP_ATOMIC | __GFP_NOWARN)?;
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
