// SPDX-License-Identifier: GPL-2.0

//! The RDMA devices that are present, and the connections and datagram sockets on each.

use crate::cm::Services;
use crate::connection::Connection;
use crate::datagram::Watch;
use crate::sys::global::{Global, Owner};
use crate::sys::prelude::*;
use crate::sys::verbs::{Client, Device};
use kernel::rbtree::RBTree;
use kernel::sync::{new_mutex, Arc, Mutex};

/// What has objects on a device, and must be told to destroy them if that goes away.
pub(crate) enum Tenant {
    Connection(Arc<Connection>),
    Datagram(Arc<Watch>),
}

impl From<&Arc<Connection>> for Tenant {
    fn from(connection: &Arc<Connection>) -> Self {
        Self::Connection(connection.clone())
    }
}

impl Tenant {
    /// A number that no other tenant has.
    fn key(&self) -> usize {
        match self {
            Self::Connection(connection) => Arc::as_ptr(connection).addr(),
            Self::Datagram(watch) => Arc::as_ptr(watch).addr(),
        }
    }

    fn device_removed(&self) {
        match self {
            Self::Connection(connection) => connection.device_removed(),
            Self::Datagram(watch) => watch.device_removed(),
        }
    }
}

struct Entry {
    device: Device,
    tenants: RBTree<usize, Tenant>,
}

/// The connection managers' callbacks take this lock, so nothing that waits is done under it.
#[pin_data]
pub(crate) struct Devices {
    #[pin]
    entries: Mutex<RBTree<usize, Entry>>,
}

static DEVICES: Global<Devices> = Global::new();

impl Devices {
    pub(crate) fn init() -> Result<Owner<Self>> {
        DEVICES.init(try_pin_init!(Self { entries <- new_mutex!(RBTree::new()) }))
    }

    /// Puts a tenant on a device, so that it is told if that goes away.
    pub(crate) fn join(id: usize, tenant: impl Into<Tenant>) -> Result<Seat> {
        let tenant = tenant.into();
        let key = tenant.key();
        let devices = DEVICES.get()?;
        let mut entries = devices.entries.lock();
        let entry = entries.get_mut(&id).ok_or(ENODEV)?;
        // It is not charged, since a cgroup could then keep this lock waiting.
        entry.tenants.try_create_and_insert(key, tenant, GFP_KERNEL)?;
        Ok(Seat { device: entry.device.clone(), key })
    }
}

impl Client for Devices {
    fn add(device: Device) -> Result {
        let (devices, services) = (DEVICES.get()?, Services::get()?);
        let entry = Entry { device: device.clone(), tenants: RBTree::new() };
        devices.entries.lock().try_create_and_insert(device.id(), entry, GFP_KERNEL)?;
        services.add_device(&device).inspect_err(|_| Self::remove(&device))
    }

    fn remove(device: &Device) {
        let (Ok(devices), Ok(services)) = (DEVICES.get(), Services::get()) else { return };
        let entry = devices.entries.lock().remove(&device.id());
        entry.iter().flat_map(|entry| entry.tenants.values()).for_each(Tenant::device_removed);
        services.remove_device(device);
    }
}

/// A tenant's place on a device.
pub(crate) struct Seat {
    pub(crate) device: Device,
    key: usize,
}

impl Drop for Seat {
    fn drop(&mut self) {
        let Ok(devices) = DEVICES.get() else { return };
        let mut entries = devices.entries.lock();
        let left =
            entries.get_mut(&self.device.id()).and_then(|entry| entry.tenants.remove(&self.key));
        drop(entries);
        drop(left);
    }
}
