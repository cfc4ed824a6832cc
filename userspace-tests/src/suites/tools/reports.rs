//! `sdp sockets` and `sdp stats` tell the truth, in each of their forms.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::{json, Value};

use super::probe::{Probe, STRICT};
use crate::fixture::launch::{command, run, Traffic};
use crate::fixture::{Background, Side};
use crate::Registry;

pub fn register(tests: &mut Registry) {
    tests.add("tools::sockets_names_process_and_path", sockets).stock_only();
    tests.add("tools::stats_follow_the_counters", stats).stock_only().exclusive();
}

/// The lines that a command prints, for as long as they are wanted.
fn follow(line: &str) -> impl Iterator<Item = String> {
    let mut watcher = Background::spawn(command(Side::A, line).stdout(Stdio::piped()));
    BufReader::new(watcher.stdout.take().unwrap()).lines().map(move |line| {
        let _alive = &watcher;
        line.unwrap()
    })
}

fn sockets() {
    let (server, address) = Probe::server(STRICT);
    let mut client = Probe::client(STRICT, address).unwrap();
    client.echo(3000);
    let (pid, socket) = (client.process.id(), client.sockets().remove(0));
    let expected = json!({
        "processes": [{ "pid": pid, "name": "sdp-probe" }], "remote": address.to_string(),
        "state": "ESTABLISHED", "mode": "strict", "transport": "upgraded", "reason": "none",
        "rx_queue": 0, "tcp_tx": 0, "tcp_rx": 0, "bcopy_tx": 3000, "bcopy_rx": 3000,
    });
    for (column, value) in expected.as_object().unwrap() {
        assert_eq!(&socket[column], value, "{column} of {socket}");
    }
    assert!(server.sockets().iter().any(|socket| socket["state"] == "LISTEN"));

    let name = format!("sdp-probe[{pid}]");
    let rows = follow("sdp sockets --wide --watch 0.1").filter(|row| row.starts_with(&name));
    let rows: Vec<_> = rows.take(2).collect();
    let words: Vec<_> = rows[1].split_whitespace().collect();
    assert_eq!(words[2..7], [&address.to_string(), "ESTABLISHED", "strict", "upgraded", "-"]);
    assert_eq!(words[12..], ["0/0", "2.9K/2.9K", "0/0", "0/0", "0"]);

    client.echo(1);
    let mut reports = follow("sdp sockets --json --watch=0.1");
    assert!(reports.nth(1).unwrap().contains("\"bcopy_tx\":3001"));
}

fn stats() {
    // Connections that earlier tests left closing would add their bytes.
    Traffic::afresh();
    let (_server, address) = Probe::server(STRICT);
    let mut client = Probe::client(STRICT, address).unwrap();
    Side::A.clear_stats();
    client.echo(3000);
    let json: Value = serde_json::from_str(&run(Side::A, "sdp stats --json")).unwrap();
    assert!(json.as_object().unwrap().keys().eq(Side::A.stats().keys()));
    assert_eq!((&json["tx_bytes"], &json["protocol_errors"]), (&json!(3000), &json!(0)));
    assert!(!run(Side::A, "sdp stats").contains("protocol_errors"));
    assert!(run(Side::A, "sdp stats --all").contains("protocol_errors"));

    let mut rows = follow("sdp stats --watch 0.1").filter(|row| row.starts_with("tx_bytes"));
    assert!(rows.next().unwrap().ends_with(" 3000"));
    client.echo(500);
    assert!(rows.any(|row| row.contains(" 3500 ") && row.ends_with("/s")));
    assert!(follow("sdp stats -j -w 0.1").nth(1).unwrap().contains("\"tx_bytes\":3500"));
}
