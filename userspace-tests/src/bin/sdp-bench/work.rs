//! What is measured, and on which transports.

use sdp_tests::fixture::qperf::Qperf;
use sdp_tests::fixture::Side;

use crate::paths::{self, Path};
use crate::rstream::{self, Shape};
use crate::{datagram, unmodified};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Sdp,
    Rsockets,
    /// rsockets with `polling_time` 0. On one CPU its spinning can only waste instructions.
    RsocketsNoSpin,
    Verbs,
    Tcp,
    Udp,
    /// TCP with both ends under `sdp run --mode strict`.
    Strict,
    /// TCP with both ends under `sdp run`.
    Auto,
    /// The same at one end, and a plain program at the other.
    AutoAt(Side),
    /// One path of a native socket.
    Path(Path),
}

impl Transport {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sdp => "SDP",
            Self::Rsockets => "rsockets",
            Self::RsocketsNoSpin => "rsockets, no spin",
            Self::Verbs => "raw verbs",
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Path(path) => path.name(),
            Self::Strict => "strict",
            Self::Auto => "auto, both ends",
            Self::AutoAt(Side::A) => "auto, client only",
            Self::AutoAt(Side::B) => "auto, server only",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    Rstream(Shape),
    /// One of qperf's tests, and the size of its messages.
    Qperf(&'static str, usize),
    /// A ping-pong of datagrams.
    Datagrams,
    /// `sdp-probe`, which does nothing but make a connection for each request.
    ProbeConnecting,
    /// `redis-benchmark` with a connection for each request.
    RedisConnecting,
    /// `redis-benchmark` with so many lasting connections.
    RedisClients(u64),
    /// The benchmark itself, at both ends.
    Bulk(Path),
}

impl Program {
    /// A row is compared with another of the same name, if there is one.
    pub fn name(self) -> String {
        match self {
            Self::Rstream(_) => "rstream".into(),
            Self::Qperf(..) => "qperf".into(),
            Self::Datagrams => "ping-pong".into(),
            Self::Bulk(_) => "sdp-bench".into(),
            Self::ProbeConnecting => "sdp-probe".into(),
            Self::RedisConnecting => "Redis".into(),
            Self::RedisClients(clients) => format!("Redis -c {clients}"),
        }
    }
}

/// One row of a table.
#[derive(Debug)]
pub struct Contender {
    pub transport: Transport,
    pub program: Program,
}

impl Contender {
    /// Runs once, and returns the nanoseconds for each message or request. It panics unless the
    /// module's counters bear out the transport.
    pub fn cost(&self, qperf: &Qperf) -> f64 {
        let transport = self.transport;
        match self.program {
            Program::Rstream(shape) => self.natively(|| rstream::measure(transport, shape)),
            Program::Qperf(test, size) if test.ends_with("_lat") => {
                self.natively(|| qperf.measure(test, size))
            }
            Program::Qperf(test, size) => {
                self.natively(|| size as f64 * 1e9 / qperf.measure(test, size))
            }
            Program::Datagrams => datagram::measure(transport),
            Program::Bulk(path) => paths::measure(path),
            Program::ProbeConnecting => unmodified::probe_connecting(transport),
            Program::RedisConnecting => unmodified::redis_connecting(transport),
            Program::RedisClients(clients) => unmodified::redis_clients(transport, clients),
        }
    }

    /// Takes a figure, and checks that SDP carried the bytes exactly when it was meant to.
    fn natively(&self, measure: impl FnOnce() -> f64) -> f64 {
        Side::B.clear_stats();
        let cost = measure();
        let carried = Side::B.stats()["rx_bytes"] > 0;
        assert_eq!(carried, self.transport == Transport::Sdp, "{self:?}");
        cost
    }
}

/// One table.
pub struct Work {
    pub name: &'static str,
    pub title: &'static str,
    /// The size of a message, if the cost to show is that of a byte.
    pub per_byte: Option<usize>,
    /// Each row's ratio is this transport's cost over its own.
    pub yardstick: Transport,
    pub contenders: Vec<Contender>,
}

/// Every program on every transport.
fn each(programs: impl IntoIterator<Item = Program>, transports: &[Transport]) -> Vec<Contender> {
    let rows = |program| transports.iter().map(move |&transport| Contender { transport, program });
    programs.into_iter().flat_map(rows).collect()
}

/// rstream on all that it can drive, and then these tests of qperf. No program drives both rsockets
/// and raw verbs, so SDP runs under each.
fn native(shape: Shape, qperf_tests: &[(Transport, &'static str)]) -> Vec<Contender> {
    use Transport::*;
    let mut rows = each([Program::Rstream(shape)], &[Sdp, Rsockets, RsocketsNoSpin, Tcp]);
    for &(transport, test) in qperf_tests {
        rows.push(Contender { transport, program: Program::Qperf(test, shape.size) });
    }
    rows
}

fn by_path(path: Path) -> Contender {
    Contender { transport: Transport::Path(path), program: Program::Bulk(path) }
}

pub fn all() -> Vec<Work> {
    use Transport::*;
    const MIB: usize = 1 << 20;
    vec![
        Work {
            name: "latency",
            title: "64-byte ping-pong, one way",
            per_byte: None,
            yardstick: Sdp,
            contenders: native(
                Shape { size: 64, burst: 1, rounds: 2000 },
                &[(Sdp, "sdp_lat"), (Verbs, "rc_lat"), (Tcp, "tcp_lat")],
            ),
        },
        Work {
            name: "bulk",
            title: "1 MiB messages, per byte",
            per_byte: Some(MIB),
            yardstick: Sdp,
            contenders: native(
                Shape { size: MIB, burst: 32, rounds: 1 },
                &[(Sdp, "sdp_bw"), (Verbs, "rc_rdma_read_bw"), (Tcp, "tcp_bw")],
            ),
        },
        Work {
            name: "paths",
            title: "1 MiB messages by each path, per byte",
            per_byte: Some(paths::SIZE),
            yardstick: Transport::Path(paths::Path::Pipelined),
            contenders: paths::Path::STREAMS.map(by_path).into(),
        },
        Work {
            name: "placement",
            title: "Direct placement of 1 MiB, per byte",
            per_byte: Some(paths::SIZE),
            yardstick: Transport::Path(paths::Path::Placed),
            contenders: vec![
                by_path(paths::Path::Placed),
                by_path(paths::Path::PlacedFromMapping),
                Contender {
                    transport: Verbs,
                    program: Program::Qperf("rc_rdma_write_bw", paths::SIZE),
                },
            ],
        },
        Work {
            name: "stream",
            title: "A stream of 64-byte writes with TCP_NODELAY, per write",
            per_byte: None,
            yardstick: Sdp,
            contenders: native(Shape { size: 64, burst: 5000, rounds: 1 }, &[]),
        },
        Work {
            name: "datagram",
            title: "64-byte datagrams, one way",
            per_byte: None,
            yardstick: Sdp,
            contenders: each([Program::Datagrams], &[Sdp, Verbs, Udp]),
        },
        Work {
            name: "connect",
            title: "A connection for each request, per connection",
            per_byte: None,
            yardstick: Tcp,
            contenders: each(
                [Program::ProbeConnecting, Program::RedisConnecting],
                &[Tcp, Auto, AutoAt(Side::A), AutoAt(Side::B)],
            ),
        },
        Work {
            name: "clients",
            title: "Redis GET from 1 to 256 clients, per request",
            per_byte: None,
            yardstick: Tcp,
            contenders: each(
                (0..=8).map(|power| Program::RedisClients(1 << power)),
                &[Tcp, Strict],
            ),
        },
    ]
}
