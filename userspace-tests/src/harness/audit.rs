//! What must hold once a guest's tests are over: nothing of SDP's is left in the kernel.

use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use crate::fixture::{eventually, eventually_within, kernel, module, output, Kernel, Side};
use crate::Registry;

const KMEMLEAK: &str = "/sys/kernel/debug/kmemleak";
/// kmemleak says nothing of an object that is younger than five seconds.
const KMEMLEAK_MIN_AGE: Duration = Duration::from_secs(6);
/// An orphan whose peer has gone is given up after 60 seconds.
const ORPHAN_LIMIT: Duration = Duration::from_secs(90);

/// The checks, in the order in which they must run. They leave the module unloaded.
pub fn checks() -> Registry {
    let mut checks = Registry::default();
    checks.add("audit::no_queue_pairs", no_queue_pairs).exclusive().timeout(120);
    checks.add("audit::no_pinned_pages", no_pinned_pages).exclusive();
    checks.add("audit::unloads", module::unload).exclusive();
    if kernel() == Kernel::Debug {
        checks.add("audit::no_leaked_memory", no_leaked_memory).exclusive().timeout(120);
    }
    checks
}

fn no_queue_pairs() {
    eventually_within(ORPHAN_LIMIT, "every connection to end", || {
        Side::BOTH.iter().all(|side| !side.exists() || side.stats()["connections"] == 0)
    });
    eventually("every queue pair but the devices' own to be destroyed", || {
        let pairs = output(Command::new("rdma").args(["resource", "show", "qp"]));
        let mut left = pairs.lines().filter(|pair| !pair.contains("type GSI"));
        left.next().inspect(|pair| println!("{pair}")).is_none()
    });
}

/// How many pins of user pages the whole kernel holds.
pub fn pinned_pages() -> i64 {
    // Folds each CPU's counts into the totals.
    fs::write("/proc/sys/vm/stat_refresh", "1").expect("stat_refresh");
    let vmstat = fs::read_to_string("/proc/vmstat").expect("/proc/vmstat");
    let counter = |name: &str| -> i64 {
        let value = vmstat.lines().find_map(|line| line.strip_prefix(name)).expect(name);
        value.trim().parse().expect(name)
    };
    counter("nr_foll_pin_acquired") - counter("nr_foll_pin_released")
}

fn no_pinned_pages() {
    eventually("every page to be unpinned", || pinned_pages() == 0);
}

fn no_leaked_memory() {
    // An object is reported only when a second scan finds it unchanged.
    fs::write(KMEMLEAK, "scan").expect("scanning for leaks");
    thread::sleep(KMEMLEAK_MIN_AGE);
    fs::write(KMEMLEAK, "scan").expect("scanning for leaks");
    let leaks = fs::read_to_string(KMEMLEAK).expect("reading the leaks");
    assert!(leaks.is_empty(), "{leaks}");
}
