// SPDX-License-Identifier: GPL-2.0

//! Charging memory to a socket's cgroup from any thread.

use super::bindings;
use kernel::prelude::*;
use kernel::sync::Arc;

/// # Invariants
///
/// The pointer is null, or a counted reference.
struct Reference(*mut bindings::mem_cgroup);

// SAFETY: A cgroup may be used and released on any thread.
unsafe impl Send for Reference {}
// SAFETY: As above.
unsafe impl Sync for Reference {}

impl Drop for Reference {
    fn drop(&mut self) {
        // SAFETY: By the invariant; it takes null.
        unsafe { bindings::sdp_memcg_put(self.0) };
    }
}

/// A memory cgroup.
#[derive(Clone)]
pub(crate) struct Cgroup(Arc<Reference>);

impl Cgroup {
    /// The calling task's.
    pub(crate) fn current() -> Result<Self> {
        // SAFETY: It may be called in any process context.
        let reference = Reference(unsafe { bindings::sdp_current_memcg() });
        Ok(Self(Arc::new(reference, GFP_KERNEL_ACCOUNT)?))
    }

    /// Charges to this cgroup what `allocate` allocates with `GFP_KERNEL_ACCOUNT`.
    pub(crate) fn charge<T>(&self, allocate: impl FnOnce() -> T) -> T {
        // SAFETY: `self` keeps the cgroup alive until it is taken back below.
        let outer = unsafe { bindings::sdp_set_active_memcg(self.0 .0) };
        let result = allocate();
        // SAFETY: Whoever set the outer one keeps it alive.
        unsafe { bindings::sdp_set_active_memcg(outer) };
        result
    }
}
