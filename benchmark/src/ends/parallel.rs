//! Messages one way on many connections at once, with a thread for each at both ends.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::thread;

use super::flow::pages;
use super::stream::{linger, listen};
use super::End;

/// A connection, and its buffer.
type Lane = (TcpStream, &'static mut [u8]);

fn lanes(
    streams: u64,
    size: usize,
    open: impl Fn() -> io::Result<TcpStream>,
) -> io::Result<Vec<Lane>> {
    let lane = |stream: TcpStream| stream.set_nodelay(true).map(|()| (stream, pages(size)));
    (0..streams).map(|_| open().and_then(lane)).collect()
}

/// Divides so many messages among the lanes, and has each do its share.
fn share(
    lanes: &mut [Lane],
    messages: u64,
    work: fn(&mut Lane, u64) -> io::Result<()>,
) -> io::Result<()> {
    let each = messages.div_ceil(lanes.len() as u64);
    thread::scope(|scope| {
        let threads: Vec<_> =
            lanes.iter_mut().map(|lane| scope.spawn(move || work(lane, each))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("it does not panic"))
    })
}

pub fn send(end: &End, size: usize, streams: u64) -> io::Result<()> {
    let mut lanes = lanes(streams, size, || end.connect())?;
    end.time(|messages| {
        share(&mut lanes, messages, |(stream, message), count| {
            (0..count).try_for_each(|_| stream.write_all(message))?;
            stream.read_exact(&mut [0])
        })
    })
}

pub fn receive(end: &End, size: usize, streams: u64) -> io::Result<()> {
    let listener = listen(end)?;
    let mut lanes = lanes(streams, size, || Ok(listener.accept()?.0))?;
    for messages in [end.warm_up_count(), end.count] {
        share(&mut lanes, messages, |(stream, buffer), count| {
            (0..count).try_for_each(|_| stream.read_exact(buffer))?;
            stream.write_all(b"!")
        })?;
    }
    linger()
}
