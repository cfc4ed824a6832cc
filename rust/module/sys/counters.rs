// SPDX-License-Identifier: GPL-2.0

//! Counters that CPUs do not share.

use super::bindings;
use crate::sys::prelude::*;
use core::ptr::NonNull;

/// `N` counters on each CPU. An index beyond them counts nothing.
///
/// # Invariants
///
/// The pointer is a per-CPU one, to `N` values.
pub(crate) struct PerCpu<const N: usize>(NonNull<u64>);

// SAFETY: Each CPU writes only its own values, with operations that interrupts cannot split.
unsafe impl<const N: usize> Send for PerCpu<N> {}
// SAFETY: As above.
unsafe impl<const N: usize> Sync for PerCpu<N> {}

impl<const N: usize> PerCpu<N> {
    pub(crate) fn new() -> Result<Self> {
        // SAFETY: It may be called in any process context.
        NonNull::new(unsafe { bindings::sdp_counters_alloc(N) }).map(Self).ok_or(ENOMEM)
    }

    /// Adds, wrapping. It may be called in any context.
    pub(crate) fn add(&self, index: usize, value: u64) {
        if index < N {
            // SAFETY: The index is within the allocation.
            unsafe { bindings::sdp_counter_add(self.0.as_ptr().wrapping_add(index), value) };
        }
    }

    pub(crate) fn sum(&self, index: usize) -> u64 {
        if index >= N {
            return 0;
        }
        // SAFETY: The index is within the allocation.
        unsafe { bindings::sdp_counter_sum(self.0.as_ptr().wrapping_add(index)) }
    }
}

impl<const N: usize> Drop for PerCpu<N> {
    fn drop(&mut self) {
        // SAFETY: The pointer is from `new`.
        unsafe { bindings::sdp_counters_free(self.0.as_ptr()) };
    }
}
