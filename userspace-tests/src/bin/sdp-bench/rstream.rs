//! rsockets' own benchmark, `rstream`, over rsockets, TCP or SDP.

use std::fs;
use std::process::{Command, Stdio};

use sdp_tests::abi::AF_INET_SDP;
use sdp_tests::fixture::{eventually, output, Background, Side};

use crate::fresh_port;
use crate::work::Transport;

const PRELOAD: &str = "/run/lab/libsdp_bench_preload.so";
const RSOCKET_SETTINGS: &str = "/etc/rdma/rsocket";

/// In each round the client sends `burst` messages of `size` bytes, and the server as many back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub size: usize,
    pub burst: usize,
    pub rounds: usize,
}

fn rstream(side: Side, transport: Transport, shape: Shape, port: u16) -> Command {
    let mut command = side.command("rstream");
    command.args(["-T", "blocking", "-p", &port.to_string()]);
    for (option, value) in [("-S", shape.size), ("-C", shape.burst), ("-I", shape.rounds)] {
        command.arg(option).arg(value.to_string());
    }
    if matches!(transport, Transport::Tcp | Transport::Sdp) {
        command.args(["-T", "sockets"]);
    }
    if transport == Transport::Sdp {
        command.env("LD_PRELOAD", PRELOAD).env("SDP_FAMILY", AF_INET_SDP.to_string());
    }
    command
}

fn listens(transport: Transport, port: u16) -> bool {
    match transport {
        Transport::Sdp => Side::B.listens("sdp", port),
        Transport::Tcp => Side::B.listens("tcp", port),
        _ => {
            let ids = output(Side::B.command("rdma").args(["resource", "show", "cm_id"]));
            ids.lines().any(|id| id.contains("LISTEN") && id.contains(&format!(":{port}")))
        }
    }
}

/// Runs a server and a client, and returns the nanoseconds for each message.
pub fn measure(transport: Transport, shape: Shape) -> f64 {
    let port = fresh_port();
    let host = Side::B.ipv4().to_string();

    let polling_time = format!("{RSOCKET_SETTINGS}/polling_time");
    if transport == Transport::RsocketsNoSpin {
        fs::create_dir_all(RSOCKET_SETTINGS).expect(RSOCKET_SETTINGS);
        fs::write(&polling_time, "0").expect(RSOCKET_SETTINGS);
    }
    let mut server = rstream(Side::B, transport, shape, port);
    let mut server = Background::spawn(server.args(["-b", &host]).stdout(Stdio::null()));
    eventually("rstream to listen", || listens(transport, port));
    let report = output(rstream(Side::A, transport, shape, port).args(["-s", &host]));
    assert!(server.wait().expect("waiting for rstream").success());
    if transport == Transport::RsocketsNoSpin {
        fs::remove_file(&polling_time).expect(RSOCKET_SETTINGS);
    }

    // The last column is usec/xfer.
    let microseconds = report.split_whitespace().last().and_then(|word| word.parse::<f64>().ok());
    1000.0 * microseconds.unwrap_or_else(|| panic!("rstream printed no figure:\n{report}"))
}
