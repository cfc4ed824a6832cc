// SPDX-License-Identifier: GPL-2.0

//! Sending.

use super::{fault_in, pin, wait_busy, Stop, ZeroCopyWait};
use crate::base::params;
use crate::base::stats::Counter;
use crate::connection::{Connection, ConnectionGuard, Status, Wait};
use crate::protocol::{SendOptions, Sending, Source, Step};
use crate::rdma::link::LARGE_BUFFER;
use crate::sys::abi::{MSG_DONTWAIT, MSG_MORE, MSG_OOB, MSG_ZEROCOPY, SDP_ZCOPY_THRESH_MIN};
use crate::sys::pages::Pages;
use crate::sys::socket::{Outgoing, Socket};
use crate::sys::task;
use kernel::sync::Arc;

/// How soon a blocking send tries again for memory.
const MEMORY_RETRY_MICROS: u64 = 20_000;

impl Source for Outgoing {
    fn left(&self) -> usize {
        self.left()
    }

    fn contiguous(&self) -> usize {
        self.segment()
    }

    fn copy(&mut self, place: &mut [u8]) -> usize {
        self.copy_to(place)
    }

    fn skip(&mut self, count: usize) {
        self.advance(count);
    }
}

/// The length above which a buffer is not copied, unless all are.
pub(super) fn threshold(guard: &mut ConnectionGuard<'_>) -> Option<usize> {
    let threshold = guard.tuning().zcopy_threshold.unwrap_or(params::ZCOPY_THRESHOLD.get());
    (threshold != 0).then_some(threshold as usize)
}

fn options(guard: &mut ConnectionGuard<'_>, message: &Outgoing) -> SendOptions {
    let (flags, detach) = (message.flags(), message.is_detachable());
    SendOptions {
        // A detached zero-copy send makes nobody wait, and a splice never has more than 64 KiB at once.
        zcopy_above: match threshold(guard) {
            Some(above) if detach => Some(above.min(LARGE_BUFFER - 1)),
            above => above.filter(|_| flags & MSG_DONTWAIT == 0),
        },
        detach,
        notified: message.is_notified(),
        more: flags & MSG_MORE != 0,
        urgent: flags & MSG_OOB != 0,
    }
}

/// What a call that sends keeps between its steps.
#[derive(Default)]
pub(super) struct Progress {
    count: usize,
    zcopy: Option<ZeroCopyWait>,
}

impl Progress {
    /// Does what a step asks. Returns an error to end the call.
    #[inline]
    pub(super) fn follow(
        &mut self,
        step: Step,
        guard: &mut ConnectionGuard<'_>,
        socket: &Socket,
        call: &mut Sending<Pages>,
        message: &mut Outgoing,
        wait: &mut Wait,
    ) -> Result<(), Stop> {
        let moved = core::mem::replace(&mut self.count, call.count()) != call.count();
        if self.zcopy.take_if(|_| step != Step::ZeroCopy).is_some() || moved {
            guard.touch();
        }
        match step {
            Step::Done => Err(Stop::Done),
            Step::Closed => Err(Stop::Closed),
            Step::Moved => Err(Stop::Moved),
            Step::Blocked => {
                socket.want_space();
                guard.wait(wait).map_err(Stop::Error)
            }
            Step::NoMemory => {
                // Nothing else would wake an edge-triggered poller.
                socket.sock().write_space();
                guard.wait_up_to(wait, task::jiffies(MEMORY_RETRY_MICROS)).map_err(Stop::Error)
            }
            Step::Busy => wait_busy(guard),
            Step::Fault => fault_in(guard, message),
            Step::Pin(len) => {
                call.pinned(pin(guard, message, len));
                Ok(())
            }
            Step::ZeroCopy => {
                if self.zcopy.get_or_insert_with(ZeroCopyWait::new).wait(guard, wait) {
                    call.interrupt();
                }
                Ok(())
            }
        }
    }
}

/// Sends as much of a message as `wait` allows. Returns how much that was, and why no more.
pub(crate) fn send(
    connection: &Arc<Connection>,
    socket: &Socket,
    message: &mut Outgoing,
    wait: &mut Wait,
) -> (usize, Stop) {
    connection.count(Counter::SendCalls);
    send_in_steps(&mut connection.lock_to_send(), socket, message, wait)
}

/// Adds a short write to a message that is waiting anyway, and returns its length. With `None`,
/// nothing has been sent.
#[inline(always)]
pub(crate) fn coalesce(
    connection: &Connection,
    message: &mut Outgoing,
    flags: u32,
) -> Option<usize> {
    if !connection.status().has(Status::COALESCING) {
        return None;
    }
    let len = message.whole();
    let is_plain = flags & (MSG_OOB | MSG_ZEROCOPY) == 0 && len <= SDP_ZCOPY_THRESH_MIN as usize;
    let copy = |place: &mut [u8]| message.copy_whole_to(place);
    let more = flags & MSG_MORE != 0;
    (is_plain && connection.try_fast_path(|endpoint, _| endpoint.coalesce(len, more, copy))).then(
        || {
            connection.count(Counter::SendCalls);
            len
        },
    )
}

#[inline(never)]
fn send_in_steps(
    guard: &mut ConnectionGuard<'_>,
    socket: &Socket,
    message: &mut Outgoing,
    wait: &mut Wait,
) -> (usize, Stop) {
    let (mut call, mut progress) = (Sending::new(options(guard, message)), Progress::default());
    let stop = loop {
        let failed = guard.connect_error().is_some();
        let step = match guard.endpoint() {
            Some(endpoint) => endpoint.send(&mut call, message),
            None if failed => Step::Closed,
            None => Step::Blocked,
        };
        if let Err(stop) = progress.follow(step, guard, socket, &mut call, message, wait) {
            break stop;
        }
    };
    (guard.endpoint().map_or(0, |endpoint| endpoint.end_send(call)), stop)
}
