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

/// How a driver departs from the verbs. The default is to keep to them, without inline data.
#[derive(Clone, Copy, Default)]
pub(crate) struct Quirks {
    /// It makes reliable queue pairs only for programs.
    pub(super) no_kernel_rc: bool,
    /// It takes key 0 for all of the kernel's memory, from any peer of a reliable queue pair.
    pub(crate) exposes_kernel_memory: bool,
    /// It may call a queue pair's event handler after destroying it.
    pub(super) has_late_events: bool,
    /// It claims fast registration, and cannot invalidate a key.
    pub(super) no_local_invalidate: bool,
    /// It does not hold an invalidation back for earlier Reads, even if that has a fence.
    pub(super) ignores_invalidate_fence: bool,
    pub(super) iova: Iova,
    /// A region's list of pages lasts through a registration and its invalidation, and can serve the next.
    pub(super) keeps_page_list: bool,
    /// It stores a datagram's IP header, and does not say so.
    pub(super) omits_grh_flag: bool,
    /// It acknowledges a Send only once the receive's completion can be polled.
    pub(super) completes_before_ack: bool,
    /// The most inline data to ask for, if it copies a kernel caller's as it posts. Others take the
    /// flag and send from the address later (mlx4, pvrdma, hfi1, and hns on UD), or send nothing
    /// (bnxt_re).
    pub(super) max_inline: u32,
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
    pub(super) reads_outlive_key: bool,
    /// It frees a listener that is still in use, if any TCP client hangs up before it is accepted.
    pub(crate) frees_listener: bool,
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

/// Who must be given a region's DMA address. The others count from its first page.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Iova {
    #[default]
    Nobody,
    /// Our own requests. It is the kernel's address of the page, so a peer must not learn it.
    Local,
    /// The peer too.
    Everybody,
}

impl Quirks {
    pub(super) fn of(driver: bindings::rdma_driver_id) -> Self {
        let plain = Self::default();
        let inline = Self { max_inline: u32::MAX, ..plain };
        match driver {
            bindings::RDMA_DRIVER_MLX5 => Self { keeps_page_list: true, ..inline },
            bindings::RDMA_DRIVER_CXGB4
            | bindings::RDMA_DRIVER_ERDMA
            | bindings::RDMA_DRIVER_IONIC => inline,
            bindings::RDMA_DRIVER_IRDMA => Self { has_late_events: true, ..inline },
            // It logs an error whenever it is asked for more than it has, which on iWARP is this.
            bindings::RDMA_DRIVER_QEDR => Self { has_late_events: true, max_inline: 128, ..plain },
            bindings::RDMA_DRIVER_MLX4 => Self { keeps_page_list: true, ..plain },
            bindings::RDMA_DRIVER_MTHCA | bindings::RDMA_DRIVER_VMW_PVRDMA => plain,
            bindings::RDMA_DRIVER_BNXT_RE => Self {
                ignores_invalidate_fence: true,
                omits_grh_flag: true,
                keeps_page_list: true,
                ..plain
            },
            // Were it given regions, it would need a quirk against leases: it sleeps to map pages.
            bindings::RDMA_DRIVER_HNS => Self { no_local_invalidate: true, ..plain },
            bindings::RDMA_DRIVER_HFI1 => Self {
                exposes_kernel_memory: true,
                iova: Iova::Local,
                invalidates_early: true,
                ..plain
            },
            bindings::RDMA_DRIVER_OCRDMA => {
                Self { has_late_events: true, iova: Iova::Everybody, ..plain }
            }
            bindings::RDMA_DRIVER_MANA => Self { no_kernel_rc: true, ..plain },
            bindings::RDMA_DRIVER_RXE => Self {
                completes_before_ack: true,
                keeps_page_list: true,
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
                frees_listener: true,
                mishandles_empty_read: true,
                uses_kernel_tcp: true,
                ..inline
            },
            // One that nobody has read gets only Sends and receives, of mapped buffers.
            _ => Self { has_late_events: true, no_local_invalidate: true, ..plain },
        }
    }
}
