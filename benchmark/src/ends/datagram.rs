//! A ping-pong of datagrams. Both ends sleep while they wait, as perftest's do.

use std::io;
use std::net::UdpSocket;
use std::thread;
use std::time::Duration;

use sdp_abi::{AF_INET6_SDP, AF_INET_SDP};
use socket2::{Domain, Socket, Type};

use super::{announce, End, SMALL};

/// The first datagrams go over UDP, while each side makes its queue pair.
const INTRODUCTIONS: usize = 10;
const INTRODUCTION_PAUSE: Duration = Duration::from_millis(20);

fn open(end: &End) -> io::Result<Socket> {
    let sdp = if end.address.is_ipv4() { AF_INET_SDP } else { AF_INET6_SDP };
    let family = if end.by_rdma { sdp.into() } else { Domain::for_address(end.address) };
    Socket::new(family, Type::DGRAM, None)
}

/// Neither end sets a timeout, which would cost a timer for each receive.
pub fn ping(end: &End) -> io::Result<()> {
    let (socket, mut message) = (UdpSocket::from(open(end)?), [0; SMALL]);
    let mut exchange = || {
        socket.send_to(&message, end.address)?;
        socket.recv_from(&mut message).map(drop)
    };
    for _ in 0..INTRODUCTIONS {
        exchange()?;
        thread::sleep(INTRODUCTION_PAUSE);
    }
    end.time_each(exchange)
}

pub fn echo(end: &End) -> io::Result<()> {
    let socket = open(end)?;
    socket.bind(&end.address.into())?;
    announce();
    let (socket, mut message) = (UdpSocket::from(socket), [0; SMALL]);
    loop {
        let from = socket.recv_from(&mut message)?.1;
        socket.send_to(&message, from)?;
    }
}
