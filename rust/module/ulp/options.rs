// SPDX-License-Identifier: GPL-2.0

//! setsockopt and getsockopt. What is not named here is TCP's own.

use super::giving_way::{self, keep_on_tcp};
use super::listen::listen_natively;
use super::{proxy, tls};
use crate::base::status::{Mode, Reason, Transport};
use crate::connection::{Endpoint, Status};
use crate::protocol::upgrade::View;
use crate::rdma::route;
use crate::stream::Need;
use crate::sys::abi::*;
use crate::sys::prelude::*;
use crate::sys::socket::{OptionIn, OptionOut, ProtoOps, TcpSocket};
use crate::upgrade::Upgrade;
use kernel::sync::Arc;

/// Options that would put payload on TCP, or wait for some, before an upgrade.
const NOT_STRICT: [u32; 3] = [TCP_DEFER_ACCEPT, TCP_FASTOPEN, TCP_FASTOPEN_CONNECT];
const OWN_NAME: [u8; 16] = *b"sdp\0\0\0\0\0\0\0\0\0\0\0\0\0";
/// The backlog of the native half of a listener that was inherited.
const INHERITED_BACKLOG: usize = 128;

fn set_mode(this: &Arc<Upgrade>, socket: TcpSocket<'_>, mode: Mode) -> Result {
    let (control, state) = (&mut *this.lock(), this.tcp.state());
    this.claim(control);
    if mode == this.mode() {
        return Ok(());
    }
    match state {
        Status::CLOSE if !proxy::is_in_use(this) && !this.link_has_unread() => {}
        Status::LISTEN if mode != Mode::Native => {}
        Status::LISTEN => return Err(EINVAL),
        _ => return Err(EISCONN),
    }
    proxy::close(this, socket.socket);
    for option in NOT_STRICT.into_iter().filter(|_| mode == Mode::Strict) {
        this.tcp.clear_option(option as i32);
    }
    this.change_mode(control, mode)?;
    if state == Status::LISTEN {
        listen_natively(this, control, socket, INHERITED_BACKLOG)?;
    }
    Ok(())
}

/// A socket that has our protocol without asking must take any other, as it would have without.
fn set_ulp(this: &Arc<Upgrade>, socket: TcpSocket<'_>, value: &OptionIn) -> Result {
    // TCP finds or loads the protocol before it sees that the slot is taken.
    match socket.set_option(SOL_TCP, TCP_ULP, value) {
        Err(EEXIST) if giving_way::can_use_tcp(this) && !tls::is_requested(this) => {}
        result => return result,
    }
    match value.name()? {
        tls::NAME => tls::request(this),
        _ if !this.is_covered() => Err(EEXIST),
        OWN_NAME => set_mode(this, socket, Mode::Auto),
        // No other protocol can have a listener.
        _ if this.tcp.state() == Status::LISTEN => Err(ENOTCONN),
        name => giving_way::hand_back(this, socket).and_then(|()| socket.ask_for_ulp(&name)),
    }
}

fn retune(this: &Upgrade) {
    this.retune();
    proxy::native(this).iter().for_each(|native| native.follow(&this.tcp, this.zcopy_threshold()));
}

pub(super) fn set(
    this: &Arc<Upgrade>,
    socket: TcpSocket<'_>,
    (level, name): (u32, u32),
    value: &OptionIn,
) -> Result {
    match (level, name) {
        // The switch lifts the cork for a moment.
        (SOL_TCP, TCP_CORK) => {
            let (on, _control) = (value.int()? != 0, this.lock());
            this.tcp.set_cork(on);
        }
        (SOL_TCP, SDP_MODE) => {
            return set_mode(this, socket, Mode::from_number(value.int()? as u32).ok_or(EINVAL)?)
        }
        (SOL_TCP, SDP_MOVE) => {
            let transport = Transport::from_number(value.int()? as u32).ok_or(EINVAL)?;
            return proxy::substitute(this)
                .map_or_else(|| this.move_to(transport), |_| Err(EOPNOTSUPP));
        }
        (SOL_TCP, SDP_ZCOPY_THRESH) => match value.int()? as u32 {
            size @ (0 | SDP_ZCOPY_THRESH_MIN..=SDP_ZCOPY_THRESH_MAX) => {
                this.set_zcopy_threshold(size as i32)
            }
            _ => return Err(EINVAL),
        },
        (SOL_TCP, _) if this.is_strict() && NOT_STRICT.contains(&name) => {
            return value.int().map(drop)
        }
        (SOL_TCP, TCP_ULP) => return set_ulp(this, socket, value),
        (SOL_TLS, _) if tls::is_requested(this) => return tls::set(this, socket, name, value),
        // It would put TCP's own table of calls back.
        (SOL_IPV6, IPV6_ADDRFORM) => return Err(EBUSY),
        _ if route::steers(level, name) => {
            let set = || socket.set_option(level, name, value).map(|()| retune(this));
            let check =
                || proxy::native(this).map_or_else(|| this.check_route(), |it| it.check_route());
            let result = route::steer(&this.tcp, set, check, |why| keep_on_tcp(this, why.into()));
            return result.inspect_err(|_| retune(this));
        }
        _ => match Need::of_option(level, name, value) {
            Some(need) => giving_way::set(this, need, || socket.set_option(level, name, value))?,
            None => socket.set_option(level, name, value)?,
        },
    }
    retune(this);
    // As in TCP, this sends what is corked.
    if (level, name) == (SOL_TCP, TCP_NODELAY) && value.int().is_ok_and(|on| on != 0) {
        this.connection().iter().for_each(|connection| connection.lock().apply(Endpoint::push));
    }
    Ok(())
}

pub(super) fn get(
    this: &Upgrade,
    socket: TcpSocket<'_>,
    (level, name): (u32, u32),
    out: &OptionOut,
) -> Result {
    match (level, name, proxy::substitute(this)) {
        (SOL_TCP, SDP_MODE, _) => out.write_int(this.mode() as i32),
        (SOL_TCP, SDP_ZCOPY_THRESH, _) => out.write_int(this.zcopy_threshold()),
        (SOL_TCP, SDP_STATUS | TCP_INFO, Some(native)) => {
            native.get_option(socket.socket, level, name, out)
        }
        (SOL_TCP, SDP_STATUS, None) => this.report().write(out),
        (SOL_TCP, TCP_INFO, None) => out.write_tcp_info(&this.tcp_info()),
        (SOL_TCP, TCP_ULP, _) if tls::is_requested(this) => out.write(&tls::NAME),
        (SOL_TLS, ..) if tls::is_requested(this) => tls::get(socket, name, out),
        (SOL_TCP, TCP_ZEROCOPY_RECEIVE, _) => {
            let this = socket.ulp_state::<Upgrade>().ok_or(EINVAL)?;
            let kept = keep_on_tcp(&this, Reason::DirectReader);
            kept.and_then(|()| this.await_return(View::has_link)).map_err(|_| EOPNOTSUPP)?;
            socket.get_option(level, name, out)
        }
        _ => socket.get_option(level, name, out),
    }
}
