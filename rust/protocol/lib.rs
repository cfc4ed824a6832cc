// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The Sockets Direct Protocol as a state machine: start at [`Endpoint`].
//!
//! This file is only cargo's way in. `sdp.ko` mounts the same `src/` as one of its modules.

#![no_std]

#[path = "src/mod.rs"]
mod protocol;

pub use protocol::*;
