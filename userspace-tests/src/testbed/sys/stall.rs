//! Calls that stall in a page fault.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::errno::Errno;

use super::{Region, PAGE};

/// A page on which every access waits until this is dropped.
pub struct Stall {
    handler: OwnedFd,
    page: &'static Region,
}

impl Default for Stall {
    fn default() -> Self {
        Self::new()
    }
}

impl Stall {
    pub fn new() -> Self {
        const UFFDIO_API: u64 = 0xc018_aa3f;
        const UFFDIO_REGISTER: u64 = 0xc020_aa00;
        const MISSING: u64 = 1;
        // SAFETY: It takes no pointer.
        let handler = Errno::result(unsafe { libc::syscall(libc::SYS_userfaultfd, 0) }).unwrap();
        // SAFETY: The kernel has just opened it for us.
        let handler = unsafe { OwnedFd::from_raw_fd(handler as i32) };
        let page = &*Box::leak(Box::new(Region::new(PAGE)));
        let start = page.part(page.whole()).cast::<u8>().expose_provenance() as u64;
        let (api, range) = ([0xaa, 0, 0, 0], [start, PAGE as u64, MISSING, 0]);
        for (request, mut argument) in [(UFFDIO_API, api), (UFFDIO_REGISTER, range)] {
            // SAFETY: The argument is at least as large as the request's structure.
            Errno::result(unsafe { libc::ioctl(handler.as_raw_fd(), request, &raw mut argument) })
                .unwrap();
        }
        Self { handler, page }
    }

    /// A call that sends a byte of the page.
    pub fn sender(&self, flags: i32) -> impl Fn(&dyn AsRawFd) -> io::Result<()> + Copy + Send {
        let page = self.page;
        move |socket| {
            // SAFETY: The page is never unmapped.
            let sent = unsafe { libc::send(socket.as_raw_fd(), page.part(0..1).cast(), 1, flags) };
            Ok(Errno::result(sent).map(drop)?)
        }
    }

    /// A call that takes a socket's IP options from the page, which it does with the socket locked.
    pub fn setter(&self) -> impl Fn(&dyn AsRawFd) -> io::Result<()> + Copy + Send {
        let page = self.page;
        move |socket| {
            let (socket, value) = (socket.as_raw_fd(), page.part(0..4).cast());
            // SAFETY: The page is never unmapped.
            let status =
                unsafe { libc::setsockopt(socket, libc::SOL_IP, libc::IP_OPTIONS, value, 4) };
            Ok(Errno::result(status).map(drop)?)
        }
    }

    /// How many threads wait for the page.
    pub fn waiters(&self) -> usize {
        let path = format!("/proc/self/fdinfo/{}", self.handler.as_raw_fd());
        crate::testbed::figure(&path, "total:") as usize
    }
}
