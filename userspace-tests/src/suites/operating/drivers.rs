//! Covered sockets that their programs hand to the kernel.

use std::fs;
use std::io::{Read, Write};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::process::Command;

use socket2::Socket;

use super::{add, enable_both_sides, has_protocol};
use crate::abi::SDP_MODE_BOTH;
use crate::fixture::launch::{run, scratch};
use crate::fixture::Transport::{Sdp, Tcp};
use crate::fixture::{ask_for_upgrade, local_address, module, output, Side};
use crate::suites::tunnels::netlink::add_ovpn_peer;
use crate::suites::upgrade::join;
use crate::Registry;

pub fn register(tests: &mut Registry) {
    add(tests, "drivers::nfs_server", nfs_server).stock_only();
    add(tests, "drivers::nfs_server_with_native_client", nfs_server_with_native_client)
        .stock_only();
    add(tests, "drivers::openvpn", || openvpn(Tcp.socket(Side::A, false))).stock_only();
    add(tests, "drivers::openvpn_in_mode_both", || openvpn(in_mode_both(Side::A))).stock_only();
}

/// Shows that nothing holds the module, and that nothing was let go of twice.
fn reload() {
    module::unload();
    module::load();
}

fn in_mode_both(side: Side) -> Socket {
    let socket = Tcp.socket(side, false);
    ask_for_upgrade(&socket, SDP_MODE_BOTH).unwrap();
    socket
}

fn nfs_server() {
    Side::B.enter();
    run(Side::B, "sdp enable");
    serve_nfs(Tcp.listener(Side::B), |address| {
        for choice in ["enable", "disable", "enable"] {
            run(Side::B, &format!("sdp {choice}"));
            call_nfs(address);
        }
    });
}

/// The server would take a native socket for TCP's, so it must not be given one.
fn nfs_server_with_native_client() {
    Side::B.enter();
    let listener = in_mode_both(Side::B);
    listener.bind(&Side::B.address(false, 0).into()).unwrap();
    listener.listen(8).unwrap();
    serve_nfs(listener, |address| {
        let _native = Sdp.connect(Side::A, address).unwrap();
        (0..3).for_each(|_| call_nfs(address));
    });
}

/// Sends a record with a call of NFS 4's procedure NULL, and reads its acceptance.
fn call_nfs(address: SocketAddr) {
    let (mut client, mut reply) = (Tcp.connect(Side::A, address).unwrap(), [0; 28]);
    let call = [0x8000_0028, 7, 0, 2, 100_003, 4, 0, 0, 0, 0, 0];
    client.write_all(&call.map(u32::to_be_bytes).concat()).unwrap();
    client.read_exact(&mut reply).unwrap();
    assert_eq!(reply[..], [0x8000_0018, 7, 1, 0, 0, 0, 0].map(u32::to_be_bytes).concat());
}

/// The kernel accepts by itself, on a listener such as `rpc.nfsd` makes.
fn serve_nfs(listener: Socket, clients: impl FnOnce(SocketAddr)) {
    assert!(has_protocol(&listener));
    let control = scratch();
    let order = |file: &str, text: &str| {
        fs::write(format!("{control}/{file}"), format!("{text}\n")).unwrap()
    };
    output(Command::new("busybox").args(["mount", "-t", "nfsd", "nfsd", &control]));
    // Only version 4 does without rpcbind.
    order("versions", "-3 +4");
    order("portlist", &listener.as_raw_fd().to_string());
    order("threads", "1");
    let address = local_address(&listener);
    drop(listener);
    clients(address);
    order("threads", "0");
    output(Command::new("busybox").args(["umount", &control]));
    reload();
}

/// It replaces the socket's table of calls, so the module does not see the close.
fn openvpn(client: Socket) {
    enable_both_sides();
    run(Side::A, "modprobe ovpn");
    run(Side::A, "ip link add tunnel up type ovpn");
    let (client, mut server) = join(client, &Tcp.listener(Side::B));
    assert!(has_protocol(&client));
    Side::A.run(|| add_ovpn_peer(&client, &[]));
    client.send(b"\0\x01!").unwrap();
    server.read_exact(&mut [0; 3]).unwrap();
    drop(client);
    assert_eq!(server.read(&mut [0]).unwrap(), 0);
    drop(server);
    run(Side::A, "ip link delete tunnel");
    reload();
}
