// SPDX-License-Identifier: GPL-2.0

//! The kernel crate's prelude, with the network's error codes, which it lacks before Linux 7.3,
//! and our flags for allocations.

pub(crate) use kernel::prelude::*;

const fn allocation_flags(bits: u32) -> kernel::alloc::Flags {
    // SAFETY: `Flags` is one `u32`, which holds a `gfp_t`. It has no room for anything else, or
    // this would not compile.
    unsafe { core::mem::transmute::<u32, kernel::alloc::Flags>(bits) }
}

/// For all that is charged to a cgroup: it reclaims, but fails rather than have a process killed.
pub(crate) const GFP_MAYFAIL: kernel::alloc::Flags =
    allocation_flags(super::bindings::SDP_GFP_MAYFAIL);

/// The same where nothing may sleep.
pub(crate) const GFP_ATOMIC_ACCOUNT: kernel::alloc::Flags =
    allocation_flags(super::bindings::SDP_GFP_ATOMIC_ACCOUNT);

macro_rules! errors {
    ($($name:ident)*) => {
        $(pub(crate) const $name: Error = {
            let errno = -(kernel::bindings::$name as i32);
            // SAFETY: An `Error` is one `NonZeroI32`, which holds a negated error code. It has no
            // room for anything else, or this would not compile.
            unsafe { core::mem::transmute::<i32, Error>(errno) }
        };)*
    };
}

errors! {
    EADDRINUSE EADDRNOTAVAIL EAFNOSUPPORT EALREADY ECONNABORTED ECONNREFUSED ECONNRESET EHOSTUNREACH
    EINPROGRESS EISCONN ENETRESET ENETUNREACH ENOBUFS ENODATA ENOPROTOOPT ENOTCONN EOPNOTSUPP
    EPROTONOSUPPORT ESHUTDOWN ESOCKTNOSUPPORT
}
