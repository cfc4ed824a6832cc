// SPDX-License-Identifier: GPL-2.0

//! Charging memory to a socket's cgroup from any thread.

use super::bindings;

/// A memory cgroup.
///
/// # Invariants
///
/// The pointer is null, or a counted reference.
pub(crate) struct Cgroup(*mut bindings::mem_cgroup);

// SAFETY: A cgroup may be used and released on any thread.
unsafe impl Send for Cgroup {}
// SAFETY: As above.
unsafe impl Sync for Cgroup {}

impl Cgroup {
    /// The calling task's.
    pub(crate) fn current() -> Self {
        // SAFETY: It may be called in any process context.
        Self(unsafe { bindings::sdp_current_memcg() })
    }

    /// Charges to this cgroup what `allocate` allocates with `GFP_KERNEL_ACCOUNT`.
    pub(crate) fn charge<T>(&self, allocate: impl FnOnce() -> T) -> T {
        // SAFETY: `self` keeps the cgroup alive until it is taken back below.
        let outer = unsafe { bindings::sdp_set_active_memcg(self.0) };
        let result = allocate();
        // SAFETY: Whoever set the outer one keeps it alive.
        unsafe { bindings::sdp_set_active_memcg(outer) };
        result
    }
}

impl Clone for Cgroup {
    fn clone(&self) -> Self {
        // SAFETY: By the invariant; it takes null.
        Self(unsafe { bindings::sdp_memcg_get(self.0) })
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // SAFETY: By the invariant; it takes null.
        unsafe { bindings::sdp_memcg_put(self.0) };
    }
}
