// SPDX-License-Identifier: GPL-2.0

//! How a device is doing, and what the kernel's log is told of that.

use crate::base::now;
use crate::protocol::{Instant, Span};
use crate::sys::prelude::*;
use crate::sys::verbs::Device;
use core::net::IpAddr;

/// A device gets at most one line in this time, however many of its connections fail.
const LOG_INTERVAL: Span = Span::seconds(60);

/// A failure of a device, a path or a peer. A peer's disconnect is none.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fault {
    /// The device has refused a request, completed one in error, or flushed the queue pair.
    DeviceError,
    PortDown,
    /// The peer has stopped answering.
    Timeout,
    /// It has broken the protocol.
    Violation,
}

impl Fault {
    pub(crate) fn name(self) -> &'static CStr {
        match self {
            Self::DeviceError => c"device_error",
            Self::PortDown => c"port_down",
            Self::Timeout => c"timeout",
            Self::Violation => c"protocol_error",
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Health {
    /// The connections and datagram queue pairs that it has, and that it has ever had.
    pub(crate) users: u64,
    pub(crate) joins: u64,
    pub(crate) faults: u64,
    pub(crate) last_fault: Option<(Fault, IpAddr, Instant)>,
    logged: Option<Instant>,
}

impl Health {
    pub(super) fn joined(&mut self) {
        (self.users, self.joins) = (self.users.wrapping_add(1), self.joins.wrapping_add(1));
    }

    pub(super) fn left(&mut self) {
        self.users = self.users.wrapping_sub(1);
    }

    pub(super) fn note(&mut self, device: &Device, peer: IpAddr, fault: Fault) {
        let (now, faults) = (now(), self.faults.wrapping_add(1));
        (self.faults, self.last_fault) = (faults, Some((fault, peer, now)));
        if self.logged.is_none_or(|logged| now.since(logged) >= LOG_INTERVAL) {
            self.logged = Some(now);
            let (name, cause) = (device.name(), fault.name().to_str().unwrap_or_default());
            pr_notice!(
                "{}\n",
                format_args!(
                    "{name}: a connection with {peer} has failed: {cause} ({faults} so far)"
                )
            );
        }
    }

    pub(super) fn note_removal(&self, device: &Device) {
        pr_notice!(
            "{}\n",
            format_args!("{}: gone from under {} connections", device.name(), self.users)
        );
    }
}
