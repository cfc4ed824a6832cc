// SPDX-License-Identifier: GPL-2.0

//! The work items that run a socket's machine when no call does.
//!
//! Most connections are short or idle and never need them, so they are allocated on demand.

use super::{Note, Upgrade};
use crate::base::now;
use crate::base::owner::Owner;
use crate::connection::Status;
use crate::protocol::upgrade::Machine;
use crate::protocol::{Instant, Span};
use crate::sys::prelude::*;
use crate::sys::task;
use crate::sys::work::{Job, Queue, Work};
use core::sync::atomic::{AtomicU32, AtomicU64, AtomicU8, Ordering};
use kernel::alloc::Flags;
use kernel::sync::{new_mutex, Arc, Mutex};

/// A call that keeps TCP's lock for so long may keep it for ever.
pub(super) const STUCK_JIFFIES: isize = 2;
/// A job that finds it so comes back after twice as long each time, up to a thousand times this.
const DEFERRAL: Span = Span::millis(2);
const MAX_DOUBLINGS: u8 = 10;

/// A socket has these before it has a link, a time limit or strict mode.
#[pin_data]
pub(super) struct Jobs {
    #[pin]
    kick: Work<Kick>,
    #[pin]
    tick: Work<Tick>,
    /// Held by each call that reads TCP, so that none moves another past its limit.
    #[pin]
    pub(super) reading: Mutex<()>,
    /// How often in a row the jobs have stepped aside, and how far TCP's calls had got the last time.
    deferrals: AtomicU8,
    progress: AtomicU32,
    /// What the server wants the proof of a client's next try to cover.
    salt: AtomicU64,
}

macro_rules! job {
    ($(#[$doc:meta])* $name:ident, $field:ident) => {
        $(#[$doc])*
        pub(super) struct $name;

        impl Job for $name {
            type Owner = Upgrade;

            fn work(upgrade: &Upgrade) -> Option<&Work<Self>> {
                Some(&upgrade.jobs.get()?.$field)
            }

            fn queue(upgrade: &Upgrade) -> Option<&Queue> {
                upgrade.owner.as_ref().map(Owner::queue)
            }

            fn run(upgrade: Arc<Upgrade>) {
                upgrade.work();
            }
        }
    };
}

job! {
    /// Runs the machine because something happened.
    Kick, kick
}
job! {
    /// Runs it because time has passed.
    Tick, tick
}

impl Upgrade {
    /// Makes sure that [`Self::kick`] and [`Self::tick_at`] will work from now on.
    pub(super) fn reserve_jobs(&self, flags: Flags) -> Result {
        let jobs = pin_init!(Jobs {
            kick <- Work::new(),
            tick <- Work::new(),
            reading <- new_mutex!(()),
            deferrals: AtomicU8::new(0),
            progress: AtomicU32::new(0),
            salt: AtomicU64::new(0),
        });
        self.jobs.get_or_init(jobs, flags).map(drop)
    }

    /// Keeps a salt for the next try, or none if it is 0, and returns the former one.
    pub(super) fn swap_salt(&self, salt: u64) -> u64 {
        self.jobs.get().map_or(0, |jobs| jobs.salt.swap(salt, Ordering::Relaxed))
    }

    /// Has a job run the machine. It may be called in any context. Unless the jobs are reserved, it
    /// does nothing when memory is short.
    pub(crate) fn kick(self: &Arc<Self>) {
        if self.reserve_jobs(GFP_ATOMIC | __GFP_NOWARN).is_ok() {
            Work::<Kick>::schedule(self);
        }
    }

    /// The same at a later time.
    pub(super) fn tick_at(self: &Arc<Self>, due: Instant) {
        if self.reserve_jobs(GFP_ATOMIC | __GFP_NOWARN).is_ok() {
            Work::<Tick>::schedule_in(self, task::jiffies(due.since(now()).0).max(1));
        }
    }

    /// How long a job is to step aside, if a call is stalled with TCP's lock. A busy socket is nearly
    /// always locked too, but its calls have moved bytes by the next look.
    fn deferral(&self) -> Option<Span> {
        let (jobs, progress) = (self.jobs.get()?, self.tcp.progress());
        let doublings = jobs.deferrals.swap(0, Ordering::Relaxed).min(MAX_DOUBLINGS);
        let is_busy = jobs.progress.swap(progress, Ordering::Relaxed) != progress && doublings > 0;
        (!is_busy && self.tcp.is_stuck(STUCK_JIFFIES)).then(|| {
            jobs.deferrals.store(doublings.saturating_add(1), Ordering::Relaxed);
            DEFERRAL.times(1 << doublings)
        })
    }

    /// Runs the machine from a job. That needs TCP's lock, so it steps aside for a call that is
    /// stalled with it. One that stalls after more bytes have moved holds up its own user's queue alone.
    fn work(self: &Arc<Self>) {
        if self.owner.as_ref().is_none() && self.owner().is_ok() {
            return self.kick();
        }
        if let Some(pause) = self.deferral() {
            return self.tick_at(now().after(pause));
        }
        let control = &mut *self.lock();
        // A driver that has replaced the socket's table keeps its close from us.
        if self.has(Note::Destroyed) {
            self.unlist(control);
        }
        self.act(control, Machine::refresh);
        if self.tcp.state() == Status::LISTEN && !self.view().is_settled() {
            let _ = self.start_service(control);
            self.discard_failures(control);
        }
    }
}
