// SPDX-License-Identifier: GPL-2.0

//! What a socket says of itself to programs: its mode, its transport, and why it is on TCP.

use crate::sys::abi::*;
use crate::sys::prelude::*;
use crate::sys::socket::OptionOut;

pub(crate) use crate::protocol::upgrade::Reason;

/// Declares an enum whose numbers are the header's and whose names are the status files'.
macro_rules! named {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $number:ident $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq)]
        #[repr(u32)]
        pub(crate) enum $name { $($variant = $number,)* }

        named!(impl $name { $($variant = $number $text,)* });
    };
    (impl $name:ident { $($variant:ident = $number:ident $text:literal,)* }) => {
        $(const _: () = assert!($name::$variant as u32 == $number);)*

        #[allow(dead_code)]
        impl $name {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant,)*];

            pub(crate) fn from_number(number: u32) -> Option<Self> {
                Self::ALL.iter().copied().find(|&known| known as u32 == number)
            }

            pub(crate) fn name(self) -> &'static str {
                match self { $(Self::$variant => $text,)* }
            }

            pub(crate) fn c_name(self) -> &'static CStr {
                match self { $(Self::$variant => kernel::c_str!($text),)* }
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
    impl Reason {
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
        LinkFailed = SDP_REASON_LINK_FAILED "link_failed",
        LinkStalled = SDP_REASON_LINK_STALLED "link_stalled",
        PeerLeft = SDP_REASON_PEER_LEFT "peer_left",
        TcpSilent = SDP_REASON_TCP_SILENT "tcp_silent",
        Idle = SDP_REASON_IDLE "idle",
        SocketOption = SDP_REASON_SOCKET_OPTION "socket_option",
        Requested = SDP_REASON_REQUESTED "requested",
        Drained = SDP_REASON_DRAINED "drained",
        DeviceFailed = SDP_REASON_DEVICE_FAILED "device_failed",
    }
}

impl From<Error> for Reason {
    fn from(error: Error) -> Self {
        match error {
            ENODEV | EADDRNOTAVAIL | ENETUNREACH => Self::NoDevice,
            ECONNREFUSED => Self::PeerWithoutSdp,
            ECONNRESET | ECONNABORTED => Self::PeerRefused,
            ETIMEDOUT | EHOSTUNREACH => Self::PeerSilent,
            ESHUTDOWN => Self::Drained,
            ENOMEM | ENOBUFS | ENOSPC | EAGAIN | EBUSY | EADDRINUSE => Self::NoResources,
            _ => Self::DeviceFailed,
        }
    }
}

/// The name that TCP gives a state.
pub(crate) fn state_name(state: u8) -> &'static CStr {
    const NAMES: [&CStr; 12] = [
        c"",
        c"ESTABLISHED",
        c"SYN_SENT",
        c"SYN_RECV",
        c"FIN_WAIT1",
        c"FIN_WAIT2",
        c"TIME_WAIT",
        c"CLOSE",
        c"CLOSE_WAIT",
        c"LAST_ACK",
        c"LISTEN",
        c"CLOSING",
    ];
    NAMES.get(usize::from(state)).copied().unwrap_or(c"UNKNOWN")
}

/// The paths by which a connection's bytes are counted, in the order of `struct sdp_status`.
#[derive(Clone, Copy)]
pub(crate) enum Column {
    BcopyTx,
    BcopyRx,
    ZcopyTx,
    ZcopyRx,
    StagedRx,
    StagedTx,
    PlacedTx,
}

pub(crate) type ByteCounts = [u64; 7];

/// `struct sdp_status`.
#[derive(Clone, Copy)]
pub(crate) struct Report {
    pub(crate) transport: Transport,
    pub(crate) reason: Reason,
    /// The bytes that TCP has sent and received.
    pub(crate) tcp: (u64, u64),
    pub(crate) rdma: ByteCounts,
}

impl Report {
    /// The counts, in the order of the structure.
    pub(crate) fn bytes(&self) -> [u64; 9] {
        let [a, b, c, d, e, f, g] = self.rdma;
        [self.tcp.0, self.tcp.1, a, b, c, d, e, f, g]
    }

    pub(crate) fn write(&self, out: &OptionOut) -> Result {
        let mut words = [0u64; 10];
        let [head, counts @ ..] = &mut words;
        head.as_mut_bytes().copy_from_slice([self.transport as u32, self.reason as u32].as_bytes());
        *counts = self.bytes();
        out.write(words.as_bytes())
    }
}
