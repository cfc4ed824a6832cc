//! Driving `sdp-probe`. `under` is what comes before it on the command line.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::process::{ChildStdout, Command, Stdio};

use serde_json::Value;

use crate::fixture::launch::{command, sockets};
use crate::fixture::{eventually, Background, Side};

pub const PLAIN: &str = "";
pub const PRELOADED: &str = "env LD_PRELOAD=libsdp.so";
pub const AUTO: &str = "sdp run";
pub const STRICT: &str = "sdp run --mode strict";
pub const NATIVE: &str = "sdp run --mode native";
/// Enough to make a connection busy.
pub const BUSY: usize = 512 << 10;

pub struct Probe {
    pub process: Background,
    side: Side,
    said: BufReader<ChildStdout>,
}

impl Probe {
    /// Starts a probe, and waits for its first word. The error is what it said instead of `ok`.
    pub fn start(side: Side, command: &mut Command) -> Result<Self, String> {
        let mut process = Background::spawn(command.stdout(Stdio::piped()));
        let mut probe =
            Self { said: BufReader::new(process.stdout.take().unwrap()), side, process };
        probe.hear().map(|()| probe)
    }

    /// An echo server in B, at a free port of every IPv4 address.
    pub fn server(under: &str) -> (Self, SocketAddr) {
        Self::greeter(under, "")
    }

    /// The same, which speaks first.
    pub fn greeter(under: &str, greeting: &str) -> (Self, SocketAddr) {
        let address = free_address();
        let line = format!("{under} sdp-probe serve 0.0.0.0:{} {greeting}", address.port());
        (Self::start(Side::B, &mut command(Side::B, &line)).unwrap(), address)
    }

    /// A client in A.
    pub fn client(under: &str, address: SocketAddr) -> Result<Self, String> {
        Self::client_with(under, address, "")
    }

    pub fn client_with(under: &str, address: SocketAddr, how: &str) -> Result<Self, String> {
        let line = format!("{under} sdp-probe connect {address} {how}");
        Self::start(Side::A, command(Side::A, &line).stdin(Stdio::piped()))
    }

    fn hear(&mut self) -> Result<(), String> {
        let mut line = String::new();
        self.said.read_line(&mut line).unwrap();
        (line == "ok\n").then_some(()).ok_or(line)
    }

    /// Has a client send that many bytes, and check their echo.
    pub fn try_echo(&mut self, bytes: usize) -> Result<(), String> {
        writeln!(self.process.stdin.as_ref().unwrap(), "{bytes}").unwrap();
        self.hear()
    }

    #[track_caller]
    pub fn echo(&mut self, bytes: usize) {
        self.try_echo(bytes).unwrap();
    }

    /// The probe's sockets, as `sdp sockets` has them.
    pub fn sockets(&self) -> Vec<Value> {
        let holds = |socket: &Value| {
            socket["processes"].as_array().unwrap().iter().any(|p| p["pid"] == self.process.id())
        };
        sockets(self.side).into_iter().filter(holds).collect()
    }

    /// Keeps a client busy until a column of its socket has a value, and returns the socket.
    #[track_caller]
    pub fn settle(&mut self, column: &str, value: &str) -> Value {
        let mut socket = Value::Null;
        eventually(&format!("{column} to be {value}"), || {
            self.echo(BUSY);
            socket = self.sockets().pop().expect("the client has an SDP socket");
            println!("{socket}");
            socket[column] == value
        });
        socket
    }

    /// Panics unless a client's bytes come to go by RDMA, over that transport.
    #[track_caller]
    pub fn assert_rdma(&mut self, transport: &str) -> Value {
        let before = self.settle("transport", transport);
        self.echo(1000);
        let after = self.sockets().pop().unwrap();
        let rise = |column| after[column].as_u64().unwrap() - before[column].as_u64().unwrap();
        assert_eq!((rise("bcopy_tx"), rise("tcp_tx")), (1000, 0));
        after
    }
}

/// An address in B that nothing listens at, and that no other test will get: its port is below
/// those that the kernel hands out, and a file claims it.
pub fn free_address() -> SocketAddr {
    let claim = |port: &u16| File::create_new(format!("/run/lab/port-{port}")).is_ok();
    Side::B.address(false, (20_000..32_768).find(claim).expect("a free port"))
}

/// Panics unless a probe failed with this error.
#[track_caller]
pub fn assert_fails(outcome: Result<Probe, String>, errno: i32) {
    assert_eq!(outcome.err(), Some(format!("{}\n", std::io::Error::from_raw_os_error(errno))));
}
