//! `sdp check`: goes the way that a connection goes, and stops at the first step that fails.

mod peer;

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::os::fd::AsFd;

use anyhow::Result;
use nix::errno::Errno;
use sdp_policy::{ulp, Level, Settings};
use socket2::{Domain, Socket, Type};

use crate::fabric::{self, Interface, Port};
use crate::{devices, installation, reason};
pub use peer::Peer;

/// Why a step failed, and what to do about it.
struct Fault {
    cause: String,
    cure: String,
}

fn fault<T>(cause: impl Into<String>, cure: impl Into<String>) -> Result<T, Fault> {
    Err(Fault { cause: cause.into(), cure: cure.into() })
}

/// What a step found, in words and for the next step.
type Step<T> = Result<(String, T), Fault>;

/// Returns whether every step passed.
pub fn check(peer: Option<&Peer>) -> Result<bool> {
    let passed = walk(peer).is_some();
    // Neither stops a connection that has been asked for, but either can stop the asking.
    let complaints = Settings::load(|name| std::env::var_os(name)).complaints.into_iter();
    let errors = complaints.filter(|(level, _)| *level == Level::Error).map(|(_, text)| text);
    for note in installation::library().err().map(|e| format!("{e:#}")).into_iter().chain(errors) {
        writeln!(io::stdout(), "note  {note}")?;
    }
    Ok(passed)
}

fn walk(peer: Option<&Peer>) -> Option<()> {
    step("module", module())?;
    let interfaces = fabric::interfaces();
    let ports = step("device", device(&interfaces))?;
    step("address", address(&ports, &interfaces))?;
    let Some(peer) = peer else { return Some(()) };
    let destination = step("route", route(peer, &ports, &interfaces))?;
    step("peer", peer::probe(destination))
}

fn step<T>(name: &str, outcome: Step<T>) -> Option<T> {
    let (line, found) = match outcome {
        Ok((words, found)) => (format!("ok    {name:8} {words}"), Some(found)),
        Err(Fault { cause, cure }) => {
            (format!("FAIL  {name:8} {cause}\n      {:8} {cure}", "cure"), None)
        }
    };
    // The exit status still tells, if the words cannot.
    let _ = writeln!(io::stdout(), "{line}");
    found
}

/// Asks for the upgrade as a program would, which for root also loads an installed module.
pub fn try_module() -> Result<(), Errno> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None);
    ulp::attach(socket.map_err(|e| Errno::from_raw(e.raw_os_error().unwrap_or(0)))?.as_fd())
}

fn module() -> Step<()> {
    match try_module() {
        Ok(()) if matches!(installation::parameter("upgrade").as_deref(), Some("0" | "N")) => {
            let (_, cause, cure) = reason::explain(sdp_abi::SDP_REASON_DISABLED);
            fault(cause, cure)
        }
        Ok(()) => Ok(("loaded, and taking upgrades".into(), ())),
        Err(Errno::ENOENT) => fault(installation::NO_MODULE, installation::MODULE_CURE),
        Err(error) => fault(
            format!("a TCP socket cannot ask for the upgrade: {}", error.desc()),
            "allow socket() and setsockopt(TCP_ULP) in this sandbox or security policy",
        ),
    }
}

/// Finds the active RDMA ports that this namespace has an interface for.
fn device(interfaces: &[Interface]) -> Step<Vec<Port>> {
    let is_here = |port: &Port| interfaces.iter().any(|interface| port.serves(interface));
    let (active, down): (Vec<_>, _) =
        fabric::ports().into_iter().filter(is_here).partition(|port| port.active);
    let devices = devices::read().unwrap_or_default();
    let is_drained = |port: &Port| devices.iter().any(|it| it.name == port.device && it.is_drained);
    let refusal = |port: &Port| devices.iter().find(|it| it.name == port.device)?.explain_refusal();
    let (refused, active): (Vec<_>, Vec<_>) =
        active.into_iter().partition(|it| refusal(it).is_some());
    if let Some((cause, cure)) = refused.first().filter(|_| active.is_empty()).and_then(refusal) {
        return fault(cause, cure);
    }
    match (&active[..], &down[..]) {
        ([port, ..], _) if active.iter().all(is_drained) => {
            fault(format!("{port} is drained"), format!("run `sdp resume {}`", port.device))
        }
        ([port, ..], _) if active.iter().all(Port::is_broken) => fault(
            format!("{port} can make no connection, since its management queue pair has failed"),
            port.replacement().map_or("reload its driver".into(), |it| format!("run `{it}`")),
        ),
        ([], []) => fault(
            "no interface of this network namespace has an RDMA device",
            "load the card's driver (and ib_ipoib on InfiniBand), or make a software device: \
             `rdma link add rxe0 type rxe netdev INTERFACE`",
        ),
        ([], [port, ..]) => fault(
            format!("{port} is down"),
            format!(
                "run `ip link set {} up`; check the cable and, on InfiniBand, the subnet manager",
                port.interfaces[0]
            ),
        ),
        _ => Ok((list(&active), active)),
    }
}

fn address(ports: &[Port], interfaces: &[Interface]) -> Step<()> {
    let served = interfaces.iter().filter(|i| ports.iter().any(|port| port.serves(i)));
    let usable = |address: &&IpAddr| !matches!(address, IpAddr::V6(a) if a.is_unicast_link_local());
    let addresses: Vec<_> = served
        .flat_map(|i| i.addresses.iter().filter(usable).map(move |a| format!("{a} on {}", i.name)))
        .collect();
    if addresses.is_empty() {
        return fault(
            format!("no IP address is on {}", list(ports)),
            format!("run `ip address add ADDRESS/PREFIX dev {}`", ports[0].interfaces[0]),
        );
    }
    Ok((list(&addresses), ()))
}

/// Finds the first of the peer's addresses that is reached through an RDMA port.
fn route(peer: &Peer, ports: &[Port], interfaces: &[Interface]) -> Step<SocketAddr> {
    let unknown = |why: &dyn std::fmt::Display| {
        fault(
            format!("cannot resolve {}: {why}", peer.host),
            "correct the name, or give an address",
        )
    };
    let candidates = match (peer.host.as_str(), peer.port).to_socket_addrs() {
        Ok(candidates) => candidates,
        Err(error) => return unknown(&error),
    };
    let routes = candidates.map(|destination| route_to(destination, ports, interfaces));
    let best = routes.reduce(|best, next| if best.is_err() && next.is_ok() { next } else { best });
    best.unwrap_or_else(|| unknown(&"it has no address"))
}

fn route_to(destination: SocketAddr, ports: &[Port], interfaces: &[Interface]) -> Step<SocketAddr> {
    let (host, wanted) = (destination.ip(), &ports[0].interfaces[0]);
    let source = match source_for(destination) {
        Ok(source) => source,
        Err(error) => {
            let cure = format!("add a route to it, as in `ip route add {host} dev {wanted}`");
            return fault(format!("no route to {host}: {error}"), cure);
        }
    };
    if source.is_loopback() || source == host.to_canonical() {
        return Ok((format!("{host} is this host, which auto mode leaves on TCP"), destination));
    }
    let interface = interfaces.iter().find(|interface| interface.addresses.contains(&source));
    let name = interface.map_or("an unknown interface", |interface| &interface.name);
    match ports.iter().find(|port| interface.is_some_and(|interface| port.serves(interface))) {
        Some(port) => Ok((format!("to {host} from {source} through {port}"), destination)),
        None => fault(
            format!("{host} is reached from {source} on {name}, which has no active RDMA device"),
            format!("use the peer's address on the RDMA network, or route it through {wanted}"),
        ),
    }
}

/// The address that the kernel would send from. Connecting a UDP socket sends nothing.
fn source_for(destination: SocketAddr) -> io::Result<IpAddr> {
    let any: IpAddr = match destination {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(destination)?;
    Ok(socket.local_addr()?.ip().to_canonical())
}

fn list(items: &[impl ToString]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}
