//! UDP is the oracle. Each case notes what it sees, over IPv4 and IPv6, and must see the same on
//! SDP's sockets, both at first contact and once they send by UD.

mod addresses;
mod data;
mod waiting;

use std::cell::{Cell, RefCell};
use std::fmt::Debug;
use std::io;
use std::net::SocketAddr;

use crate::fixture::datagram::{Port, Protocol};
use crate::fixture::{eventually, provider, Provider, Side};
use crate::suites::differential::sys::recv;
use crate::Registry;

type Case = (&'static str, fn(&Run));

pub fn register(tests: &mut Registry) {
    for (group, cases) in
        [("data", data::CASES), ("addresses", addresses::CASES), ("waiting", waiting::CASES)]
    {
        for (family, ipv6) in [("ipv4", false), ("ipv6", true)] {
            tests.add(format!("datagram::differential::{group}::{family}"), move || {
                compare(cases, ipv6)
            });
        }
    }
}

fn compare(cases: &[Case], ipv6: bool) {
    let mut on_ud = 0;
    for (name, case) in cases {
        let run = |protocol, is_warm| {
            let run =
                Run { protocol, ipv6, is_warm, notes: RefCell::default(), on_ud: Cell::new(0) };
            case(&run);
            run
        };
        let expected = run(Protocol::Udp, false).notes.take();
        assert!(!expected.is_empty(), "{name} notes nothing");
        for is_warm in
            [false, true].into_iter().filter(|&warm| !warm || provider() == Provider::Rxe)
        {
            println!("{name}, warm: {is_warm}");
            let run = run(Protocol::Sdp, is_warm);
            let notes = run.notes.take();
            for (index, (udp, sdp)) in expected.iter().zip(&notes).enumerate() {
                assert!(udp == sdp, "{name}, note {index}:\nUDP: {udp}\nSDP: {sdp}");
            }
            assert_eq!(expected.len(), notes.len());
            on_ud += run.on_ud.get();
        }
    }
    println!("{on_ud} datagrams were seen to go by UD send");
    assert_eq!(on_ud > 0, provider() == Provider::Rxe);
}

/// One run of a case.
struct Run {
    protocol: Protocol,
    ipv6: bool,
    is_warm: bool,
    notes: RefCell<Vec<String>>,
    on_ud: Cell<u64>,
}

impl Run {
    #[track_caller]
    fn note(&self, seen: impl Debug) {
        let line = std::panic::Location::caller().line();
        self.notes.borrow_mut().push(format!("line {line}: {seen:?}"));
    }

    /// Notes what a receive gives, without waiting.
    #[track_caller]
    fn note_recv(&self, port: &Port, length: usize, flags: i32) {
        let bytes = recv(port, length, flags | libc::MSG_DONTWAIT);
        self.note(bytes.map(|bytes| (bytes.len(), crc32fast::hash(&bytes))));
    }

    fn open(&self, side: Side) -> Port {
        side.run(|| self.protocol.open(self.ipv6)).unwrap()
    }

    fn on(&self, side: Side) -> Port {
        self.protocol.on(side, self.ipv6)
    }

    /// In a warm run, has the two send by UD both ways.
    fn prepare(&self, client: &Port, server: &Port, to: SocketAddr) {
        if self.is_warm {
            client.warm_both_ways(server, to);
        }
    }

    /// A socket on A that is connected to one on B, which is not connected.
    fn pair(&self) -> (Port, Port) {
        let (client, server) = (self.on(Side::A), self.on(Side::B));
        client.connect(server.address()).unwrap();
        self.prepare(&client, &server, server.address());
        (client, server)
    }

    /// The same, but no first exchange will compete with its datagrams for UDP's queue. A warm pair
    /// has had that, and a cold one is on loopback, which has none.
    fn settled_pair(&self) -> (Port, Port) {
        if self.is_warm {
            return self.pair();
        }
        let loopback: SocketAddr =
            if self.ipv6 { "[::1]:0" } else { "127.0.0.1:0" }.parse().unwrap();
        let [client, server] = [(); 2].map(|()| Side::A.run(|| self.protocol.bind(loopback)));
        client.connect(server.address()).unwrap();
        (client, server)
    }

    /// Runs `send`, and waits until so many datagrams have reached `receiver`, room or not. UDP's
    /// have by the time that the call returns.
    fn deliver<T>(&self, receiver: &Port, count: u64, send: impl FnOnce() -> io::Result<T>) -> T {
        if self.protocol == Protocol::Udp {
            return send().unwrap();
        }
        let (all, ud) = ("udp_rx+ud_rx+drops", receiver.count("ud_rx"));
        let (before, sent) = (receiver.count(all), send().unwrap());
        eventually("the datagrams to arrive", || receiver.count(all) >= before + count);
        self.on_ud.set(self.on_ud.get() + receiver.count("ud_rx") - ud);
        sent
    }

    /// Delivers one from a connected socket.
    fn send(&self, client: &Port, server: &Port, bytes: &[u8]) {
        assert_eq!(self.deliver(server, 1, || client.send(bytes)), bytes.len());
    }
}
