// SPDX-License-Identifier: GPL-2.0

//! Being reachable: the listens on each device, and the checks on the requests that they bring.

mod request;
mod service;

pub(crate) use request::{Caller, Rejection};
pub(crate) use service::{transport_port, Service, Services, Tenure, UPGRADE_PORT};
