// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What an endpoint is told: about its link, its peer and its socket.

use super::link::COPY_MIN;
use super::time::Span;
use super::wire::{Capabilities, HelloParams};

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
    /// Whether to offer and use the modes other than Combined.
    pub pipelines: bool,
    /// The least time for which an advertisement waits.
    pub min_advert_timeout: Span,
    /// The most bytes of RDMA Writes to have under way; at least a large buffer.
    pub write_burst: usize,
    /// Whether to post RDMA Reads at all. Without them every SrcAvail is declined.
    pub can_read: bool,
    /// Whether two Reads that cross may wait for each other, as on iWARP, where a fence can hold up
    /// the answers to the peer's Reads too.
    pub crossing_reads_stall: bool,
    /// Whether a Read may land in unregistered memory, which iWARP forbids.
    pub can_stage: bool,
    /// Whether such a Read must wait for other operations to complete. Soft-RoCE fails one if the
    /// acknowledgement of an earlier Send arrives in its middle.
    pub stages_alone: bool,
    /// Whether the completion of a Send proves that it arrived, which on iWARP it does not.
    pub sends_are_acknowledged: bool,
    /// How often in a row [`Link::post_unsignalled`](super::Link::post_unsignalled) may be used. The
    /// send queue must still have room then.
    pub max_unsignalled: u8,
    /// Whether the completion of a probe proves that the peer is alive. On soft-iWARP it does not.
    pub probes_are_answered: bool,
    /// The MSeq before the first Send. It is 0 on the wire; tests start near the wrap.
    pub sequence_base: u32,
}

impl Config {
    /// What to announce.
    pub const fn capabilities(&self) -> Capabilities {
        Capabilities::READS
            .with(Capabilities::PIPELINES, self.pipelines)
            .with(Capabilities::INVALIDATES, self.can_register)
            .with(Capabilities::PLACES, true)
            .with(Capabilities::SALTS, true)
    }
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
    /// What it can do. SrcAvail, for one, would corrupt a stream to FreeBSD.
    pub capabilities: Capabilities,
    /// How long the handshake took.
    pub round_trip: Span,
}

impl Peer {
    /// Describes the sender of a Hello or HelloAck. `ofed` vouches for unmarked peers.
    pub fn new(params: &HelloParams, ofed: bool, round_trip: Span) -> Self {
        let marker = params.marker.as_ref();
        // Its buffers must hold the longest of the messages.
        let roomy = params.buffer_size as usize >= COPY_MIN;
        let announced = marker.map(|marker| marker.capabilities);
        let capabilities = announced.unwrap_or(Capabilities(0).with(Capabilities::READS, ofed));
        Self {
            credits: params.credits,
            buffer_size: params.buffer_size as usize,
            marked: marker.is_some(),
            capabilities: capabilities
                .with(Capabilities::PLACES, roomy && capabilities.has(Capabilities::PLACES)),
            round_trip,
        }
    }

    /// Whether it can do this.
    pub const fn has(&self, wanted: Capabilities) -> bool {
        self.capabilities.has(wanted)
    }
}

/// When to check that a quiet peer is alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keepalive {
    /// Silence before a probe.
    pub idle: Span,
    /// Time for its answer. The device retransmits, so one probe does the work of TCP's several.
    pub timeout: Span,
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
    /// For an upgrade that may go back to TCP: how long the peer may leave it unanswered.
    pub failover: Option<Span>,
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
            failover: None,
        }
    }
}
