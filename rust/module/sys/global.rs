// SPDX-License-Identifier: GPL-2.0

//! Statics that are made when the module loads.

use super::task;
use crate::sys::prelude::*;
use core::ops::Deref;
use core::ptr;
use core::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::SeqCst};

const POLL_MICROS: u64 = 1000;

/// A value that every callback can reach, for as long as its [`Owner`] lives.
///
/// # Invariants
///
/// `value` is null or a pinned box, which is freed only after it has been taken out and `readers`
/// has then been 0.
pub(crate) struct Global<T> {
    value: AtomicPtr<T>,
    readers: AtomicUsize,
}

/// Keeps a [`Global`]'s value alive. Dropping it waits for every [`Ref`].
pub(crate) struct Owner<T: 'static>(&'static Global<T>);

/// A borrow of a [`Global`]'s value.
///
/// # Invariants
///
/// `value` was read from `global` while this was counted among its readers.
pub(crate) struct Ref<T: 'static> {
    global: &'static Global<T>,
    value: *const T,
}

impl<T: Send + Sync> Global<T> {
    pub(crate) const fn new() -> Self {
        Self { value: AtomicPtr::new(ptr::null_mut()), readers: AtomicUsize::new(0) }
    }

    /// Fails if it has a value already.
    pub(crate) fn init(&'static self, value: impl PinInit<T, Error>) -> Result<Owner<T>> {
        let value: Pin<KBox<T>> = KBox::pin_init(value, GFP_KERNEL)?;
        // SAFETY: The value is never moved, only dropped in place.
        let value = KBox::into_raw(unsafe { Pin::into_inner_unchecked(value) });
        if self.value.compare_exchange(ptr::null_mut(), value, SeqCst, SeqCst).is_err() {
            // SAFETY: It is the box from above, which nobody has seen.
            drop(unsafe { KBox::from_raw(value) });
            return Err(EBUSY);
        }
        Ok(Owner(self))
    }

    /// Fails while it has no [`Owner`].
    pub(crate) fn get(&'static self) -> Result<Ref<T>> {
        self.readers.fetch_add(1, SeqCst);
        Some(Ref { global: self, value: self.value.load(SeqCst) })
            .filter(|reader| !reader.value.is_null())
            .ok_or(ENODEV)
    }
}

impl<T> Deref for Ref<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: `get` returns none that is null, and by the invariants the value is not freed.
        unsafe { &*self.value }
    }
}

impl<T> Drop for Ref<T> {
    fn drop(&mut self) {
        self.global.readers.fetch_sub(1, SeqCst);
    }
}

impl<T> Drop for Owner<T> {
    fn drop(&mut self) {
        let value = self.0.value.swap(ptr::null_mut(), SeqCst);
        while self.0.readers.load(SeqCst) != 0 {
            task::pause(POLL_MICROS);
        }
        // SAFETY: It is the box from `init`. Earlier readers have left, and later ones found null.
        drop(unsafe { KBox::from_raw(value) });
    }
}
