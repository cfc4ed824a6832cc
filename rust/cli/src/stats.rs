//! `sdp stats`: the counters of `/proc/net/sdpstats`.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Result;

use crate::arguments::View;
use crate::{installation, report};

/// These are worth seeing even at zero.
const HEADLINES: [&str; 4] = ["connections", "upgrades", "rx_bytes", "tx_bytes"];
/// These go down as well as up, and so have no rate.
const GAUGES: [&str; 4] = ["connections", "orphans", "dgram_queue_pairs", "dgram_destinations"];

pub fn show(view: &View, all: bool) -> Result<()> {
    let mut former: Option<(Instant, BTreeMap<String, u64>)> = None;
    report::show(view, || {
        let (text, now) = (installation::proc_net("sdpstats")?, Instant::now());
        let by_label = counters(&text).map(|(label, value)| (label.to_owned(), value)).collect();
        if view.json {
            return Ok(serde_json::to_string(&by_label)?);
        }
        let row = |(label, value): (&str, u64)| {
            let rate =
                former.as_ref().filter(|_| !GAUGES.contains(&label)).map(|(then, counts)| {
                    let rise = value.saturating_sub(counts.get(label).copied().unwrap_or(0));
                    format!("{:.0}/s", rise as f64 / (now - *then).as_secs_f64())
                });
            vec![label.to_owned(), value.to_string(), rate.unwrap_or_default()]
        };
        let shown = |&(label, value): &(&str, u64)| all || value != 0 || HEADLINES.contains(&label);
        let rows: Vec<_> = counters(&text).filter(shown).map(row).collect();
        former = Some((now, by_label));
        Ok(report::table(&rows, 1))
    })
}

/// The `label : number` lines.
fn counters(text: &str) -> impl Iterator<Item = (&str, u64)> {
    text.lines().filter_map(|line| {
        let (label, number) = line.rsplit_once(':')?;
        Some((label.trim(), number.trim().parse().ok()?))
    })
}
