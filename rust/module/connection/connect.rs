// SPDX-License-Identifier: GPL-2.0

//! Starting a connection, from either side, and the ways in which that fails.

use super::inbox::{Note, Notes};
use super::life::{CmState, Life};
use super::{Connection, CONNECTIONS};
use crate::base::params;
use crate::base::stats::Counter;
use crate::protocol::wire::{Purpose, Rejection};
use crate::rdma::link::Way;
use crate::rdma::{scoped, transport_port, Caller, DeviceRegistration, Devices, UPGRADE_PORT};
use crate::sys::cm::{Request, Resolver};
use crate::sys::net::{Net, Netdev};
use crate::sys::prelude::*;
use crate::sys::verbs::Device;
use core::net::{IpAddr, SocketAddr};
use core::sync::atomic::Ordering;
use kernel::sync::aref::ARef;
use kernel::sync::Arc;

/// The most interfaces that are searched for a device to carry a local connection.
const MAX_CARRIERS: usize = 256;
/// The most queue pairs that one connection tries, while each is stale or its port is taken.
const MAX_ATTEMPTS: u8 = 16;

/// Why a handshake failed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ConnectError {
    /// The address or the route could not be resolved.
    Unresolved(Error),
    /// The peer refused, and said why unless nothing listens there.
    Refused(Option<Rejection>),
    /// The peer takes our queue pair for one that our device had before it was restarted.
    Stale,
    Silent,
    /// The peer's HelloAck is not one.
    Malformed,
    /// Something failed on this side.
    Broken(Error),
    Aborted,
    DeviceRemoved,
}

impl ConnectError {
    pub(crate) fn error(self) -> Error {
        match self {
            // As for TCP, when ARP gets no answer.
            Self::Unresolved(ETIMEDOUT | ENODATA) => EHOSTUNREACH,
            Self::Unresolved(error) | Self::Broken(error) => error,
            Self::Refused(_) | Self::Stale => ECONNREFUSED,
            Self::Silent => ETIMEDOUT,
            Self::Malformed | Self::Aborted => ECONNRESET,
            Self::DeviceRemoved => ENETRESET,
        }
    }
}

impl From<Error> for ConnectError {
    fn from(error: Error) -> Self {
        Self::Broken(error)
    }
}

/// Whom to connect to.
pub(crate) struct ConnectParams {
    /// The addresses that the Hello names.
    pub(crate) source: SocketAddr,
    pub(crate) destination: SocketAddr,
    /// The interface that link-local addresses belong to.
    pub(crate) interface: i32,
    pub(crate) traffic_class: u8,
    /// Whether the destination is this namespace.
    pub(crate) is_local: bool,
    /// Whether the socket can do without RDMA.
    pub(crate) is_optional: bool,
    pub(crate) credential: Option<KBox<dyn Credential>>,
}

/// A connect that is under way.
pub(super) struct Attempt {
    pub(super) request: ConnectParams,
    net: ARef<Net>,
    number: u8,
}

impl Attempt {
    /// Whether it may begin. An upgrade waits until its socket has traced its own packets.
    pub(super) fn is_admitted(&self, notes: Notes) -> bool {
        !self.request.is_upgrade() || self.number > 1 || notes.has(Note::Admitted)
    }
}

/// What a connection is for, with the means to prove it. One from the fabric to a native listener
/// has none.
pub(crate) trait Credential: Send {
    fn purpose(&self) -> Purpose;

    /// The proof for our Hello or HelloAck, which is sent from this queue pair.
    fn proof(&self, queue_pair: u32) -> [u8; 16];

    /// Whether to believe a HelloAck from this queue pair.
    fn verifies(&self, _queue_pair: u32, _proof: Option<&[u8; 16]>) -> bool {
        true
    }
}

impl ConnectParams {
    fn is_upgrade(&self) -> bool {
        matches!(self.credential.as_ref().map(|it| it.purpose()), Some(Purpose::Upgrade(_)))
    }

    /// The SDP port that the request goes to.
    pub(super) fn port(&self) -> u16 {
        if self.is_upgrade() {
            UPGRADE_PORT
        } else {
            self.destination.port()
        }
    }
}

impl Connection {
    /// Starts connecting, if the caller `allows` the interface. Fails with `ENODEV` if no RDMA
    /// device has the source address.
    pub(crate) fn connect(
        self: &Arc<Self>,
        net: &Net,
        request: ConnectParams,
        allows: impl FnOnce(Netdev) -> Result,
    ) -> Result {
        let (resolver, target) = self.find_device(net, &request)?;
        let netdev = resolver.netdev(net)?;
        allows(netdev)?;
        if params::INFINIBAND_ONLY.get() != 0 && !resolver.is_infiniband() {
            return Err(ENETUNREACH);
        }
        let registration = Devices::join(resolver.device(), self.clone(), request.is_optional)?;
        if registration.device.quirks().uses_kernel_tcp && !net.is_initial() {
            return Err(ENODEV);
        }
        self.count(Counter::Connects);
        let peer = request.destination.ip();
        let attempt = Attempt { request, net: net.into(), number: 1 };
        self.start(registration, (netdev, peer), CmState::Bound { resolver, attempt, target });
        Ok(())
    }

    /// Begins again, which gets the connection another queue pair and another port of rdma_cm's.
    pub(super) fn reconnect(
        self: &Arc<Self>,
        attempt: Attempt,
        device: &Device,
    ) -> Result<CmState, ConnectError> {
        let (resolver, target) = self.find_device(&attempt.net, &attempt.request)?;
        if attempt.number == MAX_ATTEMPTS || resolver.device() != device.id() {
            return Err(ConnectError::Stale);
        }
        let attempt = Attempt { number: attempt.number.saturating_add(1), ..attempt };
        Ok(CmState::Bound { resolver, attempt, target })
    }

    /// Binds a resolver, and returns it with the address that it is to resolve. A local connection
    /// goes from some device's own address to the same, since loopback belongs to no device.
    fn find_device(
        self: &Arc<Self>,
        net: &Net,
        request: &ConnectParams,
    ) -> Result<(Resolver<Self>, SocketAddr)> {
        let bind = |from: IpAddr, to: IpAddr, interface: i32| {
            let resolver = Resolver::new(net, self.clone(), scoped(from, 0, interface))?;
            Devices::check(resolver.device())?;
            Ok((resolver, scoped(to, transport_port(request.port()), interface)))
        };
        if !request.is_local {
            return bind(request.source.ip(), request.destination.ip(), request.interface);
        }
        let interfaces =
            net.interfaces().filter(|interface| interface.is_usable()).take(MAX_CARRIERS);
        let carriers = interfaces.flat_map(|interface| {
            let index = interface.index();
            interface.addresses().map(move |ip| (ip, index))
        });
        let mut attempts = carriers.map(|(ip, interface)| bind(ip, ip, interface));
        attempts
            .find(|attempt| !matches!(attempt, Err(ENODEV | EADDRNOTAVAIL)))
            .unwrap_or(Err(ENODEV))
    }

    /// Takes a request over. It waits, without a queue pair, for [`Connection::admit`]. It
    /// `is_optional` if both ends can do without RDMA.
    pub(crate) fn answer(
        self: &Arc<Self>,
        request: &mut Request<'_>,
        caller: &Caller,
        credential: Option<KBox<dyn Credential>>,
        is_optional: bool,
    ) -> Result {
        let registration = Devices::join(request.device, self.clone(), is_optional)?;
        let cm_id = request.adopt(self.clone(), &registration.device)?;
        self.start(
            registration,
            (caller.netdev, caller.peer.ip()),
            CmState::Parked { cm_id, peer: caller.params, credential },
        );
        Ok(())
    }

    fn start(
        self: &Arc<Self>,
        registration: DeviceRegistration,
        (netdev, peer): (Netdev, IpAddr),
        stage: CmState,
    ) {
        let (device, is_iwarp) = (registration.device.id(), registration.device.is_iwarp());
        self.way.populate(Way { device, is_iwarp, netdev, peer });
        CONNECTIONS.fetch_add(1, Ordering::Relaxed);
        self.count(Counter::Connections);
        self.mail(|mail| mail.start = Some(Life { stage, registration: Some(registration) }));
    }
}
