// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What an endpoint tells its socket.

use super::super::call::Turn;
use super::super::close::{LinkState, TcpState};
use super::super::config::Peer;
use super::super::credit::PAYLOAD_CREDITS;
use super::super::error::Failure;
use super::super::link::{Event, Link, Path, Wake};
use super::super::time::Instant;
use super::super::wire::HEADER_LEN;
use super::Endpoint;

/// What `poll` reports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Readiness {
    /// Enough data waits.
    pub readable: bool,
    /// Enough room is free.
    pub writable: bool,
    /// An urgent byte waits.
    pub urgent: bool,
    /// A receive call would not wait for more.
    pub read_shut: bool,
    /// A send call would fail.
    pub write_shut: bool,
}

/// What has happened that [`Readiness`] alone does not show.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct News {
    /// More data has arrived, which is an edge even if some was there before.
    pub readable: bool,
    /// The owner is due SIGURG.
    pub urgent: bool,
    /// [`Endpoint::advance`] left completions for another round.
    pub backlog: bool,
}

/// One connection's traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// Bytes of the stream that have left.
    pub bytes_out: u64,
    /// Bytes of the stream that have arrived.
    pub bytes_in: u64,
    /// Messages sent, which wraps.
    pub messages_out: u32,
    /// Messages received, which wraps.
    pub messages_in: u32,
    /// The messages and transfers that have had payload, in either direction. It wraps.
    pub transfers: u32,
    /// When payload last left.
    pub last_out: Instant,
    /// When payload last arrived.
    pub last_in: Instant,
}

impl<L: Link> Endpoint<L> {
    pub(super) fn count_out(&mut self, path: Path, count: usize) {
        self.stream.sent(count);
        self.totals.transfers = self.totals.transfers.wrapping_add(1);
        self.clocks.sent = self.now;
        self.pipeline.passed(count);
        self.link.note(Event::BytesOut(path, count));
    }

    pub(super) fn count_in(&mut self, path: Path, count: usize) {
        self.stream.received(count);
        self.totals.transfers = self.totals.transfers.wrapping_add(1);
        self.clocks.received = self.now;
        self.sink_avail.passed(count);
        self.link.note(Event::BytesIn(path, count));
    }

    /// Takes the news since the last call.
    pub fn take_news(&mut self) -> News {
        core::mem::take(&mut self.news)
    }

    /// What `poll` reports.
    #[inline(always)]
    pub fn readiness(&self) -> Readiness {
        let failed = self.close.failure.is_some();
        let skipped = usize::from(self.stream.rx.is_at_mark() && !self.settings.urgent_inline);
        let available = self.stream.rx.available().saturating_sub(skipped);
        // A low-water mark that the buffer cannot reach must not hold the reader for ever.
        let full = || self.posted.count().max(self.buffers_wanted()) < PAYLOAD_CREDITS;
        let enough = available >= self.settings.low_water.max(1)
            || available > 0 && (self.sink.is_open() && !self.sink.is_reading() || full());
        Readiness {
            readable: enough && self.recv_turn != Turn::Remote,
            writable: self.is_writable() && self.send_turn != Turn::Remote,
            urgent: self.stream.rx.has_urgent(),
            read_shut: self.stream.shutdown.read || self.stream.shutdown.peer || failed,
            write_shut: self.stream.shutdown.write || failed,
        }
    }

    #[inline(always)]
    fn is_writable(&self) -> bool {
        let is_drained = self.on_fast_path && self.stream.tx.is_drained();
        (is_drained
            || self.stream.tx.is_writable(&self.settings, self.zcopy_send.detached())
                && self.zcopy_send.is_writable())
            && !(self.has_placed && self.is_congested())
    }

    /// Which completions must be attended to at once. A send that completes usually frees nothing
    /// that anyone waits for, and then it should not cost a wake-up.
    pub fn wake(&self) -> Wake {
        if !self.peer.marked || self.outstanding > 0 && self.awaits_device() {
            Wake::Always
        } else {
            Wake::Solicited
        }
    }

    fn awaits_device(&self) -> bool {
        let data = !self.stream.tx.is_empty() || !self.is_writable() || !self.link.has_room();
        let other = || {
            self.sink_avail.awaits_device()
                || self.placement_awaits_device()
                || self.zcopy_send.awaits_device()
                || self.sink.is_reading()
                || self.sink.next_staged().is_some()
                || self.stream.shutdown.write
                    && (!self.close.delivered || self.stream.shutdown.peer)
                || self.stream.shutdown.orphan
                || self.close.link_state != LinkState::Up
        };
        debug_assert!(!self.on_fast_path || !other());
        data || !self.on_fast_path && other()
    }

    /// The state, as TCP would name it.
    pub fn state(&self) -> TcpState {
        let is_due = self.is_stranded() && !self.resumption.has_moved_tx;
        self.close.state(&self.stream.shutdown, is_due && self.unacknowledged() > 0)
    }

    /// Whether the peer has advertised bytes, or may hold some back, that only a receive call or
    /// [`Self::want_all_queued`] would fetch.
    pub fn has_unfetched(&self) -> bool {
        (!self.on_fast_path && self.sink.next_direct().is_some()
            || self.sink_avail.requests_pipeline())
            && self.recv_turn == Turn::Free
    }

    /// Why the connection failed, if it has.
    pub fn failure(&self) -> Option<Failure> {
        self.close.failure
    }

    /// Whether the peer ended its stream in good order, whatever happened afterwards.
    pub fn peer_ended(&self) -> bool {
        self.stream.shutdown.peer
    }

    /// What the handshake revealed.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// The connection's traffic so far.
    pub fn totals(&self) -> Totals {
        Totals {
            bytes_out: self.stream.snd_nxt(),
            bytes_in: self.stream.rcv_nxt(),
            last_out: self.clocks.sent,
            last_in: self.clocks.received,
            ..self.totals
        }
    }

    /// `SIOCINQ`: the bytes that one receive call would return.
    pub fn unread(&self) -> usize {
        let mark = self.stream.rx.distance_to_mark(self.stream.rx.position());
        mark.filter(|_| !self.settings.urgent_inline)
            .unwrap_or(usize::MAX)
            .min(self.stream.rx.available())
    }

    /// All the bytes that wait to be read, even behind an urgent one.
    pub fn queued(&self) -> usize {
        self.stream.rx.available()
    }

    /// `SIOCATMARK`.
    pub fn is_at_mark(&self) -> bool {
        self.stream.rx.is_at_mark()
    }

    /// `SIOCOUTQNSD`: the bytes that have not been posted.
    pub fn unsent(&self) -> usize {
        self.stream.tx.unsent().saturating_add(self.zcopy_send.detached())
    }

    /// The bytes that are posted and not known to have arrived.
    pub fn in_flight(&self) -> usize {
        let posted = self.stream.tx.in_flight().saturating_add(self.unsignalled.payload);
        posted.max(self.stream.tx.kept())
    }

    /// `SIOCOUTQ`: the bytes that have been written, and are not known to have arrived.
    pub fn unacknowledged(&self) -> usize {
        self.unsent().saturating_add(self.in_flight())
    }

    /// Whether either program has ever mapped a buffer here.
    pub fn has_mapped(&self) -> bool {
        self.resumption.has_mapped
    }

    /// The most payload that one of our messages carries.
    pub fn segment_size(&self) -> usize {
        self.peer_buffers.size().saturating_sub(HEADER_LEN)
    }

    /// The most payload that one of the peer's messages carries.
    pub fn receive_segment_size(&self) -> usize {
        self.posted.size().bytes(&self.config).saturating_sub(HEADER_LEN)
    }

    /// How many more messages with payload we may send, and how many the peer may.
    pub fn windows(&self) -> (u16, u16) {
        let usable = |credits: u16| credits.saturating_sub(PAYLOAD_CREDITS - 1);
        (usable(self.credits.available()), usable(self.credits.granted()))
    }
}
