//! The last step of `sdp check`: a connection to the peer.

use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::str::FromStr;
use std::thread;
use std::time::{Duration, Instant};

use sdp_abi::*;
use sdp_policy::ulp;
use socket2::{Domain, Socket, Type};

use super::{fault, Step};
use crate::reason;

/// How long a connection may take. The module gives up on a silent peer sooner.
const CONNECT_LIMIT: Duration = Duration::from_secs(15);
/// How long its move may take, with each of the module's own limits in turn.
const MOVE_LIMIT: Duration = Duration::from_secs(30);
const REFUSAL_PAUSES: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(1)];
const PAUSE: Duration = Duration::from_millis(10);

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

/// Connects in auto mode and asks for the move, which any server that has the module can follow,
/// whoever speaks first.
pub(super) fn probe(address: SocketAddr) -> Step<()> {
    let error = match connect(address, SDP_MODE_AUTO) {
        Ok(socket) => return judge(&socket, address),
        Err(error) => error,
    };
    if error.kind() != io::ErrorKind::ConnectionRefused {
        return fault(
            format!("no TCP connection to {address}: {error}"),
            "check that the peer is up, and that no firewall blocks this TCP port",
        );
    }
    match connect(address, SDP_MODE_NATIVE) {
        Ok(_) => {
            Ok((format!("{address} takes native SDP alone: use --mode native, or a rule"), ()))
        }
        Err(_) => fault(
            format!("{address} refuses connections"),
            "start the server there, and let its TCP port through the firewall",
        ),
    }
}

fn connect(address: SocketAddr, mode: c_int) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    ulp::attach(socket.as_fd())?;
    ulp::set_mode(socket.as_fd(), mode)?;
    socket.connect_timeout(&address.into(), CONNECT_LIMIT).map(|()| socket)
}

/// Asks for the move, and returns the reason why the stream is on TCP once that is settled.
fn try_move(socket: &Socket) -> c_int {
    // If it cannot even be asked for, the reason says why.
    let (_, began) = (ulp::ask_to_move(socket.as_fd()), Instant::now());
    loop {
        match ulp::reason(socket.as_fd()).unwrap_or(SDP_REASON_PENDING) {
            SDP_REASON_YOUNG | SDP_REASON_PENDING if began.elapsed() < MOVE_LIMIT => {
                thread::sleep(PAUSE)
            }
            reason => return reason,
        }
    }
}

/// Some servers can be asked only once they have accepted, so a refusal is put to the test.
fn insist(socket: &Socket) -> c_int {
    let mut reason = try_move(socket);
    for pause in REFUSAL_PAUSES {
        if [SDP_REASON_PEER_REFUSED, SDP_REASON_PEER_WITHOUT_SDP].contains(&reason) {
            thread::sleep(pause);
            reason = try_move(socket);
        }
    }
    reason
}

fn judge(socket: &Socket, address: SocketAddr) -> Step<()> {
    let has_spoken = || {
        let peeked = socket
            .recv_with_flags(&mut [MaybeUninit::uninit()], libc::MSG_PEEK | libc::MSG_DONTWAIT);
        peeked.is_ok_and(|count| count > 0)
    };
    match insist(socket) {
        SDP_REASON_NONE => Ok((format!("a connection to {address} moved onto RDMA"), ())),
        SDP_REASON_CLOSING if has_spoken() => Ok((
            format!(
                "{address} answers and closes at once, so its connections are too short to move"
            ),
            (),
        )),
        reason => {
            let (word, cause, cure) = reason::explain(reason);
            fault(format!("{cause} ({word})"), cure)
        }
    }
}
