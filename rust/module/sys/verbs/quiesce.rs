// SPDX-License-Identifier: GPL-2.0

//! Destroying a queue pair while packets may still arrive for it.
//!
//! Soft-RoCE queues a packet, which holds its reference to the queue pair, and then goes on using
//! the queue pair in softirq. If the packet is consumed meanwhile, nothing keeps that alive.

use super::super::bindings;
use super::owned::Owned;
use super::Device;
use crate::sys::prelude::*;
use kernel::time::{delay::fsleep, Delta};

/// Each reset that is undone flushes a send, and no send queue is this deep.
const MAX_RESETS: usize = 128;
/// Time for the driver's work to finish. A reset spins on that, even if it needs the same CPU.
const PAUSE: Delta = Delta::from_micros(200);

/// It may sleep. When it returns, the device touches none of the queue pair's memory.
pub(super) fn destroy(device: &Device, pair: Owned<bindings::ib_qp>) {
    if device.quirks().races_with_destroy {
        fsleep(PAUSE);
        // A queue pair that is reset refuses packets. One in error still queues them, and the work
        // that a reset waits for may put it back in error.
        for _ in 0..MAX_RESETS {
            reset(&pair);
            if is_reset(&pair) {
                break;
            }
        }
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

fn is_reset(pair: &Owned<bindings::ib_qp>) -> bool {
    let mut attributes = bindings::ib_qp_attr::default();
    let mut initial = bindings::ib_qp_init_attr::default();
    let mask = bindings::IB_QP_STATE as c_int;
    // SAFETY: The queue pair is valid, and both structures are ours to fill.
    let status = unsafe { bindings::ib_query_qp(pair.raw(), &mut attributes, mask, &mut initial) };
    status == 0 && attributes.qp_state == bindings::IB_QPS_RESET
}
