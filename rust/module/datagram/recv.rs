// SPDX-License-Identifier: GPL-2.0

//! Receiving. It follows `udp_recvmsg` in what it returns and when.

use super::inbox::{Label, Parcel};
use super::upkeep::Upkeep;
use super::Datagram;
use crate::protocol::datagram::GRH_LEN;
use crate::stream::timeout;
use crate::sys::abi::{MSG_PEEK, MSG_TRUNC};
use crate::sys::address::shown;
use crate::sys::prelude::*;
use crate::sys::socket::{Incoming, Socket};
use crate::sys::work::Work;
use core::net::SocketAddr;
use core::sync::atomic::Ordering::{Acquire, SeqCst};
use kernel::sync::Arc;

impl Datagram {
    /// The next datagram and where to start in it, or `None` once reading is shut.
    fn next(self: &Arc<Self>, socket: &Socket, flags: u32) -> Result<Option<(Parcel, usize)>> {
        let (udp, mut wait) = (&self.udp, timeout(flags, self.udp.receive_timeout()));
        loop {
            udp.take_error()?;
            let mut guard = self.collect();
            let next = match flags & MSG_PEEK {
                0 => guard.inbox.pop().map(|parcel| Ok((parcel, 0))),
                _ => guard.inbox.peek(udp.peek_offset().try_into().ok()),
            };
            let arrivals = self.arrivals.load(Acquire);
            drop(guard);
            if next.is_some() || udp.is_read_shut() && wait.left().is_some() {
                return next.transpose();
            }
            wait.check()?;
            wait.sleep([Some(socket.wait_queue()), Some(&self.sleepers)], isize::MAX, || {
                self.news.load(SeqCst) != 0
                    || self.arrivals.load(Acquire) != arrivals
                    || udp.has_error()
                    || udp.is_read_shut()
            });
        }
    }

    pub(super) fn recv_message(
        self: &Arc<Self>,
        socket: &Socket,
        message: &mut Incoming,
        flags: u32,
    ) -> Result<usize> {
        self.waiters.fetch_add(1, SeqCst);
        let next = self.next(socket, flags);
        self.waiters.fetch_sub(1, SeqCst);
        // What came since this thread last looked was left to it.
        if self.news.load(SeqCst) != 0 {
            Work::<Upkeep>::schedule(self);
        }
        let Some((parcel, offset)) = next? else { return Ok(0) };

        let rest = parcel.bytes.get(offset..).unwrap_or_default();
        let part = rest.get(..message.left()).unwrap_or(rest);
        if part.len() < parcel.bytes.len() && message.left() <= rest.len() {
            message.add_flags(MSG_TRUNC);
        }
        message.fill(part)?;
        message.set_sender(shown(parcel.label.from, self.udp.is_ipv6()));
        if self.udp.wants_control() {
            self.describe(message, &parcel.label);
        }
        let count = if flags & MSG_TRUNC != 0 { parcel.bytes.len() } else { part.len() };
        self.udp.move_peek_offset(count, flags & MSG_PEEK != 0);
        Ok(count)
    }

    fn describe(&self, message: &mut Incoming, label: &Label) {
        let (mut header, to) =
            ([0; GRH_LEN], SocketAddr::new(label.origin.destination, label.port));
        let described = label.origin.emit(&mut header).and_then(|_| {
            message.describe(&self.udp, &header, (label.from, to), label.metadata).ok()
        });
        if described.is_none() {
            message.add_flags(crate::sys::abi::MSG_CTRUNC);
        }
    }
}
