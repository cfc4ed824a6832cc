//! Opening, using and closing a connection take no more instructions in a crowd than alone.
//!
//! The module's counters would miss a walk over every connection. Here the guest has one processor,
//! and a clock that counts its instructions, so the figures include both ends, the kernel's workers
//! and the soft device, and do not depend on the host's speed.

use std::mem::MaybeUninit;
use std::os::unix::process::parent_id;
use std::time::Duration;
use std::{fs, thread};

use socket2::Socket;

use super::add_for;
use crate::fixture::{eventually, module, sys, Side, Transport};
use crate::testbed::fabric::{transport, Fabric};
use crate::testbed::flow::ping;
use crate::Registry;

/// How many connections a figure is the mean of.
const SAMPLE: u64 = 40;
/// How much more a step may cost in a crowd, in percent.
const GROWTH: u64 = 15;
/// Time for the timers that traffic starts to run.
const REST: Duration = Duration::from_secs(5);
/// The most instructions that a second of an idle stream in auto mode may take, at both ends.
const HEARTBEATS: u64 = 14_000;
/// The clock leaps ahead whenever the guest is idle, so the limit that counts is the guest's own.
const TIMEOUT: u64 = 86_400;

pub fn register(tests: &mut Registry) {
    let crowds = [
        (Transport::Sdp, 1000),
        (Transport::Strict, 1000),
        (Transport::Auto, 200),
        (Transport::Sdp, 10_000),
        (Transport::Strict, 10_000),
    ];
    for (transport, crowd) in crowds {
        let test = add_for(tests, transport, "cost", &crowd.to_string(), move || compare(crowd));
        test.stock_only().icount_only().timeout(TIMEOUT);
        if crowd > 1000 || transport == Transport::Auto {
            test.soak();
        }
    }
    tests
        .add("limits::cost::enabling", enabling)
        .exclusive()
        .stock_only()
        .icount_only()
        .timeout(TIMEOUT);
}

/// A connection of one request, with and without `sdp enable`.
fn enabling() {
    const CONNECTIONS: u64 = 200;
    let _defaults = module::defaults();
    let cost = |choice: &str, open: fn() -> Socket| {
        fs::write("/proc/net/sdp_choices", choice).unwrap();
        let listener = Side::B.run(open);
        listener.bind(&Side::B.address(false, 0).into()).unwrap();
        listener.listen(1).unwrap();
        let address = listener.local_addr().unwrap();
        let sample = || {
            let start = instructions();
            for _ in 0..CONNECTIONS {
                let client = open();
                client.set_linger(Some(Duration::ZERO)).unwrap();
                client.connect(&address).unwrap();
                let server = listener.accept().unwrap().0;
                for (from, to) in [(&client, &server), (&server, &client)] {
                    assert_eq!(
                        (from.send(b"!").unwrap(), to.recv(&mut [MaybeUninit::uninit()]).unwrap()),
                        (1, 1)
                    );
                }
            }
            (instructions() - start) / CONNECTIONS
        };
        let least = Side::A.run(|| [(); 4].map(|()| sample())).into_iter().min().unwrap();
        module::forget_choices();
        least
    };
    let unasking = || Transport::Tcp.open(false).unwrap();
    // As the preload library does.
    let asking = || {
        let socket = Transport::Tcp.open(false).unwrap();
        sys::set_option(&socket, libc::IPPROTO_TCP, libc::TCP_ULP, b"sdp").unwrap();
        socket
    };
    let (plain, uncovered) = (cost("forget host", unasking), cost("enable unit other", unasking));
    let (asked, covered) = (cost("forget host", asking), cost("enable all-namespaces", unasking));
    println!("instructions: {plain} on TCP, {uncovered} uncovered, {asked} when asked for, {covered} covered");
    assert!(uncovered * 100 <= plain * 101 && uncovered < covered && covered * 100 <= asked * 101);
}

/// The instructions so far of every task but the harness, once the last calls' timers have run.
fn instructions() -> u64 {
    thread::sleep(REST);
    let figure = |path: &str, start: &str, index| -> u64 {
        let table = fs::read_to_string(path).unwrap();
        let row = table.lines().find_map(|line| line.strip_prefix(start)).unwrap();
        row.split(' ').nth(index).unwrap().parse().unwrap()
    };
    // Each is a count of the nanoseconds spent running.
    figure("/proc/schedstat", "cpu0 ", 6)
        - figure(&format!("/proc/{}/schedstat", parent_id()), "", 0)
}

/// The instructions of a [`REST`] in which no program does anything. Each sample spans many of them,
/// since a timer's period need not divide one.
fn resting() -> u64 {
    const RESTS: u32 = 10;
    let sample = || {
        let start = instructions();
        thread::sleep(REST * (RESTS - 1));
        (instructions() - start) / u64::from(RESTS)
    };
    sample().min(sample())
}

fn compare(crowd: usize) {
    let fabric = Fabric::standing();
    let listener = fabric.far.listener();
    let open = |count| (0..count).map(|_| fabric.join_on_rdma(&listener)).collect::<Vec<_>>();
    let measure = || {
        let (others, start) = (fabric.count("connections"), instructions());
        let pairs = open(SAMPLE as usize);
        let opened = instructions();
        pairs.iter().for_each(ping);
        let used = instructions();
        drop(pairs);
        thread::sleep(REST);
        eventually("the connections to go", || fabric.count("connections") == others);
        [opened - start, used - opened, instructions() - used].map(|total| total / SAMPLE)
    };

    // The kernel's own housekeeping, and filling its caches, only ever add to a sample.
    let least = || {
        let samples = [(); 3].map(|()| measure());
        [0, 1, 2].map(|step| samples.iter().map(|sample| sample[step]).min().unwrap())
    };
    let alone = least();
    // Only streams in auto mode may cost anything at rest. Their heartbeats are no part of another
    // connection's steps, and must not get dearer in a crowd either.
    let few = (transport() == Transport::Auto).then(|| {
        let (empty, _pairs) = (resting(), open(SAMPLE as usize));
        (empty, (resting() - empty) / SAMPLE)
    });
    eventually("the connections to go", || fabric.count("connections") == 0);
    let _crowd = open(crowd);
    assert_eq!(fabric.count("connections"), 2 * crowd as u64);
    let heartbeats = few.map_or(0, |(empty, few)| {
        let total = resting() - empty;
        let each = total / crowd as u64;
        println!("instructions to rest: {few} among {SAMPLE}, {each} among {crowd}");
        assert!(each * 100 <= few * (100 + GROWTH), "{few} grew to {each}");
        assert!(each <= HEARTBEATS * REST.as_secs(), "{each} at rest");
        total / SAMPLE
    });
    let [opening, using, closing] = least();
    let crowded = [opening - heartbeats, using - heartbeats, closing - 2 * heartbeats];
    println!("instructions to open, use and close: {alone:?} alone, {crowded:?} among {crowd}");
    for (alone, crowded) in alone.into_iter().zip(crowded) {
        assert!(alone > 0, "nothing was counted");
        assert!(crowded * 100 <= alone * (100 + GROWTH), "{alone} grew to {crowded}");
    }
}
