//! Compares what the capture and `sdp sockets` showed with what each case had chosen.

use std::io;

use libc::{ECONNREFUSED, ECONNRESET, ENETUNREACH, ENODEV};
use serde_json::Value;

use super::capture::{Frame, Outer, PAYLOAD_LEN, ROCE};
use super::case::{Case, Chooser, Kind, NEITHER, SERVER};
use super::catalogue::{Tunnel, Wrapping};
use super::conversation::{Outcome, Record};
use crate::fixture::{provider, Provider};

type Verdict = Result<(), String>;

fn ensure(condition: bool, complaint: impl FnOnce() -> String) -> Verdict {
    condition.then_some(()).ok_or_else(complaint)
}

/// All that is wrong. Without a tunnel, every case must have gone by RDMA.
pub fn judge(tunnel: Option<&Tunnel>, record: &Record) -> Vec<String> {
    let mut faults = Vec::new();
    for (case, outcome) in &record.outcomes {
        let mut verdicts = Vec::new();
        match (tunnel.filter(|_| case.ends != NEITHER), outcome) {
            (None, Outcome::Refused(errno)) => verdicts.push(Err(failure(*errno))),
            (None, Outcome::Talked(lines)) => {
                verdicts.extend([0, 1].map(|end| on_rdma(case, &lines[end], &record.frames[end])));
            }
            (Some(tunnel), Outcome::Refused(errno)) => verdicts.push(refusal(tunnel, case, *errno)),
            (Some(tunnel), Outcome::Talked(lines)) => {
                let senders = [0, 1].into_iter().filter(|&end| case.ends[end]);
                verdicts.extend(senders.map(|end| inside(tunnel, case, &record.frames[end])));
                verdicts.push(off_rdma(tunnel, case, lines));
            }
        }
        let complaints = verdicts.into_iter().filter_map(Result::err);
        faults.extend(complaints.map(|complaint| format!("{case}: {complaint}")));
    }
    if let Some(Wrapping::Sealed(outer)) = tunnel.map(|tunnel| tunnel.wrapping) {
        faults.extend([0, 1].into_iter().filter_map(|end| sealed(outer, record, end).err()));
    }
    faults
}

#[track_caller]
pub fn assert_none(faults: &[String]) {
    assert!(faults.is_empty(), "{} faults:\n{}", faults.len(), faults.join("\n"));
}

fn failure(errno: i32) -> String {
    format!("it failed: {}", io::Error::from_raw_os_error(errno))
}

/// The frames that show a case's payload in clear.
fn showing<'a>(case: &Case, frames: &'a [Frame]) -> impl Iterator<Item = &'a Frame> + Clone {
    let number = case.number;
    frames.iter().filter(move |frame| frame.case == Some(number))
}

fn count(line: &Value, column: &str) -> u64 {
    line[column].as_u64().expect(column)
}

/// The counters say that RDMA carried what an end sent, and the capture sees it there.
fn on_rdma(case: &Case, line: &Value, frames: &[Frame]) -> Verdict {
    let is_counted = match case.kind {
        Kind::Datagram => count(line, "ud_tx") > 0,
        _ => (count(line, "tcp_tx"), count(line, "bcopy_tx")) == (0, PAYLOAD_LEN as u64),
    };
    ensure(is_counted, || format!("RDMA did not carry it: {}", summary(line)))?;
    let rdma = if provider() == Provider::Siw { Outer::Ip(libc::IPPROTO_TCP as u8) } else { ROCE };
    let is_seen = showing(case, frames).any(|frame| frame.outer == Some(rdma));
    ensure(is_seen, || "the capture does not see the payload on RDMA".into())
}

/// What an end sent is nowhere outside the tunnel, and is in it.
pub fn inside(tunnel: &Tunnel, case: &Case, frames: &[Frame]) -> Verdict {
    let mut seen = showing(case, frames).map(|frame| frame.outer);
    let allowed = match tunnel.wrapping {
        Wrapping::Clear(outer) => Some(outer),
        Wrapping::Sealed(_) | Wrapping::OffTheLink => None,
    };
    if let Some(leak) = seen.clone().flatten().find(|&outer| Some(outer) != allowed) {
        return Err(format!("the payload LEAKED in a frame of {leak:?}"));
    }
    // A policy has no interface that would show it before it is sealed.
    let is_hidden = allowed.is_none() && !tunnel.has_interface;
    ensure(is_hidden || seen.any(|outer| outer == allowed), || "the tunnel did not carry it".into())
}

/// A host has sent a sealed frame for each payload.
fn sealed(outer: Outer, record: &Record, end: usize) -> Verdict {
    let payloads = |(case, outcome): &(Case, Outcome)| match outcome {
        Outcome::Talked(lines) if case.ends[end] && case.kind == Kind::Datagram => {
            count(&lines[end], "udp_tx")
        }
        Outcome::Talked(_) => case.ends[end].into(),
        Outcome::Refused(_) => 0,
    };
    let due: u64 = record.outcomes.iter().map(payloads).sum();
    let sent = record.frames[end].iter().filter(|frame| frame.outer == Some(outer)).count() as u64;
    ensure(sent >= due, || format!("host {end} sent {sent} frames of {outer:?} for {due} payloads"))
}

fn summary(line: &Value) -> String {
    let columns = ["transport", "reason", "tcp_tx", "bcopy_tx", "udp_tx", "ud_tx"];
    columns.map(|column| format!("{column} {}", line[column])).join(", ")
}

/// Whether a receiver can tell that a packet came through the tunnel.
fn shows_on_arrival(tunnel: &Tunnel, case: &Case) -> bool {
    tunnel.has_interface && !case.is_disguised
}

/// Both ends say that they have stayed off RDMA, and a stream says why.
fn off_rdma(tunnel: &Tunnel, case: &Case, lines: &[Value; 2]) -> Verdict {
    let [client, server] = lines;
    let is_right = match case.kind {
        Kind::Strict | Kind::Native => false,
        Kind::Datagram => {
            // Each direction has its own lease, and only the sender can see some tunnels.
            let is_told = shows_on_arrival(tunnel, case);
            (0..2).all(|end| count(&lines[end], "ud_tx") == 0 || !(case.ends[end] || is_told))
        }
        Kind::Auto => {
            let reason = tunnel.way.reason();
            let lacks_device =
                case.chooser == Chooser::TunnelAddress && client["reason"] == "no_device";
            // A client that sees the tunnel for itself never asks its server.
            let is_asked = case.ends == SERVER && !shows_on_arrival(tunnel, case);
            // Only a server's first refusal has the reason, and that one may be lost.
            let is_refused = case.ends == SERVER
                && server["reason"] == reason
                && client["reason"] == "peer_refused";
            // Soft-iWARP's own TCP has no mark, so the request goes astray in the tunnel.
            let is_astray = (provider(), case.chooser, case.ends)
                == (Provider::Siw, Chooser::NoMark, SERVER)
                && client["reason"] == "peer_without_sdp";
            lines.iter().all(|line| line["transport"] == "tcp")
                && (client["reason"] == reason || lacks_device || is_refused || is_astray)
                && (server["reason"] == reason || server["reason"] == "unasked" && !is_asked)
        }
    };
    ensure(is_right, || format!("client: {}; server: {}", summary(client), summary(server)))
}

fn refusal(tunnel: &Tunnel, case: &Case, errno: i32) -> Verdict {
    let is_by_servers_user = (case.chooser, case.ends) == (Chooser::NftUser, SERVER);
    let expected: &[i32] = match case.kind {
        Kind::Auto | Kind::Datagram => &[],
        Kind::Native if case.ends[0] => &[ENETUNREACH],
        // The SYN-ACK has the listener's user, and takes the tunnel. The client then refuses,
        // unless that packet found its socket locked, when TCP does not note how it came.
        Kind::Strict if is_by_servers_user && shows_on_arrival(tunnel, case) => {
            &[ECONNREFUSED, ECONNRESET]
        }
        // A server has its user only once it is accepted, so this stream connects and is then reset.
        Kind::Strict if is_by_servers_user => &[ECONNRESET],
        Kind::Native | Kind::Strict => &[ECONNREFUSED],
    };
    let lacks_device = case.chooser.needs_both_ends() && errno == ENODEV;
    ensure(expected.contains(&errno) || lacks_device && !expected.is_empty(), || failure(errno))
}
