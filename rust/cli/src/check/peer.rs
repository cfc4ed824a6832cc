//! The last step of `sdp check`: a connection to the peer.

use std::ffi::c_int;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::str::FromStr;
use std::time::Duration;

use sdp_abi::{SDP_MODE_NATIVE, SDP_MODE_STRICT, SDP_REASON_NONE, SDP_REASON_YOUNG};
use sdp_policy::ulp;
use socket2::{Domain, Socket, Type};

use super::{fault, Step};
use crate::reason;

/// How long a connection may take. The module gives up on a silent peer sooner.
const CONNECT_LIMIT: Duration = Duration::from_secs(15);

/// `HOST:PORT`, with an IPv6 address in brackets.
#[derive(Clone)]
pub struct Peer {
    pub host: String,
    pub port: u16,
}

impl FromStr for Peer {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "write HOST:PORT, as in 192.0.2.2:6379 or [2001:db8::2]:6379";
        let (host, port) = text.rsplit_once(':').ok_or(FORM)?;
        let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(ipv6) => ipv6,
            None if host.is_empty() || host.contains([':', '[']) => return Err(FORM),
            None => host,
        };
        let port = port.parse().ok().filter(|&port| port != 0);
        Ok(Self { host: host.into(), port: port.ok_or("the port is a number from 1 to 65535")? })
    }
}

/// Connects in strict mode, so that success proves the whole upgrade.
pub(super) fn probe(address: SocketAddr) -> Step<()> {
    let (error, reason) = match connect(address, SDP_MODE_STRICT) {
        Ok(()) => return Ok((format!("a connection to {address} moved onto RDMA"), ())),
        Err(failure) => failure,
    };
    if !matches!(reason, SDP_REASON_NONE | SDP_REASON_YOUNG) {
        let (word, cause, cure) = reason::explain(reason);
        return fault(format!("{cause} ({word})"), cure);
    }
    if error.kind() != io::ErrorKind::ConnectionRefused {
        return fault(
            format!("no TCP connection to {address}: {error}"),
            "check that the peer is up, and that no firewall blocks this TCP port",
        );
    }
    match connect(address, SDP_MODE_NATIVE) {
        Ok(()) => {
            Ok((format!("{address} takes native SDP alone: use --mode native, or a rule"), ()))
        }
        Err(_) => fault(
            format!("{address} refuses connections"),
            "start the server there with `sdp run`, and let its TCP port through the firewall",
        ),
    }
}

/// A failure comes with the module's reason for it.
fn connect(address: SocketAddr, mode: c_int) -> Result<(), (io::Error, c_int)> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)
        .map_err(|error| (error, SDP_REASON_NONE))?;
    let attempt = || {
        ulp::attach(socket.as_fd())?;
        ulp::set_mode(socket.as_fd(), mode)?;
        socket.connect_timeout(&address.into(), CONNECT_LIMIT)
    };
    attempt().map_err(|error| (error, ulp::reason(socket.as_fd()).unwrap_or(SDP_REASON_NONE)))
}
