// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What the machine is told of the two paths.

use super::super::{Endpoint, Failure, Link, Progress, Remains, Span};
use super::Reason;

/// The states of TCP that matter here.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SkState {
    #[default]
    Established,
    SynSent,
    SynRecv,
    CloseWait,
    Close,
    /// It listens, or has sent its FIN.
    Other,
}

impl From<u8> for SkState {
    /// From Linux's number.
    #[inline(always)]
    fn from(state: u8) -> Self {
        match state {
            1 => Self::Established,
            2 => Self::SynSent,
            3 => Self::SynRecv,
            7 => Self::Close,
            8 => Self::CloseWait,
            _ => Self::Other,
        }
    }
}

/// How the TCP socket stands. Read it before the link, so that a FIN or a reset is never seen
/// without a message that came before it.
#[derive(Clone, Copy, Debug, Default)]
pub struct TcpFacts {
    /// `sk_state`.
    pub state: SkState,
    /// The sequence number of the next byte to arrive.
    pub rcv_nxt: u32,
    /// That of the next byte to be read.
    pub copied_seq: u32,
    /// Whether the peer's FIN has arrived, which counts in `rcv_nxt`.
    pub has_fin: bool,
    /// Whether it has bytes of ours that it has yet to deliver.
    pub holds_bytes: bool,
    /// The segments that have arrived, which wraps.
    pub segs_in: u32,
    /// Whether its handshake was ever completed.
    pub has_connected: bool,
    /// Whether any payload has arrived.
    pub has_received: bool,
    /// Whether it has lately carried enough to be worth an upgrade.
    pub is_busy: bool,
    /// What it takes to keep one.
    pub upkeep: Upkeep,
    /// Whether something reads TCP's queue past our calls, as a driver may.
    pub is_taken: bool,
    /// Whether `SO_RCVLOWAT` is above one.
    pub has_low_water: bool,
    /// Whether the program has set `SO_KEEPALIVE` or `TCP_USER_TIMEOUT`.
    pub has_time_limit: bool,
    /// Set while all that it has yet to deliver is as long as a record, if keepalive is on. It sends
    /// no probes then. This is how much longer the peer may stay silent.
    pub keepalive_left: Option<Span>,
    /// Whether TCP has destroyed the socket, which no program had closed.
    pub is_destroyed: bool,
    /// Whether a closed socket can wait only a moment, because the module is unloading.
    pub is_hurried: bool,
}

impl TcpFacts {
    /// The sequence number after the last byte that has arrived.
    pub(super) fn data_end(&self) -> u32 {
        self.rcv_nxt.wrapping_sub(self.has_fin.into())
    }
}

/// The traffic for which a stream keeps its queue pair.
#[derive(Clone, Copy, Debug, Default)]
pub struct Upkeep {
    /// How often it is judged, if at all.
    pub period: Option<Span>,
    /// The bytes that it must carry in that time.
    pub bytes: u64,
    /// What each transfer counts for besides its bytes.
    pub weight: u64,
}

/// How the link stands.
#[derive(Clone, Copy, Debug)]
pub enum LinkFacts {
    /// Its handshake is under way.
    Connecting,
    /// The server asks to be asked again, as when it has yet to complete TCP's handshake.
    TryAgain,
    /// Its handshake has failed.
    Failed(Reason),
    /// Its handshake was completed, whatever has happened since.
    Open(EndpointFacts),
}

/// What an [`Endpoint`] says of itself, at one instant.
#[derive(Clone, Copy, Debug, Default)]
pub struct EndpointFacts {
    pub(super) progress: Progress,
    pub(super) failure: Option<Failure>,
    pub(super) is_finished: bool,
    pub(super) read_shut: bool,
    /// Whether both streams have ended.
    pub(super) is_complete: bool,
    /// The bytes that have passed, and the transfers that they took.
    pub(super) traffic: (u64, u32),
    pub(super) peer_ended: bool,
    pub(super) resumes: bool,
    pub(super) can_leave: bool,
    pub(super) has_mapped: bool,
    pub(super) remains: Option<Remains>,
    /// Whether the device has reported nothing amiss, so that a reset was the peer's doing.
    pub(super) is_device_sound: bool,
}

impl LinkFacts {
    /// Adds whether the device has reported nothing amiss.
    pub fn with_sound_device(self, is_device_sound: bool) -> Self {
        let Self::Open(endpoint) = self else { return self };
        Self::Open(EndpointFacts { is_device_sound, ..endpoint })
    }
}

impl<L: Link> From<&Endpoint<L>> for LinkFacts {
    fn from(endpoint: &Endpoint<L>) -> Self {
        let (readiness, totals) = (endpoint.readiness(), endpoint.totals());
        Self::Open(EndpointFacts {
            progress: endpoint.switch_progress(),
            failure: endpoint.failure(),
            is_finished: endpoint.is_finished(),
            read_shut: readiness.read_shut,
            is_complete: readiness.write_shut && endpoint.peer_ended(),
            traffic: (totals.bytes_in.wrapping_add(totals.bytes_out), totals.transfers),
            peer_ended: endpoint.peer_ended(),
            resumes: endpoint.resumes(),
            can_leave: endpoint.can_leave(),
            has_mapped: endpoint.has_mapped(),
            remains: endpoint.remains(),
            is_device_sound: false,
        })
    }
}

/// How a socket stands that is closed while the link has a part in its stream.
#[derive(Clone, Copy, Debug, Default)]
pub struct CloseFacts {
    /// Whether bytes of either path are unread, with those that are still to come by TCP.
    pub has_unread: bool,
    /// Whether `SO_LINGER` is zero.
    pub has_zero_linger: bool,
    /// Whether both streams have ended, and both paths have delivered everything.
    pub is_complete: bool,
}

impl CloseFacts {
    /// As in TCP, unread data makes the close a reset, unless there is nothing left to reset.
    pub fn resets(self) -> bool {
        (self.has_unread || self.has_zero_linger) && !self.is_complete
    }
}
