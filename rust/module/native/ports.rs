// SPDX-License-Identifier: GPL-2.0

//! One namespace's ports, which are a space apart from TCP's but are shared by the same rules.

use super::listener::Listener;
use crate::connection::Credential;
use crate::protocol::wire::Purpose;
use crate::rdma::Caller;
use crate::sys::net::Net;
use crate::sys::pernet::{self, PerNet};
use crate::sys::prelude::*;
use crate::sys::socket::Sock;
use crate::sys::task::random;
use core::net::{IpAddr, SocketAddr};
use kernel::rbtree::RBTree;
use kernel::sync::{new_mutex, Arc, Mutex};

/// What a socket wants of a port.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub(super) address: IpAddr,
    /// Whether an IPv6 wildcard leaves IPv4 alone.
    pub(super) v6_only: bool,
    /// The interface that the socket is bound to, or 0.
    pub(super) interface: i32,
    /// Whom the socket has connected to.
    pub(super) peer: Option<SocketAddr>,
    pub(super) reuse_address: bool,
    /// The owner, if the socket has `SO_REUSEPORT`.
    pub(super) reuse_port: Option<u32>,
}

impl Claim {
    pub(super) fn new(
        sock: &Sock,
        address: IpAddr,
        v6_only: bool,
        peer: Option<SocketAddr>,
    ) -> Self {
        Self {
            address,
            v6_only,
            interface: sock.bound_device(),
            peer,
            reuse_address: sock.reuse_address(),
            reuse_port: sock.reuse_port().then(|| sock.uid()),
        }
    }

    fn covers(&self, address: IpAddr) -> bool {
        let same_family = self.address.is_ipv4() == address.is_ipv4();
        let dual_stack = self.address.is_ipv6() && !self.v6_only;
        self.address == address || self.address.is_unspecified() && (same_family || dual_stack)
    }

    fn conflicts_with(&self, holder: &Holder) -> bool {
        let other = &holder.claim;
        let overlaps = (self.covers(other.address) || other.covers(self.address))
            && (self.interface == 0 || other.interface == 0 || self.interface == other.interface);
        let shared = self.reuse_address && other.reuse_address && holder.listener.is_none()
            || self.reuse_port.is_some() && self.reuse_port == other.reuse_port;
        overlaps && !shared
    }

    /// How closely a listener's claim fits a request, if at all.
    fn fit(&self, caller: &Caller) -> Option<(bool, bool, bool)> {
        let fits =
            self.covers(caller.local.ip()) && [0, caller.interface].contains(&self.interface);
        fits.then_some((
            !self.address.is_unspecified(),
            self.interface != 0,
            self.address.is_ipv4(),
        ))
    }
}

struct Holder {
    id: u64,
    claim: Claim,
    listener: Option<Arc<Listener>>,
}

struct Table {
    ports: RBTree<u16, KVec<Holder>>,
    next_id: u64,
    /// The proofs of local connections that are under way, each with its interface.
    tickets: RBTree<[u8; 16], i32>,
}

impl Table {
    fn holders(&self, port: u16) -> &[Holder] {
        self.ports.get(&port).map_or(&[], |holders| holders)
    }

    fn is_in_use(&self, port: u16, claim: &Claim) -> bool {
        self.holders(port).iter().any(|holder| claim.conflicts_with(holder))
    }

    fn holder(&mut self, binding: &Binding) -> Option<&mut Holder> {
        self.ports.get_mut(&binding.port)?.iter_mut().find(|holder| holder.id == binding.id)
    }

    /// A port that nobody holds, from a random place in the ephemeral range.
    fn free_port(&self, net: &Net) -> Option<u16> {
        let range = net.ephemeral_ports();
        let into = usize::from(u16::from_ne_bytes(random())).checked_rem(range.len())?;
        let start = range.start().saturating_add(into as u16);
        let candidates = Iterator::chain(start..=*range.end(), *range.start()..start);
        let mut free = candidates
            .filter(|&port| self.ports.get(&port).is_none() && !net.port_is_reserved(port));
        // On iWARP a listener needs the TCP port too.
        free.clone().find(|&port| !net.port_is_tcps(port)).or_else(|| free.next())
    }
}

/// The connection managers' callbacks take this lock, so nothing that waits is done under it.
#[pin_data]
pub(crate) struct Ports {
    #[pin]
    table: Mutex<Table>,
}

pernet::declare_key!(Ports);

impl PerNet for Ports {
    fn new() -> Result<Arc<Self>> {
        let table = Table { ports: RBTree::new(), next_id: 0, tickets: RBTree::new() };
        Arc::pin_init(pin_init!(Self { table <- new_mutex!(table) }), GFP_KERNEL)
    }
}

impl Ports {
    pub(super) fn of(net: &Net) -> Result<Arc<Self>> {
        pernet::get(net)
    }

    pub(super) fn is_in_use(&self, port: u16, claim: &Claim) -> bool {
        self.table.lock().is_in_use(port, claim)
    }

    /// The listener that fits a request best. Equals share requests by the peer's address.
    pub(super) fn listener(&self, caller: &Caller) -> Option<Arc<Listener>> {
        let table = self.table.lock();
        let listeners = || {
            let holders = table.holders(caller.local.port()).iter();
            holders
                .filter_map(|holder| Some((holder.claim.fit(caller)?, holder.listener.as_ref()?)))
        };
        let best = listeners().map(|(fit, _)| fit).max()?;
        let equals = || listeners().filter(|&(fit, _)| fit == best).map(|(_, listener)| listener);
        let address = match caller.peer.ip() {
            IpAddr::V4(ip) => ip.to_bits(),
            IpAddr::V6(ip) => ip.to_bits() as u32,
        };
        let hash = (address ^ u32::from(caller.peer.port())).wrapping_mul(0x9e37_79b9) >> 16;
        equals().nth((hash as usize).checked_rem(equals().count())?).cloned()
    }

    /// The interface of the local connection that has this proof, if one is under way.
    pub(super) fn ticket(&self, proof: &[u8; 16]) -> Option<i32> {
        self.table.lock().tickets.get(proof).copied()
    }
}

/// A hold on a port. Accepted sockets share their listener's.
pub(super) struct Binding {
    ports: Arc<Ports>,
    pub(super) port: u16,
    id: u64,
}

impl Binding {
    /// Takes a port, or any free one for port 0.
    pub(super) fn new(net: &Net, port: u16, claim: Claim) -> Result<Arc<Self>> {
        let ports = Ports::of(net)?;
        let mut table = ports.table.lock();
        let port = if port == 0 { table.free_port(net).ok_or(EADDRINUSE)? } else { port };
        if table.is_in_use(port, &claim) {
            return Err(EADDRINUSE);
        }
        let holder = Holder { id: table.next_id, claim, listener: None };
        let id = holder.id;
        table.next_id = id.wrapping_add(1);
        if let Some(holders) = table.ports.get_mut(&port) {
            holders.push(holder, GFP_MAYFAIL)?;
        } else {
            let mut holders = KVec::new();
            holders.push(holder, GFP_MAYFAIL)?;
            table.ports.try_create_and_insert(port, holders, GFP_MAYFAIL)?;
        }
        drop(table);
        Ok(Arc::new(Self { ports, port, id }, GFP_MAYFAIL)?)
    }

    /// Follows a change in the socket's options or address.
    pub(super) fn update(&self, claim: Claim) {
        self.ports.table.lock().holder(self).into_iter().for_each(|holder| holder.claim = claim);
    }

    /// Names the peer, unless a socket that shares the port is connected between the same addresses.
    pub(super) fn connect(&self, claim: Claim) -> Result {
        let mut table = self.ports.table.lock();
        let is_twin = |other: &Claim| (other.address, other.peer) == (claim.address, claim.peer);
        if table
            .holders(self.port)
            .iter()
            .any(|holder| holder.id != self.id && is_twin(&holder.claim))
        {
            return Err(EADDRNOTAVAIL);
        }
        table.holder(self).ok_or(EINVAL)?.claim = claim;
        Ok(())
    }

    /// Has the port's requests given to a listener, unless it conflicts with another.
    pub(super) fn listen(&self, claim: Claim, listener: Arc<Listener>) -> Result {
        let mut table = self.ports.table.lock();
        if table
            .holders(self.port)
            .iter()
            .any(|holder| holder.id != self.id && claim.conflicts_with(holder))
        {
            return Err(EADDRINUSE);
        }
        let holder = table.holder(self).ok_or(EINVAL)?;
        (holder.claim, holder.listener) = (claim, Some(listener));
        Ok(())
    }

    pub(super) fn stop_listening(&self) {
        let listener =
            self.ports.table.lock().holder(self).and_then(|holder| holder.listener.take());
        drop(listener);
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        let mut table = self.ports.table.lock();
        let Some(holders) = table.ports.get_mut(&self.port) else { return };
        holders.retain(|holder| holder.id != self.id);
        if holders.is_empty() {
            table.ports.remove(&self.port);
        }
    }
}

/// The secret by which a local connection's Hello is told from one off the fabric, or from another
/// namespace, that claims a local address.
pub(super) struct Ticket {
    ports: Arc<Ports>,
    proof: [u8; 16],
}

impl Ticket {
    pub(super) fn issue(net: &Net, interface: i32) -> Result<KBox<dyn Credential>> {
        let (ports, proof) = (Ports::of(net)?, random());
        ports.table.lock().tickets.try_create_and_insert(proof, interface, GFP_MAYFAIL)?;
        Ok(KBox::new(Self { ports, proof }, GFP_MAYFAIL)?)
    }
}

impl Credential for Ticket {
    fn purpose(&self) -> Purpose {
        Purpose::Local
    }

    fn proof(&self, _: u32) -> [u8; 16] {
        self.proof
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.ports.table.lock().tickets.remove(&self.proof);
    }
}
