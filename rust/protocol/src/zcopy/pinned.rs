// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One range of pages that is to be sent, and who has them.

use super::super::error::Failure;
use super::super::invariant::invariant;
use super::super::link::{Access, MrId};
use super::super::wire::{Remote, Sequence};

#[derive(Clone, Copy, Hash, PartialEq, Eq)]
pub(super) enum Kind {
    Detached,
    Awaited,
    /// Its call wants it back, and waits for the cancel to settle.
    Withdrawn,
    /// The peer may have read any of it before the link ended, so its call waits for the replay.
    Committed,
}

/// A range's pages, or the first of them, in a region.
#[derive(Hash)]
pub(super) struct Registered {
    pub(super) mr: MrId,
    /// What has not gone yet.
    pub(super) rest: Remote,
    /// The open SrcAvail.
    pub(super) advert: Option<Sequence>,
    /// Writes from it that have not completed.
    pub(super) writes: u16,
    /// A region that is made for Writes is not the peer's to read.
    pub(super) access: Access,
}

#[derive(Hash)]
pub(super) enum Hold<P> {
    Pages(P),
    Registered(Registered),
    /// The link has the pages until this region is invalidated or, without one, until it is
    /// destroyed.
    Link(Option<MrId>),
}

/// The pages of a zero-copy send, and how much of them has gone.
#[derive(Hash)]
pub(super) struct PinnedRange<P> {
    pub(super) kind: Kind,
    pub(super) hold: Hold<P>,
    /// The position of the send queue at which it is due.
    pub(super) position: u32,
    pub(super) left: usize,
    pub(super) taken: usize,
    pub(super) uncopied: usize,
    /// The bytes that have gone, and are kept here until the peer acknowledges them.
    pub(super) kept: usize,
}

impl<P> PinnedRange<P> {
    pub(super) fn registered(&mut self) -> Option<&mut Registered> {
        match &mut self.hold {
            Hold::Registered(registered) => Some(registered),
            _ => None,
        }
    }

    pub(super) fn is_advertised(&self) -> bool {
        matches!(self.hold, Hold::Registered(Registered { advert: Some(_), .. }))
    }

    pub(super) fn is_over(&self) -> bool {
        self.left == 0 && self.kept == 0 && matches!(self.hold, Hold::Pages(_))
    }

    /// Moves on over bytes that have gone, and returns how many of them a detached range had.
    pub(super) fn pass(&mut self, count: usize, copied: bool) -> Result<usize, Failure> {
        invariant!(count <= self.left)?;
        self.left = self.left.wrapping_sub(count);
        self.taken = self.taken.saturating_add(count);
        self.uncopied = self.uncopied.saturating_add(if copied { 0 } else { count });
        if let Some(registered) = self.registered() {
            registered.rest = registered.rest.after(count as u32);
            registered.advert = registered.advert.filter(|_| registered.rest.len > 0);
        }
        Ok(if self.kind == Kind::Detached { count } else { 0 })
    }
}
