// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The protocol core, tested without a kernel.
//!
//! [`run`] plays one seed: a random scenario in which two hosts, each with a real `Endpoint` and
//! several threads, talk over a simulated fabric in virtual time. Any broken promise is a panic.

#![forbid(unsafe_code)]

mod calls;
mod fabric;
mod host;
mod legacy;
mod nic;
mod program;
mod random;
mod run;
mod scenario;
mod scheduler;
mod stream;

pub use nic::Tally;
pub use run::{run, Pairing};
