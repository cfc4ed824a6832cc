//! Redis under `redis-benchmark`.

use anyhow::{Context, Result};

use super::launching::{check_short_connections, launches};
use super::sample::Sample;
use crate::agent::Request;
use crate::rig::Rig;
use crate::transport::Transport;

/// How many one-request connections make a sample.
const CONNECTIONS: u64 = 2000;
/// The fewest requests that make a sample with lasting connections.
const REQUESTS: u64 = 2000;
/// And the fewest for each client, since Redis serves them in turn and the count can stop anywhere.
const REQUESTS_EACH: u64 = 40;
/// No request is shorter than this one.
const GET: &str = "*2\r\n$3\r\nGET\r\n$16\r\nkey:__rand_int__\r\n";
/// A password would cost each connection a request. So anyone may connect, and may do no harm.
const HARMLESS: &str = "--protected-mode no --maxmemory 64mb --loglevel warning \
                        --user default on nopass ~* +get +set +info +config|get";

/// Starts the server. Returns the path of its Unix socket, and the start of its client's line.
fn serve(rig: &mut Rig, transport: Transport) -> Result<(String, String)> {
    let (folder, ip, port) = (rig.server.ask::<String>(Request::Scratch)?, rig.ip(), rig.port());
    let socket = format!("{folder}/redis");
    let places = format!("--bind {ip} --port {port} --dir {folder} --unixsocket {socket}");
    rig.serve(launches(transport)[1], &format!("redis-server {places} {HARMLESS}"))?;
    Ok((socket, format!("redis-benchmark -h {ip} -p {port} --csv")))
}

/// The count and the time are Redis's own, from once every client is at work.
pub fn lasting(rig: &mut Rig, transport: Transport, command: &str, clients: u64) -> Result<Sample> {
    let (socket, line) = serve(rig, transport)?;
    let line = format!("{line} -t {command} -c {clients} -n {}", i32::MAX);
    rig.client.start(launches(transport)[0], &line)?;
    rig.server.tell(Request::AwaitClients { socket: socket.clone(), clients })?;
    let requests = REQUESTS.max(REQUESTS_EACH * clients) * rig.scale;
    let (messages, microseconds): (u64, u64) =
        rig.server.ask(Request::CountRequests { socket, requests })?;
    let cost = 1000.0 * microseconds as f64 / messages as f64;
    Ok(Sample { cost, messages, stream_bytes: messages * GET.len() as u64, counters: None })
}

/// The count is not scaled, since each connection leaves a port in TIME_WAIT.
pub fn connecting(rig: &mut Rig, transport: Transport) -> Result<Sample> {
    let (line, before) = (serve(rig, transport)?.1, rig.counters()?);
    let line = format!("{line} -t get -k 0 -c 1 -n {CONNECTIONS}");
    let said = rig.client.run(launches(transport)[0], &line)?;
    check_short_connections(transport, &rig.counters()?.since(&before), CONNECTIONS)?;
    let rate = said.lines().find_map(|line| line.strip_prefix("\"GET\",\"")?.split('"').next());
    let rate = rate.and_then(|rate| rate.parse::<f64>().ok());
    let cost = 1e9 / rate.with_context(|| format!("redis-benchmark printed {said:?}"))?;
    Ok(Sample { cost, messages: CONNECTIONS, stream_bytes: 0, counters: None })
}
