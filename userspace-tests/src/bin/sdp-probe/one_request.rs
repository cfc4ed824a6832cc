//! Connections that carry one small request each, with no other work to hide what they cost.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Instant;

const REQUEST: [u8; 64] = [b'?'; 64];

pub fn answer(address: &str) -> io::Result<()> {
    let listener = TcpListener::bind(address)?;
    println!("ok");
    loop {
        let (mut stream, mut request) = (listener.accept()?.0, [0; REQUEST.len()]);
        stream.read_exact(&mut request)?;
        stream.write_all(&request)?;
    }
}

pub fn ask(address: SocketAddr, count: u32) -> io::Result<()> {
    let start = Instant::now();
    for _ in 0..count {
        let (mut stream, mut echo) = (TcpStream::connect(address)?, [0; REQUEST.len()]);
        stream.write_all(&REQUEST)?;
        stream.read_exact(&mut echo)?;
        assert!(echo == REQUEST && stream.read(&mut echo)? == 0, "the echo differs");
    }
    println!("{}", start.elapsed().as_nanos());
    Ok(())
}
