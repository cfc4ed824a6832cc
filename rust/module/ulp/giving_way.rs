// SPDX-License-Identifier: GPL-2.0

//! The options and control messages that need TCP: the stream goes back there, or they are refused.

use super::proxy;
use crate::base::status::{Mode, Reason};
use crate::protocol::upgrade::View;
use crate::stream::{self, Need};
use crate::sys::prelude::*;
use crate::sys::socket::{Outgoing, TcpSocket};
use crate::upgrade::Upgrade;
use kernel::sync::Arc;

pub(super) fn can_use_tcp(this: &Upgrade) -> bool {
    ![Mode::Strict, Mode::Native].contains(&this.mode()) && proxy::substitute(this).is_none()
}

fn begin_return(this: &Arc<Upgrade>, reason: Reason) -> Result {
    let control = &mut *this.lock();
    proxy::substitute(this).map_or_else(|| this.keep_on_tcp(control, reason), |_| Err(EBUSY))
}

/// Returns once the program's next bytes go by TCP. Fails with `EBUSY` if they cannot.
pub(super) fn keep_on_tcp(this: &Arc<Upgrade>, reason: Reason) -> Result {
    begin_return(this, reason)?;
    this.await_return(View::has_switched)
}

/// Brings the stream back, and makes the socket a plain TCP socket for good.
pub(super) fn hand_back(this: &Arc<Upgrade>, socket: TcpSocket<'_>) -> Result {
    keep_on_tcp(this, Reason::SocketOption)?;
    this.await_return(View::has_link)?;
    let control = &mut *this.lock();
    // Another thread may have begun a new connection meanwhile.
    if this.view().has_link() || !can_use_tcp(this) || proxy::native(this).is_some() {
        return Err(EBUSY);
    }
    // Calls that are still in our table must start neither a link nor a native socket.
    this.note_hidden_need(control);
    this.list(control);
    socket.give_ulp_up::<Upgrade>(this)
}

/// Sets an option that needs TCP. Only one that TCP accepts keeps the stream there.
pub(super) fn set(this: &Arc<Upgrade>, need: Need, set: impl FnOnce() -> Result) -> Result {
    if !can_use_tcp(this) {
        return if need.is_binding() { Err(ENOPROTOOPT) } else { set() };
    }
    // Most options cannot be taken back. One that is unlisted is most likely unknown to TCP too.
    this.check_return().map_err(|busy| if need == Need::Unlisted { ENOPROTOOPT } else { busy })?;
    if need == Need::Sequence {
        this.leave_for_option()?;
        this.await_return(View::has_link)?;
    }
    set()?;
    if need == Need::Unlisted {
        this.note_hidden_need(&mut this.lock());
    }
    begin_return(
        this,
        if need == Need::Protection { Reason::Secured } else { Reason::SocketOption },
    )?;
    // The option is set and the link has ended, so a signal must not make the call fail.
    this.await_return(View::has_switched).or(Ok(()))
}

/// Prepares for a send that has control messages. The send itself reports those that are invalid.
#[cold]
pub(super) fn before_send(this: &Arc<Upgrade>, message: &Outgoing) -> Result {
    if !stream::control_needs_tcp(message) || message.check_control(&this.tcp).is_err() {
        return Ok(());
    }
    if !can_use_tcp(this) || this.check_return().is_err() {
        return Err(EOPNOTSUPP);
    }
    keep_on_tcp(this, Reason::SocketOption)
}
