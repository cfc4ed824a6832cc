// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Zero copy in the stream. Either the source advertises its pages and the sink reads them, or, in
//! Pipelined mode, the sink advertises its reader's pages and the source writes to them.
//!
//! | | Sending | Receiving |
//! |---|---|---|
//! | SrcAvail | `source.rs` | `sink.rs` |
//! | SinkAvail | `pipeline.rs` | `invitation.rs` |

mod invitation;
mod loan;
mod pacing;
mod pipeline;
mod sink;
mod source;

pub(super) use invitation::Invitation;
pub(super) use pacing::{Expiry, CANCEL_LIMIT};
pub(super) use pipeline::Pipeline;
pub(super) use sink::Sink;
pub(super) use source::Lender;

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
