// SPDX-License-Identifier: GPL-2.0

//! The RDMA devices that are present, and the connections and datagram sockets on each.

use super::Services;
use crate::sys::global::{Global, Owner};
use crate::sys::prelude::*;
use crate::sys::verbs::{Client, Device};
use kernel::rbtree::RBTree;
use kernel::sync::{new_mutex, Arc, Mutex};

/// What has objects on a device, and must be told to destroy them if that goes away.
pub(crate) trait DeviceUser: Send + Sync {
    /// It may only record and wake.
    fn device_removed(self: Arc<Self>);

    /// One of the device's ports has gone down or come up. It too may only record and wake.
    fn port_changed(self: Arc<Self>) {}
}

struct Entry {
    device: Device,
    users: RBTree<usize, Arc<dyn DeviceUser>>,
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

    /// Registers a user of a device, so that it is told if that goes away.
    pub(crate) fn join(id: usize, user: Arc<dyn DeviceUser>) -> Result<DeviceRegistration> {
        let key = Arc::as_ptr(&user).addr();
        let devices = DEVICES.get()?;
        let mut entries = devices.entries.lock();
        let entry = entries.get_mut(&id).ok_or(ENODEV)?;
        // It is not charged, since a cgroup could then keep this lock waiting.
        entry.users.try_create_and_insert(key, user, GFP_KERNEL)?;
        Ok(DeviceRegistration { device: entry.device.clone(), key })
    }
}

impl Client for Devices {
    fn add(device: Device) -> Result {
        let (devices, services) = (DEVICES.get()?, Services::get()?);
        let entry = Entry { device: device.clone(), users: RBTree::new() };
        devices.entries.lock().try_create_and_insert(device.id(), entry, GFP_KERNEL)?;
        services.add_device(&device).inspect_err(|_| Self::remove(&device))
    }

    fn remove(device: &Device) {
        let (Ok(devices), Ok(services)) = (DEVICES.get(), Services::get()) else { return };
        let entry = devices.entries.lock().remove(&device.id());
        entry
            .iter()
            .flat_map(|entry| entry.users.values())
            .for_each(|user| user.clone().device_removed());
        services.remove_device(device);
    }

    fn port_changed(device: &Device) {
        let Ok(devices) = DEVICES.get() else { return };
        let entries = devices.entries.lock();
        let users = entries.get(&device.id()).into_iter().flat_map(|entry| entry.users.values());
        users.for_each(|user| user.clone().port_changed());
    }
}

/// A user's registration with a device.
pub(crate) struct DeviceRegistration {
    pub(crate) device: Device,
    key: usize,
}

impl Drop for DeviceRegistration {
    fn drop(&mut self) {
        let Ok(devices) = DEVICES.get() else { return };
        let mut entries = devices.entries.lock();
        let left =
            entries.get_mut(&self.device.id()).and_then(|entry| entry.users.remove(&self.key));
        drop(entries);
        drop(left);
    }
}
