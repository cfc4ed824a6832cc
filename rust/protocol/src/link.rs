// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What the protocol needs of a queue pair and of memory.

use super::error::Failure;
use super::wire::{Header, Message, Remote, HEADER_LEN};
use core::ops::DerefMut;

/// The longest message that every link takes in [`Link::post_copy`].
pub const COPY_MIN: usize = 64;
/// The longest message that is ever given to [`Link::post_copy`].
pub const COPY_MAX: usize = HEADER_LEN + 256;

/// Names a memory region: pages that the link has registered under a key. The name may be used
/// again once that key is invalidated.
pub type MrId = u16;

/// What the peer may do with a region. We may write from any.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub enum Access {
    /// Nothing.
    Local,
    /// Read it.
    Read,
    /// Write to it.
    Write,
}

/// A memory region and the addresses that it covers, or the pages back if they cannot be
/// registered.
pub type MrRegistration<P> = Result<(MrId, Remote), P>;

/// A range of memory that is held in place. Dropping it lets it go.
pub trait Pinned: Sized {
    /// The number of bytes.
    fn size(&self) -> usize;

    /// Copies the bytes from an offset on, which are enough to fill `place`.
    fn copy(&self, offset: usize, place: &mut [u8]);

    /// Appends `more` if one region could hold both, and hands it back if not.
    fn join(&mut self, more: Self) -> Option<Self>;
}

/// The end of an operation. All but receives complete in the order in which they were posted.
#[derive(Debug, Hash)]
pub enum Completion<B, P> {
    /// A message of this length is in the oldest posted buffer. It may have invalidated a region's
    /// key.
    Received(B, usize, Option<MrId>),
    /// A Send or [`Link::write_buffer`] is done, with this many bytes of payload. Its buffer comes
    /// back now, or with a later one.
    Sent(Option<B>, usize),
    /// [`Link::write_from_mr`] is done, with this many bytes.
    Written(MrId, usize),
    /// The peer's device answered [`Link::post_probe`].
    Probed,
    /// [`Link::read_to_buffer`] has filled this many bytes of the buffer.
    Staged(B, usize),
    /// [`Link::read_to_pages`] is done, and these are its pages.
    Read(P),
    /// [`Link::register_mr`] is done, if it was alone.
    Registered,
    /// The region's key is invalidated, and these are its pages.
    Invalidated(MrId, P),
    /// The queue pair was closed under an operation, as iWARP does when the peer disconnects.
    Flushed,
    /// An operation failed, and so will all others.
    Failed(Failure),
}

/// What a destroyed link still had of the bytes that it was sending.
pub enum Salvage<B, P> {
    /// A buffer. They come in the order in which they were posted, even if that failed.
    Buffer(B),
    /// The pages of a region.
    Pages(MrId, P),
}

/// Which completions must wake the endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wake {
    /// Only messages, which our peers all mark as solicited. Other completions can wait.
    Solicited,
    /// Every one.
    Always,
}

/// The way that payload took.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// In a message, copied at both ends.
    Buffered,
    /// By RDMA Read, from or into the program's own pages.
    Direct,
    /// By RDMA Read into our kernel buffers, or by RDMA Write from them: copied at this end.
    Staged,
    /// By RDMA Write, from or into the program's own pages.
    Written,
    /// To a mapping, from the program's own pages. It is no part of the stream.
    Placed,
    /// To a mapping, from a kernel buffer.
    PlacedCopy,
}

/// Something worth counting or tracing.
#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// A message was posted.
    Sent(Header, Message),
    /// A well-formed message arrived.
    Received(Header, Message),
    /// Payload left.
    BytesOut(Path, usize),
    /// Payload arrived.
    BytesIn(Path, usize),
    /// Payload began to wait for credits.
    OutOfCredits,
    /// An advertisement was not taken up in time.
    AdvertisementExpired,
    /// The connection failed.
    Failed(Failure),
    /// The link failed, and the stream is to go on over TCP.
    Stranded(Failure),
}

/// One reliable connection, and memory for it.
///
/// An operation takes ownership of the memory that it uses and a [`Completion`] gives it back, so
/// the protocol cannot touch what the device may. An error from a post means a broken link.
pub trait Link {
    /// Memory for one message.
    type Buffer: DerefMut<Target = [u8]>;
    /// A program's pages.
    type Pages: Pinned;
    /// Storage for a queue.
    type Slots<T>: DerefMut<Target = [Option<T>]>;

    /// Allocates `count` empty slots.
    fn slots<T>(&mut self, count: usize) -> Option<Self::Slots<T>>;

    /// Allocates a buffer of exactly `size` bytes.
    fn allocate(&mut self, size: usize) -> Option<Self::Buffer>;

    /// Says how many bytes of buffers the connection has, or has promised to post. Returns whether
    /// its owner has memory to spare for more.
    fn hold(&mut self, bytes: usize) -> bool;
    /// Whether a closed socket's data, which has waited as long as TCP's would, may go on waiting.
    fn may_linger(&mut self) -> bool;

    /// Takes the next completion. Unless `afresh`, it may overlook any that came after the last call.
    fn poll(&mut self, afresh: bool) -> Option<Completion<Self::Buffer, Self::Pages>>;

    /// Posts a buffer for the peer's next message. Hands it back if the device is short of memory.
    fn post_receive(&mut self, buffer: Self::Buffer) -> Result<Option<Self::Buffer>, Failure>;

    /// Whether the send queue can take any one of the operations below, and then a Send.
    fn has_room(&self) -> bool;

    /// Sends a short message, copying it at once. Its arrival `invalidates` a key of the peer's.
    fn post_copy(
        &mut self,
        message: &[u8],
        payload: usize,
        invalidates: Option<u32>,
    ) -> Result<(), Failure>;

    /// The same with no completion, unless it fails. Its room in the send queue is freed with the
    /// operation that follows.
    fn post_unsignalled(&mut self, message: &[u8]) -> Result<(), Failure>;

    /// Sends the first `len` bytes of a buffer.
    fn post_buffer(
        &mut self,
        buffer: Self::Buffer,
        len: usize,
        payload: usize,
    ) -> Result<(), Failure>;

    /// Posts an empty RDMA operation, which completes once the peer's device has answered it.
    fn post_probe(&mut self) -> Result<(), Failure>;

    /// Registers the pages from an offset on, or the first part of that. After an error the link
    /// keeps them until it is destroyed.
    ///
    /// Its room in the send queue is freed with the operation that follows. If none need follow, it
    /// must be `alone`, and is an operation itself.
    fn register_mr(
        &mut self,
        pages: Self::Pages,
        offset: usize,
        access: Access,
        alone: bool,
    ) -> Result<MrRegistration<Self::Pages>, Failure>;

    /// Invalidates a region's key. If the peer has, it may post nothing and return the pages at
    /// once.
    fn invalidate_mr(&mut self, mr: MrId) -> Result<Option<Self::Pages>, Failure>;

    /// Fills `to` from an address within a region's range. The device may learn of it only with the
    /// next Send, or by [`Self::ring_doorbell`].
    fn write_from_mr(&mut self, mr: MrId, from: u64, to: Remote) -> Result<(), Failure>;

    /// Says that nothing more is about to be posted.
    fn ring_doorbell(&mut self) -> Result<(), Failure>;

    /// Fills `to` from an offset in a buffer.
    fn write_buffer(
        &mut self,
        buffer: Self::Buffer,
        from: usize,
        to: Remote,
    ) -> Result<(), Failure>;

    /// Lets go of pages that no call waits for. So many of their bytes went without a copy.
    fn release(&mut self, pages: Self::Pages, uncopied: usize);

    /// Reads as much of `from` as fits into the pages, and returns how much that is: zero, with
    /// nothing posted and the pages released, if they cannot be registered.
    fn read_to_pages(&mut self, pages: Self::Pages, from: Remote) -> Result<u32, Failure>;

    /// Reads all of `from` into a buffer that is long enough.
    fn read_to_buffer(&mut self, buffer: Self::Buffer, from: Remote) -> Result<(), Failure>;

    /// Whether the program still has these pages at the addresses that they were pinned from. Only
    /// a call in its address space asks.
    fn is_in_place(&mut self, pages: &mut Self::Pages) -> bool;
    /// The same for a region's pages.
    fn mr_is_in_place(&mut self, mr: MrId) -> bool;

    /// Frees whatever is kept only to make the next transfer faster.
    fn trim(&mut self);

    /// Counts and traces.
    fn note(&mut self, event: Event);
}
