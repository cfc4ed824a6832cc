// SPDX-License-Identifier: GPL-2.0

//! The calling task: its signals, the clock, and sleeping.

use super::bindings;
use crate::sys::prelude::*;
use kernel::types::Opaque;

/// A wait without a time limit, in jiffies.
pub(crate) const FOREVER: isize = isize::MAX;

pub(crate) fn signal_pending() -> bool {
    current!().signal_pending()
}

pub(crate) fn is_being_killed() -> bool {
    // SAFETY: It only reads the current task.
    unsafe { bindings::sdp_fatal_signal_pending() }
}

pub(crate) fn is_exiting() -> bool {
    // SAFETY: It only reads the current task.
    unsafe { bindings::sdp_task_is_exiting() }
}

/// Sleeps for so many microseconds, whatever happens.
pub(crate) fn pause(micros: u64) {
    sleep([None, None], Until::Woken, jiffies(micros), || false);
}

/// Whether spinning would keep anything else from running.
pub(crate) fn should_yield() -> bool {
    // SAFETY: It only reads the current task.
    let wanted = unsafe { bindings::sdp_need_resched() };
    // SAFETY: It only reads a global counter.
    wanted || unsafe { bindings::sdp_online_cpus() } == 1
}

/// The monotonic clock, in microseconds.
pub(crate) fn micros() -> u64 {
    // SAFETY: It may be called anywhere but in an NMI.
    (unsafe { bindings::ktime_get() }) as u64 / 1000
}

/// The jiffies in so many microseconds, rounded up. Over an hour counts as an hour.
pub(crate) fn jiffies(micros: u64) -> isize {
    // SAFETY: It only computes.
    (unsafe { bindings::sdp_usecs_to_jiffies(micros.min(3_600_000_000) as u32) }) as isize
}

/// From the kernel's batches, which are as strong as `get_random_bytes` and far cheaper for so little.
pub(crate) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    for part in bytes.chunks_mut(size_of::<u64>()) {
        // SAFETY: It may be called in any context.
        let word = unsafe { bindings::get_random_u64() }.to_ne_bytes();
        part.iter_mut().zip(word).for_each(|(to, from)| *to = from);
    }
    bytes
}

/// What may end a sleep early.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Until {
    Signalled,
    Killed,
    Woken,
}

borrowed_type! {
    /// A wait queue.
    ///
    /// # Invariants
    ///
    /// It is initialised.
    WaitQueue = wait_queue_head
}

// SAFETY: A wait queue has its own lock, and belongs to no thread.
unsafe impl Send for WaitQueue {}
// SAFETY: As above.
unsafe impl Sync for WaitQueue {}

impl WaitQueue {
    pub(crate) fn new() -> impl PinInit<Self> {
        let initialise = |slot: *mut Self| {
            // SAFETY: The slot is writable, and the type is transparent.
            unsafe { bindings::sdp_init_waitqueue(slot.cast()) };
            Ok(())
        };
        // SAFETY: The closure initialises the whole slot, which then does not move.
        unsafe { pin_init::pin_init_from_closure(initialise) }
    }

    accessors! {
        /// Wakes every sleeper. It may be called in any context, and is a full memory barrier.
        pub(crate) fn wake_all() = sdp_wake_all;
    }
}

/// Sleeps on one or two queues for up to `jiffies`, and returns how many are left.
///
/// `is_ready` runs once the task is on the queues, so a wake-up after it is not lost. If it says
/// true there is no sleep. It must not sleep itself.
pub(crate) fn sleep(
    queues: [Option<&WaitQueue>; 2],
    until: Until,
    jiffies: isize,
    is_ready: impl FnOnce() -> bool,
) -> isize {
    let state = match until {
        Until::Signalled => bindings::TASK_INTERRUPTIBLE,
        Until::Killed => bindings::TASK_KILLABLE,
        Until::Woken => bindings::TASK_UNINTERRUPTIBLE,
    };
    let entries: [Opaque<bindings::wait_queue_entry>; 2] = [Opaque::uninit(), Opaque::uninit()];
    let used = || {
        queues
            .iter()
            .zip(&entries)
            .filter_map(|(queue, entry)| Some((queue.as_ref()?.raw(), entry.get())))
    };
    // Preparing the second entry overwrites a wake-up by the first, which must therefore stay queued.
    let init =
        if used().count() > 1 { bindings::sdp_init_lasting_wait } else { bindings::sdp_init_wait };
    for (queue, entry) in used() {
        // SAFETY: The entry is writable.
        unsafe { init(entry) };
        // SAFETY: Both are initialised, and the entry stays in place until it is removed below.
        unsafe { bindings::prepare_to_wait(queue, entry, state as c_int) };
    }
    // This also sees whatever such an overwritten wake-up was for.
    let left = if is_ready() {
        jiffies
    } else {
        // SAFETY: The caller may sleep, and the timeout is not negative.
        unsafe { bindings::schedule_timeout(jiffies.max(0)) }
    };
    for (queue, entry) in used() {
        // SAFETY: The entry was prepared on this queue above.
        unsafe { bindings::finish_wait(queue, entry) };
    }
    left
}

/// The CPU that the calling task is on, or has just been on.
pub(super) fn cpu() -> u32 {
    // SAFETY: It may be called in any context.
    unsafe { bindings::sdp_current_cpu() }
}
