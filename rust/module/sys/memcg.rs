// SPDX-License-Identifier: GPL-2.0

//! Memory cgroups: charging a socket's from any thread, and how much room one has.

use super::bindings;
use kernel::page::PAGE_SIZE;

/// The most cgroups whose page cache is counted for one limit.
const MAX_DESCENDANTS: u32 = 1024;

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

    /// This one, or the calling task's in place of null.
    ///
    /// # Safety
    ///
    /// The pointer is null, or valid for the call.
    pub(super) unsafe fn or_current(raw: *mut bindings::mem_cgroup) -> Self {
        if raw.is_null() {
            return Self::current();
        }
        // SAFETY: The caller vouches for it.
        Self(unsafe { bindings::sdp_memcg_get(raw) })
    }

    /// A number that no other has while this is held.
    pub(crate) fn id(&self) -> usize {
        self.0.addr()
    }

    /// It and its ancestors, each with its limit in pages.
    fn limits(&self) -> impl Iterator<Item = (*mut bindings::mem_cgroup, usize)> + '_ {
        let known = |cgroup: *mut bindings::mem_cgroup| (!cgroup.is_null()).then_some(cgroup);
        // SAFETY: A cgroup holds its parent, so `self` holds them all.
        let parent = move |&cgroup: &_| known(unsafe { bindings::sdp_memcg_parent(cgroup) });
        core::iter::successors(known(self.0), parent)
            // SAFETY: As above.
            .map(|cgroup| (cgroup, unsafe { bindings::sdp_memcg_limit(cgroup) }))
    }

    /// The [`Self::id`] of the outermost among it and its ancestors that has the lowest limit.
    pub(crate) fn limiter(&self) -> usize {
        let lowest =
            self.limits().reduce(|inner, outer| if inner.1 < outer.1 { inner } else { outer });
        lowest.map_or(0, |(cgroup, _)| cgroup.addr())
    }

    /// The bytes that its programs could still allocate, if the page cache gave way.
    pub(crate) fn room(&self) -> usize {
        // SAFETY: It only reads counters.
        let host = unsafe { bindings::si_mem_available() }.max(0) as usize;
        let pages = self.limits().fold(host, |room, (cgroup, limit)| {
            // SAFETY: `self` holds it.
            let free = limit.saturating_sub(unsafe { bindings::sdp_memcg_usage(cgroup) });
            // SAFETY: As above.
            let cache = || unsafe { bindings::sdp_memcg_cache(cgroup, MAX_DESCENDANTS) };
            if free >= room {
                room
            } else {
                room.min(free.saturating_add(cache())).min(limit)
            }
        });
        pages.saturating_mul(PAGE_SIZE)
    }

    /// Charges to this cgroup what `allocate` allocates with an accounted flag.
    pub(crate) fn charge<T>(&self, allocate: impl FnOnce() -> T) -> T {
        // SAFETY: `self` keeps the cgroup alive until it is taken back below.
        let outer = unsafe { bindings::sdp_set_active_memcg(self.0) };
        let result = allocate();
        // SAFETY: Whoever set the outer one keeps it alive.
        unsafe { bindings::sdp_set_active_memcg(outer) };
        // SAFETY: It only writes a field of the current task's.
        unsafe { bindings::sdp_clear_worker_over_high() };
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
