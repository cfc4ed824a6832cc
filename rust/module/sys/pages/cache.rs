// SPDX-License-Identifier: GPL-2.0

//! What a busy connection keeps from one zero-copy call to the next.

use super::super::mm::TrackedMm;
use super::lease::Place;
use super::parked::Parked;
use super::PageRange;
use crate::sys::prelude::*;
use kernel::sync::{new_spinlock, Arc, SpinLock};

/// Enough for a call in each direction, and a few queued zero-copy sends.
const MAX_LISTS: usize = 8;

/// The last buffer of one direction, and its pages if they have stayed pinned.
#[derive(Default)]
struct Last {
    place: Option<Place>,
    pages: Option<Parked>,
}

#[derive(Default)]
struct Recent {
    sent: Last,
    received: Last,
    /// How often they have expired.
    epoch: u64,
}

impl Recent {
    fn last(&mut self, place: Place) -> &mut Last {
        if place.writable {
            &mut self.received
        } else {
            &mut self.sent
        }
    }
}

/// Letting pages go may sleep, so none are dropped under its locks.
#[pin_data]
pub(crate) struct PinCache {
    /// The lists of pages that were let go, so that a busy connection allocates none.
    #[pin]
    lists: SpinLock<[Option<KBox<PageRange>>; MAX_LISTS]>,
    #[pin]
    recent: SpinLock<Recent>,
    /// The address space of the last call whose pages had to be followed.
    #[pin]
    mm: SpinLock<Option<Arc<TrackedMm>>>,
}

impl PinCache {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let cache = pin_init!(Self {
            lists <- new_spinlock!([const { None }; MAX_LISTS]),
            recent <- new_spinlock!(Recent::default()),
            mm <- new_spinlock!(None),
        });
        Arc::pin_init(cache, GFP_MAYFAIL)
    }

    pub(super) fn current_mm(&self) -> Result<Arc<TrackedMm>> {
        let known = self.mm.lock().clone();
        if let Some(mm) = known.filter(|mm| mm.is_current()) {
            return Ok(mm);
        }
        let mm = TrackedMm::current()?;
        let former = self.mm.lock().replace(mm.clone());
        drop(former);
        Ok(mm)
    }

    pub(super) fn take_list(&self) -> Option<KBox<PageRange>> {
        self.lists.lock().iter_mut().find_map(Option::take)
    }

    pub(super) fn keep_list(&self, range: KBox<PageRange>) {
        if let Some(free) = self.lists.lock().iter_mut().find(|slot| slot.is_none()) {
            *free = Some(range);
        }
    }

    /// Notes a buffer whose pages could stay pinned, should it be used again.
    pub(super) fn remember(&self, place: Place) {
        self.recent.lock().last(place).place = Some(place);
    }

    /// Takes the pages that were kept in a buffer's direction. If it is the buffer that was last
    /// remembered, the epoch is returned too.
    pub(super) fn revisit(&self, place: Place) -> (Option<Parked>, Option<u64>) {
        let mut recent = self.recent.lock();
        let (epoch, last) = (recent.epoch, recent.last(place));
        last.place.take_if(|last| *last != place);
        (last.pages.take(), last.place.map(|_| epoch))
    }

    /// Keeps pages for the next call. Returns those that are to be let go instead.
    pub(super) fn keep(&self, pages: Parked, place: Place, epoch: u64) -> Option<Parked> {
        let mut recent = self.recent.lock();
        if recent.epoch != epoch || recent.last(place).place != Some(place) {
            return Some(pages);
        }
        recent.last(place).pages.replace(pages)
    }

    /// Lets go of the pages that are kept, and later of those that are in use now.
    pub(crate) fn expire(&self) {
        let mut recent = self.recent.lock();
        recent.epoch = recent.epoch.wrapping_add(1);
        let expired = [core::mem::take(&mut recent.sent), core::mem::take(&mut recent.received)];
        drop(recent);
        drop(expired);
    }
}
