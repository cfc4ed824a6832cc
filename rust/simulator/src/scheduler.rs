// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Tasks in virtual time. Each runs alone until it waits, and ties are broken at random.

use crate::random::delay;
use sdp_protocol::{Instant, Span};
use std::cell::{Cell, RefCell};
use std::future::{poll_fn, Future};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

struct Task {
    future: Option<Pin<Box<dyn Future<Output = ()>>>>,
    /// When it runs next, and its rank among those that run then.
    due: Option<(Instant, u32)>,
}

thread_local! {
    static NOW: Cell<Instant> = const { Cell::new(Instant(0)) };
    static TASKS: RefCell<Vec<Task>> = const { RefCell::new(Vec::new()) };
    static CURRENT: Cell<usize> = const { Cell::new(0) };
    pub static TRACING: Cell<bool> = const { Cell::new(false) };
}

/// Prints a line with the time, if the run is traced.
macro_rules! trace {
    ($($argument:tt)*) => {
        if $crate::scheduler::TRACING.get() {
            println!("{:>10} {}", $crate::scheduler::now().0, format_args!($($argument)*));
        }
    };
}
pub(crate) use trace;

pub fn now() -> Instant {
    NOW.get()
}

/// Moves the clock on, for a caller that runs no tasks.
pub fn advance_to(time: Instant) {
    NOW.set(time.max(now()));
}

/// Drops every task and turns the clock back.
pub fn reset() {
    drop(TASKS.take());
    NOW.set(Instant(0));
}

pub fn spawn(future: impl Future<Output = ()> + 'static) {
    let task = Task { future: Some(Box::pin(future)), due: Some((now(), fastrand::u32(..))) };
    TASKS.with_borrow_mut(|tasks| tasks.push(task));
}

/// Runs the task that is due first. Returns false if none ever will be.
pub fn step() -> bool {
    let next = TASKS.with_borrow_mut(|tasks| {
        let due = tasks.iter().enumerate().filter_map(|(index, task)| Some((task.due?, index)));
        let ((time, _), index) = due.min()?;
        tasks[index].due = None;
        Some((time, index, tasks[index].future.take()))
    });
    let Some((time, index, future)) = next else { return false };
    NOW.set(time);
    CURRENT.set(index);
    if let Some(mut future) = future {
        if future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            TASKS.with_borrow_mut(|tasks| tasks[index].future = Some(future));
        }
    }
    true
}

/// Has a task run no later than `time`.
fn schedule(index: usize, time: Instant) {
    let due = Some((time.max(now()), fastrand::u32(..)));
    TASKS.with_borrow_mut(|tasks| tasks[index].due = earlier(tasks[index].due, due));
}

pub fn earlier<T: Ord>(first: Option<T>, second: Option<T>) -> Option<T> {
    first.into_iter().chain(second).min()
}

async fn park(until: Option<Instant>) {
    if let Some(time) = until {
        schedule(CURRENT.get(), time);
    }
    let mut parked = false;
    poll_fn(|_| if std::mem::replace(&mut parked, true) { Poll::Ready(()) } else { Poll::Pending })
        .await;
}

pub async fn sleep(span: Span) {
    park(Some(now().after(span))).await;
}

/// A wait queue.
#[derive(Default)]
pub struct Bell {
    waiters: RefCell<Vec<usize>>,
}

impl Bell {
    /// Wakes those who wait now, each within `latency`.
    pub fn ring(&self, latency: Span) {
        for waiter in self.waiters.borrow_mut().drain(..) {
            schedule(waiter, now().after(delay(latency)));
        }
    }

    /// Returns whether the bell rang in time.
    pub async fn wait(&self, until: Option<Instant>) -> bool {
        let task = CURRENT.get();
        self.waiters.borrow_mut().push(task);
        park(until).await;
        let mut waiters = self.waiters.borrow_mut();
        let place = waiters.iter().position(|&waiter| waiter == task);
        place.map(|place| waiters.swap_remove(place)).is_none()
    }
}
