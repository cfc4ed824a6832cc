//! Memory for direct placement, which a peer may change at any time.

use super::succeed;
use socket2::Socket;
use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::{io, ptr};

/// Zeroed pages.
pub struct Region(*mut [u8]);

// SAFETY: It is only ever copied to and from, by threads that take turns.
unsafe impl Send for Region {}
// SAFETY: As above.
unsafe impl Sync for Region {}

impl Region {
    pub fn new(length: usize) -> Region {
        Self::map_new(length, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1)
    }

    /// Pages that a forked child shares.
    pub fn shared(length: usize) -> Region {
        Self::map_new(length, libc::MAP_SHARED | libc::MAP_ANONYMOUS, -1)
    }

    /// A file's own pages.
    pub fn of_file(file: &File, length: usize) -> Region {
        Self::map_new(length, libc::MAP_SHARED, file.as_raw_fd())
    }

    fn map_new(length: usize, kind: i32, file: RawFd) -> Region {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: A new mapping at an address of the kernel's choice overlaps nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), length, access, kind, file, 0) };
        assert_ne!(start, libc::MAP_FAILED);
        Region(ptr::slice_from_raw_parts_mut(start.cast(), length))
    }

    pub fn whole(&self) -> Range<usize> {
        0..self.0.len()
    }

    pub fn part(&self, range: Range<usize>) -> *mut [u8] {
        assert!(range.end <= self.0.len());
        ptr::slice_from_raw_parts_mut(self.0.cast::<u8>().wrapping_add(range.start), range.len())
    }

    pub fn map(
        &self,
        socket: &Socket,
        range: Range<usize>,
        protection: i32,
        offset: i64,
    ) -> io::Result<i64> {
        // SAFETY: No reference to these pages outlasts a copy. Once they are unmapped, the module's
        // pins keep them from any other use.
        unsafe { sdp_iomap::iomap(socket, self.part(range), protection, offset) }
    }

    pub fn unmap(&self, socket: &Socket, range: Range<usize>) -> io::Result<()> {
        sdp_iomap::iounmap(socket, self.part(range))
    }

    /// Looks at a range that nobody is writing to.
    pub fn with<T>(&self, range: Range<usize>, look: impl FnOnce(&[u8]) -> T) -> T {
        // SAFETY: The range is mapped, and the tests take turns with it.
        look(unsafe { &*self.part(range) })
    }

    pub fn put(&self, at: usize, bytes: &[u8]) {
        let place = self.part(at..at + bytes.len());
        // SAFETY: The range is mapped and as long as the bytes, and the tests take turns with it.
        unsafe { place.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len()) };
    }

    pub fn forbid_writing(&self) {
        // SAFETY: The mapping is ours.
        succeed(unsafe { libc::mprotect(self.0.cast(), self.0.len(), libc::PROT_READ) });
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: The mapping is ours, and no borrow of it outlives `self`.
        unsafe { libc::munmap(self.0.cast(), self.0.len()) };
    }
}
