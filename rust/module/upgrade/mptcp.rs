// SPDX-License-Identifier: GPL-2.0

//! An MPTCP listener that `sdp enable` covers. Its plain TCP children get the protocol in `accept`.

use super::{Child, Upgrade};
use crate::base::owner::Owner;
use crate::base::status::Mode;
use crate::rdma::{Service, UPGRADE_PORT};
use crate::sys::prelude::*;
use crate::sys::socket::{Acceptor, MptcpListener, PlainChild};
use kernel::sync::{Arc, SetOnce};

pub(crate) struct MptcpServer {
    /// Whether a child is covered, which may change while the listener is open.
    covers: fn(&PlainChild<'_>) -> bool,
    /// Made for its first such child.
    service: SetOnce<Arc<Service>>,
}

impl MptcpServer {
    /// It does not sleep.
    pub(crate) fn cover(
        listener: &MptcpListener<'_>,
        covers: fn(&PlainChild<'_>) -> bool,
    ) -> Result {
        listener
            .watch(|| Ok(KBox::new(Self { covers, service: SetOnce::new() }, GFP_ATOMIC_ACCOUNT)?))
    }

    fn adopt(&self, socket: &PlainChild<'_>) -> Result {
        if self.service.as_ref().is_none() {
            let service = Service::new::<Child>(socket.net(), UPGRADE_PORT)?;
            self.service.populate(Arc::new(service, GFP_MAYFAIL)?);
        }
        let owner = Owner::of(socket)?;
        socket.attach(|tcp, handshake| {
            let child = Upgrade::accepted(tcp, Mode::Auto, handshake)?;
            child.owner.populate(owner);
            child.set_covered(true);
            Ok(child)
        })?;
        let child = socket.ulp_state::<Upgrade>().ok_or(EINVAL)?;
        child.lock().service = self.service.as_ref().cloned();
        Ok(())
    }
}

impl Acceptor for MptcpServer {
    fn accepted(&self, child: &PlainChild<'_>) {
        if (self.covers)(child) {
            // If that fails, it stays TCP's alone.
            let _ = self.adopt(child);
        }
    }
}
