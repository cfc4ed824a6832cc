// SPDX-License-Identifier: GPL-2.0

//! The RDMA devices that are present, and the connections on each.

use crate::cm::Services;
use crate::connection::Connection;
use crate::sys::global::{Global, Owner};
use crate::sys::verbs::{Client, Device};
use kernel::prelude::*;
use kernel::rbtree::RBTree;
use kernel::sync::{new_mutex, Arc, Mutex};

struct Entry {
    device: Device,
    connections: RBTree<u64, Arc<Connection>>,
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

    /// Puts a connection on a device, so that it is told if that goes away.
    pub(crate) fn join(id: usize, connection: &Arc<Connection>) -> Result<Seat> {
        let mut entries = DEVICES.get()?.entries.lock();
        let entry = entries.get_mut(&id).ok_or(ENODEV)?;
        entry.connections.try_create_and_insert(
            connection.id(),
            connection.clone(),
            GFP_KERNEL_ACCOUNT,
        )?;
        Ok(Seat { device: entry.device.clone(), connection: connection.id() })
    }
}

impl Client for Devices {
    fn add(device: Device) -> Result {
        let (devices, services) = (DEVICES.get()?, Services::get()?);
        let entry = Entry { device: device.clone(), connections: RBTree::new() };
        devices.entries.lock().try_create_and_insert(device.id(), entry, GFP_KERNEL)?;
        services.add_device(&device).inspect_err(|_| Self::remove(&device))
    }

    fn remove(device: &Device) {
        let (Ok(devices), Ok(services)) = (DEVICES.get(), Services::get()) else { return };
        let entry = devices.entries.lock().remove(&device.id());
        entry
            .iter()
            .flat_map(|entry| entry.connections.values())
            .for_each(Connection::device_removed);
        services.remove_device(device);
    }
}

/// A connection's place on a device.
pub(crate) struct Seat {
    pub(crate) device: Device,
    connection: u64,
}

impl Drop for Seat {
    fn drop(&mut self) {
        let Ok(devices) = DEVICES.get() else { return };
        let mut entries = devices.entries.lock();
        let left = entries
            .get_mut(&self.device.id())
            .and_then(|entry| entry.connections.remove(&self.connection));
        drop(entries);
        drop(left);
    }
}
