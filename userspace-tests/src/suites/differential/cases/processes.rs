//! One socket behind many descriptors: dup, fork, exec and SCM_RIGHTS.

use std::io::IoSlice;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;

use nix::sys::socket::{sendmsg, ControlMessage, MsgFlags};
use nix::sys::wait::{waitpid, WaitStatus};
use nix::unistd::Pid;

use crate::suites::differential::{add_cases, sys, Group, Run, Sock};

pub fn register(group: &mut Group) {
    add_cases!(group;
        dup, fork, listener_in_a_child, exec, passed_to_another_process, closed_in_flight,
    );
}

#[track_caller]
fn reap(run: &Run, child: Pid) {
    run.note("the child succeeds", waitpid(child, None) == Ok(WaitStatus::Exited(child, 0)));
    run.settle();
}

fn dup(run: &Run) {
    let (client, server) = run.pair();
    let copy = run.adopt("copy", server.raw().try_clone().unwrap());
    client.send(b"shared");
    server.recv(3);
    server.close();
    copy.recv(10);
    let last = run.adopt("last", copy.raw().try_clone().unwrap());
    copy.shutdown(Shutdown::Write);
    last.send(b"data");
}

fn fork(run: &Run) {
    let (client, server) = run.pair();
    client.send(b"child, parent");
    let child = sys::fork(|| {
        let data = sys::recv(server.raw(), 5, 0).unwrap();
        server.raw().send(&data).unwrap();
    });
    reap(run, child);
    server.recv(100);
    server.send(b" and parent");
    client.recv(100);
}

fn listener_in_a_child(run: &Run) {
    let listener = run.listener();
    let client = run.client("client", &listener);
    let child = sys::fork(|| {
        let (server, _) = listener.raw().accept().unwrap();
        server.send(b"sent by a process that has exited").unwrap();
        std::mem::forget(server);
    });
    reap(run, child);
    client.recv_to_end();
}

fn exec(run: &Run) {
    let (client, server) = run.pair();
    let copy = || OwnedFd::from(server.raw().try_clone().unwrap());
    client.send(b"through cat");
    client.shutdown(Shutdown::Write);
    run.result("cat", Command::new("cat").stdin(copy()).stdout(copy()).status());
    server.close();
    client.recv_to_end();
}

fn pass(socket: &Sock, channel: &UnixStream) {
    let (data, descriptors) = ([IoSlice::new(b"x")], [socket.raw().as_raw_fd()]);
    let control = [ControlMessage::ScmRights(&descriptors)];
    sendmsg::<()>(channel.as_raw_fd(), &data, &control, MsgFlags::empty(), None).unwrap();
}

fn passed_to_another_process(run: &Run) {
    let (here, there) = UnixStream::pair().unwrap();
    let child = sys::fork(|| {
        let server = socket2::Socket::from(sys::receive_descriptor(&there));
        server.send(&sys::recv(&server, 100, 0).unwrap()).unwrap();
    });
    let (client, server) = run.pair();
    client.send(b"queued before it was passed");
    pass(&server, &here);
    drop(server);
    reap(run, child);
    client.recv_to_end();
}

fn closed_in_flight(run: &Run) {
    let (here, there) = UnixStream::pair().unwrap();
    let (client, server) = run.pair();
    pass(&server, &here);
    server.close();
    drop(there);
    client.wait_for(libc::POLLRDHUP);
    client.recv(10);
}
