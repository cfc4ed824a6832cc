//! `sdp sockets`: `/proc/net/sdp_sockets`, joined with the processes that hold each socket.

use std::collections::{BTreeMap, HashMap};
use std::fs;

use anyhow::Result;
use serde_json::{json, Map, Value};

use crate::arguments::View;
use crate::{installation, report};

/// The columns that are shown as the module gives them.
const WORDS: [&str; 6] = ["local", "remote", "state", "mode", "transport", "reason"];
/// Headings, and the columns of bytes under each.
const AMOUNTS: [(&str, &[&str]); 6] = [
    ("RECV-Q", &["rx_queue"]),
    ("SEND-Q", &["tx_queue"]),
    ("TCP-TX/RX", &["tcp_tx", "tcp_rx"]),
    ("BCOPY-TX/RX", &["bcopy_tx", "bcopy_rx"]),
    ("ZCOPY-TX/RX", &["zcopy_tx", "zcopy_rx"]),
    ("STAGED-RX", &["staged_rx"]),
];

/// A socket's fields by the names of their columns, of which later modules have more.
type Socket = Map<String, Value>;
/// For each socket's inode, the names of its processes by their ids.
type Holders = HashMap<u64, BTreeMap<u32, String>>;

pub fn show(view: &View) -> Result<()> {
    report::show(view, || {
        let mut sockets = parse(&installation::proc_net("sdp_sockets")?);
        let holders = if sockets.is_empty() { Holders::new() } else { holders() };
        for socket in &mut sockets {
            let processes = socket.get("inode").and_then(|inode| holders.get(&inode.as_u64()?));
            let process = |(pid, name)| json!({ "pid": pid, "name": name });
            socket
                .insert("processes".into(), processes.into_iter().flatten().map(process).collect());
        }
        Ok(if view.json { serde_json::to_string(&sockets)? } else { table(&sockets) })
    })
}

fn parse(text: &str) -> Vec<Socket> {
    let mut lines = text.lines().map(str::split_whitespace);
    let names = lines.next().into_iter().flatten().map(str::to_owned);
    let value = |field: &str| field.parse::<u64>().map_or_else(|_| field.into(), Value::from);
    lines.map(|fields| names.clone().zip(fields.map(value)).collect()).collect()
}

/// Looks through the processes that we may look into. They come and go meanwhile.
fn holders() -> Holders {
    let mut holders = Holders::new();
    for process in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let Ok(pid) = process.file_name().to_string_lossy().parse() else { continue };
        let mut name = None;
        for descriptor in fs::read_dir(process.path().join("fd")).into_iter().flatten().flatten() {
            let target = fs::read_link(descriptor.path()).unwrap_or_default();
            let inode = target.to_str().and_then(|t| t.strip_prefix("socket:[")?.strip_suffix(']'));
            let Some(Ok(inode)) = inode.map(str::parse) else { continue };
            let name = name.get_or_insert_with(|| {
                let comm = fs::read(process.path().join("comm")).unwrap_or_default();
                String::from_utf8_lossy(&comm).trim_end().replace(char::is_control, "?")
            });
            holders.entry(inode).or_default().insert(pid, name.clone());
        }
    }
    holders
}

fn table(sockets: &[Socket]) -> String {
    let headings = ["process"].into_iter().chain(WORDS).chain(AMOUNTS.map(|(heading, _)| heading));
    let headings = headings.map(str::to_uppercase).collect();
    let rows: Vec<_> = [headings].into_iter().chain(sockets.iter().map(row)).collect();
    report::table(&rows, 1 + WORDS.len())
}

fn row(socket: &Socket) -> Vec<String> {
    let field = |name: &str| socket.get(name).unwrap_or(&Value::Null);
    let process = match field("processes").as_array().map(Vec::as_slice) {
        Some([first, others @ ..]) => {
            let more = if others.is_empty() { String::new() } else { format!("+{}", others.len()) };
            format!("{}[{}]{more}", first["name"].as_str().unwrap_or_default(), first["pid"])
        }
        _ => "-".into(),
    };
    let words = WORDS.map(|name| field(name).as_str().filter(|&w| w != "none").unwrap_or("-"));
    let amounts = AMOUNTS.map(|(_, names)| {
        let sizes = names.iter().map(|name| field(name).as_u64().map_or("-".into(), report::size));
        sizes.collect::<Vec<_>>().join("/")
    });
    [process].into_iter().chain(words.map(str::to_owned)).chain(amounts).collect()
}

#[test]
fn columns_are_found_by_name() {
    let sockets = parse("novelty tcp_rx reason local tcp_tx\nx 2048 young [::1]:80 7\n");
    assert_eq!(sockets[0]["novelty"], "x");
    assert_eq!(row(&sockets[0]).join(" "), "- [::1]:80 - - - - young - - 7/2.0K -/- -/- -");
}
