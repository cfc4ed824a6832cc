// SPDX-License-Identifier: GPL-2.0

//! What a namespace knows of upgrades: its listeners, and the peers that could not be reached.

use super::Upgrade;
use crate::base::params;
use crate::protocol::{Instant, Span};
use crate::sys::net::Net;
use crate::sys::pernet::{self, PerNet};
use crate::sys::prelude::*;
use core::net::IpAddr;
use kernel::rbtree::RBTree;
use kernel::sync::{new_mutex, Arc, Mutex};

/// The most peers that one namespace remembers.
const MAX_REMEMBERED: usize = 1024;

struct Table {
    listeners: KVVec<Arc<Upgrade>>,
    /// Peers that could not be upgraded to, each with when that was found. A failure may be of the
    /// user's own making, and so counts against no other.
    failed: RBTree<(IpAddr, u32), Instant>,
    failures: usize,
}

/// One namespace's listeners and memory of peers. The connection managers' callbacks take this
/// lock, so nothing that waits is done under it.
#[pin_data]
pub(crate) struct Rendezvous {
    #[pin]
    table: Mutex<Table>,
}

pernet::declare_key!(Rendezvous);

impl PerNet for Rendezvous {
    fn new() -> Result<Arc<Self>> {
        let table = Table { listeners: KVVec::new(), failed: RBTree::new(), failures: 0 };
        Arc::pin_init(pin_init!(Self { table <- new_mutex!(table) }), GFP_KERNEL)
    }
}

impl Rendezvous {
    pub(super) fn of(net: &Net) -> Result<Arc<Self>> {
        pernet::get(net)
    }

    pub(super) fn add_listener(&self, listener: &Arc<Upgrade>) -> Result {
        Ok(self.table.lock().listeners.push(listener.clone(), GFP_MAYFAIL)?)
    }

    pub(super) fn remove_listener(&self, address: usize) {
        self.table.lock().listeners.retain(|other| Arc::as_ptr(other).addr() != address);
    }

    /// Visits the listeners whose accept queue may hold a connection to this port. A child does
    /// not know its own, and with `SO_REUSEPORT` may even move to another.
    pub(super) fn each_listener(&self, port: u16, visit: impl FnMut(&Arc<Upgrade>)) {
        self.table
            .lock()
            .listeners
            .iter()
            .filter(|listener| listener.tcp.local().port() == port)
            .for_each(visit);
    }

    pub(super) fn has_failed(&self, peer: (IpAddr, u32), now: Instant) -> bool {
        let memory = Span::seconds(params::UPGRADE_MEMORY.get().into());
        self.table.lock().failed.get(&peer).is_some_and(|&when| now.since(when) < memory)
    }

    /// Remembers a failure if memory allows, in place of the oldest if there are too many.
    pub(super) fn note_failure(&self, peer: (IpAddr, u32), now: Instant) {
        let table = &mut *self.table.lock();
        if matches!(table.failed.try_create_and_insert(peer, now, GFP_KERNEL), Ok(None)) {
            table.failures = table.failures.saturating_add(1);
        }
        let oldest = || table.failed.iter().min_by_key(|(_, &when)| when).map(|(&peer, _)| peer);
        if let Some(oldest) = (table.failures > MAX_REMEMBERED).then(oldest).flatten() {
            table.failed.remove(&oldest);
            table.failures = MAX_REMEMBERED;
        }
    }
}
