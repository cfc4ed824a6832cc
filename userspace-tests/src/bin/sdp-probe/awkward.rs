//! Calls that a careless wrapper would get wrong. What this prints must not depend on one.

use std::ffi::{c_int, c_void};
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::net::UnixListener;
use std::{fs, io, mem, ptr};

use libc::{pthread_attr_t, pthread_t, sockaddr, socklen_t};
use nix::errno::Errno;
use socket2::{Domain, SockAddr, Socket, Type};

const PAGE: usize = 4096;

// A cancelled thread unwinds through these.
extern "C-unwind" {
    fn connect(fd: c_int, to: *const sockaddr, size: socklen_t) -> c_int;
    fn pthread_cancel(thread: pthread_t) -> c_int;
    fn pthread_create(
        thread: *mut pthread_t,
        attributes: *const pthread_attr_t,
        body: extern "C-unwind" fn(*mut c_void) -> *mut c_void,
        argument: *mut c_void,
    ) -> c_int;
}

fn tcp() -> c_int {
    Socket::new(Domain::IPV4, Type::STREAM, None).unwrap().into_raw_fd()
}

/// Shows `errno` after a success too, which must leave it alone.
fn show(what: &str, call: impl FnOnce() -> c_int) {
    Errno::EDOM.set();
    let (result, errno) = (call(), Errno::last());
    println!("{what}: {result} {errno}");
}

fn try_connect(what: &str, fd: c_int, to: *const u8, size: socklen_t) {
    // SAFETY: The kernel checks the pointer, and only reads through it.
    show(what, || unsafe { connect(fd, to.cast(), size) });
}

fn try_listen(what: &str, fd: c_int) {
    // SAFETY: listen touches no memory of ours.
    show(what, || unsafe { libc::listen(fd, 1) });
}

pub fn run() -> io::Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = SockAddr::from(listener.local_addr()?);
    let (to, size) = (address.as_ptr().cast::<u8>(), address.len());
    let (fd, udp) = (tcp(), UdpSocket::bind("127.0.0.1:0")?);
    let path = format!("/tmp/awkward-{}", std::process::id());
    let unix = UnixListener::bind(&path)?;
    fs::remove_file(path)?;

    try_connect("null", fd, ptr::null(), size);
    try_connect("unmapped", fd, ptr::dangling(), size);
    try_connect("half mapped", fd, end_of_a_page().wrapping_sub(8), size);
    try_connect("empty", fd, to, 0);
    try_connect("short", fd, to, 8);
    try_connect("huge", fd, to, socklen_t::MAX);
    try_connect("closed", 999, to, size);
    try_connect("negative", -1, to, size);
    try_connect("no socket", 1, to, size);
    try_connect("udp", udp.as_raw_fd(), to, size);
    try_connect("listener", listener.as_raw_fd(), to, size);
    try_connect("good", fd, to, size);
    try_connect("again", fd, to, size);
    try_listen("listen connected", fd);
    try_listen("listen again", listener.as_raw_fd());
    try_listen("listen unbound", tcp());
    try_listen("listen udp", udp.as_raw_fd());
    try_listen("listen unix", unix.as_raw_fd());
    try_listen("listen negative", -1);
    println!("cancelled: {}", cancelled_in_connect(listener.local_addr()?));
    println!("descriptors: {}", fs::read_dir("/proc/self/fd")?.count());
    Ok(())
}

/// The first byte of an unreadable page that follows a readable one.
fn end_of_a_page() -> *const u8 {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: A new mapping replaces nothing.
    let pages = unsafe { libc::mmap(ptr::null_mut(), 2 * PAGE, libc::PROT_READ, flags, -1, 0) };
    let second = pages.wrapping_byte_add(PAGE);
    // SAFETY: That page is ours, and nothing refers to it.
    assert_eq!(unsafe { libc::mprotect(second, PAGE, libc::PROT_NONE) }, 0);
    second.cast()
}

fn cancelled_in_connect(address: SocketAddr) -> bool {
    struct Call(c_int, SockAddr);
    extern "C-unwind" fn body(call: *mut c_void) -> *mut c_void {
        // SAFETY: It is the `Call` below, which outlives this thread.
        let Call(fd, to) = unsafe { &*call.cast() };
        // SAFETY: pthread_self has no preconditions.
        let this = unsafe { libc::pthread_self() };
        // SAFETY: No frame of this thread has anything to drop.
        unsafe { pthread_cancel(this) };
        // SAFETY: `to` is readable for its length.
        unsafe { connect(*fd, to.as_ptr().cast(), to.len()) };
        ptr::null_mut()
    }
    let mut call = Call(tcp(), address.into());
    let (mut thread, mut result) = (mem::MaybeUninit::uninit(), ptr::null_mut());
    let argument = (&raw mut call).cast();
    // SAFETY: `thread` is writable, and `call` lives until the thread has been joined.
    assert_eq!(unsafe { pthread_create(thread.as_mut_ptr(), ptr::null(), body, argument) }, 0);
    // SAFETY: That call has succeeded.
    let thread = unsafe { thread.assume_init() };
    // SAFETY: The thread is joinable, and `result` is writable.
    assert_eq!(unsafe { libc::pthread_join(thread, &mut result) }, 0);
    !result.is_null()
}
