// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Direct placement on an SDP socket: what `<rdma/sdp_iomap.h>` is to C.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

use sdp_abi::{SDP_IOC_MAP, SDP_IOC_UNMAP, SDP_IOC_WRITE};

/// `struct sdp_iorange`.
#[repr(C)]
struct Range {
    offset: i64,
    address: u64,
    length: u64,
    protection: c_int,
    flags: c_int,
}

impl Range {
    fn of(buffer: *const [u8], offset: i64) -> Self {
        let address = buffer.expose_provenance() as u64;
        Self { offset, address, length: buffer.len() as u64, protection: 0, flags: 0 }
    }

    /// # Safety
    ///
    /// The range is fit for the command.
    unsafe fn submit(&mut self, socket: impl AsFd, command: c_int) -> io::Result<usize> {
        let socket = socket.as_fd().as_raw_fd();
        // SAFETY: The argument is a `struct sdp_iorange`, and the caller vouches for what it names.
        let result = unsafe { libc::ioctl(socket, command as libc::Ioctl, &raw mut *self) };
        usize::try_from(result).map_err(|_| match io::Error::last_os_error() {
            // A socket that is not SDP's does not know the command.
            error if error.raw_os_error() == Some(libc::ENOTTY) => {
                io::Error::from_raw_os_error(libc::EOPNOTSUPP)
            }
            error => error,
        })
    }
}

/// With `PROT_WRITE`, lets the peer write to a buffer at `offset`, or at a free one for -1, and
/// returns that. With `PROT_NONE`, only readies it as a source for [`iowrite`].
///
/// # Safety
///
/// The buffer stays allocated until [`iounmap`] has returned or the socket is closed. With
/// `PROT_WRITE` it may change at any time until then, so nothing holds a reference to it.
pub unsafe fn iomap(
    socket: impl AsFd,
    buffer: *mut [u8],
    protection: c_int,
    offset: i64,
) -> io::Result<i64> {
    let mut range = Range { protection, ..Range::of(buffer, offset) };
    // SAFETY: The caller vouches for the buffer.
    unsafe { range.submit(socket, SDP_IOC_MAP) }.map(|_| range.offset)
}

/// Ends the mapping of just this buffer. When it returns, the peer cannot reach it.
pub fn iounmap(socket: impl AsFd, buffer: *const [u8]) -> io::Result<()> {
    // SAFETY: The range is only a name here.
    unsafe { Range::of(buffer, 0).submit(socket, SDP_IOC_UNMAP) }.map(drop)
}

/// Writes to the peer's mapping, and returns the count as `send` does. The bytes are in place once
/// the peer has received anything that was sent afterwards.
pub fn iowrite(socket: impl AsFd, bytes: &[u8], offset: i64, flags: c_int) -> io::Result<usize> {
    // SAFETY: The bytes are only read, and only until the call returns.
    unsafe { Range { flags, ..Range::of(bytes, offset) }.submit(socket, SDP_IOC_WRITE) }
}
