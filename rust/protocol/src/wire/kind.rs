// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The types of message, by the names that the counters and the trace events show.

use super::Message;
use core::ffi::CStr;

macro_rules! kinds {
    ($($variant:ident = $name:literal,)*) => {
        enum Kind { $($variant,)* }

        /// Their names, in the order of [`Message::kind`].
        pub const MESSAGE_NAMES: &[&CStr] = &[$($name,)*];

        impl Message {
            /// A number for its type, which is small where MIDs are not.
            #[inline(always)]
            pub fn kind(&self) -> usize {
                match self { $(Self::$variant { .. } => Kind::$variant as usize,)* }
            }
        }
    };
}

kinds! {
    DisConn = c"DISCONN",
    AbortConn = c"ABORT",
    SendSm = c"SENDSM",
    RdmaRdCompl = c"RDMARDCOMPL",
    SrcAvailCancel = c"SRCAVAIL_CANCEL",
    ChRcvBuf = c"CHRCVBUF",
    ChRcvBufAck = c"CHRCVBUF_ACK",
    SrcAvail = c"SRCAVAIL",
    Data = c"DATA",
    Switch = c"SWITCH",
    PathProbe = c"PATH_PROBE",
    Ping = c"PING",
    ModeChange = c"MODE_CHANGE",
    SinkAvail = c"SINKAVAIL",
    RdmaWrCompl = c"RDMAWRCOMPL",
    SinkAvailCancel = c"SINKAVAIL_CANCEL",
    SinkCancelAck = c"SINK_CANCEL_ACK",
    Map = c"MAP",
    Unmap = c"UNMAP",
    UnmapAck = c"UNMAP_ACK",
}

impl Message {
    /// The name of its type.
    pub fn name(&self) -> &'static CStr {
        MESSAGE_NAMES.get(self.kind()).copied().unwrap_or_default()
    }
}
