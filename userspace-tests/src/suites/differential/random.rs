//! Seeded random sequences of calls on a listener and its connections. No call waits for another.
//! `SDP_SEED=N` adds the tests `random::replay_N`, which play that seed alone.

use std::net::{Shutdown, SocketAddr};
use std::ops::Range;
use std::thread;

use fastrand::Rng;
use libc::*;

use super::sys::{self, opt, State};
use super::{compare, counting, large_buffers, Candidate, Group, Needs, Run, Sock};
use crate::fixture::{setting, Side};

const STEPS: usize = 40;
/// The most connected sockets that are open at once.
const MOST_SOCKETS: usize = 5;
/// All the sends of a sequence fit in any socket's buffers.
const LONGEST_SEND: usize = 5000;
/// Besides those, it has up to this many that block and are large enough for zero copy.
const LARGE_SENDS: usize = 3;
const LARGE: Range<usize> = 65_537..100_000;

pub fn register(group: &mut Group) {
    let mut add = |first: u64, count: u64, needs| {
        let name = format!("seeds_{first}_to_{}", first + count - 1);
        group.add_test(&name, needs, move |candidate| try_seeds(candidate, first..first + count));
    };
    add(0, 3, Needs::NOTHING);
    add(3, 7, Needs { stock: true, ..Needs::NOTHING });
    for first in (10..40).step_by(5) {
        add(first, 5, Needs { stock: true, ..Needs::NOTHING });
    }
    let long = Needs { soak: true, timeout: Some(1200), ..Needs::NOTHING };
    add(40, 30, long);
    for first in (70..1070).step_by(100) {
        add(first, 100, Needs { stock: true, once: true, ..long });
    }
    if let Some(seed) = setting::<u64>("SDP_SEED") {
        let replay = move |candidate| try_seeds(candidate, seed..seed + 1);
        group.add_test(&format!("replay_{seed}"), Needs::NOTHING, replay);
    }
}

/// Names the seed of a sequence that fails.
struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("with SDP_SEED={0}, random::replay_{0} repeats this sequence alone", self.0);
        }
    }
}

fn try_seeds(candidate: Candidate, seeds: Range<u64>) {
    for seed in seeds.map(Seed) {
        compare(candidate, |run| Sequence::new(run, seed.0).play());
    }
}

struct Sequence<'a> {
    run: &'a Run,
    random: Rng,
    listener: Sock<'a>,
    address: SocketAddr,
    /// Each socket, and whether it may connect again.
    sockets: Vec<(Sock<'a>, bool)>,
    made: usize,
    large_sends: usize,
}

impl<'a> Sequence<'a> {
    fn new(run: &'a Run, seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let ipv6 = random.u8(..4) == 0;
        let ip = if ipv6 { Side::B.ipv6().into() } else { Side::B.ipv4().into() };
        let address = SocketAddr::new(ip, run.private_port());
        let listener = run.adopt("listener", run.transport.socket(Side::B, ipv6)).nonblocking();
        listener.raw().set_reuse_address(true).unwrap();
        large_buffers(listener.raw());
        listener.bind(address);
        // The backlog never fills: when TCP then admits a client depends on its timers.
        listener.listen(STEPS as i32);
        Self { run, random, listener, address, sockets: Vec::new(), made: 0, large_sends: 0 }
    }

    fn play(mut self) {
        self.connect();
        self.accept();
        for _ in 0..STEPS {
            match self.random.u8(..100) {
                _ if self.sockets.is_empty() => self.connect(),
                0..5 if self.sockets.len() < MOST_SOCKETS => self.connect(),
                5..13 if self.sockets.len() < MOST_SOCKETS => self.accept(),
                13 => self.shut_listener(),
                14..17 => self.listener.listen(STEPS as i32),
                _ => self.use_a_socket(),
            }
        }
        // TCP would keep the port for a minute after an orderly close.
        for (socket, _) in &self.sockets {
            socket.raw().set_linger(Some(std::time::Duration::ZERO)).unwrap();
        }
    }

    fn name(&mut self, kind: &str) -> String {
        self.made += 1;
        format!("{kind}{}", self.made)
    }

    fn connect(&mut self) {
        let socket = self.run.transport.socket(Side::A, self.address.is_ipv6());
        let client = self.run.adopt(&self.name("client"), socket).nonblocking();
        large_buffers(client.raw());
        client.connect(self.address);
        self.sockets.push((client, true));
    }

    fn shut_listener(&mut self) {
        let way = self.random.choice(WAYS).unwrap();
        // See `differences::shutdown_before_connect`.
        if sys::tcp_info(self.listener.raw()).unwrap().state() == State::Listen {
            self.listener.shutdown(way);
        }
    }

    fn accept(&mut self) {
        let name = self.name("server");
        self.sockets.extend(self.listener.try_accept(&name).map(|s| (s.nonblocking(), false)));
    }

    fn length(&mut self) -> usize {
        match self.random.u8(..12) {
            0 => 0,
            1 => self.random.usize(..=LONGEST_SEND),
            _ => self.random.usize(1..12),
        }
    }

    fn use_a_socket(&mut self) {
        let (index, length) = (self.random.usize(..self.sockets.len()), self.length());
        let (random, (socket, may_connect)) = (&mut self.random, &mut self.sockets[index]);
        let data = &counting(length + 100)[random.usize(..100)..][..length];
        let state = sys::tcp_info(socket.raw()).unwrap().state();
        match random.u8(..100) {
            // How much TCP takes before a closed peer's reset comes back is not defined.
            0..4 if self.large_sends < LARGE_SENDS && state == State::Established => {
                self.large_sends += 1;
                socket.raw().set_nonblocking(false).unwrap();
                socket.send(&counting(random.usize(LARGE)));
                socket.raw().set_nonblocking(true).unwrap();
            }
            0..28 => socket.send(data),
            28..35 => socket.send_with(data, MSG_OOB | MSG_NOSIGNAL),
            35..55 => socket.recv(length),
            55..70 => {
                let flags = [MSG_PEEK, MSG_WAITALL, MSG_TRUNC, MSG_OOB, MSG_OOB | MSG_PEEK];
                socket.recv_with(length, random.choice(flags).unwrap());
            }
            70..78 => {
                // See `differences::shutdown_before_connect`.
                *may_connect &= state != State::Close;
                socket.shutdown(random.choice(WAYS).unwrap());
            }
            78..81 => socket.error(),
            81..84 => socket.set(opt!(SOL_SOCKET, SO_OOBINLINE), random.i32(0..2)),
            84..87 => socket.set(opt!(SOL_SOCKET, SO_RCVLOWAT), random.i32(0..10)),
            87..89 => socket.set(opt!(SOL_TCP, TCP_NODELAY), random.i32(0..2)),
            89..91 => drop(socket.ask("getpeername", |socket| socket.peer_addr().map(drop))),
            91..94 if *may_connect => socket.connect(self.address),
            94 if *may_connect => socket.disconnect(),
            95..97 => self.sockets.remove(index).0.reset(),
            97.. => self.sockets.remove(index).0.close(),
            _ => socket.recv(LARGE.end),
        }
    }
}

const WAYS: [Shutdown; 4] = [Shutdown::Write, Shutdown::Write, Shutdown::Read, Shutdown::Both];
