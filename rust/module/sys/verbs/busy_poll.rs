// SPDX-License-Identifier: GPL-2.0

//! Letting the kernel's busy polling reach completion queues.
//!
//! epoll spins on one NAPI instance, the last that one of its sockets has named. So each CPU has a
//! [`Poller`], which the sockets that are read there name. While anything spins on it, their queues
//! are watched by it and not armed. NAPI's own timer goes on looking for a while, and then they are.

use super::super::bindings::{self, ib_cq, ib_wc};
use super::super::global::{Global, Owner};
use super::super::net::Deferral;
use crate::sys::prelude::*;
use core::ptr::{self, NonNull};
use kernel::sync::{new_mutex, new_spinlock, Arc, Mutex, SpinLock};

/// Beyond these, queues are armed.
const MAX_POLLERS: usize = 1024;
const MAX_WATCHES: usize = 32;
/// A Send's completion, which nobody waits for, and what follows it.
const MAX_EARLY: usize = 2;

pub(super) type Callback = unsafe extern "C" fn(*mut ib_cq, *mut c_void);

/// A request for one notification, as arming is.
#[derive(Clone, Copy)]
pub(super) struct Interest {
    pub(super) queue: *mut ib_cq,
    pub(super) solicited_only: bool,
    /// It is called with the queue and `context`, under the poller's lock.
    pub(super) notify: Callback,
    pub(super) context: *mut c_void,
}

/// # Invariants
///
/// The queue and its queue pair are valid, and its callback may be called.
struct Watch {
    interest: Interest,
    /// What has been taken from the queue, and waits for its owner.
    early: [ib_wc; MAX_EARLY],
    count: usize,
    is_reported: bool,
}

// SAFETY: Verbs objects belong to no thread, and the callback may run in any context.
unsafe impl Send for Watch {}

impl Watch {
    /// Returns whether the queue has what would have caused an interrupt.
    fn look(&mut self) -> bool {
        // SAFETY: By the invariant.
        self.count = unsafe { fill(self.interest.queue, &mut self.early, self.count) };
        let is_awaited = |completion: &ib_wc| {
            !self.interest.solicited_only
                || completion.status != bindings::IB_WC_SUCCESS
                || completion.opcode & bindings::IB_WC_RECV != 0
        };
        self.count == MAX_EARLY || self.early.iter().take(self.count).any(is_awaited)
    }

    fn report(&mut self) {
        self.is_reported = true;
        // SAFETY: By the invariant.
        unsafe { (self.interest.notify)(self.interest.queue, self.interest.context) };
    }

    /// Leaves the queue to its device. Returns whether its owner has yet to hear of something.
    fn lapse(&mut self) -> bool {
        let Interest { queue, solicited_only, .. } = self.interest;
        // SAFETY: By the invariant.
        if !self.is_reported && (self.count > 0 || unsafe { arm(queue, solicited_only) }) {
            self.report();
        }
        self.is_reported
    }
}

/// Adds a queue's completions to the `count` that `batch` has, and returns their number then. An
/// error may have lost one, so it becomes a completion in error.
///
/// # Safety
///
/// The queue is valid.
#[inline(always)]
pub(super) unsafe fn fill(queue: *mut ib_cq, batch: &mut [ib_wc], count: usize) -> usize {
    let room = batch.get_mut(count..).unwrap_or_default();
    // SAFETY: The caller vouches for the queue, and there is room for the completions asked for.
    let found = unsafe { bindings::sdp_poll_cq(queue, room.len() as c_int, room.as_mut_ptr()) };
    count.saturating_add(usize::try_from(found).unwrap_or_else(|_| put_failure(room)))
}

/// Makes the first a completion in error, and returns how many that makes.
#[cold]
pub(super) fn put_failure(room: &mut [ib_wc]) -> usize {
    let failure = ib_wc { status: bindings::IB_WC_FATAL_ERR, ..Default::default() };
    room.first_mut().map(|first| *first = failure).is_some().into()
}

/// Asks a device for one notification. Returns whether completions may have been missed.
///
/// # Safety
///
/// The queue is valid.
#[inline(always)]
pub(super) unsafe fn arm(queue: *mut ib_cq, solicited_only: bool) -> bool {
    let which = if solicited_only { bindings::IB_CQ_SOLICITED } else { bindings::IB_CQ_NEXT_COMP };
    let flags = which | bindings::IB_CQ_REPORT_MISSED_EVENTS;
    // SAFETY: The caller vouches for the queue.
    let missed = unsafe { bindings::sdp_arm_cq(queue, flags) } > 0;
    if missed {
        // bnxt_re does not arm a queue when it reports that.
        // SAFETY: As above.
        unsafe { bindings::sdp_arm_cq(queue, which) };
    }
    missed
}

struct Watches {
    /// Unless it `is_active`, all of them have been reported.
    all: KVec<Watch>,
    /// Whether NAPI is sure to call again.
    is_active: bool,
    /// Whether its last call came from a task that spins.
    was_spinning: bool,
}

impl Watches {
    fn find(&mut self, queue: *mut ib_cq) -> Option<&mut Watch> {
        self.all.iter_mut().find(|watch| watch.interest.queue == queue)
    }

    fn remove(&mut self, queue: *mut ib_cq) {
        self.all.retain(|watch| watch.interest.queue != queue);
    }
}

/// NAPI's timer takes the lock in softirq.
fn locked<T>(watches: &SpinLock<Watches>, work: impl FnOnce(&mut Watches) -> T) -> T {
    // SAFETY: It is undone below.
    unsafe { bindings::sdp_disable_softirqs() };
    let result = work(&mut watches.lock());
    // SAFETY: They were disabled above, and no caller has interrupts off.
    unsafe { bindings::sdp_enable_softirqs() };
    result
}

/// # Safety
///
/// Only the kernel calls this, for an instance that [`Poller::new`] has made.
unsafe extern "C" fn poll(napi: *mut bindings::napi_struct, _budget: c_int) -> c_int {
    // SAFETY: The instance is valid.
    let context = unsafe { bindings::sdp_napi_struct_context(napi) };
    // SAFETY: As above.
    let is_spinning = unsafe { bindings::sdp_napi_struct_is_spinning(napi) };
    // SAFETY: That is the poller's list, which outlives the instance.
    locked(unsafe { &*context.cast() }, |watches| {
        for watch in watches.all.iter_mut().filter(|watch| !watch.is_reported) {
            if watch.look() {
                watch.report();
            }
        }
        // Only spinning counts as work, so that traffic alone does not keep the interrupts off.
        let work = core::mem::replace(&mut watches.was_spinning, is_spinning);
        // SAFETY: This is the instance's own poll, which uses less than its budget.
        let complete = || unsafe { bindings::napi_complete_done(napi, work.into()) };
        watches.is_active = is_spinning || !complete();
        if !watches.is_active {
            watches.all.retain(Watch::lapse);
        }
    });
    0
}

/// # Invariants
///
/// `napi` is from `sdp_napi_new`, and its context is `watches`.
pub(super) struct Poller {
    pub(super) cpu: u32,
    deferral: Deferral,
    pub(super) id: u32,
    napi: NonNull<bindings::napi_struct>,
    watches: Pin<KBox<SpinLock<Watches>>>,
}

// SAFETY: The instance belongs to no thread.
unsafe impl Send for Poller {}
// SAFETY: Only `drop` uses the instance, and the rest is constant or locked.
unsafe impl Sync for Poller {}

/// They are made when they are first needed, and stay until the module is unloaded.
#[pin_data]
pub(crate) struct Pollers {
    #[pin]
    all: Mutex<KVec<Arc<Poller>>>,
}

static POLLERS: Global<Pollers> = Global::new();

impl Pollers {
    pub(crate) fn init() -> Result<Owner<Self>> {
        POLLERS.init(try_pin_init!(Self { all <- new_mutex!(KVec::new()) }))
    }
}

impl Poller {
    fn new(cpu: u32, deferral: Deferral) -> Result<Self> {
        let all = KVec::with_capacity(MAX_WATCHES, GFP_KERNEL)?;
        let watches = new_spinlock!(Watches { all, is_active: false, was_spinning: false });
        let watches = KBox::pin_init(watches, GFP_KERNEL)?;
        let context = ptr::from_ref::<SpinLock<Watches>>(&watches).cast_mut().cast();
        let (count, nanos) = (deferral.count.get(), deferral.nanos.get());
        // SAFETY: `drop` frees the instance before the context.
        let napi = unsafe { bindings::sdp_napi_new(Some(poll), context, count, nanos) };
        let napi = NonNull::new(napi).ok_or(ENOMEM)?;
        // SAFETY: The instance is valid.
        let id = unsafe { bindings::sdp_napi_struct_id(napi.as_ptr()) };
        Ok(Self { cpu, deferral, id, napi, watches })
    }

    /// The one for a CPU, and for interfaces with this setting.
    pub(super) fn of(cpu: u32, deferral: Deferral) -> Result<Arc<Self>> {
        let pollers = POLLERS.get()?;
        let mut all = pollers.all.lock();
        if let Some(known) = all.iter().find(|it| (it.cpu, it.deferral) == (cpu, deferral)) {
            return Ok(known.clone());
        }
        (all.len() < MAX_POLLERS).then_some(()).ok_or(ENOSPC)?;
        let poller = Arc::new(Self::new(cpu, deferral)?, GFP_KERNEL)?;
        all.push(poller.clone(), GFP_KERNEL)?;
        Ok(poller)
    }

    /// Stands in for arming a queue, or arms it if nothing polls. Returns whether completions may
    /// have been missed.
    ///
    /// # Safety
    ///
    /// The queue, its queue pair and its callback stay valid until [`Self::release`] or
    /// [`Self::forget`] has let go.
    pub(super) unsafe fn watch(&self, interest: Interest) -> bool {
        locked(&self.watches, |watches| {
            let fresh = Watch { interest, early: Default::default(), count: 0, is_reported: false };
            let (is_watched, has_news) = match (watches.is_active, watches.find(interest.queue)) {
                (true, Some(watch)) => {
                    (watch.interest, watch.is_reported) = (interest, false);
                    (true, false)
                }
                (true, None) => (watches.all.push_within_capacity(fresh).is_ok(), false),
                (false, watch) => (false, watch.is_some()),
            };
            // SAFETY: The caller vouches for the queue.
            !is_watched && unsafe { arm(interest.queue, interest.solicited_only) } || has_news
        })
    }

    /// Polls a queue that it may be watching, as [`fill`] does.
    ///
    /// # Safety
    ///
    /// The queue is valid.
    pub(super) unsafe fn poll<const N: usize>(
        &self,
        queue: *mut ib_cq,
        batch: &mut [ib_wc; N],
    ) -> usize {
        const { assert!(N > MAX_EARLY) };
        locked(&self.watches, |watches| {
            let mut taken = 0;
            if let Some(watch) = watches.find(queue) {
                taken = core::mem::take(&mut watch.count);
                batch.iter_mut().zip(&watch.early).for_each(|(to, from)| *to = *from);
                if watch.is_reported {
                    watches.remove(queue);
                }
            }
            // SAFETY: The caller vouches for the queue.
            unsafe { fill(queue, batch, taken) }
        })
    }

    /// Lets go of a queue, and has its owner ask afresh. Returns false if it still has completions.
    pub(super) fn release(&self, queue: *mut ib_cq) -> bool {
        locked(&self.watches, |watches| match watches.find(queue) {
            Some(watch) if watch.count > 0 => false,
            Some(watch) => {
                watch.report();
                watches.remove(queue);
                true
            }
            None => true,
        })
    }

    /// Lets go of a queue whose completions no longer matter.
    pub(super) fn forget(&self, queue: *mut ib_cq) {
        locked(&self.watches, |watches| watches.remove(queue));
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        // SAFETY: By the invariant. It waits for the last call of `poll`.
        unsafe { bindings::sdp_napi_free(self.napi.as_ptr()) };
    }
}
