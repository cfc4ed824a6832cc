// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The types of message, by the names that the counters and the trace events show.

use super::Message;
use core::ffi::CStr;

/// Their names, in the order of [`Message::kind`].
pub const MESSAGE_NAMES: [&CStr; 20] = [
    c"DISCONN",
    c"ABORT",
    c"SENDSM",
    c"RDMARDCOMPL",
    c"SRCAVAIL_CANCEL",
    c"CHRCVBUF",
    c"CHRCVBUF_ACK",
    c"SRCAVAIL",
    c"DATA",
    c"SWITCH",
    c"PATH_PROBE",
    c"PING",
    c"MODE_CHANGE",
    c"SINKAVAIL",
    c"RDMAWRCOMPL",
    c"SINKAVAIL_CANCEL",
    c"SINK_CANCEL_ACK",
    c"MAP",
    c"UNMAP",
    c"UNMAP_ACK",
];

impl Message {
    /// A number for its type, which is small where MIDs are not.
    #[inline(always)]
    pub fn kind(&self) -> usize {
        match self {
            Self::DisConn => 0,
            Self::AbortConn => 1,
            Self::SendSm => 2,
            Self::RdmaRdCompl(_) => 3,
            Self::SrcAvailCancel => 4,
            Self::ChRcvBuf(_) => 5,
            Self::ChRcvBufAck(_) => 6,
            Self::SrcAvail { .. } => 7,
            Self::Data { .. } => 8,
            Self::Switch(_) => 9,
            Self::PathProbe(_) => 10,
            Self::Ping => 11,
            Self::ModeChange { .. } => 12,
            Self::SinkAvail { .. } => 13,
            Self::RdmaWrCompl(_) => 14,
            Self::SinkAvailCancel => 15,
            Self::SinkCancelAck => 16,
            Self::Map(_) => 17,
            Self::Unmap { .. } => 18,
            Self::UnmapAck => 19,
        }
    }

    /// The name of its type.
    pub fn name(&self) -> &'static CStr {
        MESSAGE_NAMES.get(self.kind()).copied().unwrap_or_default()
    }
}
