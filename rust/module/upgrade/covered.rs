// SPDX-License-Identifier: GPL-2.0

//! Sockets that are in auto mode because `sdp enable` covers them, and not because they have asked.
//!
//! They get the protocol within `connect` or `listen`, where nothing may sleep. So whatever does
//! sleep, such as finding their owner and starting a listener's service, is left to a job.

use super::{Control, Upgrade};
use crate::base::now;
use crate::base::status::Mode;
use crate::protocol::Instant;
use crate::sys::prelude::*;
use crate::sys::socket::{Candidate, Tcp};
use core::sync::atomic::Ordering;
use kernel::sync::Arc;

impl Upgrade {
    fn covered(tcp: &Tcp) -> Result<Arc<Self>> {
        let upgrade = Self::new(tcp, None, Mode::Auto, GFP_ATOMIC_ACCOUNT)?;
        upgrade.set_covered(true);
        Ok(upgrade)
    }

    pub(crate) fn is_covered(&self) -> bool {
        self.is_covered.load(Ordering::Relaxed)
    }

    pub(super) fn set_covered(&self, is_covered: bool) {
        self.is_covered.store(is_covered, Ordering::Relaxed);
    }

    /// For a socket that is about to send its SYN. If it fails, the socket stays TCP's alone.
    pub(crate) fn cover_client(socket: &Candidate<'_>) -> Result {
        let (now, mut timed) = (now(), None);
        let due = Self::first_ask(now);
        socket.attach(|tcp| {
            let upgrade = Self::covered(tcp)?;
            upgrade.traffic.restart(now);
            upgrade.tell(|machine| machine.connect(due));
            if due != Instant::NEVER {
                upgrade.reserve_jobs(GFP_ATOMIC_ACCOUNT)?;
                timed = Some(upgrade.clone());
            }
            Ok(upgrade)
        })?;
        socket.watch_state::<Self>();
        timed.iter().for_each(|upgrade| upgrade.tick_at(due));
        Ok(())
    }

    /// Has a listener's later children be in auto mode, or plain TCP sockets. One whose program has
    /// chosen for itself is left as it is. It does not sleep.
    pub(crate) fn cover_listener(socket: &Candidate<'_>, is_covered: bool) -> Result {
        if is_covered && !socket.has_ulp() {
            socket.attach(|tcp| {
                let upgrade = Self::covered(tcp)?;
                upgrade.reserve_jobs(GFP_ATOMIC_ACCOUNT).map(|()| upgrade)
            })?;
        }
        if let Some(listener) = socket.ulp_state::<Self>().filter(|it| it.is_covered()) {
            // Neither is strict, so the machine need not be told.
            listener
                .mode
                .store(if is_covered { Mode::Auto } else { Mode::Tcp } as u32, Ordering::Relaxed);
            socket.set_heritage::<Self>(listener.heritage());
            listener.kick();
        }
        Ok(())
    }

    /// The program has made its own choice, which no administrator's overrules.
    pub(crate) fn claim(&self, _: &mut Control) {
        if self.is_covered() {
            // The lock waits for a `cover_listener` that has not seen this.
            let _locked = self.tcp.lock();
            self.set_covered(false);
            self.tcp.set_heritage::<Self>(self.heritage());
        }
    }
}
