//! Measures kernel memory: the whole machine's, and what is charged to a control group.

use super::{figure, set};
use std::{fs, process};

const PAGE: i64 = 4096;
const CGROUPS: &str = "/sys/fs/cgroup";

/// Bytes that are neither free, nor a file's, nor a program's. This sees every allocator, and so
/// what the RDMA drivers take for a queue pair.
pub fn kernel_memory() -> i64 {
    set("/proc/sys/vm/stat_refresh", 1);
    let kib = |label| figure("/proc/meminfo", label);
    // Each processor keeps some free pages to itself.
    let zones = fs::read_to_string("/proc/zoneinfo").unwrap();
    let kept = zones.lines().filter_map(|line| line.trim().strip_prefix("count:"));
    let kept: i64 = kept.map(|pages| pages.trim().parse::<i64>().unwrap()).sum();
    (kib("MemTotal:") - kib("MemFree:") - kib("Cached:") - kib("AnonPages:")) * 1024 - kept * PAGE
}

/// A control group, which the calling process leaves when it is dropped.
pub struct Cgroup(String);

impl Cgroup {
    #[expect(clippy::new_without_default)]
    pub fn new() -> Cgroup {
        set(&format!("{CGROUPS}/cgroup.subtree_control"), "+memory");
        let path = format!("{CGROUPS}/sdp-test-{}", process::id());
        fs::create_dir(&path).unwrap();
        Cgroup(path)
    }

    /// A new one, with the calling process in it.
    pub fn enter() -> Cgroup {
        let group = Cgroup::new();
        group.admit();
        group
    }

    /// Moves the calling process in.
    pub fn admit(&self) {
        set(&format!("{}/cgroup.procs", self.0), process::id());
    }

    pub fn leave(&self) {
        set(&format!("{CGROUPS}/cgroup.procs"), process::id());
    }

    pub fn limit(&self, bytes: usize) {
        set(&format!("{}/memory.max", self.0), bytes);
    }

    /// A count of `memory.events`.
    pub fn events(&self, label: &str) -> i64 {
        figure(&format!("{}/memory.events", self.0), label)
    }

    /// Bytes of kernel and socket memory charged to the group.
    pub fn kernel_memory(&self) -> i64 {
        set("/proc/sys/vm/stat_refresh", 1);
        let stat = format!("{}/memory.stat", self.0);
        figure(&stat, "kernel") + figure(&stat, "sock")
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        self.leave();
        // After a failure it may still have a process.
        assert!(fs::remove_dir(&self.0).is_ok() || std::thread::panicking());
    }
}
