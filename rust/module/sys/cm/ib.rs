// SPDX-License-Identifier: GPL-2.0

//! ib_cm, which connects on InfiniBand and RoCE.

use super::super::address::RawAddress;
use super::super::bindings;
use super::super::net::{Interface, Netdev};
use super::super::task::random;
use super::super::verbs::{Device, QueuePair};
use super::rdma::Resolver;
use super::{private_data, CmId, Event, Handler, Refusal, Request, RequestHandler};
use crate::sys::prelude::*;
use core::net::{IpAddr, Ipv6Addr, SocketAddr};
use core::ptr::{self, NonNull};
use kernel::error::{from_err_ptr, to_result};
use kernel::sync::{Arc, ArcBorrow};

/// Each try waits 4.096 µs × 2^18, about a second, and twice the packet lifetime. With RoCE's
/// default lifetime, a silent peer is given up after about nine seconds.
const RESPONSE_TIMEOUT: u8 = 18;
const CM_RETRIES: u8 = 5;

/// # Invariants
///
/// The identifier is valid, and this is one of its owners.
struct Id {
    raw: NonNull<bindings::ib_cm_id>,
    device: Device,
}

// SAFETY: An identifier has its own lock, and belongs to no thread.
unsafe impl Send for Id {}

impl Id {
    fn raw(&self) -> *mut bindings::ib_cm_id {
        self.raw.as_ptr()
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: By the invariant.
        unsafe { bindings::ib_destroy_cm_id(self.raw()) };
    }
}

/// One connection's identifier.
pub(super) struct IbCmId<H: Handler> {
    id: Id,
    /// The route and the service to ask for, until the request is sent.
    route: Option<(Resolver<H>, u64)>,
    /// The most Reads that the request lets us serve and make.
    depths: (u8, u8),
    /// The number that the peer's first packet is to have.
    starting_psn: u32,
    /// What the identifier's context points to. It is dropped after the identifier.
    _handler: Arc<H>,
}

impl<H: Handler> IbCmId<H> {
    pub(super) fn new(route: Resolver<H>, device: &Device, service: u64) -> Result<Self> {
        let handler = route.handler().clone();
        // SAFETY: The device is registered, and the context outlives the identifier.
        let raw = unsafe {
            bindings::ib_create_cm_id(
                device.raw(),
                Some(on_event::<H>),
                Arc::as_ptr(&handler).cast_mut().cast(),
            )
        };
        let id =
            Id { raw: NonNull::new(from_err_ptr(raw)?).ok_or(ENOMEM)?, device: device.clone() };
        Ok(Self {
            id,
            route: Some((route, service)),
            depths: device.read_depths(),
            starting_psn: random_psn(),
            _handler: handler,
        })
    }

    /// Moves the queue pair through states, with the attributes that the exchange has settled.
    fn transition(&self, pair: &QueuePair, states: &[bindings::ib_qp_state]) -> Result {
        if pair.queues().device.id() != self.id.device.id() {
            return Err(ENODEV);
        }
        for &qp_state in states {
            let (mut attributes, mut mask) =
                (bindings::ib_qp_attr { qp_state, ..Default::default() }, 0);
            // SAFETY: The identifier is valid, and both results are writable.
            in_handshake(unsafe {
                bindings::ib_cm_init_qp_attr(self.id.raw(), &mut attributes, &mut mask)
            })?;
            attributes.qp_access_flags &=
                (bindings::IB_ACCESS_REMOTE_READ | bindings::IB_ACCESS_REMOTE_WRITE) as c_int;
            // ib_cm learns this only from our reply, which is sent afterwards.
            attributes.rq_psn = self.starting_psn;
            attributes.max_dest_rd_atomic = attributes.max_dest_rd_atomic.min(self.depths.0);
            attributes.max_rd_atomic = attributes.max_rd_atomic.min(self.depths.1);
            // SAFETY: The only pointer among them is to a GID of this device. The identifier holds it.
            unsafe { pair.queues().modify(&mut attributes, mask) }?;
        }
        Ok(())
    }
}

/// The result of a step of the handshake. ib_cm calls it invalid from the moment that the peer has
/// withdrawn, which is before the event that says so.
fn in_handshake(status: c_int) -> Result {
    to_result(status).map_err(|error| if error == EINVAL { ECONNRESET } else { error })
}

/// # Safety
///
/// The identifier is valid.
unsafe fn reject(id: *mut bindings::ib_cm_id, private: &[u8]) {
    let (reason, len) = (bindings::IB_CM_REJ_CONSUMER_DEFINED, private.len() as u8);
    // SAFETY: The call copies the private data, and refuses unless the identifier has a request.
    unsafe {
        bindings::ib_send_cm_rej(id, reason, ptr::null_mut(), 0, private.as_ptr().cast(), len)
    };
}

fn random_psn() -> u32 {
    u32::from_ne_bytes(random()) & 0xff_ffff
}

impl<H: Handler> CmId for IbCmId<H> {
    fn prepare(&mut self, pair: &QueuePair) -> Result {
        match &self.route {
            Some((route, _)) => route.initialise(pair),
            None => self.transition(pair, &[bindings::IB_QPS_INIT]),
        }
    }

    fn request(&mut self, pair: &QueuePair, private: &[u8], retries: u8) -> Result {
        let (resolver, service) = self.route.take().ok_or(EINVAL)?;
        let route = resolver.route()?;
        let mut parameters = bindings::ib_cm_req_param {
            primary_path: route.path_rec,
            primary_path_inbound: route.path_rec_inbound,
            primary_path_outbound: route.path_rec_outbound,
            ppath_sgid_attr: route.addr.dev_addr.sgid_attr,
            service_id: service.to_be(),
            qp_num: pair.number(),
            qp_type: bindings::IB_QPT_RC,
            starting_psn: self.starting_psn,
            private_data: private.as_ptr().cast(),
            private_data_len: private.len().try_into()?,
            responder_resources: self.depths.0,
            initiator_depth: self.depths.1,
            remote_cm_response_timeout: RESPONSE_TIMEOUT,
            local_cm_response_timeout: RESPONSE_TIMEOUT,
            max_cm_retries: CM_RETRIES,
            retry_count: retries.min(7),
            ..Default::default()
        };
        // SAFETY: The resolver holds the route for the call, which copies what it needs.
        to_result(unsafe { bindings::ib_send_cm_req(self.id.raw(), &mut parameters) })
    }

    fn confirm(&mut self, pair: &QueuePair) -> Result {
        self.transition(
            pair,
            &[bindings::IB_QPS_INIT, bindings::IB_QPS_RTR, bindings::IB_QPS_RTS],
        )?;
        // SAFETY: The identifier is valid, and there is no private data.
        in_handshake(unsafe { bindings::ib_send_cm_rtu(self.id.raw(), ptr::null(), 0) })
    }

    fn accept(&mut self, pair: &QueuePair, private: &[u8]) -> Result {
        self.transition(pair, &[bindings::IB_QPS_RTR, bindings::IB_QPS_RTS])?;
        let mut parameters = bindings::ib_cm_rep_param {
            qp_num: pair.number(),
            starting_psn: self.starting_psn,
            private_data: private.as_ptr().cast(),
            private_data_len: private.len().try_into()?,
            responder_resources: self.depths.0,
            initiator_depth: self.depths.1,
            ..Default::default()
        };
        // SAFETY: The identifier is valid, and the call copies the private data.
        in_handshake(unsafe { bindings::ib_send_cm_rep(self.id.raw(), &mut parameters) })
    }

    fn reject(&mut self, private: &[u8]) {
        // SAFETY: The identifier is valid.
        unsafe { reject(self.id.raw(), private) };
    }

    fn notify_established(&mut self) {
        // SAFETY: The identifier is valid. In any other state than the expected one, it refuses.
        unsafe { bindings::ib_cm_notify(self.id.raw(), bindings::IB_EVENT_COMM_EST) };
    }

    fn disconnect(&mut self) -> bool {
        // SAFETY: The identifier is valid. Unless it is connected, it refuses.
        unsafe { bindings::ib_send_cm_dreq(self.id.raw(), ptr::null(), 0) == 0 }
    }
}

/// # Safety
///
/// Only ib_cm calls this, for an identifier whose context is an `H`.
unsafe extern "C" fn on_event<H: Handler>(
    id: *mut bindings::ib_cm_id,
    event: *const bindings::ib_cm_event,
) -> c_int {
    // SAFETY: The identifier is valid for the call.
    let context = unsafe { (*id).context };
    // SAFETY: `IbCmId` holds a reference until the identifier is destroyed.
    let handler = unsafe { ArcBorrow::<H>::from_raw(context.cast()) };
    // SAFETY: The event is valid for the call.
    let event = unsafe { &*event };
    // SAFETY: Each kind of event is asked below only for the private data that its message has.
    let private = |len: u32| unsafe { private_data(event.private_data, len as usize) };
    let event = match event.event {
        bindings::IB_CM_REP_RECEIVED => {
            // SAFETY: This is the member for this kind of event.
            let queue_pair = unsafe { event.param.rep_rcvd.remote_qpn };
            Event::Accepted(private(bindings::IB_CM_REP_PRIVATE_DATA_SIZE), queue_pair)
        }
        bindings::IB_CM_RTU_RECEIVED | bindings::IB_CM_USER_ESTABLISHED => Event::Established,
        bindings::IB_CM_REQ_ERROR | bindings::IB_CM_REP_ERROR => Event::Unanswered,
        bindings::IB_CM_DREQ_RECEIVED
        | bindings::IB_CM_DREP_RECEIVED
        | bindings::IB_CM_DREQ_ERROR => Event::Disconnected,
        bindings::IB_CM_REJ_RECEIVED => {
            // SAFETY: This is the member for this kind of event.
            match unsafe { event.param.rej_rcvd.reason } {
                bindings::IB_CM_REJ_INVALID_SERVICE_ID => Event::Rejected(None),
                bindings::IB_CM_REJ_STALE_CONN => Event::Stale,
                _ => Event::Rejected(Some(private(bindings::IB_CM_REJ_PRIVATE_DATA_SIZE))),
            }
        }
        _ => return 0,
    };
    H::event(handler, event);
    0
}

/// A request, during the listener's callback.
pub(super) struct NewId<'a> {
    /// The new identifier, until it is adopted.
    id: Option<NonNull<bindings::ib_cm_id>>,
    device: *mut bindings::ib_device,
    parameters: &'a bindings::ib_cm_req_event_param,
    path: &'a bindings::sa_path_rec,
    is_roce: bool,
}

impl NewId<'_> {
    pub(super) fn interface(&self, destination: SocketAddr) -> Option<(Interface, Netdev)> {
        let found = if self.is_roce {
            // SAFETY: A request over RoCE has a GID, which is held for the callback.
            unsafe { bindings::sdp_gid_device(self.parameters.ppath_sgid_attr) }
        } else {
            let (port, key) = (self.parameters.port.into(), u16::from_be(self.path.pkey));
            let mut address = RawAddress::new(destination);
            // SAFETY: The device, the GID and the address are valid for the call.
            unsafe {
                bindings::ib_get_net_dev_by_params(
                    self.device,
                    port,
                    key,
                    &self.path.sgid,
                    address.raw(),
                )
            }
        };
        // INVARIANT: Both return null or a counted reference.
        let interface = Interface(NonNull::new(found)?);
        // SAFETY: The device is registered for the callback.
        let netdev = unsafe { Netdev::new(&interface, self.device, self.parameters.port.into()) };
        Some((interface, netdev))
    }

    pub(super) fn adopt<H: Handler>(
        &mut self,
        handler: Arc<H>,
        device: &Device,
    ) -> Result<KBox<dyn CmId>> {
        if device.raw() != self.device {
            return Err(ENODEV);
        }
        let place = KBox::<IbCmId<H>>::new_uninit(GFP_MAYFAIL)?;
        let raw = self.id.take().ok_or(EINVAL)?.as_ptr();
        // SAFETY: An identifier's callbacks run one at a time, and this is one.
        unsafe { (*raw).context = Arc::as_ptr(&handler).cast_mut().cast() };
        // SAFETY: As above.
        unsafe { (*raw).cm_handler = Some(on_event::<H>) };
        // If the answer is slow, a repeated request is told to wait for about a minute.
        // SAFETY: The identifier is valid.
        unsafe { bindings::ib_prepare_cm_mra(raw) };
        let (serve, make) = device.read_depths();
        let depths = (
            serve.min(self.parameters.responder_resources),
            make.min(self.parameters.initiator_depth),
        );
        // INVARIANT: The callback now returns 0, which leaves the identifier to us.
        let id = Id { raw: NonNull::new(raw).ok_or(EINVAL)?, device: device.clone() };
        Ok(place.write(IbCmId {
            id,
            route: None,
            depths,
            starting_psn: random_psn(),
            _handler: handler,
        }))
    }
}

fn gid_address(gid: &bindings::ib_gid) -> IpAddr {
    // SAFETY: Every member of the union is sixteen plain bytes.
    Ipv6Addr::from(unsafe { gid.raw }).to_canonical()
}

/// Listens for one service on one device, in every namespace. Listeners may share a service.
pub(crate) struct IbListener(Id);

impl IbListener {
    pub(crate) fn new<A: RequestHandler>(device: &Device, service: u64) -> Result<Self> {
        // SAFETY: The device is registered, and the callback needs no context.
        let raw = unsafe {
            bindings::ib_cm_insert_listen(device.raw(), Some(on_request::<A>), service.to_be())
        };
        Ok(Self(Id {
            raw: NonNull::new(from_err_ptr(raw)?).ok_or(ENOMEM)?,
            device: device.clone(),
        }))
    }

    pub(crate) fn device(&self) -> &Device {
        &self.0.device
    }
}

/// # Safety
///
/// Only ib_cm calls this, for a new identifier.
unsafe extern "C" fn on_request<A: RequestHandler>(
    id: *mut bindings::ib_cm_id,
    event: *const bindings::ib_cm_event,
) -> c_int {
    // SAFETY: The event is valid for the call.
    let event = unsafe { &*event };
    if event.event != bindings::IB_CM_REQ_RECEIVED {
        return EINVAL.to_errno();
    }
    // SAFETY: This is the member for this kind of event.
    let parameters = unsafe { &event.param.req_rcvd };
    // SAFETY: A request has a path, which is valid for the call.
    let path = unsafe { &*parameters.primary_path };
    // SAFETY: The identifier is valid for the call.
    let device = unsafe { (*id).device };
    // SAFETY: The request came in on this port of this device.
    let is_roce = unsafe { bindings::sdp_port_is_roce(device, parameters.port.into()) };
    if parameters.qp_type != bindings::IB_QPT_RC || is_roce && parameters.ppath_sgid_attr.is_null()
    {
        return EINVAL.to_errno();
    }
    let (theirs, ours) = (gid_address(&path.dgid), gid_address(&path.sgid));
    let mut request = Request {
        device: device.addr(),
        port: u64::from_be(path.service_id) as u16,
        // SAFETY: A request has this much private data.
        private: unsafe {
            private_data(event.private_data, bindings::IB_CM_REQ_PRIVATE_DATA_SIZE as usize)
        },
        addresses: is_roce.then_some((theirs, ours)),
        is_looped: theirs == ours,
        peer_queue_pair: parameters.remote_qpn,
        new_id: super::NewId::Ib(NewId { id: NonNull::new(id), device, parameters, path, is_roce }),
    };
    let outcome = A::request(&mut request);
    // Any result but 0 has ib_cm destroy the identifier, and for this one it sends nothing.
    match (outcome, request.new_id) {
        (_, super::NewId::Ib(NewId { id: None, .. })) => 0,
        (Err(Refusal::Reject(private, len)), _) => {
            // SAFETY: The identifier is valid for the call.
            unsafe { reject(id, private.get(..len).unwrap_or_default()) };
            ECONNREFUSED.to_errno()
        }
        _ => ENOMEM.to_errno(),
    }
}
