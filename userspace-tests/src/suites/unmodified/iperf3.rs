//! iperf3, with parallel streams, reversed, in both directions at once, and by sendfile.

use std::process::{Command, Stdio};

use serde_json::Value;

use super::{add, await_upgrades, serve, MIB};
use crate::fixture::launch::{Mode, Traffic};
use crate::fixture::{eventually, output, Background, Side};
use crate::Registry;

struct Case {
    options: &'static str,
    streams: u64,
    /// Who receives, and where the client's report says how much.
    flows: &'static [(Side, &'static str)],
}

const FORWARD: (Side, &str) = (Side::B, "sum_received");
const CASES: [Case; 4] = [
    Case { options: "-P 8", streams: 8, flows: &[FORWARD] },
    Case { options: "-R -6", streams: 1, flows: &[(Side::A, "sum_received")] },
    Case {
        options: "--bidir",
        streams: 2,
        flows: &[FORWARD, (Side::A, "sum_received_bidir_reverse")],
    },
    Case { options: "-Z", streams: 1, flows: &[FORWARD] },
];

pub fn register(tests: &mut Registry) {
    add(tests, "iperf3_strict", || each(|case| case.run_to_the_end(Mode::Strict)));
    add(tests, "iperf3_auto", || each(Case::run_until_on_rdma));
    add(tests, "iperf3_to_the_end_auto", || each(|case| case.run_to_the_end(Mode::Auto))).soak();
}

fn each(run: fn(&Case)) {
    for case in &CASES {
        println!("{}", case.options);
        run(case);
    }
}

impl Case {
    /// A server, and the client for it. With 0 seconds that never ends.
    fn start(&self, mode: Mode, seconds: u32) -> (Background, Command) {
        let server = serve(mode, "iperf3 --server --one-off --interval 0", 5201);
        let (host, options) = (Side::B.address(self.options.contains("-6"), 0).ip(), self.options);
        let line = format!("iperf3 --client {host} --json --time {seconds} {options}");
        (server, mode.run(Side::A, &line))
    }

    fn run_to_the_end(&self, mode: Mode) {
        let traffic = Traffic::afresh();
        let (mut server, mut client) = self.start(mode, 2);
        let report: Value = serde_json::from_str(&output(&mut client)).unwrap();
        assert!(server.wait().unwrap().success());
        for (receiver, sum) in self.flows {
            let bytes = report["end"][sum]["bytes"].as_u64().filter(|&bytes| bytes > 0);
            let bytes = bytes.unwrap_or_else(|| panic!("{report}"));
            if mode == Mode::Strict {
                traffic.assert_rdma(mode, self.streams, *receiver, bytes);
            }
        }
    }

    /// iperf3 stops by the clock, and auto mode promises no time by which a connection has moved.
    /// So this run goes on until they all have, the one for control too.
    fn run_until_on_rdma(&self) {
        const BYTES: u64 = 2 * MIB;
        let traffic = Traffic::afresh();
        let (_server, mut client) = self.start(Mode::Auto, 0);
        let client = Background::spawn(client.stdout(Stdio::null()));
        await_upgrades(&client, self.streams + 1);
        let moved = Traffic::start();
        for &(receiver, _) in self.flows {
            eventually("the streams to flow by RDMA", || moved.of(receiver)["rx_bytes"] >= BYTES);
            traffic.assert_rdma(Mode::Auto, self.streams, receiver, BYTES);
        }
    }
}
