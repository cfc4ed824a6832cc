// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Every interleaving of a small exchange between two real endpoints.
//!
//! A state is reached by replaying the moves that lead to it, and is known by a 64-bit hash of both
//! endpoints, their queues and their threads. No move may panic: that would be a wrong byte, the use
//! of a dead key, or pages still pinned after their call. A state from which nothing moves must be
//! the end, with every byte delivered.

mod thread;
mod world;

pub use thread::Op;

use crate::nic::Tally;
use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Debug;
use std::rc::Rc;
use world::World;

/// What is searched.
#[derive(Clone, Copy)]
pub struct Case {
    /// Each thread's side, and what it does.
    pub threads: &'static [(usize, &'static [Op])],
    /// How many timers may run out while something else could still happen.
    pub early_timers: u8,
    /// How many signals may come.
    pub signals: u8,
    /// Whether the device cannot stage, and completes what has not arrived.
    pub iwarp: bool,
}

/// Searches a case, and returns the number of its states. What the endpoints did is added to `tally`.
pub fn explore(case: Case, tally: &Rc<RefCell<Tally>>) -> usize {
    search(|| World::new(case, tally))
}

/// A state, and the moves from it.
pub(crate) trait Space {
    type Move: Copy + Debug + 'static;

    /// The moves that are made only when no other changes anything.
    const LAST_RESORTS: &'static [Self::Move];

    /// Whether it is one that nobody may count on.
    fn is_mishap(step: Self::Move) -> bool;
    fn fingerprint(&self) -> u64;
    fn is_over(&self) -> bool;
    fn moves(&self) -> Vec<Self::Move>;
    fn make(&mut self, step: Self::Move);
}

/// Visits every state that can be reached from the first, and returns their number.
pub(crate) fn search<S: Space>(first: impl Fn() -> S) -> usize {
    let replay = |path: &[S::Move]| {
        let mut world = first();
        path.iter().for_each(|&step| world.make(step));
        world
    };
    let (mut seen, mut pending) = (HashSet::from([replay(&[]).fingerprint()]), vec![Vec::new()]);
    while let Some(path) = pending.pop() {
        let _report = Report(&path);
        let mut world = replay(&path);
        let (here, mut is_spent, mut has_moved) = (world.fingerprint(), false, false);
        let (ordinary, last_resorts) = (world.moves(), S::LAST_RESORTS.iter().copied());
        let count = ordinary.len();
        let is_over = world.is_over();
        for (index, step) in ordinary.into_iter().chain(last_resorts).enumerate() {
            if index == count && (has_moved || is_over) {
                break;
            }
            if is_spent {
                world = replay(&path);
            }
            world.make(step);
            let there = world.fingerprint();
            is_spent = there != here;
            has_moved |= is_spent && !S::is_mishap(step);
            if seen.insert(there) {
                pending.push([&path[..], &[step]].concat());
            }
        }
        assert!(has_moved || is_over, "deadlock");
    }
    seen.len()
}

/// Prints the moves that led to a panic.
struct Report<'a, M: Debug>(&'a [M]);

impl<M: Debug> Drop for Report<'_, M> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("after {:?}", self.0);
        }
    }
}
