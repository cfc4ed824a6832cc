// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A TCP socket with a link beside it. The real machine decides, and this carries its actions out
//! on a real endpoint and a model of TCP.

use super::tcp::{Tcp, ISN};
use crate::host::Host;
use crate::scheduler::{now, trace};
use crate::stream::Stream;
use sdp_protocol::upgrade::{Action, CloseFacts, LinkFacts, Machine, Reason, TcpFacts, View};
use sdp_protocol::{Endpoint, Instant, TcpState};
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;

pub struct Socket {
    pub host: Rc<Host>,
    pub tcp: Rc<Tcp>,
    pub machine: RefCell<Machine>,
    pub outgoing: Rc<Stream>,
    pub incoming: Rc<Stream>,
    /// When the machine's timer runs out.
    pub due: Cell<Option<Instant>>,
    /// Every action that it has carried out.
    pub done: RefCell<BTreeSet<Action>>,
    /// Whether a client is to ask now, and whether the link's handshake is complete.
    is_busy: Cell<bool>,
    is_open: Cell<bool>,
    /// Set once it is closed, to whether TCP has a linger time of zero.
    pub closed: Cell<Option<bool>>,
}

impl Socket {
    /// One end of a connection that TCP has established.
    pub fn new(host: Rc<Host>, outgoing: Rc<Stream>, incoming: Rc<Stream>) -> Rc<Self> {
        host.endpoint.borrow_mut().expect_switch();
        let mut machine = Machine::child(false, ISN);
        if host.machine.config.active {
            machine = Machine::new(false);
            machine.connect(Instant(u64::MAX));
        }
        Rc::new(Self {
            host,
            tcp: Rc::default(),
            machine: RefCell::new(machine),
            outgoing,
            incoming,
            due: Cell::new(None),
            done: RefCell::default(),
            is_busy: Cell::new(false),
            is_open: Cell::new(false),
            closed: Cell::new(None),
        })
    }

    pub fn view(&self) -> View {
        self.machine.borrow().view()
    }

    pub fn has_done(&self, action: Action) -> bool {
        self.done.borrow().contains(&action)
    }

    /// Has a client ask, or a server be asked. Returns whether it then has a link, which opens now.
    pub fn open_link(&self) -> bool {
        self.is_busy.set(true);
        self.act(|machine| {
            match machine.claim() {
                true if self.tcp.is_established() => assert!(machine.claim_accepted()),
                true => machine.claim_refused(Reason::Closing),
                false => {}
            }
            machine.refresh();
        });
        self.is_open.set(true);
        self.view().has_link()
    }

    /// The work item, which runs some time after anything has happened on TCP or on the link.
    pub async fn work(self: Rc<Self>) {
        while !self.has_done(Action::Conclude) {
            self.host.calls.wait(self.due.get()).await;
            self.act(Machine::refresh);
        }
    }

    /// Tells the machine of an event, and carries out all that is then due.
    pub fn act(&self, event: impl FnOnce(&mut Machine)) {
        event(&mut self.machine.borrow_mut());
        while let Some(action) = self.tell(Machine::poll) {
            trace!("{} does {action:?}", self.host.nic.name);
            self.done.borrow_mut().insert(action);
            self.perform(action);
        }
    }

    pub fn tell<T>(&self, event: impl FnOnce(&mut Machine) -> T) -> T {
        event(&mut self.machine.borrow_mut())
    }

    fn perform(&self, action: Action) {
        let (host, tcp) = (&self.host, &self.tcp);
        match action {
            Action::Observe => return self.observe(),
            Action::Connect => self.tell(|machine| machine.connecting(ISN)),
            Action::Trace => self.tell(Machine::admit),
            Action::Commit => self.tell(|machine| machine.commit(now())),
            Action::SendSwitch => host.change("switches", |endpoint| {
                endpoint.switch(tcp.written.get() as u64);
                if self.view().is_write_shut() {
                    endpoint.shut_write();
                }
            }),
            Action::CheckLink => host.change("checks its link", Endpoint::check_link),
            Action::AbortLink => host.change("follows TCP's end", Endpoint::abort),
            Action::DropLink => {
                host.change("gives up", Endpoint::abort);
                let was_used = host.endpoint.borrow().switch_progress().is_used;
                self.tell(|machine| machine.link_dropped(was_used));
            }
            Action::ResetTcp | Action::ResetTcpBroken | Action::ResetTcpTimedOut => {
                if tcp.is_closed() {
                    return;
                }
                tcp.abort();
            }
            Action::SendFin => tcp.shut_write(),
            Action::Conclude => {
                if self.is_open.get() && !host.endpoint.borrow().is_finished() {
                    host.change("drops its link", Endpoint::abort);
                }
                tcp.close(self.closed.get() == Some(true));
            }
            // The others count, or wake some of those who are woken here.
            _ => {}
        }
        host.wake_calls();
        if matches!(action, Action::CheckLink | Action::AbortLink | Action::SendFin) {
            // The kernel's callbacks would run the work item again.
            self.tell(Machine::refresh);
        }
    }

    fn observe(&self) {
        let tcp = TcpFacts {
            state: self.tcp.state(),
            rcv_nxt: self.tcp.rcv_nxt(),
            has_connected: true,
            is_busy: self.is_busy.get(),
            ..TcpFacts::default()
        };
        let link = self.view().has_link().then(|| match self.is_open.get() {
            true => self.host.locked(|endpoint| LinkFacts::from(&*endpoint)),
            false => LinkFacts::Connecting,
        });
        let due = self.tell(|machine| machine.observe(now(), &tcp, link));
        self.due.set(due.filter(|&due| due != Instant(u64::MAX)));
    }

    /// Meets one of the obstacles that only the module knows, such as a want of memory.
    pub fn balk(&self) {
        if self.view().has_link() && !self.view().has_switched() {
            self.act(|machine| machine.give_up(Reason::NoResources));
        }
    }

    pub fn shut_write(&self) {
        self.outgoing.ended.set(true);
        self.tell(|machine| machine.shut(false, true, true));
        if self.view().has_switched() {
            self.host.change("shuts down", Endpoint::shut_write);
        } else {
            self.tcp.shut_write();
            self.host.wake_calls();
        }
    }

    /// Closes the socket, with a linger time of zero if it `resets`.
    pub fn close(&self, resets: bool) {
        self.act(Machine::refresh);
        self.outgoing.ended.set(self.outgoing.ended.get() || !resets);
        if !self.view().has_switched() {
            self.closed.set(Some(resets));
            return self.act(|machine| machine.close(CloseFacts::default()));
        }
        let has_ended = |endpoint: &mut Endpoint<_>| {
            endpoint.state() == TcpState::Close && endpoint.failure().is_none()
        };
        let facts = CloseFacts {
            has_unread: self.tcp.unread() > 0 || self.prefix_left().is_some_and(|left| left > 0),
            has_zero_linger: resets,
            is_complete: self.host.locked(has_ended)
                && self.view().has_prefix_arrived(self.tcp.rcv_nxt())
                && !self.tcp.holds_bytes(),
        };
        self.tell(|machine| machine.close(facts));
        if facts.is_complete {
            self.tcp.take(usize::MAX);
        }
        self.closed.set(Some(resets && facts.resets()));
        self.host.change("closes", if facts.resets() { Endpoint::abort } else { Endpoint::close });
        self.act(Machine::refresh);
    }

    pub fn prefix_left(&self) -> Option<usize> {
        self.tell(|machine| machine.drained(self.tcp.copied_seq()));
        self.view().prefix_left(self.tcp.copied_seq())
    }
}
