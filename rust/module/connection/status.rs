// SPDX-License-Identifier: GPL-2.0

//! A connection's state and readiness, in one word that can be read without its lock.

use super::Endpoint;
use crate::protocol::TcpState;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Status(pub(super) u32);

impl Status {
    /// The low byte is the state, by TCP's numbers.
    const STATE: u32 = 0xff;
    pub(crate) const ESTABLISHED: u8 = TcpState::Established as u8;
    pub(crate) const SYN_SENT: u8 = 2;
    pub(crate) const SYN_RECV: u8 = 3;
    pub(crate) const CLOSE: u8 = TcpState::Close as u8;
    pub(crate) const CLOSE_WAIT: u8 = TcpState::CloseWait as u8;
    pub(crate) const LISTEN: u8 = 10;

    pub(crate) const READABLE: u32 = 1 << 8;
    pub(crate) const WRITABLE: u32 = 1 << 9;
    pub(crate) const URGENT: u32 = 1 << 10;
    pub(crate) const READ_SHUT: u32 = 1 << 11;
    pub(crate) const WRITE_SHUT: u32 = 1 << 12;
    /// The handshake was completed, whatever has happened since.
    pub(crate) const OPENED: u32 = 1 << 13;
    pub(crate) const FAILED: u32 = 1 << 14;
    /// The peer is slow to complete the handshake.
    pub(crate) const STALLED: u32 = 1 << 15;

    /// The peer has advertised bytes, or may hold some back, that nobody is fetching.
    pub(crate) const UNFETCHED: u32 = 1 << 16;
    /// An upgrade may switch our direction now.
    pub(crate) const MAY_SWITCH: u32 = 1 << 17;
    /// The peer's direction is on this connection.
    pub(crate) const PEER_SWITCHED: u32 = 1 << 18;
    /// The link has no further use.
    pub(crate) const FINISHED: u32 = 1 << 19;

    /// Something of the stream depends on the link.
    pub(crate) const USED: u32 = 1 << 20;
    /// A message waits to be sent, and short writes may be able to join it.
    pub(crate) const COALESCING: u32 = 1 << 21;
    /// The queue pair is destroyed, and the stream's unacknowledged bytes are ready for TCP.
    const SALVAGED: u32 = 1 << 22;
    /// The bits whose changes a host is told of.
    pub(super) const STAGE: u32 = Self::STATE
        | Self::OPENED
        | Self::FAILED
        | Self::STALLED
        | Self::MAY_SWITCH
        | Self::PEER_SWITCHED
        | Self::FINISHED
        | Self::SALVAGED;

    pub(super) fn connecting(active: bool) -> Self {
        Self(if active { Self::SYN_SENT } else { Self::SYN_RECV }.into())
    }

    pub(crate) fn established() -> Self {
        Self(Self::ESTABLISHED.into())
    }

    /// A connection that failed before it was open.
    pub(super) fn failed_connect() -> Self {
        Self(
            u32::from(Self::CLOSE)
                | Self::READ_SHUT
                | Self::WRITE_SHUT
                | Self::FAILED
                | Self::FINISHED,
        )
    }

    /// A socket without a connection.
    pub(crate) fn unconnected(read_shut: bool, write_shut: bool) -> Self {
        Self(u32::from(Self::CLOSE) | Self::WRITABLE)
            .with(Self::READ_SHUT, read_shut)
            .with(Self::WRITE_SHUT, write_shut)
    }

    #[inline(always)]
    pub(super) fn open(endpoint: &Endpoint) -> Self {
        let readiness = endpoint.readiness();
        let flow = Self(Self::OPENED)
            .with(Self::READABLE, readiness.readable)
            .with(Self::WRITABLE, readiness.writable)
            .with(Self::URGENT, readiness.urgent)
            .with(Self::UNFETCHED, endpoint.has_unfetched())
            .with(Self::COALESCING, endpoint.is_coalescing());
        if endpoint.on_fast_path() {
            return Self(flow.0 | u32::from(Self::ESTABLISHED) | Self::PEER_SWITCHED | Self::USED);
        }
        let switch = endpoint.switch_progress();
        Self(flow.0 | endpoint.state() as u32)
            .with(Self::READ_SHUT, readiness.read_shut)
            .with(Self::WRITE_SHUT, readiness.write_shut)
            .with(Self::FAILED, endpoint.failure().is_some())
            .with(Self::MAY_SWITCH, switch.may_switch)
            .with(Self::PEER_SWITCHED, switch.peer_count.is_some())
            .with(Self::USED, switch.is_used)
            .with(Self::FINISHED, endpoint.is_finished())
            .with(Self::SALVAGED, endpoint.remains().is_some_and(|it| it.acknowledged.is_some()))
    }

    pub(crate) fn with(self, flag: u32, set: bool) -> Self {
        Self(if set { self.0 | flag } else { self.0 & !flag })
    }

    /// Whether any of the flags is set.
    pub(crate) fn has(self, flags: u32) -> bool {
        self.0 & flags != 0
    }

    pub(crate) fn state(self) -> u8 {
        self.0 as u8
    }

    pub(crate) fn is_connecting(self) -> bool {
        matches!(self.state(), Self::SYN_SENT | Self::SYN_RECV)
    }
}
