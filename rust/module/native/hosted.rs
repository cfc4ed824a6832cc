// SPDX-License-Identifier: GPL-2.0

//! A native socket behind a TCP socket's file.
//!
//! A program may join epoll before it names an address, so a rule that depends on the address
//! cannot swap the descriptor. Instead the TCP socket stays idle and lends its `struct sock`, for
//! wake-ups, errors and options.

use super::options::Options;
use super::ports::Claim;
use super::{address, Native, Role};
use crate::connection::Tuning;
use crate::namespace::Namespace;
use crate::sys::abi::*;
use crate::sys::prelude::*;
use crate::sys::socket::Tcp;
use crate::upgrade::{Report, Transport};
use kernel::sync::Arc;

fn options_of(tcp: &Tcp, zcopy_threshold: i32) -> Options {
    let mut options = Options::new(tcp.net());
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
    ] {
        options.find(level, name).into_iter().for_each(|(place, _)| *place = value);
    }
    options
}

/// A TCP socket's options, as a connection needs them.
pub(crate) fn tcp_tuning(tcp: &Tcp, zcopy_threshold: i32) -> Tuning {
    options_of(tcp, zcopy_threshold).tuning(tcp)
}

impl Native {
    /// Makes one with the TCP socket's options, and bound to whatever that is. TCP has checked
    /// the address, when the program may still have had privileges. It fails as `setsockopt` would
    /// have, if the socket has a protection that only TCP can give.
    pub(crate) fn hosted(tcp: &Tcp, zcopy_threshold: i32) -> Result<Arc<Self>> {
        if tcp.is_protected() {
            return Err(ENOPROTOOPT);
        }
        let native = Self::new(tcp, tcp.is_ipv6())?;
        let mut control = native.control.lock();
        (control.options, control.local, control.bound) =
            (options_of(tcp, zcopy_threshold), tcp.local(), tcp.local());
        if control.local.port() != 0 {
            native.take_port(&mut control)?;
        }
        drop(control);
        Ok(native)
    }

    /// Whether a native socket stands in the way of the TCP socket's binding an address. TCP cannot
    /// know, since even a hosted listener is only a bound socket to it.
    pub(crate) fn is_in_use(namespace: &Namespace, tcp: &Tcp, address: &[u8]) -> bool {
        let Ok(local) = address::parse_local(address, tcp.is_ipv6()) else { return false };
        let claim = Claim::new(tcp, local.ip(), tcp.is_v6_only(), None);
        tcp.port() == 0
            && tcp.net().may_bind_port(local.port())
            && namespace.ports.is_in_use(local.port(), &claim)
    }

    /// Follows a change in the TCP socket's options.
    pub(crate) fn follow(&self, tcp: &Tcp, zcopy_threshold: i32) {
        let mut control = self.control.lock();
        control.options = options_of(tcp, zcopy_threshold);
        self.apply_options(&control);
    }

    pub(crate) fn is_idle(&self) -> bool {
        matches!(self.role(), Role::Idle { .. })
    }

    pub(crate) fn report(&self) -> Report {
        Report::new(Transport::Native, self.connection().as_ref())
    }
}
