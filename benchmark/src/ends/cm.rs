//! The little of librdmacm that the raw ends need.

use std::ffi::{c_int, c_void};
use std::io;
use std::ptr::null_mut;

use socket2::SockAddr;

use super::announce;

const RDMA_PS_TCP: c_int = 0x106;
const IBV_QPT_RC: c_int = 2;
const RESOLVING_MS: c_int = 2000;

// Of `enum rdma_cm_event_type`.
const ADDR_RESOLVED: c_int = 0;
const ROUTE_RESOLVED: c_int = 2;
pub const CONNECT_REQUEST: c_int = 4;
pub const ESTABLISHED: c_int = 9;
pub const DISCONNECTED: c_int = 10;

pub type Opaque = *mut c_void;

/// The start of `struct rdma_cm_id`.
#[repr(C)]
pub struct RawId {
    pub verbs: Opaque,
    channel: Opaque,
    context: Opaque,
    pub pair: Opaque,
}

/// The start of `struct rdma_cm_event`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Event {
    pub id: *mut RawId,
    listener: *mut RawId,
    pub kind: c_int,
    status: c_int,
}

/// `struct ibv_qp_init_attr`.
#[repr(C)]
struct PairAttributes {
    context: Opaque,
    queues: [Opaque; 2],
    shared_receives: Opaque,
    /// Requests to send and to receive, the segments of each, and bytes inline.
    capacities: [u32; 5],
    kind: c_int,
    signals_all: c_int,
}

#[link(name = "rdmacm")]
extern "C" {
    fn rdma_create_event_channel() -> Opaque;
    fn rdma_get_cm_event(channel: Opaque, event: *mut *mut Event) -> c_int;
    fn rdma_ack_cm_event(event: *mut Event) -> c_int;
    fn rdma_create_id(channel: Opaque, id: *mut *mut RawId, context: Opaque, ps: c_int) -> c_int;
    fn rdma_destroy_id(id: *mut RawId) -> c_int;
    fn rdma_bind_addr(id: *mut RawId, address: *const c_void) -> c_int;
    fn rdma_listen(id: *mut RawId, backlog: c_int) -> c_int;
    fn rdma_resolve_addr(id: *mut RawId, from: Opaque, to: *const c_void, ms: c_int) -> c_int;
    fn rdma_resolve_route(id: *mut RawId, ms: c_int) -> c_int;
    fn rdma_create_qp(id: *mut RawId, domain: Opaque, attributes: *mut PairAttributes) -> c_int;
    fn rdma_destroy_qp(id: *mut RawId);
    pub fn rdma_connect(id: *mut RawId, parameters: Opaque) -> c_int;
    pub fn rdma_accept(id: *mut RawId, parameters: Opaque) -> c_int;
    pub fn rdma_disconnect(id: *mut RawId) -> c_int;
}

#[link(name = "ibverbs")]
extern "C" {
    pub fn ibv_create_cq(
        verbs: Opaque,
        n: c_int,
        context: Opaque,
        on: Opaque,
        vector: c_int,
    ) -> Opaque;
}

pub fn check(result: c_int) -> io::Result<()> {
    (result == 0).then_some(()).ok_or_else(io::Error::last_os_error)
}

pub fn made(object: Opaque) -> io::Result<Opaque> {
    (!object.is_null()).then_some(object).ok_or_else(io::Error::last_os_error)
}

/// An identifier that is ours to use and to destroy, and whether it has a queue pair.
pub struct Id(pub *mut RawId, pub bool);

impl Id {
    /// The device that it has found.
    pub fn verbs(&self) -> io::Result<Opaque> {
        // SAFETY: The identifier is ours.
        made(unsafe { (*self.0).verbs })
    }

    /// Gives it a queue pair in the default domain, with so many requests each way.
    ///
    /// # Safety
    ///
    /// `queue` is a completion queue of its device, and is never destroyed.
    pub unsafe fn add_pair(&mut self, queue: Opaque, depth: u32, inline: u32) -> io::Result<()> {
        let mut attributes = PairAttributes {
            context: null_mut(),
            queues: [queue; 2],
            shared_receives: null_mut(),
            capacities: [depth, depth, 1, 1, inline],
            kind: IBV_QPT_RC,
            signals_all: 0,
        };
        // SAFETY: The identifier is ours, the attributes are whole, and null is the default domain.
        check(unsafe { rdma_create_qp(self.0, null_mut(), &mut attributes) })?;
        self.1 = true;
        Ok(())
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        if self.1 {
            // SAFETY: The identifier is ours, and has a queue pair.
            unsafe { rdma_destroy_qp(self.0) };
        }
        // SAFETY: It is ours, and its events have all been acknowledged.
        unsafe { rdma_destroy_id(self.0) };
    }
}

/// An event channel, which is never destroyed.
pub struct Channel(Opaque);

impl Channel {
    pub fn new() -> io::Result<Self> {
        // SAFETY: It has no arguments.
        made(unsafe { rdma_create_event_channel() }).map(Self)
    }

    fn id(&self) -> io::Result<Id> {
        let mut id = null_mut();
        // SAFETY: The channel is open, and `id` is writable.
        check(unsafe { rdma_create_id(self.0, &mut id, null_mut(), RDMA_PS_TCP) })?;
        Ok(Id(id, false))
    }

    pub fn next(&self) -> io::Result<Event> {
        let mut raw = null_mut();
        // SAFETY: The channel is open, and `raw` is writable.
        check(unsafe { rdma_get_cm_event(self.0, &mut raw) })?;
        // SAFETY: The event lives until it is acknowledged.
        let event = unsafe { *raw };
        // SAFETY: This is its one acknowledgement.
        check(unsafe { rdma_ack_cm_event(raw) })?;
        Ok(event)
    }

    pub fn expect(&self, wanted: c_int) -> io::Result<Event> {
        let event = self.next()?;
        (event.kind == wanted).then_some(event).ok_or_else(|| unexpected(event))
    }

    /// An identifier that listens at an address.
    pub fn listen(&self, address: &SockAddr) -> io::Result<Id> {
        let id = self.id()?;
        // SAFETY: The identifier is ours, and `address` is an IP address.
        check(unsafe { rdma_bind_addr(id.0, address.as_ptr().cast()) })?;
        // SAFETY: The identifier is ours.
        check(unsafe { rdma_listen(id.0, 128) })?;
        announce();
        Ok(id)
    }

    /// An identifier whose route to an address is resolved.
    pub fn resolve(&self, to: &SockAddr) -> io::Result<Id> {
        let id = self.id()?;
        // SAFETY: The identifier is ours, and `to` is an IP address.
        check(unsafe { rdma_resolve_addr(id.0, null_mut(), to.as_ptr().cast(), RESOLVING_MS) })?;
        self.expect(ADDR_RESOLVED)?;
        // SAFETY: The identifier is ours.
        check(unsafe { rdma_resolve_route(id.0, RESOLVING_MS) })?;
        self.expect(ROUTE_RESOLVED).map(|_| id)
    }
}

pub fn unexpected(event: Event) -> io::Error {
    io::Error::other(format!("rdma_cm's event {}, with status {}", event.kind, event.status))
}
