// SPDX-License-Identifier: GPL-2.0

//! The kernel crate's prelude, with the network's error codes, which it lacks before Linux 7.3.

pub(crate) use kernel::prelude::*;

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
    EPROTONOSUPPORT ESOCKTNOSUPPORT
}
