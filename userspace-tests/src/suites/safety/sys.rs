//! The system calls of this suite that no library has.

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use io_uring::{cqueue, opcode, squeue, types, IoUring};
use nix::errno::Errno;
use socket2::Socket;

use crate::testbed::sys::{Region, PAGE};

fn address(region: &Region) -> u64 {
    region.part(region.whole()).cast::<u8>().expose_provenance() as u64
}

/// Ways in which a program can put other pages at a range of addresses.
#[derive(Clone, Copy, Debug)]
pub enum Remap {
    Discard,
    MapOver,
}

impl Remap {
    pub const ALL: [Self; 2] = [Self::Discard, Self::MapOver];

    /// The region then reads as zeros.
    pub fn apply(self, region: &Region) {
        self.apply_to(region, region.whole());
    }

    /// The same for some of its pages.
    pub fn apply_to(self, region: &Region, range: Range<usize>) {
        let whole = region.part(range);
        let (access, kind) = (
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED,
        );
        assert!(match self {
            // SAFETY: The range stays mapped, and there is no reference to it.
            Self::Discard =>
                (unsafe { libc::madvise(whole.cast(), whole.len(), libc::MADV_DONTNEED) }) == 0,
            // SAFETY: As above.
            Self::MapOver =>
                (unsafe { libc::mmap(whole.cast(), whole.len(), access, kind, -1, 0) })
                    == whole.cast(),
        });
    }
}

/// A protection key, which allows everything at first.
pub struct ProtectionKey(libc::c_long);

impl ProtectionKey {
    pub fn on(region: &Region, range: Range<usize>) -> Self {
        let (part, access) = (region.part(range), libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: It takes no pointer.
        let key = Errno::result(unsafe { libc::syscall(libc::SYS_pkey_alloc, 0, 0) }).unwrap();
        let (start, len) = (part.cast::<u8>(), part.len());
        // SAFETY: The range is mapped, and keeps its protection.
        Errno::result(unsafe { libc::syscall(libc::SYS_pkey_mprotect, start, len, access, key) })
            .unwrap();
        Self(key)
    }

    /// Gives the calling thread all access, or none.
    pub fn allow(&self, is_allowed: bool) {
        const PKEY_DISABLE_ACCESS: u32 = 1;
        let rights = if is_allowed { 0 } else { PKEY_DISABLE_ACCESS };
        extern "C" {
            fn pkey_set(key: i32, rights: u32) -> i32;
        }
        // SAFETY: The test does not touch the pages while it may not.
        assert_eq!(unsafe { pkey_set(self.0 as i32, rights) }, 0);
    }
}

/// One call, into a part of a region.
pub fn receive(socket: &Socket, region: &Region, range: Range<usize>) -> io::Result<usize> {
    let part = region.part(range);
    // SAFETY: The range is mapped, and the test does not look at it until this returns.
    let count = unsafe { libc::recv(socket.as_raw_fd(), part.cast(), part.len(), 0) };
    Ok(Errno::result(count)? as usize)
}

/// Fills a region, which may be remapped meanwhile.
pub fn receive_all(socket: &Socket, region: &Region) {
    let mut left = region.whole();
    while !left.is_empty() {
        let count = receive(socket, region, left.clone()).unwrap();
        assert!(count > 0, "the stream has ended");
        left.start += count;
    }
}

/// A ring with a zero-copy receive queue that needs no device.
pub struct ZeroCopyReceiver(IoUring<squeue::Entry, cqueue::Entry32>);

impl ZeroCopyReceiver {
    pub fn new() -> Self {
        const IORING_REGISTER_ZCRX_IFQ: u32 = 32;
        const ZCRX_REG_NODEV: u64 = 2;
        const AREA: usize = 16 * PAGE;
        let ring = IoUring::builder().setup_single_issuer().setup_defer_taskrun().build(8).unwrap();
        let mut area = [address(Box::leak(Box::new(Region::new(AREA)))), AREA as u64, 0, 0, 0, 0];
        let mut refills = [0, PAGE as u64, 0, 0, 0, 0, 0, 0];
        let mut queue = [0_u64; 12];
        queue[1] = 16 | (ZCRX_REG_NODEV << 32);
        queue[2] = (&raw mut area).expose_provenance() as u64;
        queue[3] = (&raw mut refills).expose_provenance() as u64;
        // SAFETY: The three arrays have the sizes of the kernel's structures, and the area is never freed.
        let status = unsafe {
            libc::syscall(
                libc::SYS_io_uring_register,
                ring.as_raw_fd(),
                IORING_REGISTER_ZCRX_IFQ,
                &raw mut queue,
                1,
            )
        };
        Errno::result(status).unwrap();
        Self(ring)
    }

    /// Takes so many bytes, and returns how many came.
    pub fn receive(&mut self, socket: &Socket, length: u32) -> io::Result<usize> {
        let entry = opcode::RecvZc::new(types::Fd(socket.as_raw_fd()), length).build();
        // SAFETY: The entry refers to no memory.
        unsafe { self.0.submission().push(&entry) }.unwrap();
        let mut total = 0;
        loop {
            self.0.submit_and_wait(1)?;
            let done = self.0.completion().next().unwrap();
            total += usize::try_from(done.result())
                .map_err(|_| io::Error::from_raw_os_error(-done.result()))?;
            if !cqueue::more(done.flags()) {
                return Ok(total);
            }
        }
    }
}
