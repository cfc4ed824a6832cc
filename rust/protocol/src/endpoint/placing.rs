// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The calls of direct placement. The exchange is described in `placement/mod.rs`.

use super::super::call::{CallPages, Placing, Step, Turn};
use super::super::close::LinkState;
use super::super::error::Failure;
use super::super::link::{Access, Event, Link, MrId, Path};
use super::super::placement::{Buffer, MappingId, Reach, Refusal};
use super::super::pool::Size;
use super::super::stream::Source;
use super::super::wire::{Capabilities, Message, Remote};
use super::Endpoint;

/// The Write that a call waits for, since it goes from the program's own pages.
#[derive(Clone, Copy, Default, Hash)]
pub(super) enum Flight {
    #[default]
    None,
    /// Its region is a mapping's, or else was made for this Write alone.
    Writing {
        mr: MrId,
        is_own: bool,
    },
    /// So many bytes are written, and the region is to be invalidated.
    Spent(MrId, usize),
    Invalidating(MrId, usize),
    /// The device has finished with the pages, and their call has yet to learn it.
    Landed(usize),
}

impl<L: Link> Endpoint<L> {
    /// Begins a mapping, and returns its offset too. [`Self::extend_mapping`] gives it its pages.
    pub fn map(
        &mut self,
        buffer: Buffer,
        reach: Reach,
    ) -> Result<(MappingId, Option<u64>), Refusal> {
        if !self.peer.has(Capabilities::PLACES) || !self.config.can_register {
            return Err(Refusal::Unsupported);
        }
        if self.close.link_state != LinkState::Up {
            return Err(Refusal::Closed);
        }
        self.switch.mark_used();
        self.resumption.has_mapped = true;
        self.mappings.begin(&mut self.link, buffer, reach)
    }

    /// Whether [`Self::extend_mapping`] must wait for a completion.
    pub fn is_congested(&self) -> bool {
        self.close.link_state == LinkState::Up && !self.link.has_room()
    }

    /// Gives a mapping its next pages, and returns how many of their bytes it took.
    pub fn extend_mapping(&mut self, id: MappingId, pages: L::Pages) -> Result<u32, Refusal> {
        if self.close.link_state != LinkState::Up {
            return Err(Refusal::Closed);
        }
        self.clocks.untrimmed = true;
        let taken = self.mappings.extend(&mut self.link, id, pages);
        match taken {
            Ok(_) => self.begin_operation(),
            Err(Refusal::Closed) => self.break_link(Failure::Reset),
            Err(_) => {}
        }
        self.drive();
        taken
    }

    /// The mapping of just this buffer.
    pub fn find_mapping(&self, buffer: Buffer) -> Result<MappingId, Refusal> {
        self.mappings.find(buffer).ok_or(Refusal::Invalid)
    }

    /// Begins to end one mapping, or all.
    pub fn unmap(&mut self, which: Option<MappingId>) {
        self.mappings.end(which, self.now);
        self.drive();
    }

    /// Whether the peer may still reach a mapping that is being ended, or any such.
    pub fn is_unmapping(&self, which: Option<MappingId>) -> bool {
        which.map_or(self.mappings.is_ending(), |id| self.mappings.contains(id))
    }

    /// Writes as much of `source` to the peer's mapping as it can without waiting.
    pub fn place(
        &mut self,
        call: &mut Placing<L::Pages>,
        source: &mut impl Source,
    ) -> Result<Step, Refusal> {
        if let Some(step) = self.send_turn.obstacle().filter(|_| !call.send.has_turn) {
            return Ok(if self.can_send() { step } else { Step::Closed });
        }
        self.has_placed = true;
        let outcome = self.place_parts(call, source);
        self.send_turn = outcome.map_or(Turn::Free, Turn::during);
        call.send.has_turn = self.send_turn != Turn::Free;
        self.drive();
        match outcome {
            Ok(Step::Blocked) if !self.can_send() => Ok(Step::Closed),
            _ => outcome,
        }
    }

    /// Ends a call whose last step was not [`Step::ZeroCopy`], and returns its count.
    pub fn end_place(&mut self, call: Placing<L::Pages>) -> usize {
        self.end_send(call.send)
    }

    fn place_parts(
        &mut self,
        call: &mut Placing<L::Pages>,
        source: &mut impl Source,
    ) -> Result<Step, Refusal> {
        if matches!(call.send.pages, CallPages::Taken) {
            let Flight::Landed(count) = self.flight else { return Ok(Step::ZeroCopy) };
            source.skip(count);
            call.send.sent = call.send.sent.saturating_add(count);
            (call.send.pages, self.flight) = (CallPages::Possible, Flight::None);
        }
        let mut pages = call.send.pages.take_pinned();
        if !self.peer.has(Capabilities::PLACES) {
            return Err(Refusal::Unsupported);
        }
        while source.left() > 0 {
            if !self.can_send() || self.close.link_state != LinkState::Up {
                return Ok(Step::Closed);
            }
            if call.send.sent == 0 {
                self.extents.check(call.offset, source.left())?;
            }
            let offset = call.offset.saturating_add(call.send.sent as u64);
            let to =
                self.extents.resolve(offset)?.first(source.left().min(self.config.write_burst));
            if !self.link.has_room() || call.send.interrupted {
                return Ok(Step::Blocked);
            }
            self.switch.mark_used();
            let step = self.place_part(call, source, pages.take(), to).unwrap_or_else(|failure| {
                self.break_link(failure);
                matches!(call.send.pages, CallPages::Taken).then_some(Step::ZeroCopy)
            });
            if let Some(step) = step {
                return Ok(step);
            }
        }
        Ok(Step::Done)
    }

    /// Posts one Write. Returns a step if the call cannot go on.
    fn place_part(
        &mut self,
        call: &mut Placing<L::Pages>,
        source: &mut impl Source,
        pages: Option<L::Pages>,
        to: Remote,
    ) -> Result<Option<Step>, Failure> {
        let may_zcopy = matches!(call.send.pages, CallPages::Possible) && self.config.can_register;
        let Some(above) = call.send.options.zcopy_above.filter(|_| may_zcopy) else {
            return self.place_copy(call, source, to);
        };
        let address = call.address.saturating_add(call.send.sent as u64);
        // Waiting for a short Write would cost more than copying it.
        let mapped = (source.left() > self.config.small_buffer)
            .then(|| self.mappings.source(&mut self.link, call.owner, address))
            .flatten();
        let ((mr, from), is_own) = match (pages, mapped) {
            (Some(pages), _) => {
                // If posting fails, the link keeps the pages until it is destroyed.
                (call.send.pages, self.flight) =
                    (CallPages::Taken, Flight::Invalidating(MrId::MAX, 0));
                self.clocks.untrimmed = true;
                let Ok(registered) = self.link.register_mr(pages, 0, Access::Local, false)? else {
                    (call.send.pages, self.flight) = (CallPages::Refused, Flight::None);
                    return Ok(None);
                };
                (registered, true)
            }
            (None, Some(mapped)) => (mapped, false),
            (None, _) if source.contiguous() > above => {
                return Ok(Some(Step::Pin(source.contiguous().min(to.len as usize))));
            }
            (None, _) => return self.place_copy(call, source, to),
        };
        let to = to.first(from.len as usize);
        (call.send.pages, self.flight) = (CallPages::Taken, Flight::Writing { mr, is_own });
        self.count_placed(Path::Placed, to.len as usize);
        self.link.write_from_mr(mr, from.address, to)?;
        self.link.ring_doorbell().map(|()| Some(Step::ZeroCopy))
    }

    fn place_copy(
        &mut self,
        call: &mut Placing<L::Pages>,
        source: &mut impl Source,
        to: Remote,
    ) -> Result<Option<Step>, Failure> {
        if self.send_room() == 0 {
            return Ok(Some(Step::Blocked));
        }
        let size = Size::fitting(to.len as usize, &self.config);
        let Some(mut buffer) = self.take_buffer(size) else {
            return Ok(Some(Step::NoMemory));
        };
        let wanted = buffer.len().min(to.len as usize);
        let copied = source.copy(buffer.get_mut(..wanted).unwrap_or_default()).min(wanted);
        call.send.sent = call.send.sent.saturating_add(copied);
        if copied > 0 {
            self.count_placed(Path::PlacedCopy, copied);
            self.kept.lend();
            self.link.write_buffer(buffer, 0, to.first(copied))?;
        }
        Ok((copied < wanted).then_some(Step::Fault))
    }

    fn count_placed(&mut self, path: Path, count: usize) {
        self.begin_operation();
        self.stream.tx.posted(count);
        self.clocks.sent = self.now;
        self.link.note(Event::BytesOut(path, count));
    }

    pub(super) fn placement_written(&mut self, count: usize) {
        if let Flight::Writing { mr, is_own } = self.flight {
            self.flight = if is_own { Flight::Spent(mr, count) } else { Flight::Landed(count) };
        }
    }

    pub(super) fn take_placement_invalidation(&mut self) -> Option<MrId> {
        match self.flight {
            Flight::Spent(mr, count) => {
                self.flight = Flight::Invalidating(mr, count);
                Some(mr)
            }
            Flight::Writing { mr, .. } => self.mappings.take_invalidation(Some(mr)),
            _ => self.mappings.take_invalidation(None),
        }
    }

    /// Returns whether the region was one of direct placement.
    pub(super) fn placement_invalidated(&mut self, mr: MrId) -> bool {
        match self.flight {
            Flight::Invalidating(own, count) if own == mr => {
                self.flight = Flight::Landed(count);
                true
            }
            _ => self.mappings.mr_invalidated(mr),
        }
    }

    pub(super) fn abandon_placement(&mut self) {
        self.mappings.abandon();
        self.flight = match self.flight {
            Flight::None => Flight::None,
            Flight::Writing { .. } => Flight::Landed(0),
            Flight::Spent(_, count) | Flight::Invalidating(_, count) | Flight::Landed(count) => {
                Flight::Landed(count)
            }
        };
    }

    /// Whether a call of direct placement may wait for a completion.
    pub(super) fn placement_awaits_device(&self) -> bool {
        !matches!(self.flight, Flight::None) || self.mappings.is_ending()
    }

    /// Sends the Map, Unmap or UnmapAck that is due. They go ahead of the stream.
    pub(super) fn send_placement_message(&mut self) -> Result<bool, Failure> {
        if !self.allows_control() {
            return Ok(false);
        }
        let answer = self.extents.take_acknowledgement().then_some(Message::UnmapAck);
        let due = answer.or_else(|| self.mappings.take_message());
        due.map_or(Ok(false), |message| self.post_control(message).map(|_| true))
    }
}
