//! Preloaded, this asks for a move before about every other `send` and `recv` of a program.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::thread;
use std::time::Duration;

use sdp_abi::{SDP_MOVE, SDP_TRANSPORT_TCP, SDP_TRANSPORT_UPGRADED};

/// Often long enough for a move to RDMA, so that calls also meet its later stages.
const MAX_PAUSE_MS: u64 = 40;

fn stir(fd: c_int) {
    let to: c_int = match fastrand::u8(..6) {
        0 => SDP_TRANSPORT_TCP,
        1 | 2 => SDP_TRANSPORT_UPGRADED,
        _ => return,
    };
    let (value, length) = ((&raw const to).cast(), size_of_val(&to) as libc::socklen_t);
    // SAFETY: `value` is readable for `length` bytes. Any other kind of descriptor refuses it.
    let is_taken = unsafe { libc::setsockopt(fd, libc::IPPROTO_TCP, SDP_MOVE, value, length) } == 0;
    if is_taken && to == SDP_TRANSPORT_UPGRADED {
        thread::sleep(Duration::from_millis(fastrand::u64(..MAX_PAUSE_MS)));
    }
}

/// # Safety
///
/// As for the C library's.
#[no_mangle]
pub unsafe extern "C" fn send(fd: c_int, bytes: *const c_void, len: usize, flags: c_int) -> isize {
    stir(fd);
    // SAFETY: Without an address, this is `send`.
    unsafe { libc::sendto(fd, bytes, len, flags, null_mut(), 0) }
}

/// # Safety
///
/// As for the C library's.
#[no_mangle]
pub unsafe extern "C" fn recv(fd: c_int, bytes: *mut c_void, len: usize, flags: c_int) -> isize {
    stir(fd);
    // SAFETY: Without an address, this is `recv`.
    unsafe { libc::recvfrom(fd, bytes, len, flags, null_mut(), null_mut()) }
}
