//! Bulk by each path of the module's. No outside program has them all, so this is both ends itself.

use std::io::{Read, Write};
use std::thread;
use std::time::Instant;

use libc::{PROT_NONE, PROT_WRITE};
use sdp_tests::fixture::{parameter, Side, Transport};
use sdp_tests::testbed::sender::{self, allow_zerocopy, notification, wait_for};
use sdp_tests::testbed::sys::Region;
use socket2::Socket;

pub const SIZE: usize = 1 << 20;
const MESSAGES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    Buffered,
    Combined,
    Pipelined,
    /// SinkAvail, from the buffer of a sender that does not block.
    Polling,
    Sendfile,
    Notified,
    Placed,
    /// The same, from a source that is mapped.
    PlacedFromMapping,
}

impl Path {
    pub const STREAMS: [Self; 6] = [
        Self::Combined,
        Self::Pipelined,
        Self::Polling,
        Self::Sendfile,
        Self::Notified,
        Self::Buffered,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Buffered => "buffered",
            Self::Combined => "Combined",
            Self::Pipelined => "Pipelined",
            Self::Polling => "non-blocking send",
            Self::Sendfile => "sendfile",
            Self::Notified => "MSG_ZEROCOPY",
            Self::Placed => "sdp_iowrite",
            Self::PlacedFromMapping => "the same, mapped",
        }
    }

    /// The sender's counter of the bytes that went this way.
    fn counter(self) -> &'static str {
        match self {
            Self::Buffered => "tx_bcopy_bytes",
            Self::Combined => "tx_zcopy_bytes",
            Self::Pipelined => "tx_sinkavail_bytes",
            Self::Polling => "tx_staged_bytes",
            Self::Sendfile => "tx_sendfile_bytes",
            Self::Notified => "tx_msg_zerocopy_bytes",
            Self::Placed | Self::PlacedFromMapping => "tx_iowrite_bytes",
        }
    }

    fn is_placed(self) -> bool {
        matches!(self, Self::Placed | Self::PlacedFromMapping)
    }

    /// Sends the rest of a message, or some of it.
    fn send(self, socket: &Socket, rest: &[u8]) -> usize {
        let offset = (SIZE - rest.len()) as i64;
        match self {
            Self::Polling => {
                wait_for(socket, nix::poll::PollFlags::POLLOUT).expect("poll");
                socket.send_with_flags(rest, libc::MSG_DONTWAIT)
            }
            Self::Sendfile => nix::sys::sendfile::sendfile(
                socket,
                sender::file(),
                Some(&mut { offset }),
                rest.len(),
            )
            .map_err(Into::into),
            Self::Notified => {
                while notification(socket).is_some() {}
                socket.send_with_flags(rest, libc::MSG_ZEROCOPY)
            }
            Self::Placed | Self::PlacedFromMapping => sdp_iomap::iowrite(socket, rest, offset, 0),
            _ => socket.send(rest),
        }
        .expect("sending")
    }
}

/// The nanoseconds for each message.
pub fn measure(path: Path) -> f64 {
    let _settings = [
        parameter("pipelined", u8::from(path != Path::Combined)),
        parameter("sdp_zcopy_thresh", if path == Path::Buffered { 0 } else { 65536 }),
    ];
    let (mut client, mut server) = Transport::Sdp.pair();
    let ([source, target], mut buffer) = ([(); 2].map(|()| Region::new(SIZE)), vec![1; SIZE]);
    source.put(0, &buffer);
    sender::file();
    allow_zerocopy(&client);
    if path.is_placed() {
        target.map(&server, 0..SIZE, PROT_WRITE, 0).expect("sdp_iomap");
    }
    if path == Path::PlacedFromMapping {
        source.map(&client, 0..SIZE, PROT_NONE, -1).expect("sdp_iomap");
    }
    server.write_all(b"!").and_then(|()| client.read_exact(&mut [0])).expect("the start");

    Side::A.clear_stats();
    let start = Instant::now();
    thread::scope(|scope| {
        scope.spawn(|| while server.read(&mut buffer).expect("receiving") > 0 {});
        for _ in 0..MESSAGES {
            let mut done = 0;
            while done < SIZE {
                done += source.with(done..SIZE, |rest| path.send(&client, rest));
            }
        }
        client.shutdown(std::net::Shutdown::Write).expect("shutdown");
    });
    let took = start.elapsed();
    let share = Side::A.stats()[path.counter()] as f64 / (MESSAGES * SIZE) as f64;
    if share < 0.95 {
        println!("Only {:.0}% of the bytes of '{}' went that way.", 100.0 * share, path.name());
    }
    took.as_nanos() as f64 / MESSAGES as f64
}
