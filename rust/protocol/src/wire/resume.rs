// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The record with which one direction of a stream goes on over TCP, after its link has ended.
//!
//! A receiver may have missed the Switch, and would then take a record for payload. So a sender
//! writes one only if some of its payload was acknowledged. Otherwise it repeats all that it gave
//! the link, with no record. A receiver that has had payload must tell the two apart. It knows the
//! link's first byte, with which a plain replay begins, and a record begins with its complement.

use super::super::error::Violation;

/// The length of the record.
pub const RESUME_LEN: usize = 12;
const MAGIC: [u8; 3] = *b"SDP";

/// What follows on TCP is the link's payload from this offset on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resume(pub u64);

impl Resume {
    /// Encodes it for a link whose payload began with `first_byte`.
    pub fn emit(self, first_byte: u8) -> [u8; RESUME_LEN] {
        let ([s, d, p], [a, b, c, e, f, g, h, i]) = (MAGIC, self.0.to_be_bytes());
        [!first_byte, s, d, p, a, b, c, e, f, g, h, i]
    }

    /// How many bytes of TCP's, from `head` on, say nothing new to a receiver that has `received` so
    /// many from the link. That is `None` while `head` is too short to tell.
    pub fn overlap(head: &[u8], first_byte: u8, received: u64) -> Result<Option<u64>, Violation> {
        match (head.first(), head.first_chunk::<RESUME_LEN>()) {
            (Some(&first), _) if first == first_byte => Ok(Some(received)),
            (Some(&first), _) if first != !first_byte => Err(Violation::Type),
            (_, None) => Ok(None),
            (_, Some(&[_, s, d, p, ref offset @ ..])) if [s, d, p] == MAGIC => {
                let repeated = received.checked_sub(u64::from_be_bytes(*offset));
                Ok(Some(repeated.ok_or(Violation::Overrun)?.saturating_add(RESUME_LEN as u64)))
            }
            _ => Err(Violation::Field),
        }
    }
}
