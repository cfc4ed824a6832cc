// SPDX-License-Identifier: GPL-2.0

//! Sockets: the objects, the arguments of their calls, and the tables of those calls.

mod calls;
mod family;
mod file;
mod message;
mod option;
mod sock;

pub(crate) use calls::{Accept, Calls};
pub(crate) use family::{Family, NewSocket, Registration};
pub(crate) use file::{PollTable, Socket};
pub(crate) use message::{Incoming, Outgoing};
pub(crate) use option::{OptionIn, OptionOut};
pub(crate) use sock::{Flag, Sock, SockOptions};
