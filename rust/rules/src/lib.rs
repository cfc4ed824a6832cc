//! `libsdp.conf`: which programs use SDP, at which addresses.
//!
//! ```text
//! use {sdp|tcp|both} {server|listen|client|connect} PROGRAM {*|ADDRESS[/PREFIX]}:{*|PORT|PORT-PORT}
//! use {sdp|udp} datagram PROGRAM
//! log [destination {stderr|syslog|file PATH}] [min-level N]
//! ```
//!
//! The format is that of OFED's libsdp, and a file that was valid once keeps its meaning for
//! ever, oddities included. So the language grows only by words that are mistakes today, and
//! OFED's rules are about stream sockets alone.

#![deny(unsafe_code)]

mod endpoint;
mod file;
#[doc(hidden)]
pub mod fuzz;
mod pattern;
mod rule;
mod statement;
mod word;

pub use endpoint::{Endpoint, Hosts};
pub use file::{Diagnostic, RuleFile, Severity, DIAGNOSTIC_LIMIT, SIZE_LIMIT};
pub use pattern::Pattern;
pub use rule::{DatagramRule, Destination, LogSettings, Role, Rule, Transport};
pub use word::quoted;
