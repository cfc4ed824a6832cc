//! The socket options that the ends use.

use std::ffi::c_int;
use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::thread;
use std::time::{Duration, Instant};

use libc::IPPROTO_TCP;
use nix::errno::Errno;
use sdp_abi::{SDP_MOVE, SDP_STATUS, SDP_TRANSPORT_UPGRADED};

/// The longest wait for a stream to move.
pub const MOVING: Duration = Duration::from_secs(60);

pub fn set_option(stream: &TcpStream, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    let (pointer, length) = ((&raw const value).cast(), size_of_val(&value) as libc::socklen_t);
    // SAFETY: `pointer` is readable for `length` bytes.
    Errno::result(unsafe { libc::setsockopt(stream.as_raw_fd(), level, name, pointer, length) })?;
    Ok(())
}

pub fn is_on_rdma(stream: &TcpStream) -> io::Result<bool> {
    let mut transport: c_int = 0;
    let (pointer, mut length) = ((&raw mut transport).cast(), size_of::<c_int>() as _);
    let fd = stream.as_raw_fd();
    // SAFETY: `pointer` is writable for `length` bytes, and the status begins with the transport.
    Errno::result(unsafe { libc::getsockopt(fd, IPPROTO_TCP, SDP_STATUS, pointer, &mut length) })?;
    Ok(transport == SDP_TRANSPORT_UPGRADED)
}

/// Has a stream move to RDMA or to TCP, and waits until it has.
pub fn move_to(stream: &TcpStream, transport: c_int) -> io::Result<()> {
    let start = Instant::now();
    set_option(stream, IPPROTO_TCP, SDP_MOVE, transport)?;
    while is_on_rdma(stream)? != (transport == SDP_TRANSPORT_UPGRADED) {
        (start.elapsed() < MOVING).then_some(()).ok_or(ErrorKind::TimedOut)?;
        thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}
