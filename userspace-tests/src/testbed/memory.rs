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

/// A control group that holds the calling process until it is dropped.
pub struct Cgroup(String);

impl Cgroup {
    pub fn enter() -> Cgroup {
        set(&format!("{CGROUPS}/cgroup.subtree_control"), "+memory");
        let path = format!("{CGROUPS}/sdp-test-{}", process::id());
        fs::create_dir(&path).unwrap();
        set(&format!("{path}/cgroup.procs"), process::id());
        Cgroup(path)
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
        set(&format!("{CGROUPS}/cgroup.procs"), process::id());
        fs::remove_dir(&self.0).unwrap();
    }
}
