// SPDX-License-Identifier: GPL-2.0

//! Deciding whose a request is. The peer chose every byte of its Hello, and programs trust the
//! addresses that they are given, so those are checked against what the transport knows.

use super::{transport_port, UPGRADE_PORT};
use crate::namespace::Namespace;
use crate::protocol::wire::{Greeting, Hello, Marker, Purpose};
use crate::stats::Counter;
use crate::sys::cm::{Refusal, Request, RequestHandler};
use crate::sys::net::{Net, Netdev};
use core::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};

/// Why we refuse a request, as our peers are told.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rejection {
    /// Nothing here wants it.
    Unwanted = 1,
    /// We lack the memory or the queue pair.
    NoResources = 2,
    /// The TCP connection that it names has not finished its handshake here.
    TryAgain = 3,
    /// On this side its packets are under IPsec, or take another way than RDMA would.
    Secured = 4,
    Diverted = 5,
}

impl Rejection {
    const MAGIC: [u8; 3] = *b"SDP";

    /// Reads a refusal's private data. Any other peer's says only that it refused.
    pub(crate) fn parse(private: &[u8]) -> Self {
        match private.strip_prefix(&Self::MAGIC) {
            Some([2, ..]) => Self::NoResources,
            Some([3, ..]) => Self::TryAgain,
            Some([4, ..]) => Self::Secured,
            Some([5, ..]) => Self::Diverted,
            _ => Self::Unwanted,
        }
    }

    pub(crate) fn private_data(self) -> [u8; 4] {
        let [a, b, c] = Self::MAGIC;
        [a, b, c, self as u8]
    }
}

impl From<Rejection> for Refusal {
    fn from(rejection: Rejection) -> Self {
        Self::Reject(rejection.private_data())
    }
}

/// A request's sender, once it is believed.
pub(crate) struct Caller {
    pub(crate) greeting: Greeting,
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
    /// The index of the interface that the request counts as having come in on.
    pub(crate) interface: i32,
    pub(crate) netdev: Netdev,
    /// Whether it comes from this namespace.
    pub(crate) is_local: bool,
}

/// Takes every request, for any port and namespace.
pub(super) struct Gate;

impl RequestHandler for Gate {
    fn request(request: &mut Request<'_>) -> Result<(), Refusal> {
        let hello = Hello::parse(request.private);
        let wanted = hello.map_or(Ipv4Addr::UNSPECIFIED.into(), |hello| hello.destination);
        let (interface, netdev) =
            request.interface(SocketAddr::new(wanted, request.port)).ok_or(Rejection::Unwanted)?;
        let net = interface.net().ok_or(Rejection::Unwanted)?;
        drop(interface);
        let namespace = Namespace::of(&net).map_err(|_| Rejection::Unwanted)?;
        let outcome = match hello {
            Ok(hello) => admit(request, &hello, &net, &namespace, netdev),
            Err(_) => {
                namespace.stats.count(Counter::ProtocolErrors);
                Err(Rejection::Unwanted.into())
            }
        };
        outcome.inspect_err(|refusal| {
            namespace.stats.count(match refusal {
                Refusal::Reject(_) => Counter::RejectedRequests,
                Refusal::Ignore => Counter::DroppedRequests,
            })
        })
    }
}

fn admit(
    request: &mut Request<'_>,
    hello: &Hello,
    net: &Net,
    namespace: &Namespace,
    netdev: Netdev,
) -> Result<(), Refusal> {
    let (greeting, interface) = (hello.greeting, netdev.interface);
    let (believed, interface, is_local) = match greeting.marker {
        Some(Marker { purpose: Purpose::Local, proof, .. }) => {
            let ticket = namespace.ports.ticket(&proof).filter(|_| request.is_looped);
            (ticket.is_some(), ticket.unwrap_or(0), true)
        }
        Some(Marker { purpose: Purpose::Upgrade(port), proof, .. }) => {
            // A local connection may have come by way of any device.
            let is_ours = |ip: IpAddr| ip.is_loopback() || net.has_address(ip);
            let is_local =
                request.is_looped && is_ours(hello.source.ip()) && is_ours(hello.destination);
            let service =
                if request.is_iwarp() { transport_port(UPGRADE_PORT) } else { UPGRADE_PORT };
            if request.port != service
                || !(is_local || is_plausible(request, hello, net, interface))
            {
                return Err(Rejection::Unwanted.into());
            }
            let local = SocketAddr::new(hello.destination, port);
            let caller =
                Caller { greeting, local, peer: hello.source, interface, netdev, is_local };
            return Ok(crate::upgrade::claim(request, net, &caller, &proof)?);
        }
        _ => (is_plausible(request, hello, net, interface), interface, false),
    };
    let caller = Caller {
        greeting,
        local: scoped(SocketAddr::new(hello.destination, request.port), interface),
        peer: scoped(hello.source, interface),
        interface,
        netdev,
        is_local,
    };
    let listener =
        namespace.ports.listener(&caller).filter(|_| believed).ok_or(Rejection::Unwanted)?;
    listener.offer(request, caller)
}

/// Whether a Hello from the fabric has the addresses that its request travelled between. InfiniBand
/// has none to compare, so there the source must at least lie behind the interface that it came by.
fn is_plausible(request: &Request<'_>, hello: &Hello, net: &Net, interface: i32) -> bool {
    let (source, destination) = (hello.source.ip(), hello.destination);
    let is_unicast = |ip: IpAddr| !(ip.is_loopback() || ip.is_unspecified() || ip.is_multicast());
    // Link-local addresses need be unique only on their link, and have no route to tell which.
    let is_behind = || is_link_local(source) || net.interface_towards(source) == Some(interface);
    let travelled = match request.addresses {
        Some(addresses) => addresses == (source, destination),
        None => net.has_address(destination) && is_behind(),
    };
    // Our own connections to our own addresses carry a ticket instead.
    let is_foreign = is_link_local(source) || !net.has_address(source);
    is_unicast(source) && is_unicast(destination) && travelled && is_foreign
}

fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

fn scoped(address: SocketAddr, interface: i32) -> SocketAddr {
    match address {
        SocketAddr::V6(v6) if is_link_local(address.ip()) => {
            SocketAddrV6::new(*v6.ip(), v6.port(), 0, interface as u32).into()
        }
        _ => address,
    }
}
