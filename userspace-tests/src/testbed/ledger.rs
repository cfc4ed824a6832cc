//! Shows that a test left nothing behind: no pinned page, connection or RDMA object.

use super::fabric::{Host, SETTLING};
use crate::harness::audit::pinned_pages;
use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

/// How many objects of each kind (pd, cq, qp, cm_id, mr, ...) exist on a host's device.
pub fn rdma_objects(host: &Host) -> BTreeMap<String, u64> {
    // A line reads "3: NAME: pd 1 cq 1 qp 1 ...".
    let summary = host.tool("rdma resource");
    let name = format!(" {}: ", host.device);
    let line = summary.lines().find_map(|line| line.split_once(&name));
    let words: Vec<_> = line.map_or("", |line| line.1).split_whitespace().collect();
    words.chunks(2).map(|pair| (pair[0].to_owned(), pair[1].parse().unwrap())).collect()
}

/// What was in use when the ledger was opened.
pub struct Ledger<'a> {
    hosts: Vec<(&'a Host, u64, BTreeMap<String, u64>)>,
    pins: i64,
}

impl<'a> Ledger<'a> {
    /// Also clears the hosts' counters.
    pub fn open(hosts: impl IntoIterator<Item = &'a Host>) -> Ledger<'a> {
        let entry = |host: &'a Host| {
            host.clear_counters();
            (host, host.count("connections"), rdma_objects(host))
        };
        Ledger { hosts: hosts.into_iter().map(entry).collect(), pins: pinned_pages() }
    }

    /// Pages pinned since the ledger was opened.
    pub fn pins(&self) -> i64 {
        pinned_pages() - self.pins
    }

    /// Queue pairs made since the ledger was opened.
    pub fn queue_pairs(&self) -> u64 {
        self.hosts.iter().map(|(host, _, before)| rdma_objects(host)["qp"] - before["qp"]).sum()
    }

    /// Waits until everything taken since the ledger was opened has been given back.
    #[track_caller]
    pub fn settle(&self) {
        let deadline = Instant::now() + SETTLING;
        while let Some(left) = self.left() {
            assert!(Instant::now() < deadline, "left behind: {left}");
            sleep(Duration::from_millis(20));
        }
    }

    fn left(&self) -> Option<String> {
        for (host, before, _) in &self.hosts {
            let now = host.count("connections");
            if now > *before {
                return Some(format!("{} connections on {}", now - before, host.link));
            }
        }
        for (host, _, before) in &self.hosts {
            let now = rdma_objects(host);
            if now.iter().any(|(kind, count)| count > &before[kind]) {
                return Some(format!("{now:?} on {}, which had {before:?}", host.device));
            }
        }
        let pins = self.pins();
        (pins != 0).then(|| format!("{pins} pinned pages"))
    }
}
