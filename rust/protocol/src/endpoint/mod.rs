// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One end of a connection: the state that its parts share, and the order in which they run.

mod closing;
mod fast_path;
mod inbound;
mod keeping;
mod leaving;
mod memory;
mod outbound;
mod placing;
mod recv;
mod send;
mod status;
mod timers;
mod unsignalled;
mod watchdog;
mod zero_copy;

pub use leaving::{Remains, Unread, Urgency};
pub use status::{News, Readiness, Totals};

use super::call::Turn;
use super::close::{Close, LinkState};
use super::config::{Config, Peer, Settings};
use super::credit::Credits;
use super::kept::Kept;
use super::link::Link;
use super::placement::{Extents, Mappings};
use super::pool::Pool;
use super::resize::{PeerBuffers, Posted};
use super::stream::Stream;
use super::switch::{Progress, Switch};
use super::time::{Instant, Span};
use super::wire::{Capabilities, HelloParams, Marker, Purpose, Sequence};
use super::zcopy::{Pipeline, Sink, SinkAvail, ZcopySend};
use core::borrow::BorrowMut;
use core::hash::{Hash, Hasher};
use leaving::Resumption;
use placing::Flight;
use timers::Clocks;
use unsignalled::Unsignalled;
use watchdog::Watch;

/// The most completions that one [`Endpoint::advance`] takes, so that a flood cannot hold a CPU.
const COMPLETION_BUDGET: usize = 256;

/// One end of a connection: a [`Stream`], and the credits, modes and zero copy of the link that
/// carries it.
///
/// 1. [`new`](Self::new) posts the first buffers, and [`hello_params`](Self::hello_params)
///    describes them.
/// 2. [`establish`](Self::establish) takes what the peer answered.
/// 3. From then on, whoever takes the connection's lock begins with [`advance`](Self::advance),
///    which also tells the time. It may then make calls, or pass on what has happened:
///    [`expire`](Self::expire), [`peer_disconnected`](Self::peer_disconnected) or
///    [`fail`](Self::fail). Before it lets go, it acts on [`take_news`](Self::take_news),
///    [`wake`](Self::wake) and [`deadline`](Self::deadline).
/// 4. Once [`is_finished`](Self::is_finished), the owner disconnects, destroys the queue pair, and
///    says so with [`link_destroyed`](Self::link_destroyed). Unread data can still be read.
///
/// An upgraded stream that [`resumes`](Self::resumes) does not fail with its link. `leaving.rs` says
/// how TCP then takes it over.
pub struct Endpoint<L: Link> {
    link: L,
    config: Config,
    /// With the buffer sizes that are in force.
    settings: Settings,
    allowance: memory::Allowance,
    peer: Peer,
    established: bool,
    /// See `fast_path.rs`.
    on_fast_path: bool,
    now: Instant,

    stream: Stream<L>,
    credits: Credits,
    pool: Pool<L>,
    close: Close,
    switch: Switch,
    kept: Kept<L>,
    resumption: Resumption,
    watch: Option<Watch>,
    clocks: Clocks,
    news: News,
    totals: Totals,
    /// Operations on the send queue that have not completed.
    outstanding: usize,
    unsignalled: Unsignalled,
    /// Whether something was sent whose arrival only a probe can prove.
    unconfirmed: bool,
    owes_probe: bool,
    owes_ping: bool,
    owes_update: bool,

    peer_buffers: PeerBuffers,
    zcopy_send: ZcopySend<L>,
    pipeline: Pipeline,
    send_turn: Turn,
    /// Whether a send call is in the middle of copying.
    filling: bool,
    /// Whether the last, partly filled message is to go without waiting for more.
    pushing: bool,
    /// Whether the last send promised more.
    more: bool,
    /// Our latest message with payload, until the peer acknowledges it.
    last_payload: Option<Sequence>,

    posted: Posted,
    sink: Sink,
    sink_avail: SinkAvail,
    recv_turn: Turn,
    /// The pages that the device has filled, until the call that pinned them comes for them.
    landing: Option<L::Pages>,

    mappings: Mappings<L>,
    extents: Extents<L>,
    flight: Flight,
    /// Whether the program writes to mappings, for which the send queue must have room.
    has_placed: bool,
}

impl<L: Link> Endpoint<L> {
    /// Makes an endpoint and posts its first receive buffers. Fails for want of memory.
    ///
    /// It is large, so `place` puts it where it is to stay before anything is done with it.
    pub fn make<P: BorrowMut<Self>>(
        mut link: L,
        config: Config,
        settings: Settings,
        now: Instant,
        place: impl FnOnce(Self) -> P,
    ) -> Option<P> {
        let base = Sequence(config.sequence_base);
        let mut placed = place(Self {
            pool: Pool::new(&mut link, config)?,
            stream: Stream::new(&mut link)?,
            zcopy_send: ZcopySend::new(&mut link, &config)?,
            kept: Kept::new(&mut link, false)?,
            link,
            config,
            settings,
            allowance: memory::Allowance {
                send_buffer: settings.send_buffer,
                receive_buffer: settings.receive_buffer,
                is_short: false,
            },
            peer: Peer {
                credits: 0,
                buffer_size: 0,
                marked: false,
                capabilities: Capabilities(0),
                round_trip: Span(0),
            },
            established: false,
            on_fast_path: false,
            now,
            credits: Credits::new(base, 0),
            close: Close::default(),
            switch: Switch::unneeded(),
            resumption: Resumption::default(),
            watch: None,
            clocks: Clocks::new(now),
            news: News::default(),
            totals: Totals::default(),
            outstanding: 0,
            unsignalled: Unsignalled::default(),
            unconfirmed: false,
            owes_probe: false,
            owes_ping: false,
            owes_update: false,
            peer_buffers: PeerBuffers::new(0, &config),
            pipeline: Pipeline::new(&config, false),
            send_turn: Turn::Free,
            filling: false,
            pushing: false,
            more: false,
            last_payload: None,
            posted: Posted::new(&config, settings.receive_buffer),
            sink: Sink::default(),
            sink_avail: SinkAvail::new(&config),
            recv_turn: Turn::Free,
            landing: None,
            mappings: Mappings::new(),
            extents: Extents::new(),
            flight: Flight::None,
            has_placed: false,
        });
        let endpoint = placed.borrow_mut();
        endpoint.replenish().ok()?;
        endpoint.credits = Credits::new(base, endpoint.posted.count());
        endpoint.clocks.short_of_memory.is_none().then_some(placed)
    }

    /// Our half of the handshake.
    pub fn hello_params(&self, purpose: Purpose, proof: [u8; 16]) -> HelloParams {
        let capabilities = self.config.capabilities().with(Capabilities::RESUMES, self.resumes());
        let marker = Some(Marker { purpose, capabilities, proof });
        let buffer_size = self.posted.size().bytes(&self.config) as u32;
        HelloParams { credits: self.posted.count(), buffer_size, marker }
    }

    /// Starts the connection, once the queue pair can send.
    pub fn establish(&mut self, peer: Peer, now: Instant) {
        (self.peer, self.established, self.clocks) = (peer, true, Clocks::new(now));
        self.resumption.is_agreed &= peer.has(Capabilities::RESUMES);
        self.clocks.unverified = self.switch.is_upgrade() && !self.resumes();
        self.credits.open(peer.credits, peer.marked, self.config.active);
        self.peer_buffers = PeerBuffers::new(peer.buffer_size, &self.config);
        self.pipeline = Pipeline::new(&self.config, self.has_modes());
        self.zcopy_send.measure(peer.round_trip);
        self.sink_avail.measure(peer.round_trip);
        self.advance(now);
        self.drive();
    }

    /// Makes this the upgrade of a TCP connection. It must come before [`Self::establish`].
    /// Fails without memory for the way back, and the stream must then stay on TCP.
    #[must_use]
    pub fn expect_switch(&mut self) -> Option<()> {
        self.switch = Switch::new(self.config.active);
        if self.settings.failover.is_some() {
            (self.kept, self.resumption.is_agreed) = (Kept::new(&mut self.link, true)?, true);
        }
        Some(())
    }

    /// How far the upgrade has got.
    pub fn switch_progress(&self) -> Progress {
        self.switch.progress()
    }

    /// Says that `count` bytes were written to TCP, and that no more will be.
    pub fn switch(&mut self, count: u64) {
        self.switch.commit(count);
        self.drive();
    }

    /// Finds out whether the link still works, because something else suggests that it does not.
    /// The check is repeated until the peer ends its stream, since its device may outlast it.
    pub fn check_link(&mut self) {
        (self.owes_probe, self.clocks.suspected) = (true, true);
        self.drive();
    }

    /// Sends an empty message. On iWARP the side that connected must speak first.
    pub fn announce(&mut self) {
        self.owes_update = true;
        self.clocks.announced = Some((self.now, 0));
        self.drive();
    }

    /// Takes completions and sends whatever they allow. Returns how many there were.
    pub fn advance(&mut self, now: Instant) -> usize {
        self.now = now;
        let mut count: usize = 0;
        while self.is_running() && count < COMPLETION_BUDGET {
            let Some(completion) = self.link.poll(count == 0) else { break };
            count = count.saturating_add(1);
            if let Err(failure) = self.complete(completion) {
                self.fail(failure);
            }
        }
        self.news.backlog = count == COMPLETION_BUDGET;
        if count > 0 {
            self.drive_fast();
        }
        count
    }

    /// Stands in for [`Self::advance`] when the owner has asked to be woken and has not been.
    /// Returns false if there may be completions all the same.
    pub fn tell_time(&mut self, now: Instant) -> bool {
        self.now = now;
        self.on_fast_path && self.outstanding == 0
    }

    /// Whether both sides announced the modes other than Combined.
    fn has_modes(&self) -> bool {
        self.config.pipelines && self.peer.has(Capabilities::PIPELINES)
    }

    fn is_running(&self) -> bool {
        self.established && self.close.link_state != LinkState::Down
    }

    /// Posts whatever is due. Every change of state ends here.
    fn drive(&mut self) {
        if self.established && self.close.link_state == LinkState::Up {
            if let Err(failure) = self.replenish().and_then(|()| self.transmit()) {
                self.fail(failure);
            }
        }
        self.approach_end();
        self.on_fast_path = self.allows_fast_path();
    }

    /// Applies changed socket options.
    pub fn configure(&mut self, settings: Settings) {
        let old = core::mem::replace(&mut self.settings, settings);
        self.allowance.send_buffer = settings.send_buffer;
        self.allowance.receive_buffer = settings.receive_buffer;
        self.limit_buffers();
        if old.keepalive.is_none() && settings.keepalive.is_some() {
            self.clocks.heard = self.now;
        }
        // The limit counts from a probe, which must not wait.
        self.owes_probe |= settings.user_timeout.is_some() && self.unsignalled.payload > 0;
        self.news.readable |= old.low_water != settings.low_water;
        if old.cork && !settings.cork {
            self.push();
        }
        self.drive();
    }

    /// Sends what is queued without waiting for more, even if corked.
    pub fn push(&mut self) {
        self.pushing = true;
        self.more = false;
        self.drive();
    }

    /// The link.
    pub fn link(&self) -> &L {
        &self.link
    }

    /// The link, for arming and for teardown.
    pub fn link_mut(&mut self) -> &mut L {
        &mut self.link
    }
}

/// All that decides what the endpoint does next, for the exhaustive search. Its counters, its spare
/// buffers and what never changes are left out.
impl<L: Link<Buffer: Hash, Pages: Hash> + Hash> Hash for Endpoint<L> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let Self {
            config: _,
            settings: _,
            peer: _,
            pool: _,
            news: _,
            totals: _,
            on_fast_path: _,
            link,
            established,
            now,
            credits,
            close,
            switch,
            kept,
            resumption,
            watch,
            clocks,
            outstanding,
            unsignalled,
            unconfirmed,
            owes_probe,
            owes_ping,
            owes_update,
            stream,
            peer_buffers,
            zcopy_send,
            pipeline,
            send_turn,
            filling,
            pushing,
            more,
            last_payload,
            posted,
            sink,
            sink_avail,
            recv_turn,
            landing,
            allowance,
            mappings,
            extents,
            flight,
            has_placed,
        } = self;
        (link, established, now, credits, close, switch, clocks, outstanding).hash(state);
        (unconfirmed, owes_probe, owes_ping, owes_update, stream, peer_buffers, zcopy_send)
            .hash(state);
        (pipeline, send_turn, filling, pushing, more, last_payload, posted).hash(state);
        (sink, sink_avail, recv_turn, mappings, extents, flight, has_placed).hash(state);
        (landing, allowance, kept, resumption, watch, unsignalled).hash(state);
    }
}
