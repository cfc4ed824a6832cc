// SPDX-License-Identifier: GPL-2.0

//! Whose a socket is: the user and the memory cgroup that pay for what it takes.
//!
//! What one owner does must not harm another. So each user has a share of every limit
//! (`quota.rs`), a budget for optional memory (`memory.rs`), and work queues for the jobs that its
//! programs can keep waiting.

mod bid;
mod memory;
mod quota;

pub(crate) use bid::Bidder;
pub(crate) use memory::{Need, Reservation};
pub(crate) use quota::{Resource, Share};

use crate::sys::global::{self, Global};
use crate::sys::memcg::Cgroup;
use crate::sys::prelude::*;
use crate::sys::socket::Sock;
use crate::sys::task;
use crate::sys::work::{Job, Queue, Work};
use core::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use kernel::rbtree::{RBTree, RBTreeNodeReservation};
use kernel::sync::{new_mutex, Arc, Mutex, UniqueArc};
use memory::{Ceiling, Usage};

/// How often those who have no socket any longer are forgotten.
const SWEEP_MICROS: u64 = 30_000_000;
const UNLOAD_PAUSE_MICROS: u64 = 10_000;

struct User {
    uid: u32,
    queue: Queue,
    setup_queue: Queue,
    /// How much it has of each [`Resource`].
    held: [AtomicU32; Resource::COUNT],
}

/// One user's sockets in one cgroup.
struct Record {
    user: Arc<User>,
    cgroup: Cgroup,
    /// The cgroup whose limit is the lowest above them, and the optional memory that the user has
    /// under that.
    limiter: usize,
    usage: Arc<Usage>,
    ceiling: Ceiling,
    bid: bid::Bid,
    /// The number of [`Owner`]s.
    holders: AtomicUsize,
}

/// It may be cloned and dropped in any context.
pub(crate) struct Owner(Arc<Record>);

impl Owner {
    /// A socket's, for the call on it that first needs one. A user who has made a user namespace
    /// counts as one, whichever of its identities there has made the socket.
    pub(crate) fn of(sock: &Sock) -> Result<Self> {
        let uid = Some(sock.namespace_maker()).filter(|&uid| uid != 0).unwrap_or(sock.uid());
        let cgroup = sock.memcg();
        let owners = OWNERS.get()?;
        let mut table = owners.table.lock();
        if table.is_closing {
            return Err(ENODEV);
        }
        let key = (uid, cgroup.id());
        if let Some(record) = table.records.get(&key) {
            return Ok(Self::hold(record));
        }
        if table.users.is_empty() {
            Work::<Sweep>::schedule_in(&owners, task::jiffies(SWEEP_MICROS));
        }
        let record = table.new_record(uid, cgroup)?;
        table.records.try_create_and_insert(key, record.clone(), GFP_KERNEL)?;
        Ok(Self::hold(&record))
    }

    fn hold(record: &Arc<Record>) -> Self {
        record.holders.fetch_add(1, Ordering::Relaxed);
        Self(record.clone())
    }

    pub(crate) fn uid(&self) -> u32 {
        self.0.user.uid
    }

    /// Where the jobs run that this user's programs can keep waiting for ever.
    pub(crate) fn queue(&self) -> &Queue {
        &self.0.user.queue
    }

    /// Where its connections are set up. A silent peer or a full cgroup can delay that, but no
    /// program can stop it, since the removal of a device waits for it.
    pub(crate) fn setup_queue(&self) -> &Queue {
        &self.0.user.setup_queue
    }

    /// Charges to its cgroup what `allocate` allocates with [`GFP_MAYFAIL`].
    pub(crate) fn charge<T>(&self, allocate: impl FnOnce() -> T) -> T {
        self.0.cgroup.charge(allocate)
    }
}

impl Clone for Owner {
    fn clone(&self) -> Self {
        Self::hold(&self.0)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.holders.fetch_sub(1, Ordering::Release);
    }
}

struct Table {
    /// By user and cgroup.
    records: RBTree<(u32, usize), Arc<Record>>,
    users: RBTree<u32, Arc<User>>,
    is_closing: bool,
}

impl Table {
    fn user(&mut self, uid: u32) -> Result<Arc<User>> {
        if let Some(user) = self.users.get(&uid) {
            return Ok(user.clone());
        }
        let (place, node) =
            (UniqueArc::new_uninit(GFP_KERNEL)?, RBTreeNodeReservation::new(GFP_KERNEL)?);
        let (queue, setup_queue) = (Queue::new()?, Queue::new()?);
        let user: Arc<User> =
            place.write(User { uid, queue, setup_queue, held: Default::default() }).into();
        self.users.insert(node.into_node(uid, user.clone()));
        Ok(user)
    }

    fn new_record(&mut self, uid: u32, cgroup: Cgroup) -> Result<Arc<Record>> {
        let limiter = cgroup.limiter();
        let sibling =
            self.records.values().find(|other| (other.user.uid, other.limiter) == (uid, limiter));
        let usage = match sibling {
            Some(sibling) => sibling.usage.clone(),
            None => Arc::new(Usage::default(), GFP_KERNEL)?,
        };
        let (user, ceiling, holders) = (self.user(uid)?, Ceiling::default(), AtomicUsize::new(0));
        Ok(Arc::new(
            Record { user, cgroup, limiter, usage, ceiling, bid: bid::Bid::default(), holders },
            GFP_KERNEL,
        )?)
    }

    fn forget_unused_records(&mut self) {
        let mut next = self.records.cursor_front_mut();
        while let Some(cursor) = next {
            let is_unused = cursor.current().1.holders.load(Ordering::Acquire) == 0;
            next = if is_unused { cursor.remove_current().0 } else { cursor.move_next() };
        }
    }

    fn take_unused_user(&mut self) -> Option<Arc<User>> {
        let has_record = |uid: u32| {
            self.records
                .cursor_lower_bound(&(uid, 0))
                .is_some_and(|first| first.current().0 .0 == uid)
        };
        let uid = *self.users.keys().find(|&&uid| !has_record(uid))?;
        self.users.remove(&uid)
    }
}

/// Its lock is taken under a socket's, and no other is taken under it.
#[pin_data]
pub(crate) struct Owners {
    #[pin]
    table: Mutex<Table>,
    #[pin]
    sweep: Work<Sweep>,
}

static OWNERS: Global<Arc<Owners>> = Global::new();

impl Owners {
    /// Forgets those who have no socket. Returns whether that was all of them.
    fn sweep(&self) -> bool {
        let mut table = self.table.lock();
        table.forget_unused_records();
        while table.take_unused_user().is_some() {}
        table.users.is_empty()
    }
}

struct Sweep;

impl Job for Sweep {
    type Owner = Owners;

    fn work(owners: &Owners) -> Option<&Work<Self>> {
        Some(&owners.sweep)
    }

    fn run(owners: Arc<Owners>) {
        let is_empty = owners.sweep();
        let table = owners.table.lock();
        if !is_empty && !table.is_closing {
            Work::<Self>::schedule_in(&owners, task::jiffies(SWEEP_MICROS));
        }
    }
}

/// The table's life. Dropping it waits until nothing has an [`Owner`]. None is made from
/// then on.
pub(crate) struct Registration {
    owners: Arc<Owners>,
    _global: global::Owner<Arc<Owners>>,
}

impl Registration {
    pub(crate) fn new() -> Result<Self> {
        let table = Table { records: RBTree::new(), users: RBTree::new(), is_closing: false };
        let owners = Arc::pin_init(
            pin_init!(Owners { table <- new_mutex!(table), sweep <- Work::new() }),
            GFP_KERNEL,
        )?;
        Ok(Self { _global: OWNERS.init(Ok(owners.clone()))?, owners })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.owners.table.lock().is_closing = true;
        Work::<Sweep>::cancel(&self.owners);
        while !self.owners.sweep() {
            task::pause(UNLOAD_PAUSE_MICROS);
        }
    }
}
