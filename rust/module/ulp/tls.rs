// SPDX-License-Identifier: GPL-2.0

//! Yielding the socket to kernel TLS, which calls TCP directly and needs our slot.
//!
//! Some libraries ask for it on every socket and never set a key. So the request is only noted, and
//! the socket is handed over at the first option of level `SOL_TLS`.

use super::giving_way::hand_back;
use crate::connection::Status;
use crate::sys::abi::*;
use crate::sys::prelude::*;
use crate::sys::socket::{OptionIn, OptionOut, TcpSocket};
use crate::upgrade::Upgrade;
use core::sync::atomic::Ordering;
use kernel::sync::Arc;

/// As TCP reports it.
pub(super) const NAME: [u8; 16] = *b"tls\0\0\0\0\0\0\0\0\0\0\0\0\0";

pub(super) fn is_requested(this: &Upgrade) -> bool {
    this.wants_tls.load(Ordering::SeqCst)
}

/// `TCP_ULP`.
pub(super) fn request(this: &Upgrade) -> Result {
    check_state(this)?;
    (!this.wants_tls.swap(true, Ordering::SeqCst)).then_some(()).ok_or(EEXIST)
}

fn check_state(this: &Upgrade) -> Result {
    (this.state() == Status::ESTABLISHED).then_some(()).ok_or(ENOTCONN)
}

fn hand_over(this: &Arc<Upgrade>, socket: TcpSocket<'_>) -> Result {
    check_state(this)?;
    hand_back(this, socket)?;
    match socket.ask_for_ulp(&NAME) {
        // Another thread has done it.
        Err(EEXIST) => Ok(()),
        result => result,
    }
}

/// Sets an option of level `SOL_TLS`, after the request.
pub(super) fn set(
    this: &Arc<Upgrade>,
    socket: TcpSocket<'_>,
    name: u32,
    value: &OptionIn,
) -> Result {
    hand_over(this, socket)?;
    socket.set_option(SOL_TLS, name, value)
}

/// Reads one.
pub(super) fn get(socket: TcpSocket<'_>, name: u32, out: &OptionOut) -> Result {
    if [TLS_TX, TLS_RX].contains(&name) {
        // TCP does not know the level, and TLS would say that it has no key yet.
        let result = socket.get_option(SOL_TLS, name, out);
        return result
            .map_err(|it| if [ENOPROTOOPT, EOPNOTSUPP].contains(&it) { EBUSY } else { it });
    }
    hand_over(&socket.ulp_state().ok_or(EINVAL)?, socket)?;
    socket.get_option(SOL_TLS, name, out)
}
