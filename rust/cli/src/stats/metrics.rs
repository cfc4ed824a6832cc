//! The counters in the text format that Prometheus scrapes.

use std::collections::BTreeMap;

use super::{counters, GAUGES};
use crate::devices::Device;

/// Counters that make one metric: the start of their labels, its name, the label for the rest, and its help.
const FAMILIES: [[&str; 4]; 4] = [
    ["stayed_tcp ", "stayed_tcp", "reason", "Connections that did not move to RDMA."],
    ["left_rdma ", "left_rdma", "reason", "Moves from RDMA back to TCP."],
    ["post_send SDP_MID_", "messages_sent", "type", "Messages of the protocol that were sent."],
    ["recv SDP_MID_", "messages_received", "type", "Messages of the protocol that were received."],
];

/// Each metric's heading and samples, by its name.
#[derive(Default)]
struct Metrics(BTreeMap<String, String>);

impl Metrics {
    fn add(
        &mut self,
        (name, is_gauge): (&str, bool),
        help: &str,
        labels: &[(&str, &str)],
        value: u64,
    ) {
        let (suffix, kind) = if is_gauge { ("", "gauge") } else { ("_total", "counter") };
        let name = format!("sdp_{name}{suffix}");
        let escape =
            |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        let labels: Vec<_> =
            labels.iter().map(|(key, text)| format!("{key}=\"{}\"", escape(text))).collect();
        let heading = || format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
        *self.0.entry(name.clone()).or_insert_with(heading) +=
            &format!("{name}{{{}}} {value}\n", labels.join(","));
    }
}

/// `texts` has each namespace's name and `sdpstats`.
pub fn render(texts: &[(String, String)], devices: &[Device]) -> String {
    let mut metrics = Metrics::default();
    for (namespace, text) in texts {
        let namespace = ("namespace", namespace.as_str());
        for (label, value) in counters(text) {
            let family = FAMILIES.iter().find_map(|it| Some((label.strip_prefix(it[0])?, it)));
            if let Some((rest, &[_, name, key, help])) = family {
                metrics.add((name, false), help, &[namespace, (key, &rest.to_lowercase())], value);
                continue;
            }
            let words =
                label.trim_start_matches("sdp_").split(|c: char| !c.is_ascii_alphanumeric());
            let name = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("_");
            let help = format!("What sdp stats shows as {label}.");
            metrics.add((&name, GAUGES.contains(&label)), &help, &[namespace], value);
        }
    }
    for device in devices.iter().filter(|device| device.is_present) {
        for (metric, help, value) in [
            (
                ("device_drained", true),
                "Whether the device is out of service.",
                device.is_drained.into(),
            ),
            (
                ("device_queue_pairs", true),
                "The connections and datagram queue pairs on it.",
                device.users,
            ),
            (("device_uses", false), "Those that were ever begun on it.", device.joins),
            (
                ("device_faults", false),
                "Those that have failed, other than by a disconnect.",
                device.faults,
            ),
        ] {
            metrics.add(metric, help, &[("device", &device.name)], value);
        }
    }
    metrics.0.into_values().collect::<String>() + "# EOF"
}

#[test]
fn a_name_stays_text() {
    let text =
        render(&[("a\"} 1\\".into(), "left_rdma idle : 2\nsdp_sendmsg() calls : 3\n".into())], &[]);
    let samples: Vec<_> = text.lines().filter(|line| !line.starts_with('#')).collect();
    assert_eq!(
        samples,
        [
            r#"sdp_left_rdma_total{namespace="a\"} 1\\",reason="idle"} 2"#,
            r#"sdp_sendmsg_calls_total{namespace="a\"} 1\\"} 3"#
        ]
    );
}
