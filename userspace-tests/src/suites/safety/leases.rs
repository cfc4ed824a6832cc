//! A buffer that is used again stays pinned for a while, which must change no result.

use std::io::{Read, Write};
use std::thread;
use std::time::Duration;

use socket2::Socket;

use super::sys::{receive, receive_all, Remap};
use crate::fixture::{eventually, parameter, Transport};
use crate::testbed::fabric::{self, Fabric};
use crate::testbed::flow::{bytes, verify};
use crate::testbed::memory::Cgroup;
use crate::testbed::sys::{in_child, Region, PAGE};
use crate::testbed::{add, ledger::Ledger};
use crate::Registry;

const SIZE: usize = 256 << 10;
const PAGES: i64 = (SIZE / PAGE) as i64;
const ROUNDS: u64 = 6;

type Body = fn(&Fabric, &Ledger);

pub fn register(tests: &mut Registry) {
    let bodies: [(_, Body); 7] = [
        ("follow_the_program", follow_the_program),
        ("obey_protections", obey_protections),
        ("stay_with_the_parent", stay_with_the_parent),
        ("expire", expire),
        ("end_with_the_socket", end_with_the_socket),
        ("not_of_shared_memory", not_of_shared_memory),
        ("not_in_a_small_cgroup", not_in_a_small_cgroup),
    ];
    for (name, body) in bodies {
        add(tests, format!("safety::leases::{name}"), move || {
            let _lasting = ["zcopy_patience_ms", "zcopy_lease_ms"].map(|it| parameter(it, 10_000));
            let (_settings, fabric) = (fabric::choose(Transport::Strict), Fabric::standing());
            let ledger = Ledger::open(fabric.hosts());
            body(&fabric, &ledger);
            ledger.settle();
        });
    }
}

/// A connection, and a buffer at each end.
struct Ends {
    client: Socket,
    server: Socket,
    source: Region,
    target: Region,
    position: usize,
}

impl Ends {
    fn new(fabric: &Fabric, region: fn(usize) -> Region) -> Self {
        let (client, server) = fabric.pair();
        Self { client, server, source: region(SIZE), target: region(SIZE), position: 0 }
    }

    /// Moves bytes that neither buffer has held before. No thread begins or ends meanwhile, which
    /// would change the address space.
    fn pass(&mut self, rounds: u64) {
        let (start, done) = (self.position, std::sync::Barrier::new(2));
        let positions = || (start..).step_by(SIZE + 1).take(rounds as usize);
        thread::scope(|scope| {
            scope.spawn(|| {
                for position in positions() {
                    receive_all(&self.server, &self.target);
                    self.target.with(self.target.whole(), |data| verify(position, data));
                    done.wait();
                }
            });
            for position in positions() {
                self.source.put(0, bytes(position, SIZE));
                thread::sleep(Duration::from_millis(20));
                self.send().unwrap();
                done.wait();
            }
        });
        self.position += rounds as usize * (SIZE + 1);
    }

    fn send(&self) -> std::io::Result<()> {
        self.source.with(self.source.whole(), |data| (&self.client).write_all(data))
    }

    /// Goes on until a call at each end has done without pinning.
    fn lease(&mut self, fabric: &Fabric, ledger: &Ledger) {
        eventually("both buffers to be leased", || {
            let before = fabric.hosts().map(|host| host.stats());
            self.pass(ROUNDS);
            let mut rises =
                fabric.hosts().into_iter().zip(&before).map(|(a, b)| a.stats().since(b));
            rises.all(|rise| rise["zcopy_pins"] < ROUNDS && rise["registrations"] >= ROUNDS)
                && ledger.pins() == 2 * PAGES
        });
    }
}

fn follow_the_program(fabric: &Fabric, ledger: &Ledger) {
    let mut ends = Ends::new(fabric, Region::new);
    for remap in Remap::ALL {
        ends.lease(fabric, ledger);
        // The ends of a range are looked at anyway.
        [&ends.source, &ends.target].iter().for_each(|it| remap.apply_to(it, PAGE..2 * PAGE));
        ends.pass(1);
    }
}

fn obey_protections(fabric: &Fabric, ledger: &Ledger) {
    let mut ends = Ends::new(fabric, Region::new);
    ends.lease(fabric, ledger);
    ends.source.put(0, &[7; SIZE]);
    ends.target.put(0, &[9; SIZE]);
    ends.target.forbid_writing();
    thread::scope(|scope| {
        scope.spawn(|| ends.send().unwrap());
        let refused = receive(&ends.server, &ends.target, ends.target.whole()).unwrap_err();
        assert_eq!(refused.raw_os_error(), Some(libc::EFAULT));
        let mut later = vec![0; SIZE];
        (&ends.server).read_exact(&mut later).unwrap();
        assert!(later == [7; SIZE]);
    });
    assert!(ends.target.with(ends.target.whole(), |data| data == [9; SIZE]));
}

/// A child has the same addresses and the same socket, but pages of its own.
fn stay_with_the_parent(fabric: &Fabric, ledger: &Ledger) {
    let mut ends = Ends::new(fabric, Region::new);
    ends.lease(fabric, ledger);
    let last = ends.target.with(ends.target.whole(), <[u8]>::to_vec);
    in_child(|| ends.pass(ROUNDS));
    assert!(ends.target.with(ends.target.whole(), |data| data == last));
    ends.pass(ROUNDS);
}

/// Other traffic does not prolong them.
fn expire(fabric: &Fabric, ledger: &Ledger) {
    let _short = parameter("zcopy_lease_ms", 3000);
    let mut ends = Ends::new(fabric, Region::new);
    ends.lease(fabric, ledger);
    eventually("the leases to end", || {
        crate::suites::upgrade::exchange(&ends.client, &ends.server);
        ledger.pins() == 0
    });
}

fn end_with_the_socket(fabric: &Fabric, ledger: &Ledger) {
    let mut ends = Ends::new(fabric, Region::new);
    ends.lease(fabric, ledger);
    drop(ends.client);
    assert!(ledger.pins() <= PAGES);
    drop(ends.server);
    assert_eq!(ledger.pins(), 0);
}

/// Checks that every call pins, and leaves nothing pinned.
fn assert_no_lease(mut ends: Ends, fabric: &Fabric, ledger: &Ledger) {
    ends.pass(ROUNDS);
    assert!(fabric.hosts().iter().all(|host| host.count("zcopy_pins") >= ROUNDS));
    assert_eq!(ledger.pins(), 0);
}

fn not_of_shared_memory(fabric: &Fabric, ledger: &Ledger) {
    assert_no_lease(Ends::new(fabric, Region::shared), fabric, ledger);
}

/// Pages that the program has freed would still count against its limit. It makes no difference that
/// the socket is of a cgroup with room.
fn not_in_a_small_cgroup(fabric: &Fabric, ledger: &Ledger) {
    let inherited = Ends::new(fabric, Region::new);
    let group = Cgroup::enter();
    group.limit(6 << 20);
    assert_no_lease(inherited, fabric, ledger);
    fabric.hosts().iter().for_each(|host| host.clear_counters());
    assert_no_lease(Ends::new(fabric, Region::new), fabric, ledger);
}
