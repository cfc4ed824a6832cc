// SPDX-License-Identifier: GPL-2.0

//! The budget for memory that a program could do without.
//!
//! No allocation of ours invokes the OOM killer, but the program's next one would if we had taken
//! its room. So busy sockets get an eighth of what its cgroup, or the host, has left, and idle ones
//! a quarter of that besides.

use super::Owner;
use crate::sys::memcg::Cgroup;
use crate::sys::prelude::*;
use crate::sys::task;
use core::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

/// The budget is this part of the room.
const PART: usize = 8;
/// For how long a measurement of the room is believed.
const FRESH_MICROS: u64 = 100_000;

/// How much of the budget may be in use after a request. What is left is for the next kind.
#[derive(Clone, Copy)]
pub(crate) enum Need {
    /// A quarter, for what may never be used.
    Spare = 1,
    /// Three quarters, for a socket that has traffic.
    Busy = 3,
    /// All, for the buffers of one that is on RDMA already.
    Growth = 4,
}

/// The optional memory that a user has under one limit.
#[derive(Default)]
pub(super) struct Usage {
    /// What idle sockets took while there was room. It never keeps a busy one from its part.
    idle: AtomicUsize,
    busy: AtomicUsize,
}

/// The budget, as it was last measured.
#[derive(Default)]
pub(super) struct Ceiling {
    bytes: AtomicUsize,
    expires: AtomicU64,
}

impl Owner {
    /// Whether the optional memory that it has now is within its budget.
    fn affords(&self, need: Need) -> bool {
        let (record, now) = (&self.0, task::micros());
        let busy = record.usage.busy.load(Relaxed);
        let all = busy.saturating_add(record.usage.idle.load(Relaxed));
        if now >= record.ceiling.expires.load(Relaxed) {
            record.ceiling.bytes.store(record.cgroup.room().saturating_add(all) / PART, Relaxed);
            record.ceiling.expires.store(now.saturating_add(FRESH_MICROS), Relaxed);
        }
        let used = if matches!(need, Need::Spare) { all } else { busy };
        used <= (record.ceiling.bytes.load(Relaxed) / 4).saturating_mul(need as usize)
    }

    /// Fails with `ENOBUFS` if the budget has no room.
    pub(crate) fn reserve(&self, bytes: usize, need: Need) -> Result<Reservation> {
        let mut reservation = Reservation::new(self);
        reservation.is_idle = matches!(need, Need::Spare);
        reservation.set(bytes, need).then_some(reservation).ok_or(ENOBUFS)
    }

    /// Spare room for memory that is the calling task's own, and so may be another cgroup's.
    pub(crate) fn reserve_for_caller(&self, bytes: usize) -> Option<Reservation> {
        let is_ours = Cgroup::current().id() == self.0.cgroup.id();
        is_ours.then(|| self.reserve(bytes, Need::Spare).ok())?
    }
}

/// A part of an owner's budget.
pub(crate) struct Reservation {
    owner: Owner,
    bytes: usize,
    is_idle: bool,
}

impl Reservation {
    pub(crate) fn new(owner: &Owner) -> Self {
        Self { owner: owner.clone(), bytes: 0, is_idle: false }
    }

    pub(crate) fn owner(&self) -> &Owner {
        &self.owner
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Makes it so large, and returns whether the budget allows that.
    pub(crate) fn set(&mut self, bytes: usize, need: Need) -> bool {
        let former = core::mem::replace(&mut self.bytes, bytes);
        if bytes != former {
            let Usage { idle, busy } = &*self.owner.0.usage;
            if self.is_idle { idle } else { busy }.fetch_add(bytes.wrapping_sub(former), Relaxed);
        }
        bytes == 0 || self.owner.affords(need)
    }

    /// Makes it at least so large, if the budget allows that.
    pub(crate) fn try_grow(&mut self, bytes: usize, need: Need) -> bool {
        let former = self.bytes;
        let fits = bytes <= former || self.set(bytes, need);
        if !fits {
            self.set(former, need);
        }
        fits
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.set(0, Need::Growth);
    }
}
