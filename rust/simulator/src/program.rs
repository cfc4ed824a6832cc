// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The program on one of our hosts: threads that write, threads that read, and the closing.

use crate::host::Host;
use crate::placement::Memory;
use crate::random::{delay, one_in, up_to};
use crate::scenario::{Ending, Habits, Style, Threads};
use crate::scheduler::{now, sleep, spawn, Bell};
use crate::stream::{Stream, UserBuffer, URGENT};
use sdp_protocol::{Endpoint, Instant, RecvOptions, SendOptions, Span, Step, Urgent};
use std::cell::Cell;
use std::rc::Rc;

/// One direction of the connection, and how much is to go that way.
#[derive(Default)]
pub struct Flow {
    pub stream: Rc<Stream>,
    /// What is to be written by the end of this round.
    pub goal: Cell<usize>,
    /// The part of that which no call is sending yet.
    pub unclaimed: Cell<usize>,
    /// Whether this round is the last.
    pub last: Cell<bool>,
    /// Whether urgent bytes may go this way.
    pub has_urgent: Cell<bool>,
    /// What the side that writes has mapped.
    pub memory: Memory,
}

impl Flow {
    pub fn is_read(&self) -> bool {
        self.stream.read.get() == self.goal.get()
    }

    pub fn is_written(&self) -> bool {
        self.stream.written.get() == self.goal.get()
    }
}

/// What the programs of a run share.
#[derive(Default)]
pub struct Plan {
    pub flows: [Flow; 2],
    /// Rung when a round begins or a thread ends, and after a call.
    pub changed: Bell,
    /// Until when somebody is pausing on purpose, so that a lack of progress means nothing.
    pub excused: Cell<Instant>,
    /// Until when readers make no call.
    pub stalled: Cell<Instant>,
    /// Whether something has happened that entitles the connection to fail.
    pub troubled: Cell<bool>,
}

impl Plan {
    pub async fn pause(&self, span: Span) {
        self.excused.set(self.excused.get().max(now().after(span)));
        sleep(span).await;
    }

    pub async fn sit_out_stall(&self) {
        if self.stalled.get() > now() {
            self.pause(self.stalled.get().since(now())).await;
        }
    }

    pub async fn until(&self, condition: impl Fn() -> bool) {
        while !condition() {
            self.changed.wait(None).await;
        }
    }

    /// Lets other threads run between two calls, sometimes for long.
    pub async fn think(&self, threads: &Threads) {
        self.changed.ring(Span(0));
        if threads.pauses.happens() {
            self.pause(delay(threads.longest_pause)).await;
        } else if one_in(2) {
            sleep(delay(Span(3))).await;
        }
    }
}

pub struct Program {
    pub host: Rc<Host>,
    habits: Habits,
    plan: Rc<Plan>,
    side: usize,
    writers: Cell<usize>,
    readers: Cell<usize>,
    pub shut_read: Cell<bool>,
    pub closed: Cell<bool>,
}

impl Program {
    pub fn new(host: Rc<Host>, habits: Habits, plan: Rc<Plan>, side: usize) -> Rc<Self> {
        let (writers, readers) = (Cell::new(habits.writers.count), Cell::new(habits.readers.count));
        plan.flows[side].has_urgent.set(habits.urgent.0 > 0);
        let (shut_read, closed) = Default::default();
        Rc::new(Self { host, habits, plan, side, writers, readers, shut_read, closed })
    }

    fn outgoing(&self) -> &Flow {
        &self.plan.flows[self.side]
    }

    fn incoming(&self) -> &Flow {
        &self.plan.flows[1 - self.side]
    }

    pub async fn run(self: Rc<Self>) {
        (0..self.writers.get()).for_each(|_| spawn(self.clone().writer()));
        (0..self.readers.get()).for_each(|_| spawn(self.clone().reader()));
        let (plan, incoming) = (&self.plan, self.incoming());
        plan.until(|| self.writers.get() == 0).await;
        let ending = self.habits.ending;
        if matches!(ending, Ending::Shutdown | Ending::ShutdownThenClose) && !self.host.killed.get()
        {
            self.shut_write();
        }
        if ending.counts() {
            let has_all = || incoming.last.get() && incoming.is_read();
            plan.until(|| has_all() || self.readers.get() == 0).await;
            self.host.kill();
        }
        plan.until(|| self.readers.get() == 0).await;
        self.outgoing().memory.close();
        self.host.change("closes", Endpoint::close);
        self.note_end();
        self.host.until(|endpoint| !endpoint.is_unmapping(None)).await;
        self.closed.set(true);
    }

    pub fn shut_write(&self) {
        self.host.change("shuts down", Endpoint::shut_write);
        self.note_end();
    }

    fn note_end(&self) {
        if self.host.failure().is_none() {
            self.outgoing().stream.ended.set(true);
        }
    }

    fn buffer(&self, flow: &Flow, len: usize) -> UserBuffer {
        let element = if one_in(4) { len / up_to(8) + 1 } else { usize::MAX };
        UserBuffer::new(&flow.stream, len).scattered(element, self.host.machine.page_faults)
    }

    async fn writer(self: Rc<Self>) {
        let (host, flow, threads) = (&self.host, self.outgoing(), &self.habits.writers);
        let mut step = Step::Done;
        loop {
            let is_over = || host.killed.get() || flow.last.get() && flow.unclaimed.get() == 0;
            self.plan.until(|| is_over() || flow.unclaimed.get() > 0).await;
            if is_over() || step == Step::Closed {
                break;
            }
            if self.habits.placements.happens() {
                self.use_mappings().await;
                continue;
            }
            let edge = (threads.style == Style::EdgeTriggered).then_some(&host.write_edge);
            if threads.style != Style::Blocking && (edge.is_none() || step == Step::Blocked) {
                host.poll(|ready| ready.writable || ready.write_shut, edge).await;
            }
            step = self.write().await;
            // Several threads share one epoll instance, so one that stops early passes its edge on.
            if step != Step::Blocked {
                host.write_edge.set(true);
                host.pollers.ring(Span(0));
            }
            self.plan.think(threads).await;
        }
        self.writers.set(self.writers.get() - 1);
        self.plan.changed.ring(Span(0));
    }

    async fn use_mappings(&self) {
        let (host, own, threads) = (&self.host, self.outgoing(), &self.habits.writers);
        match fastrand::u8(..6) {
            0 | 1 => {
                let written = (threads.count == 1).then_some(&*own.stream);
                own.memory.map(host, up_to(8 * host.machine.config.large_buffer), written).await
            }
            2 => own.memory.unmap(host).await,
            _ => {
                let zcopy_above =
                    self.habits.zcopy_above.filter(|_| threads.style == Style::Blocking);
                self.incoming()
                    .memory
                    .write(host, zcopy_above, self.incoming().stream.read.get())
                    .await
            }
        }
    }

    async fn write(&self) -> Step {
        let (habits, flow) = (&self.habits, self.outgoing());
        if habits.corks.happens() {
            self.host.configure(|settings| settings.cork = !settings.cork);
        }
        let unclaimed = flow.unclaimed.get();
        let ordinary = up_to(habits.writers.largest).min(unclaimed);
        // An urgent byte is never the last, which a reader that counts would leave unread.
        let urgent = habits.urgent.happens() && ordinary < unclaimed && habits.writers.count == 1;
        let ordinary = if urgent && one_in(3) { 0 } else { ordinary };
        flow.unclaimed.set(unclaimed - ordinary);
        let len = ordinary + usize::from(urgent);
        let blocking = matches!(habits.writers.style, Style::Blocking | Style::PollThenBlock);
        let detach = habits.detaches.happens();
        let (zcopy_above, notified) =
            (habits.zcopy_above.filter(|_| blocking || detach), detach && one_in(2));
        let options =
            SendOptions { zcopy_above, detach, notified, more: habits.more.happens(), urgent };
        let from = self.buffer(flow, len).sending(options);
        let (count, step) = self.host.send(from, options, if blocking { len } else { 0 }).await;
        assert!(step != Step::Done || count == len, "a send is done after {count} of {len}");
        flow.unclaimed.set(flow.unclaimed.get() + ordinary.saturating_sub(count));
        step
    }

    async fn reader(self: Rc<Self>) {
        let (host, flow, threads) = (&self.host, self.incoming(), &self.habits.readers);
        let mut drained = false;
        while !host.killed.get() {
            self.plan.sit_out_stall().await;
            let edge = (threads.style == Style::EdgeTriggered).then_some(&host.read_edge);
            if threads.style != Style::Blocking && (edge.is_none() || drained) {
                let expected = flow.goal.get().saturating_sub(flow.stream.read.get());
                let low_water = if threads.count == 1 { self.habits.low_water } else { 1 };
                host.configure(|settings| settings.low_water = low_water.min(expected).max(1));
                host.poll(|ready| ready.readable || ready.read_shut, edge).await;
            }
            let options = self.recv_options();
            let (count, step) = self.read(options).await;
            let consumes = options.peek.is_none();
            drained = step == Step::Blocked && consumes;
            if !drained {
                host.read_edge.set(true);
                host.pollers.ring(Span(0));
            }
            if step == Step::Closed && count == 0 && consumes {
                self.note_end_of_input();
                break;
            }
            self.plan.think(threads).await;
        }
        self.readers.set(self.readers.get() - 1);
        self.plan.changed.ring(Span(0));
    }

    /// Offsets and discarded bytes are counted blindly, so they need a stream without surprises.
    fn recv_options(&self) -> RecvOptions {
        let (habits, plain) = (&self.habits, !self.incoming().has_urgent.get());
        let offset = if plain && habits.readers.count == 1 && one_in(2) { up_to(9000) } else { 0 };
        let peek = habits.peeks.happens().then_some(offset);
        let blocking = matches!(habits.readers.style, Style::Blocking | Style::PollThenBlock);
        RecvOptions {
            blocking: blocking && peek.unwrap_or(0) == 0,
            sink_avail_above: habits.sink_avail_above,
            peek,
            discard: plain && peek.is_none() && habits.discards.happens(),
        }
    }

    async fn read(&self, options: RecvOptions) -> (usize, Step) {
        let (host, habits, flow) = (&self.host, &self.habits, self.incoming());
        if host.readiness.get().urgent && one_in(2) {
            let byte = host.locked(|endpoint| endpoint.recv_urgent(one_in(3)));
            assert!(matches!(byte, Urgent::None | Urgent::Byte(URGENT)), "read {byte:?}");
        }
        if habits.peeks.happens() {
            host.change("asks what is queued", Endpoint::want_all_queued);
        }
        let largest = habits.readers.largest;
        let len = if one_in(2) { largest } else { up_to(largest) };
        let all = options.peek.is_none() && habits.waits_for_all.happens();
        let enough = usize::from(options.blocking) * if all { len } else { 1 };
        let options =
            RecvOptions { sink_avail_above: options.sink_avail_above.filter(|_| !all), ..options };
        host.recv(self.buffer(flow, len).reading(options.peek, options.discard), options, enough)
            .await
    }

    /// Notes where the program is told of an end of file, as opposed to an error.
    fn note_end_of_input(&self) {
        let (endpoint, stream) = (self.host.endpoint.borrow(), &self.incoming().stream);
        if endpoint.peer_ended() || endpoint.failure().is_none() && !self.shut_read.get() {
            assert!(stream.ended.get(), "{} sees an end of file for a reset", self.host.nic.name);
            stream.end_seen.set(stream.end_seen.get().or(Some(stream.read.get())));
        }
    }
}
