// SPDX-License-Identifier: GPL-2.0

//! Asking about a connection: poll, the queue ioctls and `TCP_INFO`.

use crate::base::now;
use crate::connection::{Connection, Status};
use crate::protocol::Span;
use crate::sys::abi::{tcp_info, SIOCATMARK, SIOCINQ, SIOCOUTQ, SIOCOUTQNSD};
use crate::sys::socket::Socket;
use kernel::sync::Arc;

/// `EPOLLIN` and `EPOLLRDNORM`.
pub(crate) const POLL_IN: u32 = 0x001 | 0x040;
pub(crate) const POLL_PRIORITY: u32 = 0x002;
/// `EPOLLOUT` and `EPOLLWRNORM`.
pub(crate) const POLL_OUT: u32 = 0x004 | 0x100;
pub(crate) const POLL_ERROR: u32 = 0x008;
pub(crate) const POLL_HANG_UP: u32 = 0x010;
pub(crate) const POLL_READ_HANG_UP: u32 = 0x2000;

/// The events that TCP would report in this status.
pub(crate) fn poll_mask(socket: &Socket, status: Status) -> u32 {
    let (read_shut, write_shut) = (status.has(Status::READ_SHUT), status.has(Status::WRITE_SHUT));
    let writable = write_shut || status.has(Status::WRITABLE);
    if !writable {
        socket.want_space();
    }
    let when = |happened: bool, events: u32| if happened { events } else { 0 };
    when(read_shut && write_shut || status.state() == Status::CLOSE, POLL_HANG_UP)
        | when(read_shut, POLL_IN | POLL_READ_HANG_UP)
        | when(status.has(Status::READABLE), POLL_IN)
        | when(writable, POLL_OUT)
        | when(status.has(Status::URGENT), POLL_PRIORITY)
        | when(socket.sock().has_error() || socket.sock().has_queued_error(), POLL_ERROR)
}

/// The bytes that wait to be read, and to be acknowledged.
pub(crate) fn queue_lengths(connection: &Arc<Connection>) -> (usize, usize) {
    let mut guard = connection.lock();
    guard.endpoint().map_or((0, 0), |endpoint| (endpoint.queued(), endpoint.unacknowledged()))
}

/// Answers an ioctl about the queues, or returns `None` for any other.
pub(crate) fn queue_ioctl(connection: Option<&Arc<Connection>>, command: u32) -> Option<i32> {
    if ![SIOCINQ, SIOCOUTQ, SIOCOUTQNSD, SIOCATMARK].contains(&command) {
        return None;
    }
    let mut answer = 0;
    if let Some(connection) = connection {
        connection.lock().apply(|endpoint| {
            answer = match command {
                SIOCINQ => {
                    endpoint.want_all_queued();
                    endpoint.unread()
                }
                SIOCOUTQ => {
                    endpoint.want_acknowledged();
                    endpoint.unacknowledged()
                }
                SIOCOUTQNSD => endpoint.unsent(),
                _ => endpoint.is_at_mark().into(),
            }
        });
    }
    Some(answer as i32)
}

/// `TCP_INFO`. What SDP has no counterpart of, such as retransmissions, reads as zero.
pub(crate) fn tcp_info(connection: &Arc<Connection>) -> tcp_info {
    let mut info = tcp_info::default();
    let now = now();
    let millis = |span: Span| (span.0 / 1000).try_into().unwrap_or(u32::MAX);
    if let Some(endpoint) = connection.lock().endpoint() {
        let (totals, (our_window, their_window)) = (endpoint.totals(), endpoint.windows());
        info.tcpi_snd_mss = endpoint.segment_size() as u32;
        info.tcpi_rcv_mss = endpoint.receive_segment_size() as u32;
        info.tcpi_advmss = info.tcpi_rcv_mss;
        info.tcpi_snd_cwnd = our_window.into();
        info.tcpi_snd_wnd = info.tcpi_snd_mss.saturating_mul(our_window.into());
        info.tcpi_rcv_wnd = info.tcpi_rcv_mss.saturating_mul(their_window.into());
        info.tcpi_rcv_space = info.tcpi_rcv_wnd;
        info.tcpi_rtt = endpoint.peer().round_trip.0.try_into().unwrap_or(u32::MAX);
        info.tcpi_min_rtt = info.tcpi_rtt;
        info.tcpi_last_data_sent = millis(now.since(totals.last_out));
        info.tcpi_last_data_recv = millis(now.since(totals.last_in));
        info.tcpi_bytes_sent = totals.bytes_out;
        info.tcpi_bytes_acked = totals.bytes_out.saturating_sub(endpoint.in_flight() as u64);
        info.tcpi_bytes_received = totals.bytes_in;
        info.tcpi_segs_out = totals.messages_out;
        info.tcpi_segs_in = totals.messages_in;
        info.tcpi_notsent_bytes = endpoint.unsent() as u32;
    }
    info.tcpi_state = connection.status().state();
    info
}
