//! A buffer that is used again stays pinned for a while, which must change no result.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{channel, Receiver, Sender};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use nix::sys::wait::{waitpid, WaitStatus};
use socket2::Socket;

use super::sys::{receive, receive_all, ProtectionKey, Remap};
use crate::fixture::{eventually, parameter, Transport};
use crate::suites::differential::sys::fork;
use crate::testbed::fabric::{self, Fabric};
use crate::testbed::flow::{bytes, verify};
use crate::testbed::memory::Cgroup;
use crate::testbed::sys::{Region, PAGE};
use crate::testbed::{add, ledger::Ledger};
use crate::Registry;

const SIZE: usize = 256 << 10;
const PAGES: i64 = (SIZE / PAGE) as i64;
const ROUNDS: u64 = 6;

type Body = fn(&Fabric, &Ledger);

pub fn register(tests: &mut Registry) {
    let bodies: [(_, Body); 8] = [
        ("follow_the_program", follow_the_program),
        ("obey_protections", obey_protections),
        ("obey_protection_keys", obey_protection_keys),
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

/// A thread that fills a buffer when it is told which bytes to expect. It lasts, because the end of a
/// thread changes the address space.
struct Reader(Sender<usize>, Receiver<()>);

impl Reader {
    fn new(server: &Arc<Socket>, target: &Arc<Region>) -> Self {
        let ((order, orders), (report, reports)) = (channel(), channel());
        let (server, target) = (Arc::downgrade(server), Arc::downgrade(target));
        thread::spawn(move || {
            for position in orders {
                let (server, target) = server.upgrade().zip(target.upgrade()).unwrap();
                receive_all(&server, &target);
                target.with(target.whole(), |data| verify(position, data));
                drop((server, target));
                report.send(()).unwrap();
            }
        });
        Self(order, reports)
    }
}

/// A connection, and a buffer at each end.
struct Ends {
    client: Socket,
    server: Arc<Socket>,
    source: Region,
    target: Arc<Region>,
    reader: Option<Reader>,
    position: usize,
}

impl Ends {
    fn new(fabric: &Fabric, region: fn(usize) -> Region) -> Self {
        let (client, server) = fabric.pair();
        let (server, target) = (Arc::new(server), Arc::new(region(SIZE)));
        Self { client, server, source: region(SIZE), target, reader: None, position: 0 }
    }

    /// In each round, moves bytes that neither buffer has held before.
    fn pass(&mut self, rounds: u64) {
        let reader = self.reader.get_or_insert_with(|| Reader::new(&self.server, &self.target));
        for _ in 0..rounds {
            self.position += SIZE + 1;
            reader.0.send(self.position).unwrap();
            self.source.put(0, bytes(self.position, SIZE));
            thread::sleep(Duration::from_millis(20));
            self.source.with(self.source.whole(), |data| (&self.client).write_all(data)).unwrap();
            reader.1.recv().unwrap();
        }
    }

    /// Goes on until both buffers stay pinned, and have been used so.
    fn lease(&mut self, ledger: &Ledger) {
        eventually("both buffers to be leased", || {
            (0..2).all(|_| {
                self.pass(1);
                ledger.pins() == 2 * PAGES
            })
        });
    }
}

fn follow_the_program(fabric: &Fabric, ledger: &Ledger) {
    let mut ends = Ends::new(fabric, Region::new);
    for remap in Remap::ALL {
        ends.lease(ledger);
        remap.apply_to(&ends.source, PAGE..2 * PAGE);
        assert_eq!(ledger.pins(), 0);
        ends.lease(ledger);
        remap.apply_to(&ends.target, PAGE..2 * PAGE);
        ends.pass(1);
    }
}

fn obey_protections(fabric: &Fabric, ledger: &Ledger) {
    let mut ends = Ends::new(fabric, Region::new);
    ends.lease(ledger);
    ends.target.put(0, &[9; SIZE]);
    ends.target.forbid_writing();
    assert_eq!(ledger.pins(), 0);
    thread::scope(|scope| {
        scope.spawn(|| (&ends.client).write_all(&vec![7; SIZE]).unwrap());
        let refused = receive(&ends.server, &ends.target, ends.target.whole()).unwrap_err();
        assert_eq!(refused.raw_os_error(), Some(libc::EFAULT));
        let mut later = vec![0; SIZE];
        (&*ends.server).read_exact(&mut later).unwrap();
        assert!(later == [7; SIZE]);
    });
    assert!(ends.target.with(ends.target.whole(), |data| data == [9; SIZE]));
}

/// Taking a key's rights away changes no page table.
fn obey_protection_keys(fabric: &Fabric, ledger: &Ledger) {
    let mut ends = Ends::new(fabric, Region::new);
    let key = ProtectionKey::on(&ends.source, PAGE..2 * PAGE);
    ends.lease(ledger);
    let reader = ends.reader.as_ref().unwrap();
    reader.0.send(ends.position).unwrap();
    ends.source.with(ends.source.whole(), |data| {
        key.allow(false);
        let sent = ends.client.send(data).unwrap_or(0);
        key.allow(true);
        assert!(sent <= PAGE, "{sent} bytes were sent");
        (&ends.client).write_all(&data[sent..]).unwrap();
    });
    reader.1.recv().unwrap();
}

/// A child has the same addresses and the same socket, but pages of its own.
fn stay_with_the_parent(fabric: &Fabric, ledger: &Ledger) {
    let mut ends = Ends::new(fabric, Region::new);
    let (mut go, mut wait) = UnixStream::pair().unwrap();
    let child = fork(|| {
        wait.read_exact(&mut [0]).unwrap();
        ends.position = 1 << 30;
        ends.pass(1);
    });
    ends.lease(ledger);
    go.write_all(b"!").unwrap();
    assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
    ends.target.with(ends.target.whole(), |data| verify(ends.position, data));
    ends.pass(ROUNDS);
}

/// Other traffic does not prolong them.
fn expire(fabric: &Fabric, ledger: &Ledger) {
    let _short = parameter("zcopy_lease_ms", 3000);
    let mut ends = Ends::new(fabric, Region::new);
    ends.lease(ledger);
    eventually("the leases to end", || {
        ends.client.write_all(b"!").and_then(|()| (&*ends.server).read_exact(&mut [0])).unwrap();
        ledger.pins() == 0
    });
}

fn end_with_the_socket(fabric: &Fabric, ledger: &Ledger) {
    let mut ends = Ends::new(fabric, Region::new);
    ends.lease(ledger);
    drop(ends.client);
    assert!(ledger.pins() <= PAGES);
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

/// The pages could not be swapped out. It makes no difference that
/// the socket is of a cgroup with room.
fn not_in_a_small_cgroup(fabric: &Fabric, ledger: &Ledger) {
    let inherited = Ends::new(fabric, Region::new);
    let group = Cgroup::enter();
    group.limit(6 << 20);
    assert_no_lease(inherited, fabric, ledger);
    fabric.hosts().iter().for_each(|host| host.clear_counters());
    assert_no_lease(Ends::new(fabric, Region::new), fabric, ledger);
}
