// SPDX-License-Identifier: GPL-2.0

//! Giving a TCP socket our upper-layer protocol, whether or not its program has asked for it.

use super::super::{bindings, this_module, ModuleHold};
use super::sock::Locked;
use super::tcp_calls::base_table;
use super::ulp::{KIND, STATE_CHANGE, TABLES};
use super::{Handshake, Tcp, TcpSocket, Ulp};
use crate::sys::prelude::*;
use core::any::TypeId;
use core::ptr;
use core::sync::atomic::Ordering;
use kernel::sync::Arc;

impl TcpSocket<'_> {
    /// Gives a socket that was just accepted the protocol, but not yet our table. If that fails, it is closed.
    ///
    /// # Safety
    ///
    /// It has no upper-layer protocol and no table, its listener has ours, and nothing else can reach
    /// it. After a failure it has no `struct sock`.
    pub(super) unsafe fn equip_or_release<U: Ulp>(self) -> Result<Arc<U>> {
        let (tcp, locked) = (self.tcp, self.socket.lock());
        // A BPF sockmap would leave it to us to give the socket TCP's calls back.
        // SAFETY: The socket is valid.
        let is_plain = unsafe { bindings::sdp_sock_has_tcps_calls(tcp.raw()) };
        let made = is_plain.then(|| U::inherit(tcp, false, tcp.past_handshake(&locked)).ok());
        let Some((state, module)) = made.flatten().zip(ModuleHold::new()) else {
            drop(locked);
            // SAFETY: By the caller's promise.
            unsafe { self.release() };
            return Err(ECONNABORTED);
        };
        // SAFETY: It is getting our protocol, and is locked.
        unsafe { tcp.exchange_ulp_state(Some(state.clone())) };
        // SAFETY: It is locked, and the tables, which its listener holds, begin with the protocol.
        unsafe { bindings::sdp_sock_set_ulp(tcp.raw(), TABLES.load(Ordering::Acquire).cast()) };
        core::mem::forget(module);
        Ok(state)
    }
}

impl Tcp {
    /// What an accepted socket can still tell of its handshake.
    pub(super) fn past_handshake(&self, locked: &Locked<'_>) -> Handshake {
        // A side that did not connect has not counted its SYN.
        let (first, theirs) = self.initial_sequences(locked);
        Handshake { initial: (first.wrapping_sub(1), theirs), answered: None }
    }

    /// Gives it a Rust half and our table of calls. Only `make` may sleep.
    ///
    /// # Safety
    ///
    /// It is locked and open, and has no upper-layer protocol. `U` is registered and the module is
    /// held. After a success the caller sets the protocol, which takes that reference over.
    pub(super) unsafe fn overlay<U: Ulp>(
        &self,
        make: impl FnOnce(&Tcp) -> Result<Arc<U>>,
    ) -> Result {
        let (sock, base) = (self.raw(), base_table(self.is_ipv6()));
        // SAFETY: The socket is valid.
        let socket = unsafe { bindings::sdp_sock_socket(sock) };
        // SAFETY: The socket is valid.
        let is_programs = !unsafe { bindings::sdp_sock_is_kernels(sock) } && !socket.is_null();
        // SAFETY: It is open, so its `struct socket` stays.
        if !is_programs || !ptr::eq(unsafe { bindings::sdp_socket_ops(socket) }, base) {
            return Err(EOPNOTSUPP);
        }
        // A BPF sockmap would leave it to us to give the socket TCP's calls back.
        // SAFETY: The socket is valid.
        if !unsafe { bindings::sdp_sock_has_tcps_calls(sock) } {
            return Err(EOPNOTSUPP);
        }
        // SAFETY: The socket is valid.
        let callback = unsafe { bindings::sdp_sock_on_state_change(sock) };
        let callback = callback.ok_or(EOPNOTSUPP)? as *mut ();
        // Kernel code that has borrowed a program's socket may have put in its own.
        let (success, failure) = (Ordering::AcqRel, Ordering::Acquire);
        let first = STATE_CHANGE.compare_exchange(ptr::null_mut(), callback, success, failure);
        if first.is_err_and(|known| known != callback) {
            return Err(EOPNOTSUPP);
        }
        self.learn_data_ready();
        let state = make(self)?;
        state.holds_table().store(true, Ordering::Relaxed);
        // SAFETY: It is getting our protocol, and is locked.
        unsafe { self.exchange_ulp_state(Some(state)) };
        // SAFETY: The tables stay while the module is held.
        let [v4, v6] = unsafe { &(*TABLES.load(Ordering::Acquire)).calls };
        // SAFETY: Releasing the socket drops the owner of whichever table it then has.
        unsafe { bindings::sdp_swap_module(base.owner, this_module()) };
        // SAFETY: The socket has the reference that the table's calls need.
        unsafe { bindings::sdp_socket_publish_ops(socket, if self.is_ipv6() { v6 } else { v4 }) };
        // SAFETY: The socket is valid.
        unsafe { bindings::sdp_socket_claim_options(socket) };
        Ok(())
    }

    /// Does what `TCP_ULP` does, whose function the kernel does not export. Only `make` may sleep.
    ///
    /// # Safety
    ///
    /// It is locked and open.
    pub(super) unsafe fn impose_ulp<U: Ulp>(
        &self,
        make: impl FnOnce(&Tcp) -> Result<Arc<U>>,
    ) -> Result {
        if self.has_ulp() || self.is_taken() {
            return Err(EEXIST);
        }
        let module = ModuleHold::new().ok_or(ENODEV)?;
        let tables = TABLES.load(Ordering::Acquire);
        if tables.is_null() || KIND.copy() != Some(TypeId::of::<U>()) {
            return Err(ENODEV);
        }
        // SAFETY: By the caller's promise and the checks above.
        unsafe { self.overlay(make) }?;
        // SAFETY: It is locked, and the tables begin with the protocol.
        unsafe { bindings::sdp_sock_set_ulp(self.raw(), tables.cast()) };
        core::mem::forget(module);
        Ok(())
    }
}
