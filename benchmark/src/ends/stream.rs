//! Small messages and short connections, by blocking calls.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use sdp_abi::{SDP_TRANSPORT_TCP, SDP_TRANSPORT_UPGRADED};

use super::options::move_to;
use super::{announce, End, SMALL};

/// Long enough for every timer that a new connection starts to have run out.
pub const QUIETING: Duration = Duration::from_secs(3);

pub fn listen(end: &End) -> io::Result<TcpListener> {
    TcpListener::bind(end.address).inspect(|_| announce())
}

/// Keeps a server's connections open until it is killed.
pub fn linger() -> io::Result<()> {
    io::stdin().read_line(&mut String::new()).map(drop)
}

pub fn exchange(stream: &mut TcpStream) -> io::Result<()> {
    let mut message = [b'?'; SMALL];
    stream.write_all(&message)?;
    stream.read_exact(&mut message)
}

pub fn reply(stream: &mut TcpStream) -> io::Result<()> {
    let mut message = [0; SMALL];
    stream.read_exact(&mut message)?;
    stream.write_all(&message)
}

/// Each idle connection has carried one request.
pub fn ping(end: &End, idle: u64) -> io::Result<()> {
    let open = |_| end.connect().and_then(|mut s| exchange(&mut s).map(|()| s));
    let mut streams = (0..=idle).map(open).collect::<io::Result<Vec<_>>>()?;
    if idle > 0 {
        thread::sleep(QUIETING);
    }
    end.time_each(|| exchange(&mut streams[idle as usize / 2]))
}

pub fn echo(end: &End, idle: u64) -> io::Result<()> {
    let listener = listen(end)?;
    let open = |_| listener.accept().and_then(|(mut s, _)| reply(&mut s).map(|()| s));
    let mut streams = (0..=idle).map(open).collect::<io::Result<Vec<_>>>()?;
    for _ in 0..end.warm_up_count() + end.count {
        reply(&mut streams[idle as usize / 2])?;
    }
    linger()
}

/// The server closes first, and the client waits for that, so connections do not overlap.
pub fn connect(end: &End) -> io::Result<()> {
    end.time_each(|| TcpStream::connect(end.address)?.read(&mut [0]).map(drop))
}

pub fn accept(end: &End) -> io::Result<()> {
    listen(end)?.incoming().try_for_each(|stream| stream.map(drop))
}

pub fn ask(end: &End) -> io::Result<()> {
    end.time_each(|| {
        let mut stream = TcpStream::connect(end.address)?;
        exchange(&mut stream)?;
        stream.read(&mut [0]).map(drop)
    })
}

pub fn answer(end: &End) -> io::Result<()> {
    listen(end)?.incoming().try_for_each(|stream| reply(&mut stream?))
}

pub fn come_and_go(end: &End) -> io::Result<()> {
    let mut stream = TcpStream::connect(end.address)?;
    end.time_each(|| {
        move_to(&stream, SDP_TRANSPORT_UPGRADED)?;
        move_to(&stream, SDP_TRANSPORT_TCP)?;
        exchange(&mut stream)
    })
}
