//! Many peers, and the bounds on what they make a socket hold.

use std::thread;

use nix::sys::resource::{setrlimit, Resource};

use super::{await_no_queue_pairs, pair};
use crate::fixture::datagram::{Port, Protocol::Sdp};
use crate::fixture::{eventually, eventually_within, kernel, parameter, Kernel, Side};
use crate::testbed::add;
use crate::testbed::memory::Cgroup;
use crate::Registry;

pub fn register(tests: &mut Registry) {
    add(tests, "datagram::scale::500_clients", || clients(500)).rxe_only().timeout(300);
    add(tests, "datagram::scale::limits_and_ageing", limits_and_ageing).rxe_only().soak();
    add(tests, "datagram::scale::memory", memory).stock_only();
}

/// One socket answers them all, and in the end each has had a question and its answer go by UD.
fn clients(count: usize) {
    await_no_queue_pairs();
    let _no_ageing = parameter("dgram_idle_s", 1000);
    setrlimit(Resource::RLIMIT_NOFILE, 4096, 4096).unwrap();
    let server = Sdp.on(Side::B, false);
    let clients: Vec<_> = Side::A.run(|| (0..count).map(|_| Sdp.open(false).unwrap()).collect());
    let counts = || [Side::B, Side::A].map(|side| side.stats()["dgram_rx_ud"]);
    let ask = |client: &Port, number: usize| {
        client.send_to(&number.to_ne_bytes(), server.address()).unwrap();
        let mut question = [0; 8];
        let from = server.recv_from(&mut question).unwrap().1;
        server.send_to(&question.map(|byte| !byte), from).unwrap();
        let mut answer = [0; 9];
        assert_eq!(client.recv_from(&mut answer).unwrap(), (8, server.address()));
        assert_eq!(answer[..8], (!number).to_ne_bytes());
    };
    // In groups, since a client that sends less often than a lease lasts stays on UDP.
    let size = if kernel() == Kernel::Debug { 2 } else { 20 };
    for (group, clients) in clients.chunks(size).enumerate() {
        eventually_within(std::time::Duration::from_secs(120), "a round on UD alone", || {
            let before = counts();
            clients.iter().zip(group * size..).for_each(|(client, number)| ask(client, number));
            counts() == before.map(|before| before + clients.len() as u64)
        });
    }
    let before = counts();
    clients.iter().zip(0..).for_each(|(client, number)| ask(client, number));
    let (near, far) = (Side::A.stats(), Side::B.stats());
    println!("last round: {before:?} to {:?}; {} queue pairs", counts(), near["dgram_queue_pairs"]);
    assert_eq!((far["dgram_queue_pairs"], far["dgram_destinations"]), (1, count as u64));
    assert_eq!(server.count("drops"), 0);
    drop((clients, server));
    await_no_queue_pairs();
}

/// Beyond either limit datagrams go over UDP, and room is made by ageing.
fn limits_and_ageing() {
    await_no_queue_pairs();
    let _limits = [parameter("max_dgram_destinations", 2), parameter("max_dgram_queue_pairs", 3)];
    let (client, servers) = (Sdp.on(Side::A, false), [(); 3].map(|()| Sdp.on(Side::B, false)));
    let (before, [first, second, third]) = (Side::A.stats(), &servers);
    [first, second].into_iter().for_each(|server| _ = client.warm(server, server.address()));
    let other = Sdp.on(Side::A, false);
    for _ in 0..10 {
        assert!(!client.pass(b"no entry", third, third.address()).1);
        assert!(!other.pass(b"no queue pair", first, first.address()).1);
    }
    assert_eq!(Side::A.stats().since(&before)["dgram_table_full"], 10);
    assert_eq!(Side::BOTH.map(|side| side.stats()["dgram_queue_pairs"]), [1, 2]);

    let idle = parameter("dgram_idle_s", 2);
    await_no_queue_pairs();
    drop(idle);
    client.warm(third, third.address());
}

/// The receiver is away, so the module's worker allocates, and charges the socket's control group.
fn memory() {
    const PAIR_OVERHEAD: i64 = 1200 << 10;
    let cgroup = Cgroup::enter();
    let (empty, (a, b)) = (cgroup.kernel_memory(), pair(false));
    crate::fixture::set_int_option(&b.options(), libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, 1 << 20)
        .unwrap();
    a.warm(&b, b.address());
    eventually("the buffer to fill", || {
        (0..100).for_each(|_| drop(a.send_to(&[0; 4000], b.address())));
        thread::yield_now();
        b.count("drops") > 200
    });
    let held = b.count("rx_queue") as i64;
    eventually("the bytes to be charged", || cgroup.kernel_memory() - empty >= held);
    let charged = cgroup.kernel_memory() - empty;
    println!("{held} bytes held, {charged} charged");
    assert!(held <= 2 << 20 && charged <= (2 << 20) + 2 * PAIR_OVERHEAD);
    drop((a, b));
    eventually("the charge to be lifted", || cgroup.kernel_memory() - empty < charged / 4);
}
