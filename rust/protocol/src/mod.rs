// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The protocol, without I/O, clock or allocation.
//!
//! These files are compiled twice: by cargo for simulation and fuzzing, and into `sdp.ko`. So they
//! use no `crate::` paths. A panic there is a kernel BUG, hence the lints.

#![forbid(unsafe_code)]
#![deny(
    clippy::arithmetic_side_effects,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::unreachable,
    clippy::unwrap_used
)]

mod call;
mod close;
mod config;
pub mod coverage;
mod credit;
pub mod datagram;
mod endpoint;
mod error;
pub(crate) mod invariant;
mod kept;
mod link;
mod placement;
mod pool;
mod resize;
mod ring;
mod stream;
mod switch;
mod time;
pub mod upgrade;
pub mod wire;
mod zcopy;

pub use call::{Placing, Receiving, RecvOptions, SendOptions, Sending, Step};
pub use close::TcpState;
pub use config::{Config, Keepalive, Peer, Settings, QUEUE_SLOTS};
pub use endpoint::{Endpoint, News, Readiness, Remains, Totals, Unread, Urgency};
pub use error::{Failure, Violation};
pub use link::{
    Access, Completion, Event, Link, MrId, MrRegistration, Path, Pinned, Salvage, Wake, COPY_MAX,
    COPY_MIN,
};
pub use placement::{Buffer, MappingId, Reach, Refusal, MAX_MAPPINGS};
pub use stream::{Destination, Source, Urgent};
pub use switch::Progress;
pub use time::{Instant, Span};
pub use wire::Remote;
