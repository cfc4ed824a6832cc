//! Messages one way, by each path of the module's. The reader answers each batch with a byte.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;

use libc::{IPPROTO_TCP, PROT_NONE, PROT_WRITE, SOL_SOCKET, SO_ZEROCOPY};
use nix::poll::{poll, PollFd, PollFlags, PollTimeout};
use nix::sys::memfd::{memfd_create, MFdFlags};
use nix::sys::sendfile::sendfile;
use sdp_abi::SDP_ZCOPY_THRESH;
use serde::{Deserialize, Serialize};
use socket2::SockRef;

use super::options::set_option;
use super::stream::{linger, listen};
use super::End;

const PAGE: usize = 4096;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub enum Path {
    /// Blocking calls with TCP_NODELAY, and whichever path the transport gives them.
    Default,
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
    /// The sender's counter of the bytes that went this way.
    pub fn counter(self) -> Option<&'static str> {
        Some(match self {
            Self::Default => return None,
            Self::Buffered => "tx_bcopy_bytes",
            Self::Combined => "tx_zcopy_bytes",
            Self::Pipelined => "tx_sinkavail_bytes",
            Self::Polling => "tx_staged_bytes",
            Self::Sendfile => "tx_sendfile_bytes",
            Self::Notified => "tx_msg_zerocopy_bytes",
            Self::Placed | Self::PlacedFromMapping => "tx_iowrite_bytes",
        })
    }

    pub fn is_placed(self) -> bool {
        matches!(self, Self::Placed | Self::PlacedFromMapping)
    }

    fn prepare(self, stream: &TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        match self {
            Self::Buffered => set_option(stream, IPPROTO_TCP, SDP_ZCOPY_THRESH, 0),
            Self::Notified => set_option(stream, SOL_SOCKET, SO_ZEROCOPY, 1),
            _ => Ok(()),
        }
    }

    /// Sends some of what follows an offset of the message, which the file has too.
    fn send(self, stream: &TcpStream, file: &File, rest: &[u8], offset: i64) -> io::Result<usize> {
        let socket = SockRef::from(stream);
        match self {
            Self::Polling => {
                poll(&mut [PollFd::new(stream.as_fd(), PollFlags::POLLOUT)], PollTimeout::NONE)?;
                socket.send_with_flags(rest, libc::MSG_DONTWAIT)
            }
            Self::Sendfile => Ok(sendfile(stream, file, Some(&mut { offset }), rest.len())?),
            Self::Notified => {
                while socket.recv_with_flags(&mut [], libc::MSG_ERRQUEUE).is_ok() {}
                socket.send_with_flags(rest, libc::MSG_ZEROCOPY)
            }
            Self::Placed | Self::PlacedFromMapping => sdp_iomap::iowrite(stream, rest, offset, 0),
            _ => socket.send(rest),
        }
    }
}

/// Bytes that begin a page, have been touched, and are never freed.
pub fn pages(size: usize) -> &'static mut [u8] {
    let room = vec![1; size + PAGE].leak();
    let start = room.as_ptr().align_offset(PAGE);
    &mut room[start..start + size]
}

pub fn send(end: &End, size: usize, path: Path) -> io::Result<()> {
    let (mut stream, message) = (end.connect()?, pages(size));
    let mut file = File::from(memfd_create("message", MFdFlags::empty())?);
    file.write_all(message)?;
    path.prepare(&stream)?;
    if path == Path::PlacedFromMapping {
        // SAFETY: The pages are never freed, and the peer cannot write to them.
        unsafe { sdp_iomap::iomap(&stream, message, PROT_NONE, -1) }?;
    }
    stream.read_exact(&mut [0])?;
    end.time(|count| {
        for _ in 0..count {
            let mut done = 0;
            while done < size {
                done += path.send(&stream, &file, &message[done..], done as i64)?;
            }
        }
        if path.is_placed() {
            stream.write_all(b"!")?;
        }
        stream.read_exact(&mut [0])
    })
}

pub fn receive(end: &End, size: usize, path: Path) -> io::Result<()> {
    let (mut stream, buffer) = (listen(end)?.accept()?.0, pages(size));
    path.prepare(&stream)?;
    if path.is_placed() {
        // SAFETY: The pages are never freed, and no reference to them is kept.
        unsafe { sdp_iomap::iomap(&stream, pages(size), PROT_WRITE, 0) }?;
    }
    stream.write_all(b"!")?;
    for count in [end.warm_up_count(), end.count] {
        let mut left = if path.is_placed() { 1 } else { count * size as u64 };
        while left > 0 {
            match stream.read(buffer)? {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                length => left -= length as u64,
            }
        }
        stream.write_all(b"!")?;
    }
    linger()
}
