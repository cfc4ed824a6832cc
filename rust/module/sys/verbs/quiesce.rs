// SPDX-License-Identifier: GPL-2.0

//! Destroying a queue pair while packets may still arrive for it.
//!
//! Soft-RoCE queues a packet, which holds its reference to the queue pair, and then goes on using
//! the queue pair in softirq. If the packet is consumed meanwhile, nothing keeps that alive.

use super::super::bindings;
use super::owned::Owned;
use super::Device;
use crate::sys::prelude::*;

/// It may sleep. When it returns, the device touches none of the queue pair's memory.
pub(super) fn destroy(device: &Device, pair: Owned<bindings::ib_qp>) {
    if device.is_soft_roce() {
        // A queue pair that is reset refuses packets. One in error still queues them, and the work
        // that the first reset waits for may put it back in error.
        reset(&pair);
        reset(&pair);
        // SAFETY: The caller may sleep, as it must to destroy a queue pair.
        unsafe { bindings::synchronize_rcu_expedited() };
        // A packet queued during a reset is never taken, and would block the destruction.
        reset(&pair);
    }
    drop(pair);
}

fn reset(pair: &Owned<bindings::ib_qp>) {
    let mut attributes =
        bindings::ib_qp_attr { qp_state: bindings::IB_QPS_RESET, ..Default::default() };
    // SAFETY: The queue pair is valid, and the mask selects no pointer. Every state may be reset.
    unsafe { bindings::ib_modify_qp(pair.raw(), &mut attributes, bindings::IB_QP_STATE as c_int) };
}
