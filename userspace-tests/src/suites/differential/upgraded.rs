//! Which cases run on upgraded sockets, and how a run keeps in step with a switch in mid-stream.

use super::Needs;
use crate::abi::{SDP_REASON_CLOSING, SDP_REASON_NONE, SDP_REASON_PENDING};
use crate::abi::{SDP_REASON_PEER_REFUSED, SDP_REASON_UNASKED, SDP_REASON_YOUNG};
use crate::fixture::{eventually, kernel, Kernel, Status, Transport};

/// The subjects that run in mid-stream. Until it moves data, a socket in auto mode does not switch.
const MID_STREAM: [&str; 11] = [
    "blocking",
    "closing",
    "data",
    "processes",
    "queues",
    "readiness",
    "splice",
    "urgent",
    "uring",
    "lending",
    "random",
];

/// The cases that cannot agree with TCP in mid-stream, because the switch sends what is corked.
const DIFFERENT_IN_MID_STREAM: &[&str] =
    &["queues::cork_holds_for_a_while", "queues::more_holds_for_a_while"];

/// What a case needs on a candidate, if it runs there.
pub fn needs(candidate: Transport, case: &str, needs: Needs) -> Option<Needs> {
    if matches!(candidate, Transport::Tcp | Transport::Sdp) {
        return Some(needs);
    }
    let case = case.strip_prefix("differential::")?;
    let (subject, _) = case.split_once("::")?;
    let needs =
        Needs { soak: needs.soak || subject == "random" || kernel() == Kernel::Debug, ..needs };
    match candidate {
        Transport::Auto if DIFFERENT_IN_MID_STREAM.contains(&case) => None,
        // It sets TCP_DEFER_ACCEPT, which strict mode ignores.
        Transport::Strict if case == "options::hints" => None,
        Transport::Auto => {
            MID_STREAM.contains(&subject).then_some(Needs { exclusive: true, ..needs })
        }
        _ => Some(needs),
    }
}

/// Waits until every client that has written has switched, unless its connection closed first.
pub fn await_switch(look: impl Fn() -> Vec<Status>) {
    eventually("the switch", || {
        look().iter().all(|status| match status.reason {
            SDP_REASON_PENDING => false,
            SDP_REASON_YOUNG => status.tcp_sent == 0,
            SDP_REASON_NONE | SDP_REASON_UNASKED => true,
            // One end closed during the handshake.
            SDP_REASON_CLOSING | SDP_REASON_PEER_REFUSED => true,
            _ => panic!("a socket stays on TCP: {status:?}"),
        })
    });
}
