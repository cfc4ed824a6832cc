//! The debug kernel's fault injection, for one thread and for the kernel's workers.

use super::set;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixDatagram;

const DEBUGFS: &str = "/sys/kernel/debug";

/// Lets every kind of allocation fail, and keeps the injector itself out of the kernel's log.
pub fn prepare() {
    for kind in ["failslab", "fail_page_alloc", "fail_usercopy"] {
        set(&format!("{DEBUGFS}/{kind}/verbose"), 0);
    }
    set(&format!("{DEBUGFS}/failslab/ignore-gfp-wait"), "N");
    set(&format!("{DEBUGFS}/fail_page_alloc/ignore-gfp-wait"), "N");
    set(&format!("{DEBUGFS}/fail_page_alloc/ignore-gfp-highmem"), "N");
    set(&format!("{DEBUGFS}/fail_page_alloc/min-order"), 0);
}

/// Runs `action` with the calling thread's `nth` allocation or user copy failing. Also says whether
/// it got that far.
pub fn fail_nth<T>(nth: usize, action: impl FnOnce() -> T) -> (T, bool) {
    let file = File::options().read(true).write(true).open("/proc/thread-self/fail-nth").unwrap();
    file.write_at(nth.to_string().as_bytes(), 0).unwrap();
    let result = action();
    // Reading and disarming copy too, so the fault may strike them instead. It strikes only once.
    let mut left = [0; 16];
    let struck = file.read_at(&mut left, 0).is_ok() && left[0] == b'0';
    file.write_at(b"0", 0).or_else(|_| file.write_at(b"0", 0)).unwrap();
    (result, struck)
}

/// Checks that a fault fails a call, and that none is claimed where there is nothing to strike.
pub fn assert_fail_nth_works() {
    let (socket, struck) = fail_nth(1, UnixDatagram::unbound);
    assert!(struck && socket.is_err(), "the fault had no effect");
    assert!(!fail_nth(1, || ()).1, "the injector strikes itself");
}

/// An allocator in which the kernel's workers can be made to fail.
#[derive(Clone, Copy, Debug)]
pub enum Allocator {
    /// kmalloc's caches, which leaves out most of what a packet needs.
    Slab,
    Pages,
}

/// Failures in the kernel's workers, which run the module's work items and the RDMA core's.
pub struct Workers(&'static str);

/// More than any test allocates.
const PLENTY: usize = 1 << 30;

impl Workers {
    pub fn mark(allocator: Allocator) -> Workers {
        prepare();
        let workers = Workers(match allocator {
            Allocator::Slab => "failslab",
            Allocator::Pages => "fail_page_alloc",
        });
        workers.select(true);
        workers
    }

    fn select(&self, on: bool) {
        let flag = u8::from(on).to_string();
        self.set("task-filter", &flag);
        // A new worker inherits the mark of kthreadd, which comes first.
        for task in fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path()) {
            let name = fs::read_to_string(task.join("comm")).unwrap_or_default();
            if name.starts_with("kworker/") || name.starts_with("kthreadd") {
                // It may have ended since.
                let _ = fs::write(task.join("make-it-fail"), &flag);
            }
        }
        if self.0 == "failslab" {
            self.set("cache-filter", &flag);
            for cache in fs::read_dir("/sys/kernel/slab").unwrap().flatten() {
                if cache.file_name().to_string_lossy().starts_with("kmalloc-") {
                    fs::write(cache.path().join("failslab"), &flag).unwrap();
                }
            }
        }
    }

    fn set(&self, name: &str, value: impl ToString) {
        set(&format!("{DEBUGFS}/{}/{name}", self.0), value);
    }

    fn get(&self, name: &str) -> usize {
        fs::read_to_string(format!("{DEBUGFS}/{}/{name}", self.0)).unwrap().trim().parse().unwrap()
    }

    /// Runs `action`, and fails the allocation that takes the workers' total to `amount` bytes or
    /// pages. Returns the total before that allocation, and whether there was one.
    ///
    /// With that total as the next `amount`, the allocation before it fails.
    pub fn fail_at(&self, amount: usize, action: impl FnOnce()) -> (usize, bool) {
        self.set("space", amount);
        self.set("times", 1);
        self.set("probability", 100);
        action();
        self.set("probability", 0);
        (amount - self.get("space"), self.get("times") == 0)
    }

    /// How much the workers allocate during `action`.
    pub fn measure(&self, action: impl FnOnce()) -> usize {
        self.fail_at(PLENTY, action).0
    }

    /// Fails this share of the allocations, until dropped.
    pub fn fail_randomly(&self, percent: u32) {
        self.set("space", 0);
        self.set("times", PLENTY);
        self.set("probability", percent);
    }

    /// How many allocations have failed since [`Self::fail_randomly`].
    pub fn failures(&self) -> usize {
        PLENTY - self.get("times")
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.set("probability", 0);
        self.select(false);
    }
}
