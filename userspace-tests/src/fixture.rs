//! The guest as tests see it: two sides, their sockets and counters, and the module.
//!
//! Fixtures panic when they fail, as tests do.

pub mod datagram;
pub mod launch;
mod machine;
pub mod module;
pub mod network;
pub mod pattern;
mod process;
pub mod qperf;
mod side;
mod stats;
pub(crate) mod sys;
mod transport;
mod upgrade;

pub use machine::{card, counts_instructions, eventually, eventually_within, kernel, provider};
pub use machine::{has_zero_copy, rebuild_network, setting, Kernel, Provider, Stopwatch};
pub use module::{parameter, patient, Parameter};
pub use process::{output, while_asleep, Background};
pub use side::Side;
pub use stats::Stats;
pub use transport::{ask_for_upgrade, int_option, local_address, set_int_option, Transport};
pub use upgrade::{socket_in_mode, switch_after_bytes, Status};
