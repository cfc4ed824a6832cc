//! The socket options through which the module is asked for SDP.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::{socklen_t, IPPROTO_TCP, TCP_ULP};
use nix::errno::Errno;
use sdp_abi::{SDP_MODE, SDP_MOVE, SDP_STATUS, ULP_NAME};
use sdp_abi::{SDP_TRANSPORT_TCP, SDP_TRANSPORT_UPGRADED};
use socket2::{Domain, Protocol, SockRef, Type};

/// Whether this is a TCP socket, as opposed to native SDP, MPTCP, raw IP or no socket at all.
pub fn is_tcp(socket: BorrowedFd<'_>) -> bool {
    let socket = SockRef::from(&socket);
    matches!(socket.protocol(), Ok(Some(Protocol::TCP)))
        && matches!(socket.domain(), Ok(Domain::IPV4 | Domain::IPV6))
        && matches!(socket.r#type(), Ok(Type::STREAM))
}

/// Gives a socket the upper-layer protocol, in auto mode. ENOENT means that there is no module.
pub fn attach(socket: BorrowedFd<'_>) -> Result<(), Errno> {
    set(socket, TCP_ULP, ULP_NAME.as_bytes())
}

/// One of `SDP_MODE_*`. It fails on a socket without the upper-layer protocol.
pub fn mode(socket: BorrowedFd<'_>) -> Result<c_int, Errno> {
    get(socket, SDP_MODE).map(|[mode]| mode)
}

pub fn set_mode(socket: BorrowedFd<'_>, mode: c_int) -> Result<(), Errno> {
    set(socket, SDP_MODE, &mode.to_ne_bytes())
}

/// Has a client in auto mode begin its move to RDMA, however little it carries.
pub fn ask_to_move(socket: BorrowedFd<'_>) -> Result<(), Errno> {
    set(socket, SDP_MOVE, &SDP_TRANSPORT_UPGRADED.to_ne_bytes())
}

/// Has a stream in auto mode begin its return to TCP.
pub fn ask_to_return(socket: BorrowedFd<'_>) -> Result<(), Errno> {
    set(socket, SDP_MOVE, &SDP_TRANSPORT_TCP.to_ne_bytes())
}

/// The bytes that a socket has received, by path.
#[derive(Clone, Copy)]
pub struct Received {
    pub tcp: u64,
    pub bcopy: u64,
    pub zcopy: u64,
}

pub fn received(socket: BorrowedFd<'_>) -> Result<Received, Errno> {
    let [_, _, tcp, _, bcopy, _, zcopy] = get::<u64, 7>(socket, SDP_STATUS)?;
    Ok(Received { tcp, bcopy, zcopy })
}

/// One of `SDP_REASON_*`.
pub fn reason(socket: BorrowedFd<'_>) -> Result<c_int, Errno> {
    get(socket, SDP_STATUS).map(|[_transport, reason]| reason)
}

fn set(socket: BorrowedFd<'_>, name: c_int, value: &[u8]) -> Result<(), Errno> {
    let (fd, length) = (socket.as_raw_fd(), value.len() as socklen_t);
    // SAFETY: `value` is readable for `length` bytes.
    let result = unsafe { libc::setsockopt(fd, IPPROTO_TCP, name, value.as_ptr().cast(), length) };
    Errno::result(result).map(drop)
}

/// An integer, for which any bits are a value.
trait Word: Copy + Default {}
impl Word for c_int {}
impl Word for u64 {}

/// The first `N` words of an option.
fn get<W: Word, const N: usize>(socket: BorrowedFd<'_>, name: c_int) -> Result<[W; N], Errno> {
    let mut value = [W::default(); N];
    let (fd, mut length) = (socket.as_raw_fd(), size_of_val(&value) as socklen_t);
    let pointer = value.as_mut_ptr().cast();
    // SAFETY: `pointer` is writable for `length` bytes.
    Errno::result(unsafe { libc::getsockopt(fd, IPPROTO_TCP, name, pointer, &mut length) })?;
    Ok(value)
}
