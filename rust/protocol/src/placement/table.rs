// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A set that takes no memory until it is used, and grows up to [`MAX_MAPPINGS`].

use super::super::link::Link;
use super::{Refusal, MAX_MAPPINGS};
use core::hash::{Hash, Hasher};

const FIRST_SIZE: usize = 8;

pub(super) struct Table<L: Link, T>(Option<L::Slots<T>>);

impl<L: Link, T> Table<L, T> {
    pub(super) fn new() -> Self {
        Self(None)
    }

    fn slots(&mut self) -> &mut [Option<T>] {
        self.0.as_deref_mut().unwrap_or_default()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.as_deref().unwrap_or_default().iter().flatten()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots().iter_mut().flatten()
    }

    /// A free slot.
    pub(super) fn vacancy(&mut self, link: &mut L) -> Result<&mut Option<T>, Refusal> {
        let size = self.slots().len();
        if self.slots().iter().all(Option::is_some) {
            if size >= MAX_MAPPINGS {
                return Err(Refusal::TooMany);
            }
            let mut larger =
                link.slots(size.saturating_mul(2).max(FIRST_SIZE)).ok_or(Refusal::NoMemory)?;
            larger.iter_mut().zip(self.slots()).for_each(|(new, old)| *new = old.take());
            self.0 = Some(larger);
        }
        self.slots().iter_mut().find(|slot| slot.is_none()).ok_or(Refusal::TooMany)
    }

    pub(super) fn remove(&mut self, is_it: impl Fn(&T) -> bool) {
        self.slots().iter_mut().for_each(|slot| drop(slot.take_if(|element| is_it(element))));
        if self.iter().next().is_none() {
            self.0 = None;
        }
    }
}

impl<L: Link, T: Hash> Hash for Table<L, T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.as_deref().hash(state);
    }
}
