//! Preloaded, this changes the family of a program's IPv4 stream sockets to `$SDP_FAMILY`.
//!
//! It lets `rstream`, which knows only TCP and rsockets, measure SDP too. It touches no other call.

use std::ffi::c_int;

/// Takes the place of the C library's `socket`.
#[no_mangle]
pub extern "C" fn socket(mut family: c_int, kind: c_int, protocol: c_int) -> c_int {
    let bare_kind = kind & !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
    if family == libc::AF_INET && bare_kind == libc::SOCK_STREAM {
        let wanted = std::env::var("SDP_FAMILY").ok().and_then(|number| number.parse().ok());
        family = wanted.unwrap_or(family);
    }
    // SAFETY: This system call takes three integers, and touches no memory of ours.
    unsafe { libc::syscall(libc::SYS_socket, family, kind, protocol) as c_int }
}
