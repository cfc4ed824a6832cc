// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The ways in which a connection ends badly.

/// Why a connection failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Failure {
    /// The peer reset the connection, or the link broke.
    Reset,
    /// The same, after the peer had finished sending and while we had not: TCP's `EPIPE`.
    BrokenPipe,
    /// The peer stopped answering.
    TimedOut,
    /// The peer broke the protocol.
    Protocol(Violation),
    /// The RDMA device is going away.
    DeviceRemoved,
    /// This side gave the connection up, or found one of its own invariants broken.
    Aborted,
}

/// What a peer did wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Violation {
    /// A message is shorter or longer than its type or its own header says.
    Length,
    /// A message type is unknown, or belongs to a mode that was not agreed.
    Type,
    /// A field has a value that it never may.
    Field,
    /// A handshake has a version that we do not speak.
    Version,
    /// MSeq is not the next number.
    Sequence,
    /// MSeqAck goes backwards, or names a message that was not sent.
    Acknowledgement,
    /// A message was sent without the credits for it.
    Credit,
    /// A message is well formed but not allowed now.
    OutOfTurn,
    /// More bytes are reported than were advertised, or more is mapped than may be.
    Overrun,
}

impl From<Violation> for Failure {
    fn from(violation: Violation) -> Self {
        Self::Protocol(violation)
    }
}
