// SPDX-License-Identifier: GPL-2.0

//! Sending.

use super::{fault_in, pin, wait_busy, Loan, Stop};
use crate::connection::{Connection, Session, Wait};
use crate::params;
use crate::protocol::{SendOptions, Sending, Source, Step};
use crate::stats::Counter;
use crate::sys::abi::{MSG_DONTWAIT, MSG_MORE, MSG_OOB, SDP_ZCOPY_THRESH_MIN};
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
        self.user_segment()
    }

    fn copy(&mut self, place: &mut [u8]) -> usize {
        self.copy_to(place)
    }

    fn skip(&mut self, count: usize) {
        self.advance(count);
    }
}

fn options(session: &mut Session<'_>, flags: u32) -> SendOptions {
    let threshold = session.tuning().zcopy_threshold.unwrap_or(params::ZCOPY_THRESHOLD.get());
    let may_lend = threshold != 0 && flags & MSG_DONTWAIT == 0;
    SendOptions {
        lend_above: may_lend.then_some(threshold.max(SDP_ZCOPY_THRESH_MIN) as usize),
        more: flags & MSG_MORE != 0,
        urgent: flags & MSG_OOB != 0,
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
    let session = &mut connection.session();
    let mut call = Sending::new(options(session, message.flags()));
    let mut loan = None;
    let stop = loop {
        let (before, failed) = (call.count(), session.setback().is_some());
        let step = match session.endpoint() {
            Some(endpoint) => endpoint.send(&mut call, message),
            None if failed => Step::Closed,
            None => Step::Blocked,
        };
        if call.count() != before || loan.is_some() && step != Step::Lent {
            session.touch();
        }
        if step != Step::Lent {
            loan = None;
        }
        let outcome = match step {
            Step::Done => Err(Stop::Done),
            Step::Closed => Err(Stop::Closed),
            Step::Blocked => {
                socket.want_space();
                session.wait(wait).map_err(Stop::Error)
            }
            Step::NoMemory => {
                // Nothing else would wake an edge-triggered poller.
                socket.sock().write_space();
                session.wait_up_to(wait, task::jiffies(MEMORY_RETRY_MICROS)).map_err(Stop::Error)
            }
            Step::Busy => wait_busy(session),
            Step::Fault => fault_in(session, message),
            Step::Pin(len) => {
                call.pinned(pin(connection, session, message, len));
                Ok(())
            }
            Step::Lent => {
                if loan.get_or_insert_with(Loan::new).wait(session, wait) {
                    call.interrupt();
                }
                Ok(())
            }
        };
        if let Err(stop) = outcome {
            break stop;
        }
    };
    (session.endpoint().map_or(0, |endpoint| endpoint.end_send(call)), stop)
}
