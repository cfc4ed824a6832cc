//! The tunnels that need a program beside the kernel.

use std::any::Any;
use std::ffi::c_int;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::{fs, process, thread};

use super::hosts::{command, Hosts};
use super::sys;
use crate::fixture::{eventually, Background};

/// Each host's private and public key.
const WIREGUARD_KEYS: [[&str; 2]; 2] = [
    [
        "MTExMTExMTExMTExMTExMTExMTExMTExMTExMTExMTE=",
        "BPXykWLDGo3voY5udCIk7oBvwXGKJ4voWbpWIEArjzo=",
    ],
    [
        "MjIyMjIyMjIyMjIyMjIyMjIyMjIyMjIyMjIyMjIyMjI=",
        "WdkiVHNFHv/+azbbyu/b97GJXeYghFCaf1tYvwHQZBg=",
    ],
];

pub fn wireguard(hosts: &Hosts) -> Box<dyn Any> {
    hosts.each(|end| {
        let ([own, _], [_, peer]) = (WIREGUARD_KEYS[end], WIREGUARD_KEYS[1 - end]);
        let path = format!("/tmp/wireguard-{}-{end}", process::id());
        fs::write(&path, own).unwrap();
        let peer = format!("peer {peer} endpoint $THERE4:51820 allowed-ips 0.0.0.0/0,::/0");
        hosts.run_here(end, &format!("wg set tunnel listen-port 51820 private-key {path} {peer}"));
        fs::remove_file(path).unwrap();
    });
    Box::new(())
}

pub fn tun(hosts: &Hosts) -> Box<dyn Any> {
    relay(hosts, libc::IFF_TUN)
}

pub fn tap(hosts: &Hosts) -> Box<dyn Any> {
    relay(hosts, libc::IFF_TAP)
}

/// Threads copy packets between the two hosts' interfaces for as long as the test lasts.
fn relay(hosts: &Hosts, kind: c_int) -> Box<dyn Any> {
    let files = hosts.each(|_| sys::open_tun("tunnel", kind).expect("a tun interface"));
    for end in [0, 1] {
        let [mut from, mut to] = [end, 1 - end].map(|end| files[end].try_clone().unwrap());
        thread::spawn(move || {
            let mut packet = [0; 2048];
            while let Ok(length) = from.read(&mut packet) {
                // The other interface may not be up yet.
                let _ = to.write(&packet[..length]);
            }
        });
    }
    Box::new(())
}

/// Two pppds, with a socket pair for their serial line.
pub fn ppp(hosts: &Hosts) -> Box<dyn Any> {
    const PPPD: &str = "pppd notty nodetach noauth nolock nolog noccp novj ifname tunnel \
        198.19.1.$ME:198.19.1.$PEER +ipv6 lcp-restart 1 ipcp-restart 1 ipv6cp-restart 1 \
        ip-up-script /none ip-down-script /none ipv6-up-script /none ipv6-down-script /none";
    let lines: [UnixStream; 2] = UnixStream::pair().unwrap().into();
    let daemons = [0, 1].map(|end| {
        let line = || OwnedFd::from(lines[end].try_clone().unwrap());
        let mut pppd = command(&hosts.expand(end, PPPD));
        hosts.host(end).run(|| Background::spawn(pppd.stdin(line()).stdout(line())))
    });
    for end in [0, 1] {
        let has_route = |table| hosts.host(end).proc_net(table).contains("tunnel");
        eventually("PPP to come up", || has_route("route") && has_route("ipv6_route"));
    }
    Box::new(daemons)
}
