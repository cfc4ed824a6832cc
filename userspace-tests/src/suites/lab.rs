//! The guest is what the other suites take it for.

use std::io::{Read, Write};
use std::thread;

use crate::fixture::{output, pattern, Side, Transport};
use crate::Registry;

pub fn register(tests: &mut Registry) {
    tests.add("lab::tcp_joins_the_sides", || {
        let (mut client, mut server) = Transport::Tcp.pair();
        assert_eq!(server.peer_addr().unwrap().as_socket().unwrap().ip(), Side::A.ipv4());
        client.write_all(&pattern::bytes(1, 1000)).unwrap();
        let mut received = [0; 1000];
        server.read_exact(&mut received).unwrap();
        pattern::check(1, 0, &received);
    });
    // An emulated guest boots with one, and no race would be tested if it stayed so.
    tests.add("lab::two_cpus_are_in_use", || {
        assert_eq!(thread::available_parallelism().unwrap().get(), 2);
    });
    tests.add("lab::rdma_mtu_is_4096", || {
        for side in Side::BOTH {
            let info = output(side.command("ibv_devinfo").args(["-d", side.device()]));
            let mtu = info.lines().find(|line| line.contains("active_mtu")).unwrap();
            assert!(mtu.contains("4096"), "{info}");
        }
    });
}
