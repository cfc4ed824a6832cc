// SPDX-License-Identifier: GPL-2.0

//! Leased pages between two calls.
//!
//! Whatever changes their address space unpins them before it begins. So memory that the program
//! unmaps is freed at once, and `fork` and `UFFDIO_MOVE` find no pin.

use super::super::bindings;
use super::super::mm::TrackedMm;
use super::{PageRange, Pages};
use crate::sys::prelude::*;
use core::mem::ManuallyDrop;
use core::ptr::NonNull;
use kernel::sync::Arc;

/// # Invariants
///
/// `range` is a box of its own, which is parked with `mm`. Until it is unparked only that touches it.
pub(super) struct Parked {
    range: Option<NonNull<PageRange>>,
    mm: Arc<TrackedMm>,
}

// SAFETY: The range is `Send`, and the notifier's lock keeps its users apart.
unsafe impl Send for Parked {}

impl Parked {
    /// Lets the pages go instead, if their address space has changed since they were pinned.
    pub(super) fn new(mut range: KBox<PageRange>) -> Option<Self> {
        let (mm, lease) = (range.origin.as_ref().map(|it| it.mm.clone()), range.lease.as_ref());
        let Some((mm, generation)) = mm.zip(lease.map(|lease| lease.generation)) else {
            range.release();
            return None;
        };
        let range = KBox::into_raw(range);
        // SAFETY: The box is valid.
        let pins = unsafe { &raw mut (*range).parked };
        let entry = bindings::sdp_parked {
            unpin: Some(unpin),
            context: range.cast(),
            ..Default::default()
        };
        // SAFETY: The box is valid, and ours alone.
        unsafe { pins.write(entry) };
        // SAFETY: The result keeps the box, and leaves it alone until it is unparked.
        if unsafe { mm.park(pins, generation) } {
            return Some(Self { range: NonNull::new(range), mm });
        }
        // SAFETY: It was not parked, so it is still ours.
        unsafe { KBox::from_raw(range) }.release();
        None
    }

    /// The pages, or an empty range if they have been unpinned.
    pub(super) fn unpark(&mut self) -> Option<Pages> {
        let range = self.range.take()?.as_ptr();
        // SAFETY: The box is valid, and this makes no reference to it.
        let pins = unsafe { &raw mut (*range).parked };
        // SAFETY: By the invariant.
        unsafe { self.mm.unpark(pins) };
        // SAFETY: By the invariant, and the notifier has finished with it.
        Some(Pages(ManuallyDrop::new(unsafe { KBox::from_raw(range) })))
    }
}

impl Drop for Parked {
    fn drop(&mut self) {
        self.unpark();
    }
}

/// # Safety
///
/// Only the notifier calls this, for a range that is parked with it.
unsafe extern "C" fn unpin(range: *mut c_void) {
    // SAFETY: Nothing else touches the range while the notifier holds its lock.
    let range = unsafe { &mut *range.cast::<PageRange>() };
    // The caller may hold a page's lock. They were dirtied when the lease began, and cleaning one
    // takes an invalidation.
    range.unpin(false);
}
