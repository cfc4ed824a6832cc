//! Many idle connections in auto mode, which must have no queue pair and take little memory.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::time::{Duration, Instant};

use nix::sys::resource::{setrlimit, Resource};
use socket2::Socket;

use super::{add, assert_on_rdma, exchange, join};
use crate::fixture::module::defaults;
use crate::fixture::{eventually_within, Side, Status, Transport};
use crate::testbed::memory::kernel_memory;
use crate::Registry;

/// How much more than TCP's each end of an idle connection may take.
const MAX_EXTRA: i64 = 512;
/// Well within the ports that a client has for one listener.
const PER_LISTENER: usize = 5000;

pub fn register(tests: &mut Registry) {
    // Lockdep, KASAN and kmemleak add more to each lock and allocation than the limit allows in all.
    add(tests, "crowd::five_thousand", || crowd(5000, 5)).timeout(300).stock_only();
    add(tests, "crowd::hundred_thousand", || crowd(100_000, 100)).timeout(3000).soak().stock_only();
}

/// Connections that have each carried an exchange, and the kernel's memory for each end.
fn open(kind: Transport, count: usize) -> (Vec<(Socket, Socket)>, i64) {
    let (before, mut pairs) = (kernel_memory(), Vec::with_capacity(count));
    while pairs.len() < count {
        let listener = kind.listener(Side::B);
        pairs.extend((0..PER_LISTENER).map(|_| {
            let (client, server) = join(kind.socket(Side::A, false), &listener);
            client.set_linger(Some(Duration::ZERO)).unwrap();
            exchange(&client, &server);
            (client, server)
        }));
    }
    (pairs, (kernel_memory() - before) / (2 * count as i64))
}

/// How many rows the clients' listing has. It is read with pauses, in each of which a connection
/// is made and used.
fn list_between_connects() -> usize {
    let listener = Transport::Auto.listener(Side::B);
    let file = Side::A.run(|| File::open("/proc/thread-self/net/sdp_sockets")).unwrap();
    let mut rows = 0;
    for line in BufReader::new(file).lines().skip(1) {
        line.unwrap();
        rows += 1;
        if rows % 1000 == 0 {
            let (client, server) = join(Transport::Auto.socket(Side::A, false), &listener);
            client.set_linger(Some(Duration::ZERO)).unwrap();
            exchange(&client, &server);
        }
    }
    rows
}

fn crowd(count: usize, busy: usize) {
    let _defaults = defaults();
    setrlimit(Resource::RLIMIT_NOFILE, 1 << 19, 1 << 19).unwrap();
    let before = Side::A.stats();
    // Room that was free within slabs makes ours look cheaper, so only the long test is exact.
    let (ours, our_cost) = open(Transport::Auto, count);
    let (plain, tcps_cost) = open(Transport::Tcp, count);
    println!("each end takes {our_cost} bytes, and on TCP {tcps_cost}");
    assert_eq!(list_between_connects(), count);
    assert_eq!(Side::A.stats().since(&before)["connects"], 0);
    // They take turns, so that none is idle while the others earn their queue pairs.
    let chosen = || ours.iter().step_by(count / busy);
    eventually_within(Duration::from_secs(120), "the switches", || {
        chosen().for_each(|(client, server)| (0..32).for_each(|_| exchange(client, server)));
        chosen().all(|(client, server)| {
            [client, server].map(Status::of).iter().all(Status::is_upgraded)
        })
    });
    chosen().for_each(|(client, server)| assert_on_rdma(client, server));
    assert_eq!(Side::A.stats().since(&before)["upgrades"], busy as u64);
    assert!(our_cost - tcps_cost <= MAX_EXTRA);
    // This is for the reader. The benchmark's `closing` judges it.
    let [ours, plain] = [ours, plain].map(|pairs| {
        let start = Instant::now();
        drop(pairs);
        start.elapsed()
    });
    println!("closing them took {ours:.1?}, and on TCP {plain:.1?}");
}
