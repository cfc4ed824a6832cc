// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The old peers' socket calls and closing, and a program that makes them.

use super::engine::{Connection, Engine, Flavour, LegacyState, PAGE, SRC_AVAIL_TIMEOUT};
use crate::fabric::Fabric;
use crate::nic::{Nic, SimLink};
use crate::program::Plan;
use crate::random::{delay, one_in, pick, up_to};
use crate::scenario::{Ending, Habits, Machine, Pairing};
use crate::scheduler::{earlier, now, sleep, spawn, trace, Bell};
use crate::stream::UserBuffer;
use sdp_protocol::wire::HelloParams;
use sdp_protocol::{Destination, Instant, Link, SendOptions, Source, Span};
use std::cell::{Cell, RefCell};
use std::rc::Rc;

/// How long a cancel waits for its answer, before the connection is reset.
const CANCEL_LIMIT: Span = Span::seconds(60);
/// How long a reader may stay away after it has taken a part of an advertisement.
const READER_AWAY: Span = Span::seconds(70);
/// How long a connection lives after its first DisConn, whatever the traffic.
const CLOSE_LIMIT: Span = Span::seconds(60);
/// How long after its DisConn arrived a peer may give up on ours: a minute, less the way here.
const FAIR_WAIT: Span = Span::seconds(59);
/// The messages that may wait in the send buffer.
const SEND_QUEUE: usize = 8;

/// The program on side 1.
pub struct LegacyProgram {
    engine: RefCell<Engine>,
    nic: Rc<Nic>,
    machine: Machine,
    habits: Habits,
    plan: Rc<Plan>,
    changed: Bell,
    close_deadline: Cell<Option<Instant>>,
    threads: Cell<usize>,
    /// Whether a disconnect came that makes the original report an error.
    pub wronged: Cell<bool>,
}

impl LegacyProgram {
    /// Answers our endpoint's Hello. The machine's sizes stand for the original's.
    pub fn new(
        pairing: Pairing,
        (machine, habits): (Machine, Habits),
        nic: Rc<Nic>,
        plan: Rc<Plan>,
        peer: &HelloParams,
    ) -> (Rc<Self>, HelloParams) {
        let (small, large) = (machine.config.small_buffer, machine.config.large_buffer);
        let (flavour, capacity) = match pairing {
            Pairing::FreeBsd => (Flavour::FreeBsd, large - 16),
            _ if one_in(4) => (Flavour::EarlyOfed, small),
            // Its parameter `rcvbuf_initial_size` may be lowered.
            _ => (Flavour::LateOfed, if one_in(4) { small } else { large }),
        };
        let mut engine = Engine {
            link: SimLink(nic.clone()),
            flavour,
            capacity,
            max_capacity: large,
            receive_buffer: large * pick(&[2, 7, 7, 100]),
            peer_capacity: peer.buffer_size as usize - 16,
            no_delay: one_in(2),
            connection: Connection::default(),
        };
        let credits = engine.open(peer.credits);
        plan.flows[1].has_urgent.set(habits.urgent.0 > 0);
        let (changed, close_deadline, wronged) = Default::default();
        let (engine, threads) = (RefCell::new(engine), Cell::new(2));
        let program =
            Self { engine, nic, machine, habits, plan, changed, close_deadline, threads, wronged };
        (Rc::new(program), HelloParams { credits, buffer_size: capacity as u32 + 16, marker: None })
    }

    pub fn has_ended(&self) -> bool {
        self.threads.get() == 0 && self.is_over()
    }

    /// Disconnects without DisConn, as a close with `SO_LINGER` of zero does.
    pub fn abort(&self) {
        self.act(|engine| engine.connection.state = LegacyState::TimeWait);
    }

    fn is_over(&self) -> bool {
        self.engine.borrow().connection.state == LegacyState::TimeWait
    }

    fn act<T>(&self, action: impl FnOnce(&mut Engine) -> T) -> T {
        let result = action(&mut self.engine.borrow_mut());
        self.nic.attention.ring(Span(0));
        result
    }

    /// Returns false if the connection ends first, or the time does.
    async fn until(&self, limit: Option<Instant>, condition: impl Fn(&Engine) -> bool) -> bool {
        while !self.is_over() && limit.is_none_or(|limit| now() < limit) {
            if condition(&self.engine.borrow()) {
                return true;
            }
            self.changed.wait(limit).await;
        }
        false
    }

    /// Starts the program, and serves the connection until it is over.
    pub async fn run(self: Rc<Self>, fabric: Rc<Fabric>, peer: Rc<Nic>) {
        spawn(self.clone().writer());
        spawn(self.clone().reader());
        while !self.is_over() {
            self.serve();
            self.changed.ring(self.machine.latency);
            let nagle = self.engine.borrow().connection.nagle_deadline;
            if !self.is_over() {
                let nagle = nagle.filter(|&until| until > now());
                self.nic.attention.wait(earlier(nagle, self.close_deadline.get())).await;
                sleep(delay(self.machine.latency)).await;
            }
        }
        fabric.disconnect(&self.nic, &peer);
        self.changed.ring(Span(0));
        self.plan.changed.ring(Span(0));
    }

    fn serve(&self) {
        let engine = &mut *self.engine.borrow_mut();
        if one_in(4) {
            engine.poll_for_credits();
        }
        engine.advance();
        let connection = &mut engine.connection;
        let waited = |since| now().since(since) >= FAIR_WAIT;
        if self.close_deadline.get().is_some_and(|deadline| deadline <= now()) {
            trace!("the old peer's close times out");
            self.plan.troubled.set(true);
        } else if self.nic.disconnected.get() || connection.broken {
            let answered = self.close_deadline.get().is_some() && !connection.owes_disconn;
            let expected =
                answered && !connection.closed_first && connection.disconn_arrived.is_some();
            self.wronged.set(!expected && !connection.disconn_arrived.is_some_and(waited));
        } else {
            return;
        }
        connection.state = LegacyState::TimeWait;
    }

    async fn writer(self: Rc<Self>) {
        let (flow, plan) = (&self.plan.flows[1], &self.plan);
        loop {
            plan.until(|| flow.unclaimed.get() > 0 || flow.last.get() || self.is_over()).await;
            let len = up_to(self.habits.writers.largest).min(flow.unclaimed.get());
            if len == 0
                || !self.until(None, |engine| engine.connection.queue.len() < SEND_QUEUE).await
            {
                break;
            }
            flow.unclaimed.set(flow.unclaimed.get() - len);
            let urgent = self.habits.urgent.happens() && flow.unclaimed.get() > 0;
            self.send(
                UserBuffer::new(&flow.stream, len + usize::from(urgent))
                    .sending(SendOptions { urgent, ..Default::default() }),
                urgent,
            )
            .await;
            plan.think(&self.habits.writers).await;
        }
        let incoming = &plan.flows[0];
        match self.habits.ending {
            Ending::Follow => {
                self.until(None, |engine| engine.connection.state == LegacyState::CloseWait).await;
            }
            Ending::Close => {
                plan.until(|| incoming.is_read() || self.threads.get() == 1 || self.is_over())
                    .await;
            }
            Ending::Shutdown | Ending::ShutdownThenClose => {}
        }
        self.shut_write();
        self.threads.set(self.threads.get() - 1);
    }

    async fn send(&self, mut from: UserBuffer, urgent: bool) {
        let len = Source::left(&from);
        let is_zcopy = self.engine.borrow().may_advertise();
        if is_zcopy && !urgent && self.habits.zcopy_above.is_some_and(|above| len > above) {
            self.send_zcopy(&mut from).await;
        }
        if !self.is_over() {
            let mut rest = vec![0; Source::left(&from)];
            Source::copy(&mut from, &mut rest);
            self.act(|engine| engine.write(&rest));
        }
    }

    async fn send_zcopy(&self, from: &mut UserBuffer) {
        self.act(|engine| engine.advertise(from.pin(Source::left(from)), up_to(PAGE)));
        let timeout = if self.machine.signals.happens() {
            delay(SRC_AVAIL_TIMEOUT)
        } else {
            SRC_AVAIL_TIMEOUT
        };
        let deadline = Some(now().after(timeout));
        self.until(deadline, |engine| engine.is_settled() || engine.is_crossed()).await;
        if !self.engine.borrow().is_settled() {
            self.act(Engine::cancel);
            let is_sent = |engine: &Engine| {
                engine.connection.advertisement.as_ref().is_some_and(|own| own.sequence.is_some())
            };
            self.until(None, is_sent).await;
            let deadline = Some(now().after(CANCEL_LIMIT));
            if !self.until(deadline, Engine::is_answered).await && !self.is_over() {
                trace!("the old peer's cancel times out");
                self.wronged.set(true);
                self.abort();
            }
        }
        if self.until(None, |engine| engine.is_settled() && engine.link.has_room()).await {
            let mr = self.engine.borrow().connection.advertisement.as_ref().map(|own| own.mr);
            let invalidate_mr =
                |engine: &mut Engine| engine.link.invalidate_mr(mr.expect("an advertisement"));
            self.act(invalidate_mr).expect("a working link");
            if self.until(None, |_| !from.is_pinned()).await {
                let own = self.act(|engine| engine.connection.advertisement.take());
                Source::skip(from, own.expect("an advertisement").taken);
            }
        }
    }

    fn shut_write(&self) {
        if self.act(Engine::shut_write) {
            self.plan.flows[1].stream.ended.set(true);
            self.close_deadline.set(Some(now().after(CLOSE_LIMIT)));
        }
    }

    /// Data that has arrived can be read even after a disconnect.
    async fn reader(self: Rc<Self>) {
        let stream = &self.plan.flows[0].stream;
        loop {
            self.plan.sit_out_stall().await;
            let has_news = |Engine { connection, .. }: &Engine| {
                !connection.unread.is_empty()
                    || connection.offer.is_some()
                    || connection.disconn_arrived.is_some()
            };
            let alive = self.until(None, has_news).await;
            let len = up_to(self.habits.readers.largest).max(up_to(self.habits.readers.largest));
            let bytes: Vec<u8> = self.act(|Engine { connection, .. }| {
                connection.unread.drain(..len.min(connection.unread.len())).collect()
            });
            if !bytes.is_empty() {
                stream.consume(&bytes);
            } else if alive && self.engine.borrow().connection.offer.is_some() {
                self.read_directly(UserBuffer::new(stream, len), len).await;
            } else {
                break;
            }
            self.plan.think(&self.habits.readers).await;
        }
        self.reach_disconn().await;
        self.threads.set(self.threads.get() - 1);
        self.plan.changed.ring(Span(0));
    }

    async fn read_directly(&self, mut to: UserBuffer, len: usize) {
        let refuses = self.habits.peeks.happens() || self.machine.failed_pins.happens();
        let is_cancelled = || self.engine.borrow().connection.offer_cancelled;
        if refuses || is_cancelled() || !self.engine.borrow().link.has_room() {
            return self.act(Engine::decline);
        }
        let count = self.act(|engine| {
            engine.read(to.pin(len));
            engine.connection.reading.expect("a Read")
        });
        self.until(None, |engine| engine.connection.reading.is_none()).await;
        if self.engine.borrow().connection.reading.is_none() {
            Destination::skip(&mut to, count as usize);
            if is_cancelled() && one_in(4) {
                self.plan.pause(READER_AWAY).await;
            }
        } else {
            // The bytes of the Read are lost, so those behind them cannot be checked.
            self.act(|Engine { connection, .. }| {
                (connection.unread, connection.disconn_arrived) = Default::default()
            });
        }
    }

    /// A DisConn changes the state only when the reader comes to it.
    async fn reach_disconn(&self) {
        let stream = &self.plan.flows[0].stream;
        if self.engine.borrow().connection.disconn_arrived.is_none() {
            return;
        }
        assert!(stream.ended.get(), "the old peer sees an end of file for a reset");
        stream.end_seen.set(Some(stream.read.get()));
        if self.engine.borrow().connection.state == LegacyState::Established {
            return self.act(|engine| engine.connection.state = LegacyState::CloseWait);
        }
        // The description does not say what becomes of unsent data here, so none is lost.
        self.until(None, |engine| {
            !engine.connection.owes_disconn && self.nic.sends.borrow().is_empty()
        })
        .await;
        self.abort();
    }
}
