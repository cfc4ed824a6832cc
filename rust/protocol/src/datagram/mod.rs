// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Datagram sockets: their headers, and what a socket knows of each destination.
//!
//! A datagram can always go over UDP. It goes by UD send only while its sender holds a *lease* on
//! the destination, which it gets and renews in one way:
//!
//! ```text
//! sender                                 receiver
//!    | -- Hail or Request, over UDP --------> |   "what is your queue pair?"
//!    | <------------------ Offer, over UDP -- |   its number, and a cookie for this sender
//!    | -- Probe of the full size, by UD ----> |   the cookie, and the sender's own offer
//!    | <---------------- Receipt, over UDP -- |
//! ```
//!
//! So a lease proves that the peer's socket still has that queue pair, that the firewall lets UDP
//! through, and that the fabric delivers. The receiver needs no state for any of it.

mod cookie;
mod header;
mod origin;
mod table;

pub use header::{
    Contact, Control, Cookie, Kind, UdHeader, UdpHeader, CONTACT_LEN, CONTROL_LEN, UDP_HEADER_LEN,
};
pub use origin::{Network, Origin, GRH_LEN};
pub use table::{Destination, Next, Route, Slots, Table, LEASE, RENEWAL, RETRY};
