//! nginx under `wrk`, with a short answer that needs no file.

use anyhow::{ensure, Result};

use super::launching::launches;
use super::sample::{number_before, Sample};
use crate::agent::Request;
use crate::rig::Rig;
use crate::transport::Transport;

/// No request is shorter than this one.
const GET: &str = "GET / HTTP/1.1\r\nHost: \r\n\r\n";

pub fn run(rig: &mut Rig, transport: Transport, clients: u64) -> Result<Sample> {
    let (folder, address) = (rig.server.ask::<String>(Request::Scratch)?, rig.address);
    let path = format!("{folder}/nginx.conf");
    let value = format!(
        "daemon off; pid {folder}/pid; events {{}}
         http {{ access_log off; keepalive_requests 1000000000;
                 server {{ listen {address}; return 200 hello; }} }}"
    );
    rig.server.tell(Request::Set { path: path.clone(), value })?;
    let [client, server] = launches(transport);
    rig.serve(server, &format!("nginx -e stderr -c {path}"))?;
    let said = rig.client.run(client, &format!("wrk -t 1 -c {clients} -d 2s http://{address}/"))?;
    ensure!(!said.contains("Socket errors") && !said.contains("Non-2xx"), "wrk printed {said:?}");
    let messages = number_before(&said, " requests in")? as u64;
    let cost = 1e9 / number_before(&said, "\nTransfer/sec")?;
    Ok(Sample { cost, messages, stream_bytes: messages * GET.len() as u64, counters: None })
}
