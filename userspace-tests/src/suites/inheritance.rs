//! Every option that is one `int`, on native sockets and on TCP's: what it reads as at first, which
//! values it takes, and what an accepted socket has of its listener's.

use std::ffi::c_int;
use std::net::SocketAddr;

use libc::{
    ENOPROTOOPT, IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, IPV6_ADDR_PREFERENCES, IPV6_TRANSPARENT,
    IP_TRANSPARENT, SOL_SOCKET, SO_BINDTOIFINDEX, SO_INCOMING_CPU, SO_RCVBUF, SO_RCVLOWAT,
    SO_SNDBUF, TCP_FASTOPEN_CONNECT, TCP_FASTOPEN_NO_COOKIE, TCP_MAXSEG, TCP_SAVE_SYN,
};
use socket2::Socket;

use crate::abi::{SDP_MODE, SDP_MODE_NATIVE};
use crate::fixture::{int_option, local_address, set_int_option, Side, Transport};
use crate::Registry;

type Key = (c_int, c_int);
type Outcome<T> = Result<T, Option<c_int>>;

/// Beyond the last option of each level.
const LEVELS: [(c_int, c_int); 4] =
    [(SOL_SOCKET, 90), (IPPROTO_TCP, 50), (IPPROTO_IP, 60), (IPPROTO_IPV6, 80)];
const VALUES: [c_int; 9] = [-1, 0, 1, 2, 6, 100, 1000, 20_000, 200_000];

const SO_TXREHASH: c_int = 74;
const IP_LOCAL_PORT_RANGE: c_int = 51;

/// The buffers have other defaults, which limit the mark. The kernel keeps the last for TCP alone.
const OTHER_VALUES: [Key; 4] = [
    (SOL_SOCKET, SO_SNDBUF),
    (SOL_SOCKET, SO_RCVBUF),
    (SOL_SOCKET, SO_RCVLOWAT),
    (SOL_SOCKET, SO_TXREHASH),
];
/// A connection's own processor and segment size, and an interface that it could not be reached by.
const OTHER_IN_CHILD: [Key; 4] = [
    (SOL_SOCKET, SO_INCOMING_CPU),
    (IPPROTO_TCP, TCP_MAXSEG),
    (SOL_SOCKET, SO_BINDTOIFINDEX),
    (SOL_SOCKET, SO_TXREHASH),
];
/// These act on TCP's handshake or its choice of address, so the family lets them only be turned off.
const ONLY_OFF: [Key; 7] = [
    (IPPROTO_TCP, TCP_SAVE_SYN),
    (IPPROTO_TCP, TCP_FASTOPEN_CONNECT),
    (IPPROTO_TCP, TCP_FASTOPEN_NO_COOKIE),
    (IPPROTO_IP, IP_TRANSPARENT),
    (IPPROTO_IP, IP_LOCAL_PORT_RANGE),
    (IPPROTO_IPV6, IPV6_TRANSPARENT),
    (IPPROTO_IPV6, IPV6_ADDR_PREFERENCES),
];

pub fn register(tests: &mut Registry) {
    // TCP runs modprobe for each bad name, so under KASAN several of these starve each other.
    for (name, ipv6) in [("ipv4", false), ("ipv6", true)] {
        tests.add(format!("inheritance::values::{name}"), move || values(ipv6)).exclusive();
        tests
            .add(format!("inheritance::family::{name}"), move || inherited(family, ipv6))
            .exclusive();
        // Soft-iWARP's listener would need the port that the TCP socket is bound to.
        tests
            .add(format!("inheritance::mode::{name}"), move || inherited(mode, ipv6))
            .exclusive()
            .rxe_only();
    }
}

fn keys() -> impl Iterator<Item = Key> {
    LEVELS.into_iter().flat_map(|(level, end)| (1..end).map(move |name| (level, name)))
}

fn get(socket: &Socket, (level, name): Key) -> Outcome<c_int> {
    int_option(socket, level, name).map_err(|error| error.raw_os_error())
}

fn set(socket: &Socket, (level, name): Key, value: c_int) -> Outcome<()> {
    set_int_option(socket, level, name, value).map_err(|error| error.raw_os_error())
}

fn tcp(ipv6: bool) -> Socket {
    Transport::Tcp.open(ipv6).unwrap()
}

fn family(ipv6: bool) -> Socket {
    Transport::Sdp.open(ipv6).unwrap()
}

fn mode(ipv6: bool) -> Socket {
    let socket = Transport::Auto.open(ipv6).unwrap();
    set(&socket, (IPPROTO_TCP, SDP_MODE), SDP_MODE_NATIVE).unwrap();
    socket
}

/// Whether the manual says that a native socket refuses a value.
fn is_refused(key: Key, value: c_int, ipv6: bool) -> bool {
    let needs_tcp = set(&mode(ipv6), key, value) == Err(Some(ENOPROTOOPT));
    needs_tcp || value != 0 && ONLY_OFF.contains(&key)
}

fn values(ipv6: bool) {
    let mut differences = Vec::new();
    for key in keys().filter(|key| !OTHER_VALUES.contains(key)) {
        let observe = |socket: Socket, value| {
            (get(&socket, key), set(&socket, key, value), get(&socket, key))
        };
        let difference = VALUES.into_iter().find_map(|value| {
            let [theirs, ours] = [tcp, family].map(|open| observe(open(ipv6), value));
            let is_refused = ours.1 == Err(Some(ENOPROTOOPT)) && is_refused(key, value, ipv6);
            let is_settable = theirs.1.is_ok() && theirs.0.is_ok();
            (is_settable && ours != theirs && !(is_refused && ours.0 == theirs.0))
                .then(|| format!("{key:?} = {value}: {ours:?}, and on TCP {theirs:?}"))
        });
        differences.extend(difference);
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

/// What a listener's child reads, if the listener had the option.
fn childs(open: fn(bool) -> Socket, ipv6: bool, key: Key, value: c_int) -> Outcome<c_int> {
    let listener = Side::B.run(|| open(ipv6));
    set(&listener, key, value)?;
    let ip = if ipv6 { Side::B.ipv6().into() } else { Side::B.ipv4().into() };
    listener.bind(&SocketAddr::new(ip, 0).into()).unwrap();
    // Soft-iWARP listens in the namespace of the calling thread.
    Side::B.run(|| listener.listen(1)).unwrap();
    let client = Side::A.run(|| open(ipv6));
    client.connect(&local_address(&listener).into()).unwrap();
    client.send(b"!").unwrap();
    get(&listener.accept().unwrap().0, key)
}

fn inherited(open: fn(bool) -> Socket, ipv6: bool) {
    let mut differences = Vec::new();
    for key in keys().filter(|key| !OTHER_IN_CHILD.contains(key)) {
        let changes = |&value: &c_int| {
            let socket = tcp(ipv6);
            let before = get(&socket, key);
            set(&socket, key, value).is_ok()
                && get(&socket, key) != before
                && !is_refused(key, value, ipv6)
        };
        let Some(value) = VALUES[1..].iter().copied().find(changes) else { continue };
        let [theirs, ours] = [tcp, open].map(|open| childs(open, ipv6, key, value));
        if ours != theirs {
            differences.push(format!("{key:?} = {value}: {ours:?}, and on TCP {theirs:?}"));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
