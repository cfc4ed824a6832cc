//! The system calls of `sdp run` that have no safe wrapper elsewhere.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_long, c_uint, c_ulong, CStr};
use std::io::IoSliceMut;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::{fs, mem, ptr};

use libc::{seccomp_notif, seccomp_notif_resp, sock_filter, sock_fprog};
use nix::errno::Errno;
use nix::fcntl::{fcntl, FcntlArg};
use nix::sys::socket::{recvmsg, ControlMessageOwned, MsgFlags};
use nix::unistd::{ForkResult, Pid};
use nix::{cmsg_space, NixPath, Result};

const SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP: c_ulong = 1;

/// # Safety
///
/// `result` is that of a call which returns a new descriptor.
unsafe fn new_descriptor(result: c_long) -> Result<OwnedFd> {
    // SAFETY: It is open, and nothing else owns it.
    Errno::result(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

/// Returns the child's id to the parent alone.
pub fn fork() -> Result<Option<Pid>> {
    // SAFETY: `sdp` never starts a thread.
    Ok(match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Some(child),
        ForkResult::Child => None,
    })
}

/// Visits the descriptors that are open, until one visit fails.
pub fn each_descriptor<E>(
    visit: impl FnMut(BorrowedFd<'_>) -> std::result::Result<(), E>,
) -> std::result::Result<(), E> {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let numbers = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    // SAFETY: It has just been listed, and there is no other thread to close it.
    numbers.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) }).try_for_each(visit)
}

/// Closes every other descriptor above the standard three, and moves this one clear of those.
/// It is for a new child, which never returns to the owners of what it inherited.
pub fn keep_only(descriptor: OwnedFd) -> Result<OwnedFd> {
    let kept = fcntl(&descriptor, FcntlArg::F_DUPFD_CLOEXEC(3))?;
    let _ = descriptor.into_raw_fd();
    for (first, last) in [(3, kept as c_uint - 1), (kept as c_uint + 1, c_uint::MAX)] {
        if first <= last {
            // SAFETY: Nothing that will run again uses these descriptors.
            Errno::result(unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) })?;
        }
    }
    // SAFETY: `kept` is the copy that was made above.
    unsafe { new_descriptor(kept.into()) }
}

pub fn receive_descriptor(socket: BorrowedFd<'_>) -> Result<OwnedFd> {
    let (mut byte, mut space) = ([0], cmsg_space!(RawFd));
    let mut data = [IoSliceMut::new(&mut byte)];
    let message =
        recvmsg::<()>(socket.as_raw_fd(), &mut data, Some(&mut space), MsgFlags::empty())?;
    match message.cmsgs()?.next() {
        Some(ControlMessageOwned::ScmRights(fds)) if fds.len() == 1 => {
            // SAFETY: The kernel has just made this descriptor for us.
            unsafe { new_descriptor(fds[0].into()) }
        }
        _ => Err(Errno::EPIPE),
    }
}

pub fn has_attribute(path: &Path, name: &CStr) -> bool {
    // SAFETY: Both are C strings, and with a size of 0 nothing is written.
    let size =
        |path: &CStr| unsafe { libc::getxattr(path.as_ptr(), name.as_ptr(), ptr::null_mut(), 0) };
    path.with_nix_path(size).is_ok_and(|size| size > 0)
}

/// Lets a process that is not our ancestor look into us. Only Yama needs telling.
pub fn allow_tracer(pid: u32) {
    // SAFETY: This prctl touches no memory of ours.
    unsafe { libc::prctl(libc::PR_SET_PTRACER, c_ulong::from(pid), 0, 0, 0) };
}

/// Filters this process's calls, and returns the descriptor that its notices arrive on.
pub fn install_filter(filter: &[sock_filter]) -> Result<OwnedFd> {
    let program = sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut() };
    // Signals wait once we are at work on a call, and the program is not slowed as a sandbox is.
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER
        | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
        | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    let operation = libc::SECCOMP_SET_MODE_FILTER;
    // SAFETY: `program` describes `filter`, and the kernel only reads both.
    let result = unsafe { libc::syscall(libc::SYS_seccomp, operation, flags, &raw const program) };
    // SAFETY: With NEW_LISTENER, that call returns a new descriptor.
    unsafe { new_descriptor(result) }
}

/// Has the kernel hand the processor straight from caller to supervisor and back, if it can.
pub fn wake_synchronously(listener: BorrowedFd<'_>) {
    let (request, flag) = (libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP);
    // SAFETY: This request takes a number, and touches no memory of ours.
    unsafe { libc::ioctl(listener.as_raw_fd(), request, flag) };
}

pub fn receive_notice(listener: BorrowedFd<'_>) -> Result<seccomp_notif> {
    // SAFETY: It is made of integers.
    let mut notice: seccomp_notif = unsafe { mem::zeroed() };
    let request = libc::SECCOMP_IOCTL_NOTIF_RECV;
    // SAFETY: This request writes one `seccomp_notif`.
    Errno::result(unsafe { libc::ioctl(listener.as_raw_fd(), request, &raw mut notice) })?;
    Ok(notice)
}

/// Fails unless the call is still waiting for its answer.
pub fn confirm_waiting(listener: BorrowedFd<'_>, id: u64) -> Result<()> {
    let request = libc::SECCOMP_IOCTL_NOTIF_ID_VALID;
    // SAFETY: This request reads one `u64`.
    Errno::result(unsafe { libc::ioctl(listener.as_raw_fd(), request, &raw const id) }).map(drop)
}

/// Fails a call with an errno, or lets it go on.
pub fn answer(listener: BorrowedFd<'_>, id: u64, errno: Option<c_int>) -> Result<()> {
    let flags = if errno.is_none() { libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32 } else { 0 };
    let answer = seccomp_notif_resp { id, val: 0, error: -errno.unwrap_or(0), flags };
    let request = libc::SECCOMP_IOCTL_NOTIF_SEND;
    // SAFETY: This request reads one `seccomp_notif_resp`.
    Errno::result(unsafe { libc::ioctl(listener.as_raw_fd(), request, &raw const answer) })
        .map(drop)
}

/// A pidfd for one thread, which need not lead its process.
pub fn open_thread(thread: u32) -> Result<OwnedFd> {
    // SAFETY: pidfd_open touches no memory of ours.
    let result = unsafe { libc::syscall(libc::SYS_pidfd_open, thread, libc::PIDFD_THREAD) };
    // SAFETY: It returns a new descriptor.
    unsafe { new_descriptor(result) }
}

/// A copy of one of a thread's descriptors.
pub fn borrow_descriptor(thread: BorrowedFd<'_>, fd: RawFd) -> Result<OwnedFd> {
    // SAFETY: pidfd_getfd touches no memory of ours.
    let result = unsafe { libc::syscall(libc::SYS_pidfd_getfd, thread.as_raw_fd(), fd, 0) };
    // SAFETY: It returns a new descriptor.
    unsafe { new_descriptor(result) }
}
