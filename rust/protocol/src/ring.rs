// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A queue of fixed capacity.

use super::link::Link;
use core::hash::{Hash, Hasher};

/// First in, first out, over storage that the link allocated once.
pub(super) struct Ring<L: Link, T> {
    slots: L::Slots<T>,
    head: usize,
    len: usize,
}

impl<L: Link, T> Ring<L, T> {
    pub(super) fn new(link: &mut L, capacity: usize) -> Option<Self> {
        Some(Self { slots: link.slots(capacity)?, head: 0, len: 0 })
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn room(&self) -> usize {
        self.slots.len().saturating_sub(self.len)
    }

    /// The slot of the element at `position`, which is at most the capacity.
    fn slot(&self, position: usize) -> usize {
        let slot = self.head.wrapping_add(position);
        slot.checked_sub(self.slots.len()).unwrap_or(slot)
    }

    pub(super) fn get(&self, position: usize) -> Option<&T> {
        self.slots.get(self.slot(position)).filter(|_| position < self.len)?.as_ref()
    }

    pub(super) fn get_mut(&mut self, position: usize) -> Option<&mut T> {
        let slot = (position < self.len).then(|| self.slot(position))?;
        self.slots.get_mut(slot)?.as_mut()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        (0..self.len).map_while(|position| self.get(position))
    }

    pub(super) fn find_mut(&mut self, is_it: impl Fn(&T) -> bool) -> Option<&mut T> {
        let position = self.iter().position(is_it)?;
        self.get_mut(position)
    }

    pub(super) fn front_mut(&mut self) -> Option<&mut T> {
        self.slots.get_mut(self.head)?.as_mut()
    }

    pub(super) fn back(&self) -> Option<&T> {
        self.get(self.len.checked_sub(1)?)
    }

    pub(super) fn back_mut(&mut self) -> Option<&mut T> {
        let slot = self.slot(self.len.checked_sub(1)?);
        self.slots.get_mut(slot)?.as_mut()
    }

    /// Appends an element, or hands it back if the ring is full.
    pub(super) fn push(&mut self, element: T) -> Result<(), T> {
        let slot = self.slot(self.len);
        match self.slots.get_mut(slot) {
            Some(free @ None) => *free = Some(element),
            _ => return Err(element),
        }
        self.len = self.len.saturating_add(1);
        Ok(())
    }

    /// Puts an element first, or hands it back if the ring is full.
    pub(super) fn push_front(&mut self, element: T) -> Result<(), T> {
        let slot = self.slot(self.slots.len().saturating_sub(1));
        match self.slots.get_mut(slot) {
            Some(free @ None) => *free = Some(element),
            _ => return Err(element),
        }
        (self.head, self.len) = (slot, self.len.saturating_add(1));
        Ok(())
    }

    /// Moves the elements to new storage, which must hold them all.
    pub(super) fn resize(&mut self, link: &mut L, capacity: usize) -> Option<()> {
        let mut other = Self::new(link, capacity).filter(|_| capacity >= self.len)?;
        while self.pop_front().is_some_and(|element| other.push(element).is_ok()) {}
        *self = other;
        Some(())
    }

    pub(super) fn pop_front(&mut self) -> Option<T> {
        let element = self.slots.get_mut(self.head)?.take()?;
        self.head = self.slot(1);
        self.len = self.len.saturating_sub(1);
        Some(element)
    }

    pub(super) fn pop_back(&mut self) -> Option<T> {
        self.len = self.len.checked_sub(1)?;
        let slot = self.slot(self.len);
        self.slots.get_mut(slot)?.take()
    }

    pub(super) fn clear(&mut self) {
        while self.pop_front().is_some() {}
    }
}

impl<L: Link, T: Hash> Hash for Ring<L, T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.len.hash(state);
        self.iter().for_each(|element| element.hash(state));
    }
}
