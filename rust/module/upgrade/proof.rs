// SPDX-License-Identifier: GPL-2.0

//! The credential of a connection that is to carry a TCP socket's stream.

use crate::base::owner::Owner;
use crate::connection::Credential;
use crate::protocol::wire::{Purpose, Secret};
use crate::sys::hash::siphash;
use crate::sys::prelude::*;

pub(super) fn credential(secret: Secret, owner: &Owner) -> Result<KBox<dyn Credential>> {
    Ok(owner.charge(|| KBox::new(secret, GFP_MAYFAIL))?)
}

impl Credential for Secret {
    fn purpose(&self) -> Purpose {
        Purpose::Upgrade(self.server.port())
    }

    fn proof(&self, queue_pair: u32) -> [u8; 16] {
        self.sign(queue_pair, siphash)
    }

    fn verifies(&self, queue_pair: u32, proof: Option<&[u8; 16]>) -> bool {
        let due = Self { is_server: !self.is_server, ..*self }.proof(queue_pair);
        proof.is_some_and(|proof| u128::from_ne_bytes(due) ^ u128::from_ne_bytes(*proof) == 0)
    }
}
