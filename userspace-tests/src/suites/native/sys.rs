//! System calls in the odd forms that this suite needs.

use std::ffi::{c_int, c_long};
use std::io;
use std::os::fd::AsRawFd;

use socket2::Socket;

fn checked(result: impl Into<c_long>) -> io::Result<()> {
    if result.into() < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// `bind` with an address of any family and length.
pub fn bind(socket: &Socket, address: &[u8]) -> io::Result<()> {
    let (pointer, length) = (address.as_ptr().cast(), address.len() as libc::socklen_t);
    // SAFETY: `pointer` is readable for `length` bytes.
    checked(unsafe { libc::bind(socket.as_raw_fd(), pointer, length) })
}

/// `connect` with an address of any family and length.
pub fn connect(socket: &Socket, address: &[u8]) -> io::Result<()> {
    let (pointer, length) = (address.as_ptr().cast(), address.len() as libc::socklen_t);
    // SAFETY: `pointer` is readable for `length` bytes.
    checked(unsafe { libc::connect(socket.as_raw_fd(), pointer, length) })
}

/// The ioctls that report one number.
#[derive(Clone, Copy)]
pub enum Query {
    Unread,
    Unsent,
}

pub fn query(socket: &Socket, query: Query) -> io::Result<c_int> {
    let request = match query {
        Query::Unread => libc::FIONREAD,
        Query::Unsent => libc::TIOCOUTQ,
    };
    let mut value: c_int = 0;
    // SAFETY: Both requests write one int.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), request, &mut value) })?;
    Ok(value)
}

/// Waits until a socket has something to read.
pub fn wait_readable(socket: &Socket) {
    let mut entry = libc::pollfd { fd: socket.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: `entry` is one writable pollfd.
    checked(unsafe { libc::poll(&mut entry, 1, -1) }).expect("poll");
}

/// Moves the calling thread to a new, empty network namespace.
pub fn unshare_network() {
    // SAFETY: unshare touches no memory of ours.
    checked(unsafe { libc::unshare(libc::CLONE_NEWNET) }).expect("unshare");
}

/// Makes the calling thread alone a user without privileges, who may lock no memory.
pub fn forbid_locked_memory() {
    const NOBODY: libc::uid_t = 65534;
    let none = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `none` is readable.
    checked(unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &none) }).expect("setrlimit");
    // SAFETY: This takes three integers. Unlike the C library's, it changes no other thread.
    checked(unsafe { libc::syscall(libc::SYS_setresuid, NOBODY, NOBODY, NOBODY) }).expect("setuid");
}

/// Waits until all that was written is known to have arrived.
#[track_caller]
pub fn await_sent(socket: &Socket) {
    crate::fixture::eventually("the send to complete", || {
        query(socket, Query::Unsent).unwrap() == 0
    });
}
