// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What the protocol needs of a queue pair and of memory.

use super::error::Failure;
use super::wire::{Header, Message};
use core::ops::DerefMut;

/// The longest message that every link takes in [`Link::post_copy`].
pub const COPY_MIN: usize = 64;
/// The longest message that is ever given to [`Link::post_copy`].
pub const COPY_MAX: usize = 256;

/// A range of memory as a peer names it in an RDMA Read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The R_Key.
    pub key: u32,
    /// The first byte.
    pub address: u64,
    /// The number of bytes.
    pub len: u32,
}

/// The end of an operation. All but receives complete in the order in which they were posted.
#[derive(Debug)]
pub enum Completion<B> {
    /// A message of this length is in the oldest posted buffer.
    Received(B, usize),
    /// A Send is done, with this many bytes of payload. Its buffer comes back now, or with a later one.
    Sent(Option<B>, usize),
    /// The peer's device answered [`Link::post_probe`].
    Probed,
    /// [`Link::read_to_buffer`] has filled this many bytes of the buffer.
    Staged(B, usize),
    /// [`Link::read_to_pages`] is done, and the pages are released.
    Read,
    /// The key of [`Link::expose`] is dead, and the pages are released.
    Revoked,
    /// The queue pair was closed under an operation, as iWARP does when the peer disconnects.
    Flushed,
    /// An operation failed, and so will all others.
    Failed(Failure),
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
    /// By RDMA Read into kernel buffers, and copied from there.
    Staged,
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
}

/// One reliable connection, and memory for it.
///
/// An operation takes ownership of the memory that it uses and a [`Completion`] gives it back, so
/// the protocol cannot touch what the device may. An error from a post means a broken link.
pub trait Link {
    /// Memory for one message.
    type Buffer: DerefMut<Target = [u8]>;
    /// A program's pages, pinned. Dropping them unpins them.
    type Pages;
    /// Storage for a queue.
    type Slots<T>: DerefMut<Target = [Option<T>]>;

    /// Allocates `count` empty slots.
    fn slots<T>(&mut self, count: usize) -> Option<Self::Slots<T>>;

    /// Allocates a buffer of exactly `size` bytes.
    fn allocate(&mut self, size: usize) -> Option<Self::Buffer>;

    /// Takes the next completion.
    fn poll(&mut self) -> Option<Completion<Self::Buffer>>;

    /// Posts a buffer for the peer's next message.
    fn post_receive(&mut self, buffer: Self::Buffer) -> Result<(), Failure>;

    /// Whether the send queue can take any one of the operations below, and then a Send.
    fn has_room(&self) -> bool;

    /// Sends a short message, copying it at once.
    fn post_copy(&mut self, message: &[u8], payload: usize) -> Result<(), Failure>;

    /// Sends the first `len` bytes of a buffer.
    fn post_buffer(
        &mut self,
        buffer: Self::Buffer,
        len: usize,
        payload: usize,
    ) -> Result<(), Failure>;

    /// Posts an empty RDMA operation, which completes once the peer's device has answered it.
    fn post_probe(&mut self) -> Result<(), Failure>;

    /// Lets the peer read the pages, or the first part of them, and copies their first bytes to
    /// `head`. Returns `None`, having released them, if they cannot be registered.
    fn expose(&mut self, pages: Self::Pages, head: &mut [u8]) -> Result<Option<Remote>, Failure>;

    /// Kills the key of [`Link::expose`]. With `cancelled`, a Read may still have been under way.
    fn revoke(&mut self, cancelled: bool) -> Result<(), Failure>;

    /// Reads as much of `from` as fits into the pages, and returns how much that is: zero, with
    /// nothing posted and the pages released, if they cannot be registered.
    fn read_to_pages(&mut self, pages: Self::Pages, from: Remote) -> Result<u32, Failure>;

    /// Reads all of `from` into a buffer that is long enough.
    fn read_to_buffer(&mut self, buffer: Self::Buffer, from: Remote) -> Result<(), Failure>;

    /// Frees whatever is kept only to make the next transfer faster.
    fn trim(&mut self);

    /// Counts and traces.
    fn note(&mut self, event: Event);
}
