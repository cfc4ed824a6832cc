// SPDX-License-Identifier: GPL-2.0

//! The calls that move data on a connection, written once for every kind of socket that can host
//! one. They follow `tcp_sendmsg`, `tcp_recvmsg` and `tcp_poll` in what they return and when.

mod needs;
mod options;
mod place;
mod query;
mod recv;
mod send;

pub(crate) use needs::{control_needs_tcp, is_idle_setting, is_listed, Need};
pub(crate) use options::{Options, DEFAULT_BUFFER};
pub(crate) use place::place;
pub(crate) use query::{
    poll_mask, queue_ioctl, queue_lengths, tcp_info, POLL_ERROR, POLL_HANG_UP, POLL_IN, POLL_OUT,
    POLL_PRIORITY, POLL_READ_HANG_UP,
};
pub(crate) use recv::{
    give_urgent, recv, recv_fast, recv_urgent, report_unread, unread_hint, Reading,
};
pub(crate) use send::{coalesce, send};

use crate::base::stats::Counter;
use crate::connection::{ConnectionGuard, Wait, KILL_GRACE_MICROS};
use crate::sys::abi::MSG_DONTWAIT;
use crate::sys::pages::Pages;
use crate::sys::prelude::*;
use crate::sys::socket::Message;
use crate::sys::task::{self, Until, FOREVER};

/// Why a call stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stop {
    /// It has done what was asked.
    Done,
    /// The peer has ended the stream.
    EndOfStream,
    /// The connection has failed, or this direction of it is shut.
    Closed,
    /// This direction has gone back to TCP, where the call is to go on.
    Moved,
    Error(Error),
}

/// How long a call with these flags may wait, given the socket's timeout.
pub(crate) fn timeout(flags: u32, timeout: isize) -> Wait {
    Wait::new(if flags & MSG_DONTWAIT != 0 { 0 } else { timeout })
}

/// Waits for another call to finish a page fault, as one would for TCP's socket lock.
fn wait_busy(guard: &mut ConnectionGuard<'_>) -> Result<(), Stop> {
    if task::is_being_killed() {
        return Err(Stop::Error(EINTR));
    }
    guard.wait_regardless(Until::Killed, FOREVER);
    Ok(())
}

/// Brings the next page in, with the connection unlocked.
fn fault_in<const INCOMING: bool>(
    guard: &mut ConnectionGuard<'_>,
    message: &mut Message<INCOMING>,
) -> Result<(), Stop> {
    let outcome = guard.unlocked(|| message.fault_in());
    guard.touch();
    outcome.map_err(Stop::Error)
}

/// Pins the next pages, with the connection unlocked. A call that cannot do so copies instead.
fn pin<const INCOMING: bool>(
    guard: &mut ConnectionGuard<'_>,
    message: &mut Message<INCOMING>,
    len: usize,
) -> Option<Pages> {
    let pages = guard.endpoint()?.link_mut().prepare_to_pin().and_then(|(cache, owner)| {
        let reserve = |bytes: usize| owner.as_ref()?.reserve_for_caller(bytes);
        guard.unlocked(|| message.pin(len, cache, reserve))
    });
    guard.touch();
    let pages = pages.inspect_err(|_| guard.count(Counter::PinFailures)).ok()?;
    guard.endpoint()?.link_mut().pinned(&pages);
    Some(pages)
}

/// The wait of a call whose pages the device has, and which therefore cannot simply return.
struct ZeroCopyWait {
    interrupted: bool,
    /// The jiffies that a dying task still allows.
    grace: isize,
}

impl ZeroCopyWait {
    fn new() -> Self {
        Self { interrupted: false, grace: task::jiffies(KILL_GRACE_MICROS) }
    }

    /// Waits for a change. Returns whether the call should be interrupted.
    ///
    /// Only a dying task whose peer does not answer resets the connection, since another process
    /// may share it. Every other wait ends when the protocol's own limits run out.
    fn wait(&mut self, guard: &mut ConnectionGuard<'_>, wait: &mut Wait) -> bool {
        if !self.interrupted {
            self.interrupted = guard.wait(wait).is_err();
        } else if !task::is_being_killed() {
            guard.wait_regardless(Until::Killed, FOREVER);
        } else if self.grace > 0 {
            self.grace = guard.wait_regardless(Until::Woken, self.grace);
        } else {
            guard.abort();
            self.grace = FOREVER;
        }
        self.interrupted
    }
}
