// SPDX-License-Identifier: GPL-2.0

//! The connection managers.
//!
//! rdma_cm no longer knows SDP's service IDs. So on InfiniBand and RoCE it only resolves the route,
//! and ib_cm connects. On iWARP it does both. [`CmId`] hides which.
//!
//! Destroying an identifier waits for its callbacks, so no lock that one takes may be held then.

mod ib;
mod rdma;

pub(crate) use ib::IbListener;
pub(crate) use rdma::{IwarpListener, Resolver};

use super::net::{Interface, Netdev};
use super::verbs::QueuePair;
use crate::sys::prelude::*;
use core::net::{IpAddr, SocketAddr};
use kernel::sync::{Arc, ArcBorrow};

/// The length of the private data with which we refuse a request.
const REJECTION_LEN: usize = 12;

/// Something that happened to a connection.
pub(crate) enum Event<'a> {
    AddressResolved,
    RouteResolved,
    /// Either of those failed.
    Unresolved(Error),
    /// The peer accepted, with this private data and this queue pair, which is 0 on iWARP.
    Accepted(&'a [u8], u32),
    /// The peer has seen our acceptance.
    Established,
    /// The peer refused. There is private data unless nothing listens there.
    Rejected(Option<&'a [u8]>),
    /// The peer still has a connection to a queue pair with our number, and now drops it.
    Stale,
    /// The peer did not answer.
    Unanswered,
    /// The peer has disconnected, or has answered our disconnect, or never will.
    Disconnected,
    DeviceRemoved,
    Failed,
}

/// Who is told of a connection's events.
pub(crate) trait Handler: Send + Sync + Sized + 'static {
    /// Runs in process context, and may only record and wake.
    fn event(this: ArcBorrow<'_, Self>, event: Event<'_>);
}

/// One connection's identifier. Dropping it refuses or disconnects, without retransmitting that.
pub(crate) trait CmId: Send {
    /// Makes a new queue pair ready for receive buffers.
    fn prepare(&mut self, pair: &QueuePair) -> Result;
    /// Asks for a connection.
    fn request(&mut self, pair: &QueuePair, private: &[u8], retries: u8) -> Result;
    /// Completes the connection, after [`Event::Accepted`].
    fn confirm(&mut self, pair: &QueuePair) -> Result;
    /// Accepts a request.
    fn accept(&mut self, pair: &QueuePair, private: &[u8]) -> Result;
    /// Refuses a request, with private data.
    fn reject(&mut self, private: &[u8]);
    /// Says that data has overtaken [`Event::Established`].
    fn notify_established(&mut self);
    /// Disconnects. Returns whether to keep the identifier until [`Event::Disconnected`], so that
    /// the message is repeated if it is lost. If not, it must be dropped before the queue pair.
    fn disconnect(&mut self) -> bool;
}

/// What the transport itself knows of a request.
pub(crate) struct Request<'a> {
    /// The [`Device::id`](super::verbs::Device::id) that it came in on.
    pub(crate) device: usize,
    /// The port that it asks for.
    pub(crate) port: u16,
    pub(crate) private: &'a [u8],
    /// The addresses of its sender and of us, unless the fabric is InfiniBand, which has none.
    pub(crate) addresses: Option<(IpAddr, IpAddr)>,
    /// Whether it comes from the port that it is for.
    pub(crate) is_looped: bool,
    /// The sender's queue pair, or 0 on iWARP.
    pub(crate) peer_queue_pair: u32,
    new_id: NewId<'a>,
}

enum NewId<'a> {
    Ib(ib::NewId<'a>),
    Iwarp(rdma::NewId<'a>),
}

/// What becomes of a request that was not adopted.
pub(crate) enum Refusal {
    /// The peer is told, with this private data.
    Reject([u8; REJECTION_LEN], usize),
    /// The peer is left to ask again, where the transport allows.
    Ignore,
}

impl Request<'_> {
    pub(crate) fn is_iwarp(&self) -> bool {
        matches!(self.new_id, NewId::Iwarp(_))
    }

    /// The interface that it came in on. InfiniBand finds that by the address that was asked for.
    pub(crate) fn interface(&self, destination: SocketAddr) -> Option<(Interface, Netdev)> {
        match &self.new_id {
            NewId::Ib(new_id) => new_id.interface(destination),
            NewId::Iwarp(new_id) => new_id.interface(),
        }
    }

    /// Takes the request's identifier over, with its events going to `handler`. After this, any
    /// [`Refusal`] is ignored. The identifier must not be dropped until the listener's callback has
    /// returned, or by another thread.
    pub(crate) fn adopt<H: Handler>(
        &mut self,
        handler: Arc<H>,
        device: &super::verbs::Device,
    ) -> Result<KBox<dyn CmId>> {
        match &mut self.new_id {
            NewId::Ib(new_id) => new_id.adopt(handler, device),
            NewId::Iwarp(new_id) => new_id.adopt(handler),
        }
    }
}

/// Who is given requests.
pub(crate) trait RequestHandler: 'static {
    /// Runs in process context. Dropping a listener waits for it.
    fn request(request: &mut Request<'_>) -> Result<(), Refusal>;
}

/// # Safety
///
/// `data` is null, or readable for `len` bytes and `'a`.
unsafe fn private_data<'a>(data: *const c_void, len: usize) -> &'a [u8] {
    if data.is_null() {
        return &[];
    }
    // SAFETY: The caller vouches for it.
    unsafe { core::slice::from_raw_parts(data.cast(), len) }
}
