// SPDX-License-Identifier: GPL-2.0

//! A reliable queue pair with a completion queue and a protection domain of its own.
//!
//! Keys are valid throughout a domain, so sharing one would let a peer use another's key.

use super::super::bindings;
use super::completions::{CompletionHandler, CompletionQueue};
use super::held::Held;
use super::owned::Owned;
use super::{quiesce, Device};
use crate::protocol::COPY_MAX;
use crate::sys::prelude::*;
use kernel::error::to_result;
use kernel::sync::Arc;

/// The depth of each queue. Soft-RoCE rounds one more than this up to a power of two.
pub(crate) const RECEIVE_DEPTH: usize = 31;
pub(super) const SEND_DEPTH: usize = 31;

/// No attribute gives a device's inline limit, so these are tried in turn.
const INLINE_SIZES: [u32; 5] = [COPY_MAX as u32, 256, 80, 64, 0];

/// The verbs objects of one connection. They are dropped in the order of the fields.
pub(in crate::sys) struct Queues {
    /// `None` once the device has been stopped.
    pair: Option<Owned<bindings::ib_qp>>,
    pub(super) completions: CompletionQueue,
    pub(super) domain: Owned<bindings::ib_pd>,
    pub(in crate::sys) device: Device,
    pub(super) local_key: u32,
    pub(super) max_inline: usize,
    pub(in crate::sys) number: u32,
    /// They go ahead of whatever is posted next. `QueuePair` vouches for them.
    pub(super) held: Held,
    /// Once the device has refused a post, no other reaches it, since completions are matched by order.
    pub(super) has_refused: bool,
}

impl Queues {
    pub(super) fn new<N: CompletionHandler>(
        device: &Device,
        handler: Arc<N>,
        max_inline: u32,
    ) -> Result<Self> {
        let name = c"sdp".as_char_ptr();
        // SAFETY: The device is registered. No flags, so the domain has no remote key of its own.
        let domain = unsafe { bindings::__ib_alloc_pd(device.raw(), 0, name) };
        // SAFETY: It is dropped after the queue pair; `QueuePair` drops its regions before it.
        let domain = unsafe { Owned::new(domain, bindings::sdp_ib_pd_destroy) }?;

        let completions = CompletionQueue::new(device, SEND_DEPTH + RECEIVE_DEPTH, handler)?;
        let attributes = bindings::ib_qp_init_attr {
            cap: bindings::ib_qp_cap {
                max_send_wr: SEND_DEPTH as u32,
                max_recv_wr: RECEIVE_DEPTH as u32,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: max_inline,
                max_rdma_ctxs: 0,
            },
            sq_sig_type: bindings::IB_SIGNAL_REQ_WR,
            qp_type: bindings::IB_QPT_RC,
            ..Default::default()
        };
        // SAFETY: Both were made on this device, and are dropped after the queue pair.
        let (pair, max_inline) = unsafe { create_pair(device, &domain, &completions, attributes) }?;
        Ok(Self {
            // SAFETY: The domain is valid.
            local_key: unsafe { bindings::sdp_ib_pd_local_key(domain.raw()) },
            // SAFETY: The queue pair is valid.
            number: unsafe { bindings::sdp_ib_qp_number(pair.raw()) },
            pair: Some(pair),
            completions,
            domain,
            device: device.clone(),
            max_inline,
            held: Held::default(),
            has_refused: false,
        })
    }

    fn pair(&self) -> Result<*mut bindings::ib_qp> {
        self.pair.as_ref().map(Owned::raw).ok_or(ENOTCONN)
    }

    #[inline(always)]
    fn pair_for_posts(&self) -> Result<*mut bindings::ib_qp> {
        self.pair.as_ref().filter(|_| !self.has_refused).map(Owned::raw).ok_or(ENOTCONN)
    }

    pub(super) fn is_port_down(&self) -> bool {
        // SAFETY: The queue pair is valid.
        self.pair().is_ok_and(|pair| unsafe { bindings::sdp_ib_qp_is_port_down(pair) })
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.pair.is_none()
    }

    /// Destroys the queue pair. When this returns, the device touches none of its memory.
    pub(super) fn stop(&mut self) {
        self.completions.leave_poller();
        if let Some(pair) = self.pair.take() {
            quiesce::destroy(&self.device, pair);
        }
    }

    /// # Safety
    ///
    /// Any pointers among the attributes that `mask` selects are valid.
    pub(in crate::sys) unsafe fn modify(
        &self,
        attributes: &mut bindings::ib_qp_attr,
        mask: c_int,
    ) -> Result {
        let pair = self.pair()?;
        // SAFETY: The queue pair is valid, and the caller vouches for the attributes.
        to_result(unsafe { bindings::ib_modify_qp(pair, attributes, mask) })
    }

    /// Posts the held requests and then a chain, which may be null if there are any.
    ///
    /// # Safety
    ///
    /// All are well formed, and what they name stays valid until they complete or [`Self::stop`].
    #[inline(always)]
    pub(super) unsafe fn post_send(&mut self, chain: *const bindings::ib_send_wr) -> Result {
        let pair = self.pair_for_posts().inspect_err(|_| self.held = Held::default())?;
        // SAFETY: The queue pair is valid, and the caller vouches for the requests.
        let post = |chain| unsafe { bindings::sdp_post_send(pair, chain) };
        to_result(if self.held.is_empty() { post(chain) } else { self.held.release(chain, post) })
    }

    /// # Safety
    ///
    /// As for [`Self::post_send`].
    pub(super) unsafe fn post_receive(&mut self, request: &bindings::ib_recv_wr) -> Result {
        let pair = self.pair_for_posts()?;
        // SAFETY: The queue pair is valid, and the caller vouches for the request.
        to_result(unsafe { bindings::sdp_post_recv(pair, request) })
    }
}

/// Makes a queue pair, and says how much it sends inline: at most what `attributes` ask for.
///
/// # Safety
///
/// The domain and the completion queue are of this device and outlive the result, and the
/// attributes hold no pointer.
pub(super) unsafe fn create_pair(
    device: &Device,
    domain: &Owned<bindings::ib_pd>,
    completions: &CompletionQueue,
    attributes: bindings::ib_qp_init_attr,
) -> Result<(Owned<bindings::ib_qp>, usize)> {
    let most = attributes.cap.max_inline_data.min(device.quirks().max_inline);
    let (on_event, qp_context) = completions.event_handler();
    let create = |inline: u32| {
        let mut attributes = bindings::ib_qp_init_attr {
            // Without one, an error still shows when the receives are flushed.
            event_handler: (!device.quirks().has_late_events).then_some(on_event),
            qp_context,
            send_cq: completions.raw(),
            recv_cq: completions.raw(),
            cap: bindings::ib_qp_cap { max_inline_data: inline, ..attributes.cap },
            ..attributes
        };
        // SAFETY: The caller vouches for the arguments.
        let pair = unsafe {
            bindings::ib_create_qp_kernel(domain.raw(), &mut attributes, c"sdp".as_char_ptr())
        };
        // SAFETY: Nothing is made on a queue pair.
        let pair = unsafe { Owned::new(pair, bindings::sdp_ib_qp_destroy) }?;
        Ok((pair, inline.min(attributes.cap.max_inline_data) as usize))
    };
    let mut attempts = INLINE_SIZES.into_iter().filter(|&inline| inline <= most).map(create);
    attempts.find(|attempt| !matches!(attempt, Err(EINVAL))).unwrap_or(Err(EINVAL))
}
