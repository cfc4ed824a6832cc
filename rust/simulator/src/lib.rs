// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The protocol core, tested without a kernel.
//!
//! [`run()`] plays one seed: a random scenario in which two hosts, each with a real `Endpoint` and
//! several threads, talk over a simulated fabric in virtual time. Any broken promise is a panic.
//! One of the two may be a model of OFED or FreeBSD instead. [`script`] plays single exchanges by
//! hand, and [`fuzz`] lets arbitrary bytes play them.
//! [`switch`] plays the upgrade of a TCP connection, and [`explore`] every order of a few calls.

#![forbid(unsafe_code)]

mod calls;
mod datagram;
pub mod explore;
mod fabric;
pub mod fuzz;
mod host;
mod legacy;
mod nic;
mod placement;
mod program;
mod random;
mod regions;
mod run;
mod scenario;
mod scheduler;
pub mod script;
mod stream;
pub mod switch;
mod watch;

pub use nic::{Device, Tally};
pub use random::Chance;
pub use run::run;
pub use scenario::Pairing;
pub use stream::{Pages, URGENT};
