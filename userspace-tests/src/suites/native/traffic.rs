//! Checked transfers, and the counters that they leave.

use std::io::{Read, Write};
use std::thread;

use socket2::Socket;

use crate::fixture::{eventually, pattern, Side, Stats};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
const SEED: u64 = 27;

/// Sends `total` bytes of the stream, in writes of `size`.
pub fn send(mut socket: &Socket, total: usize, size: usize) {
    pattern::bytes(SEED, total).chunks(size).for_each(|chunk| socket.write_all(chunk).unwrap());
}

/// Receives what `send` sent, through calls of `read` for at most `size` bytes.
pub fn receive_by(total: usize, size: usize, mut read: impl FnMut(&mut [u8]) -> usize) {
    let (mut buffer, mut done) = (vec![1; total], 0);
    while done < total {
        let count = read(&mut buffer[done..total.min(done + size)]);
        assert_ne!(count, 0, "the stream ended after {done} bytes");
        done += count;
    }
    pattern::check(SEED, 0, &buffer);
}

/// Receives what `send` sent, in blocking reads of at most `size`.
pub fn receive(mut socket: &Socket, total: usize, size: usize) {
    receive_by(total, size, |buffer| socket.read(buffer).unwrap());
}

/// Runs a sender and a receiver at once.
pub fn both(sender: impl FnOnce() + Send, receiver: impl FnOnce() + Send) {
    thread::scope(|scope| {
        scope.spawn(receiver);
        scope.spawn(sender);
    });
}

/// Moves `total` bytes in blocking calls of `size`.
pub fn transfer(from: &Socket, to: &Socket, total: usize, size: usize) {
    both(|| send(from, total, size), || receive(to, total, size));
}

/// A short message each way.
pub fn exchange(client: &Socket, server: &Socket) {
    for (from, to) in [(client, server), (server, client)] {
        send(from, 64, 64);
        receive(to, 64, 64);
    }
}

/// Waits until no connection is left on either side.
pub fn settle() {
    eventually("every connection to end", || {
        Side::BOTH.iter().all(|side| side.stats()["connections"] == 0)
    });
}

/// The counters of A and B for `work` alone, which must be part of an exclusive test.
pub fn counted(work: impl FnOnce()) -> [Stats; 2] {
    settle();
    Side::BOTH.into_iter().for_each(Side::clear_stats);
    work();
    settle();
    let [a, b] = Side::BOTH.map(Side::stats);
    println!("a: {a:?}\nb: {b:?}");
    for stats in [&a, &b] {
        assert_eq!(stats["protocol_errors"], 0);
        assert_eq!(
            stats["tx_bytes"],
            stats["tx_bcopy_bytes"] + stats["tx_zcopy_bytes"] + stats["tx_staged_bytes"]
        );
        let paths = ["rx_bcopy_bytes", "rx_zcopy_bytes", "rx_staged_bytes"];
        assert_eq!(stats["rx_bytes"], paths.iter().map(|path| stats[*path]).sum::<u64>());
    }
    [a, b]
}
