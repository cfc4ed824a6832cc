// SPDX-License-Identifier: GPL-2.0 OR MIT

//! How a connection ends. DisConn plays the part of FIN, and a disconnect without it is a reset.
//!
//! The side that closes first disconnects, once the other's DisConn acknowledges its own. That is
//! what OFED expects: if it closed first, it takes an earlier disconnect than its own for an error.
//!
//! Between our own peers either side disconnects once both DisConns are known to have arrived, and
//! a socket that is closed altogether does not wait for that. It disconnects as soon as its DisConn
//! and its last acknowledgement have arrived, and the other side goes on as a TCP socket does whose
//! peer has closed: it reads to the end, and a write brings the reset.
//!
//! After an upgrade, only the peer's word proves that payload has arrived (see `switch.rs`). So
//! DisConn is answered if payload is still unacknowledged, and nobody leaves before that has arrived.

use super::error::Failure;
use super::stream::Shutdown;
use super::time::Instant;
use super::wire::Sequence;

/// A connection's state, by the name and number that TCP would give it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TcpState {
    /// Both directions are open.
    Established = 1,
    /// We have finished sending, and the peer may not know.
    FinWait1 = 4,
    /// We have finished sending, and the peer knows.
    FinWait2 = 5,
    /// It is over.
    Close = 7,
    /// The peer has finished sending.
    CloseWait = 8,
    /// The peer finished and then we did, and it may not know.
    LastAck = 9,
    /// We finished and then the peer did, and it may not know.
    Closing = 11,
}

/// What is to become of the link.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) enum LinkState {
    #[default]
    Up,
    /// The connection has failed, and what was sent before has a moment to arrive.
    Aborting,
    /// Nothing more is posted or polled.
    Down,
}

/// How far one link has got in carrying out the stream's [`Shutdown`].
#[derive(Default, Hash)]
pub(super) struct Close {
    /// The number of our DisConn, once it is sent.
    pub(super) disconn: Option<Sequence>,
    /// Whether our DisConn, and all before it, is known to have arrived.
    pub(super) delivered: bool,
    /// Whether the peer's DisConn has arrived on this link.
    pub(super) heard_disconn: bool,
    /// Whether the peer's DisConn acknowledged ours.
    pub(super) answered: bool,
    /// Whether the peer must still be told that its DisConn or its last payload arrived.
    pub(super) owes_acknowledgement: bool,
    /// Whether payload has arrived since we last sent.
    pub(super) heard_payload: bool,
    pub(super) owes_abort: bool,
    pub(super) failure: Option<Failure>,
    pub(super) link_state: LinkState,
    /// When the latest step towards the end was taken.
    pub(super) since: Instant,
}

impl Close {
    pub(super) fn is_up(&self) -> bool {
        self.link_state == LinkState::Up && self.failure.is_none()
    }

    /// Whether no step towards the end has been taken.
    pub(super) fn is_open(&self, shutdown: &Shutdown) -> bool {
        self.is_up() && shutdown.is_open()
    }

    pub(super) fn has_sent_disconn(&self) -> bool {
        self.disconn.is_some()
    }

    /// A link that is down has nothing left to deliver, unless it `owes_tcp` some bytes.
    pub(super) fn state(&self, shutdown: &Shutdown, owes_tcp: bool) -> TcpState {
        let delivered = self.delivered || self.link_state == LinkState::Down && !owes_tcp;
        match (shutdown.write, shutdown.peer) {
            _ if self.failure.is_some() => TcpState::Close,
            (false, false) => TcpState::Established,
            (false, true) => TcpState::CloseWait,
            (true, false) if delivered => TcpState::FinWait2,
            (true, false) => TcpState::FinWait1,
            (true, true) if delivered => TcpState::Close,
            (true, true) if shutdown.first => TcpState::Closing,
            (true, true) => TcpState::LastAck,
        }
    }
}
