//! Covered sockets that their programs hand to the kernel.

use std::fs;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::process::Command;

use super::{add, enable_both_sides, has_protocol};
use crate::fixture::launch::{run, scratch};
use crate::fixture::{local_address, module, output, Side, Transport::Tcp};
use crate::suites::tunnels::netlink::add_ovpn_peer;
use crate::Registry;

pub fn register(tests: &mut Registry) {
    add(tests, "drivers::nfs_server", nfs_server).stock_only();
    add(tests, "drivers::openvpn", openvpn).stock_only();
}

/// Shows that nothing holds the module, and that nothing was let go of twice.
fn reload() {
    module::unload();
    module::load();
}

/// It accepts by itself, on a listener that `rpc.nfsd` has made.
fn nfs_server() {
    Side::B.enter();
    run(Side::B, "sdp enable");
    let (listener, control) = (Tcp.listener(Side::B), scratch());
    assert!(has_protocol(&listener));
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
    for choice in ["enable", "disable", "enable"] {
        run(Side::B, &format!("sdp {choice}"));
        let (mut client, mut reply) = (Tcp.connect(Side::A, address).unwrap(), [0; 28]);
        // A record with a call of NFS 4's procedure NULL, and its acceptance.
        client
            .write_all(
                &[0x8000_0028, 7, 0, 2, 100_003, 4, 0, 0, 0, 0, 0].map(u32::to_be_bytes).concat(),
            )
            .unwrap();
        client.read_exact(&mut reply).unwrap();
        assert_eq!(reply[..], [0x8000_0018, 7, 1, 0, 0, 0, 0].map(u32::to_be_bytes).concat());
    }
    order("threads", "0");
    output(Command::new("busybox").args(["umount", &control]));
    reload();
}

/// It replaces the socket's table of calls, so the module does not see the close.
fn openvpn() {
    enable_both_sides();
    run(Side::A, "modprobe ovpn");
    run(Side::A, "ip link add tunnel up type ovpn");
    let (client, mut server) = Tcp.pair();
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
