//! Small exchanges while RDMA fails and is repaired. The client changes the lab's network.

use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::options::{is_on_rdma, MOVING};
use super::stream::{exchange, listen, reply};
use super::{report, End};

/// The pause between exchanges, which leaves a stream busy enough to earn RDMA.
const PACE: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub enum Fault {
    /// The client's RDMA device is deleted, which its module hears of.
    DeviceRemoved,
    /// RoCE's packets to the client vanish.
    SilentLoss,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub enum Period {
    /// The longest exchange, from the fault until the stream is on TCP.
    Stall,
    /// From the repair until the stream is on RDMA.
    Return,
}

impl Fault {
    /// The commands that cause it, and that repair it.
    fn commands(self) -> [&'static str; 2] {
        match self {
            Self::DeviceRemoved => {
                ["rdma link delete rxe_a", "rdma link add rxe_a type rxe netdev veth_a"]
            }
            Self::SilentLoss => [
                "nft table inet loss { chain input { type filter hook input priority 0 ; \
                 udp dport 4791 drop ; } ; }",
                "nft delete table inet loss",
            ],
        }
    }
}

fn run(line: &str) -> io::Result<()> {
    let mut words = line.split_whitespace();
    let status = Command::new(words.next().unwrap_or_default()).args(words).status()?;
    status.success().then_some(()).ok_or_else(|| io::Error::other(format!("{line}: {status}")))
}

/// Exchanges until the stream is `on_rdma` or is not, and returns the longest that one took.
fn exchange_until(stream: &mut TcpStream, on_rdma: bool) -> io::Result<Duration> {
    let (began, mut longest) = (Instant::now(), Duration::ZERO);
    loop {
        let (has_moved, start) = (is_on_rdma(stream)? == on_rdma, Instant::now());
        exchange(stream)?;
        longest = longest.max(start.elapsed());
        if has_moved {
            return Ok(longest);
        }
        (began.elapsed() < MOVING).then_some(()).ok_or(ErrorKind::TimedOut)?;
        thread::sleep(PACE);
    }
}

pub fn ping(end: &End, fault: Fault, period: Period) -> io::Result<()> {
    let (mut stream, [cause, repair]) = (end.connect()?, fault.commands());
    exchange(&mut stream)?;
    report(|| {
        let causing = thread::spawn(|| run(cause));
        let stall = exchange_until(&mut stream, false);
        causing.join().expect("it does not panic")?;
        run(repair)?;
        let (stall, repaired) = (stall?, Instant::now());
        exchange_until(&mut stream, true)?;
        Ok(if period == Period::Stall { stall } else { repaired.elapsed() }.as_nanos())
    })
}

pub fn echo(end: &End) -> io::Result<()> {
    let mut stream = listen(end)?.accept()?.0;
    while reply(&mut stream).is_ok() {}
    Ok(())
}
