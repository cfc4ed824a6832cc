// SPDX-License-Identifier: GPL-2.0

//! Statics that are made when the module loads.

use crate::sys::prelude::*;
use core::ptr;
use core::sync::atomic::{AtomicPtr, Ordering};

/// A value that every callback can reach, from when the module makes it until it unloads.
pub(crate) struct Global<T>(AtomicPtr<T>);

/// Keeps a [`Global`] alive. The module drops it only after everything that could run its code.
pub(crate) struct Owner<T: 'static>(&'static Global<T>);

impl<T: Send + Sync> Global<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub(crate) fn init(&'static self, value: impl PinInit<T, Error>) -> Result<Owner<T>> {
        let value: Pin<KBox<T>> = KBox::pin_init(value, GFP_KERNEL)?;
        // SAFETY: The value is never moved, only dropped in place by `Owner`.
        let value = unsafe { Pin::into_inner_unchecked(value) };
        self.0.store(KBox::into_raw(value), Ordering::Release);
        Ok(Owner(self))
    }

    /// Fails only before the module has loaded.
    pub(crate) fn get(&self) -> Result<&T> {
        // SAFETY: The pointer is null or from `init`, and by the order of `Sdp`'s fields `Owner`
        // outlives every caller.
        unsafe { self.0.load(Ordering::Acquire).as_ref() }.ok_or(ENODEV)
    }
}

impl<T> Drop for Owner<T> {
    fn drop(&mut self) {
        // SAFETY: The pointer is from `init`, and nothing can use it any more.
        drop(unsafe { KBox::from_raw(self.0 .0.swap(ptr::null_mut(), Ordering::AcqRel)) });
    }
}
