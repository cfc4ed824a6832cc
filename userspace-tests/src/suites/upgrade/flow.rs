//! Traffic that goes on in both directions, with every byte checked, while something else happens.

use std::fs::File;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::num::NonZeroUsize;
use std::panic::{catch_unwind, resume_unwind, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use libc::{MSG_ERRQUEUE, MSG_WAITALL, MSG_ZEROCOPY, SOL_SOCKET};
use socket2::Socket;

use crate::fixture::{eventually, launch, pattern, set_int_option, Status};
use crate::suites::differential::sys;

const SO_ZEROCOPY: i32 = 60;

/// How a direction is written and read. Each leads to one of the module's paths.
#[derive(Clone, Copy, Debug)]
pub enum Way {
    Short,
    Buffered,
    /// Large writes, for a reader that waits for all: SrcAvail.
    Read,
    /// Large writes, for a reader that takes what comes: SinkAvail.
    Written,
    Sendfile,
    Notified,
}

impl Way {
    fn len(self) -> usize {
        match self {
            Self::Short => 99,
            Self::Buffered => 20_011,
            _ => 300_007,
        }
    }

    /// How far a writer gets ahead of its reader. A stream moves again only once its backlog has been
    /// read, and under KASAN a megabyte of short reads takes a minute.
    fn lead(self) -> usize {
        match self {
            Self::Short => 20_000,
            Self::Buffered => 400_000,
            _ => 700_000,
        }
    }

    /// Each write has the same bytes, and a length that is prime, so a gap or a repeat shows.
    fn bytes(self) -> Vec<u8> {
        pattern::bytes(7, self.len())
    }

    /// `MSG_ZEROCOPY` goes on using `bytes` after this returns, until the peer has them.
    fn write(
        self,
        mut to: &Socket,
        bytes: &[u8],
        received: &AtomicUsize,
        stop: &AtomicBool,
    ) -> usize {
        let (name, mut sent) = (format!("flow-{:?}", thread::current().id()), 0);
        let file = File::open(launch::write(&name, bytes)).unwrap();
        set_int_option(to, SOL_SOCKET, SO_ZEROCOPY, 1).unwrap();
        while !stop.load(Relaxed) {
            if sent > received.load(Relaxed) + self.lead() {
                thread::sleep(Duration::from_millis(5));
                continue;
            }
            let at = sent % bytes.len();
            let count = match self {
                Self::Sendfile => to.sendfile(&file, at, NonZeroUsize::new(bytes.len() - at)),
                Self::Notified => to.send_with_flags(&bytes[at..], MSG_ZEROCOPY),
                _ => to.write(&bytes[at..]),
            };
            let count = count.expect("a write");
            assert!(
                count == bytes.len() || matches!(self, Self::Sendfile),
                "a short write: {count}"
            );
            sent += count;
            while matches!(self, Self::Notified) && sys::recvmsg(to, &[0], MSG_ERRQUEUE).is_ok() {}
        }
        to.shutdown(Shutdown::Write).expect("shutdown");
        sent
    }

    fn read(self, mut from: &Socket, received: &AtomicUsize) {
        let (bytes, mut buffer) = (self.bytes().repeat(2), vec![0; self.len()]);
        let mut was_short = false;
        loop {
            let count = match self {
                Self::Read => {
                    buffer = sys::recv(from, self.len(), MSG_WAITALL).expect("a read");
                    assert!(!was_short || buffer.is_empty(), "MSG_WAITALL came back short");
                    was_short = buffer.len() < self.len();
                    buffer.len()
                }
                _ => from.read(&mut buffer).expect("a read"),
            };
            let at = received.fetch_add(count, Relaxed);
            let (seen, due) = (&buffer[..count], &bytes[at % self.len()..][..count]);
            assert!(
                seen == due,
                "{self:?} at {at}: {}, {:?}",
                compare(seen, due, &bytes),
                Status::of(from)
            );
            if count == 0 {
                return;
            }
        }
    }
}

/// Which bytes of a read are wrong, and where in `whole` they belong.
fn compare(seen: &[u8], due: &[u8], whole: &[u8]) -> String {
    let mut wrong = (0..seen.len()).filter(|&index| seen[index] != due[index]);
    let first = wrong.next().unwrap_or(0);
    let last = wrong.next_back().unwrap_or(first);
    let sample = &seen[first..seen.len().min(first + 8)];
    let origin = whole.windows(sample.len()).position(|bytes| bytes == sample);
    format!("bytes {first} to {last} of {} are {sample:x?}, from {origin:?}", seen.len())
}

pub struct Flow<'a> {
    pub ends: [&'a Socket; 2],
    received: [AtomicUsize; 2],
    stop: AtomicBool,
}

impl Flow<'_> {
    /// Waits until more bytes have come each way than any buffer could have held back.
    #[track_caller]
    pub fn await_progress(&self, path: fn(Status) -> usize) {
        let count = || self.ends.map(|end| path(Status::of(end)));
        let (before, read) = (count(), self.received.each_ref().map(|it| it.load(Relaxed)));
        eventually("traffic each way", || {
            (0..2).all(|end| {
                count()[end] > before[end] && self.received[end].load(Relaxed) > read[end]
            })
        });
    }

    #[track_caller]
    pub fn await_rdma(&self) {
        self.await_progress(|status| status.rdma_received);
    }

    #[track_caller]
    pub fn await_tcp(&self) {
        self.await_progress(|status| status.tcp_received);
    }
}

/// Runs `meanwhile` under traffic, with one way for what each end writes. Then both ends shut down,
/// and each must have read all that the other wrote.
pub fn under_traffic(ends: [&Socket; 2], ways: [Way; 2], meanwhile: impl FnOnce(&Flow)) {
    let flow = &Flow { ends, received: Default::default(), stop: AtomicBool::new(false) };
    let bytes = &ways.map(Way::bytes);
    let sent = thread::scope(|scope| {
        let writers = [0, 1].map(|end| {
            scope.spawn(move || ways[end].read(ends[1 - end], &flow.received[1 - end]));
            scope.spawn(move || {
                ways[end].write(ends[end], &bytes[end], &flow.received[1 - end], &flow.stop)
            })
        });
        let outcome = catch_unwind(AssertUnwindSafe(|| meanwhile(flow)));
        flow.stop.store(true, Relaxed);
        if let Err(panic) = outcome {
            println!("{:?}", ends.map(Status::of));
            resume_unwind(panic);
        }
        writers.map(|writer| writer.join().unwrap())
    });
    assert_eq!(sent, [1, 0].map(|end| flow.received[end].load(Relaxed)));
}
