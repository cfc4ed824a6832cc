// SPDX-License-Identifier: GPL-2.0

//! Module parameters that show in sysfs and can be changed there, which `module!`'s cannot.

use super::bindings;
use crate::sys::prelude::*;
use core::sync::atomic::{AtomicU32, Ordering};

/// An `unsigned int` that sysfs may write at any time.
#[repr(transparent)]
pub(crate) struct Parameter(AtomicU32);

impl Parameter {
    pub(crate) const fn new(default: u32) -> Self {
        Self(AtomicU32::new(default))
    }

    pub(crate) fn get(&self) -> u32 {
        self.0.load(Ordering::Relaxed)
    }
}

/// An entry of the `__param` section.
#[repr(transparent)]
pub(crate) struct Entry(bindings::kernel_param);

// SAFETY: Only the kernel reads it, and nothing writes it.
unsafe impl Sync for Entry {}

impl Entry {
    pub(crate) const fn new(name: &'static CStr, value: &'static Parameter) -> Self {
        Self(bindings::kernel_param {
            name: name.to_bytes_with_nul().as_ptr(),
            mod_: super::this_module(),
            ops: &raw const bindings::param_ops_uint,
            perm: 0o644,
            level: -1,
            flags: 0,
            __bindgen_anon_1: bindings::kernel_param__bindgen_ty_1 {
                arg: value.0.as_ptr().cast::<c_void>(),
            },
        })
    }
}

/// Declares parameters. Each one's doc comment is its description in `modinfo`.
macro_rules! parameters {
    ($($(#[doc = $doc:literal])+ $constant:ident: $name:ident = $default:expr;)*) => {$(
        $(#[doc = $doc])+
        pub(crate) static $constant: $crate::sys::param::Parameter =
            $crate::sys::param::Parameter::new($default);

        #[allow(unsafe_code)]
        const _: () = {
            #[link_section = "__param"]
            #[used(compiler)]
            static ENTRY: $crate::sys::param::Entry =
                $crate::sys::param::Entry::new(kernel::c_str!(stringify!($name)), &$constant);

            const INFO: &str = concat!(
                "parmtype=", stringify!($name), ":uint\0parm=", stringify!($name), ":", $($doc,)+ "\0"
            );
            #[link_section = ".modinfo"]
            #[used(compiler)]
            static MODINFO: [u8; INFO.len()] = match INFO.as_bytes().first_chunk() {
                Some(bytes) => *bytes,
                None => [0; INFO.len()],
            };
        };
    )*};
}
pub(crate) use parameters;
