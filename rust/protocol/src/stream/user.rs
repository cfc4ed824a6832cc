// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A program's buffers, from which bytes enter the stream and into which they leave it.

/// The bytes of a send call.
pub trait Source {
    /// How many are left.
    fn left(&self) -> usize;
    /// How many of those could be pinned as one range.
    fn contiguous(&self) -> usize;
    /// Moves the next bytes to `place`, and returns how many. Fewer means a page fault.
    fn copy(&mut self, place: &mut [u8]) -> usize;
    /// Passes over bytes that went without a copy.
    fn skip(&mut self, count: usize);
}

/// The room of a receive call.
pub trait Destination {
    /// How much is left.
    fn left(&self) -> usize;
    /// How much of that could be pinned as one range.
    fn contiguous(&self) -> usize;
    /// Appends `bytes`, and returns how many. Fewer means a page fault.
    fn copy(&mut self, bytes: &[u8]) -> usize;
    /// Passes over room that was filled without a copy, or whose bytes are discarded.
    fn skip(&mut self, count: usize);
}

/// The outcome of reading out of band.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgent {
    /// The urgent byte.
    Byte(u8),
    /// There is none, it was read already, or urgent data is inline.
    None,
}
