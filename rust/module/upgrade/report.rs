// SPDX-License-Identifier: GPL-2.0

//! The state, the error and the counts that the program sees, made from those of both paths.

use super::history::History;
use super::resume::distance;
use super::{Note, Upgrade};
use crate::base::namespace::Row;
use crate::base::status::{Reason, Report, Transport};
use crate::connection::{Connection, Status};
use crate::protocol::upgrade::Machine;
use crate::protocol::Failure;
use crate::stream;
use crate::sys::abi::{tcp_info, SIOCOUTQ};
use crate::sys::address::shown;
use crate::sys::prelude::*;
use kernel::sync::Arc;

impl Upgrade {
    /// Whether TCP has bytes of ours that it has yet to deliver. It counts a FIN as one.
    pub(super) fn tcp_holds_bytes(&self) -> bool {
        self.tcp.state() != Status::CLOSE
            && self
                .tcp
                .queue_ioctl(SIOCOUTQ)
                .is_ok_and(|count| count > self.tcp.is_write_shut().into())
    }

    pub(super) fn history(&self) -> History {
        self.state.lock().history.as_deref().copied().unwrap_or_default()
    }

    /// The bytes of the stream that TCP has been given, and has brought first. They are exact only
    /// under TCP's lock, since a FIN or an acknowledgement changes several fields one by one.
    pub(super) fn tcp_bytes(&self) -> (u64, u64) {
        let (tcp, state) = (&self.tcp, self.state.lock());
        let (sent, received) = (tcp.bytes_written(self.child.is_none()), tcp.bytes_received());
        let data_end = tcp.rcv_nxt().wrapping_sub(tcp.has_ended().into());
        let hidden = self.view().prefix_end().map_or(0, |end| distance(end, data_end));
        let received = received.saturating_sub(hidden as u64);
        let Some(history) = &state.history else { return (sent, received) };
        let sent = history.replay_began.unwrap_or(sent);
        (sent.saturating_sub(history.surplus.0), received.saturating_sub(history.surplus.1))
    }

    /// TCP's own state stands still once the stream has left it.
    pub(crate) fn state(&self) -> u8 {
        self.in_one_view(|| self.merge_states())
    }

    fn merge_states(&self) -> u8 {
        let (tcp, view) = (&self.tcp, self.view());
        // In a return, TCP learns only late of an end that the program has seen.
        let counts = view.has_switched() || view.is_returning() && !tcp.has_ended();
        let state = tcp.state();
        match (state, self.connection().filter(|_| counts).map(|connection| connection.status())) {
            (Status::ESTABLISHED, _) if view.is_connecting() => Status::SYN_SENT,
            (Status::CLOSE, _) => Status::CLOSE,
            _ if self.has(Note::Over) => Status::CLOSE,
            (_, Some(link)) if !link.has(Status::FAILED) => {
                let arrived = (tcp.rcv_nxt(), tcp.has_ended());
                self.view().state((link.state(), state), self.tcp_holds_bytes(), arrived) as u8
            }
            (_, Some(_)) if view.peer_has_switched() => Status::CLOSE,
            // With a link that has failed, it may be about to go back to TCP.
            (state, _) => state,
        }
    }

    pub(crate) fn tcp_info(&self) -> tcp_info {
        self.in_one_view(|| self.merge_infos())
    }

    fn merge_infos(&self) -> tcp_info {
        let mut info = self.tcp.info();
        let (_locked, history) = (self.tcp.lock(), self.history());
        let sent = history.bypassed.0.wrapping_sub(history.surplus.0);
        let received = history.bypassed.1.wrapping_sub(history.surplus.1);
        info.tcpi_bytes_sent = info.tcpi_bytes_sent.saturating_add_signed(sent as i64);
        info.tcpi_bytes_acked = info.tcpi_bytes_acked.saturating_add_signed(sent as i64);
        info.tcpi_bytes_received = info.tcpi_bytes_received.saturating_add_signed(received as i64);
        let beside = self.connection().map(|connection| stream::tcp_info(&connection));
        if let Some(beside) = beside.filter(|_| self.view().has_switched()) {
            info = tcp_info {
                tcpi_bytes_sent: info.tcpi_bytes_sent.wrapping_add(beside.tcpi_bytes_sent),
                tcpi_bytes_acked: info.tcpi_bytes_acked.wrapping_add(beside.tcpi_bytes_acked),
                tcpi_bytes_received: info.tcpi_bytes_received,
                tcpi_notsent_bytes: info.tcpi_notsent_bytes.wrapping_add(beside.tcpi_notsent_bytes),
                ..beside
            };
        }
        // The peer's direction may move before ours does, and come back after it.
        if let Some(beside) = beside.filter(|_| self.view().peer_has_switched()) {
            info.tcpi_bytes_received = (self.tcp_bytes().1.wrapping_add(history.bypassed.1))
                .wrapping_add(beside.tcpi_bytes_received);
        }
        tcp_info { tcpi_state: self.state(), ..info }
    }

    /// Waits for TCP's lock, as `TCP_INFO` does.
    pub(crate) fn report(&self) -> Report {
        let _locked = self.tcp.lock();
        self.report_unlocked()
    }

    fn report_unlocked(&self) -> Report {
        let state = self.state.lock();
        let (reason, view, connection) =
            (state.machine.reason(), state.machine.view(), state.connection.clone());
        let mut history = state.history.as_deref().copied().unwrap_or_default();
        drop(state);
        // A stream that has ended on RDMA has not gone back to TCP, unless that is given more of it.
        let (reason, has_ended) = match history.ended {
            Some(sent) if self.tcp_bytes().0 <= sent => (Reason::None, true),
            Some(_) => (Reason::Closing, false),
            // A reset has ended its return halfway, with the program's bytes going to TCP.
            None if view.is_returning()
                && !view.has_switched()
                && self.tcp.state() == Status::CLOSE =>
            {
                (Reason::Closing, false)
            }
            None => (reason, false),
        };
        let is_upgraded = view.lingers() && reason == Reason::None || has_ended;
        let is_counted = reason != Reason::None || connection.is_some() || has_ended;
        let bytes = connection.map(|connection| connection.bytes()).unwrap_or_default();
        history.rdma.iter_mut().zip(bytes).for_each(|(sum, more)| *sum = sum.wrapping_add(more));
        Report {
            transport: if is_upgraded { Transport::Upgraded } else { Transport::Tcp },
            reason,
            tcp: if is_counted { self.tcp_bytes() } else { (0, 0) },
            rdma: history.rdma,
        }
    }

    /// Why it has its link.
    pub(super) fn cause_of_upgrade(&self) -> &'static CStr {
        match self.child {
            _ if self.is_strict() => c"strict",
            Some(_) => c"peer_asked",
            None if self.inspect(Machine::insists) => c"requested",
            None => c"earned",
        }
    }

    pub(crate) fn tcp_row(&self) -> Option<Row> {
        // As in `/proc/net/tcp`, no socket's lock may hold up the list of all.
        let report = self.report_unlocked();
        let last_move = match report.transport {
            Transport::Upgraded => self.cause_of_upgrade(),
            _ => self.history().cause.unwrap_or(Reason::None).c_name(),
        };
        let (unread, unsent) = self.in_one_view(|| self.queue_lengths());
        let shown = |address| shown(address, self.tcp.is_ipv6());
        (self.tcp.state() != Status::CLOSE).then(|| Row {
            local: shown(self.tcp.local()),
            peer: shown(self.tcp.peer()),
            uid: self.tcp.shown_uid(),
            inode: self.tcp.inode(),
            unread,
            unsent,
            state: self.state(),
            mode: self.mode(),
            report,
            pair: self.connection().and_then(|connection| connection.pair_row()),
            last_move,
        })
    }

    /// A reset after the peer's end of file is `EPIPE`, but TCP has not seen that end. One that
    /// answers our own timeout is `ETIMEDOUT`. Every call that may report the error does this first,
    /// since the machine may not have run yet.
    pub(super) fn rename_reset(&self, connection: &Arc<Connection>) {
        if self.tcp.error() == Some(ECONNRESET) {
            if let Some(error) = self.name_of_reset(connection) {
                self.tcp.replace_error(ECONNRESET, error);
            }
        }
    }

    /// What a reset is to be reported as, unless that is `ECONNRESET`.
    #[cold]
    pub(super) fn name_of_reset(&self, connection: &Arc<Connection>) -> Option<Error> {
        let mut guard = connection.lock();
        let endpoint = guard.endpoint()?;
        if endpoint.failure() == Some(Failure::TimedOut) && self.has_time_limit() {
            return Some(ETIMEDOUT);
        }
        (endpoint.peer_ended() && !self.view().is_write_shut() && self.has_prefix_arrived())
            .then_some(EPIPE)
    }
}
