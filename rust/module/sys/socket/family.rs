// SPDX-License-Identifier: GPL-2.0

//! Families 27 and 28: making their sockets, and releasing them.

use super::super::net::Net;
use super::super::{bindings, this_module, Once};
use super::proto_ops::{Adapter, StateLocation};
use super::{OverUdp, ProtoOps, Sock, Socket};
use crate::sys::prelude::*;
use core::marker::PhantomData;
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicPtr, Ordering};
use kernel::error::{from_result, to_result};
use kernel::sync::Arc;

/// The registered protocol. It outlives its sockets, because they hold the module.
static PROTOCOL: AtomicPtr<bindings::proto> = AtomicPtr::new(ptr::null_mut());

/// A stream socket of our families.
pub(crate) trait Family: ProtoOps {
    /// `SO_SNDBUF` and `SO_RCVBUF` until the program sets them.
    const BUFFER_SIZE: i32;

    /// Makes the Rust half of a new socket.
    fn create(sock: &Sock) -> Result<Arc<Self>>;
}

/// The `struct sock` of these families is followed by one pointer, to the Rust half.
struct Tail<F>(PhantomData<F>);

impl<F: Family> Tail<F> {
    const OFFSET: usize =
        (bindings::SDP_SOCK_SIZE as usize).next_multiple_of(align_of::<*const F>());

    const TABLE: bindings::proto_ops = Adapter::<Self>::table(bindings::proto_ops {
        family: bindings::AF_INET_SDP as c_int,
        release: Some(Self::release),
        ..Adapter::<Self>::GENERIC
    });

    fn slot(sock: *mut bindings::sock) -> *mut *const F {
        sock.wrapping_byte_add(Self::OFFSET).cast()
    }

    /// # Safety
    ///
    /// Only the kernel calls this, as `proto_ops::release`.
    unsafe extern "C" fn release(socket: *mut bindings::socket) -> c_int {
        // SAFETY: The socket is valid.
        let sock = unsafe { bindings::sdp_socket_sock(socket) };
        // A failed accept releases a socket that has none.
        if !sock.is_null() {
            // SAFETY: It has a `struct sock`, and is released only below.
            let socket = unsafe { Socket::from_raw(socket) };
            // SAFETY: Its table is this type's.
            let state = unsafe { Self::state(socket) };
            // SAFETY: No other call can run now, so the slot's reference is ours.
            F::close(unsafe { Arc::from_raw(state) }, socket);
            // SAFETY: The kernel forgets the `struct sock` when this returns.
            unsafe { Self::discard(sock) };
        }
        0
    }

    /// # Safety
    ///
    /// The caller gives up the reference that the `struct socket` held.
    unsafe fn discard(sock: *mut bindings::sock) {
        // SAFETY: The caller has a reference.
        unsafe { bindings::sdp_sock_orphan(sock) };
        // SAFETY: The caller gives it up.
        unsafe { bindings::sdp_sock_put(sock) };
    }
}

// SAFETY: `NewSocket::make` fills the slot before it sets the table, and only `release` empties it.
unsafe impl<F: Family> StateLocation for Tail<F> {
    type State = F;

    unsafe fn state(socket: &Socket) -> *const F {
        // SAFETY: A socket with this table has the slot.
        unsafe { Self::slot(socket.raw_sock()).read() }
    }

    fn other_ioctl(socket: &Socket, command: u32, argument: usize) -> c_int {
        match command {
            // These use nothing of the socket but its namespace.
            bindings::SIOCGIFADDR
            | bindings::SIOCGIFBRDADDR
            | bindings::SIOCGIFDSTADDR
            | bindings::SIOCGIFNETMASK => {
                // SAFETY: The socket is valid, and the argument is only ever taken as a user pointer.
                unsafe { bindings::inet_ioctl(socket.raw(), command, argument) }
            }
            _ => ENOIOCTLCMD.to_errno(),
        }
    }
}

/// A socket that `socket` or `accept` is making.
///
/// # Invariants
///
/// The pointer is valid and ours alone. If the socket has a table, it holds that table's module.
pub(crate) struct NewSocket(pub(super) NonNull<bindings::socket>);

impl NewSocket {
    /// The socket, unless it has been given a `struct sock`.
    pub(super) fn vacant(&self) -> Result<*mut bindings::socket> {
        // SAFETY: By the invariant.
        let sock = unsafe { bindings::sdp_socket_sock(self.0.as_ptr()) };
        sock.is_null().then_some(self.0.as_ptr()).ok_or(EISCONN)
    }

    /// Makes it a socket of one of our families, whose Rust half `create` makes.
    pub(crate) fn make<F: Family>(
        &mut self,
        net: &Net,
        ipv6: bool,
        for_kernel: bool,
        create: impl FnOnce(&Sock) -> Result<Arc<F>>,
    ) -> Result {
        let socket = self.vacant()?;
        let protocol = NonNull::new(PROTOCOL.load(Ordering::Acquire)).ok_or(EAFNOSUPPORT)?.as_ptr();
        let family = if ipv6 { bindings::AF_INET6_SDP } else { bindings::AF_INET_SDP } as c_int;
        // SAFETY: The namespace is alive, and the protocol stays registered until unloading.
        let raw = unsafe {
            bindings::sk_alloc(
                net.raw(),
                family,
                bindings::SDP_GFP_KERNEL,
                protocol,
                for_kernel.into(),
            )
        };
        if raw.is_null() {
            return Err(ENOBUFS);
        }
        // SAFETY: Both are valid and ours alone.
        unsafe { bindings::sock_init_data(socket, raw) };
        // SAFETY: As above.
        unsafe { bindings::sdp_sock_set_protocol(raw, bindings::IPPROTO_TCP as u16) };
        // A notification can be queued until the last reference goes.
        // SAFETY: As above. The socket holds this module until it is freed.
        unsafe { bindings::sdp_sock_purge_errors_at_end(raw) };
        // `sk_is_tcp` asks for an inet family too, but ovpn goes by the protocol alone and would
        // take this for a TCP socket. It leaves alone one that has user data.
        // SAFETY: As above. The pointer is valid, and is only ever compared with null.
        unsafe { bindings::sdp_sock_set_user_data(raw, raw.cast()) };
        // SAFETY: It is initialised, and has one reference.
        let sock = unsafe { Sock::from_raw(raw) };
        sock.set_send_buffer(F::BUFFER_SIZE);
        sock.set_receive_buffer(F::BUFFER_SIZE);
        let state = create(sock).inspect_err(|_| {
            // SAFETY: The socket is ours alone.
            unsafe { bindings::sdp_socket_set_sock(socket, ptr::null_mut()) };
            // SAFETY: It no longer refers to the `struct sock`.
            unsafe { Tail::<F>::discard(raw) };
        })?;
        // SAFETY: The protocol's objects have room for the slot.
        unsafe { Tail::<F>::slot(raw).write(Arc::into_raw(state)) };
        // SAFETY: The socket is ours alone.
        unsafe { bindings::sdp_socket_claim_options(socket) };
        // SAFETY: The table is static, and its owner is this module, as any earlier table's was.
        unsafe { bindings::sdp_socket_set_ops(socket, &Tail::<F>::TABLE) };
        Ok(())
    }
}

/// Keeps both families registered.
pub(crate) struct Registration<F: Family, D: OverUdp> {
    protocol: KBox<bindings::proto>,
    /// How many of the families are registered.
    families: usize,
    kind: PhantomData<(F, D)>,
}

// SAFETY: The protocol is only handed to the kernel, from any thread.
unsafe impl<F: Family, D: OverUdp> Send for Registration<F, D> {}
// SAFETY: It has no methods that take `&self`.
unsafe impl<F: Family, D: OverUdp> Sync for Registration<F, D> {}

impl<F: Family, D: OverUdp> Registration<F, D> {
    const FAMILIES: &'static [bindings::net_proto_family] = &[
        bindings::net_proto_family {
            family: bindings::AF_INET_SDP as c_int,
            create: Some(Self::create::<false>),
            owner: this_module(),
        },
        bindings::net_proto_family {
            family: bindings::AF_INET6_SDP as c_int,
            create: Some(Self::create::<true>),
            owner: this_module(),
        },
    ];

    pub(crate) fn new() -> Result<Self> {
        static IS_MADE: Once = Once::new();
        IS_MADE.claim()?;
        let obj_size = Tail::<F>::OFFSET.saturating_add(size_of::<*const F>()) as u32;
        let mut protocol = KBox::new(
            bindings::proto { owner: this_module(), obj_size, ..Default::default() },
            GFP_KERNEL,
        )?;
        protocol.slab_flags = bindings::SDP_SLAB_ACCOUNT;
        protocol.name.iter_mut().zip(b"SDP").for_each(|(to, from)| *to = *from);
        // SAFETY: The protocol stays in its box until `drop` has unregistered it.
        to_result(unsafe { bindings::proto_register(&mut *protocol, 1) })?;
        PROTOCOL.store(&raw mut *protocol, Ordering::Release);
        let mut this = Self { protocol, families: 0, kind: PhantomData };
        for family in Self::FAMILIES {
            // SAFETY: The family is static.
            to_result(unsafe { bindings::sock_register(family) })?;
            this.families = this.families.saturating_add(1);
        }
        Ok(this)
    }

    /// # Safety
    ///
    /// Only the kernel calls this, as `net_proto_family::create`.
    unsafe extern "C" fn create<const IPV6: bool>(
        net: *mut bindings::net,
        socket: *mut bindings::socket,
        protocol: c_int,
        for_kernel: c_int,
    ) -> c_int {
        from_result(|| {
            // SAFETY: The socket is valid.
            let kind = unsafe { bindings::sdp_socket_type(socket) } as u32;
            // SAFETY: The caller holds the namespace.
            let net = unsafe { Net::from_raw(net) };
            let mut socket = NewSocket(NonNull::new(socket).ok_or(EINVAL)?);
            match (kind, protocol as u32) {
                (bindings::SOCK_STREAM, 0 | bindings::IPPROTO_TCP) => {
                    socket.make(net, IPV6, for_kernel != 0, F::create)?
                }
                (bindings::SOCK_DGRAM, 0 | bindings::IPPROTO_UDP) if for_kernel == 0 => {
                    socket.make_datagram::<D>(net, IPV6)?
                }
                (bindings::SOCK_STREAM | bindings::SOCK_DGRAM, _) => return Err(EPROTONOSUPPORT),
                _ => return Err(ESOCKTNOSUPPORT),
            }
            Ok(0)
        })
    }
}

impl<F: Family, D: OverUdp> Drop for Registration<F, D> {
    fn drop(&mut self) {
        for family in Self::FAMILIES.iter().take(self.families) {
            // SAFETY: `new` registered it.
            unsafe { bindings::sock_unregister(family.family) };
        }
        // SAFETY: `new` registered it, and no socket of it is left while the module unloads.
        unsafe { bindings::proto_unregister(&mut *self.protocol) };
    }
}
