// SPDX-License-Identifier: GPL-2.0

//! What sending and receiving share.
//!
//! While a stream may still move, no call blocks inside TCP: each takes what TCP has without
//! waiting, and does its own sleeping, so that it can go on over the connection afterwards.

use super::{Note, Upgrade};
use crate::base::stats::Counter;
use crate::connection::{Connection, Status, Wait};
use crate::protocol::upgrade::{SkState, View};
use crate::sys::prelude::*;
use crate::sys::socket::TcpSocket;
use crate::sys::task::FOREVER;
use kernel::sync::Arc;

impl Upgrade {
    /// Waits for TCP or for a change in the upgrade. `seen` is what the caller last acted on.
    pub(super) fn pause(
        &self,
        socket: TcpSocket<'_>,
        wait: &mut Wait,
        most: isize,
        seen: View,
        is_ready: impl FnOnce() -> bool,
    ) -> Result {
        // After a change, even a call that may not wait looks again.
        if self.view() == seen {
            wait.check()?;
            let queues = [Some(socket.socket.wait_queue()), Some(&self.sleepers)];
            wait.sleep(queues, most, || self.view() != seen || is_ready());
        }
        Ok(())
    }

    /// Whether the link that a call has `seen`, and has found closed, may no longer be the stream's.
    pub(super) fn may_have_left(self: &Arc<Self>, seen: View) -> bool {
        self.current().is_none() || self.view() != seen
    }

    /// Waits while a strict socket's handshake is `unfinished`.
    #[inline(always)]
    pub(super) fn await_handshake(
        &self,
        socket: TcpSocket<'_>,
        wait: &mut Wait,
        unfinished: fn(View) -> bool,
    ) -> Result {
        let is_over = || {
            !unfinished(self.view()) || [Status::CLOSE, Status::LISTEN].contains(&self.tcp.state())
        };
        while !is_over() {
            self.pause(socket, wait, FOREVER, self.view(), is_over)?;
        }
        if self.view().is_connecting() {
            self.rename_refusal();
        }
        Ok(())
    }

    /// Counts bytes that a call has given to TCP.
    #[inline(always)]
    pub(super) fn count_sent(&self, count: usize) {
        self.namespace.stats.add(Counter::TxTcp, count);
    }

    /// Counts bytes that a call has taken from TCP's queue, but for those that a link had brought.
    #[inline(always)]
    pub(super) fn count_received(&self, count: usize) {
        let rejoined = if self.has(Note::Rejoined) { self.take_rejoined(count) } else { 0 };
        self.namespace.stats.add(Counter::RxTcp, count.saturating_sub(rejoined));
    }

    #[cold]
    fn take_rejoined(&self, most: usize) -> usize {
        let mut state = self.state.lock();
        let Some(history) = state.history.as_deref_mut() else { return 0 };
        let count = history.unread.min(most);
        history.unread = history.unread.saturating_sub(count);
        if history.unread == 0 {
            self.forget_note(Note::Rejoined);
        }
        count
    }

    /// Whether calls can go straight to TCP, and block there.
    pub(super) fn is_plain(&self) -> bool {
        self.view().is_settled() && !self.is_strict()
    }

    /// The connection, once the whole stream is on it and while neither path has bad news.
    #[inline(always)]
    pub(super) fn sole_carrier(&self) -> Option<Arc<Connection>> {
        let view = self.view();
        let is_over = view.is_on_rdma()
            && u32::try_from(self.tcp.rcv_nxt_if_free())
                .is_ok_and(|rcv_nxt| !view.is_overrun(rcv_nxt, SkState::Established));
        if !is_over {
            return None;
        }
        // A caller that was preempted may find a later link, with bytes on TCP ahead of it.
        let connection = self.state.lock().connection.clone()?;
        let status = connection.status();
        (status.has(Status::USED) && !status.has(Status::FAILED) && self.view() == view)
            .then_some(connection)
    }
}
