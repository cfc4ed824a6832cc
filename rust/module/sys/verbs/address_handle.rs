// SPDX-License-Identifier: GPL-2.0

//! Where an unreliable datagram leaves from, and the path that it takes.

use super::super::bindings;
use super::owned::Owned;
use super::Device;
use crate::sys::prelude::*;
use kernel::error::to_result;
use kernel::sync::Arc;

/// A port of a device, as an address belongs to it.
#[derive(Clone)]
pub(crate) struct Port {
    pub(in crate::sys) device: Device,
    pub(in crate::sys) number: u32,
    /// The index of its partition key.
    pub(in crate::sys) pkey_index: u16,
    /// The index of the network interface that has the address.
    pub(crate) interface: i32,
    pub(crate) is_infiniband: bool,
}

/// A protection domain, which a queue pair and its paths share. It goes before its device.
pub(in crate::sys) struct ProtectionDomain {
    pub(super) raw: Owned<bindings::ib_pd>,
    pub(super) port: Port,
}

// SAFETY: Verbs objects belong to no thread, and a domain may be used by several at once.
unsafe impl Send for ProtectionDomain {}
// SAFETY: As above.
unsafe impl Sync for ProtectionDomain {}

impl ProtectionDomain {
    pub(super) fn new(port: Port) -> Result<Arc<Self>> {
        // SAFETY: The device is registered. No flags, so the domain has no remote key of its own.
        let raw = unsafe { bindings::__ib_alloc_pd(port.device.raw(), 0, c"sdp".as_char_ptr()) };
        // SAFETY: Whatever is made on it holds a reference to `Self`.
        let raw = unsafe { Owned::new(raw, bindings::sdp_ib_pd_destroy) }?;
        Ok(Arc::new(Self { raw, port }, GFP_MAYFAIL)?)
    }
}

/// The fields are dropped in this order.
pub(super) struct OwnedHandle {
    pub(super) raw: Owned<bindings::ib_ah>,
    pub(super) domain: Arc<ProtectionDomain>,
}

// SAFETY: Verbs objects belong to no thread, and an address handle is only read.
unsafe impl Send for OwnedHandle {}
// SAFETY: As above.
unsafe impl Sync for OwnedHandle {}

/// An address handle, which each send keeps until it completes. Dropping the last clone may sleep.
///
/// It can be made only from a resolved route. Soft-RoCE would do without the peer's MAC address,
/// but a card sends to whatever the handle holds.
#[derive(Clone)]
pub(crate) struct AddressHandle {
    pub(super) handle: Arc<OwnedHandle>,
    mtu: usize,
}

impl AddressHandle {
    /// # Safety
    ///
    /// `source` is a valid GID of the domain's port, or null on InfiniBand.
    pub(in crate::sys) unsafe fn new(
        domain: &Arc<ProtectionDomain>,
        mut record: bindings::sa_path_rec,
        source: *const bindings::ib_gid_attr,
        hop_limit: Option<u8>,
    ) -> Result<Self> {
        // SAFETY: It only computes, and gives -1 for what it does not know.
        let mtu = usize::try_from(unsafe { bindings::sdp_mtu_bytes(record.mtu) })?;
        let (port, mut attributes) = (&domain.port, bindings::rdma_ah_attr::default());
        // SAFETY: The device is registered and has this port, and the caller vouches for the GID.
        to_result(unsafe {
            bindings::ib_init_ah_attr_from_path(
                port.device.raw(),
                port.number,
                &mut record,
                &mut attributes,
                source,
            )
        })?;
        if let Some(hop_limit) = hop_limit.filter(|_| !port.is_infiniband) {
            attributes.grh.hop_limit = hop_limit;
        }
        let flags = bindings::RDMA_CREATE_AH_SLEEPABLE;
        // SAFETY: The domain is valid, and the attributes are of its device.
        let raw = unsafe { bindings::rdma_create_ah(domain.raw.raw(), &mut attributes, flags) };
        // SAFETY: They were initialised above, and the handle has its own reference to the GID.
        unsafe { bindings::rdma_destroy_ah_attr(&mut attributes) };
        // SAFETY: Nothing is made on a handle, and sends hold it.
        let raw = unsafe { Owned::new(raw, bindings::sdp_ib_ah_destroy) }?;
        Ok(Self {
            handle: Arc::new(OwnedHandle { raw, domain: domain.clone() }, GFP_MAYFAIL)?,
            mtu,
        })
    }

    /// The longest send.
    pub(crate) fn mtu(&self) -> usize {
        self.mtu
    }

    /// The same path, for sends of at most this length.
    pub(crate) fn narrowed(self, mtu: usize) -> Self {
        Self { mtu: self.mtu.min(mtu), ..self }
    }
}
