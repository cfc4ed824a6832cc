// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The buffer that SrcAvail, SinkAvail and Map describe.

/// A range of memory as a peer names it in an RDMA Read or Write.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Remote {
    /// The R_Key.
    pub key: u32,
    /// The first byte.
    pub address: u64,
    /// The number of bytes.
    pub len: u32,
}

impl Remote {
    /// What follows so many bytes.
    pub const fn after(self, count: u32) -> Self {
        Self {
            key: self.key,
            address: self.address.wrapping_add(count as u64),
            len: self.len.saturating_sub(count),
        }
    }

    /// At most so many of the first bytes.
    pub fn first(self, count: usize) -> Self {
        Self { len: self.len.min(count.try_into().unwrap_or(u32::MAX)), ..self }
    }
}
