//! `qperf`, which drives raw verbs and sockets, and leaves TCP_NODELAY off. A test lasts a second.

use anyhow::{Context, Result};

use super::launching::launches;
use super::sample::Sample;
use crate::agent::Launch;
use crate::rig::Rig;
use crate::transport::Transport;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Test {
    PingPong,
    /// On raw verbs, RDMA Reads.
    Stream,
    /// RDMA Writes, on raw verbs alone.
    Writes,
}

pub fn run(rig: &mut Rig, transport: Transport, test: Test, size: u64) -> Result<Sample> {
    // Through rdma_cm it finds the device by the address, and needs no LID.
    let name = match (transport, test) {
        (Transport::Verbs, Test::PingPong) => "-cm1 rc_lat",
        (Transport::Verbs, Test::Stream) => "-cm1 rc_rdma_read_bw",
        (_, Test::Writes) => "-cm1 rc_rdma_write_bw",
        (Transport::Native, Test::PingPong) => "sdp_lat",
        (Transport::Native, Test::Stream) => "sdp_bw",
        (_, Test::PingPong) => "tcp_lat",
        (_, Test::Stream) => "tcp_bw",
    };
    let is_native = transport == Transport::Native;
    let [client, server] = if is_native { [Launch::Plain; 2] } else { launches(transport) };
    let line = format!("qperf --listen_port {}", rig.port());
    rig.serve(server, &line)?;
    let options = format!("--timeout 60 --unify_units --precision 6 --time 1 --msg_size {size}");
    let report = rig.client.run(client, &format!("{line} {} {options} {name}", rig.ip()))?;

    let cost = report.replace(',', "").lines().find_map(|line| {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["latency", "=", number, "ns"] => number.parse().ok(),
            ["bw", "=", number, "bytes/sec"] => {
                Some(size as f64 * 1e9 / number.parse::<f64>().ok()?)
            }
            _ => None,
        }
    });
    let cost = cost.filter(|cost| cost.is_finite());
    let cost = cost.with_context(|| format!("qperf printed {report:?}"))?;
    let messages = (1e9 / cost) as u64;
    // Its second is measured in clock ticks.
    Ok(Sample { cost, messages, stream_bytes: messages * size / 10 * 9, counters: None })
}
