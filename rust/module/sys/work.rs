// SPDX-License-Identifier: GPL-2.0

//! Work items on the module's own queues.
//!
//! The kernel crate can neither make a queue nor move or cancel a timer, and unloading needs a
//! queue that can be drained.

use super::bindings;
use crate::sys::prelude::*;
use core::marker::PhantomData;
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicPtr, Ordering};
use kernel::sync::Arc;
use kernel::types::Opaque;

/// A queue, which runs only so many items at once.
///
/// # Invariants
///
/// The pointer is null, or a queue that has not been destroyed.
pub(crate) struct Queue(AtomicPtr<bindings::workqueue_struct>);

/// The queue of all jobs that wait for nothing but the kernel.
static COMMON: Queue = Queue(AtomicPtr::new(ptr::null_mut()));

impl Queue {
    pub(crate) fn new() -> Result<Self> {
        // SAFETY: It may be called in any process context.
        let made = NonNull::new(unsafe { bindings::sdp_alloc_workqueue() }).ok_or(ENOMEM)?;
        Ok(Self(AtomicPtr::new(made.as_ptr())))
    }

    fn raw(&self) -> *mut bindings::workqueue_struct {
        self.0.load(Ordering::Acquire)
    }

    /// Waits for its last items. Since that sleeps, dropping a queue does not do it.
    pub(crate) fn destroy(&self) {
        if let Some(queue) = NonNull::new(self.raw()) {
            // SAFETY: By the invariant. Its items may still schedule others while it drains.
            unsafe { bindings::destroy_workqueue(queue.as_ptr()) };
            self.0.store(ptr::null_mut(), Ordering::Release);
        }
    }
}

/// The common queue's life. The module makes it first and drops it last, when nothing that could
/// schedule work is registered and no timer is set.
pub(crate) struct Common(());

impl Common {
    pub(crate) fn new() -> Result<Self> {
        COMMON.0.store(Queue::new()?.raw(), Ordering::Release);
        Ok(Self(()))
    }
}

impl Drop for Common {
    fn drop(&mut self) {
        COMMON.destroy();
        // SAFETY: It may be called in any process context.
        unsafe { bindings::rcu_barrier() };
    }
}

/// Something for a work item to do to the object that contains it.
pub(crate) trait Job: Sized + 'static {
    type Owner: Send + Sync + 'static;

    /// The field of the owner that is this job's item.
    fn work(owner: &Self::Owner) -> &Work<Self>;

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
/// While it is pending it holds one reference to `owner`, which keeps the item itself alive.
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
            item <- Opaque::ffi_init(|slot| unsafe { bindings::sdp_init_work(slot, Some(Self::run)) }),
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

    /// Offers the item a reference, which `queue` says whether it has kept.
    fn offer(owner: &Arc<J::Owner>, queue: impl FnOnce(*mut bindings::delayed_work) -> bool) {
        let (this, reference) = (J::work(owner), Arc::into_raw(owner.clone()));
        this.owner.store(reference.cast_mut(), Ordering::Relaxed);
        if !queue(this.item.get()) {
            // SAFETY: It was made above. It is not the last, so this is safe in any context.
            drop(unsafe { Arc::from_raw(reference) });
        }
    }

    /// Runs the job soon, unless it is pending already. It may be called in any context.
    pub(crate) fn schedule(owner: &Arc<J::Owner>) {
        // SAFETY: The queue outlives whatever schedules work, and the item is initialised.
        Self::offer(owner, |item| unsafe {
            bindings::sdp_queue_work(J::queue(owner).unwrap_or(&COMMON).raw(), item)
        });
    }

    /// Runs the job after so many jiffies, in place of any time that was set before.
    pub(crate) fn schedule_in(owner: &Arc<J::Owner>, jiffies: isize) {
        let (queue, delay) = (J::queue(owner).unwrap_or(&COMMON).raw(), jiffies.max(0) as usize);
        // SAFETY: As in `schedule`. It returns whether the item was pending already.
        Self::offer(owner, |item| !unsafe { bindings::sdp_move_work(queue, item, delay) });
    }

    /// Forgets a pending run. One that has started goes on.
    pub(crate) fn cancel(owner: &Arc<J::Owner>) {
        // SAFETY: The item is initialised.
        if unsafe { bindings::cancel_delayed_work(J::work(owner).item.get()) } {
            // SAFETY: The item was pending and no longer is, so its reference is ours.
            drop(unsafe { Arc::from_raw(Arc::as_ptr(owner)) });
        }
    }
}
