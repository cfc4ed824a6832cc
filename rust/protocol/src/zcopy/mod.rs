// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Zero copy in the stream. Either the source advertises its pages and the sink reads them, or, in
//! Pipelined mode, the sink advertises its reader's pages and the source writes to them.
//!
//! | | Sending | Receiving |
//! |---|---|---|
//! | SrcAvail | `source.rs` | `sink.rs` |
//! | SinkAvail | `pipeline.rs` | `sink_avail.rs` |

mod pacing;
mod pinned;
mod pipeline;
mod sink;
mod sink_avail;
mod source;

pub(super) use pacing::{Expiry, CANCEL_LIMIT};
pub(super) use pipeline::Pipeline;
pub(super) use sink::Sink;
pub(super) use sink_avail::SinkAvail;
pub(super) use source::ZcopySend;

/// How far the withdrawal of an advertisement has got.
#[derive(Clone, Copy, Hash, PartialEq, Eq)]
enum Cancel {
    No,
    Due,
    Sent,
}

impl Cancel {
    /// Whether to send the message now.
    fn take(&mut self) -> bool {
        let due = *self == Self::Due;
        if due {
            *self = Self::Sent;
        }
        due
    }
}
