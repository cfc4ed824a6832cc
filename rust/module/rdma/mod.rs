// SPDX-License-Identifier: GPL-2.0

//! RDMA below the connections: devices, listening on them, the link, and the checks of routes.

mod device;
mod drain;
mod health;
pub(crate) mod link;
mod request;
pub(crate) mod route;
mod service;

pub(crate) use device::{DeviceRegistration, DeviceRow, DeviceUser, Devices};
pub(crate) use health::Fault;
pub(crate) use request::{scoped, Caller, ConnectRequest, ServiceHandler};
pub(crate) use service::{transport_port, PortHold, Service, Services, UPGRADE_PORT};
