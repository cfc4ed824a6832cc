//! Putting programs on a transport, and checking that they were.

use anyhow::Result;

use crate::agent::Launch;
use crate::counters::Counters;
use crate::transport::Transport;

/// How a client and a server that know only TCP are put on a transport.
pub fn launches(transport: Transport) -> [Launch; 2] {
    match transport {
        Transport::Native => [Launch::Native; 2],
        Transport::Upgraded => [Launch::Strict; 2],
        Transport::Auto | Transport::Resumable => [Launch::Auto; 2],
        Transport::AutoClient => [Launch::Auto, Launch::Plain],
        Transport::AutoServer => [Launch::Plain, Launch::Auto],
        Transport::Smc => [Launch::Smc; 2],
        _ => [Launch::Plain; 2],
    }
}

/// Checks that the module saw so many short connections at the ends under `sdp run`, and at no
/// other. The last may still be open.
pub fn check_short_connections(
    transport: Transport,
    rise: &Counters,
    connections: u64,
) -> Result<()> {
    let is_run = |launch: &&Launch| matches!(launch, Launch::Auto | Launch::Strict);
    let ends = launches(transport).iter().filter(is_run).count() as u64;
    let seen = rise.ends_under_sdp_run();
    let is_right = seen.abs_diff(ends * connections) <= ends * (2 + connections / 100);
    anyhow::ensure!(is_right, "the module saw {seen} ends of {connections} connections");
    Ok(())
}
