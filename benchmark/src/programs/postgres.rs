//! PostgreSQL under `pgbench`, which reads one row by a prepared statement.

use anyhow::Result;

use super::launching::launches;
use super::sample::{number_before, Sample};
use crate::agent::{Launch, Request, AS_POSTGRES, POSTGRES_ROLE};
use crate::rig::Rig;
use crate::transport::Transport;

/// The bytes of the shortest Execute and Sync, which each transaction has.
const EXECUTE_AND_SYNC: u64 = 15;

pub fn run(rig: &mut Rig, transport: Transport, clients: u64) -> Result<Sample> {
    let (bin, data): (String, String) = rig.server.ask(Request::Cluster)?;
    let ([client, server], ip, port) = (launches(transport), rig.ip(), rig.port());
    let line = format!("{AS_POSTGRES} {bin}/postgres -D {data} -k {data} -h {ip} -p {port}");
    let server = rig.server.start(server, &line)?;
    rig.server.tell(Request::AwaitCluster(server))?;
    let to = format!("postgresql://{POSTGRES_ROLE}@{}/postgres?sslmode=disable", rig.address);
    let said =
        rig.client.run(client, &format!("pgbench -nS -M prepared -c {clients} -T 2 {to}"))?;
    // Its processes leave its group, and a killed cluster would have to recover.
    rig.server.run(Launch::Plain, &format!("{AS_POSTGRES} {bin}/pg_ctl -s -D {data} stop"))?;
    let messages = number_before(&said, "\nnumber of failed transactions: 0")? as u64;
    let cost = 1e9 / number_before(&said, " (without initial connection time)")?;
    Ok(Sample { cost, messages, stream_bytes: messages * EXECUTE_AND_SYNC, counters: None })
}
