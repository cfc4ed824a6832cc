// SPDX-License-Identifier: GPL-2.0

//! Receiving.

use super::send::threshold;
use super::{fault_in, pin, timeout, wait_busy, Stop, ZeroCopyWait};
use crate::base::stats::Counter;
use crate::connection::{Connection, ConnectionGuard, Status, Wait};
use crate::protocol::{Destination, Receiving, RecvOptions, Step, Urgent};
use crate::sys::abi::{MSG_DONTWAIT, MSG_OOB, MSG_PEEK, MSG_TRUNC, MSG_WAITALL, SOL_TCP, TCP_INQ};
use crate::sys::prelude::*;
use crate::sys::socket::{Incoming, Sock, Socket};
use kernel::sync::Arc;

impl Destination for Incoming {
    fn left(&self) -> usize {
        self.left()
    }

    fn contiguous(&self) -> usize {
        self.segment()
    }

    fn copy(&mut self, bytes: &[u8]) -> usize {
        self.copy_from(bytes)
    }

    fn skip(&mut self, count: usize) {
        self.advance(count);
    }
}

/// A receive call, which may already have taken bytes from elsewhere.
pub(crate) struct Reading {
    pub(crate) flags: u32,
    pub(crate) wait: Wait,
    /// The bytes received so far, and the number after which the call need not wait.
    pub(crate) count: usize,
    pub(crate) target: usize,
    /// The bytes of the connection that a peek passes over.
    pub(crate) peek_offset: usize,
    /// Whether it has skipped an urgent byte. Only a peek needs to know.
    pub(crate) urg_hole: bool,
}

impl Reading {
    pub(crate) fn new(sock: &Sock, message: &Incoming, flags: u32) -> Self {
        let wanted = if flags & MSG_WAITALL != 0 { usize::MAX } else { sock.low_water() as usize };
        Self {
            flags,
            wait: timeout(flags, sock.receive_timeout()),
            count: 0,
            target: wanted.min(message.left()).max(1),
            peek_offset: sock.peek_offset().max(0) as usize,
            urg_hole: false,
        }
    }

    /// Whether it wants more, and has time to wait for that.
    pub(crate) fn may_wait(&self) -> bool {
        self.count < self.target && self.wait.left().is_some()
    }

    /// What the call returns. As in TCP, bytes come before errors, and so does the end of stream.
    pub(crate) fn result(&self, sock: &Sock, stop: Stop) -> Result<usize> {
        match stop {
            _ if self.count > 0 => Ok(self.count),
            Stop::Done | Stop::EndOfStream => Ok(0),
            Stop::Closed | Stop::Moved => sock.take_error().map(|()| 0),
            Stop::Error(error) => Err(error),
        }
    }
}

/// Receives until the call is satisfied or may wait no longer, and says which.
pub(crate) fn recv(
    connection: &Arc<Connection>,
    socket: &Socket,
    message: &mut Incoming,
    reading: &mut Reading,
) -> Stop {
    connection.count(Counter::RecvCalls);
    recv_in_steps(&mut connection.lock(), socket, message, reading)
}

/// Fills a short read from a buffer that has more, and returns its length. With `None`, nothing has
/// been received.
#[inline(always)]
pub(crate) fn recv_fast(
    connection: &Connection,
    sock: &Sock,
    message: &mut Incoming,
    flags: u32,
) -> Option<usize> {
    let is_plain = flags & (MSG_PEEK | MSG_TRUNC) == 0;
    if !is_plain || !connection.status().has(Status::READABLE) || message.wants_unread() {
        return None;
    }
    let len = message.whole();
    let copy = |bytes: &[u8]| message.copy_whole_from(bytes);
    connection
        .try_fast_path(|endpoint, tuning| !tuning.report_unread && endpoint.recv_fast(len, copy))
        .then(|| {
            connection.count(Counter::RecvCalls);
            sock.move_peek_offset(len, false);
            len
        })
}

#[inline(never)]
fn recv_in_steps(
    guard: &mut ConnectionGuard<'_>,
    socket: &Socket,
    message: &mut Incoming,
    reading: &mut Reading,
) -> Stop {
    if let Some(id) = guard.endpoint().and_then(|endpoint| endpoint.link_mut().follow_caller()) {
        socket.sock().set_napi_id(id);
    }
    let peek = reading.flags & MSG_PEEK != 0;
    let mut call = Receiving::new(RecvOptions {
        blocking: reading.flags & MSG_DONTWAIT == 0,
        sink_avail_above: (reading.target == 1 && reading.count == 0)
            .then(|| threshold(guard))
            .flatten(),
        peek: peek.then_some(reading.peek_offset),
        discard: reading.flags & MSG_TRUNC != 0,
    });
    let mut zcopy = None;
    let stop = loop {
        let (before, failed) = (call.count(), guard.connect_error().is_some());
        let is_fresh = reading.count > 0 && before == 0 && zcopy.is_none();
        let (step, ended) = match guard.endpoint() {
            // A call that has bytes from elsewhere stops at an urgent one too.
            Some(endpoint) if is_fresh && endpoint.is_at_mark() => (Step::Done, false),
            Some(endpoint) => (endpoint.recv(&mut call, message), endpoint.peer_ended()),
            None if failed => (Step::Closed, false),
            None => (Step::Blocked, false),
        };
        if call.count() != before || zcopy.is_some() && step != Step::ZeroCopy {
            guard.touch();
        }
        if step != Step::ZeroCopy {
            zcopy = None;
        }
        let outcome = match step {
            Step::Done => Err(Stop::Done),
            Step::Closed => Err(if ended { Stop::EndOfStream } else { Stop::Closed }),
            Step::Blocked | Step::NoMemory
                if reading.count.saturating_add(call.count()) >= reading.target =>
            {
                Err(Stop::Done)
            }
            Step::Blocked | Step::NoMemory => guard.wait(&mut reading.wait).map_err(Stop::Error),
            Step::Moved => Err(Stop::Moved),
            Step::Busy => wait_busy(guard),
            Step::Fault => fault_in(guard, message),
            Step::Pin(len) => {
                call.pinned(pin(guard, message, len));
                Ok(())
            }
            Step::ZeroCopy => {
                if zcopy.get_or_insert_with(ZeroCopyWait::new).wait(guard, &mut reading.wait) {
                    call.interrupt();
                }
                Ok(())
            }
        };
        if let Err(stop) = outcome {
            break stop;
        }
    };
    reading.urg_hole |= call.has_urg_hole();
    let count = guard.endpoint().map_or(0, |endpoint| endpoint.end_recv(call));
    reading.count = reading.count.saturating_add(count);
    socket.sock().move_peek_offset(count, peek);
    let as_control = guard.tuning().report_unread;
    let succeeds = stop != Stop::Moved && (reading.count > 0 || !matches!(stop, Stop::Error(_)));
    if succeeds && (as_control || message.wants_unread()) {
        let count = unread_hint(guard);
        // The control message goes to user memory, which may fault.
        guard.unlocked(|| report_unread(message, count, as_control));
    }
    stop
}

/// What is left to read. As in TCP, the end of the stream counts as one byte, so that the program
/// reads again.
pub(crate) fn unread_hint(guard: &mut ConnectionGuard<'_>) -> usize {
    guard
        .endpoint()
        .map_or(0, |endpoint| endpoint.queued().saturating_add(endpoint.peer_ended().into()))
}

/// Tells io_uring what is left to read, and with `as_control` the program too.
pub(crate) fn report_unread(message: &mut Incoming, count: usize, as_control: bool) {
    message.set_unread(count as i32);
    if as_control {
        message.put_control(SOL_TCP, TCP_INQ, count as i32);
    }
}

/// Reads the urgent byte out of band. That never waits.
pub(crate) fn recv_urgent(
    connection: &Arc<Connection>,
    message: &mut Incoming,
    flags: u32,
) -> Result<usize> {
    let urgent = connection.lock().endpoint().map(|endpoint| {
        let was_reset = endpoint.failure().is_some() && !endpoint.peer_ended();
        (endpoint.recv_urgent(was_reset || flags & MSG_PEEK != 0), was_reset)
    });
    let Some((Urgent::Byte(byte), was_reset)) = urgent else { return Err(EINVAL) };
    if was_reset {
        return Err(ENOTCONN);
    }
    give_urgent(byte, message, flags)
}

pub(crate) fn give_urgent(byte: u8, message: &mut Incoming, flags: u32) -> Result<usize> {
    message.add_flags(MSG_OOB);
    if message.left() == 0 {
        message.add_flags(MSG_TRUNC);
        return Ok(0);
    }
    while flags & MSG_TRUNC == 0 && message.copy_from(&[byte]) == 0 {
        message.fault_in()?;
    }
    Ok(1)
}
