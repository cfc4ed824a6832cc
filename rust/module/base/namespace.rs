// SPDX-License-Identifier: GPL-2.0

//! Each network namespace's counters and list of sockets.

use super::stats::Stats;
use super::status::{Mode, Report};
use crate::sys::net::Net;
use crate::sys::pernet::{self, PerNet};
use crate::sys::prelude::*;
use crate::sys::proc_file::{self, ProcFile, Write};
use core::net::SocketAddr;
use core::sync::atomic::{AtomicU32, Ordering};
use kernel::sync::{new_mutex, Arc, Mutex};

/// A socket's queue pair.
#[derive(Clone, Copy)]
pub(crate) struct PairRow {
    /// The identifier of its device.
    pub(crate) device: usize,
    pub(crate) number: u32,
    /// Whether the socket could do without it.
    pub(crate) is_optional: bool,
}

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
    pub(crate) pair: Option<PairRow>,
    /// The cause of its last move, in either direction.
    pub(crate) last_move: &'static CStr,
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
    /// Its datagrams by path, and those that it has dropped.
    pub(crate) counts: [u64; 5],
    /// The first of its queue pairs.
    pub(crate) pair: Option<PairRow>,
}

/// A socket that the status files list.
pub(crate) trait Listed: Send + Sync {
    fn listing(&self) -> &Listing;

    /// `None` for a socket that neither listens nor has a connection.
    fn row(&self) -> Option<Row>;

    /// `None` for a stream socket, and for one that has no port.
    fn datagram_row(&self) -> Option<DatagramRow> {
        None
    }
}

/// A socket's place in its namespace's list, counted from 1, or 0. It changes under the list's lock.
#[derive(Default)]
pub(crate) struct Listing(AtomicU32);

impl Listing {
    pub(crate) fn is_listed(&self) -> bool {
        self.0.load(Ordering::Relaxed) != 0
    }
}

enum Slot {
    Used(Arc<dyn Listed>),
    /// With the next free place, as a [`Listing`] counts.
    Free(u32),
}

/// It grows to the most sockets that were ever listed at once, and is not charged, since it is
/// everybody's.
#[derive(Default)]
struct Sockets {
    slots: KVVec<Slot>,
    first_free: u32,
}

impl Sockets {
    fn slot(&mut self, place: u32) -> Option<&mut Slot> {
        self.slots.get_mut(place.checked_sub(1)? as usize)
    }
}

#[pin_data]
pub(crate) struct Namespace {
    pub(crate) stats: Stats,
    /// The open sockets, but for the connections that TCP's own table leads to. So those take no
    /// lock of ours to come and go.
    #[pin]
    sockets: Mutex<Sockets>,
}

pernet::declare_key!(Namespace);

impl PerNet for Namespace {
    const FILES: &'static [ProcFile] = &[ProcFile {
        name: c"sdpstats",
        seek: proc_file::single,
        show: |net, _, file| Self::of(net).map(|it| it.stats.show(file)),
        write: Write::Root(|net, _| Self::of(net).map(|it| it.stats.clear())),
    }];

    fn new() -> Result<Arc<Self>> {
        let namespace = try_pin_init!(Self {
            stats: Stats::new()?,
            sockets <- new_mutex!(Sockets::default()),
        });
        Arc::pin_init(namespace, GFP_KERNEL)
    }
}

impl Namespace {
    pub(crate) fn of(net: &Net) -> Result<Arc<Self>> {
        pernet::get(net)
    }

    pub(crate) fn list(&self, socket: Arc<dyn Listed>) -> Result {
        let mut sockets = self.sockets.lock();
        if sockets.first_free == 0 {
            let place = u32::try_from(sockets.slots.len().saturating_add(1))?;
            sockets.slots.push(Slot::Free(0), GFP_KERNEL)?;
            sockets.first_free = place;
        }
        let place = sockets.first_free;
        let Some(slot @ &mut Slot::Free(next)) = sockets.slot(place) else { return Err(EINVAL) };
        socket.listing().0.store(place, Ordering::Relaxed);
        *slot = Slot::Used(socket);
        sockets.first_free = next;
        Ok(())
    }

    /// The first socket from a position in the list on, with its own.
    pub(crate) fn listed_from(&self, from: usize) -> Option<(usize, Arc<dyn Listed>)> {
        self.sockets.lock().slots.iter().enumerate().skip(from).find_map(|(position, slot)| {
            let Slot::Used(socket) = slot else { return None };
            Some((position, socket.clone()))
        })
    }

    /// It does nothing for a socket that is not listed.
    pub(crate) fn unlist(&self, listing: &Listing) {
        let mut sockets = self.sockets.lock();
        let (place, free) = (listing.0.swap(0, Ordering::Relaxed), Slot::Free(sockets.first_free));
        let removed = sockets.slot(place).map(|slot| core::mem::replace(slot, free));
        if removed.is_some() {
            sockets.first_free = place;
        }
        drop(sockets);
    }
}
