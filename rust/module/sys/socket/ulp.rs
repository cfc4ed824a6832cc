// SPDX-License-Identifier: GPL-2.0

//! A TCP upper-layer protocol that overlays the socket's table of calls.
//!
//! `icsk_ulp_data` holds a reference to the Rust half, with a [`Heritage`] in its low bits. A child
//! copies it from its listener in softirq, while the listener may be closing, so a child may read those
//! but must never follow the pointer. The next bit says that the field is ours, since a call may
//! enter our table after the socket has gone to another protocol.

use super::super::global::Owner;
use super::super::{bindings, this_module};
use super::proto_ops::{Adapter, StateLocation};
use super::tcp_calls::base_table;
use super::{ulp_former, Accept, KernelSocket, ProtoOps, Socket, Tcp, TcpSocket};
use crate::sys::prelude::*;
use core::any::TypeId;
use core::marker::PhantomData;
use core::num::NonZeroU64;
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use kernel::error::{from_result, to_result};
use kernel::sync::{Arc, ArcBorrow, SetOnce};

/// What the registration keeps for the kernel. Sockets that use it hold the module.
#[repr(C)]
pub(super) struct Tables {
    ulp: bindings::tcp_ulp_ops,
    /// For IPv4 and IPv6.
    pub(super) calls: [bindings::proto_ops; 2],
}

pub(super) static TABLES: AtomicPtr<Tables> = AtomicPtr::new(ptr::null_mut());

/// # Safety
///
/// The protocol is registered.
unsafe fn is_ours(table: *const bindings::proto_ops) -> bool {
    // SAFETY: The tables live while it is.
    unsafe { &(*TABLES.load(Ordering::Acquire)).calls }.as_ptr_range().contains(&table)
}
/// The type that was registered, which is that of every socket's Rust half.
pub(super) static KIND: SetOnce<TypeId> = SetOnce::new();
/// The `sk_state_change` of every program's TCP socket, which is not exported.
pub(super) static STATE_CHANGE: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());

const HERITAGE: usize = 3;
const OURS: usize = 4;

/// What a listener's children are made with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Heritage {
    Auto,
    Strict,
    /// As `Auto`, but for those that a BPF program may put into a sockmap.
    Covered,
    /// They are plain TCP sockets.
    Nothing,
}

/// The pointer in a value of `icsk_ulp_data` that is ours or null.
fn untagged<U>(data: *mut c_void) -> *const U {
    const { assert!(align_of::<U>() > HERITAGE | OURS) };
    data.map_addr(|address| address & !(HERITAGE | OURS)).cast()
}

type Callback = unsafe extern "C" fn(*mut bindings::sock);

/// What a listener's child was made with.
#[derive(Clone, Copy)]
pub(crate) struct Handshake {
    /// The child's initial sequence number, and its peer's.
    pub(crate) initial: (u32, u32),
    /// When the first SYN-ACK was sent, in microseconds, unless that was a cookie.
    pub(crate) answered: Option<NonZeroU64>,
}

/// The Rust half of a TCP socket that has our upper-layer protocol. Only one type can be
/// registered, and no socket has a half of any other.
pub(crate) trait Ulp: ProtoOps {
    /// The program has asked for it. The socket is locked, and unconnected or listening.
    fn attach(tcp: &Tcp) -> Result<Arc<Self>>;

    /// A listener has a new child. It runs in softirq.
    fn inherit(tcp: &Tcp, is_strict: bool, handshake: Handshake) -> Result<Arc<Self>>;

    /// TCP's state has changed. It runs in any context but an interrupt, with the socket locked.
    fn state_changed(this: ArcBorrow<'_, Self>);

    /// Bytes have arrived. It runs as that does. Returns whether to wake the readers.
    fn data_arrived(this: ArcBorrow<'_, Self>) -> bool;

    /// Room for whether the socket holds the module for our table of calls. It starts false, and
    /// nothing but this layer touches it.
    fn holds_table(&self) -> &AtomicBool;

    /// TCP is destroying a socket that no program closed through us. It must not sleep.
    fn abandoned(this: Arc<Self>);

    /// Follows [`ProtoOps::close`]. `keep` moves the connection to a socket that
    /// keeps it open. If it is not used, TCP closes it.
    ///
    /// For a socket that has given the protocol up, it is called alone, some time after the close.
    fn closed(this: Arc<Self>, keep: &mut dyn FnMut(&KernelSocket));
}

impl Tcp {
    accessors! {
        fn ulp() -> *const bindings::tcp_ulp_ops = sdp_sock_ulp;
        fn ulp_data() -> *mut c_void = sdp_sock_ulp_data;
    }

    /// Whether it has any upper-layer protocol.
    pub(crate) fn has_ulp(&self) -> bool {
        !self.ulp().is_null()
    }

    /// The reference that the socket holds, if that is to a `U`, or null.
    pub(super) fn raw_ulp_state<U: Ulp>(&self) -> *const U {
        let ours = ptr::eq(self.ulp(), TABLES.load(Ordering::Acquire).cast());
        if ours && KIND.copy() == Some(TypeId::of::<U>()) {
            untagged(self.ulp_data())
        } else {
            ptr::null()
        }
    }

    /// The Rust half of an open socket that has or has had our protocol. It may sleep.
    #[inline(always)]
    fn lasting_ulp_state<U: Ulp>(&self) -> *const U {
        match self.ulp_data() {
            data if data.addr() & OURS != 0 => untagged(data),
            _ => ulp_former::find(self).cast(),
        }
    }

    /// Runs `work` under the lock that changes to the upper-layer protocol's fields take.
    pub(super) fn with_callbacks_locked<T>(&self, work: impl FnOnce() -> T) -> T {
        // SAFETY: The socket is valid, and is unlocked below.
        unsafe { bindings::sdp_sock_lock_callbacks(self.raw()) };
        let result = work();
        // SAFETY: It was locked above.
        unsafe { bindings::sdp_sock_unlock_callbacks(self.raw()) };
        result
    }

    /// The socket's Rust half, if it has our upper-layer protocol.
    pub(crate) fn ulp_state<U: Ulp>(&self) -> Option<Arc<U>> {
        self.with_callbacks_locked(|| {
            NonNull::new(self.raw_ulp_state::<U>().cast_mut())
                // SAFETY: The socket's reference is taken away only under this lock.
                .map(|state| unsafe { ArcBorrow::from_raw(state.as_ptr()) }.into())
        })
    }

    /// Has [`Ulp::state_changed`] called from now on, unless it listens: a child would copy the
    /// callback, and one made just before the protocol was set would not hold the module.
    pub(crate) fn watch_state<U: Ulp>(&self) {
        self.with_callbacks_locked(|| {
            if !self.raw_ulp_state::<U>().is_null()
                && u32::from(self.state()) != bindings::TCP_LISTEN
            {
                // SAFETY: It is a TCP socket, and `exchange_ulp_state` takes the callback away.
                unsafe {
                    bindings::sdp_sock_set_on_state_change(self.raw(), Some(state_change::<U>))
                };
            }
        });
    }

    /// Whether its program's calls go past us. An `accept` that was already waiting when its
    /// listener got the protocol gives the child TCP's own table.
    pub(crate) fn is_bypassed(&self) -> bool {
        self.with_callbacks_locked(|| {
            // SAFETY: The socket is valid.
            let socket = unsafe { bindings::sdp_sock_socket(self.raw()) };
            let table = NonNull::new(socket)
                // SAFETY: The lock holds the `struct socket` in place.
                .map(|socket| unsafe { bindings::sdp_socket_ops(socket.as_ptr()) });
            table.is_some_and(|table| ptr::eq(table, base_table(self.is_ipv6())))
        })
    }

    /// Has io_uring's zero-copy receive, which reads TCP's queue, fail or work again.
    pub(crate) fn bar_direct_readers<U: Ulp>(&self, barred: bool) {
        self.with_callbacks_locked(|| {
            let barred = barred && !self.raw_ulp_state::<U>().is_null();
            // SAFETY: It is a TCP socket. If it gets the copy of `sk_prot` it has our protocol, and
            // `exchange_ulp_state` takes that off before the socket stops holding the module.
            unsafe { bindings::sdp_sock_set_proto_copy(self.raw(), barred) };
        });
    }

    pub(crate) fn set_heritage<U: Ulp>(&self, heritage: Heritage) {
        self.with_callbacks_locked(|| {
            let state = self.raw_ulp_state::<U>().cast_mut();
            if !state.is_null() {
                // SAFETY: It is the same reference, and the lock is held.
                unsafe {
                    bindings::sdp_sock_set_ulp_data(
                        self.raw(),
                        state.map_addr(|address| address | OURS | heritage as usize).cast(),
                    )
                };
            }
        });
    }

    /// For a socket that has or has had our protocol.
    pub(super) fn restore_state_change(&self) {
        if let original @ Some(_) = original_state_change() {
            // SAFETY: It is the callback that a program's TCP socket is made with.
            unsafe { bindings::sdp_sock_set_on_state_change(self.raw(), original) };
        }
    }

    /// Gives the socket a Rust half or takes it away, and returns the old pointer without its bits.
    /// Either way the socket is left with TCP's own callback and protocol.
    ///
    /// # Safety
    ///
    /// The socket has, or is getting, our upper-layer protocol, and is locked or not yet shared.
    pub(super) unsafe fn exchange_ulp_state<U: Ulp>(&self, state: Option<Arc<U>>) -> *const U {
        let new =
            state.map_or(ptr::null(), |it| Arc::into_raw(it).map_addr(|address| address | OURS));
        self.with_callbacks_locked(|| {
            let old = untagged(self.ulp_data());
            // SAFETY: The caller vouches that the field is ours.
            unsafe { bindings::sdp_sock_set_ulp_data(self.raw(), new.cast_mut().cast()) };
            self.restore_state_change();
            self.restore_data_ready();
            // SAFETY: It is a TCP socket.
            unsafe { bindings::sdp_sock_set_proto_copy(self.raw(), false) };
            old
        })
    }
}

impl TcpSocket<'_> {
    /// The socket's Rust half, even if the socket has given the protocol up during this call.
    pub(crate) fn ulp_state<U: Ulp>(&self) -> Option<Arc<U>> {
        self.tcp.ulp_state().or_else(|| {
            let is_kind = KIND.copy() == Some(TypeId::of::<U>());
            let state = NonNull::new(ulp_former::find(self.tcp).cast_mut()).filter(|_| is_kind)?;
            // SAFETY: It is of the registered type, and is kept while the socket is open.
            Some(unsafe { ArcBorrow::from_raw(state.as_ptr().cast::<U>()) }.into())
        })
    }

    /// Sets `TCP_ULP`.
    pub(crate) fn ask_for_ulp(&self, name: &[u8]) -> Result {
        let (raw, len) = (self.socket.raw(), name.len() as u32);
        // SAFETY: The socket is TCP's and open, and the name is readable for its length.
        to_result(unsafe { bindings::sdp_socket_ask_for_ulp(raw, name.as_ptr().cast(), len) })
    }

    /// Makes it a plain TCP socket, unless it has lost this half already.
    pub(crate) fn give_ulp_up<U: Ulp>(&self, half: &U) -> Result {
        let (tcp, raw, _locked) = (self.tcp, self.socket.raw(), self.socket.lock());
        let (state, base) = (tcp.raw_ulp_state::<U>(), base_table(tcp.is_ipv6()));
        if !ptr::eq(state, half) {
            return Ok(());
        }
        // SAFETY: The socket is valid.
        let table = unsafe { bindings::sdp_socket_ops(raw) };
        // SAFETY: The tables are registered while a socket has the protocol.
        let has_our_table = unsafe { is_ours(table) };
        // A listener's children copy the protocol without its lock. A driver that has replaced the
        // table will put ours back.
        if u32::from(tcp.state()) == bindings::TCP_LISTEN || !has_our_table {
            return Err(EBUSY);
        }
        // SAFETY: It is the socket's reference, which is taken from it next, during this call.
        unsafe { ulp_former::keep(tcp, state) }?;
        // SAFETY: The socket is valid.
        let callback = unsafe { bindings::sdp_sock_on_state_change(tcp.raw()) };
        // SAFETY: It has our protocol, and is locked.
        unsafe { tcp.exchange_ulp_state::<U>(None) };
        if tcp.is_taken() {
            // SAFETY: It is what the socket had, and a driver such as NFS's needs it still. If it is
            // ours, or the driver puts ours back, `ulp_former` takes that off while it holds the module.
            unsafe { bindings::sdp_sock_set_on_state_change(tcp.raw(), callback) };
        }
        // SAFETY: It is locked.
        unsafe { bindings::sdp_sock_set_ulp(tcp.raw(), ptr::null()) };
        // SAFETY: The socket is valid.
        unsafe { bindings::sdp_socket_release_options(raw) };
        // SAFETY: It is the table that the socket was made with.
        unsafe { bindings::sdp_socket_set_ops(raw, base) };
        // SAFETY: It held this module for its old table. `keep` has taken another reference.
        unsafe { bindings::sdp_swap_module(this_module(), base.owner) };
        // SAFETY: TCP will not drop the protocol's reference now. That of `keep` keeps us loaded.
        unsafe { bindings::sdp_module_put(this_module()) };
        Ok(())
    }

    /// Accepts the next connection, and returns its Rust half. One that has none, because it came
    /// before its listener had, or was not to have one, becomes a plain TCP socket.
    pub(crate) fn accept_ulp<U: Ulp>(
        &self,
        accept: &mut Accept,
        blocking: bool,
    ) -> Result<Option<Arc<U>>> {
        self.accept(accept, blocking)?;
        // SAFETY: TCP has just given it a `struct sock`, and it is ours alone.
        let new = unsafe { Socket::from_raw(accept.new.0.as_ptr()) };
        // SAFETY: That is TCP's.
        let child = unsafe { Tcp::from_raw(new.raw_sock()) };
        let state = match child.ulp_state::<U>() {
            Some(state) => state,
            // The kernel gives its own new socket the listener's table afterwards, whatever we do.
            None if accept.is_for_kernel() => {
                // SAFETY: Nothing has the socket yet, and it has no protocol.
                unsafe { TcpSocket::new(new, child)?.equip_or_release() }?
            }
            None => {
                let table = base_table(child.is_ipv6());
                // A child that was made while its listener got the protocol has copied the pointer alone.
                // SAFETY: It has no protocol, so nothing uses the field.
                unsafe { bindings::sdp_sock_set_ulp_data(child.raw(), ptr::null_mut()) };
                // SAFETY: The new socket is ours alone.
                unsafe { bindings::sdp_socket_set_ops(new.raw(), table) };
                // SAFETY: A program's held this module for its old table. The listener still does.
                unsafe { bindings::sdp_swap_module(this_module(), table.owner) };
                return Ok(None);
            }
        };
        state.holds_table().store(true, Ordering::Relaxed);
        // SAFETY: The new socket is ours alone.
        unsafe { bindings::sdp_socket_claim_options(new.raw()) };
        Ok(Some(state))
    }
}

fn original_state_change() -> Option<Callback> {
    // SAFETY: It is null, or was such a function before `init` stored it.
    unsafe {
        core::mem::transmute::<*mut (), Option<Callback>>(STATE_CHANGE.load(Ordering::Acquire))
    }
}

/// # Safety
///
/// Only TCP calls this, with the socket locked.
unsafe extern "C" fn state_change<U: Ulp>(sock: *mut bindings::sock) {
    // SAFETY: Only TCP sockets are given this callback.
    let state = unsafe { Tcp::from_raw(sock) }.ulp_state::<U>();
    state.iter().for_each(|state| U::state_changed(state.as_arc_borrow()));
    if let Some(original) = original_state_change() {
        // SAFETY: It is the callback that the socket had.
        unsafe { original(sock) };
    }
}

/// Keeps the upper-layer protocol "sdp" registered.
pub(crate) struct Registration<U: Ulp> {
    tables: NonNull<Tables>,
    _formers: Owner<ulp_former::Registry>,
    _kind: PhantomData<U>,
}

// SAFETY: The tables are only handed to the kernel, from any thread.
unsafe impl<U: Ulp> Send for Registration<U> {}
// SAFETY: It has no methods that take `&self`.
unsafe impl<U: Ulp> Sync for Registration<U> {}

// SAFETY: A socket gets these tables only once it has a reference, which only `close` drops. One
// that is taken away sooner is in `ulp_former` by then, which keeps it until the socket is closed.
unsafe impl<U: Ulp> StateLocation for Registration<U> {
    type State = U;

    unsafe fn state(socket: &Socket) -> *const U {
        // SAFETY: Only TCP sockets get these tables.
        unsafe { Tcp::from_raw(socket.raw_sock()) }.lasting_ulp_state()
    }

    fn other_ioctl(socket: &Socket, command: u32, argument: usize) -> c_int {
        // SAFETY: Only TCP sockets get these tables, and only they reach this function.
        let tcp = unsafe { Tcp::from_raw(socket.raw_sock()) };
        from_result(|| Ok(TcpSocket::new(socket, tcp)?.ioctl(command, argument)))
    }
}

impl<U: Ulp> Registration<U> {
    pub(crate) fn new() -> Result<Self> {
        KIND.populate(TypeId::of::<U>()).then_some(()).ok_or(EBUSY)?;
        let _formers = ulp_former::init()?;
        // SAFETY: No socket has one yet, since this is the first registration.
        unsafe { bindings::sdp_copy_tcp_protos() };
        let calls = [false, true].map(|ipv6| {
            // Whatever uses TCP's `read_sock` and the like has taken the socket, which keeps it on TCP.
            let table = Adapter::<Self>::table(bindings::proto_ops {
                release: Some(Self::close),
                getsockopt_iter: None,
                splice_read: None,
                ..*base_table(ipv6)
            });
            bindings::proto_ops { getname: Some(Self::getname), ..table }
        });
        let mut ulp = bindings::tcp_ulp_ops {
            init: Some(Self::init),
            clone: Some(Self::clone),
            release: Some(Self::release),
            owner: this_module(),
            ..Default::default()
        };
        ulp.name.iter_mut().zip(b"sdp").for_each(|(to, from)| *to = *from);
        let tables = NonNull::from(KBox::leak(KBox::new(Tables { ulp, calls }, GFP_KERNEL)?));
        TABLES.store(tables.as_ptr(), Ordering::Release);
        // SAFETY: The tables begin with this one, and stay until `drop` has unregistered it.
        to_result(unsafe { bindings::tcp_register_ulp(tables.as_ptr().cast()) }).inspect_err(
            |_| {
                TABLES.store(ptr::null_mut(), Ordering::Release);
                // SAFETY: They were leaked above, and the kernel has not kept them.
                drop(unsafe { KBox::from_raw(tables.as_ptr()) });
            },
        )?;
        Ok(Self { tables, _formers, _kind: PhantomData })
    }

    /// # Safety
    ///
    /// Only TCP calls this, as `tcp_ulp_ops::init`, from `setsockopt` with the socket locked.
    unsafe extern "C" fn init(sock: *mut bindings::sock) -> c_int {
        // SAFETY: It is a TCP socket.
        let tcp = unsafe { Tcp::from_raw(sock) };
        if ![bindings::TCP_CLOSE, bindings::TCP_LISTEN].contains(&tcp.state().into()) {
            return EISCONN.to_errno();
        }
        // SAFETY: It is locked and being called, and TCP holds the module and sets the protocol next.
        from_result(|| unsafe { tcp.overlay(U::attach) }.map(|()| 0))
    }

    /// # Safety
    ///
    /// Only TCP calls this, as `tcp_ulp_ops::clone`, for a child that nothing else can see yet.
    unsafe extern "C" fn clone(
        request: *const bindings::request_sock,
        sock: *mut bindings::sock,
        _: bindings::gfp_t,
    ) {
        // SAFETY: It is a TCP socket.
        let tcp = unsafe { Tcp::from_raw(sock) };
        // SAFETY: The request is TCP's, and valid for the call.
        let ours = unsafe { bindings::sdp_request_sock_sent_isn(request.cast_mut()) };
        // SAFETY: As above.
        let theirs = unsafe { bindings::sdp_request_sock_received_isn(request.cast_mut()) };
        // SAFETY: As above.
        let answered = unsafe { bindings::sdp_request_sock_answered(request.cast_mut()) };
        let handshake = Handshake { initial: (ours, theirs), answered: NonZeroU64::new(answered) };
        let is = |heritage: Heritage| tcp.ulp_data().addr() & HERITAGE == heritage as usize;
        let is_plain = is(Heritage::Nothing) || is(Heritage::Covered) && tcp.has_sock_ops();
        // TCP drops a reference to the module with the socket, but takes none for a child.
        // SAFETY: Softirq holds off the freeing of the module, even if it is unloading.
        let held = !is_plain && unsafe { bindings::sdp_module_try_get(this_module()) };
        let state = held.then(|| U::inherit(tcp, is(Heritage::Strict), handshake).ok()).flatten();
        let has_state = state.is_some();
        // SAFETY: The child is not shared yet. The old pointer is its listener's, and is ignored.
        unsafe { tcp.exchange_ulp_state(state) };
        tcp.watch_state::<U>();
        if !has_state {
            // SAFETY: The child is not shared yet.
            unsafe { bindings::sdp_sock_set_ulp(sock, ptr::null()) };
            // SAFETY: This is the reference that was taken above, or null.
            unsafe { bindings::sdp_module_put(if held { this_module() } else { ptr::null_mut() }) };
        }
    }

    /// # Safety
    ///
    /// Only TCP calls this, as `tcp_ulp_ops::release`, with the socket locked.
    unsafe extern "C" fn release(sock: *mut bindings::sock) {
        // SAFETY: It is a TCP socket.
        let tcp = unsafe { Tcp::from_raw(sock) };
        // SAFETY: It has our protocol, and is locked.
        if let Some(state) = NonNull::new(unsafe { tcp.exchange_ulp_state::<U>(None) }.cast_mut()) {
            // SAFETY: The socket's reference is ours now.
            let state = unsafe { Arc::from_raw(state.as_ptr()) };
            if state.holds_table().load(Ordering::Relaxed) {
                // SAFETY: Its close has gone through a driver's table, such as OpenVPN's, and so has
                // not dropped the reference for ours. TCP drops that for the protocol after this.
                unsafe { bindings::sdp_module_put(this_module()) };
            }
            U::abandoned(state);
        }
    }

    /// `accept` asks its listener's table for the name of the new socket, which may have another.
    ///
    /// # Safety
    ///
    /// Only the kernel calls this, as `proto_ops::getname`.
    unsafe extern "C" fn getname(
        socket: *mut bindings::socket,
        to: *mut bindings::sockaddr,
        peer: c_int,
    ) -> c_int {
        // SAFETY: The socket is valid.
        let table = unsafe { bindings::sdp_socket_ops(socket) };
        // SAFETY: The tables are registered, or this would not have been called.
        if unsafe { is_ours(table) } {
            // SAFETY: The socket has one of our tables.
            return unsafe { Adapter::<Self>::getname(socket, to, peer) };
        }
        // SAFETY: An open socket has a table.
        let name = unsafe { (*table).getname };
        // SAFETY: It is the function of the socket's own table.
        name.map_or(EOPNOTSUPP.to_errno(), |name| unsafe { name(socket, to, peer) })
    }

    /// Takes the protocol off the socket first, so that TCP's orphan does not hold the module.
    ///
    /// # Safety
    ///
    /// Only the kernel calls this, as `proto_ops::release`.
    unsafe extern "C" fn close(raw: *mut bindings::socket) -> c_int {
        // SAFETY: The socket is valid.
        let sock = unsafe { bindings::sdp_socket_sock(raw) };
        // A failed accept releases a socket that has none.
        if sock.is_null() {
            return 0;
        }
        // SAFETY: It has a `struct sock`, and is released only below.
        let socket = unsafe { Socket::from_raw(raw) };
        // SAFETY: Only TCP sockets get these tables.
        let tcp = unsafe { Tcp::from_raw(sock) };
        let locked = socket.lock();
        // SAFETY: It has our protocol, and is locked.
        let state = unsafe { tcp.exchange_ulp_state::<U>(None) };
        // SAFETY: As above.
        unsafe { bindings::sdp_sock_set_ulp(sock, ptr::null()) };
        drop(locked);
        // SAFETY: TCP will not drop the protocol's reference now. The table's keeps us loaded.
        unsafe { bindings::sdp_module_put(this_module()) };
        // SAFETY: The socket's reference is ours now.
        let state = unsafe { Arc::from_raw(state) };
        U::close(state.clone(), socket);

        let mut kept = false;
        U::closed(state, &mut |holder| {
            // SAFETY: The holder is valid.
            if !kept && unsafe { bindings::sdp_socket_sock(holder.0.as_ptr()) }.is_null() {
                let _locked = socket.lock();
                // SAFETY: The holder is empty, and takes over the reference of the closing socket.
                unsafe { bindings::sdp_sock_graft(sock, holder.0.as_ptr()) };
                kept = true;
            }
        });
        if let Some(socket) = (!kept).then(|| TcpSocket::new(socket, tcp).ok()).flatten() {
            // SAFETY: The kernel is releasing it.
            unsafe { socket.release() };
        }
        0
    }
}

impl<U: Ulp> Drop for Registration<U> {
    fn drop(&mut self) {
        // SAFETY: `new` registered it. This waits for an RCU grace period, and so for softirqs.
        unsafe { bindings::tcp_unregister_ulp(self.tables.as_ptr().cast()) };
        // SAFETY: `new` leaked them, and no socket has them while the module unloads.
        drop(unsafe { KBox::from_raw(self.tables.as_ptr()) });
    }
}
