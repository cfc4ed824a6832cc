// SPDX-License-Identifier: GPL-2.0

//! Listening for a port on every device, including those that are added later.

use super::request::{Gate, ServiceHandler};
use super::Devices;
use crate::base::namespace::Namespace;
use crate::base::stats::Counter;
use crate::protocol::wire::service_id;
use crate::sys::cm::{IbListener, IwarpListener};
use crate::sys::global::{Global, Owner, Ref};
use crate::sys::net::Net;
use crate::sys::pernet::{self, PerNet};
use crate::sys::prelude::*;
use crate::sys::task;
use crate::sys::verbs::Device;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use core::sync::atomic::{AtomicU64, Ordering};
use kernel::rbtree::RBTree;
use kernel::sync::aref::ARef;
use kernel::sync::{new_mutex, Arc, Mutex};

/// Where upgrades are asked for. No program can own it, and an old peer refuses it at once.
pub(crate) const UPGRADE_PORT: u16 = 0;
/// iWARP runs over TCP, and so needs a real port for that. Any user may take it first, and then
/// hears the Hellos, so one is believed only if it was made during our [`PortHold`].
const IWARP_UPGRADE_PORT: u16 = 27027;

/// The port that stands for an SDP port in rdma_cm.
pub(crate) fn transport_port(port: u16) -> u16 {
    if port == UPGRADE_PORT {
        IWARP_UPGRADE_PORT
    } else {
        port
    }
}

/// Since when one namespace's requests for upgrades over iWARP have all come to us.
pub(crate) struct PortHold {
    since: AtomicU64,
    /// Drawn afresh whenever that changes. It is 0 from when any iWARP device goes, since the port
    /// is then free on that one's interface.
    salt: AtomicU64,
}

impl PortHold {
    const NONE: u64 = u64::MAX;
    /// Another socket has the port.
    const TAKEN: u64 = u64::MAX - 1;

    pub(crate) fn of(net: &Net) -> Result<Arc<Self>> {
        pernet::get(net)
    }

    /// What shows that a proof was made during it, for a connection that began at a time in
    /// microseconds. One that is younger than the hold needs none, which is 0.
    pub(crate) fn salt(&self, born: u64) -> Option<u64> {
        match self.since.load(Ordering::SeqCst) {
            Self::NONE | Self::TAKEN => None,
            since if since < born => Some(0),
            _ => Some(self.salt.load(Ordering::SeqCst)).filter(|&salt| salt != 0),
        }
    }

    pub(crate) fn is_taken(&self) -> bool {
        self.since.load(Ordering::SeqCst) == Self::TAKEN
    }
}

pernet::declare_key!(PortHold);

impl PerNet for PortHold {
    fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(
            Self { since: AtomicU64::new(Self::NONE), salt: AtomicU64::new(0) },
            GFP_KERNEL,
        )?)
    }
}

/// A port, and the address of its namespace.
type Key = (u16, usize);

/// The listens for one port of one namespace, whatever addresses its sockets are bound to.
struct Listens {
    net: ARef<Net>,
    hold: Arc<PortHold>,
    port: u16,
    users: usize,
    /// They make listeners whose requests go to the port's handler.
    listen_ib: fn(&Device, u64) -> Result<IbListener>,
    listen_iwarp: fn(&Net, SocketAddr) -> Result<IwarpListener>,
    ib: KVec<IbListener>,
    /// For IPv4 and IPv6. They take a port of rdma_cm's and of TCP's, so they are made only once
    /// there is an iWARP device.
    iwarp: Option<(IwarpListener, Option<IwarpListener>)>,
    /// Whether there is an iWARP card, and this namespace or port may not use it.
    is_barred: bool,
}

impl Listens {
    /// A device that is refused has a listener too, since that verdict can change.
    fn serves_ib(&self) -> bool {
        self.ib.iter().any(|listener| Devices::check(listener.device().id()).is_ok())
    }

    fn set_hold(&self, since: u64) {
        if self.port == UPGRADE_PORT {
            self.hold.salt.store(u64::from_ne_bytes(task::random()) | 1, Ordering::SeqCst);
            self.hold.since.store(since, Ordering::SeqCst);
        }
    }

    /// The hold ends before the port is free.
    fn close_iwarp(&mut self) {
        self.set_hold(PortHold::NONE);
        self.iwarp = None;
    }

    /// Listens on one more device. Whoever has the port of upgrades keeps them from iWARP alone.
    fn extend(&mut self, device: &Device) -> Result {
        match self.listen(device) {
            Ok(()) if device.is_iwarp() && self.iwarp.is_some() => self.set_hold(task::micros()),
            Err(EADDRINUSE) if device.is_iwarp() && self.port == UPGRADE_PORT => {
                self.set_hold(PortHold::TAKEN);
                Namespace::of(&self.net)?.stats.count(Counter::UpgradePortTaken);
            }
            other => return other,
        }
        Ok(())
    }

    /// Tries again for a port that was taken, or that was asked for from another namespace.
    fn retry(&mut self, devices: &[Device]) -> Result {
        if self.port != UPGRADE_PORT || self.iwarp.is_some() {
            return Ok(());
        }
        self.is_barred &= !self.hold.is_taken();
        devices.iter().filter(|device| device.is_iwarp()).try_for_each(|device| self.extend(device))
    }

    fn listen(&mut self, device: &Device) -> Result {
        if device.is_iwarp() && !Devices::may_listen_on_iwarp()? {
            self.close_iwarp();
            return Ok(());
        }
        // A card takes the SYNs for the initial namespace's addresses, and does not ask TCP first.
        let is_taken = || self.iwarp.is_none() && self.net.port_is_tcps(transport_port(self.port));
        if device.is_iwarp_card() && (!self.net.is_initial() || is_taken()) {
            (self.iwarp, self.is_barred) = (None, true);
            return if self.net.is_initial() { Err(EADDRINUSE) } else { Ok(()) };
        }
        // Its sockets would be made in this thread's namespace, and take the port from that one.
        if device.quirks().uses_kernel_tcp && self.port == UPGRADE_PORT && !self.net.is_current() {
            return Ok(());
        }
        if !device.is_iwarp() {
            self.ib.push((self.listen_ib)(device, service_id(self.port))?, GFP_MAYFAIL)?;
        } else if self.iwarp.is_none() && !self.is_barred {
            let listen = |any: IpAddr| {
                (self.listen_iwarp)(&self.net, SocketAddr::new(any, transport_port(self.port)))
            };
            let v4 = listen(Ipv4Addr::UNSPECIFIED.into())?;
            let v6 = match listen(Ipv6Addr::UNSPECIFIED.into()) {
                Err(EAFNOSUPPORT) => None,
                other => Some(other?),
            };
            self.iwarp = Some((v4, v6));
        }
        Ok(())
    }
}

impl Drop for Listens {
    fn drop(&mut self) {
        self.set_hold(PortHold::NONE);
    }
}

struct Table {
    devices: KVec<Device>,
    listens: RBTree<Key, Listens>,
}

/// Listeners are destroyed under this lock, so their callbacks must not take it.
#[pin_data]
pub(crate) struct Services {
    #[pin]
    table: Mutex<Table>,
}

static SERVICES: Global<Services> = Global::new();

impl Services {
    pub(crate) fn init() -> Result<Owner<Self>> {
        SERVICES.init(try_pin_init!(Self { table <- new_mutex!(Table { devices: KVec::new(), listens: RBTree::new() }) }))
    }

    pub(crate) fn get() -> Result<Ref<Self>> {
        SERVICES.get()
    }

    /// Begins each hold anew, before a request can come by an interface on which the port was free.
    pub(crate) fn renew_holds(&self) {
        let table = self.table.lock();
        let held = table.listens.values().filter(|it| it.iwarp.is_some() && !it.hold.is_taken());
        held.for_each(|listens| listens.set_hold(task::micros()));
    }

    pub(crate) fn add_device(&self, device: &Device) -> Result {
        let mut table = self.table.lock();
        table.devices.push(device.clone(), GFP_KERNEL)?;
        for listens in table.listens.values_mut() {
            if let Err(error) = listens.extend(device) {
                pr_notice!(
                    "port {} cannot be reached through a new device: {:?}\n",
                    listens.port,
                    error
                );
            }
        }
        Ok(())
    }

    pub(crate) fn remove_device(&self, device: &Device) {
        let mut table = self.table.lock();
        table.devices.retain(|other| other.id() != device.id());
        let has_iwarp = table.devices.iter().any(Device::is_iwarp);
        for listens in table.listens.values_mut() {
            listens.ib.retain(|listener| listener.device().id() != device.id());
            if device.is_iwarp() {
                listens.hold.salt.store(0, Ordering::SeqCst);
            }
            // rdma_cm gives a new device up, for all its users, if an old listen fails on it.
            if !has_iwarp && listens.iwarp.is_some() {
                listens.close_iwarp();
            }
        }
    }
}

/// Keeps requests for a port coming in.
pub(crate) struct Service {
    key: Key,
    pub(crate) hold: Arc<PortHold>,
}

impl Service {
    /// A port has one handler: [`UPGRADE_PORT`] that of upgrades, and any other the native one.
    pub(crate) fn new<H: ServiceHandler>(net: &Net, port: u16) -> Result<Self> {
        let key = (port, core::ptr::from_ref(net).addr());
        let (services, hold) = (Services::get()?, PortHold::of(net)?);
        let table = &mut *services.table.lock();
        if let Some(listens) = table.listens.get_mut(&key) {
            listens.retry(&table.devices)?;
            listens.users = listens.users.saturating_add(1);
            return Ok(Self { key, hold });
        }
        let mut listens = Listens {
            net: net.into(),
            hold: hold.clone(),
            port,
            users: 1,
            listen_ib: IbListener::new::<Gate<H>>,
            listen_iwarp: IwarpListener::new::<Gate<H>>,
            ib: KVec::new(),
            iwarp: None,
            is_barred: false,
        };
        // A device that cannot listen, such as an iWARP card whose port TCP has, spares the others.
        let mut skipped = Ok(());
        for device in &table.devices {
            match listens.extend(device) {
                Err(ENOMEM) => return Err(ENOMEM),
                result => skipped = skipped.and(result),
            }
        }
        if !listens.serves_ib() && listens.iwarp.is_none() {
            skipped?;
        }
        table.listens.try_create_and_insert(key, listens, GFP_MAYFAIL)?;
        Ok(Self { key, hold })
    }

    /// Whether the port is taken, and there is no device on which that does not matter.
    pub(crate) fn is_unreachable(&self) -> bool {
        let is_so = |listens: &Listens| !listens.serves_ib() && listens.hold.is_taken();
        Services::get()
            .is_ok_and(|services| services.table.lock().listens.get(&self.key).is_some_and(is_so))
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let Ok(services) = Services::get() else { return };
        let mut table = services.table.lock();
        let Some(listens) = table.listens.get_mut(&self.key) else { return };
        listens.users = listens.users.saturating_sub(1);
        if listens.users == 0 {
            table.listens.remove(&self.key);
        }
    }
}
