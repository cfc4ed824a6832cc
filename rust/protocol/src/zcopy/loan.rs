// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One range of pages that is to be sent, and who has them.

use super::super::error::Failure;
use super::super::invariant::invariant;
use super::super::link::{Access, Window};
use super::super::wire::{Remote, Sequence};

#[derive(Clone, Copy, Hash, PartialEq, Eq)]
pub(super) enum Kind {
    Detached,
    Awaited,
    /// Its call wants it back, and waits for the cancel to settle.
    Recalled,
}

/// A loan's pages, or the first of them, in a window.
#[derive(Hash)]
pub(super) struct Exposed {
    pub(super) window: Window,
    /// What has not gone yet.
    pub(super) rest: Remote,
    /// The open SrcAvail.
    pub(super) advert: Option<Sequence>,
    /// Writes from it that have not completed.
    pub(super) writes: u16,
    /// A window that is made for Writes is not the peer's to read.
    pub(super) access: Access,
}

#[derive(Hash)]
pub(super) enum Hold<P> {
    Pages(P),
    Exposed(Exposed),
    /// The link has the pages until this window is revoked or, without one, until it is destroyed.
    Link(Option<Window>),
}

#[derive(Hash)]
pub(super) struct Loan<P> {
    pub(super) kind: Kind,
    pub(super) hold: Hold<P>,
    /// The position of the send queue at which it is due.
    pub(super) position: u32,
    pub(super) left: usize,
    pub(super) taken: usize,
    pub(super) uncopied: usize,
}

impl<P> Loan<P> {
    pub(super) fn exposed(&mut self) -> Option<&mut Exposed> {
        match &mut self.hold {
            Hold::Exposed(exposed) => Some(exposed),
            _ => None,
        }
    }

    pub(super) fn is_advertised(&self) -> bool {
        matches!(self.hold, Hold::Exposed(Exposed { advert: Some(_), .. }))
    }

    pub(super) fn is_over(&self) -> bool {
        self.left == 0 && matches!(self.hold, Hold::Pages(_))
    }

    /// Moves on over bytes that have gone, and returns how many of them a detached loan had.
    pub(super) fn pass(&mut self, count: usize, copied: bool) -> Result<usize, Failure> {
        invariant!(count <= self.left)?;
        self.left = self.left.wrapping_sub(count);
        self.taken = self.taken.saturating_add(count);
        self.uncopied = self.uncopied.saturating_add(if copied { 0 } else { count });
        if let Some(exposed) = self.exposed() {
            exposed.rest = exposed.rest.after(count as u32);
            exposed.advert = exposed.advert.filter(|_| exposed.rest.len > 0);
        }
        Ok(if self.kind == Kind::Detached { count } else { 0 })
    }
}
