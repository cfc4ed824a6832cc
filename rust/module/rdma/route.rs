// SPDX-License-Identifier: GPL-2.0

//! Whether RDMA would take the way that the administrator has chosen for a socket's packets.
//!
//! RDMA knows nothing of marks, users, ports, IPsec or tunnels. So it may stand in for a flow only
//! if that flow's own packets leave by RDMA's interface, as they are, for the neighbour that RDMA
//! would choose. [`check`] asks the routing tables. Netfilter and traffic control can overrule
//! those, so a [`Trace`] also watches a real packet leave.

use crate::base::owner::{Owner, Resource, Share};
use crate::protocol::{Instant, Span};
use crate::sys::abi::*;
use crate::sys::net::{Interface, Netdev};
use crate::sys::prelude::*;
use crate::sys::socket::route::{Flow, NextHop, Route};
use crate::sys::socket::tap::{Capture, Tap};
use crate::sys::socket::Sock;

/// How long a packet may take to reach its driver.
const TRACE_LIMIT: Span = Span::seconds(3);
const FIRST_PAUSE: Span = Span::millis(2);

/// Why RDMA must not stand in for a flow.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Detour {
    /// It is under IPsec.
    Secured,
    /// It takes a tunnel, NAT, another interface or another neighbour.
    Diverted,
    /// No packet has left, because its next hop does not answer.
    Unresolved,
}

/// The way that a flow and RDMA share.
#[derive(Clone, Copy)]
pub(crate) struct Passage {
    /// Of its IP packets.
    pub(crate) mtu: usize,
    /// `None` if it stays within the namespace.
    exit: Option<Exit>,
}

#[derive(Clone, Copy)]
struct Exit {
    interface: i32,
    /// The interface's VRF, or 0.
    master: i32,
    /// The next hop's, on Ethernet.
    link_address: Option<[u8; 6]>,
}

impl Passage {
    pub(crate) fn is_local(&self) -> bool {
        self.exit.is_none()
    }

    /// Fails unless the peer's packets, which came in on an interface, take it too. That is 0 if
    /// it is not known yet: TCP does not note it for a packet that finds the socket locked.
    pub(crate) fn check_arrival(&self, interface: i32) -> Result<(), Detour> {
        require(self.exit.is_none_or(|exit| [0, exit.interface, exit.master].contains(&interface)))
    }

    fn check_capture(&self, capture: Capture) -> Result<(), Detour> {
        if capture.is_secured {
            return Err(Detour::Secured);
        }
        require(self.exit.is_some_and(|exit| {
            capture.interface == exit.interface
                && exit.link_address.is_none_or(|address| address == capture.link_address)
        }))
    }
}

fn require(condition: bool) -> Result<(), Detour> {
    condition.then_some(()).ok_or(Detour::Diverted)
}

/// A socket's route, if that is no tunnel in itself.
fn own_route(sock: &Sock, flow: &Flow) -> Result<Route, Detour> {
    let route = Route::of_socket(sock, flow).map_err(|_| Detour::Diverted)?;
    if route.is_secured() {
        return Err(Detour::Secured);
    }
    require(!route.is_encapsulated()).map(|()| route)
}

/// RDMA's interface, if RDMA bypasses nothing that it or those beneath it do.
fn open_netdev(sock: &Sock, netdev: Netdev) -> Result<Interface, Detour> {
    let interface = sock.net().interface(netdev.interface);
    interface
        .filter(|interface| netdev.is_port || interface.is_transparent())
        .ok_or(Detour::Diverted)
}

/// The next hop of a route, if the packets of an anonymous flow would go there too.
fn common_hop(sock: &Sock, own: &Route, anonymous: &Flow) -> Result<NextHop, Detour> {
    let other =
        Route::without_socket(sock.net(), anonymous).ok().and_then(|route| route.next_hop());
    let hops = own.next_hop().zip(other).filter(|(own, other)| own.id == other.id);
    hops.map(|(own, _)| own).ok_or(Detour::Diverted)
}

/// Asks the routing tables whether a flow goes RDMA's way.
pub(crate) fn check(sock: &Sock, flow: &Flow, netdev: Netdev) -> Result<Passage, Detour> {
    let own = own_route(sock, flow)?;
    let mtu = own.mtu() as usize;
    if own.is_local() {
        return Ok(Passage { mtu, exit: None });
    }
    require(own.interface() == netdev.interface)?;
    let interface = open_netdev(sock, netdev)?;
    // The RDMA core goes by the addresses and the interface alone.
    let hop = common_hop(sock, &own, &flow.bare(netdev.interface))?;
    let link_address = interface.has_neighbours().then_some(hop.address);
    Ok(Passage {
        mtu,
        exit: Some(Exit { interface: netdev.interface, master: interface.master(), link_address }),
    })
}

/// The same for a native socket, which has no packets of its own. Its address chooses the device,
/// so among ordinary interfaces it need not take the one that TCP would. But it must not evade a
/// tunnel, a VRF, or a choice that was made for its mark, its user, its class or its ports.
pub(crate) fn check_native(sock: &Sock, flow: &Flow, netdev: Netdev) -> Result<(), Detour> {
    let own = own_route(sock, flow)?;
    if own.is_local() {
        return Ok(());
    }
    let interface = open_netdev(sock, netdev)?;
    let is_alike =
        |other: Interface| other.is_transparent() && other.master() == interface.master();
    require(
        own.interface() == netdev.interface
            || sock.net().interface(own.interface()).is_some_and(is_alike),
    )?;
    require([0, netdev.interface, interface.master()].contains(&flow.interface))?;
    if common_hop(sock, &own, &flow.bare(netdev.interface)).is_ok() {
        return Ok(());
    }
    // Without rules, ports only pick among equal paths, of which RDMA may take any.
    let anonymous = if sock.net().has_routing_rules() { flow.bare(flow.interface) } else { *flow };
    common_hop(sock, &own, &Flow { traffic_class: 0, ..anonymous }).map(drop)
}

/// Whether an option has a say in a stream's route.
pub(crate) fn steers(level: u32, name: u32) -> bool {
    matches!(
        (level, name),
        (SOL_SOCKET, SO_MARK | SO_BINDTODEVICE | SO_BINDTOIFINDEX | SO_DONTROUTE)
            | (SOL_IP, IP_TOS)
            | (SOL_IPV6, IPV6_TCLASS)
    )
}

/// Sets such an option. If that leads the socket off RDMA's way and it cannot `give_way`, the
/// option is taken back, with the error of that.
pub(crate) fn steer(
    sock: &Sock,
    set: impl FnOnce() -> Result,
    check: impl Fn() -> Result<(), Detour>,
    give_way: impl FnOnce(Detour) -> Result,
) -> Result {
    let (former, was_on_route) = (sock.route_options(), check().is_ok());
    set()?;
    match check() {
        Err(detour) if was_on_route => give_way(detour).or_else(|error| {
            sock.lock()?.set_route_options(former);
            Err(error)
        }),
        _ => Ok(()),
    }
}

/// What a [`Trace`] has found.
pub(crate) enum Finding {
    Shared(Passage),
    /// The packet has yet to leave. Look again at this time.
    Later(Instant),
}

/// Finds out where a flow's packets really go.
pub(crate) struct Trace {
    since: Instant,
    /// Kept from one look to the next, if the user has a share of those.
    tap: Option<(Tap, Share)>,
    /// Whether the last look found that a packet had left as something else.
    is_suspect: bool,
}

impl Trace {
    pub(crate) fn new(now: Instant) -> Self {
        Self { since: now, tap: None, is_suspect: false }
    }

    /// Unless a packet has been seen, it has `provoke` send one. Most leave before that returns.
    pub(crate) fn look(
        &mut self,
        (sock, owner): (&Sock, &Owner),
        (flow, netdev): (&Flow, Netdev),
        now: Instant,
        provoke: impl FnOnce(),
    ) -> Result<Finding, Detour> {
        let passage = check(sock, flow, netdev)?;
        if passage.is_local() {
            return Ok(Finding::Shared(passage));
        }
        let (kept, share) = self.tap.take().unzip();
        let tap = kept.or_else(|| owner.charge(|| Tap::new(sock, flow)).ok());
        let capture = tap.as_ref().and_then(|tap| {
            tap.capture().or_else(|| {
                provoke();
                tap.capture()
            })
        });
        if let Some(capture) = capture {
            require(!tap.as_ref().is_some_and(Tap::was_redirected))?;
            // The next hop's address may have become known since the check.
            let again = |_| check(sock, flow, netdev)?.check_capture(capture);
            passage.check_capture(capture).or_else(again)?;
            return Ok(Finding::Shared(passage));
        }
        // A stream has one flow, so its other packets were encrypted or translated. One that was
        // merely on its way past the tap has been seen by the next look.
        let is_suspect =
            flow.protocol == IPPROTO_TCP as u8 && tap.as_ref().is_some_and(Tap::has_seen_mismatch);
        let waited = now.since(self.since);
        if core::mem::replace(&mut self.is_suspect, is_suspect) && is_suspect {
            let is_secured = tap.as_ref().is_some_and(Tap::has_seen_ipsec);
            return Err(if is_secured { Detour::Secured } else { Detour::Diverted });
        }
        if waited >= TRACE_LIMIT {
            let is_unknown = passage.exit.is_some_and(|exit| exit.link_address == Some([0; 6]));
            return Err(if is_unknown { Detour::Unresolved } else { Detour::Diverted });
        }
        self.tap = tap.zip(share.or_else(|| owner.claim(Resource::Tap).ok()));
        Ok(Finding::Later(now.after(waited.max(FIRST_PAUSE))))
    }
}
