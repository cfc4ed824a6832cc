// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Direct placement: the client puts a text straight into the server's memory.
//!
//! ```text
//! placement ADDRESS PORT         the server
//! placement ADDRESS PORT TEXT    the client
//! ```

use std::env;
use std::error::Error;
use std::io::{self, Read, Write};
use std::net::SocketAddrV4;

use sdp_iomap::{iomap, iounmap, iowrite};
use socket2::{SockAddr, Socket, Type};

fn serve(listener: Socket, address: &SockAddr) -> io::Result<()> {
    listener.bind(address)?;
    listener.listen(1)?;
    let mut board = [0; 4095];
    let (mut socket, place) = (listener.accept()?.0, &raw mut board[..]);

    // SAFETY: The board is not touched until it is unmapped, and the socket is closed before it goes.
    let offset = unsafe { iomap(&socket, place, libc::PROT_WRITE, -1) }?;
    socket.write_all(&offset.to_be_bytes())?;
    socket.read_exact(&mut [0])?;
    iounmap(&socket, place)?;
    println!("{}", String::from_utf8_lossy(&board).trim_end_matches('\0'));
    Ok(())
}

fn post(mut socket: Socket, address: &SockAddr, text: &str) -> io::Result<()> {
    socket.connect(address)?;
    // Once this has arrived, so has the mapping.
    let mut offset = [0; 8];
    socket.read_exact(&mut offset)?;
    iowrite(&socket, text.as_bytes(), i64::from_be_bytes(offset), 0)?;
    // And once this has, so has the text.
    socket.write_all(&[0])
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let ([host, port] | [host, port, _]) = &arguments[..] else {
        return Err("usage: placement ADDRESS PORT [TEXT]".into());
    };
    let address = SocketAddrV4::new(host.parse()?, port.parse()?).into();
    let socket = Socket::new(sdp_abi::AF_INET_SDP.into(), Type::STREAM, None)?;
    Ok(match arguments.get(2) {
        Some(text) => post(socket, &address, text),
        None => serve(socket, &address),
    }?)
}
