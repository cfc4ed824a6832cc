//! What is measured, on which transports, and what SDP is meant to reach.

use anyhow::{ensure, Result};

use crate::ends::{Cost, Fault, Job, Path, Period};
use crate::programs::{Program, Test};
use crate::target::{Limit, Target};
use crate::transport::Transport::{self, *};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

const SDP: &[Transport] = &[Native, Upgraded];
/// rsockets is judged by the better of these.
const RSOCKETS: &[Transport] = &[Rsockets, RsocketsNoSpin];
/// All that `rstream` can drive.
const SOCKETS: &[Transport] = &[Native, Upgraded, Rsockets, RsocketsNoSpin, Smc, Tcp];
const KERNEL_SOCKETS: &[Transport] = &[Native, Upgraded, Smc, Tcp];

/// Makes a work, given the zero-copy threshold.
type Recipe = fn(u64) -> Work;

/// Short connections come late: they leave thousands of timers running. `failover` removes a device.
const WORKS: [(&str, Recipe); 23] = [
    ("latency", |_| latency()),
    ("bulk", |_| bulk()),
    ("sizes", sizes),
    ("bursts", bursts),
    ("stream", |_| stream()),
    ("nagle", |_| nagle()),
    ("cpu", |_| cpu()),
    ("counts", |_| counts()),
    ("paths", |_| paths()),
    ("placement", |_| placement()),
    ("datagram", |_| datagram()),
    ("redis", |_| redis()),
    ("nginx", |_| server("nginx under wrk, per request", Program::Nginx)),
    ("postgres", |_| server("PostgreSQL under pgbench, per SELECT", Program::Postgres)),
    ("parallel", |_| parallel()),
    ("idle", |_| idle()),
    ("resumable", |_| resumable()),
    ("memory", |_| memory()),
    ("closing", |_| closing()),
    ("connect", |_| connect()),
    ("move", |_| come_and_go()),
    ("requests", |_| requests()),
    ("failover", |_| failover()),
];

/// What a work's table shows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shown {
    PerMessage,
    PerByte,
    /// The cost of a message, which is also plotted.
    BySize,
    /// The module's counters, for each message.
    Counts,
    /// Time that passes, by either clock.
    Duration,
    Bytes,
}

/// One row of a table.
pub struct Case {
    pub label: String,
    pub program: Program,
    pub transports: &'static [Transport],
}

/// One table.
pub struct Work {
    pub name: &'static str,
    pub title: &'static str,
    pub shown: Shown,
    pub cases: Vec<Case>,
    pub targets: Vec<Target>,
}

impl Work {
    fn new(title: &'static str, shown: Shown) -> Self {
        Self { name: "", title, shown, cases: Vec::new(), targets: Vec::new() }
    }

    fn case(mut self, label: &str, program: Program, transports: &'static [Transport]) -> Self {
        self.cases.push(Case { label: label.into(), program, transports });
        self
    }

    /// A case that is known by its program.
    fn by(self, program: Program, transports: &'static [Transport]) -> Self {
        self.case(program.name(), program, transports)
    }

    fn target(mut self, target: Target) -> Self {
        self.targets.push(target);
        self
    }

    /// A target for native and upgraded sockets, in every case that the peers have.
    fn against(self, limit: Limit, name: &'static str, peers: &'static [Transport]) -> Self {
        self.against_for(SDP, limit, name, peers)
    }

    fn against_for(
        self,
        ours: &'static [Transport],
        limit: Limit,
        name: &'static str,
        peers: &'static [Transport],
    ) -> Self {
        let cases = self.cases.iter().filter(|case| case.transports.contains(&peers[0]));
        let pairs = cases.map(|case| [case.program; 2]).collect();
        self.target(Target { ours, limit, name, peers: Some(peers), pairs })
    }

    /// A target whose yardstick is another program, on raw verbs.
    fn against_verbs(
        self,
        ours: &'static [Transport],
        most: f64,
        name: &'static str,
        pair: [Program; 2],
    ) -> Self {
        let (limit, peers) = (Limit::AtMost(most), Some([Verbs].as_slice()));
        self.target(Target { ours, limit, name, peers, pairs: vec![pair] })
    }

    /// A target that sets one case against another on the same transport.
    fn against_itself(self, limit: Limit, name: &'static str, pair: [Program; 2]) -> Self {
        self.target(Target { ours: SDP, limit, name, peers: None, pairs: vec![pair] })
    }
}

pub fn names() -> String {
    WORKS.map(|(name, _)| name).join(", ")
}

pub fn check(wanted: &[String]) -> Result<()> {
    for name in wanted {
        let is_known = WORKS.iter().any(|(known, _)| known == name);
        ensure!(is_known, "no work is called '{name}': choose from {}", names());
    }
    Ok(())
}

/// The works that are named, or all if none is.
pub fn choose(wanted: &[String], threshold: u64) -> Vec<Work> {
    let is_wanted = |name| wanted.is_empty() || wanted.iter().any(|wanted| wanted == name);
    let chosen = WORKS.into_iter().filter(|(name, _)| is_wanted(*name));
    chosen.map(|(name, make)| Work { name, ..make(threshold) }).collect()
}

pub fn size_label(size: u64) -> String {
    match size {
        MIB.. if size % MIB == 0 => format!("{} MiB", size / MIB),
        KIB.. if size % KIB == 0 => format!("{} KiB", size / KIB),
        _ => format!("{size} B"),
    }
}

/// No program drives both rsockets and raw verbs, so SDP runs under one for each.
fn beside_all(work: Work, [rstream, qperf]: [Program; 2], most: f64, verbs: &'static str) -> Work {
    work.by(rstream, SOCKETS)
        .by(qperf, &[Native, Upgraded, Verbs])
        .against(Limit::AtMost(most), verbs, &[Verbs])
        .against(Limit::Below, "rsockets", RSOCKETS)
        .against(Limit::Below, "SMC-R", &[Smc])
}

fn latency() -> Work {
    let work = Work::new("64-byte ping-pong, one way", Shown::PerMessage);
    let rstream = Program::PingPong { size: 64, messages: 4000 };
    let own = Program::Own(Job::PingPong { idle: 0 }, 2000);
    beside_all(work, [rstream, Program::Qperf(Test::PingPong, 64)], 1.05, "qperf's raw verbs")
        .by(own, &[Native, Upgraded, Verbs])
        .against_verbs(SDP, 1.05, "our best on raw verbs", [own; 2])
}

fn bulk() -> Work {
    let work = Work::new("1 MiB messages, per byte", Shown::PerByte);
    let rstream = Program::Burst { size: MIB, messages: 64 };
    beside_all(work, [rstream, Program::Qperf(Test::Stream, MIB)], 1.03, "a raw RDMA Read")
}

/// Sizes up to `largest`, with the last that is copied and the first that is not.
fn sweep(title: &'static str, threshold: u64, largest: u64, program: fn(u64) -> Program) -> Work {
    let mut sizes = vec![1, 16, 256, KIB, 4 * KIB, 16 * KIB, 32 * KIB, 64 * KIB, 128 * KIB];
    sizes.extend([256 * KIB, MIB, 4 * MIB, 16 * MIB].into_iter().filter(|&size| size <= largest));
    sizes.extend([threshold, threshold + 1].into_iter().filter(|_| threshold != 0));
    sizes.sort_unstable();
    sizes.dedup();
    let add = |work: Work, size| work.case(&size_label(size), program(size), SOCKETS);
    let work = sizes.into_iter().fold(Work::new(title, Shown::BySize), add);
    let work = work.against(Limit::AtMost(1.0), "rsockets", RSOCKETS);
    if threshold == 0 {
        return work;
    }
    let step = [program(threshold + 1), program(threshold)];
    work.against_itself(Limit::AtMost(1.05), "a byte less, at the zero-copy threshold", step)
}

fn sizes(threshold: u64) -> Work {
    sweep("Ping-pong of every size, one way", threshold, 16 * MIB, |size| Program::PingPong {
        size,
        messages: (8 * MIB / size).clamp(if size < 4 * MIB { 16 } else { 4 }, 400),
    })
}

/// Beyond 1 MiB, which no transport buffers, a burst is no different from a ping-pong.
fn bursts(threshold: u64) -> Work {
    sweep("A stream of every size, per write", threshold, MIB, |size| Program::Burst {
        size,
        messages: (8 * MIB / size).clamp(16, 30_000),
    })
}

fn small_writes(title: &'static str, program: Program, on: &'static [Transport]) -> Work {
    Work::new(title, Shown::PerMessage)
        .by(program, on)
        .against(Limit::Below, "SMC-R", &[Smc])
        .against(Limit::Below, "TCP", &[Tcp])
}

fn stream() -> Work {
    let rstream = Program::Burst { size: 64, messages: 20_000 };
    small_writes("64-byte writes with TCP_NODELAY, per write", rstream, SOCKETS)
}

fn nagle() -> Work {
    let qperf = Program::Qperf(Test::Stream, 64);
    small_writes("64-byte writes without TCP_NODELAY, per write", qperf, KERNEL_SOCKETS)
}

fn megabytes(path: Path) -> Job {
    Job::Flow { size: MIB, path }
}

fn cpu() -> Work {
    Work::new("The programs' own CPU for 1 MiB messages, per byte", Shown::PerByte)
        .by(Program::OwnCpu(megabytes(Path::Default), 32), KERNEL_SOCKETS)
        .against(Limit::AtMost(0.05), "TCP", &[Tcp])
}

fn counts() -> Work {
    let flow = |size, count| Program::Own(Job::Flow { size, path: Path::Default }, count);
    Work::new("What both ends together do for each message", Shown::Counts)
        .case("64 B ping-pong", Program::Own(Job::PingPong { idle: 0 }, 500), SDP)
        .case("64 B stream", flow(64, 20_000), SDP)
        .case("16 KiB stream", flow(16 * KIB, 400), SDP)
        .case("1 MiB stream", flow(MIB, 16), SDP)
}

fn paths() -> Work {
    let paths = [
        ("Combined mode", Path::Combined),
        ("Pipelined mode", Path::Pipelined),
        ("Non-blocking send", Path::Polling),
        ("sendfile", Path::Sendfile),
        ("MSG_ZEROCOPY", Path::Notified),
        ("Buffered", Path::Buffered),
    ];
    let work = Work::new("1 MiB messages by each path, per byte", Shown::PerByte);
    let add = |work: Work, (name, path)| work.case(name, Program::Own(megabytes(path), 24), SDP);
    let modes = [Path::Pipelined, Path::Combined].map(|path| Program::Own(megabytes(path), 24));
    paths.into_iter().fold(work, add).against_itself(Limit::AtMost(1.0), "Combined mode", modes)
}

fn placement() -> Work {
    let ours = Program::Own(megabytes(Path::Placed), 24);
    let raw = Program::Qperf(Test::Writes, MIB);
    Work::new("Direct placement of 1 MiB, per byte", Shown::PerByte)
        .case("sdp_iowrite", ours, SDP)
        .case("The same, mapped", Program::Own(megabytes(Path::PlacedFromMapping), 24), SDP)
        .case("RDMA Write, by qperf", raw, &[Verbs])
        .against_verbs(SDP, 1.05, "a raw RDMA Write", [ours, raw])
}

fn datagram() -> Work {
    let ours = Program::Own(Job::Datagrams, 2500);
    Work::new("64-byte datagrams, one way", Shown::PerMessage)
        .by(ours, &[Native, Udp])
        .by(Program::UdPingPong, &[Verbs])
        .against_verbs(&[Native], 1.10, "raw verbs", [ours, Program::UdPingPong])
}

fn redis() -> Work {
    let mut work = Work::new("Redis, per request", Shown::PerMessage);
    for command in ["GET", "SET"] {
        for clients in [1, 16, 256] {
            let label =
                format!("{command}, {clients} client{}", if clients > 1 { "s" } else { "" });
            work = work.case(&label, Program::Redis(command, clients), KERNEL_SOCKETS);
        }
    }
    work.against(Limit::Below, "SMC-R", &[Smc])
}

fn server(title: &'static str, program: fn(u64) -> Program) -> Work {
    Work::new(title, Shown::PerMessage)
        .case("1 client", program(1), KERNEL_SOCKETS)
        .case("16 clients", program(16), KERNEL_SOCKETS)
        .against(Limit::Below, "SMC-R", &[Smc])
}

fn parallel() -> Work {
    // SMC-R does not finish this in the lab.
    let on = &[Native, Upgraded, Tcp];
    let program = |streams| Program::Own(Job::Parallel { size: 256 * KIB, streams }, 512);
    let mut work = Work::new("256 KiB messages on many streams at once, per byte", Shown::PerByte)
        .case("1 stream", program(1), on);
    let mut pairs = Vec::new();
    for streams in [4, 16, 64] {
        work = work.case(&format!("{streams} streams"), program(streams), on);
        pairs.push([program(streams), program(1)]);
    }
    let (limit, name) = (Limit::AtMost(1.05), "one stream");
    work.target(Target { ours: SDP, limit, name, peers: None, pairs })
}

fn idle() -> Work {
    let [alone, among] = [0, 1000].map(|idle| Program::Own(Job::PingPong { idle }, 1000));
    Work::new("64-byte ping-pong among idle connections, one way", Shown::PerMessage)
        .case("Alone", alone, SDP)
        .case("Among 1,000", among, SDP)
        .against_itself(Limit::AtMost(1.05), "the same alone", [among, alone])
}

fn resumable() -> Work {
    let flow = |size, count| Program::Own(Job::Flow { size, path: Path::Default }, count);
    let on = &[Upgraded, Resumable];
    Work::new("A stream that can go back to TCP, per message", Shown::PerMessage)
        .case("64 B ping-pong", Program::Own(Job::PingPong { idle: 0 }, 2000), on)
        .case("64 B stream", flow(64, 100_000), on)
        .case("16 KiB stream", flow(16 * KIB, 1000), on)
        .case("1 MiB stream", flow(MIB, 32), on)
        .against_for(&[Resumable], Limit::AtMost(1.03), "strict mode", &[Upgraded])
}

fn memory() -> Work {
    Work::new("The kernel's slabs for an idle connection", Shown::Bytes)
        .by(Program::Own(Job::Crowd(Cost::Memory), 10_000), &[Auto, Tcp])
}

fn closing() -> Work {
    Work::new("Closing one of 10,000 idle connections", Shown::PerMessage)
        .by(Program::Own(Job::Crowd(Cost::Closing), 10_000), &[Auto, Tcp])
        .against_for(&[Auto], Limit::AtMost(1.5), "TCP", &[Tcp])
}

fn failover() -> Work {
    let cases = [
        ("Stall, RoCE dropped", Fault::SilentLoss, Period::Stall),
        ("Return, RoCE passed again", Fault::SilentLoss, Period::Return),
        ("Stall, device removed", Fault::DeviceRemoved, Period::Stall),
        ("Return, device added again", Fault::DeviceRemoved, Period::Return),
    ];
    let add = |work: Work, (label, fault, period)| {
        work.case(label, Program::Own(Job::Failover(fault, period), 1), &[Resumable])
    };
    cases.into_iter().fold(Work::new("A failure of RDMA, and its repair", Shown::Duration), add)
}

fn connect() -> Work {
    Work::new("Connect, accept and close", Shown::PerMessage)
        .by(Program::Own(Job::Connect, 300), &[Native, Upgraded, Verbs, Smc, Tcp])
        .against_for(&[Native], Limit::AtMost(1.10), "rdma_cm", &[Verbs])
}

fn come_and_go() -> Work {
    let [ours, raw] = [Job::Move, Job::Connect].map(|job| Program::Own(job, 200));
    Work::new("A move onto RDMA and back", Shown::PerMessage)
        .case("A move, and back", ours, &[Resumable])
        .case("Connect, accept and close", raw, &[Verbs])
        .against_verbs(&[Resumable], 1.30, "rdma_cm", [ours, raw])
}

fn requests() -> Work {
    let transports = &[Auto, AutoClient, AutoServer, Tcp];
    Work::new("One-request connections in auto mode", Shown::PerMessage)
        .case("64-byte echo", Program::Own(Job::Request, 2000), transports)
        .case("Redis GET", Program::RedisConnecting, transports)
        .against_for(&[Auto], Limit::AtMost(1.05), "TCP", &[Tcp])
}
