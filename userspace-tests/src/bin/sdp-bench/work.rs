//! What is measured, and on which transports.

use sdp_tests::fixture::qperf::Qperf;

use crate::rstream::{self, Shape};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Sdp,
    Rsockets,
    /// rsockets with `polling_time` 0. On one CPU its spinning can only waste instructions.
    RsocketsNoSpin,
    Verbs,
    Tcp,
}

impl Transport {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sdp => "SDP",
            Self::Rsockets => "rsockets",
            Self::RsocketsNoSpin => "rsockets, no spin",
            Self::Verbs => "raw verbs",
            Self::Tcp => "TCP",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    Rstream,
    /// One of qperf's tests.
    Qperf(&'static str),
}

impl Program {
    pub fn name(self) -> &'static str {
        match self {
            Self::Rstream => "rstream",
            Self::Qperf(_) => "qperf",
        }
    }
}

/// One row of a table.
#[derive(Debug)]
pub struct Contender {
    pub transport: Transport,
    pub program: Program,
}

/// One table.
pub struct Work {
    pub name: &'static str,
    pub title: &'static str,
    /// Whether the cost is that of a byte, and not of a message.
    pub per_byte: bool,
    shape: Shape,
    pub contenders: Vec<Contender>,
}

impl Work {
    /// Runs a contender once, and returns the cost in nanoseconds.
    pub fn cost(&self, contender: &Contender, qperf: &Qperf) -> f64 {
        let size = self.shape.size as f64;
        let per_message = match contender.program {
            Program::Rstream => rstream::measure(contender.transport, self.shape),
            Program::Qperf(test) if test.ends_with("_lat") => qperf.measure(test, self.shape.size),
            Program::Qperf(test) => size * 1e9 / qperf.measure(test, self.shape.size),
        };
        per_message / if self.per_byte { size } else { 1.0 }
    }
}

/// rstream on all that it can drive, and then these tests of qperf. No program drives both rsockets
/// and raw verbs, so SDP runs under each.
fn contenders(qperf_tests: &[(Transport, &'static str)]) -> Vec<Contender> {
    use Transport::*;
    let rstream =
        [Sdp, Rsockets, RsocketsNoSpin, Tcp].map(|transport| (transport, Program::Rstream));
    let qperf = qperf_tests.iter().map(|(transport, test)| (*transport, Program::Qperf(test)));
    let rows = rstream.into_iter().chain(qperf);
    rows.map(|(transport, program)| Contender { transport, program }).collect()
}

pub fn all() -> Vec<Work> {
    use Transport::*;
    vec![
        Work {
            name: "latency",
            title: "64-byte ping-pong, one way",
            per_byte: false,
            shape: Shape { size: 64, burst: 1, rounds: 2000 },
            contenders: contenders(&[(Sdp, "sdp_lat"), (Verbs, "rc_lat"), (Tcp, "tcp_lat")]),
        },
        Work {
            name: "bulk",
            title: "1 MiB messages, per byte",
            per_byte: true,
            shape: Shape { size: 1 << 20, burst: 32, rounds: 1 },
            contenders: contenders(&[(Sdp, "sdp_bw"), (Verbs, "rc_rdma_read_bw"), (Tcp, "tcp_bw")]),
        },
        Work {
            name: "stream",
            title: "A stream of 64-byte writes with TCP_NODELAY, per write",
            per_byte: false,
            shape: Shape { size: 64, burst: 5000, rounds: 1 },
            contenders: contenders(&[]),
        },
    ]
}
