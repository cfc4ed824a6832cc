// SPDX-License-Identifier: GPL-2.0

//! A value that is allocated when it is first needed, and takes one word until then.

use crate::sys::prelude::*;
use core::marker::PhantomData;
use core::ptr;
use core::sync::atomic::{AtomicPtr, Ordering};
use kernel::alloc::Flags;

/// # Invariants
///
/// `value` is null or a pinned box of its own. Once it is not null, only the drop changes it.
pub(crate) struct OnceBox<T: Send + Sync> {
    value: AtomicPtr<T>,
    _owns: PhantomData<Pin<KBox<T>>>,
}

impl<T: Send + Sync> OnceBox<T> {
    pub(crate) const fn new() -> Self {
        Self { value: AtomicPtr::new(ptr::null_mut()), _owns: PhantomData }
    }

    pub(crate) fn get(&self) -> Option<&T> {
        // SAFETY: By the invariant, and the store that this pairs with followed the initialisation.
        unsafe { self.value.load(Ordering::Acquire).as_ref() }
    }

    /// Of two callers that race, one has its value dropped. It sleeps only if `flags` allow that.
    pub(crate) fn get_or_init(&self, value: impl PinInit<T>, flags: Flags) -> Result<&T> {
        if let Some(known) = self.get() {
            return Ok(known);
        }
        let value: Pin<KBox<T>> = KBox::pin_init(value, flags)?;
        // SAFETY: The value is never moved, only dropped in place.
        let value = KBox::into_raw(unsafe { Pin::into_inner_unchecked(value) });
        let (success, failure) = (Ordering::Release, Ordering::Relaxed);
        if self.value.compare_exchange(ptr::null_mut(), value, success, failure).is_err() {
            // SAFETY: It is the box from above, which nobody has seen.
            drop(unsafe { KBox::from_raw(value) });
        }
        self.get().ok_or(ENOMEM)
    }
}

impl<T: Send + Sync> Drop for OnceBox<T> {
    fn drop(&mut self) {
        let value = *self.value.get_mut();
        if !value.is_null() {
            // SAFETY: By the invariant, and no borrow of it is left.
            drop(unsafe { KBox::from_raw(value) });
        }
    }
}
