// SPDX-License-Identifier: GPL-2.0

//! Module parameters. All can be changed at run time, and apply to what starts afterwards.
//!
//! Those that OFED had keep its names.

crate::sys::param::parameters! {
    /// Blocking sends of more bytes than this are not copied, from 4096 (0: all are)
    ZCOPY_THRESHOLD: sdp_zcopy_thresh = 65536 in (0 | 4096..);
    /// The least time for which zero copy waits for the peer, in milliseconds, up to 10000
    MIN_ADVERT_TIMEOUT_MS: zcopy_patience_ms = 10 in (0..=10_000);
    /// Milliseconds for which a buffer that is used again stays pinned, up to 10000 (0: it does not)
    LEASE_MS: zcopy_lease_ms = 1000 in (0..=10_000);
    /// 0 keeps new connections in Combined mode
    PIPELINED: pipelined = 1 in (0..=1);
    /// The most bytes of a stream to send inline, up to 256
    INLINE_THRESHOLD: sdp_inline_thresh = 256 in (0..=256);
    /// 0 turns fast registration off, and with it zero copy
    REGISTRATIONS: sdp_fmr_pool_size = 2 in (0..);
    /// Retransmissions before the device gives a connection up, up to 7
    RETRY_COUNT: sdp_retry_count = 7 in (0..=7);
    /// RoCE's retransmission timeout, as n in 4.096 us * 2^n, from 8 to 24
    ACK_TIMEOUT: sdp_ack_timeout = 17 in (8..=24);
    /// The traffic class of sockets that have no IP_TOS or IPV6_TCLASS, up to 255 (0: the device's default)
    TRAFFIC_CLASS: traffic_class = 0 in (0..=255);
    /// 1 refuses to connect over anything but InfiniBand
    INFINIBAND_ONLY: sdp_link_layer_ib_only = 0 in (0..=1);
    /// 1 says that peers other than this module are OFED's, which can take zero copy
    OFED_PEERS: sdp_ofed_peers = 0 in (0..=1);
    /// 1 allows soft-iWARP, through which any TCP client can crash the kernel, and a peer can read what was not sent
    TRUST_SOFT_IWARP: trust_soft_iwarp_peers = 0 in (0..=1);
    /// 1 allows the driver hfi1, through which any peer can read and write the kernel's memory
    TRUST_HFI1: trust_hfi1_peers = 0 in (0..=1);
    /// 1 lets streams use RDMA Reads on soft-RoCE, which warns if the network disturbs one
    SOFT_ROCE_READS: soft_roce_reads = 0 in (0..=1);
    /// Microseconds that a blocked call polls before it sleeps, up to 1000
    RECV_POLL: recv_poll = 50 in (0..=1000);
    /// Above 4096, receive buffers start large, for peers that never ask for that
    INITIAL_BUFFER_SIZE: rcvbuf_initial_size = 4096 in (0..);
    /// 0 stops new upgrades of TCP connections
    UPGRADE: upgrade = 1 in (0..=1);
    /// A TCP connection is upgraded once it has lasted so many milliseconds (4294967295: never)
    UPGRADE_AFTER_MS: upgrade_after_ms = 4294967295 in (0..);
    /// A TCP connection is upgraded once it has carried so many bytes in 10 seconds
    UPGRADE_AFTER_BYTES: upgrade_after_bytes = 262144 in (0..);
    /// So many sends and receives, however short, count as much as those bytes (0: they do not)
    UPGRADE_AFTER_CALLS: upgrade_after_calls = 256 in (0..);
    /// A stream goes back to TCP if it carries under a quarter of that in so many seconds (0: never)
    UPGRADE_IDLE: upgrade_idle_s = 20 in (0..=3600);
    /// A stream goes back to TCP if its peer leaves it unanswered for so many milliseconds, from 20
    FAILOVER_MS: failover_ms = 500 in (20..=60_000);
    /// Seconds for which a peer that could not be upgraded to is not tried again
    UPGRADE_MEMORY: upgrade_memory_s = 10 in (0..);
    /// The most queue pairs
    MAX_CONNECTIONS: max_connections = 65536 in (0..);
    /// The most connections that deliver data after their sockets were closed
    MAX_ORPHANS: max_orphans = 16384 in (0..);
    /// The most unfinished handshakes of one listener that have a queue pair
    MAX_HANDSHAKES: max_handshakes = 256 in (1..);
    /// The most requests that wait for room in one listener's backlog
    MAX_REQUESTS: max_requests = 1024 in (1..);
    /// The most queue pairs of all datagram sockets (0: they use UDP alone)
    MAX_DATAGRAM_PAIRS: max_dgram_queue_pairs = 4096 in (0..);
    /// The most destinations that one datagram socket remembers
    MAX_DESTINATIONS: max_dgram_destinations = 4096 in (0..);
    /// Seconds after which an unused destination or datagram queue pair is given up, from 2
    DESTINATION_IDLE: dgram_idle_s = 30 in (2..);
}

/// The traffic class for a socket that has asked for `own`. Its last two bits are the device's.
pub(crate) fn traffic_class(own: u8) -> u8 {
    match own & !3 {
        0 => TRAFFIC_CLASS.get() as u8 & !3,
        own => own,
    }
}
