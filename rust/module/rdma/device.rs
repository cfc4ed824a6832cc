// SPDX-License-Identifier: GPL-2.0

//! The RDMA devices that are present, and the connections and datagram sockets on each.

use super::drain::Drain;
use super::health::{Fault, Health};
use super::Services;
use crate::base::params;
use crate::sys::global::{Global, Owner};
use crate::sys::prelude::*;
use crate::sys::verbs::{Client, Device, DeviceEvent, DeviceName};
use core::net::IpAddr;
use core::sync::atomic::{AtomicBool, Ordering};
use kernel::rbtree::RBTree;
use kernel::sync::{new_mutex, Arc, Mutex};

/// What has objects on a device, and must be told to destroy them if that goes away.
pub(crate) trait DeviceUser: Send + Sync {
    /// It may only record and wake.
    fn device_removed(self: Arc<Self>);

    /// It too may only record and wake.
    fn device_event(self: Arc<Self>, event: DeviceEvent);

    /// The device is taken out of service. It too may only record and wake.
    fn device_drained(self: Arc<Self>) {}
}

fn is_unsafe_to_listen(device: &Device) -> bool {
    device.quirks().frees_listener && params::TRUST_SOFT_IWARP.get() == 0
}

/// Why a device is not used, if it is not.
fn refusal(device: &Device) -> Option<&'static str> {
    let is_exposed = device.quirks().exposes_kernel_memory && params::TRUST_HFI1.get() == 0;
    (device.refusal())
        .or(is_exposed.then_some("exposes_kernel_memory"))
        .or(is_unsafe_to_listen(device).then_some("peer_can_crash_kernel"))
}

/// Whether connections on a device may use zero copy.
pub(super) fn can_register(device: &Device) -> bool {
    device.registration_pages() > 0 && params::REGISTRATIONS.get() > 0
}

/// Whether zero copy may use RDMA Reads there, and not only Writes.
pub(super) fn can_read(device: &Device) -> bool {
    !device.quirks().warns_on_disturbed_reads || params::SOFT_ROCE_READS.get() != 0
}

struct Entry {
    device: Device,
    users: RBTree<usize, Arc<dyn DeviceUser>>,
    health: Health,
}

/// A device, as `/proc/net/sdp_devices` shows it.
pub(crate) struct DeviceRow {
    pub(crate) name: DeviceName,
    pub(crate) is_drained: bool,
    /// `None` for a name that is drained or resumed, and that no device has now.
    pub(crate) health: Option<Health>,
    /// Why it is not used, if it is not.
    pub(crate) refusal: Option<&'static str>,
    pub(crate) has_zero_copy: bool,
    pub(crate) has_reads: bool,
}

struct Table {
    entries: RBTree<usize, Entry>,
    drain: Drain,
}

/// The connection managers' callbacks take this lock, so nothing that waits is done under it.
#[pin_data]
pub(crate) struct Devices {
    #[pin]
    table: Mutex<Table>,
    /// Whether any device can be out of service. It spares busy streams the lock.
    may_be_drained: AtomicBool,
}

static DEVICES: Global<Devices> = Global::new();

impl Devices {
    pub(crate) fn init() -> Result<Owner<Self>> {
        let table = Table { entries: RBTree::new(), drain: Drain::default() };
        DEVICES.init(try_pin_init!(Self {
            table <- new_mutex!(table),
            may_be_drained: AtomicBool::new(false),
        }))
    }

    fn with<T>(id: usize, look: impl FnOnce(&mut Entry, &Drain) -> T) -> Result<T> {
        let devices = DEVICES.get()?;
        let table = &mut *devices.table.lock();
        Ok(look(table.entries.get_mut(&id).ok_or(ENODEV)?, &table.drain))
    }

    /// Fails with `ENODEV` unless a device is present, and fit for use.
    pub(crate) fn check(id: usize) -> Result {
        Self::with(id, |entry, _| refusal(&entry.device))?.map_or(Ok(()), |_| Err(ENODEV))
    }

    /// One listener serves all iWARP devices, so there may be none while any of them is unsafe.
    pub(super) fn may_listen_on_iwarp() -> Result<bool> {
        let devices = DEVICES.get()?;
        let is_unsafe = |entry: &Entry| is_unsafe_to_listen(&entry.device);
        let has_unsafe = devices.table.lock().entries.values().any(is_unsafe);
        Ok(!has_unsafe)
    }

    /// Registers a user of a device, so that it is told if that goes away. A device that is out of
    /// service refuses with `ESHUTDOWN` one for which it `is_optional`.
    pub(crate) fn join(
        id: usize,
        user: Arc<dyn DeviceUser>,
        is_optional: bool,
    ) -> Result<DeviceRegistration> {
        let key = Arc::as_ptr(&user).addr();
        Self::with(id, |entry, drain| {
            if refusal(&entry.device).is_some() {
                return Err(ENODEV);
            }
            if is_optional && drain.has(&entry.device) {
                return Err(ESHUTDOWN);
            }
            // It is not charged, since a cgroup could then keep this lock waiting.
            entry.users.try_create_and_insert(key, user.clone(), GFP_KERNEL)?;
            entry.health.joined();
            Ok(DeviceRegistration { device: entry.device.clone(), key })
        })?
    }

    pub(crate) fn name(id: usize) -> Option<DeviceName> {
        Self::with(id, |entry, _| entry.device.name()).ok()
    }

    pub(crate) fn is_drained(id: usize) -> bool {
        DEVICES.get().is_ok_and(|devices| devices.may_be_drained.load(Ordering::Relaxed))
            && Self::with(id, |entry, drain| drain.has(&entry.device)) == Ok(true)
    }

    /// Takes a device, or all, out of service or back into it.
    pub(crate) fn set_drained(name: Option<DeviceName>, is_drained: bool) -> Result {
        let devices = DEVICES.get()?;
        let table = &mut *devices.table.lock();
        table.drain.set(name, is_drained)?;
        devices.may_be_drained.store(!table.drain.is_empty(), Ordering::Relaxed);
        let drained = table.entries.values().filter(|it| is_drained && table.drain.has(&it.device));
        drained.flat_map(|it| it.users.values()).for_each(|user| user.clone().device_drained());
        Ok(())
    }

    /// Counts a failure of a connection with a peer, and may log it.
    pub(crate) fn note_fault(id: usize, peer: IpAddr, fault: Fault) {
        let _ = Self::with(id, |entry, _| entry.health.note(&entry.device, peer, fault));
    }

    /// Visits every device. Returns whether any other would be out of service.
    pub(crate) fn each_row(mut visit: impl FnMut(DeviceRow)) -> Result<bool> {
        let devices = DEVICES.get()?;
        let Table { entries, drain } = &*devices.table.lock();
        for Entry { device, health, .. } in entries.values() {
            visit(DeviceRow {
                name: device.name(),
                is_drained: drain.has(device),
                health: Some(*health),
                refusal: refusal(device),
                has_zero_copy: can_register(device),
                has_reads: can_read(device),
            });
        }
        let is_absent = |name: &&DeviceName| entries.values().all(|it| it.device.name() != **name);
        for &name in drain.exceptions().iter().filter(is_absent) {
            let is_drained = !drain.is_default();
            visit(DeviceRow {
                name,
                is_drained,
                health: None,
                refusal: None,
                has_zero_copy: false,
                has_reads: false,
            });
        }
        Ok(drain.is_default())
    }
}

impl Client for Devices {
    fn add(device: Device) -> Result {
        let (devices, services) = (DEVICES.get()?, Services::get()?);
        let (users, health) = (RBTree::new(), Health::default());
        let entry = Entry { device: device.clone(), users, health };
        if device.is_iwarp() {
            services.renew_holds();
        }
        devices.table.lock().entries.try_create_and_insert(device.id(), entry, GFP_KERNEL)?;
        if let Some(refusal) = refusal(&device) {
            pr_notice!("{}\n", format_args!("{}: not used: {refusal}", device.name()));
        }
        services.add_device(&device).inspect_err(|_| Self::remove(&device))
    }

    fn remove(device: &Device) {
        let (Ok(devices), Ok(services)) = (DEVICES.get(), Services::get()) else { return };
        let entry = devices.table.lock().entries.remove(&device.id());
        if let Some(Entry { users, health, .. }) = entry.filter(|it| it.health.users > 0) {
            health.note_removal(device);
            users.values().for_each(|user| user.clone().device_removed());
        }
        services.remove_device(device);
    }

    fn event(device: &Device, event: DeviceEvent) {
        let _ = Self::with(device.id(), |entry, _| {
            entry.users.values().for_each(|user| user.clone().device_event(event))
        });
    }
}

/// A user's registration with a device.
pub(crate) struct DeviceRegistration {
    pub(crate) device: Device,
    key: usize,
}

impl Drop for DeviceRegistration {
    fn drop(&mut self) {
        // The user is dropped outside the lock.
        let _left = Devices::with(self.device.id(), |entry, _| {
            entry.users.remove(&self.key).inspect(|_| entry.health.left())
        });
    }
}
