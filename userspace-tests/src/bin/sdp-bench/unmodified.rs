//! Programs that know only TCP, with and without `sdp run`. The client is in A and the server in B.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use sdp_tests::fixture::launch::{await_listener, command, scratch, Mode, Traffic};
use sdp_tests::fixture::{eventually, eventually_within, output, Background, Side};

use crate::fresh_port;
use crate::work::Transport;

/// How many one-request connections make a figure.
const CONNECTIONS: u64 = 2000;
/// The fewest requests that make a figure with lasting connections.
const REQUESTS: u64 = 2000;
/// And the fewest for each client, since Redis serves them in turn and the count can stop anywhere.
const REQUESTS_EACH: u64 = 40;
/// How often Redis is asked for its count. Each asking costs as much as a few requests.
const GLANCE: Duration = Duration::from_millis(250);
/// How long hundreds of clients may take under emulation.
const PATIENCE: Duration = Duration::from_secs(300);

/// The mode of `sdp run` at one end, if it is used there.
fn mode(transport: Transport, side: Side) -> Option<Mode> {
    let is_auto = [Transport::Auto, Transport::AutoAt(side)].contains(&transport);
    (transport == Transport::Strict).then_some(Mode::Strict).or(is_auto.then_some(Mode::Auto))
}

fn launch(transport: Transport, side: Side, line: &str) -> Command {
    mode(transport, side).map_or_else(|| command(side, line), |mode| mode.run(side, line))
}

/// Starts a server, whose command line ends where its port goes.
fn serve(transport: Transport, line: &str) -> (Background, u16) {
    let port = fresh_port();
    let mut server = launch(transport, Side::B, &format!("{line}{port}"));
    let server = Background::spawn(server.stdout(Stdio::null()));
    await_listener(Side::B, port);
    (server, port)
}

fn serve_redis(transport: Transport) -> (Background, u16) {
    let files = format!("--dir {0} --unixsocket {0}/redis", scratch());
    serve(transport, &format!("redis-server --protected-mode no {files} --port "))
}

/// Takes a figure, and checks that the module saw the connections at the ends under `sdp run`, and
/// at no other.
fn connecting(transport: Transport, measure: impl FnOnce() -> f64) -> f64 {
    let traffic = Traffic::afresh();
    let cost = measure();
    for side in Side::BOTH {
        let counters = traffic.of(side);
        let stayed = counters.iter().filter(|(label, _)| label.starts_with("stayed_tcp "));
        let seen = counters["upgrades"] + stayed.map(|(_, count)| count).sum::<u64>();
        let is_right =
            if mode(transport, side).is_some() { seen >= CONNECTIONS } else { seen == 0 };
        assert!(is_right, "{transport:?} at {side:?}: {counters:?}");
    }
    cost
}

/// The nanoseconds for a connection that echoes 64 bytes.
pub fn probe_connecting(transport: Transport) -> f64 {
    connecting(transport, || {
        let (_server, port) = serve(transport, "sdp-probe answer 0.0.0.0:");
        let line = format!("sdp-probe ask {} {CONNECTIONS}", Side::B.address(false, port));
        let said = output(&mut launch(transport, Side::A, &line));
        said.trim().parse::<f64>().expect(&said) / CONNECTIONS as f64
    })
}

fn redis_benchmark(transport: Transport, port: u16, options: &str) -> Command {
    let line = format!("redis-benchmark -h {} -p {port} -t get --csv {options}", Side::B.ipv4());
    launch(transport, Side::A, &line)
}

/// The nanoseconds for a connection that carries one GET.
pub fn redis_connecting(transport: Transport) -> f64 {
    connecting(transport, || {
        let (_server, port) = serve_redis(transport);
        let options = format!("-k 0 -c 1 -n {CONNECTIONS}");
        let said = output(&mut redis_benchmark(transport, port, &options));
        let rate = said.lines().find_map(|line| line.strip_prefix("\"GET\",\"")?.split('"').next());
        1e9 / rate.and_then(|rate| rate.parse::<f64>().ok()).expect(&said)
    })
}

/// Redis's own counters, through its Unix socket.
struct Info(BufReader<UnixStream>);

impl Info {
    fn open() -> Self {
        let mut stream = None;
        eventually("Redis's Unix socket", || {
            stream = UnixStream::connect(scratch() + "/redis").ok();
            stream.is_some()
        });
        Self(BufReader::new(stream.expect("it has connected")))
    }

    /// Some fields, all from one moment.
    fn read<const N: usize>(&mut self, fields: [&str; N]) -> [u64; N] {
        self.0.get_mut().write_all(b"INFO server clients stats\r\n").expect("asking Redis");
        let mut head = String::new();
        self.0.read_line(&mut head).expect("hearing Redis");
        let length: usize = head.trim_start_matches('$').trim().parse().expect(&head);
        let mut text = vec![0; length + "\r\n".len()];
        self.0.read_exact(&mut text).expect("hearing Redis");
        let text = String::from_utf8_lossy(&text);
        fields.map(|field| {
            let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
            value.and_then(|value| value.parse().ok()).expect(field)
        })
    }

    /// Waits for at least so many more requests, and returns how many came in how many microseconds.
    fn count(&mut self, requests: u64) -> (u64, u64) {
        const FIELDS: [&str; 2] = ["total_commands_processed", "server_time_usec"];
        let (first, mut last, mut own) = (self.read(FIELDS), [0; 2], 0);
        eventually_within(PATIENCE, "the clients' requests", || {
            thread::sleep(GLANCE);
            (last, own) = (self.read(FIELDS), own + 1);
            last[0] - first[0] - own >= requests
        });
        (last[0] - first[0] - own, last[1] - first[1])
    }
}

/// The nanoseconds for a GET, once every client is connected and at work.
pub fn redis_clients(transport: Transport, clients: u64) -> f64 {
    let traffic = Traffic::afresh();
    let (_server, port) = serve_redis(transport);
    let mut load = redis_benchmark(transport, port, &format!("-c {clients} -n {}", i32::MAX));
    let _load = Background::spawn(load.stdout(Stdio::null()));
    let mut info = Info::open();
    eventually_within(PATIENCE, "every client", || info.read(["connected_clients"])[0] > clients);
    info.count(2 * clients);

    let before = traffic.of(Side::B)["rx_bytes"];
    let (requests, microseconds) = info.count(REQUESTS.max(REQUESTS_EACH * clients));
    let by_rdma = traffic.of(Side::B)["rx_bytes"] - before;
    if transport == Transport::Strict {
        const GET: &str = "*2\r\n$3\r\nGET\r\n$16\r\nkey:__rand_int__\r\n";
        // Each client may have had one request waiting already.
        assert!(by_rdma >= (requests - clients) * GET.len() as u64, "{by_rdma} for {requests}");
    } else {
        assert_eq!(by_rdma, 0);
    }
    1000.0 * microseconds as f64 / requests as f64
}
