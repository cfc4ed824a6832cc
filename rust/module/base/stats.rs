// SPDX-License-Identifier: GPL-2.0

//! One namespace's counters, and `/proc/net/sdpstats`.

use super::status::Reason;
use crate::protocol::wire::{Message, MESSAGE_NAMES};
use crate::sys::counters::PerCpu;
use crate::sys::prelude::*;
use core::sync::atomic::{AtomicU64, Ordering};
use kernel::seq_file::SeqFile;
use kernel::seq_print;

macro_rules! counters {
    ($($name:ident = $label:literal,)*) => {
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub(crate) enum Counter { $($name,)* }

        const COUNTERS: &[(Counter, &str)] = &[$((Counter::$name, $label),)*];
    };
}

// The labels are an interface. Those that OFED had keep its spelling.
counters! {
    Connections = "connections",
    Orphans = "orphans",
    DatagramPairs = "dgram_queue_pairs",
    Destinations = "dgram_destinations",
    RxBytes = "rx_bytes",
    TxBytes = "tx_bytes",
    TxBuffered = "tx_bcopy_bytes",
    TxDirect = "tx_zcopy_bytes",
    RxBuffered = "rx_bcopy_bytes",
    RxDirect = "rx_zcopy_bytes",
    RxStaged = "rx_staged_bytes",
    TxStaged = "tx_staged_bytes",
    SendCalls = "sdp_sendmsg() calls",
    RecvCalls = "sdp_recvmsg() calls",
    BufferedSegments = "bcopy segments",
    DirectSegments = "zcopy segments",
    InlineSends = "inline sends",
    CreditUpdates = "post_send_credits",
    PostedReceives = "post_recv",
    OutOfCredits = "send_miss_no_credits",
    Connects = "connects",
    Accepts = "accepts",
    ConnectFailures = "connect_failures",
    RejectedRequests = "rejected_requests",
    DroppedRequests = "dropped_requests",
    EvictedHandshakes = "evicted_handshakes",
    ProtocolErrors = "protocol_errors",
    Resets = "resets",
    ResetsByDisconnect = "resets_by_disconnect",
    ResetsByError = "resets_by_device_error",
    ResetsByRemoval = "resets_by_device_removal",
    ResetsByThisHost = "resets_by_this_host",
    Timeouts = "timeouts",
    OrphansReset = "orphans_reset",
    Probes = "keepalive_probes",
    Allocations = "allocations",
    AllocationFailures = "allocation_failures",
    Upgrades = "upgrades",
    Returns = "returns",
    TxReplayed = "tx_replayed_bytes",
    UpgradePortTaken = "upgrade_port_taken",
    TxTcp = "tx_tcp_bytes",
    RxTcp = "rx_tcp_bytes",
    DatagramsSentOverUd = "dgram_tx_ud",
    DatagramsSentOverUdp = "dgram_tx_udp",
    DatagramsReceivedOverUd = "dgram_rx_ud",
    DatagramsReceivedOverUdp = "dgram_rx_udp",
    DatagramsWithoutRoom = "dgram_rx_full",
    DatagramBadHeaders = "dgram_bad_headers",
    DatagramWrongSources = "dgram_wrong_sources",
    DatagramsMisdirected = "dgram_misdirected",
    DatagramControlSent = "dgram_tx_control",
    DatagramControlDropped = "dgram_control_dropped",
    DestinationsRefused = "dgram_table_full",
    DatagramPairFailures = "dgram_queue_pair_failures",
    Completions = "completions",
    Arms = "cq_arms",
    Interrupts = "interrupts",
    Doorbells = "doorbells",
    WakeUps = "wakeups",
    DmaMappings = "dma_mappings",
    Registrations = "registrations",
    ExpiredAdvertisements = "zcopy_timeouts",
    Pins = "zcopy_pins",
    PinFailures = "zcopy_pin_failures",
    Remaps = "zcopy_remapped",
    RemoteInvalidations = "remote_invalidations",
    TxWritten = "tx_sinkavail_bytes",
    RxWritten = "rx_sinkavail_bytes",
    TxSpliced = "tx_sendfile_bytes",
    TxNotified = "tx_msg_zerocopy_bytes",
    TxPlaced = "tx_iowrite_bytes",
    TxPlacedCopy = "tx_iowrite_copied_bytes",
}

/// Where the counters of each type of message begin, after those of [`Counter`].
const SENT: usize = COUNTERS.len();
const RECEIVED: usize = SENT + MESSAGE_NAMES.len();
const REASONS: usize = RECEIVED + MESSAGE_NAMES.len();
const RETURNS: usize = REASONS + Reason::ALL.len();
const SLOTS: usize = RETURNS + Reason::ALL.len();

pub(crate) struct Stats {
    counts: PerCpu<SLOTS>,
    /// The counts when they were last cleared.
    cleared: [AtomicU64; SLOTS],
}

impl Stats {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self { counts: PerCpu::new()?, cleared: [const { AtomicU64::new(0) }; SLOTS] })
    }

    pub(crate) fn add(&self, counter: Counter, count: usize) {
        self.counts.add(counter as usize, count as u64);
    }

    pub(crate) fn count(&self, counter: Counter) {
        self.add(counter, 1);
    }

    /// Lowers a gauge.
    pub(crate) fn uncount(&self, counter: Counter) {
        self.counts.add(counter as usize, u64::MAX);
    }

    #[inline(always)]
    pub(crate) fn count_message(&self, sent: bool, message: &Message) {
        self.counts.add(message.kind().saturating_add(if sent { SENT } else { RECEIVED }), 1);
    }

    /// Counts a connection that stayed on TCP.
    pub(crate) fn count_reason(&self, reason: Reason) {
        self.counts.add(REASONS.saturating_add(reason as usize), 1);
    }

    /// Counts a stream that has gone back to TCP.
    pub(crate) fn count_return(&self, reason: Reason) {
        self.count(Counter::Returns);
        self.counts.add(RETURNS.saturating_add(reason as usize), 1);
    }

    fn value(&self, slot: usize) -> u64 {
        let cleared = self.cleared.get(slot).map_or(0, |cleared| cleared.load(Ordering::Relaxed));
        // A sum over CPUs is not taken at one instant, so a gauge may dip below zero.
        (self.counts.sum(slot).wrapping_sub(cleared) as i64).max(0) as u64
    }

    /// Clears everything but the gauges.
    pub(crate) fn clear(&self) {
        for (slot, cleared) in self.cleared.iter().enumerate().skip(Counter::RxBytes as usize) {
            cleared.store(self.counts.sum(slot), Ordering::Relaxed);
        }
    }

    pub(crate) fn show(&self, file: &SeqFile) {
        let line = |prefix: &str, label: &str, slot: usize| {
            let width = 34usize.saturating_sub(prefix.len());
            file.call_printf(format_args!("{prefix}{label:<width$} : {}\n", self.value(slot)));
        };
        seq_print!(file, "SDP statistics:\n");
        for (prefix, first) in [("post_send SDP_MID_", SENT), ("recv SDP_MID_", RECEIVED)] {
            (first..)
                .zip(MESSAGE_NAMES)
                .for_each(|(slot, name)| line(prefix, name.to_str().unwrap_or_default(), slot));
        }
        for (prefix, first) in [("stayed_tcp ", REASONS), ("left_rdma ", RETURNS)] {
            (first..).zip(Reason::ALL).skip(1).for_each(|(slot, it)| line(prefix, it.name(), slot));
        }
        for &(counter, label) in COUNTERS {
            match counter {
                Counter::DatagramsSentOverUd => seq_print!(file, "\nDatagram stats:\n"),
                Counter::Completions => seq_print!(file, "\nCQ stats:\n"),
                Counter::Registrations => seq_print!(file, "\nZCopy stats:\n"),
                _ => {}
            }
            line("", label, counter as usize);
        }
    }
}
