// SPDX-License-Identifier: GPL-2.0

//! Module parameters that show in sysfs and can be changed there, which `module!`'s cannot.

use super::bindings;
use crate::sys::prelude::*;
use core::sync::atomic::{AtomicU32, Ordering};
use kernel::error::{from_result, to_result};

/// An `unsigned int` that sysfs may write at any time.
#[repr(C)]
pub(crate) struct Parameter {
    /// It comes first, where the kernel's `param_get_uint` reads it.
    value: AtomicU32,
    is_valid: fn(u32) -> bool,
}

impl Parameter {
    pub(crate) const fn new(default: u32, is_valid: fn(u32) -> bool) -> Self {
        Self { value: AtomicU32::new(default), is_valid }
    }

    pub(crate) fn get(&self) -> u32 {
        self.value.load(Ordering::Relaxed)
    }

    /// # Safety
    ///
    /// Only the kernel calls this, as `kernel_param_ops::set` of an [`Entry`].
    unsafe extern "C" fn set(text: *const c_char, entry: *const bindings::kernel_param) -> c_int {
        from_result(|| {
            let mut value = 0;
            // SAFETY: The text ends with a NUL, since the operations do not allow it to be absent.
            to_result(unsafe { bindings::kstrtouint(text, 0, &mut value) })?;
            // SAFETY: The entry is static.
            let argument = unsafe { (*entry).__bindgen_anon_1 };
            // SAFETY: This is the member that `Entry::new` has set.
            let argument = unsafe { argument.arg };
            // SAFETY: It has made that a pointer to a static `Parameter`.
            let this = unsafe { &*argument.cast::<Self>() };
            (this.is_valid)(value)
                .then(|| this.value.store(value, Ordering::Relaxed))
                .ok_or(EINVAL)?;
            Ok(0)
        })
    }
}

static OPERATIONS: bindings::kernel_param_ops = bindings::kernel_param_ops {
    flags: 0,
    set: Some(Parameter::set),
    get: Some(bindings::param_get_uint),
    free: None,
};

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
            ops: &OPERATIONS,
            perm: 0o644,
            level: -1,
            flags: 0,
            __bindgen_anon_1: bindings::kernel_param__bindgen_ty_1 {
                arg: core::ptr::from_ref(value).cast_mut().cast::<c_void>(),
            },
        })
    }
}

/// Declares parameters, each with its default and the values that it takes. Its doc comment is its
/// description in `modinfo`.
macro_rules! parameters {
    ($($(#[doc = $doc:literal])+ $constant:ident: $name:ident = $default:literal in ($valid:pat);)*) => {$(
        $(#[doc = $doc])+
        pub(crate) static $constant: $crate::sys::param::Parameter =
            $crate::sys::param::Parameter::new($default, |value| matches!(value, $valid));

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
