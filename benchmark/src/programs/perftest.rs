//! perftest's `ib_send_lat`, for datagrams on raw verbs.

use anyhow::{Context, Result};

use super::sample::Sample;
use crate::agent::{Gid, Launch, Request};
use crate::host::Host;
use crate::rig::Rig;

const ROUNDS: u64 = 2500;

/// Without `--events` it would spin where sockets sleep.
pub fn ud_ping_pong(rig: &mut Rig) -> Result<Sample> {
    let (ip, port, rounds) = (rig.ip(), rig.port(), ROUNDS * rig.scale);
    let line = |host: &mut Host| {
        let gid: Option<Gid> = host.ask(Request::Gid(ip))?;
        let device = gid.map(|gid| format!("-d {} -i {} -x {}", gid.device, gid.port, gid.index));
        let options = format!("-s 64 -n {rounds} -p {port} {}", device.unwrap_or_default());
        anyhow::Ok(format!("ib_send_lat -c UD --events -F {options}"))
    };
    let (client, server) = (line(&mut rig.client)?, line(&mut rig.server)?);
    let id = rig.serve(Launch::Plain, &server)?;
    let report = rig.client.run(Launch::Plain, &format!("{client} {ip}"))?;
    rig.server.ask::<String>(Request::Finish(id))?;

    let mean = || {
        let mut rows = report.lines().skip_while(|row| !row.contains("t_avg"));
        let column = rows.next()?.split_whitespace().position(|name| name.starts_with("t_avg"))?;
        rows.next()?.split_whitespace().nth(column)?.parse::<f64>().ok()
    };
    let cost = 1000.0 * mean().with_context(|| format!("ib_send_lat printed {report:?}"))?;
    Ok(Sample { cost, messages: 2 * rounds, stream_bytes: 0, counters: None })
}
