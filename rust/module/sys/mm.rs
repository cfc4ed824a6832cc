// SPDX-License-Identifier: GPL-2.0

//! Knowing whether a program may have replaced memory since it was pinned.

use super::bindings;
use crate::sys::prelude::*;
use core::ptr::NonNull;
use kernel::error::from_err_ptr;
use kernel::mm::Mm;
use kernel::sync::aref::ARef;
use kernel::sync::Arc;

/// Names the calling task's address space. No other has that name while it has a [`TrackedMm`].
pub(crate) fn current_id() -> u64 {
    current!().mm().map_or(0, |space| space.as_raw().addr() as u64)
}

/// What the calling thread may do with each protection key, which changes no page table.
pub(super) fn protection_keys() -> u64 {
    // SAFETY: It only reads a register.
    unsafe { bindings::sdp_protection_keys() }
}

/// An address space, whose invalidations are counted. An interval notifier would say where they
/// fall, but removing one waits for the program's other threads, which a work item must not.
///
/// # Invariants
///
/// `counts` is a reference of ours, if there is one.
pub(super) struct TrackedMm {
    mm: ARef<Mm>,
    /// `None` if it could not be made. Anything may then have changed at any time.
    counts: Option<NonNull<bindings::sdp_mm_notifier>>,
}

// SAFETY: The counts are atomic, and any thread may give the reference up.
unsafe impl Send for TrackedMm {}
// SAFETY: As above.
unsafe impl Sync for TrackedMm {}

impl TrackedMm {
    /// The calling task's. It waits for that task's other threads.
    pub(super) fn current() -> Result<Arc<Self>> {
        let mm = ARef::from(&**current!().mm().ok_or(EFAULT)?);
        // SAFETY: The task has an address space, and may sleep.
        let counts = unsafe { bindings::sdp_mm_notifier_get() };
        let counts = from_err_ptr(counts).ok().and_then(NonNull::new);
        Ok(Arc::new(Self { mm, counts }, GFP_MAYFAIL)?)
    }

    pub(super) fn is_current(&self) -> bool {
        self.mm.as_raw().addr() as u64 == current_id()
    }

    /// A number that is the same later only if no page has been replaced meanwhile.
    pub(super) fn generation(&self) -> Option<isize> {
        let counts = self.counts?.as_ptr();
        // SAFETY: By the invariant.
        let ended = unsafe { bindings::sdp_mm_notifier_ended(counts) };
        // SAFETY: By the invariant.
        (unsafe { bindings::sdp_mm_notifier_begun(counts) } == ended).then_some(ended)
    }

    /// Has the next invalidation call `unpin` first, under a spin lock. It does not if one has begun
    /// since `generation`, and says which.
    ///
    /// # Safety
    ///
    /// If it returns true, `pins` stays valid, and is left alone, until [`Self::unpark`].
    pub(super) unsafe fn park(&self, pins: *mut bindings::sdp_parked, generation: isize) -> bool {
        self.counts.is_some_and(|counts| {
            // SAFETY: By the invariant, and the caller's promise.
            unsafe { bindings::sdp_mm_notifier_park(counts.as_ptr(), pins, generation) }
        })
    }

    /// When this returns, `unpin` has either finished or will not be called.
    ///
    /// # Safety
    ///
    /// They were parked here.
    pub(super) unsafe fn unpark(&self, pins: *mut bindings::sdp_parked) {
        if let Some(counts) = self.counts {
            // SAFETY: By the invariant, and the caller's promise.
            unsafe { bindings::sdp_mm_notifier_unpark(counts.as_ptr(), pins) };
        }
    }
}

impl Drop for TrackedMm {
    fn drop(&mut self) {
        if let Some(counts) = self.counts {
            // SAFETY: By the invariant.
            unsafe { bindings::sdp_mm_notifier_put(counts.as_ptr()) };
        }
    }
}

/// Has unloading wait for the freeing of what the last [`TrackedMm`] has given up.
pub(crate) struct NotifierBarrier;

impl Drop for NotifierBarrier {
    fn drop(&mut self) {
        // SAFETY: It may be called in any process context.
        unsafe { bindings::sdp_mm_notifier_barrier() };
    }
}
