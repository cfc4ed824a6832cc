//! `sdp-bench end`: a client or a server for what no outside program measures.
//!
//! A server prints a line once it listens. A client warms up, prints a line, waits for one, does
//! its job, prints the nanoseconds that it took, and waits again. Both are ended by their agents.

mod datagram;
mod flow;
mod rdma_cm;
mod stream;

use std::io;
use std::net::SocketAddr;
use std::time::Instant;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

pub use flow::Path;

/// The size of a small message.
const SMALL: usize = 64;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub enum Job {
    /// A small message and its echo, while so many other connections do nothing.
    PingPong { idle: u64 },
    /// A message one way, to a reader that waits with as large a buffer.
    Flow { size: u64, path: Path },
    /// Connect, accept and close.
    Connect,
    /// The same, with one small request and its echo.
    Request,
    /// A small datagram and its echo.
    Datagrams,
}

impl Job {
    pub fn size(self) -> Option<u64> {
        match self {
            Self::PingPong { .. } | Self::Datagrams => Some(SMALL as u64),
            Self::Flow { size, .. } => Some(size),
            Self::Connect | Self::Request => None,
        }
    }

    /// How many of the things that a cost is given for it has.
    pub fn messages(self) -> u64 {
        match self {
            Self::PingPong { .. } | Self::Datagrams => 2,
            Self::Flow { .. } | Self::Connect | Self::Request => 1,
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
    /// Whether to do without launching: with SDP's datagram sockets, or connections of rdma_cm.
    pub by_rdma: bool,
}

impl End {
    fn warm_up_count(&self) -> u64 {
        self.count.div_ceil(4)
    }

    /// Conducts a client, given what does its job so many times.
    fn time(&self, mut job: impl FnMut(u64) -> io::Result<()>) -> io::Result<()> {
        let pause = || io::stdin().read_line(&mut String::new()).map(drop);
        job(self.warm_up_count())?;
        println!("ready");
        pause()?;
        let start = Instant::now();
        job(self.count)?;
        println!("{}", start.elapsed().as_nanos());
        pause()
    }

    /// The same, given what does it once.
    fn time_each(&self, mut job: impl FnMut() -> io::Result<()>) -> io::Result<()> {
        self.time(|count| (0..count).try_for_each(|_| job()))
    }
}

fn announce() {
    println!("listening");
}

pub fn run(description: &str) -> Result<()> {
    let end: End = serde_json::from_str(description)?;
    let outcome = match (end.job, end.is_server) {
        (Job::PingPong { idle }, true) => stream::echo(&end, idle),
        (Job::PingPong { idle }, false) => stream::ping(&end, idle),
        (Job::Flow { size, path }, true) => flow::receive(&end, size as usize, path),
        (Job::Flow { size, path }, false) => flow::send(&end, size as usize, path),
        (Job::Connect, true) if end.by_rdma => rdma_cm::accept(&end),
        (Job::Connect, false) if end.by_rdma => rdma_cm::connect(&end),
        (Job::Connect, true) => stream::accept(&end),
        (Job::Connect, false) => stream::connect(&end),
        (Job::Request, true) => stream::answer(&end),
        (Job::Request, false) => stream::ask(&end),
        (Job::Datagrams, true) => datagram::echo(&end),
        (Job::Datagrams, false) => datagram::ping(&end),
    };
    outcome.with_context(|| format!("{:?} at {}", end.job, end.address))
}
