//! Socket options: defaults, ranges, lengths, and what accept inherits.

use std::time::Duration;

use libc::*;

use crate::fixture::Side;
use crate::suites::differential::sys::{opt, Opt};
use crate::suites::differential::transcript::{outcome, Bytes};
use crate::suites::differential::{add_cases, Group, Run, Sock};

macro_rules! options {
    ($level:expr; $($name:ident),+ $(,)?) => { &[$(opt!($level, $name)),+] };
}

const SOCKET: &[Opt] = options![SOL_SOCKET;
    SO_DEBUG, SO_REUSEADDR, SO_REUSEPORT, SO_TYPE, SO_PROTOCOL, SO_ERROR, SO_ACCEPTCONN, SO_DONTROUTE,
    SO_BROADCAST, SO_KEEPALIVE, SO_OOBINLINE, SO_PRIORITY, SO_SNDLOWAT, SO_MARK, SO_TIMESTAMP,
    SO_PASSCRED, SO_PEEK_OFF, SO_BUSY_POLL, SO_SELECT_ERR_QUEUE, SO_LOCK_FILTER,
];
const TCP: &[Opt] = options![SOL_TCP;
    TCP_NODELAY, TCP_CORK, TCP_KEEPIDLE, TCP_KEEPINTVL, TCP_KEEPCNT, TCP_SYNCNT, TCP_LINGER2,
    TCP_USER_TIMEOUT, TCP_NOTSENT_LOWAT, TCP_INQ,
    TCP_THIN_LINEAR_TIMEOUTS,
];
const IP: &[Opt] = options![SOL_IP;
    IP_TOS, IP_TTL, IP_MTU_DISCOVER, IP_RECVERR, IP_FREEBIND, IP_BIND_ADDRESS_NO_PORT, IP_PKTINFO,
    IP_RECVTOS,
];
const IPV6: &[Opt] = options![SOL_IPV6;
    IPV6_V6ONLY, IPV6_TCLASS, IPV6_UNICAST_HOPS, IPV6_MTU_DISCOVER, IPV6_RECVERR, IPV6_FREEBIND,
    IPV6_RECVPKTINFO,
];

const VALUES: [i32; 13] = [1, 0, -1, -2, 2, 5, 127, 128, 255, 256, 32767, 32768, i32::MAX];

pub fn register(group: &mut Group) {
    for (level, options) in [("socket", SOCKET), ("tcp", TCP), ("ip", IP), ("ipv6", IPV6)] {
        group.add(&format!("{level}_defaults"), move |run| defaults(run, options));
        group.add(&format!("{level}_ranges"), move |run| ranges(run, options));
        group.add(&format!("{level}_lengths"), move |run| lengths(run, options));
    }
    add_cases!(group;
        inherited, inherited_over_ipv6, inherited_at_the_handshake, kept_by_connect, unknown,
        buffer_sizes, low_water_mark, structures, segment_size, window_clamp, hints, ip_options,
    );
}

fn fresh(run: &Run) -> [Sock; 2] {
    [run.socket("four", Side::A), run.socket6("six", Side::A)]
}

fn defaults(run: &Run, options: &[Opt]) {
    let ([four, six], listener, (client, server)) = (fresh(run), run.listener(), run.pair());
    for socket in [four, six, listener, client, server] {
        options.iter().for_each(|&option| socket.get(option));
    }
}

#[track_caller]
fn set_and_get(socket: &Sock, option: Opt, value: i32) {
    socket.ask(&format!("set({option}, {value}), get"), |socket| {
        Ok(format!("{}, {}", outcome(&option.set(socket, value)), outcome(&option.get(socket))))
    });
}

fn ranges(run: &Run, options: &[Opt]) {
    for &option in options {
        for socket in fresh(run) {
            VALUES.iter().for_each(|&value| set_and_get(&socket, option, value));
        }
    }
}

fn lengths(run: &Run, options: &[Opt]) {
    let socket = run.adopt("socket", run.transport.socket(Side::A, options[0].level == SOL_IPV6));
    for &option in options {
        for length in [0, 1, 3, 8] {
            let value = &1u64.to_le_bytes()[..length];
            socket.ask(&format!("set({option}) of {length}"), |s| option.set_bytes(s, value));
        }
        // See `differences::negative_lengths`.
        for length in [-1, 0, 1, 3, 8].into_iter().filter(|&n| n >= 0 || option.level != SOL_IPV6) {
            socket.ask(&format!("get({option}) of {length}"), |s| option.get_bytes(s, length));
        }
    }
}

/// A value for each option that a connection may carry, other than its default.
const CHOSEN: &[(Opt, i32)] = &[
    (opt!(SOL_SOCKET, SO_REUSEADDR), 1),
    (opt!(SOL_SOCKET, SO_REUSEPORT), 1),
    (opt!(SOL_SOCKET, SO_KEEPALIVE), 1),
    (opt!(SOL_SOCKET, SO_OOBINLINE), 1),
    (opt!(SOL_SOCKET, SO_BROADCAST), 1),
    (opt!(SOL_SOCKET, SO_RCVLOWAT), 3),
    (opt!(SOL_SOCKET, SO_SNDBUF), 50_000),
    (opt!(SOL_SOCKET, SO_RCVBUF), 60_000),
    (opt!(SOL_SOCKET, SO_MARK), 7),
    (opt!(SOL_SOCKET, SO_PEEK_OFF), 0),
    (opt!(SOL_TCP, TCP_NODELAY), 1),
    (opt!(SOL_TCP, TCP_CORK), 1),
    (opt!(SOL_TCP, TCP_KEEPIDLE), 100),
    (opt!(SOL_TCP, TCP_KEEPINTVL), 11),
    (opt!(SOL_TCP, TCP_KEEPCNT), 4),
    (opt!(SOL_TCP, TCP_SYNCNT), 3),
    (opt!(SOL_TCP, TCP_LINGER2), 30),
    (opt!(SOL_TCP, TCP_USER_TIMEOUT), 50_000),
    (opt!(SOL_TCP, TCP_NOTSENT_LOWAT), 9_000),
    (opt!(SOL_TCP, TCP_INQ), 1),
    (opt!(SOL_IP, IP_TOS), 0x10),
    (opt!(SOL_IP, IP_TTL), 33),
    (opt!(SOL_IP, IP_FREEBIND), 1),
    (opt!(SOL_IPV6, IPV6_TCLASS), 0x20),
    (opt!(SOL_IPV6, IPV6_UNICAST_HOPS), 44),
];

fn choose(socket: &Sock) {
    CHOSEN.iter().for_each(|&(option, value)| set_and_get(socket, option, value));
    socket.raw().set_linger(Some(Duration::from_secs(5))).unwrap();
    socket.raw().set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    socket.raw().set_write_timeout(Some(Duration::from_secs(40))).unwrap();
}

fn read_chosen(socket: &Sock) {
    CHOSEN.iter().for_each(|&(option, _)| socket.get(option));
    socket.ask("times", |s| Ok((s.linger()?, s.read_timeout()?, s.write_timeout()?)));
}

fn inherited(run: &Run) {
    let listener = run.listener();
    choose(&listener);
    let _client = run.client("client", &listener);
    read_chosen(&listener.accept("server"));
}

fn inherited_over_ipv6(run: &Run) {
    let (listener, client) = (run.socket6("listener", Side::B), run.socket6("client", Side::A));
    choose(&listener);
    listener.bind((Side::B.ipv6(), 0));
    listener.listen(1);
    client.connect(listener.address());
    read_chosen(&listener.accept("server"));
}

fn inherited_at_the_handshake(run: &Run) {
    let options = [opt!(SOL_TCP, TCP_NODELAY), opt!(SOL_SOCKET, SO_KEEPALIVE)];
    let listener = run.listener();
    let _client = run.client("client", &listener);
    options.iter().for_each(|&option| listener.set(option, 1));
    let server = listener.accept("server");
    options.iter().for_each(|&option| server.get(option));
}

fn kept_by_connect(run: &Run) {
    let (listener, client) = (run.bound("listener"), run.socket("client", Side::A));
    choose(&client);
    client.connect(listener.address());
    listener.listen(1);
    client.connect(listener.address());
    read_chosen(&client);
}

fn unknown(run: &Run) {
    for socket in fresh(run) {
        for level in [SOL_SOCKET, SOL_TCP, SOL_IP, SOL_IPV6, SOL_UDP, 12345, -1] {
            set_and_get(&socket, Opt { level, number: 9999, name: "9999" }, level);
        }
    }
}

fn buffer_sizes(run: &Run) {
    let (client, _server) = run.pair();
    for socket in [run.socket("fresh", Side::A), client] {
        for option in options![SOL_SOCKET; SO_SNDBUF, SO_RCVBUF] {
            for value in [0, 1, 4096, 100_000, i32::MAX, -1] {
                set_and_get(&socket, *option, value);
            }
        }
        set_and_get(&socket, opt!(SOL_SOCKET, SO_SNDBUFFORCE), 16 << 20);
        set_and_get(&socket, opt!(SOL_SOCKET, SO_RCVBUFFORCE), 16 << 20);
        socket.ask("sizes", |socket| Ok((socket.send_buffer_size()?, socket.recv_buffer_size()?)));
    }
}

fn low_water_mark(run: &Run) {
    let (socket, option) = (run.socket("socket", Side::A), opt!(SOL_SOCKET, SO_RCVLOWAT));
    socket.get(option);
    // See `differences::large_low_water_marks`.
    [5, 0, 1, 32768].into_iter().for_each(|value| set_and_get(&socket, option, value));
}

fn structures(run: &Run) {
    let (client, _server) = run.pair();
    let pair = |first: i64, second: i64| [first.to_ne_bytes(), second.to_ne_bytes()].concat();
    let try_value = |option: Opt, value: &[u8]| {
        client.ask(&format!("set({option}, {value:?})"), |socket| option.set_bytes(socket, value));
        client.ask(&format!("get({option})"), |socket| option.get_bytes(socket, 32));
    };
    for option in options![SOL_SOCKET; SO_RCVTIMEO, SO_SNDTIMEO] {
        for value in [pair(1, 500_000), pair(0, 1_000_000), pair(0, -1), pair(0, 0), vec![0; 8]] {
            try_value(*option, &value);
        }
    }
    for value in [&[1, 0, 0, 0, 9, 0, 0, 0][..], &[0; 8], &[1, 0, 0, 0]] {
        try_value(opt!(SOL_SOCKET, SO_LINGER), value);
    }
    client.ask("SO_PEERCRED", |socket| opt!(SOL_SOCKET, SO_PEERCRED).get_bytes(socket, 12));
    client.ask("SO_PEERNAME", |socket| {
        opt!(SOL_SOCKET, SO_PEERNAME).get_bytes(socket, 16).map(|name| name[4..].to_vec())
    });
}

fn segment_size(run: &Run) {
    let option = opt!(SOL_TCP, TCP_MAXSEG);
    let socket = run.socket("fresh", Side::A);
    socket.get(option);
    for value in [-1, 1, 87, 88, 1000, 32767, 32768, 0] {
        set_and_get(&socket, option, value);
    }
    run.pair().0.ask("is plausible", |socket| Ok((536..=65536).contains(&option.get(socket)?)));
}

fn window_clamp(run: &Run) {
    let (socket, option) = (run.socket("fresh", Side::A), opt!(SOL_TCP, TCP_WINDOW_CLAMP));
    socket.get(option);
    [50_000, 1, 0].into_iter().for_each(|value| set_and_get(&socket, option, value));
}

/// On a connection, TCP changes the first by itself. It rounds larger values of the second.
fn hints(run: &Run) {
    let socket = run.socket("fresh", Side::A);
    for &option in options![SOL_TCP; TCP_QUICKACK, TCP_DEFER_ACCEPT] {
        socket.get(option);
        [0, 1, -1, 3].into_iter().for_each(|value| set_and_get(&socket, option, value));
    }
}

/// sshd and inetd look for source routes, and clear them.
fn ip_options(run: &Run) {
    let ((_client, server), option) = (run.pair(), opt!(SOL_IP, IP_OPTIONS));
    server.ask("get(IP_OPTIONS)", |socket| option.get_bytes(socket, 40).map(Bytes));
    server.ask("set(IP_OPTIONS)", |socket| option.set_bytes(socket, &[]));
}
