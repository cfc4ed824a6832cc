// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The fast path, for a connection on which nothing but Data and credits is going on.
//!
//! Each [`Endpoint::drive`] finds out whether the connection may take it. Only a few frequent
//! events keep that verdict: Data arriving, a Send completing, and a call copying bytes. They then
//! skip every question whose answer it implies. With debug assertions, as in the simulator, the
//! questions are asked all the same.

use super::super::call::Turn;
use super::super::error::Failure;
use super::super::link::Link;
use super::placing::Flight;
use super::Endpoint;

impl<L: Link> Endpoint<L> {
    /// Whether the connection is open both ways, with no advertisement, switch or change under way.
    pub fn on_fast_path(&self) -> bool {
        self.on_fast_path
    }

    pub(super) fn allows_fast_path(&self) -> bool {
        self.zcopy_send.is_empty()
            && self.sink.is_at_rest()
            && self.pipeline.is_at_rest()
            && self.sink_avail.is_at_rest()
            && self.close.is_open(&self.stream.shutdown)
            && self.switch.is_over()
            && self.established
            && self.peer.marked
            && !(self.owes_probe || self.owes_ping || self.owes_update)
            && !self.posted.owes_answer()
            && self.peer_buffers.is_at_rest()
            && matches!(self.flight, Flight::None)
            && self.mappings.is_at_rest()
            && self.extents.is_at_rest()
    }

    /// Does what [`Self::drive`] does, after one of the events that keep a connection on the fast
    /// path.
    #[inline]
    pub(super) fn drive_fast(&mut self) {
        if !self.on_fast_path {
            return self.drive();
        }
        let is_idle = self.stream.tx.is_empty()
            && self.posted.is_full()
            && self.clocks.short_of_memory.is_none()
            && !self.credits.owes_update(self.posted.count(), false);
        if self.needs_acknowledgement() {
            return self.drive();
        } else if is_idle {
            self.pushing = false;
            self.clocks.queue_emptied();
        } else if self.stream.tx.has_full_segment() {
            // Bulk may call for another mode.
            return self.drive();
        } else if let Err(failure) = self.transmit_fast() {
            return self.fail(failure);
        } else if self.needs_acknowledgement() {
            return self.drive();
        }
        debug_assert!(
            self.allows_fast_path() && !(self.link.has_room() && self.post_next() != Ok(false))
        );
    }

    fn transmit_fast(&mut self) -> Result<(), Failure> {
        self.replenish()?;
        // There is one segment at most, and it carries credits too.
        if self.link.has_room() && (self.stream.tx.is_empty() || !self.send_data()?) {
            self.send_update()?;
        }
        self.watch_queue();
        Ok(())
    }

    /// Whether a short write may be able to join a message that is waiting.
    pub fn is_coalescing(&self) -> bool {
        !self.stream.tx.is_empty()
    }

    /// Adds a whole write of `len` bytes to the message that is waiting, if it still has to wait
    /// then. `copy` fills their place or takes none of them, and says which.
    ///
    /// This needs no [`Self::advance`], and changes nothing that the owner must act on.
    pub fn coalesce(
        &mut self,
        len: usize,
        more: bool,
        copy: impl FnOnce(&mut [u8]) -> bool,
    ) -> bool {
        let is_unnoticed = self.on_fast_path
            && self.send_turn == Turn::Free
            && more == self.more
            && (1..=self.peer_buffers.size() / 2).contains(&len)
            && self.stream.tx.is_writable(&self.settings, len);
        let joined = is_unnoticed && self.stream.tx.join(len, copy);
        if joined {
            self.zcopy_send.copied(len);
        }
        joined
    }

    /// Gives a read the `len` bytes that it wants, if that leaves more in the same buffer. `copy`
    /// takes all of them or none, and says which.
    ///
    /// This needs no [`Self::advance`], and changes nothing that the owner must act on.
    pub fn recv_fast(&mut self, len: usize, copy: impl FnOnce(&[u8]) -> bool) -> bool {
        let is_unnoticed = self.on_fast_path
            && self.recv_turn == Turn::Free
            && len > 0
            && !self.sink_avail.requests_pipeline()
            && self.stream.rx.available() >= len.saturating_add(self.settings.low_water);
        let copied = is_unnoticed && self.stream.rx.consume_part(len, copy);
        if copied {
            self.sink.observe_reader(len, &self.config);
        }
        copied
    }
}
