// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers over the kernel. All of the module's unsafe code is here.
//!
//! The files of this folder import none of its subfolders. `socket` and `verbs` import only these
//! files, and `cm` imports `verbs` too.
//!
//! The wrappers rely on one thing that types cannot enforce, since it is about the module's own
//! code going away. The registrations and the common queue are dropped only when the module
//! unloads, the queue after all that can schedule work on it, and no timer is then set.

#![allow(unsafe_code)]
#![deny(clippy::multiple_unsafe_ops_per_block)]

#[allow(clippy::all, clippy::pedantic, clippy::restriction, clippy::nursery, warnings)]
#[allow(unsafe_op_in_unsafe_fn)]
mod bindings {
    include!(env!("SDP_BINDINGS"));
}

/// Declares a Rust type for a C object that is only ever borrowed.
macro_rules! borrowed_type {
    ($(#[$doc:meta])* $name:ident = $c:ident) => {
        $(#[$doc])*
        #[repr(transparent)]
        pub(crate) struct $name(kernel::types::Opaque<bindings::$c>);

        impl $name {
            /// # Safety
            ///
            /// `pointer` must be valid, and the type's invariants hold, for `'a`.
            pub(in crate::sys) unsafe fn from_raw<'a>(pointer: *const bindings::$c) -> &'a Self {
                // SAFETY: The type is transparent, and the caller vouches for the pointer.
                unsafe { &*pointer.cast() }
            }

            pub(in crate::sys) fn raw(&self) -> *mut bindings::$c {
                self.0.get()
            }
        }
    };
}

/// Declares methods that pass `self.raw()` and plain values to a C function which is safe to call,
/// from any thread, with any such values, on any valid object.
macro_rules! accessors {
    ($($(#[$doc:meta])* $vis:vis fn $name:ident($($arg:ident: $ty:ty),*) $(-> $ret:ty)? = $c:ident;)*) => {
        $(
            $(#[$doc])*
            $vis fn $name(&self, $($arg: $ty),*) $(-> $ret)? {
                // SAFETY: The object is valid while it is borrowed, which is all that the
                // functions listed in this macro need.
                unsafe { bindings::$c(self.raw(), $($arg),*) }
            }
        )*
    };
}

pub(crate) mod address;
pub(crate) mod cm;
pub(crate) mod counters;
pub(crate) mod global;
pub(crate) mod hash;
pub(crate) mod memcg;
pub(crate) mod mm;
pub(crate) mod net;
mod notification;
pub(crate) mod once_box;
pub(crate) mod pages;
pub(crate) mod param;
pub(crate) mod pernet;
pub(crate) mod prelude;
pub(crate) mod proc_file;
pub(crate) mod rcu_box;
pub(crate) mod socket;
pub(crate) mod task;
pub(crate) mod trace;
pub(crate) mod verbs;
pub(crate) mod work;

use core::sync::atomic::{AtomicBool, Ordering};
use prelude::{Result, EBUSY};

/// The numbers that programs use, from the kernel's headers and from ours.
pub(crate) mod abi {
    pub(crate) use super::bindings::{
        tcp_info, AF_INET, AF_INET6, AF_INET6_SDP, AF_INET_SDP, AF_UNSPEC, IPPROTO_TCP,
        IPPROTO_UDP, IPV6_ADDRFORM, IPV6_ADD_MEMBERSHIP, IPV6_FLOWLABEL_MGR, IPV6_FREEBIND,
        IPV6_IPSEC_POLICY, IPV6_JOIN_ANYCAST, IPV6_MTU, IPV6_PKTINFO, IPV6_RECVERR,
        IPV6_RECVPATHMTU, IPV6_TCLASS, IPV6_UNICAST_IF, IPV6_V6ONLY, IPV6_XFRM_POLICY,
        IP_ADD_MEMBERSHIP, IP_ADD_SOURCE_MEMBERSHIP, IP_BIND_ADDRESS_NO_PORT, IP_FREEBIND,
        IP_IPSEC_POLICY, IP_MTU, IP_PKTINFO, IP_RECVERR, IP_TOS, IP_UNICAST_IF, IP_XFRM_POLICY,
        MCAST_JOIN_GROUP, MCAST_JOIN_SOURCE_GROUP, MSG_CTRUNC, MSG_DONTROUTE, MSG_DONTWAIT,
        MSG_ERRQUEUE, MSG_FASTOPEN, MSG_MORE, MSG_NOSIGNAL, MSG_OOB, MSG_PEEK, MSG_PROBE,
        MSG_TRUNC, MSG_WAITALL, MSG_ZEROCOPY, SDP_IOC_MAP, SDP_IOC_UNMAP, SDP_IOC_WRITE,
        SDP_IOMAP_WRITE, SDP_LAST_BIND_ERR, SDP_MODE, SDP_MODE_AUTO, SDP_MODE_BOTH,
        SDP_MODE_NATIVE, SDP_MODE_STRICT, SDP_MODE_TCP, SDP_MOVE, SDP_REASON_CLOSING,
        SDP_REASON_DEVICE_FAILED, SDP_REASON_DIRECT_READER, SDP_REASON_DISABLED,
        SDP_REASON_DIVERTED, SDP_REASON_DRAINED, SDP_REASON_IDLE, SDP_REASON_LINK_FAILED,
        SDP_REASON_LINK_STALLED, SDP_REASON_LOOPBACK, SDP_REASON_NONE, SDP_REASON_NO_DEVICE,
        SDP_REASON_NO_RESOURCES, SDP_REASON_PEER_LEFT, SDP_REASON_PEER_REFUSED,
        SDP_REASON_PEER_REMEMBERED, SDP_REASON_PEER_SILENT, SDP_REASON_PEER_WITHOUT_SDP,
        SDP_REASON_PENDING, SDP_REASON_PORT_TAKEN, SDP_REASON_PROBE_FAILED, SDP_REASON_REQUESTED,
        SDP_REASON_SECURED, SDP_REASON_SOCKET_OPTION, SDP_REASON_TCP_SILENT, SDP_REASON_UNASKED,
        SDP_REASON_UNRESOLVED, SDP_REASON_YOUNG, SDP_STATUS, SDP_TRANSPORT_NATIVE,
        SDP_TRANSPORT_TCP, SDP_TRANSPORT_UPGRADED, SDP_ZCOPY_THRESH, SDP_ZCOPY_THRESH_MAX,
        SDP_ZCOPY_THRESH_MIN, SIOCATMARK, SIOCGIFADDR, SIOCGIFBRDADDR, SIOCGIFDSTADDR,
        SIOCGIFNETMASK, SIOCINQ, SIOCOUTQ, SIOCOUTQNSD, SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_TCP,
        SOL_TLS, SOL_UDP, SO_ATTACH_BPF, SO_ATTACH_FILTER, SO_ATTACH_REUSEPORT_CBPF,
        SO_ATTACH_REUSEPORT_EBPF, SO_BINDTODEVICE, SO_BINDTOIFINDEX, SO_DONTROUTE, SO_KEEPALIVE,
        SO_MARK, SO_RCVLOWAT, SO_REUSEPORT, SO_ZEROCOPY, TCP_CONGESTION, TCP_CORK,
        TCP_DEFER_ACCEPT, TCP_FASTOPEN, TCP_FASTOPEN_CONNECT, TCP_INFO, TCP_INQ, TCP_KEEPCNT,
        TCP_KEEPIDLE, TCP_KEEPINTVL, TCP_MAXSEG, TCP_NODELAY, TCP_NOTSENT_LOWAT, TCP_QUICKACK,
        TCP_SYNCNT, TCP_ULP, TCP_USER_TIMEOUT, TCP_ZEROCOPY_RECEIVE, TLS_RX, TLS_TX, UDP_CORK,
        UDP_ENCAP, UDP_GRO, UDP_SEGMENT,
    };
}

/// This module, as the owner of tables of operations.
const fn this_module() -> *mut bindings::module {
    // Linux 7.2 and 7.3 offer it to Rust under different names, but C's is the same in both.
    extern "C" {
        static mut __this_module: bindings::module;
    }
    &raw mut __this_module
}

/// Guards a registration whose callbacks find it in a static, so that there is never a second.
struct Once(AtomicBool);

impl Once {
    const fn new() -> Self {
        Self(AtomicBool::new(false))
    }

    fn claim(&self) -> Result {
        (!self.0.swap(true, Ordering::Relaxed)).then_some(()).ok_or(EBUSY)
    }
}

/// Keeps the module from being unloaded.
pub(crate) struct ModuleHold(());

impl ModuleHold {
    /// Fails if it is being unloaded already.
    pub(crate) fn new() -> Option<Self> {
        // SAFETY: The module is in memory, since this is its code.
        unsafe { bindings::sdp_module_try_get(this_module()) }.then(|| Self(()))
    }
}

impl Drop for ModuleHold {
    fn drop(&mut self) {
        // SAFETY: `new` took this reference. Whoever drops it is a call that holds another, or a
        // work item, for which unloading waits.
        unsafe { bindings::sdp_module_put(this_module()) };
    }
}

/// A C structure with every field zero or null.
///
/// # Safety
///
/// That must be a valid `T`.
const unsafe fn zeroed<T>() -> T {
    // SAFETY: The caller vouches for it.
    unsafe { core::mem::MaybeUninit::zeroed().assume_init() }
}
