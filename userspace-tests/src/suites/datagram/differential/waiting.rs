//! Blocking, readiness, and buffers that are full.

use std::net::Shutdown;
use std::time::Duration;

use libc::*;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::signal::{SaFlags, Signal};

use super::{Case, Run};
use crate::fixture::datagram::Port;
use crate::fixture::{eventually, while_asleep, Side, Stopwatch};
use crate::suites::differential::sys::{
    catch, caught, opt, own, poll, recv, recvmsg, signal_thread,
};

pub const CASES: &[Case] = &[
    ("timeouts", timeouts),
    ("sleepers", sleepers),
    ("polling", polling),
    ("epoll", epoll),
    ("shutdown", shutdown),
    ("a full buffer", full_buffer),
];

fn events(port: &Port) -> i16 {
    poll(port, POLLIN | POLLOUT | POLLPRI | POLLRDHUP | POLLWRBAND, Duration::ZERO)
}

/// What a receive returns that is asleep when `wake` is given its thread.
fn woken(port: &Port, wake: impl FnOnce(c_int)) -> std::io::Result<Vec<u8>> {
    while_asleep(|| recv(port, 100, 0), wake)
}

fn timeouts(run: &Run) {
    let (_client, server) = run.pair();
    let (limit, watch) = (Duration::from_millis(20), Stopwatch::start());
    server.set_read_timeout(Some(limit)).unwrap();
    run.note((server.recv(&mut [0]), watch.elapsed() >= limit));
    server.set_read_timeout(None).unwrap();
    server.set_nonblocking(true).unwrap();
    run.note(server.recv(&mut [0]));
}

fn sleepers(run: &Run) {
    let (client, server) = run.pair();
    run.note(woken(&server, |_| run.send(&client, &server, b"wake")));
    // With a timeout, no call is restarted.
    catch(Signal::SIGUSR1, SaFlags::SA_RESTART);
    run.note(woken(&server, |id| signal_thread(id, Signal::SIGUSR1).unwrap()));
    server.set_read_timeout(None).unwrap();
    catch(Signal::SIGUSR1, SaFlags::SA_RESTART);
    run.note(woken(&server, |id| {
        signal_thread(id, Signal::SIGUSR1).unwrap();
        eventually("the handler", || caught(Signal::SIGUSR1));
        run.send(&client, &server, b"restarted");
    }));
    run.note(woken(&server, |_| drop(server.options().shutdown(Shutdown::Read))));
}

fn polling(run: &Run) {
    run.note(events(&run.open(Side::A)));
    let (client, server) = run.pair();
    run.note((events(&client), events(&server)));
    catch(Signal::SIGIO, SaFlags::SA_RESTART);
    own(&server, true);
    client.send(b"").unwrap();
    run.note(poll(&server, POLLIN, Duration::from_secs(60)));
    eventually("SIGIO", || caught(Signal::SIGIO));
    run.note((server.recv(&mut [0]), events(&server), events(&client)));
}

fn epoll(run: &Run) {
    let (client, server) = run.pair();
    for mode in [EpollFlags::empty(), EpollFlags::EPOLLET, EpollFlags::EPOLLONESHOT] {
        let epoll = Epoll::new(EpollCreateFlags::empty()).unwrap();
        epoll.add(&server, EpollEvent::new(EpollFlags::EPOLLIN | mode, 0)).unwrap();
        let ready = || epoll.wait(&mut [EpollEvent::empty()], 0u8).unwrap();
        run.note(ready());
        for _ in 0..2 {
            run.send(&client, &server, b"edge");
            run.note((ready(), ready()));
        }
        run.note((server.drain().len(), ready()));
    }
}

fn shutdown(run: &Run) {
    run.note(run.open(Side::A).options().shutdown(Shutdown::Both));
    for how in [Shutdown::Read, Shutdown::Write, Shutdown::Both] {
        let (client, server) = run.pair();
        run.deliver(&client, 1, || server.send_to(b"queued", client.address()));
        run.note((client.options().shutdown(how), events(&client), client.send(b"x")));
        run.note(recv(&client, 10, 0));
        run.note_recv(&client, 10, 0);
        if how != Shutdown::Write {
            run.note(
                recvmsg(&client, &[10], 0).map(|message| (message.length, message.name_length)),
            );
        }
    }
}

/// The smallest buffer holds one such datagram. It keeps the oldest, and counts the others.
fn full_buffer(run: &Run) {
    let (client, server) = run.settled_pair();
    server.options().set_recv_buffer_size(0).unwrap();
    opt!(SOL_SOCKET, SO_RXQ_OVFL).set(&server, 1).unwrap();
    for byte in 0..3 {
        run.send(&client, &server, &[byte; 3000]);
    }
    run.note(server.drain().iter().map(|bytes| bytes[0]).collect::<Vec<_>>());
    run.send(&client, &server, b"room again");
    let message = recvmsg(&server, &[10], 0).unwrap();
    run.note((message.parts, message.control));
}
