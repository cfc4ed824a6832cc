// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A TCP socket with a connection beside it: the rules of the module's `upgrade/follow.rs`, under
//! the same names, and the calls of its `upgrade/transfer.rs`.

use super::tcp::Tcp;
use crate::host::Host;
use crate::random::one_in;
use crate::scheduler::{now, trace};
use crate::stream::{self, Stream, UserBuffer};
use sdp_protocol::{Endpoint, Instant, RecvOptions, SendOptions, Span, Step, TcpState};
use std::cell::Cell;
use std::rc::Rc;

/// How long the probes may take.
const PATIENCE: Span = Span::seconds(10);

/// How a direction has ended for the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    OfFile,
    Error,
}

#[derive(Default)]
pub struct Flags {
    /// Since when there is a connection beside TCP.
    pub beside: Cell<Option<Instant>>,
    pub committed: Cell<bool>,
    /// The bytes that the peer wrote to TCP, once it has said.
    prefix: Cell<Option<usize>>,
    pub write_shut: Cell<bool>,
    pub gone: Cell<bool>,
    /// Whether TCP has a linger time of zero.
    resets: Cell<bool>,
    /// Whether the socket was closed with a reset after it had switched.
    aborted: Cell<bool>,
    has_checked: Cell<bool>,
    pub went_back: Cell<bool>,
    pub concluded: Cell<bool>,
}

pub struct Socket {
    pub host: Rc<Host>,
    pub tcp: Rc<Tcp>,
    pub flags: Flags,
    pub outgoing: Rc<Stream>,
    pub incoming: Rc<Stream>,
}

impl Socket {
    /// The work item, which runs some time after anything has happened on TCP or on the link.
    pub async fn work(self: Rc<Self>) {
        while !self.flags.concluded.get() {
            let since = self.flags.beside.get().filter(|_| !self.flags.committed.get());
            self.host.calls.wait(since.map(|since| since.after(PATIENCE))).await;
            self.follow();
        }
    }

    fn follow(&self) {
        let (flags, tcp) = (&self.flags, &self.tcp);
        let Some(since) = flags.beside.get() else {
            if flags.gone.get() {
                self.conclude();
            }
            return;
        };
        let (progress, failure, finished) = self.host.locked(|endpoint| {
            (endpoint.switch_progress(), endpoint.failure(), endpoint.is_finished())
        });
        if let (None, Some(count)) = (flags.prefix.get(), progress.peer_count) {
            flags.prefix.set(Some(count as usize));
            self.host.wake_calls();
        }
        if failure.is_some() && !progress.is_used {
            self.give_up();
        } else if flags.gone.get() && !flags.committed.get() {
            self.host.change("drops its connection", Endpoint::abort);
            self.conclude();
        } else if failure.is_some() {
            self.fail(finished);
        } else if progress.may_switch {
            self.commit();
        } else if flags.committed.get() {
            self.watch(finished);
        } else if tcp.is_closed() || now().since(since) >= PATIENCE {
            self.give_up();
        }
    }

    /// Catches up with the connection if a call would, and says whether there still is one.
    fn current(&self) -> bool {
        let (has_switched, failed) = {
            let endpoint = self.host.endpoint.borrow();
            (endpoint.switch_progress().peer_count.is_some(), endpoint.failure().is_some())
        };
        let behind = if self.flags.prefix.get().is_some() {
            let is_over = self.host.endpoint.borrow().state() == TcpState::Close;
            self.tcp.is_closed() && !is_over || failed && !self.tcp.is_closed() || self.is_overrun()
        } else {
            has_switched || failed || !self.tcp.is_established()
        };
        if behind {
            self.follow();
        }
        self.flags.beside.get().is_some()
    }

    /// Whether the peer has gone on writing to TCP after its switch.
    fn is_overrun(&self) -> bool {
        self.flags.prefix.get().is_some_and(|count| self.tcp.read.get() + self.tcp.unread() > count)
    }

    pub fn may_yet_switch(&self) -> bool {
        !self.flags.committed.get() && self.host.failure().is_none()
    }

    /// Meets one of the obstacles that only the module knows, such as a want of memory.
    pub fn balk(&self) {
        if self.flags.beside.get().is_some() && !self.flags.committed.get() {
            self.give_up();
        }
    }

    fn commit(&self) {
        let (tcp, active) = (&self.tcp, self.host.machine.config.active);
        if !(tcp.is_established() || !active && !tcp.is_closed()) {
            return self.give_up();
        }
        self.flags.committed.set(true);
        self.host.change("switches", |endpoint| {
            endpoint.switch(tcp.written.get() as u64);
            if self.flags.write_shut.get() {
                endpoint.shut_write();
            }
        });
        self.follow();
    }

    fn watch(&self, finished: bool) {
        let (readiness, peer_ended) = self.host.locked(|end| (end.readiness(), end.peer_ended()));
        if self.flags.gone.get() && finished {
            self.conclude();
        } else if self.tcp.is_closed() && !(readiness.write_shut && peer_ended) && !finished {
            self.host.change("follows TCP's end", Endpoint::abort);
            self.follow();
        } else if (!self.tcp.is_established() || self.is_overrun())
            && !readiness.read_shut
            && !self.flags.has_checked.replace(true)
        {
            self.host.change("checks its link", Endpoint::check_link);
            self.follow();
        }
    }

    fn fail(&self, finished: bool) {
        let gone = self.flags.gone.get();
        if (!gone || finished) && !self.tcp.is_closed() {
            self.tcp.abort();
            self.host.wake_calls();
        }
        if gone && finished {
            self.conclude();
        }
    }

    fn give_up(&self) {
        let flags = &self.flags;
        self.host.change("gives up", Endpoint::abort);
        if self.host.endpoint.borrow().switch_progress().is_used || flags.aborted.get() {
            self.tcp.abort();
        }
        flags.beside.set(None);
        flags.prefix.set(None);
        flags.went_back.set(flags.committed.take());
        if flags.write_shut.get() && !flags.gone.get() {
            self.tcp.shut_write();
        }
        self.follow();
    }

    fn conclude(&self) {
        self.flags.beside.set(None);
        if !self.flags.concluded.replace(true) {
            trace!("{} closes TCP", self.host.nic.name);
            self.tcp.close(self.flags.resets.get());
        }
    }

    fn prefix_left(&self) -> Option<usize> {
        self.flags.prefix.get().map(|count| count.saturating_sub(self.tcp.read.get()))
    }

    /// Writes some of the stream's next bytes.
    pub async fn write(&self, len: usize) -> Result<(), End> {
        if self.flags.committed.get() && self.current() {
            let (zcopy_above, detach) = (one_in(4).then_some(0), one_in(2));
            let options = SendOptions { zcopy_above, detach, ..Default::default() };
            let (_, step) = self
                .host
                .send(UserBuffer::new(&self.outgoing, len).sending(options), options, len)
                .await;
            let failed = step == Step::Closed && self.current();
            return if failed { Err(End::Error) } else { Ok(()) };
        }
        if self.tcp.is_reset.get() {
            return Err(End::Error);
        }
        let (mut bytes, written) = (vec![0; len], &self.outgoing.written);
        stream::fill(written.replace(written.get() + len), &mut bytes);
        self.tcp.write(bytes);
        Ok(())
    }

    /// Reads, and so checks, some bytes, or waits for something to happen.
    pub async fn read(&self, len: usize) -> Result<(), End> {
        if self.current() && self.prefix_left() == Some(0) {
            let options =
                RecvOptions { blocking: true, sink_avail_above: Some(0), ..Default::default() };
            let (count, step) =
                self.host.recv(UserBuffer::new(&self.incoming, len), options, 1).await;
            let peer_ended = self.host.endpoint.borrow().peer_ended();
            if count > 0 || step != Step::Closed || !peer_ended && !self.current() {
                return Ok(());
            }
            // The error is TCP's, which has none to give once both FINs have passed.
            return Err(if !peer_ended && self.tcp.is_reset.get() {
                End::Error
            } else {
                End::OfFile
            });
        }
        if self.tcp.unread() > 0 {
            self.incoming.consume(&self.tcp.take(len));
        } else if self.tcp.heard_fin.get() {
            // As in Linux, a FIN hides a later reset.
            return Err(End::OfFile);
        } else if self.tcp.is_reset.get() {
            return Err(End::Error);
        } else {
            self.host.calls.wait(None).await;
        }
        Ok(())
    }

    pub fn shut_write(&self) {
        self.outgoing.ended.set(true);
        self.flags.write_shut.set(true);
        if self.flags.committed.get() {
            self.host.change("shuts down", Endpoint::shut_write);
        } else {
            self.tcp.shut_write();
            self.host.wake_calls();
        }
    }

    /// Closes the socket, with a linger time of zero if it `resets`. Once the stream has switched,
    /// TCP stays open until the connection has finished.
    pub fn close(&self, resets: bool) {
        self.follow();
        self.outgoing.ended.set(self.outgoing.ended.get() || !resets);
        self.flags.gone.set(true);
        self.flags.resets.set(resets);
        if self.flags.committed.get() {
            self.flags.write_shut.set(true);
            let unread = self.tcp.unread() > 0 || self.prefix_left().is_some_and(|left| left > 0);
            let aborts = unread || resets && self.host.endpoint.borrow().state() != TcpState::Close;
            self.flags.aborted.set(aborts);
            self.flags.resets.set(resets && aborts);
            self.host.change("closes", if aborts { Endpoint::abort } else { Endpoint::close });
        }
        self.follow();
    }
}
