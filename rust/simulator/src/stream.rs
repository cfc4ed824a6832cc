// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What one direction of a connection should carry, and programs' buffers that check it.
//!
//! A byte's value follows from its position in the stream, so a buffer needs no memory, and any
//! number of threads can share a direction. Urgent bytes have a value of their own and no position.

use crate::random::{up_to, Chance};
use sdp_protocol::{Destination, Pinned, SendOptions, Source};
use std::cell::{Cell, RefCell};
use std::hash::{Hash, Hasher};
use std::rc::Rc;
use std::sync::LazyLock;

pub const URGENT: u8 = 0xff;
/// A prime, so that no buffer size hides a misplaced message.
const PERIOD: usize = 65537;

static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut generator = fastrand::Rng::with_seed(0);
    (0..PERIOD).map(|_| generator.u8(..URGENT)).collect()
});

/// Writes the stream's bytes from a position on.
pub fn fill(position: usize, place: &mut [u8]) {
    let pattern = &PATTERN[position % PERIOD..];
    let (head, rest) = place.split_at_mut(pattern.len().min(place.len()));
    head.copy_from_slice(&pattern[..head.len()]);
    if !rest.is_empty() {
        fill(0, rest);
    }
}

pub fn bytes(position: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fill(position, &mut bytes);
    bytes
}

fn matches(position: usize, bytes: &[u8]) -> bool {
    let pattern = &PATTERN[position % PERIOD..];
    let (head, rest) = bytes.split_at(pattern.len().min(bytes.len()));
    pattern.starts_with(head) && (rest.is_empty() || matches(0, rest))
}

#[derive(Debug, Default)]
pub struct Stream {
    /// The ordinary bytes that send calls have given.
    pub written: Cell<usize>,
    /// Those that receive calls have taken.
    pub read: Cell<usize>,
    /// How many ordinary bytes preceded each urgent one that has not been read in band.
    pub urgent: RefCell<Vec<usize>>,
    /// Whether the writer ended the stream in good order.
    pub ended: Cell<bool>,
    /// Where a reader was told that it ends.
    pub end_seen: Cell<Option<usize>>,
    /// Held by the pages that calls have left with the connection.
    pub detached: Landing,
}

impl Stream {
    /// Checks bytes that were read at a position, and returns the position after them.
    fn check(&self, mut position: usize, bytes: &[u8], consume: bool) -> usize {
        if matches(position, bytes) {
            return position + bytes.len();
        }
        for (index, run) in bytes.split(|&byte| byte == URGENT).enumerate() {
            if index > 0 {
                let mut urgent = self.urgent.borrow_mut();
                let known = urgent.iter().position(|&place| place == position);
                let known = known.unwrap_or_else(|| panic!("a stray urgent byte at {position}"));
                if consume {
                    urgent.remove(known);
                }
            }
            assert!(matches(position, run), "wrong bytes among {} at {position}", run.len());
            position += run.len();
        }
        position
    }

    /// Checks and counts the next bytes that were read.
    pub fn consume(&self, bytes: &[u8]) {
        self.read.set(self.check(self.read.get(), bytes, true));
    }
}

/// What the device has brought. Pages hold a reference for as long as they are pinned.
type Landing = Rc<RefCell<Vec<u8>>>;

/// What pages are for.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
enum Use {
    Call,
    /// A splice, whose pages can be joined.
    Splice,
    Mapping,
}

/// Pinned pages.
#[derive(Debug)]
pub struct Pages {
    /// The stream position of a sender's or a mapping's first byte.
    pub position: usize,
    pub len: usize,
    purpose: Use,
    landing: Landing,
}

impl Pages {
    /// The memory of a mapping, to which only the pattern may be written.
    pub fn mapped(position: usize, len: usize) -> Self {
        Self { position, len, purpose: Use::Mapping, landing: Landing::default() }
    }

    pub fn part(&self, offset: usize, len: usize) -> Self {
        Self { position: self.position + offset, len, landing: self.landing.clone(), ..*self }
    }

    pub fn is_mapping(&self) -> bool {
        self.purpose == Use::Mapping
    }

    pub fn has_parts(&self) -> bool {
        Rc::strong_count(&self.landing) > 1
    }

    /// Takes the bytes of a Read or a Write.
    pub fn land(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.len);
        if self.purpose == Use::Mapping {
            return assert!(
                matches(self.position + offset, bytes),
                "bytes land in the wrong place"
            );
        }
        assert_eq!(offset, self.landing.borrow().len(), "bytes land out of order");
        self.landing.borrow_mut().extend(bytes);
    }
}

impl Pinned for Pages {
    fn size(&self) -> usize {
        self.len
    }

    fn copy(&self, offset: usize, place: &mut [u8]) {
        assert!(offset + place.len() <= self.len, "a copy overruns pinned pages");
        match &self.landing.borrow()[..] {
            [] => fill(self.position + offset, place),
            landed => place.copy_from_slice(&landed[offset..][..place.len()]),
        }
    }

    fn join(&mut self, more: Self) -> Option<Self> {
        if (self.purpose, more.purpose) != (Use::Splice, Use::Splice) {
            return Some(more);
        }
        assert_eq!(self.position + self.len, more.position);
        self.len += more.len;
        None
    }
}

impl Hash for Pages {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.position, self.len, self.landing.borrow().len()).hash(state);
    }
}

/// The buffer of one call, to send from or to receive into.
pub struct UserBuffer {
    stream: Rc<Stream>,
    left: usize,
    /// The size of its iovec elements.
    element: usize,
    faults: Chance,
    /// Whether its last byte is urgent.
    urgent: bool,
    /// The position that a peek has reached.
    peek: Option<usize>,
    discard: bool,
    checked: bool,
    /// What its pages are for, if they stay with the connection.
    detached: Option<Use>,
    /// What was left when pages were last pinned. A mapped source is used without that.
    pinned_at: Cell<usize>,
    landing: Landing,
}

impl UserBuffer {
    pub fn new(stream: &Rc<Stream>, len: usize) -> Self {
        Self {
            stream: stream.clone(),
            left: len,
            element: usize::MAX,
            faults: Chance::NEVER,
            urgent: false,
            peek: None,
            discard: false,
            checked: true,
            detached: None,
            pinned_at: Cell::new(0),
            landing: Landing::default(),
        }
    }

    pub fn scattered(self, element: usize, faults: Chance) -> Self {
        Self { element, faults, ..self }
    }

    /// Makes it the buffer of a call with `MSG_PEEK` at an offset, or with `MSG_TRUNC`.
    pub fn reading(self, peek: Option<usize>, discard: bool) -> Self {
        Self { peek: peek.map(|offset| self.stream.read.get() + offset), discard, ..self }
    }

    /// Makes it the buffer of a send call with these options.
    pub fn sending(self, options: SendOptions) -> Self {
        let purpose = if options.notified { Use::Call } else { Use::Splice };
        Self { urgent: options.urgent, detached: options.detach.then_some(purpose), ..self }
    }

    /// Makes it take any bytes.
    pub fn unchecked(self) -> Self {
        Self { checked: false, ..self }
    }

    pub fn pin(&self, len: usize) -> Pages {
        assert!((1..=self.run()).contains(&len), "asked to pin {len} of {} bytes", self.run());
        self.pinned_at.set(self.left);
        self.landing.borrow_mut().clear();
        let landing = if self.detached.is_some() { &self.stream.detached } else { &self.landing };
        let (position, purpose) = (self.stream.written.get(), self.detached.unwrap_or(Use::Call));
        Pages { position, len, purpose, landing: landing.clone() }
    }

    pub fn is_pinned(&self) -> bool {
        Rc::strong_count(&self.landing) > 1
    }

    /// What is left of the current iovec element.
    fn run(&self) -> usize {
        self.left.checked_sub(1).map_or(0, |last| last % self.element + 1)
    }

    /// Passes over bytes that the device moved, which must be those that were pinned.
    fn pass_pinned(&mut self, count: usize) {
        assert!(!self.is_pinned(), "bytes are counted while their pages are pinned");
        let pinned_at = self.pinned_at.replace(0);
        assert!(count == 0 || [0, self.left].contains(&pinned_at), "the wrong pages were pinned");
        self.left -= count;
    }

    /// Uses up `wanted` bytes, or fewer if a page is missing.
    fn reach(&mut self, wanted: usize) -> usize {
        assert!(wanted <= self.left, "a copy overruns the program's buffer");
        let count = if self.faults.happens() { up_to(wanted) - 1 } else { wanted };
        self.left -= count;
        count
    }
}

impl UserBuffer {
    /// Runs a copy that meets no fault, or else says that it would have.
    pub fn wholly(&mut self, copy: impl FnOnce(&mut Self) -> usize) -> bool {
        let faults = std::mem::replace(&mut self.faults, Chance::NEVER);
        let copied = !faults.happens() && copy(self) > 0;
        self.faults = faults;
        copied
    }
}

impl Source for UserBuffer {
    fn left(&self) -> usize {
        self.left
    }

    fn contiguous(&self) -> usize {
        self.run()
    }

    fn copy(&mut self, place: &mut [u8]) -> usize {
        let count = self.reach(place.len());
        let urgent = self.urgent && self.left == 0 && count > 0;
        let (ordinary, written) = (count - usize::from(urgent), &self.stream.written);
        fill(written.get(), &mut place[..ordinary]);
        written.set(written.get() + ordinary);
        if urgent {
            place[ordinary] = URGENT;
            self.stream.urgent.borrow_mut().push(written.get());
        }
        count
    }

    fn skip(&mut self, count: usize) {
        self.pass_pinned(count);
        self.stream.written.set(self.stream.written.get() + count);
    }
}

impl Destination for UserBuffer {
    fn left(&self) -> usize {
        self.left
    }

    fn contiguous(&self) -> usize {
        self.run()
    }

    fn copy(&mut self, bytes: &[u8]) -> usize {
        let bytes = &bytes[..self.reach(bytes.len())];
        match &mut self.peek {
            _ if !self.checked => {}
            Some(peek) => {
                *peek = self.stream.check(self.stream.read.get().max(*peek), bytes, false)
            }
            None => self.stream.consume(bytes),
        }
        bytes.len()
    }

    fn skip(&mut self, count: usize) {
        let position = self.stream.read.get();
        if self.checked && !self.discard && count > 0 {
            let landed = self.landing.take();
            assert!(landed.len() == count && matches(position, &landed), "other bytes have landed");
        }
        if self.discard {
            self.left -= count;
        } else {
            self.pass_pinned(count);
        }
        self.stream.read.set(position + count);
    }
}

impl Hash for UserBuffer {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.left, self.landing.borrow().len()).hash(state);
    }
}
