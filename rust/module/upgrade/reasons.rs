// SPDX-License-Identifier: GPL-2.0

//! Turning each way of failing into a reason for staying on TCP.

use crate::base::status::Reason;
use crate::connection::ConnectError;
use crate::rdma::route::Detour;
use crate::sys::prelude::*;

/// What a strict connect fails with.
pub(super) fn strict_error(reason: Reason) -> Error {
    match reason {
        Reason::NoDevice => ENODEV,
        Reason::PeerSilent => ETIMEDOUT,
        _ => ECONNREFUSED,
    }
}

impl From<ConnectError> for Reason {
    fn from(cause: ConnectError) -> Self {
        match cause {
            ConnectError::Unresolved(_) => Self::Unresolved,
            ConnectError::Refused(None) => Self::PeerWithoutSdp,
            ConnectError::Refused(Some(rejection)) => rejection.into(),
            ConnectError::Stale | ConnectError::Malformed => Self::PeerRefused,
            ConnectError::Silent => Self::PeerSilent,
            ConnectError::Broken(error) => error.into(),
            ConnectError::Aborted => Self::Closing,
            ConnectError::DeviceRemoved => Self::NoDevice,
        }
    }
}

impl From<Detour> for Reason {
    fn from(detour: Detour) -> Self {
        match detour {
            Detour::Secured => Self::Secured,
            Detour::Diverted => Self::Diverted,
            Detour::Unresolved => Self::Unresolved,
        }
    }
}
