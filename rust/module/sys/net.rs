// SPDX-License-Identifier: GPL-2.0

//! Network namespaces, their interfaces and their addresses.

use super::bindings;
use crate::sys::prelude::*;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use core::num::{NonZeroU32, NonZeroU64};
use core::ops::RangeInclusive;
use core::ptr::{self, NonNull};
use kernel::sync::aref::{ARef, AlwaysRefCounted};

/// The index of the loopback interface, in every namespace.
pub(crate) const LOOPBACK_INDEX: i32 = 1;

/// The kinds of link that neither encrypt nor encapsulate. A physical one has no kind.
const TRANSPARENT_KINDS: [&str; 13] = [
    "", "vlan", "bond", "team", "bridge", "macvlan", "macvtap", "ipvlan", "ipvtap", "veth",
    "netkit", "ipoib", "dummy",
];

/// For how long an interface does without interrupts after it was polled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Deferral {
    /// `napi_defer_hard_irqs`.
    pub(super) count: NonZeroU32,
    /// `gro_flush_timeout`.
    pub(super) nanos: NonZeroU64,
}

/// The interface that RDMA goes by for some address.
#[derive(Clone, Copy)]
pub(crate) struct Netdev {
    pub(crate) interface: i32,
    /// Whether it is the RDMA port's own, so that RDMA bypasses nothing of what it does.
    pub(crate) is_port: bool,
    pub(crate) deferral: Option<Deferral>,
}

impl Netdev {
    /// # Safety
    ///
    /// The device is registered.
    pub(super) unsafe fn new(
        interface: &Interface,
        device: *mut bindings::ib_device,
        port: u32,
    ) -> Self {
        // SAFETY: The caller vouches for the device, and it checks the port.
        let is_port =
            unsafe { bindings::sdp_ib_device_has_interface(device, port, interface.raw()) };
        Self { interface: interface.index(), is_port, deferral: interface.deferral() }
    }
}

borrowed_type! {
    /// A network namespace.
    ///
    /// # Invariants
    ///
    /// Its reference count is not zero.
    Net = net
}

// SAFETY: A namespace belongs to no thread.
unsafe impl Send for Net {}
// SAFETY: Its methods only read values that others change with `WRITE_ONCE`, or take locks.
unsafe impl Sync for Net {}

// SAFETY: A counted reference keeps the namespace alive.
unsafe impl AlwaysRefCounted for Net {
    fn inc_ref(&self) {
        // SAFETY: The count is not zero.
        unsafe { bindings::sdp_net_get(self.raw()) };
    }

    unsafe fn dec_ref(net: NonNull<Self>) {
        // SAFETY: The caller gives up a reference.
        unsafe { bindings::sdp_net_put(net.as_ptr().cast()) };
    }
}

impl Net {
    accessors! {
        pub(crate) fn is_initial() -> bool = sdp_net_is_initial;
        /// Whether the calling thread is in it.
        pub(crate) fn is_current() -> bool = sdp_net_is_current;
        /// The number by which `/proc/PID/ns/net` names it.
        pub(crate) fn inode() -> u32 = sdp_net_inode;
        /// The sysctl `bindv6only`.
        pub(crate) fn binds_v6_only() -> bool = sdp_net_binds_v6_only;
        /// The sysctls `tcp_keepalive_*`, with times in seconds.
        pub(crate) fn keepalive_idle() -> i32 = sdp_net_keepalive_idle;
        pub(crate) fn keepalive_interval() -> i32 = sdp_net_keepalive_interval;
        pub(crate) fn keepalive_count() -> i32 = sdp_net_keepalive_count;
        pub(crate) fn port_is_reserved(port: u16) -> bool = sdp_net_port_is_reserved;
        /// Whether any TCP socket holds the port.
        pub(crate) fn port_is_tcps(port: u16) -> bool = sdp_net_port_is_tcps;
        /// Whether `ip rule` has ever changed the default rules.
        pub(crate) fn has_routing_rules() -> bool = sdp_net_has_routing_rules;
        /// Whether netfilter has rules for the packets that its sockets send.
        pub(crate) fn filters_output() -> bool = sdp_net_filters_output;
        fn port_is_privileged(port: u16) -> bool = sdp_net_port_is_privileged;
        fn port_range() -> u32 = sdp_net_port_range;
        fn binds_foreign_v4() -> bool = sdp_net_binds_foreign_v4;
        fn binds_foreign_v6() -> bool = sdp_net_binds_foreign_v6;
        fn reaches_v4(interface: i32, from: u32, to: u32) -> bool = sdp_net_reaches_v4;
        pub(super) fn type_of_v4(address: u32) -> u32 = inet_addr_type;
    }

    /// The sysctl `ip_local_port_range`.
    pub(crate) fn ephemeral_ports(&self) -> RangeInclusive<u16> {
        let range = self.port_range();
        range as u16..=(range >> 16) as u16
    }

    /// Whether the calling task may bind a port.
    pub(crate) fn may_bind_port(&self, port: u16) -> bool {
        let capability = bindings::CAP_NET_BIND_SERVICE as c_int;
        port == 0
            || !self.port_is_privileged(port)
            // SAFETY: The namespace is valid, and so is the capability's number.
            || unsafe { bindings::sdp_net_capable(self.raw(), capability) }
    }

    /// Whether an address is one of this namespace's.
    pub(crate) fn has_address(&self, address: IpAddr) -> bool {
        match address {
            IpAddr::V4(address) => self.type_of_v4(raw_v4(address)) == bindings::RTN_LOCAL,
            // SAFETY: The address is readable for the call, and null stands for any device.
            IpAddr::V6(address) => unsafe {
                bindings::ipv6_chk_addr(self.raw(), &raw_v6(address), ptr::null(), 0) != 0
            },
        }
    }

    /// Whether an interface has a route from one address to another, even if another has one too.
    pub(crate) fn reaches(&self, interface: i32, from: IpAddr, to: IpAddr) -> bool {
        match (from, to) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                self.reaches_v4(interface, raw_v4(from), raw_v4(to))
            }
            // SAFETY: The namespace is alive, and the addresses are readable for the call.
            (IpAddr::V6(from), IpAddr::V6(to)) => unsafe {
                bindings::sdp_net_reaches_v6(self.raw(), interface, &raw_v6(from), &raw_v6(to))
            },
            _ => false,
        }
    }

    /// Whether TCP could bind an address without `IP_FREEBIND`.
    pub(crate) fn may_bind_address(&self, address: IpAddr) -> bool {
        let foreign = match address {
            IpAddr::V4(address) => {
                self.binds_foreign_v4() || self.type_of_v4(raw_v4(address)) != bindings::RTN_UNICAST
            }
            IpAddr::V6(_) => self.binds_foreign_v6(),
        };
        foreign || address.is_unspecified() || self.has_address(address)
    }

    /// The first interface whose index is at least this.
    fn interface_from(&self, index: i32) -> Option<Interface> {
        // SAFETY: The namespace is valid. The result is null or a counted reference.
        NonNull::new(unsafe { bindings::sdp_net_next_device(self.raw(), index as usize) })
            .map(Interface)
    }

    pub(crate) fn interface(&self, index: i32) -> Option<Interface> {
        self.interface_from(index).filter(|found| found.index() == index)
    }

    /// The interfaces, in the order of their indices.
    pub(crate) fn interfaces(&self) -> impl Iterator<Item = Interface> + '_ {
        core::iter::successors(self.interface_from(0), |last| {
            self.interface_from(last.index().checked_add(1)?)
        })
    }
}

pub(super) fn raw_v4(address: Ipv4Addr) -> u32 {
    u32::from_ne_bytes(address.octets())
}

pub(super) fn raw_v6(address: Ipv6Addr) -> bindings::in6_addr {
    bindings::in6_addr { in6_u: bindings::in6_addr__bindgen_ty_1 { u6_addr8: address.octets() } }
}

pub(super) fn from_raw_v6(address: &bindings::in6_addr) -> Ipv6Addr {
    // SAFETY: Every member of the union is sixteen plain bytes.
    unsafe { address.in6_u.u6_addr8 }.into()
}

/// A network interface. Holding it delays the interface's removal, so it is held briefly.
///
/// # Invariants
///
/// The pointer is a counted reference.
pub(crate) struct Interface(pub(super) NonNull<bindings::net_device>);

impl Interface {
    pub(super) fn raw(&self) -> *mut bindings::net_device {
        self.0.as_ptr()
    }

    accessors! {
        pub(crate) fn index() -> i32 = sdp_net_device_index;
        /// Whether it is up and has a carrier, and is not the loopback interface.
        pub(crate) fn is_usable() -> bool = sdp_net_device_is_usable;
        /// The index of its VRF, or 0.
        pub(crate) fn master() -> i32 = sdp_net_device_master_index;
        /// Whether its packets are sent to a neighbour's Ethernet address.
        pub(crate) fn has_neighbours() -> bool = sdp_net_device_has_neighbours;
        fn deferral_count() -> u32 = sdp_net_device_deferral_count;
        fn deferral_nanos() -> u64 = sdp_net_device_deferral_nanos;
        fn raw_ipv4() -> u32 = sdp_net_device_ipv4;
        fn raw_net() -> *mut bindings::net = sdp_net_device_net;
    }

    fn deferral(&self) -> Option<Deferral> {
        let count = NonZeroU32::new(self.deferral_count())?;
        Some(Deferral { count, nanos: NonZeroU64::new(self.deferral_nanos())? })
    }

    /// Whether it and all beneath it pass packets on as they are.
    pub(crate) fn is_transparent(&self) -> bool {
        /// # Safety
        ///
        /// The device is valid for the call.
        unsafe extern "C" fn is_opaque(
            device: *mut bindings::net_device,
            _: *mut bindings::netdev_nested_priv,
        ) -> c_int {
            // SAFETY: The caller vouches for it.
            let kind = unsafe { bindings::sdp_net_device_kind(device) };
            // SAFETY: It is a constant of the device's driver.
            let kind = unsafe { CStr::from_char_ptr(kind) }.to_bytes();
            (!TRANSPARENT_KINDS.iter().any(|known| known.as_bytes() == kind)).into()
        }
        // SAFETY: The device is held, and the walk keeps those that it shows.
        unsafe { bindings::sdp_net_device_walk_down(self.raw(), Some(is_opaque)) == 0 }
    }

    /// Its namespace, unless that is being dismantled.
    pub(crate) fn net(&self) -> Option<ARef<Net>> {
        // SAFETY: The helper returns null or a counted reference.
        NonNull::new(self.raw_net()).map(|net| unsafe { ARef::from_raw(net.cast()) })
    }

    /// The IPv4 and IPv6 addresses that it would send from.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        let v4 = Ipv4Addr::from(self.raw_ipv4().to_ne_bytes());
        let (global, mut found) =
            (raw_v6(Ipv6Addr::new(0x2000, 0, 0, 0, 0, 0, 0, 0)), raw_v6(Ipv6Addr::UNSPECIFIED));
        // SAFETY: The device is held, and both addresses are valid for the call.
        unsafe { bindings::sdp_net_device_ipv6(self.raw(), &global, &mut found) };
        [IpAddr::from(v4), from_raw_v6(&found).into()]
            .into_iter()
            .filter(|address| !address.is_unspecified())
    }
}

impl Drop for Interface {
    fn drop(&mut self) {
        // SAFETY: By the invariant.
        unsafe { bindings::sdp_net_device_put(self.raw()) };
    }
}
