//! A small program that uses plain TCP, for the tests of `libsdp.so` and `sdp run` to launch.
//!
//! ```text
//! sdp-probe serve ADDRESS [GREETING]   echo on every connection; `-` is a listener on stdin
//! sdp-probe connect ADDRESS [HOW]      then echo as many bytes as each line of stdin says
//! sdp-probe awkward                    make unusual calls, and print how they end
//! ```
//!
//! HOW is `mptcp`, `fastopen` or `greeted`. The first line that a server or `connect` prints is
//! `ok` or the error.

mod awkward;

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::{env, thread};

use sdp_tests::fixture::pattern;
use socket2::{Domain, Protocol, Socket, Type};

/// How much is sent before its echo is awaited.
const CHUNK: usize = 32 << 10;

fn main() {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let word = |index: usize| arguments.get(index).map_or("", String::as_str);
    let outcome = match word(0) {
        "serve" => serve(word(1), word(2)),
        "connect" => connect(word(1).parse().expect("an address"), word(2)),
        "awkward" => awkward::run(),
        other => panic!("no such command: {other}"),
    };
    if let Err(error) = outcome {
        println!("{error}");
    }
}

fn serve(address: &str, greeting: &str) -> io::Result<()> {
    let listener = match address {
        "-" => io::stdin().as_fd().try_clone_to_owned()?.into(),
        _ => TcpListener::bind(address)?,
    };
    println!("ok");
    loop {
        let ((stream, _), greeting) = (listener.accept()?, greeting.to_owned());
        thread::spawn(move || {
            stream.set_nodelay(true)?;
            (&stream).write_all(greeting.as_bytes())?;
            io::copy(&mut &stream, &mut &stream)
        });
    }
}

fn connect(address: SocketAddr, how: &str) -> io::Result<()> {
    let protocol = (how == "mptcp").then_some(Protocol::MPTCP);
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, protocol)?;
    if how == "fastopen" {
        socket.send_to_with_flags(b"!", &address.into(), libc::MSG_FASTOPEN)?;
    } else {
        socket.connect(&address.into())?;
    }
    let mut stream = TcpStream::from(socket);
    stream.set_nodelay(true)?;
    if matches!(how, "fastopen" | "greeted") {
        let mut first = [0];
        stream.read_exact(&mut first)?;
        assert_eq!(&first, b"!");
    }
    println!("ok");
    for line in io::stdin().lines() {
        let data = pattern::bytes(1, line?.parse().expect("a number of bytes"));
        for chunk in data.chunks(CHUNK) {
            let mut echo = vec![0; chunk.len()];
            stream.write_all(chunk)?;
            stream.read_exact(&mut echo)?;
            assert!(echo == chunk, "the echo differs");
        }
        println!("ok");
    }
    Ok(())
}
