// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What a program does with direct placement, between its writes.
//!
//! Both programs keep the stream's pattern at the addresses of their memory, and map it at the same
//! offsets. So any byte that lands can be checked, wherever it came from.

use crate::host::Host;
use crate::random::{one_in, up_to, Chance};
use crate::scheduler::trace;
use crate::stream::{Pages, Stream, UserBuffer};
use sdp_protocol::{Buffer, MappingId, Reach, Refusal, Step};
use std::cell::{Cell, RefCell};
use std::rc::Rc;

const OWNER: u64 = 1;
const MAX_LIVE: usize = 12;

struct Mapping {
    id: MappingId,
    buffer: Buffer,
    is_writable: bool,
    /// How much of its side's stream was written before it.
    after: usize,
    is_ending: Cell<bool>,
    pages: Pages,
}

/// The mappings of one side.
#[derive(Default)]
pub struct Memory {
    live: RefCell<Vec<Rc<Mapping>>>,
    /// Where the next begins.
    end: Cell<u64>,
}

impl Memory {
    fn any(&self) -> Option<Rc<Mapping>> {
        fastrand::choice(self.live.borrow().iter()).cloned()
    }

    /// `written` says how much of the stream precedes it, if that is known.
    pub async fn map(&self, host: &Host, len: usize, written: Option<&Stream>) {
        if self.live.borrow().len() >= MAX_LIVE {
            return;
        }
        let buffer = Buffer { owner: OWNER, address: self.end.get(), len: len as u64 };
        self.end.set(buffer.address + buffer.len);
        let reach = if one_in(3) { Reach::Local } else { Reach::At(buffer.address) };
        trace!("{} maps {buffer:?}, {reach:?}", host.nic.name);
        let Ok((id, _)) = host.locked(|endpoint| endpoint.map(buffer, reach)) else { return };
        let pages = Pages::mapped(buffer.address as usize, len);
        let mut done = 0;
        while done < len {
            host.until(|endpoint| !endpoint.is_congested()).await;
            let part = pages.part(done, up_to(len - done).max(len / 4).min(len - done));
            let taken = host.locked(|endpoint| endpoint.extend_mapping(id, part));
            host.wake_calls();
            match taken {
                Ok(count) => done += count as usize,
                Err(_) => return unmap(host, id, &pages).await,
            }
        }
        let after = written.map_or(usize::MAX, |stream| stream.written.get());
        let (is_writable, is_ending) = (reach != Reach::Local, Cell::new(false));
        self.live.borrow_mut().push(Rc::new(Mapping {
            id,
            buffer,
            is_writable,
            after,
            is_ending,
            pages,
        }));
    }

    pub async fn unmap(&self, host: &Host) {
        let Some(mapping) = self.any() else { return };
        self.live.borrow_mut().retain(|other| other.id != mapping.id);
        mapping.is_ending.set(true);
        assert_eq!(host.locked(|endpoint| endpoint.find_mapping(mapping.buffer)), Ok(mapping.id));
        unmap(host, mapping.id, &mapping.pages).await;
    }

    /// Notes that the socket is about to be closed.
    pub fn close(&self) {
        self.live.borrow().iter().for_each(|mapping| mapping.is_ending.set(true));
    }

    /// Has the other `host` write to one of the mappings, having `read` so much of their side's stream.
    pub async fn write(&self, host: &Host, zcopy_above: Option<usize>, read: usize) {
        let Some(mapping) = self.any() else { return };
        let Buffer { address, len, .. } = mapping.buffer;
        let (start, overruns) = (fastrand::u64(..len), one_in(8));
        let count =
            if overruns { (len - start) as usize + 1 } else { up_to((len - start) as usize) };
        let source = Buffer { owner: OWNER, address: address + start, len: count as u64 };
        let bytes =
            Rc::new(Stream { written: Cell::new(source.address as usize), ..Stream::default() });
        let from = UserBuffer::new(&bytes, count).scattered(usize::MAX, host.machine.page_faults);
        let (placed, outcome) = host.place(from, source, zcopy_above).await;
        if overruns || !mapping.is_writable {
            assert!(
                placed == 0 && outcome != Ok(Step::Done),
                "a write outside a mapping goes ahead"
            );
        } else if outcome == Err(Refusal::Unmapped) {
            let forgetful = host.nic.device.get().failed_allocations != Chance::NEVER;
            assert!(
                mapping.is_ending.get() || read <= mapping.after || forgetful,
                "a mapping is late"
            );
        }
    }
}

async fn unmap(host: &Host, id: MappingId, pages: &Pages) {
    host.change("unmaps", |endpoint| endpoint.unmap(Some(id)));
    host.until(|endpoint| !endpoint.is_unmapping(Some(id))).await;
    assert!(!pages.has_parts(), "{} has unmapped, and pages are pinned", host.nic.name);
}
