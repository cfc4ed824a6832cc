// SPDX-License-Identifier: GPL-2.0

//! What a socket says of its transport: its mode, and why it is on TCP.

use crate::cm::Rejection;
use crate::connection::{Connection, Setback};
use crate::link::Paths;
use crate::route::Detour;
use crate::sys::abi::*;
use crate::sys::prelude::*;
use crate::sys::socket::OptionOut;
use kernel::sync::Arc;

/// Declares an enum whose numbers are the header's and whose names are the status files'.
macro_rules! named {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $number:ident $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq)]
        #[repr(u32)]
        pub(crate) enum $name { $($variant = $number,)* }

        #[allow(dead_code)]
        impl $name {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant,)*];

            pub(crate) fn from_number(number: u32) -> Option<Self> {
                Self::ALL.iter().copied().find(|&known| known as u32 == number)
            }

            pub(crate) fn name(self) -> &'static str {
                match self { $(Self::$variant => $text,)* }
            }
        }
    };
}

named! {
    /// `SDP_MODE`.
    Mode {
        Auto = SDP_MODE_AUTO "auto",
        Strict = SDP_MODE_STRICT "strict",
        Native = SDP_MODE_NATIVE "native",
        Both = SDP_MODE_BOTH "both",
        Tcp = SDP_MODE_TCP "tcp",
    }
}

named! {
    Transport {
        Tcp = SDP_TRANSPORT_TCP "tcp",
        Upgraded = SDP_TRANSPORT_UPGRADED "upgraded",
        Native = SDP_TRANSPORT_NATIVE "native",
    }
}

named! {
    /// Why a connection is on TCP. The header explains each.
    Reason {
        None = SDP_REASON_NONE "none",
        Young = SDP_REASON_YOUNG "young",
        Pending = SDP_REASON_PENDING "pending",
        Unasked = SDP_REASON_UNASKED "unasked",
        Loopback = SDP_REASON_LOOPBACK "loopback",
        Disabled = SDP_REASON_DISABLED "disabled",
        NoDevice = SDP_REASON_NO_DEVICE "no_device",
        Unresolved = SDP_REASON_UNRESOLVED "unresolved",
        PeerSilent = SDP_REASON_PEER_SILENT "peer_silent",
        PeerWithoutSdp = SDP_REASON_PEER_WITHOUT_SDP "peer_without_sdp",
        PeerRefused = SDP_REASON_PEER_REFUSED "peer_refused",
        PeerRemembered = SDP_REASON_PEER_REMEMBERED "peer_remembered",
        NoResources = SDP_REASON_NO_RESOURCES "no_resources",
        Secured = SDP_REASON_SECURED "secured",
        Closing = SDP_REASON_CLOSING "closing",
        ProbeFailed = SDP_REASON_PROBE_FAILED "probe_failed",
        Diverted = SDP_REASON_DIVERTED "diverted",
        DirectReader = SDP_REASON_DIRECT_READER "direct_reader",
        PortTaken = SDP_REASON_PORT_TAKEN "port_taken",
    }
}

impl Reason {
    /// Whether it says something about the peer that will hold for its next connection too.
    pub(super) fn is_memorable(self) -> bool {
        matches!(
            self,
            Self::Unresolved | Self::PeerSilent | Self::PeerWithoutSdp | Self::ProbeFailed
        )
    }

    /// What a strict connect fails with.
    pub(super) fn error(self) -> Error {
        match self {
            Self::NoDevice => ENODEV,
            Self::PeerSilent => ETIMEDOUT,
            _ => ECONNREFUSED,
        }
    }
}

impl From<Setback> for Reason {
    fn from(setback: Setback) -> Self {
        match setback {
            Setback::Unresolved(_) => Self::Unresolved,
            Setback::Refused(None) => Self::PeerWithoutSdp,
            Setback::Refused(Some(Rejection::NoResources)) => Self::NoResources,
            Setback::Refused(Some(Rejection::Secured)) => Self::Secured,
            Setback::Refused(Some(Rejection::Diverted)) => Self::Diverted,
            Setback::Refused(Some(_)) | Setback::Stale | Setback::Malformed => Self::PeerRefused,
            Setback::Silent => Self::PeerSilent,
            Setback::Broken(error) => error.into(),
            Setback::Aborted => Self::Closing,
            Setback::DeviceRemoved => Self::NoDevice,
        }
    }
}

impl From<Detour> for Reason {
    fn from(detour: Detour) -> Self {
        match detour {
            Detour::Secured => Self::Secured,
            Detour::Diverted => Self::Diverted,
        }
    }
}

/// What a client is told of the server's reason.
impl From<Reason> for Rejection {
    fn from(reason: Reason) -> Self {
        match reason {
            Reason::NoResources => Self::NoResources,
            Reason::Secured => Self::Secured,
            Reason::Diverted => Self::Diverted,
            _ => Self::Unwanted,
        }
    }
}

impl From<Error> for Reason {
    fn from(error: Error) -> Self {
        match error {
            ENODEV | EADDRNOTAVAIL | ENETUNREACH => Self::NoDevice,
            ECONNREFUSED => Self::PeerWithoutSdp,
            ECONNRESET => Self::PeerRefused,
            ETIMEDOUT | EHOSTUNREACH => Self::PeerSilent,
            _ => Self::NoResources,
        }
    }
}

/// `struct sdp_status`.
#[derive(Clone, Copy)]
pub(crate) struct Report {
    pub(crate) transport: Transport,
    pub(crate) reason: Reason,
    /// The bytes that TCP has sent and received.
    pub(super) tcp: (u64, u64),
    paths: Paths,
}

impl Report {
    pub(crate) fn new(transport: Transport, connection: Option<&Arc<Connection>>) -> Self {
        let paths =
            connection.and_then(|connection| Some(connection.session().endpoint()?.link().paths));
        Self { transport, reason: Reason::None, tcp: (0, 0), paths: paths.unwrap_or_default() }
    }

    /// The counts, in the order of the structure.
    pub(crate) fn bytes(&self) -> [u64; 9] {
        let Paths {
            buffered_out,
            buffered_in,
            direct_out,
            direct_in,
            staged_in,
            staged_out,
            placed_out,
        } = self.paths;
        [
            self.tcp.0,
            self.tcp.1,
            buffered_out,
            buffered_in,
            direct_out,
            direct_in,
            staged_in,
            staged_out,
            placed_out,
        ]
    }

    pub(crate) fn write(&self, out: &OptionOut) -> Result {
        let mut words = [0u64; 10];
        let [head, counts @ ..] = &mut words;
        head.as_mut_bytes().copy_from_slice([self.transport as u32, self.reason as u32].as_bytes());
        *counts = self.bytes();
        out.write(words.as_bytes())
    }
}
