// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A queue pair and its memory: the `Link` that an endpoint is given.
//!
//! It only keeps queues, and insists on the rules of `Link`. The fabric or a script moves them.

use crate::random::{up_to, Chance};
use crate::scheduler::{trace, Bell};
use crate::stream::{self, Pages};
use sdp_protocol::{Completion, Event, Failure, Link, Remote, Span, Wake, COPY_MAX};
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::rc::Rc;

/// Memory that counts itself.
#[derive(Debug)]
pub struct Buffer {
    bytes: Vec<u8>,
    account: Rc<Cell<usize>>,
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.account.set(self.account.get() - self.bytes.len());
    }
}

/// An entry of the send queue.
#[derive(Debug)]
pub enum Work {
    Send { message: Vec<u8>, buffer: Option<Buffer>, payload: usize },
    Probe,
    Revoke(Pages),
    ReadToPages(Pages, Remote),
    ReadToBuffer(Buffer, Remote),
}

/// What a device can do, and how often it fails to.
#[derive(Clone, Copy, Debug)]
pub struct Device {
    /// Operations that the send queue holds.
    pub send_depth: usize,
    /// The most bytes in one registration.
    pub max_registration: usize,
    pub failed_allocations: Chance,
    pub failed_registrations: Chance,
    pub failed_posts: Chance,
}

impl Device {
    /// One that is large enough, and never fails.
    pub const SOUND: Self = Self {
        send_depth: 64,
        max_registration: 2 << 20,
        failed_allocations: Chance::NEVER,
        failed_registrations: Chance::NEVER,
        failed_posts: Chance::NEVER,
    };
}

/// What endpoints have done, so that a test can show that it did not pass by doing nothing.
#[derive(Clone, Debug)]
pub struct Tally {
    /// Messages sent, by MID.
    pub sent: [u64; 256],
    /// Messages received, by MID.
    pub received: [u64; 256],
    /// Bytes sent, by `Path`.
    pub bytes_out: [u64; 3],
    /// Bytes received, by `Path`.
    pub bytes_in: [u64; 3],
}

impl Default for Tally {
    fn default() -> Self {
        Self { sent: [0; 256], received: [0; 256], bytes_out: [0; 3], bytes_in: [0; 3] }
    }
}

pub struct Nic {
    pub name: &'static str,
    pub device: Cell<Device>,
    pub receives: RefCell<VecDeque<Buffer>>,
    pub sends: RefCell<VecDeque<Work>>,
    /// Each with the pages that are released when it is polled.
    completions: RefCell<VecDeque<(Completion<Buffer>, Option<Pages>)>>,
    /// Entries of the send queue whose completion has not been polled.
    occupied: Cell<usize>,
    exposed: RefCell<Option<(Remote, Pages)>>,
    /// Whether the queue pair has left service, so that it neither sends nor answers.
    pub down: Cell<bool>,
    /// Whether the peer's disconnect has arrived.
    pub disconnected: Cell<bool>,
    pub armed: Cell<Wake>,
    pub interrupted: Cell<bool>,
    /// Rung for the host, on an interrupt or a disconnect.
    pub attention: Bell,
    /// Rung for the fabric, on a post.
    pub doorbell: Bell,
    /// The bytes of all buffers that exist.
    pub memory: Rc<Cell<usize>>,
    /// Whether `Link::trim` would free anything.
    pub keeps_registrations: Cell<bool>,
    pub tally: Rc<RefCell<Tally>>,
}

impl Nic {
    pub fn new(name: &'static str, device: Device, tally: Rc<RefCell<Tally>>) -> Rc<Self> {
        Rc::new(Self {
            name,
            device: Cell::new(device),
            receives: RefCell::default(),
            sends: RefCell::default(),
            completions: RefCell::default(),
            occupied: Cell::new(0),
            exposed: RefCell::default(),
            down: Cell::new(false),
            disconnected: Cell::new(false),
            armed: Cell::new(Wake::Always),
            interrupted: Cell::new(false),
            attention: Bell::default(),
            doorbell: Bell::default(),
            memory: Rc::default(),
            keeps_registrations: Cell::new(false),
            tally,
        })
    }

    /// Queues a completion, and interrupts if that was asked for.
    pub fn complete(&self, completion: Completion<Buffer>, pages: Option<Pages>, solicited: bool) {
        self.completions.borrow_mut().push_back((completion, pages));
        if solicited || self.armed.get() == Wake::Always {
            self.interrupted.set(true);
            self.attention.ring(Span(0));
        }
    }

    /// Puts a message from the peer in the oldest posted buffer.
    pub fn deliver(&self, message: &[u8], solicited: bool) {
        let buffer = self.receives.borrow_mut().pop_front();
        let mut buffer =
            buffer.unwrap_or_else(|| panic!("a Send finds no buffer at {}", self.name));
        assert!(message.len() <= buffer.len(), "a Send finds too small a buffer at {}", self.name);
        buffer[..message.len()].copy_from_slice(message);
        self.complete(Completion::Received(buffer, message.len()), None, solicited);
    }

    /// Completes the oldest entry of the send queue. A Read brings the bytes at `position`.
    pub fn finish_work(&self, position: usize) {
        let work = self.sends.borrow_mut().pop_front().expect("work to finish");
        let (completion, pages) = match work {
            Work::Send { buffer, payload, .. } => (Completion::Sent(buffer, payload), None),
            Work::Probe => (Completion::Probed, None),
            Work::Revoke(pages) => (Completion::Revoked, Some(pages)),
            Work::ReadToPages(pages, from) => {
                pages.landing.set(Some((position, from.len as usize)));
                (Completion::Read, Some(pages))
            }
            Work::ReadToBuffer(mut buffer, from) => {
                stream::fill(position, &mut buffer[..from.len as usize]);
                (Completion::Staged(buffer, from.len as usize), None)
            }
        };
        self.complete(completion, pages, false);
    }

    /// The stream position of the bytes that the peer's Read names, if it may read them.
    pub fn resolve(&self, read: Remote) -> Option<usize> {
        let exposed = self.exposed.borrow();
        let (range, pages) = exposed.as_ref().filter(|(range, _)| range.key == read.key)?;
        let offset = read.address.checked_sub(range.address)?;
        (offset + u64::from(read.len) <= range.len.into()).then(|| pages.position + offset as usize)
    }

    /// Destroys the queue pair, which releases all that it holds.
    pub fn destroy(&self) {
        self.down.set(true);
        self.receives.take();
        self.sends.take();
        self.completions.take();
        self.exposed.take();
    }

    fn post(&self, work: Work) -> Result<(), Failure> {
        assert!(self.has_room(), "the send queue of {} overflows", self.name);
        self.occupied.set(self.occupied.get() + 1);
        self.sends.borrow_mut().push_back(work);
        self.doorbell.ring(Span(0));
        if self.device.get().failed_posts.happens() {
            self.down.set(true);
            return Err(Failure::Reset);
        }
        Ok(())
    }

    fn has_room(&self) -> bool {
        self.occupied.get() < self.device.get().send_depth
    }

    /// How much of the pages can be registered.
    fn register(&self, pages: &Pages) -> Option<u32> {
        let device = self.device.get();
        self.keeps_registrations.set(true);
        (!device.failed_registrations.happens())
            .then(|| pages.len.min(device.max_registration) as u32)
    }
}

/// The owner's handle on a [`Nic`].
pub struct SimLink(pub Rc<Nic>);

impl Link for SimLink {
    type Buffer = Buffer;
    type Pages = Pages;
    type Slots<T> = Vec<Option<T>>;

    fn slots<T>(&mut self, count: usize) -> Option<Vec<Option<T>>> {
        Some((0..count).map(|_| None).collect())
    }

    fn allocate(&mut self, size: usize) -> Option<Buffer> {
        if self.0.device.get().failed_allocations.happens() {
            return None;
        }
        self.0.memory.set(self.0.memory.get() + size);
        Some(Buffer { bytes: vec![0; size], account: self.0.memory.clone() })
    }

    fn poll(&mut self) -> Option<Completion<Buffer>> {
        use Completion::{Failed, Flushed, Received};
        let (completion, _released) = self.0.completions.borrow_mut().pop_front()?;
        if !matches!(completion, Received(..) | Flushed | Failed(_)) {
            self.0.occupied.set(self.0.occupied.get() - 1);
        }
        Some(completion)
    }

    fn post_receive(&mut self, buffer: Buffer) -> Result<(), Failure> {
        self.0.receives.borrow_mut().push_back(buffer);
        Ok(())
    }

    fn has_room(&self) -> bool {
        self.0.has_room()
    }

    fn post_copy(&mut self, message: &[u8], payload: usize) -> Result<(), Failure> {
        assert!(message.len() <= COPY_MAX);
        self.0.post(Work::Send { message: message.to_vec(), buffer: None, payload })
    }

    fn post_buffer(&mut self, buffer: Buffer, len: usize, payload: usize) -> Result<(), Failure> {
        self.0.post(Work::Send { message: buffer[..len].to_vec(), buffer: Some(buffer), payload })
    }

    fn post_probe(&mut self) -> Result<(), Failure> {
        trace!("{} probes", self.0.name);
        self.0.post(Work::Probe)
    }

    fn expose(&mut self, pages: Pages, head: &mut [u8]) -> Result<Option<Remote>, Failure> {
        let Some(len) = self.0.register(&pages) else { return Ok(None) };
        let range = Remote { key: fastrand::u32(..), address: up_to(usize::MAX >> 2) as u64, len };
        let inline = head.len().min(len as usize);
        stream::fill(pages.position, &mut head[..inline]);
        assert!(self.0.exposed.replace(Some((range, pages))).is_none(), "two keys at once");
        Ok(Some(range))
    }

    fn revoke(&mut self, _cancelled: bool) -> Result<(), Failure> {
        let (_, pages) = self.0.exposed.take().expect("a key to revoke");
        self.0.post(Work::Revoke(pages))
    }

    fn read_to_pages(&mut self, pages: Pages, from: Remote) -> Result<u32, Failure> {
        let Some(len) = self.0.register(&pages) else { return Ok(0) };
        let len = len.min(from.len);
        trace!("{} reads {len} directly", self.0.name);
        self.0.post(Work::ReadToPages(pages, Remote { len, ..from })).map(|()| len)
    }

    fn read_to_buffer(&mut self, buffer: Buffer, from: Remote) -> Result<(), Failure> {
        assert!((1..=buffer.len()).contains(&(from.len as usize)));
        trace!("{} stages {}", self.0.name, from.len);
        self.0.post(Work::ReadToBuffer(buffer, from))
    }

    fn trim(&mut self) {
        self.0.keeps_registrations.set(false);
    }

    fn note(&mut self, event: Event) {
        let (name, mut tally) = (self.0.name, self.0.tally.borrow_mut());
        let (counter, count, verb) = match event {
            Event::Sent(_, message) => (&mut tally.sent[usize::from(message.id())], 1, "sends"),
            Event::Received(_, message) => {
                (&mut tally.received[usize::from(message.id())], 1, "gets")
            }
            Event::BytesOut(path, count) => (&mut tally.bytes_out[path as usize], count, ""),
            Event::BytesIn(path, count) => (&mut tally.bytes_in[path as usize], count, ""),
            _ => return trace!("{name} {event:?}"),
        };
        *counter += count as u64;
        if let Event::Sent(header, message) | Event::Received(header, message) = event {
            let (sequence, acknowledged) = (header.sequence.0, header.acknowledged.0);
            trace!(
                "{name} {verb} #{sequence} ack {acknowledged} bufs {} {message:?}",
                header.credits
            );
        }
    }
}
