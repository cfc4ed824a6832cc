//! Connect, accept and close through librdmacm, one connection after another.
//!
//! It is as cheap as `cmtime` makes it: all connections share an event channel, a protection domain
//! and a completion queue, and each has only the smallest queue pair, with no memory. `cmtime`
//! itself takes each step for a whole batch at once, and spins while it waits.

use std::ffi::{c_int, c_void};
use std::io;
use std::ptr::null_mut;

use socket2::SockAddr;

use super::{announce, End};

const RDMA_PS_TCP: c_int = 0x106;
const IBV_QPT_RC: c_int = 2;
const RESOLVING_MS: c_int = 2000;

// Of `enum rdma_cm_event_type`.
const ADDR_RESOLVED: c_int = 0;
const ROUTE_RESOLVED: c_int = 2;
const CONNECT_REQUEST: c_int = 4;
const ESTABLISHED: c_int = 9;
const DISCONNECTED: c_int = 10;

type Opaque = *mut c_void;

/// The start of `struct rdma_cm_id`.
#[repr(C)]
struct RawId {
    verbs: Opaque,
}

/// The start of `struct rdma_cm_event`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Event {
    id: *mut RawId,
    listener: *mut RawId,
    kind: c_int,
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
    fn rdma_connect(id: *mut RawId, parameters: Opaque) -> c_int;
    fn rdma_accept(id: *mut RawId, parameters: Opaque) -> c_int;
    fn rdma_disconnect(id: *mut RawId) -> c_int;
}

#[link(name = "ibverbs")]
extern "C" {
    fn ibv_create_cq(verbs: Opaque, n: c_int, context: Opaque, on: Opaque, vector: c_int)
        -> Opaque;
}

fn check(result: c_int) -> io::Result<()> {
    (result == 0).then_some(()).ok_or_else(io::Error::last_os_error)
}

fn made(object: Opaque) -> io::Result<Opaque> {
    (!object.is_null()).then_some(object).ok_or_else(io::Error::last_os_error)
}

/// An identifier that is ours to use and to destroy, and whether it has a queue pair.
struct Id(*mut RawId, bool);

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

/// What connections share. Neither part is ever destroyed.
struct Shared {
    channel: Opaque,
    /// Null until the device is known.
    queue: Opaque,
}

impl Shared {
    fn new() -> io::Result<Self> {
        // SAFETY: It has no arguments.
        Ok(Self { channel: made(unsafe { rdma_create_event_channel() })?, queue: null_mut() })
    }

    fn id(&self) -> io::Result<Id> {
        let mut id = null_mut();
        // SAFETY: The channel is open, and `id` is writable.
        check(unsafe { rdma_create_id(self.channel, &mut id, null_mut(), RDMA_PS_TCP) })?;
        Ok(Id(id, false))
    }

    fn next(&self) -> io::Result<Event> {
        let mut raw = null_mut();
        // SAFETY: The channel is open, and `raw` is writable.
        check(unsafe { rdma_get_cm_event(self.channel, &mut raw) })?;
        // SAFETY: The event lives until it is acknowledged.
        let event = unsafe { *raw };
        // SAFETY: This is its one acknowledgement.
        check(unsafe { rdma_ack_cm_event(raw) })?;
        Ok(event)
    }

    fn expect(&self, wanted: c_int) -> io::Result<()> {
        let event = self.next()?;
        (event.kind == wanted).then_some(()).ok_or_else(|| unexpected(event))
    }

    /// Gives a queue pair to an identifier that has found its device.
    fn add_pair(&mut self, id: &mut Id) -> io::Result<()> {
        if self.queue.is_null() {
            // SAFETY: The identifier is ours.
            let verbs = made(unsafe { (*id.0).verbs })?;
            // SAFETY: The device is open while an identifier is bound to it.
            self.queue = made(unsafe { ibv_create_cq(verbs, 4, null_mut(), null_mut(), 0) })?;
        }
        let mut attributes = PairAttributes {
            context: null_mut(),
            queues: [self.queue; 2],
            shared_receives: null_mut(),
            capacities: [1, 1, 1, 1, 0],
            kind: IBV_QPT_RC,
            signals_all: 0,
        };
        // SAFETY: The identifier is ours, the attributes are whole, and null is the default domain.
        check(unsafe { rdma_create_qp(id.0, null_mut(), &mut attributes) })?;
        id.1 = true;
        Ok(())
    }

    /// An identifier whose route to an address is resolved.
    fn resolve(&self, to: &SockAddr) -> io::Result<Id> {
        let id = self.id()?;
        // SAFETY: The identifier is ours, and `to` is an IP address.
        check(unsafe { rdma_resolve_addr(id.0, null_mut(), to.as_ptr().cast(), RESOLVING_MS) })?;
        self.expect(ADDR_RESOLVED)?;
        // SAFETY: The identifier is ours.
        check(unsafe { rdma_resolve_route(id.0, RESOLVING_MS) })?;
        self.expect(ROUTE_RESOLVED).map(|()| id)
    }
}

fn unexpected(event: Event) -> io::Error {
    io::Error::other(format!("rdma_cm's event {}, with status {}", event.kind, event.status))
}

/// The server closes first, as with sockets.
pub fn connect(end: &End) -> io::Result<()> {
    let (mut shared, to) = (Shared::new()?, end.address.into());
    // librdmacm frees a device's default domain with its last identifier.
    let _keeper = shared.resolve(&to)?;
    end.time_each(|| {
        let mut id = shared.resolve(&to)?;
        shared.add_pair(&mut id)?;
        // SAFETY: The identifier is ours, and null asks for the default parameters.
        check(unsafe { rdma_connect(id.0, null_mut()) })?;
        shared.expect(ESTABLISHED)?;
        shared.expect(DISCONNECTED)?;
        // SAFETY: The identifier is ours.
        check(unsafe { rdma_disconnect(id.0) })
    })
}

pub fn accept(end: &End) -> io::Result<()> {
    let (mut shared, address) = (Shared::new()?, SockAddr::from(end.address));
    let listener = shared.id()?;
    // SAFETY: The identifier is ours, and `address` is an IP address.
    check(unsafe { rdma_bind_addr(listener.0, address.as_ptr().cast()) })?;
    // SAFETY: The identifier is ours.
    check(unsafe { rdma_listen(listener.0, 128) })?;
    announce();
    // The next request can overtake the end of the last connection.
    let mut open: Vec<Id> = Vec::new();
    loop {
        let event = shared.next()?;
        match event.kind {
            CONNECT_REQUEST => {
                let mut id = Id(event.id, false);
                shared.add_pair(&mut id)?;
                // SAFETY: A request's identifier is ours, and null asks for the default parameters.
                check(unsafe { rdma_accept(id.0, null_mut()) })?;
                open.push(id);
            }
            // SAFETY: Events come only for identifiers that we have yet to destroy.
            ESTABLISHED => check(unsafe { rdma_disconnect(event.id) })?,
            DISCONNECTED => open.retain(|id| id.0 != event.id),
            _ => return Err(unexpected(event)),
        }
    }
}
