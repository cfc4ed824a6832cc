//! rsockets' own benchmark, which also drives ordinary sockets. It sets TCP_NODELAY, and asks for
//! buffers of 512 KiB.

use anyhow::{Context, Result};

use super::launching::launches;
use super::sample::Sample;
use crate::agent::{Request, Table};
use crate::rig::{Rig, SOFT_ROCE_READS};
use crate::transport::Transport;

/// In each round the client sends `burst` messages of `size` bytes, and the server as many back.
pub fn run(
    rig: &mut Rig,
    transport: Transport,
    size: u64,
    burst: u64,
    rounds: u64,
) -> Result<Sample> {
    // It reads with `MSG_WAITALL`, which has zero copy only by Reads. The lab's link disturbs none.
    if rig.lab {
        rig.set(SOFT_ROCE_READS, "1")?;
    }
    let ([client, server], ip, port) = (launches(transport), rig.ip(), rig.port());
    let line = format!("stdbuf -oL rstream -T blocking -p {port} -S {size} -C {burst} -I {rounds}");
    let line = if transport.is_rsockets() { line } else { line + " -T sockets" };
    let table = match transport {
        Transport::Native => Table::Sdp,
        _ if transport.is_rsockets() => Table::RdmaCm,
        _ => Table::Tcp,
    };
    rig.serve_in(table, server, &format!("{line} -b {ip}"))?;
    let id = rig.client.start(client, &format!("{line} -s {ip}"))?;
    // A heading comes first. Its exit is not awaited, since rsockets can hang as it shuts down.
    rig.client.ask::<String>(Request::Hear(id))?;
    let report: String = rig.client.ask(Request::Hear(id))?;

    // The last column is usec/xfer.
    let microseconds = report.split_whitespace().last().and_then(|word| word.parse::<f64>().ok());
    let cost = 1000.0 * microseconds.with_context(|| format!("rstream printed {report:?}"))?;
    let messages = 2 * burst * rounds;
    Ok(Sample { cost, messages, stream_bytes: messages * size, counters: None })
}
