// SPDX-License-Identifier: GPL-2.0

//! Connecting: by TCP, natively, or natively once TCP has been refused.

use super::{Carrier, Mode, Upgrade};
use crate::connection::{Status, Wait};
use crate::native::Native;
use crate::sys::abi::*;
use crate::sys::address::{self, RawAddress};
use crate::sys::prelude::*;
use crate::sys::socket::{ProtoOps, Socket, TcpSocket};
use kernel::sync::Arc;

impl Upgrade {
    pub(super) fn connect_to(
        self: &Arc<Self>,
        socket: TcpSocket<'_>,
        address: &[u8],
        blocking: bool,
    ) -> Result {
        self.fall_back(socket);
        let mut machine = self.machine.lock();
        self.list(&mut machine);
        if self.mode() == Mode::Both && self.substitute().is_some_and(|native| native.is_idle()) {
            self.close_native(socket.socket);
        }
        if self.mode() == Mode::Native || self.substitute().is_some() {
            let native = self.native()?;
            self.set_carrier(Carrier::Native(native.clone()));
            drop(machine);
            return Native::connect(native.as_arc_borrow(), socket.socket, address, blocking);
        }
        if address::family(address)? == AF_UNSPEC {
            // TCP may still be open under a stream that has ended, and would report a reset.
            let has_ended = self.state() == Status::CLOSE && !self.tcp.has_error();
            self.stop(&mut machine, socket.socket);
            let result = socket.connect(address, false);
            if has_ended {
                self.tcp.set_error(None);
            }
            return result;
        }
        let mut unfinished = EALREADY;
        if self.tcp.state() == Status::CLOSE {
            let is_done = match socket.connect(address, false) {
                // As with `TCP_FASTOPEN_CONNECT`, whose handshake waits for the first send.
                Ok(()) => true,
                Err(EINPROGRESS) => false,
                Err(error) => {
                    // In reporting how the last connection ended, TCP has forgotten it.
                    if !self.tcp.is_read_shut() && self.connection().is_some() {
                        self.reset(&mut machine);
                    }
                    return Err(error);
                }
            };
            unfinished = EINPROGRESS;
            self.begin(&mut machine);
            if self.mode() == Mode::Both {
                machine.fallback = address::parse(address).ok();
            }
            if is_done && !self.is_strict() {
                return Ok(());
            }
            if !blocking {
                return Err(EINPROGRESS);
            }
        }
        let generation = machine.generation;
        drop(machine);

        let mut wait = Wait::new(if blocking { self.tcp.send_timeout() } else { 0 });
        let translate =
            |error| if error == EAGAIN || error == EALREADY { unfinished } else { error };
        // One that blocks also waits for the server's answer, so that `accept` is ready after it.
        let stage = if blocking { Self::is_held } else { Self::is_connecting };
        self.await_handshake(socket, &mut wait, stage).map_err(translate)?;
        // Another thread has abandoned the attempt, and asking TCP would begin a new one.
        if self.is_strict() && self.machine.lock().generation != generation {
            return self.tcp.take_error().and(Err(ECONNABORTED));
        }
        match socket.connect(address, blocking) {
            Err(EISCONN) if unfinished == EINPROGRESS => Ok(()),
            Err(ECONNREFUSED) if self.mode() == Mode::Both => self.turn_native(socket, blocking),
            result => result.map_err(translate),
        }
    }

    /// In mode `both`, turns to native SDP once TCP has been refused, before the program hears.
    #[inline(always)]
    pub(super) fn fall_back(&self, socket: TcpSocket<'_>) {
        if self.mode() == Mode::Both
            && self.tcp.state() == Status::CLOSE
            && self.tcp.error() == Some(ECONNREFUSED)
        {
            self.take_refusal(socket);
        }
    }

    #[cold]
    fn take_refusal(&self, socket: TcpSocket<'_>) {
        let Some(address) = self.machine.lock().fallback else { return };
        // Connecting again reports how the last try ended, and readies TCP for another.
        let error = match socket.connect(RawAddress::new(address).bytes(), false) {
            Err(ECONNREFUSED) => {
                self.turn_native(socket, false).err().filter(|&error| error != EINPROGRESS)
            }
            other => other.err(),
        };
        self.machine.lock().fallback = None;
        if error.is_some() {
            self.tcp.set_error(error);
        }
    }

    fn turn_native(&self, socket: TcpSocket<'_>, blocking: bool) -> Result {
        let mut machine = self.machine.lock();
        let address = machine.fallback.take().ok_or(ECONNREFUSED)?;
        self.reset(&mut machine);
        let native = self.native().map_err(|_| ECONNREFUSED)?;
        self.set_carrier(Carrier::Native(native.clone()));
        drop(machine);
        match Native::connect(
            native.as_arc_borrow(),
            socket.socket,
            RawAddress::new(address).bytes(),
            blocking,
        ) {
            // That there is no RDMA here is no news to a program that asked for TCP.
            Err(ENODEV | ENETUNREACH) => Err(ECONNREFUSED),
            result => result,
        }
    }

    pub(super) fn close_native(&self, socket: &Socket) {
        if let Carrier::Native(native) = self.carrier() {
            self.set_carrier(Carrier::Tcp);
            Native::close(native, socket);
        }
    }
}
