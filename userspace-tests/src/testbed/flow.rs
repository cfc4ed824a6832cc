//! Verified traffic. Whatever goes wrong, the reader must get a prefix of what was written, and end
//! of file only after all of it.

use super::fabric::transport;
use super::placing::{self, insist};
use super::sender::Sender;
use super::sys;
use crate::fixture::{eventually, provider, Provider, Transport};
use socket2::{Socket, TcpKeepalive};
use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering::Relaxed};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub use super::stream::{bytes, verify, End, LARGEST};

/// A socket that has taken nothing for this long is full.
const FULL_AFTER: Duration = Duration::from_millis(150);

/// Sends a few bytes each way, to show that a connection works.
#[track_caller]
pub fn ping((a, b): &(Socket, Socket)) {
    for (from, mut to) in [(a, b), (b, a)] {
        assert_eq!(from.send(bytes(0, 100)).unwrap(), 100);
        let mut buffer = [0; 100];
        to.read_exact(&mut buffer).unwrap();
        verify(0, &buffer);
    }
}

/// Makes both ends give up on a peer that has been silent for some seconds. Like TCP, an end with
/// nothing to send would wait for ever.
pub fn watchful(pair: (Socket, Socket)) -> (Socket, Socket) {
    watchful_within(pair, 5)
}

pub fn watchful_within(pair: (Socket, Socket), seconds: u64) -> (Socket, Socket) {
    let second = Duration::from_secs(1);
    let keepalive =
        TcpKeepalive::new().with_time(second).with_interval(second).with_retries(seconds as u32);
    for socket in [&pair.0, &pair.1] {
        socket.set_tcp_keepalive(&keepalive).unwrap();
        socket.set_tcp_user_timeout(Some(Duration::from_secs(seconds))).unwrap();
    }
    pair
}

/// The kinds and sizes of the calls, which choose the path that the bytes take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub sender: Sender,
    pub write: usize,
    pub read: usize,
    counter: &'static str,
}

impl Shape {
    pub const BUFFERED: Shape =
        Shape { write: 20_000, read: 30_000, counter: "rx_bcopy_bytes", ..Self::ZERO_COPY };
    /// By either advertisement.
    pub const ZERO_COPY: Shape = Shape {
        sender: Sender::Blocking,
        write: 256 << 10,
        read: 256 << 10,
        counter: "rx_zcopy_bytes",
    };
    pub const STAGED: Shape =
        Shape { read: 16 << 10, counter: "rx_staged_bytes", ..Self::ZERO_COPY };
    /// The reader's buffer is too short to advertise.
    pub const SRC_AVAIL: Shape = Shape { read: 64 << 10, ..Self::ZERO_COPY };
    pub const SINK_AVAIL: Shape = Shape { counter: "rx_sinkavail_bytes", ..Self::ZERO_COPY };

    /// Every way for bulk to go with fewer than two copies.
    pub const PATHS: [(&str, Shape); 8] = [
        ("src_avail", Self::SRC_AVAIL),
        ("sink_avail", Self::SINK_AVAIL),
        ("nonblocking_to_sink_avail", Self::SINK_AVAIL.by(Sender::Polling, "tx_staged_bytes")),
        ("sendfile_to_src_avail", Self::SRC_AVAIL.by(Sender::Sendfile, "tx_sendfile_bytes")),
        ("sendfile_to_sink_avail", Self::SINK_AVAIL.by(Sender::Sendfile, "tx_sendfile_bytes")),
        (
            "msg_zerocopy_to_src_avail",
            Self::SRC_AVAIL.by(Sender::Notified, "tx_msg_zerocopy_bytes"),
        ),
        (
            "msg_zerocopy_to_sink_avail",
            Self::SINK_AVAIL.by(Sender::Notified, "tx_msg_zerocopy_bytes"),
        ),
        ("placement", Self::ZERO_COPY.by(Sender::Placing, "tx_iowrite_bytes")),
    ];

    pub const fn by(self, sender: Sender, counter: &'static str) -> Shape {
        Shape { sender, counter, ..self }
    }

    /// As [`write()`], by this shape's calls, which a timeout does not stop.
    pub fn write(self, socket: &Socket, next: impl FnMut(usize) -> usize) -> End {
        match self.sender {
            Sender::Placing => placing::write(socket, next),
            sender => {
                write_by(socket, 0, next, |sent, size| insist(|| sender.send(socket, sent, size)))
            }
        }
    }

    /// The same for [`read`]. `progress` is told how much has arrived.
    pub fn read(self, mut socket: &Socket, mut progress: impl FnMut(usize)) -> End {
        if self.sender == Sender::Placing {
            return placing::read(socket, progress);
        }
        let next = |received| {
            progress(received);
            self.read
        };
        read_by(next, |buffer| insist(|| socket.read(buffer)))
    }

    /// The counter of the bytes that arrive by this path. Over iWARP nothing is staged.
    pub fn counter(self) -> &'static str {
        match (self.counter, provider()) {
            ("rx_staged_bytes", Provider::Siw) => Self::BUFFERED.counter,
            (counter, _) => counter,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    pub writer: End,
    pub reader: End,
}

impl Outcome {
    #[track_caller]
    pub fn new(writer: End, reader: End) -> Outcome {
        let outcome = Outcome { writer, reader };
        match (writer.error, reader.error) {
            (None, None) => assert_eq!(reader.bytes, writer.bytes, "early end of file"),
            (Some(_), None) => {
                assert!(reader.bytes >= writer.bytes, "early end of file: {outcome:?}")
            }
            (None, Some(_)) => assert!(reader.bytes <= writer.bytes, "too many bytes: {outcome:?}"),
            (Some(_), Some(_)) => {}
        }
        outcome
    }

    #[track_caller]
    pub fn assert_intact(&self) {
        self.assert_errors_among(&[]);
    }

    #[track_caller]
    pub fn assert_errors_among(&self, allowed: &[i32]) {
        // A stream that has gone back to TCP times out with the reason why TCP could not send.
        let as_timeout = |error| match error {
            libc::EHOSTUNREACH | libc::ENETUNREACH if transport() == Transport::Auto => {
                libc::ETIMEDOUT
            }
            error => error,
        };
        let mut errors =
            [self.writer.error, self.reader.error].into_iter().flatten().map(as_timeout);
        assert!(
            errors.all(|error| allowed.contains(&error)),
            "{self:?}; only {allowed:?} may happen"
        );
    }
}

/// Writes the stream in pieces of the sizes that `next` gives for each position, and shuts the
/// direction down when that is 0.
pub fn write(socket: &Socket, next: impl FnMut(usize) -> usize) -> End {
    write_from(socket, 0, next)
}

/// The same, when `sent` bytes have been written already.
pub fn write_from(socket: &Socket, sent: usize, next: impl FnMut(usize) -> usize) -> End {
    write_by(socket, sent, next, |sent, size| Sender::Blocking.send(socket, sent, size))
}

fn write_by(
    socket: &Socket,
    mut sent: usize,
    mut next: impl FnMut(usize) -> usize,
    send: impl Fn(usize, usize) -> io::Result<usize>,
) -> End {
    loop {
        let result = match next(sent) {
            0 => {
                break End {
                    bytes: sent,
                    error: socket.shutdown(Shutdown::Write).err().and_then(|e| e.raw_os_error()),
                }
            }
            size => send(sent, size),
        };
        match result {
            Ok(count) => sent += count,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => break End { bytes: sent, error: error.raw_os_error() },
        }
    }
}

/// Writes the stream until the socket has taken nothing for a while. Returns how much it took.
pub fn fill(socket: &Socket, piece: usize) -> usize {
    let (mut sent, mut last) = (0, Instant::now());
    while last.elapsed() < FULL_AFTER {
        match socket.send_with_flags(bytes(sent, piece), libc::MSG_DONTWAIT) {
            Ok(count) => (sent, last) = (sent + count, Instant::now()),
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::WouldBlock);
                thread::sleep(FULL_AFTER / 10);
            }
        }
    }
    sent
}

/// Reads and verifies the stream to its end, in pieces of the sizes that `next` gives.
pub fn read(mut socket: &Socket, next: impl FnMut(usize) -> usize) -> End {
    read_by(next, |buffer| socket.read(buffer))
}

fn read_by(
    mut next: impl FnMut(usize) -> usize,
    mut read: impl FnMut(&mut [u8]) -> io::Result<usize>,
) -> End {
    let (mut received, mut buffer) = (0, Vec::new());
    loop {
        let size = next(received);
        if buffer.len() < size {
            buffer = vec![0; size];
        }
        match read(&mut buffer[..size]) {
            Ok(0) => break End { bytes: received, error: None },
            Ok(count) => {
                verify(received, &buffer[..count]);
                received += count;
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => break End { bytes: received, error: error.raw_os_error() },
        }
    }
}

/// Moves `total` bytes one way, and shuts that direction down.
pub fn transfer(from: &Socket, to: &Socket, shape: Shape, total: usize) -> Outcome {
    thread::scope(|scope| {
        let reader = scope.spawn(|| shape.read(to, |_| ()));
        let writer = shape.write(from, |sent| shape.write.min(total - sent));
        Outcome::new(writer, reader.join().unwrap())
    })
}

/// A stream that runs in the background until it is stopped or fails. It keeps both sockets open.
pub struct Flow {
    shared: Arc<Shared>,
    writer: JoinHandle<End>,
    reader: JoinHandle<End>,
}

struct Shared {
    sockets: (Socket, Socket),
    received: AtomicUsize,
    stop: AtomicBool,
    threads: [AtomicI32; 2],
}

impl Flow {
    /// The first socket writes and the second reads.
    pub fn start(sockets: (Socket, Socket), shape: Shape) -> Flow {
        let shared = Arc::new(Shared {
            sockets,
            received: 0.into(),
            stop: false.into(),
            threads: Default::default(),
        });
        let (w, r) = (shared.clone(), shared.clone());
        let writer = thread::spawn(move || {
            w.threads[0].store(nix::unistd::gettid().as_raw(), Relaxed);
            shape.write(&w.sockets.0, |_| if w.stop.load(Relaxed) { 0 } else { shape.write })
        });
        let reader = thread::spawn(move || {
            r.threads[1].store(nix::unistd::gettid().as_raw(), Relaxed);
            shape.read(&r.sockets.1, |received| r.received.store(received, Relaxed))
        });
        Flow { shared, writer, reader }
    }

    pub fn sockets(&self) -> [&Socket; 2] {
        [&self.shared.sockets.0, &self.shared.sockets.1]
    }

    /// Interrupts both ends of a running flow in each interval, until the timers are dropped.
    pub fn tick(&self, interval: Duration) -> [nix::sys::timer::Timer; 2] {
        self.shared
            .threads
            .each_ref()
            .map(|thread| sys::interval_timer(thread.load(Relaxed), interval))
    }

    pub fn received(&self) -> usize {
        self.shared.received.load(Relaxed)
    }

    /// Whether the writer's and the reader's calls have ended.
    pub fn ended(&self) -> [bool; 2] {
        [self.writer.is_finished(), self.reader.is_finished()]
    }

    /// Waits until `count` more bytes have arrived, or either end has failed.
    pub fn advance(&self, count: usize) {
        let goal = self.received() + count;
        eventually("the stream advances", || {
            self.received() >= goal || self.ended().contains(&true)
        });
    }

    /// Stops writing, waits for both ends, and closes the sockets.
    #[track_caller]
    pub fn finish(self) -> Outcome {
        self.shared.stop.store(true, Relaxed);
        Outcome::new(self.writer.join().unwrap(), self.reader.join().unwrap())
    }
}
