//! The system calls of the testbed that the standard library lacks.

mod region;
mod stall;
pub mod wild;

pub use region::Region;
pub use stall::Stall;

use io_uring::{cqueue, squeue, IoUring};
use nix::sched::{unshare, CloneFlags};
use nix::sys::pthread::pthread_kill;
use nix::sys::signal::{
    sigaction, SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, Signal,
};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;
use socket2::Socket;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::thread::JoinHandleExt;
use std::thread::{self, JoinHandle};
use std::time::Duration;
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

/// Gives SIGUSR1 a handler that does nothing, and does not restart calls.
fn catch_signals() {
    extern "C" fn ignore(_: libc::c_int) {}
    let action = SigAction::new(SigHandler::Handler(ignore), SaFlags::empty(), SigSet::empty());
    // SAFETY: The handler does nothing.
    unsafe { sigaction(Signal::SIGUSR1, &action) }.unwrap();
}

/// Sends a thread such a signal.
pub fn interrupt<T>(thread: &JoinHandle<T>) {
    catch_signals();
    // The thread may have ended.
    let _ = pthread_kill(thread.as_pthread_t(), Signal::SIGUSR1);
}

/// Sends a thread one in each interval, until the timer is dropped.
pub fn interval_timer(thread_id: libc::pid_t, interval: Duration) -> Timer {
    catch_signals();
    let event = SigEvent::new(SigevNotify::SigevThreadId {
        signal: Signal::SIGUSR1,
        thread_id,
        si_value: 0,
    });
    let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, event).unwrap();
    timer.set(Expiration::Interval(interval.into()), TimerSetTimeFlags::empty()).unwrap();
    timer
}

/// Runs `work` in a forked child, which must succeed.
pub fn in_child(work: impl FnOnce()) {
    let Some(child) = crate::fixture::sys::fork_session().unwrap() else {
        work();
        // SAFETY: The child ends here, and leaves its parent's cleaning up alone.
        unsafe { libc::_exit(0) };
    };
    let child = nix::unistd::Pid::from_raw(child);
    assert_eq!(
        nix::sys::wait::waitpid(child, None),
        Ok(nix::sys::wait::WaitStatus::Exited(child, 0))
    );
}

/// Makes a region the ring's fixed buffer 0.
pub fn register_buffer(ring: &IoUring, region: &Region) {
    let whole = region.part(region.whole());
    let buffer = libc::iovec { iov_base: whole.cast(), iov_len: whole.len() };
    // SAFETY: The kernel pins the pages, and the tests only send from them.
    unsafe { ring.submitter().register_buffers(&[buffer]) }.unwrap();
}

/// Submits a send, if there is one, and returns the next completion.
pub fn submit_and_wait(ring: &mut IoUring, send: Option<squeue::Entry>) -> cqueue::Entry {
    if let Some(send) = send {
        // SAFETY: A send only reads, and the kernel checks its addresses.
        unsafe { ring.submission().push(&send) }.unwrap();
    }
    ring.submit_and_wait(1).unwrap();
    ring.completion().next().unwrap()
}

/// `sdp_iowrite` to offset 0, from an address at which there is nothing.
pub fn iowrite_from_nowhere(socket: &Socket, length: usize) -> io::Result<usize> {
    let range: [u64; 4] = [0, PAGE as u64, length as u64, 0];
    // SAFETY: The argument has the layout of a `struct sdp_iorange`, and this command only reads.
    checked(
        unsafe { libc::ioctl(socket.as_raw_fd(), crate::abi::SDP_IOC_WRITE as _, &range) } as isize
    )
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
