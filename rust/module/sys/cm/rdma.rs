// SPDX-License-Identifier: GPL-2.0

//! rdma_cm, which resolves routes everywhere and connects on iWARP.

use super::super::address::{self, RawAddress};
use super::super::bindings;
use super::super::net::{Interface, Net, Netdev};
use super::super::verbs::{AddressHandle, Device, Port, QueuePair, UdQueuePair};
use super::ib::IbCmId;
use super::{private_data, CmId, Event, Handler, Refusal, Request, RequestHandler, REJECTION_LEN};
use crate::sys::prelude::*;
use core::net::SocketAddr;
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicBool, Ordering};
use kernel::error::{from_err_ptr, to_result};
use kernel::sync::Arc;

/// As long as the kernel tries ARP for TCP.
const RESOLVE_TIMEOUT_MS: usize = 3000;
/// Requests that the iWARP connection manager may hold before we see them: 0 leaves that to its
/// sysctl, `net.iw_cm.default_backlog`, which is 256.
const LISTEN_BACKLOG: c_int = 0;

/// # Invariants
///
/// The identifier is valid and ours. Its callback always returns 0, so that it stays so.
struct Id(NonNull<bindings::rdma_cm_id>);

// SAFETY: An identifier has its own locks, and belongs to no thread.
unsafe impl Send for Id {}

impl Id {
    /// # Safety
    ///
    /// `context` is what `callback` expects, for as long as the identifier lives.
    unsafe fn new(
        net: &Net,
        callback: bindings::rdma_cm_event_handler,
        context: *mut c_void,
    ) -> Result<Self> {
        let name = c"sdp".as_char_ptr();
        // SAFETY: The namespace is alive, and the caller vouches for the rest.
        let raw = unsafe {
            bindings::__rdma_create_kernel_id(
                net.raw(),
                callback,
                context,
                bindings::RDMA_PS_TCP,
                bindings::IB_QPT_RC,
                name,
            )
        };
        NonNull::new(from_err_ptr(raw)?).map(Self).ok_or(ENOMEM)
    }

    fn raw(&self) -> *mut bindings::rdma_cm_id {
        self.0.as_ptr()
    }

    accessors! {
        fn set_service_type(class: c_int) = rdma_set_service_type;
        fn set_ack_timeout(exponent: u8) -> c_int = rdma_set_ack_timeout;
        fn set_family_only(only: c_int) -> c_int = rdma_set_afonly;
        fn restrict(node_type: u8) -> c_int = rdma_restrict_node_type;
        fn resolve_route(timeout: usize) -> c_int = rdma_resolve_route;
        fn listen(backlog: c_int) -> c_int = rdma_listen;
        fn disconnect() -> c_int = rdma_disconnect;
    }

    fn bind(&self, address: SocketAddr) -> Result {
        // SAFETY: The identifier is valid, and the call copies the address.
        to_result(unsafe { bindings::rdma_bind_addr(self.raw(), RawAddress::new(address).raw()) })
    }

    /// The attributes of the state INIT, and their mask. It is bound to a device.
    fn initial_attributes(&self) -> Result<(bindings::ib_qp_attr, c_int)> {
        let (mut attributes, mut mask) =
            (bindings::ib_qp_attr { qp_state: bindings::IB_QPS_INIT, ..Default::default() }, 0);
        // SAFETY: The identifier is bound to a device, and both results are writable.
        to_result(unsafe { bindings::rdma_init_qp_attr(self.raw(), &mut attributes, &mut mask) })?;
        Ok((attributes, mask))
    }

    fn initialise(&self, pair: &QueuePair) -> Result {
        let (mut attributes, mask) = self.initial_attributes()?;
        if pair.queues().device.is_iwarp() {
            attributes.qp_access_flags =
                (bindings::IB_ACCESS_REMOTE_READ | bindings::IB_ACCESS_REMOTE_WRITE) as c_int;
        }
        // SAFETY: The attributes of this state hold no pointer.
        unsafe { pair.queues().modify(&mut attributes, mask) }
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: By the invariant.
        unsafe { bindings::rdma_destroy_id(self.raw()) };
    }
}

/// What the context of a connection's identifier points to.
struct Context<H> {
    handler: Arc<H>,
    /// Whether the route has been resolved. Until then rdma_cm may be writing it.
    has_route: AtomicBool,
}

impl<H> Context<H> {
    fn new(handler: Arc<H>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { handler, has_route: AtomicBool::new(false) }, GFP_KERNEL)?)
    }
}

/// Finds the device and the path for an address.
///
/// # Invariants
///
/// The identifier is bound to a device, whose removal waits for it.
pub(crate) struct Resolver<H: Handler> {
    id: Id,
    /// It is dropped after the identifier.
    context: Arc<Context<H>>,
    /// The index of the interface that has the source address.
    interface: i32,
}

impl<H: Handler> Resolver<H> {
    /// Fails with `ENODEV` unless an RDMA device has the source address.
    pub(crate) fn new(net: &Net, handler: Arc<H>, source: SocketAddr) -> Result<Self> {
        // rdma_cm takes these for wildcards, and would only reserve a port.
        if source.ip().is_unspecified() || source.ip().is_loopback() {
            return Err(ENODEV);
        }
        let context = Context::new(handler)?;
        let id =
            // SAFETY: The context is dropped after the identifier, here and in `Self`.
            unsafe { Id::new(net, Some(on_event::<H>), Arc::as_ptr(&context).cast_mut().cast()) }?;
        id.bind(source)?;
        // SAFETY: The identifier is valid, and no resolution has begun.
        let interface = unsafe { (*id.raw()).route.addr.dev_addr.bound_dev_if };
        let this = Self { id, context, interface };
        (!this.raw_device().is_null()).then_some(this).ok_or(ENODEV)
    }

    pub(super) fn handler(&self) -> &Arc<H> {
        &self.context.handler
    }

    fn raw_device(&self) -> *mut bindings::ib_device {
        // SAFETY: The identifier is valid, and its device is fixed once it is bound.
        unsafe { (*self.id.raw()).device }
    }

    /// The [`Device::id`] of the source address's device.
    pub(crate) fn device(&self) -> usize {
        self.raw_device().addr()
    }

    fn port_number(&self) -> u32 {
        // SAFETY: The identifier is valid, and its port is fixed once it is bound.
        unsafe { (*self.id.raw()).port_num }
    }

    pub(crate) fn is_infiniband(&self) -> bool {
        // SAFETY: By the invariant.
        unsafe { bindings::sdp_port_is_ib(self.raw_device(), self.port_number()) }
    }

    /// The interface that has the source address.
    pub(crate) fn netdev(&self, net: &Net) -> Result<Netdev> {
        let interface = net.interface(self.interface).ok_or(ENODEV)?;
        // SAFETY: By the invariant.
        Ok(unsafe { Netdev::new(&interface, self.raw_device(), self.port_number()) })
    }

    /// Sets the traffic class, unless it is 0, and RoCE's retransmission timeout.
    pub(crate) fn configure(&mut self, class: u8, ack_timeout: u8) {
        if class != 0 {
            self.id.set_service_type(class.into());
        }
        self.id.set_ack_timeout(ack_timeout);
    }

    /// Ends with [`Event::AddressResolved`] or [`Event::Unresolved`].
    pub(crate) fn resolve_address(&mut self, destination: SocketAddr) -> Result {
        let mut destination = RawAddress::new(destination);
        // SAFETY: The identifier is bound, so it needs no source, and the call copies the address.
        to_result(unsafe {
            bindings::rdma_resolve_addr(
                self.id.raw(),
                ptr::null_mut(),
                destination.raw(),
                RESOLVE_TIMEOUT_MS,
            )
        })
    }

    /// Ends with [`Event::RouteResolved`] or [`Event::Unresolved`].
    pub(crate) fn resolve_route(&mut self) -> Result {
        to_result(self.id.resolve_route(RESOLVE_TIMEOUT_MS))
    }

    /// Makes the connection's identifier, after [`Event::RouteResolved`]. `service` is not used on
    /// iWARP, which connects to the port of the address that was resolved.
    pub(crate) fn into_cm_id(self, device: &Device, service: u64) -> Result<KBox<dyn CmId>> {
        if device.id() != self.device() {
            return Err(ENODEV);
        }
        Ok(if device.is_iwarp() {
            KBox::new(IwarpCmId { id: self.id, _context: self.context }, GFP_MAYFAIL)?
        } else {
            KBox::new(IbCmId::new(self, device, service)?, GFP_MAYFAIL)?
        })
    }

    /// The port that has the source address, for a queue pair of unreliable datagrams.
    pub(crate) fn port(&self, device: &Device) -> Result<Port> {
        if device.id() != self.device() || device.is_iwarp() {
            return Err(ENODEV);
        }
        let (attributes, _) = self.id.initial_attributes()?;
        Ok(Port {
            device: device.clone(),
            number: attributes.port_num,
            pkey_index: attributes.pkey_index,
            interface: self.interface,
            is_infiniband: self.is_infiniband(),
        })
    }

    /// Makes the path for such a queue pair, after [`Event::RouteResolved`].
    pub(crate) fn path(&self, pair: &UdQueuePair, hop_limit: Option<u8>) -> Result<AddressHandle> {
        let route = self.route()?;
        // SAFETY: It is null, or the identifier holds it.
        let record = unsafe { route.path_rec.as_ref() }.ok_or(EHOSTUNREACH)?;
        if self.port(&pair.port().device)?.number != pair.port().number {
            return Err(ENODEV);
        }
        // SAFETY: The identifier holds its source GID, which is of this device and port.
        unsafe {
            AddressHandle::new(pair.domain(), *record, route.addr.dev_addr.sgid_attr, hop_limit)
        }
    }

    /// Fails before [`Event::RouteResolved`].
    pub(super) fn route(&self) -> Result<&bindings::rdma_route> {
        if !self.context.has_route.load(Ordering::Acquire) {
            return Err(EHOSTUNREACH);
        }
        // SAFETY: The identifier is valid, and rdma_cm refuses to resolve its route a second time.
        Ok(unsafe { &(*self.id.raw()).route })
    }

    pub(super) fn initialise(&self, pair: &QueuePair) -> Result {
        self.id.initialise(pair)
    }
}

struct IwarpCmId<H> {
    id: Id,
    /// It is dropped after the identifier.
    _context: Arc<Context<H>>,
}

fn parameters(pair: &QueuePair, private: &[u8]) -> Result<bindings::rdma_conn_param> {
    let (responder_resources, initiator_depth) = pair.queues().device.read_depths();
    Ok(bindings::rdma_conn_param {
        private_data: private.as_ptr().cast(),
        private_data_len: private.len().try_into()?,
        responder_resources,
        initiator_depth,
        qp_num: pair.number(),
        ..Default::default()
    })
}

/// # Safety
///
/// The identifier is valid.
unsafe fn reject(id: *mut bindings::rdma_cm_id, private: &[u8]) {
    let reason = bindings::IB_CM_REJ_CONSUMER_DEFINED as u8;
    // SAFETY: The call copies the private data, and refuses unless the identifier has a request.
    unsafe { bindings::rdma_reject(id, private.as_ptr().cast(), private.len() as u8, reason) };
}

impl<H: Handler> CmId for IwarpCmId<H> {
    fn prepare(&mut self, pair: &QueuePair) -> Result {
        self.id.initialise(pair)
    }

    fn request(&mut self, pair: &QueuePair, private: &[u8], _retries: u8) -> Result {
        let mut parameters = parameters(pair, private)?;
        // SAFETY: The identifier is valid, and the call copies the private data.
        to_result(unsafe { bindings::rdma_connect(self.id.raw(), &mut parameters) })
    }

    fn confirm(&mut self, _: &QueuePair) -> Result {
        Ok(())
    }

    fn accept(&mut self, pair: &QueuePair, private: &[u8]) -> Result {
        let mut parameters = parameters(pair, private)?;
        // SAFETY: The identifier is valid. `rdma_accept` expects its callbacks to be held off.
        unsafe { bindings::rdma_lock_handler(self.id.raw()) };
        // SAFETY: The identifier is valid, and the call copies the private data.
        let result = unsafe { bindings::rdma_accept(self.id.raw(), &mut parameters) };
        // SAFETY: It was locked above.
        unsafe { bindings::rdma_unlock_handler(self.id.raw()) };
        to_result(result)
    }

    fn reject(&mut self, private: &[u8]) {
        // SAFETY: The identifier is valid.
        unsafe { reject(self.id.raw(), private) };
    }

    fn notify_established(&mut self) {}

    fn disconnect(&mut self) -> bool {
        self.id.disconnect();
        false
    }
}

/// # Safety
///
/// The event is valid for `'a`, and of a kind that has connection parameters.
unsafe fn event_data<'a>(event: &bindings::rdma_cm_event) -> &'a [u8] {
    // SAFETY: The caller vouches that this is the member.
    let parameters = unsafe { &event.param.conn };
    // SAFETY: The private data is null or has this length, and lives as long as the event.
    unsafe { private_data(parameters.private_data, parameters.private_data_len.into()) }
}

/// # Safety
///
/// Only rdma_cm calls this, for an identifier whose context is a `Context<H>`.
unsafe extern "C" fn on_event<H: Handler>(
    id: *mut bindings::rdma_cm_id,
    event: *mut bindings::rdma_cm_event,
) -> c_int {
    // SAFETY: The identifier is valid for the call.
    let context = unsafe { (*id).context };
    // SAFETY: The identifier's owner holds a reference until it is destroyed.
    let context = unsafe { &*context.cast::<Context<H>>() };
    // SAFETY: The event is valid for the call.
    let event = unsafe { &*event };
    // SAFETY: It is used below only for the kinds that have connection parameters.
    let private = || unsafe { event_data(event) };
    let event = match event.event {
        bindings::RDMA_CM_EVENT_ADDR_RESOLVED => Event::AddressResolved,
        bindings::RDMA_CM_EVENT_ROUTE_RESOLVED => {
            context.has_route.store(true, Ordering::Release);
            Event::RouteResolved
        }
        bindings::RDMA_CM_EVENT_ADDR_ERROR | bindings::RDMA_CM_EVENT_ROUTE_ERROR => {
            Event::Unresolved(to_result(event.status).err().unwrap_or(EHOSTUNREACH))
        }
        // Only the side that connected gets private data with this.
        bindings::RDMA_CM_EVENT_ESTABLISHED if private().is_empty() => Event::Established,
        bindings::RDMA_CM_EVENT_ESTABLISHED => Event::Accepted(private(), 0),
        // When nothing listens, irdma hands our own request back as the reason.
        bindings::RDMA_CM_EVENT_REJECTED => Event::Rejected(
            Some(private()).filter(|data| (1..=REJECTION_LEN).contains(&data.len())),
        ),
        bindings::RDMA_CM_EVENT_UNREACHABLE => Event::Unanswered,
        bindings::RDMA_CM_EVENT_DISCONNECTED => Event::Disconnected,
        bindings::RDMA_CM_EVENT_DEVICE_REMOVAL => Event::DeviceRemoved,
        bindings::RDMA_CM_EVENT_CONNECT_ERROR => Event::Failed,
        _ => return 0,
    };
    H::event(context.handler.as_arc_borrow(), event);
    0
}

/// A request, during the listener's callback.
pub(super) struct NewId<'a> {
    /// The new identifier, until it is adopted.
    id: Option<NonNull<bindings::rdma_cm_id>>,
    addresses: &'a bindings::rdma_addr,
    device: *mut bindings::ib_device,
    port: u32,
}

impl NewId<'_> {
    pub(super) fn interface(&self) -> Option<(Interface, Netdev)> {
        let device = &self.addresses.dev_addr;
        // SAFETY: The identifier holds its namespace.
        let net = unsafe { Net::from_raw(device.net) };
        let interface = net.interface(device.bound_dev_if)?;
        // SAFETY: The identifier holds its device.
        let netdev = unsafe { Netdev::new(&interface, self.device, self.port) };
        Some((interface, netdev))
    }

    pub(super) fn adopt<H: Handler>(&mut self, handler: Arc<H>) -> Result<KBox<dyn CmId>> {
        let context = Context::new(handler)?;
        let place = KBox::<IwarpCmId<H>>::new_uninit(GFP_MAYFAIL)?;
        // INVARIANT: The listener's callback now returns 0, and so does `on_event`.
        let id = Id(self.id.take().ok_or(EINVAL)?);
        // SAFETY: An identifier's callbacks run one at a time, and this is one.
        unsafe { (*id.raw()).context = Arc::as_ptr(&context).cast_mut().cast() };
        // SAFETY: As above.
        unsafe { (*id.raw()).event_handler = Some(on_event::<H>) };
        Ok(place.write(IwarpCmId { id, _context: context }))
    }
}

/// Listens on one port of every iWARP device, present or future, for one family in one namespace.
pub(crate) struct IwarpListener(#[expect(dead_code, reason = "it is held for its drop")] Id);

impl IwarpListener {
    /// `wildcard` is the unspecified address of the family, with the port.
    pub(crate) fn new<A: RequestHandler>(net: &Net, wildcard: SocketAddr) -> Result<Self> {
        // SAFETY: The callback needs no context.
        let id = unsafe { Id::new(net, Some(on_request::<A>), ptr::null_mut()) }?;
        to_result(id.restrict(bindings::RDMA_NODE_RNIC as u8))?;
        to_result(id.set_family_only(1))?;
        id.bind(wildcard)?;
        to_result(id.listen(LISTEN_BACKLOG))?;
        Ok(Self(id))
    }
}

fn stored_address(stored: &bindings::__kernel_sockaddr_storage) -> Result<SocketAddr> {
    // SAFETY: rdma_cm allocates its addresses zeroed, so every byte is initialised.
    let bytes =
        unsafe { core::slice::from_raw_parts(ptr::from_ref(stored).cast(), size_of_val(stored)) };
    address::parse(bytes).map(address::canonical)
}

/// # Safety
///
/// Only rdma_cm calls this, for a listener or for a new identifier.
unsafe extern "C" fn on_request<A: RequestHandler>(
    id: *mut bindings::rdma_cm_id,
    event: *mut bindings::rdma_cm_event,
) -> c_int {
    // SAFETY: The event is valid for the call.
    let event = unsafe { &*event };
    if event.event != bindings::RDMA_CM_EVENT_CONNECT_REQUEST {
        return 0;
    }
    // SAFETY: The identifier is valid for the call, and its addresses are fixed.
    let addresses = unsafe { &(*id).route.addr };
    let (Ok(ours), Ok(theirs)) =
        (stored_address(&addresses.src_addr), stored_address(&addresses.dst_addr))
    else {
        return EINVAL.to_errno();
    };
    // SAFETY: The identifier is valid for the call.
    let device = unsafe { (*id).device };
    // SAFETY: As above.
    let port = unsafe { (*id).port_num };
    let mut request = Request {
        device: device.addr(),
        port: ours.port(),
        // SAFETY: A request has connection parameters.
        private: unsafe { event_data(event) },
        addresses: Some((theirs.ip(), ours.ip())),
        is_looped: theirs.ip() == ours.ip(),
        peer_queue_pair: 0,
        new_id: super::NewId::Iwarp(NewId { id: NonNull::new(id), addresses, device, port }),
    };
    let outcome = A::request(&mut request);
    if let super::NewId::Iwarp(NewId { id: None, .. }) = request.new_id {
        return 0;
    }
    if let Err(Refusal::Reject(private, len)) = outcome {
        // SAFETY: The identifier is valid for the call.
        unsafe { reject(id, private.get(..len).unwrap_or_default()) };
    }
    // Any result but 0 has rdma_cm destroy the new identifier.
    ECONNREFUSED.to_errno()
}
