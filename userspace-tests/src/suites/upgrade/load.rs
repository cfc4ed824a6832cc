//! The switch under traffic, and with the end of the stream racing it.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use socket2::Socket;

use super::{ask_to_move, errno, mixed_pair, move_to_tcp, moved_pair};
use crate::abi::SDP_TRANSPORT_UPGRADED;
use crate::fixture::{eventually, pattern, switch_after_bytes, Side, Status, Transport};
use crate::testbed::sys::Stall;
use crate::Registry;

/// The most that one call moves, which is enough for zero copy.
const LARGEST: usize = 200_000;

pub fn register(tests: &mut Registry) {
    let mut add = |name: &str, rounds: [u64; 2], round: fn(u64)| {
        let [few, many] = rounds;
        super::add(tests, &format!("load::{name}"), move || (0..few).for_each(round));
        let long = format!("load::{name}_{many}");
        super::add(tests, &long, move || (0..many).for_each(round))
            .soak()
            .stock_only()
            .timeout(600);
    };
    add("both_directions", [2, 20], both_directions);
    add("close_races_the_switch", [24, 240], close_races_the_switch);
    add("reset_races_the_switch", [12, 120], reset_races_the_switch);
    add("status_races_the_end", [12, 120], status_races_the_end);
    super::add(tests, "load::always_locked", || (0..6).for_each(|_| always_locked())).stock_only();
}

/// The server's sends wait so long for their pages that its socket is hardly ever unlocked. The
/// stream must move while they go on.
fn always_locked() {
    let (client, server) = Transport::Auto.pair();
    let pages = [(); 60].map(|()| Stall::new());
    let sends = pages.each_ref().map(|page| page.sender(0));
    let has_moved = AtomicBool::new(false);
    let is_wanted = || !has_moved.load(Ordering::Relaxed);
    thread::scope(|scope| {
        let sender = scope.spawn(|| {
            for send in sends.iter().take_while(|_| is_wanted()) {
                send(&server).unwrap();
                thread::sleep(Duration::from_millis(1));
            }
        });
        eventually("the first send", || pages[0].waiters() == 1);
        scope.spawn(move || {
            for _page in pages.into_iter().take_while(|_| is_wanted()) {
                thread::sleep(Duration::from_millis(400));
            }
        });
        ask_to_move(&client, SDP_TRANSPORT_UPGRADED);
        eventually("the switch", || Status::of(&client).is_upgraded());
        assert!(!sender.is_finished());
        has_moved.store(true, Ordering::Relaxed);
    });
}

/// Writes until RDMA has carried enough, and ends the stream. Returns its length.
fn pour(mut socket: &Socket, seed: u64) -> usize {
    let (mut sizes, mut sent) = (fastrand::Rng::with_seed(seed), 0);
    let mut buffer = vec![0; LARGEST];
    while Status::of(socket).rdma_sent < 3 * LARGEST {
        let most = [100, 5000, LARGEST][sizes.usize(..3)];
        let part = &mut buffer[..sizes.usize(1..=most)];
        pattern::fill(seed, sent, part);
        socket.write_all(part).unwrap();
        sent += part.len();
    }
    socket.shutdown(Shutdown::Write).unwrap();
    sent
}

/// Reads and checks a stream. Returns its length, and the error that ended it if one did.
fn drain(mut socket: &Socket, seed: u64) -> (usize, Option<i32>) {
    let (mut sizes, mut received) = (fastrand::Rng::with_seed(!seed), 0);
    let mut buffer = vec![0; LARGEST];
    loop {
        match socket.read(&mut buffer[..sizes.usize(1..=LARGEST)]) {
            Ok(count @ 1..) => {
                pattern::check(seed, received, &buffer[..count]);
                received += count;
            }
            end => return (received, errno(end)),
        }
    }
}

fn both_directions(round: u64) {
    let _trigger = switch_after_bytes(LARGEST);
    let address = Side::B.address(round % 2 == 1, 0);
    let (client, server) = mixed_pair(Transport::Auto, Transport::Auto, address);
    // Each direction begins on TCP, however the threads are scheduled.
    super::exchange(&client, &server);
    let opening = Status::of(&client).tcp_sent;
    thread::scope(|scope| {
        for (seed, writer, reader) in
            [(2 * round, &client, &server), (2 * round + 1, &server, &client)]
        {
            let writing = scope.spawn(move || pour(writer, seed));
            scope.spawn(move || {
                let read = drain(reader, seed);
                assert_eq!(read, (writing.join().unwrap(), None));
                let (out, into) = (Status::of(writer), Status::of(reader));
                assert_eq!((out.tcp_sent, out.rdma_sent), (into.tcp_received, into.rdma_received));
                assert_eq!(into.tcp_received + into.rdma_received, opening + read.0);
            });
        }
    });
}

/// Sets a switch off, and has one side write on until a moment that differs from round to round.
/// Returns the writer, the reader and the count.
fn race(round: u64) -> (Socket, Socket, usize) {
    let (client, server) = Transport::Auto.pair();
    super::pass(&client, &server);
    let (mut writer, reader) = if round % 2 == 0 { (client, server) } else { (server, client) };
    let data = pattern::bytes(round, 500 * (round as usize / 2 % 12));
    for part in data.chunks(500) {
        writer.write_all(part).unwrap();
        thread::sleep(Duration::from_micros(fastrand::u64(..3000)));
    }
    (writer, reader, data.len())
}

fn close_races_the_switch(round: u64) {
    let _trigger = switch_after_bytes(1);
    let (writer, reader, count) = race(round);
    if round % 3 == 0 {
        writer.shutdown(Shutdown::Write).unwrap();
        assert_eq!(drain(&reader, round), (count, None), "round {round}");
        super::pass(&reader, &writer);
    } else {
        drop(writer);
        assert_eq!(drain(&reader, round), (count, None), "round {round}");
    }
}

fn reset_races_the_switch(round: u64) {
    let _trigger = switch_after_bytes(1);
    let (writer, reader, _) = race(2 * round + round % 2);
    writer.set_linger(Some(Duration::ZERO)).unwrap();
    drop(writer);
    assert_eq!(drain(&reader, 2 * round + round % 2).1, Some(libc::ECONNRESET), "round {round}");
}

/// TCP counts a FIN as a byte, and notes that it was one a moment earlier or later. No reading of
/// the status may fall between the two, whether the stream ends on RDMA or on TCP.
fn status_races_the_end(round: u64) {
    let (client, server) = moved_pair();
    super::assert_on_rdma(&client, &server);
    if round % 2 == 1 {
        move_to_tcp(&client, &server);
        super::exchange(&client, &server);
    }
    let ends = if round % 4 < 2 { [&client, &server] } else { [&server, &client] };
    let counts = |end| {
        let status = Status::of(end);
        (status.tcp_sent, status.tcp_received, status.is_upgraded())
    };
    let before = ends.map(counts);
    thread::scope(|scope| {
        let ending = scope.spawn(|| {
            for (writer, reader) in [(ends[0], ends[1]), (ends[1], ends[0])] {
                writer.shutdown(Shutdown::Write).unwrap();
                assert_eq!(drain(reader, round), (0, None));
            }
            // A stream that has ended on RDMA sends its FINs afterwards.
            thread::sleep(Duration::from_millis(100));
        });
        while !ending.is_finished() {
            assert_eq!(ends.map(counts), before, "round {round}");
        }
    });
}
