// SPDX-License-Identifier: GPL-2.0

//! Knowing whether a program may have replaced memory since it was pinned.

use super::bindings;
use crate::sys::prelude::*;
use core::ptr::NonNull;
use kernel::error::from_err_ptr;
use kernel::mm::Mm;
use kernel::sync::aref::ARef;
use kernel::sync::Arc;

/// Names the calling task's address space. No other has that name while it has a [`Space`].
pub(crate) fn current_id() -> u64 {
    current!().mm().map_or(0, |space| space.as_raw().addr() as u64)
}

/// An address space, whose invalidations are counted. An interval notifier would say where they
/// fall, but removing one waits for the program's other threads, which a work item must not.
///
/// # Invariants
///
/// `counts` is a reference of ours, if there is one.
pub(super) struct Space {
    mm: ARef<Mm>,
    /// `None` if it could not be made. Anything may then have changed at any time.
    counts: Option<NonNull<bindings::sdp_space>>,
}

// SAFETY: The counts are atomic, and any thread may give the reference up.
unsafe impl Send for Space {}
// SAFETY: As above.
unsafe impl Sync for Space {}

impl Space {
    /// The calling task's. It waits for that task's other threads.
    pub(super) fn current() -> Result<Arc<Self>> {
        let mm = ARef::from(&**current!().mm().ok_or(EFAULT)?);
        // SAFETY: The task has an address space, and may sleep.
        let counts = from_err_ptr(unsafe { bindings::sdp_space_get() }).ok().and_then(NonNull::new);
        Ok(Arc::new(Self { mm, counts }, GFP_MAYFAIL)?)
    }

    pub(super) fn is_current(&self) -> bool {
        self.mm.as_raw().addr() as u64 == current_id()
    }

    /// A number that is the same later only if no page has been replaced meanwhile.
    pub(super) fn generation(&self) -> Option<isize> {
        let counts = self.counts?.as_ptr();
        // SAFETY: By the invariant.
        let ended = unsafe { bindings::sdp_space_ended(counts) };
        // SAFETY: By the invariant.
        (unsafe { bindings::sdp_space_begun(counts) } == ended).then_some(ended)
    }
}

impl Drop for Space {
    fn drop(&mut self) {
        if let Some(counts) = self.counts {
            // SAFETY: By the invariant.
            unsafe { bindings::sdp_space_put(counts.as_ptr()) };
        }
    }
}

/// Has unloading wait for the freeing of what the last [`Space`] has given up.
pub(crate) struct Spaces;

impl Drop for Spaces {
    fn drop(&mut self) {
        // SAFETY: It may be called in any process context.
        unsafe { bindings::sdp_await_spaces() };
    }
}
