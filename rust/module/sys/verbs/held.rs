// SPDX-License-Identifier: GPL-2.0

//! Requests that wait for the next one, so that the device's doorbell is rung once for them all.

use super::super::bindings::{ib_rdma_wr, ib_reg_wr, ib_send_wr, ib_sge};
use crate::sys::prelude::*;
use core::ptr;

/// An invalidation, the registration that it makes way for, and a Write from that region.
const MAX_HELD: usize = 3;

/// A request that points to nothing on its maker's stack.
#[derive(Clone, Copy)]
pub(super) enum Request {
    Invalidate(ib_send_wr),
    Register(ib_reg_wr),
    Write(ib_rdma_wr, ib_sge),
}

impl Request {
    /// Puts it in front of a chain. A driver reaches the whole request through the result.
    fn precede(&mut self, next: *mut ib_send_wr) -> *mut ib_send_wr {
        match self {
            Self::Invalidate(request) => {
                request.next = next;
                request
            }
            Self::Register(request) => {
                request.wr.next = next;
                ptr::from_mut(request).cast()
            }
            Self::Write(request, from) => {
                (request.wr.next, request.wr.sg_list, request.wr.num_sge) = (next, from, 1);
                ptr::from_mut(request).cast()
            }
        }
    }
}

/// The requests in their order.
#[derive(Default)]
pub(super) struct Held {
    requests: [Option<Request>; MAX_HELD],
    count: usize,
}

impl Held {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub(super) fn has_room(&self, requests: usize) -> bool {
        self.count.saturating_add(requests) <= MAX_HELD
    }

    pub(super) fn push(&mut self, request: Request) -> Result {
        *self.requests.get_mut(self.count).ok_or(ENOSPC)? = Some(request);
        self.count = self.count.saturating_add(1);
        Ok(())
    }

    /// Lends them to `post` as one chain that `rest` ends, and forgets them.
    pub(super) fn release<T>(
        &mut self,
        rest: *const ib_send_wr,
        post: impl FnOnce(*const ib_send_wr) -> T,
    ) -> T {
        let held = self.requests.iter_mut().take(core::mem::take(&mut self.count));
        let first = held.flatten().rfold(rest.cast_mut(), |next, request| request.precede(next));
        post(first)
    }
}
