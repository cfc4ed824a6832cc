//! RDMA's memory is charged to the socket's cgroup, and leaves its program room to work.

use std::io::{Read, Write};
use std::net::SocketAddr;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::wait::{waitpid, WaitStatus};
use socket2::Socket;

use super::allow_many_descriptors;
use crate::abi::*;
use crate::fixture::sys::set_option;
use crate::fixture::{
    eventually, local_address, socket_in_mode, switch_after_bytes, Side, Status, Transport,
};
use crate::suites::differential::sys::fork;
use crate::suites::upgrade::{assert_stays, await_upgrade, exchange, join};
use crate::testbed::add;
use crate::testbed::flow::{bytes, verify};
use crate::testbed::memory::Cgroup;
use crate::Registry;

const LIMIT: usize = 32 << 20;
const CONNECTIONS: usize = 2000;
/// What the server allocates once it has all its connections.
const WORKING_SET: usize = 12 << 20;
const PIECE: usize = 16 << 10;

pub fn register(tests: &mut Registry) {
    add(tests, "safety::memory::idle_then_busy", || small_server(idle_then_busy)).timeout(600);
    add(tests, "safety::memory::all_busy", || small_server(all_busy)).soak().timeout(1800);
    // Soft-iWARP listens in the namespace of the calling thread, which is then one of the kernel's.
    add(tests, "safety::memory::inherited_listener", inherited_listener).rxe_only();
    add(tests, "safety::memory::child_without_an_owner", child_without_an_owner);
}

/// Echoes on every connection, until one ends.
fn serve(listener: &Socket) {
    let events = Epoll::new(EpollCreateFlags::empty()).unwrap();
    let watch = |socket: &Socket, index| {
        events.add(socket, EpollEvent::new(EpollFlags::EPOLLIN, index as u64)).unwrap()
    };
    watch(listener, CONNECTIONS);
    let (mut sockets, mut buffer, mut working_set) = (Vec::new(), vec![0; PIECE], Vec::new());
    loop {
        let mut event = [EpollEvent::empty()];
        events.wait(&mut event, EpollTimeout::NONE).unwrap();
        let Some(mut socket) = sockets.get(event[0].data() as usize) else {
            sockets.push(listener.accept().unwrap().0);
            watch(sockets.last().unwrap(), sockets.len() - 1);
            if sockets.len() == CONNECTIONS {
                working_set = vec![1_u8; WORKING_SET];
            }
            continue;
        };
        match socket.read(&mut buffer).unwrap() {
            0 => return assert_eq!(std::hint::black_box(working_set).len(), WORKING_SET),
            count => socket.write_all(&buffer[..count]).unwrap(),
        }
    }
}

/// Runs clients against a server in a small cgroup, which must survive them.
fn small_server(clients: fn(SocketAddr) -> Vec<Socket>) {
    allow_many_descriptors();
    let (group, address) = (Cgroup::new(), Side::B.address(false, 7032));
    group.limit(LIMIT);
    let server = fork(|| {
        group.admit();
        let listener = Transport::Auto.socket(Side::B, false);
        listener.set_reuse_address(true).unwrap();
        listener.bind(&address.into()).unwrap();
        Side::B.run(|| listener.listen(128)).unwrap();
        serve(&listener);
    });
    eventually("the server to listen", || Side::B.listens("tcp", address.port()));
    drop(clients(address));
    assert_eq!(waitpid(server, None), Ok(WaitStatus::Exited(server, 0)));
    assert_eq!(group.events("oom"), 0);
}

fn echo(mut socket: &Socket, length: usize) {
    let mut buffer = vec![0; length];
    socket.write_all(bytes(0, length)).unwrap();
    socket.read_exact(&mut buffer).unwrap();
    verify(0, &buffer);
}

fn connect(address: SocketAddr) -> Socket {
    let client = Transport::Auto.connect(Side::A, address).unwrap();
    echo(&client, 1);
    client
}

/// Moves more than makes a client ask, and returns whether RDMA then carries the connection.
fn work(client: &Socket) -> bool {
    (0..9).for_each(|_| echo(client, PIECE));
    await_decision(client);
    let before = Status::of(client);
    echo(client, PIECE);
    Status::of(client).rdma_received == before.rdma_received + PIECE
}

fn await_decision(client: &Socket) {
    eventually("a decision", || {
        ![SDP_REASON_YOUNG, SDP_REASON_PENDING].contains(&Status::of(client).reason)
    });
}

fn idle_then_busy(address: SocketAddr) -> Vec<Socket> {
    let clients: Vec<_> = (0..CONNECTIONS).map(|_| connect(address)).collect();
    clients.iter().for_each(await_decision);
    clients.iter().for_each(|client| echo(client, 100));
    let late = clients.iter().rev().filter(|client| !Status::of(client).is_upgraded());
    let late: Vec<_> = late.take(40).collect();
    // An idle stream makes way at its next heartbeat, so they stay busy for longer than that.
    eventually("a busy connection to use RDMA", || late.iter().any(|client| work(client)));
    clients.iter().for_each(|client| echo(client, 100));
    clients
}

fn all_busy(address: SocketAddr) -> Vec<Socket> {
    let clients: Vec<_> = (0..CONNECTIONS).map(|_| connect(address)).collect();
    let on_rdma = clients.iter().filter(|client| work(client)).count();
    println!("{on_rdma} of {CONNECTIONS} busy connections use RDMA");
    assert!(on_rdma > 0);
    clients.iter().for_each(|client| echo(client, PIECE));
    clients
}

/// A socket that already listens is given the protocol, as under socket activation.
fn inherited_listener() {
    /// A cgroup's statistics may lag by 64 pages for each CPU, so a few would not show.
    const COUNT: usize = 64;
    /// Less than the receive buffers of one connection.
    const EACH: i64 = 24 << 10;
    let (_trigger, group) = (switch_after_bytes(1), Cgroup::enter());
    let listener = Transport::Tcp.listener(Side::B);
    set_option(&listener, libc::SOL_TCP, libc::TCP_ULP, b"sdp").unwrap();
    group.leave();
    let before = group.kernel_memory();
    let pairs = [(); COUNT].map(|()| join(Transport::Auto.socket(Side::A, false), &listener));
    for (client, server) in &pairs {
        exchange(client, server);
        await_upgrade([client, server]);
    }
    let charged = group.kernel_memory() - before;
    assert!(charged > COUNT as i64 * EACH, "{charged} bytes");
}

/// Until it is accepted a child has no cgroup but its listener's, and this one takes no upgrades.
fn child_without_an_owner() {
    let (_trigger, _other) = (switch_after_bytes(1), Transport::Auto.listener(Side::B));
    let listener = socket_in_mode(Side::B, false, SDP_MODE_TCP);
    listener.bind(&Side::B.address(false, 0).into()).unwrap();
    listener.listen(1).unwrap();
    let client = Transport::Auto.connect(Side::A, local_address(&listener)).unwrap();
    client.send(b"x").unwrap();
    assert_stays(&client, SDP_REASON_PEER_REFUSED);
}
