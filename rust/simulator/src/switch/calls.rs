// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Reading and writing across the switch, by the machine's view.

use super::socket::Socket;
use crate::random::one_in;
use crate::stream::{self, UserBuffer};
use sdp_protocol::upgrade::{Action, Machine};
use sdp_protocol::{Receiving, RecvOptions, SendOptions, Sending, Step, TcpState};

/// How a direction has ended for the program.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub enum End {
    OfFile,
    Error,
}

impl Socket {
    /// Catches up with the link if a call would, and says whether there still is one.
    fn current(&self) -> bool {
        let host = self.host();
        let endpoint = host.endpoint.borrow();
        let is_behind = self.view().is_behind(
            (self.tcp.state(), self.tcp.rcv_nxt()),
            endpoint.switch_progress().peer_count.is_some(),
            endpoint.failure().is_some(),
            endpoint.state() == TcpState::Close,
        );
        drop(endpoint);
        if self.view().has_link() && is_behind {
            self.act(Machine::refresh);
        }
        self.view().has_link()
    }

    pub fn may_yet_switch(&self) -> bool {
        !self.has_done(Action::SendSwitch)
            && !self.has_done(Action::Release)
            && !self.is_killed.get()
    }

    fn writes_link(&self) -> bool {
        self.view().has_switched() && self.current() && self.view().has_switched()
    }

    fn write_tcp(&self, len: usize) -> Result<(), End> {
        if self.tcp.is_reset.get() {
            return Err(End::Error);
        }
        let written = &self.outgoing.written;
        self.tcp.write(stream::bytes(written.replace(written.get() + len), len));
        Ok(())
    }

    fn end_link_write(&self, step: Step) -> Result<(), End> {
        (step != Step::Closed || !self.current()).then_some(()).ok_or(End::Error)
    }

    /// Writes some of the stream's next bytes.
    pub async fn write(&self, len: usize) -> Result<(), End> {
        if !self.writes_link() {
            return self.write_tcp(len);
        }
        let (zcopy_above, detach) = (one_in(4).then_some(0), one_in(2));
        let options = SendOptions { zcopy_above, detach, ..Default::default() };
        let from = UserBuffer::new(&self.outgoing, len).sending(options);
        self.end_link_write(self.host().send(from, options, len).await.1)
    }

    /// The same without waiting.
    pub fn try_write(&self, len: usize) -> Result<(), End> {
        if !self.writes_link() {
            return self.write_tcp(len);
        }
        let options = SendOptions::default();
        let mut from = UserBuffer::new(&self.outgoing, len).sending(options);
        self.end_link_write(self.host().locked(|endpoint| {
            let mut call = Sending::new(options);
            let step = endpoint.send(&mut call, &mut from);
            endpoint.end_send(call);
            step
        }))
    }

    fn reads_link(&self) -> bool {
        self.current() && self.prefix_left() == Some(0)
    }

    /// Returns whether there were any bytes.
    fn read_tcp(&self, len: usize) -> Result<bool, End> {
        if self.view().peer_may_switch() {
            self.tell(|machine| machine.vouch(self.tcp.data_end()));
        }
        let len = len.min(self.prefix_left().unwrap_or(usize::MAX));
        match self.tcp.unread() {
            // As in Linux, a FIN hides a later reset.
            0 if self.tcp.heard_fin.get() => return Err(End::OfFile),
            0 if self.tcp.is_reset.get() => return Err(End::Error),
            0 => return Ok(false),
            _ => self.incoming.consume(&self.tcp.take(len)),
        }
        Ok(true)
    }

    fn end_link_read(&self, (count, step): (usize, Step)) -> Result<(), End> {
        let peer_ended = self.host().endpoint.borrow().peer_ended();
        if count > 0 || step != Step::Closed || !peer_ended && !self.current() {
            return Ok(());
        }
        // The error is TCP's, which has none to give once both FINs have passed.
        Err(if !peer_ended && self.tcp.is_reset.get() { End::Error } else { End::OfFile })
    }

    /// Reads, and so checks, some bytes, or waits for something to happen.
    pub async fn read(&self, len: usize) -> Result<(), End> {
        if self.reads_link() {
            let options =
                RecvOptions { blocking: true, sink_avail_above: Some(0), ..Default::default() };
            let to = UserBuffer::new(&self.incoming, len);
            return self.end_link_read(self.host().recv(to, options, 1).await);
        }
        if !self.read_tcp(len)? {
            self.calls.wait(None).await;
        }
        Ok(())
    }

    /// The same without waiting.
    pub fn try_read(&self, len: usize) -> Result<(), End> {
        if !self.reads_link() {
            return self.read_tcp(len).map(drop);
        }
        self.end_link_read(self.host().locked(|endpoint| {
            let mut call = Receiving::new(RecvOptions::default());
            let step = endpoint.recv(&mut call, &mut UserBuffer::new(&self.incoming, len));
            (endpoint.end_recv(call), step)
        }))
    }
}
