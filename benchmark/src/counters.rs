//! The counters of SDP and SMC, by which each sample proves what carried it.

use std::collections::BTreeMap;

use anyhow::{ensure, Result};
use serde::{Deserialize, Serialize};

/// What SMC-R delivered, how many connections it made, and how many SMC left on TCP.
pub const SMC_BYTES: &str = "smc_rx_bytes";
pub const SMC_CONNECTIONS: &str = "smc_connections";
pub const SMC_FALLBACKS: &str = "smc_fallbacks";

/// Counters by label: those of `/proc/net/sdpstats`, and the three above. Zeros are left out.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Counters(BTreeMap<String, u64>);

impl Counters {
    /// Reads lines of `label : number`.
    pub fn parse(text: &str) -> Self {
        let mut counters = Self::default();
        for (label, number) in text.lines().filter_map(|line| line.rsplit_once(':')) {
            counters.add(label.trim(), number.trim().parse().unwrap_or(0));
        }
        counters
    }

    pub fn add(&mut self, label: &str, count: u64) {
        if count != 0 {
            *self.0.entry(label.into()).or_default() += count;
        }
    }

    pub fn plus(mut self, other: &Self) -> Self {
        other.0.iter().for_each(|(label, &count)| self.add(label, count));
        self
    }

    pub fn get(&self, label: &str) -> u64 {
        self.0.get(label).copied().unwrap_or(0)
    }

    /// How far each has risen.
    pub fn since(&self, earlier: &Self) -> Self {
        let mut rise = Self::default();
        self.0.iter().for_each(|(label, n)| rise.add(label, n.saturating_sub(earlier.get(label))));
        rise
    }

    /// The ends of connections that had the upper-layer protocol, whether or not they moved.
    pub fn ends_under_sdp_run(&self) -> u64 {
        let stayed = self.0.iter().filter(|(label, _)| label.starts_with("stayed_tcp "));
        self.get("upgrades") + stayed.map(|(_, count)| count).sum::<u64>()
    }

    pub fn at_least(&self, label: &str, least: u64) -> Result<()> {
        let count = self.get(label);
        ensure!(count >= least, "{label} rose by {count}, and not by {least} or more");
        Ok(())
    }

    pub fn unmoved(&self, label: &str) -> Result<()> {
        ensure!(self.get(label) == 0, "{label} rose by {}, and should not have", self.get(label));
        Ok(())
    }
}
