//! The C library underneath us: the calls that we wrap, and the state that we must not disturb.

use std::ffi::{c_char, c_int, c_void, CStr, CString};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::{io, mem, ptr};

use libc::{sockaddr, socklen_t};

const PTHREAD_CANCEL_DISABLE: c_int = 1;

extern "C" {
    static program_invocation_name: *const c_char;
    fn pthread_setcancelstate(state: c_int, former: *mut c_int) -> c_int;
}

/// The definition of a function that ours hides.
struct Next(&'static CStr, AtomicPtr<c_void>);

static SOCKET: Next = Next::new(c"socket");
static CONNECT: Next = Next::new(c"connect");
static LISTEN: Next = Next::new(c"listen");

impl Next {
    const fn new(name: &'static CStr) -> Self {
        Self(name, AtomicPtr::new(ptr::null_mut()))
    }

    fn address(&self) -> *mut c_void {
        if self.1.load(Relaxed).is_null() {
            // SAFETY: The name is a C string.
            self.1.store(unsafe { libc::dlsym(libc::RTLD_NEXT, self.0.as_ptr()) }, Relaxed);
        }
        self.1.load(Relaxed)
    }
}

/// Looks up the real calls now, since `dlsym` is not safe wherever they are.
pub fn resolve_all() {
    for next in [&SOCKET, &CONNECT, &LISTEN] {
        next.address();
    }
}

pub fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    type Socket = extern "C-unwind" fn(c_int, c_int, c_int) -> c_int;
    // SAFETY: This is the type of `socket`, and null is `None`.
    let next = unsafe { mem::transmute::<*mut c_void, Option<Socket>>(SOCKET.address()) };
    next.map_or_else(|| fail(libc::ENOSYS), |next| next(domain, kind, protocol))
}

/// # Safety
///
/// As for the `connect` of whichever library comes next.
pub unsafe fn connect(fd: c_int, to: *const sockaddr, size: socklen_t) -> c_int {
    type Connect = unsafe extern "C-unwind" fn(c_int, *const sockaddr, socklen_t) -> c_int;
    // SAFETY: This is the type of `connect`, and null is `None`.
    match unsafe { mem::transmute::<*mut c_void, Option<Connect>>(CONNECT.address()) } {
        // SAFETY: The caller's promise.
        Some(next) => unsafe { next(fd, to, size) },
        None => fail(libc::ENOSYS),
    }
}

pub fn listen(fd: c_int, backlog: c_int) -> c_int {
    type Listen = extern "C-unwind" fn(c_int, c_int) -> c_int;
    // SAFETY: This is the type of `listen`, and null is `None`.
    let next = unsafe { mem::transmute::<*mut c_void, Option<Listen>>(LISTEN.address()) };
    next.map_or_else(|| fail(libc::ENOSYS), |next| next(fd, backlog))
}

fn errno() -> c_int {
    io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

/// Sets `errno`, and returns what a failed call does.
pub fn fail(errno: c_int) -> c_int {
    // SAFETY: It only returns an address.
    let location = unsafe { libc::__errno_location() };
    // SAFETY: That is this thread's `errno`, which lives as long as the thread.
    unsafe { location.write(errno) };
    -1
}

/// Makes a call whose failure the program need not see. Returns its result and its `errno`.
pub fn attempt(call: impl FnOnce() -> c_int) -> (c_int, c_int) {
    unnoticed(|| (call(), errno()))
}

/// Does our own work without changing `errno`, and without being cancelled half way.
pub fn unnoticed<T>(work: impl FnOnce() -> T) -> T {
    let (errno, mut state) = (errno(), 0);
    // SAFETY: `state` is writable.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state) };
    let result = work();
    // SAFETY: As above, and the state is one that the same call returned.
    unsafe { pthread_setcancelstate(state, &mut state) };
    fail(errno);
    result
}

/// One of the program's descriptors, for the length of one of its calls.
pub fn borrow<'a>(fd: c_int) -> Option<BorrowedFd<'a>> {
    // SAFETY: It is not -1. We never close it, and if it is not open our calls fail with EBADF.
    (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) })
}

/// Whether the program has privileges that whoever set its environment lacks.
pub fn is_privileged() -> bool {
    // SAFETY: getauxval touches no memory of ours.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

/// The program's `argv[0]`.
pub fn program_name() -> CString {
    // SAFETY: The C library sets it before any constructor that could call us.
    let name = unsafe { program_invocation_name };
    if name.is_null() {
        return CString::default();
    }
    // SAFETY: It points to a C string.
    unsafe { CStr::from_ptr(name) }.into()
}

/// Fills a buffer of between 8 bytes and a page, unless `source` is a bad pointer: that must give
/// the program EFAULT, not a crash.
///
/// # Safety
///
/// No other thread unmaps `source` during the call.
pub unsafe fn copy_if_readable(source: *const u8, buffer: &mut [u8]) -> bool {
    const PROBE: usize = 8;
    const SMALLEST_PAGE: usize = 4096;
    // The kernel reads a signal mask before it looks at what to do with it, and every sandbox
    // allows this call.
    let readable = |offset| {
        let (at, none) = (source.wrapping_add(offset), ptr::null_mut::<c_void>());
        // SAFETY: With an unknown operation the call changes and writes nothing.
        unsafe { libc::syscall(libc::SYS_rt_sigprocmask, -1, at, none, PROBE) };
        !at.is_null() && errno() != libc::EFAULT
    };
    let in_one_page = source.addr() % SMALLEST_PAGE + buffer.len() <= SMALLEST_PAGE;
    // An address on the caller's stack often shares a page with the buffer, and needs no call.
    let is_near = source.addr() / SMALLEST_PAGE == buffer.as_ptr().addr() / SMALLEST_PAGE;
    let Some(last) = buffer.len().checked_sub(PROBE) else { return false };
    // Only a stale pointer into the stack can do that.
    let overlaps = source.addr().abs_diff(buffer.as_ptr().addr()) < buffer.len();
    if overlaps || !((is_near || readable(0)) && (in_one_page || readable(last))) {
        return false;
    }
    // SAFETY: The source touches at most two pages, and both are readable, and it is clear of `buffer`.
    unsafe { ptr::copy_nonoverlapping(source, buffer.as_mut_ptr(), buffer.len()) };
    true
}
