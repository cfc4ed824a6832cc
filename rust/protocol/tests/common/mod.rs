// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Spelling messages out.

/// The bytes that pairs of hexadecimal digits stand for.
pub fn hex(text: &str) -> Vec<u8> {
    text.split_whitespace().map(|pair| u8::from_str_radix(pair, 16).unwrap()).collect()
}

/// A copy of a message with one field replaced.
pub fn with(message: &[u8], offset: usize, field: &[u8]) -> Vec<u8> {
    let mut changed = message.to_vec();
    changed[offset..offset + field.len()].copy_from_slice(field);
    changed
}
