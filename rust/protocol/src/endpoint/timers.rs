// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Everything that happens because time has passed. An idle connection has no deadline.

use super::super::close::LinkState;
use super::super::error::Failure;
use super::super::link::{Event, Link};
use super::super::time::{Instant, Span};
use super::super::wire::Mode;
use super::super::zcopy::Expiry;
use super::Endpoint;

/// How long a cork holds a partial message, as in TCP.
const CORK_LIMIT: Span = Span::millis(200);
/// How long the device may complete nothing. Some devices retry for ever.
const SILENCE_LIMIT: Span = Span::seconds(60);
/// The slowest Read that keepalive allows for, in bytes a millisecond: about 1 Mbit/s.
const SLOWEST_READ: u64 = 128;
/// How soon to look at completions that wake nobody, since one of them may be an error.
const REAP_INTERVAL: Span = Span::seconds(1);
/// How often to check on a peer that grants no credits, or that may have gone back to TCP.
const PROBE_INTERVAL: Span = Span::seconds(5);
/// How long a closed socket's data waits for a peer that reads none of it, before the link is asked
/// whether it may wait as long again. TCP's own probes give up after four to seven minutes, but
/// its receiver may have had room for all the data, which then waits for ever.
const ORPHAN_STALL_LIMIT: Span = Span::seconds(420);
/// How long to wait for the peer's part in closing, once ours is done.
const CLOSE_LIMIT: Span = Span::seconds(60);
/// How long after its port comes up a switch may still not forward. A probe that went sooner would
/// fail a connection that is sound.
const FORWARDING_DELAY: Span = Span::seconds(45);
/// How long a reset waits for what was sent before it.
const ABORT_LIMIT: Span = Span::seconds(1);
/// How long without traffic before memory is given back.
const IDLE: Span = Span::seconds(2);
/// How soon to try a failed allocation again.
const MEMORY_RETRY: Span = Span::millis(50);

/// How soon, and how often, to prod a peer that has not answered our first message. Soft-iWARP
/// overlooks one that comes just as it accepts, until more follows. Each pause is four times the last.
const NUDGE_PAUSE: Span = Span::millis(50);
const NUDGES: u32 = 4;

/// When things last happened.
#[derive(Hash)]
pub(super) struct Clocks {
    /// The peer last gave a sign of life.
    pub(super) heard: Instant,
    /// The send queue last completed something, or last ceased to be empty.
    pub(super) completed: Instant,
    /// Payload was last written or sent.
    pub(super) sent: Instant,
    /// Payload last arrived.
    pub(super) received: Instant,
    /// Timers last ran.
    expired: Instant,
    /// A probe was due, and nothing has been heard since.
    probed: Option<Instant>,
    /// Ping became due, and nothing has been heard since.
    pinged: Option<Instant>,
    /// The first message was sent, or repeated so many times, and nothing has been heard.
    pub(super) announced: Option<(Instant, u32)>,
    /// Whether the latest news of the port is that it is down.
    is_cut_off: bool,
    /// The port came up, and nothing has been heard since.
    reconnected: Option<Instant>,
    /// Whether the owner has reason to think that the peer has left.
    pub(super) suspected: bool,
    /// Whether this is an upgrade whose link has not been probed behind unacknowledged payload.
    pub(super) unverified: bool,
    /// Payload began to wait for credits.
    pub(super) starved: Option<Instant>,
    /// A closed socket's data was last allowed to go on waiting.
    reprieved: Instant,
    /// Payload began to wait behind a cork.
    pub(super) corked: Option<Instant>,
    /// Bulk began to wait for a SinkAvail.
    pub(super) held: Option<Instant>,
    /// A buffer could not be allocated.
    pub(super) short_of_memory: Option<Instant>,
    /// Whether the link may keep something that [`Link::trim`] would free.
    pub(super) untrimmed: bool,
}

impl Clocks {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            heard: now,
            completed: now,
            sent: now,
            received: now,
            expired: now,
            probed: None,
            pinged: None,
            announced: None,
            is_cut_off: false,
            reconnected: None,
            suspected: false,
            unverified: false,
            starved: None,
            reprieved: now,
            corked: None,
            held: None,
            short_of_memory: None,
            untrimmed: false,
        }
    }

    pub(super) fn queue_emptied(&mut self) {
        (self.starved, self.corked, self.held) = (None, None, None);
    }

    pub(super) fn hear(&mut self, now: Instant) {
        (self.heard, self.probed, self.pinged, self.announced) = (now, None, None, None);
        self.reconnected = None;
    }
}

#[derive(Clone, Copy)]
enum Timer {
    Cork,
    Advertisement,
    Hold,
    SinkAvail,
    Reap,
    Probe,
    Verify,
    Nudge,
    GiveUp,
    Orphan,
    Close,
    Shrink,
    Trim,
    Memory,
    Watchdog,
}

const TIMERS: [Timer; 15] = {
    use Timer::*;
    [
        Cork,
        Advertisement,
        Hold,
        SinkAvail,
        Reap,
        Probe,
        Verify,
        Nudge,
        GiveUp,
        Orphan,
        Close,
        Shrink,
        Trim,
        Memory,
        Watchdog,
    ]
};

fn earliest<const N: usize>(deadlines: [Option<Instant>; N]) -> Option<Instant> {
    deadlines.into_iter().flatten().min()
}

impl<L: Link> Endpoint<L> {
    /// When [`Self::expire`] should next be called. Calling it sooner does no harm.
    pub fn deadline(&self) -> Option<Instant> {
        match self.close.link_state {
            LinkState::Up if self.established => earliest(TIMERS.map(|timer| self.due(timer))),
            LinkState::Aborting => Some(self.close.since.after(ABORT_LIMIT)),
            _ => None,
        }
    }

    /// Whether a timer that is set for `then` will do, which is far quicker to tell than the deadline.
    /// Those that run for a second or more may then be late by up to another.
    #[inline(always)]
    pub fn can_wait_until(&self, then: Instant) -> bool {
        let clocks = &self.clocks;
        then <= self.now.after(REAP_INTERVAL)
            && clocks.corked.is_none()
            && clocks.held.is_none()
            && clocks.short_of_memory.is_none()
            && self.sink_avail.deadline().is_none()
            && clocks.announced.is_none()
            && self.watch.is_none_or(|watch| then <= watch.due)
            && self.zcopy_send.is_empty()
            && self.settings.user_timeout.is_none()
    }

    /// Runs the timers that are due. [`Self::advance`] must have come first.
    pub fn expire(&mut self) {
        if let Some(failure) = self.pool.take_failure() {
            self.fail(failure);
        }
        for timer in TIMERS {
            let running = self.established && self.close.link_state == LinkState::Up;
            if running && self.due(timer).is_some_and(|due| due <= self.now) {
                self.fire(timer);
            }
        }
        if self.close.link_state == LinkState::Aborting
            && self.close.since.after(ABORT_LIMIT) <= self.now
        {
            self.close.link_state = LinkState::Down;
        }
        if self.close.link_state == LinkState::Up {
            self.review_memory();
        }
        self.clocks.expired = self.now;
        self.drive();
    }

    #[inline(always)]
    fn due(&self, timer: Timer) -> Option<Instant> {
        let clocks = &self.clocks;
        match timer {
            Timer::Cork => Some(clocks.corked?.after(CORK_LIMIT)),
            Timer::Advertisement => self.zcopy_send.deadline(),
            Timer::Hold => Some(clocks.held?.after(self.zcopy_send.timeout())),
            Timer::SinkAvail => self.sink_avail.deadline(),
            Timer::Reap => (self.outstanding > 0 || self.unconfirmed && !self.sits_out_outage())
                .then(|| clocks.completed.max(clocks.expired).after(REAP_INTERVAL)),
            Timer::Probe => self.probe_due(),
            // A peer that went back to TCP did so before our first payload, so one probe will do.
            // After DisConn, the wait for the acknowledgement has a limit of its own.
            Timer::Verify => {
                let waiting = clocks.unverified && self.last_payload.is_some();
                (waiting && self.outstanding == 0 && !self.close.has_sent_disconn())
                    .then(|| clocks.completed.after(PROBE_INTERVAL))
            }
            Timer::Nudge => {
                let (since, count) = clocks.announced.filter(|&(_, count)| count < NUDGES)?;
                Some(since.after(NUDGE_PAUSE.times(4u64.saturating_pow(count))))
            }
            Timer::GiveUp => self.give_up_due(),
            Timer::Orphan => {
                let since = self.stream.shutdown.orphan.then(|| self.stalled_since())??;
                Some(since.max(clocks.reprieved).after(ORPHAN_STALL_LIMIT))
            }
            Timer::Close => {
                let waiting = self.close.delivered
                    && (self.stream.shutdown.orphan || self.stream.shutdown.peer);
                waiting.then(|| self.close.since.after(CLOSE_LIMIT))
            }
            Timer::Shrink => {
                let grown = self.peer_buffers.is_inflated() || self.pipeline.is_in(Mode::Pipelined);
                (grown && !self.has_unsent()).then(|| clocks.sent.after(IDLE))
            }
            Timer::Trim => (clocks.untrimmed || !self.pool.is_empty())
                .then(|| clocks.sent.max(clocks.received).after(IDLE)),
            Timer::Memory => Some(clocks.short_of_memory?.after(MEMORY_RETRY)),
            Timer::Watchdog => Some(self.watch?.due),
        }
    }

    /// Whether the probe for an answer is left to the one that follows an outage. The answer has
    /// probably arrived, and a probe that went now would fail a connection that is sound.
    fn sits_out_outage(&self) -> bool {
        self.unsignalled.payload > 0
            && (self.clocks.is_cut_off || self.clocks.reconnected.is_some())
    }

    /// As in TCP, keepalive is for a connection with no data in flight.
    fn keepalive(&self) -> Option<super::super::config::Keepalive> {
        self.settings.keepalive.filter(|_| self.stream.tx.in_flight() == 0)
    }

    fn probe_due(&self) -> Option<Instant> {
        let clocks = &self.clocks;
        earliest([
            self.keepalive().map(|keepalive| clocks.heard.after(keepalive.idle)),
            clocks.reconnected.map(|since| since.after(FORWARDING_DELAY)),
            clocks.starved.map(|since| since.max(clocks.heard).after(PROBE_INTERVAL)),
            (clocks.suspected && !self.stream.shutdown.peer)
                .then(|| clocks.heard.after(PROBE_INTERVAL)),
        ])
        .filter(|_| clocks.probed.is_none())
    }

    /// When a peer that answers nothing counts as dead.
    fn silence_due(&self) -> Option<Instant> {
        let (clocks, limit) = (&self.clocks, self.settings.user_timeout);
        let silent = earliest([(self.outstanding > 0).then_some(clocks.completed), clocks.pinged])
            .map(|since| since.after(limit.unwrap_or(SILENCE_LIMIT)));
        let Some((probed, keepalive)) = clocks.probed.zip(self.keepalive()) else { return silent };
        let unanswered = probed.after(keepalive.timeout);
        match (self.sink.longest_read(self.config.large_buffer), limit) {
            (None, None) => Some(unanswered),
            (None, Some(limit)) => Some(clocks.heard.after(limit).max(probed.after(REAP_INTERVAL))),
            // The probe waits behind the Read, which gives no sign of life until all has landed.
            (Some(len), None) => {
                let allowance = Span::millis(len as u64 / SLOWEST_READ);
                earliest([silent, Some(unanswered.after(allowance))])
            }
            (Some(_), Some(_)) => silent,
        }
    }

    /// Since when the peer has had no room for our payload or our DisConn.
    fn stalled_since(&self) -> Option<Instant> {
        // Payload that waits for the switch, not for credits, does not count as starved.
        let unsent_end =
            self.owes_disconn() && (self.stream.tx.is_empty() || !self.switch.is_announced());
        self.clocks.starved.or(unsent_end.then(|| self.close.since.max(self.clocks.sent)))
    }

    fn give_up_due(&self) -> Option<Instant> {
        let (clocks, limit) = (&self.clocks, self.settings.user_timeout);
        let doubting = self.close.has_sent_disconn() && self.is_in_doubt();
        earliest([
            self.silence_due(),
            self.mappings.deadline(),
            doubting.then(|| {
                self.close.since.max(clocks.completed).after(limit.unwrap_or(CLOSE_LIMIT))
            }),
            self.user_timeout_due(),
        ])
    }

    fn user_timeout_due(&self) -> Option<Instant> {
        Some(self.stalled_since()?.after(self.settings.user_timeout?))
    }

    /// Whether only a message shows that the peer is alive, and it can be asked for one.
    pub(super) fn needs_pings(&self) -> bool {
        !self.config.probes_are_answered && self.peer.marked
    }

    fn check_on_peer(&mut self) {
        self.owes_probe = true;
        if self.needs_pings() && self.clocks.pinged.is_none() {
            (self.owes_ping, self.clocks.pinged) = (true, Some(self.now));
        }
    }

    /// Takes the news that a port of the device has changed, and whether ours `is_down` now.
    ///
    /// A stream that can leave does not wait for it. Any other may outlast the outage, but its peer
    /// may have failed meanwhile and been unable to say so.
    pub fn port_changed(&mut self, is_down: bool) {
        self.clocks.is_cut_off = is_down;
        self.clocks.reconnected = (!is_down).then_some(self.now);
        if is_down && self.can_leave() && self.close.link_state == LinkState::Up {
            self.fail(Failure::Reset);
        }
    }

    fn note_expiry(&mut self, expiry: Expiry) {
        match expiry {
            Expiry::Withdrawn => self.link.note(Event::AdvertisementExpired),
            Expiry::PeerIsStuck => self.fail(Failure::TimedOut),
        }
    }

    fn fire(&mut self, timer: Timer) {
        match timer {
            Timer::Cork => self.pushing = true,
            Timer::Advertisement => {
                if self.clocks.held.take().is_some() {
                    self.pipeline.leave(true);
                }
                let expiry = self.zcopy_send.expire(self.now);
                self.note_expiry(expiry);
            }
            Timer::Hold => {
                self.clocks.held = None;
                self.pipeline.leave(true);
                self.zcopy_send.lengthen_timeout();
                self.note_expiry(Expiry::Withdrawn);
            }
            Timer::SinkAvail => {
                let expiry = self.sink_avail.expire(self.now);
                self.note_expiry(expiry);
            }
            Timer::Reap if self.unconfirmed => self.check_on_peer(),
            Timer::Reap => {}
            Timer::Probe => {
                self.clocks.probed = Some(self.now);
                self.check_on_peer();
            }
            Timer::Verify => (self.owes_probe, self.clocks.unverified) = (true, false),
            Timer::Nudge => {
                self.owes_probe = true;
                self.clocks.announced =
                    self.clocks.announced.map(|(_, count)| (self.now, count.saturating_add(1)));
            }
            Timer::Orphan if self.link.may_linger() => {
                self.clocks.reprieved = self.now;
                self.check_on_peer();
            }
            // TCP would have given up by now, and must not be given as long again.
            Timer::GiveUp if self.user_timeout_due().is_some_and(|due| due <= self.now) => {
                self.forfeit();
                self.fail(Failure::TimedOut)
            }
            Timer::GiveUp | Timer::Orphan => self.fail(Failure::TimedOut),
            Timer::Close => self.close.link_state = LinkState::Down,
            Timer::Shrink => {
                if self.peer_buffers.is_inflated() {
                    self.peer_buffers.shrink();
                }
                self.pipeline.leave(false);
            }
            Timer::Trim => {
                self.pool.clear();
                self.link.trim();
                self.clocks.untrimmed = false;
            }
            Timer::Memory => self.clocks.short_of_memory = None,
            Timer::Watchdog => self.tick(),
        }
    }
}
