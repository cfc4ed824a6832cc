// SPDX-License-Identifier: GPL-2.0

//! A native socket behind a TCP socket's file.
//!
//! A program may join epoll before it names an address, so a rule that depends on the address
//! cannot swap the descriptor. Instead the TCP socket stays idle and lends its `struct sock`, for
//! wake-ups, errors and options.

use super::ports::Claim;
use super::{address, Native, Ports, Role};
use crate::base::status::{Reason, Report, Transport};
use crate::stream::Options;
use crate::sys::prelude::*;
use crate::sys::socket::{InertOptions, Tcp};
use kernel::sync::Arc;

fn options_of(tcp: &Tcp, zcopy_threshold: i32) -> Options {
    let mut options = Options::of_tcp(tcp, zcopy_threshold);
    options.inert = InertOptions::of(tcp);
    options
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
    pub(crate) fn is_in_use(tcp: &Tcp, address: &[u8]) -> bool {
        let Ok(local) = address::parse_local(address, tcp.is_ipv6()) else { return false };
        let claim = Claim::new(tcp, local.ip(), tcp.is_v6_only(), None);
        tcp.port() == 0
            && tcp.net().may_bind_port(local.port())
            && Ports::of(tcp.net()).is_ok_and(|ports| ports.is_in_use(local.port(), &claim))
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
        let rdma = self.connection().map(|connection| connection.bytes()).unwrap_or_default();
        Report { transport: Transport::Native, reason: Reason::None, tcp: (0, 0), rdma }
    }
}
