//! An option that guards a socket is in force, or it is refused.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use libc::{EBUSY, ECONNREFUSED, ENOPROTOOPT, SOL_IP, SOL_IPV6, SOL_TCP};
use socket2::{SockAddr, SockFilter, Socket};

use super::upgraded_pair;
use crate::abi::*;
use crate::fixture::sys::set_option;
use crate::fixture::{eventually, local_address, set_int_option, switch_after_bytes};
use crate::fixture::{Side, Status, Transport};
use crate::suites::upgrade::{assert_on_rdma, assert_stays, exchange, join};
use crate::testbed::{add, errno};
use crate::Registry;

pub fn register(tests: &mut Registry) {
    // Soft-iWARP's listeners take the TCP port.
    add(tests, "safety::protections::no_stranger_is_served", no_stranger_is_served).rxe_only();
    add(tests, "safety::protections::set_later", set_later);
}

/// Each would keep out a client in A that knows nothing of it.
#[derive(Clone, Copy, Debug)]
enum Protection {
    Signature,
    Filter,
    LeastHops,
}

impl Protection {
    const ALL: [Self; 3] = [Self::Signature, Self::Filter, Self::LeastHops];

    fn set(self, socket: &Socket, ipv6: bool) -> io::Result<()> {
        match self {
            Self::Signature => {
                // A struct tcp_md5sig: the address, the key's length at 130, and the key at 136.
                let mut value = [0; 216];
                let peer = SockAddr::from(Side::A.address(ipv6, 0));
                value[..2].copy_from_slice(&peer.family().to_ne_bytes());
                match ipv6 {
                    true => value[8..24].copy_from_slice(&Side::A.ipv6().octets()),
                    false => value[4..8].copy_from_slice(&Side::A.ipv4().octets()),
                }
                value[130..132].copy_from_slice(&3u16.to_ne_bytes());
                value[136..139].copy_from_slice(b"key");
                set_option(socket, SOL_TCP, libc::TCP_MD5SIG, &value)
            }
            Self::Filter => filter(socket, 0),
            Self::LeastHops if ipv6 => {
                set_int_option(socket, SOL_IPV6, libc::IPV6_MINHOPCOUNT, 255)
            }
            Self::LeastHops => set_int_option(socket, SOL_IP, libc::IP_MINTTL, 255),
        }
    }
}

/// Attaches a filter that keeps so many bytes of each packet.
fn filter(socket: &Socket, keep: u32) -> io::Result<()> {
    socket.attach_filter(&[SockFilter::new(libc::BPF_RET as u16, 0, 0, keep)])
}

/// Starts a server by its steps, with the protection set before one of them or after the last.
/// Returns it if every call succeeded.
fn server(
    mode: Option<i32>,
    address: SocketAddr,
    protection: Protection,
    before: usize,
) -> Option<Socket> {
    let ipv6 = address.is_ipv6();
    let socket = mode.map_or(Transport::Sdp, |_| Transport::Tcp).socket(Side::B, ipv6);
    let choose = |mode| {
        set_option(&socket, SOL_TCP, libc::TCP_ULP, b"sdp")?;
        set_int_option(&socket, SOL_TCP, SDP_MODE, mode)
    };
    let steps: [&dyn Fn() -> io::Result<()>; 3] =
        [&|| mode.map_or(Ok(()), choose), &|| socket.bind(&address.into()), &|| socket.listen(8)];
    let protect = || protection.set(&socket, ipv6);
    let mut steps = steps.to_vec();
    steps.insert(before, &protect);
    match steps.iter().try_for_each(|step| step()) {
        Ok(()) => Some(socket),
        Err(error) => {
            assert_eq!(error.raw_os_error(), Some(ENOPROTOOPT));
            None
        }
    }
}

fn no_stranger_is_served() {
    for ipv6 in [false, true] {
        for protection in Protection::ALL {
            for mode in [None, Some(SDP_MODE_NATIVE), Some(SDP_MODE_BOTH), Some(SDP_MODE_STRICT)] {
                for before in 0..=3 {
                    println!("{protection:?} before step {before}, mode {mode:?}, IPv6 {ipv6}");
                    let listener = server(mode, Side::B.address(ipv6, 0), protection, before);
                    assert!(listener.is_some() || mode != Some(SDP_MODE_BOTH));
                    let Some(listener) = listener else { continue };
                    let address = local_address(&listener);
                    assert_eq!(errno(Transport::Sdp.connect(Side::A, address)), ECONNREFUSED);
                    let stranger = Transport::Auto.socket(Side::A, ipv6);
                    let brief = Duration::from_millis(30);
                    assert!(stranger.connect_timeout(&address.into(), brief).is_err());
                }
            }
        }
    }
}

/// On a connection that is still on TCP it keeps it there. Afterwards it is too late.
fn set_later() {
    let trigger = switch_after_bytes(1);
    for is_server in [false, true] {
        let (client, server) = Transport::Auto.pair();
        let protected = if is_server { &server } else { &client };
        filter(protected, u32::MAX).unwrap();
        exchange(&client, &server);
        assert_stays(protected, SDP_REASON_SECURED);
        exchange(&client, &server);
    }

    let listener = Transport::Auto.listener(Side::B);
    filter(&listener, u32::MAX).unwrap();
    let (client, server) = join(Transport::Auto.socket(Side::A, false), &listener);
    exchange(&client, &server);
    assert_stays(&client, SDP_REASON_SECURED);

    for is_server in [false, true] {
        let (client, server) = upgraded_pair();
        assert_on_rdma(&client, &server);
        let protected = if is_server { &server } else { &client };
        filter(protected, u32::MAX).unwrap();
        let before = Status::of(protected);
        exchange(&client, &server);
        assert_eq!(Status::of(protected).rdma_received, before.rdma_received);
        eventually("the reason", || Status::of(protected).reason == SDP_REASON_SECURED);
    }

    // Its strict peer cannot go back to TCP.
    let listener = Transport::Auto.listener(Side::B);
    let (client, server) = join(Transport::Strict.socket(Side::A, false), &listener);
    for protection in Protection::ALL {
        assert_eq!(errno(protection.set(&server, false)), EBUSY);
    }
    assert_on_rdma(&client, &server);

    for (pair, refusal) in
        [(Transport::Strict.pair(), ENOPROTOOPT), (Transport::Sdp.pair(), ENOPROTOOPT)]
    {
        for protection in Protection::ALL {
            assert_eq!(
                [&pair.0, &pair.1].map(|end| errno(protection.set(end, false))),
                [refusal; 2]
            );
        }
        assert_on_rdma(&pair.0, &pair.1);
    }
    drop(trigger);
}
