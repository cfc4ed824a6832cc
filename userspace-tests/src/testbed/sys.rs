//! The system calls of the testbed that the standard library lacks.

pub mod wild;

use nix::sched::{unshare, CloneFlags};
use nix::sys::pthread::pthread_kill;
use nix::sys::signal::{sigaction, SaFlags, SigAction, SigHandler, SigSet, Signal};
use socket2::Socket;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::thread::JoinHandleExt;
use std::thread::{self, JoinHandle};
use std::{io, ptr, slice};

pub const PAGE: usize = 4096;

fn checked(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

#[track_caller]
fn succeed(result: libc::c_int) {
    checked(result as isize).unwrap();
}

/// A new network namespace, which lasts while the file or a socket refers to it.
pub fn new_namespace() -> File {
    let make = || {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        File::open("/proc/thread-self/ns/net").unwrap()
    };
    thread::spawn(make).join().unwrap()
}

/// Sends a thread a signal whose handler does nothing, and does not restart calls.
pub fn interrupt<T>(thread: &JoinHandle<T>) {
    extern "C" fn ignore(_: libc::c_int) {}
    let action = SigAction::new(SigHandler::Handler(ignore), SaFlags::empty(), SigSet::empty());
    // SAFETY: The handler does nothing.
    unsafe { sigaction(Signal::SIGUSR1, &action) }.unwrap();
    // The thread may have ended.
    let _ = pthread_kill(thread.as_pthread_t(), Signal::SIGUSR1);
}

/// Makes the calling thread, and the threads that it starts, an ordinary user for good.
pub fn become_user(uid: u32) {
    // SAFETY: setuid touches no memory. The C library's wrapper would change every thread.
    checked(unsafe { libc::syscall(libc::SYS_setuid, uid) } as isize).unwrap();
}

/// Pages of memory, with one in the middle that cannot be touched.
pub struct Holed {
    start: *mut u8,
    length: usize,
    hole: usize,
}

impl Holed {
    /// Copies `content`, and makes the page at offset `hole` inaccessible.
    pub fn new(content: &[u8], hole: usize) -> Holed {
        let length = content.len();
        assert!(hole + PAGE <= length);
        let (access, kind) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: A new mapping at an address of the kernel's choice overlaps nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), length, access, kind, -1, 0) };
        assert_ne!(start, libc::MAP_FAILED);
        // SAFETY: The mapping is writable and as long as `content`, and new.
        unsafe { ptr::copy_nonoverlapping(content.as_ptr(), start.cast(), length) };
        // Unmapping the page would let another thread's mapping take its place.
        // SAFETY: The page is inside the mapping, to which there is no reference.
        succeed(unsafe { libc::mprotect(start.wrapping_byte_add(hole), PAGE, libc::PROT_NONE) });
        Holed { start: start.cast(), length, hole }
    }

    pub fn send(&self, socket: &Socket) -> io::Result<usize> {
        // SAFETY: The kernel reads only the mapping.
        checked(unsafe { libc::send(socket.as_raw_fd(), self.start.cast(), self.length, 0) })
    }

    pub fn receive(&mut self, socket: &Socket) -> io::Result<usize> {
        // SAFETY: The kernel writes only the mapping, which is borrowed exclusively.
        checked(unsafe { libc::recv(socket.as_raw_fd(), self.start.cast(), self.length, 0) })
    }

    pub fn before_hole(&self) -> &[u8] {
        // SAFETY: These bytes are mapped and readable, and change only through `&mut self`.
        unsafe { slice::from_raw_parts(self.start, self.hole) }
    }
}

impl Drop for Holed {
    fn drop(&mut self) {
        // SAFETY: The mapping is ours, and no borrow of it outlives `self`.
        unsafe { libc::munmap(self.start.cast(), self.length) };
    }
}
