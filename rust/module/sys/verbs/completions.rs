// SPDX-License-Identifier: GPL-2.0

//! A completion queue, which is polled a few completions at a time.

use super::super::bindings;
use super::owned::Owned;
use super::Device;
use crate::sys::prelude::*;
use core::ops::Range;
use core::sync::atomic::{AtomicU32, Ordering};
use kernel::sync::{Arc, ArcBorrow};

const BATCH: usize = 4;

/// Who is told of completions.
pub(crate) trait CompletionHandler: Send + Sync + Sized + 'static {
    /// Runs in any context, possibly under the queue's own lock: it may only record and wake.
    fn completion(this: ArcBorrow<'_, Self>);
}

/// Its owner drops it after any queue pair that was made on it.
pub(super) struct CompletionQueue {
    queue: Owned<bindings::ib_cq>,
    /// What the queue's context points to, so it is dropped after that.
    _handler: Arc<dyn Send + Sync>,
    batch: [bindings::ib_wc; BATCH],
    /// The part of `batch` that has not been handed out.
    unseen: Range<usize>,
}

impl CompletionQueue {
    /// One with room for so many completions. Successive ones take the device's vectors in turn.
    pub(super) fn new<N: CompletionHandler>(
        device: &Device,
        room: usize,
        handler: Arc<N>,
    ) -> Result<Self> {
        static NEXT_VECTOR: AtomicU32 = AtomicU32::new(0);
        let vector =
            NEXT_VECTOR.fetch_add(1, Ordering::Relaxed).checked_rem(device.vectors() as u32);
        let attributes = bindings::ib_cq_init_attr {
            cqe: room as u32,
            comp_vector: vector.unwrap_or(0),
            flags: 0,
        };
        let (context, name) = (Arc::as_ptr(&handler).cast_mut().cast(), c"sdp".as_char_ptr());
        // SAFETY: The context is an `N`, which is dropped after the queue, here and in `Self`.
        let queue = unsafe {
            bindings::__ib_create_cq(
                device.raw(),
                Some(notify::<N>),
                None,
                context,
                &attributes,
                name,
            )
        };
        // SAFETY: The owner drops its queue pair first.
        let queue = unsafe { Owned::new(queue, bindings::sdp_ib_cq_destroy) }?;
        Ok(Self { queue, _handler: handler, batch: Default::default(), unseen: 0..0 })
    }

    pub(super) fn raw(&self) -> *mut bindings::ib_cq {
        self.queue.raw()
    }

    /// The next completion. A device that had less than a batch is asked again only `afresh`.
    #[inline]
    pub(super) fn poll(&mut self, afresh: bool) -> Option<&bindings::ib_wc> {
        if self.unseen.is_empty() && (afresh || self.unseen.end == BATCH) {
            // SAFETY: The queue is valid, and there is room for the completions asked for.
            let count = unsafe {
                bindings::sdp_poll_cq(self.raw(), BATCH as c_int, self.batch.as_mut_ptr())
            };
            self.unseen = 0..count.max(0) as usize;
        }
        self.batch.get(self.unseen.next()?)
    }

    /// Asks for one notification. Returns whether completions may have been missed.
    pub(super) fn arm(&mut self, solicited_only: bool) -> bool {
        let which =
            if solicited_only { bindings::IB_CQ_SOLICITED } else { bindings::IB_CQ_NEXT_COMP };
        let flags = which | bindings::IB_CQ_REPORT_MISSED_EVENTS;
        // SAFETY: The queue is valid.
        let missed = unsafe { bindings::sdp_arm_cq(self.raw(), flags) } > 0;
        if missed {
            // bnxt_re does not arm a queue when it reports that.
            // SAFETY: The queue is valid.
            unsafe { bindings::sdp_arm_cq(self.raw(), which) };
        }
        missed || !self.unseen.is_empty()
    }
}

/// # Safety
///
/// Only the driver calls this, for a completion queue whose context is an `N` that outlives it.
unsafe extern "C" fn notify<N: CompletionHandler>(_: *mut bindings::ib_cq, context: *mut c_void) {
    // SAFETY: The queue's owner holds a reference until that is destroyed.
    N::completion(unsafe { ArcBorrow::from_raw(context.cast()) });
}
