// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Why a connection is on TCP.

use super::super::wire::Rejection;

/// The `SDP_REASON_*` of `rdma/sdp_socket.h`, which explains each, and with its numbers.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reason {
    None,
    Young,
    Pending,
    Unasked,
    Loopback,
    Disabled,
    NoDevice,
    Unresolved,
    PeerSilent,
    PeerWithoutSdp,
    PeerRefused,
    PeerRemembered,
    NoResources,
    Secured,
    Closing,
    ProbeFailed,
    Diverted,
    DirectReader,
    PortTaken,
    LinkFailed,
    LinkStalled,
    PeerLeft,
    TcpSilent,
    Idle,
    SocketOption,
    Requested,
    Drained,
    DeviceFailed,
}

impl Reason {
    /// Whether it will hold for as long as the connection lasts.
    pub(super) fn is_final(self) -> bool {
        matches!(self, Self::Loopback | Self::Closing | Self::DirectReader)
    }

    /// Whether it says something about the peer that will hold for its next connection too.
    pub(super) fn is_memorable(self) -> bool {
        matches!(
            self,
            Self::Unresolved | Self::PeerSilent | Self::PeerWithoutSdp | Self::ProbeFailed
        )
    }
}

/// What a client is told of the server's reason.
impl From<Reason> for Rejection {
    fn from(reason: Reason) -> Self {
        match reason {
            Reason::NoResources => Self::NoResources,
            Reason::Secured => Self::Secured,
            Reason::Diverted => Self::Diverted,
            Reason::Drained => Self::Drained,
            _ => Self::Unwanted,
        }
    }
}

impl From<Rejection> for Reason {
    fn from(rejection: Rejection) -> Self {
        match rejection {
            Rejection::NoResources => Self::NoResources,
            Rejection::Secured => Self::Secured,
            Rejection::Diverted => Self::Diverted,
            Rejection::Drained => Self::Drained,
            Rejection::Unwanted | Rejection::TryAgain | Rejection::Salt(_) => Self::PeerRefused,
        }
    }
}
