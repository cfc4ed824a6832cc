//! Our own [`ends`](crate::ends). They pause before and after the part that is timed, so the
//! counters and CPU times are those of the steady state.

use std::collections::HashMap;
use std::time::Duration;
use std::{fs, process};

use anyhow::Result;
use nix::time::ClockId;
use nix::unistd::Pid;
use serde_json::json;

use super::launching::{check_short_connections, launches};
use super::sample::Sample;
use crate::agent::{Id, Launch, Request};
use crate::counters::{Counters, SMC_CONNECTIONS};
use crate::ends::{End, Job, Path};
use crate::rig::{Clock, Rig, SOFT_ROCE_READS};
use crate::transport::Transport;

const PIPELINED: &str = "/sys/module/sdp/parameters/pipelined";

pub struct Run {
    pub sample: Sample,
    /// The nanoseconds of CPU that the two programs had for each message.
    pub cpu: f64,
}

pub fn run(rig: &mut Rig, transport: Transport, job: Job, count: u64) -> Result<Run> {
    // Connections leave ports and identifiers waiting, which must not run out.
    let count = if job.size().is_none() { count } else { count * rig.scale };
    if matches!(job, Job::Flow { path: Path::Combined, .. }) {
        rig.set(PIPELINED, "0")?;
        rig.set(SOFT_ROCE_READS, "1")?;
    }
    let launches = if job == Job::Datagrams { [Launch::Plain; 2] } else { launches(transport) };
    let by_rdma = transport == Transport::Verbs || job == Job::Datagrams && transport.is_sdp();
    let (address, asks) = (rig.address, transport == Transport::Resumable);
    let line = |is_server| {
        format!("sdp-bench end {}", json!(End { is_server, address, job, count, by_rdma, asks }))
    };
    let server = rig.server.start(launches[1], &line(true))?;
    rig.server.ask::<String>(Request::Hear(server))?;
    let client = rig.client.start(launches[0], &line(false))?;
    rig.client.ask::<String>(Request::Hear(client))?;

    let tears_down = matches!(job, Job::Connect | Job::Move);
    if tears_down {
        rig.settle()?;
    }
    let (counters, cpu) = (rig.counters()?, cpu_of(rig, client, server)?);
    let machine = (tears_down && rig.clock == Clock::Instructions).then(|| Machine::now(rig));
    rig.client.tell(Request::Prompt(client))?;
    let mut nanoseconds: u64 = rig.client.ask::<String>(Request::Hear(client))?.parse()?;
    let cpu = cpu_of(rig, client, server)? - cpu;
    if let Some(machine) = machine {
        // Teardown goes on after `close`, and may sleep: count all of the work, and no waiting.
        rig.settle()?;
        nanoseconds = Machine::now(rig).since(&machine);
    }
    let rise = rig.counters()?.since(&counters);
    check(transport, job, count, &rise)?;

    let messages = count * job.messages();
    let stream_bytes = match job {
        Job::Flow { path, .. } if path.is_placed() => 0,
        Job::PingPong { .. } | Job::Flow { .. } | Job::Parallel { .. } => {
            messages * job.size().unwrap_or(0)
        }
        _ => 0,
    };
    let each = |nanoseconds: u64| nanoseconds as f64 / messages as f64;
    let sample = Sample { cost: each(nanoseconds), messages, stream_bytes, counters: Some(rise) };
    Ok(Run { sample, cpu: each(cpu) })
}

fn cpu_of(rig: &mut Rig, client: Id, server: Id) -> Result<u64> {
    Ok(rig.client.ask::<u64>(Request::Cpu(client))?
        + rig.server.ask::<u64>(Request::Cpu(server))?)
}

/// What the counters must show for a job, besides a stream's bytes.
fn check(transport: Transport, job: Job, count: u64, rise: &Counters) -> Result<()> {
    match (job, transport) {
        (Job::Flow { size, path }, _) if transport.is_sdp() => {
            path.counter().map_or(Ok(()), |label| rise.at_least(label, count * size / 10 * 9))
        }
        (Job::Connect, Transport::Native) => rise.at_least("connects", count),
        (Job::Connect, Transport::Smc) => rise.at_least(SMC_CONNECTIONS, count),
        (Job::Move, _) => rise.at_least("upgrades", count).and(rise.at_least("returns", count)),
        (Job::Connect, Transport::Upgraded) => rise.at_least("upgrades", count),
        (Job::Failover(..), _) => rise.at_least("returns", 2).and(rise.at_least("upgrades", 1)),
        (Job::Crowd(_), _) => rise.unmoved("connects"),
        (Job::Request, _) => check_short_connections(transport, rise, count),
        (Job::Datagrams, Transport::Native) => rise.at_least("dgram_rx_ud", 2 * count / 100 * 99),
        (Job::Datagrams, _) => rise.unmoved("dgram_rx_ud"),
        _ => Ok(()),
    }
}

/// The CPU time of every process of this machine, the kernel's own too. We and our agents are left
/// out, because watching for the teardown's end is no part of it.
struct Machine(HashMap<i32, Duration>);

impl Machine {
    fn now(rig: &Rig) -> Self {
        let ours =
            [process::id(), rig.client.process(), rig.server.process()].map(|pid| pid as i32);
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let pids = pids.filter(|pid| !ours.contains(pid));
        let time = |pid| ClockId::pid_cpu_clock_id(Pid::from_raw(pid)).and_then(ClockId::now).ok();
        Self(pids.filter_map(|pid| Some((pid, time(pid)?.into()))).collect())
    }

    fn since(&self, earlier: &Self) -> u64 {
        let before = |pid| earlier.0.get(pid).copied().unwrap_or_default();
        self.0.iter().map(|(pid, time)| time.saturating_sub(before(pid)).as_nanos() as u64).sum()
    }
}
