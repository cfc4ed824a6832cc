//! Calls that block, and what ends them: timeouts, low-water marks, signals and other threads.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use libc::*;
use nix::sys::signal::{SaFlags, Signal};
use socket2::Socket;

use crate::fixture::Side;
use crate::fixture::Stopwatch;
use crate::suites::differential::sys::{self, opt, Opt};
use crate::suites::differential::transcript::{outcome, Bytes};
use crate::suites::differential::{add_cases, small_buffers, Call, Group, Run, Sock, PATIENCE};

const LOW_WATER: Opt = opt!(SOL_SOCKET, SO_RCVLOWAT);
const TIMEOUT: Duration = Duration::from_millis(60);
/// More than `small_buffers` hold.
const TOO_MUCH: usize = 2 << 20;

pub fn register(group: &mut Group) {
    add_cases!(group;
        receive_timeout, accept_timeout, send_timeout, low_water_mark, low_water_mark_and_the_end,
        low_water_mark_lowered, signal_in_recv, signal_after_some_data, signal_with_a_timeout,
        signal_in_accept, signal_in_send, broken_pipe, recv_ended_by_own_shutdown, recv_ended_by_reset,
        recv_outlives_close, accept_ended_by_shutdown, send_ended_by_own_shutdown, send_ended_by_reset,
        send_resumes, send_while_another_receives, readers_share_a_stream, writers_share_a_stream,
        acceptors_share_a_listener,
    );
}

/// Records a call's result, and that it did not return early.
#[track_caller]
fn timed<T: std::fmt::Debug>(socket: &Sock, what: &str, call: impl Fn(&Socket) -> io::Result<T>) {
    socket.call(what, |socket| {
        let start = Stopwatch::start();
        let result = outcome(&call(socket));
        // The kernel counts in ticks, of which the first may be nearly over.
        Ok((result, start.elapsed() >= TIMEOUT - Duration::from_millis(10)))
    });
}

fn receive_timeout(run: &Run) {
    let (client, server) = run.pair();
    server.raw().set_read_timeout(Some(TIMEOUT)).unwrap();
    timed(&server, "recv", |socket| sys::recv(socket, 10, 0).map(Bytes));
    client.send(b"part");
    timed(&server, "recv(MSG_WAITALL)", |socket| sys::recv(socket, 10, MSG_WAITALL).map(Bytes));
    server.set(LOW_WATER, 8);
    client.send(b"few");
    timed(&server, "recv", |socket| sys::recv(socket, 10, 0).map(Bytes));
}

fn accept_timeout(run: &Run) {
    let listener = run.listener();
    listener.raw().set_read_timeout(Some(TIMEOUT)).unwrap();
    timed(&listener, "accept", |socket| socket.accept().map(drop));
}

fn hidden_pair(run: &Run) -> (Sock, Sock) {
    let (client, server) = run.pair_with(small_buffers);
    client.hide();
    server.hide();
    (client, server)
}

/// Sends more than fits, and tells whether only a part was taken.
fn send_too_much(socket: &Socket) -> io::Result<&'static str> {
    let sent = socket.send_with_flags(&vec![0; TOO_MUCH], MSG_NOSIGNAL)?;
    Ok(if sent < TOO_MUCH { "a part" } else { "all" })
}

/// Starts a send that blocks, and waits until it has sent something.
#[track_caller]
fn start_sending<'a>(client: &Sock<'a>, server: &Sock<'a>) -> Call {
    let call = client.spawn("send", send_too_much);
    server.wait_for(POLLIN);
    call
}

fn send_timeout(run: &Run) {
    let (client, _server) = hidden_pair(run);
    client.raw().set_write_timeout(Some(TIMEOUT)).unwrap();
    timed(&client, "send", send_too_much);
    timed(&client, "send until it fails", |socket| {
        (0..100).try_for_each(|_| send_too_much(socket).map(drop))
    });
}

fn low_water_mark(run: &Run) {
    let (client, server) = run.pair();
    server.set(LOW_WATER, 6);
    client.send(b"abc");
    server.recv_with(2, 0);
    server.recv(10);
    server.spawn_recv(10, 0);
    // Whether a blocked reader has taken the first piece yet depends on when it last ran.
    server.hide();
    client.send(b"defgh");
    client.send(b"i");
    server.show();
    client.send(b"jklmnop");
    server.recv(2);
}

fn low_water_mark_and_the_end(run: &Run) {
    let (client, server) = run.pair();
    server.set(LOW_WATER, 100);
    client.send(b"abc");
    server.spawn_recv(200, 0);
    client.shutdown(Shutdown::Write);
}

fn low_water_mark_lowered(run: &Run) {
    let (client, server) = run.pair();
    server.set(LOW_WATER, 100);
    client.send(b"abc");
    server.spawn("poll", |socket| Ok(sys::poll(socket, POLLIN, PATIENCE * 2)));
    server.set(LOW_WATER, 3);
}

fn signal_in_recv(run: &Run) {
    let (client, server) = run.pair();
    sys::catch(Signal::SIGUSR1, SaFlags::empty());
    sys::catch(Signal::SIGUSR2, SaFlags::SA_RESTART);
    for length in [10, 1 << 20] {
        run.interrupt(&server.spawn_recv(length, 0), Signal::SIGUSR1);
        run.interrupt(&server.spawn_recv(length, 0), Signal::SIGUSR2);
        client.send(b"restarted");
    }
}

fn signal_after_some_data(run: &Run) {
    let (client, server) = run.pair();
    sys::catch(Signal::SIGUSR2, SaFlags::SA_RESTART);
    client.send(b"part");
    run.interrupt(&server.spawn_recv(10, MSG_WAITALL), Signal::SIGUSR2);
}

fn signal_with_a_timeout(run: &Run) {
    let (listener, (_client, server)) = (run.listener(), run.pair());
    sys::catch(Signal::SIGUSR2, SaFlags::SA_RESTART);
    server.raw().set_read_timeout(Some(PATIENCE * 2)).unwrap();
    run.interrupt(&server.spawn_recv(10, 0), Signal::SIGUSR2);
    listener.raw().set_read_timeout(Some(PATIENCE * 2)).unwrap();
    run.interrupt(&listener.spawn("accept", |socket| socket.accept().map(drop)), Signal::SIGUSR2);
}

fn signal_in_accept(run: &Run) {
    let listener = run.listener();
    sys::catch(Signal::SIGUSR1, SaFlags::empty());
    sys::catch(Signal::SIGUSR2, SaFlags::SA_RESTART);
    // The call that is restarted keeps what it accepts, so that the stream lasts as long as the case.
    let (keep, kept) = mpsc::channel();
    for signal in [Signal::SIGUSR1, Signal::SIGUSR2] {
        let keep = keep.clone();
        let accept = move |socket: &Socket| socket.accept().map(|child| drop(keep.send(child)));
        run.interrupt(&listener.spawn("accept", accept), signal);
    }
    let _client = run.client("client", &listener);
    run.switch.wait_for(&kept.recv().unwrap().0);
}

fn signal_in_send(run: &Run) {
    let (client, server) = hidden_pair(run);
    sys::catch(Signal::SIGUSR2, SaFlags::SA_RESTART);
    run.interrupt(&start_sending(&client, &server), Signal::SIGUSR2);
}

fn broken_pipe(run: &Run) {
    let attempt = |socket: &Sock| {
        for flags in [MSG_NOSIGNAL, 0] {
            sys::catch(Signal::SIGPIPE, SaFlags::empty());
            socket.send_with(b"data", flags);
            run.note("SIGPIPE", sys::caught(Signal::SIGPIPE));
        }
    };
    attempt(&run.socket("fresh", Side::A));
    let (client, server) = run.pair();
    client.shutdown(Shutdown::Write);
    attempt(&client);
    client.reset();
    attempt(&server);

    let (client, server) = run.pair();
    client.reset();
    for _ in 0..2 {
        sys::catch(Signal::SIGPIPE, SaFlags::empty());
        server.call("write", |mut socket| socket.write(b"data"));
        run.note("SIGPIPE", sys::caught(Signal::SIGPIPE));
    }
}

fn recv_ended_by_own_shutdown(run: &Run) {
    let (_client, server) = run.pair();
    server.spawn_recv(10, 0);
    server.spawn_recv(1 << 20, 0);
    server.shutdown(Shutdown::Write);
    server.shutdown(Shutdown::Read);
}

fn recv_ended_by_reset(run: &Run) {
    let (client, server) = run.pair();
    server.spawn_recv(10, 0);
    client.reset();

    let (client, server) = run.pair();
    client.send(b"part");
    server.spawn_recv(10, MSG_WAITALL);
    client.reset();
    server.recv(10);
}

fn recv_outlives_close(run: &Run) {
    let (client, server) = run.pair();
    let copy = server.raw().try_clone().unwrap();
    run.spawn("recv", move || sys::recv(&copy, 10, 0).map(Bytes));
    server.close();
    client.send(b"data");
}

fn accept_ended_by_shutdown(run: &Run) {
    let listener = run.listener();
    listener.spawn("accept", |socket| socket.accept().map(drop));
    listener.spawn("accept", |socket| socket.accept().map(drop));
    listener.shutdown(Shutdown::Write);
    listener.shutdown(Shutdown::Read);
}

fn send_ended_by_own_shutdown(run: &Run) {
    let (client, server) = hidden_pair(run);
    start_sending(&client, &server);
    client.shutdown(Shutdown::Write);
    client.send(b"more");
}

fn send_ended_by_reset(run: &Run) {
    let (client, server) = hidden_pair(run);
    start_sending(&client, &server);
    server.close();
    client.show();
    client.send(b"more");
    client.send(b"more");
}

fn send_resumes(run: &Run) {
    let (client, server) = hidden_pair(run);
    start_sending(&client, &server);
    server.recv_with(TOO_MUCH, MSG_WAITALL);
}

fn send_while_another_receives(run: &Run) {
    let (client, server) = run.pair();
    client.spawn_recv(10, 0);
    client.send(b"question");
    client.set(opt!(SOL_TCP, TCP_NODELAY), 1);
    client.recv(10);
    server.recv(10);
    server.send(b"answer");
}

const THREADS: u8 = 4;
const SHARE: usize = 50_000;

/// How often each of the threads' bytes occurs.
fn census(data: &[u8]) -> Vec<usize> {
    (0..THREADS).map(|value| data.iter().filter(|&&byte| byte == value).count()).collect()
}

fn readers_share_a_stream(run: &Run) {
    let (client, server) = run.pair();
    let (mut writer, reader) = (client.raw(), server.raw());
    let read = move || {
        let (mut reader, mut data) = (reader, Vec::new());
        reader.read_to_end(&mut data).unwrap();
        data
    };
    let data: Vec<_> = thread::scope(|scope| {
        let readers: Vec<_> = (0..THREADS).map(|_| scope.spawn(read)).collect();
        for piece in 0..200 {
            writer.write_all(&[piece % THREADS; SHARE / 50]).unwrap();
        }
        writer.shutdown(Shutdown::Write).unwrap();
        readers.into_iter().flat_map(|reader| reader.join().unwrap()).collect()
    });
    run.count_received(data.len());
    run.note("bytes", census(&data));
}

fn writers_share_a_stream(run: &Run) {
    let (client, server) = run.pair_with(small_buffers);
    let mut data = vec![0; SHARE * usize::from(THREADS)];
    thread::scope(|scope| {
        for value in 0..THREADS {
            let mut writer = client.raw();
            scope.spawn(move || {
                (0..50).for_each(|_| writer.write_all(&[value; SHARE / 50]).unwrap())
            });
        }
        server.raw().read_exact(&mut data).unwrap();
    });
    run.count_received(data.len());
    run.note("bytes", census(&data));
    run.settle();
}

fn acceptors_share_a_listener(run: &Run) {
    let listener = run.listener();
    let served = thread::scope(|scope| {
        let (listening, switch) = (listener.raw(), run.switch);
        for value in 0..THREADS {
            scope.spawn(move || {
                let (server, _) = listening.accept().unwrap();
                switch.wait_for(&server);
                server.send(&[value]).unwrap();
            });
        }
        let visit = |_| {
            let client = run.transport.socket(Side::A, false);
            client.connect(&listener.address().into()).unwrap();
            sys::recv(&client, 1, 0).unwrap()
        };
        (0..THREADS).flat_map(visit).collect::<Vec<_>>()
    });
    run.count_received(served.len());
    run.note("clients served by each", census(&served));
}
