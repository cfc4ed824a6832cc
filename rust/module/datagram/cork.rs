// SPDX-License-Identifier: GPL-2.0

//! `MSG_MORE` and `UDP_CORK`, which make one datagram of several sends.
//!
//! UDP's own cork would gather our control messages too, so the parts are gathered here.

use super::send::{Payload, MAX_DATAGRAM};
use super::Datagram;
use crate::protocol::datagram::UDP_HEADER_LEN;
use crate::sys::abi::MSG_MORE;
use crate::sys::prelude::*;
use crate::sys::socket::{Outgoing, SendMetadata, UdpSocket};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use kernel::alloc::Allocator;
use kernel::sync::{new_mutex, Arc, Mutex};

/// The headers that count towards the length of an IPv6 packet, and the further one of IPv4.
const UDP_LEN: usize = 8;
const IPV4_LEN: usize = 20;

/// A datagram that is not complete. Its first part says where it goes.
struct Draft {
    name: Option<KVec<u8>>,
    control: KVec<u8>,
    flags: u32,
    bytes: KVVec<u8>,
    most: usize,
}

impl Payload for Draft {
    fn len(&self) -> usize {
        self.bytes.len()
    }

    fn append_to<A: Allocator>(&mut self, bytes: &mut Vec<u8, A>) -> Result {
        Ok(bytes.extend_from_slice(&self.bytes, GFP_MAYFAIL)?)
    }

    fn metadata(&self) -> SendMetadata<'_> {
        SendMetadata { name: self.name.as_deref(), control: &self.control, flags: self.flags }
    }
}

#[pin_data]
pub(super) struct Cork {
    #[pin]
    draft: Mutex<Option<Draft>>,
    /// Whether there is one, for those who do not hold its lock.
    has_draft: AtomicBool,
    /// `UDP_CORK`.
    pub(super) is_on: AtomicBool,
}

impl Cork {
    pub(super) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            draft <- new_mutex!(None),
            has_draft: AtomicBool::new(false),
            is_on: AtomicBool::new(false),
        })
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.has_draft.load(Relaxed) || self.is_on.load(Relaxed)
    }

    fn take(&self) -> Option<Draft> {
        let mut draft = self.draft.lock();
        self.has_draft.store(false, Relaxed);
        draft.take()
    }
}

impl Datagram {
    /// Starts a datagram. As with UDP's own cork, a bad address or a pending error fails it now.
    fn draft(&self, socket: UdpSocket<'_>, metadata: SendMetadata<'_>) -> Result<Draft> {
        self.rehearse(socket, metadata)?;
        self.udp.take_error()?;
        let copy = |bytes: &[u8]| -> Result<KVec<u8>> {
            let mut copy = KVec::new();
            copy.extend_from_slice(bytes, GFP_MAYFAIL).map_err(|_| ENOBUFS)?;
            Ok(copy)
        };
        let peer = metadata.name.and_then(|name| self.parse(name)).or(self.udp.peer());
        let ip_len = if peer.is_some_and(|peer| peer.is_ipv6()) { 0 } else { IPV4_LEN };
        Ok(Draft {
            name: metadata.name.map(copy).transpose()?,
            control: copy(metadata.control)?,
            flags: metadata.flags,
            bytes: KVVec::new(),
            most: (MAX_DATAGRAM - UDP_LEN - UDP_HEADER_LEN).saturating_sub(ip_len),
        })
    }

    /// Adds a part. As in UDP, a part that fails takes the earlier ones with it.
    pub(super) fn send_corked(
        self: &Arc<Self>,
        socket: UdpSocket<'_>,
        message: &mut Outgoing,
    ) -> Result {
        let part: KVVec<u8> = message.after(0).inspect_err(|_| drop(self.cork.take()))?;
        let mut fresh = None;
        let mut slot = loop {
            let slot = self.cork.draft.lock();
            if slot.is_some() || fresh.is_some() {
                break slot;
            }
            drop(slot);
            fresh = Some(self.draft(socket, message.metadata())?);
        };
        let mut draft = slot.take().or(fresh).ok_or(EINVAL)?;
        self.cork.has_draft.store(false, Relaxed);
        if draft.bytes.len().saturating_add(part.len()) > draft.most {
            return Err(EMSGSIZE);
        }
        draft.bytes.extend_from_slice(&part, GFP_MAYFAIL).map_err(|_| ENOBUFS)?;
        if message.flags() & MSG_MORE != 0 || self.cork.is_on.load(Relaxed) {
            self.cork.has_draft.store(true, Relaxed);
            *slot = Some(draft);
            return Ok(());
        }
        drop(slot);
        draft.flags = message.flags();
        self.push(socket, draft)
    }

    /// As in UDP, an error that has come since the first part stays pending, and does not stop it.
    fn push(self: &Arc<Self>, socket: UdpSocket<'_>, mut draft: Draft) -> Result {
        let pending = self.udp.take_error();
        let result = self.transmit(socket, &mut draft);
        if let Err(error) = pending {
            self.udp.restore_error(error);
        }
        result
    }

    /// Sends what has been gathered.
    pub(super) fn uncork(self: &Arc<Self>, socket: UdpSocket<'_>) {
        // As in UDP, nobody is told if that fails.
        let _ = self.cork.take().map(|draft| self.push(socket, draft));
    }
}
