// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The upgrade of a TCP connection: which path each direction of its stream takes.
//!
//! A [`Machine`] makes every decision, and does nothing itself. Its caller works in three steps:
//!
//! 1. It reports an event, by one of the machine's methods. [`Machine::refresh`] is the event that
//!    something may have changed on TCP or on the link, or that its timer has run out.
//! 2. It takes each [`Action`] from [`Machine::poll`] and carries it out before it takes the next.
//!    Some actions are answered by another event.
//! 3. After each event and each poll it publishes [`Machine::view`], by which the socket's calls
//!    choose their path without a lock.
//!
//! One thread at a time carries out actions. Only [`Machine::claim`], its two answers,
//! [`Machine::vouch`] and [`Machine::drained`] may come from another thread meanwhile.

mod action;
mod facts;
mod follow;
mod machine;
mod policy;
mod pulse;
mod reason;
mod resume;
mod view;

pub use action::Action;
pub use facts::{CloseFacts, EndpointFacts, LinkFacts, SkState, TcpFacts, Upkeep};
pub use follow::{POLL_INTERVAL, UPGRADE_TIMEOUT};
pub use machine::{Machine, TooLate};
pub use reason::Reason;
pub use resume::Overlap;
pub use view::View;
