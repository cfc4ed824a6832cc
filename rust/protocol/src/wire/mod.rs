// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Messages as OFED lays them out. Every integer is big-endian and nothing is padded.

pub(super) mod cursor;
mod hello;
mod kind;
mod message;
mod proof;
mod rejection;
mod remote;
mod resume;

pub use hello::{Capabilities, Hello, HelloParams, Marker, Purpose, HELLO_ACK_LEN, HELLO_LEN};
pub use kind::MESSAGE_NAMES;
pub use message::{
    Extent, Header, Message, Mode, Sequence, HEADER_LEN, MAX_ADVERTS, SRC_AVAIL_LEN,
};
pub use proof::Secret;
pub use rejection::Rejection;
pub use remote::Remote;
pub use resume::{Resume, RESUME_LEN};

/// The connection manager's service ID for an SDP port.
pub const fn service_id(port: u16) -> u64 {
    0x1_0000 | port as u64
}
