//! An echo server whose sockets are io_uring's own: no system call makes them, and no descriptor names them.

use std::net::SocketAddrV4;
use std::thread;

use io_uring::types::{DestinationSlot, Fixed};
use io_uring::{opcode, squeue, IoUring};

use crate::fixture::launch::await_listener;
use crate::fixture::Side;
use crate::suites::differential::sys::submit;

const LISTENER: Fixed = Fixed(0);
const STREAM: Fixed = Fixed(1);

/// Runs one request to its end. Returns its result, and its buffer.
fn call(
    ring: &mut IoUring,
    data: &[u8],
    build: impl FnOnce(*mut u8, u32) -> squeue::Entry,
) -> (usize, Vec<u8>) {
    let buffer = submit(ring, data, build);
    ring.submit_and_wait(1).unwrap();
    let result = ring.completion().next().unwrap().result();
    (result.try_into().unwrap_or_else(|_| panic!("error {result}")), buffer())
}

/// Starts it in B. It serves one connection.
pub fn serve(port: u16) -> thread::JoinHandle<()> {
    let server = thread::spawn(move || {
        Side::B.enter();
        let ring = &mut IoUring::new(4).unwrap();
        ring.submitter().register_files_sparse(2).unwrap();
        let slot = |file: Fixed| DestinationSlot::try_from_slot_target(file.0).ok();
        let address = SocketAddrV4::new(Side::B.ipv4(), port);
        let family = (libc::AF_INET as u16).to_ne_bytes();
        let name = [&family[..], &port.to_be_bytes(), &address.ip().octets(), &[0; 8]].concat();
        let socket = opcode::Socket::new(libc::AF_INET, libc::SOCK_STREAM, 0);
        call(ring, &[], |_, _| socket.file_index(slot(LISTENER)).build());
        call(ring, &name, |name, length| opcode::Bind::new(LISTENER, name.cast(), length).build());
        call(ring, &[], |_, _| opcode::Listen::new(LISTENER, 1).build());
        let accept = opcode::Accept::new(LISTENER, std::ptr::null_mut(), std::ptr::null_mut());
        call(ring, &[], |_, _| accept.file_index(slot(STREAM)).build());
        loop {
            let (count, bytes) =
                call(ring, &[0; 8192], |to, length| opcode::Recv::new(STREAM, to, length).build());
            if count == 0 {
                return;
            }
            let send = |from: *mut u8, length| {
                opcode::Send::new(STREAM, from, length).flags(libc::MSG_WAITALL).build()
            };
            assert_eq!(call(ring, &bytes[..count], send).0, count);
        }
    });
    await_listener(Side::B, port);
    server
}
