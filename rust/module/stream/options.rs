// SPDX-License-Identifier: GPL-2.0

//! The options of levels IP, IPv6 and TCP that a connection goes by, with TCP's defaults and ranges.

use crate::connection::Tuning;
use crate::protocol::{Keepalive, Settings, Span};
use crate::sys::abi::*;
use crate::sys::net::Net;
use crate::sys::socket::{Flag, InertOptions, Sock, Tcp};
use core::ops::RangeInclusive;

/// `SO_SNDBUF` and `SO_RCVBUF` until the program sets them. Only what is in use takes memory.
pub(crate) const DEFAULT_BUFFER: usize = 1 << 20;
/// The bits of the traffic class that belong to congestion notification.
const ECN: i32 = 3;

#[derive(Clone, Copy)]
pub(crate) struct Options {
    pub(crate) cork: i32,
    keep_idle: i32,
    keep_interval: i32,
    keep_count: i32,
    user_timeout: i32,
    unsent_limit: i32,
    report_unread: i32,
    zcopy_threshold: i32,
    type_of_service: i32,
    traffic_class: i32,
    pub(crate) v6_only: i32,
    pub(crate) free_bind: i32,
    pub(crate) bind_without_port: i32,
    /// These two do nothing, since writes are never held back to fill a message. Programs set them
    /// too often for them to be among the others that do nothing.
    nodelay: i32,
    quickack: i32,
    pub(crate) inert: InertOptions,
}

/// What an option takes.
#[derive(Clone)]
pub(crate) enum Values {
    /// Anything, kept as 0 or 1.
    Flag,
    Range(RangeInclusive<i32>),
    /// A value to keep for each that is valid.
    Mapped(fn(i32) -> Option<i32>),
}

impl Values {
    pub(crate) fn accept(&self, value: i32) -> Option<i32> {
        match self {
            Self::Flag => Some((value != 0).into()),
            Self::Range(range) => range.contains(&value).then_some(value),
            Self::Mapped(map) => map(value),
        }
    }
}

use Values::{Flag as Boolean, Mapped, Range};

impl Options {
    pub(crate) fn new(net: &Net) -> Self {
        Self {
            cork: 0,
            keep_idle: net.keepalive_idle(),
            keep_interval: net.keepalive_interval(),
            keep_count: net.keepalive_count(),
            user_timeout: 0,
            unsent_limit: 0,
            report_unread: 0,
            zcopy_threshold: -1,
            type_of_service: 0,
            traffic_class: 0,
            v6_only: net.binds_v6_only().into(),
            free_bind: 0,
            bind_without_port: 0,
            nodelay: 0,
            quickack: 1,
            inert: InertOptions::default(),
        }
    }

    /// Those of a TCP socket, but for the inert ones.
    pub(crate) fn of_tcp(tcp: &Tcp, zcopy_threshold: i32) -> Self {
        let mut options = Self::new(tcp.net());
        for (level, name, value) in [
            (SOL_TCP, TCP_CORK, tcp.is_corked().into()),
            (SOL_TCP, TCP_KEEPIDLE, tcp.keep_idle()),
            (SOL_TCP, TCP_KEEPINTVL, tcp.keep_interval()),
            (SOL_TCP, TCP_KEEPCNT, tcp.keep_count()),
            (SOL_TCP, TCP_USER_TIMEOUT, tcp.user_timeout()),
            (SOL_TCP, TCP_NOTSENT_LOWAT, tcp.notsent_lowat()),
            (SOL_TCP, TCP_INQ, tcp.reports_unread().into()),
            (SOL_TCP, SDP_ZCOPY_THRESH, zcopy_threshold),
            (SOL_IP, IP_TOS, tcp.traffic_class(false).into()),
            (SOL_IPV6, IPV6_TCLASS, tcp.traffic_class(true).into()),
            (SOL_IPV6, IPV6_V6ONLY, tcp.is_v6_only().into()),
            (SOL_TCP, TCP_NODELAY, tcp.has_nodelay().into()),
            (SOL_IP, IP_FREEBIND, tcp.binds_freely().into()),
            (SOL_IP, IP_BIND_ADDRESS_NO_PORT, tcp.binds_without_port().into()),
        ] {
            options.find(level, name).into_iter().for_each(|(place, _)| *place = value);
        }
        options
    }

    /// Those of a listener's child.
    pub(crate) fn inherited(&self) -> Self {
        Self { quickack: 1, inert: self.inert.inherited(), ..*self }
    }

    /// Where an option is kept, and what it takes.
    pub(crate) fn find(&mut self, level: u32, name: u32) -> Option<(&mut i32, Values)> {
        const THRESHOLDS: RangeInclusive<i32> =
            SDP_ZCOPY_THRESH_MIN as i32..=SDP_ZCOPY_THRESH_MAX as i32;
        Some(match (level, name) {
            (SOL_TCP, TCP_CORK) => (&mut self.cork, Boolean),
            (SOL_TCP, TCP_KEEPIDLE) => (&mut self.keep_idle, Range(1..=32767)),
            (SOL_TCP, TCP_KEEPINTVL) => (&mut self.keep_interval, Range(1..=32767)),
            (SOL_TCP, TCP_KEEPCNT) => (&mut self.keep_count, Range(1..=127)),
            (SOL_TCP, TCP_USER_TIMEOUT) => (&mut self.user_timeout, Range(0..=i32::MAX)),
            (SOL_TCP, TCP_NOTSENT_LOWAT) => (&mut self.unsent_limit, Mapped(Some)),
            (SOL_TCP, TCP_INQ) => (&mut self.report_unread, Range(0..=1)),
            (SOL_TCP, SDP_ZCOPY_THRESH) => (
                &mut self.zcopy_threshold,
                Mapped(|size| (size == 0 || THRESHOLDS.contains(&size)).then_some(size)),
            ),
            (SOL_IP, IP_TOS) => {
                (&mut self.type_of_service, Mapped(|class| Some(class & 0xff & !ECN)))
            }
            (SOL_IPV6, IPV6_TCLASS) => (
                &mut self.traffic_class,
                Mapped(|class| matches!(class, -1..=255).then_some(class.max(0) & !ECN)),
            ),
            (SOL_IPV6, IPV6_V6ONLY) => (&mut self.v6_only, Boolean),
            (SOL_IP, IP_FREEBIND) | (SOL_IPV6, IPV6_FREEBIND) => (&mut self.free_bind, Boolean),
            (SOL_IP, IP_BIND_ADDRESS_NO_PORT) => (&mut self.bind_without_port, Boolean),
            (SOL_TCP, TCP_NODELAY) => (&mut self.nodelay, Boolean),
            (SOL_TCP, TCP_QUICKACK) => (&mut self.quickack, Boolean),
            _ => return None,
        })
    }

    pub(crate) fn traffic_class(&self, ipv6: bool) -> u8 {
        (if ipv6 { self.traffic_class } else { self.type_of_service }) as u8
    }

    /// These options and the socket's own, as a connection needs them.
    pub(crate) fn tuning(&self, sock: &Sock) -> Tuning {
        let (send_buffer, receive_buffer) = sock.chosen_buffers();
        let seconds = |count: i32| Span::seconds(count.max(1) as u64);
        let keepalive = Keepalive {
            idle: seconds(self.keep_idle),
            timeout: seconds(self.keep_interval.saturating_mul(self.keep_count)),
        };
        Tuning {
            settings: Settings {
                send_buffer: send_buffer.unwrap_or(DEFAULT_BUFFER),
                receive_buffer: receive_buffer.unwrap_or(DEFAULT_BUFFER),
                low_water: sock.low_water() as usize,
                unsent_limit: if self.unsent_limit == 0 {
                    usize::MAX
                } else {
                    self.unsent_limit as u32 as usize
                },
                reader_is_behind: false,
                failover: None,
                urgent_inline: sock.flag(Flag::UrgentInline),
                cork: self.cork != 0,
                keepalive: sock.flag(Flag::Keepalive).then_some(keepalive),
                user_timeout: (self.user_timeout > 0)
                    .then(|| Span::millis(self.user_timeout as u64)),
            },
            zcopy_threshold: self.zcopy_threshold.try_into().ok(),
            report_unread: self.report_unread != 0,
        }
    }
}
