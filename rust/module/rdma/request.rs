// SPDX-License-Identifier: GPL-2.0

//! Deciding whose a request is. The peer chose every byte of its Hello, and programs trust the
//! addresses that they are given, so those are checked against what the transport knows.

use crate::base::namespace::Namespace;
use crate::base::stats::Counter;
use crate::protocol::wire::{Hello, HelloParams, Rejection};
use crate::sys::cm::{Refusal, Request, RequestHandler};
use crate::sys::net::{Net, Netdev};
use core::marker::PhantomData;
use core::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};

impl From<Rejection> for Refusal {
    fn from(rejection: Rejection) -> Self {
        let (private, len) = rejection.private_data();
        Self::Reject(private, len)
    }
}

/// A request's sender, once it is believed.
pub(crate) struct Caller {
    pub(crate) params: HelloParams,
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
    /// The index of the interface that the request counts as having come in on.
    pub(crate) interface: i32,
    pub(crate) netdev: Netdev,
    /// Whether it comes from this namespace.
    pub(crate) is_local: bool,
}

/// A request whose Hello has been parsed, and is not believed yet.
pub(crate) struct ConnectRequest<'a, 'b> {
    pub(crate) cm: &'a mut Request<'b>,
    pub(crate) hello: Hello,
    /// The namespace of the interface that it came in on.
    pub(crate) net: &'a Net,
    pub(crate) netdev: Netdev,
}

/// Who takes the requests of a [`Service`](super::Service), for any namespace.
pub(crate) trait ServiceHandler: 'static {
    /// Runs in the connection manager's callback.
    fn request(request: ConnectRequest<'_, '_>) -> Result<(), Refusal>;
}

/// Parses each request, gives it to a handler, and counts those that are refused.
pub(super) struct Gate<H>(PhantomData<H>);

impl<H: ServiceHandler> RequestHandler for Gate<H> {
    fn request(request: &mut Request<'_>) -> Result<(), Refusal> {
        let hello = Hello::parse(request.private);
        let wanted = hello.map_or(Ipv4Addr::UNSPECIFIED.into(), |hello| hello.destination);
        let (interface, netdev) =
            request.interface(SocketAddr::new(wanted, request.port)).ok_or(Rejection::Unwanted)?;
        let net = interface.net().ok_or(Rejection::Unwanted)?;
        drop(interface);
        let namespace = Namespace::of(&net).map_err(|_| Rejection::Unwanted)?;
        let outcome = match hello {
            Ok(hello) => H::request(ConnectRequest { cm: request, hello, net: &net, netdev }),
            Err(_) => {
                namespace.stats.count(Counter::ProtocolErrors);
                Err(Rejection::Unwanted.into())
            }
        };
        outcome.inspect_err(|refusal| {
            namespace.stats.count(match refusal {
                Refusal::Reject(..) => Counter::RejectedRequests,
                Refusal::Ignore => Counter::DroppedRequests,
            })
        })
    }
}

impl ConnectRequest<'_, '_> {
    /// Whether a Hello from the fabric has the addresses that its request travelled between.
    /// InfiniBand has none to compare, so there the source must at least lie behind the interface
    /// that it came by.
    pub(crate) fn is_plausible(&self) -> bool {
        let (net, source, destination) = (self.net, self.hello.source.ip(), self.hello.destination);
        let is_unicast =
            |ip: IpAddr| !(ip.is_loopback() || ip.is_unspecified() || ip.is_multicast());
        // Link-local addresses need be unique only on their link, and have no route to tell which.
        let is_behind =
            || is_link_local(source) || net.reaches(self.netdev.interface, destination, source);
        let travelled = match self.cm.addresses {
            Some(addresses) => addresses == (source, destination),
            None => net.has_address(destination) && is_behind(),
        };
        // Our own connections to our own addresses carry a proof instead.
        let is_foreign = is_link_local(source) || !net.has_address(source);
        is_unicast(source) && is_unicast(destination) && travelled && is_foreign
    }

    /// Its sender, as one who calls `port` and counts as having come in on `interface`.
    pub(crate) fn caller(&self, port: u16, interface: i32, is_local: bool) -> Caller {
        let Hello { params, source, destination } = self.hello;
        let (local, peer) =
            (scoped(destination, port, interface), scoped(source.ip(), source.port(), interface));
        Caller { params, local, peer, interface, netdev: self.netdev, is_local }
    }
}

fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// An address with the scope that a link-local one needs, and with none otherwise.
pub(crate) fn scoped(ip: IpAddr, port: u16, interface: i32) -> SocketAddr {
    match ip {
        IpAddr::V6(v6) if is_link_local(ip) => {
            SocketAddrV6::new(v6, port, 0, interface as u32).into()
        }
        _ => SocketAddr::new(ip, port),
    }
}
