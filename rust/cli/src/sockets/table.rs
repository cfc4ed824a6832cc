//! Sockets as a table for people.

use serde_json::Value;

use super::processes;
use crate::report::{self, Record};

/// What the table fits without `--wide`.
const LINE: usize = 100;

/// Headings, and under each a word as the module gives it.
const WIDE_WORDS: [(&str, &str); 7] = [
    ("STATE", "state"),
    ("MODE", "mode"),
    ("TRANSPORT", "transport"),
    ("REASON", "reason"),
    ("DEVICE", "device"),
    ("QP", "queue_pair"),
    ("LAST-MOVE", "last_move"),
];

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
/// The narrow table adds its columns up.
const SUMS: &Amounts = &[
    ("TCP", &["tcp_tx", "tcp_rx"]),
    (
        "RDMA",
        &["bcopy_tx", "bcopy_rx", "zcopy_tx", "zcopy_rx", "staged_tx", "staged_rx", "placed_tx"],
    ),
];
const DATAGRAM_SUMS: &Amounts = &[("UDP", &["udp_tx", "udp_rx"]), ("UD", &["ud_tx", "ud_rx"])];

fn is_datagram(socket: &Record) -> bool {
    socket.get("type").is_some_and(|kind| kind == "dgram")
}

/// A socket's first process, and how many others it has.
pub fn process(socket: &Record) -> String {
    let [first, others @ ..] = processes(socket) else { return "-".into() };
    let more = if others.is_empty() { String::new() } else { format!("+{}", others.len()) };
    format!("{}[{}]{more}", first["name"].as_str().unwrap_or_default(), first["pid"])
}

fn word(socket: &Record, name: &str) -> String {
    Some(report::text(socket, name)).filter(|it| it != "none" && it != "0").unwrap_or("-".into())
}

/// The transport, and the reason if that is TCP.
fn path(socket: &Record) -> String {
    match (word(socket, "transport"), word(socket, "reason")) {
        (transport, reason) if reason == "-" => transport,
        (transport, reason) => format!("{transport}:{reason}"),
    }
}

/// Each cell of a row with its heading, and how many of them are words.
fn cells(
    socket: &Record,
    is_wide: bool,
    has_namespace: bool,
) -> (Vec<(&'static str, String)>, usize) {
    let mut cells = Vec::from_iter(has_namespace.then(|| ("NETNS", word(socket, "namespace"))));
    cells.push(("PROCESS", process(socket)));
    cells.extend([("LOCAL", word(socket, "local")), ("REMOTE", word(socket, "remote"))]);
    if is_wide {
        cells.extend(WIDE_WORDS.map(|(heading, name)| (heading, word(socket, name))));
    } else {
        let state = word(socket, "state").replace("ESTABLISHED", "ESTAB");
        cells.extend([("STATE", state), ("PATH", path(socket))]);
    }
    let words = cells.len();
    let amounts = match (is_wide, is_datagram(socket)) {
        (true, false) => AMOUNTS,
        (true, true) => DATAGRAM_AMOUNTS,
        (false, false) => SUMS,
        (false, true) => DATAGRAM_SUMS,
    };
    let count = |name: &&str| socket.get(*name).and_then(Value::as_u64);
    let amount = |name: &&str| match count(name) {
        Some(count) if is_datagram(socket) && !name.ends_with("_queue") => count.to_string(),
        bytes => bytes.map_or("-".into(), report::size),
    };
    cells.extend(amounts.iter().map(|&(heading, names)| match is_wide {
        true => (heading, names.iter().map(amount).collect::<Vec<_>>().join("/")),
        false => {
            (heading, report::size(names.iter().filter_map(count).fold(0, u64::saturating_add)))
        }
    }));
    (cells, words)
}

/// A table of the streams, and then one of the datagram sockets if there are any.
pub fn tables(sockets: &[Record], is_wide: bool, has_namespace: bool) -> String {
    let table = |kind: &str| {
        let sample = Record::from_iter([("type".into(), kind.into())]);
        let (headings, words) = cells(&sample, is_wide, has_namespace);
        let mut rows = vec![headings.into_iter().map(|(heading, _)| heading.into()).collect()];
        for socket in sockets.iter().filter(|it| is_datagram(it) == is_datagram(&sample)) {
            rows.push(cells(socket, is_wide, has_namespace).0.into_iter().map(|it| it.1).collect());
        }
        if !is_wide {
            report::squeeze(&mut rows, 3 + usize::from(has_namespace), LINE);
        }
        report::table(&rows, words)
    };
    match sockets.iter().any(is_datagram) {
        true => format!("{}\n\n{}", table("stream"), table("dgram")),
        false => table("stream"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(text: &str, is_wide: bool) -> Vec<String> {
        let tables = tables(&report::records(text).collect::<Vec<_>>(), is_wide, false);
        tables.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
    }

    #[test]
    fn columns_are_found_by_name() {
        let text = "novelty tcp_rx reason local tcp_tx transport\nx 2048 young [::1]:80 7 tcp\n";
        assert_eq!(
            lines(text, true)[1],
            "- [::1]:80 - - - tcp young - - - - - 7/2.0K -/- -/- -/- -"
        );
        assert_eq!(lines(text, false)[1], "- [::1]:80 - - tcp:young 2.0K 0");
    }

    #[test]
    fn datagram_sockets_have_a_table_of_their_own() {
        let text =
            "type transport rx_queue ud_tx ud_rx\nstream native 1 0 0\ndgram ud 2048 2048 5\n";
        let lines = lines(text, true);
        assert!(
            lines[0].ends_with("PLACED-TX") && lines[3].ends_with("UD-TX/RX DROPS"),
            "{lines:?}"
        );
        assert_eq!(lines[4], "- - - - - ud - - - - 2.0K - -/- 2048/5 -");
    }

    #[test]
    fn the_longest_row_fits_and_keeps_its_ports() {
        let address = "[2001:db8:1111:2222:3333:4444:5555:6666]";
        let text = format!(
            "namespace local remote state transport reason tcp_tx bcopy_tx\n\
             a-long-name-of-a-namespace {address}:54321 {address}:12345 CLOSE_WAIT tcp peer_without_sdp 1047552 1047552\n"
        );
        let mut sockets: Vec<_> = report::records(&text).collect();
        let processes = serde_json::json!([{ "name": "fifteen-letters", "pid": 4194303 }]);
        sockets[0].insert("processes".into(), processes);
        for has_namespace in [false, true] {
            let table = tables(&sockets, false, has_namespace);
            assert!(table.lines().all(|line| line.len() <= LINE), "{table}");
            assert!(
                [":54321 ", ":12345 ", "tcp:peer_without_sdp"].iter().all(|it| table.contains(it)),
                "{table}"
            );
        }
    }
}
