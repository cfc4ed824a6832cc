// SPDX-License-Identifier: GPL-2.0

//! setsockopt and getsockopt.

use super::{Control, Native, Role};
use crate::connection::Status;
use crate::rdma::route;
use crate::stream::{self, Need};
use crate::sys::abi::*;
use crate::sys::prelude::*;
use crate::sys::socket::{Flag, OptionIn, OptionOut, Socket};

/// What an unconnected TCP socket could not answer for a native one.
const ABSENT: [(u32, u32); 5] = [
    (SOL_TCP, TCP_CONGESTION),
    (SOL_TCP, TCP_ULP),
    (SOL_TCP, TCP_ZEROCOPY_RECEIVE),
    (SOL_IP, IP_MTU),
    (SOL_IPV6, IPV6_MTU),
];

/// These tune TCP's handshake, and so nothing here.
const OF_THE_HANDSHAKE: [(u32, u32); 3] =
    [(SOL_TCP, TCP_SYNCNT), (SOL_TCP, TCP_DEFER_ACCEPT), (SOL_TCP, TCP_FASTOPEN)];

/// Whether an option joins a group or leases a flow label, which no value can stand for.
fn holds_something(key: (u32, u32)) -> bool {
    matches!(
        key,
        (
            SOL_IP,
            IP_ADD_MEMBERSHIP
                | IP_ADD_SOURCE_MEMBERSHIP
                | MCAST_JOIN_GROUP
                | MCAST_JOIN_SOURCE_GROUP
        ) | (SOL_IPV6, IPV6_JOIN_ANYCAST | IPV6_FLOWLABEL_MGR)
    )
}

impl Native {
    pub(super) fn set_sockopt(
        &self,
        socket: &Socket,
        level: u32,
        name: u32,
        value: &OptionIn,
    ) -> Result {
        let set = || self.set_and_apply(socket, level, name, value);
        if !route::steers(level, name) {
            return set();
        }
        let former = self.control.lock().options;
        route::steer(
            &self.sock,
            set,
            || self.check_route(),
            |_| {
                self.control.lock().options = former;
                Err(EBUSY)
            },
        )
    }

    fn set_and_apply(&self, socket: &Socket, level: u32, name: u32, value: &OptionIn) -> Result {
        match (level, name) {
            // The kernel keeps these two for its own families.
            (SOL_SOCKET, SO_REUSEPORT) => {
                let on = value.int()? != 0;
                self.sock.lock()?.set_reuse_port(on);
            }
            (SOL_SOCKET, SO_ZEROCOPY) => match value.int()? {
                value @ (0 | 1) => self.sock.lock()?.set_flag(Flag::ZeroCopy, value != 0),
                _ => return Err(EINVAL),
            },
            // The program would think that it is in force.
            (SOL_SOCKET, _)
                if Need::of_option(level, name, value).is_some_and(Need::is_binding) =>
            {
                return Err(ENOPROTOOPT)
            }
            // As in TCP, the mark is lowered to what a buffer of the program's choice can hold.
            (SOL_SOCKET, SO_RCVLOWAT) => {
                socket.set_generic_option(name, value)?;
                let most = self.sock.chosen_buffers().1.map_or(i32::MAX, |size| (size / 2) as i32);
                self.sock.set_low_water(self.sock.low_water().min(most));
            }
            // OFED's library redirects SO_KEEPALIVE to the family's level.
            (SOL_SOCKET, _) | (AF_INET_SDP, SO_KEEPALIVE) => {
                socket.set_generic_option(name, value)?
            }
            _ => self.set_int(level, name, value)?,
        }
        let control = self.control.lock();
        self.apply_options(&control);
        if let Some(connection) =
            self.connection().filter(|_| (level, name) == (SOL_TCP, TCP_NODELAY))
        {
            // As in TCP, this sends what is corked.
            if matches!(control.options.clone().find(level, name), Some((1, _))) {
                connection.lock().apply(|endpoint| endpoint.push());
            }
        }
        Ok(())
    }

    fn has_level(&self, level: u32) -> bool {
        level == SOL_TCP || level == SOL_IP || level == SOL_IPV6 && self.ipv6
    }

    fn set_int(&self, level: u32, name: u32, value: &OptionIn) -> Result {
        if !self.has_level(level) {
            return Err(ENOPROTOOPT);
        }
        let mut options = self.control.lock().options;
        if options.find(level, name).is_none() {
            return self.set_inert((level, name), value);
        }
        let value = match (level, value.len()) {
            (SOL_IP, 0) if name != IP_FREEBIND => Ok(0),
            (SOL_IP, 1..4) => value.read().map(|[byte]| byte.into()),
            _ => value.int(),
        }?;
        let control = &mut *self.control.lock();
        if (level, name) == (SOL_IPV6, IPV6_V6ONLY) && control.binding.is_some() {
            return Err(EINVAL);
        }
        let (place, values) = control.options.find(level, name).ok_or(ENOPROTOOPT)?;
        *place = values.accept(value).ok_or(EINVAL)?;
        Ok(())
    }

    /// Reading the value may fault, so it is done without the lock, and again if another call has won.
    fn set_inert(&self, key: (u32, u32), value: &OptionIn) -> Result {
        let is_idle =
            OF_THE_HANDSHAKE.contains(&key) || stream::is_idle_setting(key.0, key.1, value);
        if ABSENT.contains(&key) || holds_something(key) || !is_idle {
            return Err(ENOPROTOOPT);
        }
        loop {
            let before = self.control.lock().options.inert;
            let after = before.with((self.sock.net(), self.ipv6), key, value)?;
            let inert = &mut self.control.lock().options.inert;
            if *inert == before {
                *inert = after;
                return Ok(());
            }
        }
    }

    /// Passes the options on to whatever works by them.
    pub(super) fn apply_options(&self, control: &Control) {
        let claims_port = match self.role() {
            Role::Idle { .. } => true,
            Role::Listening(listener) => {
                listener.set_inherited(self.inherited(control));
                true
            }
            Role::Stream(connection) => {
                connection.lock().tune(control.options.tuning(&self.sock));
                // It may share its listener's hold.
                false
            }
        };
        control
            .binding
            .iter()
            .filter(|_| claims_port)
            .for_each(|binding| binding.update(self.claim(control)));
    }

    pub(super) fn get_sockopt(&self, level: u32, name: u32, out: &OptionOut) -> Result {
        if !self.has_level(level) {
            return Err(if self.ipv6 { ENOPROTOOPT } else { EOPNOTSUPP });
        }
        let room = out.room()?;
        if (level, name) == (SOL_TCP, TCP_INFO) {
            return out.write_tcp_info(&self.tcp_info());
        }
        if (level, name) == (SOL_TCP, SDP_STATUS) {
            return self.report().write(out);
        }
        let (mut options, bind_error) = {
            let control = self.control.lock();
            (control.options, control.last_bind_error)
        };
        let stored = match (level, name) {
            (SOL_TCP, TCP_MAXSEG) => Some(self.tcp_info().tcpi_snd_mss as i32).filter(|&it| it > 0),
            _ => options.find(level, name).map(|(value, _)| *value),
        };
        let value = match (level, name, stored) {
            (SOL_TCP, SDP_LAST_BIND_ERR, _) => bind_error.map_or(0, Error::to_errno),
            (.., Some(value)) => value,
            _ if ABSENT.contains(&(level, name)) || !stream::is_listed(level, name) => {
                return Err(ENOPROTOOPT)
            }
            _ => return options.inert.get((self.sock.net(), self.ipv6), (level, name), out),
        };
        match u8::try_from(value) {
            Ok(byte) if level == SOL_IP && room < size_of::<i32>() => out.write(&[byte]),
            _ => out.write_int(value),
        }
    }

    fn tcp_info(&self) -> tcp_info {
        match self.role() {
            Role::Stream(connection) => stream::tcp_info(&connection),
            Role::Idle { .. } => tcp_info { tcpi_state: Status::CLOSE, ..Default::default() },
            Role::Listening(listener) => {
                let (waiting, backlog) = listener.occupancy();
                tcp_info {
                    tcpi_state: Status::LISTEN,
                    tcpi_unacked: waiting as u32,
                    tcpi_sacked: backlog as u32,
                    ..Default::default()
                }
            }
        }
    }
}
