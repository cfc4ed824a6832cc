//! `sdp stats`: the counters of `/proc/net/sdpstats`.

mod metrics;

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Result;

use crate::arguments::StatsOptions;
use crate::{devices, namespace, report};

/// These are worth seeing even at zero.
const HEADLINES: [&str; 4] = ["connections", "upgrades", "rx_bytes", "tx_bytes"];
/// These go down as well as up, and so have no rate.
const GAUGES: [&str; 4] = ["connections", "orphans", "dgram_queue_pairs", "dgram_destinations"];

/// Each namespace's counters, by their labels.
type Counts = BTreeMap<String, BTreeMap<String, u64>>;

pub fn show(options: &StatsOptions) -> Result<()> {
    let mut former: Option<(Instant, Counts)> = None;
    report::show(&options.view, || {
        let (texts, now) = (namespace::read("sdpstats", options.all_namespaces)?, Instant::now());
        if options.openmetrics {
            return Ok(metrics::render(&texts, &devices::read()?));
        }
        let by_label =
            |text| counters(text).map(|(label, value)| (label.to_owned(), value)).collect();
        let counts: Counts =
            texts.iter().map(|(name, text)| (name.clone(), by_label(text))).collect();
        match (options.view.json, options.all_namespaces) {
            (true, true) => return Ok(serde_json::to_string(&counts)?),
            (true, false) => return Ok(serde_json::to_string(&counts.values().next())?),
            (false, _) => {}
        }
        let mut rows = Vec::new();
        for (namespace, text) in &texts {
            let shown = |&(label, value): &(&str, u64)| {
                options.all || value != 0 || HEADLINES.contains(&label)
            };
            for (label, value) in counters(text).filter(shown) {
                let rate =
                    former.as_ref().filter(|_| !GAUGES.contains(&label)).map(|(then, counts)| {
                        let before = counts.get(namespace).and_then(|counts| counts.get(label));
                        let rise = value.saturating_sub(before.copied().unwrap_or(0));
                        format!("{:.0}/s", rise as f64 / (now - *then).as_secs_f64())
                    });
                let cells = [label.to_owned(), value.to_string(), rate.unwrap_or_default()];
                rows.push(
                    options
                        .all_namespaces
                        .then(|| namespace.clone())
                        .into_iter()
                        .chain(cells)
                        .collect(),
                );
            }
        }
        former = Some((now, counts));
        Ok(report::table(&rows, 1 + usize::from(options.all_namespaces)))
    })
}

/// The `label : number` lines.
fn counters(text: &str) -> impl Iterator<Item = (&str, u64)> {
    text.lines().filter_map(|line| {
        let (label, number) = line.rsplit_once(':')?;
        Some((label.trim(), number.trim().parse().ok()?))
    })
}
