// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Giving the stream back to TCP, once its link has ended.
//!
//! If both peers have agreed to it, the end of a link is no failure, and never means a reset. The
//! stream is then *stranded*: calls go on reading what has arrived and queueing what is written.
//! The owner destroys the queue pair, and hands over what that still held with
//! [`Endpoint::salvage`]. Then each direction moves by itself. [`Endpoint::replay`] gives TCP all
//! that the peer has not acknowledged, and [`Endpoint::give_unread`] all that the program has not
//! read. From then on that direction's calls get [`Step::Moved`](super::super::Step::Moved).

use super::super::call::Turn;
use super::super::close::LinkState;
use super::super::error::Failure;
use super::super::invariant::invariant;
use super::super::kept::{Part, Place};
use super::super::link::{Event, Link, Salvage};
use super::super::pool::Size;
use super::super::wire::{Resume, Sequence, RESUME_LEN};
use super::Endpoint;

#[derive(Default, Hash)]
pub(super) struct Resumption {
    /// Whether we offer it, and once the link is established, whether the peer does too.
    pub(super) is_agreed: bool,
    /// The first byte of payload that has left, and that has arrived.
    pub(super) first_out: Option<u8>,
    pub(super) first_in: Option<u8>,
    /// Our latest Ping.
    pub(super) ping: Option<Sequence>,
    pub(super) has_mapped: bool,
    /// What ended the link, unless it closed in good order or the owner left it.
    cause: Option<Failure>,
    /// Once the queue pair is destroyed: how much the peer has acknowledged, and how much TCP has
    /// taken of the record and the replay.
    replay: Option<(u64, u64)>,
    pub(super) has_moved_tx: bool,
    pub(super) has_moved_rx: bool,
}

impl Resumption {
    /// Whether the queue pair was destroyed under a stranded stream.
    pub(super) fn is_destroyed(&self) -> bool {
        self.replay.is_some()
    }
}

/// What is left of a link that has ended under a stream which resumes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remains {
    /// What ended it, unless it closed in good order or the owner left it.
    pub cause: Option<Failure>,
    /// The bytes that it has brought. It brings no more.
    pub received: u64,
    /// The first of them.
    pub first_byte: Option<u8>,
    /// The bytes that the peer has acknowledged, once the queue pair is destroyed.
    pub acknowledged: Option<u64>,
}

/// How some bytes of a replay stand to an urgent one. That is written alone, since TCP would mark
/// the last byte of a write that it cuts short.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// They have nothing to do with one.
    None,
    /// It follows, and is to share their segment as it did in the program's call.
    Next,
    /// This one byte is it.
    Now,
}

/// The bytes that have arrived on a link, and that the program has not read.
pub struct Unread<'a, 'b> {
    /// In their order.
    pub parts: &'a mut dyn Iterator<Item = &'b [u8]>,
    /// How many there are.
    pub len: usize,
    /// How many come before the urgent one, and that byte unless it was read out of band.
    pub mark: Option<(usize, Option<u8>)>,
}

impl<L: Link> Endpoint<L> {
    /// Whether the stream goes on over TCP when the link ends.
    #[inline(always)]
    pub fn resumes(&self) -> bool {
        self.resumption.is_agreed
    }

    /// Whether it could do so now. Writes to a mapping cannot be repeated there.
    pub fn can_leave(&self) -> bool {
        self.resumes() && self.established && self.mappings.is_empty() && self.extents.is_empty()
    }

    /// A link that was aborted after both streams were complete has not failed them.
    pub(super) fn can_leave_whole(&self) -> bool {
        self.close.failure.is_none() && self.can_leave()
    }

    /// Whether an owner that drops the link is to [`Self::leave`] it and begin a return.
    /// Otherwise it aborts the link, which a stream that has not used it does not notice.
    pub fn outlives_link(&self) -> bool {
        let has_failed_unused = self.close.failure.is_some() && !self.switch_progress().is_used;
        self.can_leave() && !has_failed_unused || self.is_stranded()
    }

    pub(super) fn is_stranded(&self) -> bool {
        self.resumes() && self.close.link_state == LinkState::Down && self.close.failure.is_none()
    }

    /// What is left, if the stream is stranded.
    pub fn remains(&self) -> Option<Remains> {
        self.is_stranded().then(|| Remains {
            cause: self.resumption.cause,
            received: self.stream.rcv_nxt(),
            first_byte: self.resumption.first_in,
            acknowledged: self.resumption.replay.map(|(acknowledged, _)| acknowledged),
        })
    }

    /// Ends the link, for the stream to go on over TCP. One that cannot is reset.
    pub fn leave(&mut self) {
        if self.can_leave_whole() {
            self.strand(None);
        } else if !self.is_stranded() {
            self.abort();
        }
    }

    pub(super) fn strand(&mut self, cause: Option<Failure>) {
        if core::mem::replace(&mut self.close.link_state, LinkState::Down) == LinkState::Down {
            return;
        }
        (self.on_fast_path, self.resumption.cause) = (false, cause);
        cause.into_iter().for_each(|cause| self.link.note(Event::Stranded(cause)));
        self.reveal();
    }

    /// Takes what a destroyed queue pair held. It must come before [`Self::link_destroyed`].
    pub fn salvage(&mut self, salvage: Salvage<L::Buffer, L::Pages>) {
        if !self.is_stranded() {
            return;
        }
        self.zcopy_send.commit(self.now);
        match salvage {
            Salvage::Buffer(buffer) => self.take_back(buffer),
            Salvage::Pages(mr, pages) => self.zcopy_send.salvage(mr, pages),
        }
    }

    /// Settles what is to be replayed, now that the device has let go of it.
    pub(super) fn prepare_replay(&mut self) {
        self.zcopy_send.commit(self.now);
        self.stream.tx.forget_in_flight();
        let acknowledged = self.stream.snd_nxt().wrapping_sub(self.stream.tx.kept() as u64);
        self.resumption.replay.get_or_insert((acknowledged, 0));
    }

    /// Gives TCP the record, the bytes that are kept and those that are queued. `write` returns
    /// how many it has taken. This returns whether that was all, so that the program's next bytes
    /// may follow. If not, it is to be called again.
    pub fn replay(&mut self, mut write: impl FnMut(&[u8], Urgency) -> usize) -> bool {
        if self.is_stranded() && !self.resumption.has_moved_tx {
            match self.write_replay(&mut write) {
                // A call that is faulting a page in keeps its bytes together.
                Ok(is_all) => {
                    self.resumption.has_moved_tx = is_all && self.send_turn != Turn::Local
                }
                Err(failure) => self.fail(failure),
            }
            self.zcopy_send.release(&mut self.link);
            self.pool.clear();
        }
        self.resumption.has_moved_tx
    }

    fn write_replay(
        &mut self,
        write: &mut impl FnMut(&[u8], Urgency) -> usize,
    ) -> Result<bool, Failure> {
        loop {
            let Some((acknowledged, written)) = self.resumption.replay else { return Ok(false) };
            let first = self.resumption.first_out;
            let (count, is_whole) = match first {
                Some(first) if acknowledged > 0 && written < RESUME_LEN as u64 => {
                    let record = Resume(acknowledged).emit(first);
                    let rest = record.get(written as usize..).unwrap_or_default();
                    let count = write(rest, Urgency::None);
                    (count, count == rest.len())
                }
                _ if self.kept.is_empty() && !self.keep_unsent()? => return Ok(true),
                // The program may have changed its pages since, and the peer goes by this byte.
                _ => self.write_kept(first.filter(|_| written == 0), write)?,
            };
            self.resumption.replay = Some((acknowledged, written.saturating_add(count as u64)));
            if !is_whole {
                return Ok(false);
            }
        }
    }

    /// Moves the next bytes that never left behind those that did. Returns whether there were any.
    fn keep_unsent(&mut self) -> Result<bool, Failure> {
        if let Some(range) = self.zcopy_send.next(self.stream.tx.position()) {
            let len = self.zcopy_send.left(range);
            self.keep_pages(range, len, None)?;
            return self.zcopy_send.pass(range, len, true).map(|()| true);
        }
        let Some(segment) = self.stream.tx.pop()? else { return Ok(false) };
        let (len, urgent) = (segment.payload(), segment.urgent);
        self.keep(Part::of_segment(Place::Buffer(segment.buffer), len, urgent), None).map(|()| true)
    }

    /// Writes some of the oldest kept bytes, with `first` in place of the first. Returns how many,
    /// and whether that is all that were offered.
    fn write_kept(
        &mut self,
        first: Option<u8>,
        write: &mut impl FnMut(&[u8], Urgency) -> usize,
    ) -> Result<(usize, bool), Failure> {
        let is_in_pages = self.kept.oldest().is_some_and(|part| matches!(part.place, Place::Pages));
        let mut copy = None;
        if is_in_pages {
            copy = self.take_buffer(Size::Large).or_else(|| self.take_buffer(Size::Small));
            if copy.is_none() {
                return Ok((0, false));
            }
        }
        let Some(part) = self.kept.oldest() else { return Ok((0, true)) };
        let (start, left) = (part.start as usize, part.len as usize);
        let urgency = match (part.urgent, left) {
            (false, _) => Urgency::None,
            (true, 1) => Urgency::Now,
            (true, _) => Urgency::Next,
        };
        let len = left.saturating_sub(usize::from(urgency == Urgency::Next));
        let bytes = match (&mut part.place, &mut copy) {
            (Place::Buffer(buffer), _) => buffer.get_mut(start..start.saturating_add(len)),
            (_, Some(copy)) => {
                let len = len.min(copy.len());
                let place = copy.get_mut(..len).unwrap_or_default();
                self.zcopy_send.copy_kept(start, place).map(|()| place)
            }
            _ => None,
        };
        invariant!(bytes.is_some())?;
        let bytes = bytes.unwrap_or_default();
        bytes.iter_mut().zip(first).for_each(|(byte, first)| *byte = first);
        let (offered, count) = (bytes.len(), write(bytes, urgency).min(bytes.len()));
        part.start = part.start.wrapping_add(count as u32);
        part.len = part.len.wrapping_sub(count as u32);
        let spent = (part.len == 0).then(|| self.kept.pop()).flatten();
        if let Some(Part { place: Place::Buffer(buffer), .. }) = spent {
            self.pool.free(buffer);
        }
        copy.into_iter().for_each(|copy| self.pool.put(copy));
        self.stream.tx.release(count)?;
        if is_in_pages && count > 0 {
            self.zcopy_send.release_kept(count)?;
        }
        Ok((count, count == offered))
    }

    /// Offers what is unread to TCP, unless a call is in the middle of taking it. `take` returns
    /// whether it has taken all, and otherwise takes none. Returns the same.
    pub fn give_unread(&mut self, take: impl FnOnce(Unread<'_, '_>) -> bool) -> bool {
        let rx = &mut self.stream.rx;
        let is_ready = self.close.link_state == LinkState::Down && self.recv_turn == Turn::Free;
        if is_ready && take(Unread { parts: &mut rx.parts(), len: rx.available(), mark: rx.mark() })
        {
            rx.clear();
            self.resumption.has_moved_rx = true;
        }
        self.resumption.has_moved_rx
    }
}
