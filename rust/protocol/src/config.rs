// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What an endpoint is told: about its link, its peer and its socket.

use super::time::Span;
use super::wire::{Capabilities, Greeting};

/// The most buffers that wait in one direction, whatever the socket's buffer size.
pub const QUEUE_SLOTS: usize = 128;

/// What is fixed for the life of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// Whether this side connected.
    pub active: bool,
    /// The size of buffers while traffic is light, header included; at least 64.
    pub small_buffer: usize,
    /// The size that they grow to; larger, and at most 32768.
    pub large_buffer: usize,
    /// Whether to start with large receive buffers, for peers that never ask for them.
    pub start_large: bool,
    /// Receive buffers to post at first; at least 4.
    pub initial_posted: u16,
    /// The most that the receive queue holds; no fewer, and at most 64.
    pub max_posted: u16,
    /// The longest message for `Link::post_copy`, from `COPY_MIN` to `COPY_MAX`.
    pub copy_limit: usize,
    /// Whether pages can be registered.
    pub can_register: bool,
    /// Whether an RDMA Read may land in unregistered memory, which iWARP forbids.
    pub can_stage: bool,
    /// Whether such a Read must wait for other operations to complete. Soft-RoCE fails one if the
    /// acknowledgement of an earlier Send arrives in its middle.
    pub stages_alone: bool,
    /// Whether the completion of a Send proves that it arrived, which on iWARP it does not.
    pub sends_are_acknowledged: bool,
    /// Whether the completion of a probe proves that the peer is alive. On soft-iWARP it does not.
    pub probes_are_answered: bool,
    /// The MSeq before the first Send. It is 0 on the wire; tests start near the wrap.
    pub sequence_base: u32,
}

/// What the handshake revealed.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    /// Receive buffers that it has posted.
    pub credits: u16,
    /// Their size, header included.
    pub buffer_size: usize,
    /// Whether it carries our marker, and so follows our refinements of the protocol.
    pub marked: bool,
    /// Whether it may be sent SrcAvail, which would corrupt a stream to FreeBSD.
    pub reads: bool,
    /// How long the handshake took.
    pub round_trip: Span,
}

impl Peer {
    /// Describes the sender of a Hello or HelloAck. `ofed` vouches for unmarked peers.
    pub fn new(greeting: &Greeting, ofed: bool, round_trip: Span) -> Self {
        let marker = greeting.marker.as_ref();
        Self {
            credits: greeting.credits,
            buffer_size: greeting.buffer_size as usize,
            marked: marker.is_some(),
            reads: marker.map_or(ofed, |marker| marker.capabilities.has(Capabilities::READS)),
            round_trip,
        }
    }
}

/// When to check that a quiet peer is alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keepalive {
    /// Silence before a probe.
    pub idle: Span,
    /// Time for its answer. The device retransmits, so one probe does the work of TCP's several.
    pub patience: Span,
}

/// The socket options that reach the protocol. They may change at any time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    /// `SO_SNDBUF`.
    pub send_buffer: usize,
    /// `SO_RCVBUF`.
    pub receive_buffer: usize,
    /// `SO_RCVLOWAT`.
    pub low_water: usize,
    /// `TCP_NOTSENT_LOWAT`.
    pub unsent_limit: usize,
    /// `SO_OOBINLINE`.
    pub urgent_inline: bool,
    /// Whether the reader has bytes from elsewhere to take before any of the connection's.
    pub reader_is_behind: bool,
    /// `TCP_CORK`.
    pub cork: bool,
    /// `SO_KEEPALIVE` and its TCP options.
    pub keepalive: Option<Keepalive>,
    /// `TCP_USER_TIMEOUT`.
    pub user_timeout: Option<Span>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            send_buffer: 1 << 20,
            receive_buffer: 1 << 20,
            low_water: 1,
            unsent_limit: usize::MAX,
            urgent_inline: false,
            reader_is_behind: false,
            cork: false,
            keepalive: None,
            user_timeout: None,
        }
    }
}
