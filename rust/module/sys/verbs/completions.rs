// SPDX-License-Identifier: GPL-2.0

//! A completion queue, which is polled a few completions at a time.

use super::super::bindings;
use super::super::net::Deferral;
use super::super::task;
use super::busy_poll::{self, Callback, Interest, Poller};
use super::owned::Owned;
use super::Device;
use crate::sys::prelude::*;
use core::ops::Range;
use core::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use kernel::sync::{Arc, ArcBorrow};

const BATCH: usize = 4;

/// Who is told of completions.
pub(crate) trait CompletionHandler: Send + Sync + Sized + 'static {
    /// Runs in any context, possibly under the queue's own lock: it may only record and wake.
    fn completion(this: ArcBorrow<'_, Self>);

    /// The same, for one that busy polling has found.
    fn polled(this: ArcBorrow<'_, Self>) {
        Self::completion(this);
    }
}

/// What the contexts of a completion queue and of its queue pair point to.
struct Context<H: ?Sized> {
    /// Set by an event after which no completion need come, until `poll` has reported it.
    has_failed: AtomicBool,
    handler: H,
}

pub(super) type EventHandler = unsafe extern "C" fn(*mut bindings::ib_event, *mut c_void);

/// Its owner drops it after any queue pair that was made on it.
pub(super) struct CompletionQueue {
    queue: Owned<bindings::ib_cq>,
    /// It is dropped after the queue.
    context: Arc<Context<dyn Send + Sync>>,
    on_event: EventHandler,
    on_polled: Callback,
    /// The only one that may be watching the queue.
    poller: Option<Arc<Poller>>,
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
        let context = Context { has_failed: AtomicBool::new(false), handler };
        let (context, name) = (Arc::new(context, GFP_MAYFAIL)?, c"sdp".as_char_ptr());
        // SAFETY: The context is the callbacks', and is dropped after the queue, here and in `Self`.
        let queue = unsafe {
            bindings::__ib_create_cq(
                device.raw(),
                Some(notify::<N>),
                Some(on_event::<N>),
                Arc::as_ptr(&context).cast_mut().cast(),
                &attributes,
                name,
            )
        };
        // SAFETY: The owner drops its queue pair first.
        let queue = unsafe { Owned::new(queue, bindings::sdp_ib_cq_destroy) }?;
        let (on_event, on_polled, batch) = (on_event::<N>, on_polled::<N>, Default::default());
        Ok(Self { queue, context, on_event, on_polled, poller: None, batch, unseen: 0..0 })
    }

    /// The handler for the events of a queue pair that is made on it, and the context for that.
    pub(super) fn event_handler(&self) -> (EventHandler, *mut c_void) {
        (self.on_event, Arc::as_ptr(&self.context).cast_mut().cast())
    }

    /// Has a completion in error follow those that have come.
    pub(super) fn fail(&self) {
        self.context.has_failed.store(true, Ordering::Relaxed);
    }

    fn has_failed(&self) -> bool {
        self.context.has_failed.load(Ordering::Acquire)
    }

    #[cold]
    fn report_failure(&mut self) {
        self.context.has_failed.store(false, Ordering::Relaxed);
        self.unseen = 0..busy_poll::put_failure(&mut self.batch);
    }

    pub(super) fn raw(&self) -> *mut bindings::ib_cq {
        self.queue.raw()
    }

    /// The next completion. A device that had less than a batch is asked again only `afresh`.
    #[inline(always)]
    pub(super) fn poll(&mut self, afresh: bool) -> Option<&bindings::ib_wc> {
        if self.unseen.is_empty() && (afresh || self.unseen.end == BATCH) {
            // The event must not overtake a completion that came before it.
            let had_failed = self.has_failed();
            let (queue, batch) = (self.raw(), &mut self.batch);
            let count = match &self.poller {
                // SAFETY: The queue is valid.
                None => unsafe { busy_poll::fill(queue, batch, 0) },
                // SAFETY: The queue is valid.
                Some(poller) => unsafe { poller.poll(queue, batch) },
            };
            self.unseen = 0..count;
            if count == 0 && had_failed {
                self.report_failure();
            }
        }
        self.batch.get(self.unseen.next()?)
    }

    /// Asks for one notification. Returns whether completions may have been missed.
    pub(super) fn arm(&mut self, solicited_only: bool) -> bool {
        let queue = self.raw();
        let missed = match &self.poller {
            // SAFETY: The queue is valid.
            None => unsafe { busy_poll::arm(queue, solicited_only) },
            Some(poller) => {
                let (notify, (_, context)) = (self.on_polled, self.event_handler());
                // SAFETY: That is the callback's context. `follow_caller` and `leave_poller` have it
                // let go, the latter before the queue pair or the queue is destroyed.
                unsafe { poller.watch(Interest { queue, solicited_only, notify, context }) }
            }
        };
        missed || !self.unseen.is_empty() || self.has_failed()
    }

    /// Has the calling CPU's busy polling reach it. Returns the NAPI ID by which that would.
    pub(super) fn follow_caller(&mut self, deferral: Deferral) -> Option<u32> {
        let (cpu, queue) = (task::cpu(), self.raw());
        if self.poller.as_ref().is_none_or(|former| former.cpu != cpu && former.release(queue)) {
            self.poller = Poller::of(cpu, deferral).ok();
        }
        self.poller.as_ref().map(|poller| poller.id)
    }

    /// Ends busy polling. Some drivers would follow a completion to a queue pair that is destroyed.
    pub(super) fn leave_poller(&mut self) {
        self.poller.take().iter().for_each(|poller| poller.forget(self.raw()));
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        self.leave_poller();
    }
}

/// # Safety
///
/// Only the driver calls this, for a completion queue whose context is a `Context<Arc<N>>`.
unsafe extern "C" fn notify<N: CompletionHandler>(_: *mut bindings::ib_cq, context: *mut c_void) {
    // SAFETY: The queue's owner holds a reference until that is destroyed.
    N::completion(unsafe { &*context.cast::<Context<Arc<N>>>() }.handler.as_arc_borrow());
}

/// # Safety
///
/// Only a poller calls this, for such a queue.
unsafe extern "C" fn on_polled<N: CompletionHandler>(
    _: *mut bindings::ib_cq,
    context: *mut c_void,
) {
    // SAFETY: The queue's owner holds a reference until the poller has let go.
    N::polled(unsafe { &*context.cast::<Context<Arc<N>>>() }.handler.as_arc_borrow());
}

/// # Safety
///
/// Only the driver calls this, for a completion queue or a queue pair with such a context.
unsafe extern "C" fn on_event<N: CompletionHandler>(
    event: *mut bindings::ib_event,
    context: *mut c_void,
) {
    use bindings::{
        IB_EVENT_CQ_ERR, IB_EVENT_QP_ACCESS_ERR, IB_EVENT_QP_FATAL, IB_EVENT_QP_REQ_ERR,
    };
    // SAFETY: The event is valid for the call.
    let kind = unsafe { (*event).event };
    if let IB_EVENT_CQ_ERR | IB_EVENT_QP_FATAL | IB_EVENT_QP_REQ_ERR | IB_EVENT_QP_ACCESS_ERR = kind
    {
        // SAFETY: The queue's owner holds a reference until both are destroyed, which waits for this.
        let context = unsafe { &*context.cast::<Context<Arc<N>>>() };
        context.has_failed.store(true, Ordering::Release);
        N::completion(context.handler.as_arc_borrow());
    }
}
