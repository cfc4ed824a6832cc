// SPDX-License-Identifier: GPL-2.0

//! A reliable queue pair with a completion queue and a protection domain of its own.
//!
//! Keys are valid throughout a domain, so sharing one would let a peer use another's key.

use super::super::bindings;
use super::Device;
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicU32, Ordering};
use kernel::error::{from_err_ptr, to_result};
use kernel::prelude::*;
use kernel::sync::{Arc, ArcBorrow};

/// The depth of each queue. Soft-RoCE rounds one more than this up to a power of two.
pub(crate) const RECEIVE_DEPTH: usize = 31;
pub(super) const SEND_DEPTH: usize = 31;

/// No attribute gives a device's inline limit, so these are tried in turn.
pub(super) const INLINE_SIZES: [u32; 4] = [256, 80, 64, 0];

/// Who is told of completions.
pub(crate) trait Notify: Send + Sync + Sized + 'static {
    /// Runs in any context, possibly under the queue's own lock: it may only record and wake.
    fn completion(this: ArcBorrow<'_, Self>);
}

/// Destroys a verbs object.
///
/// # Invariants
///
/// The object is valid, `destroy` is the function for it, and whatever was made on it goes first.
pub(super) struct Owned<T>(NonNull<T>, unsafe extern "C" fn(*mut T));

impl<T> Owned<T> {
    /// # Safety
    ///
    /// `made` is an error pointer or meets the invariants.
    pub(super) unsafe fn new(made: *mut T, destroy: unsafe extern "C" fn(*mut T)) -> Result<Self> {
        Ok(Self(NonNull::new(from_err_ptr(made)?).ok_or(ENOMEM)?, destroy))
    }

    pub(super) fn raw(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: By the invariant.
        unsafe { (self.1)(self.raw()) };
    }
}

/// The verbs objects of one connection. They are dropped in the order of the fields.
pub(in crate::sys) struct Queues {
    /// `None` once the device has been stopped.
    pair: Option<Owned<bindings::ib_qp>>,
    completions: Owned<bindings::ib_cq>,
    pub(super) domain: Owned<bindings::ib_pd>,
    /// What the completion queue's context points to.
    _notified: Arc<dyn Send + Sync>,
    pub(in crate::sys) device: Device,
    pub(super) local_key: u32,
    pub(super) max_inline: usize,
    pub(in crate::sys) number: u32,
}

impl Queues {
    pub(super) fn new<N: Notify>(
        device: &Device,
        notified: Arc<N>,
        max_inline: u32,
    ) -> Result<Self> {
        static NEXT_VECTOR: AtomicU32 = AtomicU32::new(0);
        let name = c"sdp".as_char_ptr();
        // SAFETY: The device is registered. No flags, so the domain has no remote key of its own.
        let domain = unsafe { bindings::__ib_alloc_pd(device.raw(), 0, name) };
        // SAFETY: It is dropped after the queue pair; `QueuePair` drops its regions before it.
        let domain = unsafe { Owned::new(domain, bindings::sdp_ib_pd_destroy) }?;

        let vector =
            NEXT_VECTOR.fetch_add(1, Ordering::Relaxed).checked_rem(device.vectors() as u32);
        let attributes = bindings::ib_cq_init_attr {
            cqe: (SEND_DEPTH + RECEIVE_DEPTH) as u32,
            comp_vector: vector.unwrap_or(0),
            flags: 0,
        };
        let context = Arc::as_ptr(&notified).cast_mut().cast();
        // SAFETY: The context is an `N`, which is dropped after the queue, here and in `Self`.
        let completions = unsafe {
            bindings::__ib_create_cq(
                device.raw(),
                Some(notify::<N>),
                None,
                context,
                &attributes,
                name,
            )
        };
        // SAFETY: It is dropped after the queue pair.
        let completions = unsafe { Owned::new(completions, bindings::sdp_ib_cq_destroy) }?;

        let mut pair = Err(EINVAL);
        for inline in INLINE_SIZES.into_iter().filter(|&inline| inline <= max_inline) {
            pair = create_pair(&domain, &completions, inline).map(|pair| (pair, inline as usize));
            if !matches!(pair, Err(EINVAL)) {
                break;
            }
        }
        let (pair, max_inline) = pair?;
        Ok(Self {
            // SAFETY: The domain is valid.
            local_key: unsafe { bindings::sdp_ib_pd_local_key(domain.raw()) },
            // SAFETY: The queue pair is valid.
            number: unsafe { bindings::sdp_ib_qp_number(pair.raw()) },
            pair: Some(pair),
            completions,
            domain,
            _notified: notified,
            device: device.clone(),
            max_inline,
        })
    }

    fn pair(&self) -> Result<*mut bindings::ib_qp> {
        self.pair.as_ref().map(Owned::raw).ok_or(ENOTCONN)
    }

    /// Destroys the queue pair. When this returns, the device touches none of its memory.
    pub(super) fn stop(&mut self) {
        self.pair = None;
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

    /// # Safety
    ///
    /// The chain is well formed, and what it names stays valid until it completes or [`Self::stop`].
    pub(super) unsafe fn post_send(&mut self, chain: *const bindings::ib_send_wr) -> Result {
        let pair = self.pair()?;
        // SAFETY: The queue pair is valid, and the caller vouches for the chain.
        to_result(unsafe { bindings::sdp_post_send(pair, chain) })
    }

    /// # Safety
    ///
    /// As for [`Self::post_send`].
    pub(super) unsafe fn post_receive(&mut self, request: &bindings::ib_recv_wr) -> Result {
        let pair = self.pair()?;
        // SAFETY: The queue pair is valid, and the caller vouches for the request.
        to_result(unsafe { bindings::sdp_post_recv(pair, request) })
    }

    pub(super) fn poll(&mut self) -> Option<bindings::ib_wc> {
        let mut completion = bindings::ib_wc::default();
        // SAFETY: The queue is valid, and there is room for the one completion asked for.
        (unsafe { bindings::sdp_poll_cq(self.completions.raw(), &mut completion) } > 0)
            .then_some(completion)
    }

    /// Asks for one notification. Returns whether completions may have been missed.
    pub(super) fn arm(&mut self, solicited_only: bool) -> bool {
        // Soft-iWARP takes no message for solicited, and would never signal.
        let solicited_only = solicited_only && !self.device.is_soft_iwarp();
        let which =
            if solicited_only { bindings::IB_CQ_SOLICITED } else { bindings::IB_CQ_NEXT_COMP };
        // SAFETY: The queue is valid.
        unsafe {
            bindings::sdp_arm_cq(
                self.completions.raw(),
                which | bindings::IB_CQ_REPORT_MISSED_EVENTS,
            ) > 0
        }
    }
}

fn create_pair(
    domain: &Owned<bindings::ib_pd>,
    completions: &Owned<bindings::ib_cq>,
    inline: u32,
) -> Result<Owned<bindings::ib_qp>> {
    let mut attributes = bindings::ib_qp_init_attr {
        send_cq: completions.raw(),
        recv_cq: completions.raw(),
        srq: ptr::null_mut(),
        cap: bindings::ib_qp_cap {
            max_send_wr: SEND_DEPTH as u32,
            max_recv_wr: RECEIVE_DEPTH as u32,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: inline,
            max_rdma_ctxs: 0,
        },
        sq_sig_type: bindings::IB_SIGNAL_REQ_WR,
        qp_type: bindings::IB_QPT_RC,
        ..Default::default()
    };
    // SAFETY: The domain and the completion queue are valid, and of one device.
    let pair = unsafe {
        bindings::ib_create_qp_kernel(domain.raw(), &mut attributes, c"sdp".as_char_ptr())
    };
    // SAFETY: Nothing is made on a queue pair.
    unsafe { Owned::new(pair, bindings::sdp_ib_qp_destroy) }
}

/// # Safety
///
/// Only the driver calls this, for a completion queue whose context is an `N` that outlives it.
pub(super) unsafe extern "C" fn notify<N: Notify>(_: *mut bindings::ib_cq, context: *mut c_void) {
    // SAFETY: The queue's owner holds a reference until that is destroyed.
    N::completion(unsafe { ArcBorrow::from_raw(context.cast()) });
}
