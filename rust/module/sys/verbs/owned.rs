// SPDX-License-Identifier: GPL-2.0

//! Ownership of a verbs object.

use crate::sys::prelude::*;
use core::ptr::NonNull;
use kernel::error::from_err_ptr;

/// Destroys a verbs object.
///
/// # Invariants
///
/// The object is valid, `destroy` is the function for it, and whatever was made on it goes first.
pub(super) struct Owned<T>(NonNull<T>, unsafe extern "C" fn(*mut T));

impl<T> Owned<T> {
    /// # Safety
    ///
    /// `made` is an error pointer or meets the invariants.
    pub(super) unsafe fn new(made: *mut T, destroy: unsafe extern "C" fn(*mut T)) -> Result<Self> {
        Ok(Self(NonNull::new(from_err_ptr(made)?).ok_or(ENOMEM)?, destroy))
    }

    pub(super) fn raw(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: By the invariant.
        unsafe { (self.1)(self.raw()) };
    }
}
