//! bind: who may have which port.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::thread;

use libc::*;
use nix::unistd::{seteuid, Uid};

use crate::fixture::Side;
use crate::suites::differential::sys::{self, opt, Opt};
use crate::suites::differential::{add_cases, Group, Needs, Run, PATIENCE};

const REUSE_ADDRESS: Opt = opt!(SOL_SOCKET, SO_REUSEADDR);
const REUSE_PORT: Opt = opt!(SOL_SOCKET, SO_REUSEPORT);
const V6_ONLY: Opt = opt!(SOL_IPV6, IPV6_V6ONLY);
const ANY: Ipv4Addr = Ipv4Addr::UNSPECIFIED;
const NOBODY: Uid = Uid::from_raw(65534);

pub fn register(group: &mut Group) {
    add_cases!(group;
        once_only, foreign_address, overlapping_addresses, reuse_options, port_is_freed_by_close,
        port_is_held_by_children, namespaces_are_apart, reuse_port_needs_one_user,
        reuse_port_shares_the_load, most_specific_listener_wins, client_chooses_its_port,
        port_kept_after_a_refusal, address_without_a_port, to_a_device,
    );
    // Its ports are fixed, and each candidate's test binds them.
    let alone = Needs { exclusive: true, ..Needs::NOTHING };
    group.add_with("privileged_ports", alone, privileged_ports);
}

fn once_only(run: &Run) {
    let socket = run.socket("socket", Side::B);
    socket.names();
    socket.bind((ANY, 0));
    socket.names();
    socket.bind((ANY, 0));
    let (client, server) = run.pair();
    client.bind((ANY, 0));
    server.bind((ANY, 0));
}

fn foreign_address(run: &Run) {
    let addresses: [IpAddr; 5] = [
        [198, 51, 100, 1].into(),
        [127, 1, 2, 3].into(),
        [224, 0, 0, 1].into(),
        "2001:db8:ffff::1".parse().unwrap(),
        "ff0e::1".parse().unwrap(),
    ];
    for address in addresses {
        for free in [0, 1] {
            let socket = run.adopt("socket", run.transport.socket(Side::B, address.is_ipv6()));
            socket.set(opt!(SOL_IP, IP_FREEBIND), free);
            socket.bind((address, 0));
            socket.names();
        }
    }
}

fn overlapping_addresses(run: &Run) {
    let port = run.private_port();
    let places: [(IpAddr, bool); 7] = [
        (ANY.into(), false),
        (Side::B.ipv4().into(), false),
        (Ipv4Addr::LOCALHOST.into(), false),
        (Ipv6Addr::UNSPECIFIED.into(), false),
        (Ipv6Addr::UNSPECIFIED.into(), true),
        (Side::B.ipv6().into(), false),
        (Side::B.ipv4().to_ipv6_mapped().into(), false),
    ];
    let bind = |(ip, only): (IpAddr, bool)| {
        let socket = run.transport.socket(Side::B, ip.is_ipv6());
        if only {
            V6_ONLY.set(&socket, 1).unwrap();
        }
        socket.bind(&SocketAddr::new(ip, port).into()).map(|()| socket)
    };
    for first in places {
        let _held = bind(first).unwrap();
        for second in places {
            run.result(&format!("{second:?} after {first:?}"), bind(second).map(drop));
        }
    }
}

fn reuse_options(run: &Run) {
    let address = SocketAddr::from((ANY, run.private_port())).into();
    let choices = [(0, 0), (1, 0), (0, 1), (1, 1)];
    let socket = |(reuse_address, reuse_port)| {
        let socket = run.transport.socket(Side::B, false);
        REUSE_ADDRESS.set(&socket, reuse_address).unwrap();
        REUSE_PORT.set(&socket, reuse_port).unwrap();
        socket
    };
    for first in choices {
        for second in choices {
            for listening in [false, true] {
                let what = format!("{second:?} after {first:?}, listening {listening}");
                let (first, second) = (socket(first), socket(second));
                first.bind(&address).unwrap();
                if listening {
                    sys::listen(&first, 1).unwrap();
                }
                if run.result(&format!("bind {what}"), second.bind(&address)).is_some() {
                    run.result("the second listens", sys::listen(&second, 1));
                    run.result("the first listens", sys::listen(&first, 1));
                }
            }
        }
    }
}

fn port_is_freed_by_close(run: &Run) {
    let port = run.private_port();
    for _ in 0..3 {
        let listener = run.socket("listener", Side::B);
        listener.bind((ANY, port));
        listener.listen(1);
    }
}

fn port_is_held_by_children(run: &Run) {
    for reuse in [0, 1] {
        let (listener, port) = (run.socket("listener", Side::B), run.private_port());
        listener.set(REUSE_ADDRESS, reuse);
        listener.bind((Side::B.ipv4(), port));
        listener.listen(1);
        let _client = run.client("client", &listener);
        let _server = listener.accept("server");
        listener.close();
        for reuse in [0, 1] {
            let next = run.socket("next", Side::B);
            next.set(REUSE_ADDRESS, reuse);
            next.bind((Side::B.ipv4(), port));
            next.listen(1);
        }
    }
}

fn namespaces_are_apart(run: &Run) {
    let port = run.private_port();
    let sockets = [Side::A, Side::B].map(|side| run.socket("socket", side));
    sockets.iter().for_each(|socket| socket.bind((ANY, port)));
    sockets[0].listen(1);
    run.socket("client", Side::A).connect((Side::B.ipv4(), port));
}

/// Calls `call` without privileges.
fn as_nobody<T>(call: impl FnOnce() -> T) -> T {
    seteuid(NOBODY).unwrap();
    let result = call();
    seteuid(Uid::from_raw(0)).unwrap();
    result
}

fn privileged_ports(run: &Run) {
    for port in [1, 1023, 1024] {
        let (four, six) = (run.socket("four", Side::B), run.socket6("six", Side::B));
        as_nobody(|| four.bind((Side::B.ipv4(), port)));
        as_nobody(|| six.bind((Side::B.ipv6(), port)));
        four.names();
        four.bind((Side::B.ipv4(), port));
    }
}

fn reuse_port_needs_one_user(run: &Run) {
    let (first, port) = (run.socket("root's", Side::B), run.private_port());
    let second = run.socket("nobody's", Side::B);
    nix::unistd::fchown(second.raw(), Some(NOBODY), None).unwrap();
    for socket in [&first, &second] {
        socket.set(REUSE_PORT, 1);
        socket.bind((ANY, port));
        socket.listen(1);
    }
}

fn reuse_port_shares_the_load(run: &Run) {
    /// One of two listeners gets none of these once in a thousand million runs.
    const MOST_CLIENTS: usize = 31;
    let address = SocketAddr::from((Side::B.ipv4(), run.private_port())).into();
    let listeners = [(); 2].map(|()| {
        let listener = run.transport.socket(Side::B, false);
        REUSE_PORT.set(&listener, 1).unwrap();
        listener.bind(&address).and_then(|()| sys::listen(&listener, 64)).unwrap();
        listener
    });
    let connect = || {
        let client = run.transport.socket(Side::A, false);
        client.connect(&address).map(|()| client)
    };
    let waiting = |listener| sys::tcp_info(listener).unwrap().unacked() as usize;
    let mut clients = Vec::new();
    while clients.len() < MOST_CLIENTS && listeners.iter().any(|l| waiting(l) == 0) {
        clients.push(connect().unwrap());
        thread::yield_now();
    }
    run.watch("both have clients", || listeners.iter().all(|listener| waiting(listener) > 0));
    let [first, second] = listeners;
    drop(first);
    run.result("connect to the survivor", connect().map(drop));
    run.note("which is readable", sys::poll(&second, POLLIN, PATIENCE));
}

fn most_specific_listener_wins(run: &Run) {
    let port = run.private_port();
    let dual = run.socket6("dual stack", Side::B);
    let [exact, wildcard] = ["exact", "wildcard"].map(|name| run.socket(name, Side::B));
    let places: [IpAddr; 3] = [Side::B.ipv4().into(), ANY.into(), Ipv6Addr::UNSPECIFIED.into()];
    let listeners = [exact, wildcard, dual];
    for (listener, ip) in listeners.iter().zip(places).rev() {
        listener.set(REUSE_PORT, 1);
        listener.bind((ip, port));
        listener.listen(4);
    }
    for listener in listeners {
        let client = run.socket("client", Side::A);
        client.connect((Side::B.ipv4(), port));
        listener.close();
    }
}

fn client_chooses_its_port(run: &Run) {
    let (listener, other, port) = (run.listener(), run.listener(), run.private_port());
    let clients = ["first", "same peer", "other peer"].map(|name| run.socket(name, Side::A));
    for client in &clients {
        client.set(REUSE_ADDRESS, 1);
        client.bind((ANY, port));
    }
    clients[0].connect(listener.address());
    clients[0].names();
    let peer = listener.raw().accept().map(|(server, peer)| (server, peer.as_socket())).unwrap();
    run.note("the server sees it", peer.1 == Some((Side::A.ipv4(), port).into()));
    clients[1].connect(listener.address());
    clients[2].connect(other.address());
}

fn port_kept_after_a_refusal(run: &Run) {
    let (deaf, port) = (run.bound("deaf"), run.private_port());
    let client = run.socket("client", Side::A);
    client.bind((ANY, port));
    client.connect(deaf.address());
    client.names();
    run.socket("rival", Side::A).bind((ANY, port));
    let unbound = run.socket("unbound", Side::A);
    unbound.connect(deaf.address());
    unbound.bind((ANY, 0));
}

fn address_without_a_port(run: &Run) {
    let (listener, client) = (run.listener(), run.socket("client", Side::A));
    client.set(opt!(SOL_IP, IP_BIND_ADDRESS_NO_PORT), 1);
    client.bind((Side::A.ipv4(), 0));
    client.names();
    client.connect(listener.address());
    client.names();
}

fn to_a_device(run: &Run) {
    let port = run.private_port();
    let listen_on = |link: &str| {
        let listener = run.socket(link, Side::B);
        listener.ask("SO_BINDTODEVICE", |socket| socket.bind_device(Some(link.as_bytes())));
        listener.bind((ANY, port));
        listener.listen(4);
        listener
    };
    let _elsewhere = listen_on("lo");
    let client = run.socket("client", Side::A);
    client.connect((Side::B.ipv4(), port));
    let listener = listen_on(Side::B.link());
    client.ask("SO_BINDTODEVICE", |socket| socket.bind_device(Some(Side::A.link().as_bytes())));
    client.connect((Side::B.ipv4(), port));
    listener.accept("server").ask("SO_BINDTODEVICE", |socket| socket.device());
}
