// SPDX-License-Identifier: GPL-2.0

//! A value that is read without a lock, and seldom replaced.

use super::bindings;
use crate::sys::prelude::*;
use core::marker::PhantomData;
use core::sync::atomic::{AtomicPtr, Ordering};
use kernel::sync::rcu;

/// # Invariants
///
/// `value` is a box of its own, which is freed no sooner than a grace period after it was replaced.
pub(crate) struct RcuBox<T: Send + Sync> {
    value: AtomicPtr<T>,
    _owns: PhantomData<KBox<T>>,
}

impl<T: Send + Sync> RcuBox<T> {
    pub(crate) fn new(value: KBox<T>) -> Self {
        Self { value: AtomicPtr::new(KBox::into_raw(value)), _owns: PhantomData }
    }

    pub(crate) fn read<'a>(&'a self, _: &'a rcu::Guard) -> &'a T {
        // SAFETY: By the invariant, since the guard holds a grace period off.
        unsafe { &*self.value.load(Ordering::Acquire) }
    }

    /// Returns once nobody reads the former value.
    pub(crate) fn replace(&self, value: KBox<T>) {
        let former = self.value.swap(KBox::into_raw(value), Ordering::AcqRel);
        // SAFETY: It may be called in any process context.
        unsafe { bindings::synchronize_rcu_expedited() };
        // SAFETY: By the invariant. The swap has given it to this call alone.
        drop(unsafe { KBox::from_raw(former) });
    }
}

impl<T: Send + Sync> Drop for RcuBox<T> {
    fn drop(&mut self) {
        // SAFETY: By the invariant, and no borrow of it is left.
        drop(unsafe { KBox::from_raw(*self.value.get_mut()) });
    }
}
