// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Direct placement: buffers that one side maps, and the other writes to at will.
//!
//! ```text
//! mapping side                          writing side
//!     Map ...    ------------------------------>     one for each region of the mapping
//!                <==============================  RDMA Write ...
//!     Unmap      ------------------------------>
//!                <------------------------------  UnmapAck, behind its last Write
//!     invalidates the keys
//! ```
//!
//! Map and Write are posted ahead of any later byte of the stream, on the same queue pair.

mod extents;
mod mappings;
mod table;

pub(super) use extents::Extents;
pub(super) use mappings::Mappings;
pub use mappings::{Buffer, MappingId, Reach};

/// The most mappings of one connection, and the most regions in all of them.
pub const MAX_MAPPINGS: usize = 1024;

/// Why a mapping or a write is not made. The connection is none the worse.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The peer or our device does not do direct placement.
    Unsupported,
    /// The link is gone.
    Closed,
    /// The range is empty or ends beyond 2^63, or the buffer is not one that is mapped.
    Invalid,
    /// The offsets overlap another mapping's.
    Overlap,
    /// [`MAX_MAPPINGS`] is reached.
    TooMany,
    /// Memory or a memory region could not be had.
    NoMemory,
    /// The write does not lie within one mapping of the peer's.
    Unmapped,
}
