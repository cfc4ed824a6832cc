// SPDX-License-Identifier: GPL-2.0

//! Work items on the module's own queues.
//!
//! The kernel crate can neither make a queue nor move or cancel a timer, and unloading needs a
//! queue that can be drained.

use super::{bindings, task, Once};
use crate::sys::prelude::*;
use core::marker::PhantomData;
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use kernel::sync::Arc;
use kernel::types::Opaque;

const POLL_MICROS: u64 = 1000;

/// The queue of all jobs that wait for nothing but the kernel, or null without a [`Common`].
static COMMON: AtomicPtr<bindings::workqueue_struct> = AtomicPtr::new(ptr::null_mut());
/// How many other queues have not been destroyed yet.
static QUEUES: AtomicUsize = AtomicUsize::new(0);

fn allocate() -> Result<NonNull<bindings::workqueue_struct>> {
    // SAFETY: It may be called in any process context.
    NonNull::new(unsafe { bindings::sdp_alloc_workqueue() }).ok_or(ENOMEM)
}

/// A queue, which runs only so many items at once. It may be dropped in any context, even by one of
/// its own items, since a job on the common queue destroys it.
pub(crate) struct Queue(Arc<Inner>);

/// # Invariants
///
/// `raw` is valid until `destroy` runs, which only the drop of the [`Queue`] schedules.
#[pin_data]
struct Inner {
    raw: NonNull<bindings::workqueue_struct>,
    #[pin]
    destroy: Work<Destroy>,
}

// SAFETY: A work queue has its own locks, and belongs to no thread.
unsafe impl Send for Inner {}
// SAFETY: As above.
unsafe impl Sync for Inner {}

impl Queue {
    pub(crate) fn new() -> Result<Self> {
        let inner = try_pin_init!(Inner { destroy <- Work::new(), raw: allocate()? });
        let inner = Arc::pin_init(inner, GFP_KERNEL)?;
        QUEUES.fetch_add(1, Ordering::Relaxed);
        Ok(Self(inner))
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        Work::<Destroy>::schedule(&self.0);
    }
}

struct Destroy;

impl Job for Destroy {
    type Owner = Inner;

    const DRAINS: bool = true;

    fn work(queue: &Inner) -> Option<&Work<Self>> {
        Some(&queue.destroy)
    }

    fn run(queue: Arc<Inner>) {
        // SAFETY: This runs once, when the `Queue` is gone. So no item is pending on it, since that
        // would hold the owner from which the queue was borrowed. The call waits for running ones.
        unsafe { bindings::destroy_workqueue(queue.raw.as_ptr()) };
        QUEUES.fetch_sub(1, Ordering::Release);
    }
}

/// The common queue's life. Dropping it waits until every [`Queue`] has been dropped.
pub(crate) struct Common(NonNull<bindings::workqueue_struct>);

// SAFETY: A work queue belongs to no thread.
unsafe impl Send for Common {}
// SAFETY: It has no methods that take `&self`.
unsafe impl Sync for Common {}

impl Common {
    pub(crate) fn new() -> Result<Self> {
        static IS_MADE: Once = Once::new();
        IS_MADE.claim()?;
        let queue = allocate()?;
        COMMON.store(queue.as_ptr(), Ordering::Release);
        Ok(Self(queue))
    }
}

impl Drop for Common {
    fn drop(&mut self) {
        while QUEUES.load(Ordering::Acquire) != 0 {
            task::pause(POLL_MICROS);
        }
        // SAFETY: The module is unloading, so no timer is set, and only the queue's own items can
        // schedule others, which they may do while it drains.
        unsafe { bindings::destroy_workqueue(self.0.as_ptr()) };
        COMMON.store(ptr::null_mut(), Ordering::Release);
        // SAFETY: It may be called in any process context.
        unsafe { bindings::rcu_barrier() };
    }
}

/// Something for a work item to do to the object that contains it.
pub(crate) trait Job: Sized + 'static {
    type Owner: Send + Sync + 'static;

    /// Whether it waits for the items of another queue.
    const DRAINS: bool = false;

    /// The owner's item for this job. Without one, the job is not run.
    fn work(owner: &Self::Owner) -> Option<&Work<Self>>;

    /// Where it runs, if a program or a peer can keep it waiting, and else `None`.
    fn queue(_: &Self::Owner) -> Option<&Queue> {
        None
    }

    /// Runs in process context.
    fn run(owner: Arc<Self::Owner>);
}

/// A work item with a timer.
///
/// # Invariants
///
/// `owner` is set once. While the item is pending it holds one reference to that. The item and its
/// queue were borrowed from the owner, so they last as long as the reference does.
#[repr(C)]
#[pin_data]
pub(crate) struct Work<J: Job> {
    #[pin]
    item: Opaque<bindings::delayed_work>,
    owner: AtomicPtr<J::Owner>,
    job: PhantomData<J>,
}

// SAFETY: The work queue functions may be called on any thread, and the owner is `Send + Sync`.
unsafe impl<J: Job> Send for Work<J> {}
// SAFETY: As above.
unsafe impl<J: Job> Sync for Work<J> {}

impl<J: Job> Work<J> {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            // SAFETY: The slot is writable, and pinned from here on.
            item <- Opaque::ffi_init(|slot| unsafe { bindings::sdp_init_work(slot, Some(Self::run), J::DRAINS) }),
            owner: AtomicPtr::new(ptr::null_mut()),
            job: PhantomData,
        })
    }

    /// # Safety
    ///
    /// Only the work queue calls this.
    unsafe extern "C" fn run(item: *mut bindings::work_struct) {
        // SAFETY: The `work_struct` begins the `delayed_work`, which begins `Self`, which the
        // pending reference keeps alive.
        let this = unsafe { &*item.cast::<Self>() };
        // SAFETY: The item is no longer pending, so its reference is ours.
        J::run(unsafe { Arc::from_raw(this.owner.load(Ordering::Relaxed)) });
    }

    /// The owner's item, unless another owner has used that first.
    fn of(owner: &Arc<J::Owner>) -> Option<&Self> {
        let (this, own) = (J::work(owner)?, Arc::as_ptr(owner).cast_mut());
        let (mut first, order) = (this.owner.load(Ordering::Relaxed), Ordering::Relaxed);
        if first.is_null() {
            first = this.owner.compare_exchange(first, own, order, order).err().unwrap_or(own);
        }
        (first == own).then_some(this)
    }

    /// Offers the item a reference. `submit` is given a valid queue and the initialised item, and
    /// says whether it has made that pending.
    fn offer(
        owner: &Arc<J::Owner>,
        submit: impl FnOnce(*mut bindings::workqueue_struct, *mut bindings::delayed_work) -> bool,
    ) {
        let queue = J::queue(owner)
            .map_or_else(|| COMMON.load(Ordering::Acquire), |queue| queue.0.raw.as_ptr());
        let Some(this) = Self::of(owner) else { return };
        if queue.is_null() {
            return pr_err!("a job has no queue\n");
        }
        let reference = Arc::into_raw(owner.clone());
        if !submit(queue, this.item.get()) {
            // SAFETY: It was made above. It is not the last, so this is safe in any context.
            drop(unsafe { Arc::from_raw(reference) });
        }
    }

    /// Runs the job soon, unless it is pending already. It may be called in any context.
    pub(crate) fn schedule(owner: &Arc<J::Owner>) {
        // SAFETY: `offer` vouches for both.
        Self::offer(owner, |queue, item| unsafe { bindings::sdp_queue_work(queue, item) });
    }

    /// Runs the job after so many jiffies, in place of any time that was set before.
    pub(crate) fn schedule_in(owner: &Arc<J::Owner>, jiffies: isize) {
        let delay = jiffies.max(0) as usize;
        // SAFETY: `offer` vouches for both. It returns whether the item was pending already.
        Self::offer(owner, |queue, item| !unsafe { bindings::sdp_move_work(queue, item, delay) });
    }

    /// Forgets a pending run. One that has started goes on.
    pub(crate) fn cancel(owner: &Arc<J::Owner>) {
        // SAFETY: The item is initialised.
        let cancel = |this: &Self| unsafe { bindings::cancel_delayed_work(this.item.get()) };
        if Self::of(owner).is_some_and(cancel) {
            // SAFETY: The item was pending and no longer is, so its reference is ours. That is to
            // this owner, as `of` has checked.
            drop(unsafe { Arc::from_raw(Arc::as_ptr(owner)) });
        }
    }
}
