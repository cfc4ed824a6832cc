// SPDX-License-Identifier: GPL-2.0

//! A keyed hash.

use super::bindings;

/// SipHash-2-4.
pub(crate) fn siphash(key: (u64, u64), data: &[u8]) -> u64 {
    // SAFETY: The data is readable for its length, and may have any alignment.
    unsafe { bindings::sdp_siphash(data.as_ptr().cast(), data.len(), key.0, key.1) }
}
