//! Things break around datagram sockets. Datagrams may be lost meanwhile, but none may be wrong,
//! UD sends must resume, and nothing may be left behind.

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use super::{await_no_queue_pairs, pair, port_of};
use crate::fixture::datagram::{Port, Protocol::Sdp};
use crate::fixture::{
    eventually, kernel, module, parameter, pattern, provider, Kernel, Provider, Side,
};
use crate::suites::differential::sys::connect;
use crate::testbed::add;
use crate::testbed::fabric::Fabric;
use crate::testbed::inject::{self, Allocator, Workers};
use crate::testbed::ledger::Ledger;
use crate::Registry;

pub fn register(tests: &mut Registry) {
    add(tests, "datagram::faults::device_removal", device_removal);
    add(tests, "datagram::faults::namespace_and_module", namespace_and_module).soak();
    add(tests, "datagram::faults::link", link).soak();
    add(tests, "datagram::faults::churn", churn).soak();
    add(tests, "datagram::faults::no_inline_sends", no_inline_sends).rxe_only();
    add(tests, "datagram::faults::allocation_in_the_caller", allocation_in_the_caller).debug_only();
    add(tests, "datagram::faults::allocation_in_the_workers", allocation_in_the_workers)
        .debug_only();
}

/// The column that counts the best path that this provider has.
fn best() -> &'static str {
    if provider() == Provider::Rxe {
        "ud_rx"
    } else {
        "udp_rx"
    }
}

/// Sends a datagram whose length says what it holds. It may be refused.
fn send_checkable(from: &Port, to: &Port) {
    let length = [fastrand::usize(6..200), fastrand::usize(6..6000)][fastrand::usize(..2)];
    let _ = from.send_to(&pattern::bytes(length as u64, length), to.address());
}

fn check(bytes: &[u8]) {
    if bytes != b"reach" && bytes != b"warm" {
        pattern::check(bytes.len() as u64, 0, bytes);
    }
}

/// Runs `work` while verified datagrams flow both ways.
fn under_traffic(a: &Port, b: &Port, work: impl FnOnce()) {
    let is_over = AtomicBool::new(false);
    let pause = Duration::from_millis(if kernel() == Kernel::Debug { 50 } else { 5 });
    thread::scope(|scope| {
        for (port, other) in [(a, b), (b, a)] {
            port.set_read_timeout(Some(Duration::from_millis(5))).unwrap();
            let is_over = &is_over;
            scope.spawn(move || {
                let mut buffer = [0; 8000];
                while !is_over.load(Relaxed) {
                    send_checkable(port, other);
                    port.recv(&mut buffer).into_iter().for_each(|length| check(&buffer[..length]));
                    thread::sleep(pause);
                }
            });
        }
        work();
        is_over.store(true, Relaxed);
    });
}

#[track_caller]
fn await_flow(ports: [&Port; 2], column: &str) {
    let before = ports.map(|port| port.count(column));
    eventually(&format!("{column} to rise at both ends"), || {
        ports.iter().zip(before).all(|(port, before)| port.count(column) > before + 3)
    });
}

/// The sockets outlive the devices, and carry on over UDP.
fn device_removal() {
    let fabric = Fabric::with_devices();
    let ledger = Ledger::open(fabric.hosts());
    let [a, b] = fabric.hosts().map(port_of);
    under_traffic(&a, &b, || {
        for host in fabric.hosts() {
            await_flow([&a, &b], best());
            host.remove_device();
            assert_eq!(host.count("dgram_queue_pairs"), 0);
            await_flow([&a, &b], "udp_rx");
            host.add_device();
        }
        await_flow([&a, &b], best());
    });
    drop((a, b));
    ledger.settle();
}

fn namespace_and_module() {
    let Fabric { near, far } = Fabric::with_devices();
    let (a, b) = (port_of(&near), port_of(&far));
    a.reach(&b, b.address(), best());
    assert!(module::try_unload().is_err());
    (0..20).for_each(|_| send_checkable(&b, &a));
    if kernel() == Kernel::Debug {
        // There two soft-RoCE devices can take so long to go that the kernel complains of their links.
        near.remove_device();
    }
    drop(b);
    far.abandon();
    eventually("the namespace to go, and its link with it", || {
        !near.proc_net("dev").contains(&near.link) && !near.has_device()
    });
    drop(a);

    // The module goes while closed sockets still have sends, timers and searches.
    let (a, b) = pair(false);
    a.reach(&b, b.address(), best());
    let newcomer = Sdp.on(Side::A, false);
    (0..20).for_each(|_| [&a, &newcomer].into_iter().for_each(|port| send_checkable(port, &b)));
    drop((a, b, newcomer));
    module::unload();
    module::load();
}

/// Loss, reordering, an outage, a smaller MTU, and an address that goes and comes back.
fn link() {
    let fabric = Fabric::with_devices().with_netem();
    let ledger = Ledger::open(fabric.hosts());
    let [a, b] = fabric.hosts().map(port_of);
    let (near, far) = (&fabric.near, &fabric.far);
    let await_fallback = || eventually("the lease to end", || a.row()["transport"] == "udp");
    under_traffic(&a, &b, || {
        fabric.impair("loss 20% delay 3ms 3ms duplicate 5%");
        await_flow([&a, &b], best());
        fabric.impair("loss 100%");
        await_fallback();
        fabric.mend();
        await_flow([&a, &b], best());

        near.set_link(false);
        await_fallback();
        near.set_link(true);
        await_flow([&a, &b], best());

        far.tool(&format!("ip address flush dev {}", far.link));
        await_fallback();
        far.tool(&format!("ip address add {}/30 dev {}", far.address, far.link));
        await_flow([&a, &b], best());
    });
    for host in fabric.hosts() {
        host.tool(&format!("ip link set {} mtu 1500", host.link));
    }
    // Once the old path has failed, what no longer fits goes over UDP, and the rest by UD again.
    eventually("a long datagram to arrive", || {
        a.send_to(&[9; 3000], b.address()).unwrap();
        b.drain().contains(&vec![9; 3000])
    });
    a.reach(&b, b.address(), best());
    drop((a, b));
    ledger.settle();
}

/// Threads make, use, connect and close sockets all at once, and share two that stay.
fn churn() {
    let (a, b) = pair(false);
    let work = || {
        for _ in 0..60 {
            let brief = Side::A.run(|| Sdp.bind((Ipv4Addr::UNSPECIFIED, 0)));
            for _ in 0..fastrand::usize(..30) {
                match fastrand::u8(..10) {
                    0 => drop(brief.connect(b.address())),
                    1 => drop(connect(&brief, &[0; 16])),
                    2 => drop(a.set_ttl(fastrand::u32(10..12))),
                    3 => b.drain().iter().for_each(|bytes| check(bytes)),
                    4 => thread::sleep(Duration::from_millis(5)),
                    5 => send_checkable(&a, &b),
                    _ => send_checkable(&brief, &b),
                }
            }
        }
    };
    under_traffic(&a, &b, || {
        thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(work))));
        await_flow([&a, &b], best());
    });
    drop((a, b));
    await_no_queue_pairs();
}

/// As on a card that has none.
fn no_inline_sends() {
    let (_none, (a, b)) = (parameter("sdp_inline_thresh", 0), pair(false));
    for size in [0, 1, 64] {
        eventually("that size to go by UD send", || {
            a.pass(&pattern::bytes(1, size), &b, b.address()).1
        });
    }
}

/// Each allocation and user copy of each call fails in turn.
fn allocation_in_the_caller() {
    inject::prepare();
    let (a, b) = pair(false);
    crate::fixture::set_int_option(&b.options(), libc::SOL_IP, libc::IP_PKTINFO, 1).unwrap();
    let to = b.address().into();
    let send = |length: usize, flags| {
        let bytes = pattern::bytes(length as u64, length);
        drop(a.options().send_to_with_flags(&bytes, &to, flags));
    };
    let receive = |flags| {
        let message =
            crate::suites::differential::sys::recvmsg(&b, &[8000], flags | libc::MSG_DONTWAIT);
        message.iter().for_each(|message| check(&message.parts[0][..message.length]));
    };
    let steps: [(&str, &dyn Fn()); 6] = [
        ("socket", &|| {
            drop(socket2::Socket::new(crate::abi::AF_INET6_SDP.into(), socket2::Type::DGRAM, None))
        }),
        ("short send", &|| send(100, 0)),
        ("long send", &|| send(6000, 0)),
        ("cork", &|| [libc::MSG_MORE, 0].into_iter().for_each(|flags| send(0, flags))),
        ("peek", &|| receive(libc::MSG_PEEK)),
        ("receive", &|| receive(0)),
    ];
    for (name, step) in steps {
        let faults = (1..500).take_while(|&nth| {
            a.reach(&b, b.address(), best());
            send(100, 0);
            let struck = inject::fail_nth(nth, step).1;
            send(0, 0);
            b.drain().iter().for_each(|bytes| check(bytes));
            struck
        });
        let faults = faults.count();
        println!("{name}: {faults} faults");
        assert!((1..499).contains(&faults));
    }
    drop((a, b));
    await_no_queue_pairs();
}

/// Queue pairs, paths, table entries and room in the inbox all fail to be made, now and then.
fn allocation_in_the_workers() {
    let fabric = Fabric::with_devices();
    let ledger = Ledger::open(fabric.hosts());
    for (allocator, percent) in
        [(Allocator::Slab, 1), (Allocator::Slab, 5), (Allocator::Slab, 30), (Allocator::Pages, 20)]
    {
        let ports: Vec<_> = (0..8).map(|_| fabric.hosts().map(port_of)).collect();
        let workers = Workers::mark(allocator);
        workers.fail_randomly(percent);
        for _ in 0..40 {
            for [a, b] in &ports {
                send_checkable(a, b);
                send_checkable(b, a);
                [a, b].into_iter().flat_map(Port::drain).for_each(|bytes| check(&bytes));
            }
            thread::sleep(Duration::from_millis(20));
        }
        println!("{percent}% of {allocator:?}: {} faults", workers.failures());
        // At the lowest rates a round may by chance have none.
        assert!(percent < 20 || workers.failures() > 0, "no fault struck");
        drop(workers);
        ports.iter().for_each(|[a, b]| a.reach(b, b.address(), best()));
    }
    ledger.settle();
}
