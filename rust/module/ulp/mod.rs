// SPDX-License-Identifier: GPL-2.0

//! The upper-layer protocol `sdp`, which overlays the calls of a program's own TCP socket.
//!
//! This layer gives each call to TCP, to the upgrade, or to a native socket, as the mode says.

mod calls;
mod giving_way;
mod listen;
mod options;
mod proxy;
mod tls;

use crate::base::namespace::{Listed, Listing, Row};
use crate::base::status::Mode;
use crate::sys::prelude::*;
use crate::sys::socket::{Handshake, KernelSocket, Tcp, Ulp};
use crate::upgrade::Upgrade;
use core::sync::atomic::AtomicBool;
use kernel::sync::{Arc, ArcBorrow};

impl Ulp for Upgrade {
    fn attach(tcp: &Tcp) -> Result<Arc<Self>> {
        Self::unconnected(tcp)
    }

    fn inherit(tcp: &Tcp, is_strict: bool, handshake: Handshake) -> Result<Arc<Self>> {
        Self::accepted(tcp, if is_strict { Mode::Strict } else { Mode::Auto }, handshake)
    }

    fn state_changed(this: ArcBorrow<'_, Self>) {
        if this.view().watches_tcp() {
            Arc::<Self>::from(this).kick();
        }
    }

    fn data_arrived(this: ArcBorrow<'_, Self>) -> bool {
        Arc::<Self>::from(this).see_data()
    }

    fn holds_table(&self) -> &AtomicBool {
        &self.holds_table
    }

    fn abandoned(this: Arc<Self>) {
        this.destroyed();
    }

    fn closed(this: Arc<Self>, keep: &mut dyn FnMut(&KernelSocket)) {
        this.finish(keep);
    }
}

impl Listed for Upgrade {
    fn listing(&self) -> &Listing {
        &self.listing
    }

    fn row(&self) -> Option<Row> {
        match proxy::native(self) {
            Some(native) => native.row().map(|row| Row { mode: self.mode(), ..row }),
            None => self.tcp_row(),
        }
    }
}
