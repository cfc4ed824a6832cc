// SPDX-License-Identifier: GPL-2.0

//! What differs between drivers. Nothing else in the module asks which driver a device has.
//!
//! To add a quirk, give [`Quirks`] a field and set it in the driver's row of [`Quirks::of`].
//!
//! A workaround that costs nothing is applied to every driver, and so has no field: arming again
//! after missed events (bnxt_re), signalling every Write and matching probes apart (soft-iWARP),
//! freeing a Send's buffer late, marking a Read's buffer and fencing a probe (soft-RoCE), and
//! ignoring a long reason for a rejection (irdma).

use super::super::bindings;

/// How a driver departs from the verbs. The default, which an unknown driver gets, is to trust it
/// in everything but inline data.
#[derive(Clone, Copy, Default)]
pub(crate) struct Quirks {
    /// It copies a kernel caller's inline data as it posts. Others take the flag and send from the
    /// address later (mlx4, pvrdma, hfi1, and hns on UD), or send nothing (bnxt_re).
    pub(super) copies_inline: bool,
    /// It refuses an inline Send with Invalidate.
    pub(super) no_inline_invalidate: bool,
    /// It takes no message for solicited, so a queue that is armed for those never signals.
    pub(super) ignores_solicited: bool,
    /// When it retransmits, it repeats any registration that was posted afterwards, and fails on
    /// it. It holds an invalidation back until all earlier requests have completed.
    pub(super) repeats_registrations: bool,
    /// A local invalidation does not wait for a copy that it is making for the peer.
    pub(super) invalidates_early: bool,
    /// Nor does destroying a region: it places the peer's bytes under a spin lock.
    pub(super) deregisters_early: bool,
    /// It goes on using a queue pair in softirq after it has queued a packet for it.
    pub(super) races_with_destroy: bool,
    /// It answers a Read from another thread, with references to the pages, which outlive the key.
    /// Early versions of Linux 7.3 also let the peer read under any key.
    pub(crate) reads_outlive_key: bool,
    /// If it is busy when an empty Read arrives, it answers from the memory of the request that it
    /// last sent, or terminates the connection.
    pub(crate) mishandles_empty_read: bool,
    /// It is iWARP over the kernel's TCP, in the namespace of the thread that connects.
    pub(crate) uses_kernel_tcp: bool,
    /// It fails a Read into a buffer if an earlier Send is acknowledged in its middle.
    pub(crate) stages_alone: bool,
    /// It warns, and so may panic the kernel, if a Read's packets are reordered or its first
    /// answer cannot be sent.
    pub(crate) warns_on_disturbed_reads: bool,
    /// The most bytes of Writes that may be under way.
    pub(crate) write_burst: Option<usize>,
}

impl Quirks {
    pub(super) fn of(driver: bindings::rdma_driver_id) -> Self {
        let inline = Self { copies_inline: true, ..Self::default() };
        match driver {
            bindings::RDMA_DRIVER_MLX5
            | bindings::RDMA_DRIVER_IRDMA
            | bindings::RDMA_DRIVER_CXGB4
            | bindings::RDMA_DRIVER_ERDMA
            | bindings::RDMA_DRIVER_QEDR
            | bindings::RDMA_DRIVER_IONIC => inline,
            bindings::RDMA_DRIVER_RXE => Self {
                repeats_registrations: true,
                invalidates_early: true,
                races_with_destroy: true,
                stages_alone: true,
                warns_on_disturbed_reads: true,
                // As much as it has under way in Reads. It would queue twice that for its
                // receiver, in fresh memory.
                write_burst: Some(256 << 10),
                ..inline
            },
            bindings::RDMA_DRIVER_SIW => Self {
                no_inline_invalidate: true,
                ignores_solicited: true,
                invalidates_early: true,
                deregisters_early: true,
                reads_outlive_key: true,
                mishandles_empty_read: true,
                uses_kernel_tcp: true,
                ..inline
            },
            _ => Self::default(),
        }
    }
}
