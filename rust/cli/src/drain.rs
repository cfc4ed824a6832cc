//! `sdp drain` and `sdp resume`: taking devices out of service, and back into it.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{ensure, Result};

use crate::report::{self, Record};
use crate::{devices, installation, say, sockets};

/// A stream leaves within 2.5 seconds, and may then wait 10 for its peer to answer the disconnect.
const LIMIT: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(500);

/// Gives the module its order, for one device that it knows or for all.
fn order(verb: &str, device: Option<&str>) -> Result<()> {
    let mut names: Vec<_> = devices::read()?.into_iter().map(|device| device.name).collect();
    names.retain(|name| name != devices::ALL);
    let known = if names.is_empty() { "none".into() } else { names.join(", ") };
    if let Some(device) = device {
        ensure!(
            names.iter().any(|name| name == device),
            "no RDMA device is called {device:?}; this host has {known}"
        );
    }
    installation::order(devices::CONTROL, &format!("{verb} {}", device.unwrap_or(devices::ALL)))
}

pub fn resume(device: Option<&str>) -> Result<()> {
    order("resume", device)
}

/// Returns whether nothing is left on the device.
pub fn drain(device: Option<&str>) -> Result<bool> {
    let is_chosen = |name: &str| name != "none" && device.is_none_or(|device| device == name);
    let is_stuck =
        |socket: &Record| is_chosen(&report::text(socket, "device")) && socket["can_leave"] == 0;
    order("drain", device)?;
    let (began, mut shown) = (Instant::now(), None);
    loop {
        let left: u64 =
            devices::read()?.iter().filter(|it| is_chosen(&it.name)).map(|it| it.users).sum();
        let is_steady = shown.replace(left) == Some(left);
        if !is_steady {
            writeln!(
                io::stdout(),
                "queue pairs left on {}: {left}",
                device.unwrap_or("all devices")
            )?;
        }
        if left == 0 {
            return Ok(true);
        }
        let is_late = began.elapsed() > LIMIT;
        if is_steady || is_late {
            // Whoever may not enter the other namespaces is told of this one.
            let stuck =
                sockets::read(true, is_stuck).or_else(|_| sockets::read(false, is_stuck))?;
            if stuck.len() as u64 >= left || is_late {
                list(&stuck, left)?;
                return Ok(false);
            }
        }
        thread::sleep(PAUSE);
    }
}

/// Why a stream cannot go back to TCP.
fn cause(socket: &Record) -> &'static str {
    match (&*report::text(socket, "transport"), &*report::text(socket, "mode")) {
        ("native", _) => "native SDP",
        (_, "strict") => "strict mode",
        _ => "a mapping, or a strict or older peer",
    }
}

fn list(stuck: &[Record], left: u64) -> Result<()> {
    let mut counts = BTreeMap::<_, u64>::new();
    for socket in stuck {
        let [namespace, device] = ["namespace", "device"].map(|name| report::text(socket, name));
        *counts
            .entry([sockets::table::process(socket), namespace, device, cause(socket).into()])
            .or_default() += 1;
    }
    let mut rows =
        vec![["PROCESS", "NETNS", "DEVICE", "CAUSE", "STREAMS"].map(String::from).to_vec()];
    rows.extend(
        counts.into_iter().map(|(words, count)| [&words[..], &[count.to_string()]].concat()),
    );
    if !stuck.is_empty() {
        let table = report::table(&rows, 4);
        writeln!(
            io::stdout(),
            "\nThese cannot go back to TCP, and will be reset if their device goes:\n{table}"
        )?;
    }
    if let others @ 1.. = left.saturating_sub(stuck.len() as u64) {
        say(format_args!("{others} more are closed, not yet accepted, or in a namespace that cannot be seen from here"));
    }
    Ok(())
}
