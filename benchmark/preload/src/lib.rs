//! Preloaded, this gives a program that asks for TCP sockets those of `$SDP_BENCH_FAMILY`, which
//! is `sdp` or `smc`. It touches no other call.

use std::env;
use std::ffi::c_int;

use libc::{AF_INET, AF_INET6, SOCK_CLOEXEC, SOCK_NONBLOCK, SOCK_STREAM};
use sdp_abi::{AF_INET6_SDP, AF_INET_SDP};

const AF_SMC: c_int = 43;
const SMCPROTO_SMC: c_int = 0;
const SMCPROTO_SMC6: c_int = 1;

/// Takes the place of the C library's `socket`.
#[no_mangle]
pub extern "C" fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
    let is_stream = kind & !(SOCK_CLOEXEC | SOCK_NONBLOCK) == SOCK_STREAM;
    let wanted = env::var("SDP_BENCH_FAMILY").ok().filter(|_| is_stream);
    let (family, protocol) = match (wanted.as_deref(), family) {
        (Some("sdp"), AF_INET) => (AF_INET_SDP, protocol),
        (Some("sdp"), AF_INET6) => (AF_INET6_SDP, protocol),
        (Some("smc"), AF_INET) => (AF_SMC, SMCPROTO_SMC),
        (Some("smc"), AF_INET6) => (AF_SMC, SMCPROTO_SMC6),
        _ => (family, protocol),
    };
    // SAFETY: This system call takes three integers, and touches no memory of ours.
    unsafe { libc::syscall(libc::SYS_socket, family, kind, protocol) as c_int }
}
