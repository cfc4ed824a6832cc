// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Why a connection is on TCP.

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
}

impl Reason {
    /// Whether it says something about the peer that will hold for its next connection too.
    pub(super) fn is_memorable(self) -> bool {
        matches!(
            self,
            Self::Unresolved | Self::PeerSilent | Self::PeerWithoutSdp | Self::ProbeFailed
        )
    }
}
