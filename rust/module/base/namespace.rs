// SPDX-License-Identifier: GPL-2.0

//! Each network namespace's counters and list of sockets.

use super::stats::Stats;
use super::status::{Mode, Report};
use crate::sys::net::Net;
use crate::sys::pernet::{self, PerNet, ProcFile};
use crate::sys::prelude::*;
use core::net::SocketAddr;
use kernel::rbtree::RBTree;
use kernel::sync::{new_mutex, Arc, Mutex};

/// A socket, as the status files show it.
pub(crate) struct Row {
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
    pub(crate) uid: u32,
    pub(crate) inode: u64,
    pub(crate) unread: usize,
    pub(crate) unsent: usize,
    /// By TCP's numbers.
    pub(crate) state: u8,
    pub(crate) mode: Mode,
    pub(crate) report: Report,
}

/// A datagram socket, as `/proc/net/sdp_sockets` shows it.
pub(crate) struct DatagramRow {
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
    pub(crate) is_connected: bool,
    pub(crate) uid: u32,
    pub(crate) inode: u64,
    pub(crate) unread: usize,
    pub(crate) unsent: usize,
    /// Whether it could send by UD to any destination.
    pub(crate) has_lease: bool,
    /// The last columns.
    pub(crate) counts: [u64; 5],
}

/// A socket that the status files list.
pub(crate) trait Listed: Send + Sync {
    /// `None` for a socket that neither listens nor has a connection.
    fn row(&self) -> Option<Row>;

    /// `None` for a stream socket, and for one that has no port.
    fn datagram_row(&self) -> Option<DatagramRow> {
        None
    }
}

#[pin_data]
pub(crate) struct Namespace {
    pub(crate) stats: Stats,
    /// The open sockets, by the addresses of their Rust halves.
    #[pin]
    pub(super) sockets: Mutex<RBTree<usize, Arc<dyn Listed>>>,
}

pernet::declare_key!(Namespace);

impl PerNet for Namespace {
    const FILES: &'static [ProcFile<Self>] = &[
        ProcFile { name: c"sdp", show: Self::show_sockets, write: None },
        ProcFile { name: c"sdp_sockets", show: Self::show_all, write: None },
        ProcFile {
            name: c"sdpstats",
            show: |namespace, file| namespace.stats.show(file),
            write: Some(|namespace| namespace.stats.clear()),
        },
    ];

    fn new() -> Result<Arc<Self>> {
        let namespace = try_pin_init!(Self {
            stats: Stats::new()?,
            sockets <- new_mutex!(RBTree::new()),
        });
        Arc::pin_init(namespace, GFP_KERNEL)
    }
}

impl Namespace {
    pub(crate) fn of(net: &Net) -> Result<Arc<Self>> {
        pernet::get(net)
    }

    pub(crate) fn list(&self, socket: Arc<dyn Listed>) -> Result {
        let key = Arc::as_ptr(&socket).addr();
        // The node is not charged: it is 48 bytes beside a socket that is, and charging is slow.
        self.sockets.lock().try_create_and_insert(key, socket, GFP_KERNEL).map(drop)
    }

    pub(crate) fn unlist<T: Listed>(&self, socket: &T) {
        let removed = self.sockets.lock().remove(&core::ptr::from_ref(socket).addr());
        drop(removed);
    }
}
