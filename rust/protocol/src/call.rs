// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One send or receive call, as the endpoint and its caller pass it back and forth.
//!
//! The endpoint never waits and never faults a page in. It returns a [`Step`] instead, and the
//! caller does that with the connection unlocked and then comes back.

use super::placement::Buffer;

/// What the caller must do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Step {
    /// Return the count.
    Done,
    /// There is no room, or no data. Wait for a change and try again, or return.
    Blocked,
    /// The connection has failed, or this direction of it is shut.
    Closed,
    /// This direction has gone back to TCP, where the call is to go on.
    Moved,
    /// No buffer could be allocated. Try again after a pause, or return.
    NoMemory,
    /// Fault the next page in and try again, or return.
    Fault,
    /// Pin up to this many of the next bytes, without moving on, and hand the result to `pinned`.
    Pin(usize),
    /// A zero-copy transfer has the pages. The call must not return: wait for a change and try
    /// again, after `interrupt` if it should end soon.
    ZeroCopy,
    /// Another call is faulting or pinning in mid-transfer. Wait, as for a lock, and try again.
    Busy,
}

/// What a call is doing with its pages.
#[derive(Hash)]
pub(super) enum CallPages<P> {
    /// Nothing, though it may yet.
    Possible,
    /// Nothing, for the rest of the call.
    Refused,
    /// They are pinned, and the endpoint has not taken them.
    Pinned(P),
    /// The endpoint has them.
    Taken,
}

impl<P> CallPages<P> {
    fn new(pages: Option<P>) -> Self {
        pages.map_or(Self::Refused, Self::Pinned)
    }

    /// Takes the pages if they are pinned, and leaves the other states as they are.
    pub(super) fn take_pinned(&mut self) -> Option<P> {
        match core::mem::replace(self, Self::Possible) {
            Self::Pinned(pages) => Some(pages),
            other => {
                *self = other;
                None
            }
        }
    }
}

/// Keeps the bytes of one call together while it has let go of the lock for its own reasons. As in
/// TCP, another call gets in only while this one waits for room or data.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) enum Turn {
    #[default]
    Free,
    /// Held for as long as local memory takes.
    Local,
    /// Held for as long as the peer takes.
    Remote,
}

impl Turn {
    /// What a call that does not hold the turn must do about it.
    pub(super) fn obstacle(self) -> Option<Step> {
        match self {
            Self::Free => None,
            Self::Local => Some(Step::Busy),
            Self::Remote => Some(Step::Blocked),
        }
    }

    /// The turn that a call holds while it takes a step.
    pub(super) fn during(step: Step) -> Self {
        match step {
            Step::Fault | Step::Pin(_) => Self::Local,
            Step::ZeroCopy => Self::Remote,
            _ => Self::Free,
        }
    }
}

/// How to send.
#[derive(Clone, Copy, Debug, Default, Hash)]
pub struct SendOptions {
    /// Send ranges longer than this without a copy. Only a call that may block or `detach` can.
    pub zcopy_above: Option<usize>,
    /// Whether pinned pages may stay with the connection after the call, which then need not block.
    pub detach: bool,
    /// Whether the program is told when they are let go, which must be in the order of its calls.
    pub notified: bool,
    /// `MSG_MORE`.
    pub more: bool,
    /// `MSG_OOB`.
    pub urgent: bool,
}

/// A send call in progress.
#[derive(Hash)]
pub struct Sending<P> {
    pub(super) options: SendOptions,
    pub(super) sent: usize,
    pub(super) pages: CallPages<P>,
    pub(super) has_turn: bool,
    pub(super) interrupted: bool,
}

impl<P> Sending<P> {
    /// Begins a call, which must be ended by `Endpoint::end_send`.
    pub fn new(options: SendOptions) -> Self {
        Self { options, sent: 0, pages: CallPages::Possible, has_turn: false, interrupted: false }
    }

    /// The bytes that the connection has taken.
    pub fn count(&self) -> usize {
        self.sent
    }

    /// Answers [`Step::Pin`].
    pub fn pinned(&mut self, pages: Option<P>) {
        self.pages = CallPages::new(pages);
    }

    /// Asks for the pages back, because of a signal or a timeout.
    pub fn interrupt(&mut self) {
        self.interrupted = true;
    }
}

/// A write to the peer's mapping, in progress.
#[derive(Hash)]
pub struct Placing<P> {
    /// What it shares with a send call: its count, its pages and its turn.
    pub send: Sending<P>,
    pub(super) offset: u64,
    /// Where its source begins.
    pub(super) owner: u64,
    pub(super) address: u64,
}

impl<P> Placing<P> {
    /// Begins a call, which must be ended by `Endpoint::end_place`. One that may block has
    /// `zcopy_above`, and copies neither longer ranges nor most of those that are mapped.
    pub fn new(source: Buffer, offset: u64, zcopy_above: Option<usize>) -> Self {
        let send = Sending::new(SendOptions { zcopy_above, ..SendOptions::default() });
        Self { send, offset, owner: source.owner, address: source.address }
    }
}

/// How to receive.
#[derive(Clone, Copy, Debug, Default, Hash)]
pub struct RecvOptions {
    /// Whether the call may wait for an RDMA Read into its own pages.
    pub blocking: bool,
    /// Advertise room of more than this to the peer. Only a call that any one byte satisfies can.
    pub sink_avail_above: Option<usize>,
    /// `MSG_PEEK`, with the number of bytes to pass over first.
    pub peek: Option<usize>,
    /// `MSG_TRUNC`.
    pub discard: bool,
}

/// A receive call in progress.
#[derive(Hash)]
pub struct Receiving<P> {
    pub(super) options: RecvOptions,
    pub(super) received: usize,
    /// The stream position that a peek has reached.
    pub(super) position: Option<u64>,
    pub(super) urg_hole: bool,
    pub(super) pages: CallPages<P>,
    pub(super) has_turn: bool,
    pub(super) started: bool,
    /// Whether it may yet advertise its pages, which it does once.
    pub(super) may_advertise: bool,
    pub(super) interrupted: bool,
}

impl<P> Receiving<P> {
    /// Begins a call, which must be ended by `Endpoint::end_recv`.
    pub fn new(options: RecvOptions) -> Self {
        let direct = options.blocking && options.peek.is_none() && !options.discard;
        Self {
            options,
            received: 0,
            position: None,
            urg_hole: false,
            pages: if direct { CallPages::Possible } else { CallPages::Refused },
            has_turn: false,
            started: false,
            may_advertise: false,
            interrupted: false,
        }
    }

    /// The bytes that the call has received.
    pub fn count(&self) -> usize {
        self.received
    }

    /// Whether it has skipped an urgent byte.
    pub fn has_urg_hole(&self) -> bool {
        self.urg_hole
    }

    /// Answers [`Step::Pin`].
    pub fn pinned(&mut self, pages: Option<P>) {
        self.pages = CallPages::new(pages);
    }

    /// Asks for the pages back, because of a signal or a timeout. A Read under way cannot be stopped.
    pub fn interrupt(&mut self) {
        self.interrupted = true;
    }
}
