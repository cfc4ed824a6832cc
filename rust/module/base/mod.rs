// SPDX-License-Identifier: GPL-2.0

//! What every layer needs: parameters, counters, owners, the clock and the list of sockets.

pub(crate) mod namespace;
pub(crate) mod owner;
pub(crate) mod params;
pub(crate) mod stats;
pub(crate) mod status;

use crate::protocol::Instant;
use crate::sys::task;

pub(crate) fn now() -> Instant {
    Instant(task::micros())
}
