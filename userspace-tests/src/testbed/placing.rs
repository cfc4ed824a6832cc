//! The test stream by direct placement. The reader maps one buffer, and sends a record whenever that
//! is free. The writer fills it, and sends the length.

use super::stream::{bytes, verify, End, LARGEST};
use super::sys::Region;
use sdp_iomap::iowrite;
use socket2::Socket;
use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;

/// Repeats a call that a signal or a timeout has cut short.
pub fn insist<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error)
                if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {}
            result => return result,
        }
    }
}

/// Returns `None` at the end of the stream. A record is short enough never to be split.
fn take(mut socket: &Socket) -> io::Result<Option<usize>> {
    let mut record = [0; 8];
    let count = insist(|| socket.read(&mut record))?;
    assert!(count == 0 || count == record.len());
    Ok((count > 0).then_some(usize::from_ne_bytes(record)))
}

fn give(socket: &Socket, number: usize) -> io::Result<()> {
    insist(|| socket.send_with_flags(&number.to_ne_bytes(), libc::MSG_NOSIGNAL)).map(drop)
}

fn end(bytes: usize, result: io::Result<()>) -> End {
    End { bytes, error: result.err().and_then(|error| error.raw_os_error()) }
}

/// As `flow::write`.
pub fn write(socket: &Socket, mut next: impl FnMut(usize) -> usize) -> End {
    let mut sent = 0;
    let mut run = || loop {
        take(socket)?.ok_or(io::Error::from_raw_os_error(libc::EPIPE))?;
        let size = next(sent);
        if size == 0 {
            return socket.shutdown(Shutdown::Write);
        }
        let count = insist(|| iowrite(socket, bytes(sent, size), 0, libc::MSG_NOSIGNAL))?;
        give(socket, count)?;
        sent += count;
    };
    let result = run();
    end(sent, result)
}

/// As `flow::read`. `progress` is told how much has arrived.
pub fn read(socket: &Socket, mut progress: impl FnMut(usize)) -> End {
    let (region, mut received) = (Region::new(LARGEST), 0);
    let mut run = || {
        region.map(socket, region.whole(), libc::PROT_WRITE, 0)?;
        loop {
            progress(received);
            give(socket, 0)?;
            let Some(count) = take(socket)? else { return region.unmap(socket, region.whole()) };
            region.with(0..count, |data| verify(received, data));
            received += count;
        }
    };
    let result = run();
    end(received, result)
}
