// SPDX-License-Identifier: GPL-2.0

//! The connections that still deliver after their sockets were closed.
//!
//! Past the limit, the user who has the most of them loses its oldest.

use super::Connection;
use crate::base::params;
use crate::base::stats::Counter;
use crate::sys::global::{Global, Owner};
use crate::sys::prelude::*;
use crate::sys::ModuleHold;
use kernel::rbtree::RBTree;
use kernel::sync::{new_mutex, Arc, Mutex};

/// An orphan's user, and a number that is greater for later ones.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key(u32, u64);

struct Orphan {
    connection: Arc<Connection>,
    /// Unloading would lose the data that it has yet to send.
    _module: Option<ModuleHold>,
}

struct Table {
    orphans: RBTree<Key, Orphan>,
    /// How many there are for each user that has any, and in all.
    counts: RBTree<u32, u32>,
    total: u32,
    next: u64,
}

impl Table {
    fn insert(&mut self, key: Key, orphan: Orphan) -> Result {
        self.orphans.try_create_and_insert(key, orphan, GFP_KERNEL)?;
        if let Some(count) = self.counts.get_mut(&key.0) {
            *count = count.saturating_add(1);
        } else if let Err(error) = self.counts.try_create_and_insert(key.0, 1, GFP_KERNEL) {
            self.orphans.remove(&key);
            return Err(error);
        }
        self.total = self.total.saturating_add(1);
        Ok(())
    }

    fn remove(&mut self, key: Key) -> Option<Orphan> {
        let orphan = self.orphans.remove(&key)?;
        self.total = self.total.saturating_sub(1);
        let count = self.counts.get_mut(&key.0)?;
        *count = count.saturating_sub(1);
        if *count == 0 {
            self.counts.remove(&key.0);
        }
        Some(orphan)
    }

    /// Takes out one that is over the limit. Among equals, the `newcomer` pays.
    fn take_surplus(&mut self, newcomer: u32) -> Option<Orphan> {
        if self.total <= params::MAX_ORPHANS.get() {
            return None;
        }
        let (&hog, _) = self.counts.iter().max_by_key(|(&uid, &count)| (count, uid == newcomer))?;
        let oldest = *self.orphans.cursor_lower_bound(&Key(hog, 0))?.current().0;
        self.remove(oldest)
    }
}

/// Its lock is taken under a connection's, and no other is taken under it.
#[pin_data]
pub(crate) struct Orphans {
    #[pin]
    table: Mutex<Table>,
}

static ORPHANS: Global<Orphans> = Global::new();

impl Orphans {
    pub(crate) fn init() -> Result<Owner<Self>> {
        let table = Table { orphans: RBTree::new(), counts: RBTree::new(), total: 0, next: 0 };
        ORPHANS.init(try_pin_init!(Self { table <- new_mutex!(table) }))
    }

    /// Lists a connection, and resets any that are then too many. One that cannot be listed for want
    /// of memory delivers all the same.
    pub(super) fn adopt(connection: &Arc<Connection>, has_unsent: bool) -> Result<Key> {
        let orphans = ORPHANS.get()?;
        let mut table = orphans.table.lock();
        let key = Key(connection.owner.uid(), table.next);
        table.next = table.next.wrapping_add(1);
        let _module = has_unsent.then(ModuleHold::new).flatten();
        table.insert(key, Orphan { connection: connection.clone(), _module })?;
        connection.count(Counter::Orphans);
        while let Some(surplus) = table.take_surplus(key.0) {
            surplus.connection.count(Counter::OrphansReset);
            surplus.connection.abort_later();
        }
        Ok(key)
    }

    /// Notes the end of one that was listed.
    pub(super) fn forget(connection: &Connection, key: Key) {
        let orphan = ORPHANS.get().ok().and_then(|orphans| orphans.table.lock().remove(key));
        drop(orphan);
        connection.namespace.stats.uncount(Counter::Orphans);
    }
}
