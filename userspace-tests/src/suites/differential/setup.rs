//! Situations that several cases start from.

use std::fs::File;
use std::io::Write;

use libc::{SOL_SOCKET, SOL_TCP};
use nix::sys::memfd::{memfd_create, MFdFlags};
use socket2::Socket;

use super::sys::opt;
use super::{Run, Sock};
use crate::fixture::network::{filter, Undo};
use crate::fixture::Side;

/// How much a clogged client has sent.
pub const CLOG: usize = 400 << 10;

/// Data in which a byte that is lost, repeated or moved shows.
pub fn counting(length: usize) -> Vec<u8> {
    let mut data = Vec::with_capacity(length + 4);
    for word in 0..length.div_ceil(4) as u32 {
        data.extend_from_slice(&word.wrapping_mul(0x9e37_79b1).to_le_bytes());
    }
    data.truncate(length);
    data
}

pub fn file_with(data: &[u8]) -> File {
    let mut file = File::from(memfd_create(c"data", MFdFlags::MFD_CLOEXEC).unwrap());
    file.write_all(data).unwrap();
    file
}

pub fn small_buffers(socket: &Socket) {
    socket.set_send_buffer_size(32 << 10).unwrap();
    socket.set_recv_buffer_size(32 << 10).unwrap();
}

/// Room at the receiver for all that a case sends, so that none of it depends on capacities.
pub fn large_buffers(socket: &Socket) {
    opt!(SOL_SOCKET, SO_SNDBUFFORCE).set(socket, 2 << 20).unwrap();
    opt!(SOL_SOCKET, SO_RCVBUFFORCE).set(socket, 2 << 20).unwrap();
}

/// A hidden pair whose client holds data that cannot leave until the server reads.
pub fn clogged(run: &Run) -> (Sock, Sock) {
    let (client, server) = run.pair_with(small_buffers);
    client.hide();
    server.hide();
    opt!(SOL_SOCKET, SO_SNDBUFFORCE).set(client.raw(), 4 * CLOG as i32).unwrap();
    assert_eq!(client.raw().send_with_flags(&counting(CLOG), libc::MSG_DONTWAIT).unwrap(), CLOG);
    (client, server)
}

/// Probes after a second of silence and then each second, `count` times.
pub fn keep_alive(socket: &Sock, count: i32) {
    socket.set(opt!(SOL_TCP, TCP_KEEPIDLE), 1);
    socket.set(opt!(SOL_TCP, TCP_KEEPINTVL), 1);
    socket.set(opt!(SOL_TCP, TCP_KEEPCNT), count);
    socket.set(opt!(SOL_SOCKET, SO_KEEPALIVE), 1);
}

/// Drops every packet between the sides for as long as it lives, with no sign to either.
///
/// A queueing discipline will not do: a send fails while one is being put in place, and soft-RoCE
/// then gives up the queue pair that carries every later connection request.
pub fn cut_link() -> [Undo; 2] {
    [Side::A, Side::B]
        .map(|side| filter(side, "prerouting", &format!("iifname {} drop", side.link())))
}
