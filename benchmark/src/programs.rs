//! The programs that take the samples. Each is the same on every transport that it can drive.

mod launching;
mod nginx;
mod own;
mod perftest;
mod postgres;
mod qperf;
mod redis;
mod rstream;
mod sample;

use anyhow::Result;

use crate::ends::Job;
use crate::rig::Rig;
use crate::transport::Transport;

pub use qperf::Test;
pub use sample::Sample;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    /// `rstream`: so many messages of a size, half in each direction, one at a time.
    PingPong {
        size: u64,
        messages: u64,
    },
    /// The same, with each direction's in one burst.
    Burst {
        size: u64,
        messages: u64,
    },
    Qperf(Test, u64),
    /// `redis-benchmark`: a command, from so many lasting connections.
    Redis(&'static str, u64),
    /// `redis-benchmark`, with a connection for each GET.
    RedisConnecting,
    /// `wrk`, from so many lasting connections.
    Nginx(u64),
    /// `pgbench`, from as many.
    Postgres(u64),
    /// perftest's ping-pong of 64-byte datagrams.
    UdPingPong,
    /// Our own two ends: a job, so many times.
    Own(Job, u64),
    /// The same, for the CPU time of the two programs alone.
    OwnCpu(Job, u64),
}

impl Program {
    pub fn name(self) -> &'static str {
        match self {
            Self::PingPong { .. } | Self::Burst { .. } => "rstream",
            Self::Qperf(..) => "qperf",
            Self::Redis(..) | Self::RedisConnecting => "redis-benchmark",
            Self::Nginx(_) => "wrk",
            Self::Postgres(_) => "pgbench",
            Self::UdPingPong => "ib_send_lat",
            Self::Own(..) | Self::OwnCpu(..) => "sdp-bench",
        }
    }

    /// Whether it breaks the network, which only the lab's may be.
    pub fn is_disruptive(self) -> bool {
        matches!(self, Self::Own(Job::Failover(..), _))
    }

    /// The size of its messages, if it has just one.
    pub fn size(self) -> Option<u64> {
        match self {
            Self::PingPong { size, .. } | Self::Burst { size, .. } => Some(size),
            Self::Qperf(_, size) => Some(size),
            Self::Own(job, _) | Self::OwnCpu(job, _) => job.size(),
            Self::Redis(..) | Self::RedisConnecting | Self::UdPingPong => None,
            Self::Nginx(_) | Self::Postgres(_) => None,
        }
    }

    pub fn run(self, rig: &mut Rig, transport: Transport) -> Result<Sample> {
        let half = |messages: u64| messages / 2 * rig.scale;
        match self {
            Self::PingPong { size, messages } => {
                let rounds = half(messages);
                rstream::run(rig, transport, size, 1, rounds)
            }
            Self::Burst { size, messages } => {
                let burst = half(messages);
                rstream::run(rig, transport, size, burst, 1)
            }
            Self::Qperf(test, size) => qperf::run(rig, transport, test, size),
            Self::Redis(command, clients) => redis::lasting(rig, transport, command, clients),
            Self::RedisConnecting => redis::connecting(rig, transport),
            Self::Nginx(clients) => nginx::run(rig, transport, clients),
            Self::Postgres(clients) => postgres::run(rig, transport, clients),
            Self::UdPingPong => perftest::ud_ping_pong(rig),
            Self::Own(job, count) => own::run(rig, transport, job, count).map(|run| run.sample),
            Self::OwnCpu(job, count) => own::run(rig, transport, job, count)
                .map(|run| Sample { cost: run.cpu, ..run.sample }),
        }
    }
}
