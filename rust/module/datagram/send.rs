// SPDX-License-Identifier: GPL-2.0

//! Sending: by UD send under a lease, and over UDP otherwise.

use super::collect::DatagramGuard;
use super::{now, ud_endpoint, Datagram, DatagramState, Outcome, OVER_UD};
use crate::protocol::datagram::*;
use crate::stream::timeout;
use crate::sys::abi::{MSG_MORE, MSG_OOB, MSG_PROBE};
use crate::sys::prelude::*;
use crate::sys::socket::{Outgoing, SendMetadata, UdpSocket};
use crate::sys::task;
use crate::sys::verbs::{Buffer, MAX_PACKET};
use core::sync::atomic::Ordering::Acquire;
use kernel::alloc::Allocator;
use kernel::sync::Arc;

/// What UDP's length field allows. UDP itself refuses the last few bytes of that.
pub(super) const MAX_DATAGRAM: usize = 0xffff;
/// A sender that never receives collects its completions when so many are due.
const COLLECT_AFTER: usize = 8;

/// A program's bytes, which may come from a call or from the cork.
pub(super) trait Payload {
    fn len(&self) -> usize;

    /// Appends them to a vector that has the room.
    fn append_to<A: Allocator>(&mut self, bytes: &mut Vec<u8, A>) -> Result;

    /// Where they are to go.
    fn metadata(&self) -> SendMetadata<'_>;

    /// A copy, after room for a header.
    fn after<A: Allocator>(&mut self, room: usize) -> Result<Vec<u8, A>> {
        let len = room.saturating_add(self.len());
        let mut bytes = Vec::with_capacity(len, GFP_MAYFAIL).map_err(|_| ENOBUFS)?;
        bytes.extend_with(room, 0, GFP_MAYFAIL)?;
        self.append_to(&mut bytes).map(|()| bytes)
    }
}

impl Payload for Outgoing {
    fn len(&self) -> usize {
        self.left()
    }

    fn append_to<A: Allocator>(&mut self, bytes: &mut Vec<u8, A>) -> Result {
        Outgoing::append_to(self, bytes)
    }

    fn metadata(&self) -> SendMetadata<'_> {
        Outgoing::metadata(self)
    }
}

/// How an attempt to send by UD ended.
enum Attempt {
    Sent,
    /// The send queue is full.
    Blocked(Buffer),
    NoLease(Buffer),
}

impl Datagram {
    pub(super) fn send_message(
        self: &Arc<Self>,
        socket: UdpSocket<'_>,
        message: &mut Outgoing,
    ) -> Result<usize> {
        let (len, flags) = (message.left(), message.flags());
        if len > MAX_DATAGRAM {
            return Err(EMSGSIZE);
        }
        if flags & MSG_OOB == 0 && (flags & MSG_MORE != 0 || self.cork.is_in_use()) {
            self.send_corked(socket, message)?;
        } else {
            self.transmit(socket, message)?;
        }
        Ok(len)
    }

    /// Copies a payload. If that fails, whatever else UDP has against the call comes first.
    fn copy<A: Allocator>(
        &self,
        socket: UdpSocket<'_>,
        payload: &mut impl Payload,
        room: usize,
    ) -> Result<Vec<u8, A>> {
        payload
            .after(room)
            .or_else(|error| self.rehearse(socket, payload.metadata()).and(Err(error)))
    }

    /// Does all that a send would but send.
    pub(super) fn rehearse(&self, socket: UdpSocket<'_>, metadata: SendMetadata<'_>) -> Result {
        self.check_envelope(metadata)?;
        socket.send(SendMetadata { flags: metadata.flags | MSG_PROBE, ..metadata }, &[])
    }

    /// Sends one whole datagram.
    pub(super) fn transmit(
        self: &Arc<Self>,
        socket: UdpSocket<'_>,
        payload: &mut impl Payload,
    ) -> Result {
        let route = self.route(payload.metadata());
        let room = route.map_or(0, |(route, _)| UdHeader::wire_len(route.local));
        let Some((route, interface)) =
            route.filter(|_| room.saturating_add(payload.len()) <= MAX_PACKET)
        else {
            let mut bytes: KVVec<u8> = self.copy(socket, payload, UDP_HEADER_LEN)?;
            return self.send_over_udp(socket, payload.metadata(), None, &mut bytes);
        };
        let mut buffer: Buffer = self.copy(socket, payload, room)?;
        let mut wait = timeout(payload.metadata().flags, self.udp.send_timeout());
        loop {
            let attempt = self.send_over_ud(&mut self.lock(), (&route, interface), buffer)?;
            buffer = match attempt {
                Attempt::Sent => return Ok(()),
                Attempt::Blocked(buffer) => buffer,
                Attempt::NoLease(mut buffer) => {
                    let bytes =
                        buffer.get_mut(room.saturating_sub(UDP_HEADER_LEN)..).ok_or(EINVAL)?;
                    return self.send_over_udp(socket, payload.metadata(), Some(&route), bytes);
                }
            };
            socket.socket().want_space();
            wait.check()?;
            // If the device is stuck, the lease runs out meanwhile.
            let (queue, most) = (socket.socket().wait_queue(), task::jiffies(RETRY.0));
            wait.sleep([Some(queue), None], most, || !self.is_congested.load(Acquire));
        }
    }

    /// `buffer` begins with room for the header.
    fn send_over_ud(
        &self,
        guard: &mut DatagramGuard<'_>,
        (route, interface): (&Route, i32),
        mut buffer: Buffer,
    ) -> Result<Attempt> {
        let endpoint = ud_endpoint::find(&mut guard.endpoints, route);
        let Some(endpoint) =
            endpoint.filter(|endpoint| [0, endpoint.netdev.interface].contains(&interface))
        else {
            return Ok(Attempt::NoLease(buffer));
        };
        if endpoint.pair.unsent().0 >= COLLECT_AFTER || !endpoint.has_room(&self.udp) {
            // If it stays full, this has every completion signalled.
            endpoint.is_congested |= !endpoint.has_room(&self.udp);
            guard.poll_queues(OVER_UD);
        }
        let (DatagramState { table, endpoints, .. }, now) = (&mut **guard, now());
        let (Some(destination), Some(endpoint)) =
            (table.find(route), ud_endpoint::find(endpoints, route))
        else {
            return Ok(Attempt::NoLease(buffer));
        };
        let Some((path, contact)) =
            destination.lease(now).filter(|(path, _)| buffer.len() <= path.mtu())
        else {
            return Ok(Attempt::NoLease(buffer));
        };
        if !endpoint.has_room(&self.udp) {
            return Ok(Attempt::Blocked(buffer));
        }
        self.header(Kind::Data, route, contact).emit(&mut buffer);
        let sent = match endpoint.pair.send(path, contact.queue_pair, buffer) {
            Ok(Some(unmapped)) => return Ok(Attempt::NoLease(unmapped)),
            sent => sent,
        };
        if destination.sending(now) && !self.tell(route, Control::Request) {
            destination.barred();
        }
        guard.needs_upkeep |= sent.is_err();
        sent.map_err(|_| ENOBUFS)?;
        self.record(Outcome::SentOverUd);
        Ok(Attempt::Sent)
    }

    /// `bytes` begins with room for the header. With a route, it may ask for a lease too.
    fn send_over_udp(
        self: &Arc<Self>,
        socket: UdpSocket<'_>,
        metadata: SendMetadata<'_>,
        route: Option<&Route>,
        bytes: &mut [u8],
    ) -> Result {
        self.check_envelope(metadata)?;
        let hails = route.is_some_and(|route| {
            self.enter(&mut self.lock(), route, now()).is_some_and(|entry| entry.sending(now()))
        });
        (if hails { UdpHeader::Hail } else { UdpHeader::Data }).emit(bytes);
        socket.send(metadata, bytes).inspect_err(|&error| {
            if let Some(route) = route.filter(|_| hails && error == EPERM) {
                self.lock().table.find(route).into_iter().for_each(Destination::barred);
            }
        })?;
        if metadata.flags & MSG_PROBE == 0 {
            self.record(Outcome::SentOverUdp);
        }
        Ok(())
    }
}
