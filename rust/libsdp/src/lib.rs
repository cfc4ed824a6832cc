//! `libsdp.so`: preloaded into a program, it asks for SDP on the program's own TCP sockets, and
//! makes its UDP sockets SDP's if a rule says so.
//!
//! It wraps three calls, and each ends in the real one on the same descriptor. The module does
//! the rest, so nothing here needs to follow a descriptor through `dup`, `fork` or `exec`.
//!
//! The wrappers may unwind, and own nothing while they call on, because a thread can be
//! cancelled in `connect()`.

mod sys;

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::{env, process};

use libc::{sockaddr, socklen_t};
use once_cell::race::OnceBox;
use sdp_abi::{AF_INET6_SDP, AF_INET_SDP};
use sdp_policy::{address, Log, Policy, Refusal, Settings};

/// The most descriptors that socket activation is believed to have passed.
const ACTIVATION_LIMIT: c_int = 1024;

#[used]
#[link_section = ".init_array"]
static CONSTRUCTOR: extern "C" fn() = start;

/// Reads the settings while the program still has its environment, its name, its root and its
/// privileges. It says nothing: the program may never make a socket.
extern "C" fn start() {
    sys::unnoticed(|| {
        sys::resolve_all();
        policy();
    });
    // Socket activation hands over sockets that listen already.
    let number = |name| env::var(name).ok()?.parse::<c_int>().ok();
    if number("LISTEN_PID") == process::id().try_into().ok() {
        for fd in 3..3 + number("LISTEN_FDS").unwrap_or(0).min(ACTIVATION_LIMIT) {
            if prepare(fd, |policy, log, socket| policy.adopt(log, socket)).is_err() {
                // No call is left to fail, and the mode forbids serving TCP.
                process::exit(125);
            }
        }
    }
}

/// Another library's constructor may get here before ours has run. No thread ever waits for
/// another, which might not exist after a `fork()`.
fn policy() -> &'static Policy {
    static POLICY: OnceBox<Policy> = OnceBox::new();
    POLICY.get_or_init(|| {
        let settings = Settings::load(|name| env::var_os(name).filter(|_| !sys::is_privileged()));
        Box::new(Policy::new(&settings, &sys::program_name()))
    })
}

fn log() -> Log<'static> {
    policy().log(process::id(), sys::borrow(libc::STDERR_FILENO))
}

/// Lets the policy at one of the program's descriptors.
fn prepare(
    fd: c_int,
    step: impl FnOnce(&Policy, &Log<'_>, BorrowedFd<'_>) -> Result<(), Refusal>,
) -> Result<(), Refusal> {
    sys::unnoticed(|| sys::borrow(fd).map_or(Ok(()), |socket| step(policy(), &log(), socket)))
}

/// Makes a datagram socket of SDP's. With `None` the program is to have UDP's after all.
fn datagram_socket(domain: c_int, kind: c_int, protocol: c_int) -> Option<c_int> {
    let family = if domain == libc::AF_INET { AF_INET_SDP } else { AF_INET6_SDP };
    let (fd, errno) = sys::attempt(|| sys::socket(family, kind, protocol));
    if fd >= 0 {
        return Some(fd);
    }
    if errno != libc::EAFNOSUPPORT {
        return Some(sys::fail(errno));
    }
    let outcome = sys::unnoticed(|| policy().lack_datagrams(&log()));
    outcome.err().map(|Refusal| sys::fail(Refusal::ERRNO))
}

/// `socket(2)`. It matters only under a datagram rule, and in the modes that forbid TCP.
#[no_mangle]
pub extern "C-unwind" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    let is = |wanted| {
        matches!(domain, libc::AF_INET | libc::AF_INET6)
            && kind & !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) == wanted
    };
    let is_udp = is(libc::SOCK_DGRAM) && matches!(protocol, 0 | libc::IPPROTO_UDP);
    if is_udp && sys::unnoticed(policy).moves_datagrams() {
        if let Some(result) = datagram_socket(domain, kind, protocol) {
            return result;
        }
    }
    let guarded = is(libc::SOCK_STREAM) && sys::unnoticed(policy).mode().forbids_tcp();
    if guarded && protocol == libc::IPPROTO_MPTCP {
        // MPTCP takes no upper-layer protocol. Told that there is none, programs use TCP.
        return sys::fail(Refusal::ERRNO);
    }
    let fd = sys::socket(domain, kind, protocol);
    if guarded && prepare(fd, |policy, log, socket| policy.guard(log, socket)).is_err() {
        // SAFETY: The program has not been given the descriptor.
        sys::unnoticed(|| unsafe { libc::close(fd) });
        return sys::fail(Refusal::ERRNO);
    }
    fd
}

/// `connect(2)`.
///
/// # Safety
///
/// No other thread unmaps `to` during the call. It need not be valid.
#[no_mangle]
pub unsafe extern "C-unwind" fn connect(fd: c_int, to: *const sockaddr, size: socklen_t) -> c_int {
    let mut buffer = [0; address::LENGTH];
    let head = &mut buffer[..address::LENGTH.min(size as usize)];
    let outcome = sys::unnoticed(|| {
        // SAFETY: The caller keeps the mapping as it is.
        let readable = unsafe { sys::copy_if_readable(to.cast(), head) };
        match address::parse(head).filter(|_| readable).zip(sys::borrow(fd)) {
            Some((to, socket)) if !policy().connect_quickly(socket) => {
                policy().connect(&log(), socket, to)
            }
            _ => Ok(()),
        }
    });
    if outcome.is_err() {
        return sys::fail(Refusal::ERRNO);
    }
    // SAFETY: These are the program's own arguments.
    unsafe { sys::connect(fd, to, size) }
}

/// `listen(2)`.
#[no_mangle]
pub extern "C-unwind" fn listen(fd: c_int, backlog: c_int) -> c_int {
    match prepare(fd, |policy, log, socket| policy.listen(log, socket)) {
        Ok(()) => sys::listen(fd, backlog),
        Err(Refusal) => sys::fail(Refusal::ERRNO),
    }
}
