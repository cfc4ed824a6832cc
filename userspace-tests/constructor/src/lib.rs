//! Preloaded beside `libsdp.so`, this listens and connects before the program starts, and in one
//! order of the two before `libsdp.so` has started either.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

#[used]
#[link_section = ".init_array"]
static CONSTRUCTOR: extern "C" fn() = start;

extern "C" fn start() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    TcpStream::connect(listener.local_addr().unwrap()).unwrap().write_all(b"constructed").unwrap();
    let mut message = String::new();
    listener.accept().unwrap().0.read_to_string(&mut message).unwrap();
    println!("{message}");
}
