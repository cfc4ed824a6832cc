// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A TCP socket with one link after another beside it. The real machine decides, and this carries its
//! actions out on a real endpoint and a model of TCP.

use super::tcp::{Tcp, ISN};
use crate::host::Host;
use crate::nic::{Nic, SimLink};
use crate::random::{up_to, Chance};
use crate::scenario;
use crate::scheduler::{now, trace, Bell};
use crate::stream::Stream;
use sdp_protocol::upgrade::{
    Action, CloseFacts, LinkFacts, Machine, Reason, TcpFacts, Upkeep, View,
};
use sdp_protocol::wire::{HelloParams, Purpose, RESUME_LEN};
use sdp_protocol::{Endpoint, Instant, Peer, Span, TcpState};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

/// How far the latest link's handshake has got.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub enum Handshake {
    None,
    /// The client has asked, and its request has yet to arrive.
    Asking,
    Answered,
    Refused,
    Open,
}

pub struct Socket {
    pub name: &'static str,
    blueprint: scenario::Machine,
    /// That of its latest link.
    host: RefCell<Rc<Host>>,
    pub handshake: Cell<Handshake>,
    /// Where its calls and its work item wait.
    pub calls: Rc<Bell>,
    pub tcp: Rc<Tcp>,
    pub machine: RefCell<Machine>,
    pub outgoing: Rc<Stream>,
    pub incoming: Rc<Stream>,
    /// When the machine's timer runs out.
    pub due: Cell<Option<Instant>>,
    /// How often it has carried out each action.
    pub done: RefCell<BTreeMap<Action, usize>>,
    /// How many more times a client is busy enough to ask.
    pub tries: Cell<u8>,
    pub upkeep: Cell<Upkeep>,
    /// How often TCP has no memory for a replay, or for the link's unread bytes.
    pub shortages: Cell<Chance>,
    /// Whether any link has had a part in the stream.
    pub has_used_link: Cell<bool>,
    pub is_killed: Cell<bool>,
    /// Set once it is closed, to whether TCP has a linger time of zero.
    pub closed: Cell<Option<bool>>,
}

impl Socket {
    /// One end of a connection that TCP has established.
    pub fn new(
        name: &'static str,
        blueprint: scenario::Machine,
        [outgoing, incoming]: [Rc<Stream>; 2],
    ) -> Rc<Self> {
        let mut machine = Machine::child(false, ISN);
        if blueprint.config.active {
            machine = Machine::new(false);
            machine.connect(Instant::NEVER);
        }
        Rc::new(Self {
            name,
            blueprint,
            host: RefCell::new(Host::new(
                blueprint,
                Nic::new(name, blueprint.device, Rc::default()),
            )),
            handshake: Cell::new(Handshake::None),
            calls: Rc::default(),
            tcp: Rc::default(),
            machine: RefCell::new(machine),
            outgoing,
            incoming,
            due: Cell::new(None),
            done: RefCell::default(),
            tries: Cell::new(0),
            upkeep: Cell::default(),
            shortages: Cell::new(Chance::NEVER),
            has_used_link: Cell::new(false),
            is_killed: Cell::new(false),
            closed: Cell::new(None),
        })
    }

    pub fn host(&self) -> Rc<Host> {
        self.host.borrow().clone()
    }

    pub fn view(&self) -> View {
        self.machine.borrow().view()
    }

    pub fn times(&self, action: Action) -> usize {
        self.done.borrow().get(&action).copied().unwrap_or(0)
    }

    pub fn has_done(&self, action: Action) -> bool {
        self.times(action) > 0
    }

    fn begin_link(&self, handshake: Handshake) {
        let nic = Nic::new(self.name, self.blueprint.device, Rc::default());
        let host = Host::waking(self.blueprint, nic, self.calls.clone());
        host.endpoint.borrow_mut().expect_switch().expect("slots");
        host.killed.set(self.is_killed.get());
        self.note_use();
        self.host.replace(host);
        self.handshake.set(handshake);
    }

    pub fn note_use(&self) {
        let is_used = self.host().endpoint.borrow().switch_progress().is_used;
        self.has_used_link
            .set(self.has_used_link.get() || is_used && self.handshake.get() == Handshake::Open);
    }

    /// Has a server take its client's request. Returns whether both then have a link to open.
    pub fn answer(&self, client: &Self) -> bool {
        let [number, _] = client.machine.borrow().move_numbers();
        let resumes = [self, client].iter().all(|it| it.blueprint.settings.failover.is_some());
        let mut is_accepted = false;
        self.act(|machine| {
            let is_known = machine.move_numbers().contains(&number);
            match machine.claim() {
                true if self.tcp.is_established() => {
                    assert!(is_known, "the two sides have lost count of their moves");
                    is_accepted = machine.claim_accepted(number, resumes);
                    self.begin_link(Handshake::Answered);
                }
                true => machine.claim_refused(Reason::Closing),
                false => {}
            }
            machine.refresh();
        });
        client.handshake.set(if is_accepted { Handshake::Answered } else { Handshake::Refused });
        client.calls.ring(Span(0));
        is_accepted
    }

    /// Completes the handshake of one of its links, which it may have given up since.
    pub fn open(&self, host: &Rc<Host>, peer: &HelloParams, round_trip: Span) {
        if Rc::ptr_eq(host, &self.host()) && self.handshake.get() == Handshake::Answered {
            self.handshake.set(Handshake::Open);
        }
        host.nic.interrupted.set(true);
        host.change("is established", |it| it.establish(Peer::new(peer, false, round_trip), now()));
    }

    pub fn hello(&self) -> HelloParams {
        self.host().endpoint.borrow().hello_params(Purpose::Native, [0; 16])
    }

    /// The work item, which runs some time after anything has happened on TCP or on the link.
    pub async fn work(self: Rc<Self>) {
        self.act(Machine::refresh);
        while !self.has_done(Action::Conclude) {
            self.calls.wait(self.due.get()).await;
            self.act(Machine::refresh);
        }
    }

    /// Tells the machine of an event, and carries out all that is then due.
    pub fn act(&self, event: impl FnOnce(&mut Machine)) {
        event(&mut self.machine.borrow_mut());
        while let Some(action) = self.tell(Machine::poll) {
            trace!("{} does {action:?}", self.name);
            *self.done.borrow_mut().entry(action).or_default() += 1;
            if self.perform(action) {
                self.host().wake_calls();
                self.calls.ring(self.blueprint.latency);
            }
        }
    }

    pub fn tell<T>(&self, event: impl FnOnce(&mut Machine) -> T) -> T {
        event(&mut self.machine.borrow_mut())
    }

    /// Returns whether it may have changed anything that a call waits for.
    fn perform(&self, action: Action) -> bool {
        let (host, tcp) = (self.host(), &self.tcp);
        match action {
            Action::Observe => {
                self.observe();
                return false;
            }
            Action::Connect => {
                self.tries.set(self.tries.get().saturating_sub(1));
                self.begin_link(Handshake::Asking);
                self.tell(|machine| machine.connecting(ISN));
            }
            Action::Trace => self.tell(Machine::admit),
            Action::Commit => self.tell(|machine| machine.commit(now())),
            Action::SendSwitch => host.change("switches", |endpoint| {
                endpoint.switch(tcp.written.get() as u64);
                if self.view().is_write_shut() {
                    endpoint.shut_write();
                }
            }),
            Action::CheckLink => host.change("checks its link", Endpoint::check_link),
            Action::AbortLink => {
                let stage = || (host.failure(), host.endpoint.borrow().is_finished());
                let before = stage();
                host.locked(Endpoint::abort);
                if stage() == before {
                    return false;
                }
            }
            Action::Heartbeat => tcp.acknowledge(),
            Action::DropLink => self.drop_link(&host),
            Action::Replay => return self.replay(&host),
            Action::ReadResume => {
                let start = self.view().prefix_end().expect("a peer that has switched");
                self.tell(|machine| machine.read_resume(&tcp.peek(start, RESUME_LEN)));
                return false;
            }
            Action::SkipOverlap => {
                tcp.discard_until(self.tell(|it| it.overlap()).expect("an overlap").end)
            }
            Action::Rejoin | Action::DiscardUnread => return self.rejoin(&host),
            Action::Retire => self.tell(Machine::retired),
            Action::ResetTcp | Action::ResetTcpBroken | Action::ResetTcpTimedOut => {
                if tcp.is_closed() {
                    return false;
                }
                tcp.abort();
            }
            Action::SendFin => tcp.shut_write(),
            Action::Conclude => {
                if !host.endpoint.borrow().is_finished() {
                    host.change("drops its link", Endpoint::abort);
                }
                tcp.close(self.closed.get() == Some(true));
            }
            // The others count, or wake some of those who are woken here.
            _ => {}
        }
        if matches!(action, Action::CheckLink | Action::AbortLink | Action::SendFin) {
            // The kernel's callbacks would run the work item again.
            self.tell(Machine::refresh);
        }
        true
    }

    fn drop_link(&self, host: &Host) {
        // The module asks and acts under one lock, whose taking may itself fail the link.
        let mut outlives = false;
        host.change("drops its link", |endpoint| {
            outlives = endpoint.outlives_link();
            if outlives {
                endpoint.leave();
            } else {
                endpoint.abort();
            }
        });
        if outlives {
            return self.tell(Machine::link_stranded);
        }
        let was_used = host.endpoint.borrow().switch_progress().is_used;
        if self.handshake.get() == Handshake::Asking {
            self.handshake.set(Handshake::None);
        }
        self.tell(|machine| machine.link_dropped(was_used));
    }

    fn replay(&self, host: &Host) -> bool {
        let mut has_written = false;
        let write = |bytes: &[u8], _| {
            let is_short = self.shortages.get().happens();
            let count = if is_short { up_to(bytes.len()) - 1 } else { bytes.len() };
            if count > 0 && !self.tcp.is_reset.get() {
                self.tcp.write(bytes[..count].to_vec());
                has_written = true;
            }
            count
        };
        let is_done = host.locked(|endpoint| endpoint.replay(write));
        if is_done {
            self.tell(Machine::replayed);
        }
        is_done || has_written
    }

    fn rejoin(&self, host: &Host) -> bool {
        let overlap = self.tell(|machine| machine.overlap());
        let is_done = !self.shortages.get().happens()
            && host.locked(|endpoint| {
                endpoint.give_unread(|unread| {
                    let bytes = unread.parts.flatten().copied();
                    if let Some(overlap) = overlap {
                        self.tcp.replace(overlap, bytes);
                    }
                    true
                })
            });
        if is_done {
            self.tell(Machine::rejoined);
        }
        is_done
    }

    fn observe(&self) {
        let tcp = TcpFacts {
            state: self.tcp.state(),
            rcv_nxt: self.tcp.rcv_nxt(),
            copied_seq: self.tcp.copied_seq(),
            has_fin: self.tcp.heard_fin.get(),
            holds_bytes: self.tcp.holds_bytes(),
            segs_in: self.tcp.segments.get(),
            has_connected: true,
            is_busy: self.tries.get() > 0,
            upkeep: self.upkeep.get(),
            ..TcpFacts::default()
        };
        let link = self.view().has_link().then(|| match self.handshake.get() {
            Handshake::Open => self.host().locked(|endpoint| LinkFacts::from(&*endpoint)),
            Handshake::Refused => LinkFacts::Failed(Reason::PeerRefused),
            _ => LinkFacts::Connecting,
        });
        self.due.set(self.tell(|machine| machine.observe(now(), &tcp, link)));
    }

    /// Meets one of the obstacles that only the module knows, such as a want of memory.
    pub fn balk(&self) {
        if self.view().has_link() && !self.view().has_switched() {
            self.act(|machine| machine.give_up(Reason::NoResources));
        }
    }

    /// Has the stream move to TCP, if it can.
    pub fn leave(&self) {
        self.act(Machine::refresh);
        self.act(|machine| {
            let _ = machine.move_to_tcp(Reason::Requested);
        });
    }

    pub fn shut_write(&self) {
        self.outgoing.ended.set(true);
        self.tell(|machine| machine.shut(false, true, true));
        if self.view().has_switched() {
            self.host().change("shuts down", Endpoint::shut_write);
        } else {
            self.tcp.shut_write();
            self.calls.ring(self.blueprint.latency);
        }
    }

    /// Closes the socket, with a linger time of zero if it `resets`.
    pub fn close(&self, resets: bool) {
        self.act(Machine::refresh);
        self.outgoing.ended.set(self.outgoing.ended.get() || !resets);
        let (view, host) = (self.view(), self.host());
        if !view.lingers() {
            self.closed.set(Some(resets));
            return self.act(|machine| machine.close(CloseFacts::default()));
        }
        let has_ended = |endpoint: &mut Endpoint<SimLink>| {
            endpoint.state() == TcpState::Close && endpoint.failure().is_none()
        };
        let facts = CloseFacts {
            has_unread: self.prefix_left().unwrap_or(self.tcp.unread()) > 0
                || host.locked(|it| it.queued()) > 0,
            has_zero_linger: resets,
            is_complete: host.locked(has_ended)
                && host.endpoint.borrow().unacknowledged() == 0
                && view.has_prefix_arrived(self.tcp.rcv_nxt())
                && !self.tcp.holds_bytes(),
        };
        self.tell(|machine| machine.close(facts));
        if facts.is_complete {
            self.tcp.take(self.prefix_left().unwrap_or(0));
        }
        self.closed.set(Some(resets && facts.resets()));
        host.change("closes", if facts.resets() { Endpoint::abort } else { Endpoint::close });
        self.act(Machine::refresh);
    }

    pub fn prefix_left(&self) -> Option<usize> {
        self.tell(|machine| machine.drained(self.tcp.copied_seq()));
        self.view().prefix_left(self.tcp.copied_seq())
    }
}
