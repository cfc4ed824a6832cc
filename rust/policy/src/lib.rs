//! Puts a program's TCP sockets in the mode that its environment and its rule file ask for, and
//! says whether its UDP sockets are to be SDP's.
//!
//! `libsdp.so` does this from inside the program, and the supervisor of `sdp run` from outside.
//! Loading [`Settings`] and making a [`Policy`] allocate. Using a policy neither allocates nor
//! locks, and leaves no descriptor open, so it is safe in a signal handler and after `fork()`.

#![deny(unsafe_code)]

pub mod address;
mod log;
mod policy;
pub mod settings;
pub mod ulp;

pub use log::{Level, Log};
pub use policy::{Policy, Refusal};
pub use settings::{Mode, Settings};
