//! Which cases run on upgraded sockets, and how a run proves that RDMA was used.
//!
//! In auto mode a case is played three times. In mid-stream the client's first write goes by TCP, and
//! many cases make no other. So it is also played on streams that have switched before they begin,
//! and on streams that are moved either way at random between its calls.

use socket2::Socket;

use super::sys::{self, State};
use super::Needs;
use crate::abi::{SDP_MOVE, SDP_TRANSPORT_TCP, SDP_TRANSPORT_UPGRADED};
use crate::abi::{SDP_REASON_CLOSING, SDP_REASON_NONE, SDP_REASON_PENDING};
use crate::abi::{SDP_REASON_LINK_FAILED, SDP_REASON_PEER_LEFT};
use crate::abi::{SDP_REASON_PEER_REFUSED, SDP_REASON_UNASKED, SDP_REASON_YOUNG};
use crate::fixture::{
    eventually, parameter, set_int_option, switch_after_bytes, Side, Status, Transport,
};

/// The subjects of `differential::` that run in auto mode. The others are all over before a switch.
const IN_AUTO_MODE: [&str; 11] = [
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

/// The cases that are not played in mid-stream.
const NOT_IN_MID_STREAM: &[&str] = &[
    // The switch sends what is corked.
    "differential::queues::cork_holds_for_a_while",
    "differential::queues::more_holds_for_a_while",
    // It counts the advertisements of a connection's first write.
    "streams::around_the_zero_copy_threshold",
];

/// The cases that are not played on streams that move at random.
const NOT_RESTLESS: [&str; 3] = [
    // A FIN that comes in mid-return finds TCP still open for writing, so its signal says `POLL_IN`.
    "differential::closing::reason_for_the_last_sigio",
    // These ask what is unsent at one instant, and a stream sends nothing for the moment that a move takes.
    "differential::queues::corked_data_is_released",
    "differential::queues::cork_passes_full_segments",
];

/// The cases that have no established connection to move. Any other must move one.
const NO_STREAM: &[&str] = &[
    "differential::blocking::accept_timeout",
    "differential::blocking::accept_ended_by_shutdown",
    "differential::closing::shutdown_unconnected",
    "differential::data::unconnected",
    "differential::queues::interface_ioctls",
    "differential::queues::info_lengths",
    "differential::readiness::edge_on_refusal",
    "differential::uring::refused",
];

/// When a run's connections move to RDMA.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Switch {
    /// They are TCP's or native.
    Never,
    /// Before they carry anything.
    AtOnce,
    /// After the client's first write or read.
    InMidStream,
    /// To RDMA and back, at random.
    Restless,
}

/// What is compared with TCP.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub transport: Transport,
    pub switch: Switch,
}

impl Candidate {
    pub const TCP: Self = Self { transport: Transport::Tcp, switch: Switch::Never };

    /// Whether RDMA must carry every byte.
    pub fn is_all_rdma(self) -> bool {
        self.transport == Transport::Sdp || self.switch == Switch::AtOnce
    }
}

/// What a case needs on a transport, if it runs there.
pub fn needs(transport: Transport, case: &str, needs: Needs) -> Option<Needs> {
    let subject = case.strip_prefix("differential::").and_then(|rest| rest.split("::").next());
    match transport {
        Transport::Tcp | Transport::Sdp => Some(needs),
        // It sets TCP_DEFER_ACCEPT, which strict mode ignores.
        Transport::Strict if case == "differential::options::hints" => None,
        // The scenarios close sockets that the run never sees, so only exact counters can tell.
        Transport::Strict => {
            Some(Needs { exclusive: needs.exclusive || subject.is_none(), ..needs })
        }
        Transport::Auto => {
            subject.is_none_or(|subject| IN_AUTO_MODE.contains(&subject)).then_some(Needs {
                exclusive: true,
                timeout: Some(2 * needs.timeout.unwrap_or(60)),
                ..needs
            })
        }
    }
}

/// Plays a case with each switch that its transport has.
pub fn play(transport: Transport, case: &str, test: impl Fn(Candidate)) {
    let test = |switch| test(Candidate { transport, switch });
    match transport {
        Transport::Tcp | Transport::Sdp => test(Switch::Never),
        Transport::Strict => test(Switch::AtOnce),
        Transport::Auto => {
            let upgrades = || Side::BOTH.map(|side| side.stats()["upgrades"]);
            let before = upgrades();
            let at_once = ["upgrade_after_ms", "upgrade_after_bytes", "upgrade_memory_s"]
                .map(|name| parameter(name, 0));
            test(Switch::AtOnce);
            if NO_STREAM.contains(&case) {
                assert_eq!(upgrades(), before, "a stream has moved");
            } else {
                // A server that is not in the transcript may be a moment behind its client.
                let has_moved = |side: usize| upgrades()[side] > before[side];
                eventually("each side to move a stream", || has_moved(0) && has_moved(1));
            }
            drop(at_once);

            if !NOT_IN_MID_STREAM.contains(&case) {
                let _trigger = switch_after_bytes(1);
                test(Switch::InMidStream);
            }
            if !NOT_IN_MID_STREAM.contains(&case) && !NOT_RESTLESS.contains(&case) {
                let _never = switch_after_bytes(u32::MAX as usize);
                test(Switch::Restless);
            }
        }
    }
}

fn is_open(socket: &Socket) -> bool {
    sys::tcp_info(socket).unwrap().state() == State::Established
}

impl Switch {
    /// Whether a socket in auto mode has made the switch that is due by now, if any is.
    pub fn is_made(self, socket: &Socket) -> bool {
        let status = Status::of(socket);
        let is_open = is_open(socket);
        match status.reason {
            SDP_REASON_NONE => true,
            SDP_REASON_PENDING => false,
            _ if self == Self::Restless => true,
            SDP_REASON_YOUNG | SDP_REASON_UNASKED if self == Self::AtOnce => !is_open,
            SDP_REASON_YOUNG => status.tcp_sent == 0,
            SDP_REASON_UNASKED => true,
            // One end shut a direction during the handshake. A FIN may wait behind all that it has written.
            SDP_REASON_CLOSING | SDP_REASON_PEER_REFUSED => !is_open || self == Self::InMidStream,
            // A peer that resets the stream ends its link first.
            SDP_REASON_LINK_FAILED | SDP_REASON_PEER_LEFT => !is_open,
            _ => panic!("a socket stays on TCP: {status:?}"),
        }
    }

    /// If streams are restless, has this one move the other way half the time. Only a client can ask
    /// for RDMA, and one that is closing cannot.
    pub fn stir(self, socket: &Socket) {
        if self == Self::Restless && fastrand::bool() {
            let to = if Status::of(socket).is_upgraded() {
                SDP_TRANSPORT_TCP
            } else {
                SDP_TRANSPORT_UPGRADED
            };
            let _ = set_int_option(socket, libc::IPPROTO_TCP, SDP_MOVE, to);
        }
    }

    /// Waits for that, for a connected socket that is not in the transcript.
    #[track_caller]
    pub fn wait_for(self, socket: &Socket) {
        eventually("the switch", || self == Self::Never || self.is_made(socket));
    }

    /// Checks that TCP has been given nothing since the switch. `prefix` keeps what it had by then.
    pub fn check_path(self, socket: &Socket, prefix: &mut Option<usize>) {
        let status = Status::of(socket);
        let is_astray = match self {
            Self::Restless => false,
            Self::AtOnce => (status.tcp_sent, status.tcp_received) != (0, 0),
            // A reset takes back what TCP had yet to send.
            _ if status.is_upgraded() && status.reason == SDP_REASON_NONE => {
                status.tcp_sent > *prefix.get_or_insert(status.tcp_sent)
            }
            _ => {
                // The socket may be connected again.
                *prefix = None;
                false
            }
        };
        // Once its peer has closed, a stream finishes on TCP, where a write draws the reset.
        if is_astray {
            eventually(&format!("the end of a stream whose bytes went by TCP: {status:?}"), || {
                let status = Status::of(socket);
                !status.is_upgraded() && (status.reason == SDP_REASON_CLOSING || !is_open(socket))
            });
        }
    }
}
