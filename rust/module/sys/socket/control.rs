// SPDX-License-Identifier: GPL-2.0

//! The control messages of `sendmsg`.

use super::Outgoing;

impl Outgoing {
    #[inline(always)]
    pub(crate) fn has_control(&self) -> bool {
        self.control_room() != 0
    }

    /// The level, type and data of each, up to the first that is malformed.
    pub(crate) fn control_messages(&self) -> impl Iterator<Item = (u32, u32, &[u8])> {
        let mut rest = self.metadata().control;
        core::iter::from_fn(move || {
            // A `cmsghdr`, whose length counts the header too.
            let (len, after) = rest.split_first_chunk()?;
            let (level, after) = after.split_first_chunk()?;
            let (kind, after) = after.split_first_chunk()?;
            let len = usize::from_ne_bytes(*len);
            let data = rest.get(rest.len().saturating_sub(after.len())..len)?;
            rest = rest.get(len.checked_next_multiple_of(size_of::<usize>())?..).unwrap_or(&[]);
            Some((u32::from_ne_bytes(*level), u32::from_ne_bytes(*kind), data))
        })
    }
}
