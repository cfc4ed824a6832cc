//! The calls by which a program can send the test stream.

use super::stream::{bytes, LARGEST};
use crate::fixture::set_int_option;
use nix::poll::{poll, PollFd, PollFlags, PollTimeout};
use nix::sys::memfd::{memfd_create, MFdFlags};
use nix::sys::sendfile::sendfile;
use nix::sys::socket::{recvmsg, ControlMessageOwned, MsgFlags};
use socket2::Socket;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::LazyLock;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sender {
    Blocking,
    /// It polls for room, and never blocks in a send.
    Polling,
    Sendfile,
    /// `MSG_ZEROCOPY`.
    Notified,
    /// `sdp_iowrite`, to a reader that knows of it: see `placing.rs`.
    Placing,
}

/// A file of the bytes of the test stream, twice over.
pub fn file() -> &'static File {
    static FILE: LazyLock<File> = LazyLock::new(|| {
        let mut file = File::from(memfd_create("stream", MFdFlags::empty()).unwrap());
        (0..2).for_each(|_| file.write_all(bytes(0, LARGEST)).unwrap());
        file
    });
    &FILE
}

pub fn wait_for(socket: &Socket, events: PollFlags) -> io::Result<()> {
    poll(&mut [PollFd::new(socket.as_fd(), events)], PollTimeout::NONE)?;
    Ok(())
}

pub fn allow_zerocopy(socket: &Socket) {
    set_int_option(socket, libc::SOL_SOCKET, libc::SO_ZEROCOPY, 1).unwrap();
}

/// The next entry of the error queue: the sends that it is for, and whether they were copied.
pub fn notification(socket: &Socket) -> Option<(RangeInclusive<u32>, bool)> {
    const ORIGIN_ZEROCOPY: u8 = 5;
    let mut control = [0; 128];
    let message =
        recvmsg::<()>(socket.as_raw_fd(), &mut [], Some(&mut control), MsgFlags::MSG_ERRQUEUE)
            .ok()?;
    let Some(ControlMessageOwned::Ipv4RecvErr(error, _)) = message.cmsgs().unwrap().next() else {
        panic!("an entry of the error queue without its message");
    };
    assert_eq!((error.ee_errno, error.ee_origin), (0, ORIGIN_ZEROCOPY));
    Some((error.ee_info..=error.ee_data, error.ee_code != 0))
}

impl Sender {
    /// Sends up to `size` bytes of the stream, from a position on.
    pub fn send(self, socket: &Socket, position: usize, size: usize) -> io::Result<usize> {
        let send =
            |flags| socket.send_with_flags(bytes(position, size), flags | libc::MSG_NOSIGNAL);
        match self {
            Self::Blocking | Self::Placing => send(0),
            Self::Polling => loop {
                match send(libc::MSG_DONTWAIT) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {
                        wait_for(socket, PollFlags::POLLOUT)?
                    }
                    result => break result,
                }
            },
            Self::Sendfile => {
                Ok(sendfile(socket, file(), Some(&mut ((position % LARGEST) as i64)), size)?)
            }
            Self::Notified => {
                if position == 0 {
                    allow_zerocopy(socket);
                }
                while notification(socket).is_some() {}
                send(libc::MSG_ZEROCOPY)
            }
        }
    }
}
