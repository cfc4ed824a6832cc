// SPDX-License-Identifier: GPL-2.0

//! A locked TCP socket's queues, into which a stream that leaves RDMA puts its bytes.

use super::super::bindings;
use super::sock::Locked;
use super::Tcp;
use crate::sys::prelude::*;
use core::mem::ManuallyDrop;
use core::ops::Deref;
use core::ptr::NonNull;
use kernel::error::to_result;

/// With the packet's own fields, this fits in 16 KiB.
const SEGMENT_LEN: usize = 15 << 10;

/// The latest urgent byte.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Mark {
    pub(crate) sequence: u32,
    /// `urg_data`: the byte, and whether it has arrived and has been read out of band.
    state: u16,
}

impl Mark {
    /// One that has arrived. `byte` is `None` once it has been read out of band.
    pub(crate) fn new(sequence: u32, byte: Option<u8>) -> Self {
        let valid = |byte: u8| bindings::SDP_URG_VALID as u16 | u16::from(byte);
        Self { sequence, state: byte.map_or(bindings::SDP_URG_READ as u16, valid) }
    }

    /// The byte, if it has arrived and has not been read out of band.
    pub(crate) fn byte(self) -> Option<u8> {
        (self.state & bindings::SDP_URG_VALID as u16 != 0).then_some(self.state as u8)
    }

    /// What a read out of band leaves of it.
    pub(crate) fn read_out(self) -> Self {
        match self.state & bindings::SDP_URG_VALID as u16 {
            0 => self,
            _ => Self::new(self.sequence, None),
        }
    }

    pub(crate) fn moved_to(self, sequence: u32) -> Self {
        Self { sequence, ..self }
    }
}

/// # Invariants
///
/// The packet is ours alone, and all its bytes are linear and initialised.
struct Segment(NonNull<bindings::sk_buff>);

impl Segment {
    fn new(len: usize) -> Result<Self> {
        // SAFETY: The caller may sleep.
        NonNull::new(unsafe { bindings::sdp_alloc_zeroed_skb(len as u32) }).map(Self).ok_or(ENOMEM)
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: The packet is valid.
        let data = unsafe { bindings::sdp_sk_buff_data(self.0.as_ptr()) };
        // SAFETY: As above.
        let len = unsafe { bindings::sdp_sk_buff_len(self.0.as_ptr()) };
        // SAFETY: By the invariant.
        unsafe { core::slice::from_raw_parts_mut(data, len as usize) }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: It is ours alone.
        unsafe { bindings::sdp_sk_buff_consume(self.0.as_ptr()) };
    }
}

/// Bytes that are to become a receive queue.
pub(crate) struct Segments {
    segments: KVVec<Segment>,
    filled: usize,
}

impl Segments {
    /// Room for so many, which are to be more than none.
    pub(crate) fn new(len: usize) -> Result<Self> {
        let mut segments = KVVec::with_capacity(len.div_ceil(SEGMENT_LEN), GFP_MAYFAIL)?;
        for start in (0..len).step_by(SEGMENT_LEN) {
            segments
                .push(Segment::new(len.saturating_sub(start).min(SEGMENT_LEN))?, GFP_MAYFAIL)?;
        }
        Ok(Self { segments, filled: 0 })
    }

    /// Appends `len` bytes. `fill` is given each part of their place, with its offset among them.
    pub(crate) fn extend(
        &mut self,
        len: usize,
        mut fill: impl FnMut(usize, &mut [u8]) -> Result,
    ) -> Result {
        let mut done = 0;
        while done < len {
            let segment = self.segments.get_mut(self.filled / SEGMENT_LEN).ok_or(ENOSPC)?;
            let room = segment.bytes().get_mut(self.filled % SEGMENT_LEN..).unwrap_or_default();
            let count = room.len().min(len.saturating_sub(done));
            fill(done, room.get_mut(..count).filter(|_| count > 0).ok_or(ENOSPC)?)?;
            (done, self.filled) = (done.saturating_add(count), self.filled.saturating_add(count));
        }
        Ok(())
    }
}

/// A TCP socket's lock, held.
pub(crate) struct LockedTcp<'a> {
    tcp: &'a Tcp,
    _locked: Locked<'a>,
}

impl Tcp {
    /// Fails as [`Sock::lock`](super::Sock::lock) does.
    pub(crate) fn lock_queues(&self) -> Result<LockedTcp<'_>> {
        Ok(LockedTcp { _locked: self.lock()?, tcp: self })
    }
}

impl Deref for LockedTcp<'_> {
    type Target = Tcp;

    fn deref(&self) -> &Tcp {
        self.tcp
    }
}

impl LockedTcp<'_> {
    fn listens(&self) -> bool {
        u32::from(self.state()) == bindings::TCP_LISTEN
    }

    /// Sends bytes however full the buffer is, and returns how many: fewer if memory is short, or
    /// the connection has failed. An error stays pending for the program. Only `MSG_OOB` and
    /// `MSG_MORE` count in `flags`.
    pub(crate) fn force_send(&self, bytes: &[u8], flags: u32) -> usize {
        if !self.is_accepted() || self.has_error() || self.is_write_shut() {
            return 0;
        }
        let (from, flags) =
            (bytes.as_ptr().cast(), flags & (bindings::MSG_OOB | bindings::MSG_MORE));
        // SAFETY: The socket is TCP's, locked and has its `struct socket`. The bytes are readable.
        let sent = unsafe { bindings::sdp_sock_force_send(self.raw(), from, bytes.len(), flags) };
        if sent < 0 && u32::from(self.state()) == bindings::TCP_CLOSE && !self.has_error() {
            self.set_error(to_result(sent).err().filter(|&error| error != EAGAIN));
        }
        sent.max(0) as usize
    }

    /// Has TCP wake the writers once it has room.
    pub(crate) fn want_space(&self) {
        // SAFETY: The socket is locked, which keeps its `struct socket` in place.
        unsafe { bindings::sdp_sock_want_space(self.raw()) };
    }

    pub(crate) fn shut_read(&self) {
        // SAFETY: The socket is locked.
        unsafe { bindings::sdp_sock_shut_read(self.raw()) };
    }

    /// The sequence number after the last byte that has arrived.
    pub(crate) fn data_end(&self) -> u32 {
        self.rcv_nxt().wrapping_sub(self.has_ended().into())
    }

    /// Copies unread bytes from a sequence number on, and returns how many.
    pub(crate) fn peek(&self, sequence: u32, place: &mut [u8]) -> usize {
        let (to, len) = (place.as_mut_ptr().cast(), place.len());
        // SAFETY: The socket is TCP's and locked, and `place` is writable for its length.
        unsafe { bindings::sdp_sock_copy_unread(self.raw(), sequence, to, len) }
    }

    /// Discards the unread bytes that come before a sequence number.
    pub(crate) fn discard_until(&self, sequence: u32) {
        let count = (sequence.wrapping_sub(self.copied_seq()) as i32).max(0);
        // SAFETY: The socket is TCP's, and locked.
        unsafe { bindings::tcp_read_done(self.raw(), count as usize) };
    }

    pub(crate) fn mark(&self) -> Option<Mark> {
        let mark = Mark { sequence: self.urg_seq(), state: self.urg_data() };
        (mark.state != 0).then_some(mark)
    }

    pub(crate) fn set_mark(&self, mark: Option<Mark>) {
        if let Some(mark) = mark {
            // SAFETY: The socket is TCP's, and locked.
            unsafe { bindings::sdp_sock_set_urg_seq(self.raw(), mark.sequence) };
        }
        // SAFETY: As above.
        unsafe { bindings::sdp_sock_set_urg_data(self.raw(), mark.map_or(0, |mark| mark.state)) };
    }

    /// Does to the urgent byte what a later one would: skips it if it is next, and else makes it
    /// ordinary data.
    pub(crate) fn supersede_urgent(&self) {
        self.discard_until(self.copied_seq().wrapping_add(self.skips_next().into()));
        self.set_mark(None);
    }

    /// Makes these all the unread bytes. They are numbered so as to end where the old ones did, so
    /// nothing changes on the wire.
    pub(crate) fn replace_unread(&self, mut unread: Segments) {
        if self.listens() || unread.segments.is_empty() {
            return;
        }
        // SAFETY: The socket is TCP's, and locked.
        unsafe { bindings::sdp_sock_purge_unread(self.raw()) };
        let mut has_fin = self.has_ended();
        while let Some(segment) = unread.segments.pop() {
            let (packet, fin) =
                (ManuallyDrop::new(segment).0.as_ptr(), core::mem::take(&mut has_fin));
            // SAFETY: As above. The queue takes over the packet, and begins with its next byte.
            unsafe { bindings::sdp_sock_unread(self.raw(), packet, fin) };
        }
    }
}
