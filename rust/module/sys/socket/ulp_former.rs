// SPDX-License-Identifier: GPL-2.0

//! The sockets that have given our upper-layer protocol up while they were open.
//!
//! A call that has read the socket's table may enter ours at any later time, and stay for as long as
//! it blocks. So the Rust half and the module are kept until the socket is closed. Nothing tells us
//! of that once the socket has another protocol, so a job looks for closed sockets.

use super::super::global::{Global, Owner};
use super::super::work::{Job, Work};
use super::super::{task, ModuleHold};
use super::{Tcp, Ulp};
use crate::sys::prelude::*;
use core::ptr;
use kernel::sync::aref::ARef;
use kernel::sync::{new_mutex, Arc, Mutex};

/// The job's pause, and what each socket adds to it so that many take no more of a CPU than few.
const PAUSE_MICROS: u64 = 100_000;
const MICROS_PER_SOCKET: u64 = 10;

/// # Invariants
///
/// Once `tcp` is closed, `state` is a reference that `close` may take over.
struct Former {
    tcp: ARef<Tcp>,
    state: *const (),
    close: unsafe fn(*const ()),
    _module: ModuleHold,
}

// SAFETY: The pointer stands for an `Arc` of a `Ulp`, which is `Send + Sync`.
unsafe impl Send for Former {}

struct Table {
    sockets: KVVec<Former>,
    /// Whether the job is pending or running. Its timer is set only while a socket holds the module.
    is_watched: bool,
}

/// No lock is taken under this one.
#[pin_data]
struct Formers {
    #[pin]
    table: Mutex<Table>,
    #[pin]
    reap: Work<Reap>,
}

/// What keeps the table.
#[pin_data]
pub(super) struct Registry {
    formers: Arc<Formers>,
}

static REGISTRY: Global<Registry> = Global::new();

pub(super) fn init() -> Result<Owner<Registry>> {
    let table = Table { sockets: KVVec::new(), is_watched: false };
    let formers = pin_init!(Formers { table <- new_mutex!(table), reap <- Work::new() });
    let formers = Arc::pin_init(formers, GFP_KERNEL)?;
    REGISTRY.init(try_pin_init!(Registry { formers }))
}

/// Keeps a socket's Rust half until the socket is closed.
///
/// # Safety
///
/// The socket is open, and `state` is its reference. If this succeeds, the caller takes that from the
/// socket before the socket can be closed, and does not drop it.
pub(super) unsafe fn keep<U: Ulp>(tcp: &Tcp, state: *const U) -> Result {
    let (registry, _module) = (REGISTRY.get()?, ModuleHold::new().ok_or(ENODEV)?);
    let mut table = registry.formers.table.lock();
    // INVARIANT: By the caller's promise.
    let former = Former { tcp: tcp.into(), state: state.cast(), close: close::<U>, _module };
    table.sockets.push(former, GFP_KERNEL)?;
    if !core::mem::replace(&mut table.is_watched, true) {
        Work::<Reap>::schedule_in(&registry.formers, task::jiffies(PAUSE_MICROS));
    }
    Ok(())
}

/// A Rust half that is kept for a socket, or null. It is valid for as long as the socket is open.
#[cold]
pub(super) fn find(tcp: &Tcp) -> *const () {
    let Ok(registry) = REGISTRY.get() else { return ptr::null() };
    let table = registry.formers.table.lock();
    let former = table.sockets.iter().rev().find(|former| former.tcp.raw() == tcp.raw());
    former.map_or(ptr::null(), |former| former.state)
}

/// # Safety
///
/// `state` is a reference to a `U`, which the caller gives up.
unsafe fn close<U: Ulp>(state: *const ()) {
    // SAFETY: By the caller's promise.
    U::closed(unsafe { Arc::from_raw(state.cast()) }, &mut |_| {});
}

impl Table {
    /// Takes out the first closed socket from an index on, and moves the index to its place.
    fn take_closed(&mut self, index: &mut usize) -> Option<Former> {
        let rest = self.sockets.get_mut(*index..)?;
        let offset = rest.iter().position(|former| !former.tcp.is_accepted())?;
        if let [closed, .., last] = rest.get_mut(offset..)? {
            core::mem::swap(closed, last);
        }
        *index = index.saturating_add(offset);
        self.sockets.pop()
    }
}

struct Reap;

impl Job for Reap {
    type Owner = Formers;

    fn work(formers: &Formers) -> Option<&Work<Self>> {
        Some(&formers.reap)
    }

    fn run(formers: Arc<Formers>) {
        let mut index = 0;
        for former in core::iter::from_fn(|| formers.table.lock().take_closed(&mut index)) {
            // A callback of ours may have outlasted the protocol, and the lock waits for one that runs.
            former.tcp.lock().iter().for_each(|_| former.tcp.restore_state_change());
            // SAFETY: By the invariant, since the socket is closed. It has left the table.
            unsafe { (former.close)(former.state) };
        }
        let mut table = formers.table.lock();
        table.is_watched = !table.sockets.is_empty();
        if table.is_watched {
            let more = MICROS_PER_SOCKET.saturating_mul(table.sockets.len() as u64);
            Work::<Self>::schedule_in(&formers, task::jiffies(PAUSE_MICROS.saturating_add(more)));
        }
    }
}
