//! `sdp-bench end`: a client or a server for what no outside program measures.
//!
//! A server prints a line once it listens. A client warms up, prints a line, waits for one, does
//! its job, prints the nanoseconds that it took, and waits again. Both are ended by their agents.

mod cm;
mod crowd;
mod datagram;
mod failover;
mod flow;
mod options;
mod parallel;
mod rdma_cm;
mod stream;
mod verbs;

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::time::Instant;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

pub use crowd::Cost;
pub use failover::{Fault, Period};
pub use flow::Path;

/// The size of a small message.
const SMALL: usize = 64;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub enum Job {
    /// A small message and its echo, while so many other connections do nothing.
    PingPong { idle: u64 },
    /// A message one way, to a reader that waits with as large a buffer.
    Flow { size: u64, path: Path },
    /// The same, on one of so many connections that all are at it.
    Parallel { size: u64, streams: u64 },
    /// Connect, accept and close.
    Connect,
    /// The same, with one small request and its echo.
    Request,
    /// A connection in auto mode moves to RDMA and back, and has an exchange when it is back.
    Move,
    /// A small datagram and its echo.
    Datagrams,
    /// Small exchanges, while RDMA fails and is repaired.
    Failover(Fault, Period),
    /// A connection that carries one exchange, and stays idle beside the others.
    Crowd(Cost),
}

impl Job {
    pub fn size(self) -> Option<u64> {
        match self {
            Self::PingPong { .. } | Self::Datagrams => Some(SMALL as u64),
            Self::Flow { size, .. } | Self::Parallel { size, .. } => Some(size),
            Self::Connect | Self::Request | Self::Move | Self::Failover(..) | Self::Crowd(_) => {
                None
            }
        }
    }

    /// How many of the things that a cost is given for it has.
    pub fn messages(self) -> u64 {
        match self {
            Self::PingPong { .. } | Self::Datagrams => 2,
            _ => 1,
        }
    }
}

/// What one end is to do. Its streams are TCP's, unless it is launched on another transport.
#[derive(Deserialize, Serialize)]
pub struct End {
    pub is_server: bool,
    pub address: SocketAddr,
    pub job: Job,
    pub count: u64,
    /// Whether to do without launching: with SDP's datagram sockets, or on raw verbs.
    pub by_rdma: bool,
    /// Whether a client is to ask for RDMA, and wait for it, before it begins.
    pub asks: bool,
}

impl End {
    fn warm_up_count(&self) -> u64 {
        self.count.div_ceil(4)
    }

    fn connect(&self) -> io::Result<TcpStream> {
        let stream = TcpStream::connect(self.address)?;
        if self.asks {
            options::move_to(&stream, sdp_abi::SDP_TRANSPORT_UPGRADED)?;
        }
        Ok(stream)
    }

    /// Conducts a client, given what does its job so many times.
    fn time(&self, mut job: impl FnMut(u64) -> io::Result<()>) -> io::Result<()> {
        job(self.warm_up_count())?;
        report(|| {
            let start = Instant::now();
            job(self.count).map(|()| start.elapsed().as_nanos())
        })
    }

    /// The same, given what does it once.
    fn time_each(&self, mut job: impl FnMut() -> io::Result<()>) -> io::Result<()> {
        self.time(|count| (0..count).try_for_each(|_| job()))
    }
}

/// Conducts a client that has warmed up, given what measures its figure.
fn report(measure: impl FnOnce() -> io::Result<u128>) -> io::Result<()> {
    let pause = || io::stdin().read_line(&mut String::new()).map(drop);
    println!("ready");
    pause()?;
    println!("{}", measure()?);
    pause()
}

fn announce() {
    println!("listening");
}

pub fn run(description: &str) -> Result<()> {
    let end: End = serde_json::from_str(description)?;
    let outcome = match (end.job, end.is_server) {
        (Job::PingPong { .. }, true) if end.by_rdma => verbs::echo(&end),
        (Job::PingPong { .. }, false) if end.by_rdma => verbs::ping(&end),
        (Job::PingPong { idle }, true) => stream::echo(&end, idle),
        (Job::PingPong { idle }, false) => stream::ping(&end, idle),
        (Job::Flow { size, path }, true) => flow::receive(&end, size as usize, path),
        (Job::Flow { size, path }, false) => flow::send(&end, size as usize, path),
        (Job::Parallel { size, streams }, true) => parallel::receive(&end, size as usize, streams),
        (Job::Parallel { size, streams }, false) => parallel::send(&end, size as usize, streams),
        (Job::Connect, true) if end.by_rdma => rdma_cm::accept(&end),
        (Job::Connect, false) if end.by_rdma => rdma_cm::connect(&end),
        (Job::Connect, true) => stream::accept(&end),
        (Job::Connect, false) => stream::connect(&end),
        (Job::Request, true) => stream::answer(&end),
        (Job::Request, false) => stream::ask(&end),
        (Job::Move, false) => stream::come_and_go(&end),
        (Job::Failover(..) | Job::Move, true) => failover::echo(&end),
        (Job::Failover(fault, period), false) => failover::ping(&end, fault, period),
        (Job::Crowd(_), true) => crowd::hold(&end),
        (Job::Crowd(cost), false) => crowd::open(&end, cost),
        (Job::Datagrams, true) => datagram::echo(&end),
        (Job::Datagrams, false) => datagram::ping(&end),
    };
    outcome.with_context(|| format!("{:?} at {}", end.job, end.address))
}
