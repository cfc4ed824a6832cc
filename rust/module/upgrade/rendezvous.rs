// SPDX-License-Identifier: GPL-2.0

//! How the two ends of a TCP connection find each other over RDMA, and know that they have.

use super::Upgrade;
use crate::cm::{Caller, Rejection};
use crate::params;
use crate::protocol::{Instant, Span};
use crate::sys::cm::Request;
use crate::sys::hash::siphash;
use crate::sys::net::{Net, LOOPBACK_INDEX};
use crate::sys::prelude::*;
use crate::sys::socket::{Lookup, Tcp};
use core::net::{IpAddr, SocketAddr};
use kernel::rbtree::RBTree;
use kernel::sync::{new_mutex, Arc, Mutex};

/// The most peers that one namespace remembers.
const MAX_REMEMBERED: usize = 1024;

/// Which side a proof comes from, so that one cannot be reflected.
#[derive(Clone, Copy)]
pub(crate) enum Prover {
    Client = 0,
    Server = 2,
}

/// What only the two ends of a TCP connection know, and anyone on the path between them.
#[derive(Clone, Copy)]
pub(crate) struct Secret {
    pub(super) client: SocketAddr,
    pub(crate) server: SocketAddr,
    /// The client's initial sequence number, and the server's.
    pub(super) initial: (u32, u32),
}

impl Secret {
    /// Two SipHash values, keyed by the sequence numbers, of the addresses and the queue pair that
    /// the prover speaks from.
    pub(crate) fn proof(&self, prover: Prover, queue_pair: u32) -> [u8; 16] {
        let ip = |address: SocketAddr| match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        let half = |index: u8| {
            let (client, server) = (ip(self.client), ip(self.server));
            let ports = [self.client.port().to_be_bytes(), self.server.port().to_be_bytes()];
            let fields: [&[u8]; 5] = [
                &client,
                &server,
                ports.as_flattened(),
                &queue_pair.to_be_bytes(),
                &[prover as u8 | index],
            ];
            let mut message = [0; 41];
            message.iter_mut().zip(fields.into_iter().flatten()).for_each(|(to, from)| *to = *from);
            siphash((self.initial.0.into(), self.initial.1.into()), &message)
        };
        (u128::from(half(0)) << 64 | u128::from(half(1))).to_be_bytes()
    }

    pub(crate) fn verifies(&self, prover: Prover, queue_pair: u32, proof: &[u8; 16]) -> bool {
        u128::from_ne_bytes(self.proof(prover, queue_pair)) ^ u128::from_ne_bytes(*proof) == 0
    }
}

/// Takes a request for an upgrade, from the connection manager's callback. Unless it succeeds, the
/// TCP connection is left untouched.
pub(crate) fn claim(
    request: &mut Request<'_>,
    net: &Net,
    caller: &Caller,
    proof: &[u8; 16],
) -> Result<(), Rejection> {
    let found = match Tcp::find(net, caller.peer, caller.local, caller.interface) {
        Lookup::Nothing if caller.is_local => {
            Tcp::find(net, caller.peer, caller.local, LOOPBACK_INDEX)
        }
        found => found,
    };
    let upgrade: Arc<Upgrade> = match found {
        Lookup::Socket(tcp) => tcp.ulp_state().ok_or(Rejection::Unwanted)?,
        Lookup::Request => return Err(Rejection::TryAgain),
        Lookup::Nothing => return Err(Rejection::Unwanted),
    };
    let (ours, theirs) = upgrade.inherited.ok_or(Rejection::Unwanted)?;
    let secret = Secret { client: caller.peer, server: caller.local, initial: (theirs, ours) };
    if !secret.verifies(Prover::Client, request.peer_queue_pair, proof) {
        return Err(Rejection::Unwanted);
    }
    // No proof is bound to an iWARP connection, so whoever has heard this one could repeat it.
    if request.is_iwarp() && !upgrade.namespace.tenure.covers(upgrade.born) {
        return Err(Rejection::Unwanted);
    }
    Ok(upgrade.answer(request, caller, secret)?)
}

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

impl Rendezvous {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self { table <- new_mutex!(Table { listeners: KVVec::new(), failed: RBTree::new(), failures: 0 }) })
    }

    pub(super) fn add_listener(&self, listener: &Arc<Upgrade>) -> Result {
        Ok(self.table.lock().listeners.push(listener.clone(), GFP_MAYFAIL)?)
    }

    pub(super) fn remove_listener(&self, listener: &Upgrade) {
        self.table.lock().listeners.retain(|other| !core::ptr::eq(&**other, listener));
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
