//! A call gives a true answer, even if the stream moves or is reset in the middle of it.

use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{channel, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use libc::{c_int, MSG_DONTWAIT, MSG_OOB, MSG_PEEK, POLLIN, POLLOUT, POLLPRI, SOL_TCP};
use socket2::Socket;

use super::{add_tests, move_to_rdma, move_to_tcp};
use crate::fixture::{eventually, switch_after_bytes, Status, Transport};
use crate::suites::differential::quiet::Barrier;
use crate::suites::differential::sys::{self, opt, State};
use crate::suites::differential::PATIENCE;
use crate::Registry;

pub fn register(tests: &mut Registry) {
    add_tests!(tests, "onlookers"; poll, unread_count, unread_hint, tcp_info, urgent_byte,
        urgent_byte_once, bytes_in_turn);
    // Each makes hundreds of connections, which can take minutes on the debug kernel.
    super::add(tests, "onlookers::reset_behind_a_read", reset_behind_a_read).timeout(600);
    super::add(tests, "onlookers::reset_behind_a_write", reset_behind_a_write).timeout(600);
}

/// Each end always has one or two pieces of this size to read.
const PIECE: usize = 100;
const ROUND_TRIPS: usize = 6;
/// For each end. Most of them are preempted at any time, somewhere in their call.
const ONLOOKERS: usize = 8;
const RESETS: u64 = 400;

fn unread(socket: &Socket) -> usize {
    sys::ioctl(socket, sys::SIOCINQ).unwrap() as usize
}

fn add_piece(mut from: &Socket, to: &Socket) {
    let expected = unread(to) + PIECE;
    from.write_all(&[0; PIECE]).unwrap();
    eventually("the piece", || unread(to) == expected);
}

/// Moves a stream to and fro, while other threads `call` without a pause on one end and the other.
/// On RDMA, `send` is given each direction.
fn watch(
    [client, server]: [&Socket; 2],
    call: impl Fn(&Socket, &Socket) + Sync,
    send: impl Fn(&Socket, &Socket),
) {
    let _only_when_asked = switch_after_bytes(u32::MAX as usize);
    let (directions, call) = ([(client, server), (server, client)], &call);
    thread::scope(|scope| {
        // Dropping these stops the threads, also in a panic.
        let mut running = Vec::new();
        for (one, other) in directions.repeat(ONLOOKERS) {
            let (sender, receiver) = channel::<()>();
            running.push(sender);
            scope.spawn(move || {
                sys::run_only_when_idle();
                while receiver.try_recv() == Err(TryRecvError::Empty) {
                    call(one, other);
                }
            });
        }
        for _ in 0..ROUND_TRIPS {
            move_to_rdma(client, server);
            for (from, to) in directions {
                let before = Status::of(to).rdma_received;
                send(from, to);
                eventually("bytes by RDMA", || Status::of(to).rdma_received > before);
            }
            move_to_tcp(client, server);
        }
    });
}

/// Watches a stream whose unread bytes go back to TCP with it each time.
fn watch_pieces(look: fn(&Socket)) {
    let (client, server) = &Transport::Auto.pair();
    for (from, to) in [(client, server), (server, client)] {
        opt!(SOL_TCP, TCP_INQ).set(to, 1).unwrap();
        add_piece(from, to);
    }
    let replace_piece = |from: &Socket, mut to: &Socket| {
        add_piece(from, to);
        to.read_exact(&mut [0; PIECE]).unwrap();
    };
    watch([client, server], |end, _| look(end), replace_piece);
}

fn poll() {
    watch_pieces(|socket| {
        let events = sys::poll(socket, POLLIN | POLLOUT | libc::POLLRDHUP, Duration::ZERO);
        assert_eq!(events, POLLIN | POLLOUT);
    });
}

fn unread_count() {
    watch_pieces(|socket| {
        let count = unread(socket);
        assert!([PIECE, 2 * PIECE].contains(&count), "SIOCINQ gives {count}");
    });
}

fn unread_hint() {
    watch_pieces(|socket| {
        let control = sys::recvmsg(socket, &[1], MSG_PEEK | MSG_DONTWAIT).unwrap().control;
        let count =
            c_int::from_ne_bytes(*control[size_of::<libc::cmsghdr>()..].first_chunk().unwrap());
        assert!([PIECE, 2 * PIECE].contains(&(count as usize)), "TCP_INQ gives {count}");
    });
}

fn tcp_info() {
    watch_pieces(|socket| {
        let [first, second] = [(); 2].map(|()| sys::tcp_info(socket).unwrap());
        assert_eq!([first.state(), second.state()], [State::Established; 2]);
        let received = [first.bytes_received(), second.bytes_received()];
        let is_whole = received.iter().all(|count| count % PIECE as u64 == 0);
        assert!(received.is_sorted() && is_whole, "it has received {received:?}");
    });
}

fn urgent_byte() {
    let (client, server) = &Transport::Auto.pair();
    let send = |from: &Socket, to: &Socket| {
        from.send_out_of_band(b"!").unwrap();
        assert_eq!(sys::poll(to, POLLPRI, PATIENCE), POLLPRI);
    };
    send(client, server);
    send(server, client);
    let look = |end: &Socket, _: &Socket| match sys::recv(end, 1, MSG_OOB | MSG_PEEK) {
        // The next one has been announced, and has not come yet.
        Err(error) => assert_eq!(error.raw_os_error(), Some(libc::EAGAIN)),
        Ok(byte) => assert_eq!(byte, b"!"),
    };
    watch([client, server], look, send);
}

/// On the way back, TCP brings again a byte that has come by RDMA.
fn urgent_byte_once() {
    let (client, server) = &Transport::Auto.pair();
    let taken = AtomicUsize::new(0);
    let count = || taken.load(Ordering::SeqCst);
    let take = |end: &Socket, _: &Socket| match sys::recv(end, 1, MSG_OOB) {
        Err(error) => assert!(matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EAGAIN))),
        Ok(byte) => _ = taken.fetch_add(byte.len(), Ordering::SeqCst),
    };
    let send = |from: &Socket, _: &Socket| {
        let before = count();
        from.send_out_of_band(b"!").unwrap();
        eventually("the urgent byte", || count() > before);
    };
    watch([client, server], take, send);
    assert_eq!(count(), 2 * ROUND_TRIPS);
}

fn bytes_in_turn() {
    let (client, server) = &Transport::Auto.pair();
    let pass_byte = |from: &Socket, to: &Socket| {
        assert_eq!(from.send(b"x").unwrap(), 1);
        assert_eq!(sys::recv(to, 1, 0).unwrap(), b"x");
    };
    [client, server].iter().for_each(|end| end.set_tcp_nodelay(true).unwrap());
    watch([client, server], pass_byte, pass_byte);
    assert_eq!([unread(client), unread(server)], [0, 0]);
}

/// Has a blocked `call` go on by `wake`, and resets its stream a little later each time. As in TCP,
/// a call that has moved bytes must leave the error for the next.
fn reset_behind(call: fn(&Socket) -> io::Result<usize>, wake: fn(&Socket, Duration)) {
    let _only_when_asked = switch_after_bytes(u32::MAX as usize);
    for delay in (0..RESETS).map(Duration::from_micros) {
        let (client, server) = Transport::Auto.pair();
        client.set_send_buffer_size(4096).unwrap();
        server.set_linger(Some(Duration::ZERO)).unwrap();
        thread::scope(|scope| {
            let calls = scope.spawn(|| [(); 2].map(|()| call(&client)));
            thread::sleep(Duration::from_millis(3));
            wake(&server, delay);
            drop(server);
            let [first, second] = calls.join().unwrap();
            assert!(first.unwrap() > 0);
            assert_eq!(second.map_err(|error| error.raw_os_error()), Err(Some(libc::ECONNRESET)));
        });
    }
}

/// The reset preempts the reader.
fn reset_behind_a_read() {
    let _one_processor = Barrier::on_this_processor();
    let read = |socket: &Socket| {
        sys::run_only_when_idle();
        sys::recv(socket, 2, libc::MSG_WAITALL).map(|bytes| bytes.len())
    };
    reset_behind(read, |socket, delay| {
        assert_eq!(socket.send(b"x").unwrap(), 1);
        thread::sleep(delay);
    });
}

/// The reset comes from another processor.
fn reset_behind_a_write() {
    let write = |socket: &Socket| socket.send_with_flags(&vec![0; 4 << 20], libc::MSG_NOSIGNAL);
    reset_behind(write, |mut socket, delay| {
        socket.read_exact(&mut [0; 16 << 10]).unwrap();
        let start = Instant::now();
        while start.elapsed() < delay {}
    });
}
