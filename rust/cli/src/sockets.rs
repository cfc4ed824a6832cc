//! `sdp sockets`: `/proc/net/sdp_sockets`, joined with the processes that hold each socket.

use std::collections::{BTreeMap, HashMap};
use std::fs;

use anyhow::Result;
use serde_json::{json, Map, Value};

use crate::arguments::View;
use crate::{installation, report};

/// The columns that are shown as the module gives them.
const WORDS: [&str; 6] = ["local", "remote", "state", "mode", "transport", "reason"];
/// Headings, and the columns under each.
type Amounts = [(&'static str, &'static [&'static str])];
/// Those of streams, in bytes.
const AMOUNTS: &Amounts = &[
    ("RECV-Q", &["rx_queue"]),
    ("SEND-Q", &["tx_queue"]),
    ("TCP-TX/RX", &["tcp_tx", "tcp_rx"]),
    ("BCOPY-TX/RX", &["bcopy_tx", "bcopy_rx"]),
    ("ZCOPY-TX/RX", &["zcopy_tx", "zcopy_rx"]),
    ("STAGED-TX/RX", &["staged_tx", "staged_rx"]),
    ("PLACED-TX", &["placed_tx"]),
];
/// Those of datagram sockets: the queues in bytes, and the rest in datagrams.
const DATAGRAM_AMOUNTS: &Amounts = &[
    ("RECV-Q", &["rx_queue"]),
    ("SEND-Q", &["tx_queue"]),
    ("UDP-TX/RX", &["udp_tx", "udp_rx"]),
    ("UD-TX/RX", &["ud_tx", "ud_rx"]),
    ("DROPS", &["drops"]),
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
        Ok(if view.json { serde_json::to_string(&sockets)? } else { tables(&sockets) })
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

fn is_datagram(socket: &Socket) -> bool {
    socket.get("type").is_some_and(|kind| kind == "dgram")
}

fn amounts(of_datagrams: bool) -> &'static Amounts {
    if of_datagrams {
        DATAGRAM_AMOUNTS
    } else {
        AMOUNTS
    }
}

/// A table of the streams, and then one of the datagram sockets if there are any.
fn tables(sockets: &[Socket]) -> String {
    let table = |of_datagrams| {
        let amounts = amounts(of_datagrams).iter().map(|&(heading, _)| heading);
        let headings = ["process"].into_iter().chain(WORDS).chain(amounts);
        let mut rows = vec![headings.map(str::to_uppercase).collect()];
        rows.extend(sockets.iter().filter(|socket| is_datagram(socket) == of_datagrams).map(row));
        report::table(&rows, 1 + WORDS.len())
    };
    match sockets.iter().any(is_datagram) {
        true => format!("{}\n\n{}", table(false).trim_end(), table(true)),
        false => table(false),
    }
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
    let amount = |name: &&str| match field(name).as_u64() {
        Some(count) if is_datagram(socket) && !name.ends_with("_queue") => count.to_string(),
        bytes => bytes.map_or("-".into(), report::size),
    };
    let amounts = amounts(is_datagram(socket)).iter();
    let amounts = amounts.map(|(_, names)| names.iter().map(amount).collect::<Vec<_>>().join("/"));
    [process].into_iter().chain(words.map(str::to_owned)).chain(amounts).collect()
}

#[test]
fn columns_are_found_by_name() {
    let sockets = parse("novelty tcp_rx reason local tcp_tx\nx 2048 young [::1]:80 7\n");
    assert_eq!(sockets[0]["novelty"], "x");
    assert_eq!(row(&sockets[0]).join(" "), "- [::1]:80 - - - - young - - 7/2.0K -/- -/- -/- -");
}

#[test]
fn datagram_sockets_have_a_table_of_their_own() {
    let text = "type transport rx_queue ud_tx ud_rx\nstream native 1 0 0\ndgram ud 2048 2048 5\n";
    let tables = tables(&parse(text));
    let words = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    let lines: Vec<_> = tables.lines().map(words).collect();
    assert!(lines[0].ends_with("PLACED-TX") && lines[3].ends_with("UD-TX/RX DROPS"), "{tables}");
    assert_eq!(lines[4], "- - - - - ud - 2.0K - -/- 2048/5 -");
}
