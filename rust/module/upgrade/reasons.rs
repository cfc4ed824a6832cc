// SPDX-License-Identifier: GPL-2.0

//! Turning each way of failing into a reason for staying on TCP, and a reason into a refusal.

use crate::base::status::Reason;
use crate::connection::Setback;
use crate::rdma::route::Detour;
use crate::rdma::Rejection;
use crate::sys::prelude::*;

/// What a strict connect fails with.
pub(super) fn strict_error(reason: Reason) -> Error {
    match reason {
        Reason::NoDevice => ENODEV,
        Reason::PeerSilent => ETIMEDOUT,
        _ => ECONNREFUSED,
    }
}

impl From<Setback> for Reason {
    fn from(setback: Setback) -> Self {
        match setback {
            Setback::Unresolved(_) => Self::Unresolved,
            Setback::Refused(None) => Self::PeerWithoutSdp,
            Setback::Refused(Some(Rejection::NoResources)) => Self::NoResources,
            Setback::Refused(Some(Rejection::Secured)) => Self::Secured,
            Setback::Refused(Some(Rejection::Diverted)) => Self::Diverted,
            Setback::Refused(Some(_)) | Setback::Stale | Setback::Malformed => Self::PeerRefused,
            Setback::Silent => Self::PeerSilent,
            Setback::Broken(error) => error.into(),
            Setback::Aborted => Self::Closing,
            Setback::DeviceRemoved => Self::NoDevice,
        }
    }
}

impl From<Detour> for Reason {
    fn from(detour: Detour) -> Self {
        match detour {
            Detour::Secured => Self::Secured,
            Detour::Diverted => Self::Diverted,
        }
    }
}

/// What a client is told of the server's reason.
impl From<Reason> for Rejection {
    fn from(reason: Reason) -> Self {
        match reason {
            Reason::NoResources => Self::NoResources,
            Reason::Secured => Self::Secured,
            Reason::Diverted => Self::Diverted,
            _ => Self::Unwanted,
        }
    }
}

impl From<Error> for Reason {
    fn from(error: Error) -> Self {
        match error {
            ENODEV | EADDRNOTAVAIL | ENETUNREACH => Self::NoDevice,
            ECONNREFUSED => Self::PeerWithoutSdp,
            ECONNRESET => Self::PeerRefused,
            ETIMEDOUT | EHOSTUNREACH => Self::PeerSilent,
            _ => Self::NoResources,
        }
    }
}
