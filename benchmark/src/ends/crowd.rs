//! Many idle connections, each of which has carried one exchange.

use std::net::TcpStream;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use serde::{Deserialize, Serialize};
use socket2::SockRef;

use super::stream::{exchange, linger, listen, reply, QUIETING};
use super::{report, End};

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub enum Cost {
    /// The rise of the kernel's slabs on the client's host, which in the lab has both ends.
    Memory,
    /// The time that the client takes to close them.
    Closing,
}

/// Waits for what earlier connections have left to be freed.
fn slab_bytes() -> io::Result<u128> {
    thread::sleep(QUIETING);
    let text = fs::read_to_string("/proc/meminfo")?;
    let field = text.lines().find_map(|line| line.strip_prefix("Slab:")?.strip_suffix("kB"));
    let kib = field.and_then(|field| field.trim().parse::<u128>().ok());
    kib.map(|kib| kib << 10).ok_or_else(|| io::Error::other("/proc/meminfo has no Slab"))
}

/// With a reset for a close, none is left in TIME-WAIT to disturb the next sample.
fn open_one(end: &End) -> io::Result<TcpStream> {
    let mut stream = end.connect()?;
    SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
    exchange(&mut stream).map(|()| stream)
}

pub fn open(end: &End, cost: Cost) -> io::Result<()> {
    report(|| {
        let before = slab_bytes()?;
        let streams = (0..end.count).map(|_| open_one(end)).collect::<io::Result<Vec<_>>>()?;
        let (memory, start) = (slab_bytes()?.saturating_sub(before), Instant::now());
        drop(streams);
        Ok(if cost == Cost::Memory { memory } else { start.elapsed().as_nanos() })
    })
}

pub fn hold(end: &End) -> io::Result<()> {
    let listener = listen(end)?;
    let open = |_| listener.accept().and_then(|(mut s, _)| reply(&mut s).map(|()| s));
    let _streams = (0..end.count).map(open).collect::<io::Result<Vec<_>>>()?;
    linger()
}
