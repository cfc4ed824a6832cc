// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A peer that follows the rules of OFED's `ib_sdp`, or of FreeBSD's `sdp`.
//!
//! It is a model made from a description of those two, and from captures of MLNX_OFED 3.4 at
//! work. It shares no code with the core, not even for encoding, and panics at anything that would
//! hurt the original. The tests in `captures` check it against those captures.

#[cfg(test)]
mod captures;
mod engine;
mod program;

pub use program::LegacyProgram;
